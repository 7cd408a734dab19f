import ctypes
import os

import pytest


@pytest.mark.parametrize("alpha", [0, -2.5])
def test_axpy_through_ctypes(alpha):
    library = ctypes.CDLL(f"{os.environ['AXPY_BUILD']}/libaxpy.so")
    x, y = (ctypes.c_float * 2)(1, 2), (ctypes.c_float * 2)(10, 20)
    library.axpy(2, ctypes.c_float(alpha), x, y)
    assert list(y) == [10 + alpha, 20 + 2 * alpha]

"""NumPy's matmul, and through it the BLAS that NumPy was built with."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelproof.backends.base import Kernel
from kernelproof.errors import Unsupported
from kernelproof.numerics.formats import F64
from kernelproof.ops.base import Problem
from kernelproof.ops.matmul.problem import Matmul

Array = NDArray[Any]


def kernel_for(problem: Problem) -> Kernel:
    if not isinstance(problem, Matmul):
        raise Unsupported(f"NumPy has no {problem.op}")
    arithmetic = problem.arithmetic
    # BLAS has only f32 and f64. Sums of i8 products are exact in f64.
    working = np.dtype(np.float64 if arithmetic.acc is F64 or arithmetic.dtype.is_integer else np.float32)

    def matmul(a: Array, b: Array, *, out: Array, c: Array | None = None, alpha: float = 1, beta: float = 0) -> None:
        with np.errstate(all="ignore"):
            direct = out.dtype == working and c is None
            result = np.matmul(
                a.astype(working, copy=False), b.astype(working, copy=False), out=out if direct else None
            )
            if alpha != 1:
                result *= alpha
            if c is not None and beta:
                result += beta * c.astype(working)
            if not direct:
                out[...] = arithmetic.out.round(result) if arithmetic.out.is_integer else result

    return matmul

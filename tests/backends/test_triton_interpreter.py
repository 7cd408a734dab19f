"""A check gives Triton's interpreter the casts of a GPU."""

import pytest
from support import why_no_gpu

import kernelproof

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")
tl = triton.language
pytestmark = [pytest.mark.triton, pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@triton.jit
def copy_kernel(x, out):
    at = tl.arange(0, 512)
    tl.store(out + at, tl.load(x + at).to(out.dtype.element_ty))


@pytest.mark.parametrize(("given", "dtype"), [("f32[512] -400..400", "float8_e4m3fn"), ("f8e4m3[512]", "float32")])
def test_casts_to_and_from_fp8_are_right(given, dtype):
    def kernel(x, out):
        copy_kernel[(1,)](x, out)

    problem = kernelproof.define(lambda x: x.to(getattr(torch, dtype)), inputs={"x": given})
    kernelproof.assert_correct(kernel, problem, device="cpu" if why_no_gpu() else "cuda")

"""PyTorch's eager matmul, on the CPU, CUDA or ROCm."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from kernelproof.backends.base import Kernel
from kernelproof.errors import Unsupported
from kernelproof.numerics.formats import BF16, F16, F32, F64, I32
from kernelproof.ops.base import Problem
from kernelproof.ops.matmul.arithmetic import Arithmetic
from kernelproof.ops.matmul.problem import Matmul


def kernel_for(problem: Problem, attention: str | None = None) -> Kernel:
    if not isinstance(problem, Matmul):
        raise Unsupported(f"the torch backend has no {problem.op}")
    arithmetic = problem.arithmetic
    dtype, out_format = arithmetic.dtype, arithmetic.out
    if dtype.is_integer:
        if out_format is not I32 or problem.batched or problem.scalars:
            raise Unsupported("torch multiplies i8 only to i32, with no batch, alpha or C")
        return _int_matmul
    widens = out_format is not dtype
    if widens and not (dtype in (F16, BF16) and out_format is F32):
        raise Unsupported(f"torch has no matmul from {dtype} to {out_format}")
    if arithmetic.acc is F64 and dtype is not F64:
        raise Unsupported(f"torch does not add {dtype} values in f64")

    def matmul(
        a: Tensor, b: Tensor, *, out: Tensor, c: Tensor | None = None, alpha: float = 1, beta: float = 0
    ) -> None:
        if widens and not a.is_cuda:
            raise Unsupported(f"torch multiplies {dtype} to f32 only on a GPU")
        keywords: dict[str, Any] = {"out": out, **({"out_dtype": out.dtype} if widens else {})}
        with _declared(arithmetic, a.is_cuda):
            if c is None and alpha == 1:
                (torch.bmm if a.ndim == 3 else torch.mm)(a, b, **keywords)
            else:
                add = torch.baddbmm if a.ndim == 3 else torch.addmm
                add(out if c is None else c, a, b, alpha=alpha, beta=beta, **keywords)

    return matmul


def _int_matmul(a: Tensor, b: Tensor, *, out: Tensor) -> None:
    (m, k), n = a.shape, b.shape[1]
    if not out.is_contiguous():
        raise Unsupported("torch multiplies i8 only into a contiguous output")
    if a.is_cuda and (m <= 16 or not k or not n or k % 8 or n % 8):
        raise Unsupported("on a GPU, torch multiplies i8 only for m > 16, with k and n multiples of 8")
    try:
        torch._int_mm(a, b, out=out)
    except RuntimeError as error:
        if "STATUS_NOT_SUPPORTED" in str(error):
            raise Unsupported("the vendor's library has no i8 kernel for this layout") from error
        raise


@contextlib.contextmanager
def _declared(arithmetic: Arithmetic, on_gpu: bool) -> Iterator[None]:
    """Set torch's switches to the arithmetic that the problem declares, then put them back."""
    if on_gpu:
        library: Any = torch.backends.cuda.matmul
        partials_in_output = arithmetic.partials.precision <= arithmetic.out.precision
        switches = {
            "allow_tf32": arithmetic.tf32,
            "allow_fp16_accumulation": arithmetic.acc is F16 and arithmetic.out is F16,
            "allow_fp16_reduced_precision_reduction": partials_in_output,
            "allow_bf16_reduced_precision_reduction": partials_in_output,
        }
    else:
        # oneDNN uses x86's bf16 dot instructions, which always flush subnormals.
        library = torch.backends.mkldnn
        switches = {"enabled": False} if arithmetic.dtype is BF16 and not arithmetic.may_flush else {}
    with contextlib.ExitStack() as restore:
        for name, value in switches.items():
            restore.callback(setattr, library, name, getattr(library, name))
            setattr(library, name, value)
        yield

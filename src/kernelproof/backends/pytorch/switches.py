"""Set torch's global switches to what a problem declares."""

import contextlib
import functools
from collections.abc import Iterator, Mapping

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from kernelproof.numerics.formats import BF16, F16
from kernelproof.ops.base import Problem
from kernelproof.ops.matmul.arithmetic import Arithmetic

ATTENTION = {
    "flash": "FLASH_ATTENTION",
    "efficient": "EFFICIENT_ATTENTION",
    "cudnn": "CUDNN_ATTENTION",
    "math": "MATH",
}


def switches_for(problem: Problem, *, on_gpu: bool) -> dict[str, bool]:
    """By their names below `torch.backends`."""
    arithmetic: Arithmetic | None = getattr(problem, "arithmetic", None)
    if not on_gpu:
        # oneDNN uses x86's bf16 dot instructions, which always flush subnormals. Only a matmul's data has any.
        flushes = problem.op == "matmul" and arithmetic and arithmetic.dtype is BF16 and not arithmetic.may_flush
        return {"mkldnn.enabled": False} if flushes else {}
    tf32 = arithmetic.tf32 if arithmetic else getattr(problem, "tf32", False)
    narrow = arithmetic is not None and arithmetic.partials.precision <= arithmetic.out.precision
    narrow |= problem.is_defined and "partials" in problem.fields()
    return {
        "cuda.matmul.allow_tf32": tf32,
        "cudnn.allow_tf32": tf32,
        "cuda.matmul.allow_fp16_accumulation": arithmetic is not None and arithmetic.acc is arithmetic.out is F16,
        "cuda.matmul.allow_fp16_reduced_precision_reduction": narrow,
        "cuda.matmul.allow_bf16_reduced_precision_reduction": narrow,
    }


@contextlib.contextmanager
def switched(switches: Mapping[str, bool], attention: str = "") -> Iterator[None]:
    """They are put back afterwards."""
    with contextlib.ExitStack() as restore:
        for path, value in switches.items():
            *parents, name = path.split(".")
            owner = functools.reduce(getattr, parents, torch.backends)
            restore.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        if attention:
            restore.enter_context(sdpa_kernel(getattr(SDPBackend, ATTENTION[attention])))
        yield

"""A problem as a kernel: its switches, its forward call, and autograd for the way back."""

import contextlib
import re
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from kernelproof.backends.base import Kernel
from kernelproof.backends.pytorch import epilogue, layers, matmul
from kernelproof.backends.pytorch.defined import reference_kernel
from kernelproof.backends.pytorch.layers import Forward, Tensors
from kernelproof.backends.pytorch.switches import ATTENTION, switched
from kernelproof.errors import Unsupported
from kernelproof.ops.attention.problem import Attention
from kernelproof.ops.base import GRAD, Problem
from kernelproof.ops.conv.problem import Conv
from kernelproof.ops.defined.problem import Defined
from kernelproof.ops.matmul.grouped import GroupedMatmul
from kernelproof.ops.matmul.problem import Matmul
from kernelproof.ops.norm.problem import Norm

_MOST_LOGITS = 2**29  # The math implementation holds them all, several times over.
_NO_KERNEL = re.compile(
    r"No available kernel|No viable backend|no kernel found|STATUS_NOT_SUPPORTED|not implemented for '"
    r"|stride\(\d\) overflows"
)
# _scaled_mm and _grouped_mm take few layouts and types, and check their arguments.
_BAD_ARGUMENT = re.compile(
    r"must be|must have|should be|only supported|not supported|only support|requires|Invalid scaling|[Ee]xpected"
    r"|Only .* (is|are) supported|Invalid strides"
)
# What a runtime, a library or one of torch's own assertions reports is a fault, whatever words it uses.
_FAULT = re.compile(
    r"(CUDA|HIP)( driver)? error|(CU|HIP)BLAS_STATUS_|rocblas_status_|INTERNAL ASSERT|(?i:cutlass (cannot|error))"
)


def forward_for(problem: Problem, *, on_gpu: bool) -> tuple[Forward, bool]:
    """And whether it can write into `out`."""
    if isinstance(problem, Matmul):
        return matmul.matmul(problem, on_gpu=on_gpu)
    if isinstance(problem, GroupedMatmul):
        return matmul.grouped(problem, on_gpu=on_gpu), False
    if isinstance(problem, Attention):
        return layers.attention(problem), False
    if isinstance(problem, Conv):
        return layers.conv(problem, on_gpu=on_gpu), False
    if isinstance(problem, Norm):
        return layers.norm(problem, on_gpu=on_gpu), False
    raise Unsupported(f"the torch backend has no {problem.op}")


def differentiate(problem: Problem, forward: Forward, tensors: Tensors) -> dict[str, Tensor]:
    """The problem's outputs."""
    if not problem.differentiated:
        return forward(tensors)
    inputs = [tensors[name].requires_grad_() for name in problem.differentiated]
    with torch.enable_grad():
        out = forward({name: tensor for name, tensor in tensors.items() if name != GRAD})["out"]
        gradients = torch.autograd.grad(out, inputs, tensors[GRAD])
    return {output.name: gradient for output, gradient in zip(problem.outputs, gradients, strict=True)}


@dataclass(frozen=True)
class TorchKernel:
    problem: Problem
    attention: str = ""  # The implementation. Otherwise torch chooses.
    compile: Callable[[Forward], Forward] | None = None
    _forward: list[Forward] = field(default_factory=list, init=False)
    _returned: list[bool] = field(default_factory=list, init=False)  # Not empty once a call has gone through.

    def __call__(self, *operands: Tensor, grad: Tensor | None = None, **keywords: Any) -> object:
        problem, on_gpu = self.problem, operands[0].is_cuda
        given = {**dict(zip(problem.positional, operands, strict=True)), GRAD: grad, **keywords}
        tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}
        if not self._forward:
            forward, _ = forward_for(problem, on_gpu=on_gpu)
            self._forward.append(self.compile(forward) if self.compile else forward)
        with self._refusals(), switched(problem, on_gpu=on_gpu, attention=self.attention):
            found = differentiate(problem, self._forward[0], tensors)
        self._returned[:] = [True]
        return None if "out" in tensors else found

    @contextlib.contextmanager
    def _refusals(self) -> Iterator[None]:
        problem = self.problem
        logits = problem.batch * problem.heads * problem.len * problem.kv_len if isinstance(problem, Attention) else 0
        if self.attention == "math" and logits > _MOST_LOGITS:
            raise Unsupported("the math implementation would hold over 2^29 logits")
        choosy = isinstance(problem, GroupedMatmul) or (
            isinstance(problem, Matmul) and problem.arithmetic.dtype.kind in ("f8", "f4")
        )
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # A line for each implementation that does not apply.
                yield
        except (RuntimeError, ValueError) as error:
            if self.compile or self._returned:  # Calls differ only in their values, which torch does not refuse.
                raise
            may_be_argument_check = choosy and not _FAULT.search(str(error)) and not _is_from_epilogue(error)
            for line in str(error).splitlines():
                if _NO_KERNEL.search(line) or (may_be_argument_check and _BAD_ARGUMENT.search(line)):
                    raise Unsupported(
                        f"torch refuses it: {re.split(r'[.,;] (but )?[Gg]ot |[.] ', line.strip())[0][:200]}"
                    ) from error
            raise


def _is_from_epilogue(error: Exception) -> bool:
    return any(frame.filename == epilogue.__file__ for frame in traceback.extract_tb(error.__traceback__))


class _WithOut(TorchKernel):
    def __call__(self, *operands: Tensor, out: Tensor, **keywords: Any) -> object:  # type: ignore[override]
        return super().__call__(*operands, out=out, **keywords)


class _EveryAttention(TorchKernel):
    def variants(self, most: int | None) -> tuple[str, Mapping[str, Kernel]]:
        return self.attention, {name: replace(self, attention=name) for name in ATTENTION if name != self.attention}


def plain_kernel(problem: Problem, compile: Callable[[Forward], Forward] | None = None) -> Kernel:
    """It takes no `out`, and has no variants."""
    return reference_kernel(problem, compile) if isinstance(problem, Defined) else TorchKernel(problem, compile=compile)


def kernel_for(problem: Problem, on_gpu: bool, *, attention: str = "") -> Kernel:
    """Unless `attention` names one, each implementation of it is a variant."""
    if problem.is_defined:
        return plain_kernel(problem)
    _, writes = forward_for(problem, on_gpu=on_gpu)
    if not isinstance(problem, Attention):
        return _WithOut(problem) if writes else TorchKernel(problem)
    return TorchKernel(problem, attention) if attention else _EveryAttention(problem, next(iter(ATTENTION)))

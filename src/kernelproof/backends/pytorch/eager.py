"""A problem's torch call as a kernel: with its switches set, and autograd for the way back."""

import re
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernelproof.backends.pytorch.switches import switched
from kernelproof.errors import Unsupported
from kernelproof.ops.attention import SDPA_BACKENDS
from kernelproof.ops.base import GRAD, Kernel, Problem
from kernelproof.ops.torch_call import Forward, OwnKernel, Tensors, TorchCall
from kernelproof.ops.variant import Variant

Compile = Callable[[Any], Any]

_NO_KERNEL = re.compile(
    r"No available kernel|No viable backend|no kernel found|STATUS_NOT_SUPPORTED|not implemented for '"
    r"|stride\(\d\) overflows|could not find valid hipblaslt solution|is not supported for ROCm"
    r"|Accelerated SDPA only supports|operation not supported when calling `cusparseLt"
)
# What a function that takes few layouts and types says of the others.
_BAD_ARGUMENT = re.compile(
    r"must be|must have|should be|only supported|not supported|only support|requires|Invalid scaling|[Ee]xpected"
    r"|Only .* (is|are) supported|Invalid strides|does(n't| not) support"
)
# What a runtime, a library or one of torch's own assertions reports is a fault, whatever words it uses.
_FAULT = re.compile(
    r"(CUDA|HIP)( driver)? error|(CU|HIP)BLAS_STATUS_|rocblas_status_|INTERNAL ASSERT|(?i:cutlass (cannot|error))"
)


def is_fault(error: Exception) -> bool:
    """Whether an error is one that cannot be a refusal."""
    return bool(_FAULT.search(str(error)))


def variant_for(problem: Problem, on_gpu: bool, *, attention: str = "") -> Variant:
    """Unless `attention` names one implementation of it, each is a variant."""
    call = problem.op.torch_call(problem, on_gpu)
    if isinstance(call, OwnKernel):
        return Variant(kernel_of(problem, call, on_gpu))
    if not call.chooses_attention or attention:
        kind = _KernelWithOut if call.writes_out else TorchKernel
        return Variant(kind(problem, call, on_gpu, attention=attention))
    first, *others = (Variant(TorchKernel(problem, call, on_gpu, attention=name), name) for name in SDPA_BACKENDS)
    return Variant(first.kernel, discover=lambda most: (first.name, others))


def kernel_of(problem: Problem, call: TorchCall | OwnKernel, on_gpu: bool, compile: Compile | None = None) -> Kernel:
    """A kernel that takes no `out`, and leaves the choice of implementation to torch."""
    if isinstance(call, TorchCall):
        return TorchKernel(problem, call, on_gpu, compile=compile)
    function = compile(call.function) if compile else call.function

    def with_switches(*inputs: Tensor) -> object:
        try:
            with switched(call.allowed, on_gpu=on_gpu):
                return function(*inputs)
        except NotImplementedError as error:
            if compile or not _NO_KERNEL.search(str(error)):
                raise
            raise Unsupported(f"torch refuses it: {str(error).splitlines()[0][:200]}") from error

    return call.as_kernel(with_switches)


class TorchKernel:
    """Makes a `TorchCall`, and tells torch's refusals from its faults."""

    def __init__(
        self, problem: Problem, call: TorchCall, on_gpu: bool, *, attention: str = "", compile: Compile | None = None
    ) -> None:
        self._problem, self._call, self._on_gpu, self._attention = problem, call, on_gpu, attention
        self._forward: Forward = compile(call.forward) if compile else call.forward
        # Calls differ only in their values, which torch does not refuse.
        self._may_be_refused = compile is None

    def __call__(self, *operands: Tensor, grad: Tensor | None = None, **keywords: Any) -> object:
        if self._attention in self._call.refusals:
            raise Unsupported(self._call.refusals[self._attention])
        given = {**dict(zip(self._problem.positional, operands, strict=True)), GRAD: grad, **keywords}
        tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}
        try:
            with (
                warnings.catch_warnings(),
                switched(self._call.allowed, on_gpu=self._on_gpu, attention=self._attention),
            ):
                warnings.simplefilter("ignore")  # A line for each implementation that does not apply.
                found = self._outputs(tensors)
        except (RuntimeError, ValueError) as error:
            if self._may_be_refused and (reason := self._refusal(error)):
                raise Unsupported(f"torch refuses it: {reason}") from error
            raise
        self._may_be_refused = False
        return None if "out" in tensors else found

    def _outputs(self, tensors: Tensors) -> dict[str, Tensor]:
        problem = self._problem
        if not problem.differentiated:
            return self._forward(tensors)
        inputs = [tensors[name].requires_grad_() for name in problem.differentiated]
        with torch.enable_grad():
            out = self._forward({name: tensor for name, tensor in tensors.items() if name != GRAD})["out"]
            gradients = torch.autograd.grad(out, inputs, tensors[GRAD])
        return {spec.name: gradient for spec, gradient in zip(problem.outputs, gradients, strict=True)}

    def _refusal(self, error: Exception) -> str | None:
        """The first clause of an error that says that torch has no kernel for these arguments."""
        files = {frame.filename for frame in traceback.extract_tb(error.__traceback__)}
        is_from_library_call = self._call.checks_arguments and self._call.epilogue_file not in files
        may_be_argument_check = is_from_library_call and not is_fault(error)
        for line in str(error).splitlines():
            if _NO_KERNEL.search(line) or (may_be_argument_check and _BAD_ARGUMENT.search(line)):
                return re.split(r"[.,;] (but )?[Gg]ot |[.] ", line.strip())[0][:200]
        return None


class _KernelWithOut(TorchKernel):
    def __call__(self, *operands: Tensor, out: Tensor, **keywords: Any) -> object:  # type: ignore[override]
        return super().__call__(*operands, out=out, **keywords)

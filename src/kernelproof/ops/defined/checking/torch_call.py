"""A defined problem's own reference as the kernel of the torch backends."""

import functools
from collections.abc import Callable

from torch import Tensor

from kernelproof.ops.base import Kernel
from kernelproof.ops.defined.problem import Defined
from kernelproof.ops.defined.spec.calls import OnInputs, listed
from kernelproof.ops.torch_call import Allowed, OwnKernel


def torch_call(problem: Defined, on_gpu: bool) -> OwnKernel:
    allowed = Allowed(tf32=problem.tf32, narrow_partials=problem.partials is not None)
    return OwnKernel(problem.definition.reference, functools.partial(_as_kernel, problem), allowed)


def _as_kernel(problem: Defined, reference: Callable[..., object]) -> Kernel:
    def kernel(*inputs: Tensor, **_: object) -> list[Tensor]:
        """The reference may return a mutated input's new value, where a kernel must write it."""
        given = dict(zip(problem.positional, inputs, strict=True))
        own = {name: tensor.clone() if name in problem.in_place else tensor for name, tensor in given.items()}
        versions = {name: own[name]._version for name in problem.in_place}
        results = listed(reference(*own.values()))
        results = [each for each in results if not any(each is own[name] for name in problem.in_place)]
        for name in problem.in_place:
            is_written = own[name]._version != versions[name] or name in problem.definition.written
            given[name].copy_(own[name] if is_written else results.pop(0))
        return results

    return OnInputs(kernel)

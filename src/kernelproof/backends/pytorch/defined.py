"""A defined problem's own reference as the kernel, eager or compiled."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from kernelproof.backends.base import Kernel
from kernelproof.backends.pytorch.switches import switched
from kernelproof.ops.defined.calls import listed
from kernelproof.ops.defined.problem import Defined


def reference_kernel(problem: Defined, compile: Callable[[Any], Any] | None = None) -> Kernel:
    reference = compile(problem.definition.reference) if compile else problem.definition.reference

    def kernel(*inputs: Tensor, **_: object) -> list[Tensor]:
        """The reference may return a mutated input's new value, where a kernel must write it."""
        given = dict(zip(problem.positional, inputs, strict=True))
        own = {name: tensor.clone() if name in problem.in_place else tensor for name, tensor in given.items()}
        versions = {name: own[name]._version for name in problem.in_place}
        with switched(problem, on_gpu=inputs[0].is_cuda):
            results = listed(reference(*own.values()))
        results = [each for each in results if not any(each is own[name] for name in problem.in_place)]
        for name in problem.in_place:
            given[name].copy_(own[name] if own[name]._version != versions[name] else results.pop(0))
        return results

    return kernel

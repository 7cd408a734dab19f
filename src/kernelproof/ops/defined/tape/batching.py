"""Take one recorded step for many noisy runs at once, which lie along the first axis of every tensor."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from kernelproof.ops.defined.tape.steps import VIEW_OF_BITS, Step, take_exactly

aten = torch.ops.aten
_COPIES = ("to_copy", "copy", "clone", "convert_element_type")
_REDUCTIONS = (aten.amax.default, aten.amin.default, aten.sum.dim_IntList, aten.mean.dim)  # Their axes come second.


def take_for_all_runs(step: Step, arguments: list[Any], keywords: dict[str, Any], runs: int | None) -> list[Any]:
    if runs is None:
        return take_exactly(step, arguments, keywords)
    if not step.operands:
        return [result.expand(runs, *result.shape) for result in take_exactly(step, arguments, keywords)]

    def take(change: Callable[[Tensor], Tensor]) -> list[Any]:
        return take_exactly(
            step, _each(change, arguments), {key: _each(change, value) for key, value in keywords.items()}
        )

    if step.operator is VIEW_OF_BITS and arguments[0].ndim > 1:
        return take_exactly(step, arguments, keywords)
    is_pointwise = torch.Tag.pointwise in step.operator.tags or step.name in _COPIES
    if (
        is_pointwise
        and (step.operator.namespace == "aten" or step.name in _COPIES)
        and keywords.get("memory_format") in (None, torch.preserve_format)
    ):
        rank = 1 + max(len(slot.shape) for slot in step.operands)
        return take(
            lambda tensor: tensor if tensor.ndim == rank else tensor[(slice(None),) + (None,) * (rank - tensor.ndim)]
        )
    if step.operator in _REDUCTIONS and len(arguments) > 1 and arguments[1] and arguments[0].ndim > 1:
        values, axes, *rest = arguments
        return take_exactly(step, [values, [1 + axis % (values.ndim - 1) for axis in axes], *rest], keywords)
    if step.operator is aten.bmm.default:
        return [arguments[0] @ arguments[1]]
    if not step.operator._schema.is_mutable:
        tensors: list[Tensor] = []
        _each(tensors.append, [arguments, list(keywords.values())])

        def one_run(*own: Tensor) -> list[Any]:
            remaining = iter(own)
            return take(lambda _: next(remaining))

        # vmap may have no rule for this operator, or for its results.
        with contextlib.suppress(RuntimeError, ValueError), _no_fallback():
            return list(torch.vmap(one_run)(*tensors))
    by_run = [take(lambda tensor: tensor[run]) for run in range(runs)]  # noqa: B023
    return [torch.stack(results) if isinstance(results[0], Tensor) else None for results in zip(*by_run, strict=True)]


@contextlib.contextmanager
def _no_fallback() -> Iterator[None]:
    """vmap's own loop over the runs writes a warning to the user's terminal, so it is to raise instead."""
    functorch: Any = torch._C._functorch
    was_enabled = functorch._is_vmap_fallback_enabled()
    functorch._set_vmap_fallback_enabled(False)
    try:
        yield
    finally:
        functorch._set_vmap_fallback_enabled(was_enabled)


def _each(change: Callable[[Tensor], Any], argument: Any) -> Any:
    if isinstance(argument, list):
        return [_each(change, part) for part in argument]
    return change(argument) if isinstance(argument, Tensor) else argument

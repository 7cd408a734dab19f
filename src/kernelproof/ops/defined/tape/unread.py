"""Find the elements of a reference's inputs that no output depends on, such as a cache's unused slots.

Only views, indexes and masks count, and only those that come from integers. So the answer holds whatever the floating
values are, NaN included, and is the same on every device. A value that is multiplied by zero counts as read.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelproof.ops.defined.tape import operators
from kernelproof.ops.defined.tape.memory import Slot, widened
from kernelproof.ops.defined.tape.steps import Step, Tape, take_exactly

# Where all operands are ones, the gradient of these is not zero for exactly the elements that they read.
_TRACEABLE = (
    operators.MOVES
    | operators.CASTS
    | {"addmm", "addmv", "amax", "amin", "baddbmm", "bmm", "cumsum", "dot", "index_add", "index_put", "mean", "mm"}
    | {"mv", "scatter_add", "sum"}
)


def unread_elements(tape: Tape, inputs: Mapping[Slot, Tensor], outputs: Sequence[Slot]) -> dict[Slot, Tensor]:
    """A mask for each floating input."""
    floating = {slot: values for slot, values in inputs.items() if slot.is_float}
    if any(slot.dtype.is_complex for slot in tape.slots):
        return {slot: torch.zeros_like(values, dtype=torch.bool) for slot, values in floating.items()}
    integers = _Integers(tape.device)
    tape.replay([], integers, inputs)
    needs = _Needs(tape.device, [*tape.slots, *inputs, *outputs])
    for slot in outputs:
        needs.add(slot)
    for step in reversed(tape.steps):
        if any(slot in needs for slot in step.results if slot):
            _pass_needs_on(step, needs, integers.arguments.get(step))
    return {slot: needs.of(slot) == 0 for slot in floating}


class _Integers:
    """Takes the steps that work on integers and masks alone, and keeps those that traceable steps are given."""

    def __init__(self, device: torch.device) -> None:
        self.arguments: dict[Step, list[Any]] = {}
        self._device = device
        self._from_floats: set[int] = set()  # Storages.

    def __call__(self, step: Step, arguments: list[Any], keywords: dict[str, Any]) -> list[Any]:
        read, results = operators.read_operands(step), [slot for slot in step.results if slot]
        if not any(slot.storage in self._from_floats for slot in read):
            if not any(slot.is_float for slot in (*read, *results)):
                return take_exactly(step, arguments, keywords)
            if _is_traceable(step):
                self.arguments[step] = _copy_integers(arguments)
        self._from_floats.update(slot.storage for slot in results if not slot.is_float)
        return [
            slot and torch.zeros(slot.shape, dtype=widened(slot.dtype), device=self._device) for slot in step.results
        ]


class _Needs:
    """Which elements some output depends on, for each storage that has any."""

    def __init__(self, device: torch.device, slots: Sequence[Slot]) -> None:
        self._device = device
        self._storages: dict[int, Tensor] = {}
        self._lengths: dict[int, int] = {}
        for slot in slots:
            self._lengths[slot.storage] = max(self._lengths.get(slot.storage, 0), slot.offset + slot.span)

    def __contains__(self, slot: Slot) -> bool:
        return slot.storage in self._storages

    def of(self, slot: Slot) -> Tensor:
        """A view that is zero where an element is not needed."""
        if slot not in self:
            self._storages[slot.storage] = torch.zeros(self._lengths[slot.storage], device=self._device)
        return self._storages[slot.storage].as_strided(slot.shape, slot.strides, slot.offset)

    def add(self, slot: Slot, where: Tensor | None = None) -> None:
        """Mark all of a slot's elements, or those where a tensor of its shape is not zero."""
        view = self.of(slot)
        is_needed = torch.ones_like(view) if where is None else (where != 0).to(view.dtype)
        # Elements of a view may share their memory, which only a sum by index gets right.
        places = torch.full((), slot.offset, device=self._device)
        for length, stride in zip(slot.shape, slot.strides, strict=True):
            places = places[..., None] + stride * torch.arange(length, device=self._device)
        self._storages[slot.storage].index_add_(0, places.reshape(-1), is_needed.reshape(-1))


def _pass_needs_on(step: Step, needs: _Needs, arguments: list[Any] | None) -> None:
    """Mark the elements of a step's operands that the needed elements of its results come from."""
    result, read = step.results[0], operators.read_operands(step)
    is_known = len(step.results) == 1 and (arguments is not None or operators.is_pointwise(step))
    if result is None or not result.is_float or not is_known or not math.prod(result.shape):
        for slot in read:
            needs.add(slot)
        return
    needed = needs.of(result).double()
    if step.operator._schema.is_mutable:  # What lay there before is needed only if the step reads it.
        needs.of(result).zero_()
    if arguments is None:
        traced = {slot: needed.sum_to_size(slot.shape) for slot in read if slot.is_float}
    else:
        traced = _traced(step, arguments, needed)
    for slot in read:
        needs.add(slot, traced.get(slot))


def _traced(step: Step, arguments: list[Any], needed: Tensor) -> dict[Slot, Any]:
    """A tensor for each floating operand, which is not zero where the needed results read it."""
    leaves: list[tuple[Slot, Tensor]] = []

    def with_ones(recorded: Any, given: Any) -> Any:
        if isinstance(recorded, Slot) and recorded.is_float:
            leaves.append((recorded, needed.new_ones(recorded.shape, requires_grad=True)))
            return leaves[-1][1].clone()  # The step may write to it.
        return list(map(with_ones, recorded, given)) if isinstance(given, list) else given

    try:
        with torch.enable_grad():
            (found,) = take_exactly(step, with_ones(step.arguments, arguments), step.keywords)
        gradients = torch.autograd.grad(found, [leaf for _, leaf in leaves], needed, materialize_grads=True)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # It has no floating operand, or this form of it has no gradient.
        return {}
    return {
        slot: sum(each for (own, _), each in zip(leaves, gradients, strict=True) if own == slot) for slot, _ in leaves
    }


def _is_traceable(step: Step) -> bool:
    """The operators of other namespaces, which decompositions bring, have no gradients."""
    has_only_plain_keywords = not any(isinstance(each, Slot) for each in step.keywords.values())
    return step.name in _TRACEABLE and step.operator.namespace == "aten" and has_only_plain_keywords


def _copy_integers(argument: Any) -> Any:
    """A copy of an operator's arguments that later steps cannot change, and that holds no floating tensor."""
    if isinstance(argument, list):
        return list(map(_copy_integers, argument))
    if isinstance(argument, Tensor):
        return None if argument.is_floating_point() else argument.clone()
    return argument

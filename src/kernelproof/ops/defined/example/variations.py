"""Vary the integers and masks of an example that would let a kernel ignore them, as a mask that is all true does.

The kernel may rely on more than the reference checks, so each variation stays near the example.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from kernelproof.errors import InputError
from kernelproof.numerics.formats import BOOL
from kernelproof.ops.defined.bound.non_finite import MASKED_LOGIT
from kernelproof.ops.defined.draws.structured import EXAMPLES_DRAW, Kept, Variation
from kernelproof.ops.defined.probing.probe import Probe
from kernelproof.ops.defined.spec import reference
from kernelproof.ops.defined.spec.inputs import Input
from kernelproof.ops.defined.spec.missing_operators import with_missing_operators
from kernelproof.ops.defined.tape.steps import name_of

_MOST_TRIED_WHOLE = 1 << 24  # Values of an example.
_FEWEST_DRAWS, _MOST_DRAWS = 4, 16  # In search of one on which a variation changes the results.
_ROUNDOFFS = 8  # Of the largest result. Another order of the same terms may change a sum so much.
_BYTE_STEPS = 4  # A byte is no length, but perhaps an exponent.
_MOST_RAISED = 3
_OVER_LOGITS = ("softmax", "log_softmax", "safe_softmax", "logsumexp", "amax", "max")


class _EmptyLines(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Watches for a softmax or a maximum of nothing but masked logits. With -1e9 for -Inf, no NaN would show that."""

    has_met_one = False

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if name_of(operator) in _OVER_LOGITS and len(arguments) > 1 and not isinstance(arguments[1], Tensor):
            logits, axes = arguments[:2]
            self.has_met_one |= bool((logits.double().amax(axes) <= MASKED_LOGIT).any())
        return operator(*arguments, **(keywords or {}))


def with_zeros_raised(
    function: Callable[..., Any], examples: Mapping[str, Tensor], names: Collection[str]
) -> dict[str, Tensor]:
    """Ones for those of these integers that are all zero, if the reference takes that on the whole example.

    A larger offset or index may be out of range, which no small piece of the example would show.
    """
    raised: dict[str, Tensor] = {}
    if sum(each.numel() for each in examples.values()) > _MOST_TRIED_WHOLE:
        return raised
    for name in (name for name in names if _constant(examples[name]) == 0):
        ones = torch.ones_like(examples[name])
        tried = {**examples, **raised, name: ones}
        try:
            copies = [each.to("cpu", copy=True) for each in tried.values()]
            with reference.blamed(), torch.no_grad(), torch.device("cpu"), with_missing_operators(copies):
                function(*copies)
        except InputError:
            continue
        raised[name] = ones
    return raised


def with_floating_masks(
    inputs: Sequence[Input],
    probe_of: Callable[[Sequence[Input]], Probe],
    sizes: Mapping[str, int],
    examples: Mapping[str, Tensor],
) -> list[Input]:
    """Keep those of these examples that are floating masks of ones. Like any other mask, they are varied later.

    A weight of ones looks the same. A mask is called so, or the reference only asks whether its values are zero.
    """
    inputs = list(inputs)
    for number, spec in enumerate(inputs):
        example = examples.get(spec.name)
        if example is None or not spec.is_wide or spec.is_parameter or example.numel() == 1 or _constant(example) != 1:
            continue

        def probe_with(variation: Variation | None, number: int = number, example: Tensor = example) -> Probe:
            kept = Kept(example, inputs[number].dims, variation=variation)
            return probe_of([*inputs[:number], replace(inputs[number], make=kept), *inputs[number + 1 :]])

        if "mask" not in spec.name.lower():
            plain, raised, flipped = map(probe_with, (None, _raised, _flipping(example)))
            if not _gives_the_same(plain, raised, sizes) or _gives_the_same(plain, flipped, sizes):
                continue
        inputs[number] = replace(spec, make=Kept(example, spec.dims), domain="", range=())
    return inputs


def with_variations(
    inputs: Sequence[Input],
    probe_of: Callable[[Sequence[Input]], Probe],
    sizes: Mapping[str, int],
    *,
    lengths: Sequence[int],
    written: Collection[str],
    raised: Collection[str],
) -> list[Input]:
    """Vary each kept input that a kernel could ignore, or else mark it. `lengths` has the example's axes, in order."""
    inputs = list(inputs)
    for number, spec in enumerate(inputs):
        kept = spec.make
        if not isinstance(kept, Kept) or spec.is_parameter or spec.name in written:
            continue
        is_mask_of_ones = spec.is_wide and _constant(kept.example) == 1
        if not (is_mask_of_ones or (spec.format.is_integer and _can_be_ignored(kept.example, lengths))):
            continue
        inputs[number] = replace(spec, make=replace(kept, can_be_ignored=True))
        if variation := _variation(kept.example, lengths, may_rise=spec.name in raised):
            varied = [*inputs[:number], replace(spec, make=replace(kept, variation=variation)), *inputs[number + 1 :]]
            if _changes_only_values(probe_of(inputs), probe_of(varied), sizes, may_divide=spec.format is not BOOL):
                inputs = varied
    return inputs


def _can_be_ignored(example: Tensor, lengths: Collection[int]) -> bool:
    return (
        _constant(example) is not None
        or any(map(_step, (example, example.flatten())))
        or _cuts_evenly(example, lengths)
    )


def _variation(example: Tensor, lengths: Sequence[int], *, may_rise: bool) -> Variation | None:
    if (value := _constant(example)) is None:
        # The bounds of parts must stay in order, and an argument may state their distance.
        if _cuts_evenly(example, lengths) or 1 not in (_step(example), _step(example.flatten())):
            return None
        return functools.partial(_shuffled, by_line=_step(example.flatten()) != 1)
    if value == 1 or example.dtype is torch.bool or may_rise:
        return _flipping(example)
    # The sizes of groups must keep their sum. Lengths may add up to an axis too, but hardly to the very first.
    total = value * example.numel()
    are_parts_of_an_axis = total in lengths and (value not in lengths or value < total == lengths[0])
    if value <= 0 or are_parts_of_an_axis:
        return None
    return _slightly_lowered if example.itemsize == 1 else _lowered


def _constant(example: Tensor) -> float | None:
    """The one value that a tensor holds, if it has no other."""
    first = example[(0,) * example.ndim]
    return first.item() if bool((example == first).all()) else None


def _step(example: Tensor) -> float | None:
    """The distance from each value to the next along the last axis, if it is the same everywhere."""
    start = example[(0,) * (example.ndim - 1)][:3].tolist()
    is_even = start == [0, 1] or (len(start) == 3 and start[1] - start[0] == start[2] - start[1])
    return _constant(example.long().diff()) if is_even and example.dtype is not torch.bool else None


def _cuts_evenly(example: Tensor, lengths: Collection[int]) -> bool:
    """Whether a list has the ends of equal parts of an axis, perhaps after a zero."""
    if example.ndim != 1 or example.dtype is torch.bool or int(example[-1]) not in lengths:
        return False
    ends = example.long()[0 if int(example[0]) else 1 :]
    return _constant(ends.diff(prepend=ends.new_zeros(1))) is not None


def _flipping(example: Tensor) -> Variation:
    long = (axis for axis in range(example.ndim) if example.shape[axis] > 1 and example.stride(axis))
    return functools.partial(_with_flipped_ends, axis=max(long, default=None))


def _with_flipped_ends(values: Tensor, generator: torch.Generator, *, axis: int | None) -> Tensor:
    """Swap 0 and 1 in the end of each line, as padding does. Its first value stays, so no line is left empty."""
    if axis is None:
        return 1 - values
    lines = values.movedim(axis, -1)
    length = lines.shape[-1]
    ends = torch.randint(1, max(length, 2), (*lines.shape[:-1], 1), generator=generator)
    return torch.where(torch.arange(length) < ends, lines, 1 - lines).movedim(-1, axis)


def _raised(values: Tensor, generator: torch.Generator) -> Tensor:
    return values + torch.randint(_MOST_RAISED + 1, values.shape, generator=generator)


def _lowered(values: Tensor, generator: torch.Generator) -> Tensor:
    """Values from 1 to the example's, which are valid as lengths and as indexes. Each power of two is as likely."""
    shares = torch.rand(values.shape, generator=generator, dtype=torch.float64)
    return ((values + 1) ** shares).long().minimum(values)


def _slightly_lowered(values: Tensor, generator: torch.Generator) -> Tensor:
    return (values - torch.randint(1, _BYTE_STEPS + 1, values.shape, generator=generator)).clamp(min=1)


def _shuffled(values: Tensor, generator: torch.Generator, *, by_line: bool) -> Tensor:
    """Move each value to another place of its line, or of the whole tensor."""
    lines = values.reshape(-1, values.shape[-1] if by_line else values.numel())
    cycle = torch.rand(lines.shape, generator=generator).argsort(1)
    return lines.scatter(1, cycle, lines.gather(1, cycle.roll(1, 1))).reshape(values.shape)


def _gives_the_same(plain: Probe, varied: Probe, sizes: Mapping[str, int]) -> bool:
    try:
        with reference.blamed():
            before, after = (each.run(each.draw(sizes)).outputs.values() for each in (plain, varied))
    except InputError:
        return False
    return all(old.shape == new.shape and not _differ(old, new) for old, new in zip(before, after, strict=True))


def _changes_only_values(plain: Probe, varied: Probe, sizes: Mapping[str, int], *, may_divide: bool) -> bool:
    """Whether the reference takes the varied input, and gives other results of the same shapes, with no new NaN.

    If it may divide by the input, there must be no new +Inf either. A mask may well bring -Inf, but it must not hide
    a whole line of logits, on which correct kernels disagree.
    """
    signs_of_misuse = (torch.isnan, torch.isposinf) if may_divide else (torch.isnan,)
    has_changed = False
    draws = (draw for draw in itertools.count() if draw != EXAMPLES_DRAW)
    for count, draw in enumerate(itertools.islice(draws, _MOST_DRAWS), 1):
        try:
            with reference.blamed():
                (before, was_empty), (after, is_empty) = (_watched_run(each, sizes, draw) for each in (plain, varied))
        except InputError:
            return False
        if is_empty and not was_empty:
            return False
        if [each.shape for each in before] != [each.shape for each in after]:
            return False
        for old, new in zip(before, after, strict=True):
            if any(sign(new.double()).any() and not sign(old.double()).any() for sign in signs_of_misuse):
                return False
            has_changed |= _differ(old, new)
        if has_changed and count >= _FEWEST_DRAWS:
            break
    return has_changed


def _watched_run(probe: Probe, sizes: Mapping[str, int], draw: int) -> tuple[list[Tensor], bool]:
    """The outputs, and whether some line of logits was all masked."""
    drawn = probe.draw(sizes, draw)
    with _EmptyLines() as watcher:  # type: ignore[no-untyped-call]
        return list(probe.run(drawn).outputs.values()), watcher.has_met_one


def _differ(old: Tensor, new: Tensor) -> bool:
    if not old.numel():
        return False
    fmt, largest = reference.format_of(old), float(old.double().nan_to_num(0, 0, 0).abs().max())
    room = 0.0 if fmt.is_integer or fmt.itemsize == 1 else _ROUNDOFFS * fmt.roundoff * largest
    return not torch.allclose(old.double(), new.double(), rtol=0, atol=room, equal_nan=True)

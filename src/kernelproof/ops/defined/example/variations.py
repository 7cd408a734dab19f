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

from kernelproof.errors import InputError
from kernelproof.ops.defined.draws.structured import EXAMPLES_DRAW, Kept, Variation
from kernelproof.ops.defined.probing.probe import Probe
from kernelproof.ops.defined.spec import reference
from kernelproof.ops.defined.spec.inputs import Input

_MOST_TRIED_WHOLE = 1 << 24  # Values of an example.
_FEWEST_DRAWS, _MOST_DRAWS = 4, 16  # In search of one on which a variation changes the results.
_ROUNDOFFS = 8  # Of the largest result. Another order of the same terms may change a sum so much.
_BYTE_STEPS = 4  # A byte is no length, but perhaps an exponent.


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
            with reference.blamed(), torch.no_grad(), torch.device("cpu"):
                function(*(each.to("cpu", copy=True) for each in tried.values()))
        except InputError:
            continue
        raised[name] = ones
    return raised


def with_variations(
    inputs: Sequence[Input],
    probe_of: Callable[[Sequence[Input]], Probe],
    sizes: Mapping[str, int],
    *,
    lengths: Collection[int],
    written: Collection[str],
    raised: Collection[str],
) -> list[Input]:
    """Vary each kept input that a kernel could ignore, or else mark it. `lengths` are those of the example's axes."""
    inputs = list(inputs)
    for number, spec in enumerate(inputs):
        kept = spec.make
        if not isinstance(kept, Kept) or not spec.format.is_integer or spec.is_parameter or spec.name in written:
            continue
        if not _can_be_ignored(kept.example, lengths):
            continue
        inputs[number] = replace(spec, make=replace(kept, can_be_ignored=True))
        if variation := _variation(kept.example, lengths, may_rise=spec.name in raised):
            varied = [*inputs[:number], replace(spec, make=replace(kept, variation=variation)), *inputs[number + 1 :]]
            if _changes_only_values(probe_of(inputs), probe_of(varied), sizes):
                inputs = varied
    return inputs


def _can_be_ignored(example: Tensor, lengths: Collection[int]) -> bool:
    return (
        _constant(example) is not None
        or _counts_up(example)
        or _counts_up(example.flatten())
        or _has_even_starts(example, lengths)
    )


def _variation(example: Tensor, lengths: Collection[int], *, may_rise: bool) -> Variation | None:
    if (value := _constant(example)) is None:
        if _has_even_starts(example, lengths):  # They must stay in order, and an argument may state their distance.
            return None
        return functools.partial(_shuffled, by_line=_counts_up(example))
    if value == 1 or example.dtype is torch.bool or may_rise:
        long = (axis for axis in range(example.ndim) if example.shape[axis] > 1 and example.stride(axis))
        return functools.partial(_with_flipped_ends, axis=max(long, default=None))
    are_parts_of_an_axis = value * example.numel() in lengths and value not in lengths
    if value <= 0 or are_parts_of_an_axis:
        return None
    return _slightly_lowered if example.itemsize == 1 else _lowered


def _constant(example: Tensor) -> int | None:
    """The one value that a tensor of integers holds, if it has no other."""
    first = example[(0,) * example.ndim]
    return int(first) if bool((example == first).all()) else None


def _counts_up(example: Tensor) -> bool:
    """Whether each line along the last axis is 0, 1, 2, ..."""
    if example.dtype is torch.bool or example[(0,) * (example.ndim - 1)][:2].tolist() != [0, 1]:
        return False
    return bool((example.long() == torch.arange(example.shape[-1], device=example.device)).all())


def _has_even_starts(example: Tensor, lengths: Collection[int]) -> bool:
    """Whether a list cuts an axis into equal parts, from its start to its end."""
    if example.ndim != 1 or len(example) < 3 or int(example[0]) or int(example[-1]) not in lengths:
        return False
    return _constant(example.long().diff()) is not None


def _with_flipped_ends(values: Tensor, generator: torch.Generator, *, axis: int | None) -> Tensor:
    """Swap 0 and 1 in the end of each line, as padding does. Its first value stays, so no line is left empty."""
    if axis is None:
        return 1 - values
    lines = values.movedim(axis, -1)
    length = lines.shape[-1]
    ends = torch.randint(1, max(length, 2), (*lines.shape[:-1], 1), generator=generator)
    return torch.where(torch.arange(length) < ends, lines, 1 - lines).movedim(-1, axis)


def _lowered(values: Tensor, generator: torch.Generator) -> Tensor:
    """Smaller values from 1 on, which are valid as lengths and as indexes. Each power of two is as likely."""
    shares = torch.rand(values.shape, generator=generator, dtype=torch.float64)
    return (values**shares).long()


def _slightly_lowered(values: Tensor, generator: torch.Generator) -> Tensor:
    return (values - torch.randint(1, _BYTE_STEPS + 1, values.shape, generator=generator)).clamp(min=1)


def _shuffled(values: Tensor, generator: torch.Generator, *, by_line: bool) -> Tensor:
    """Move each value to another place of its line, or of the whole tensor."""
    lines = values.reshape(-1, values.shape[-1] if by_line else values.numel())
    cycle = torch.rand(lines.shape, generator=generator).argsort(1)
    return lines.scatter(1, cycle, lines.gather(1, cycle.roll(1, 1))).reshape(values.shape)


def _changes_only_values(plain: Probe, varied: Probe, sizes: Mapping[str, int]) -> bool:
    """Whether the reference takes the varied input, and gives other results of the same shapes, with no new NaN."""
    has_changed = False
    draws = (draw for draw in itertools.count() if draw != EXAMPLES_DRAW)
    for count, draw in enumerate(itertools.islice(draws, _MOST_DRAWS), 1):
        try:
            with reference.blamed():
                before, after = (each.run(each.draw(sizes, draw)).outputs.values() for each in (plain, varied))
        except InputError:
            return False
        if [each.shape for each in before] != [each.shape for each in after]:
            return False
        for old, new in zip(before, after, strict=True):
            if new.double().isnan().any() and not old.double().isnan().any():
                return False
            has_changed |= _differ(old, new)
        if has_changed and count >= _FEWEST_DRAWS:
            break
    return has_changed


def _differ(old: Tensor, new: Tensor) -> bool:
    if not old.numel():
        return False
    fmt, largest = reference.format_of(old), float(old.double().nan_to_num(0, 0, 0).abs().max())
    room = 0.0 if fmt.is_integer or fmt.itemsize == 1 else _ROUNDOFFS * fmt.roundoff * largest
    return not torch.allclose(old.double(), new.double(), rtol=0, atol=room, equal_nan=True)

"""The values of a defined problem's inputs, for each call. A tensor is drawn as lines along its last axis."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from kernelproof.numerics import random
from kernelproof.numerics.arrays import Array, Arrays, Indexes, Math, elementwise
from kernelproof.numerics.formats import BF16, BOOL, Format
from kernelproof.numerics.index_maps import Shuffle, shuffled
from kernelproof.numerics.rounding import power_of_two
from kernelproof.ops.defined.draws import dominance, structured
from kernelproof.ops.defined.draws.distributions import (
    BEYOND_F16,
    INF,
    LARGE,
    NAN,
    OFFSET,
    OWN,
    PEAKS,
    SMALL,
    STRETCHES,
    UNREAD,
    ZEROS,
    is_shaped,
)
from kernelproof.ops.defined.draws.pools import UNUSED_CODES
from kernelproof.ops.defined.spec.inputs import Input

# exp overflows f32 from 89, and a square overflows f16 from 256. An eps of 1e-6 matters beside small squares.
_SCALES = {LARGE: 2.0**7, SMALL: 2.0**-10}
_MEAN = 112.0
_HUGE = 2.0**17
ZERO_SHARE = 1 / 16
_SHORT_SHARE, _MOST_SHORT_BITS = 1 / 8, 12  # Of values with few bits after the point, many of which are ties of a cast.
_FURTHER_SHARE = 1 / 4  # Of a range's `or` value.


class _Call(NamedTuple):
    """The call that an input is drawn for."""

    key: int
    distribution: str
    draw: int
    input: int  # The place of this input among all.
    is_spoiled: bool  # It gets the distribution's NaN or Inf.


class _Place(NamedTuple):
    """One element of a tensor."""

    line: Array
    column: Array
    columns: Array


class _Spoiling(NamedTuple):
    """A value that is not finite, in each of a few lines."""

    value: Array
    other_value: Array  # The lines take turns at the two.
    lines: Shuffle
    spoiled_lines: Array
    masked_line: Array  # The rank of a line that starts with a run of -Inf, as after a mask; -1 for none.


class _Range(NamedTuple):
    low: Array
    high: Array
    further: Array
    further_count: Array
    ends_count: Array  # How many elements hold the range's very ends.
    elements: Shuffle


def draw_inputs(
    xp: Arrays,
    key: int,
    inputs: Sequence[Input],
    sizes: Mapping[str, int],
    free: Sequence[str],
    distribution: str,
    *,
    draw: int,
    broadcast: Mapping[str, Collection[int]] | None = None,
    pools: Collection[str] = (),
) -> dict[str, Array]:
    """A table for each input. `draw` counts the calls with this distribution, and `broadcast` has constant axes.

    No index refers to the last entries of the sizes in `pools`.
    """
    # One NaN in a weight could leave nothing else to check.
    fitting = [each for each in inputs if _non_finite(each, distribution)]
    spoiled = [each for each in fitting if set(each.dims) & set(free)] or fitting[:1]
    index_sizes = {name: size - UNUSED_CODES * (name in pools) for name, size in sizes.items()}
    drawn = {}
    for number, each in enumerate(inputs):
        whole, own_sizes = each.shape(sizes), index_sizes if each.range else sizes
        axes = (broadcast or {}).get(each.name, ())
        shape = stored_shape(whole, axes)
        spec = replace(each, make=each.own_values, range=()) if distribution == OWN and each.own_values else each
        if spec.make:
            if distribution == OWN or (not distribution and draw == structured.EXAMPLES_DRAW):
                spec = structured.unvaried(spec)
            values = structured.made(xp, key, spec, own_sizes)[(*map(slice, shape), ...)]
        elif each.is_drawn_freely:
            call = _Call(key, distribution, draw, number, is_spoiled=each in spoiled)
            values = _free_values(xp, call, each, shape, own_sizes, free)
        else:
            turn = key if distribution else draw
            values = structured.draw(xp, random.random_key(key, each.name), each, shape, own_sizes, turn)
        drawn[each.name] = expanded(xp, values, whole)
    return drawn


def _free_values(
    xp: Arrays, call: _Call, spec: Input, shape: tuple[int, ...], sizes: Mapping[str, int], free: Sequence[str]
) -> Array:
    key, distribution, fmt = random.random_key(call.key, spec.name), call.distribution, spec.format
    lines, columns = math.prod(shape[:-1]), shape[-1] if shape else 1
    place = _Place(Indexes(lines, -2), Indexes(columns), columns)
    if spec.range or fmt is BOOL:
        limits = _range_of(spec, sizes, lines * columns, is_first=distribution in ("", UNREAD) and not call.draw)
        values = _within(xp, key, place, limits, fmt=fmt, has_chosen_values=fmt.is_integer or len(spec.range) > 2)
    else:
        spoiling = _spoiling(_non_finite(spec, distribution), lines) if call.is_spoiled else None
        # Each input has its own huge column. Products of two huge values would leave few results certain.
        huge_column = (call.key + call.input) % columns if distribution == BEYOND_F16 and fmt is BF16 else -1
        scale = _SCALES.get(distribution, spec.scale)
        shaping = (scale, _MEAN if distribution == OFFSET else 0.0, huge_column)
        values = _unbounded(xp, key, place, shaping, spoiling, fmt=fmt, is_positive=spec.domain == "positive")
    if spec.has_both_signs:
        values = _with_signs(xp, values, random.random_key(key, "signs"), place)
    if distribution == ZEROS and not spec.is_confined:
        first_index = math.prod(shape[1:]) if shape else 0
        values = _with_zeros(xp, values, random.random_key(key), place, first_index, is_mask=fmt is BOOL)
    if distribution == ZEROS:
        values = _with_exact_values(xp, call, spec, values, place, shape)
    values = values.reshape(shape)
    if distribution not in (PEAKS, STRETCHES) or fmt.is_integer or not is_shaped(spec, free):
        return values
    axes = [axis for axis, dim in enumerate(spec.dims) if dim not in free and shape[axis] > 1]
    if distribution == PEAKS:
        return dominance.with_peaks(xp, random.random_key(key), values, spec, sizes, axes, call.draw)
    return dominance.with_stretches(xp, values, spec, sizes, axes)


def _with_exact_values(
    xp: Arrays, call: _Call, spec: Input, values: Array, place: _Place, shape: tuple[int, ...]
) -> Array:
    """Scatter the example's zeros and ones. Zeros also fill the first index, and each other value has a last element.

    Inputs of one shape get them in the same places, as after padding.
    """
    key, count = random.random_key(call.key, "exact values"), math.prod(shape)
    first_index = 1 if spec.is_parameter else math.prod(shape[1:])  # A weight has no rows of padding.
    for number, exact in enumerate(spec.exact_values):
        filled = (count - 1 - number, count - number) if exact else (0, first_index)
        values = _with_value(xp, values, key, place, exact, (exact + 1) * ZERO_SHARE, filled)
    return values


def with_poison(
    xp: Arrays,
    inputs: Sequence[Input],
    drawn: Mapping[str, Array],
    unread: Mapping[str, Array],
    broadcast: Mapping[str, Collection[int]] | None = None,
) -> dict[str, Array]:
    """Put NaN into the unread elements of each input that may hold it."""
    poisoned = dict(drawn)
    for each in inputs:
        if each.may_be_nan and each.name in unread:
            is_read = ~unread[each.name]
            for axis in (broadcast or {}).get(each.name, ()):
                is_read = xp.max(is_read, axis)
            poisoned[each.name] = _nan_unless(xp, drawn[each.name], is_read)
    return poisoned


def stored_shape(shape: tuple[int, ...], broadcast_axes: Collection[int]) -> tuple[int, ...]:
    return tuple(1 if axis in broadcast_axes else length for axis, length in enumerate(shape))


def expanded(xp: Arrays, table: Array, shape: tuple[int, ...]) -> Array:
    return table if table.shape == shape else xp.contiguous(xp.broadcast_to(table, shape))


def _range_of(spec: Input, sizes: Mapping[str, int], count: int, *, is_first: bool) -> _Range:
    low, high, *further = spec.held_limits(sizes) or (0.0, 1.0)
    # A float's end is too often a pole, as 0 is for log. One or two integers would never be anything but the ends.
    ends = 2 if spec.format.is_integer and (is_first or count > 2) else 0
    further_count = round(count * _FURTHER_SHARE) if further else 0
    return _Range(low, high, further[0] if further else 0.0, further_count, ends, Shuffle.of(count))


def _non_finite(spec: Input, distribution: str) -> tuple[float, ...]:
    """The values that a distribution puts into an input. A type without Inf has NaN in its place."""
    if distribution == INF and spec.format.has_inf:
        return spec.infinities
    return (math.nan,) if distribution in (NAN, INF) and spec.may_be_nan else ()


def _spoiling(values: Sequence[float], lines: int) -> _Spoiling:
    masked_line = lines - 1 if -math.inf in values and lines > 2 else -1
    return _Spoiling(values[0], values[-1], Shuffle.of(lines), -(-lines // 16), masked_line)


@elementwise
def _nan_unless(xp: Math, value: Array, is_kept: Array) -> Array:
    return xp.where(is_kept, value, math.nan)


@elementwise
def _within(xp: Math, key: Array, place: _Place, limits: _Range, *, fmt: Format, has_chosen_values: bool) -> Array:
    bits = random.random_grid(xp, key, place.line, place.column)
    share = random.uniform(xp, bits) + random.uniform(xp, random.more_bits(xp, bits) >> 11 << 11) * 2.0**-32
    if fmt.is_integer:
        value = xp.minimum(limits.low + xp.to_float(xp.to_int(share * (limits.high - limits.low + 1))), limits.high)
    else:
        value = limits.low + share * limits.high - share * limits.low
    if not has_chosen_values:
        return xp.round(value, fmt)
    rank = shuffled(xp, xp.mix(key), place.line * place.columns + place.column, limits.elements)
    value = xp.where((rank >= 2) & (rank < 2 + limits.further_count), limits.further, value)
    value = xp.where(rank < limits.ends_count, xp.where(rank == 0, limits.high, limits.low), value)
    return value if fmt.is_integer else xp.round(value, fmt)


@elementwise
def _unbounded(
    xp: Math,
    key: Array,
    place: _Place,
    shaping: tuple[Array, Array, Array],
    spoiling: _Spoiling | None,
    *,
    fmt: Format,
    is_positive: bool,
) -> Array:
    (line, column, columns), (scale, mean, huge_column) = place, shaping
    value = random.bell_curve(xp, random.random_grid(xp, key, line, column), fmt) * scale
    value = value + xp.where((line & 1) == 0, -mean, mean)  # A negative first line shows a maximum that starts at 0.
    value = xp.where(column == huge_column, (value + xp.where(value < 0, -1.0, 1.0)) * _HUGE, value)
    value = xp.clip(value, -fmt.largest, fmt.largest)
    if is_positive:
        value = xp.maximum(abs(value), fmt.smallest_normal)
    if spoiling is not None:
        rank = shuffled(xp, xp.mix(key), line, spoiling.lines)
        is_chosen = (rank < spoiling.spoiled_lines) & (
            column == random.below(random.random_bits(xp, key, -1 - line), columns)
        )
        value = xp.where(is_chosen, xp.where((rank & 1) == 0, spoiling.value, spoiling.other_value), value)
        value = xp.where((rank == spoiling.masked_line) & (column < columns // 2), -math.inf, value)
    return xp.round(value, fmt)


@elementwise
def _with_signs(xp: Math, value: Array, key: Array, place: _Place) -> Array:
    """Negate one value of each pair of neighbours, so that even a few values have both signs."""
    element = place.line * place.columns + place.column
    return xp.where(random.below(random.random_bits(xp, key, element >> 1), 2) == (element & 1), -value, value)


@elementwise
def _with_value(
    xp: Math, value: Array, key: Array, place: _Place, exact: Array, least_chance: Array, filled: tuple[Array, Array]
) -> Array:
    """Put `exact` into the elements from the start of `filled` to its stop, and into a share of the others."""
    element = place.line * place.columns + place.column
    chance = random.uniform(xp, random.random_grid(xp, key, place.line, place.column))
    is_scattered = (chance >= least_chance) & (chance < least_chance + ZERO_SHARE)
    return xp.where(is_scattered | ((element >= filled[0]) & (element < filled[1])), exact, value)


@elementwise
def _with_zeros(xp: Math, value: Array, key: Array, place: _Place, first_index: Array, *, is_mask: bool) -> Array:
    """Zeros lie scattered, and fill the first index, as a row of padding does. A mask's second index is all true.

    Some other values are cut short, for the ties that random ones hardly ever are.
    """
    element = place.line * place.columns + place.column
    bits = random.random_grid(xp, key, place.line, place.column)
    chance = random.uniform(xp, bits)
    is_zero = (chance < ZERO_SHARE) | (element < first_index)
    if is_mask:
        return xp.where((element >= first_index) & (element < 2 * first_index), 1.0, xp.where(is_zero, 0.0, value))
    steps = power_of_two(xp, 1 + random.below(random.more_bits(xp, bits), _MOST_SHORT_BITS))
    return xp.where(is_zero, 0.0, xp.where(chance > 1 - _SHORT_SHARE, xp.rint(value * steps) / steps + 0.0, value))

"""The values of a defined problem's inputs, for each call. A tensor is drawn as lines along its last axis."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kernelproof.numerics import random
from kernelproof.numerics.arrays import Array, Arrays, Indexes, Math, elementwise
from kernelproof.numerics.formats import BOOL, Format
from kernelproof.numerics.index_maps import Shuffle, shuffled
from kernelproof.ops.defined.inputs import Input

LARGE, SMALL, OFFSET, PEAKS = "large values", "small values", "a large mean", "peaks at the ends"
ZEROS, NAN, INF = "zeros", "NaN", "Inf"
DISTRIBUTIONS = (LARGE, SMALL, OFFSET, PEAKS, ZEROS, NAN, INF)
NON_FINITE = (NAN, INF)  # The gradient there depends on the formula, and no formula is the right one.
# exp overflows f32 from 89, and a square overflows f16 from 256. An eps of 1e-6 matters beside small squares.
_SCALES = {LARGE: 2.0**7, SMALL: 2.0**-10}
_MEAN, _PEAK = 112.0, 16.0
_ZERO_SHARE = 1 / 16
_FURTHER_SHARE = 1 / 4  # Of a range's `or` value.


class _Place(NamedTuple):
    """One element of a tensor."""

    line: Array
    column: Array
    columns: Array


class _Spoiling(NamedTuple):
    """A value that is not finite, in each of a few lines."""

    value: Array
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


def allowed_distributions(inputs: Sequence[Input]) -> list[str]:
    """The distributions of the special pass that the inputs' domains leave room for."""
    domains = {each.domain for each in inputs if not each.format.is_integer and not each.range}
    allowed = [LARGE, SMALL, OFFSET, PEAKS] if domains else []
    if domains - {"positive"} or any(each.format is BOOL for each in inputs):
        allowed.append(ZEROS)
    if "" in domains:
        allowed += NON_FINITE
    return allowed


def draw_inputs(
    xp: Arrays,
    key: int,
    inputs: Sequence[Input],
    sizes: Mapping[str, int],
    free: Sequence[str],
    distribution: str,
    *,
    is_first: bool,
) -> dict[str, Array]:
    # One NaN in a weight could leave nothing else to check.
    unbounded = [each for each in inputs if not (each.format.is_integer or each.range or each.domain)]
    spoiled = [each for each in unbounded if set(each.dims) & set(free)] or unbounded[:1]
    drawn = {}
    for each in inputs:
        shape, own_key = each.shape(sizes), random.random_key(key, each.name)
        lines, columns = math.prod(shape[:-1]), shape[-1] if shape else 1
        place = _Place(Indexes(lines, -2), Indexes(columns), columns)
        if each.range or each.format is BOOL:
            limits = _range_of(each, sizes, lines * columns, is_first=is_first)
            values = _within(xp, own_key, place, limits, fmt=each.format)
        else:
            peaks = _inner_axes(each, shape, free) if distribution == PEAKS else ()
            spoiling = (
                _spoiling(each.format, lines, distribution) if distribution in NON_FINITE and each in spoiled else None
            )
            shaping = (_SCALES.get(distribution, 1.0), _MEAN if distribution == OFFSET else 0.0, peaks)
            values = _unbounded(
                xp, own_key, place, shaping, spoiling, fmt=each.format, is_positive=each.domain == "positive"
            )
        if distribution == ZEROS and not each.range and each.domain != "positive":
            first_index = math.prod(shape[1:]) if shape else 0
            values = _with_zeros(
                xp, values, random.random_key(own_key), place, first_index, is_mask=each.format is BOOL
            )
        drawn[each.name] = values.reshape(shape)
    return drawn


def _range_of(spec: Input, sizes: Mapping[str, int], count: int, *, is_first: bool) -> _Range:
    low, high, *further = spec.limits(sizes) or (0.0, 1.0)
    # A float's end is too often a pole, as 0 is for log. One or two integers would never be anything but the ends.
    ends = 2 if spec.format.is_integer and (is_first or count > 2) else 0
    further_count = round(count * _FURTHER_SHARE) if further else 0
    return _Range(low, high, further[0] if further else 0.0, further_count, ends, Shuffle.of(count))


def _inner_axes(spec: Input, shape: Sequence[int], free: Sequence[str]) -> tuple[tuple[int, int], ...]:
    """The stride and length of each axis that is not free."""
    return tuple((math.prod(shape[axis + 1 :]), shape[axis]) for axis, dim in enumerate(spec.dims) if dim not in free)


def _spoiling(fmt: Format, lines: int, distribution: str) -> _Spoiling:
    is_inf = distribution == INF and fmt.has_inf
    masked_line = lines - 1 if is_inf and lines > 2 else -1
    return _Spoiling(math.inf if is_inf else math.nan, Shuffle.of(lines), -(-lines // 16), masked_line)


@elementwise
def _within(xp: Math, key: Array, place: _Place, limits: _Range, *, fmt: Format) -> Array:
    bits = random.random_grid(xp, key, place.line, place.column)
    share = random.uniform(xp, bits) + random.uniform(xp, random.more_bits(xp, bits) >> 11 << 11) * 2.0**-32
    if fmt.is_integer:
        value = xp.minimum(limits.low + xp.to_float(xp.to_int(share * (limits.high - limits.low + 1))), limits.high)
    else:
        value = limits.low + share * limits.high - share * limits.low
    rank = shuffled(xp, xp.mix(key), place.line * place.columns + place.column, limits.elements)
    value = xp.where((rank >= 2) & (rank < 2 + limits.further_count), limits.further, value)
    return xp.round(xp.where(rank < limits.ends_count, xp.where(rank == 0, limits.high, limits.low), value), fmt)


@elementwise
def _unbounded(
    xp: Math,
    key: Array,
    place: _Place,
    shaping: tuple[Array, Array, tuple[tuple[Array, Array], ...]],
    spoiling: _Spoiling | None,
    *,
    fmt: Format,
    is_positive: bool,
) -> Array:
    (line, column, columns), (scale, mean, peaked_axes) = place, shaping
    value = random.bell_curve(xp, random.random_grid(xp, key, line, column), fmt) * scale
    value = value + xp.where((line & 1) == 0, -mean, mean)  # A negative first line shows a maximum that starts at 0.
    for stride, length in peaked_axes:  # A lost end of a long sum would otherwise hide in the rounding of its result.
        element = line * columns + column
        across = element // (stride * length) * stride + element % stride
        value = value + xp.where(element // stride % length == xp.where(across % 3 == 2, 0, length - 1), _PEAK, 0.0)
    value = xp.clip(value, -fmt.largest, fmt.largest)
    if is_positive:
        value = xp.maximum(abs(value), fmt.smallest_normal)
    if spoiling is not None:
        rank = shuffled(xp, xp.mix(key), line, spoiling.lines)
        is_chosen = (rank < spoiling.spoiled_lines) & (
            column == random.below(random.random_bits(xp, key, -1 - line), columns)
        )
        value = xp.where(is_chosen, xp.where((rank & 1) == 0, spoiling.value, -spoiling.value), value)
        value = xp.where((rank == spoiling.masked_line) & (column < columns // 2), -math.inf, value)
    return xp.round(value, fmt)


@elementwise
def _with_zeros(xp: Math, value: Array, key: Array, place: _Place, first_index: Array, *, is_mask: bool) -> Array:
    """Zeros lie scattered, and fill the first index, as a row of padding does. A mask's second index is all true."""
    element = place.line * place.columns + place.column
    is_scattered = random.uniform(xp, random.random_grid(xp, key, place.line, place.column)) < _ZERO_SHARE
    value = xp.where(is_scattered | (element < first_index), 0.0, value)
    return xp.where((element >= first_index) & (element < 2 * first_index), 1.0, value) if is_mask else value

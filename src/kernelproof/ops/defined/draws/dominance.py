"""Make a few terms of each line dominate it. Otherwise a lost term of a long sum hides in its result's rounding."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kernelproof.numerics import random
from kernelproof.numerics.arrays import Array, Arrays, Indexes, Math, elementwise
from kernelproof.numerics.formats import Format
from kernelproof.ops.defined.draws.distributions import PEAK_PLACES, SHORTEST_STRETCHED, WIDE_RANGE
from kernelproof.ops.defined.spec.inputs import Input

_LOWEST_PEAK = 128.0  # Above the rest by more than exp can take in f32.
_STRETCH_MEAN = 4.0  # So that a stretch dominates a sum of exponentials too.
_MOST_STRETCHES = 16
_BESIDE_PEAKS, _BESIDE_STRETCHES = 2.0**-6, 2.0**-4  # How the other values shrink.
_PEAK_SPREAD = 1 / 32  # Of a range. Its very end is too often a pole.


class _Axis(NamedTuple):
    stride: Array
    length: Array


class _Levels(NamedTuple):
    """Where the dominant values and the others go, each as a base plus a multiple of the value that was drawn."""

    loud_base: Array
    loud_factor: Array
    quiet_base: Array
    quiet_factor: Array
    low: Array
    high: Array


def with_peaks(
    xp: Arrays, key: int, values: Array, spec: Input, sizes: Mapping[str, int], axes: Sequence[int], draw: int
) -> Array:
    """Give each line along these axes one peak. The lines, and then the draws, take turns at the kinds of place."""
    if not axes:
        return values
    longest, size = max(values.shape[axis] for axis in axes), math.prod(values.shape)
    if spec.range:
        low, high, *_ = spec.held_limits(sizes)
        # Logits need the rest at the bottom of a wide range, and sums need it near zero.
        draw, is_at_bottom = divmod(draw, 2 if high - low > WIDE_RANGE else 1)
        floor = low if is_at_bottom else _floor_near_zero(low, high)
        top = low if floor is not None and floor - low > 2 * (high - floor) else high
        levels = _Levels(*_towards(top, _PEAK_SPREAD), *_towards(floor, _BESIDE_PEAKS), low, high)
    else:
        height = max(_LOWEST_PEAK, 2.0 * math.isqrt(longest))
        levels = _Levels(height, 1.0, 0.0, 1.0, *_domain(spec))
    along = tuple(_axis(values, axis) for axis in axes)
    first_turn = draw * (size // longest)
    found = _peaked(xp, key, values.reshape(-1), Indexes(size), along, first_turn, levels, fmt=spec.format)
    return found.reshape(values.shape)


def with_stretches(xp: Arrays, values: Array, spec: Input, sizes: Mapping[str, int], axes: Sequence[int]) -> Array:
    """Cut the longest of these axes into stretches, and let each dominate some of the lines along it."""
    axis = max(axes, key=values.shape.__getitem__, default=None)
    if axis is None or values.shape[axis] < SHORTEST_STRETCHED:
        return values
    size = math.prod(values.shape)
    if spec.range:
        low, high, *_ = spec.held_limits(sizes)
        levels = _Levels(0.0, 1.0, *_towards(_floor_near_zero(low, high), _BESIDE_STRETCHES), low, high)
    else:
        levels = _Levels(_STRETCH_MEAN, 1.0, 0.0, _BESIDE_STRETCHES, *_domain(spec))
    count = min(size // values.shape[axis], _MOST_STRETCHES)
    if count == 1:
        return values
    found = _stretched(xp, values.reshape(-1), Indexes(size), _axis(values, axis), count, levels, fmt=spec.format)
    return found.reshape(values.shape)


def _axis(values: Array, axis: int) -> _Axis:
    return _Axis(math.prod(values.shape[axis + 1 :]), values.shape[axis])


def _domain(spec: Input) -> tuple[float, float]:
    fmt = spec.format
    return float(fmt.smallest_normal if spec.domain == "positive" else -fmt.largest), float(fmt.largest)


def _floor_near_zero(low: float, high: float) -> float | None:
    """The value of a range that is nearest to zero, if it is small enough for others to dominate it."""
    nearest = min(max(0.0, low), high)
    return nearest if abs(nearest) <= (high - low) / 16 else None


def _towards(target: float | None, factor: float) -> tuple[float, float]:
    """The base and the factor that draw values together around a target, or leave them as they are."""
    return (0.0, 1.0) if target is None else (target * (1 - factor), factor)


def _place_along(element: Array, axis: _Axis) -> tuple[Array, Array]:
    """The number of an element's line along an axis, and its index in that line."""
    line = element // (axis.stride * axis.length) * axis.stride + element % axis.stride
    return line, element // axis.stride % axis.length


def _at_levels(xp: Math, value: Array, is_loud: Array, levels: _Levels, fmt: Format) -> Array:
    loud, quiet = levels.loud_base + value * levels.loud_factor, levels.quiet_base + value * levels.quiet_factor
    moved = xp.round(xp.clip(xp.where(is_loud, loud, quiet), levels.low, levels.high), fmt)
    return xp.where((value >= levels.low) & (value <= levels.high), moved, value)  # A range's `or` value stays.


@elementwise
def _peaked(
    xp: Math,
    key: Array,
    value: Array,
    element: Array,
    axes: tuple[_Axis, ...],
    first_turn: Array,
    levels: _Levels,
    *,
    fmt: Format,
) -> Array:
    is_peak = element < 0
    for axis in axes:
        line, index = _place_along(element, axis)
        turn, anywhere = (first_turn + line) % PEAK_PLACES, random.below(random.random_bits(xp, key, line), axis.length)
        middle = axis.length // 3 + anywhere // 3
        chosen = xp.where(turn == 0, axis.length - 1, xp.where(turn == 1, middle, xp.where(turn == 2, 0, anywhere)))
        is_peak = is_peak | (index == chosen)
    return _at_levels(xp, value, is_peak, levels, fmt)


@elementwise
def _stretched(
    xp: Math, value: Array, element: Array, axis: _Axis, count: Array, levels: _Levels, *, fmt: Format
) -> Array:
    line, index = _place_along(element, axis)
    return _at_levels(xp, value, index * count // axis.length == line % count, levels, fmt)

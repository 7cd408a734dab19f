"""The values of a norm's operands in each kind of call. A table of x or of its gradient is [statistic, element]."""

import math
from typing import NamedTuple

from kernelproof.numerics import random
from kernelproof.numerics.arrays import Array, Math, elementwise
from kernelproof.numerics.formats import F16, F64, Format
from kernelproof.numerics.rounding import power_of_two
from kernelproof.ops.norm.dominant import Pattern, dominant_gradient, dominant_x

BEYOND_F16 = 2.0**20  # The cube of its inverse, which a gradient may hold, is still normal in f32.
NOWHERE = -1


class Grid(NamedTuple):
    """The indexes of a table, and the keys for its elements and for its whole statistics."""

    key: Array
    statistic_key: Array
    statistic: Array
    element: Array


class NonFinite(NamedTuple):
    """The statistics that hold one NaN, and one Inf of either sign, at a random place."""

    nan_statistic: Array
    inf_statistic: Array
    length: Array


def _noise(xp: Math, grid: Grid, fmt: Format) -> Array:
    return random.bell_curve(xp, random.random_grid(xp, grid.key, grid.statistic, grid.element), fmt)


def _with_own_statistics(xp: Math, x: Array, grid: Grid) -> Array:
    """Give each statistic a mean and a spread of its own, so that one used for another shows."""
    bits = random.random_bits(xp, grid.statistic_key, grid.statistic)
    return x * (1 + 2 * random.uniform(xp, bits)) + (2 * random.uniform(xp, random.more_bits(xp, bits)) - 1)


@elementwise
def whole_x(xp: Math, grid: Grid, length: Array, *, is_balanced: bool) -> Array:
    """Small integers, with one of a few means and spreads for each statistic.

    A balanced statistic's second half is its first half, reversed and negated about the mean. So the mean is whole, and
    so are the squared deviations.
    """
    opposite = length - 1 - grid.element
    element = xp.minimum(grid.element, opposite) if is_balanced else grid.element
    x = random.whole_number(xp, random.random_grid(xp, grid.key, grid.statistic, element), 4)
    if is_balanced:
        x = x * (xp.to_float(grid.element < opposite) - xp.to_float(grid.element > opposite))
    bits = random.random_bits(xp, grid.statistic_key, grid.statistic)
    return x * power_of_two(xp, random.below(bits, 3)) + xp.to_float(random.below(random.more_bits(xp, bits), 3) - 1)


@elementwise
def ordinary_x(xp: Math, grid: Grid, *, fmt: Format) -> Array:
    return xp.round(_with_own_statistics(xp, _noise(xp, grid, fmt), grid), fmt)


def _with_non_finite(xp: Math, x: Array, grid: Grid, where: NonFinite) -> Array:
    bits = random.random_bits(xp, grid.statistic_key, grid.statistic)
    inf, is_chosen = xp.where((bits & 1) == 1, -math.inf, math.inf), grid.element == random.below(bits, where.length)
    x = xp.where(is_chosen & (grid.statistic == where.inf_statistic), inf, x)
    return xp.where(is_chosen & (grid.statistic == where.nan_statistic), math.nan, x)


@elementwise
def non_finite_x(xp: Math, grid: Grid, where: NonFinite, *, fmt: Format) -> Array:
    return _with_non_finite(xp, xp.round(_noise(xp, grid, fmt), fmt), grid, where)


@elementwise
def x_with_large_means(xp: Math, grid: Grid, *, fmt: Format) -> Array:
    # The spread must stay at several units in the last place, or the data would be nearly constant.
    mean = 2.0**20 if fmt is F64 else min(1000.0, 2.0 ** (fmt.precision - 3))
    is_negative = (random.random_bits(xp, grid.statistic_key, grid.statistic) & 1) == 1
    return xp.round(_noise(xp, grid, fmt) + xp.where(is_negative, -mean, mean), fmt)


@elementwise
def x_with_odd_scales(xp: Math, grid: Grid, turn: Array, non_finite: NonFinite, *, fmt: Format) -> Array:
    """Make statistics, in turn, constant, so tiny that eps matters, or so large that squares overflow f16."""
    kind, large = (grid.statistic + turn) % 3, 1000.0 if fmt is F16 else BEYOND_F16
    x = xp.round(xp.where(kind == 0, 3.0, _noise(xp, grid, fmt) * xp.where(kind == 1, 2.0**-8, large)), fmt)
    return _with_non_finite(xp, x, grid, non_finite)


@elementwise
def x_near_one(xp: Math, grid: Grid, mean: Array, size: Array, factor: Array, *, fmt: Format) -> Array:
    """Values from 1 to 2 times `size` away from a mean, on both sides of it in each statistic, times a factor."""
    noise, bits = _noise(xp, grid, fmt), random.random_bits(xp, grid.statistic_key, grid.statistic)
    is_below = xp.where(grid.element < 2, grid.element == 1, noise < 0)
    x = mean + xp.where(is_below, -size, size) * (1 + abs(noise) / 8)
    return xp.round(xp.where((bits & 1) == 1, -factor, factor) * x, fmt)


@elementwise
def with_large_statistics(xp: Math, running: Array, statistic: Array, turn: Array, factor: Array) -> Array:
    """Scale the running statistics of the channels that `x_with_odd_scales` makes large."""
    return xp.where((statistic + turn) % 3 == 2, running * factor, running)


@elementwise
def x_with_dominant_elements(xp: Math, grid: Grid, pattern: Pattern, *, fmt: Format) -> Array:
    x = dominant_x(xp, _noise(xp, grid, fmt), grid.statistic, grid.element, pattern)
    return xp.round(_with_own_statistics(xp, x, grid), fmt)


@elementwise
def gradient_with_dominant_elements(xp: Math, grid: Grid, pattern: Pattern, strength: Array, *, fmt: Format) -> Array:
    return xp.round(strength * dominant_gradient(xp, _noise(xp, grid, fmt), grid.statistic, grid.element, pattern), fmt)


@elementwise
def following_gradient(xp: Math, grad: Array, value: Array, weight: Array, strength: Array, *, fmt: Format) -> Array:
    # Devices differ in the last bits of a statistic, and must not in the inputs.
    coarse = xp.rint(value * 16 + 0.3) / 16
    return xp.round(strength * (grad + xp.where(weight < 0, -1.0, 1.0) * (coarse + 1)), fmt)


@elementwise
def parameters(
    xp: Math, key: Array, index: Array, amplitude: Array | None, scale: Array, least: Array, *, fmt: Format
) -> Array:
    """Random values times a scale. Unless `least` is negative, they are positive, and at least so large."""
    value = random.random_value(xp, random.random_bits(xp, key, index), amplitude, fmt) * scale
    return xp.round(xp.where(least < 0, value, abs(value) + least), fmt)

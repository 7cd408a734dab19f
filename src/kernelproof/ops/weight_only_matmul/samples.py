"""The data and the bound of a matmul with integer weights.

Tables hold the scales without a power of two that all share, so that the terms of the exact pass are whole numbers.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from kernelproof.numerics import random
from kernelproof.numerics.arrays import Array, Arrays, Indexes, Lookup, Math, elementwise
from kernelproof.numerics.dot_products import Arithmetic, Terms, estimate_dot_products, moments
from kernelproof.numerics.formats import F16, F32, Format
from kernelproof.numerics.intervals import ANY_NON_FINITE, OR_NAN, Estimate
from kernelproof.numerics.rounding import power_of_two
from kernelproof.ops.base import Pass
from kernelproof.ops.sample import NO_SPECIAL_VALUES, LeftOut, Sample, Sampling, scaled, usual_samples
from kernelproof.ops.weight_only_matmul.problem import WeightOnlyMatmul

POWERS, NAN, INF, LARGE = "scales that are powers of two", "NaN", "Inf", "large values"
SINGLE_TERMS, SMALL_SCALES = "one term in each sum", "a large A with small scales"
FINE_SCALES = "one term in each sum, and scales that use all their bits"
_CODES = 64
_MOST_SINGLE_TERM_CALLS = 8
_NOWHERE = -1
_BEYOND_F16 = 20  # A power of two.
_LEAST_NORMAL = -14  # The power of two below which f16 has too few bits to round a weight to.
_LARGEST_A = 13  # A power of two. Ordinary values end at 7, so f16 holds them times this.
_GROUP_BINADES = 3  # Of the scales of one column. With more, the largest groups would hide faults in the smallest.
_RANGE_DEVIATIONS = 8  # So many of a sum's deviations fit into the range of f16.
_ROUNDING_SPREAD = 4  # The errors of rounded weights have random signs. This is seven of their deviations, or more.
_SUM_DEVIATIONS = 13  # So many of them fit into the type of the partial results, in the exact pass.
_moments = elementwise(moments)


class _Weights(NamedTuple):
    """The tables of B [term, code], and of its scales and zero points [group, code]."""

    integers: Array
    scales: Lookup | None = None
    exponent: int = 0  # Of the power of two that all scales share.
    are_rounded: bool = False  # A's type does not hold the dequantised weights.
    zeros: Lookup | None = None


class _ScaleRange(NamedTuple):
    """A scale is ±2^exponent, times a power of two that its column draws and one that its group draws."""

    exponent: int
    column_binades: int
    group_binades: int


def samples(problem: WeightOnlyMatmul, xp: Arrays, sampling: Sampling) -> Iterator[Sample | LeftOut]:
    if not (problem.m and problem.k):
        yield LeftOut(NO_SPECIAL_VALUES, "A is empty")
    distributions = [SINGLE_TERMS] * _single_term_calls(problem)
    distributions += [NAN, INF] if problem.scale_b == "none" else [POWERS, NAN, INF]
    if problem.dtype is not F16:
        distributions.append(LARGE)
    elif problem.scale_b != "none":
        distributions += [SMALL_SCALES, FINE_SCALES] if SINGLE_TERMS in distributions else [SMALL_SCALES]
        if F16.kind in sampling.units.flushes:
            yield LeftOut("subnormal scales", "this chip's matrix unit flushes the subnormals of f16")
        if problem.partials is F16:
            yield LeftOut("sums that overflow f16 before they are scaled", "partials=f16 is declared")
    expanded = [(problem.m, _CODES), (problem.n, _CODES)]
    build = functools.partial(_build, problem)
    yield from usual_samples(problem, xp, sampling, distributions, build, expanded=expanded)


def _single_term_calls(problem: WeightOnlyMatmul) -> int:
    """How many calls it takes until each value of the weights has been an output of its own."""
    seen = min(problem.m, _CODES, problem.k) * min(problem.n, _CODES)
    return min(math.ceil(2**problem.dtype_b.bits / seen), _MOST_SINGLE_TERM_CALLS) if seen else 0


def _build(problem: WeightOnlyMatmul, sample: Sample) -> None:
    xp, distribution = sample.xp, sample.call.distribution
    rows, columns = sample.index_map("m", problem.m, _CODES), sample.index_map("n", problem.n, _CODES)
    # Sums that are rounded to 16 bits on the way stay exact only if their terms are few and small.
    stays_small = sample.call.kind is Pass.EXACT and problem.partials is not F32
    if distribution in (SINGLE_TERMS, FINE_SCALES):
        a, integers, zeros = _single_terms(problem, sample, rows.codes, columns.codes)
    else:
        a = _draw_a(problem, sample, rows.codes, stays_small=stays_small)
        integers, zeros = _draw_integers(problem, sample, columns.codes, stays_small=stays_small)
    sample.input("a", a, m=rows.map)
    sample.input("b", _two_in_a_byte(xp, integers[0::2], integers[1::2]) if problem.pack else integers, n=columns.map)
    weights = _Weights(integers)
    if problem.scale_b != "none":
        exponent, of_columns, of_groups = _scale_range(problem, sample, stays_small=stays_small)
        # f16 scales that a kernel has rounded to bf16 fit the bound of a long sum, but not that of one term.
        are_rounded = sample.call.kind is Pass.ACCURACY or distribution == FINE_SCALES
        first_sign = -1.0 if sample.call.number % 2 else 1.0
        place = sample.next_key(), Indexes(problem.group_count, -2), Indexes(columns.codes)
        scales = _scales(xp, place, of_columns, of_groups, first_sign, fmt=problem.dtype, fill_mantissa=are_rounded)
        sample.input("scale_b", scaled(xp, scales, 2.0**exponent, fmt=problem.dtype), n=columns.map)
        weights = _Weights(integers, Lookup(scales), exponent, are_rounded)
    if zeros is not None:
        sample.input("zeros_b", zeros, n=columns.map)
        weights = weights._replace(zeros=Lookup(zeros))
    estimate = _solve(problem, sample, a, weights)
    if distribution == INF:
        estimate = estimate._replace(bound=_bound_beside_inf(xp, estimate.reference, estimate.bound))
    sample.expect("out", estimate, m=rows.map, n=columns.map)


@elementwise
def _bound_beside_inf(xp: Math, reference: Array, bound: Array) -> Array:
    """Allow for a kernel that takes the zero points' part from the sum afterwards, and so gets Inf - Inf.

    The reference is NaN where the Inf meets a weight of zero. A kernel's rounding may make that weight a tiny
    number of either sign, so either Inf will do there too.
    """
    return xp.where(xp.isnan(reference), ANY_NON_FINITE, xp.where(xp.isfinite(reference), bound, OR_NAN))


def _scale_range(problem: WeightOnlyMatmul, sample: Sample, *, stays_small: bool) -> _ScaleRange:
    call, usual = sample.call, -problem.dtype_b.bits - 1  # The latter gives weights of less than 4.
    if stays_small or call.distribution in (SINGLE_TERMS, FINE_SCALES):
        return _ScaleRange(usual, 1, 1)
    if call.kind is Pass.EXACT:
        return _ScaleRange(usual, 1, _GROUP_BINADES)
    if call.distribution == LARGE:
        return _ScaleRange(_BEYOND_F16, 1, _GROUP_BINADES)
    if call.distribution == SMALL_SCALES:
        # These scales are powers of two, so f16 holds each weight exactly even if that is subnormal.
        may_flush = F16.kind in sample.sampling.units.flushes
        return _ScaleRange(_LEAST_NORMAL if may_flush else _LEAST_NORMAL - _GROUP_BINADES, 1, _GROUP_BINADES)
    return _ScaleRange(_LEAST_NORMAL, usual - _LEAST_NORMAL + 1, _GROUP_BINADES)


def _exponent_of_a(problem: WeightOnlyMatmul, sample: Sample) -> int:
    """The power of two that A's values are multiplied by."""
    call = sample.call
    if call.distribution == LARGE:
        return _BEYOND_F16
    if call.kind is Pass.EXACT or problem.scale_b == "none":
        return 0
    unscaled_sum = _RANGE_DEVIATIONS * 2**problem.dtype_b.bits * math.sqrt(max(problem.k, 1))
    room = math.floor(math.log2(F16.largest / unscaled_sum))
    if problem.partials is F16:  # The kernel may keep a sum in f16 before it scales it, so that sum must fit.
        return room if call.distribution == SMALL_SCALES else min(room, 0)
    if call.distribution == SMALL_SCALES:  # Only the scaled sum must fit.
        largest_scale = _scale_range(problem, sample, stays_small=False).exponent + _GROUP_BINADES - 1
        return min(room - largest_scale, _LARGEST_A)
    return 0


def _solve(problem: WeightOnlyMatmul, sample: Sample, a: Array, weights: _Weights) -> Estimate:
    xp, of_a, codes = sample.xp, _moments(sample.xp, a), weights.integers.shape[1]
    place = Indexes(problem.k, -2), Indexes(codes), problem.group_length, codes
    tables = weights.integers, place, weights.scales, weights.zeros, float(problem.dtype_b.middle)

    def terms(*, with_zero_point: bool) -> Terms:
        total, squares, magnitude = xp.matmul(of_a, _weight_moments(xp, *tables, with_zero_point=with_zero_point))
        return Terms(total, squares, magnitude, weights.exponent)

    def estimate(sums: Terms, arithmetic: Arithmetic) -> Estimate:
        is_whole = sample.call.kind is Pass.EXACT or sample.call.distribution == SINGLE_TERMS
        return estimate_dot_products(xp, sums, problem.k, arithmetic, sample.sampling.units, whole_numbers=is_whole)

    sums = terms(with_zero_point=problem.zeros_b or problem.dtype_b.middle != 0)
    reference, bound, undefined = estimate(sums, replace(problem.arithmetic, partials=F32))
    if problem.partials is not F32:  # A partial result has its zero points taken off already.
        _, of_partials, undefined = estimate(terms(with_zero_point=False), problem.arithmetic)
        bound = bound + of_partials
    if weights.are_rounded:
        error = problem.dtype.roundoff * 2.0**weights.exponent
        bound = _with_rounded_weights(xp, bound, sums.squares, sums.magnitude, error)
    return Estimate(reference, bound, undefined)


def _single_terms(
    problem: WeightOnlyMatmul, sample: Sample, rows: int, codes: int
) -> tuple[Array, Array, Array | None]:
    """Make an A with a single 1 in each code, and weights and zero points that take their values in turn.

    A sum of one term is exact in any type, so neither a rounding nor a declaration hides a value that is misread.
    Weights count down and zero points count up, and both begin with the two ends of their range.
    """
    xp, least, count = sample.xp, problem.dtype_b.least, 2**problem.dtype_b.bits
    spacing, turn = max(problem.k // rows, 1), sample.call.number % _single_term_calls(problem)
    a = _ones_from_the_end(xp, Indexes(rows, -2), Indexes(problem.k), problem.k, spacing)
    first, code = turn * min(rows, problem.k) * codes, Indexes(codes)
    integers = _in_turn(xp, (Indexes(problem.k, -2), problem.k, spacing), (code, codes), first, -1, least, count)
    if not problem.zeros_b:
        return a, integers, None
    groups = Indexes(problem.group_count, -2), problem.group_count, 1
    return a, integers, _in_turn(xp, groups, (code, codes), first + count - 1, 1, least, count)


def _draw_integers(
    problem: WeightOnlyMatmul, sample: Sample, codes: int, *, stays_small: bool
) -> tuple[Array, Array | None]:
    """Draw the weights, and the zero points if there are any."""
    xp, middle, code = sample.xp, problem.dtype_b.middle, Indexes(codes)
    any_value = problem.dtype_b.least, 2**problem.dtype_b.bits
    least, count = (middle - 1, 3) if stays_small else any_value
    integers = _integers(xp, sample.next_key(), Indexes(problem.k, -2), code, least, count)
    if not problem.zeros_b:
        return integers, None
    least, count = (middle, 1) if stays_small else any_value
    return integers, _integers(xp, sample.next_key(), Indexes(problem.group_count, -2), code, least, count)


def _draw_a(problem: WeightOnlyMatmul, sample: Sample, codes: int, *, stays_small: bool) -> Array:
    distribution, special_at, density = sample.call.distribution, _NOWHERE, 1.0
    if distribution in (NAN, INF) and problem.k:
        special_at = sample.next_key() % problem.k
    if stays_small:
        density = (2.0**problem.partials.precision / _SUM_DEVIATIONS) ** 2 / max(problem.k, 1)
    return _shaped(
        sample.xp,
        sample.draw((codes, problem.k), problem.dtype, 1 if stays_small else 2),
        (sample.next_key(), Indexes(codes, -2), Indexes(problem.k)),
        density,
        2.0 ** _exponent_of_a(problem, sample),
        (special_at, math.inf if distribution == INF else math.nan),
        fmt=problem.dtype,
    )


@elementwise
def _shaped(
    xp: Math,
    value: Array,
    place: tuple[Array, Array, Array],
    density: Array,
    factor: Array,
    special: tuple[Array, Array],
    *,
    fmt: Format,
) -> Array:
    """Thin and scale A's values, and put a special one at a term of the first code."""
    (key, code, term), (special_at, special_value) = place, special
    value = value * factor
    is_kept = random.uniform(xp, random.random_grid(xp, key, code, term)) < density
    value = xp.where(is_kept & (abs(value) >= fmt.smallest_normal), value, 0.0)  # Some matrix units flush subnormals.
    return xp.where((code == 0) & (term == special_at), special_value, value)


@elementwise
def _ones_from_the_end(xp: Math, code: Array, term: Array, k: Array, spacing: Array) -> Array:
    return xp.to_float(k - 1 - term == code * spacing % k)


@elementwise
def _in_turn(
    xp: Math,
    rows: tuple[Array, Array, Array],
    columns: tuple[Array, Array],
    first: Array,
    step: Array,
    least: Array,
    count: Array,
) -> Array:
    """Count along the rows of a table, from the last row on. Each `spacing` rows are alike."""
    (row, height, spacing), (column, width) = rows, columns
    number = first + (height - 1 - row) // spacing * width + column
    return xp.to_float(least + ((step * number) & (count - 1)))


@elementwise
def _integers(xp: Math, key: Array, row: Array, code: Array, least: Array, count: Array) -> Array:
    return xp.to_float(least + random.below(random.random_grid(xp, key, row, code), count))


@elementwise
def _two_in_a_byte(xp: Math, low: Array, high: Array) -> Array:
    return xp.to_float((xp.to_int(low) & 15) | ((xp.to_int(high) & 15) << 4))


@elementwise
def _scales(
    xp: Math,
    place: tuple[Array, Array, Array],
    column_binades: Array,
    group_binades: Array,
    first_sign: Array,
    *,
    fmt: Format,
    fill_mantissa: bool,
) -> Array:
    """Draw scales of both signs. The first one's sign is given, so that a problem with a single scale gets both."""
    key, group, code = place
    bits = random.random_grid(xp, key, group + 1, code)
    of_column = random.below(random.random_grid(xp, key, 0 * group, code), column_binades)
    sign = xp.where((group == 0) & (code == 0), first_sign, xp.where((bits & 1) == 1, -1.0, 1.0))
    power = sign * power_of_two(xp, of_column + random.below(bits, group_binades))
    return xp.round(power * (1 + random.uniform(xp, random.more_bits(xp, bits))), fmt) if fill_mantissa else power


@elementwise
def _weight_moments(
    xp: Math,
    weight: Array,
    place: tuple[Array, Array, Array, Array],
    scales: Lookup | None,
    zeros: Lookup | None,
    middle: Array,
    *,
    with_zero_point: bool,
) -> Array:
    """A weight's value, and the square and the size of all that a kernel may round on the way to it.

    Kernels compute (q - z)·s, or q·s - z·s, or (q - middle)·s + (middle - z)·s.
    """
    term, code, group_length, codes = place
    entry = term // group_length * codes + code
    scale = 1.0 if scales is None else xp.look_up(scales, entry)
    zero = middle if zeros is None else xp.look_up(zeros, entry)
    size = abs(weight - zero)
    if with_zero_point:
        size = size + xp.maximum(abs(weight) + abs(zero), abs(weight - middle) + abs(middle - zero))
    size = size * abs(scale)
    return [(weight - zero) * scale, size * size, size]


@elementwise
def _with_rounded_weights(xp: Math, bound: Array, squares: Array, magnitude: Array, error: Array) -> Array:
    return bound + error * xp.minimum(_ROUNDING_SPREAD * xp.sqrt(squares), magnitude)

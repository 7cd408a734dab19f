"""Draw the queries, keys, values and gradients of attention's calls.

Each table is [batch, head of K, query head in its group, query code or key, feature].
"""

import math
from typing import NamedTuple

from kernelproof.numerics import random
from kernelproof.numerics.arrays import Array, Indexes, Math, elementwise
from kernelproof.numerics.formats import F32, Format
from kernelproof.numerics.index_maps import Shuffle, shuffled
from kernelproof.numerics.intervals import OR_NAN, Estimate
from kernelproof.ops.attention import exact_weights, extremes, last_keys, range_ends
from kernelproof.ops.attention.calls import (
    EXTREME,
    FOUR_KEYS,
    LARGE_GRADIENT,
    LAST_KEYS,
    WITH_HUGE,
    WITH_INF,
    WITH_NAN,
    Codes,
    code_width,
    gain_against_underflow,
    group_count,
    thinning,
)
from kernelproof.ops.attention.extremes import QueriesAndKeys
from kernelproof.ops.attention.problem import Attention
from kernelproof.ops.attention.reference import Steps
from kernelproof.ops.base import Pass
from kernelproof.ops.sample import Sample, rearranged

EXACT_LOGIT = 32  # At least so much lies between a query's own group of keys and the others.
_DENSE_ENDS = 32  # Keys at each end, whose values are never thinned.
_PAIR_DISTANCE = 16  # Between two thinned values that cancel, in periods. A lost block of keys does not hold both.
_SHIFT, _SHIFTING_KEY = 8.0, 2.0  # Added to every logit, it changes no weight, unless logits are rounded.
_STEP, _STEP_PERIOD = 2.0, 4
HUGE_FACTOR = 2.0**26  # f16 holds neither it nor its inverse, and a product of three stays far within f32.


class _Groups(NamedTuple):
    """The orthogonal codes of the exact pass: some rows of a Hadamard matrix."""

    key: Array
    rows: Shuffle
    used: Array


def queries_and_keys(problem: Attention, sample: Sample, codes: Codes, query_map: Array) -> QueriesAndKeys:
    gain = problem.query_gain(problem.dim**-0.5)
    if sample.call.distribution == EXTREME and problem.scale and problem.len:
        return extremes.queries_and_keys(problem, sample, codes, query_map, gain)
    q, k = _moderate_queries_and_keys(problem, sample, codes, gain)
    return QueriesAndKeys(q, k, q, k)


def _moderate_queries_and_keys(problem: Attention, sample: Sample, codes: Codes, gain: float) -> tuple[Array, Array]:
    dim, scale = problem.dim, problem.scale
    q_shape, k_shape = (*codes[:4], dim), (codes.batches, codes.kv_heads, 1, problem.kv_len, dim)
    if sample.call.kind is Pass.EXACT:
        # Keys fall into groups with orthogonal codes, and a query weighs one group evenly and the others not at all.
        width = code_width(problem)
        groups = _Groups(sample.next_key(), Shuffle.of(width), group_count(problem, codes.queries))
        size = math.copysign(problem.query_gain(EXACT_LOGIT / width), scale)
        return _in_groups(sample, q_shape, groups, size, 0.0), _in_groups(sample, k_shape, groups, 1.0, 1.0)
    if sample.call.distribution == FOUR_KEYS:
        return exact_weights.queries_and_keys(problem, sample, codes)
    if sample.call.distribution == LAST_KEYS:
        q = _draw(sample, q_shape, (gain * last_keys.DAMPING,) * 2, first=last_keys.first_query_feature(problem))
        return q, last_keys.rising(problem, sample, _draw(sample, k_shape, (1.0, 1.0)))
    if sample.call.distribution == range_ends.HUGE_PRODUCT:
        return range_ends.queries_and_keys(problem, sample, q_shape, k_shape)
    if sample.call.distribution == range_ends.HUGE_VALUES:
        gain *= range_ends.FLATTENING
    # Each feature is huge in one of the two and tiny in the other, which leaves the logits as they were.
    factor = _size(sample)
    q_first = k_first = 0.0
    if _shows_narrow_steps(problem, sample) and not problem.rounds_logits:
        q_first, k_first = _SHIFT / (_SHIFTING_KEY * scale), _SHIFTING_KEY
    has_nan = sample.call.distribution in WITH_NAN
    q = _draw(sample, q_shape, (gain * factor, gain / factor), first=q_first, with_nan=has_nan)
    return q, _draw(sample, k_shape, (1 / factor, factor), first=k_first)


def values(problem: Attention, sample: Sample, codes: Codes) -> tuple[Array, Array]:
    """V as the kernel gets it, and as the reference does.

    Where the kernel gets an Inf, the reference gets a 1 among zeros. Its output is then that key's weight, from which
    `with_inf` tells what is due.
    """
    shape = (codes.batches, codes.kv_heads, 1, problem.kv_len, codes.features)
    places = Indexes(codes.batches * codes.kv_heads, -3), Indexes(problem.kv_len, -2), Indexes(codes.features)
    if sample.call.kind is Pass.EXACT:
        period = 1 if problem.backward else min(thinning(problem, codes.queries), codes.features)
        v = _thinned_whole_numbers(sample.xp, sample.next_key(), places, problem.kv_len, period).reshape(shape)
        return v, v
    if sample.call.distribution == FOUR_KEYS:
        v = exact_weights.values(problem, sample, places).reshape(shape)
        return v, v
    shaping = _size(sample), steps(problem, sample), problem.keys_seen // 2
    inf_key = key_with_inf(problem, sample)
    inf_at = None if inf_key is None else (codes.batches * codes.kv_heads - 1, inf_key)
    v, given = _values(sample.xp, sample.next_key(), places, problem.kv_len, *shaping, inf_at, fmt=problem.dtype)
    v = v.reshape(shape)
    if sample.call.distribution == LAST_KEYS:
        v = last_keys.alternating(sample, v)
    elif sample.call.distribution == range_ends.HUGE_VALUES:
        v = range_ends.values_of_one_sign(sample.xp, v, places[2], fmt=problem.dtype)
    return v if given is None else given.reshape(shape), v


def has_one_logit_for_each_row(problem: Attention, sample: Sample) -> bool:
    """Whether all keys that have a weight in a row have the same logit, so that rounding it changes nothing."""
    width = code_width(problem)
    gap = problem.query_gain(EXACT_LOGIT / width) * abs(problem.scale) * width
    return sample.call.kind is Pass.EXACT and gap >= EXACT_LOGIT


def steps(problem: Attention, sample: Sample) -> Steps:
    """Give some features of V a mean that changes its sign at the middle key.

    The running sum is then far larger than the result. An error of the weights does not grow with it, and a narrow
    accumulator's does.
    """
    has_steps = _shows_narrow_steps(problem, sample) and problem.partials is not problem.dtype and not problem.backward
    return Steps(_STEP if has_steps else 0.0, _STEP_PERIOD)


def gradient(problem: Attention, sample: Sample, codes: Codes) -> Array:
    if sample.call.distribution == LARGE_GRADIENT:
        return sample.draw(codes, problem.dtype) * gain_against_underflow(problem)
    if sample.call.kind is Pass.EXACT:
        return sample.draw(codes, problem.dtype)
    if sample.call.distribution == LAST_KEYS:
        return _draw(sample, codes, (last_keys.DAMPING,) * 2, first=last_keys.FIRST_FEATURE)
    return _draw(sample, codes, (_size(sample),) * 2)


def key_with_inf(problem: Attention, sample: Sample) -> int | None:
    """The key whose first feature of V is Inf in the last head, if this call has one.

    It lies at neither end, since a kernel may read those keys again, with no weight, in place of the ones beyond.
    """
    return problem.keys_seen // 2 if sample.call.distribution in WITH_INF else None


def with_inf(problem: Attention, sample: Sample, out: Estimate, kv_heads: int) -> Estimate:
    """The output that is due for the V with an Inf, from that for the V with a 1."""
    batches, _, _, features = shape = out.reference.shape
    flat = (batches * kv_heads, -1, features)
    places, least_weight = (Indexes(flat[0], -3), Indexes(features)), problem.dtype.smallest_normal
    by_head = rearranged(out, lambda table: table.reshape(flat))
    bound = OR_NAN if splits_inf(problem, sample) else 0.0
    due = infinite_column(sample.xp, by_head, places, flat[0] - 1, least_weight, bound)
    return rearranged(due, lambda table: table.reshape(shape))


def splits_inf(problem: Attention, sample: Sample) -> bool:
    """Matrix units split an f32 number into a head and a rest, and the rest of Inf is NaN."""
    return problem.dtype is F32 and sample.sampling.units.truncate


def _shows_narrow_steps(problem: Attention, sample: Sample) -> bool:
    """Whether this call's data is shaped so that further roundings to 16 bits stand out from those of the weights."""
    return sample.call.kind is Pass.ACCURACY and not sample.call.distribution and problem.has_varied_narrow_weights


def _size(sample: Sample) -> float:
    return HUGE_FACTOR if sample.call.distribution in WITH_HUGE else 1.0


def _draw(
    sample: Sample, shape: tuple[int, ...], factors: tuple[float, ...], *, first: float = 0.0, with_nan: bool = False
) -> Array:
    """Normal values times a factor for the even features, and one for the odd.

    `first`, unless it is zero, replaces the first feature. The NaN ends the first row.
    """
    places, nan_at = (Indexes(math.prod(shape[:-1]), -2), Indexes(shape[-1])), shape[-1] - 1 if with_nan else -1
    fmt = sample.problem.operands["q"].format
    return _normal(sample.xp, sample.next_key(), places, factors, first, nan_at, fmt=fmt).reshape(tuple(shape))


def _in_groups(sample: Sample, shape: tuple[int, ...], groups: _Groups, size: float, beyond: float) -> Array:
    *heads, length, dim = shape
    indexes = Indexes(math.prod(heads), -3), Indexes(length, -2), Indexes(dim)
    return _orthogonal(sample.xp, sample.next_key(), *indexes, Shuffle.of(length), groups, size, beyond).reshape(shape)


@elementwise
def _orthogonal(
    xp: Math,
    key: Array,
    head: Array,
    position: Array,
    feature: Array,
    positions: Shuffle,
    groups: _Groups,
    size: Array,
    beyond: Array,
) -> Array:
    """Each head deals its positions evenly to the groups. Features past a power of two hold `beyond`."""
    group = shuffled(xp, random.random_bits(xp, key, head), position, positions) % groups.used
    parity = shuffled(xp, xp.mix(groups.key), group, groups.rows) & feature
    for shift in (16, 8, 4, 2, 1):
        parity = parity ^ (parity >> shift)
    return xp.where(feature <= groups.rows.mask, xp.where((parity & 1) == 1, -size, size), beyond)


@elementwise
def _normal(
    xp: Math,
    key: Array,
    places: tuple[Array, Array],
    factors: tuple[Array, ...],
    first: Array,
    nan_at: Array,
    *,
    fmt: Format,
) -> Array:
    row, feature = places
    value = random.bell_curve(xp, random.random_grid(xp, key, row, feature), fmt)
    value = value * xp.where((feature & 1) == 0, factors[0], factors[1])
    value = xp.round(xp.where((feature == 0) & (first != 0), first, value), fmt)
    return xp.where((row == 0) & (feature == nan_at), math.nan, value)


def thinned_whole_number(
    xp: Math, key: Array, places: tuple[Array, Array, Array], kv_len: Array, period: Array
) -> Array:
    """V is ±1 and ±2 for a period of 1. Otherwise each key has ±1 in one feature of every `period`, and zeros.

    These come in pairs that cancel, since the bound grows with the sum.
    """
    head, position, feature = places
    is_dense = (period == 1) | (position < _DENSE_ENDS) | (position >= kv_len - _DENSE_ENDS)
    is_second = ~is_dense & ((position // period & _PAIR_DISTANCE) != 0)
    first = xp.where(is_second, position - _PAIR_DISTANCE * period, position)
    bits = random.random_grid(xp, key, head * kv_len + first, feature)
    value = random.whole_number(xp, bits, xp.where(period == 1, 2, 1))
    return xp.where(is_dense | (position % period == feature % period), xp.where(is_second, -value, value), 0.0)


_thinned_whole_numbers = elementwise(thinned_whole_number)


@elementwise
def _values(
    xp: Math,
    key: Array,
    places: tuple[Array, Array, Array],
    kv_len: Array,
    size: Array,
    steps: Steps,
    middle: Array,
    inf_at: tuple[Array, Array] | None,
    *,
    fmt: Format,
) -> tuple[Array, Array | None]:
    """V for the reference, and V for the kernel if that differs. `inf_at` is a head and a key."""
    head, position, feature = places
    value = random.bell_curve(xp, random.random_grid(xp, key, head * kv_len + position, feature), fmt)
    step = steps.size_in(xp, feature)
    is_up = (position < middle) ^ (feature // steps.period % 2 == 0)
    value = xp.round(value * size + xp.where(is_up, step, -step), fmt)
    if inf_at is None:
        return value, None
    in_column, is_chosen = (head == inf_at[0]) & (feature == 0), position == inf_at[1]
    return xp.where(in_column, xp.to_float(is_chosen), value), xp.where(in_column & is_chosen, math.inf, value)


@elementwise
def infinite_column(
    xp: Math, out: Estimate, places: tuple[Array, Array], last_head: Array, least_weight: Array, bound_of_inf: Array
) -> Estimate:
    """Put Inf into the first feature of the last head, where `out` holds the weight of the key with the Inf.

    A key with no weight, or with one that may underflow, gives 0·Inf in one kernel and is skipped by the next.
    """
    (head, feature), weight = places, out.reference
    in_column = (head == last_head) & (feature == 0)
    is_inf, is_undefined = in_column & (weight >= least_weight), in_column & (weight < least_weight)
    return Estimate(xp.where(is_inf, math.inf, weight), xp.where(is_inf, bound_of_inf, out.bound), is_undefined)

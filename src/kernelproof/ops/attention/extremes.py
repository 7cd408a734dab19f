"""Queries and keys whose logits strain a softmax.

Some features have a job. The first is equal in all keys, so a query's own value there shifts all its logits. The second
grows with the key's position, and tilts them. Each of the last few is large in one key alone, and lifts that key's
logit into a *spike*. The rows of a call take these kinds in turn:

    0, 2, 4   A spike far above the rest. A maximum that misses it overflows.
    1, 3      All logits far below zero, or far above it.
    5         Ordinary logits, four times as large.
    6         A lower spike, which passes the threshold of lazy rescaling and leaves the rest some weight.
    7         A ramp, on which the maximum rises a little in each block of keys, from one end or from the other.

Among the first 32 turns, a few have one of three further kinds, for which the next three features have a job:

    Stairs    Each run of keys lies far above the one before it, or far below, so a maximum that misses any run
              overflows. The reference cannot hold such weights under a causal mask. It solves a level row, and the
              kernel's need only stay finite. In a backward problem the row's gradient is zero, so it adds nothing.
    Deep      All logits lie below the finite numbers that kernels take for -Inf. Under a causal mask, a key that an
              early query must not see is a *tower*, which an added -10,000 does not bring down.
    Faint     The first key has nearly all the weight, and each tile after it adds just too little to change a 16-bit
              denominator. A correct kernel rounds only one weight that counts, so the row gets a tighter bound.
"""

import math
from typing import NamedTuple

from kernelproof.numerics import random
from kernelproof.numerics.arrays import Array, Indexes, Lookup, Math, elementwise
from kernelproof.numerics.formats import F64, Format
from kernelproof.numerics.intervals import Estimate
from kernelproof.ops.attention.calls import (
    EXTREME_KINDS,
    QUERY_CODES,
    STAIR_DIGIT,
    Codes,
    extreme_calls,
    has_faint_rows,
    stair_width,
    why_no_stairs,
)
from kernelproof.ops.attention.problem import Attention
from kernelproof.ops.sample import Sample

FAR = 120.0  # exp of it overflows f32, and exp of its negative underflows.
FAR_FOR_F64 = 800.0
_LOW_SPIKE, _LOW_SPIKE_STEP = 9.0, 3.0
_KEY_SIZE = 8.0  # The value of a key's feature that shifts logits, or lifts one.
_LARGEST_QUERY = 2.0**13
_SPIKES = QUERY_CODES // 2  # Of one head: at the last key, at the first, and one in each stretch of those between.
_STRETCHES = _SPIKES - 2

_LOW_DIGIT, _HIGH_DIGIT, _DEEP_FEATURE = 2, 3, 4  # Features. One 16-bit number cannot count all the stairs.
_DEEP_TURN, _UP_TURN, _DOWN_TURN = 9, 11, 13  # The stairs come again 16 turns later.
_FAINT_TURNS = 10, 12  # For tiles of up to _FAINT_TILE keys, and of twice as many.
_FAINT_TILE, _FAINT_SHARE = 64, 0.9  # Such a tile adds this share of a roundoff.
DEPTH, _DEEP_KEY = 2.0**16, 256.0
TOWER = 24576.0  # Far less than 65,504, which stands for -Inf where a boolean mask is turned into f16.
_ANY_OUTPUT = 1024.0  # No mean of V comes near it.
_ON_STAIRS, FAINT = 1.0, 2.0  # The marks of rows whose bound is not the reference's.
LEVEL = 3.0  # The mark of a row in which all keys with any weight have one logit, which is therefore rounded alike.


class QueriesAndKeys(NamedTuple):
    """Tables for the kernel and for the reference."""

    given_q: Array
    given_k: Array
    q: Array
    k: Array
    marks: Array | None = None  # Like q, with one feature: _ON_STAIRS, FAINT, LEVEL or zero.


class _Rows(NamedTuple):
    """What gives each row of the table its turn."""

    query_map: Lookup
    early_queries: tuple[Array, ...]  # Four that may have the deep turn, and see a key.
    last_queries: tuple[Array, ...]  # The last three, from the end.
    query_codes: Array
    first_turn: Array


class _Sizes(NamedTuple):
    per_logit: Array  # The query's value that, with the largest of a key, adds 1 to a logit.
    far_spike: Array
    gain: Array  # Of the features that have no job.
    shifted_gain: Array
    climbing: Array  # The query's value for the stairs. Zero if there are none, and then those features have no job.
    sinking: Array  # That for a deep row, or zero.
    faint_spike: Array  # The first key's logit in the first faint row, or zero if there is none.


class _KeyLayout(NamedTuple):
    count: Array
    seen: Array
    stair_width: Array  # Zero if there are no stairs.
    tower: Array  # Its position, or -1.


def queries_and_keys(problem: Attention, sample: Sample, codes: Codes, query_map: Array, gain: float) -> QueriesAndKeys:
    """`gain` makes the logits of ordinary queries and keys about 1."""
    xp, dim, fmt = sample.xp, problem.dim, problem.dtype
    has_stairs = why_no_stairs(problem) is None
    spikes = min(max(dim // 2, 1), _SPIKES, dim - _DEEP_FEATURE - 1 if has_stairs else dim)
    sizes = _sizes(problem, gain, has_stairs=has_stairs)

    step = codes.rows if codes.rows % EXTREME_KINDS else codes.rows + 1  # A row gets another kind in the next call.
    first_turn = sample.call.number % extreme_calls(codes) * step
    reach, last = problem.reach or 0, problem.len - 1
    first, stride = max(-reach, 0), int(codes.queries < problem.len)  # Unless codes repeat, the first one's is free.
    early_queries = tuple(min(first + stride * number, last) for number in range(4))
    last_queries = tuple(max(last - number, 0) for number in range(3))
    rows = _Rows(Lookup(query_map), early_queries, last_queries, codes.queries, first_turn)
    row = Indexes(codes.rows, -2)
    given_q, q, marks = _queries(xp, sample.next_key(), row, Indexes(dim), dim, spikes, rows, sizes, fmt=fmt)

    tower = -1
    if sizes.sinking and problem.reach is not None:
        tower = early_queries[-1] + reach + 1
    layout = _KeyLayout(problem.kv_len, problem.keys_seen, stair_width(problem.keys_seen) if has_stairs else 0, tower)
    places = Indexes(codes.batches * codes.kv_heads, -3), Indexes(problem.kv_len, -2), Indexes(dim)
    given_k, k = _keys(xp, (sample.next_key(), sample.next_key()), places, dim, spikes, layout, fmt=fmt)

    q_shape, k_shape = (*codes[:4], dim), (codes.batches, codes.kv_heads, 1, problem.kv_len, dim)
    return QueriesAndKeys(
        given_q.reshape(q_shape),
        given_k.reshape(k_shape),
        q.reshape(q_shape),
        k.reshape(k_shape),
        marks.reshape(q_shape)[..., :1] if has_stairs else None,
    )


def _sizes(problem: Attention, gain: float, *, has_stairs: bool) -> _Sizes:
    is_f64, largest = problem.dtype is F64, problem.dtype.largest
    climbing = sinking = spike = 0.0
    if has_stairs:
        height = FAR_FOR_F64 if is_f64 else FAR
        climbing = math.copysign(min(height * _KEY_SIZE / abs(problem.scale), largest), problem.scale)
        # Rounded logits leave nothing to check of a deep row unless they are equal, which an added mask undoes.
        # Its errors would swamp a key's gradient.
        is_deep_row_sharp = not ((problem.rounds_logits and problem.mask == "add") or problem.tf32 or problem.backward)
        if is_deep_row_sharp and largest * abs(problem.scale) >= DEPTH / _DEEP_KEY:
            sinking = -DEPTH / _DEEP_KEY / problem.scale
        if abs(climbing) < largest and has_faint_rows(problem):
            spike = faint_spike(problem)
    return _Sizes(
        per_logit=1 / (_KEY_SIZE * problem.scale),
        # A causal reference has one maximum for all copies of a code, and fp64 must hold the weights before a spike.
        far_spike=FAR_FOR_F64 if is_f64 and problem.reach is None else FAR,
        gain=gain,
        # Rounding shifted logits to 16 bits would leave nothing to check of unequal ones.
        shifted_gain=0.0 if problem.rounds_logits else gain,
        climbing=climbing,
        sinking=sinking,
        faint_spike=spike,
    )


def faint_spike(problem: Attention) -> float:
    """How far the first key of a faint row lies above the others."""
    return math.log(_FAINT_TILE / (_FAINT_SHARE * problem.dtype.roundoff))


@elementwise
def with_marked_rows(xp: Math, out: Estimate, mark: Array, roundoff: Array) -> Estimate:
    """The output that is due, from that of the reference.

    At worst, a faint row's one large weight is rounded one way in the sum and the other way in the denominator.
    """
    of_one_weight = xp.minimum(out.bound, roundoff * (2 * abs(out.reference) + 0.5))
    bound = xp.where(mark == _ON_STAIRS, _ANY_OUTPUT, xp.where(mark == FAINT, of_one_weight, out.bound))
    return Estimate(xp.where(mark == _ON_STAIRS, 0.0, out.reference), bound)


@elementwise
def zero_on_stairs(xp: Math, gradient: Array, mark: Array) -> Array:
    return xp.where(mark == _ON_STAIRS, 0.0, gradient)


def _turn(xp: Math, row: Array, rows: _Rows) -> Array:
    """A row's number among all the rows of the extreme calls.

    Under a causal mask it matters which query has which turn. A head's turns count from the last query's code, since
    no other query sees the spike at the last key. Swaps then give the stairs to the two queries before it, and the deep
    turn to the earliest query whose code is still free.
    """
    last, up, down = (xp.look_up(rows.query_map, query) for query in rows.last_queries)
    *others, deep = (xp.look_up(rows.query_map, query) for query in rows.early_queries)
    for code in reversed(others):
        deep = xp.where((code == last) | (code == up) | (code == down), deep, code)

    own = row % rows.query_codes
    start = row - own + rows.first_turn
    turns = [start + (code + rows.query_codes - last) % rows.query_codes for code in (up, down, deep, own)]
    for wanted in (_UP_TURN, _DOWN_TURN, _DEEP_TURN):
        old, *turns = turns
        new = xp.where((start <= wanted) & (start + rows.query_codes > wanted), wanted, old)
        turns = [xp.where(turn == old, new, xp.where(turn == new, old, turn)) for turn in turns]
    return turns[0]


@elementwise
def _queries(
    xp: Math,
    key: Array,
    row: Array,
    feature: Array,
    dim: Array,
    spikes: Array,
    rows: _Rows,
    sizes: _Sizes,
    *,
    fmt: Format,
) -> tuple[Array, Array, Array]:
    """Q for the kernel, Q for the reference, and each row's mark in all its features."""
    number = _turn(xp, row, rows)
    turn = number % QUERY_CODES
    kind, cycle = turn % EXTREME_KINDS, turn // EXTREME_KINDS
    is_shifted = (kind == 1) | (kind == 3)

    gain = xp.where(is_shifted, sizes.shifted_gain, xp.where(kind == 5, 4 * sizes.gain, sizes.gain))
    ordinary = gain * random.bell_curve(xp, random.random_grid(xp, key, row, feature), fmt)
    shift = xp.where(is_shifted, xp.where(kind == 1, -FAR, FAR), 0.0)
    ramp = xp.where(kind == 7, xp.where(cycle % 2 == 0, FAR, -FAR), 0.0)
    spike = xp.where(kind == 6, _LOW_SPIKE + _LOW_SPIKE_STEP * xp.to_float(cycle), sizes.far_spike)
    is_spike = (kind % 2 == 0) & (feature == dim - 1 - turn // 2 % spikes)
    logit = xp.where(is_spike, spike, xp.where(feature == 0, shift, ramp))
    with_job = xp.clip(logit * sizes.per_logit, -_LARGEST_QUERY, _LARGEST_QUERY)
    is_for_others = (sizes.climbing != 0) & (feature <= _DEEP_FEATURE)
    usual = xp.where(is_spike | (feature < 2), with_job, xp.where(is_for_others, 0.0, ordinary))

    is_up, is_down = number % 16 == _UP_TURN, number % 16 == _DOWN_TURN
    on_stairs = (sizes.climbing != 0) & (number < QUERY_CODES) & (is_up | is_down)
    is_deep = (sizes.sinking != 0) & (number == _DEEP_TURN)
    deep = xp.where(feature == _DEEP_FEATURE, sizes.sinking, 0.0)
    # The high digit leaves weight to the first 1,024 keys alone, so that even an f32 sum of single weights holds them.
    is_faint = (sizes.faint_spike != 0) & ((number == _FAINT_TURNS[0]) | (number == _FAINT_TURNS[1]))
    first_logit = sizes.faint_spike + xp.where(number == _FAINT_TURNS[1], math.log(2), 0.0)
    faint = xp.where(feature == dim - 2, first_logit * sizes.per_logit, 0.0)
    faint = xp.where(feature == _HIGH_DIGIT, -sizes.climbing / STAIR_DIGIT, faint)
    level = xp.round(xp.where(on_stairs, 0.0, xp.where(is_deep, deep, xp.where(is_faint, faint, usual))), fmt)
    climbs = on_stairs & ((feature == _LOW_DIGIT) | (feature == _HIGH_DIGIT))
    given = xp.where(climbs, xp.round(xp.where(is_up, sizes.climbing, -sizes.climbing), fmt), level)
    mark = xp.where(is_deep, LEVEL, xp.where(is_faint, FAINT, 0.0))
    return given, level, xp.where(on_stairs & (feature >= 0), _ON_STAIRS, mark)


@elementwise
def _keys(
    xp: Math,
    keys: tuple[Array, Array],
    places: tuple[Array, Array, Array],
    dim: Array,
    spikes: Array,
    layout: _KeyLayout,
    *,
    fmt: Format,
) -> tuple[Array, Array]:
    """K for the kernel, and K for the reference, whose tower is just high enough to take all the weight."""
    (values_key, spikes_key), (head, position, feature), seen = keys, places, layout.seen
    ordinary = random.bell_curve(xp, random.random_grid(xp, values_key, head * layout.count + position, feature), fmt)

    # Steps of five put the third spike of the first head in the middle, and the next ones far from it.
    spike = dim - 1 - feature
    stretch = (5 * spike + 3 * head + 11) % _STRETCHES
    start, end = (1 + edge * (seen - 1) // _STRETCHES for edge in (stretch, stretch + 1))
    between = start + random.below(random.random_grid(xp, spikes_key, head, feature), end - start)
    spike_at = xp.where(spike == 0, seen - 1, xp.where(spike == 1, 0, xp.minimum(between, xp.maximum(seen - 2, 0))))
    with_spike = xp.where(position == spike_at, _KEY_SIZE, ordinary / 16)

    has_stairs = layout.stair_width > 0
    stair = xp.minimum(position, seen - 1) // xp.maximum(layout.stair_width, 1)
    digit = xp.where(feature == _LOW_DIGIT, stair % STAIR_DIGIT, stair - stair % STAIR_DIGIT)
    for_large_logits = xp.where(feature == _DEEP_FEATURE, _DEEP_KEY, xp.to_float(digit) / _KEY_SIZE)
    ramp = _KEY_SIZE * xp.to_float(xp.minimum(position + 1, seen)) / xp.to_float(seen)
    value = xp.where(has_stairs & (feature <= _DEEP_FEATURE), for_large_logits, ordinary)
    value = xp.where(spike < spikes, with_spike, xp.where(feature == 1, ramp, value))
    value = xp.round(xp.where(feature == 0, _KEY_SIZE, value), fmt)

    is_tower = (position == layout.tower) & (feature == _DEEP_FEATURE)
    given = xp.where(is_tower, _DEEP_KEY * (1 - TOWER / DEPTH), value)
    return given, xp.where(is_tower, _DEEP_KEY * (1 - FAR / DEPTH), value)

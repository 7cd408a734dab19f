"""Draw the queries, keys, values, sinks and scales of one call.

Q is [code, head of K, query head in its group, row, feature], and K and V are [key, code, head, feature].
In that order, they are the rows of packed operands and a batch of matrices alike, and so are never copied.

    Exact      Q has its even features and K its odd ones, so every logit is zero, and one key more or less shows in V.
    Peaks      K is ±1, and a query is a multiple of one key, which then lies far above all others. That key is the
               last that the query sees, the first, the one after or before those, or any. Other rows have all their
               logits near -120 or 120, or a lower peak.
    Four keys  Pairs of keys have a logit of zero, and all others no weight, so that no kernel rounds a weight. V is as
               in plain attention's call of this name: the second key of a pair is small, and first keys cancel.
"""

import math
from typing import NamedTuple

from kernelproof.numerics import random
from kernelproof.numerics.arrays import Array, Indexes, Math, elementwise
from kernelproof.numerics.formats import BF16, Format
from kernelproof.ops.attention.calls import FOUR_KEYS, WITH_HUGE, WITH_INF, WITH_NAN, thinning
from kernelproof.ops.attention.serving.batch import Batch
from kernelproof.ops.attention.serving.calls import LARGEST_QUERY, NO_WEIGHT, PEAK_KINDS, PEAKS, Codes, pair_period
from kernelproof.ops.attention.serving.problem import Serving
from kernelproof.ops.attention.values import HUGE_FACTOR, thinned_whole_number
from kernelproof.ops.base import Pass
from kernelproof.ops.sample import Sample

_SHIFT = 8.0  # Added to every logit of a 16-bit accuracy pass, it changes no weight, unless logits are rounded.
_FAR, _PEAK, _HIGHEST_PEAK, _LOW_PEAK = 120.0, 200.0, 2000.0, 12.0
_GOLDEN_STEP = 0x9E3779B9  # 2^32 over the golden ratio. Its multiples spread evenly over 32 bits.
_FP8_GAIN = 16.0  # Normal values times this fill the range of any FP8.


class Tables(NamedTuple):
    """K and V are as they are stored, without their scales."""

    q: Array
    k: Array
    v: Array  # Where the kernel gets an Inf, this has a 1 among zeros, so that the output is that key's weight.
    k_bits: Array
    v_bits: Array
    sinks: Array | None  # [head of K, query head in its group, 1, 1]
    k_scale: float
    v_scale: float
    key_size: float  # The root mean square of K.


class _KeyDrawing(NamedTuple):
    """What makes one element of K, or of V."""

    key: Array
    kv_heads: Array
    kv_len: Array
    prefix: Array
    is_exact: Array
    has_peaks: Array
    is_first_constant: Array  # The first feature, through which a query shifts all its logits.
    has_pairs: Array
    pair_period: Array
    size: Array


class _QueryDrawing(NamedTuple):
    key: Array
    members: Array
    rows: Array
    gain: Array
    first: Array  # The first feature, or zero if it is drawn.
    nan_row: Array  # Counted through all codes. The NaN lies in the first head.


class _Peaks(NamedTuple):
    turns_per_row: Array
    first_turn: Array
    per_logit: Array  # A query's first feature that adds 1 to its logits.
    high: Array  # The multiples of a key.
    low: Array


def draw(problem: Serving, sample: Sample, codes: Codes, batch: Batch, ranges: tuple[Array, Array]) -> Tables:
    xp, call, fmt = sample.xp, sample.call, problem.kv_dtype or problem.dtype
    is_exact = call.kind is Pass.EXACT
    has_peaks, has_pairs = call.distribution == PEAKS, call.distribution == FOUR_KEYS
    factor = HUGE_FACTOR if call.distribution in WITH_HUGE else 1.0
    k_scale, v_scale, k_size, v_size = 1.0, 1.0, 1 / factor, factor
    if problem.kv_dtype is not None:
        # A scale has four bits, so that a kernel which applies it to K or V in 16 bits rounds nothing.
        of_k, of_v = (0.5, 2.0) if is_exact else ((13 + sample.next_key() % 3) / 16, (9 + sample.next_key() % 7) / 8)
        k_scale, v_scale, k_size, v_size = of_k / factor / _FP8_GAIN, of_v * factor / _FP8_GAIN, _FP8_GAIN, _FP8_GAIN
    is_shifted = call.kind is Pass.ACCURACY and problem.has_varied_narrow_weights
    shift = _SHIFT if is_shifted and not (problem.rounds_logits or problem.softcap) else 0.0
    if has_pairs:  # It moves all keys but those of the pairs, and the sinks too.
        shift = -NO_WEIGHT

    keys = _KeyDrawing(
        key=sample.next_key(),
        kv_heads=codes.kv_heads,
        kv_len=problem.kv_len,
        prefix=batch.prefix,
        is_exact=is_exact,
        has_peaks=has_peaks,
        is_first_constant=bool(shift) or (has_peaks and problem.dim > 1),
        has_pairs=has_pairs,
        pair_period=pair_period(problem),
        size=k_size,
    )
    places = Indexes(codes.sequences, -3), Indexes(codes.kv_heads, -2), Indexes(problem.kv_len, -4)
    k, k_bits = _keys(xp, keys, (*places, Indexes(problem.dim)), fmt=fmt)
    period = min(thinning(problem, 1), codes.features)
    inf_key = problem.kv_len // 2 if call.distribution in WITH_INF else None
    drawing = keys._replace(key=sample.next_key(), size=v_size)
    v, v_bits = _values(xp, drawing, (*places, Indexes(codes.features)), period, inf_key, fmt=fmt)

    q = _draw_queries(problem, sample, codes, batch, ranges, keys, factor, shift)
    sinks = None
    if problem.sinks:  # A sink has about the weight of all the keys of a long row.
        middle = math.log(problem.keys_seen) + shift * k_scale * k_size
        heads = Indexes(codes.heads)
        sinks = _sinks(xp, sample.next_key(), heads, middle, has_peaks).reshape(codes.kv_heads, codes.members, 1, 1)
    return Tables(q, k, v, k_bits, v_bits, sinks, k_scale, v_scale, k_size)


def _draw_queries(
    problem: Serving,
    sample: Sample,
    codes: Codes,
    batch: Batch,
    ranges: tuple[Array, Array],
    keys: _KeyDrawing,
    factor: float,
    shift: float,
) -> Array:
    rows, per_logit = batch.low.shape[1], 1 / problem.scale if problem.scale else 0.0
    nan_row = int((batch.high > batch.low).argmax()) if sample.call.distribution in WITH_NAN else -1
    gain = 0.0 if keys.has_pairs else problem.query_gain(problem.dim**-0.5) * factor
    drawing = _QueryDrawing(sample.next_key(), codes.members, rows, gain, shift * per_logit, nan_row)
    height = 2 * _LOW_PEAK if problem.rounds_logits else min(max(_PEAK, 2 * problem.softcap), _HIGHEST_PEAK)
    per_key = per_logit / max(problem.dim - 1, 1)
    peaks = _Peaks(
        turns_per_row=codes.heads + (codes.heads % PEAK_KINDS == 0),
        first_turn=sample.call.number * codes.heads * problem.len,
        per_logit=per_logit,
        high=height * per_key,
        low=_LOW_PEAK * per_key,
    )
    heads = Indexes(codes.sequences, -5), Indexes(codes.kv_heads, -4), Indexes(codes.members, -3)
    places = (*heads, Indexes(rows, -2), Indexes(problem.dim))
    return _queries(sample.xp, drawing, keys, peaks, places, ranges, fmt=problem.dtype)


def _head_at(xp: Math, drawing: _KeyDrawing, code: Array, head: Array, position: Array) -> Array:
    """The head's number among those of all codes. The keys of the prefix are the first code's."""
    return xp.where(position < drawing.prefix, 0, code) * drawing.kv_heads + head


def _key_bits(xp: Math, drawing: _KeyDrawing, places: tuple[Array, ...]) -> Array:
    code, head, position, feature = places
    return random.random_grid(
        xp, drawing.key, _head_at(xp, drawing, code, head, position) * drawing.kv_len + position, feature
    )


def _sign(xp: Math, bits: Array) -> Array:
    return xp.where((bits & 1) == 0, 1.0, -1.0)


@elementwise
def _keys(xp: Math, drawing: _KeyDrawing, places: tuple[Array, ...], *, fmt: Format) -> tuple[Array, Array]:
    """K for the reference, and its bits for the kernel."""
    bits, feature = _key_bits(xp, drawing, places), places[-1]
    value = xp.where(drawing.is_exact | drawing.has_peaks, _sign(xp, bits), random.bell_curve(xp, bits, fmt))
    value = xp.where(drawing.is_exact & (feature % 2 == 0), 0.0, value)
    first = xp.where(drawing.has_pairs & (places[2] % drawing.pair_period < 2), 0.0, 1.0)
    stored = xp.encode(xp.where(drawing.is_first_constant & (feature == 0), first, value) * drawing.size, fmt)
    return xp.decode(stored, fmt), stored


@elementwise
def _values(
    xp: Math, drawing: _KeyDrawing, places: tuple[Array, ...], period: Array, inf_key: Array | None, *, fmt: Format
) -> tuple[Array, Array]:
    """V for the reference, and its bits for the kernel. The Inf lies in each code's last head."""
    code, head, position, feature = places
    own = _head_at(xp, drawing, code, head, position), position, feature
    whole = thinned_whole_number(xp, drawing.key, own, drawing.kv_len, period)
    pair, place = position // drawing.pair_period, position % drawing.pair_period
    cancels = drawing.has_pairs & (place == 0) & (feature % 2 == 0)
    bits = _key_bits(xp, drawing, (code, head, xp.where(cancels, 0, position), feature))
    size = xp.where(drawing.has_pairs & (place == 1), 1 / 8, xp.where(cancels & (pair % 2 == 1), -1.0, 1.0))
    value = xp.where(drawing.is_exact, whole, size * random.bell_curve(xp, bits, fmt))
    value = value * drawing.size
    if inf_key is None:
        stored = xp.encode(value, fmt)
        return xp.decode(stored, fmt), stored
    in_column, is_chosen = (head == drawing.kv_heads - 1) & (feature == 0), position == inf_key
    stored = xp.encode(xp.where(in_column & is_chosen, math.inf, value), fmt)
    return xp.where(in_column, xp.to_float(is_chosen), xp.decode(stored, fmt)), stored


@elementwise
def _queries(
    xp: Math,
    drawing: _QueryDrawing,
    keys: _KeyDrawing,
    peaks: _Peaks,
    places: tuple[Array, ...],
    ranges: tuple[Array, Array],
    *,
    fmt: Format,
) -> Array:
    (code, kv_head, member, own_row, feature), (low, high) = places, ranges
    row, head = code * drawing.rows + own_row, kv_head * drawing.members + member
    number = row * keys.kv_heads * drawing.members + head
    bits = random.random_grid(xp, drawing.key, number, feature)
    ordinary = drawing.gain * random.bell_curve(xp, bits, fmt)

    kind = (row * peaks.turns_per_row + head + peaks.first_turn) % PEAK_KINDS
    between = low + random.below(random.more_bits(xp, random.random_bits(xp, drawing.key, number)), high - low)
    target = xp.where(kind == 0, high - 1, xp.where(kind == 1, low, xp.where(kind == 2, high, low - 1)))
    target = xp.clip(xp.where(kind < 4, target, between), 0, keys.kv_len - 1)
    peaked = _sign(xp, _key_bits(xp, keys, (code, kv_head, target, feature))) * xp.where(
        kind == 7, peaks.low, peaks.high
    )
    is_first = keys.is_first_constant & (feature == 0)
    shifted = xp.where(is_first, xp.where(kind == 5, -_FAR, _FAR) * peaks.per_logit, ordinary)
    extreme = xp.where((kind == 5) | (kind == 6), shifted, xp.where(is_first, 0.0, peaked))

    value = xp.where(is_first, drawing.first, ordinary)
    value = xp.where(keys.has_peaks, xp.clip(extreme, -LARGEST_QUERY, LARGEST_QUERY), value)
    value = xp.where(keys.is_exact, xp.where(feature % 2 == 0, _sign(xp, bits), 0.0), value)
    return xp.where((row == drawing.nan_row) & (head == 0) & (feature == 0), math.nan, xp.round(value, fmt))


@elementwise
def _sinks(xp: Math, key: Array, head: Array, middle: Array, has_peaks: Array) -> Array:
    """Spread the sinks evenly around `middle`, so that no two heads have nearly the same one by chance.

    Among peaks, every third head has a sink far below any logit, or above most. All fit bf16, as a model's do.
    """
    share = random.uniform(xp, (key + head * _GOLDEN_STEP) & 0xFFFFFFFF)
    far = _sign(xp, random.random_bits(xp, key, head)) * _FAR
    return xp.round(xp.where(has_peaks & (head % 3 == 2), far, middle + 2 * share - 1), BF16)

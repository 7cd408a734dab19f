"""Draw the queries, keys, values, sinks and scales of one call.

Q is [code, head of K, query head in its group, row, feature], and K and V are [key, code, head, feature].
In that order, they are the rows of packed operands and a batch of matrices alike, and so are never copied.

    Exact      Q has its even features and K its odd ones, so every logit is zero, and one key more or less shows in V.
    Four keys  Pairs of keys have a logit of zero, and all others no weight, so that no kernel rounds a weight. V is as
               in plain attention's call of this name: the second key of a pair is small, and first keys cancel.

`peaks` and `fp8_range` describe the data of their own calls.
"""

import math
from typing import NamedTuple

from kernelproof.numerics import random
from kernelproof.numerics.arrays import Array, Indexes, Math, elementwise
from kernelproof.numerics.formats import BF16, Format
from kernelproof.ops.attention.calls import FOUR_KEYS, WITH_HUGE, WITH_INF, WITH_NAN, thinning
from kernelproof.ops.attention.extremes import FAR
from kernelproof.ops.attention.serving import fp8_range, peaks
from kernelproof.ops.attention.serving.batch import Batch
from kernelproof.ops.attention.serving.calls import NO_WEIGHT, PEAKS, Codes, pair_period
from kernelproof.ops.attention.serving.fp8_range import EVERY_CODE, Magnitudes
from kernelproof.ops.attention.serving.problem import Serving
from kernelproof.ops.attention.values import HUGE_FACTOR, thinned_whole_number
from kernelproof.ops.base import Pass
from kernelproof.ops.sample import Sample

_SHIFT = 8.0  # Added to every logit of a 16-bit accuracy pass, it changes no weight, unless logits are rounded.
_GOLDEN_STEP = 0x9E3779B9  # 2^32 over the golden ratio. Its multiples spread evenly over 32 bits.
_FP8_GAIN = 16.0  # Normal values times this lie well within the range of any FP8.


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
    key_size: Array  # The root mean square of K: one number, or a table for each of its features, with the axes of Q.
    marks: Array  # Like q, with one feature: LEVEL, FAINT or zero.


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
    layout: peaks.KeyLayout
    magnitudes: Magnitudes | None


class _QueryDrawing(NamedTuple):
    key: Array
    members: Array
    rows: Array
    gain: Array
    first: Array  # The first feature, or zero if it is drawn.
    nan_row: Array  # Counted through all codes. The NaN lies in the first head.


def draw(problem: Serving, sample: Sample, codes: Codes, batch: Batch, ranges: tuple[Array, Array]) -> Tables:
    xp, call, fmt = sample.xp, sample.call, problem.kv_dtype or problem.dtype
    is_exact = call.kind is Pass.EXACT
    has_peaks, has_pairs = call.distribution == PEAKS, call.distribution == FOUR_KEYS
    factor = HUGE_FACTOR if call.distribution in WITH_HUGE else 1.0
    k_scale, v_scale, k_size, v_size = 1.0, 1.0, 1 / factor, factor
    of_keys = of_values = None
    if call.distribution == EVERY_CODE:
        heads, features = codes.sequences * codes.kv_heads, (problem.dim, codes.features)
        of_keys, of_values = fp8_range.magnitudes(problem, fmt, heads, features, call.number)
    elif problem.kv_dtype is not None:
        # A scale has four bits, so that a kernel which applies it to K or V in 16 bits rounds nothing.
        of_k, of_v = 0.5, 2.0
        if not is_exact:
            of_k, of_v = peaks.LEAST_K_SCALE + sample.next_key() % 3 / 16, (9 + sample.next_key() % 7) / 8
        k_size, v_size = 1.0 if has_peaks else _FP8_GAIN, _FP8_GAIN
        k_scale, v_scale = of_k / factor / k_size, of_v * factor / v_size
    if has_peaks:
        layout, turns = peaks.layout_and_turns(problem, xp, batch, codes.heads, call.number, k_scale)
    else:
        layout, turns = peaks.unused_layout_and_turns(xp)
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
        is_first_constant=bool(shift),
        has_pairs=has_pairs,
        pair_period=pair_period(problem),
        size=k_size,
        layout=layout,
        magnitudes=of_keys,
    )
    places = Indexes(codes.sequences, -3), Indexes(codes.kv_heads, -2), Indexes(problem.kv_len, -4)
    k, k_bits = _keys(xp, keys, (*places, Indexes(problem.dim)), fmt=fmt)
    period = min(thinning(problem, 1), codes.features)
    inf_key = _key_with_inf(batch) if call.distribution in WITH_INF else None
    drawing = keys._replace(key=sample.next_key(), size=v_size, magnitudes=of_values)
    v, v_bits = _values(xp, drawing, (*places, Indexes(codes.features)), period, inf_key, fmt=fmt)

    q, marks = _draw_queries(problem, sample, codes, batch, ranges, keys, turns, factor, shift)
    sinks = None
    if problem.sinks:  # A sink has about the weight of all the keys of a long row.
        middle = math.log(problem.keys_seen) + shift * k_scale * k_size
        sinks = _sinks(xp, sample.next_key(), Indexes(codes.heads), middle, has_peaks)
        sinks = sinks.reshape(codes.kv_heads, codes.members, 1, 1)
    key_size = k_size if of_keys is None else k[0][:, :, None, None]
    return Tables(q, k, v, k_bits, v_bits, sinks, k_scale, v_scale, key_size, marks[..., :1])


def _key_with_inf(batch: Batch) -> int:
    """The middle key of the last query among those that see the most keys. The first of them may hold the NaN."""
    low, high = batch.low.ravel()[::-1], batch.high.ravel()[::-1]
    row = (high - low).argmax()
    return int(low[row] + high[row]) // 2


def _draw_queries(
    problem: Serving,
    sample: Sample,
    codes: Codes,
    batch: Batch,
    ranges: tuple[Array, Array],
    keys: _KeyDrawing,
    turns: peaks.Turns,
    factor: float,
    shift: float,
) -> tuple[Array, Array]:
    rows, per_logit = batch.low.shape[1], 1 / problem.scale if problem.scale else 0.0
    nan_row = int((batch.high > batch.low).argmax()) if sample.call.distribution in WITH_NAN else -1
    gain = 0.0 if keys.has_pairs else problem.query_gain(problem.dim**-0.5) * factor
    drawing = _QueryDrawing(sample.next_key(), codes.members, rows, gain, shift * per_logit, nan_row)
    heads = Indexes(codes.sequences, -5), Indexes(codes.kv_heads, -4), Indexes(codes.members, -3)
    places = (*heads, Indexes(rows, -2), Indexes(problem.dim))
    return _queries(sample.xp, drawing, keys, turns, places, ranges, fmt=problem.dtype, kv_fmt=problem.kv_dtype)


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


def _job(xp: Math, drawing: _KeyDrawing, code: Array, head: Array, feature: Array) -> Array:
    """A feature's job in the call of peaks. Codes that share a prefix must agree on it."""
    return peaks.job_of(drawing.layout, _head_at(xp, drawing, code, head, 0), feature)


def _magnitude(xp: Math, drawing: _KeyDrawing, code: Array, head: Array, feature: Array, fmt: Format) -> Array:
    assert drawing.magnitudes is not None
    return fp8_range.magnitude(xp, drawing.magnitudes, code * drawing.kv_heads + head, feature, fmt)


@elementwise
def _keys(xp: Math, drawing: _KeyDrawing, places: tuple[Array, ...], *, fmt: Format) -> tuple[Array, Array]:
    """K for the reference, and its bits for the kernel."""
    bits, (code, head, position, feature) = _key_bits(xp, drawing, places), places
    value = xp.where(drawing.is_exact | drawing.has_peaks, _sign(xp, bits), random.bell_curve(xp, bits, fmt))
    value = xp.where(drawing.is_exact & (feature % 2 == 0), 0.0, value)
    job = _job(xp, drawing, code, head, feature)
    value = xp.where(job < drawing.layout.jobs, peaks.key_with_job(xp, drawing.layout, position, job), value)
    if drawing.magnitudes is not None:
        value = _sign(xp, bits) * _magnitude(xp, drawing, code, head, feature, fmt)
    first = xp.where(drawing.has_pairs & (position % drawing.pair_period < 2), 0.0, 1.0)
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
    if drawing.magnitudes is not None:
        value = _sign(xp, bits) * _magnitude(xp, drawing, code, head, feature, fmt)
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
    turns: peaks.Turns,
    places: tuple[Array, ...],
    ranges: tuple[Array, Array],
    *,
    fmt: Format,
    kv_fmt: Format | None,
) -> tuple[Array, Array]:
    """Q, and each row's mark in all its features."""
    code, kv_head, member, own_row, feature = places
    row, head = code * drawing.rows + own_row, kv_head * drawing.members + member
    number = row * keys.kv_heads * drawing.members + head
    bits = random.random_grid(xp, drawing.key, number, feature)
    ordinary = drawing.gain * random.bell_curve(xp, bits, fmt)
    if keys.magnitudes is not None and kv_fmt is not None:
        ordinary = fp8_range.query(xp, ordinary, _magnitude(xp, keys, code, kv_head, feature, kv_fmt), fmt)

    kind = peaks.kind_of_row(xp, turns, row, head)
    peak = peaks.peak_position(xp, kind, ranges, random.more_bits(xp, random.random_bits(xp, drawing.key, number)))
    peak_key = _sign(xp, _key_bits(xp, keys, (code, kv_head, xp.clip(peak, 0, keys.kv_len - 1), feature)))
    extreme = peaks.query(
        xp, keys.layout, kind, _job(xp, keys, code, kv_head, feature), peak_key, ordinary, fmt.largest
    )

    value = xp.where(keys.is_first_constant & (feature == 0), drawing.first, ordinary)
    value = xp.where(keys.has_peaks, extreme, value)
    value = xp.where(keys.is_exact, xp.where(feature % 2 == 0, _sign(xp, bits), 0.0), value)
    value = xp.where((row == drawing.nan_row) & (head == 0) & (feature == 0), math.nan, xp.round(value, fmt))
    return value, xp.where(feature >= 0, peaks.mark(xp, keys.layout, kind, ranges), 0.0)


@elementwise
def _sinks(xp: Math, key: Array, head: Array, middle: Array, has_peaks: Array) -> Array:
    """Spread the sinks evenly around `middle`, so that no two heads have nearly the same one by chance.

    Among peaks, every third head has a sink far below any logit, or above most. All fit bf16, as a model's do.
    """
    share = random.uniform(xp, (key + head * _GOLDEN_STEP) & 0xFFFFFFFF)
    far = _sign(xp, random.random_bits(xp, key, head)) * FAR
    return xp.round(xp.where(has_peaks & (head % 3 == 2), far, middle + 2 * share - 1), BF16)

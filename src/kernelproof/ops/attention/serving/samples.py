"""The calls of serving attention: lay the small tables out as dense, packed or paged operands."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from kernelproof.numerics.arrays import Array, Arrays, Indexes, Lookup, Math, elementwise
from kernelproof.numerics.formats import Format
from kernelproof.numerics.intervals import ANY_NON_FINITE, OR_NAN, Estimate
from kernelproof.ops.attention.calls import WITH_INF
from kernelproof.ops.attention.serving import reference, values
from kernelproof.ops.attention.serving.batch import Batch, Integers, draw_batch, draw_cache
from kernelproof.ops.attention.serving.calls import Codes, axis_lengths, choose_codes, planned_samples
from kernelproof.ops.attention.serving.problem import Serving
from kernelproof.ops.attention.spreads import spread_of
from kernelproof.ops.attention.values import infinite_column, splits_inf
from kernelproof.ops.base import Pass
from kernelproof.ops.sample import LeftOut, Sample, Sampling, rearranged

_LARGE = 3.0 * 2**40


class _Maps(NamedTuple):
    kv_heads: Array
    heads: Array
    features: Array  # Of V.


def samples(problem: Serving, xp: Arrays, sampling: Sampling) -> Iterator[Sample | LeftOut]:
    codes = choose_codes(problem, full=sampling.full)
    return planned_samples(problem, xp, sampling, codes, functools.partial(_build, problem, codes))


def _build(problem: Serving, codes: Codes, sample: Sample) -> None:
    xp, batch, maps = sample.xp, draw_batch(problem, sample, codes.sequences), _draw_maps(problem, sample, codes)
    low, high = xp.asarray(np.stack([batch.low, batch.high])[:, :, None, None, :, None])
    tables = values.draw(problem, sample, codes, batch, (low, high))

    if problem.varlen:
        tokens = _pack(sample, "cu_seqlens_q", batch.queries, batch.first_rows, 1)
        by_query = {"token": tokens, "head": maps.heads}
    else:
        by_query = {"batch": _as_int32(xp, batch.first_rows // problem.len), "head": maps.heads}
    as_queries = functools.partial(_as_queries, problem)
    sample.input("q", as_queries(tables.q), **by_query)
    _input_keys(problem, sample, batch, tables, maps)
    if tables.sinks is not None:
        sample.input("sinks", tables.sinks.reshape(-1), head=maps.heads)
    if problem.kv_dtype is not None:
        sample.input("k_scale", xp.scalar(tables.k_scale).reshape(1))
        sample.input("v_scale", xp.scalar(tables.v_scale).reshape(1))

    out, lse = reference.solve(problem, sample, tables, batch, (low, high))
    if sample.call.distribution in WITH_INF:
        places = Indexes(codes.kv_heads, -4), Indexes(codes.features)
        # A tile of packed keys may hold a neighbour's Inf with no weight, and 0·Inf is NaN.
        bound = OR_NAN if problem.has_packed_keys or splits_inf(problem, sample) else 0.0
        out = infinite_column(xp, out, places, codes.kv_heads - 1, problem.dtype.smallest_normal, bound)
    out = rearranged(out, as_queries)
    spread = spread_of(problem, sample, "out", out, reference.spread_precision(problem, sample))
    sample.expect("out", out, spread, **by_query, feature=maps.features)
    if problem.lse:
        lse = rearranged(lse, lambda table: as_queries(table)[..., 0])
        lse = rearranged(lse, lambda table: table.swapaxes(0, 1)) if problem.varlen else lse
        sample.expect("lse", lse, **by_query)
        if problem.masked_rows and sample.call.kind is Pass.EXACT:
            sample.follow_outputs = functools.partial(_refuse_nan_in_lse, lse, by_query)


def _refuse_nan_in_lse(lse: Estimate, maps: Mapping[str, Array], sample: Sample, read: Callable[[str], Array]) -> None:
    """The log-sum-exp of no keys may be -Inf or Inf. An interval that holds both holds NaN too.

    So if the kernel has given a NaN, which no row of this call should have, only -Inf will do.
    """
    xp, fmt = sample.xp, sample.problem.operands["lse"].format
    has_nan = xp.max(_nan_as_one(xp, read("lse"), fmt=fmt).reshape(-1), 0)
    sample.expect("lse", lse._replace(bound=_without_choice(xp, lse.bound, has_nan)), **maps)


def _draw_maps(problem: Serving, sample: Sample, codes: Codes) -> _Maps:
    axes = ("head", "member", "feature")
    kv_heads, members, features = map(sample.index_map, axes, axis_lengths(problem)[1:], codes[1:])
    counts = kv_heads.codes, members.codes, codes.members // members.codes
    heads = _query_heads(sample.xp, kv_heads.map[:, None], Indexes(problem.kv_heads, -2), members.map, counts)
    return _Maps(kv_heads.map, heads.reshape(-1), features.map)


def _as_queries(problem: Serving, table: Array) -> Array:
    """From the axes of Q's table to [row, head, feature], or to [distinct sequence, head, position, feature]."""
    codes, kv_heads, members, _, features = table.shape
    heads, run = kv_heads * members, 1 if problem.varlen else problem.len
    by_run = table.reshape(codes, heads, -1, run, features).swapaxes(1, 2)
    return by_run.reshape((-1, heads, features) if problem.varlen else (-1, heads, run, features))


def _input_keys(problem: Serving, sample: Sample, batch: Batch, tables: values.Tables, maps: _Maps) -> None:
    # V's features are expanded here, since a device copies whole heads twice as fast as it gathers single features.
    xp, k, v = sample.xp, tables.k_bits, sample.xp.take(tables.v_bits, maps.features, 3)
    if problem.page:
        cache, fmt = draw_cache(problem, sample, batch), problem.kv_dtype or problem.dtype
        sample.input_bits("block_table", _as_int32(xp, cache.block_table))
        sample.input_bits("seqused_k", _as_int32(xp, batch.keys))
        pages = tuple(xp.asarray(np.stack([cache.codes, cache.first_keys, cache.filled])[..., None, None, None]))
        poison = math.nan if sample.call.kind is Pass.SPECIAL else min(0.75 * fmt.largest, _LARGE)
        k, v = (_in_pages(xp, table, pages, problem.page, poison, fmt) for table in (k, v))
        by_key = {"page": _as_int32(xp, cache.copied)}
    elif problem.varlen:
        by_key = {"token": _pack(sample, "cu_seqlens_k", batch.keys, batch.codes, k.shape[1])}
        k, v = (table.reshape(-1, *table.shape[2:]) for table in (k, v))
    else:
        by_key = {"batch": _as_int32(xp, batch.codes)}
        k, v = (xp.permute(table, (1, 2, 0, 3)) for table in (k, v))
    sample.input_bits("k", k, **by_key, head=maps.kv_heads)
    sample.input_bits("v", v, **by_key, head=maps.kv_heads)


def _in_pages(xp: Arrays, table: Array, pages: tuple[Array, ...], size: int, poison: float, fmt: Format) -> Array:
    *_, heads, features = table.shape
    places = Indexes(size, -3), Indexes(heads, -2), Indexes(features)
    return _slots(xp, Lookup(table), tuple(table.shape[1:]), pages, places, poison, fmt=fmt)


def _as_int32(xp: Arrays, numbers: Integers) -> Array:
    return xp.asarray(numbers.astype(np.int32))


def _pack(sample: Sample, name: str, lengths: Integers, firsts: Integers, step: int) -> Array:
    """Lay sequences end to end: set the input of their starts, and return the map of their tokens.

    Each sequence counts up from its first row of the table, by `step`. The device makes the map, since it is long.
    """
    count = len(lengths)
    runs = np.concatenate([[0], np.cumsum(lengths), firsts])
    on_device = _as_int32(sample.xp, runs)
    sample.input_bits(name, on_device[: count + 1])
    halvings = -(-count.bit_length() // 8) * 8  # Few values, since each is compiled.
    return _row_of_token(sample.xp, Lookup(on_device), count, Indexes(int(runs[count])), step, halvings=halvings)


@elementwise
def _query_heads(xp: Math, kv_code: Array, kv_head: Array, member: Array, counts: tuple[Array, ...]) -> Array:
    """Each run of heads of K has every code once. Where a code has several groups of queries, the runs take turns."""
    kv_codes, members, groups = counts
    return xp.narrow((xp.to_int(kv_code) * groups + kv_head // kv_codes % groups) * members + member, 4)


@elementwise
def _row_of_token(xp: Math, runs: Lookup, count: Array, token: Array, step: Array, *, halvings: int) -> Array:
    """Search for the last sequence that starts at or before a token. `runs` has the starts, the end and the firsts."""
    sequence = 0 * token
    for bit in reversed(range(halvings)):
        later = xp.minimum(sequence + (1 << bit), count)
        sequence = xp.where(xp.look_up(runs, later) <= token, later, sequence)
    return xp.narrow(xp.look_up(runs, count + 1 + sequence) + (token - xp.look_up(runs, sequence)) * step, 4)


@elementwise
def _slots(
    xp: Math,
    table: Lookup,
    shape: tuple[Array, ...],
    pages: tuple[Array, ...],
    places: tuple[Array, ...],
    poison: Array,
    *,
    fmt: Format,
) -> Array:
    (codes, heads, features), (code, first_key, filled), (slot, head, feature) = shape, pages, places
    position = xp.where(slot < filled, first_key + slot, 0)
    bits = xp.look_up(table, ((position * codes + code) * heads + head) * features + feature)
    return xp.narrow(xp.where(slot < filled, bits, xp.encode(poison, fmt)), fmt.itemsize)


@elementwise
def _nan_as_one(xp: Math, bits: Array, *, fmt: Format) -> Array:
    return xp.to_float(xp.isnan(xp.decode(bits, fmt)))


@elementwise
def _without_choice(xp: Math, bound: Array, has_nan: Array) -> Array:
    return xp.where((bound == ANY_NON_FINITE) & (has_nan > 0), 0.0, bound)

"""The data of attention's calls. Batches, heads and queries are free axes, and keys keep their full length."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kernelproof.numerics.arrays import Array, Arrays
from kernelproof.numerics.bounds import Summation, plain_sum_error
from kernelproof.numerics.dot_products import default_accumulator
from kernelproof.numerics.index_maps import nested_map
from kernelproof.numerics.intervals import Estimate
from kernelproof.numerics.tensor_spec import TensorSpec
from kernelproof.ops.attention import extremes, range_ends, values
from kernelproof.ops.attention.calls import (
    FOUR_KEYS,
    LARGE_GRADIENT,
    QUERY_CODES,
    Codes,
    axis_lengths,
    choose_codes,
    planned_samples,
)
from kernelproof.ops.attention.masks import draw_mask
from kernelproof.ops.attention.problem import Attention
from kernelproof.ops.attention.reference import Precision, Softmax, Weights
from kernelproof.ops.attention.rows import Rows
from kernelproof.ops.attention.spreads import spread_of
from kernelproof.ops.base import GRAD, Pass
from kernelproof.ops.extreme import extreme_samples
from kernelproof.ops.sample import Coded, LeftOut, Sample, Sampling, for_both_signs, rearranged, with_negation

_AXES = ("batch", "head", "member", "query", "feature")
_FEW_MEMBERS = 8  # The bound of each head's gradient already has room for so many more additions.


class _Maps(NamedTuple):
    batches: Coded
    kv_heads: Coded
    members: Coded  # The query heads that share one head of K and V.
    queries: Coded
    features: Coded  # Of V.
    query_heads: Array


class _Tables(NamedTuple):
    """Each is [batch, head of K, query head in its group, query code or key, feature]. A mask ends in keys."""

    q: Array
    k: Array
    v: Array
    grad: Array | None
    mask: Array | None
    is_level: Array | None  # It has one feature.


def samples(problem: Attention, xp: Arrays, sampling: Sampling) -> Iterator[Sample | LeftOut]:
    codes = choose_codes(problem, full=sampling.full)
    build = functools.partial(_build, problem, codes)
    yield from planned_samples(problem, xp, sampling, codes, build)
    yield from extreme_samples(problem, xp, sampling, range_ends.extreme_calls(problem), build)


def _build(problem: Attention, codes: Codes, sample: Sample) -> None:
    if not problem.batch:
        return
    xp, maps = sample.xp, _draw_maps(problem, sample, codes)
    given_q, given_k, q, k, marks = values.queries_and_keys(problem, sample, codes, maps.queries.map)
    given_v, v = values.values(problem, sample, codes)
    grad = values.gradient(problem, sample, codes) if problem.backward else None
    if grad is not None and marks is not None:
        grad = extremes.zero_on_stairs(xp, grad, marks)
    mask = draw_mask(problem, sample, codes) if problem.mask != "none" else None
    rows = Rows(xp, maps.queries, sample.signed(maps.queries) if problem.backward else None, problem.reach)

    by_query = {"batch": maps.batches.map, "head": maps.query_heads}
    by_key = {"batch": maps.batches.map, "head": maps.kv_heads.map}
    sample.input("q", _by_head(given_q), **by_query, position=maps.queries.map)
    sample.input("k", _by_head(given_k), **by_key)
    sample.input("v", _by_head(given_v), **by_key, feature=maps.features.map)
    del given_q, given_k, given_v
    if rows.signed is not None:
        sample.input(
            GRAD,
            _by_head(with_negation(xp, grad, -2)),
            **by_query,
            position=rows.signed.entries,
            feature=maps.features.map,
        )
    if mask is not None:
        own = {
            axis: index_map
            for axis, index_map in {**by_query, "query": maps.queries.map}.items()
            if axis[0] in problem.mask_axes
        }
        sample.input("mask", _by_head(mask.given), **own)

    if not problem.len:  # With no queries, nothing reaches K or V.
        zero = xp.zeros((1, 1, 1, 1))
        _expect_everywhere(sample, problem.outputs, Estimate(zero, zero))
        return
    is_level = marks == extremes.LEVEL if marks is not None and problem.rounds_logits else None
    solved = _solve(problem, sample, rows, _Tables(q, k, v, grad, None if mask is None else mask.added, is_level))
    if problem.backward:
        _expect_gradients(problem, sample, maps, rows, solved)
    elif marks is None:
        _expect_output(problem, sample, maps, solved["out"])
    else:
        out = extremes.with_marked_rows(xp, solved["out"], rows.by_row(marks), problem.dtype.roundoff)
        _expect_output(problem, sample, maps, out)


def _draw_maps(problem: Attention, sample: Sample, codes: Codes) -> _Maps:
    batches, kv_heads, members, queries, features = map(sample.index_map, _AXES, axis_lengths(problem), codes)
    query_heads = kv_heads.map
    if problem.heads > problem.kv_heads:
        query_heads = nested_map(sample.xp, kv_heads.map, members.map, members.codes)
    return _Maps(batches, kv_heads, members, queries, features, query_heads)


def _solve(problem: Attention, sample: Sample, rows: Rows, tables: _Tables) -> dict[str, Estimate]:
    """Solve as many heads at a time as the working memory holds."""
    xp, precision = sample.xp, Precision.of(problem, sample.sampling.units)
    if not problem.backward and values.has_one_logit_for_each_row(problem, sample):
        # A rounded logit changes only the weights of the other groups of keys, which count where the rest adds up to 0.
        unsure = math.exp(-values.EXACT_LOGIT) if precision.logit else 0.0
        precision = dataclasses.replace(precision, logit=0.0, underflow=max(precision.underflow, unsure))
    batches, kv_heads, members, *_ = tables.q.shape

    def flat(table: Array) -> Array:
        shape = (batches, kv_heads, *table.shape[2:])
        return (table if table.shape == shape else xp.broadcast_to(table, shape)).reshape(-1, *shape[2:])

    flattened = [None if table is None else flat(table) for table in tables]
    head_bytes = 16 * members * max(problem.kv_len, rows.count) * max(problem.dim, problem.v_dim, 2 * QUERY_CODES)
    step = max(xp.working_bytes // (head_bytes * (4 if problem.backward else 1)), 1)
    is_whole = step >= batches * kv_heads
    parts: list[dict[str, Estimate]] = []
    for start in range(0, batches * kv_heads, step):
        heads = slice(start, start + step)
        q, k, v, grad, mask, is_level = (table if table is None or is_whole else table[heads] for table in flattened)
        softmax = Softmax(xp, q, k, mask, problem.scale, rows, precision, is_level)
        if problem.backward:
            parts.append(softmax.gradients(v, grad, _judged_gradients(problem, sample), _weights_of(sample)))
        else:
            parts.append({"out": softmax.output(v, _weights_of(sample), values.steps(problem, sample))})

    def joined(pieces: list[Array]) -> Array:
        whole = xp.concat(pieces, 0) if len(pieces) > 1 else pieces[0]
        return whole.reshape(batches, kv_heads, *whole.shape[1:])

    solved = {}
    for name in list(parts[0]):
        pieces = [part.pop(name) for part in parts]
        solved[name] = Estimate(
            joined([piece.reference for piece in pieces]), joined([piece.bound for piece in pieces])
        )
    return solved


def _judged_gradients(problem: Attention, sample: Sample) -> tuple[str, ...]:
    """A large incoming gradient is there for dQ. A correct kernel's dK may overflow on it before it is scaled."""
    return ("q",) if sample.call.distribution == LARGE_GRADIENT else problem.differentiated


def _weights_of(sample: Sample) -> Weights:
    if sample.call.distribution == FOUR_KEYS:
        return Weights.EXACT
    return Weights.EQUAL if sample.call.kind is Pass.EXACT else Weights.VARIED


def _expect_output(problem: Attention, sample: Sample, maps: _Maps, out: Estimate) -> None:
    out = rearranged(out, _by_head)
    if values.key_with_inf(problem, sample) is not None:
        out = values.with_inf(problem, sample, out, maps.kv_heads.codes)
    sample.expect(
        "out",
        out,
        spread_of(problem, sample, "out", out),
        batch=maps.batches.map,
        head=maps.query_heads,
        position=maps.queries.map if problem.reach is None else None,
        feature=maps.features.map,
    )


def _expect_gradients(problem: Attention, sample: Sample, maps: _Maps, rows: Rows, solved: dict[str, Estimate]) -> None:
    xp, batch = sample.xp, maps.batches.map
    assert rows.signed is not None
    if unjudged := [spec for spec in problem.outputs if spec.name.removeprefix("d") not in solved]:
        zero = xp.zeros((1, 1, 1, 1))
        _expect_everywhere(sample, unjudged, Estimate(zero, zero, undefined=zero == 0))
    if "q" in solved:
        dq = rearranged(solved.pop("q"), _by_head)
        if problem.reach is None:
            spread, position = spread_of(problem, sample, "dq", dq), rows.signed.entries
            dq, spread = for_both_signs(xp, dq, -2), None if spread is None else spread.for_both_signs(xp, -2)
        else:
            dq, position = Estimate(dq.reference * rows.net, dq.bound), None
            spread = spread_of(problem, sample, "dq", dq)
        sample.expect("dq", dq, spread, batch=batch, head=maps.query_heads, position=position)
    for name in list(solved):
        gradient, feature = solved.pop(name), maps.features.map if name == "v" else None
        if problem.broadcast:
            gradient, head = rearranged(gradient, _by_head), maps.query_heads
        else:
            gradient, head = _summed_over_group(problem, xp, gradient, maps.members), maps.kv_heads.map
        spread = spread_of(problem, sample, f"d{name}", gradient)
        sample.expect(f"d{name}", gradient, spread, batch=batch, head=head, feature=feature)


def _summed_over_group(problem: Attention, xp: Arrays, gradient: Estimate, members: Coded) -> Estimate:
    """Add up the gradients of the query heads that share a head of K and V. Copies of one head share their errors."""
    copies, term = xp.bincount(members.map, None, members.codes)[:, None, None], gradient.reference
    total, bound = xp.sum(copies * term, 2), xp.sqrt(xp.sum((copies * gradient.bound) ** 2, 2))
    count = problem.heads // problem.kv_heads
    if count > 1:  # Each head's part may be stored before the sum. Its bound allows for that, but not among subnormals.
        dtype = problem.dtype
        bound = bound + count * (dtype.smallest_normal if problem.subnormals == "flush" else dtype.smallest / 2)
    if count > _FEW_MEMBERS:
        adding = Summation.of(default_accumulator(problem.dtype).roundoff, count, copies=count / members.codes)
        norm, magnitude = xp.sqrt(xp.sum(copies * term * term, 2)), xp.sum(copies * abs(term), 2)
        bound = bound + plain_sum_error(xp, adding, total, norm, magnitude)
    return Estimate(total[:, :, 0], bound[:, :, 0])


def _expect_everywhere(sample: Sample, outputs: Iterable[TensorSpec], one_value: Estimate) -> None:
    for spec in outputs:
        maps = {
            axis: sample.index_map(axis, length, 1).map * 0 for axis, length in zip(spec.axes, spec.shape, strict=True)
        }
        sample.expect(spec.name, one_value, **maps)


def _by_head(table: Array) -> Array:
    """Join the axes of K's heads and of their groups' members into that of the query heads."""
    return table.reshape(table.shape[0], table.shape[1] * table.shape[2], *table.shape[3:])

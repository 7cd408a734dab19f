"""Plan a check of serving attention: how many codes each free axis gets, and which calls are made."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from kernelproof.numerics.arrays import Arrays
from kernelproof.numerics.formats import F16
from kernelproof.ops.attention.calls import (
    FOUR_KEYS,
    HUGE,
    INF,
    NAN,
    NAN_AND_HUGE,
    NAN_AND_INF,
    NAN_INF_AND_HUGE,
    WITH_HUGE,
    thinning,
)
from kernelproof.ops.attention.serving import fp8_range, peaks
from kernelproof.ops.attention.serving.problem import KINDS_OF_SEQUENCE, Serving
from kernelproof.ops.base import Pass
from kernelproof.ops.sample import Call, LeftOut, Sample, Sampling, usual_samples

PEAKS = "one key far above the rest, at or beside an edge"

NO_WEIGHT = 160.0  # So far below the largest logit, a weight is zero in f32, whatever the scale of an FP8 cache.

_LEAST_CAP = 30.0  # That leaves the keys below it no weight to speak of.
_BUDGET = 1 << 18  # Elements of a small table, unless the fewest codes have more.
_MOST_CODES, _FEWEST_SEQUENCE_CODES, _FEWEST_FEATURE_CODES = 16, 4, 16
_USUAL_DIGITS = 3  # The calls that tell indexes apart, and that a check makes anyway.
_LARGEST_TABLE, _FEWEST_COPIES = 1 << 24, 64  # For codes that save calls: elements, and heads of K for each of theirs.


class Codes(NamedTuple):
    """A number for each free axis: how many codes it has, or how many indexes."""

    sequences: int
    kv_heads: int
    members: int  # The query heads that share one head of K and V. The codes may be those of several such groups.
    features: int  # Of V.

    @property
    def heads(self) -> int:
        return self.kv_heads * self.members


def axis_lengths(problem: Serving) -> Codes:
    return Codes(problem.batch, problem.kv_heads, problem.heads // problem.kv_heads, problem.v_dim)


def choose_codes(problem: Serving, *, full: bool) -> Codes:
    lengths = axis_lengths(problem)
    if full:
        return lengths
    rows = sum(queries for queries, _ in problem.lengths)
    head_size = max(max(problem.kv_len, rows) * max(problem.dim, problem.v_dim), rows * problem.keys_seen // 4)
    axes = max(sum(length > 1 for length in lengths[:3]), 1)
    share = min(max(round((_BUDGET / head_size) ** (1 / axes)), 2), _MOST_CODES)
    members = max(share, 4) if problem.len <= 8 else share  # In decoding, queries cost little beside the keys.
    has_few_features = head_size > _BUDGET // 2 and problem.heads * problem.len * problem.batch >= 8
    features = max(_FEWEST_FEATURE_CODES, thinning(problem, 1)) if has_few_features else problem.v_dim
    codes = Codes(*map(min, lengths, (max(share, _FEWEST_SEQUENCE_CODES), share, members, features)))
    codes = _enough_to_tell_apart(codes, lengths, head_size)
    # Few rows would need several calls of peaks. Heads with the same keys then get other queries, which cost little.
    kinds = max(peaks.NEEDED_KINDS, -(-len(peaks.plan(problem).kinds) // codes.sequences)) if problem.scale else 1
    groups = min(-(-kinds // (codes.heads * problem.len)), lengths.kv_heads // codes.kv_heads)
    return codes._replace(members=groups * codes.members) if codes.members == lengths.members else codes


def _enough_to_tell_apart(codes: Codes, lengths: Codes, head_size: int) -> Codes:
    """Add codes until no further call is needed to tell sequences or heads apart, if a call costs more than they do."""
    enough = [math.ceil(length ** (1 / _USUAL_DIGITS)) for length in lengths[:2]]
    sequences, kv_heads = map(max, codes, enough)
    heads = sequences * kv_heads
    if heads * head_size > _LARGEST_TABLE or heads * _FEWEST_COPIES > lengths.sequences * lengths.kv_heads:
        return codes
    return codes._replace(sequences=sequences, kv_heads=kv_heads)


def planned_samples(
    problem: Serving, xp: Arrays, sampling: Sampling, codes: Codes, build: Callable[[Sample], None]
) -> Iterator[Sample | LeftOut]:
    rows = codes.heads * problem.len  # Those of the longest sequence.
    distributions = [PEAKS] * peaks.call_count(problem, codes.heads) if problem.scale else []
    if problem.scale:
        kinds, _, left_out = peaks.plan(problem)
        yield from left_out
        if rows * len(distributions) * codes.sequences < len(kinds):
            yield LeftOut("some kinds of extreme row", "a larger batch has enough rows for all of them")
    if problem.rounds_logits and problem.scale:
        yield LeftOut("a logit that overflows a weight", "rounded logits leave nothing to check of its row")
    if problem.lengths_vary and problem.batch < KINDS_OF_SEQUENCE:
        what = "sequences shorter than the longest" if problem.batch == 1 else "some awkward lengths"
        yield LeftOut(what, f"it takes batch={KINDS_OF_SEQUENCE} to have every kind of length")
    has_inf, has_huge = problem.kv_dtype is None, problem.dtype is not F16
    if not has_inf:
        yield LeftOut(INF, "a cache of FP8 saturates")
    if rows == 1 or codes.features == 1:  # A row of NaN, or a column of Inf, would hide all else.
        distributions += [each for each, is_due in ((NAN, True), (INF, has_inf), (HUGE, has_huge)) if is_due]
    elif has_inf:
        distributions.append(NAN_INF_AND_HUGE if has_huge else NAN_AND_INF)
    else:
        distributions.append(NAN_AND_HUGE if has_huge else NAN)
    for planned in fp8_range.planned(problem, codes.sequences * codes.kv_heads * codes.features):
        if isinstance(planned, LeftOut):
            yield planned
        else:
            distributions.append(planned)
    differing = _telling_codes_apart(problem, codes)
    expanded = zip(axis_lengths(problem), codes, strict=True)
    yield from usual_samples(
        problem, xp, sampling, distributions, build, expanded=expanded, special_codes_differ=differing
    )
    if problem.dtype.itemsize == 2 and problem.keys_seen > 1 and problem.scale:
        if abs(problem.scale) * peaks.LARGEST_QUERY < NO_WEIGHT or 0 < problem.softcap < _LEAST_CAP:
            yield LeftOut(FOUR_KEYS, "with so small a scale or cap, every key keeps some weight")
        else:
            yield Sample(problem, xp, sampling, Call(Pass.ACCURACY, FOUR_KEYS), build)


def _telling_codes_apart(problem: Serving, codes: Codes) -> list[str]:
    """The special calls in which it shows if one sequence or head is read in place of another."""
    # Where each head has only one query, a NaN in that query hides whatever else the head has read.
    distributions = [HUGE] if problem.batch * problem.len == 1 else list(WITH_HUGE)
    # A sink has no weight beside a peak. Two members may have the same result if they have the same kind of row, or if
    # both their rows lie far beyond the cap.
    members = axis_lengths(problem).members
    do_members_differ = min(codes.members, members) <= 4 and not (problem.softcap and codes.members < members)
    if do_members_differ and not (problem.rounds_logits or problem.sinks):
        distributions.append(PEAKS)
    return distributions


def pair_period(problem: Serving) -> int:
    """The distance between the pairs of keys in the call of four keys. No query sees more than two pairs."""
    return -(-problem.keys_seen // 4) * 2

"""Plan a check of attention: how many codes each free axis gets, and which calls are made."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from kernelproof.numerics.arrays import Arrays
from kernelproof.numerics.formats import F16
from kernelproof.ops.attention.problem import Attention
from kernelproof.ops.base import Pass
from kernelproof.ops.sample import NAN_IN_GRADIENTS, Call, LeftOut, Sample, Sampling, usual_samples

LARGE_GRADIENT = "a large incoming gradient"  # A distribution of the exact pass.
FOUR_KEYS = "four keys with all the weight"  # One of the accuracy pass. The others are of the special pass.
EXTREME = "logits near -120 and 120, and peaked rows"
LAST_KEYS = "most of the weight on the last keys"
FINITE_MASK = "large finite numbers in the mask"
NAN, INF, HUGE = "NaN", "Inf", "values too large for f16"
NAN_AND_INF, NAN_INF_AND_HUGE = "NaN and Inf", "NaN, Inf and values too large for f16"
NAN_AND_HUGE = "NaN and values too large for f16"
WITH_NAN = (NAN, NAN_AND_HUGE, NAN_AND_INF, NAN_INF_AND_HUGE)
WITH_INF = (INF, NAN_AND_INF, NAN_INF_AND_HUGE)
WITH_HUGE = (HUGE, NAN_AND_HUGE, NAN_INF_AND_HUGE)

QUERY_CODES = 32
EXTREME_KINDS, FINITE_MASK_KINDS = 8, 4  # Of rows. Where a call has fewer rows, the kinds take turns over several.
STAIR_DIGIT = 64  # Two features of K count the stairs, each with so many values.
_MOST_STAIRS = STAIR_DIGIT**2
STAIR_WIDTH = 16  # In keys: the smallest tile of a matrix unit.
# What a verdict's note calls the rows that it lacks.
STAIRS = f"a new maximum in every {STAIR_WIDTH} keys"
DEEP_ROW, FAINT_ROW = "logits of -65,536", "many faint weights after a large one"

_FEATURE_CODES, _MOST_HEAD_CODES = 16, 16
_MOST_EXACT_TERMS = 256  # Of one output in the exact pass. One term of many more would hide in the bound.
_BUDGET = 1 << 19  # Elements of a small table, unless the fewest codes have more.
_FEW_QUERIES = 3  # Below this, each head meets several kinds of extreme rows only if there are several calls.
_NEEDED_TURNS = 14  # Of extreme rows. The last of them has the falling stairs.
_LEAST_DIM_FOR_STAIRS = 8
_MANY = 512  # With so many distinct rows, and so many keys, the errors together show a truncating cast.
_KEYS_WITHOUT_GAIN = 64  # Among fewer keys, each key's dS is far above f16's subnormals as it is.
_SMALL_SCALE = 2.0**-7  # From here on, so is scale·dS, unless subnormals are flushed.
_MOST_GAIN, _MOST_SCALED_GAIN = 64, 256  # Beyond these, dS or scale·dS could overflow f16 in a row with few keys.
_INF_IN_GRADIENTS = LeftOut("Inf", "the gradient would compute Inf - Inf")


class Codes(NamedTuple):
    """A number for each free axis: how many codes it has, or how many indexes."""

    batches: int
    kv_heads: int
    members: int  # The query heads that share one head of K and V.
    queries: int
    features: int  # Of V.

    @property
    def rows(self) -> int:
        return self.batches * self.kv_heads * self.members * self.queries


def axis_lengths(problem: Attention) -> Codes:
    return Codes(problem.batch, problem.kv_heads, problem.heads // problem.kv_heads, problem.len, problem.v_dim)


def choose_codes(problem: Attention, *, full: bool) -> Codes:
    """Choose as many codes as the budget for a table holds."""
    lengths = axis_lengths(problem)
    if full:
        return lengths
    longest = problem.kv_len if problem.causal == "0" else max(problem.kv_len, problem.len)
    head_size = longest * max(problem.dim, problem.v_dim, QUERY_CODES)
    head_axes = max(sum(length > 1 for length in lengths[:3]), 1)
    heads = min(max(round((_BUDGET / head_size) ** (1 / head_axes)), 3 if head_axes == 1 else 2), _MOST_HEAD_CODES)
    # V's features are free too, as long as nothing is summed over them. In a few rows, two may agree by chance.
    has_few_features = head_size > _BUDGET // 4 and not problem.backward and lengths.rows >= 8
    features = max(_FEATURE_CODES, thinning(problem, min(problem.len, QUERY_CODES)))
    most = Codes(heads, heads, heads, QUERY_CODES, features if has_few_features else problem.v_dim)
    return Codes(*map(min, lengths, most))


def code_width(problem: Attention) -> int:
    """The features of Q and K that hold the orthogonal codes of the exact pass."""
    return 1 << (problem.dim.bit_length() - 1)


def group_count(problem: Attention, query_codes: int) -> int:
    """The groups of keys in the exact pass. Each has a query that weighs it."""
    return max(min(code_width(problem), query_codes, problem.kv_len), 1)


def thinning(problem: Attention, query_codes: int) -> int:
    """Over how many features of V the exact pass should deal a group's keys, so that one lost key still shows."""
    return problem.keys_seen // group_count(problem, query_codes) // _MOST_EXACT_TERMS + 1


def mask_rows(problem: Attention, codes: Codes) -> tuple[int, ...]:
    """The shape of the mask's table, but for the keys."""
    return tuple(count if letter in problem.mask_axes else 1 for letter, count in zip("bhhq", codes[:4], strict=True))


def extreme_calls(codes: Codes) -> int:
    """Each kind gets two turns, or at least one if there is only one row to a call."""
    turns = min(_turns(2 * EXTREME_KINDS, codes.rows), _NEEDED_TURNS)
    return max(turns, _FEW_QUERIES if codes.queries < _FEW_QUERIES else 1)


def stair_width(keys: int) -> int:
    """The keys on each stair of a row of so many keys, such that an f32 logit keeps some bits after the point."""
    return STAIR_WIDTH * -(-keys // (STAIR_WIDTH * _MOST_STAIRS))


def why_no_stairs(problem: Attention) -> str | None:
    """Why no row's logits may rise or fall by thousands, or None if they may."""
    if problem.dim < _LEAST_DIM_FOR_STAIRS:
        return f"that data needs a dim of {_LEAST_DIM_FOR_STAIRS} or more"
    if problem.logits is F16:
        return "such logits overflow with logits=f16"
    if problem.backward and (problem.rounds_logits or problem.tf32):
        return "a backward kernel that recomputes rounded logits may overflow on that data"
    return None


def has_faint_rows(problem: Attention) -> bool:
    """Whether some extreme rows should show a denominator that is kept in 16 bits."""
    is_declared = problem.rounds_logits or problem.partials is problem.dtype or problem.rounding == "truncate"
    may_lose_weights = problem.dtype is F16 and problem.subnormals == "flush"  # The faint ones are subnormal in f16.
    is_narrow_forward = problem.has_varied_narrow_weights and not problem.backward
    return is_narrow_forward and not (is_declared or may_lose_weights) and stair_width(problem.keys_seen) == STAIR_WIDTH


def gain_against_underflow(problem: Attention) -> int:
    """A power of two for the incoming gradient that keeps one key's part of dQ above what underflow may lose."""
    if problem.dtype is not F16 or "q" not in problem.differentiated or not problem.scale:
        return 1
    if problem.subnormals != "flush" and abs(problem.scale) >= _SMALL_SCALE:
        return 1
    gain = min(1 << (problem.keys_seen // _KEYS_WITHOUT_GAIN).bit_length(), _MOST_GAIN)
    while gain > 1 and gain * abs(problem.scale) > _MOST_SCALED_GAIN:
        gain //= 2
    return gain


def planned_samples(
    problem: Attention, xp: Arrays, sampling: Sampling, codes: Codes, build: Callable[[Sample], None]
) -> Iterator[Sample | LeftOut]:
    if problem.backward:
        yield from (NAN_IN_GRADIENTS, _INF_IN_GRADIENTS)
    yield from _stairs_left_out(problem)
    distributions = _special_distributions(problem, codes)
    lengths, always_differ = axis_lengths(problem), _codes_differ_in_every_call(problem)
    if always_differ:
        # The first queries of a causal problem may agree in the exact pass, so queries ask for one call more.
        lengths = lengths._replace(queries=lengths.queries * codes.queries)
    differing = distributions if always_differ else [HUGE]
    if codes.rows == codes.queries:  # A row of stairs need only be finite, and no other head has that query.
        differing = [each for each in differing if each != EXTREME]
    yield from usual_samples(
        problem,
        xp,
        sampling,
        distributions,
        build,
        expanded=zip(lengths, codes, strict=True),
        exact_codes_differ=always_differ,
        special_codes_differ=differing,
    )
    if gain_against_underflow(problem) > 1:
        yield Sample(problem, xp, sampling, Call(Pass.EXACT, LARGE_GRADIENT), build)
    if _needs_exact_weights(problem, codes):
        yield Sample(problem, xp, sampling, Call(Pass.ACCURACY, FOUR_KEYS), build)


def _stairs_left_out(problem: Attention) -> Iterator[LeftOut]:
    if problem.keys_seen <= STAIR_WIDTH:
        return
    if reason := why_no_stairs(problem):
        yield LeftOut(STAIRS, reason)
    elif stair_width(problem.keys_seen) > STAIR_WIDTH:
        yield wider_stairs(stair_width(problem.keys_seen))


def wider_stairs(width: int) -> LeftOut:
    return LeftOut(STAIRS, f"with so many keys, the data has a new maximum only in every {width}")


def _special_distributions(problem: Attention, codes: Codes) -> list[str]:
    distributions = [EXTREME] * extreme_calls(codes)
    huge = [] if problem.dtype is F16 else [HUGE]
    if problem.backward:
        distributions += huge
        if problem.scale and problem.keys_seen > 1:
            distributions.append(LAST_KEYS)
    elif codes.rows == 1 or codes.features == 1 or codes.rows == problem.len == 2:
        # A row of NaN, or a column of Inf, would hide all else. Of two causal queries, only one sees the Inf.
        distributions += [NAN, INF, *huge]
    else:
        distributions.append(NAN_INF_AND_HUGE if huge else NAN_AND_INF)
    if problem.mask == "add":
        distributions += [FINITE_MASK] * _turns(FINITE_MASK_KINDS, math.prod(mask_rows(problem, codes)))
    return distributions


def _needs_exact_weights(problem: Attention, codes: Codes) -> bool:
    """Whether to add a call in which no weight is rounded, since the errors together would show too little."""
    if problem.backward or problem.dtype.itemsize > 2 or not codes.rows or problem.keys_seen < 2:
        return False
    if problem.query_gain(1.0) * abs(problem.scale) < 1:  # The other keys would keep some weight.
        return False
    if problem.rounds_logits or problem.partials is problem.dtype or not problem.has_varied_narrow_weights:
        return True
    rows = codes.rows if problem.reach is None else codes.rows // codes.queries * problem.len
    return min(rows, problem.keys_seen) < _MANY


def _turns(kinds: int, rows: int) -> int:
    return -(-kinds // rows) if rows else 1


def _codes_differ_in_every_call(problem: Attention) -> bool:
    """Whether different codes give different results in the exact and special passes, as in the accuracy pass.

    A row with one dominant key does not depend on its mask, and has no gradient for its query. Each query code also
    needs a group of keys, or a dominant key, of its own.
    """
    is_large = min(problem.len, problem.keys_seen, problem.dim, problem.v_dim) >= QUERY_CODES
    return is_large and problem.mask == "none" and not problem.backward and not problem.rounds_logits

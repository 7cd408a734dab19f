"""Draw the masks of attention's calls."""

import math
from typing import NamedTuple

from kernelproof.numerics import random
from kernelproof.numerics.arrays import Array, Indexes, Math, elementwise
from kernelproof.ops.attention.calls import (
    EXTREME,
    FINITE_MASK,
    FINITE_MASK_KINDS,
    FOUR_KEYS,
    LAST_KEYS,
    Codes,
    mask_rows,
)
from kernelproof.ops.attention.exact_weights import last_pair
from kernelproof.ops.attention.problem import Attention
from kernelproof.ops.attention.values import key_with_inf
from kernelproof.ops.base import Pass
from kernelproof.ops.sample import Sample

_FEW_ROWS = 4
_SMALLEST_HIDING = -1e4  # The one number that leaves an f32 logit some of its digits.
_USUAL_HIDING = -1e9


class Mask(NamedTuple):
    """Tables of [batch, head of K, query head in its group, query code, key]."""

    given: Array  # As the kernel gets it.
    added: Array  # What the reference adds to the logits: -Inf wherever a key has no weight.


class _Pattern(NamedTuple):
    """Which keys a mask hides."""

    keys: Array
    may_keep: Array  # Each row keeps one of so many first keys.
    least_chance: Array
    has_few_rows: Array
    hides_ends: Array  # Of the few rows.
    kept: tuple[Array, ...]  # Four keys that every row sees; -1 for none.
    query_codes: Array
    hidden_query: Array  # The code that sees no key; -1 for none.


class _Finite(NamedTuple):
    """The numbers that stand in for -Inf, in the problem's type."""

    numbers: tuple[Array, Array, Array]
    first_turn: Array
    fills_rows: Array  # Whether the fourth kind of row has the first number for every key.


def draw_mask(problem: Attention, sample: Sample, codes: Codes) -> Mask:
    """Each query keeps a key, unless the problem has masked rows."""
    shape, call, fmt = mask_rows(problem, codes), sample.call, problem.dtype
    rows, keys = math.prod(shape), problem.kv_len
    has_equal_weights = call.kind is Pass.EXACT or call.distribution == FOUR_KEYS
    is_plain = has_equal_weights or (call.distribution == EXTREME and problem.rounds_logits)
    bias = sample.draw((rows, keys), fmt) if problem.mask == "add" and not is_plain else 0.0
    finite = None
    if call.distribution == FINITE_MASK:
        first, second = (float(fmt.round(max(each, -fmt.largest))) for each in (_SMALLEST_HIDING, _USUAL_HIDING))
        finite = _Finite((first, second, -fmt.largest), call.number * rows, not problem.rounds_logits)
    places, pattern = (Indexes(rows, -2), Indexes(keys)), _pattern(problem, sample, rows, shape[-1])
    tables = _mask(sample.xp, sample.next_key(), places, bias, pattern, finite, is_bool=problem.mask == "bool")
    return Mask(*[table.reshape(*shape, keys) for table in tables])


def _pattern(problem: Attention, sample: Sample, rows: int, query_codes: int) -> _Pattern:
    kind, distribution = sample.call.kind, sample.call.distribution
    has_few_rows, hides_ends = rows <= _FEW_ROWS, kind is Pass.ACCURACY or distribution == FINITE_MASK
    kept = (-1, -1, -1, -1)
    if distribution in (EXTREME, LAST_KEYS) or (kind is Pass.EXACT and has_few_rows):
        kept = (0, problem.keys_seen - 1, -1, -1)
    elif distribution == FOUR_KEYS:
        kept = (0, 1, last_pair(problem), last_pair(problem) + 1)
    elif (inf_at := key_with_inf(problem, sample)) is not None:
        kept = (inf_at, -1, -1, -1)
    is_one_query_left = problem.causal == "end" and problem.kv_len == 1  # All others see no key as it is.
    return _Pattern(
        keys=problem.kv_len,
        may_keep=problem.kv_len if problem.reach is None else 1,  # A causal query is sure to see only the first key.
        least_chance=0.2 if kind is Pass.ACCURACY else 0.0,  # Two rows that hid nothing would be twins.
        has_few_rows=has_few_rows or distribution == EXTREME,  # A row of stairs must see some key of each.
        hides_ends=hides_ends and problem.keys_seen >= 64,
        kept=kept,
        query_codes=max(query_codes, 1),
        hidden_query=query_codes - 1 if problem.masked_rows and query_codes > 1 and not is_one_query_left else -1,
    )


@elementwise
def _mask(
    xp: Math,
    key: Array,
    places: tuple[Array, Array],
    bias: Array,
    pattern: _Pattern,
    finite: _Finite | None,
    *,
    is_bool: bool,
) -> tuple[Array, Array]:
    row, column = places
    is_hidden, sees_nothing = (
        _is_hidden(xp, key, row, column, pattern),
        row % pattern.query_codes == pattern.hidden_query,
    )
    added = given = xp.where(is_hidden | sees_nothing, -math.inf, bias)
    if is_bool:
        given = xp.to_float(added == 0)
    elif finite is not None:
        kind, (first, second, third) = (row + finite.first_turn) % FINITE_MASK_KINDS, finite.numbers
        given = xp.where(
            is_hidden & ~sees_nothing, xp.where(kind == 1, second, xp.where(kind == 2, third, first)), added
        )
        is_filled = (kind == 3) & finite.fills_rows & ~sees_nothing
        given, added = xp.where(is_filled, first, given), xp.where(is_filled, first, added)
    return given, added


def _is_hidden(xp: Math, key: Array, row: Array, column: Array, pattern: _Pattern) -> Array:
    """Rows hide none of the keys, a tenth, half or nine tenths. Few rows all hide three tenths.

    A kernel may meet whole blocks of hidden keys first, from either end. So the third kind also hides the last third of
    the keys, and the fourth all before its kept key. Few rows do both in some calls.
    """
    row_bits = random.more_bits(xp, random.random_bits(xp, key, row))
    kind, own_key = row_bits & 3, random.below(row_bits, pattern.may_keep)
    chance = random.uniform(xp, random.random_grid(xp, key, row, column))
    is_early, is_late = 3 * column < pattern.keys, 3 * column >= 2 * pattern.keys

    by_chance = chance < xp.maximum(0.4 * xp.to_float(kind) - 0.3, pattern.least_chance)
    by_kind = by_chance | ((kind == 2) & is_late) | ((kind == 3) & (column < own_key))
    # The kept key of a row that hides both ends moves to the middle, unless it must be the first.
    moves = pattern.has_few_rows & pattern.hides_ends & (pattern.may_keep > 1)
    own_key = xp.where(moves, (pattern.keys + own_key) // 3, own_key)
    in_few_rows = (chance < 0.3) | (pattern.hides_ends & (is_late | (moves & is_early)))

    is_kept = column == own_key
    for kept in pattern.kept:
        is_kept = is_kept | (column == kept)
    return xp.where(pattern.has_few_rows, in_few_rows, by_kind) & ~is_kept

"""Draw the queries, keys and masks of attention's calls."""

import math
from typing import NamedTuple

from kernelproof.numerics import random
from kernelproof.numerics.arrays import Array, Indexes, Math, elementwise
from kernelproof.numerics.formats import Format
from kernelproof.numerics.index_maps import Shuffle, shuffled
from kernelproof.ops.attention.problem import Attention
from kernelproof.ops.base import Pass
from kernelproof.ops.sample import Sample, scaled, with_nan

EXTREME, NAN = "logits near -120 and 120, and peaked rows", "NaN"
_FAR = 120.0  # exp of it overflows f32, and exp of its negative underflows.
_SHIFTING_FEATURE = 8.0  # The first feature of every key, where a query's own shifts all its logits.
_EXACT_LOGIT = 32  # At least so much lies between a query's own group of keys and the others.


class Codes(NamedTuple):
    """How many codes each free axis has."""

    batches: int
    kv_heads: int
    members: int
    queries: int


class _Groups(NamedTuple):
    """The orthogonal codes of the exact pass: some rows of a Hadamard matrix."""

    key: Array
    rows: Shuffle
    used: Array


def queries_and_keys(problem: Attention, sample: Sample, codes: Codes) -> tuple[Array, Array]:
    xp, dim, fmt, scale = sample.xp, problem.dim, problem.dtype, problem.scale
    q_shape, k_shape = (*codes, dim), (codes.batches, codes.kv_heads, 1, problem.kv_len, dim)
    if sample.call.kind is Pass.EXACT:
        # Keys fall into groups with orthogonal codes, and a query weighs one group evenly and the others not at all.
        width = 1 << (dim.bit_length() - 1)
        groups = _Groups(sample.next_key(), Shuffle.of(width), max(min(width, codes.queries, problem.kv_len), 1))
        gain = math.copysign(_gain(_EXACT_LOGIT / width, scale), scale)
        return _in_groups(sample, q_shape, groups, gain, 0.0), _in_groups(sample, k_shape, groups, 1.0, 1.0)
    q, k = sample.draw(q_shape, fmt), sample.draw(k_shape, fmt)
    gain = _gain(dim**-0.5, scale)
    if sample.call.distribution == EXTREME and scale:
        shift = min(max(_FAR / (_SHIFTING_FEATURE * scale), -(2.0**12)), 2.0**12)
        # Rounding logits of that size to 16 bits would leave nothing to check of unequal ones.
        gains = (0.0 if _rounds_logits(problem) else gain, 4 * gain)
        kind = Indexes(codes.queries, -2, sample.call.number)
        return _extreme_queries(xp, q, kind, Indexes(dim), gains, shift, fmt=fmt), _shifting_keys(xp, k, Indexes(dim))
    q = q if gain == 1 else scaled(xp, q, gain, fmt=fmt)
    return with_nan(xp, q, dim - 1) if sample.call.distribution == NAN else q, k


def mask(problem: Attention, sample: Sample, codes: Codes) -> Array:
    """What is added to the logits. Each query keeps a key, unless the problem has masked rows."""
    shape = tuple(count if letter in problem.mask_axes else 1 for letter, count in zip("bhhq", codes, strict=True))
    rows, keys = math.prod(shape), problem.kv_len
    is_plain = sample.call.kind is Pass.EXACT or (sample.call.distribution == EXTREME and _rounds_logits(problem))
    added = sample.draw((rows, keys), problem.dtype) if problem.mask == "add" and not is_plain else 0.0
    # Under a causal mask, only the first key is sure to be seen.
    may_keep = keys if problem.reach is None else 1
    hidden_query = (shape[-1], shape[-1] - 1) if problem.masked_rows and shape[-1] > 1 else None
    table = _mask(
        sample.xp,
        sample.next_key(),
        Indexes(rows, -2),
        Indexes(keys),
        added,
        may_keep,
        hidden_query,
        few_rows=rows <= 4,
    )
    return table.reshape(*shape, keys)


def _gain(wanted: float, scale: float) -> float:
    """The power of two that a query needs for its scaled product to be at least `wanted`."""
    return 2.0 ** min(max(math.ceil(math.log2(wanted / abs(scale))), -10), 10) if scale else 1.0


def _rounds_logits(problem: Attention) -> bool:
    return problem.logits.itemsize == 2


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
def _extreme_queries(
    xp: Math, q: Array, number: Array, feature: Array, gains: tuple[Array, Array], shift: Array, *, fmt: Format
) -> Array:
    """Make queries whose logits, in turn, lie far below zero, lie far above it, or have a sharp peak."""
    kind, (shifted_gain, peaked_gain) = number % 3, gains
    first = xp.where(kind == 2, 0.0, xp.where(kind == 0, -shift, shift))
    return xp.round(xp.where(feature == 0, first, q * xp.where(kind == 2, peaked_gain, shifted_gain)), fmt)


@elementwise
def _shifting_keys(xp: Math, k: Array, feature: Array) -> Array:
    return xp.where(feature == 0, _SHIFTING_FEATURE, k)


@elementwise
def _mask(
    xp: Math,
    key: Array,
    row: Array,
    column: Array,
    added: Array,
    may_keep: Array,
    hidden_query: tuple[Array, Array] | None,
    *,
    few_rows: bool,
) -> Array:
    """Rows hide none, a tenth, half or nine tenths of the keys. The last kind also hides all before its kept key."""
    row_bits = random.more_bits(xp, random.random_bits(xp, key, row))
    kind, kept = row_bits & 3, xp.to_int(random.uniform(xp, row_bits) * xp.to_float(may_keep))
    chance = random.uniform(xp, random.random_grid(xp, key, row, column))
    hidden_by_kind = (chance < 0.4 * xp.to_float(kind) - 0.3) | ((kind == 3) & (column < kept))
    is_hidden = (chance < 0.3 if few_rows else hidden_by_kind) & (column != kept)
    if hidden_query is not None:
        queries, query = hidden_query
        is_hidden = is_hidden | (row % queries == query)
    return xp.where(is_hidden, -math.inf, added)

"""Draw the distinct rows of A and columns of B of one pass, at the full length K, and their scales."""

import math
from typing import NamedTuple

from kernelproof.numerics import random
from kernelproof.numerics.arrays import Array, Arrays, Indexes, Math, elementwise
from kernelproof.numerics.formats import E8M0, Format, Specials
from kernelproof.numerics.index_maps import Shuffle, shuffled
from kernelproof.numerics.rounding import power_of_two
from kernelproof.ops.matmul import sparsity
from kernelproof.ops.matmul.recipes import Recipe, Special
from kernelproof.ops.matmul.scaling import CLASSES, Scaling
from kernelproof.ops.sample import with_nan

_BLOCK_BITS = 16  # Of a term's number, for its place in its block.


class Codebook(NamedTuple):
    """Names the codes of one side. It holds no data, so it can serve as the key of a cache."""

    xp: Arrays
    seed: int
    recipe: Recipe
    side: str  # a or b.
    codes: int
    signs: int  # 2 if the codes are followed by their negations, and otherwise 1.
    panel: tuple[int, int]  # Codebooks of different panels are independent.
    flat_k: bool  # Each code is one value, K times over.
    scaling: Scaling

    @property
    def format(self) -> Format:
        return self.recipe.dtypes[self.side == "b"]

    @property
    def exponents(self) -> tuple[tuple[int, int], ...]:
        """The special codes that are whole numbers times a power of two: each one's number, and that power's."""
        recipe, exponents = self.recipe, []
        if Special.HUGE in recipe.specials:
            exponents.append((recipe.specials.index(Special.HUGE), recipe.huge_exponents[self.side == "b"]))
        if Special.SUBNORMAL in recipe.specials:  # One of the largest, which TF32 keeps too.
            subnormal = max(self.format.smallest_normal / 8, self.format.smallest)
            exponents.append((recipe.specials.index(Special.SUBNORMAL), math.frexp(subnormal)[1] - 1))
        return tuple(exponents)

    @property
    def has_nan_scale(self) -> bool:
        return self.scaling.is_per_code and Special.NAN_SCALE in self.recipe.specials

    def key(self, *purpose: object) -> int:
        return random.random_key(self.seed, self.recipe.kind.value, *purpose)


class _Pairs(NamedTuple):
    """The terms of a block that cancel. A term's twin lies in another block, so that losing a whole block shows."""

    order_key: Array  # Pairs that are lost together cancel, so they move on every call.
    order: Shuffle
    firsts: Array
    seconds: Array
    block_before: Array
    sign_of_seconds: Array


class _Placed(NamedTuple):
    """Where along K the special codes have their values, and what those are."""

    near: Array
    far: Array
    anywhere: Array
    beside: Array  # Where the subnormal code has a second value. In a dense operand it is `anywhere` again.
    huge: Array
    tie: Array
    subnormal: Array


def draw_block(book: Codebook, block: int, order: int) -> Array:
    """The bits of one block of K, as signs × codes × terms. `order` numbers the shuffles of terms that cancel."""
    xp, recipe, fmt = book.xp, book.recipe, book.format
    start = recipe.start(block)
    length = recipe.start(block + 1) - start
    sign, code, place = Indexes(book.signs, -3), Indexes(book.codes, -2), Indexes(length)
    key = book.key(book.side, book.panel)
    if recipe.probed == book.side:
        bits = _any_finite_bits(xp, book.key("probed", book.side, book.panel), sign, code, place, start, fmt=fmt)
    elif recipe.probed:
        bits = _one_hot(xp, book.key("one hot", book.side, book.panel), sign, code, place, start, recipe.k, fmt=fmt)
    else:
        pairs = None
        if recipe.pairs:
            before, sign_of_seconds = (block - 1) % recipe.blocks, 1.0 if book.side == "a" else -1.0
            counts = recipe.pairs_in(block), recipe.pairs_in(before)
            pairs = _Pairs(book.key("order", order, block), Shuffle.of(length), *counts, before, sign_of_seconds)
        density = recipe.density if recipe.density < 1 and book.side == "a" and not book.flat_k else None
        placed = _placed(book) if recipe.specials else None
        terms = (place, block, start, int(not book.flat_k))
        bits = _codes(
            xp, key, sign, code, terms, recipe.amplitude, density, pairs, placed, fmt=fmt, specials=recipe.specials
        )
    if book.scaling.sparse == book.side:
        key, term = book.key("patterns", book.panel), Indexes(length, start=start)
        return sparsity.pruned(
            xp, bits, key, code, term, len(recipe.specials), fmt=fmt, keeps_signs=recipe.pruning_keeps_signs
        )
    if book.scaling.sparse != "none" and recipe.specials:
        return sparsity.only_finite(xp, bits, fmt=fmt)
    return bits


def draw_scales(book: Codebook) -> Array:
    """The scale of each code and each block of K."""
    recipe, scaling = book.recipe, book.scaling
    key = book.key("scale", book.side, None if scaling.mode == "tensor" else book.panel)
    distinct = {"tensor": 1, "128x128": CLASSES}.get(scaling.mode, book.codes)
    scales = _draw_scales(book, key, distinct, scaling, recipe.tilts[book.side == "b"])
    if not book.has_nan_scale:
        return scales
    blocks = scales.shape[1]
    return with_nan(book.xp, scales, recipe.specials.index(Special.NAN_SCALE) * blocks + key % blocks)


def draw_alphas(book: Codebook) -> Array:
    """The entry of the vector of alphas for each code, as a column. All batches share them."""
    return _draw_scales(book, book.key("alphas", book.panel[1]), book.codes, Scaling("row"), 0)


def sign_of(xp: Math, sign: Array, code: Array, specials: tuple[Special, ...]) -> Array:
    """What a code is multiplied by in the first (0) or the second (1) half of a codebook."""
    is_negated = sign == 1
    if Special.LOWEST in specials:
        is_negated = is_negated & (code != specials.index(Special.LOWEST))
    return xp.where(is_negated, -1.0, 1.0)


def _placed(book: Codebook) -> _Placed:
    k = 1 if book.flat_k else book.recipe.k
    # A's and B's huge values are at opposite ends, so that they do not meet unless they should.
    near, far = (0, k - 1) if book.side == "a" or book.recipe.huge_values_meet else (k - 1, 0)
    sizes = {book.recipe.specials[code]: math.ldexp(1.0, exponent) for code, exponent in book.exponents}
    huge, subnormal = 3 * sizes.get(Special.HUGE, 0.0), sizes.get(Special.SUBNORMAL, 0.0)
    anywhere = beside = book.key("place", book.side) % k
    if book.scaling.sparse == book.side:
        # Pruning keeps both ends of a group. A compressor that takes the group for empty keeps one of them at most.
        anywhere, beside = anywhere - anywhere % 4, anywhere | 3
    return _Placed(near, far, anywhere, beside, huge, float(book.recipe.tie), subnormal)


@elementwise
def _codes(
    xp: Math,
    key: Array,
    sign: Array,
    code: Array,
    terms: tuple[Array, Array, Array, Array],
    amplitude: Array | None,
    density: Array | None,
    pairs: _Pairs | None,
    placed: _Placed | None,
    *,
    fmt: Format,
    specials: tuple[Special, ...],
) -> Array:
    place, block, start, varies_along_k = terms
    number = 2 * ((block << _BLOCK_BITS) + place) * varies_along_k
    if pairs is not None:
        number, factor = _paired_term(xp, place, block, pairs)
    bits = random.random_grid(xp, key, code, number)
    value = random.bell_curve(xp, bits, fmt) if amplitude is None else random.whole_number(xp, bits, amplitude)
    if pairs is not None:
        value = value * factor
    if density is not None:
        value = xp.where(random.uniform(xp, random.more_bits(xp, bits)) < density, value, 0.0)
    if placed is not None:
        term, is_first_block = (start + place) * varies_along_k, start * varies_along_k == 0
        for special_code, special in enumerate(specials):
            value = _special_value(xp, special, code == special_code, value, term, is_first_block, placed, fmt)
    return _signed_bits(xp, value, sign, code, fmt, specials)


def _paired_term(xp: Math, place: Array, block: Array, pairs: _Pairs) -> tuple[Array, Array]:
    """The number from which a term is drawn, which twins share, and its factor."""
    place = shuffled(xp, xp.mix(pairs.order_key), place, pairs.order)
    is_paired = place < pairs.firsts + pairs.seconds
    is_second = is_paired & (place >= pairs.firsts)
    number = xp.where(is_second, (pairs.block_before << _BLOCK_BITS) - pairs.firsts, block << _BLOCK_BITS) + place
    return 2 * number + xp.to_int(is_paired), xp.where(is_second, pairs.sign_of_seconds, 1.0)


def _special_value(
    xp: Math,
    special: Special,
    is_its_code: Array,
    value: Array,
    term: Array,
    is_first_block: Array,
    placed: _Placed,
    fmt: Format,
) -> Array:
    match special:
        case Special.ONES:
            return xp.where(is_its_code, 1.0, value)
        case Special.NAN if fmt.has_nan:
            return xp.where(is_its_code & (term == placed.anywhere), math.nan, value)
        case Special.INF if fmt.has_inf:
            return xp.where(is_its_code & (term == placed.far), math.inf, value)
        case Special.HUGE:
            return xp.where(is_its_code, xp.where(term == placed.near, placed.huge, 0.0), value)
        case Special.TIE:
            near_one = xp.to_float(term == placed.near)
            return xp.where(is_its_code, xp.where(term == placed.far, placed.tie, near_one), value)
        case Special.SUBNORMAL:
            is_its_term = (term == placed.anywhere) | (term == placed.beside)
            return xp.where(is_its_code, xp.where(is_its_term, placed.subnormal, 0.0), value)
        # One block of the next two fits i32; all of a long K would not.
        case Special.LOWEST:
            return xp.where(is_its_code & is_first_block, -fmt.largest - 1, value)
        case Special.HIGHEST:
            return xp.where(is_its_code & is_first_block, fmt.largest - xp.to_float(xp.to_int(abs(value)) & 7), value)
    return value


def _signed_bits(xp: Math, value: Array, sign: Array, code: Array, fmt: Format, specials: tuple[Special, ...]) -> Array:
    if fmt.is_integer or fmt.specials is Specials.FNUZ:
        return xp.encode(value * sign_of(xp, sign, code, specials), fmt)
    return xp.narrow(xp.encode(value, fmt) ^ xp.narrow(sign << (fmt.bits - 1), fmt.itemsize), fmt.itemsize)


@elementwise
def _any_finite_bits(
    xp: Math, key: Array, sign: Array, code: Array, place: Array, start: Array, *, fmt: Format
) -> Array:
    bits = random.random_grid(xp, key, code, start + place)
    size = xp.decode(xp.narrow(random.below(bits, int(fmt.encode([fmt.largest])[0]) + 1), 1), fmt)
    return _signed_bits(xp, xp.where((bits & 1) == 1, -size, size), sign, code, fmt, ())


@elementwise
def _one_hot(
    xp: Math, key: Array, sign: Array, code: Array, place: Array, start: Array, k: Array, *, fmt: Format
) -> Array:
    chosen = xp.to_int(random.uniform(xp, random.random_bits(xp, key, code)) * xp.to_float(k))
    return _signed_bits(xp, xp.to_float(start + place == chosen), sign, code, fmt, ())


def _draw_scales(book: Codebook, key: int, distinct: int, scaling: Scaling, tilt: int) -> Array:
    code, block = Indexes(book.codes, -2), Indexes(scaling.columns(book.recipe.k))
    is_whole, by_block = book.recipe.has_whole_numbers, bool(scaling.block)
    return _scales(book.xp, key, code, block, distinct, tilt, fmt=scaling.format, is_whole=is_whole, by_block=by_block)


@elementwise
def _scales(
    xp: Math,
    key: Array,
    code: Array,
    block: Array,
    distinct: Array,
    tilt: Array,
    *,
    fmt: Format,
    is_whole: bool,
    by_block: bool,
) -> Array:
    """Among whole numbers, scales are powers of two, and their products are whole if they vary along K."""
    bits = random.random_grid(xp, key, code % distinct, block)
    choice, further = random.below(bits, 3), random.more_bits(xp, bits)
    if is_whole:
        return power_of_two(xp, tilt + (choice if by_block else xp.where(choice == 2, 1, choice - 2)))
    if fmt is E8M0:
        return power_of_two(xp, choice - random.below(further, 5) + tilt)
    return xp.round((1 + random.uniform(xp, further)) * power_of_two(xp, choice - 2 + tilt), fmt)

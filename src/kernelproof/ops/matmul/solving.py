"""Solve a small matmul in fp64, from the very bits that the kernel is given.

A table of outputs has the axes sign of A, code of A, sign of B and code of B, until it is folded to a matrix.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from kernelproof.numerics import random
from kernelproof.numerics.arrays import Array, Arrays, Indexes, Lookup, Math, elementwise
from kernelproof.numerics.dot_products import Arithmetic, MatrixUnits, Terms, estimate_dot_products, moments
from kernelproof.numerics.formats import F32, Format
from kernelproof.numerics.gather import Table
from kernelproof.numerics.intervals import Cast, Estimate, Intervals, allow
from kernelproof.numerics.packing import pack
from kernelproof.numerics.rounding import exponent_of, power_of_two
from kernelproof.ops.base import Pass
from kernelproof.ops.matmul import codebooks
from kernelproof.ops.matmul.codebooks import Codebook
from kernelproof.ops.matmul.epilogue import PLAIN, Epilogue
from kernelproof.ops.matmul.recipes import Special, c_unit
from kernelproof.ops.sample import to_bits
from kernelproof.ops.table_cache import cached

_NON_FINITE_SHARE = 1 / 64  # Of C in the special pass.
_MOMENT_BYTES = 3 * 8


class SmallMatmul(NamedTuple):
    """Names the product of two codebooks, with all that follows it."""

    a: Codebook
    b: Codebook
    arithmetic: Arithmetic
    epilogue: Epilogue
    saturate: bool
    units: MatrixUnits
    c_panel: tuple[int, int, int]
    c_broadcast: tuple[bool, bool, bool]  # Along the batch, its rows and its columns.

    @property
    def table_shape(self) -> tuple[int, int]:
        return self.a.signs * self.a.codes, self.b.signs * self.b.codes


block_bits = cached(codebooks.draw_block)
scales = cached(codebooks.draw_scales)


@cached
def codes_table(book: Codebook, block: int, order: int) -> Table:
    """One block of a codebook, laid out as the operand is: codes × K for A, and K × codes for B."""
    bits = block_bits(book, block, order).reshape(book.signs * book.codes, -1)
    if book.scaling.packed:
        bits = pack(book.xp, bits, book.format)
    return Table(bits if book.side == "a" else bits.T)


def biases(book: Codebook, fmt: Format) -> Array:
    """One value for each code, as a row."""
    return _addends(book, book.key("bias", book.panel[1]), (1, book.codes), fmt, 1.0)


def output_scale(book: Codebook, name: str) -> float:
    """The value of `scale_c` or `scale_d`."""
    whole, other = {"scale_c": (2.0, 1.3), "scale_d": (0.5, 0.7)}[name]
    return whole if book.recipe.has_whole_numbers else float(F32.round(other))


@cached
def c_table(small: SmallMatmul) -> Table:
    return _for_all_signs(small, _c_values(small), small.arithmetic.out)


@cached
def aux_table(small: SmallMatmul) -> Table:
    """The input `aux` of a backward problem."""
    assert small.epilogue.aux is not None
    return _for_all_signs(small, _aux_values(small, small.epilogue.aux), small.epilogue.aux)


@cached
def answers(small: SmallMatmul, output: str) -> Intervals:
    """The allowed values of `out` or `aux`."""
    xp, arithmetic, epilogue = small.a.xp, small.arithmetic, small.epilogue
    if output == "aux" and epilogue.aux:
        value, fmt = _before_activation(small), epilogue.aux
    else:
        is_used_again = epilogue.amax or epilogue.dbias == "d"
        value, fmt = activated(small) if is_used_again else _activated(small), arithmetic.out
        if epilogue.scale_d:
            error = 0.0 if small.a.recipe.has_whole_numbers else 2 * arithmetic.working.roundoff
            ceiling = (arithmetic.working if arithmetic.is_integer else arithmetic.narrowest).largest
            value = _scaled_output(xp, value, output_scale(small.a, "scale_d"), error, ceiling)
    if fmt.largest > arithmetic.working.largest and epilogue != PLAIN:
        value = _widened(xp, value, arithmetic.working.smallest, arithmetic.working.largest)
    saturate = small.saturate if fmt is arithmetic.out else fmt.kind == "f8"
    cast = Cast(fmt, arithmetic.may_flush, arithmetic.may_truncate, saturate, may_keep_inf=arithmetic.may_keep_inf)
    return allow(xp, value, cast, small.table_shape)


def _activated(small: SmallMatmul) -> Estimate:
    epilogue = small.epilogue
    aux = _aux_values(small, epilogue.aux) if epilogue.aux and epilogue.backward else None
    return epilogue.activate(small.a.xp, _before_activation(small), aux, small.arithmetic, on_gpu=small.units.truncate)


activated = cached(_activated)


def moment_slices(book: Codebook, *, scaled: bool) -> Iterator[Array]:
    """The `moments` of the codes, a slice of K at a time: 3 × codes × terms.

    With `scaled`, they are of the factors of the terms: with the scales, and without the powers of two that
    `_term_exponents` gives.
    """
    xp, recipe, scaling = book.xp, book.recipe, book.scaling
    block_scales = row_scales = None
    if scaled and scaling.block:
        block_scales = (Lookup(scales(book)), scaling.columns(recipe.k), scaling.block)
    if scaled and not recipe.has_whole_numbers:
        row_scales = _row_scales(book)
    elif scaled and book.has_nan_scale and not scaling.block:
        row_scales = 0 * scales(book) + 1  # Only the NaN is kept.
    exponents, code = book.exponents if scaled else (), Indexes(book.codes, -2)
    step = 1 << (xp.working_bytes // (_MOMENT_BYTES * 128)).bit_length() - 1
    for block in range(recipe.blocks):
        bits, start = block_bits(book, block, 0), recipe.start(block)
        for first in range(0, bits.shape[2], step):
            part = bits[0, :, first : first + step]
            term = Indexes(part.shape[1], start=start + first)
            yield _moments(xp, part, code, term, exponents, row_scales, block_scales, fmt=book.format)


def _before_activation(small: SmallMatmul) -> Estimate:
    a, b, arithmetic, epilogue = small.a, small.b, small.arithmetic, small.epilogue
    xp, terms = a.xp, _terms(a, b)
    if 0 < abs(arithmetic.alpha) < 1:
        codes = (Indexes(a.codes, -3), a.exponents), (Indexes(b.codes), b.exponents)
        lost = _lost_with_alpha(xp, terms.magnitude, *codes, abs(arithmetic.alpha), arithmetic.acc.smallest)
        terms = terms._replace(underflow=lost)
    c = bias = None
    if arithmetic.beta:
        c = _c_values(small)
        c = c * output_scale(a, "scale_c") if epilogue.scale_c else c
    if epilogue.bias and epilogue.adds_bias:
        bias = biases(b, epilogue.bias) if epilogue.bias_axis == "n" else biases(a, epilogue.bias).reshape(-1, 1, 1)
    signs = _product_signs(xp, a.signs, a.codes, b.codes, Special.LOWEST in a.recipe.specials)
    value = estimate_dot_products(
        xp,
        terms,
        a.recipe.k,
        arithmetic,
        small.units,
        whole_numbers=a.recipe.has_whole_numbers,
        c=c,
        c_grain=c_unit(arithmetic),
        bias=bias,
        signs=signs,
    )
    if a.recipe.huge_values_meet:  # Here a sum that overflows on the way is the fault to find.
        return value._replace(undefined=value.undefined & (abs(value.reference) > arithmetic.out.largest))
    if epilogue == PLAIN or arithmetic.narrowest.itemsize != 2:
        return value
    # The epilogue is given Inf or the sum itself, as the kernel chooses.
    return value._replace(undefined=value.undefined | (abs(value.reference) > arithmetic.narrowest.largest))


@cached
def _terms(a: Codebook, b: Codebook) -> Terms:
    xp, sums = a.xp, None
    for left, right in zip(moment_slices(a, scaled=True), moment_slices(b, scaled=True), strict=True):
        products = xp.matmul(left, right.swapaxes(1, 2))
        sums = products if sums is None else sums + products
    sums = xp.zeros((3, a.codes, b.codes)) if sums is None else sums
    total, squares, magnitude = sums.reshape(3, a.codes, 1, b.codes)
    return Terms(total, squares, magnitude, _term_exponents(a, b))


def _term_exponents(a: Codebook, b: Codebook) -> Array | None:
    """The powers of two that are kept out of the terms, so that those stay whole numbers and their squares finite."""
    down, across = (_row_scales(book) if book.recipe.has_whole_numbers else None for book in (a, b))
    if not a.exponents and down is None and across is None:
        return None
    first = (Indexes(a.codes, -3), a.exponents, None if down is None else down[:, None])
    second = (Indexes(b.codes), b.exponents, None if across is None else across[:, 0])
    return _sum_of_exponents(a.xp, first, second)


def _row_scales(book: Codebook) -> Array | None:
    """What each code is multiplied by along all of K, as a column."""
    own = scales(book) if book.scaling.mode in ("tensor", "row") else None
    if not book.scaling.vector:
        return own
    return codebooks.draw_alphas(book) if own is None else own * codebooks.draw_alphas(book)


def _c_values(small: SmallMatmul) -> Array:
    """One value for each pair of signed codes. Batches that share C differ in their signs, so then it ignores them."""
    a, arithmetic, (same_batches, *same_entries) = small.a, small.arithmetic, small.c_broadcast
    down, across = (
        (1, 1) if is_same else (1 if same_batches else book.signs, book.codes)
        for book, is_same in zip((a, small.b), same_entries, strict=True)
    )
    spoiled = None
    if not arithmetic.out.is_integer and (not arithmetic.beta or a.recipe.kind is Pass.SPECIAL):
        # Without beta, C must not be read, and is all NaN.
        spoiled = (_NON_FINITE_SHARE, 3) if arithmetic.beta else (1.0, 1)
    key, shape = a.key("c", small.c_panel), (math.prod(down), math.prod(across))
    return _addends(a, key, shape, arithmetic.out, c_unit(arithmetic), spoiled).reshape(*down, *across)


def _aux_values(small: SmallMatmul, fmt: Format) -> Array:
    a, b = small.a, small.b
    return random.draw(a.xp, a.key("aux", a.panel, b.panel), (a.signs, a.codes, b.signs, b.codes), fmt)


def _addends(
    book: Codebook, key: int, shape: tuple[int, int], fmt: Format, unit: float, spoiled: tuple[float, int] | None = None
) -> Array:
    recipe = book.recipe
    if not recipe.has_whole_numbers:  # As large as the sums, so that they are held to the same accuracy.
        unit *= 2.0 ** min(round(math.log2(recipe.k or 1) / 2), 6)
    return _draw_addends(
        book.xp, key, Indexes(shape[0], -2), Indexes(shape[1]), recipe.amplitude, unit, spoiled, fmt=fmt
    )


def _for_all_signs(small: SmallMatmul, values: Array, fmt: Format) -> Table:
    a, b = small.a, small.b
    repeated = a.xp.broadcast_to(values, (a.signs, a.codes, b.signs, b.codes))
    return Table(to_bits(a.xp, repeated, fmt=fmt).reshape(small.table_shape))


@functools.cache
def _product_signs(xp: Arrays, signs: int, a_codes: int, b_codes: int, has_lowest: bool) -> Array:
    """The sign of each product in a table of outputs. It depends on the codes only if one has no negative."""
    first = Indexes(signs, -4), Indexes(a_codes if has_lowest else 1, -3)
    second = Indexes(signs, -2), Indexes(b_codes if has_lowest else 1)
    return _multiply_signs(xp, first, second, specials=(Special.LOWEST,) if has_lowest else ())


def _exponent_of_code(xp: Math, code: Array, exponents: tuple[tuple[Array, Array], ...]) -> Array:
    found = 0 * code
    for special_code, exponent in exponents:
        found = xp.where(code == special_code, exponent, found)
    return found


@elementwise
def _moments(
    xp: Math,
    bits: Array,
    code: Array,
    term: Array,
    exponents: tuple[tuple[Array, Array], ...],
    row_scale: Array | None,
    block_scales: tuple[Lookup, Array, Array] | None,
    *,
    fmt: Format,
) -> Array:
    value = xp.decode(bits, fmt)
    if block_scales is not None:
        table, blocks, block_length = block_scales
        value = value * xp.look_up(table, code * blocks + term // block_length)
    if row_scale is not None:
        value = value * row_scale
    if exponents:  # In two steps, since the whole power may be out of range.
        exponent = -_exponent_of_code(xp, code, exponents)
        value = value * power_of_two(xp, exponent >> 1) * power_of_two(xp, exponent - (exponent >> 1))
    return moments(xp, value)


@elementwise
def _sum_of_exponents(xp: Math, *sides: tuple[Array, tuple[tuple[Array, Array], ...], Array | None]) -> Array:
    total = 0
    for code, exponents, scale in sides:
        total = total + _exponent_of_code(xp, code, exponents)
        if scale is not None:
            total = total + exponent_of(xp, xp.where(xp.isnan(scale), 1.0, scale))
    return xp.narrow(total, 4)


@elementwise
def _multiply_signs(
    xp: Math, first: tuple[Array, Array], second: tuple[Array, Array], *, specials: tuple[Special, ...]
) -> Array:
    return codebooks.sign_of(xp, *first, specials) * codebooks.sign_of(xp, *second, specials)


@elementwise
def _lost_with_alpha(
    xp: Math, magnitude: Array, first: tuple[Array, Array], second: tuple[Array, Array], alpha: Array, smallest: Array
) -> Array:
    """A kernel may apply a small alpha to an input first, and a subnormal one then loses bits."""
    exponent = xp.minimum(_exponent_of_code(xp, *first), _exponent_of_code(xp, *second))
    return smallest / xp.maximum(xp.ldexp(alpha, exponent), smallest) * xp.finite_or_zero(magnitude)


@elementwise
def _draw_addends(
    xp: Math,
    key: Array,
    row: Array,
    column: Array,
    amplitude: Array | None,
    unit: Array,
    spoiled: tuple[Array, Array] | None,
    *,
    fmt: Format,
) -> Array:
    """`spoiled` has the share of values that are not finite, and how many of NaN, Inf and -Inf they take."""
    bits = random.random_grid(xp, key, row, column)
    value = xp.clip(random.random_value(xp, bits, amplitude, fmt) * unit, -fmt.largest, fmt.largest)
    if spoiled is not None:
        share, kinds = spoiled
        kind = random.below(bits, kinds)
        non_finite = xp.where(kind == 0, math.nan, xp.where(kind == 1, math.inf, -math.inf))
        value = xp.where(random.uniform(xp, random.more_bits(xp, bits)) < share, non_finite, value)
    return xp.round(value, fmt)


@elementwise
def _scaled_output(xp: Math, value: Estimate, scale: Array, error: Array, ceiling: Array) -> Estimate:
    x, bound, undefined = value
    # A result that has overflowed on the way does not come back into range.
    is_lost = xp.isfinite(x) & (abs(x) + bound > ceiling)
    return Estimate(scale * x, scale * (bound + error * abs(x)), undefined | is_lost)


@elementwise
def _widened(xp: Math, value: Estimate, smallest: Array, largest: Array) -> Estimate:
    """An epilogue's result underflows and overflows in its working type, though the output's would hold it."""
    x, bound, undefined = value
    return Estimate(x, bound + xp.where(x == 0, 0.0, smallest), undefined | (xp.isfinite(x) & (abs(x) > largest)))

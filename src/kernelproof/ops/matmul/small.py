"""Solve the small problem in fp64, and keep what fits in a cache that all checks share."""

import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import cachetools
import numpy as np
from numpy.typing import DTypeLike, NDArray

from kernelproof.numerics.drawing import draw_values
from kernelproof.numerics.expansion import Table, generator
from kernelproof.numerics.formats import F32, F64, Bits, Floats, Format
from kernelproof.numerics.intervals import Estimate, Intervals, allow, summing_error
from kernelproof.numerics.packing import pack, unpack
from kernelproof.ops.base import Pass
from kernelproof.ops.matmul.arithmetic import Arithmetic, Sums, Units, estimate, rounded
from kernelproof.ops.matmul.codebooks import Codebook, Special, c_unit
from kernelproof.ops.matmul.epilogue import PLAIN, Epilogue

F = TypeVar("F", bound=Callable[..., Any])

_CACHE_BYTES = 128 << 20  # With the copies that devices make.
_ENTRY_BYTES = 2048  # The Python objects of an entry, which outweigh the data of a tiny one.
_LARGEST_IN_F32 = 3
_SLICE = 512  # Of K. Its temporaries stay in the CPU's cache, and need no fresh pages.
_NON_FINITE_SHARE = 1 / 64  # Of C in the special pass.

_cache: cachetools.LRUCache[Any, Any] = cachetools.LRUCache(_CACHE_BYTES, lambda entry: entry.nbytes + _ENTRY_BYTES)
_lock = threading.Lock()


def clear_cache() -> None:
    with _lock:
        _cache.clear()


def _cached(function: F) -> F:
    return cachetools.cached(_cache, lambda *args: (function, *args), _lock)(function)  # type: ignore[return-value]


@dataclass(frozen=True, slots=True)
class Small:
    """A small problem. With `signed`, each codebook is followed by its negation, so a map's entry holds a sign."""

    a: Codebook
    b: Codebook
    arithmetic: Arithmetic
    signed: bool
    units: Units
    c_panel: tuple[int, int, int]
    c_flat: tuple[bool, bool]  # Whether C is broadcast along its rows, and along its columns.
    epilogue: Epilogue


@_cached
def codes_table(book: Codebook, block: int, signed: bool) -> Table:
    """Laid out as the operand is: codes × K for A, K × codes for B."""
    values, fmt = book.draw(block), book.format
    _scale_specials(values, book.exponents)
    bits = fmt.encode(values)
    if signed:
        bits = np.vstack([bits, _negated(bits, book)])
    bits = pack(bits, fmt) if book.scaling.packed else bits
    return Table(bits if book.side == "a" else bits.T)


def _negated(bits: Bits, book: Codebook) -> Bits:
    fmt = book.format
    if fmt.is_integer:
        return bits * book.flips.astype(bits.dtype)[:, None]
    if fmt.itemsize == 1:
        return fmt.encode(-fmt.decode(np.arange(256, dtype=np.uint8).view(np.int8))).take(bits.view(np.uint8))
    return bits ^ np.iinfo(bits.dtype).min


def _scale_specials(values: Floats, exponents: NDArray[np.int32]) -> None:
    for code in np.flatnonzero(exponents):
        values[code] = np.ldexp(values[code], exponents[code])


def _stored(book: Codebook, signed: bool, step: int, dtype: DTypeLike = np.float64) -> Iterator[tuple[int, Floats]]:
    """Codes × a slice of K, from the very bits that the kernel is given, with the slice's start."""
    for block in range(book.recipe.blocks):
        bits = codes_table(book, block, signed).bits
        bits = (bits if book.side == "a" else bits.T)[: book.codes]
        bits = unpack(bits, book.format) if book.scaling.packed else bits
        for start in range(0, bits.shape[1], step):
            yield book.recipe.start(block) + start, book.format.decode(bits[:, start : start + step], dtype)


@_cached
def scales(book: Codebook) -> Floats:
    recipe = book.recipe
    rng = generator(recipe.seed, recipe.kind, "scale", book.side, None if book.scaling.mode == "tensor" else book.panel)
    drawn = book.scaling.draw(rng, book.codes, recipe.k, whole=recipe.amplitude > 0)
    return np.ldexp(drawn, recipe.tilt if book.side == "a" else -recipe.tilt)


def alphas(book: Codebook) -> Floats:
    """One for each code. All batches share them."""
    rng = generator(book.recipe.seed, book.recipe.kind, "alphas", book.panel[1])
    return replace(book.scaling, mode="row").draw(rng, book.codes, 0, whole=book.recipe.amplitude > 0)[:, 0]


def biases(book: Codebook, fmt: Format) -> Floats:
    rng = generator(book.recipe.seed, book.recipe.kind, "bias", book.panel[1])
    return _addends(rng, (1, book.codes), book, fmt, 1.0).ravel()


def output_scale(book: Codebook, name: str) -> float:
    """`scale_c` or `scale_d`."""
    whole, other = {"scale_c": (2.0, 1.3), "scale_d": (0.5, 0.7)}[name]
    return whole if book.recipe.amplitude else float(F32.round(other))


@_cached
def c_table(small: Small) -> Table:
    return Table(np.tile(small.arithmetic.out.encode(_c_values(small)), (1 + small.signed,) * 2))


@_cached
def aux_table(small: Small) -> Table:
    """Of a backward problem."""
    fmt, copies = small.epilogue.aux, (1 + small.signed,) * 2
    assert fmt is not None
    rng = generator(small.a.recipe.seed, "aux", small.a.recipe.kind, small.a.panel, small.b.panel)
    return Table(fmt.encode(np.tile(draw_values(rng, (small.a.codes, small.b.codes), 0, fmt), copies)))


@_cached
def answers(small: Small, output: str) -> Intervals:
    arithmetic, epilogue = small.arithmetic, small.epilogue
    if output == "aux" and epilogue.aux:
        return rounded(_sum(small), epilogue.aux, arithmetic)
    value = activated(small) if epilogue.amax or epilogue.dbias == "d" else _activated(small)
    if epilogue.scale_d:
        scale = output_scale(small.a, "scale_d")
        error = 0.0 if small.a.recipe.amplitude else 2 * arithmetic.working.roundoff * abs(value.reference)
        # A result that has overflowed on the way does not come back into range.
        ceiling = (arithmetic.working if arithmetic.dtype.is_integer else arithmetic.narrowest).largest
        lost = np.isfinite(value.reference) & (abs(value.reference) + value.bound > ceiling)
        value = Estimate(scale * value.reference, scale * (value.bound + error), value.undefined | lost)
    return rounded(value, arithmetic.out, arithmetic)


@_cached
def code_sums(book: Codebook, signed: bool, fmt: Format) -> Intervals:
    """The sum of each code along K, unscaled."""
    total, squares, magnitude = np.zeros((3, 1, book.codes * (1 + signed)))
    working = F64 if book.format is F64 else F32
    with np.errstate(all="ignore"):
        for _, values in _stored(book, signed, _SLICE):
            values = np.vstack([values, values * book.flips[:, None]]) if signed else values
            total, squares = total + values.sum(axis=1), squares + (values * values).sum(axis=1)
            magnitude = magnitude + abs(values).sum(axis=1)
        norm = np.minimum(np.sqrt(squares), magnitude)
        bound = summing_error(book.recipe.k, total, norm, magnitude, working)
        exact = book.recipe.kind is Pass.EXACT and 2 * book.recipe.k < 2**working.precision
    return allow(total, bound * (not exact), fmt, saturate=fmt.kind == "f8")


def _activated(small: Small) -> Estimate:
    epilogue = small.epilogue
    aux = epilogue.aux.decode(aux_table(small).bits) if epilogue.aux and epilogue.backward else None
    with np.errstate(all="ignore"):
        return epilogue.activate(_sum(small), aux, small.arithmetic, on_gpu=small.units.truncate)


activated = _cached(_activated)


def _sum(small: Small) -> Estimate:
    """What the activation is given."""
    arithmetic, epilogue, signs = small.arithmetic, small.epilogue, None
    sums = _sums(small.a, small.b, small.signed)
    if small.signed:
        signs = np.outer(*(np.concatenate([np.ones(book.codes), book.flips]) for book in (small.a, small.b)))
    if 0 < abs(arithmetic.alpha) < 1:
        # A kernel may apply alpha to an input first, and a subnormal one then loses bits.
        units = np.ldexp(abs(arithmetic.alpha), np.minimum.outer(small.a.exponents, small.b.exponents))
        loss = arithmetic.acc.smallest / np.maximum(units, arithmetic.acc.smallest)
        sums = replace(sums, underflow=loss * np.nan_to_num(sums.magnitude, posinf=0))
    c = _c_values(small) * (output_scale(small.a, "scale_c") if epilogue.scale_c else 1) if arithmetic.beta else None
    bias = None
    if epilogue.bias and epilogue.adds_bias:
        along_m = epilogue.bias_axis == "m"
        bias = biases(small.a if along_m else small.b, epilogue.bias)
        bias = bias[:, None] if along_m else bias
    value = estimate(sums, c, arithmetic, small.units, c_unit=c_unit(arithmetic), bias=bias, signs=signs)
    if epilogue == PLAIN or arithmetic.narrowest.itemsize != 2:
        return value
    # The epilogue is given Inf or the sum itself, as the kernel chooses.
    return replace(value, undefined=value.undefined | (abs(value.reference) > arithmetic.narrowest.largest))


@_cached
def _sums(a: Codebook, b: Codebook, signed: bool) -> Sums:
    whole = a.recipe.amplitude > 0
    # f32 holds such values and their squares, and the sums of a block's few and small whole numbers.
    is_plain = a.format is not F64 and a.recipe.amplitude <= _LARGEST_IN_F32
    is_plain &= Special.TIE not in a.recipe.specials or 16 * a.recipe.tie < 2**F32.precision
    is_plain &= not any(book.scaling.block or (book.scaling.scales and not whole) for book in (a, b))

    def row_scales(book: Codebook) -> Floats:
        own = scales(book)[:, 0] if book.scaling.mode in ("tensor", "row") else np.ones(book.codes)
        return own * alphas(book) if book.scaling.vector else own

    def slices(book: Codebook) -> Iterator[Floats]:
        exponents = -book.exponents
        by_row = row_scales(book)[:, None] if book.scaling.scales and not whole else None
        # A full reference has no signs, and panels that are worth the BLAS's threads.
        for start, wide in _stored(book, signed, _SLICE if signed else 2**31, np.float32 if is_plain else np.float64):
            if book.scaling.block:
                wide *= scales(book)[:, np.arange(start, start + wide.shape[1]) // book.scaling.block]
            if by_row is not None:
                wide *= by_row
            _scale_specials(wide, exponents)
            yield wide

    # Scales that are powers of two go into the exponents, so that the terms stay whole numbers.
    down, across = (book.exponents + whole * (np.frexp(row_scales(book))[1] - 1) for book in (a, b))
    return Sums.of(zip(slices(a), slices(b), strict=True), down[:, None] + across, integers=whole)


def _c_values(small: Small) -> Floats:
    """One value for each pair of codes, whatever their signs."""
    recipe, arithmetic = small.a.recipe, small.arithmetic
    shape = (1 if small.c_flat[0] else small.a.codes, 1 if small.c_flat[1] else small.b.codes)
    rng = generator(recipe.seed, recipe.kind, "c", small.c_panel)
    values = _addends(rng, shape, small.a, arithmetic.out, c_unit(arithmetic))
    if not arithmetic.out.is_integer:
        if not arithmetic.beta:  # C must not be read.
            values[:] = math.nan
        elif recipe.kind is Pass.SPECIAL:
            chosen = rng.random(shape) < _NON_FINITE_SHARE
            values[chosen] = arithmetic.out.round(rng.choice([math.nan, math.inf, -math.inf], np.count_nonzero(chosen)))
    return np.broadcast_to(values, (small.a.codes, small.b.codes))


def _addends(rng: np.random.Generator, shape: tuple[int, int], book: Codebook, fmt: Format, unit: float) -> Floats:
    recipe = book.recipe
    values = draw_values(rng, shape, recipe.amplitude, fmt) * unit
    if not recipe.amplitude:  # As large as the sums, so that it is held to the same accuracy.
        values *= 2.0 ** min(round(math.log2(recipe.k or 1) / 2), 6)
    return fmt.round(np.clip(values, -fmt.largest, fmt.largest))

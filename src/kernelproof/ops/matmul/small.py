"""Solve the small problem in fp64, and keep what fits in a cache that all checks share."""

import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import cachetools
import numpy as np

from kernelproof.numerics.expansion import Table, generator
from kernelproof.numerics.formats import Floats
from kernelproof.numerics.intervals import Intervals
from kernelproof.ops.base import Pass
from kernelproof.ops.matmul.arithmetic import Arithmetic, Sums, right_answers
from kernelproof.ops.matmul.codebooks import Codebook, c_unit, draw_values

F = TypeVar("F", bound=Callable[..., Any])

_CACHE_BYTES = 128 << 20  # With the copies that devices make.
_ENTRY_BYTES = 2048  # The Python objects of an entry, which outweigh the data of a tiny one.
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
    matrix_units: bool
    c_panel: tuple[int, int, int]
    c_flat: tuple[bool, bool]  # Whether C is broadcast along its rows, and along its columns.


@_cached
def codes_table(book: Codebook, block: int, signed: bool) -> Table:
    """Laid out as the operand is: codes × K for A, K × codes for B."""
    values = book.draw(block)
    if book.exponents.any():
        values = np.ldexp(values, book.exponents[:, None])
    fmt = book.recipe.dtype
    bits = fmt.encode(values)
    if signed:
        negated = bits * book.flips[:, None].astype(bits.dtype) if fmt.is_integer else bits ^ np.iinfo(bits.dtype).min
        bits = np.vstack([bits, negated])
    return Table(bits if book.side == "a" else bits.T)


@_cached
def c_table(small: Small) -> Table:
    return Table(small.arithmetic.out.encode(_c_values(small)))


@_cached
def answers(small: Small) -> Intervals:
    sums = _sums(small.a, small.b, small.signed)
    if small.signed:
        signs = np.outer(*(np.concatenate([np.ones(book.codes), book.flips]) for book in (small.a, small.b)))
        total, norm, magnitude, one_sided = (
            np.tile(part, (2, 2)) for part in (sums.total, sums.norm, sums.magnitude, sums.one_sided)
        )
        sums = Sums(
            sums.count, total * signs, norm, magnitude, one_sided, np.tile(sums.exponent, (2, 2)), sums.integers
        )
    if 0 < abs(small.arithmetic.alpha) < 1:
        # A kernel may apply alpha to an input first, and a subnormal one then loses bits.
        units = np.ldexp(abs(small.arithmetic.alpha), np.minimum.outer(small.a.exponents, small.b.exponents))
        loss = small.arithmetic.acc.smallest / np.maximum(units, small.arithmetic.acc.smallest)
        sums = replace(sums, underflow=np.tile(loss, (1 + small.signed,) * 2) * np.nan_to_num(sums.magnitude, posinf=0))
    c = _c_values(small) if small.arithmetic.beta else None
    return right_answers(sums, c, small.arithmetic, matrix_units=small.matrix_units, c_unit=c_unit(small.arithmetic))


@_cached
def _sums(a: Codebook, b: Codebook, signed: bool) -> Sums:
    def values(book: Codebook, block: int) -> Floats:
        # From the very bits that the kernel is given.
        bits = codes_table(book, block, signed).bits
        wide = book.recipe.dtype.decode((bits if book.side == "a" else bits.T)[: book.codes])
        return np.ldexp(wide, -book.exponents[:, None]) if book.exponents.any() else wide

    def blocks() -> Iterator[tuple[Floats, Floats]]:
        for block in range(a.recipe.blocks):
            yield values(a, block), values(b, block)

    return Sums.of(blocks(), a.exponents[:, None] + b.exponents, integers=a.recipe.amplitude > 0)


def _c_values(small: Small) -> Floats:
    """One value for each pair of codes, whatever their signs."""
    recipe, arithmetic = small.a.recipe, small.arithmetic
    shape = (1 if small.c_flat[0] else small.a.codes, 1 if small.c_flat[1] else small.b.codes)
    rng = generator(recipe.seed, recipe.kind, "c", small.c_panel)
    values = draw_values(rng, shape, recipe.amplitude, arithmetic.out) * c_unit(arithmetic)
    if not recipe.amplitude:  # As large as the sums, so that it is held to the same accuracy.
        values *= 2.0 ** min(round(math.log2(recipe.k or 1) / 2), 6)
    if not arithmetic.out.is_integer:
        if not arithmetic.beta:  # C must not be read.
            values[:] = math.nan
        elif recipe.kind is Pass.SPECIAL:
            chosen = rng.random(shape) < _NON_FINITE_SHARE
            values[chosen] = rng.choice([math.nan, math.inf, -math.inf], np.count_nonzero(chosen))
    copies = 2 if small.signed else 1
    return np.tile(np.broadcast_to(values, (small.a.codes, small.b.codes)), (copies, copies))

"""The distinct rows of A and columns of B that a pass draws, at the full length K.

A codebook is a recipe, not data. Any block of K can be drawn from it again, so memory stays bounded.
"""

import enum
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import DTypeLike, NDArray

from kernelproof.numerics.drawing import draw_values
from kernelproof.numerics.expansion import generator
from kernelproof.numerics.formats import F64, Floats, Format
from kernelproof.numerics.packing import element_bits
from kernelproof.ops.base import NO_SPECIAL_VALUES, LeftOut, Pass
from kernelproof.ops.matmul.arithmetic import Arithmetic, quantum
from kernelproof.ops.matmul.scaling import Scaling

_BLOCK = 8192  # Of K.


class Special(enum.Enum):
    """A code with a purpose. They stand at the start of a codebook."""

    ONES = enum.auto()  # Against another, it counts the terms.
    NAN = enum.auto()  # Ordinary, but for one NaN.
    INF = enum.auto()  # Ordinary, but for one Inf at an end.
    HUGE = enum.auto()  # One value near the top of the range, so that some outputs overflow.
    TIE = enum.auto()  # Two values whose sum often lies halfway between two outputs.
    SUBNORMAL = enum.auto()  # One subnormal value.
    LOWEST = enum.auto()  # The integer that has no negative.
    HIGHEST = enum.auto()  # Near the top, with random low bits: its sums outgrow a float.


@dataclass(frozen=True, slots=True)
class Recipe:
    """What A's and B's codebooks of one pass have in common."""

    kind: Pass
    seed: int
    k: int
    dtypes: tuple[Format, Format]
    amplitude: int = 0  # Values are whole numbers from ±1 to ±amplitude. Zero: they are normally distributed.
    pairs: int = 0  # Pairs of terms that cancel.
    density: float = 1.0  # The share of A's values that are not zero.
    specials: tuple[Special, ...] = ()
    huge_exponents: tuple[int, ...] = (0, 0)
    tie: int = 0
    probed: str = ""  # The side that holds any finite bits. Each code of the other picks one of its values.
    tilt: int = 0  # A's scales are 2^tilt times larger, and B's as much smaller, so that they use E8M0's range.

    @property
    def blocks(self) -> int:
        return -(-self.k // _BLOCK)

    def pairs_in(self, block: int) -> int:
        """How many pairs have their first term in this block. Their second is in the next, or in the first."""
        return self.pairs // self.blocks + (block % self.blocks < self.pairs % self.blocks)

    def start(self, block: int) -> int:
        """The index in K where a block begins."""
        if not self.pairs:
            return min(block * _BLOCK, self.k)

        def share(total: int, parts: int) -> int:
            return parts * (total // self.blocks) + min(parts, total % self.blocks)

        paired = share(self.pairs, block) + (share(self.pairs, block - 1) + self.pairs_in(-1) if block else 0)
        return paired + share(self.k - 2 * self.pairs, block)


def designs(seed: int, k: int, arithmetic: Arithmetic, *, flat_k: bool) -> list[Recipe]:
    """Choose the data of each pass. With `flat_k`, an operand is broadcast along K."""
    dtypes, exact = arithmetic.dtypes, _design_exact(seed, k, arithmetic, flat_k)
    if arithmetic.dtype.is_integer:
        wide = Recipe(Pass.ACCURACY, seed, k, dtypes, int(arithmetic.dtype.largest))
        return [exact, wide, replace(wide, kind=Pass.SPECIAL, specials=(Special.LOWEST, Special.HIGHEST) if k else ())]
    probes = [
        Recipe(Pass.SPECIAL, seed, k, dtypes, probed=side)
        for side, fmt in zip("ab", dtypes, strict=True)
        if fmt.itemsize == 1 and k and not flat_k and not arithmetic.may_flush
    ]
    tilt = 40 * all(
        each.mode == "mx" and fmt.itemsize == 1 for each, fmt in zip(arithmetic.scalings, dtypes, strict=True)
    )
    return [
        exact,
        Recipe(Pass.ACCURACY, seed, k, dtypes, tilt=tilt),
        _design_special(seed, k, arithmetic, flat_k),
        *probes,
    ]


def left_out(k: int, arithmetic: Arithmetic, *, flat_k: bool) -> Iterator[LeftOut]:
    """The special values that the inputs' types have, and that `designs` does not use for this problem."""
    recipes = [each for each in designs(0, k, arithmetic, flat_k=flat_k) if each.kind is Pass.SPECIAL]
    specials, is_probed = recipes[0].specials, any(each.probed for each in recipes)
    if not specials:
        in_c = arithmetic.beta and not arithmetic.out.is_integer
        what = "special values in A and B" if in_c or (is_probed and arithmetic.alpha) else NO_SPECIAL_VALUES
        if k and arithmetic.alpha:
            yield LeftOut(what, "the types and keys leave room for none")
        else:
            yield LeftOut(what, "alpha is 0, so A and B need not be read" if k else "k is 0")
        return
    if arithmetic.dtype.is_integer:
        return
    scaled, broadcast = "a kernel may scale before or after it multiplies", "an operand is broadcast along k"
    flushed = "subnormals=flush is declared"
    if Special.HUGE not in specials:
        yield LeftOut("huge values", broadcast if flat_k else scaled)
    if flat_k and Special.TIE in _design_special(0, k, arithmetic, flat_k=False).specials:
        yield LeftOut("ties", broadcast)
    if Special.SUBNORMAL not in specials:
        yield LeftOut("subnormal values", flushed if arithmetic.may_flush else scaled)
    if not is_probed and any(fmt.itemsize == 1 for fmt in arithmetic.dtypes):
        yield LeftOut("the calls with every code", broadcast if flat_k else flushed)


def _design_special(seed: int, k: int, arithmetic: Arithmetic, flat_k: bool) -> Recipe:
    dtypes, tie = arithmetic.dtypes, 2**arithmetic.out.precision
    # A kernel may scale before or after it multiplies, which matters at the ends of a wide type's range.
    ends = not any(each.scales for each in arithmetic.scalings) or all(fmt.itemsize == 1 for fmt in dtypes)
    wanted = {
        Special.NAN: any(fmt.has_nan for fmt in dtypes),
        Special.INF: any(fmt.has_inf for fmt in dtypes),
        Special.HUGE: ends and not flat_k,
        Special.TIE: not flat_k
        and 16 * tie < 2**arithmetic.narrowest.precision
        and all(tie < fmt.largest for fmt in dtypes),
        Special.SUBNORMAL: ends and not arithmetic.may_flush,
    }
    # BLAS need not read A and B when alpha is zero, so a NaN in them has no right answer.
    specials = tuple(special for special, use in wanted.items() if use and k and arithmetic.alpha)
    # 3·2^exponent stays finite in the input type, even if a kernel applies alpha first.
    huge = tuple(
        max(math.frexp(fmt.largest / max(1, abs(arithmetic.alpha)) / 3)[1] - 1, math.frexp(fmt.smallest_normal)[1])
        for fmt in dtypes
    )
    return Recipe(Pass.SPECIAL, seed, k, dtypes, 3, specials=specials, huge_exponents=huge, tie=tie)


def _design_exact(seed: int, k: int, arithmetic: Arithmetic, flat_k: bool) -> Recipe:
    alpha, out = abs(arithmetic.alpha) or 1.0, arithmetic.out
    spread = alpha / min(quantum(alpha), c_unit(arithmetic) * quantum(arithmetic.beta))
    accumulator_room = 2.0**arithmetic.narrowest.precision / min(spread, 8)
    output_room = min(2.0**out.precision, out.largest / alpha)
    # A term of ±1 or ±2 times the same has a variance of 6.25, and sums are to stay within 13 deviations.
    most_terms = (accumulator_room / 13) ** 2
    amplitude = 2 if 6.25 * k <= most_terms else 1
    # Only so many terms may count towards the result, or rounding it would hide the loss of one.
    unpaired = max(2, int((output_room / 30) ** 2))
    keeps_order = flat_k or any(each.block or each.packed for each in arithmetic.scalings)
    pairs = 0 if keeps_order else max(0, k - unpaired) // 2
    counts_terms = not pairs and 0 < 2 * k * spread <= min(2.0**arithmetic.narrowest.precision, output_room)
    density = min(1.0, most_terms / max(k, 1))
    return Recipe(Pass.EXACT, seed, k, arithmetic.dtypes, amplitude, pairs, density, (Special.ONES,) * counts_terms)


def c_unit(arithmetic: Arithmetic) -> float:
    """A power of two for C's values that makes beta·C about as large as one term."""
    if arithmetic.out.is_integer or not (arithmetic.alpha and arithmetic.beta):
        return 1.0
    return 2.0 ** min(max(round(math.log2(abs(arithmetic.alpha / arithmetic.beta))), -6), 6)


@dataclass(frozen=True, slots=True)
class Codebook:
    recipe: Recipe
    side: str  # a or b.
    codes: int
    panel: tuple[int, int]  # Codebooks of different panels are independent.
    flat_k: bool  # Each code is one value, K times over.
    scaling: Scaling

    @property
    def format(self) -> Format:
        return self.recipe.dtypes[self.side == "b"]

    @property
    def dtype(self) -> DTypeLike:
        """Of its values, while they are drawn."""
        return np.float64 if self.format is F64 else np.float32

    @property
    def exponents(self) -> NDArray[np.int32]:
        """Code i is `draw(...)[i]` times 2^exponents[i]."""
        exponents = np.zeros(self.codes, np.int32)
        for code, special in enumerate(self.recipe.specials):
            if special is Special.HUGE:
                exponents[code] = self.recipe.huge_exponents[self.side == "b"]
            elif special is Special.SUBNORMAL:  # One of the largest, which TF32 keeps too.
                exponents[code] = math.frexp(max(self.format.smallest_normal / 8, self.format.smallest))[1] - 1
        return exponents

    @property
    def flips(self) -> Floats:
        """What each code is multiplied by under a negative sign."""
        flips = np.full(self.codes, -1.0)
        flips[[code for code, special in enumerate(self.recipe.specials) if special is Special.LOWEST]] = 1.0
        return flips

    def draw(self, block: int) -> Floats:
        """Codes × this block of K."""
        recipe = self.recipe
        start, length = recipe.start(block), recipe.start(block + 1) - recipe.start(block)
        if recipe.probed:
            return self._probe(block, start, length)
        if self.flat_k:
            column = self._random("flat", 1)
            self._place_specials(column, 0, 1)
            return np.repeat(column, length, axis=1)
        if not recipe.pairs:
            values = self._random(block, length)
            self._place_specials(values, start, recipe.k)
            return values
        # The twins of a block's terms are in another block, so that losing a whole block does not cancel out.
        before = (block - 1) % recipe.blocks
        first = self._random(("pair", block), recipe.pairs_in(block))
        second = self._random(("pair", before), recipe.pairs_in(before))
        unpaired = self._random(block, length - first.shape[1] - second.shape[1])
        return np.hstack([first, second if self.side == "a" else -second, unpaired])

    def _probe(self, block: int, start: int, length: int) -> Floats:
        recipe, fmt = self.recipe, self.format
        if self.side != recipe.probed:
            places = generator(recipe.seed, "probe", self.panel).integers(recipe.k, size=(self.codes, 1))
            return np.asarray(places == np.arange(start, start + length), self.dtype)
        every = fmt.decode(np.arange(2 ** element_bits(fmt)).astype(np.int8), self.dtype)
        return generator(recipe.seed, "bits", self.panel, block).choice(every[np.isfinite(every)], (self.codes, length))

    def _random(self, part: object, length: int) -> Floats:
        recipe = self.recipe
        rng = generator(recipe.seed, recipe.kind, self.side, self.panel, part)
        values = draw_values(rng, (self.codes, length), recipe.amplitude, self.format, self.dtype)
        if recipe.density < 1 and self.side == "a" and not self.flat_k:
            values[rng.random(values.shape, dtype=np.float32) >= recipe.density] = 0.0
        return values

    def _place_specials(self, values: Floats, start: int, k: int) -> None:
        recipe = self.recipe
        # A's and B's huge values are at opposite ends, so that they do not meet.
        near, far = (0, k - 1) if self.side == "a" else (k - 1, 0)
        anywhere = int(generator(recipe.seed, "place", self.side).integers(k))
        single = {
            Special.NAN: {anywhere: math.nan} if self.format.has_nan else {},
            Special.INF: {far: math.inf} if self.format.has_inf else {},
            Special.HUGE: {near: 3.0},
            Special.TIE: {near: 1.0, far: float(recipe.tie)},
            Special.SUBNORMAL: {anywhere: 1.0},
        }
        for row, special in zip(values, recipe.specials, strict=False):
            if special is Special.ONES:
                row[:] = 1.0
            elif special in (Special.LOWEST, Special.HIGHEST):
                if start == 0:  # One block of them fits i32; all of a long K would not.
                    largest = self.format.largest
                    row[:] = largest - abs(row) % 8 if special is Special.HIGHEST else -largest - 1
            elif special not in (Special.NAN, Special.INF):
                row[:] = 0.0
            for index, value in single.get(special, {}).items():
                if 0 <= index - start < len(row):
                    row[index - start] = value

"""Choose the data of each pass: how large its values are, which terms cancel, and which codes are special."""

import enum
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from kernelproof.numerics.dot_products import Arithmetic, grain
from kernelproof.numerics.formats import BF16, F16, F32, Format
from kernelproof.ops.base import Pass
from kernelproof.ops.extreme import top_exponent
from kernelproof.ops.matmul.scaling import Scaling
from kernelproof.ops.sample import NO_SPECIAL_VALUES, LeftOut

BLOCK = 8192  # Of K. Any block of a codebook can be drawn on its own, so memory does not grow with K.
_TILT = 40  # Scales reach this power of two, which leaves every partial product normal in f32, in any order.
_DROP = 32  # Results that nothing is added to are this power of two smaller.
_FEWEST_TELLING_TERMS = 16
_MOST_ALPHA = 7 / 8
BEFORE_ALPHA = "a product that overflows before alpha"


class Special(enum.IntEnum):
    """A code with a purpose. They stand at the start of a codebook."""

    ONES = enum.auto()  # Against another, it counts the terms.
    NAN = enum.auto()  # Ordinary, but for one NaN.
    INF = enum.auto()  # Ordinary, but for one Inf at an end.
    HUGE = enum.auto()  # One value near the top of the range, so that some outputs overflow.
    TIE = enum.auto()  # Two values whose sum often lies halfway between two outputs.
    SUBNORMAL = enum.auto()  # One subnormal value.
    NAN_SCALE = enum.auto()  # Ordinary, but one of its scales is NaN.
    LOWEST = enum.auto()  # The integer that has no negative.
    HIGHEST = enum.auto()  # Near the top, with random low bits: its sums outgrow a float.


class Recipe(NamedTuple):
    """What A's and B's codebooks of one pass have in common."""

    kind: Pass
    k: int
    dtypes: tuple[Format, Format]
    amplitude: int | None = None  # Values are whole numbers from ±1 to ±amplitude, or else normally distributed.
    pairs: int = 0  # Pairs of terms that cancel.
    density: float = 1.0  # The share of A's values that are not zero.
    specials: tuple[Special, ...] = ()
    huge_exponents: tuple[int, ...] = (0, 0)
    tie: int = 0
    probed: str = ""  # The side that holds any finite bits. Each code of the other picks one of its values.
    tilts: tuple[int, int] = (0, 0)  # Powers of two on A's and B's scales, so that they use their range.
    huge_values_meet: bool = False  # Their product is out of range, and alpha brings it back.
    pruning_keeps_signs: bool = False  # A 2:4 sparse operand has -0 in some pruned places.

    @property
    def blocks(self) -> int:
        return -(-self.k // BLOCK)

    @property
    def has_whole_numbers(self) -> bool:
        return self.amplitude is not None

    @property
    def codes_differ(self) -> bool:
        """Whether so many terms count towards a result that two codes are unlikely to give the same."""
        return (self.k - 2 * self.pairs) * self.density >= _FEWEST_TELLING_TERMS

    def pairs_in(self, block: int) -> int:
        """How many pairs have their first term in this block. Their second is in the next, or in the first."""
        return _share(self.pairs, self.blocks, block % self.blocks + 1) - _share(
            self.pairs, self.blocks, block % self.blocks
        )

    def start(self, block: int) -> int:
        """The index in K where a block begins."""
        if not block or not self.pairs or block == self.blocks:
            return min(block * BLOCK, self.k)
        firsts, seconds = _share(self.pairs, self.blocks, block), _share(self.pairs, self.blocks, block - 1)
        return firsts + seconds + self.pairs_in(-1) + _share(self.k - 2 * self.pairs, self.blocks, block)


def _share(total: int, parts: int, count: int) -> int:
    """How much the first `count` of nearly equal parts hold."""
    return count * (total // parts) + min(count, total % parts)


@functools.lru_cache(1024)
def recipes(
    k: int, arithmetic: Arithmetic, scalings: tuple[Scaling, Scaling], flat_k: bool, is_plain: bool
) -> tuple[Recipe, ...]:
    """One for each pass, and then any that probe every code.

    With `flat_k`, an operand is broadcast along K. With `is_plain`, there is no epilogue.
    """
    exact_tilts, tilts = _tilts(arithmetic, scalings, is_plain)
    dtypes, exact = arithmetic.dtypes, _exact(k, arithmetic, scalings, flat_k)._replace(tilts=exact_tilts)
    if arithmetic.is_integer:
        wide = Recipe(Pass.ACCURACY, k, dtypes, int(dtypes[0].largest))
        ends = wide._replace(kind=Pass.SPECIAL, specials=(Special.LOWEST, Special.HIGHEST) if k else ())
        return exact, wide._replace(tilts=tilts), ends
    probes = [
        Recipe(Pass.SPECIAL, k, dtypes, probed=side)
        for side, fmt in zip("ab", dtypes, strict=True)
        if fmt.itemsize == 1 and k and not flat_k and not arithmetic.may_flush
    ]
    has_own_scales = any(each.is_per_code for each in scalings)
    accuracy = Recipe(Pass.ACCURACY, k, dtypes, tilts=tilts)
    return exact, accuracy, _special(k, arithmetic, flat_k, has_own_scales), *probes


def left_out(chosen: tuple[Recipe, ...], arithmetic: Arithmetic, flat_k: bool) -> Iterator[LeftOut]:
    """The special values that the inputs' types have, and that these recipes do not use."""
    _, _, special, *probes = chosen
    if not special.specials:
        in_c = arithmetic.beta and not arithmetic.out.is_integer
        what = "special values in A and B" if in_c or (probes and arithmetic.alpha) else NO_SPECIAL_VALUES
        if special.k and arithmetic.alpha:
            yield LeftOut(what, "none can be checked with this problem's types and keys")
        else:
            yield LeftOut(what, "alpha is 0, so A and B need not be read" if special.k else "k is 0")
        return
    if arithmetic.is_integer:
        return
    scaled = "their result depends on whether a kernel scales before or after it multiplies"
    broadcast = "an operand is broadcast along k"
    flushed = "subnormals=flush is declared"
    if Special.HUGE not in special.specials:
        yield LeftOut("huge values", broadcast if flat_k else scaled)
    if flat_k and Special.TIE in _special(special.k, arithmetic, flat_k=False).specials:
        yield LeftOut("ties", broadcast)
    if Special.SUBNORMAL not in special.specials:
        yield LeftOut("subnormal values", flushed if arithmetic.may_flush else scaled)
    if not probes and any(fmt.itemsize == 1 for fmt in arithmetic.dtypes):
        yield LeftOut("the calls with every code", broadcast if flat_k else flushed)


def overflowing_product(k: int, arithmetic: Arithmetic, *, is_plain: bool) -> Recipe | LeftOut:
    """The recipe in which one term is just too large for the accumulator or the output, until alpha is applied."""
    top = min(map(top_exponent, (arithmetic.acc, arithmetic.partials, arithmetic.out)))
    exponents = (top - 2) // 2, (top - 1) // 2  # Each value is 3 times its power, so the term is 9/8 of 2^(top + 1).
    if not 0 < abs(arithmetic.alpha) <= _MOST_ALPHA:
        return LeftOut(BEFORE_ALPHA, "only an alpha between 0 and 7/8 brings such a product back into range")
    if not is_plain or arithmetic.out.itemsize == 1 or min(map(top_exponent, arithmetic.dtypes)) <= exponents[1]:
        return LeftOut(BEFORE_ALPHA, "it cannot be checked with this problem's types and keys")
    return Recipe(
        Pass.SPECIAL, k, arithmetic.dtypes, 3, specials=(Special.HUGE,), huge_exponents=exponents, huge_values_meet=True
    )


def c_unit(arithmetic: Arithmetic) -> float:
    """A power of two for C's values that makes beta·C about as large as one term."""
    if arithmetic.out.is_integer or not (arithmetic.alpha and arithmetic.beta):
        return 1.0
    return 2.0 ** min(max(round(math.log2(abs(arithmetic.alpha / arithmetic.beta))), -6), 6)


def _tilts(
    arithmetic: Arithmetic, scalings: tuple[Scaling, Scaling], is_plain: bool
) -> tuple[tuple[int, int], tuple[int, int]]:
    """The tilts of the exact pass and of the accuracy pass. Each side has tiny scales in one, and huge in the other."""
    has_range = [each.mode != "none" and each.format.smallest_normal <= F32.smallest_normal for each in scalings]
    stays_wide = arithmetic.is_integer or arithmetic.narrowest.largest >= BF16.largest
    is_usual = 2.0**-10 <= abs(arithmetic.alpha) <= 2.0**10
    if F16 in arithmetic.dtypes or not (stays_wide and is_usual):  # A kernel may apply a scale in the input's type.
        return (0, 0), (0, 0)
    drop = _DROP if is_plain and not arithmetic.beta and arithmetic.out.largest >= BF16.largest else 0
    if not all(has_range):
        return (0, 0), (-drop if has_range[0] else 0, -drop if has_range[1] else 0)
    # Scales that vary along K are part of the terms, which must stay whole numbers.
    are_alike = bool(scalings[0].block) == bool(scalings[1].block)
    return (-_TILT, _TILT) if are_alike else (0, 0), (_TILT, -_TILT - drop)


def _exact(k: int, arithmetic: Arithmetic, scalings: tuple[Scaling, Scaling], flat_k: bool) -> Recipe:
    alpha, out = abs(arithmetic.alpha) or 1.0, arithmetic.out
    spread = alpha / min(grain(alpha), c_unit(arithmetic) * grain(arithmetic.beta))
    accumulator_room = 2.0**arithmetic.narrowest.precision / min(spread, 8)
    output_room = min(2.0**out.precision, out.largest / alpha)
    # A term of ±1 or ±2 times the same has a variance of 6.25, and sums are to stay within 13 deviations.
    most_terms = (accumulator_room / 13) ** 2
    amplitude = 2 if 6.25 * k <= most_terms else 1
    # Only so many terms may count towards the result, or rounding it would hide the loss of one.
    unpaired = max(2, int((output_room / 30) ** 2))
    is_sparse = scalings[0].sparse != "none"
    keeps_order = flat_k or is_sparse or any(each.block or each.packed for each in scalings)
    pairs = 0 if keeps_order else max(0, k - unpaired) // 2
    counts_terms = not (pairs or is_sparse) and 0 < 2 * k * spread <= min(
        2.0**arithmetic.narrowest.precision, output_room
    )
    density = min(1.0, most_terms / max(k, 1))
    return Recipe(Pass.EXACT, k, arithmetic.dtypes, amplitude, pairs, density, (Special.ONES,) if counts_terms else ())


def _special(k: int, arithmetic: Arithmetic, flat_k: bool, has_own_scales: bool = False) -> Recipe:
    dtypes, tie = arithmetic.dtypes, 2**arithmetic.out.precision
    # A kernel may scale before or after it multiplies, which matters at the ends of a wide type's range.
    has_ends = not arithmetic.scaled_inputs or all(fmt.itemsize == 1 for fmt in dtypes)
    holds_tie = 16 * tie < 2**arithmetic.narrowest.precision and all(tie < fmt.largest for fmt in dtypes)
    wanted = {
        Special.NAN: any(fmt.has_nan for fmt in dtypes),
        Special.INF: any(fmt.has_inf for fmt in dtypes),
        Special.HUGE: has_ends and not flat_k,
        Special.TIE: holds_tie and not flat_k,
        Special.SUBNORMAL: has_ends and not arithmetic.may_flush,
        Special.NAN_SCALE: has_own_scales,
    }
    # BLAS need not read A and B when alpha is zero, so a NaN in them has no right answer.
    specials = tuple(special for special, is_used in wanted.items() if is_used and k and arithmetic.alpha)
    # 3·2^exponent stays finite in the input type, even if a kernel applies alpha first.
    huge = tuple(
        max(math.frexp(fmt.largest / max(1, abs(arithmetic.alpha)) / 3)[1] - 1, math.frexp(fmt.smallest_normal)[1])
        for fmt in dtypes
    )
    return Recipe(Pass.SPECIAL, k, dtypes, 3, specials=specials, huge_exponents=huge, tie=tie)

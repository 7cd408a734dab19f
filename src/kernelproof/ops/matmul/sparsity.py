"""2:4 sparsity: of each four terms along K, one operand keeps at most two, and holds zeros for the others."""

from kernelproof.numerics import random
from kernelproof.numerics.arrays import Array, Math, elementwise
from kernelproof.numerics.formats import Format, Specials

NEGATIVE_ZEROS = "negative zeros in pruned places"  # The distribution of the one call that has them.

# A bit for each term that is kept. A compressor must also make up indexes for the groups that have fewer than two.
_PAIRS = (0b0011, 0b0101, 0b0110, 0b1001, 0b1010, 0b1100)
_PATTERNS = (*_PAIRS, 0b0001, 0b0010, 0b0100, 0b1000, 0b0000)
_AS_NIBBLES = sum(pattern << 4 * number for number, pattern in enumerate(_PATTERNS))
_BOTH_ENDS = 0b1001


def has_negative_zero(fmt: Format) -> bool:
    """Whether the sign bit alone is a zero. It is NaN in a FNUZ format, and the lowest value of an integer."""
    return not fmt.is_integer and fmt.specials is not Specials.FNUZ


@elementwise
def pruned(
    xp: Math, bits: Array, key: Array, code: Array, term: Array, specials: Array, *, fmt: Format, keeps_signs: bool
) -> Array:
    """Give each group a random pattern. The first has two values, so that no code is all zeros.

    The first `specials` codes keep the ends of each group, where their special values lie. With `keeps_signs`, a
    negative value is pruned to -0, as it is by `w * mask`.
    """
    group = term >> 2
    choice = random.below(random.random_grid(xp, key, code, group), xp.where(group == 0, len(_PAIRS), len(_PATTERNS)))
    pattern = xp.where(code < specials, _BOTH_ENDS, (_AS_NIBBLES + 0 * choice) >> 4 * choice)
    is_kept = ((pattern >> (term & 3)) & 1) == 1
    whole, sign_place = xp.to_int(bits), fmt.bits - 1
    zero = (whole >> sign_place) << sign_place if keeps_signs else 0
    return xp.narrow(xp.where(is_kept, whole, zero), fmt.itemsize)


@elementwise
def only_finite(xp: Math, bits: Array, *, fmt: Format) -> Array:
    """Put zeros for the dense operand's NaN and Inf. A kernel may or may not multiply them by a pruned term."""
    return xp.narrow(xp.to_int(bits) * xp.to_int(xp.isfinite(xp.decode(bits, fmt))), fmt.itemsize)

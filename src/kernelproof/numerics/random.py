"""Random numbers as a hash of a key and an index, so that any device can draw any part of any array.

Only integer operations and correctly rounded sums and products are used, so one seed gives the same bits everywhere.
"""

import hashlib
from collections.abc import Sequence

from kernelproof.numerics.arrays import Array, Arrays, Indexes, Math, elementwise
from kernelproof.numerics.formats import F64, Format

_SMALLEST = 2.0**-10  # Normal in every input type, so that only the special pass sees a flush.
_BYTE_SUM_MEAN, _BYTE_SUM_DEVIATION = 510.5, 147.8  # Of four random bytes and a fraction.
_ODD = 0x2C1B3C6D


def random_key(seed: int, *purpose: object) -> int:
    """A number of 62 bits that depends on the seed and the purpose alone."""
    digest = hashlib.blake2b(repr((seed, purpose)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 2


def random_bits(xp: Math, key: Array, index: Array) -> Array:
    """32 random bits for each index. They can serve as a key in turn."""
    return xp.mix(xp.mix(index + key) ^ ((key >> 32) + (index >> 32)))


def random_grid(xp: Math, key: Array, row: Array, column: Array) -> Array:
    """32 random bits for each pair of indexes, at the cost of one hash for each."""
    return xp.mix(random_bits(xp, key, 2 * row) ^ random_bits(xp, key, 2 * column + 1))


def more_bits(xp: Math, bits: Array) -> Array:
    """Further bits for the same element, for a choice that must not be tied to the first."""
    return xp.mix(bits + _ODD)


def below(bits: Array, count: Array) -> Array:
    """A whole number from 0 to count - 1, for a count of up to 2^31."""
    return (bits * count) >> 32


def uniform(xp: Math, bits: Array) -> Array:
    """A value from 0 up to 1."""
    return xp.to_float(bits) * 2.0**-32


def whole_number(xp: Math, bits: Array, amplitude: Array) -> Array:
    """A whole number from ±1 to ±amplitude."""
    value = xp.to_float(below(bits, 2 * amplitude) - amplitude)
    return value + xp.to_float(value >= 0)


def bell_curve(xp: Math, bits: Array, fmt: Format) -> Array:
    """A nearly normal value that fills the mantissa of `fmt`, and is not yet rounded to it.

    It is the sum of four random bytes and a fraction, which ends at 3.5 deviations. One value in 256 is doubled, which
    gives it tails like a normal one's.
    """
    pairs = (bits & 0x00FF00FF) + ((bits >> 8) & 0x00FF00FF)
    steps = ((pairs & 0xFFFF) + (pairs >> 16)) << 32
    fraction = (bits * _ODD) & 0xFFFFFFFF
    value = xp.to_float((steps + fraction - int(_BYTE_SUM_MEAN * 2**32)) << xp.to_int(fraction < 1 << 24))
    if fmt is F64:
        value = value + uniform(xp, more_bits(xp, bits))
    value = value * (2.0**-32 / _BYTE_SUM_DEVIATION)
    if not fmt.has_nan:  # FP4 and FP6 have too few values to spare the small ones.
        return value
    gap = max(_SMALLEST, fmt.smallest_normal)
    return value + (xp.to_float(value >= 0) * (2 * gap) - gap)


def random_value(xp: Math, bits: Array, amplitude: Array | None, fmt: Format) -> Array:
    """A whole number if there is an amplitude, and otherwise a nearly normal value that `fmt` holds."""
    if amplitude is None:
        return xp.round(bell_curve(xp, bits, fmt), fmt)
    return whole_number(xp, bits, amplitude)


def draw(xp: Arrays, key: int, shape: Sequence[int], fmt: Format, amplitude: int | None = None) -> Array:
    """An array of `random_value`s."""
    rows = 1
    for length in shape[:-1]:
        rows *= length
    columns = shape[-1] if shape else 1
    return _draw(xp, key, Indexes(rows, -2), Indexes(columns), amplitude, fmt=fmt).reshape(tuple(shape))


@elementwise
def _draw(xp: Math, key: Array, row: Array, column: Array, amplitude: Array | None, *, fmt: Format) -> Array:
    return random_value(xp, random_grid(xp, key, row, column), amplitude, fmt)

"""Round fp64 values to any format, and read them back, with exact operations alone.

A library's own casts will not do. torch rounds f64 to bf16 twice, by way of f32, and has no FP6 or FP4.
"""

import functools
import math

from kernelproof.numerics.arrays import Array, Math
from kernelproof.numerics.formats import E8M0, F64, Format, Specials

_F64_BIAS, _F64_FRACTION_BITS = 1023, 52
_F64_NAN = 0x7FF8 << 48
_E8M0_BIAS, _E8M0_NAN = 127, 255


class PortableMath(Math):
    """Supplies `encode`, `decode` and `ldexp` to a namespace that has only the basic operations."""

    def ldexp(self, x: Array, exponent: Array) -> Array:
        half = self.to_int(exponent) >> 1
        quarter = half >> 1
        for part in (quarter, half - quarter, quarter, exponent - half - quarter):
            x = x * power_of_two(self, part)
        return x

    def encode(self, x: Array, fmt: Format) -> Array:
        is_nan = self.isnan(x)
        if fmt.is_integer:
            code = self.to_int(self.clip(self.rint(self.where(is_nan, 0.0, x)), *fmt.integer_range))
        elif fmt is F64:
            code = self.where(is_nan, _F64_NAN, self.float_bits(x))
        elif fmt is E8M0:  # Only powers of two are ever stored in it.
            code = self.where(is_nan, _E8M0_NAN, exponent_of(self, x) + _E8M0_BIAS)
        else:
            code = self.where(is_nan, _nan_code(fmt), _signed_code(self, x, fmt))
        return self.narrow(code, fmt.itemsize)

    def decode(self, bits: Array, fmt: Format) -> Array:
        bits = self.to_int(bits)
        if fmt.is_integer:
            return self.to_float(bits if fmt.integer_range[0] < 0 else bits & (2**fmt.bits - 1))
        if fmt is F64:
            return self.from_bits(bits)
        if fmt is E8M0:
            return self.where((bits & 0xFF) == _E8M0_NAN, math.nan, power_of_two(self, (bits & 0xFF) - _E8M0_BIAS))
        sign_bit, fraction_bits = 1 << (fmt.bits - 1), fmt.precision - 1
        code, is_negative = bits & (sign_bit - 1), (bits & sign_bit) != 0
        # Subnormals have the spacing of the first binade.
        binade = self.maximum(code >> fraction_bits, 1) - 1
        steps = code - (binade << fraction_bits)
        size = self.to_float(steps) * power_of_two(self, binade + (_least_exponent(fmt) - fraction_bits))
        if fmt.specials is Specials.FNUZ:
            size = self.where(is_negative & (code == 0), math.nan, size)
        elif fmt.has_nan:
            size = self.where(code > _largest_code(fmt), math.nan, size)
        if fmt.has_inf:
            size = self.where(code == _largest_code(fmt) + 1, math.inf, size)
        return self.where(is_negative, -size, size)


def power_of_two(xp: Math, exponent: Array) -> Array:
    """2^exponent, for the exponents of normal fp64 numbers."""
    return xp.from_bits((xp.to_int(exponent) + _F64_BIAS) << _F64_FRACTION_BITS)


def _signed_code(xp: Math, x: Array, fmt: Format) -> Array:
    """The bits of the nearest number. The codes of one sign count its numbers in order, across binades too."""
    fraction_bits, least, largest_code = fmt.precision - 1, _least_exponent(fmt), _largest_code(fmt)
    size = xp.where(abs(x) < 4 * fmt.largest, abs(x), 4 * fmt.largest)
    exponent = xp.maximum(exponent_of(xp, size), least)
    steps = xp.to_int(xp.rint(size * power_of_two(xp, fraction_bits - exponent)))
    code = ((exponent - least) << fraction_bits) + steps
    # The code after the largest number is Inf, or else NaN. A format with neither saturates.
    code = xp.minimum(code, largest_code + 1 if fmt.has_nan else largest_code)
    is_negative = xp.float_bits(x) < 0
    if fmt.specials is Specials.FNUZ:
        is_negative = is_negative & (code != 0)
    return xp.where(is_negative, code | (1 << (fmt.bits - 1)), code)


def exponent_of(xp: Math, size: Array) -> Array:
    """The exponent of a positive, normal fp64 number."""
    return (xp.float_bits(size) >> _F64_FRACTION_BITS) - _F64_BIAS


def _least_exponent(fmt: Format) -> int:
    return math.frexp(fmt.smallest_normal)[1] - 1


@functools.cache
def _largest_code(fmt: Format) -> int:
    return int(fmt.encode([fmt.largest])[0])


@functools.cache
def _nan_code(fmt: Format) -> int:
    return int(fmt.encode([math.nan])[0])

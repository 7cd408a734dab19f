"""The scales that are due, and the values that are due beside whichever scales a kernel has chosen."""

import math

from kernelproof.numerics.arrays import Array, Arrays, Math, elementwise
from kernelproof.numerics.formats import F32, Format
from kernelproof.numerics.intervals import ANY_NON_FINITE, Estimate
from kernelproof.numerics.rounding import exponent_of, power_of_two
from kernelproof.ops.quantize.problem import MX_BIAS, MX_NAN, Quantize

# A kernel may divide, or multiply by a reciprocal, and a GPU's fast division is off by up to four roundoffs.
_SCALE_ERROR, _QUOTIENT_ERROR = 8 * F32.roundoff, 16 * F32.roundoff


def largest_and_faults(xp: Arrays, x: Array) -> tuple[Array, Array]:
    """Each block's largest finite size, and whether it holds NaN (2), else Inf (1), or neither (0)."""
    largest, faults = xp.max(_size_and_fault(xp, x), (-3, -1))
    return largest, faults


def true_scales(problem: Quantize, xp: Arrays, largest: Array) -> Array:
    """A block of zeros gets that of a block of ones."""
    return _true_scale(xp, largest, problem.out.largest, problem.top_exponent, exponent=problem.exponent)


def scales_due(problem: Quantize, xp: Arrays, scales: Array, largest: Array, faults: Array) -> Estimate:
    error = _SCALE_ERROR if problem.exponent == "none" else 0.0
    must_show_nan = problem.nan == "keep" and not problem.out.has_nan
    return _scale_due(xp, scales, largest, faults, error, must_show_nan, is_mx=problem.is_mx)


def values_due(problem: Quantize, xp: Arrays, x: Array, scales: Array, faults: Array) -> Estimate:
    """What is due before the cast, for any scales. A packed byte allows only one value, so it has no room for doubt."""
    frees_block = problem.is_packed or problem.nan == "any"
    return _value_due(xp, x, scales, faults, frees_block, out=problem.out)


@elementwise
def decoded_scales(xp: Math, bits: Array, *, is_mx: bool) -> Array:
    if not is_mx:
        return xp.decode(bits, F32)
    biased = xp.to_int(bits) & 0xFF
    return xp.where(biased == MX_NAN, math.nan, power_of_two(xp, biased - MX_BIAS))


@elementwise
def without_negative_zeros(xp: Math, x: Array, scale: Array, *, out: Format) -> Array:
    """Change the sign of what would be rounded to -0. Kernels differ on that sign, and a packed byte would show it."""
    return xp.where(abs(x) <= scale * (out.smallest / 2), abs(x), x)


@elementwise
def _size_and_fault(xp: Math, x: Array) -> Array:
    return [xp.finite_or_zero(abs(x)), xp.where(xp.isnan(x), 2.0, xp.to_float(~xp.isfinite(x)))]


@elementwise
def _true_scale(xp: Math, largest: Array, out_largest: Array, top_exponent: Array, *, exponent: str) -> Array:
    largest = xp.where(largest == 0, 1.0, largest)
    if exponent == "none":
        return largest / out_largest
    down = power_of_two(xp, exponent_of(xp, largest) - top_exponent)
    return down if exponent == "down" else xp.where(largest > down * out_largest, 2 * down, down)


@elementwise
def _scale_due(
    xp: Math, scale: Array, largest: Array, fault: Array, error: Array, must_show_nan: Array, *, is_mx: bool
) -> Estimate:
    """A block of zeros may have any finite scale that is not negative."""
    is_nan = (fault == 2) & must_show_nan
    if is_mx:
        due, bound, middle = xp.to_float(exponent_of(xp, scale) + MX_BIAS), 0.0, (MX_NAN - 1) / 2
        nan, nan_bound = float(MX_NAN), 0.0
    else:
        due, bound, middle = scale, error * scale, F32.largest / 2
        nan, nan_bound = math.nan, ANY_NON_FINITE
    due, bound = xp.where(largest == 0, middle, due), xp.where(largest == 0, middle, bound)
    return Estimate(xp.where(is_nan, nan, due), xp.where(is_nan, nan_bound, bound), (fault > 0) & ~is_nan)


@elementwise
def _value_due(xp: Math, x: Array, scale: Array, fault: Array, frees_block: Array, *, out: Format) -> Estimate:
    """Beside a scale that is no number, any value will do: the scale itself is then right or wrong."""
    is_usable = xp.isfinite(scale) & (scale > 0)
    divisor = xp.where(is_usable, scale, 1.0)
    quotient = xp.clip(x / divisor, -out.largest, out.largest)
    is_exact = divisor == power_of_two(xp, exponent_of(xp, divisor))
    bound = xp.where(is_exact, 0.0, _QUOTIENT_ERROR * xp.finite_or_zero(abs(quotient)))
    is_zero = (x == 0) & (fault == 0) & (scale == 0)
    is_free = (abs(x) == math.inf) | ((fault > 0) & frees_block) | ~(is_usable | is_zero)
    if not out.has_nan:
        is_free = is_free | xp.isnan(x)
    return Estimate(xp.where(is_free, 0.0, quotient), bound, is_free)

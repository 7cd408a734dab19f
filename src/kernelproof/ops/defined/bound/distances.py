"""How far one run's results are from the right ones. These are parts of elementwise functions."""

from kernelproof.numerics.arrays import Array, Math
from kernelproof.numerics.formats import Format
from kernelproof.numerics.spread import spacing


def distance(xp: Math, found: Array, right: Array) -> Array:
    """How far apart two values are. It is zero if neither is finite, and not finite if only one is."""
    return xp.where(xp.isfinite(found) | xp.isfinite(right), abs(found - right), 0.0)


def error_before_cast(xp: Math, working: Array, right: Array, fmt: Format) -> Array:
    """The least error that a run can have had before it rounded its result to 16 bits. In a wider type, its error."""
    overflows_rightly = ~xp.isfinite(working) & (working == xp.round(right, fmt))
    error = xp.where(overflows_rightly, 0.0, distance(xp, working, right))
    if fmt.itemsize > 2:
        return error
    smaller = xp.finite_or_zero(xp.minimum(abs(working), abs(right)))
    return xp.maximum(error - spacing(xp, smaller, fmt) / 2, 0.0)

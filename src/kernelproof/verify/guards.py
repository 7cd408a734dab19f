"""The values that lie around operands, and in outputs that were never written."""

import enum
import functools
import math

from kernelproof.numerics.formats import Format, Specials
from kernelproof.ops.base import Pass
from kernelproof.ops.sample import Call

_UNLIKELY_BYTE = b"\x5a"


class Poison(enum.IntEnum):
    """What lies around the inputs."""

    LARGE = enum.auto()  # Shows in any sum that it gets into.
    NAN = enum.auto()  # Shows even when multiplied by zero.
    ZERO = enum.auto()  # Harmless: tells whether a fault comes from reading the others.

    @functools.cache
    def bits(self, fmt: Format) -> int:
        if self is Poison.ZERO:
            return 0
        if self is Poison.NAN and fmt.has_nan:
            return _bits(math.nan, fmt)
        return _bits(min(0.75 * fmt.largest, 3.0 * 2**40), fmt)


def poison_for(call: Call) -> Poison:
    return Poison.NAN if call.kind is Pass.SPECIAL else Poison.LARGE


@functools.cache
def sentinel(fmt: Format) -> int:
    """The bits of an output that was never written: a NaN that no arithmetic makes, or an unlikely integer."""
    pattern = int.from_bytes(_UNLIKELY_BYTE * fmt.itemsize)
    if fmt.is_integer:
        return pattern
    if fmt.specials is Specials.FNUZ:  # It has only one NaN.
        return _bits(math.nan, fmt)
    return _bits(math.nan, fmt) | pattern


@functools.cache
def output_guard(fmt: Format) -> int:
    """The bits around an output. They are finite, so that adding to them shows: NaN would keep its bits."""
    return _bits(-93 if fmt.is_integer else -0.0123, fmt)


def _bits(value: float, fmt: Format) -> int:
    return int(fmt.encode([value])[0])

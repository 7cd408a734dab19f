"""The values that lie around operands, and in outputs that were never written."""

import enum
import functools
import math

from kernelproof.numerics.formats import Format, Specials
from kernelproof.ops.base import Pass, Trial


class Poison(enum.Enum):
    """What lies around the inputs."""

    LARGE = enum.auto()  # Shows in any sum that it gets into.
    NAN = enum.auto()  # Shows even when multiplied by zero.
    ZERO = enum.auto()  # Harmless: tells whether a fault comes from reading the others.

    @functools.cache
    def bits(self, fmt: Format) -> int:
        if self is Poison.ZERO:
            return 0
        if self is Poison.NAN and fmt.has_nan:
            return int(fmt.encode([math.nan])[0])
        return int(fmt.encode([min(0.75 * fmt.largest, 3.0 * 2**40)])[0])


def poison_for(trial: Trial) -> Poison:
    return Poison.NAN if trial.kind is Pass.SPECIAL else Poison.LARGE


@functools.cache
def sentinel(fmt: Format) -> int:
    """The bits of an output that was never written: a NaN that no arithmetic makes, or an unlikely integer."""
    if fmt.specials is Specials.FNUZ:
        return int(fmt.encode([math.nan])[0])
    pattern = int.from_bytes(b"\x5a" * fmt.itemsize)
    return pattern if fmt.is_integer else int(fmt.encode([math.nan])[0]) & ~(-1 << 8 * fmt.itemsize - 1) | pattern


@functools.cache
def output_guard(fmt: Format) -> int:
    """Small and finite, so that adding to it or scaling it shows too. A NaN would keep its bits."""
    return int(fmt.encode([-93 if fmt.is_integer else -0.0123])[0])

"""Allowed ranges of output values, in a form that any device can test with integer operations alone.

A float's bits become a *key* that sorts as its value does. A range of values is then a range of keys, and so is
the set of all NaNs, since it wraps around from above +Inf to below -Inf. One subtraction and one comparison
serve every case, and the verdict never rests on the floating-point unit of the chip under test.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelproof.numerics.expansion import Table
from kernelproof.numerics.formats import Bits, Floats, Format


@dataclass(frozen=True, eq=False, slots=True)
class Intervals:
    """A table of right answers. A value is wrong where `key - start > limit`, in wrapping signed arithmetic."""

    reference: Floats
    low: Floats  # NaN where a NaN is due.
    high: Floats
    start: Table
    limit: Table

    @property
    def nbytes(self) -> int:
        return 3 * self.reference.nbytes + 2 * self.start.nbytes


def sort_keys(bits: Bits, fmt: Format) -> Bits:
    if fmt.is_integer:
        return bits
    return bits ^ ((bits >> (8 * fmt.itemsize - 1)) & np.iinfo(fmt.bits_dtype).max)


def allow(
    reference: Floats, bound: Floats, fmt: Format, *, undefined: NDArray[np.bool_], may_flush: bool = False
) -> Intervals:
    """Allow `reference ± bound`, each end rounded to `fmt`, and anything at all where `undefined`."""
    with np.errstate(all="ignore"):
        bound = np.where(np.isfinite(reference), bound, 0.0)
        low, high = reference - bound, reference + bound
    if may_flush:
        low = np.where((low > 0) & (low < fmt.smallest_normal), 0.0, low)
        high = np.where((high < 0) & (high > -fmt.smallest_normal), 0.0, high)
    low, high = fmt.round(low), fmt.round(high)
    # Either zero will do.
    first = sort_keys(fmt.encode(np.where(low == 0, -0.0, low)), fmt)
    last = sort_keys(fmt.encode(np.where(high == 0, 0.0, high)), fmt)
    if not fmt.is_integer:
        infinities = sort_keys(fmt.encode([np.inf, -np.inf]), fmt)
        nan = np.isnan(reference)
        first[nan], last[nan] = infinities[0] + 1, infinities[1] - 1
    width: NDArray[Any] = last - first
    width[undefined] = -1
    low[undefined], high[undefined] = -np.inf, np.inf
    # Flipping the top bit of both sides turns an unsigned comparison into a signed one, which torch has.
    top_bit = np.iinfo(fmt.bits_dtype).min
    return Intervals(reference, low, high, Table(first ^ top_bit), Table(width ^ top_bit))

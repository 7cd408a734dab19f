"""Allowed ranges of output values, in a form that any device can test with integer operations alone.

A float's bits become a *key* that sorts as its value does. A range of values is then a range of keys, and so is
the set of all NaNs, since it wraps around from above +Inf to below -Inf. One subtraction and one comparison
serve every case, and the verdict never rests on the floating-point unit of the chip under test.
"""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from kernelproof.numerics.expansion import Table
from kernelproof.numerics.formats import Bits, Floats, Format, Specials

_CACHED = 1 << 16  # Elements whose temporaries stay in the CPU's cache.


@dataclass(frozen=True, eq=False, slots=True)
class Estimate:
    """Values before they are rounded to an output's type, and how far a correct kernel may be from them."""

    reference: Floats
    bound: Floats
    undefined: NDArray[np.bool_]

    @property
    def nbytes(self) -> int:
        return 2 * self.reference.nbytes + self.undefined.nbytes


@dataclass(frozen=True, eq=False)
class Intervals:
    """A table of right answers. A value is wrong where `key - start > limit`, in wrapping signed arithmetic."""

    format: Format
    reference: Floats
    start: Table
    limit: Table
    rejects_blanks: bool  # Some finite answer excludes zero, and with it its own negation.

    @property
    def nbytes(self) -> int:
        return self.reference.nbytes + 2 * self.start.nbytes

    @functools.cached_property
    def low(self) -> Floats:
        """NaN where a NaN is due."""
        return self._end(self.start.bits ^ np.iinfo(self.format.bits_dtype).min, -np.inf)

    @functools.cached_property
    def high(self) -> Floats:
        return self._end(self.start.bits + self.limit.bits, np.inf)

    def _end(self, keys: Bits, unbounded: float) -> Floats:
        limits = np.iinfo(keys.dtype)
        if self.format.specials is Specials.FNUZ:
            keys = np.where((keys < 0) & (keys != limits.min), -keys ^ limits.min, keys)
        else:
            keys = sort_keys(keys, self.format)  # It is its own inverse.
        values = self.format.decode(keys)
        return np.where(self.limit.bits == limits.max, unbounded, np.where(values == 0, 0.0, values))


def sort_keys(bits: Bits, fmt: Format) -> Bits:
    if fmt.is_integer:
        return bits
    limits = np.iinfo(fmt.bits_dtype)
    keys = bits ^ ((bits >> (8 * fmt.itemsize - 1)) & limits.max)
    if fmt.specials is Specials.FNUZ:  # Its NaN would lie between the signs, inside every interval around zero.
        return np.where(bits == limits.min, bits, keys + (bits < 0))
    return keys


def allow(
    reference: Floats,
    bound: Floats,
    fmt: Format,
    *,
    undefined: NDArray[np.bool_] | None = None,
    may_flush: bool = False,
    saturate: bool = False,
) -> Intervals:
    """Allow `reference ± bound`, each end rounded to `fmt`, and anything at all where `undefined`."""

    def part(rows: slice) -> Intervals:
        middle, reach = reference[rows], np.broadcast_to(bound, reference.shape)[rows]
        anything = None if undefined is None else np.broadcast_to(undefined, reference.shape)[rows]
        with np.errstate(all="ignore"):
            if not (finite := np.isfinite(middle)).all():
                reach = np.where(finite, reach, 0.0)
            return between(middle, middle - reach, middle + reach, fmt, anything, may_flush, saturate)

    step = max(_CACHED * len(reference) // max(reference.size, 1), 1)
    if len(reference) <= step:
        return part(slice(None))
    parts = [part(slice(start, start + step)) for start in range(0, len(reference), step)]
    start, limit = (Table(np.concatenate([getattr(each, name).bits for each in parts])) for name in ("start", "limit"))
    middle = np.clip(reference, -fmt.largest, fmt.largest) if saturate else reference
    return Intervals(fmt, middle, start, limit, any(each.rejects_blanks for each in parts))


def with_any_non_finite(intervals: Intervals) -> Intervals:
    """Where NaN or Inf is due, any of them will do. Their keys are one range, from +Inf around to -Inf."""
    fmt, start, limit = intervals.format, intervals.start.bits.copy(), intervals.limit.bits.copy()
    if not fmt.has_inf:
        return intervals
    limits, (first, last) = np.iinfo(fmt.bits_dtype), sort_keys(fmt.encode([[np.inf], [-np.inf]]), fmt)
    due = ~np.isfinite(intervals.reference) & (limit != limits.max)
    start[due], limit[due] = first ^ limits.min, (last - first) ^ limits.min
    return replace(intervals, start=Table(start), limit=Table(limit))


def between(
    reference: Floats,
    low: Floats,
    high: Floats,
    fmt: Format,
    undefined: NDArray[np.bool_] | None = None,
    may_flush: bool = False,
    saturate: bool = False,
) -> Intervals:
    if saturate:
        reference, low, high = (np.clip(values, -fmt.largest, fmt.largest) for values in (reference, low, high))
    if may_flush:
        low = np.where((low > 0) & (low < fmt.smallest_normal), 0.0, low)
        high = np.where((high < 0) & (high > -fmt.smallest_normal), 0.0, high)
    ends = fmt.encode(low), fmt.encode(high)
    first, last = (sort_keys(bits, fmt) for bits in ends)
    zero = 0, 0  # The keys that stand for it.
    if not fmt.is_integer:
        least, most = sort_keys(fmt.encode([-np.inf, np.inf] if fmt.has_inf else [-fmt.largest, fmt.largest]), fmt)
        if fmt.specials is not Specials.FNUZ:
            zero = -1, 0
            first[first == 0], last[last == -1] = zero  # Either zero will do.
        # Where a format has no Inf, what overflows is NaN. An interval cannot hold both that and numbers.
        nan, other = ((keys < least) | (keys > most) for keys in (first, last))
        undefined = nan != other if undefined is None else undefined | (nan != other)
        if fmt.has_nan and (nan := nan & other).any():
            undefined |= nan & ~np.isnan(reference) & ~(low * high > 0)
            first[nan], last[nan] = most + np.ones(1, most.dtype), least - np.ones(1, most.dtype)
    telling = ((first > zero[1]) | (last < zero[0])) & (abs(reference) <= (np.inf if fmt.is_integer else fmt.largest))
    width = last - first
    if undefined is not None and undefined.any():
        width[undefined] = -1
        telling &= ~undefined
    # Flipping the top bit of both sides turns an unsigned comparison into a signed one, which torch has.
    top_bit = np.iinfo(fmt.bits_dtype).min
    return Intervals(fmt, reference, Table(first ^ top_bit), Table(width ^ top_bit), bool(telling.any()))


def summing_error(count: int, total: Floats, norm: Floats, magnitude: Floats, fmt: Format) -> Floats:
    """Of a plain sum, whose terms' signs are random but for what its total shows."""
    likely = math.sqrt(count + 4) * (8 * norm + 5 * abs(total)) + 2 * count * np.maximum(abs(total) - 6 * norm, 0)
    return np.asarray(fmt.roundoff * np.minimum(likely, 4 * (count + 2) * magnitude))

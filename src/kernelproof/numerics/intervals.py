"""Allowed ranges of output values, in a form that any device can test with integer operations alone.

A float's bits become a *key* that sorts as its value does. A range of values is then a range of keys, and so is
the set of all NaNs, since it wraps around from above +Inf to below -Inf. One subtraction and one comparison
serve every case.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kernelproof.numerics.arrays import Array, Arrays, Math, elementwise
from kernelproof.numerics.formats import Bits, Floats, Format, Specials
from kernelproof.numerics.gather import Table

ANY_NON_FINITE = -math.inf  # As the bound of a value that is not finite: NaN and both infinities will do.
OR_NAN = -1.0  # As the bound of an infinite value: NaN will do too.


class Estimate(NamedTuple):
    """Values before they are rounded to an output's type, and how far a correct kernel may be from them."""

    reference: Array
    bound: Array
    undefined: Array | None = None  # True where any value will do.


class Cast(NamedTuple):
    """How a correct kernel may turn its result into an output's type."""

    format: Format
    may_flush: bool = False
    may_truncate: bool = False  # It may round towards zero.
    saturate: bool = False
    any_non_finite: bool = False  # NaN and both infinities will do wherever one of them is due.
    may_keep_inf: bool = False  # It may saturate only finite values. Inf then stays, or is NaN in a type without it.


@dataclass(eq=False)
class Intervals:
    """A table of right answers. A value is wrong where `key - start > limit`, in wrapping signed arithmetic."""

    format: Format
    reference: Array
    start: Table
    limit: Table
    excludes_zero: Array  # Bytes: 1 where a finite answer rules out zero, and with it its own negation.

    @property
    def nbytes(self) -> int:
        return int(self.reference.nbytes + self.excludes_zero.nbytes) + 2 * self.start.nbytes

    @functools.cached_property
    def low(self) -> Floats:
        """The least allowed values, or NaN where a NaN is due. Only for tables on the host."""
        return self._end(self.start.bits ^ _top_bit(self.format), -np.inf)

    @functools.cached_property
    def high(self) -> Floats:
        return self._end(self.start.bits + self.limit.bits, np.inf)

    def _end(self, keys: Bits, unbounded: float) -> Floats:
        top_bit = _top_bit(self.format)
        if self.format.is_integer:
            bits = keys
        elif self.format.specials is Specials.FNUZ:
            bits = np.where((keys < 0) & (keys != top_bit), -keys ^ top_bit, keys)
        else:
            bits = np.where(keys < 0, keys ^ ~top_bit, keys)
        values = self.format.decode(bits)
        return np.where(self.limit.bits == ~top_bit, unbounded, np.where(values == 0, 0.0, values))


def sort_keys(xp: Math, bits: Array, fmt: Format) -> Array:
    """Integers that sort as the values do. The same steps stand in `devices/fused/tasks.cu`."""
    if fmt.is_integer:
        return bits
    top_bit, sign = _top_bit(fmt), bits >> (8 * fmt.itemsize - 1)
    keys = bits ^ (sign & ~top_bit)
    if fmt.specials is Specials.FNUZ:  # Its NaN would lie between the signs, inside every interval around zero.
        return xp.where(bits == top_bit, bits, keys - sign)
    return keys


def allow(xp: Arrays, estimate: Estimate, cast: Cast, shape: tuple[int, int] | None = None) -> Intervals:
    """Allow `reference ± bound`, with each end cast to the output's type, as a matrix of the given shape."""
    tables = _intervals(xp, estimate, cast=cast)
    if shape is not None and tables[0].shape != shape:
        tables = tuple([table.reshape(shape) for table in tables])
    reference, start, limit, excludes_zero = tables
    return Intervals(cast.format, reference, Table(start), Table(limit), excludes_zero)


@elementwise
def _intervals(xp: Math, estimate: Estimate, *, cast: Cast) -> tuple[Array, ...]:
    reference, undefined, fmt = estimate.reference, estimate.undefined, cast.format
    is_finite = xp.isfinite(reference)
    bound = xp.where(is_finite, estimate.bound, 0.0)
    low, high = reference - bound, reference + bound
    if cast.saturate:
        reference, low, high = (xp.clip(value, -fmt.largest, fmt.largest) for value in (reference, low, high))
    if cast.may_flush:
        low = xp.where((low > 0) & (low < fmt.smallest_normal), 0.0, low)
        high = xp.where((high < 0) & (high > -fmt.smallest_normal), 0.0, high)
    first, last = (sort_keys(xp, xp.encode(end, fmt), fmt) for end in (low, high))
    if cast.may_truncate:
        first = xp.where((low > 0) & xp.isfinite(low) & ~(xp.round(low, fmt) <= low), first - 1, first)
        last = xp.where((high < 0) & xp.isfinite(high) & ~(xp.round(high, fmt) >= high), last + 1, last)

    negative_zero = 0
    if not fmt.is_integer:
        if fmt.specials is not Specials.FNUZ:  # Either zero will do.
            negative_zero = -1
            first, last = xp.where(first == 0, -1, first), xp.where(last == -1, 0, last)
        least, most = _extreme_keys(fmt)
        first_is_nan, last_is_nan = ((key < least) | (key > most) for key in (first, last))
        is_nan = first_is_nan & last_is_nan
        # Where a format has no Inf, what overflows is NaN. An interval cannot hold both that and numbers.
        spans_all = is_nan & ~xp.isnan(reference) & ~(low * high > 0)
        unbounded = (first_is_nan ^ last_is_nan) | spans_all
        undefined = unbounded if undefined is None else undefined | unbounded
        if fmt.has_nan:
            first = xp.where(is_nan, _wrapped(most + 1, fmt), first)
            last = xp.where(is_nan, _wrapped(least - 1, fmt), last)
        if cast.saturate and cast.may_keep_inf:  # The keys of Inf, or else those of NaN, follow the largest number's.
            above, below = (most, least) if fmt.has_inf else (_wrapped(least - 1, fmt), _wrapped(most + 1, fmt))
            last = xp.where(estimate.reference == math.inf, above, last)
            first = xp.where(estimate.reference == -math.inf, below, first)
        if fmt.has_nan:  # The keys of NaN lie between those of Inf and those of -Inf.
            or_nan = estimate.bound == OR_NAN
            last = xp.where(or_nan & (estimate.reference == math.inf), _wrapped(least - 1, fmt), last)
            first = xp.where(or_nan & (estimate.reference == -math.inf), _wrapped(most + 1, fmt), first)
        if fmt.has_inf:
            is_loose = ~is_finite if cast.any_non_finite else ~is_finite & (estimate.bound == ANY_NON_FINITE)
            first, last = xp.where(is_loose, most, first), xp.where(is_loose, least, last)

    in_range = abs(reference) <= (math.inf if fmt.is_integer else fmt.largest)
    excludes_zero, width = ((first > 0) | (last < negative_zero)) & in_range, last - first
    if undefined is not None:
        excludes_zero, width = excludes_zero & ~undefined, xp.where(undefined, -1, width)
    # Flipping the top bit of both sides turns an unsigned comparison into a signed one, which torch has.
    start, limit = (xp.narrow(key ^ _top_bit(fmt), fmt.itemsize) for key in (first, width))
    return reference, start, limit, xp.narrow(excludes_zero, 1)


def _top_bit(fmt: Format) -> int:
    return -(1 << (8 * fmt.itemsize - 1))


def _wrapped(key: int, fmt: Format) -> int:
    return (key - _top_bit(fmt)) % (1 << 8 * fmt.itemsize) + _top_bit(fmt)


@functools.cache
def _extreme_keys(fmt: Format) -> tuple[int, int]:
    """The least and the largest key that is not a NaN's."""
    most = int(fmt.encode([math.inf if fmt.has_inf else fmt.largest])[0])
    return (-most if fmt.specials is Specials.FNUZ else -most - 1), most

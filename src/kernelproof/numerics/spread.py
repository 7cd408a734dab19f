"""Judge the errors of many values together. docs/explanation/bounds.md derives the tests.

A bound must hold for the unluckiest value, so it is wide. A mean over thousands of values strays far less, and shows a
truncating cast, a narrow accumulator or a small factor that leaves every single value within its bound.
"""

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from kernelproof.numerics.arrays import Array, Arrays, Indexes, Lookup, Math, elementwise
from kernelproof.numerics.formats import Format
from kernelproof.numerics.gather import GatherView
from kernelproof.numerics.intervals import Cast, Estimate
from kernelproof.numerics.rounding import exponent_of, power_of_two

_MARGIN = 4.0  # Over what a correct kernel shows.
_SIGMAS = 4.0  # How far the mean of a correct kernel strays, once in 30,000 times.
_MOST_DEVIATIONS = 24.0  # That one value adds to the root mean square. Outliers are for its own bound to judge.
_MOST_VALUES = 1 << 15  # Of a larger table, only every few rows and columns are judged.
_MOST_SEARCHED = 1 << 18  # Entries of a map, in which the first copy of each code is looked for.


class Spread(NamedTuple):
    """What a correct kernel's error is made of, before its cast to the output's type, which is allowed for already.

    The first three fields are in the units of the values. Each is a number, or a table with the axes of the estimate.

    Attributes:
        random: The standard deviation of the part that has a mean of zero, and is independent from value to value.
            Give that of the least accurate correct design, with no margin: the tests add a factor of four. One rounding
            of x to a type with the roundoff u has a deviation of about 0.43·u·|x|, and at most 0.58·u·|x|.
        one_sided: The most that may have the same sign in any number of values: the drift of matrix units that
            truncate, the error of a constant or of an approximate `exp`, an intermediate rounding of clustered values,
            or underflow. It is taken as it is, so include the margin, unless it is a worst case. A fault that is
            smaller than this stays unseen. A truncating cast costs 0.7·u·|x|. With `random` at 0.45·u·|x|, it shows in
            1,000 values if this is 0.1·u·|x|, in 6,000 at 0.3·u·|x|, and never at 0.5·u·|x|.
        shared: The standard deviation of a part that has a mean of zero, but is the same draw for a group of values, as
            the error of a softmax's denominator is for its row. Groups are independent of each other.
        sharers: The number of the table's values in the largest such group.
        copies: How often the table itself may hold one and the same computation, or its negation. The copies that index
            maps make do not count, since only one of them is read.
    """

    random: Array
    one_sided: Array
    shared: Array = 0.0
    sharers: float = 1.0
    copies: float = 1.0

    def rearranged(self, rearrange: Callable[[Array], Array]) -> "Spread":
        """Apply a function to each table, and leave numbers as they are."""
        return Spread(*[float(part) if isinstance(part, int | float) else rearrange(part) for part in self])

    def for_both_signs(self, xp: Arrays, axis: int) -> "Spread":
        """The spread of a table that is followed by its negation. Its tables must have that axis in full."""
        return self.rearranged(lambda table: xp.concat([table, table], axis))._replace(copies=2.0 * self.copies)


class TrendKind(enum.Enum):
    """How the values are wrong together."""

    SCALE = enum.auto()  # They are too large, or too small, in magnitude.
    OFFSET = enum.auto()  # They are too high, or too low.
    SCATTER = enum.auto()  # They lie too far from the reference, to both sides.


class Trend(NamedTuple):
    """The test that some values came closest to failing, or failed by most."""

    kind: TrendKind
    size: float  # The slope minus one; the mean error; or the root mean square error, in deviations.
    severity: float  # As a share of what is allowed. Above 1 it is a failure, and a correct kernel stays below 1/4.
    values: int  # How many were judged.
    root_mean_square: float = 0.0  # Of the errors, each times its weight.


class _Sums(NamedTuple):
    """What is added up over the values. Errors count from the edge of what may be one-sided, and are scaled."""

    above: Array
    below: Array
    outward: Array  # Away from zero.
    inward: Array
    steeper: Array  # Outward, weighted by the size of the reference.
    flatter: Array
    variance: Array  # Of each of the first four.
    slope_variance: Array
    squares: Array
    values: Array


class _Fit(NamedTuple):
    """The sums from which least squares give the size of a fault."""

    slope_error: Array
    slope_weight: Array
    offset_error: Array
    squared_error: Array
    offset_weight: Array


class Picks(NamedTuple):
    """Which of a table's codes along one axis are judged, and where the output holds them."""

    codes: slice
    places: Array | None  # -1 for a code that does not occur. None: each code lies at its own index.


@dataclass(frozen=True, slots=True)
class JointAnswer:
    """The tests of one output's distinct values. Each cell of its table is judged by the first copy of it."""

    xp: Arrays
    cast: Cast
    estimate: Estimate  # Like the spread, for the picked rows and columns alone.
    spread: Spread
    rows: Picks
    columns: Picks

    @classmethod
    def of(cls, xp: Arrays, cast: Cast, estimate: Estimate, spread: Spread, view: GatherView[Any]) -> "JointAnswer":
        """The tables are matrices, and the view expands them to a box that begins at the output's origin."""
        height, width = estimate.reference.shape
        most_columns = max(math.isqrt(_MOST_VALUES), _MOST_VALUES // height)
        columns = _pick(xp, view.columns, min(width, view.shape[2]) if view.columns is None else width, most_columns)
        most_rows = _MOST_VALUES // len(range(width)[columns.codes])
        rows = _pick(xp, view.rows, min(height, view.shape[1]) if view.rows is None else height, most_rows)

        def picked(table: Array) -> Array:
            return table[rows.codes, columns.codes]

        estimate = Estimate(*[None if part is None else picked(part) for part in estimate])
        return cls(xp, cast, estimate, spread.rearranged(picked), rows, columns)

    def select(self, bits: Array, upload: Callable[[Array], Array]) -> Array:
        """The judged values of an output. `upload` brings an index to where the output lies."""
        rows, columns = self.rows, self.columns
        if rows.places is None:
            if columns.places is None:
                return bits[0, rows.codes, columns.codes]
            return bits[0, rows.codes][:, upload(columns.places)]
        if columns.places is None:
            return bits[0, :, columns.codes][upload(rows.places)]
        return bits[0][upload(rows.places)[:, None], upload(columns.places)]

    def flag(self, selected: Array) -> Array:
        """One byte, as a batch of matrices, which is 1 if the selected values fail. It does not wait for a GPU."""
        return self._severities(self._sums(selected, fits=False))[1].reshape(1, 1, 1)

    def trend(self, selected: Array) -> Trend:
        """Measure the selected values, which waits for a GPU."""
        totals = self._sums(selected, fits=True)
        scale, offset, scatter = self.xp.to_numpy(self._severities(totals)[0]).ravel().tolist()
        numbers, first_of_fit = self.xp.to_numpy(totals).ravel().tolist(), len(_Sums._fields)
        sums, fit = _Sums(*numbers[:first_of_fit]), _Fit(*numbers[first_of_fit:])
        count = int(sums.values)
        if not count:
            return Trend(TrendKind.SCATTER, 0.0, 0.0, 0)
        # Where all values have one sign, a factor and an offset look much alike, and a factor is the likelier.
        if offset > max(1.25 * scale, scatter) or offset > 1 >= max(scale, scatter):
            kind, size = TrendKind.OFFSET, fit.offset_error / fit.offset_weight
        elif scale > scatter:
            kind, size = TrendKind.SCALE, fit.slope_error / fit.slope_weight
        else:
            kind, size = TrendKind.SCATTER, math.sqrt(sums.squares / count)
        return Trend(kind, size, max(scale, offset, scatter), count, math.sqrt(fit.squared_error / count))

    def weights(self) -> Array:
        """The inverse of each judged value's scale of error, or zero if it takes no part."""
        right = self.xp.encode(self.estimate.reference, self.cast.format)
        return self._terms(right, fits=True)[-1]

    def _sums(self, selected: Array, *, fits: bool) -> Array:
        return self.xp.sum(self._terms(selected, fits=fits), (1, 2))

    def _terms(self, selected: Array, *, fits: bool) -> Array:
        row_places = None if self.rows.places is None else self.rows.places[:, None]
        places, fmt, truncates = (row_places, self.columns.places), self.cast.format, self.cast.may_truncate
        return _terms(self.xp, selected, self.estimate, self.spread, places, fmt=fmt, truncates=truncates, fits=fits)

    def _severities(self, totals: Array) -> tuple[Array, Array]:
        return _severities(self.xp, Lookup(totals), Indexes(1))


def _pick(xp: Arrays, index_map: Array | None, codes: int, most: int) -> Picks:
    picked = slice(0, codes, -(-codes // most))
    if index_map is None:
        return Picks(picked, None)
    return Picks(picked, xp.first_places(index_map[0, :_MOST_SEARCHED], codes)[picked])


def spacing(xp: Math, size: Array, fmt: Format) -> Array:
    """The distance between a format's numbers around a size, which must be finite."""
    return power_of_two(xp, exponent_of(xp, xp.maximum(size, fmt.smallest_normal))) * (2 * fmt.roundoff)


@elementwise
def _terms(
    xp: Math,
    bits: Array,
    estimate: Estimate,
    spread: Spread,
    places: tuple[Array | None, Array | None],
    *,
    fmt: Format,
    truncates: bool,
    fits: bool,
) -> Array:
    """One value's part of each of `_Sums`, and with `fits` of `_Fit`."""
    got, reference = xp.decode(bits, fmt), estimate.reference
    size, is_positive = abs(reference), reference > 0
    reach = size + spread.one_sided + 2 * (spread.random + spread.shared)
    # Comparisons are false for NaN, which leaves it out too.
    counts = (size >= fmt.smallest_normal) & (reach + estimate.bound < fmt.largest) & xp.isfinite(got)
    if estimate.undefined is not None:
        counts = counts & ~estimate.undefined
    for place in places:
        if place is not None:
            counts = counts & (place >= 0)

    # Squares are taken in units of the last place, where they neither overflow nor vanish.
    ulp = spacing(xp, xp.where(counts, reach, 1.0), fmt)
    random, shared, one_sided = spread.random / ulp, spread.shared / ulp, spread.one_sided / ulp
    deviation = xp.sqrt(random * random + shared * shared)
    squared_scale = deviation * deviation + one_sided * one_sided + 1 / 12
    scale = ulp * xp.sqrt(squared_scale)
    variance = spread.copies * (random * random + spread.sharers * shared * shared + 1 / 12) / squared_scale

    # The mean of a rounded value lies between the value and its rounding, whether or not values cluster.
    high, low = reference + spread.one_sided, reference - spread.one_sided
    if truncates:
        high, low = xp.where(is_positive, high, high + ulp / 2), xp.where(is_positive, low - ulp / 2, low)
    nudge = ulp * xp.minimum(6 * deviation, 1 / 16)  # Values this near a tie may all fall to its other side.
    above = (got - xp.maximum(high, xp.round(high + nudge, fmt))) / scale
    below = (xp.minimum(low, xp.round(low - nudge, fmt)) - got) / scale
    outward, inward = xp.where(is_positive, above, below), xp.where(is_positive, below, above)

    # Whatever the cast cannot account for was there before it.
    before_cast = xp.maximum(got - high, low - got) - spacing(xp, xp.where(counts, abs(got), 1.0), fmt) / 2
    scatter = xp.clip(before_cast / (ulp * (deviation + 1 / 16)), 0.0, _MOST_DEVIATIONS)

    weight = size / scale
    terms = list(
        _Sums(
            above=above,
            below=below,
            outward=outward,
            inward=inward,
            steeper=weight * outward,
            flatter=weight * inward,
            variance=variance,
            slope_variance=weight * weight * variance,
            squares=scatter * scatter,
            values=1.0,
        )
    )
    if fits:
        error = (got - reference) / scale
        terms += _Fit(error * reference / scale, weight * weight, error, error * error, 1 / scale)
    return [xp.where(counts, term, 0.0) for term in terms]


@elementwise
def _severities(xp: Math, totals: Lookup, zero: Array) -> tuple[Array, Array]:
    """The share of its allowance that each `TrendKind` takes, and whether any takes more than all."""
    sums = _Sums(*[xp.look_up(totals, zero + number) for number in range(len(_Sums._fields))])
    count = xp.maximum(sums.values, 1.0)

    def share(one_way: Array, other_way: Array, variance: Array) -> Array:
        return xp.where(variance > 0, xp.maximum(one_way, other_way) / (_MARGIN * _SIGMAS * xp.sqrt(variance)), 0.0)

    scale = xp.maximum(
        share(sums.outward, sums.inward, sums.variance), share(sums.steeper, sums.flatter, sums.slope_variance)
    )
    offset = share(sums.above, sums.below, sums.variance)
    # The mean of the variances, if above 1, is how many values count as one.
    stray = 3 * xp.sqrt(xp.maximum(sums.variance / count, 1.0) / count)
    scatter = xp.sqrt(sums.squares / count) / (_MARGIN * (1 + stray))
    return [scale, offset, scatter], xp.narrow((scale > 1) | (offset > 1) | (scatter > 1), 1)

"""The calls of a norm's check. Whole statistics are the codes, at their full length."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from kernelproof.numerics.arrays import Array, Arrays, Indexes
from kernelproof.numerics.formats import F16
from kernelproof.numerics.index_maps import nested_map
from kernelproof.numerics.intervals import Estimate
from kernelproof.ops.base import GRAD, Pass
from kernelproof.ops.cancelling import signed_for_a_sum
from kernelproof.ops.extreme import extreme_samples
from kernelproof.ops.norm import range_ends, values
from kernelproof.ops.norm.dominant import CHUNK, Pattern, Segments
from kernelproof.ops.norm.problem import Norm
from kernelproof.ops.norm.reference import Normalised, Statistics
from kernelproof.ops.sample import (
    NAN_IN_GRADIENTS,
    LeftOut,
    Sample,
    Sampling,
    for_both_signs,
    rearranged,
    usual_samples,
    with_negation,
)

_BUDGET = 1 << 17  # Elements of the small problem, unless the fewest codes have more.
_FEWEST_CODES, _MOST_CODES = 3, 64
_ANY_SIGN = -1.0
_LONGEST_UNBALANCED = 256  # Up to this n, sigma's worst error of u·n/4 is within the usual 4·u·sqrt(n + 16).
LARGE_MEAN, ODD_SCALES = "a large mean", "constant, tiny and large values"
NAN, INF, NAN_AND_INF = "NaN", "Inf", "NaN and Inf"
ALL_AT_ONCE = f"{ODD_SCALES}, {NAN_AND_INF}"
FOLLOWING, DOMINANT = "a gradient that follows the output", "a few dominant elements"
_FEWEST_CODES_FOR_ALL = 32  # Statistics. With so many, one call has room for all these kinds.
# The codes that hold a NaN and an Inf.
_NON_FINITE = {NAN: (0, values.NOWHERE), INF: (values.NOWHERE, 0), NAN_AND_INF: (0, 1), ALL_AT_ONCE: (0, 1)}
# The mean of x and its least distance from that, before both are multiplied by a power of two.
_AT_RANGE_ENDS = {
    range_ends.HUGE_SQUARES: (0.0, 1.0),
    range_ends.TINY_SQUARES: (0.0, 1.0),
    range_ends.HUGE_MEAN: (1.5, 0.25),
}


class _Plan(NamedTuple):
    """What all calls of a check have in common."""

    row_codes: int
    group_codes: int
    segments: Segments

    @classmethod
    def of(cls, problem: Norm, sampling: Sampling) -> "_Plan":
        shape = problem.shape
        rows, groups = shape.rows, shape.groups
        if not sampling.full:
            most = min(max(_BUDGET // shape.per_statistic, _FEWEST_CODES), _MOST_CODES)
            groups = min(groups, most if rows == 1 else max(_FEWEST_CODES, math.isqrt(most)))
            rows = min(rows, max(_FEWEST_CODES, most // groups))
        return cls(rows, groups, Segments.of(problem, rows * groups))

    @property
    def statistics(self) -> int:
        return self.row_codes * self.group_codes


def samples(problem: Norm, xp: Arrays, sampling: Sampling) -> Iterator[Sample | LeftOut]:
    shape, plan = problem.shape, _Plan.of(problem, sampling)
    has_few_statistics = shape.rows * shape.groups < 3  # Then the kinds that share a call take turns.
    distributions = [LARGE_MEAN, ODD_SCALES]
    if has_few_statistics:
        distributions += [ODD_SCALES, ODD_SCALES]
    if problem.backward:
        yield NAN_IN_GRADIENTS
        yield LeftOut(INF, NAN_IN_GRADIENTS.reason)
    elif plan.statistics >= _FEWEST_CODES_FOR_ALL:
        distributions = [LARGE_MEAN, ALL_AT_ONCE]
    else:
        distributions += [NAN, INF] if has_few_statistics else [NAN_AND_INF]
    if "x" in problem.differentiated and not shape.given_statistics:
        distributions.append(FOLLOWING)
    if plan.segments.shortest_chunk > CHUNK:
        what = f"data on which any {CHUNK} lost terms show"
        yield LeftOut(
            what, f"that takes too many calls; a loss of {plan.segments.shortest_chunk:,} terms in a row does show"
        )
    build = functools.partial(_build, problem, plan)
    yield from usual_samples(
        problem,
        xp,
        sampling,
        distributions + [DOMINANT] * plan.segments.calls,
        build,
        expanded=[(shape.rows, plan.row_codes), (shape.groups, plan.group_codes)],
        # A group has few parameters, and there are few whole means.
        exact_codes_differ=shape.groups == 1 and shape.per_statistic > CHUNK and not _needs_whole_means(problem),
        special_codes_differ=[DOMINANT],
    )
    yield from extreme_samples(problem, xp, sampling, range_ends.extreme_calls(problem), build)


def _needs_whole_means(problem: Norm) -> bool:
    """Whether the exact pass would otherwise have a long sum of a few fractions, whose roundings do not cancel."""
    shape = problem.shape
    return problem.centred and not shape.given_statistics and shape.per_statistic > _LONGEST_UNBALANCED


def _build(problem: Norm, plan: _Plan, sample: Sample) -> None:
    _SmallNorm(problem, plan, sample).build()


class _SmallNorm:
    """Draws and solves one call. Its tables are [row, group, channel, position]."""

    def __init__(self, problem: Norm, plan: _Plan, sample: Sample) -> None:
        self._problem, self._plan, self._sample, self._xp = problem, plan, sample, sample.xp
        shape = self._shape = problem.shape
        self._distribution = sample.call.distribution
        self._groups = sample.index_map("group", shape.groups, plan.group_codes)
        self._rows = sample.index_map("row", shape.rows, plan.row_codes)
        self._table_shape = (plan.row_codes, plan.group_codes, shape.channels, math.prod(shape.positions))
        self._channels = None
        if shape.groups > 1:
            self._channels = nested_map(self._xp, self._groups.map, Indexes(shape.channels), shape.channels)
        # Of parameters and the gradient, and so of every result.
        is_large = self._distribution in (ODD_SCALES, ALL_AT_ONCE) and F16 not in (problem.dtype, problem.params)
        self._scale = values.BEYOND_F16 if is_large else 1.0

    def build(self) -> None:
        problem, shape = self._problem, self._shape
        x = self._draw_x().reshape(self._table_shape)
        self._sample.input("x", self._as_x(x), **self._maps(self._rows.map))
        # A dominant element of the gradient must not meet a weight that is near zero, or that changes its sign.
        least_weight = 1.0 if self._distribution == DOMINANT else _ANY_SIGN
        weight = (
            self._set_parameter("weight", self._draw_parameter(self._scale, least_weight)) if problem.weight else 1.0
        )
        bias = self._set_parameter("bias", self._draw_parameter(self._scale)) if problem.bias else 0.0
        running = self._running_statistics() if shape.given_statistics or shape.momentum is not None else None
        eps = range_ends.eps_beside(problem, self._distribution)
        given = running if shape.given_statistics else None
        normalised = Normalised(self._xp, problem, x, given, eps, has_few_values=self._sample.call.kind is Pass.EXACT)
        if problem.backward:
            self._build_backward(normalised, weight)
            return
        output = normalised.output(weight, bias, has_inf=self._distribution in (INF, NAN_AND_INF, ALL_AT_ONCE))
        self._sample.expect("out", rearranged(output, self._as_x), **self._maps(self._rows.map))
        if running is not None and shape.momentum is not None:
            for name, estimate in normalised.running(running, shape.momentum).items():
                self._expect_parameter(name, estimate)

    def _build_backward(self, normalised: Normalised, weight: Array) -> None:
        problem, sample, xp, shape = self._problem, self._sample, self._xp, self._shape
        signed = signed_for_a_sum(sample, self._rows, cancelling=sample.call.kind is Pass.EXACT)
        grad = self._draw_gradient(normalised, weight)
        sample.input(GRAD, self._as_x(with_negation(xp, grad, 0)), **self._maps(signed.entries))
        copies, is_whole = xp.bincount(self._rows.map, None, self._rows.codes), sample.call.kind is Pass.EXACT
        for name in problem.differentiated:
            if name == "x":
                dx = for_both_signs(xp, normalised.input_gradient(grad, weight), 0)
                sample.expect("dx", rearranged(dx, self._as_x), **self._maps(signed.entries))
                continue
            gradient = normalised.parameter_gradient(
                grad, signed.net, copies, shape.rows, of_weight=name == "weight", whole_numbers=is_whole
            )
            self._expect_parameter(f"d{name}", gradient)

    def _draw_x(self) -> Array:
        xp, call, fmt, grid = self._xp, self._sample.call, self._problem.dtype, self._new_grid()
        if call.kind is Pass.EXACT:
            return values.whole_x(xp, grid, self._shape.per_statistic, is_balanced=_needs_whole_means(self._problem))
        if call.distribution == LARGE_MEAN:
            return values.x_with_large_means(xp, grid, fmt=fmt)
        if call.distribution == DOMINANT:
            return values.x_with_dominant_elements(xp, grid, self._pattern, fmt=fmt)
        if call.distribution in _AT_RANGE_ENDS:
            factor = fmt.smallest_normal if call.distribution == range_ends.TINY_SQUARES else 1.0
            return values.x_near_one(xp, grid, *_AT_RANGE_ENDS[call.distribution], factor, fmt=fmt)
        holders = _NON_FINITE.get(call.distribution, (values.NOWHERE, values.NOWHERE))
        non_finite = values.NonFinite(*holders, self._shape.per_statistic)
        if call.distribution in (ODD_SCALES, ALL_AT_ONCE):
            return values.x_with_odd_scales(xp, grid, call.number, non_finite, fmt=fmt)
        if call.distribution in _NON_FINITE:
            return values.non_finite_x(xp, grid, non_finite, fmt=fmt)
        return values.ordinary_x(xp, grid, fmt=fmt)

    def _draw_gradient(self, normalised: Normalised, weight: Array) -> Array:
        problem, xp, shape = self._problem, self._xp, self._shape
        room = min(problem.dtype.largest, problem.params.largest) / 8  # For the sums in the parameters' gradients.
        if self._distribution == DOMINANT:
            strength = min(max(room / (4 * math.sqrt(shape.rows) * shape.per_statistic), F16.smallest_normal), 1.0)
            grad = values.gradient_with_dominant_elements(
                xp, self._new_grid(), self._pattern, strength, fmt=problem.dtype
            )
            return grad.reshape(self._table_shape)
        grad = self._sample.draw(self._table_shape, problem.dtype)
        if self._distribution == FOLLOWING:
            # With a random gradient, the terms for the mean and the variance shrink with the root of the count.
            strength = min(1.0, room / max(shape.rows * math.prod(shape.positions), 1))
            output = normalised.normalised.reference
            return values.following_gradient(xp, grad, output, weight, strength, fmt=problem.dtype)
        return grad if self._scale == 1 else grad * self._scale

    def _new_grid(self) -> values.Grid:
        keys = self._sample.next_key(), self._sample.next_key()
        return values.Grid(*keys, Indexes(self._plan.statistics, -2), Indexes(self._shape.per_statistic))

    @functools.cached_property
    def _pattern(self) -> Pattern:
        # These calls have consecutive numbers, and segments wrap around.
        first_segment = self._sample.call.number * self._plan.statistics
        return Pattern.of(self._problem, self._plan.segments, first_segment, self._sample.next_key())

    def _running_statistics(self) -> Statistics:
        if self._distribution in (
            range_ends.HUGE_SQUARES,
            range_ends.HUGE_MEAN,
        ):  # Multiplied, they must stay in range.
            mean, variance = self._draw_parameter(0.25), self._draw_parameter(1.0, 1.0)
            return Statistics(self._set_parameter("running_mean", mean), self._set_parameter("running_var", variance))
        running = []
        for name, power, least in (("running_mean", 1, _ANY_SIGN), ("running_var", 2, 0.0)):
            table = self._draw_parameter(1.0, least)
            if self._scale != 1:
                channel, turn = Indexes(self._groups.codes), self._sample.call.number
                table = values.with_large_statistics(self._xp, table, channel, turn, self._scale**power)
            running.append(self._set_parameter(name, table))
        return Statistics(*running)

    def _draw_parameter(self, scale: float, least: float = _ANY_SIGN) -> Array:
        sample, index = self._sample, Indexes(self._groups.codes * self._shape.channels)
        amplitude = 2 if sample.call.kind is Pass.EXACT else None
        return values.parameters(self._xp, sample.next_key(), index, amplitude, scale, least, fmt=self._problem.params)

    def _set_parameter(self, name: str, table: Array) -> Array:
        """Make a table an input, and give it the axes of x."""
        self._sample.input(name, table, c=self._channels)
        return table.reshape(1, self._groups.codes, self._shape.channels, 1)

    def _expect_parameter(self, name: str, estimate: Estimate) -> None:
        self._sample.expect(name, rearranged(estimate, lambda table: table.reshape(-1)), c=self._channels)

    def _as_x(self, table: Array) -> Array:
        shape = self._shape
        table = table.reshape(len(table), self._groups.codes * shape.channels, *shape.positions)
        return table[0].swapaxes(0, 1) if shape.batch_in_positions else table

    def _maps(self, rows: Array) -> dict[str, Array | None]:
        row_axis, channel_axis, *_ = self._problem.operands["x"].axes
        return {row_axis: None if self._shape.batch_in_positions else rows, channel_axis: self._channels}

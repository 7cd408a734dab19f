"""A norm in fp64, and how far a correct kernel may be from it. docs/explanation/bounds.md explains the terms."""

import functools
import math
from typing import NamedTuple

from kernelproof.numerics.arrays import Array, Arrays, Math, elementwise
from kernelproof.numerics.bounds import MOST_SPLITS, Summation, plain_sum_error
from kernelproof.numerics.dot_products import default_accumulator
from kernelproof.numerics.formats import F64
from kernelproof.numerics.intervals import ANY_NON_FINITE, Estimate
from kernelproof.ops.norm.problem import RUNNING, Norm

_MOST_ERROR_OF_WHOLE_SUM = 2.0**-4
_STATISTIC = (2, 3)  # The axes of x[row, group, channel, position] that a statistic is over.


class Statistics(NamedTuple):
    """A mean and a variance for each row and group."""

    mean: Array
    variance: Array


class _Sums(NamedTuple):
    """What x is normalised by. Statistics that are given are sums of one term."""

    values: Array
    squared_deviations: Array
    terms: Array
    eps: Array


class _Errors(NamedTuple):
    """The factors of a normalised value's error."""

    unit: Array  # The relative error of a statistic.
    of_mean: Array  # 1 if a mean is subtracted, and otherwise 0.
    rounding: Array  # Of statistics that pass through a narrow type.


def relative_error(problem: Norm) -> float:
    """About how far a correct kernel's large outputs may be off before their last rounding, as a share of them."""
    errors = _errors_of(problem)
    return float(errors.unit + errors.rounding + 4 * problem.partials.roundoff)


def _errors_of(problem: Norm, *, has_few_values: bool = False) -> _Errors:
    working, shape = default_accumulator(problem.partials), problem.shape
    terms = 0 if shape.given_statistics else shape.per_statistic
    unit = 4 * working.roundoff * math.sqrt(16 + terms)
    if has_few_values and working is F64:
        # Equal terms round the same way each time that they are added, so sigma's error may reach its worst case.
        unit += working.roundoff * terms / 4
    return _Errors(unit, float(problem.centred), 0.0 if problem.partials is working else 3 * problem.partials.roundoff)


class Normalised:
    """The values (x - mean) / sigma, with their error, and all that follows from them."""

    def __init__(
        self, xp: Arrays, problem: Norm, x: Array, given: Statistics | None, eps: float, *, has_few_values: bool
    ) -> None:
        self._xp, self._x, self._centred, self._is_given = xp, x, problem.centred, given is not None
        self._working, self._partials = default_accumulator(problem.partials), problem.partials
        self._count = float(problem.shape.per_statistic)
        self._errors = _errors_of(problem, has_few_values=has_few_values)
        self._unit = self._errors.unit
        if given is None:
            total = xp.sum(x, _STATISTIC) if problem.centred else 0.0
            squares = xp.sum(_squared_deviation(xp, x, total, self._count), _STATISTIC)
            self._sums = _Sums(total, squares, self._count, eps)
        else:
            self._sums = _Sums(given.mean, given.variance, 1.0, eps)

    @functools.cached_property
    def normalised(self) -> Estimate:
        return _normalised(self._xp, self._x, self._sums, self._errors)

    @functools.cached_property
    def _sigma(self) -> Array:
        return self._xp.sqrt(self._sums.squared_deviations / self._sums.terms + self._sums.eps)

    def output(self, weight: Array, bias: Array, *, has_inf: bool) -> Estimate:
        arguments = self._x, self._sums, self._errors, weight, bias, self._partials.roundoff
        return _output(self._xp, *arguments, sums_hold_inf=has_inf and not self._is_given)

    def running(self, before: Statistics, momentum: float) -> dict[str, Estimate]:
        """The running statistics after this batch. The variance that they take is the unbiased one."""
        mean, variance = self._sums.values / self._count, self._sums.squared_deviations / (self._count - 1)
        size, unit = abs(mean) + self._sigma, self._unit + 3 * self._partials.roundoff
        has_inf = abs(mean) == math.inf  # A running mean turns that into NaN, and a clamp turns the variance into 0.
        return {
            name: Estimate(
                (1 - momentum) * old + momentum * new,
                unit * (abs(momentum) * scale + (1 + abs(momentum)) * abs(old)),
                has_inf,
            )
            for name, old, new, scale in zip(
                RUNNING, before, (mean, variance), (size, 4 * size * self._sigma), strict=True
            )
        }

    def input_gradient(self, grad: Array, weight: Array) -> Estimate:
        """dx is the weighted gradient, less its mean and its part along the normalised values, over sigma."""
        (value, error, _), sigma, mean_of = self.normalised, self._sigma, self._mean_of
        weighted, unit = grad * weight, self._unit + 3 * self._partials.roundoff
        if self._is_given:
            return Estimate(weighted / sigma, unit * abs(weighted) / sigma)
        along = mean_of(weighted * value)
        gradient = (weighted - (mean_of(weighted) if self._centred else 0.0) - value * along) / sigma
        size = self._xp.sqrt(mean_of(weighted * weighted))
        bound = (
            error * (abs(along) + size) + abs(value) * mean_of(abs(weighted) * error) + unit * (abs(weighted) + size)
        )
        return Estimate(gradient, bound / sigma + abs(gradient) * mean_of(error))

    def parameter_gradient(
        self, grad: Array, net: Array, copies: Array, rows: int, *, of_weight: bool, whole_numbers: bool
    ) -> Estimate:
        """Each code of a row is there `copies` times among the `rows`, with signs that add up to `net`."""
        xp, working, partials = self._xp, self._working, self._partials
        terms, steps = grad * self.normalised.reference if of_weight else grad, rows * grad.shape[3]

        def over_rows(weights: Array, values: Array) -> Array:
            return xp.sum(weights[:, None, None, None] * xp.sum(values, 3), 0)

        total = over_rows(net, terms)
        sums = total, xp.sqrt(over_rows(copies, terms * terms)), over_rows(copies, abs(terms))
        bound = xp.zeros(total.shape)
        error = plain_sum_error(xp, Summation.of(working.roundoff, steps), *sums)
        if not of_weight and whole_numbers and 2 * steps < 2**working.precision:
            # The sum is exact, but a kernel may take a mean and multiply it back. One lost term still shows.
            error = xp.minimum(error, _MOST_ERROR_OF_WHOLE_SUM)
        bound += error
        if partials is not working:
            bound += plain_sum_error(xp, Summation.of(partials.roundoff / 4, min(steps, MOST_SPLITS)), *sums)
        if of_weight:
            errors = abs(grad) * self.normalised.bound
            bound += xp.minimum(4 * xp.sqrt(over_rows(net * net + copies, errors * errors)), over_rows(copies, errors))
            bound += 2 * (self._unit + 2 * partials.roundoff) * abs(total)
        return Estimate(total, bound)

    def _mean_of(self, values: Array) -> Array:
        return self._xp.sum(values, _STATISTIC) / self._count


@elementwise
def _squared_deviation(xp: Math, x: Array, total: Array, count: Array) -> Array:
    deviation = x - total / count
    return deviation * deviation


def _normalise(xp: Math, x: Array, sums: _Sums, errors: _Errors) -> Estimate:
    mean, sigma = sums.values / sums.terms, xp.sqrt(sums.squared_deviations / sums.terms + sums.eps)
    value, condition = (x - mean) / sigma, abs(mean) / sigma
    error = errors.unit * (condition * (1 + abs(value) / 4) + abs(value) + errors.of_mean)
    return Estimate(value, error + errors.rounding * (condition + abs(value)))


_normalised = elementwise(_normalise)


@elementwise
def _output(
    xp: Math,
    x: Array,
    sums: _Sums,
    errors: _Errors,
    weight: Array,
    bias: Array,
    roundoff: Array,
    *,
    sums_hold_inf: bool,
) -> Estimate:
    value, error, _ = _normalise(xp, x, sums, errors)
    scaled = value * weight
    output, bound = scaled + bias, error * abs(weight) + 4 * roundoff * (abs(scaled) + abs(bias))
    if not sums_hold_inf:
        return Estimate(output, bound)
    # An infinite mean leaves no output finite. Without a mean, the formula gives 0 beside an Inf, and Welford's NaN.
    bound = xp.where(abs(sums.values) == math.inf, ANY_NON_FINITE, bound)
    return Estimate(output, bound, (sums.squared_deviations == math.inf) & xp.isfinite(x))

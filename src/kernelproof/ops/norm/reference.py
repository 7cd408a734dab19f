"""A norm in fp64, and how far a correct kernel may be from it. docs/method.md explains the terms."""

import math
from typing import NamedTuple

from kernelproof.numerics.arrays import Array, Arrays, Math, elementwise
from kernelproof.numerics.bounds import MOST_SPLITS, Summation, plain_sum_error
from kernelproof.numerics.dot_products import default_accumulator
from kernelproof.numerics.intervals import Estimate
from kernelproof.ops.norm.problem import RUNNING, Norm

_STATISTIC = (2, 3)  # The axes of x[row, group, channel, position] that a statistic is over.


class Statistics(NamedTuple):
    """A mean and a variance for each row and group."""

    mean: Array
    variance: Array


class Normalised:
    """The values (x - mean) / sigma, with their error, and all that follows from them."""

    def __init__(self, xp: Arrays, problem: Norm, x: Array, given: Statistics | None) -> None:
        self._xp, self._centred, self._is_given = xp, problem.centred, given is not None
        self._working, self._partials = default_accumulator(problem.partials), problem.partials
        self._count = math.prod(x.shape[2:])
        if given is None:
            mean = self._mean_of(x) if problem.centred else 0.0
            given = Statistics(mean, self._mean_of(_squared_deviation(xp, x, mean)))
        self._statistics = given
        self._sigma = xp.sqrt(given.variance + problem.eps)
        # The relative error of a statistic.
        self._unit = 4 * self._working.roundoff * math.sqrt(16 + (0 if self._is_given else self._count))
        rounding = 0.0 if self._partials is self._working else 3 * self._partials.roundoff
        self.value, self._error = _normalise(
            xp, x, given.mean, self._sigma, self._unit, float(problem.centred), rounding
        )

    def output(self, weight: Array, bias: Array) -> Estimate:
        return _affine(self._xp, self.value, self._error, weight, bias, self._partials.roundoff)

    def running(self, before: Statistics, momentum: float) -> dict[str, Estimate]:
        """The running statistics after this batch. The variance that they take is the unbiased one."""
        (mean, variance), size = self._statistics, abs(self._statistics.mean) + self._sigma
        values = mean, variance * (self._count / (self._count - 1))
        sizes = size, 4 * size * self._sigma
        unit = self._unit + 3 * self._partials.roundoff
        return {
            name: Estimate(
                (1 - momentum) * old + momentum * new, unit * (abs(momentum) * scale + (1 + abs(momentum)) * abs(old))
            )
            for name, old, new, scale in zip(RUNNING, before, values, sizes, strict=True)
        }

    def input_gradient(self, grad: Array, weight: Array) -> Estimate:
        """dx is the weighted gradient, less its mean and its part along the normalised values, over sigma."""
        value, error, sigma, mean_of = self.value, self._error, self._sigma, self._mean_of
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
        terms, steps = grad * self.value if of_weight else grad, rows * grad.shape[3]

        def over_rows(weights: Array, values: Array) -> Array:
            return xp.sum(weights[:, None, None, None] * xp.sum(values, 3), 0)

        total = over_rows(net, terms)
        sums = total, xp.sqrt(over_rows(copies, terms * terms)), over_rows(copies, abs(terms))
        bound = xp.zeros(total.shape)
        if of_weight or not whole_numbers or 2 * steps >= 2**working.precision:
            bound += plain_sum_error(xp, Summation.of(working.roundoff, steps), *sums)
        if partials is not working:
            bound += plain_sum_error(xp, Summation.of(partials.roundoff / 4, min(steps, MOST_SPLITS)), *sums)
        if of_weight:
            errors = abs(grad) * self._error
            bound += xp.minimum(4 * xp.sqrt(over_rows(net * net + copies, errors * errors)), over_rows(copies, errors))
            bound += 2 * (self._unit + 2 * partials.roundoff) * abs(total)
        return Estimate(total, bound)

    def _mean_of(self, values: Array) -> Array:
        return self._xp.sum(values, _STATISTIC) / self._count


@elementwise
def _squared_deviation(xp: Math, x: Array, mean: Array) -> Array:
    return (x - mean) * (x - mean)


@elementwise
def _normalise(
    xp: Math, x: Array, mean: Array, sigma: Array, unit: Array, of_mean: Array, rounding: Array
) -> tuple[Array, Array]:
    value, condition = (x - mean) / sigma, abs(mean) / sigma
    error = unit * (condition * (1 + abs(value) / 4) + abs(value) + of_mean)
    return value, error + rounding * (condition + abs(value))


@elementwise
def _affine(xp: Math, value: Array, error: Array, weight: Array, bias: Array, roundoff: Array) -> Estimate:
    scaled = value * weight
    return Estimate(scaled + bias, error * abs(weight) + 4 * roundoff * (abs(scaled) + abs(bias)))

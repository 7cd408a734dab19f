"""A norm in fp64, and how far a correct kernel may be from it. docs/method.md explains the terms."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelproof.numerics.formats import F32, F64, Floats, Format
from kernelproof.numerics.intervals import summing_error

Bounded = tuple[Floats, Floats]
_OVER = (2, 3)  # The axes of x[r, g, c, s] that a statistic is over.


def _mean(values: Floats) -> Floats:
    return np.asarray(values.mean(_OVER, keepdims=True))


@dataclass(frozen=True, slots=True)
class Normalised:
    value: Floats
    error: Floats
    mean: Floats
    variance: Floats
    sigma: Floats
    unit: float  # The relative error of a statistic.
    working: Format
    partials: Format
    centred: bool
    given: bool  # The statistics are inputs.

    @classmethod
    def of(cls, x: Floats, eps: float, partials: Format, *, centred: bool, given: Bounded | None) -> "Normalised":
        working, count = F64 if partials is F64 else F32, math.prod(x.shape[2:])
        mean = given[0] if given else _mean(x) if centred else np.zeros((1, 1, 1, 1))
        variance = given[1] if given else _mean((x - mean) ** 2)
        sigma = np.sqrt(variance + eps)
        value, condition = (x - mean) / sigma, abs(mean) / sigma
        unit = 4 * working.roundoff * math.sqrt(16 + (0 if given else count))
        error = unit * (condition * (1 + abs(value) / 4) + abs(value) + centred)
        if partials is not working:
            error += 3 * partials.roundoff * (condition + abs(value))
        return cls(value, error, mean, variance, sigma, unit, working, partials, centred, bool(given))

    def output(self, weight: Floats, bias: Floats) -> Bounded:
        scaled = self.value * weight
        return scaled + bias, self.error * abs(weight) + 4 * self.partials.roundoff * (abs(scaled) + abs(bias))

    def running(self, before: Bounded, momentum: float | None) -> dict[str, Bounded]:
        if momentum is None:
            return {}
        count, size = math.prod(self.value.shape[2:]), abs(self.mean) + self.sigma
        new = {
            "running_mean": (self.mean, size),
            "running_var": (self.variance * count / (count - 1), 4 * size * self.sigma),
        }
        unit = self.unit + 3 * self.partials.roundoff
        return {
            name: (
                (1 - momentum) * old + momentum * value,
                unit * (abs(momentum) * scale + (1 + abs(momentum)) * abs(old)),
            )
            for (name, (value, scale)), old in zip(new.items(), before, strict=True)
        }

    def input_gradient(self, grad: Floats, weight: Floats) -> Bounded:
        h, value, unit = grad * weight, self.value, self.unit + 3 * self.partials.roundoff
        if self.given:
            return h / self.sigma, unit * abs(h) / self.sigma
        along = _mean(h * value)
        gradient = (h - self.centred * _mean(h) - value * along) / self.sigma
        size = np.sqrt(_mean(h * h))
        error = self.error * (abs(along) + size) + abs(value) * _mean(abs(h) * self.error) + unit * (abs(h) + size)
        return gradient, error / self.sigma + abs(gradient) * _mean(self.error)

    def parameter_gradient(
        self, grad: Floats, net: NDArray[Any], count: NDArray[Any], *, of_weight: bool, whole: bool
    ) -> Bounded:
        """Each code of r is there `count` times, with signs that add up to `net`."""
        terms, steps = grad * self.value if of_weight else grad, int(count.sum()) * grad.shape[3]

        def over_rows(weights: NDArray[Any], values: Floats) -> Floats:
            return np.tensordot(weights, values.sum(axis=3), 1)

        total, norm = over_rows(net, terms), np.sqrt(over_rows(count, terms**2))
        bound = summing_error(steps, total, norm, over_rows(count, abs(terms)), self.working)
        if whole and not of_weight and 2 * steps < 2**self.working.precision:
            bound[...] = 0
        if self.partials is not self.working:
            bound += summing_error(min(steps, 32), total, norm, over_rows(count, abs(terms)), self.partials) / 4
        if of_weight:
            errors = abs(grad) * self.error
            bound += np.minimum(4 * np.sqrt(over_rows(net**2 + count, errors**2)), over_rows(count, errors))
            bound += 2 * (self.unit + 2 * self.partials.roundoff) * abs(total)
        return total, bound

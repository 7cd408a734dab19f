"""A correct norm in NumPy, in the precision that the problem asks for."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelproof.numerics.dot_products import default_accumulator
from kernelproof.ops.extreme import wide_dtype
from kernelproof.ops.norm.problem import Norm

Array = NDArray[Any]
Statistics = Callable[[Array], tuple[Array, Array]]
OVER = (2, 3)


def two_passes(x: Array) -> tuple[Array, Array]:
    mean = x.mean(OVER, keepdims=True)
    return mean, np.square(x - mean).mean(OVER, keepdims=True)


def kernel(problem: Norm, statistics: Statistics = two_passes) -> Callable[..., object]:
    shape, working = problem.shape, wide_dtype(problem, default_accumulator(problem.dtype))

    def gathered(array: Array) -> Array:
        moved = array.swapaxes(0, 1) if shape.batch_in_positions else array
        return np.ascontiguousarray(moved, working).reshape(
            shape.rows, shape.groups, shape.channels, math.prod(shape.positions)
        )

    def scattered(array: Array, like: Array) -> Array:
        if shape.batch_in_positions:
            return array.reshape(shape.groups, *shape.positions).swapaxes(0, 1).astype(like.dtype)
        return array.reshape(like.shape).astype(like.dtype)

    @np.errstate(all="ignore")
    def norm(x: Array, grad: Array | None = None, eps: float = 1e-5, **given: Any) -> object:
        wide = {
            name: array.astype(working).reshape(shape.groups, shape.channels, 1)
            for name, array in given.items()
            if np.ndim(array)
        }
        values = gathered(x)
        if shape.given_statistics:
            mean, variance = wide["running_mean"], wide["running_var"]
        elif problem.centred:
            mean, variance = statistics(values)
        else:
            mean, variance = np.zeros(1, working), np.square(values).mean(OVER, keepdims=True)
        if (momentum := shape.momentum) is not None:
            unbiased = variance * (shape.per_statistic / (shape.per_statistic - 1))
            for name, new in (("running_mean", mean), ("running_var", unbiased)):
                given[name][...] = ((1 - momentum) * wide[name] + momentum * new).ravel()
        sigma = np.sqrt(variance + eps)
        values = (values - mean) / sigma
        if grad is None:
            return scattered(values * wide.get("weight", 1) + wide.get("bias", 0), x)
        g = gathered(grad)
        h = g * wide.get("weight", 1)
        if not shape.given_statistics:
            h = h - problem.centred * h.mean(OVER, keepdims=True) - values * (h * values).mean(OVER, keepdims=True)
        sums = {
            name: terms.sum((0, 3)).ravel().astype(problem.params.dtype)
            for name, terms in (("weight", g * values), ("bias", g))
        }
        return tuple(sums[name] if name in sums else scattered(h / sigma, x) for name in problem.differentiated)

    return norm

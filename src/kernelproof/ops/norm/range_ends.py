"""The calls that `values=extreme` adds to a norm: squares that overflow or underflow, and a huge mean."""

import math
from collections.abc import Iterator

from kernelproof.numerics.formats import F16
from kernelproof.ops.base import GRAD
from kernelproof.ops.extreme import Extreme, top_exponent
from kernelproof.ops.norm.problem import Norm
from kernelproof.ops.sample import LeftOut

HUGE_SQUARES, TINY_SQUARES = "x whose squares overflow", "x whose squares underflow"
HUGE_MEAN = "a mean near the largest value"
_ROOM_FOR_SUMS = 40  # The gradient stays this power of two below the largest value.
_LEAST_EPS = 2.0**-200  # It is nothing beside a variance near 1, and keeps the bound of a lone element finite.


def extreme_calls(problem: Norm) -> Iterator[Extreme | LeftOut]:
    shape, top, top_of_params = problem.shape, top_exponent(problem.dtype), top_exponent(problem.params)
    huge = [HUGE_MEAN]
    if problem.dtype is F16:
        yield from (LeftOut(what, "f32 holds the square of any f16") for what in (HUGE_SQUARES, TINY_SQUARES))
    elif shape.given_statistics:
        yield from (LeftOut(what, "with training=0, x is not squared") for what in (HUGE_SQUARES, TINY_SQUARES))
    else:
        huge.insert(0, HUGE_SQUARES)
        yield Extreme(TINY_SQUARES, {})
    if shape.momentum is not None and 2 * top + 3 > top_of_params:
        yield from (LeftOut(what, "running_var would be out of range") for what in huge)
    elif shape.given_statistics and top > top_of_params:
        yield LeftOut(HUGE_MEAN, "running_mean would be out of range")
    else:
        of_sigma = _exponent_of_sigma(problem)
        of_grad = 0 if shape.given_statistics else max(min(top, top_of_params) - _ROOM_FOR_SUMS, 0)
        exponents = {"x": top, "running_mean": top, "running_var": 2 * of_sigma}
        exponents |= {"out": top - of_sigma, "bias": top - of_sigma}
        exponents |= {GRAD: of_grad, "dx": of_grad - of_sigma, "dweight": of_grad + top - of_sigma, "dbias": of_grad}
        yield from (Extreme(what, exponents) for what in huge)


def eps_beside(problem: Norm, distribution: str) -> float:
    """The eps of the reference, which gets x before that is multiplied."""
    if distribution not in (HUGE_SQUARES, HUGE_MEAN):
        return problem.eps
    return max(math.ldexp(problem.eps, -2 * _exponent_of_sigma(problem)), _LEAST_EPS)


def _exponent_of_sigma(problem: Norm) -> int:
    """Sigma grows with x, unless it comes from a running variance, which is below 8 and must fit the same range."""
    top = top_exponent(problem.dtype)
    return (top - 3) // 2 if problem.shape.given_statistics else top

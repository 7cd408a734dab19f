"""Which special calls a convolution gets, and how large the values of each call are."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from kernelproof.numerics.formats import F16
from kernelproof.ops.base import GRAD
from kernelproof.ops.conv.problem import Conv
from kernelproof.ops.extreme import Extreme, huge_and_tiny, top_exponent
from kernelproof.ops.sample import SUBNORMAL, LeftOut

NAN, INF, LARGE = "NaN", "Inf", "large values"
ALL_AT_ONCE = "NaN, Inf and large values"  # The NaN and the Inf have one code of the images each.
PEAKED = "a gradient that peaks at its corners"
CANCELLING = "small integers that cancel over the positions"
_FEWEST_IMAGES_FOR_ALL = 4
_FEWEST_POSITIONS_FOR_PEAKS = 256
_LEAST_EXPONENT = -20  # Small integers times this power of two are still exact in f16.


def special_calls(problem: Conv) -> tuple[list[str], list[LeftOut]]:
    """The distributions of the special pass, and those that the problem's keys rule out."""
    distributions, left_out, is_f16 = [NAN, INF], [], problem.dtype is F16
    if problem.backward:
        if is_f16:
            left_out += [
                LeftOut(what, "in f16 they are checked only in the forward pass") for what in (LARGE, SUBNORMAL)
            ]
        else:
            distributions.append(LARGE)
        if problem.differentiated != ("x",) and math.prod(problem.output_size) >= _FEWEST_POSITIONS_FOR_PEAKS:
            distributions.append(PEAKED)
            if problem.dtype.itemsize == 2:  # Rounding a large sum to such a type would hide a run of lost terms.
                distributions.append(CANCELLING)
        return distributions, left_out
    distributions = [ALL_AT_ONCE] if problem.n >= _FEWEST_IMAGES_FOR_ALL else [NAN, INF, LARGE]
    if is_f16 and problem.algo == "direct" and problem.subnormals == "flush":
        left_out.append(LeftOut(SUBNORMAL, "subnormals=flush is declared"))
    elif is_f16 and problem.algo == "direct":
        distributions.append(SUBNORMAL)
    elif is_f16:  # A transform's own values may pass through f16, so it is not taken to the ends of that range.
        left_out += [
            LeftOut(what, "a correct Winograd or FFT kernel may lose them; give algo=direct to check them")
            for what in ("overflow", SUBNORMAL)
        ]
    return distributions, left_out


def extreme_calls(problem: Conv) -> Iterator[Extreme | LeftOut]:
    """Each product has one huge factor and one tiny one. Only the gradient of the bias is no product."""
    fmt = problem.dtype
    if not problem.backward:
        yield from (huge_and_tiny(huge, fmt, [tiny], fmt) for huge, tiny in ("xw", "wx"))
        return
    call, exponent = huge_and_tiny(GRAD, fmt, "xw", fmt), top_exponent(fmt) - 1
    yield call._replace(exponents={**call.exponents, "dbias": exponent})
    tiny_gradient = "huge x and w times tiny grad"
    if fmt is F16:
        yield LeftOut(tiny_gradient, "in f16 the gradient is small already, to keep its sums in range")
    else:
        exponents = {"x": exponent, "w": exponent, GRAD: -exponent, "dbias": -exponent}
        yield call._replace(distribution=tiny_gradient, exponents=exponents)


class Exponents(NamedTuple):
    """The powers of two that a call's operands are multiplied by."""

    x: int = 0
    w: int = 0
    bias: int = 0
    grad: int = 0
    peak: int = 0  # A further one for the gradient's corners.

    @classmethod
    def of(cls, problem: Conv, distribution: str, squared_copies: int) -> "Exponents":
        """`squared_copies` is that of the output's positions, whose copies add up in a gradient without cancelling."""
        is_large = distribution in (LARGE, ALL_AT_ONCE)
        peak = round(math.log2(squared_copies) / 2) - 1 if distribution == PEAKED else 0
        if problem.dtype is not F16:
            return cls(x=40, w=20, bias=60, grad=20) if is_large else cls(peak=peak)
        if problem.backward:
            size = math.sqrt(max(problem.n, 1) * squared_copies)
            grad = min(-math.ceil(math.log2(size / 512)), 4 - peak, 0)
            return cls(grad=max(grad, _LEAST_EXPONENT), peak=peak)
        if is_large:
            return cls(x=12 if problem.algo == "direct" else 4)
        return cls(x=-18 if distribution == SUBNORMAL else 0)

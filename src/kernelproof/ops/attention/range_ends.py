"""The calls that `values=extreme` adds to attention: a q·k that overflows before the scale, and a huge V."""

import math
from collections.abc import Iterator

from kernelproof.numerics import random
from kernelproof.numerics.arrays import Array, Indexes, Math, elementwise
from kernelproof.numerics.formats import F16, Format
from kernelproof.ops.attention.problem import Attention
from kernelproof.ops.base import GRAD
from kernelproof.ops.extreme import Extreme, top_exponent
from kernelproof.ops.sample import LeftOut, Sample

HUGE_PRODUCT, HUGE_VALUES = "q·k that overflows before the scale", "V near the largest value"
FLATTENING = 1 / 8  # Of Q beside such a V, so that the weights add up to far more than 1.
_LEADING_LOGIT = 1024  # Even in fp64 it leaves the other keys no weight at all, as any larger one does.
_MOST_SCALE = 0.99


def extreme_calls(problem: Attention) -> Iterator[Extreme | LeftOut]:
    top = top_exponent(problem.dtype)
    half = (top + 1) // 2
    if not 0 < abs(problem.scale) <= _MOST_SCALE:
        yield LeftOut(HUGE_PRODUCT, "only a scale between 0 and 1 brings such a product back into range")
    elif problem.backward and (problem.rounds_logits or problem.tf32):
        yield LeftOut(HUGE_PRODUCT, "a backward kernel that recomputes rounded logits may overflow on that data")
    else:
        of_q, of_k = (half - exponent for exponent in _leading_exponents(problem))
        yield Extreme(HUGE_PRODUCT, {"q": of_q, "k": of_k, "dq": of_k, "dk": of_q})
    if not problem.backward:
        yield Extreme(HUGE_VALUES, {"v": top, "out": top})
    elif problem.dtype is F16:
        yield LeftOut(HUGE_VALUES, "the gradients would not fit f16's range")
    else:
        yield Extreme(HUGE_VALUES, {"v": top, GRAD: -half, "dq": top - half, "dk": top - half, "dv": -half})


def queries_and_keys(
    problem: Attention, sample: Sample, q_shape: tuple[int, ...], k_shape: tuple[int, ...]
) -> tuple[Array, Array]:
    """Every second query meets the first key in the first feature. All other logits are exactly zero.

    A huge logit has a huge error, so that only a row with one of them has a result to check.
    """
    xp, (of_q, of_k) = sample.xp, _leading_exponents(problem)
    rows, keys = (Indexes(math.prod(shape[:-1]), -2) for shape in (q_shape, k_shape))
    features = Indexes(problem.dim)
    q = _queries(xp, rows, features, math.copysign(2.0**of_q, problem.scale))
    k = _keys(xp, sample.next_key(), keys, features, problem.kv_len, 2.0**of_k, fmt=problem.dtype)
    return q.reshape(q_shape), k.reshape(k_shape)


def _leading_exponents(problem: Attention) -> tuple[int, int]:
    """The powers of two in that feature of Q and of K, for the reference. In f16, it gets the kernel's own."""
    total = top_exponent(F16) + 1 if problem.dtype is F16 else math.ceil(math.log2(_LEADING_LOGIT / abs(problem.scale)))
    return total - total // 2, total // 2


@elementwise
def _queries(xp: Math, row: Array, feature: Array, leading: Array) -> Array:
    return xp.where(((row & 1) == 0) & (feature == 0), leading, 0.0)


@elementwise
def _keys(xp: Math, key: Array, row: Array, feature: Array, kv_len: Array, leading: Array, *, fmt: Format) -> Array:
    value = xp.round(random.bell_curve(xp, random.random_grid(xp, key, row, feature), fmt), fmt)
    return xp.where(feature == 0, xp.where(row % kv_len == 0, leading, 0.0), value)


@elementwise
def values_of_one_sign(xp: Math, noise: Array, feature: Array, *, fmt: Format) -> Array:
    """Each feature keeps its sign, and stays between 1/8 and 15/8 in size."""
    return xp.round(xp.where((feature & 1) == 0, 1.0, -1.0) * (1 + noise / 8), fmt)

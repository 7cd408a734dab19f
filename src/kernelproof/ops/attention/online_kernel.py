"""A fused attention in NumPy, which walks over blocks of keys with a running maximum and rounds where GPU kernels do.

A `Design` chooses among the usual correct ways to do that. Its functions are the places where a fault can be planted.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelproof.numerics.formats import F64
from kernelproof.ops.attention.numpy_kernel import Array, masked, summed_over_groups
from kernelproof.ops.attention.problem import Attention


def _unchanged(array: Array) -> Array:
    return array


def _larger(old: Array, block: Array, _number: int) -> Array:
    return np.asarray(np.maximum(old, block))


@dataclass(frozen=True, slots=True)
class Design:
    """One way to compute an online softmax."""

    block: int = 64
    part: int = 2**62  # Keys in each part that is solved on its own, and merged by its log-sum-exp.
    reverse: bool = False
    exp2: bool = False  # With log2(e) folded into the scale.
    lazy_threshold: float = 0.0  # The maximum may lag behind by so much.
    divides_first: bool = False  # A first walk finds the totals, and weights are rounded after the division.
    rounded_total: bool = False  # The denominator adds up the rounded weights.
    new_maximum: Callable[[Array, Array, int], Array] = _larger  # From the old one, a block's, and the block's number.
    rescaling: Callable[[Array], Array] = _unchanged  # Of the factor for the accumulator.
    accumulating: Callable[[Array], Array] = _unchanged  # Of the accumulator, after each block.
    totalling: Callable[[Array], Array] = _unchanged  # Of the denominator, after each block.
    storing_part: Callable[[Array], Array] = _unchanged
    finishing: Callable[[Array], Array] = _unchanged  # Of each result, before its cast.


DESIGNS = {
    "online": Design(),
    "split over keys": Design(part=128, divides_first=True),
    "split over keys, online": Design(part=192, block=32),
    "lazy rescaling": Design(exp2=True, lazy_threshold=8),
    "exp2, keys in reverse": Design(exp2=True, reverse=True, block=128),
    "weights divided before rounding": Design(divides_first=True),
    "denominator of rounded weights": Design(rounded_total=True),
}


class OnlineSoftmax:
    """The steps of one design. Logits and their log-sum-exps are in its own base: `unit` times the natural ones."""

    def __init__(self, problem: Attention, design: Design) -> None:
        self._design, self._dtype = design, problem.dtype.dtype
        self._exp: np.ufunc = np.exp2 if design.exp2 else np.exp
        self._log: np.ufunc = np.log2 if design.exp2 else np.log
        self.working: Any = np.float64 if problem.dtype is F64 else np.float32
        self.unit = math.log2(math.e) if design.exp2 else 1.0

    def narrowed(self, array: Array) -> Array:
        return array.astype(self._dtype).astype(self.working)

    def shifted_exp(self, logits: Array, top: Array) -> Array:
        return np.asarray(self._exp(logits - np.where(top == -np.inf, 0, top)))

    def solve(self, logits: Array, values: Array, sinks: Array | None = None) -> tuple[Array, Array]:
        """The output and the log-sum-exp. A sink is one more part, whose output is zero."""
        design = self._design
        places = [slice(start, start + design.part) for start in range(0, logits.shape[-1], design.part)]
        parts = [self._solve_part(logits[..., at], values[..., at, :]) for at in places]
        if sinks is not None:
            parts.append((np.zeros_like(parts[0][0]), np.broadcast_to(sinks, parts[0][1].shape)))
        outs, sums = map(np.stack, zip(*parts, strict=True))
        shares = self.shifted_exp(sums, sums.max(0))
        merged = _divided((shares * design.storing_part(outs)).sum(0), shares.sum(0))
        return merged, sums.max(0) + self._log(shares.sum(0))

    def _solve_part(self, logits: Array, values: Array) -> tuple[Array, Array]:
        design, narrowed, shifted_exp = self._design, self.narrowed, self.shifted_exp
        starts = range(0, logits.shape[-1], design.block)
        blocks = [slice(start, start + design.block) for start in (reversed(starts) if design.reverse else starts)]
        top = np.full((*logits.shape[:-1], 1), -np.inf, self.working)
        total, out = np.zeros_like(top), np.zeros_like(top)
        for number, keys in enumerate(blocks):
            new_top = design.new_maximum(top, logits[..., keys].max(-1, keepdims=True), number)
            new_top = np.where(new_top - top <= design.lazy_threshold, top, new_top)
            shrink, weights, top = shifted_exp(top, new_top), shifted_exp(logits[..., keys], new_top), new_top
            total = total * shrink + (narrowed(weights) if design.rounded_total else weights).sum(-1, keepdims=True)
            total = design.totalling(total)
            out = design.accumulating(out * design.rescaling(shrink) + narrowed(weights) @ values[..., keys, :])
        if design.divides_first:
            return narrowed(_divided(shifted_exp(logits, top), total)) @ values, top + self._log(total)
        return _divided(out, total), top + self._log(total)


def _divided(array: Array, total: Array) -> Array:
    return np.asarray(array / np.where(total == 0, 1, total))


def kernel(problem: Attention, design: Design) -> Callable[..., object]:
    softmax = OnlineSoftmax(problem, design)
    working, unit, narrowed = softmax.working, softmax.unit, softmax.narrowed

    @np.errstate(all="ignore")
    def attention(
        q: Array, k: Array, v: Array, scale: float, causal: object, mask: Array | None = None, grad: Array | None = None
    ) -> object:
        group = q.shape[1] // k.shape[1]
        queries, keys, values = q.astype(working), *(each.astype(working).repeat(group, 1) for each in (k, v))
        if mask is not None and mask.dtype != np.bool_:
            mask = mask.astype(working) * working(unit)
        logits = masked(queries @ keys.swapaxes(2, 3) * working(scale * unit), mask, causal)

        merged, log_total = softmax.solve(logits, values)
        if grad is None:
            return design.finishing(merged).astype(q.dtype)

        weights, g = softmax.shifted_exp(logits, log_total), grad.astype(working)
        mean = (g * narrowed(merged)).sum(-1, keepdims=True)
        slopes = (narrowed(weights) if design.rounded_total else weights) * (g @ values.swapaxes(2, 3) - mean)
        gradients = {
            "q": narrowed(slopes) @ keys * scale,
            "k": summed_over_groups(narrowed(slopes).swapaxes(2, 3) @ queries * scale, group),
            "v": summed_over_groups(narrowed(weights).swapaxes(2, 3) @ g, group),
        }
        return tuple(design.finishing(gradients[name]).astype(q.dtype) for name in problem.differentiated)

    return attention

"""A correct attention in NumPy, which rounds its weights to the input's type as fused kernels do."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelproof.numerics.dot_products import default_accumulator
from kernelproof.ops.attention.problem import Attention
from kernelproof.ops.extreme import wide_dtype

Array = NDArray[Any]


def stable_weights(logits: Array) -> Array:
    top = logits.max(-1, keepdims=True)
    return np.asarray(np.exp(logits - np.where(top == -np.inf, 0, top)))


def masked(logits: Array, mask: Array | None, causal: object) -> Array:
    if mask is not None:
        logits = np.where(mask, logits, -np.inf) if mask.dtype == np.bool_ else logits + mask.astype(logits.dtype)
    if causal:
        rows, cols = logits.shape[2:]
        logits = np.where(np.tri(rows, cols, cols - rows if causal == "end" else 0, np.bool_), logits, -np.inf)
    return logits


def summed_over_groups(gradient: Array, group: int) -> Array:
    """From a gradient for each query head to one for each head of K and V."""
    batch, heads, *rest = gradient.shape
    return np.asarray(gradient.reshape(batch, heads // group, group, *rest).sum(2))


def kernel(problem: Attention, weigh: Callable[[Array], Array] = stable_weights) -> Callable[..., object]:
    working = wide_dtype(problem, default_accumulator(problem.dtype))

    @np.errstate(all="ignore")
    def attention(
        q: Array, k: Array, v: Array, scale: float, causal: object, mask: Array | None = None, grad: Array | None = None
    ) -> object:
        def narrowed(array: Array) -> Array:
            return array.astype(q.dtype).astype(working)

        group = q.shape[1] // k.shape[1]
        queries, keys, values = q.astype(working), *(each.astype(working).repeat(group, 1) for each in (k, v))
        logits = masked(queries @ keys.swapaxes(2, 3) * working(scale), mask, causal)
        weights = weigh(logits)
        total = weights.sum(-1, keepdims=True)
        total[(logits == -np.inf).all(-1)] = 1
        out = (narrowed(weights) @ values / total).astype(q.dtype)
        if grad is None:
            return out
        weights, g = weights / total, grad.astype(working)
        slopes = narrowed(weights * (g @ values.swapaxes(2, 3) - (g * out.astype(working)).sum(-1, keepdims=True)))
        gradients = {
            "q": slopes @ keys * scale,
            "k": summed_over_groups(slopes.swapaxes(2, 3) @ queries * scale, group),
            "v": summed_over_groups(narrowed(weights).swapaxes(2, 3) @ g, group),
        }
        return tuple(gradients[name].astype(q.dtype) for name in problem.differentiated)

    return attention

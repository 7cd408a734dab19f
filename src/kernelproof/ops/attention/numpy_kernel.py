"""A correct attention in NumPy, which rounds its weights to the input's type as fused kernels do."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelproof.numerics.formats import F64
from kernelproof.ops.attention.problem import Attention

Array = NDArray[Any]


def stable_weights(logits: Array) -> Array:
    top = logits.max(-1, keepdims=True)
    return np.asarray(np.exp(logits - np.where(top == -np.inf, 0, top)))


def kernel(problem: Attention, weigh: Callable[[Array], Array] = stable_weights) -> Callable[..., object]:
    working: Any = np.float64 if problem.dtype is F64 else np.float32

    @np.errstate(all="ignore")
    def attention(
        q: Array, k: Array, v: Array, scale: float, causal: object, mask: Array | None = None, grad: Array | None = None
    ) -> object:
        def narrowed(array: Array) -> Array:
            return array.astype(q.dtype).astype(working)

        group = q.shape[1] // k.shape[1]
        queries, keys, values = q.astype(working), *(each.astype(working).repeat(group, 1) for each in (k, v))
        logits = queries @ keys.swapaxes(2, 3) * working(scale)
        if mask is not None:
            logits = np.where(mask, logits, -np.inf) if mask.dtype == np.bool_ else logits + mask.astype(working)
        if causal:
            rows, cols = logits.shape[2:]
            logits = np.where(np.tri(rows, cols, cols - rows if causal == "end" else 0, np.bool_), logits, -np.inf)
        weights = weigh(logits)
        total = weights.sum(-1, keepdims=True)
        total[(logits == -np.inf).all(-1)] = 1
        out = (narrowed(weights) @ values / total).astype(q.dtype)
        if grad is None:
            return out
        weights, g = weights / total, grad.astype(working)
        slopes = narrowed(weights * (g @ values.swapaxes(2, 3) - (g * out.astype(working)).sum(-1, keepdims=True)))

        def grouped(array: Array) -> Array:
            return np.asarray(array.reshape(*k.shape[:2], group, *array.shape[2:]).sum(2))

        gradients = {
            "q": slopes @ keys * scale,
            "k": grouped(slopes.swapaxes(2, 3) @ queries * scale),
            "v": grouped(narrowed(weights).swapaxes(2, 3) @ g),
        }
        return tuple(gradients[name].astype(q.dtype) for name in problem.differentiated)

    return attention

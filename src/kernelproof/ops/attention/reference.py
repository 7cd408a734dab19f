"""Attention and its gradients in fp64, and how far a correct kernel may be from them.

Arrays are [head of K, query head in its group, query code or key, feature]. docs/method.md explains the terms.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from kernelproof.numerics.formats import F32, F64, Floats
from kernelproof.ops.attention.rows import Rows

if TYPE_CHECKING:
    from kernelproof.ops.attention.problem import Attention

Bounded = tuple[Floats, Floats]
SIGMAS = 3.5  # Times the largest relative error of each term, which is over six deviations of their sum.


@dataclass(frozen=True, slots=True)
class Precision:
    operand: float  # Of a weight on its way into a product.
    working: float
    logit: float  # Beyond the working precision.
    partial: float
    drift: float
    underflow: float

    @classmethod
    def of(cls, problem: "Attention", *, matrix_units: bool) -> "Precision":
        dtype, working = problem.dtype, F64 if problem.dtype is F64 else F32
        # On matrix units, f32 products are built from three TF32 ones.
        split = 16 * F32.roundoff * (matrix_units and dtype is F32) + 2.0**-10 * problem.tf32
        logit = split + problem.logits.roundoff * (problem.logits is not working)
        partial = problem.partials.roundoff * (problem.partials is not working)
        drift = 0.0 if not matrix_units or dtype is F64 else 0.3 if dtype is F32 else 0.05
        return cls(
            dtype.roundoff + split,
            working.roundoff,
            logit,
            partial,
            drift,
            max(dtype.smallest, F32.smallest_normal * (dtype is not F64)),
        )

    def adding(self, steps: int, partial_sums: float) -> float:
        """As a share of the root of the terms' squares, before SIGMAS."""
        return 3 * self.working * (math.sqrt(steps + 4) + self.drift * steps) + partial_sums * self.partial


class Softmax:
    def __init__(self, q: Floats, k: Floats, mask: Floats, scale: float, rows: Rows, precision: Precision) -> None:
        self.q, self.k, self.scale, self.rows, self.precision = q, k, scale, rows, precision
        products = scale * q @ k.swapaxes(-1, -2)
        logits = products + mask
        seen = logits > -np.inf
        size = _largest(np.where(seen, np.maximum(abs(products), abs(logits)), 0))
        norm = abs(scale) * np.sqrt(_largest((q * q) @ (k * k).swapaxes(-1, -2)))
        steps = math.sqrt(q.shape[-1]) + precision.drift * q.shape[-1]
        # One figure for all the logits of a code.
        self.error = precision.working * (4 + 4 * size + steps * (norm + size / 2))
        if precision.logit:  # Logits that are equal, with one term each, are rounded alike.
            alike = ((logits == _largest(logits)) | ~seen).all(-1, keepdims=True) & (
                (q != 0).sum(-1, keepdims=True) <= 1
            )
            self.error += precision.logit * (size + norm) * ~alike
        self.weights = np.exp(logits - np.where(seen.any(-1, keepdims=True), _largest(logits), 0))
        self.squares = self.weights**2
        ones = np.ones((k.shape[-2], 1))
        total = rows.over_keys(self.weights, ones)
        self.inverse = np.where(total == 0, 0, 1 / total)
        self.peak = np.sqrt(rows.over_keys(self.squares, ones)) * self.inverse  # No weight is larger.

    def output(self, v: Floats, *, equal_weights: bool) -> Bounded:
        """Weights that are all equal are all rounded alike."""
        precision, rows, keys = self.precision, self.rows, v.shape[-2]
        value, error = rows.over_keys(self.weights, v), self.error[..., rows.code, :]
        value *= self.inverse
        adding = precision.adding(keys, 0.5)
        bound = np.sqrt(rows.over_keys(self.squares, v * v))
        bound *= SIGMAS * (precision.operand * (not equal_weights) + error + adding) * self.inverse
        bound += abs(value) * (2 * precision.operand + (1 + SIGMAS * self.peak) * error + 2 * adding)
        bound += SIGMAS * precision.underflow * self.peak * _root_sum_squares(v)
        return value, bound

    def gradients(self, v: Floats, grad: Floats, names: tuple[str, ...]) -> dict[str, Bounded]:
        """dq is for a positive sign. The others are for one query head each."""
        precision, rows, weights, squares, inverse = self.precision, self.rows, self.weights, self.squares, self.inverse
        q, k, scale = self.q, self.k, self.scale
        keys, codes, queries = k.shape[-2], q.shape[-2], int(np.sqrt(rows.weight).sum())
        slopes = grad @ v.swapaxes(-1, -2)
        norm = np.sqrt(_largest((grad * grad) @ (v * v).swapaxes(-1, -2)))
        steps = math.sqrt(v.shape[-1] + 4) + precision.drift * v.shape[-1]
        slope_error = (precision.working * steps + precision.logit) * (norm + _largest(abs(slopes)))
        # Kernels take the row's mean slope from their own, rounded output.
        out, out_error = self.output(v, equal_weights=False)
        own = grad[..., rows.code, :]
        mean = (own * out).sum(-1, keepdims=True)
        mean_error = np.sqrt(np.square(own * (out_error + 2 * precision.operand * abs(out))).sum(-1, keepdims=True))
        mean_error += SIGMAS * slope_error[..., rows.code, :]
        del out, out_error, own
        relative = 2 * precision.operand + 2 * self.error + precision.adding(max(keys, queries), 4)
        tiny = SIGMAS * precision.underflow * (1 + abs(scale))
        found = {}
        if "q" in names:
            by_row, average = relative[..., rows.code, :], rows.over_keys(weights, k) * inverse
            value = scale * (rows.over_keys(weights * slopes, k) * inverse - mean * average)
            spread = rows.over_keys(squares * (2 * (relative * slopes) ** 2 + slope_error**2), k * k)
            spread += 2 * (by_row * mean) ** 2 * rows.over_keys(squares, k * k)
            bound = abs(scale) * (SIGMAS * np.sqrt(spread) * inverse + mean_error * abs(average))
            found["q"] = value, bound + 2 * by_row * abs(value) + tiny * _root_sum_squares(k)

        def seen(g: Floats) -> Floats:
            return rows.over_queries(g, codes, keys)

        def onto(f: Floats, x: Floats) -> Floats:
            return np.asarray(f.swapaxes(-1, -2) @ x)

        net, weight = rows.net[:, None], rows.weight[:, None]
        once, squared = seen(net * inverse), squares * seen(weight * inverse**2)
        copies = np.bincount(rows.code, rows.weight, codes)[:, None]
        if "k" in names:
            value = scale * onto(weights * (slopes * once - seen(net * mean * inverse)), q)
            of_mean = 2 * (relative[..., rows.code, :] * mean) ** 2 + (mean_error / 2) ** 2
            spread = squared * (2 * (relative * slopes) ** 2 + slope_error**2) + squares * seen(
                weight * of_mean * inverse**2
            )
            bound = SIGMAS * abs(scale) * np.sqrt(onto(spread, q * q))
            found["k"] = value, bound + tiny * _root_sum_squares(q * np.sqrt(copies))
        if "v" in names:
            bound = SIGMAS * np.sqrt(onto(squared * relative**2, grad * grad))
            found["v"] = onto(weights * once, grad), bound + tiny * _root_sum_squares(grad * np.sqrt(copies))
        return found


def _largest(values: Floats) -> Floats:
    return np.asarray(values.max(-1, keepdims=True))


def _root_sum_squares(x: Floats) -> Floats:
    return np.asarray(np.sqrt(np.einsum("...ij,...ij->...j", x, x)))[..., None, :]

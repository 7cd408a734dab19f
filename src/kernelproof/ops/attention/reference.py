"""Attention and its gradients in fp64, and how far a correct kernel may be from them.

Arrays are [head of K, query head in its group, query code or key, feature]. docs/explanation/bounds.md explains the
terms.

Each weight p has a relative error: that of its logit, of its rounding to the input's type, and of the sums that it
goes into. Those errors have random signs, so a sum Σp·x is off by a few times the root of Σ(error·p·x)².
"""

import enum
import math
from dataclasses import dataclass
from typing import NamedTuple

from kernelproof.numerics.arrays import Array, Arrays, Indexes, Lookup, Math, elementwise
from kernelproof.numerics.bounds import error_growth
from kernelproof.numerics.dot_products import MatrixUnits, default_accumulator
from kernelproof.numerics.formats import F16, F32, F64
from kernelproof.numerics.intervals import Estimate
from kernelproof.ops.attention.problem import Attention
from kernelproof.ops.attention.rows import Rows
from kernelproof.ops.sample import with_squares

SIGMAS = 3.5  # Times the largest relative error of each term, which is over six deviations of their sum.
ROUNDED_ALIKE = 1.5  # Restores most of those deviations where every term may have the largest error.
FAST_EXP = 2.0**-12  # A polynomial for exp may miss 1 at zero. torch's on a CPU does, by 5.3e-5.
_FEW_STEPS = 16  # Of a sum in which all but four terms are zero.


@dataclass(frozen=True, slots=True)
class Precision:
    """The relative errors that a correct kernel's steps may have."""

    operand: float  # Of a weight on its way into a product.
    working: float
    logit: float  # Beyond the working precision.
    partial: float
    drift: float  # The share of each addition's error that has one sign.
    underflow: float  # The weight below which it may be lost.
    subnormal_error: float  # The most that rounding or flushing changes a subnormal of the input's type.
    is_f16: bool  # Only its subnormals are large enough to matter when many of their errors have one sign.

    @classmethod
    def of(cls, problem: Attention, units: MatrixUnits) -> "Precision":
        dtype, working = problem.dtype, default_accumulator(problem.dtype)
        split = 2.0**-10 if problem.tf32 else 0.0
        least = dtype.smallest_normal if problem.subnormals == "flush" else dtype.smallest
        drift = 0.0
        if units.truncate and dtype is F32:  # On matrix units, f32 products are built from three TF32 ones.
            split, drift = split + 16 * F32.roundoff, 0.3
        elif units.truncate and dtype is not F64:
            drift = 0.05
        return cls(
            operand=dtype.roundoff + split,
            working=working.roundoff,
            logit=split + (0.0 if problem.logits is working else problem.logits.roundoff),
            partial=0.0 if problem.partials is working else problem.partials.roundoff,
            drift=drift,
            underflow=least if dtype is F64 else max(least, F32.smallest_normal),
            subnormal_error=least if problem.subnormals == "flush" else least / 2,
            is_f16=dtype is F16,
        )

    def adding(self, steps: int, partial_sums: float) -> float:
        """The error of a sum as a share of the root of its terms' squares, before SIGMAS."""
        return 3 * self.working * error_growth(steps, self.drift) + partial_sums * self.partial


class Weights(enum.Enum):
    """What the data of a call says of the rounding of a row's weights."""

    VARIED = enum.auto()  # The errors have random signs.
    EQUAL = enum.auto()  # A kernel that divides before it rounds has one error for each part of the keys.
    EXACT = enum.auto()  # Each weight is zero or a power of two, in any kernel, unless a row sees three keys.


class Steps(NamedTuple):
    """Long runs of keys may share a mean of ±size in one feature of V in every `period`."""

    size: Array
    period: Array

    def size_in(self, xp: Math, feature: Array) -> Array:
        return xp.where(feature % self.period == self.period - 1, self.size, 0.0)


NO_STEPS = Steps(0.0, 1)


class OutputErrors(NamedTuple):
    """The relative errors that are the same for every output."""

    coherence: Array  # A factor for errors of the weights that do not average out.
    are_exact: Array  # Whether the logits that count, and the weights, have no error.
    operand: Array
    adding: Array
    underflow: Array


class Softmax:
    """The weights of some heads, not yet divided by their totals, and the error of their logits."""

    def __init__(
        self,
        xp: Arrays,
        q: Array,
        k: Array,
        mask: Array | None,
        scale: float,
        rows: Rows,
        precision: Precision,
        is_level: Array | None,
    ) -> None:
        """`is_level` marks the codes in which all keys that have weight in one of the kernel's rows have one logit."""
        self._xp, self._q, self._k, self._scale, self._rows, self._precision = xp, q, k, scale, rows, precision
        products, square_products = xp.matmul(with_squares(xp, q), with_squares(xp, k).swapaxes(-1, -2))
        logits_and_sizes = _logits(xp, products, square_products, mask, scale)
        logits, (top, size, squares) = logits_and_sizes[0], xp.max(logits_and_sizes, -1)
        rounding = None
        if precision.logit:  # Logits that are equal, with one term each, are rounded alike.
            differ = xp.max((logits != top) & (logits > -math.inf), -1) | (xp.sum(q != 0, -1) > 1)
            rounding = precision.logit * xp.to_float(differ if is_level is None else differ & ~is_level)
        steps = math.sqrt(q.shape[-1]) + precision.drift * q.shape[-1]
        # One figure serves all the logits of a code.
        self._error = error_of_logits(xp, size, squares, abs(scale), precision.working, steps, rounding)
        self._weights_and_squares = weights_and_squares(xp, logits, top)

    def output(self, v: Array, weights: Weights, steps: Steps) -> Estimate:
        return self._output(v, weights, steps)[0]

    def gradients(self, v: Array, grad: Array, names: tuple[str, ...], kind: Weights) -> dict[str, Estimate]:
        """dq is for a positive sign of the output's gradient. The others are for one query head each.

        With dP = grad·Vᵀ and its mean under the weights, dS = p·(dP - mean); then dq = dS·K, dk = dSᵀ·Q and
        dv = pᵀ·grad. Where one weight dominates, dP and its mean cancel and their errors do not, so both count.
        """
        xp, precision, rows, q, k, scale = self._xp, self._precision, self._rows, self._q, self._k, self._scale
        (weights, squares), keys = self._weights_and_squares, k.shape[-2]
        dp, dp_squares = xp.matmul(with_squares(xp, grad), with_squares(xp, v).swapaxes(-1, -2))
        dp_size = xp.sqrt(xp.max(dp_squares, -1)) + xp.max(abs(dp), -1)
        dp_error = (precision.working * error_growth(v.shape[-1], precision.drift) + precision.logit) * dp_size
        del dp_squares

        # Kernels take the mean of dP from their own, rounded output.
        out, total = self._output(v, Weights.VARIED, NO_STEPS)
        inverse = xp.where(total == 0, 0.0, 1 / total)
        mean_terms = _mean_terms(xp, out, rows.by_row(grad), precision.operand)
        mean, mean_variance = xp.sum(mean_terms, -1)
        mean_error = xp.sqrt(mean_variance) + SIGMAS * rows.by_row(dp_error)
        del out, mean_terms, total

        relative = 2 * precision.operand + 2 * self._error + precision.adding(max(keys, rows.summed_queries), 4)
        row_relative = rows.by_row(relative)
        dp_variance = 2 * (relative * dp) ** 2 + dp_error**2
        lost = SIGMAS * precision.underflow * (1 + abs(scale))
        # A kernel may round the weights before it takes dS, and dP then multiplies what the tiny ones have lost.
        lost_from_slopes = lost + SIGMAS * precision.underflow / 2 * abs(scale) * dp_size
        found = {}
        if "q" in names:
            mean_key = rows.over_keys(weights, k) * inverse
            value = scale * (rows.over_keys(weights * dp, k) * inverse - mean * mean_key)
            variance = rows.over_keys(squares * dp_variance, k * k)
            variance += 2 * (row_relative * mean) ** 2 * rows.over_keys(squares, k * k)
            bound = abs(scale) * (SIGMAS * xp.sqrt(variance) * inverse + mean_error * abs(mean_key))
            if kind is Weights.EQUAL or v.shape[-1] == 1:
                # dP has few bits and the keys may be equal, so the roundings of dS may all lean the same way.
                bound += abs(scale) * precision.operand * xp.sqrt(rows.over_keys(weights * dp * dp, k * k) * inverse)
            lost_from_each, coherent = rows.by_row(lost_from_slopes), 0.0
            if precision.is_f16:
                coherent = abs(scale * mean) * self._keys_that_may_be_lost(dp_size, inverse)
            if precision.is_f16 and kind is Weights.EQUAL:
                # Each key that counts has a weight of 1, so its p is `inverse`. Its dS may underflow where p does not.
                may_underflow = inverse < 2 * F16.smallest_normal  # The 2 is room for the kernel's own error in p.
                lost_from_each = xp.where(may_underflow, lost_from_each, lost)
                of_each = _underflow_of_slopes(xp, weights, dp_size, abs(scale), precision.subnormal_error)
                coherent += rows.over_keys(of_each, abs(k))
            floor = lost_from_each * xp.sqrt(xp.sum(k * k, -2)) + coherent
            found["q"] = Estimate(value, bound + 2 * row_relative * abs(value) + floor)

        def onto_keys(f: Array, x: Array) -> Array:
            return xp.matmul(f.swapaxes(-1, -2), x)

        def size_over_queries(x: Array) -> Array:
            return xp.sqrt(xp.sum(x * x * rows.code_weight, -2))

        share = rows.over_queries(rows.net * inverse, keys)
        squared_weights = squares * rows.over_queries(rows.weight * inverse**2, keys)
        if "k" in names:
            value = scale * onto_keys(weights * (dp * share - rows.over_queries(rows.net * mean * inverse, keys)), q)
            of_mean = 2 * (row_relative * mean) ** 2 + (mean_error / 2) ** 2
            variance = squared_weights * dp_variance + squares * rows.over_queries(
                rows.weight * of_mean * inverse**2, keys
            )
            bound = SIGMAS * abs(scale) * xp.sqrt(onto_keys(variance, q * q))
            found["k"] = Estimate(value, bound + size_over_queries(lost_from_slopes * q))
        if "v" in names:
            bound = SIGMAS * xp.sqrt(onto_keys(squared_weights * relative**2, grad * grad))
            found["v"] = Estimate(onto_keys(weights * share, grad), bound + lost * size_over_queries(grad))
        return found

    def _keys_that_may_be_lost(self, dp_size: Array, inverse: Array) -> Array:
        """Σp·|k| for each row, over the keys whose weight or dS is too small for the input's type.

        Each such key takes its p·mean·k out of dq. The mean has one sign in a row, so these losses add up.
        """
        xp, rows, weights, k_size = self._xp, self._rows, self._weights_and_squares[0], abs(self._k)
        least = _least_weight_kept(xp, dp_size, abs(self._scale), self._precision.underflow)
        tiny = xp.where(weights < least * xp.sum(weights, -1), weights, 0.0)
        # Under a causal mask, a weight that is tiny among all keys may be large among those that its row sees.
        # A lost weight is below `least` in its own row, so that caps the sum.
        return xp.minimum(rows.over_keys(tiny, k_size) * inverse, rows.by_row(least) * xp.sum(k_size, -2))

    def _output(self, v: Array, weights: Weights, steps: Steps) -> tuple[Estimate, Array]:
        """The output, and each row's total weight."""
        xp, precision, features = self._xp, self._precision, v.shape[-1]
        values = with_ones_and_squares(xp, v)
        sums, sums_of_squares = self._rows.over_keys(self._weights_and_squares, values)
        is_exact = weights is Weights.EXACT
        errors = OutputErrors(
            coherence=ROUNDED_ALIKE if weights is Weights.EQUAL else 1.0,
            are_exact=is_exact,
            operand=precision.operand,
            adding=precision.adding(_FEW_STEPS if is_exact else v.shape[-2], 0.5),
            underflow=precision.underflow,
        )
        weighted, totals = (sums[..., :-1], sums_of_squares[..., :-1]), (sums[..., -1:], sums_of_squares[..., -1:])
        value_squares = xp.sum(values[1, ..., :-1], -2)
        logit_error = self._rows.by_row(self._error)
        return weighted_mean(
            xp, weighted, totals, value_squares, logit_error, errors, steps, Indexes(features)
        ), totals[0]


def with_ones_and_squares(xp: Arrays, v: Array) -> Array:
    """V beside a column of ones, which gives a row's total weight in the same product; and then its squares."""
    key, features = Indexes(math.prod(v.shape[:-1]), -2), v.shape[-1]
    values = _values_and_ones(xp, Lookup(xp.contiguous(v)), key, Indexes(features + 1), features)
    return values.reshape(2, *v.shape[:-1], features + 1)


@elementwise
def _logits(xp: Math, product: Array, square_product: Array, mask: Array | None, scale: Array) -> Array:
    """The logit, its largest size before or after the mask is added, and the sum of its terms' squares."""
    scaled = scale * product
    logit = scaled if mask is None else scaled + mask
    return [logit, xp.where(logit > -math.inf, xp.maximum(abs(scaled), abs(logit)), 0.0), square_product]


@elementwise
def error_of_logits(
    xp: Math, size: Array, squares: Array, scale: Array, working: Array, steps: Array, rounding: Array | None
) -> Array:
    norm = scale * xp.sqrt(squares)
    error = working * (4 + 4 * size + steps * (norm + size / 2))
    return error if rounding is None else error + rounding * (size + norm)


@elementwise
def weights_and_squares(xp: Math, logit: Array, top: Array) -> Array:
    weight = xp.exp(logit - xp.where(top > -math.inf, top, 0.0))
    return [weight, weight * weight]


@elementwise
def _values_and_ones(xp: Math, v: Lookup, key: Array, feature: Array, features: Array) -> Array:
    value = xp.where(feature < features, xp.look_up(v, key * features + xp.minimum(feature, features - 1)), 1.0)
    return [value, value * value]


@elementwise
def weighted_mean(
    xp: Math,
    weighted: tuple[Array, Array],
    totals: tuple[Array, Array],
    value_squares: Array,
    logit_error: Array,
    errors: OutputErrors,
    steps: Steps,
    feature: Array,
) -> Estimate:
    """`weighted` has Σp·v and Σp²·v², and `totals` Σp and Σp²."""
    inverse = xp.where(totals[0] == 0, 0.0, 1 / totals[0])
    value, peak = weighted[0] * inverse, xp.sqrt(totals[1]) * inverse  # No weight is larger than the peak.
    is_exact = errors.are_exact & (totals[0] != 3)
    logit_error, operand = xp.where(is_exact, 0.0, logit_error), xp.where(is_exact, 0.0, errors.operand)
    of_terms = (errors.coherence * operand + logit_error + errors.adding) * xp.sqrt(weighted[1]) * inverse
    # Weights that are divided by their total before they are rounded may be subnormal.
    of_subnormals = errors.coherence * errors.underflow / 2 * xp.sqrt(value_squares)
    of_terms = SIGMAS * xp.sqrt(of_terms * of_terms + of_subnormals * of_subnormals)
    of_steps = steps.size_in(xp, feature) * (logit_error + errors.adding)
    of_denominator = xp.where(is_exact, FAST_EXP, 2 * operand)
    of_total = abs(value) * (of_denominator + (1 + SIGMAS * peak) * logit_error + 2 * errors.adding)
    return Estimate(value, of_terms + of_steps + of_total + SIGMAS * errors.underflow * peak * xp.sqrt(value_squares))


@elementwise
def _least_weight_kept(xp: Math, dp_size: Array, scale: Array, underflow: Array) -> Array:
    """A kernel may round p, and then scale·p·(dP - mean). A usual dP is about an eighth of `dp_size`."""
    return underflow / xp.minimum(xp.maximum(scale * dp_size / 8, underflow), 1.0)


@elementwise
def _underflow_of_slopes(xp: Math, weight: Array, dp_size: Array, scale: Array, subnormal_error: Array) -> Array:
    """A key's scale·dS loses at most itself. Under a tiny scale, the other groups' keys weigh enough to lose some."""
    return xp.minimum(scale * dp_size * weight, subnormal_error)


@elementwise
def _mean_terms(xp: Math, out: Estimate, grad: Array, operand: Array) -> Array:
    """One feature's part of the mean of dP, and of its squared error."""
    error = grad * (out.bound + 2 * operand * abs(out.reference))
    return [grad * out.reference, error * error]

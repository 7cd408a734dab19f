"""Attention over a range of keys for each row, in fp64. The bound is that of plain attention.

Rows differ in their ranges, so each is solved on its own, in tiles that take only the keys which their rows see.
"""

import dataclasses
import math
from typing import NamedTuple

from kernelproof.numerics.arrays import Array, Arrays, Indexes, Math, elementwise
from kernelproof.numerics.intervals import ANY_NON_FINITE, Estimate
from kernelproof.ops.attention import reference as plain
from kernelproof.ops.attention.calls import FOUR_KEYS, has_faint_rows
from kernelproof.ops.attention.extremes import LEVEL, with_marked_rows
from kernelproof.ops.attention.reference import OutputErrors, Precision
from kernelproof.ops.attention.serving.batch import Batch
from kernelproof.ops.attention.serving.calls import PEAKS, pair_period
from kernelproof.ops.attention.serving.problem import Serving
from kernelproof.ops.attention.serving.values import Tables
from kernelproof.ops.base import Pass
from kernelproof.ops.sample import Sample

_FAST_TANH = 2.0**-11  # The relative error of a GPU's instruction, which 16-bit kernels use.
_TANH_STEPS = 16  # Roundoffs of the cap. A tanh that is built from exp has this error near zero too.
_KEY_MARGIN = 2.0  # Of one key's size over the root mean square.
_LEVEL_STEPS, _LEVEL_ROUNDINGS = 8, 3  # Of a level row's logits: in the working precision, and in that of `logits`.
_LOST_WHEN_SQUARED = 2.0**-500  # The bound squares its terms in fp64, and a sink can make them as small as this.
_FEWEST_ROWS = 8  # Of a tile.


class _RowErrors(NamedTuple):
    """What goes into the error of a row's logits, and of its log-sum-exp."""

    of_cap: Array
    fast_tanh: Array
    cap: Array  # Inf for none.
    of_total: Array
    working: Array
    logit: Array  # Beyond the working precision.
    of_equal_weights: Array  # Their roundings do not average out.


def spread_precision(problem: Serving, sample: Sample) -> Precision:
    """The precision for judging errors together, where a fast tanh may err to one side as a rounded scale does."""
    precision = Precision.of(problem, sample.sampling.units)
    return dataclasses.replace(precision, logit=precision.logit + _fast_tanh(problem))


def solve(
    problem: Serving, sample: Sample, tables: Tables, batch: Batch, ranges: tuple[Array, Array]
) -> tuple[Estimate, Estimate]:
    """The output and the log-sum-exp, with the axes of Q."""
    xp, precision, is_exact = sample.xp, Precision.of(problem, sample.sampling.units), sample.call.kind is Pass.EXACT
    solver = _Solver(problem, xp, tables, batch, ranges)
    (top, size), (sums, squares) = solver.solve(slice(0, len(batch.low)), slice(0, batch.low.shape[1]))

    scale, steps = abs(problem.scale) * tables.k_scale, math.sqrt(problem.dim) + precision.drift * problem.dim
    has_peaks = sample.call.distribution == PEAKS
    if has_peaks:  # A peak's terms are all equal, so their additions may all err alike. This covers a large term too.
        steps += problem.dim
    term_squares = xp.sum(_term_squares(xp, tables.q, tables.key_size, 0.0 if is_exact else _KEY_MARGIN), -1)
    error = plain.error_of_logits(xp, size, term_squares, scale, precision.working, steps, precision.logit)
    adding, is_narrow = precision.adding(problem.keys_seen, 0.5), problem.dtype.itemsize == 2
    # The total may be that of the rounded weights, and a kernel that truncates may cut them too.
    of_weights = precision.operand * (2.5 if problem.rounding == "truncate" else 1.25) + plain.FAST_EXP * is_narrow
    row_errors = _RowErrors(
        of_cap=_TANH_STEPS * precision.working * problem.softcap,
        fast_tanh=_fast_tanh(problem),
        cap=problem.softcap or math.inf,
        of_total=of_weights + 2 * adding + problem.keys_seen * precision.underflow,
        working=precision.working,
        logit=precision.logit,
        of_equal_weights=(plain.ROUNDED_ALIKE - 1) * precision.operand,
    )
    total, error, lse, lse_bound = _rows(xp, sums[..., -1:], top, size, error, tables.marks, tables.sinks, row_errors)

    coherence, are_exact = plain.ROUNDED_ALIKE if is_exact else 1.0, False
    if sample.call.distribution == FOUR_KEYS:
        # A kernel may split the keys where a row's range or its queries' own keys begin. That must not split a pair.
        period = pair_period(problem)
        are_whole = xp.asarray((batch.low % period != 1) & (batch.cached % period != 1))[:, None, None, :, None]
        coherence, are_exact = plain.ROUNDED_ALIKE, _has_exact_weights(xp, are_whole, top, total)
    errors = OutputErrors(coherence, are_exact, precision.operand, adding, precision.underflow)
    weighted, totals = (sums[..., :-1], squares[..., :-1]), (total, squares[..., -1:])
    value_squares, features = xp.sum(solver.values[1], 0)[0, :, :, None, None, :-1], Indexes(tables.v.shape[-1])
    out = plain.weighted_mean(xp, weighted, totals, value_squares, error, errors, plain.NO_STEPS, features)
    if has_peaks and has_faint_rows(problem):
        out = with_marked_rows(xp, out, tables.marks, precision.operand)
    if problem.sinks or problem.kv_dtype is not None:
        least = problem.dtype.smallest_normal if problem.subnormals == "flush" else problem.dtype.smallest
        out = _rescaled(xp, out, tables.v_scale, precision.operand, max(least, _LOST_WHEN_SQUARED))
    return out, Estimate(lse, lse_bound)


def _fast_tanh(problem: Serving) -> float:
    return _FAST_TANH if problem.softcap and problem.dtype.itemsize == 2 else 0.0


class _Solver:
    """Halves a set of rows until their logits fit the working memory."""

    def __init__(self, problem: Serving, xp: Arrays, tables: Tables, batch: Batch, ranges: tuple[Array, Array]) -> None:
        self._problem, self._xp, self._tables, self._batch, self._ranges = problem, xp, tables, batch, ranges
        self.values = plain.with_ones_and_squares(xp, tables.v)

    def solve(self, codes: slice, rows: slice) -> tuple[Array, Array]:
        """Each row's largest logit and largest size of one; and its Σp·v and Σp²·v², which end in Σp and Σp²."""
        low, high = self._batch.low[codes, rows], self._batch.high[codes, rows]
        start = int(low.min(initial=self._problem.kv_len - 1, where=high > low))
        keys = slice(start, int(high.max(initial=start + 1)))
        logits = low.size * math.prod(self._tables.q.shape[1:3]) * (keys.stop - keys.start)
        if 4 * logits <= self._xp.working_bytes or (len(low) == 1 and low.size <= _FEWEST_ROWS):
            return self._tile(codes, rows, keys)
        if len(low) > 1:
            axis, parts = 1, [self.solve(half, rows) for half in _halves(codes)]
        else:
            axis, parts = 4, [self.solve(codes, half) for half in _halves(rows)]
        tops, sums = (self._xp.concat(pieces, axis) for pieces in zip(*parts, strict=True))
        return tops, sums

    def _tile(self, codes: slice, rows: slice, keys: slice) -> tuple[Array, Array]:
        xp, problem, tables = self._xp, self._problem, self._tables
        q, ranges = tables.q[codes, :, :, rows], tuple(each[codes, :, :, rows] for each in self._ranges)
        lead, count = q.shape[:-1], keys.stop - keys.start
        heads = lead[0] * lead[1]
        k = tables.k[keys, codes].reshape(count, heads, problem.dim)
        products = xp.matmul(q.reshape(heads, -1, problem.dim), xp.permute(k, (1, 2, 0)))
        position, scale = Indexes(count, -1, keys.start), problem.scale * tables.k_scale
        logits_and_sizes = _logits(xp, products.reshape(*lead, count), position, ranges, scale, problem.softcap or None)
        tops = xp.max(logits_and_sizes, -1)
        weights = plain.weights_and_squares(xp, logits_and_sizes[0], tops[0])
        values = self.values[:, keys, codes].reshape(2, count, heads, -1).swapaxes(1, 2)
        sums = xp.matmul(weights.reshape(2, heads, -1, count), values)
        return tops, sums.reshape(2, *lead, -1)


def _halves(whole: slice) -> tuple[slice, slice]:
    middle = (whole.start + whole.stop) // 2
    return slice(whole.start, middle), slice(middle, whole.stop)


@elementwise
def _logits(
    xp: Math, product: Array, position: Array, seen: tuple[Array, ...], scale: Array, cap: Array | None
) -> Array:
    """The logit, and its size before the cap."""
    logit = scaled = scale * product
    if cap is not None:
        logit = cap * (1 - 2 / (xp.exp(2 * scaled / cap) + 1))
    is_seen = (position >= seen[0]) & (position < seen[1])
    return [xp.where(is_seen, logit, -math.inf), xp.where(is_seen, abs(scaled), 0.0)]


@elementwise
def _has_exact_weights(xp: Math, are_pairs_whole: Array, top: Array, total: Array) -> Array:
    return are_pairs_whole & (top == 0) & (xp.rint(total) != 3)


@elementwise
def _term_squares(xp: Math, q: Array, key_size: Array, margin: Array) -> Array:
    term = q * key_size * margin
    return term * term


@elementwise
def _rows(
    xp: Math, total: Array, top: Array, size: Array, error: Array, mark: Array, sink: Array | None, errors: _RowErrors
) -> tuple[Array, Array, Array, Array]:
    """Each row's total weight with its sink, the error of its logits, and its log-sum-exp with a bound.

    Libraries give -Inf or Inf for the log-sum-exp of no keys, and NaN or Inf for that of NaN.
    """
    # The logits of a level row have no long sum, and their rounding shows only beside a sink and in the log-sum-exp.
    capped = xp.minimum(size, errors.cap)
    error = xp.where(mark == LEVEL, errors.working * (4 + _LEVEL_STEPS * capped), error)
    error = error + errors.of_cap + errors.fast_tanh * capped
    alike = xp.where(mark == LEVEL, _LEVEL_ROUNDINGS * errors.logit * capped, 0.0)
    top = xp.where(top == -math.inf, 0.0, top)
    lse = top + xp.log(total)
    if sink is not None:
        error = error + 4 * errors.working * abs(sink)
        larger = xp.maximum(lse, sink)
        lse = larger + xp.log(xp.exp(lse - larger) + xp.exp(sink - larger))
        total = total + xp.exp(sink - top)
    bound = 2 * (error + alike) + errors.of_total + 8 * errors.working * abs(lse)
    error = error + xp.where(mark == LEVEL, errors.of_equal_weights, 0.0)
    if sink is not None:
        error = error + alike
    return total, error, lse, xp.where(xp.isfinite(lse), bound, ANY_NON_FINITE)


@elementwise
def _rescaled(xp: Math, out: Estimate, v_scale: Array, roundoff: Array, smallest: Array) -> Estimate:
    """Libraries apply V's scale, or the share of a sink, to an output that they have already rounded."""
    reference = out.reference * v_scale
    return Estimate(reference, out.bound * v_scale + roundoff * abs(reference) + smallest)

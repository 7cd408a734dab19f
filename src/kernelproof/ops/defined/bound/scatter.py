"""Measure how an output's errors scatter in the noisy runs, so that a kernel's errors can be judged together.

Only an output that depends on a 16-bit rounding needs this. Any other has a bound that shows what these tests would.
"""

from kernelproof.numerics.arrays import Array, Arrays, Indexes, Lookup, Math, elementwise
from kernelproof.numerics.formats import F16, F32, Format
from kernelproof.numerics.spread import Spread
from kernelproof.ops.defined.bound.distances import error_before_cast

_NOISE_PER_DEVIATION = 3.0  # A noisy step is off by 1.5 roundoffs, and a real rounding has a deviation of at most 0.58.
_ROUNDING_DEVIATION = 0.43  # In roundoffs. A kernel may round once where the reference does not.
_MOST_COUNTED = 8.0  # Roundoffs or deviations. A few values near zero must not decide a mean.
_CLIPPING_LOSS = 1.6  # Clipped errors may be less correlated than whole ones, by up to this factor.
# In deviations, how much may be one-sided. TF32 truncates, and a narrow sum loses small terms.
_ONE_SIDED, _ONE_SIDED_IF_DECLARED = 0.2, 3.0
_RERUN = 2.0  # Times the bias of the reference's own roundings, which values that cluster give them.
_F32_BIAS = 16 * F32.roundoff  # Of constants and quick functions.


class Scatter:
    """Adds up the errors of one output over the noisy runs."""

    def __init__(self, xp: Arrays, right: Array, fmt: Format) -> None:
        self._xp, self._right, self._shape, self._fmt = xp, right.reshape(-1), right.shape, fmt
        self._runs = 0
        self._squares: Array = 0.0  # Of each value's errors.
        self._run_sums: Array = 0.0  # The squares of each run's summed errors, with and without the values' signs.
        self._own_sums: Array = 0.0  # What those would come to if all errors were independent.

    def add(self, noisy: Array, runs: int) -> None:
        xp, limit = self._xp, _MOST_COUNTED * max(self._fmt.roundoff, F16.roundoff)
        squares, relative = _error_terms(xp, noisy.reshape(runs, -1), self._right, limit)
        by_run = xp.sum(relative, 2)
        self._runs += runs
        self._squares = self._squares + xp.sum(squares, 0)[0]
        self._run_sums = self._run_sums + xp.sum(by_run[:2] * by_run[:2], 1)
        self._own_sums = self._own_sums + xp.sum(by_run[2:], 1)

    def spread(self, rounded: Array, *, is_declared: bool) -> Spread:
        """`rounded` comes from a run with real roundings. `is_declared` says that the arithmetic may be cheaper."""
        xp = self._xp
        random, shared, errors = _deviations(
            xp, self._right, self._squares, float(self._runs), rounded.reshape(-1), fmt=self._fmt
        )
        totals = (Lookup(xp.sum(errors, 1).reshape(-1)), Lookup(self._run_sums.reshape(-1)))
        share = _ONE_SIDED_IF_DECLARED if is_declared else _ONE_SIDED
        one_sided, sharers = _dependence(
            xp, self._right, random, shared, *totals, self._own_sums.reshape(1), Indexes(1), share
        )
        return Spread(*[table.reshape(self._shape) for table in (random, one_sided, shared, sharers)])


@elementwise
def _error_terms(xp: Math, noisy: Array, right: Array, limit: Array) -> tuple[Array, Array]:
    error = xp.finite_or_zero(noisy - right)
    relative = xp.where(abs(right) > 0, xp.clip(error / right, -limit, limit), 0.0)
    return error * error, [relative, xp.where(right < 0, -relative, relative), relative * relative]


@elementwise
def _deviations(
    xp: Math, right: Array, squares: Array, runs: Array, rounded: Array, *, fmt: Format
) -> tuple[Array, Array, Array]:
    """The two parts of a deviation, and the terms of the mean error of the run with real roundings."""
    least = _ROUNDING_DEVIATION * fmt.roundoff * xp.finite_or_zero(abs(right))
    # The reference's own kernels may lose more than its steps show.
    least = xp.maximum(least, xp.finite_or_zero(error_before_cast(xp, rounded, right, fmt)))
    shared = xp.sqrt(squares / runs) / _NOISE_PER_DEVIATION
    random = xp.sqrt(xp.maximum(least * least - shared * shared, 0.0))
    error = (rounded - right) / xp.sqrt(random * random + shared * shared)
    counts = xp.isfinite(error) & (least > 0)
    error = xp.where(counts, xp.clip(error, -_MOST_COUNTED, _MOST_COUNTED), 0.0)
    return random, shared, [error, xp.where(right < 0, -error, error), xp.to_float(counts)]


@elementwise
def _dependence(
    xp: Math,
    right: Array,
    random: Array,
    shared: Array,
    errors: Lookup,
    run_sums: Lookup,
    own_sums: Array,
    zero: Array,
    share: Array,
) -> tuple[Array, Array]:
    """How much of an error may be one-sided, and how many values share one."""
    offset, outward, count = (xp.look_up(errors, zero + number) for number in range(3))
    bias = xp.maximum(abs(offset), abs(outward)) / xp.maximum(count, 1.0)
    one_sided = (share + _RERUN * bias) * xp.sqrt(random * random + shared * shared)
    inflation = xp.finite_or_zero(xp.maximum(xp.look_up(run_sums, zero), xp.look_up(run_sums, zero + 1)) / own_sums)
    return one_sided + _F32_BIAS * xp.finite_or_zero(abs(right)), 1 + _CLIPPING_LOSS * xp.maximum(inflation - 1, 0.0)

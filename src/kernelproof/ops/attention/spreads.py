"""What the errors of a correct 16-bit attention are made of, so that they can be judged together.

The bound of a wider type is too narrow to hide what these tests find.
"""

from typing import NamedTuple

from kernelproof.numerics.arrays import Array, Math, elementwise
from kernelproof.numerics.bounds import error_growth
from kernelproof.numerics.intervals import Estimate
from kernelproof.numerics.spread import Spread
from kernelproof.ops.attention.calls import QUERY_CODES
from kernelproof.ops.attention.problem import Attention
from kernelproof.ops.attention.reference import Precision
from kernelproof.ops.base import Pass
from kernelproof.ops.sample import Sample

# How many deviations of a correct kernel's error the bound of each output comes to.
_DEVIATIONS_IN_BOUND = {"out": 10.0, "dq": 20.0, "dk": 16.0, "dv": 14.0}
_ROUNDING_DEVIATION = 0.45  # In roundoffs.
_F32_STEPS = 128  # Roundoffs of a logit, of its exp and of the division, with the margin.


class _Factors(NamedTuple):
    """The parts of the error, as shares of the bound and of the reference."""

    random_of_bound: Array
    one_sided_of_bound: Array
    one_sided_of_value: Array
    shared_of_value: Array


def spread_of(
    problem: Attention, sample: Sample, output: str, estimate: Estimate, precision: Precision | None = None
) -> Spread | None:
    """The spread of an output, in the one call that judges its errors together."""
    is_first_ordinary_call = sample.call.kind is Pass.ACCURACY and sample.call.digit == 0
    if not (is_first_ordinary_call and problem.has_varied_narrow_weights):
        return None
    factors = _factors(problem, precision or Precision.of(problem, sample.sampling.units), output)
    random, one_sided, shared = _parts(sample.xp, estimate.reference, estimate.bound, factors)
    return Spread(random, one_sided, shared, sharers=estimate.reference.shape[-1])


def _factors(problem: Attention, precision: Precision, output: str) -> _Factors:
    sums_keys, variance = output in ("out", "dq"), problem.logit_deviation**2
    random_of_bound = (2 if precision.partial else 1) / _DEVIATIONS_IN_BOUND[output]

    # The features of a row share their weights, and the errors of the largest few scale them all alike. For normal
    # logits, sqrt(Σp⁴)/Σp² is about this power of the number of terms.
    terms = problem.keys_seen if sums_keys else min(problem.len, QUERY_CODES)
    if problem.mask != "none" or problem.reach is not None:
        terms = max(terms // 4, 1)
    if problem.varlen or problem.page or problem.window is not None:  # Many rows may have only a few keys.
        terms = 1
    concentration = terms ** (-0.25 / max(variance, 1))
    shared = concentration * (_ROUNDING_DEVIATION * precision.operand + 2 * precision.logit) + precision.partial / 2

    # Matrix units truncate the running sum, whose size follows the result and the root of its squared terms.
    length = problem.kv_len if sums_keys else problem.len * problem.heads // problem.kv_heads
    drift = 1.5 * precision.working * error_growth(length, precision.drift)
    term_size_of_bound = random_of_bound / (_ROUNDING_DEVIATION * precision.operand)
    # A rounded scale or denominator may be the same everywhere, and a kernel that truncates may cut its weights too.
    declared = (1 + variance) * precision.logit + precision.partial
    if problem.rounding == "truncate":
        declared += (1.5 if problem.backward else 1) * precision.operand
    one_sided = drift + _F32_STEPS * precision.working + declared
    return _Factors(random_of_bound, drift * term_size_of_bound, one_sided, shared)


@elementwise
def _parts(xp: Math, reference: Array, bound: Array, factors: _Factors) -> tuple[Array, Array, Array]:
    one_sided = factors.one_sided_of_bound * bound + factors.one_sided_of_value * abs(reference)
    return factors.random_of_bound * bound, one_sided, factors.shared_of_value * abs(reference)

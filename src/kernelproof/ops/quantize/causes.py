"""What a quantiser's wrong values show of their cause."""

import numpy as np

from kernelproof.ops.base import Pass
from kernelproof.ops.evidence import Cause, Evidence, explain_by_position
from kernelproof.ops.quantize import values
from kernelproof.ops.quantize.problem import MX_NAN, Quantize

_LOST_NAN = Cause.named(
    "a NaN is lost", ": neither its value nor its block's scale shows it; if that is meant, give nan=any"
)
_TIES = Cause.named("ties are not rounded to even")
_FLUSHED = Cause.named("subnormal results are flushed to zero")
_INVERSE = Cause.named("the scales are inverted", ": give the factor that restores x, so that out · scale is about x")
_MISSED_PEAK = Cause.named(
    "some blocks' maxima miss their largest magnitude", ", as when the sign is kept or some elements are skipped"
)
_SOME = slice(0, 1 << 10)  # Of the rows and the columns of the scales.


def explain(problem: Quantize, evidence: Evidence) -> list[Cause]:
    wrong = evidence.wrong
    distribution = evidence.sample.call.distribution if evidence.sample else ""
    if distribution == values.NAN and np.isfinite(wrong.got).all():
        is_nan_due = np.isnan(wrong.reference) | (problem.is_mx & (wrong.reference == MX_NAN))
        if is_nan_due.all():
            return [_LOST_NAN]
    if evidence.output.name == "scale" and problem.exponent != "none":
        steps = wrong.got - wrong.reference if problem.is_mx else wrong.got / wrong.reference
        for step, word in zip((1, -1) if problem.is_mx else (2, 0.5), ("large", "small"), strict=True):
            if (steps == step).all():
                where = " at or beside a power of two" if distribution == values.POWERS else ""
                advice = f"; the problem rounds it {problem.exponent}, as the key exponent says"
                return [Cause.named(f"the exponent is one too {word}{where}", advice)]
    if evidence.output.name == "out" and not problem.is_packed:
        is_subnormal = not problem.out.is_integer and (abs(wrong.reference) < problem.out.smallest_normal).all()
        if is_subnormal and not wrong.got.any():
            return [_FLUSHED]
        miss = abs(problem.out.round(wrong.reference) - wrong.reference)
        if (abs(wrong.got - wrong.reference) == miss).all():
            return [_TIES]
    return explain_by_position(problem, evidence) or _of_plain_scales(problem, evidence)


def _of_plain_scales(problem: Quantize, evidence: Evidence) -> list[Cause]:
    """Compare the kernel's scales with the few different ones that are right in the exact pass."""
    if evidence.sample is None or evidence.kind is not Pass.EXACT or problem.exponent != "none":
        return []
    right = np.unique(next(iter(evidence.sample.answers["scale"])).content.reference)
    scales = np.unique(evidence.read("scale", 0, _SOME, _SOME))[:, None]
    is_right = np.isclose(scales, right, rtol=2**-16, atol=0).any(1)
    if np.isclose(scales * right, 1, rtol=2**-16).any(1).all() and not is_right.all():
        return [_INVERSE]
    # A wrong constant would leave no scale right.
    are_too_small = evidence.output.name == "scale" and (evidence.wrong.got < 0.9 * evidence.wrong.low).all()
    return [_MISSED_PEAK] if are_too_small and is_right.any() else []

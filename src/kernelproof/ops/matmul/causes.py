"""Why a matmul's values are wrong: choose some of them, and try on those the hypotheses that apply."""

from collections.abc import Callable

import numpy as np

from kernelproof.ops import product_hypotheses as hypotheses
from kernelproof.ops.base import Pass
from kernelproof.ops.evidence import Cause, Evidence, explain_by_position
from kernelproof.ops.matmul.epilogue import PLAIN
from kernelproof.ops.matmul.problem import Matmul
from kernelproof.ops.matmul.scaling import UNSCALED
from kernelproof.ops.matmul.sparse_causes import wrong_index
from kernelproof.ops.matmul.sparsity import NEGATIVE_ZEROS
from kernelproof.ops.product_inquiry import FEWEST_SAMPLES, Inquiry, choose_values

_MISREAD_ZEROS = Cause.named(
    f"{NEGATIVE_ZEROS} change the result", ", as when a compressor compares bits with 0; `w * mask` leaves such zeros"
)


@np.errstate(all="ignore")
def explain(problem: Matmul, evidence: Evidence) -> list[Cause]:
    if evidence.sample is not None and evidence.sample.call.distribution == NEGATIVE_ZEROS:
        return [_MISREAD_ZEROS]
    is_scaled = any(scaling._replace(sparse="none") != UNSCALED for scaling in problem.scalings)
    if problem.epilogue != PLAIN or is_scaled or problem.out.kind == "f8":
        return explain_by_position(problem, evidence) or list(filter(None, [_wrong_factor(evidence)]))
    wrong = evidence.wrong
    if problem.c != "none" and not problem.beta and np.isnan(wrong.got).all() and evidence.kind is Pass.EXACT:
        return [Cause("C is read although beta is 0", "C, which holds NaN, is read although beta is 0")]
    if problem.sparse != "none" and (misplaced := wrong_index(problem, evidence)):
        return [misplaced]
    chosen = choose_values(evidence, problem.k)
    inquiry, count = Inquiry(problem.operands, problem.arithmetic, evidence, chosen), len(chosen)
    likely: list[Callable[[Inquiry], Cause | None]] = [
        hypotheses.rounded_early,
        hypotheses.rounding_mode,
        hypotheses.lost_range,
        hypotheses.other_scalars,
        hypotheses.ignored_strides,
        hypotheses.transposed_output,
        hypotheses.narrowed_inputs,
        hypotheses.misplaced,
        hypotheses.counted_terms,
        hypotheses.few_bits,
    ]
    if inquiry.only_long_sums or count < FEWEST_SAMPLES:
        likely = [hypotheses.counted_terms]
        if not inquiry.only_long_sums and count >= FEWEST_SAMPLES / 2:
            likely.append(hypotheses.narrowed_inputs)  # It has nothing to fit to the values, so it needs fewer.
    cause = next(filter(None, (hypothesis(inquiry) for hypothesis in [hypotheses.flush, *likely])), None)
    return list(filter(None, (hypotheses.overflowing_index(inquiry), cause)))


def _wrong_factor(evidence: Evidence) -> Cause | None:
    """What the values alone show of scales and epilogues."""
    distinct = evidence.distinct_values()
    got, reference = evidence.wrong.got[distinct], evidence.wrong.reference[distinct]
    usable = np.isfinite(got) & np.isfinite(reference) & (got != 0) & (reference != 0)
    if np.count_nonzero(usable) < max(FEWEST_SAMPLES, len(got) / 2):
        return None
    ratios, slack = got[usable] / reference[usable], 4 * evidence.output.format.roundoff
    middle = float(np.median(ratios))
    if (abs(ratios / middle - 1) < max(slack, 1e-3)).mean() > 0.9 and abs(middle - 1) > max(slack, 1e-3):
        text = f"the values are {middle:.3g} times the right ones, as when a scale is dropped or inverted"
        return Cause("the values are N times the right ones", text)
    powers = np.log2(abs(ratios))
    is_power_of_two = (abs(powers - np.rint(powers)) < slack) & (abs(powers) > 0.5)
    if evidence.kind is Pass.EXACT and slack < 0.1 and is_power_of_two.mean() > 0.9:
        return Cause.named("the values are off by various powers of two", ": another row's or column's scale is used")
    return None

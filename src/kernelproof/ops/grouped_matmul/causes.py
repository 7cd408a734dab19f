"""Why a grouped matmul is wrong: look for lost terms, which a narrow accumulator's bound would hold in a long sum."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from kernelproof.numerics.formats import Floats
from kernelproof.numerics.tensor_spec import TensorSpec
from kernelproof.ops import product_hypotheses as hypotheses
from kernelproof.ops.evidence import Cause, Evidence, explain_by_position
from kernelproof.ops.grouped_matmul.problem import BLOCK, BLOCK_MODES, GroupedMatmul
from kernelproof.ops.product_inquiry import FEWEST_SAMPLES, Inquiry, choose_values


@np.errstate(all="ignore")
def explain(problem: GroupedMatmul, evidence: Evidence) -> list[Cause]:
    return explain_by_position(problem, evidence) or list(filter(None, [_lost_terms(problem, evidence)]))


def _lost_terms(problem: GroupedMatmul, evidence: Evidence) -> Cause | None:
    """Try a plain matmul's hypotheses on one group, as on a batch with one dot product for each wrong value."""
    wrong, out, ends = evidence.wrong, evidence.output, np.cumsum(problem.groups)
    places = {}
    for number in choose_values(evidence, problem.k):
        place = dict(zip(out.axes, out.unfold(wrong.positions[number]), strict=True))
        places[number] = {"group": int(np.searchsorted(ends, place["m"], "right"))} | place
    terms = slice(None)
    if places and problem.group_axis == "k":  # Each group has terms of its own.
        group = int(np.bincount([place["group"] for place in places.values()]).argmax())
        places = {number: place for number, place in places.items() if place["group"] == group}
        terms = slice(ends[group] - problem.groups[group], ends[group])
    if len(places) < FEWEST_SAMPLES or not problem.k:
        return None

    def read(operand: str, batch: int, *_: slice, **__: object) -> Floats:
        factors = _scaled_line(problem, evidence, operand, places[np.intp(batch)])[terms]
        return factors[None] if operand == "a" else factors[:, None]

    positions = np.pad(np.arange(len(wrong.got))[:, None], ((0, 0), (0, 2)))
    as_batch = replace(evidence, wrong=replace(wrong, positions=positions), read=read)
    inquiry = Inquiry(problem.operands, problem.arithmetic, as_batch, np.array(list(places)))
    return hypotheses.lost_range(inquiry) or hypotheses.lost_tile(inquiry)


def _scaled_line(problem: GroupedMatmul, evidence: Evidence, operand: str, place: Mapping[str, int]) -> Floats:
    """The row of A, or the column of B, that goes into one output, times its scales."""
    line, name = _read_along(evidence, problem.operands[operand], "k", place), f"scale_{operand}"
    if name not in problem.scale_modes:
        return line
    mode = problem.scale_modes[name]
    if mode == "tensor":
        place = {**place, "m": 0, "n": 0}
    elif mode == "128x128":
        place = {**place, "n": place["n"] // BLOCK}
    scales = _read_along(evidence, problem.operands[name], "block", place)
    return line * (scales.repeat(BLOCK)[: problem.k] if mode in BLOCK_MODES else scales)


def _read_along(evidence: Evidence, spec: TensorSpec, along: str, place: Mapping[str, int]) -> Floats:
    """Read all of one axis of an operand, at `place` on the others, however the device has folded them."""
    parts = []
    for fold in spec.folds[1:]:
        start, step, length, stride = 0, 1, 1, 1
        for axis in reversed(fold):
            if spec.axes[axis] == along:
                step, length = stride, spec.shape[axis]
            else:
                start += place[spec.axes[axis]] * stride
            stride *= spec.shape[axis]
        parts.append(slice(start, start + step * length, step))
    return evidence.read(spec.name, 0, *parts).ravel()

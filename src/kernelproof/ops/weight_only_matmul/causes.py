"""Why a matmul with integer weights is wrong: try the usual ways to misread the weights, and then a plain matmul's."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernelproof.numerics.formats import Floats
from kernelproof.numerics.tensor_spec import TensorSpec, Triple, matrices
from kernelproof.ops import product_hypotheses as hypotheses
from kernelproof.ops.evidence import WHOLE, Cause, Evidence
from kernelproof.ops.product_inquiry import FEWEST_SAMPLES, Inquiry, choose_values
from kernelproof.ops.weight_only_matmul.numpy_kernel import unpacked
from kernelproof.ops.weight_only_matmul.problem import WeightOnlyMatmul
from kernelproof.ops.weight_only_matmul.samples import POWERS, SMALL_SCALES

_SWAPPED = Cause.named("the nibbles of each byte are swapped", ": the earlier term belongs in the low one")
_CAST_EARLY = Cause.named("a sum is cast to f16 before it is scaled", ", it seems; apply the scales in f32")
_SCALES_OF = "the scale of another group is used"
_ZEROS_OF = "the zero point of another group is used"


class _Columns(NamedTuple):
    """Some columns of the weights. Each field is [column, term]."""

    integers: NDArray[np.int64]
    zeros: NDArray[np.int64]
    scales: Floats

    @property
    def weights(self) -> Floats:
        return (self.integers - self.zeros) * self.scales


@np.errstate(all="ignore")
def explain(problem: WeightOnlyMatmul, evidence: Evidence) -> list[Cause]:
    is_a_large = evidence.sample is not None and evidence.sample.call.distribution == SMALL_SCALES
    if is_a_large and not np.isfinite(evidence.wrong.got).any():
        return [_CAST_EARLY]
    specs = {name: problem.operands[name] for name in ("a", "b", "out")}
    operands = {
        name: matrices(name, spec.format, _batch(1, spec.shape), _batch(0, spec.strides))
        for name, spec in specs.items()
    }
    positions = evidence.wrong.positions[:, [0, 2, 1]] if _is_transposed(specs["out"]) else evidence.wrong.positions
    wrong, chosen = replace(evidence.wrong, positions=positions), choose_values(evidence, problem.k)
    as_plain = replace(evidence, wrong=wrong, read=functools.partial(_read_as_plain, problem, evidence))
    inquiry = Inquiry(operands, problem.arithmetic, as_plain, chosen)
    cause = None
    if len(chosen) >= FEWEST_SAMPLES and problem.k:
        each = [_read_columns(problem, evidence, slice(column, column + 1)) for column in positions[chosen, 2]]
        columns = _Columns(*map(np.concatenate, zip(*each, strict=True)))
        cause = (
            _misreading(problem, inquiry, columns)
            or _one_misread_value(inquiry, "weight", columns.integers, columns.scales)
            or _one_misread_value(inquiry, "zero point", columns.zeros, -columns.scales)
            or hypotheses.rounding_mode(inquiry)
            or hypotheses.lost_range(inquiry)
            or hypotheses.lost_tile(inquiry)
            or hypotheses.misplaced(inquiry)
        )
        # By this call, exact ones have shown that each weight is read rightly. What is left is the sum's rounding.
        if not cause and evidence.sample and evidence.sample.call.distribution == POWERS:
            cause = hypotheses.few_bits(inquiry, "partials=")
    return list(filter(None, (hypotheses.overflowing_index(inquiry), cause)))


def _misreading(problem: WeightOnlyMatmul, inquiry: Inquiry, columns: _Columns) -> Cause | None:
    a, right = inquiry.factors
    for guesses in (_of_integers, _of_zero_points, _of_groups):
        for cause, misread in guesses(problem, columns):
            if inquiry.is_explained_by((a * (misread.weights - right)).sum(axis=1)):
                return cause
    return None


def _of_integers(problem: WeightOnlyMatmul, columns: _Columns) -> Iterator[tuple[Cause, _Columns]]:
    weight_type, half = problem.dtype_b, 2 ** (problem.dtype_b.bits - 1)
    if weight_type.bits == 4 and not problem.k % 2:
        yield _SWAPPED, columns._replace(integers=columns.integers[:, np.arange(problem.k) ^ 1])
    is_signed = weight_type.least < 0
    least, due, taken = (0, "signed", "unsigned") if is_signed else (-half, "unsigned", "signed")
    integers, zeros = ((each - least) % (2 * half) + least for each in (columns.integers, columns.zeros))
    # Without zero points, a kernel that has the wrong type may well subtract the middle of that type.
    for misread_zeros in (columns.zeros, zeros if problem.zeros_b else np.full_like(zeros, least + half)):
        yield Cause.named(f"{due} weights are read as {taken}"), _Columns(integers, misread_zeros, columns.scales)
    if problem.zeros_b:
        yield Cause.named(f"{due} zero points are read as {taken}"), columns._replace(zeros=zeros)


def _of_zero_points(problem: WeightOnlyMatmul, columns: _Columns) -> Iterator[tuple[Cause, _Columns]]:
    least, count = problem.dtype_b.least, 2**problem.dtype_b.bits
    for step, word in ((1, "large"), (-1, "small")):
        cause = Cause.named(f"the zero points are one too {word}", "; GPTQ's first format stores each less one")
        yield cause, columns._replace(zeros=columns.zeros + step)
        yield cause, columns._replace(zeros=(columns.zeros + step - least) % count + least)
    for assumed in (0, problem.dtype_b.middle):
        cause = Cause.named("the zero points are ignored", f": {assumed} is subtracted from every weight")
        yield cause, columns._replace(zeros=np.full_like(columns.zeros, assumed))


def _of_groups(problem: WeightOnlyMatmul, columns: _Columns) -> Iterator[tuple[Cause, _Columns]]:
    yield Cause.named("the scales are ignored"), columns._replace(scales=np.ones_like(columns.scales))
    yield Cause.named("the signs of the scales are lost"), columns._replace(scales=abs(columns.scales))
    group, last = np.arange(problem.k) // problem.group_length, problem.group_count - 1
    mix_ups = {
        "the first group's serves all": np.zeros_like(group),
        "one serves two groups": group // 2 * 2,
        "the groups are taken to be twice as long": group // 2,
        "each group gets that of the next": np.minimum(group + 1, last),
        "each group gets that of the one before": np.maximum(group - 1, 0),
        "the last group gets that of the one before": np.minimum(group, max(last - 1, 0)),
    }
    for how, used in mix_ups.items():
        terms = used * problem.group_length
        scales, zeros = columns.scales[:, terms], columns.zeros[:, terms]
        yield Cause.named(_SCALES_OF, f": {how}"), columns._replace(scales=scales)
        yield Cause.named(_ZEROS_OF, f": {how}"), columns._replace(zeros=zeros)
        yield Cause.named(_SCALES_OF, f", with its zero point: {how}"), _Columns(columns.integers, zeros, scales)


def _one_misread_value(inquiry: Inquiry, what: str, integers: NDArray[np.int64], scales: Floats) -> Cause | None:
    """Find one value of some integers that is taken for another, as a conversion may do at an end of its range."""
    values, codes = np.unique(integers, return_inverse=True)
    rows = zip(codes.reshape(integers.shape), inquiry.factors[0] * scales, strict=True)
    slopes = np.array([np.bincount(of_terms, factors, len(values)) for of_terms, factors in rows])
    for value, slope in zip(values, slopes.T, strict=True):
        fitted = np.rint(slope @ inquiry.error / (slope @ slope))
        if not (slope.all() and np.isfinite(fitted)):
            continue
        # The fit overrates a step that is smaller than the output's rounding, as only large errors show at all.
        for step in (1, -1, fitted, fitted - 1, fitted + 1):
            if inquiry.is_explained_by(step * slope, 2 * FEWEST_SAMPLES):
                return Cause(f"the {what} N is read as N", f"the {what} {value} is read as {value + int(step)}")
    return None


def _read_columns(problem: WeightOnlyMatmul, evidence: Evidence, cols: slice) -> _Columns:
    def for_each_term(operand: str, absent: int) -> Floats:
        if operand not in problem.operands:
            return np.full(integers.shape, float(absent))
        return _read(problem, evidence, operand, WHOLE, cols)[np.arange(problem.k) // problem.group_length]

    stored = _read(problem, evidence, "b", WHOLE, cols).astype(np.int64)
    integers = unpacked(stored, problem).astype(np.int64) if problem.pack else stored
    zeros = for_each_term("zeros_b", problem.dtype_b.middle).astype(np.int64)
    return _Columns(integers.T, zeros.T, for_each_term("scale_b", 1).T)


def _read_as_plain(
    problem: WeightOnlyMatmul,
    evidence: Evidence,
    operand: str,
    batch: int,
    rows: slice = WHOLE,
    cols: slice = WHOLE,
    *,
    strides: Triple | None = None,
) -> Floats:
    """Read the operands of the plain matmul whose B holds the dequantised weights. `strides` is not followed."""
    if operand == "b":
        return _read_columns(problem, evidence, cols).weights.T[rows]
    return _read(problem, evidence, operand, rows, cols)


def _read(problem: WeightOnlyMatmul, evidence: Evidence, operand: str, rows: slice, cols: slice) -> Floats:
    """Read part of a matrix by the indexes that the kernel uses."""
    if _is_transposed(problem.operands[operand]):
        return evidence.read(operand, 0, cols, rows).T
    return evidence.read(operand, 0, rows, cols)


def _is_transposed(matrix: TensorSpec) -> bool:
    """Whether the device has folded a matrix's columns into rows, or its rows into columns."""
    return matrix.folds[1] == (1,) or matrix.folds[2] == (0,)


def _batch(first: int, pair: tuple[int, ...]) -> Triple:
    return first, pair[0], pair[1]

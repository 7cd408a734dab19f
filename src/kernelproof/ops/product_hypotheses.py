"""Hypotheses on why a product of two matrices is wrong. Each must predict the values that the kernel gave."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelproof.numerics.dot_products import may_hide_terms
from kernelproof.numerics.formats import F16, F32, Floats
from kernelproof.numerics.tensor_spec import Triple
from kernelproof.ops.base import Pass
from kernelproof.ops.evidence import Cause, index_overflow
from kernelproof.ops.product_inquiry import FEWEST_SAMPLES, MOST_TERMS, Inquiry, only
from kernelproof.ops.sample import Sample

_NEIGHBOURS = 256  # Rows on each side that a misplaced one is looked for in.
_COMPARED = 64  # Values of a row that must match.
_TILES_TRIED = 8  # Of each length, those that come nearest to the errors.
_MOST_ROUNDOFFS = 6  # Of the terms' size: what 32 roundings come to in the values that they put out of bounds.
_NARROW_INPUTS = {11: "TF32 or f16", 8: "bf16", 24: "f32"}


def _counting_cell(sample: Sample | None) -> tuple[Triple, float] | None:
    """An output whose terms are all 1 or all -1, and its right value. The code of ones is the first of each side."""
    if sample is None or sample.ones_code_count is None:
        return None
    first = next(iter(sample.answers["out"]))
    maps: tuple[Any, Any] = (first.rows, first.columns)
    rows, columns = (np.broadcast_to(codes, (first.shape[0], codes.shape[1])) for codes in maps)
    row_is_ones, column_is_ones = rows % sample.ones_code_count[0] == 0, columns % sample.ones_code_count[1] == 0
    for batch in np.flatnonzero(row_is_ones.any(axis=1) & column_is_ones.any(axis=1))[:1]:
        row, column = int(row_is_ones[batch].argmax()), int(column_is_ones[batch].argmax())
        return (int(batch), row, column), float(first.content.reference[rows[batch, row], columns[batch, column]])
    return None


def overflowing_index(inquiry: Inquiry) -> Cause | None:
    """The wrong values begin where some operand's offsets outgrow 32 bits."""
    positions = inquiry.evidence.wrong.positions
    if 65535 <= positions[:, 0].min() <= 65536:
        return Cause.named("the wrong values begin at batch 65,535", ", where a grid dimension ends")
    shared = (("out", (1, 1, 1)), ("a", (1, 1, 0)), ("b", (1, 0, 1)))
    return next(filter(None, (index_overflow(positions, inquiry.operands[name], free) for name, free in shared)), None)


def flush(inquiry: Inquiry) -> Cause | None:
    """Subnormal inputs, or results, are taken for zero."""
    if not len(inquiry.chosen) or inquiry.arithmetic.is_integer or inquiry.evidence.kind not in (Pass.SPECIAL, None):
        return None
    a, b = (
        np.where(abs(factor) < fmt.smallest_normal, 0, factor)
        for factor, fmt in zip(inquiry.factors, inquiry.arithmetic.dtypes, strict=True)
    )
    without = inquiry.arithmetic.alpha * (a * b).sum(axis=1) + inquiry.addend
    tiny = abs(inquiry.evidence.wrong.reference[inquiry.chosen]) < inquiry.arithmetic.out.smallest_normal
    if inquiry.predicts(without) or (tiny & (inquiry.got == 0)).all():
        return Cause.named(
            "subnormal values are flushed to zero", "; if that is intended, declare subnormals=flush", "subnormals"
        )
    return None


def rounded_early(inquiry: Inquiry) -> Cause | None:
    """Something that the epilogue should hold at full width goes through the output's type."""
    alpha, beta, out = inquiry.arithmetic.alpha, inquiry.arithmetic.beta, inquiry.arithmetic.out
    product = inquiry.terms.sum(axis=1)
    c = inquiry.addend / beta if beta else 0.0
    # Of predictions that fit equally well, the first is named. A rounded product comes before a rounded alpha,
    # which would give the same wrong values but also make others wrong.
    predictions = {
        "alpha·A·B is rounded to {} before C is added": out.round(alpha * product) + inquiry.addend,
        "A·B is rounded to {} before it is scaled": alpha * out.round(product) + inquiry.addend,
        "alpha or beta is rounded to {}": out.round(alpha) * product + out.round(beta) * c,
        "alpha·A·B and beta·C are each rounded to {}": out.round(alpha * product) + out.round(inquiry.addend),
    }
    if out.is_integer or out.precision >= inquiry.arithmetic.narrowest.precision:
        return None
    shares = {step: (out.round(value) == inquiry.got).mean() for step, value in predictions.items()}
    step = max(shares, key=shares.__getitem__)
    if shares[step] < 0.9:
        return None
    advice = f"; if that is intended, declare partials={out}"
    return Cause(step.format("the output's type"), step.format(out) + advice, "partials")


def other_scalars(inquiry: Inquiry) -> Cause | None:
    """The kernel used another alpha or beta."""
    alpha, beta = inquiry.arithmetic.alpha, inquiry.arithmetic.beta
    product = inquiry.terms.sum(axis=1)
    c = inquiry.addend / beta if beta else np.zeros_like(product)
    fitted = np.linalg.lstsq(np.stack([product, c], axis=1), inquiry.got)[0]
    for x, y in ((1.0, beta), (alpha, 0.0), (alpha, 1.0), (1.0, 1.0), (1.0, 0.0), (-alpha, -beta), fitted):
        if (x or y) and inquiry.predicts(x * product + y * c) and len(set(inquiry.got)) > 2:
            if (x, y) == (-alpha, -beta):
                return Cause.named("the signs are flipped")
            pairs = (("alpha", x, alpha), ("beta", y, beta))
            changed = [(key, used, due) for key, used, due in pairs if abs(used - due) > 1e-3 * abs(due)]
            if not changed or _may_be_truncated_sums(inquiry, x):
                return None
            name = "the values are as if " + " and ".join(f"{key} were N" for key, _, _ in changed)
            values = " and ".join(f"{key} were {used:.4g}, not {due:g}" for key, used, due in changed)
            return Cause(name, f"the values are as if {values}")
    return None


def _may_be_truncated_sums(inquiry: Inquiry, used_alpha: float) -> bool:
    """A matrix unit truncates its sums of FP8 products, which makes them a little small, as a lower alpha would."""
    arithmetic = inquiry.arithmetic
    shortfall = 1 - used_alpha / arithmetic.alpha if arithmetic.alpha else 0.0
    return arithmetic.is_fp8 and not arithmetic.fast_acc and 1e-3 < shortfall < 1 / 64


def rounding_mode(inquiry: Inquiry) -> Cause | None:
    wrong, out = inquiry.evidence.wrong, inquiry.arithmetic.out
    one_step = abs(out.encode(wrong.got).astype(np.int64) - out.encode(wrong.reference)) == 1
    inexact = wrong.reference != out.round(wrong.reference)
    # A value near zero may be several steps off by the error of its sum alone.
    chosen = one_step & (abs(wrong.got - wrong.reference) <= abs(wrong.got - out.round(wrong.reference)))
    if chosen.mean() < 0.98 or (inquiry.evidence.kind is Pass.EXACT and not inexact.all()):
        return None
    reference = wrong.reference[chosen]
    error = wrong.got[chosen] - reference
    if (error * reference < 0).all():
        return Cause.named("the result is truncated towards zero", ", not rounded to nearest", "rounding")
    if (abs(error) == abs(reference - out.round(reference))).all():
        return Cause.named("ties are not rounded to even")
    return None


def lost_range(inquiry: Inquiry) -> Cause | None:
    """A run of terms is missing, or counted twice."""
    k = inquiry.terms.shape[1]
    if not k or not inquiry.arithmetic.alpha or not inquiry.got.any():
        return None
    prefix = np.zeros((len(inquiry.chosen), k + 1))
    np.cumsum(inquiry.arithmetic.alpha * inquiry.terms, axis=1, out=prefix[:, 1:])
    whole = prefix[:, -1] + inquiry.addend
    at_ends, inside = [], []
    for sign, what in ((-1, "missing"), (1, "counted twice")):
        tails = inquiry.fits(whole[:, None] + sign * (prefix[:, -1:] - prefix[:, :-1]))
        heads = inquiry.fits(whole[:, None] + sign * prefix[:, 1:])
        at_ends += [(k - int(start), int(start), what) for start in np.flatnonzero(tails)]
        at_ends += [(int(last) + 1, 0, what) for last in np.flatnonzero(heads)]
        inside += [
            (end - start, start, what)
            for start, end in _inner_runs(inquiry, sign * (inquiry.got - whole), prefix)
            if inquiry.predicts(whole + sign * (prefix[:, end] - prefix[:, start]))
        ]
    at_ends, inside = ([run for run in runs if run[0] < k] for runs in (at_ends, inside))  # All of K is a scale.
    # Where terms cancel in pairs, to lose one looks the same as to repeat its twin.
    runs = [min(at_ends)] if at_ends else [run for run in inside if run[0] == min(inside)[0]][:2]
    texts = [_describe_run(*run) for run in runs]
    return Cause(f"N terms are {runs[0][2]}", ", or ".join(texts)) if runs else None


def lost_tile(inquiry: Inquiry) -> Cause | None:
    """A term, or an aligned run of them, is missing anywhere, even if the output's rounding is larger than that."""
    k = inquiry.terms.shape[1]
    for length in (2**power for power in range(max(k - 1, 0).bit_length())):
        tiles = np.add.reduceat(inquiry.terms, np.arange(0, k, length), axis=1)
        misses = np.linalg.norm(inquiry.error[:, None] + inquiry.arithmetic.alpha * tiles, axis=0)
        for tile in map(int, misses.argsort()[:_TILES_TRIED]):
            if inquiry.is_explained_by(-tiles[:, tile], 2 * FEWEST_SAMPLES):
                start = tile * length
                return Cause("N terms are missing", _describe_run(min(length, k - start), start, "missing"))
    return None


def counted_terms(inquiry: Inquiry) -> Cause | None:
    """Where every term is 1, the output is the number of terms that were added."""
    alpha = inquiry.arithmetic.alpha
    cell = _counting_cell(inquiry.evidence.sample) if alpha else None
    if cell is None:
        return None
    (batch, row, col), reference = cell
    k = inquiry.operands["a"].folded_shape[2]
    got = inquiry.evidence.read("out", batch, only(row), only(col)).item()
    added = k + (got - reference) / math.copysign(alpha, inquiry.product(batch, only(row), only(col)).item())
    if not (0 < added < 2 * k and added.is_integer()) or added == k:
        return None
    count = f"a sum of {k:,} ones gave {added:,.0f}"
    if inquiry.only_long_sums:
        text = f"{count}, while sums that stay small are right: the accumulator is too narrow"
        return Cause("the accumulator is too narrow", text, "fast_acc" if inquiry.arithmetic.is_fp8 else "partials")
    lost = abs(k - int(added))
    if len(inquiry.chosen) and np.median(abs(inquiry.error)) > 10 * math.sqrt(lost) * abs(alpha):
        return None  # The other outputs are further off than so few terms could put them.
    what = "missing" if added < k else "counted twice"
    return Cause(f"N terms are {what}", f"{_terms(lost)} {what}: {count}")


def ignored_strides(inquiry: Inquiry) -> Cause | None:
    for name in ("a", "b", "c")[: 3 if inquiry.arithmetic.beta else 2]:
        _, height, width = inquiry.operands[name].folded_shape
        for order, strides in (("row", (height * width, width, 1)), ("column", (height * width, 1, height))):
            if strides != inquiry.operands[name].folded_strides:
                a, b = inquiry.factors_with({name: strides})
                addend = inquiry.arithmetic.beta * inquiry.c_with(strides) if name == "c" else inquiry.addend
                if inquiry.predicts(inquiry.arithmetic.alpha * (a * b).sum(axis=1) + addend):
                    return Cause.named(
                        f"{name.upper()} is read as contiguous and {order}-major", ": its strides are ignored"
                    )
    return None


def transposed_output(inquiry: Inquiry) -> Cause | None:
    _, m, n = inquiry.operands["out"].folded_shape
    if m != n or inquiry.arithmetic.beta:
        return None
    mirrored = [inquiry.product(batch, only(col), only(row)).item() for batch, row, col in inquiry.positions]
    return Cause.named("the output is transposed") if inquiry.predicts(np.array(mirrored)) else None


def misplaced(inquiry: Inquiry) -> Cause | None:
    """A row, column or batch holds the results that belong to another."""
    if inquiry.arithmetic.beta or not inquiry.got.any():
        return None
    batches, m, n = inquiry.operands["out"].folded_shape
    read, reach = inquiry.evidence.read, min(_NEIGHBOURS, MOST_TERMS // (4 * max(inquiry.terms.shape[1], 1)))
    width = min(_COMPARED, reach)
    batch, row, col = inquiry.positions[0]
    slack = np.median(inquiry.slack)
    rows, cols = slice(row, row + width), slice(col, col + width)

    def matches(due: Floats, got: Floats) -> NDArray[np.bool_]:
        close = abs(due - got) <= 2 * slack + inquiry.half_step(got)
        return np.asarray(close.all(axis=-1) & (got.size >= 2 * FEWEST_SAMPLES))

    got = read("out", batch, rows, cols).ravel()
    for other in dict.fromkeys((0, batch - 1, batch + 1)):
        if 0 <= other < batches and other != batch and matches(inquiry.product(other, rows, cols).ravel(), got):
            return Cause.named("wrong batch", f": batch {batch} holds the results of batch {other}")
    for what, at, length in (("row", row, m), ("column", col, n)):
        for start in dict.fromkeys((max(0, at - reach), 0)):
            near = slice(start, min(length, start + 2 * reach + 1))
            if what == "row":
                hits = matches(inquiry.product(batch, near, cols), read("out", batch, only(row), cols))
            else:
                hits = matches(inquiry.product(batch, rows, near).T, read("out", batch, rows, only(col)).T)
            others = [start + int(hit) for hit in np.flatnonzero(hits)]
            if at in others:  # It is in its place, and only a little off.
                return None
            if others:
                nearest = min(others, key=lambda other: abs(other - at))
                # Far-apart rows can carry the same data, so only a near match names the row.
                source = f"{what} {nearest}" if abs(nearest - at) <= 16 or length <= 128 else f"another {what}"
                return Cause.named(f"wrong {what}", f": {what} {at} holds the results of {source}")
    return None


def narrowed_inputs(inquiry: Inquiry) -> Cause | None:
    a, b = inquiry.factors
    for bits, names in _NARROW_INPUTS.items():
        for rounding in (np.rint, np.trunc) if bits < inquiry.arithmetic.dtypes[0].precision else ():
            terms = _narrow(a, bits, rounding) * _narrow(b, bits, rounding)
            predicted = inquiry.arithmetic.alpha * terms.sum(axis=1) + inquiry.addend
            if np.linalg.norm(predicted - inquiry.got) < np.linalg.norm(inquiry.error) / 3:
                more = f": the inputs are rounded to {names} first"
                if bits == 11 and inquiry.arithmetic.acc is F32:
                    return _few_bits(bits, f"{more}; if TF32 is intended, declare tf32=1", "tf32")
                return _few_bits(bits, more)
    return None


def few_bits(inquiry: Inquiry, keys: str = "acc= or partials=") -> Cause | None:
    """Errors that are small beside the terms, as rounding errors are. `keys` can declare such arithmetic."""
    size = np.hypot(inquiry.arithmetic.alpha * np.linalg.norm(inquiry.terms, axis=1), inquiry.addend)
    relative = math.sqrt(np.mean((inquiry.error / np.maximum(size, abs(inquiry.got))) ** 2))
    if not 0 < relative < 1 / 16 or inquiry.arithmetic.is_integer:
        return None
    terms = (abs(inquiry.arithmetic.alpha * inquiry.terms).max(axis=1, initial=0), abs(inquiry.addend))
    if any(abs(abs(inquiry.error) / part - 1).max() < 0.8 for part in terms):
        return None  # The errors are the size of one whole term, or of C, so they are no rounding errors.
    bits, narrowest = int(-math.log2(relative)), inquiry.arithmetic.narrowest
    advice = f"; if so, and intended, declare it with {keys}" if inquiry.arithmetic.out.itemsize == 2 else ""
    more = f", as when sums pass through a type narrower than {narrowest}{advice}"
    return _few_bits(bits, more, _declaration_that_costs(inquiry, relative))


def _declaration_that_costs(inquiry: Inquiry, relative: float) -> str:
    """The cheaper arithmetic that is likely to err by so much. Its bound is wider, and may hold lost terms too."""
    arithmetic = inquiry.arithmetic
    if arithmetic.is_fp8 and not arithmetic.fast_acc:
        return "fast_acc"
    if arithmetic.dtypes == (F32, F32) and arithmetic.out.itemsize > 2:
        return "tf32" if relative <= _MOST_ROUNDOFFS * F16.roundoff else ""
    if inquiry.evidence.kind is Pass.EXACT and may_hide_terms(inquiry.terms.shape[1], arithmetic.out):
        return ""
    return "partials" if relative <= _MOST_ROUNDOFFS * arithmetic.out.roundoff else ""


def _inner_runs(inquiry: Inquiry, gap: Floats, prefix: Floats) -> list[tuple[int, int]]:
    """Candidates for start and end, where the terms between them add up to `gap` in every sample.

    On whole numbers, one random projection of the samples turns the search into a sort.
    """
    if inquiry.evidence.kind is not Pass.EXACT or len(gap) < 3 * FEWEST_SAMPLES:
        return []
    weights = np.random.default_rng(0).integers(1 << 62, size=len(gap))
    alpha = inquiry.arithmetic.alpha
    marks = weights @ np.rint(prefix / alpha).astype(np.int64)
    _, starts, ends = np.intersect1d(
        marks + weights @ np.rint(gap / alpha).astype(np.int64), marks, return_indices=True
    )
    return [(int(start), int(end)) for start, end in zip(starts[:64], ends, strict=False) if start < end]


def _describe_run(count: int, start: int, what: str) -> str:
    """Say which terms are missing, or counted twice."""
    return f"{_terms(count)} {what}: k = {start}" + (f" to {start + count - 1}" if count > 1 else "")


def _few_bits(bits: int, more: str, declaration: str = "") -> Cause:
    return Cause("only N bits are correct", f"only {bits} bits are correct{more}", declaration)


def _terms(count: int) -> str:
    return "1 term is" if count == 1 else f"{count:,} terms are"


def _narrow(values: Floats, bits: int, rounding: np.ufunc) -> Floats:
    fraction, exponent = np.frexp(values)
    return np.asarray(np.ldexp(rounding(np.ldexp(fraction, bits)), exponent - bits))

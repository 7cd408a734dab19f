"""Hypotheses on why a product of two matrices is wrong. Each must predict the values that the kernel gave."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelproof.numerics.dot_products import Arithmetic, may_hide_terms
from kernelproof.numerics.formats import F16, F32, Floats
from kernelproof.numerics.tensor_spec import TensorSpec, Triple
from kernelproof.ops.base import Pass
from kernelproof.ops.evidence import Cause, Evidence, WrongValues, index_overflow
from kernelproof.ops.sample import Sample

FEWEST_SAMPLES = 8  # With fewer, a hypothesis may fit by chance.
_MOST_TERMS = 1 << 21  # Over all samples. Past this, K is too long to try hypotheses on.
_SAMPLES = 48
_NEIGHBOURS = 256  # Rows on each side that a misplaced one is looked for in.
_COMPARED = 64  # Values of a row that must match.
_TILES_TRIED = 8  # Of each length, those that come nearest to the errors.
_MOST_ROUNDOFFS = 6  # Of the terms' size: what 32 roundings come to in the values that they put out of bounds.
_NARROW_INPUTS = {11: "TF32 or f16", 8: "bf16", 24: "f32"}


def choose_values(wrong: WrongValues, k: int, most: int = _SAMPLES) -> NDArray[np.intp]:
    """Choose finite wrong values to look into, spread over all of them."""
    finite = np.flatnonzero(np.isfinite(wrong.got) & np.isfinite(wrong.low) & np.isfinite(wrong.high))
    count = min(len(finite), most, _MOST_TERMS // max(k, 1))
    return np.take(finite, np.linspace(0, len(finite) - 1, count).astype(np.intp))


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


@dataclass(frozen=True)
class Inquiry:
    """The hypotheses, each a method, and the terms of some wrong values that they are tried on."""

    operands: Mapping[str, TensorSpec]
    arithmetic: Arithmetic
    evidence: Evidence
    chosen: NDArray[np.intp]  # Which of the wrong values are looked into.

    def index_overflow(self) -> Cause | None:
        """The wrong values begin where some operand's offsets outgrow 32 bits."""
        positions = self.evidence.wrong.positions
        if 65535 <= positions[:, 0].min() <= 65536:
            return Cause.named("the wrong values begin at batch 65,535", ", where a grid dimension ends")
        shared = (("out", (1, 1, 1)), ("a", (1, 1, 0)), ("b", (1, 0, 1)))
        return next(filter(None, (index_overflow(positions, self.operands[name], free) for name, free in shared)), None)

    def flush(self) -> Cause | None:
        """Subnormal inputs, or results, are taken for zero."""
        if not len(self.chosen) or self.arithmetic.is_integer or self.evidence.kind not in (Pass.SPECIAL, None):
            return None
        a, b = (
            np.where(abs(factor) < fmt.smallest_normal, 0, factor)
            for factor, fmt in zip(self.factors, self.arithmetic.dtypes, strict=True)
        )
        without = self.arithmetic.alpha * (a * b).sum(axis=1) + self._addend
        tiny = abs(self.evidence.wrong.reference[self.chosen]) < self.arithmetic.out.smallest_normal
        if self._predicts(without) or (tiny & (self._got == 0)).all():
            return Cause.named(
                "subnormal values are flushed to zero", "; if that is intended, declare subnormals=flush", "subnormals"
            )
        return None

    def rounded_early(self) -> Cause | None:
        """Something that the epilogue should hold at full width goes through the output's type."""
        alpha, beta, out = self.arithmetic.alpha, self.arithmetic.beta, self.arithmetic.out
        product = self._terms.sum(axis=1)
        c = self._addend / beta if beta else 0.0
        predictions = {
            "alpha or beta is rounded to {}": out.round(alpha) * product + out.round(beta) * c,
            "alpha·A·B is rounded to {} before C is added": out.round(alpha * product) + self._addend,
            "A·B is rounded to {} before it is scaled": alpha * out.round(product) + self._addend,
            "alpha·A·B and beta·C are each rounded to {}": out.round(alpha * product) + out.round(self._addend),
        }
        if out.is_integer or out.precision >= self.arithmetic.narrowest.precision:
            return None
        for step, value in predictions.items():
            if (out.round(value) == self._got).mean() >= 0.9:
                advice = f"; if that is intended, declare partials={out}"
                return Cause(step.format("the output's type"), step.format(out) + advice, "partials")
        return None

    def scalars(self) -> Cause | None:
        """The kernel used another alpha or beta."""
        alpha, beta = self.arithmetic.alpha, self.arithmetic.beta
        product = self._terms.sum(axis=1)
        c = self._addend / beta if beta else np.zeros_like(product)
        fitted = np.linalg.lstsq(np.stack([product, c], axis=1), self._got)[0]
        for x, y in ((1.0, beta), (alpha, 0.0), (alpha, 1.0), (1.0, 1.0), (1.0, 0.0), (-alpha, -beta), fitted):
            if (x or y) and self._predicts(x * product + y * c) and len(set(self._got)) > 2:
                if (x, y) == (-alpha, -beta):
                    return Cause.named("the signs are flipped")
                pairs = (("alpha", x, alpha), ("beta", y, beta))
                changed = [(key, used, due) for key, used, due in pairs if abs(used - due) > 1e-3 * abs(due)]
                if not changed:
                    return None
                name = "the values are as if " + " and ".join(f"{key} were N" for key, _, _ in changed)
                values = " and ".join(f"{key} were {used:.4g}, not {due:g}" for key, used, due in changed)
                return Cause(name, f"the values are as if {values}")
        return None

    def rounding_mode(self) -> Cause | None:
        wrong, out = self.evidence.wrong, self.arithmetic.out
        one_step = abs(out.encode(wrong.got).astype(np.int64) - out.encode(wrong.reference)) == 1
        inexact = wrong.reference != out.round(wrong.reference)
        # A value near zero may be several steps off by the error of its sum alone.
        chosen = one_step & (abs(wrong.got - wrong.reference) <= abs(wrong.got - out.round(wrong.reference)))
        if chosen.mean() < 0.98 or (self.evidence.kind is Pass.EXACT and not inexact.all()):
            return None
        reference = wrong.reference[chosen]
        error = wrong.got[chosen] - reference
        if (error * reference < 0).all():
            return Cause.named("the result is truncated towards zero", ", not rounded to nearest", "rounding")
        if (abs(error) == abs(reference - out.round(reference))).all():
            return Cause.named("ties are not rounded to even")
        return None

    def lost_range(self) -> Cause | None:
        """A run of terms is missing, or counted twice."""
        k = self._terms.shape[1]
        if not k or not self.arithmetic.alpha or not self._got.any():
            return None
        prefix = np.zeros((len(self.chosen), k + 1))
        np.cumsum(self.arithmetic.alpha * self._terms, axis=1, out=prefix[:, 1:])
        whole = prefix[:, -1] + self._addend
        at_ends, inside = [], []
        for sign, what in ((-1, "missing"), (1, "counted twice")):
            tails = self._fits(whole[:, None] + sign * (prefix[:, -1:] - prefix[:, :-1]))
            heads = self._fits(whole[:, None] + sign * prefix[:, 1:])
            at_ends += [(k - int(start), int(start), what) for start in np.flatnonzero(tails)]
            at_ends += [(int(last) + 1, 0, what) for last in np.flatnonzero(heads)]
            inside += [
                (end - start, start, what)
                for start, end in self._inner_runs(sign * (self._got - whole), prefix)
                if self._predicts(whole + sign * (prefix[:, end] - prefix[:, start]))
            ]
        at_ends, inside = ([run for run in runs if run[0] < k] for runs in (at_ends, inside))  # All of K is a scale.
        # Where terms cancel in pairs, to lose one looks the same as to repeat its twin.
        runs = [min(at_ends)] if at_ends else [run for run in inside if run[0] == min(inside)[0]][:2]
        texts = [_describe_run(*run) for run in runs]
        return Cause(f"N terms are {runs[0][2]}", ", or ".join(texts)) if runs else None

    def lost_tile(self) -> Cause | None:
        """A term, or an aligned run of them, is missing anywhere, even if the output's rounding is larger than that."""
        k = self._terms.shape[1]
        for length in (2**power for power in range(max(k - 1, 0).bit_length())):
            tiles = np.add.reduceat(self._terms, np.arange(0, k, length), axis=1)
            misses = np.linalg.norm(self.error[:, None] + self.arithmetic.alpha * tiles, axis=0)
            for tile in map(int, misses.argsort()[:_TILES_TRIED]):
                if self.is_explained_by(-tiles[:, tile], 2 * FEWEST_SAMPLES):
                    start = tile * length
                    return Cause("N terms are missing", _describe_run(min(length, k - start), start, "missing"))
        return None

    def counted_terms(self) -> Cause | None:
        """Where every term is 1, the output is the number of terms that were added."""
        alpha = self.arithmetic.alpha
        cell = _counting_cell(self.evidence.sample) if alpha else None
        if cell is None:
            return None
        (batch, row, col), reference = cell
        k = self.operands["a"].folded_shape[2]
        got = self.evidence.read("out", batch, _one(row), _one(col)).item()
        added = k + (got - reference) / math.copysign(alpha, self._product(batch, _one(row), _one(col)).item())
        if not (0 < added < 2 * k and added.is_integer()) or added == k:
            return None
        count = f"a sum of {k:,} ones gave {added:,.0f}"
        if self.only_long_sums:
            text = f"{count}, while sums that stay small are right: the accumulator is too narrow"
            return Cause("the accumulator is too narrow", text, "fast_acc" if self.arithmetic.is_fp8 else "partials")
        lost = abs(k - int(added))
        if len(self.chosen) and np.median(abs(self.error)) > 10 * math.sqrt(lost) * abs(alpha):
            return None  # The other outputs are further off than so few terms could put them.
        what = "missing" if added < k else "counted twice"
        return Cause(f"N terms are {what}", f"{_terms(lost)} {what}: {count}")

    @property
    def only_long_sums(self) -> bool:
        """Whether nothing is wrong but the outputs that count their terms."""
        k = self.operands["a"].folded_shape[2]
        long = abs(self.evidence.wrong.reference) > 0.9 * k * abs(self.arithmetic.alpha)
        return self.evidence.kind is Pass.EXACT and k > 256 and bool(long.all())

    def ignored_strides(self) -> Cause | None:
        for name in ("a", "b", "c")[: 3 if self.arithmetic.beta else 2]:
            _, height, width = self.operands[name].folded_shape
            for order, strides in (("row", (height * width, width, 1)), ("column", (height * width, 1, height))):
                if strides != self.operands[name].folded_strides:
                    a, b = self._factors({name: strides})
                    addend = self.arithmetic.beta * self._c(strides) if name == "c" else self._addend
                    if self._predicts(self.arithmetic.alpha * (a * b).sum(axis=1) + addend):
                        return Cause.named(
                            f"{name.upper()} is read as contiguous and {order}-major", ": its strides are ignored"
                        )
        return None

    def transposed_output(self) -> Cause | None:
        _, m, n = self.operands["out"].folded_shape
        if m != n or self.arithmetic.beta:
            return None
        mirrored = [self._product(batch, _one(col), _one(row)).item() for batch, row, col in self._positions]
        return Cause.named("the output is transposed") if self._predicts(np.array(mirrored)) else None

    def misplaced(self) -> Cause | None:
        """A row, column or batch holds the results that belong to another."""
        if self.arithmetic.beta or not self._got.any():
            return None
        batches, m, n = self.operands["out"].folded_shape
        read, reach = self.evidence.read, min(_NEIGHBOURS, _MOST_TERMS // (4 * max(self._terms.shape[1], 1)))
        width = min(_COMPARED, reach)
        batch, row, col = self._positions[0]
        slack = np.median(self._slack)
        rows, cols = slice(row, row + width), slice(col, col + width)

        def matches(due: Floats, got: Floats) -> NDArray[np.bool_]:
            close = abs(due - got) <= 2 * slack + self._half_step(got)
            return np.asarray(close.all(axis=-1) & (got.size >= 2 * FEWEST_SAMPLES))

        got = read("out", batch, rows, cols).ravel()
        for other in dict.fromkeys((0, batch - 1, batch + 1)):
            if 0 <= other < batches and other != batch and matches(self._product(other, rows, cols).ravel(), got):
                return Cause.named("wrong batch", f": batch {batch} holds the results of batch {other}")
        for what, at, length in (("row", row, m), ("column", col, n)):
            for start in dict.fromkeys((max(0, at - reach), 0)):
                near = slice(start, min(length, start + 2 * reach + 1))
                if what == "row":
                    hits = matches(self._product(batch, near, cols), read("out", batch, _one(row), cols))
                else:
                    hits = matches(self._product(batch, rows, near).T, read("out", batch, rows, _one(col)).T)
                others = [start + int(hit) for hit in np.flatnonzero(hits)]
                if at in others:  # It is in its place, and only a little off.
                    return None
                if others:
                    nearest = min(others, key=lambda other: abs(other - at))
                    # Far-apart rows can carry the same data, so only a near match names the row.
                    source = f"{what} {nearest}" if abs(nearest - at) <= 16 or length <= 128 else f"another {what}"
                    return Cause.named(f"wrong {what}", f": {what} {at} holds the results of {source}")
        return None

    def narrowed_inputs(self) -> Cause | None:
        a, b = self.factors
        for bits, names in _NARROW_INPUTS.items():
            for rounding in (np.rint, np.trunc) if bits < self.arithmetic.dtypes[0].precision else ():
                terms = _narrow(a, bits, rounding) * _narrow(b, bits, rounding)
                predicted = self.arithmetic.alpha * terms.sum(axis=1) + self._addend
                if np.linalg.norm(predicted - self._got) < np.linalg.norm(self.error) / 3:
                    more = f": the inputs are rounded to {names} first"
                    if bits == 11 and self.arithmetic.acc is F32:
                        return _few_bits(bits, f"{more}; if TF32 is intended, declare tf32=1", "tf32")
                    return _few_bits(bits, more)
        return None

    def few_bits(self, keys: str = "acc= or partials=") -> Cause | None:
        """Errors that are small beside the terms, as rounding errors are. `keys` can declare such arithmetic."""
        size = np.hypot(self.arithmetic.alpha * np.linalg.norm(self._terms, axis=1), self._addend)
        relative = math.sqrt(np.mean((self.error / np.maximum(size, abs(self._got))) ** 2))
        if not 0 < relative < 1 / 16 or self.arithmetic.is_integer:
            return None
        terms = (abs(self.arithmetic.alpha * self._terms).max(axis=1, initial=0), abs(self._addend))
        if any(abs(abs(self.error) / part - 1).max() < 0.8 for part in terms):
            return None  # The errors are the size of one whole term, or of C, so they are no rounding errors.
        bits, narrowest = int(-math.log2(relative)), self.arithmetic.narrowest
        advice = f"; if so, and intended, declare it with {keys}" if self.arithmetic.out.itemsize == 2 else ""
        more = f", as when sums pass through a type narrower than {narrowest}{advice}"
        return _few_bits(bits, more, self._declaration_that_costs(relative))

    def _declaration_that_costs(self, relative: float) -> str:
        """The cheaper arithmetic that is likely to err by so much. Its bound is wider, and may hold lost terms too."""
        arithmetic = self.arithmetic
        if arithmetic.is_fp8 and not arithmetic.fast_acc:
            return "fast_acc"
        if arithmetic.dtypes == (F32, F32) and arithmetic.out.itemsize > 2:
            return "tf32" if relative <= _MOST_ROUNDOFFS * F16.roundoff else ""
        if self.evidence.kind is Pass.EXACT and may_hide_terms(self._terms.shape[1], arithmetic.out):
            return ""
        return "partials" if relative <= _MOST_ROUNDOFFS * arithmetic.out.roundoff else ""

    def is_explained_by(self, change: Floats, fewest: int = FEWEST_SAMPLES) -> bool:
        """Whether this change to A·B, once rounded, gives every chosen value, and `fewest` of those differ.

        In an exact call the values must be equal, so it also tells a change that is smaller than the output's rounding.
        """
        reference, out = self.evidence.wrong.reference[self.chosen], self.arithmetic.out
        misses = abs(out.round(reference + self.arithmetic.alpha * change) - self._got)
        if not (misses <= 2 * self._slack).all() or len(set(reference)) < fewest:
            return False
        return bool(np.linalg.norm(misses) < np.linalg.norm(out.round(reference) - self._got) / 3)

    @functools.cached_property
    def factors(self) -> tuple[Floats, Floats]:
        """The row of A and the column of B for each chosen value, as [value, term]."""
        return self._factors({})

    @functools.cached_property
    def _positions(self) -> list[list[int]]:
        return [list(map(int, position)) for position in self.evidence.wrong.positions[self.chosen]]

    @functools.cached_property
    def _got(self) -> Floats:
        return self.evidence.wrong.got[self.chosen]

    @property
    def error(self) -> Floats:
        return self._got - self.evidence.wrong.reference[self.chosen]

    @functools.cached_property
    def _slack(self) -> Floats:
        return (self.evidence.wrong.high - self.evidence.wrong.low)[self.chosen] / 2

    @functools.cached_property
    def _terms(self) -> Floats:
        a, b = self.factors
        return a * b

    @functools.cached_property
    def _addend(self) -> Floats:
        """beta·C, which an in-place kernel has overwritten. The reference still knows it."""
        if not self.arithmetic.beta:
            return np.zeros(len(self.chosen))
        return np.asarray(self.evidence.wrong.reference[self.chosen] - self.arithmetic.alpha * self._terms.sum(axis=1))

    def _factors(self, strides: Mapping[str, Triple]) -> tuple[Floats, Floats]:
        read = self.evidence.read
        a = [read("a", batch, _one(row), strides=strides.get("a"))[0] for batch, row, _ in self._positions]
        b = [read("b", batch, cols=_one(col), strides=strides.get("b"))[:, 0] for batch, _, col in self._positions]
        return np.array(a), np.array(b)

    def _c(self, strides: Triple) -> Floats:
        read = self.evidence.read
        return np.array([read("c", b, _one(row), _one(col), strides=strides).item() for b, row, col in self._positions])

    def _product(self, batch: int, rows: slice, cols: slice) -> Floats:
        return self.arithmetic.alpha * self.evidence.read("a", batch, rows) @ self.evidence.read("b", batch, cols=cols)

    def _half_step(self, values: Floats) -> Floats:
        out = self.arithmetic.out
        return np.full_like(values, 0.5) if out.is_integer else out.roundoff * abs(values)

    def _fits(self, predictions: Floats) -> NDArray[np.bool_]:
        """Which columns of `predictions` would give the values that the kernel gave."""
        allowed = 2 * self._slack + self._half_step(self._got) + 1e-12 * abs(self.error)
        misses = abs(predictions - self._got[:, None])
        # An error of about one rounding fits anything, so a prediction must also do far better than the reference.
        better = np.linalg.norm(misses, axis=0) < np.linalg.norm(self.error) / 3
        return np.asarray((misses <= allowed[:, None]).all(axis=0) & better)

    def _predicts(self, prediction: Floats) -> bool:
        return bool(self._fits(prediction[:, None])[0])

    def _inner_runs(self, gap: Floats, prefix: Floats) -> list[tuple[int, int]]:
        """Candidates for start and end, where the terms between them add up to `gap` in every sample.

        On whole numbers, one random projection of the samples turns the search into a sort.
        """
        if self.evidence.kind is not Pass.EXACT or len(gap) < 3 * FEWEST_SAMPLES:
            return []
        weights = np.random.default_rng(0).integers(1 << 62, size=len(gap))
        alpha = self.arithmetic.alpha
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


def _one(index: int) -> slice:
    return slice(index, index + 1)


def _terms(count: int) -> str:
    return "1 term is" if count == 1 else f"{count:,} terms are"


def _narrow(values: Floats, bits: int, rounding: np.ufunc) -> Floats:
    fraction, exponent = np.frexp(values)
    return np.asarray(np.ldexp(rounding(np.ldexp(fraction, bits)), exponent - bits))

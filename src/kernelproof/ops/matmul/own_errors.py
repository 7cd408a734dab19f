"""A closer look at a product of the caller's own data, once every value has been found within its bound.

That bound must allow each addition to err in one direction, as happens with constant data and on matrix units that
truncate. In a long sum this leaves room for whole faults. So the errors of some outputs are searched for patterns that
no order of summation leaves. docs/explanation/bounds.md explains the three tests.
"""

import enum
import functools
import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernelproof.devices.numpy_arrays import HOST
from kernelproof.numerics.bounds import error_growth, running_size
from kernelproof.numerics.formats import BF16, F16, F32, F64, I32, Bits, Floats, Format
from kernelproof.numerics.spread import spacing
from kernelproof.ops.matmul.problem import Matmul

_MOST_OUTPUTS = 1024
_MOST_FACTORS = 1 << 21  # Of each input, over all the rows or columns that are looked at.
_LOG_ODDS = math.log(1e9)  # Against chance, at which a prediction counts as the truth.
_RESOLUTION = 128  # Predicted errors that differ by less than this part of their size count as one.
_FEWEST_TRUNCATED = 12  # Values on each side of a step.
_MOST_SUSPECTS = 8  # Outputs whose terms are examined one by one.
_GRIDS = 10  # The binades of a running sum that are examined, from the largest down.
_PARTS = 8  # Of K. Terms may round alike in each, though they do not over the whole.
_MOST_REPEATED = 16
_UNIT_TERMS = 8  # That a matrix unit adds at once.
_TF32_BITS = 11


class PatternKind(enum.Enum):
    CUT_INPUTS = enum.auto()
    TRUNCATED = enum.auto()
    TOO_LARGE = enum.auto()  # A sum of terms of one sign.


class Cut(NamedTuple):
    """One way to narrow an input."""

    name: str
    bits: int
    apply: Callable[[Floats], Floats]


class Pattern(NamedTuple):
    """What the errors show."""

    kind: PatternKind
    values: int  # How many were looked at.
    cut: Cut | None = None
    cut_inputs: tuple[str, ...] = ()
    excess: float = 0.0  # By which share of itself the worst value is too large.
    is_factor: bool = False  # All values are too large by about that share.


def _keeping(bits: int, rounding: np.ufunc) -> Callable[[Floats], Floats]:
    def cut(values: Floats) -> Floats:
        fraction, exponent = np.frexp(values)
        return np.asarray(np.ldexp(rounding(fraction * 2.0**bits), exponent - bits))

    return cut


_CUTS = (
    Cut("TF32 or f16", _TF32_BITS, _keeping(_TF32_BITS, np.rint)),
    Cut("TF32 or f16", _TF32_BITS, _keeping(_TF32_BITS, np.trunc)),
    Cut("f16", F16.precision, F16.round),  # It differs from TF32 in its subnormals.
    Cut("bf16", BF16.precision, _keeping(BF16.precision, np.rint)),
    Cut("bf16", BF16.precision, _keeping(BF16.precision, np.trunc)),
)


@np.errstate(all="ignore")
def find_pattern(problem: Matmul, bits: Mapping[str, Bits]) -> Pattern | None:
    """Look at outputs from all over the product. The bounds of f64 and of integers leave no room for a pattern."""
    if problem.arithmetic.acc in (F64, I32) or not problem.alpha or not problem.output.size:
        return None
    if not 0 < problem.k <= _MOST_FACTORS:
        return None
    outputs = _Outputs.of(problem, bits)
    if not outputs.usable.any():
        return None
    return _cut_inputs(outputs) or _truncated(outputs) or _too_large(outputs)


@dataclass(frozen=True)
class _Outputs:
    """Some outputs with all their factors. Each array has a batch axis, and `b` is transposed."""

    problem: Matmul
    a: Floats
    b: Floats
    addend: Floats
    got: Floats

    @classmethod
    def of(cls, problem: Matmul, bits: Mapping[str, Bits]) -> "_Outputs":
        most_lines = _MOST_FACTORS // problem.k
        side = max(math.isqrt(_MOST_OUTPUTS), _MOST_OUTPUTS // problem.n)
        rows = _some(problem.m, min(side, most_lines))
        columns = _some(problem.n, min(_MOST_OUTPUTS // len(rows), most_lines))
        most_batches = min(_MOST_OUTPUTS // (len(rows) * len(columns)), most_lines // max(len(rows), len(columns)))
        batches = _some(problem.batch, most_batches)

        def read(name: str, array: Bits, *indexes: NDArray[np.intp]) -> Floats:
            return problem.operands[name].format.decode(array[np.ix_(batches, *indexes)])

        got = read("out", bits["out"], rows, columns)
        addend = problem.beta * read("out", bits["c"], rows, columns) if problem.beta else np.zeros_like(got)
        return cls(problem, read("a", bits["a"], rows), read("b", bits["b"].swapaxes(1, 2), columns), addend, got)

    def product(self, a: Floats, b: Floats) -> Floats:
        return np.asarray(self.problem.alpha * HOST.matmul(a, b.swapaxes(1, 2)))

    def terms(self, place: tuple[Any, ...], a: Floats, b: Floats) -> Floats:
        """The terms of one output, before alpha."""
        batch, row, column = place
        return np.asarray(a[batch, row] * b[batch, column])

    @functools.cached_property
    def reference(self) -> Floats:
        return self.product(self.a, self.b) + self.addend

    @functools.cached_property
    def norm(self) -> Floats:
        """The root of the sum of the terms' squares."""
        return np.sqrt(self.problem.alpha * self.product(self.a**2, self.b**2))

    @functools.cached_property
    def magnitude(self) -> Floats:
        """No partial sum is larger, in any order."""
        return abs(self.product(abs(self.a), abs(self.b))) + abs(self.addend)

    @functools.cached_property
    def usable(self) -> NDArray[np.bool_]:
        """Where neither overflow nor underflow has a part in the result."""
        out, size = self.problem.out, abs(self.reference)
        least_sum = F32.smallest_normal / F32.roundoff * self.problem.k
        in_range = (size >= out.smallest_normal) & (size < out.largest) & (self.magnitude < F32.largest)
        return in_range & (self.norm > least_sum) & np.isfinite(self.got)

    @functools.cached_property
    def ulp(self) -> Floats:
        return np.asarray(spacing(HOST, np.where(self.usable, abs(self.reference), 1.0), self.problem.out))


def _some(length: int, most: int) -> NDArray[np.intp]:
    return np.linspace(0, length - 1, min(length, most)).round().astype(np.intp)


def _cut_inputs(outputs: _Outputs) -> Pattern | None:
    """Narrowing an input gives each output an error that can be predicted, and that rounding does not follow."""
    problem, usable = outputs.problem, outputs.usable
    typical_error = np.sqrt(np.mean(((outputs.got - outputs.reference) / outputs.norm)[usable] ** 2))
    best_odds, best = _LOG_ODDS, None
    for cut in _CUTS:
        # Most products are far more accurate than a cut would leave them, which saves the work.
        if cut.bits >= problem.dtype.precision or typical_error < 2.0**-cut.bits / 16:
            continue
        cut_a, cut_b = cut.apply(outputs.a), cut.apply(outputs.b)
        for names, a, b in ((("a", "b"), cut_a, cut_b), (("a",), cut_a, outputs.b), (("b",), outputs.a, cut_b)):
            odds = _log_odds(outputs, outputs.product(a, b) + outputs.addend - outputs.reference)
            if odds > 0 and problem.tf32 and cut.bits == _TF32_BITS:
                return None  # That is declared. A narrower cut may predict the same values.
            if odds > best_odds and not _rounding_can_do_the_same(outputs, a, b):
                best_odds, best = odds, Pattern(PatternKind.CUT_INPUTS, int(usable.sum()), cut, names)
    return best


def _log_odds(outputs: _Outputs, predicted_error: Floats) -> float:
    """How much better a prediction does than chance. If it is false, the odds reach x at most once in x times.

    A drift in proportion to the results may come from a correct kernel, so it is taken out of both sides.
    """
    usable = outputs.usable & np.isfinite(predicted_error)
    reference, got, norm, ulp = (each[usable] for each in (outputs.reference, outputs.got, outputs.norm, outputs.ulp))
    weights = reference / (norm + ulp / outputs.problem.out.roundoff) ** 2

    def drift(error: Floats) -> Floats:
        return np.asarray(reference * (weights @ error) / (weights @ reference))

    own_part = predicted_error[usable] - drift(predicted_error[usable])
    drifted, out = reference + drift(got - reference), outputs.problem.out
    plain, predicted = out.round(drifted), out.round(drifted + own_part)
    telling = np.flatnonzero(abs(predicted - plain) > 0)
    if not len(telling):
        return 0.0
    # Rows that are alike have like errors, which are no further evidence.
    shares = abs(own_part / norm)[telling]
    distinct = telling[np.unique(np.rint(shares * _RESOLUTION / np.sqrt(np.mean(shares**2))), return_index=True)[1]]
    miss, distance, half_ulp = abs(got - predicted)[distinct], abs(predicted - plain)[distinct], ulp[distinct] / 2
    # A blind guess misses by less than q times the distance at most once in 1/q times. The odds are the mean of
    # 1/(2·sqrt(q)) over the misses that round to this one, and so have a mean of at most 1 for such a guess.
    least, most = (np.clip((miss + sign * half_ulp) / distance, 0, 1) for sign in (-1, 1))
    return float(-np.log(np.maximum(np.sqrt(least) + np.sqrt(most), 1 / 16)).sum())


def _rounding_can_do_the_same(outputs: _Outputs, a: Floats, b: Floats) -> bool:
    """Whether adding a term to a large sum drops the very bits that a cut drops, as it does for terms just above 1."""
    problem, places = outputs.problem, np.argwhere(outputs.usable)
    for place in map(tuple, places[_some(len(places), _MOST_SUSPECTS)]):
        terms, cut_terms = outputs.terms(place, outputs.a, outputs.b), outputs.terms(place, a, b)
        lost = cut_terms - terms
        grids = _grids(outputs.magnitude[place] / abs(problem.alpha), problem.arithmetic.narrowest)
        # The errors of a few terms that repeat are too simple to tell from any others of their size.
        if len(np.unique(terms)) <= _MOST_REPEATED and 0 < abs(lost).max() <= 2 * grids[0]:
            return True
        # A kernel that splits f32 into narrow parts adds the small products apart, and a large sum may swallow them.
        if abs(lost.sum()) > 6 * np.linalg.norm(lost) and _UNIT_TERMS * abs(lost.mean()) < grids[0]:
            return True
        for grid, rounding in itertools.product(grids, (np.rint, np.trunc)):
            rest = rounding(terms / grid) * grid - cut_terms
            # Any two ways to truncate agree a little in their means, so only a close match counts there.
            if rest.std() < 0.9 * lost.std() or np.linalg.norm(rest) < 0.5 * np.linalg.norm(lost):
                return True
    return False


def _grids(largest_sum: float, accumulator: Format) -> Floats:
    """The spacings of an accumulator on its way to a sum. Adding a term to it rounds that term to the spacing."""
    return np.asarray(spacing(HOST, np.float64(largest_sum * 1.01), accumulator) / 2.0 ** np.arange(_GRIDS))


def _truncated(outputs: _Outputs) -> Pattern | None:
    """Nearly all values are the reference rounded towards zero, where no drift of the sum reaches half a step."""
    problem, size = outputs.problem, abs(outputs.reference)
    if problem.arithmetic.may_truncate or not _has_only_f32_errors(problem):
        return None
    reach = np.minimum(outputs.magnitude, size + abs(outputs.addend) + 2 * outputs.norm)
    is_clear = outputs.usable & (problem.k * F32.roundoff * reach <= outputs.ulp / 2)
    steps, distinct = np.unique((size / outputs.ulp)[is_clear], return_index=True)
    fraction, is_cut = steps % 1, (abs(outputs.got) / outputs.ulp)[is_clear][distinct] == np.floor(steps)
    # A drift of more than half a step would move the values just above a step, and a lesser one not those just below.
    ends = is_cut[fraction < 1 / 4], is_cut[fraction > 3 / 4]
    if all(len(end) >= _FEWEST_TRUNCATED and end.mean() > 0.9 for end in ends):
        return Pattern(PatternKind.TRUNCATED, len(steps))
    return None


def _has_only_f32_errors(problem: Matmul) -> bool:
    return problem.arithmetic.narrowest is F32 and not problem.tf32 and not problem.arithmetic.is_fp8


def _too_large(outputs: _Outputs) -> Pattern | None:
    """Truncation makes a sum of terms of one sign smaller. Rounding makes it much larger only if they round alike."""
    problem, size = outputs.problem, abs(outputs.reference)
    if not _has_only_f32_errors(problem):
        return None
    excess = abs(outputs.got) - size
    by_chance = F32.roundoff * error_growth(problem.k) * running_size(size, outputs.norm)
    half_step = spacing(HOST, np.where(outputs.usable, abs(outputs.got), 1.0), problem.out) / 2
    is_one_signed = outputs.usable & (outputs.magnitude - size < F32.roundoff * size)
    unexplained = np.where(is_one_signed, excess - half_step - by_chance, 0.0)
    for flat in np.argsort(-np.nan_to_num(unexplained / size), axis=None)[:_MOST_SUSPECTS]:
        place = np.unravel_index(flat, size.shape)
        if unexplained[place] <= 0:
            break
        terms = abs(outputs.terms(place, outputs.a, outputs.b))
        # A kernel may apply alpha to each term, or to the sum.
        alpha, total = abs(problem.alpha), float(size[place])
        alike = max(_alike_errors(alpha * terms, total), alpha * _alike_errors(terms, total / alpha))
        if unexplained[place] > alike + _swallowed_corrections(outputs, place):
            shares = (excess / size)[outputs.usable]
            is_factor = len(shares) > 1 and shares.std() < shares.mean() / 4
            share = shares.mean() if is_factor else excess[place] / size[place]
            return Pattern(PatternKind.TOO_LARGE, len(shares), excess=float(share), is_factor=bool(is_factor))
    return None


def _alike_errors(terms: Floats, total: float) -> float:
    """A generous size for the rounding errors that do not cancel, in any order of adding these terms."""
    grids = _grids(total, F32)
    error = len(terms) * grids[-1]  # For all the finer ones.
    for grid, part in itertools.product(grids, np.array_split(terms, _PARTS)):
        lost = np.rint(part / grid) - part / grid
        lost = lost[lost != 0]
        # The errors of a few values that repeat may cancel in the whole, and not in each of a kernel's lanes.
        in_phase = max(abs(np.exp(2j * np.pi * lost).sum()) - 2 * math.sqrt(len(lost)), 0)
        error += grid * (3 * abs(lost.sum()) + in_phase)
    return float(error)


def _swallowed_corrections(outputs: _Outputs, place: tuple[Any, ...]) -> float:
    """What a kernel may lose that splits each input into a narrow part and a correction, as 3×TF32 does."""
    batch, row, column = place
    a, b = abs(outputs.a[batch, row]), abs(outputs.b[batch, column])
    scale, grid = abs(outputs.problem.alpha), _grids(outputs.magnitude[place], F32)[0]
    error = 0.0
    for bits in (_TF32_BITS, BF16.precision):
        narrow = _keeping(bits, np.rint)
        for corrections in (scale * (a - narrow(a)) * b, scale * a * (b - narrow(b))):
            error += 2 * abs(np.clip(corrections, -grid, grid).sum())
    return float(error)

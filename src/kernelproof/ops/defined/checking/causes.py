"""The likely causes of a defined problem's wrong values: what they have to do with the right ones and the inputs."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelproof.numerics.formats import F16, Floats, Format
from kernelproof.numerics.gather import GatherView
from kernelproof.numerics.tensor_spec import TensorSpec
from kernelproof.ops.defined.draws import distributions
from kernelproof.ops.defined.problem import Defined
from kernelproof.ops.evidence import Cause, Evidence, explain_by_position

_FEWEST = 8  # Wrong values. Fewer fit almost any guess.
_MOST = 0.9  # Of the wrong values, for a cause to be named after them.
_CHANCE = 1e-4  # At most, that the wrong values all lie in one part of an input's values by accident.
_LEAST_ROUNDOFFS = 2.5  # A factor that is nearer to 1 may come from a way of rounding.
_MOST_LINES = 4  # That are looked for among the right answers of the others.

_READS_UNREAD = Cause.named(
    "elements that no output depends on are read",
    ", such as those past a length; mask them as they are loaded, since 0 times NaN is NaN",
)
_THROUGH_F16 = Cause.named(
    "values pass through f16", ", it seems: the results are right until the values leave f16's range"
)
_LOSES_TERMS = Cause.named(
    "a few terms of a sum or a maximum are lost",
    ", it seems: the results are wrong only on data in which a few terms dominate the others",
)
_UNGUARDED = Cause.named(
    "an intermediate result overflows",
    ", as exp does unless the largest value is subtracted first, and as a square or a sum does in f16",
)


def explain(problem: Defined, evidence: Evidence) -> list[Cause]:
    """At most one cause from the values, after any that their places show."""
    with np.errstate(all="ignore"):
        wrong = _Wrong(problem, evidence)
        guesses = (
            _clamped,
            _of_special_values,
            _squares_overflow,
            _copied_input,
            _other_line,
            _input_as_term,
            _part_of_input,
            _size_as_factor,
            _line_factors,
        )
        cause = next(filter(None, (guess(wrong) for guess in guesses)), None)
    return [*explain_by_position(problem, evidence), *filter(None, [cause])]


class _Wrong:
    """The wrong values of one output, each with its index, and the inputs' values there.

    Attributes:
        inputs: For each floating input that broadcasts to the output, its value at each wrong one, and its table.
    """

    def __init__(self, problem: Defined, evidence: Evidence) -> None:
        assert evidence.sample is not None
        self.problem, self.evidence, self.sample, self.output = problem, evidence, evidence.sample, evidence.output
        self.got, self.right = evidence.wrong.got, evidence.wrong.reference
        self.count = len(self.got)
        self.index = _unfolded(self.output, evidence.wrong.positions)
        # How far from a guess a value may be that follows it, as a share of that value.
        self.slack = np.abs((evidence.wrong.high - evidence.wrong.low) / self.right) + 2 * _roundoff(self.output.format)
        self.inputs: dict[str, tuple[Floats, Floats]] = {}
        for name, views in self.sample.inputs.items():
            spec = problem.operands[name]
            if not spec.format.is_integer and (index := self._index_in(name)) is not None:
                bits = next(iter(views)).content.bits
                values = spec.format.decode(bits[_cells(views, _folded(spec, index, self.count))])
                self.inputs[name] = values, spec.format.decode(bits)

    def fit(self, guess: Floats, among: NDArray[np.bool_] | slice = slice(None)) -> bool:
        """Whether most of the wrong values are what a guess would make them."""
        room = np.minimum(self.slack * np.maximum(abs(guess), abs(self.right)), abs(guess - self.right) / 2)
        fits = (abs(self.got - guess) <= room)[among]
        return len(fits) >= _FEWEST and bool(fits.mean() >= _MOST)

    def _index_in(self, name: str) -> list[NDArray[np.int64]] | None:
        """The index into an input of each wrong value, if its axes are the output's last or first ones."""
        own, whole = self.problem.dims[name], self.problem.dims[self.output.name]
        for start in (len(whole) - len(own), 0) if len(own) <= len(whole) else ():
            if all(dim in (1, other) for dim, other in zip(own, whole[start:], strict=False)):
                return [0 * index if dim == 1 else index for dim, index in zip(own, self.index[start:], strict=False)]
        return None


def _clamped(wrong: _Wrong) -> Cause | None:
    """Whether the wrong values all have one magnitude, which is the largest among the kernel's values near them."""
    ceiling = abs(wrong.got[0])
    if wrong.count < _FEWEST or not ceiling or not np.isfinite(wrong.right).all():
        return None
    if not ((wrong.got == np.copysign(ceiling, wrong.right)) & (abs(wrong.right) > ceiling)).all():
        return None
    batch, row, _ = map(int, wrong.evidence.wrong.positions[0])
    line = wrong.evidence.read(wrong.output.name, batch, slice(row, row + 1))
    if (abs(line) > ceiling).any() or len(np.unique(abs(line))) < _FEWEST:
        return None
    return Cause.named("saturation", f": larger results are clamped to {ceiling:g}")


def _of_special_values(wrong: _Wrong) -> Cause | None:
    """Ordinary values have passed, so what is particular to this call is the cause."""
    distribution = wrong.sample.call.distribution
    is_lost = (~np.isfinite(wrong.got) & np.isfinite(wrong.right)).any()
    if distribution == distributions.UNREAD and is_lost:
        return _READS_UNREAD
    if distribution == distributions.BEYOND_F16 and (is_lost or (abs(wrong.got) == 65536).any()):
        return _THROUGH_F16
    is_large = distribution in (distributions.LARGE, distributions.OFFSET, distributions.PEAKS)
    if is_large and is_lost:
        return _UNGUARDED if np.isnan(wrong.got).any() else None
    is_gross = np.median(abs(wrong.got / wrong.right - 1)) > max(
        _LEAST_ROUNDOFFS * _roundoff(wrong.output.format), 2**-7
    )
    return _LOSES_TERMS if distribution in (distributions.PEAKS, distributions.STRETCHES) and is_gross else None


def _squares_overflow(wrong: _Wrong) -> Cause | None:
    """Whether whole lines are zero, of an f16 input whose squares add up to more than f16 holds."""
    length = wrong.output.shape[-1] if wrong.output.shape else 1
    if wrong.got.any() or not wrong.index or np.ptp(wrong.index[-1]) < _MOST * (length - 1):
        return None
    for name, (values, _) in wrong.inputs.items():
        if wrong.problem.operands[name].format is F16 and length * np.mean(values**2) > F16.largest:
            return Cause.named(
                "a sum overflows f16",
                f", it seems: the results are zero, and the squares of {name} add up to over 65,504",
            )
    return None


def _copied_input(wrong: _Wrong) -> Cause | None:
    for name, (values, _) in wrong.inputs.items():
        if wrong.count >= _FEWEST and (wrong.got == values).mean() >= _MOST and wrong.got.any():
            if name == wrong.output.name:
                return Cause.named(f"{name} is not updated", ": these values are still those from before the call")
            return Cause.named(f"the result is {name} itself", _where_input(wrong)[1])
    return None


def _other_line(wrong: _Wrong) -> Cause | None:
    """Whether rows of the output hold the right values of other rows."""
    positions, views = wrong.evidence.wrong.positions, wrong.sample.answers[wrong.output.name]
    table, (_, columns) = next(iter(views)).content, _cells(views, positions)
    rows, counts = np.unique(positions[:, 1], return_counts=True)
    tried = rows[np.argsort(-counts, kind="stable")[:_MOST_LINES]]
    for row in tried:
        (members,) = np.nonzero(positions[:, 1] == row)
        members = members[np.isfinite(wrong.got[members])][: 8 * _FEWEST]
        if len(np.unique(wrong.got[members])) < _FEWEST:
            return None
        low, high = table.low[:, columns[members]], table.high[:, columns[members]]
        matches = ((low <= wrong.got[members]) & (wrong.got[members] <= high) & np.isfinite(high - low)).all(axis=1)
        # A signed table holds each row's negation too, which is a wrong sign and no other row.
        if not (matches & (abs(table.reference[:, columns[members]]) != abs(wrong.right[members])).any(axis=1)).any():
            return None
    what = " or ".join(wrong.output.axes[axis] for axis in wrong.output.folds[1])
    return Cause.named(f"these are the right values of another {what}", ", so an index or a stride is wrong")


def _input_as_term(wrong: _Wrong) -> Cause | None:
    """Whether an input that is added or multiplied in is missing, or comes once too often."""
    for name, (values, _) in wrong.inputs.items():
        if len(np.unique(values)) == 1 and wrong.problem.operands[name].size > 1:
            continue
        guesses = {
            "is not added": wrong.right - values,
            "is added once too often": wrong.right + values,
            "is missing as a factor": wrong.right / values,
            "is a factor once too often": wrong.right * values,
        }
        for what, guess in guesses.items():
            if wrong.fit(guess) and _common_factor(wrong) is None:
                return Cause.named(f"{name} {what}")
    return None


def _part_of_input(wrong: _Wrong) -> Cause | None:
    """Whether values are wrong only for one sign of an input, or only beyond some size."""
    where, _ = _where_input(wrong)
    factor = _common_factor(wrong)
    # Errors of rounding may well show on one side alone, and a declaration is the better guess for those.
    is_gross = np.median(abs(wrong.got / wrong.right - 1)) > 2**-5
    if where is None or not (is_gross or factor is not None):
        return None
    if factor == 0:
        return Cause(where.name, f"{where.text}: there the result is zero")
    if factor is not None:
        return Cause(where.name, f"{where.text}: there the slope is {factor:.3g} times the right one")
    return where


def _where_input(wrong: _Wrong) -> tuple[Cause | None, str]:
    """The part of an input's values in which all the wrong ones lie, as a cause and as the end of a sentence."""
    for name, (values, table) in wrong.inputs.items():
        distinct, least = len(np.unique(values)), np.min(abs(values))
        parts = [
            ("is negative", "", values < 0, table < 0),
            ("is positive", "", values > 0, table > 0),
            ("is large", f", from {least:.3g} in magnitude", abs(values) >= least, abs(table) >= least),
        ]
        # If the wrong values lay anywhere, the least of n would still leave about 1/n of the input below it.
        chances = [(float(among.mean()) ** distinct, what, more) for what, more, holds, among in parts if holds.all()]
        fitting = [each for each in chances if each[0] < _CHANCE]
        if fitting:
            _, what, more = fitting[0]
            return Cause.named(f"it is wrong only where {name} {what}", more), f" where {name} {what}{more}"
    return None, ""


def _size_as_factor(wrong: _Wrong) -> Cause | None:
    factor = _common_factor(wrong)
    if not factor or wrong.sample.call.distribution:  # A factor that is constant would have shown before.
        return None
    if wrong.output.format.itemsize == 1:  # Its steps are so wide that some size would fit any factor.
        return None
    close = min(float(np.median(wrong.slack)) * abs(factor), abs(factor - 1) / 8)
    text, value = min(_known_factors(wrong.problem), key=lambda known: abs(known[1] - factor))
    # A factor of two has many other causes.
    if abs(value - factor) > close or value in (2, 0.5):
        return None
    return Cause.named(f"the values are {text} times the right ones", f", which is {factor:.4g} times")


def _common_factor(wrong: _Wrong) -> float | None:
    ratios = wrong.got / wrong.right
    if not np.isfinite(ratios).any():
        return None
    factor = float(np.median(ratios[np.isfinite(ratios)]))
    is_clear = abs(factor - 1) > _LEAST_ROUNDOFFS * _roundoff(wrong.output.format)
    is_alike = (abs(ratios - factor) <= abs(factor - 1) / 3).mean() >= _MOST
    return factor if is_clear and is_alike and wrong.fit(factor * wrong.right) else None


def _known_factors(problem: Defined) -> Iterator[tuple[str, float]]:
    """The factors that formulas are most often off by: a mean for a sum, a lost scale, and n for n - 1."""
    for name, size in problem.sizes.items():
        if size > 2:
            yield from ((name, size), (f"1/{name}", 1 / size))
            yield from ((f"sqrt({name})", math.sqrt(size)), (f"1/sqrt({name})", 1 / math.sqrt(size)))
            for text, ratio in ((f"{name}/({name}-1)", size / (size - 1)), (f"({name}-1)/{name}", (size - 1) / size)):
                yield from ((text, ratio), (f"sqrt({text})", math.sqrt(ratio)))
    yield from (("ln 2", math.log(2)), ("1/ln 2", 1 / math.log(2)))


def _line_factors(wrong: _Wrong) -> Cause | None:
    """Whether each line along the last axis is off by a factor of its own, as it is if its sum is wrong."""
    shape, ratios = wrong.output.shape, wrong.got / wrong.right
    if len(shape) < 2 or not np.isfinite(ratios).any() or _common_factor(wrong) is not None:
        return None
    _, line, counts = np.unique(
        np.ravel_multi_index(wrong.index[:-1], shape[:-1]), return_inverse=True, return_counts=True
    )
    by_line = np.lexsort((ratios, line))
    medians = ratios[by_line][np.cumsum(counts) - (counts + 1) // 2][line]
    is_clear = (counts[line] >= 4) & (abs(medians - 1) > _LEAST_ROUNDOFFS * _roundoff(wrong.output.format))
    if is_clear.mean() < 0.5 or not medians[is_clear].all() or not wrong.fit(medians * wrong.right, is_clear):
        return None
    what = wrong.output.axes[-2]
    return Cause.named(
        f"each {what} is off by a factor of its own", ": check the sum or the maximum along it, the eps, and its scale"
    )


def _roundoff(fmt: Format) -> float:
    return 0.0 if fmt.is_integer else fmt.roundoff


def _unfolded(spec: TensorSpec, positions: NDArray[np.int64]) -> list[NDArray[np.int64]]:
    """The index along each axis of these batches, rows and columns."""
    index = [np.zeros(len(positions), np.int64) for _ in spec.shape]
    for fold, rest in zip(spec.folds, positions.T, strict=True):
        for axis in reversed(fold):
            rest, index[axis] = np.divmod(rest, spec.shape[axis])
    return index


def _folded(spec: TensorSpec, index: list[NDArray[np.int64]], count: int) -> NDArray[np.int64]:
    positions = np.zeros((count, 3), np.int64)
    for number, fold in enumerate(spec.folds):
        for axis in fold:
            positions[:, number] = positions[:, number] * spec.shape[axis] + index[axis]
    return positions


def _cells(views: Iterable[GatherView[Any]], positions: NDArray[np.int64]) -> tuple[NDArray[np.int64], ...]:
    """The row and the column of each position in the one table that these views expand."""
    cells = np.zeros((2, len(positions)), np.int64)
    for view in views:
        within = positions - view.origin
        inside = ((within >= 0) & (within < view.shape)).all(axis=1)
        for cell, codes, index in zip(cells, (view.rows, view.columns), within[inside].T[1:], strict=True):
            cell[inside] = index if codes is None else codes[0, index]
    return tuple(cells)

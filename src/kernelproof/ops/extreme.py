"""The calls of `values=extreme`: inputs lie near the ends of their type's range, and the true result within it.

Such a call is an ordinary one with each operand multiplied by a power of two. That is exact, so the reference and its
bound are worked out on moderate numbers, where fp64 has room even for f64, and are then multiplied too.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from kernelproof.numerics.arrays import Array, Arrays, Math, elementwise
from kernelproof.numerics.formats import F32, Format
from kernelproof.numerics.gather import GatherView, IndexMap, Table
from kernelproof.numerics.intervals import Estimate
from kernelproof.numerics.spread import Spread
from kernelproof.ops.base import Pass, Problem
from kernelproof.ops.sample import Call, LeftOut, Regenerated, Sample, Sampling


class Extreme(NamedTuple):
    """One such call."""

    distribution: str
    exponents: Mapping[str, int]  # Of the power of two for each operand. One that is not named keeps its values.
    drawn_as: Pass = Pass.SPECIAL  # The pass whose data is multiplied.


def top_exponent(fmt: Format) -> int:
    """The exponent of the largest power of two that a type holds."""
    return math.frexp(fmt.largest)[1] - 1


def huge_and_tiny(huge: str, huge_format: Format, tiny: Iterable[str], tiny_format: Format) -> Extreme:
    """The exact pass of a product, with ±1 and ±2 moved to opposite ends of the range. Its results stay as they are."""
    exponent, names = min(top_exponent(huge_format), top_exponent(tiny_format)) - 1, list(tiny)
    exponents = {huge: exponent} | dict.fromkeys(names, -exponent)
    return Extreme(f"huge {huge} times tiny {' and '.join(names)}", exponents, Pass.EXACT)


def wide_dtype(problem: Problem, usual: Format) -> Any:
    """What a correct NumPy kernel computes in. On extreme values, it needs room for products of its inputs."""
    if not problem.has_extreme_values:
        return usual.dtype.type
    return np.float64 if usual is F32 else np.longdouble


def extreme_samples(
    problem: Problem,
    xp: Arrays,
    sampling: Sampling,
    calls: Iterable[Extreme | LeftOut],
    build: Callable[[Sample], None],
) -> Iterator[Sample | LeftOut]:
    """The samples of these calls, if the problem asks for them."""
    for call in calls if problem.has_extreme_values else ():
        yield call if isinstance(call, LeftOut) else ExtremeSample(problem, xp, sampling, call, build)


class ExtremeSample(Sample):
    """A sample whose inputs and answers are multiplied by powers of two."""

    def __init__(
        self, problem: Problem, xp: Arrays, sampling: Sampling, extreme: Extreme, build: Callable[[Sample], None]
    ) -> None:
        self._extreme = extreme
        super().__init__(problem, xp, sampling, Call(extreme.drawn_as, extreme.distribution), build)
        self.call = Call(Pass.SPECIAL, extreme.distribution, is_extreme=True)
        with xp.solving():
            for name in self.inputs.keys() & {name for name, exponent in extreme.exponents.items() if exponent}:
                self.inputs[name] = self._multiplied(name, self.inputs[name])

    def again(self, xp: Arrays | None = None) -> Sample:
        return ExtremeSample(self.problem, xp or self.xp, self.sampling, self._extreme, self._build)

    def expect(
        self,
        name: str,
        estimate: Estimate,
        spread: Spread | None = None,
        any_non_finite: bool = False,
        /,
        **maps: IndexMap | None,
    ) -> None:
        fmt = self.problem.operands[name].format
        exponent, floor = self._extreme.exponents.get(name, 0), min(fmt.smallest_normal, F32.smallest_normal)
        multiplied = _multiplied_estimate(self.xp, estimate, exponent, floor, fmt.largest)
        super().expect(name, multiplied, None, any_non_finite, **maps)

    def _multiplied(self, name: str, views: Iterable[GatherView[Table]]) -> Iterable[GatherView[Table]]:
        xp, fmt, exponent = self.xp, self.problem.operands[name].format, self._extreme.exponents[name]

        def multiplied() -> Iterator[GatherView[Table]]:
            source = table = None  # Neighbouring views share their table.
            for view in views:
                if table is None or view.content is not source:
                    source, table = view.content, Table(_multiplied_bits(xp, view.content.bits, exponent, fmt=fmt))
                yield GatherView(view.origin, view.shape, view.rows, view.columns, table)

        return list(multiplied()) if isinstance(views, list) else Regenerated(xp, multiplied)


@elementwise
def _multiplied_bits(xp: Math, bits: Array, exponent: Array, *, fmt: Format) -> Array:
    return xp.encode(xp.ldexp(xp.decode(bits, fmt), exponent), fmt)


@elementwise
def _multiplied_estimate(xp: Math, estimate: Estimate, exponent: Array, floor: Array, largest: Array) -> Estimate:
    """A result below the normal range may be lost, and any value will do for one that may lie above it."""
    reference, bound = xp.ldexp(estimate.reference, exponent), xp.ldexp(estimate.bound, exponent) + floor
    is_beyond = ~(abs(reference) + bound <= largest)
    return Estimate(reference, bound, is_beyond if estimate.undefined is None else is_beyond | estimate.undefined)

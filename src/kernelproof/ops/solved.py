"""A trial that is solved in one go: small tables, and a map for each axis of each operand."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelproof.numerics.drawing import draw_values
from kernelproof.numerics.expansion import Codes, Patch, Table, coded, generator, spread
from kernelproof.numerics.formats import Floats, Format
from kernelproof.numerics.intervals import Intervals, allow
from kernelproof.numerics.layout import Operand
from kernelproof.ops.base import Pass, Problem, Sampling

Maps = Sequence[Codes | None]


@dataclass
class Solved:
    operands: Mapping[str, Operand]
    kind: Pass
    theme: str
    rng: np.random.Generator
    sampling: Sampling
    _data: dict[str, Patch[Table]] = field(default_factory=dict)
    _answers: dict[str, Patch[Intervals]] = field(default_factory=dict)

    def data(self, operand: str) -> Iterator[Patch[Table]]:
        return iter([self._data[operand]] if operand in self._data else [])

    def answers(self, output: str) -> Iterator[Patch[Intervals]]:
        return iter([self._answers[output]] if output in self._answers else [])

    def coded(self, length: int, most: int) -> tuple[Codes, int]:
        """A map, and how many codes it has."""
        count = length if self.sampling.full else min(length, most)
        return coded(self.rng, length, count), count

    def signed(self, codes: Codes, count: int) -> tuple[Codes, Floats]:
        """The map into a table that is followed by its negation, and the sign of each entry."""
        negative = self.rng.integers(2, size=len(codes), dtype=np.int32)
        # The copies of a code must not cancel, or a sum over this axis would show nothing of it.
        present, firsts = np.unique(codes[: 1 << 16], return_index=True)
        negative[firsts[np.bincount(codes, 1 - 2 * negative, count)[present] == 0]] ^= 1
        return codes + np.int32(count) * negative, np.where(negative, -1.0, 1.0)

    def draw(self, shape: Sequence[int], fmt: Format, amplitude: int = 2) -> Floats:
        """In the exact pass whole numbers that are not zero, and otherwise normal values that `fmt` holds."""
        return draw_values(self.rng, shape, amplitude * (self.kind is Pass.EXACT), fmt)

    def put(self, name: str, maps: Maps, values: NDArray[Any]) -> None:
        """An operand that the problem does not have is passed over."""
        if (operand := self.operands.get(name)) and operand.size:
            self._data[name] = spread(operand, maps, lambda table: Table(operand.format.encode(table)), values)

    def expect(
        self, name: str, maps: Maps, reference: Floats, bound: Floats, undefined: NDArray[Any] | None = None
    ) -> None:
        if (operand := self.operands.get(name)) and operand.size:

            def intervals(*tables: NDArray[Any]) -> Intervals:
                return allow(tables[0], tables[1], operand.format, undefined=tables[2] if tables[2:] else None)

            tables = (reference, bound) if undefined is None else (reference, bound, undefined)
            self._answers[name] = spread(operand, maps, intervals, *tables)


def calls(
    problem: Problem, operands: Mapping[str, Operand], sampling: Sampling, themes: Sequence[str]
) -> Iterator[Solved]:
    """Empty trials, for an operation to fill. `themes` are those of its special pass."""
    fewest = min(output.size for output in problem.outputs)
    lucky = -(-8 // fewest) if fewest else 1  # A few outputs can be right, or near zero, by chance.
    plan = [
        *[(Pass.EXACT, "")] * sampling.repeat,
        *[(Pass.ACCURACY, "")] * lucky,
        *((Pass.SPECIAL, each) for each in themes),
    ]
    for number, (kind, theme) in enumerate(plan):
        yield Solved(operands, kind, theme, generator(sampling.seed, problem, kind, number), sampling)


def with_negation(table: Floats, axis: int) -> Floats:
    return np.concatenate([table, -table], axis)


def twice(table: NDArray[Any], axis: int) -> NDArray[Any]:
    return np.concatenate([table, table], axis)


def joined(outer: Codes, inner: Codes, count: int) -> Codes:
    """The map of an axis that is made of groups. `count` is the number of inner codes."""
    return np.ravel(np.add.outer(outer * np.int32(count), inner))

"""Count and locate the wrong values of an output, in bounded memory."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelproof.devices.blocks import Block
from kernelproof.devices.eager import EagerExecutor
from kernelproof.numerics.arrays import Array
from kernelproof.numerics.formats import Bits, Floats
from kernelproof.numerics.gather import GatherView
from kernelproof.numerics.intervals import Intervals
from kernelproof.numerics.tensor_spec import TensorSpec
from kernelproof.ops.evidence import WrongValues

_GRID = (8, 48)
_EXAMINED = 1 << 21  # Wrong values that are looked at one by one, give or take a few for each block.
_FEWEST_EXAMINED, _FEWEST_LINES = 1024, 64  # In each block.
_KEPT = 1 << 14  # As evidence.


@dataclass(frozen=True, slots=True)
class Mismatches:
    """How many values of an output are wrong, and where they lie."""

    output: TensorSpec
    count: int
    touched: tuple[NDArray[np.bool_], ...]  # For batches, rows and columns: which hold a wrong value.
    grid: Floats  # The share of wrong values in each part of the matrix, over all batches.
    examples: WrongValues
    example_bits: Bits
    worst: WrongValues  # One value.
    examined: int  # How many values it is the worst of.


def find_mismatches(
    eager: EagerExecutor, bits: Array, output: TensorSpec, answers: Iterable[GatherView[Intervals]]
) -> Mismatches | None:
    """Examine an output against answers that the host holds. The result is None if every value is right."""
    tally = _Tally(eager, output)
    for answer, block, wrong in _wrong_blocks(eager, bits, output, answers):
        tally.add(answer, block, wrong)
    return tally.result() if tally.count else None


def count_mismatches(
    eager: EagerExecutor, bits: Array, output: TensorSpec, answers: Iterable[GatherView[Intervals]]
) -> int:
    return sum(int(wrong.sum()) for *_, wrong in _wrong_blocks(eager, bits, output, answers))


def _wrong_blocks(
    eager: EagerExecutor, bits: Array, output: TensorSpec, answers: Iterable[GatherView[Intervals]]
) -> Iterator[tuple[GatherView[Intervals], Block, Array]]:
    for answer in answers:
        for block in itertools.chain.from_iterable(eager.answer_strips(bits, answer)):
            if (wrong := eager.outside(block, output.format)).any():
                yield answer, block, wrong


class _Tally:
    """Adds up the wrong values of an output, block by block."""

    def __init__(self, eager: EagerExecutor, output: TensorSpec) -> None:
        self.eager = eager
        self.output = output
        self.count = self.examined = 0
        self.touched = tuple(np.zeros(length, np.bool_) for length in output.folded_shape)
        cells = [min(most, max(length, 1)) for most, length in zip(_GRID, output.folded_shape[1:], strict=True)]
        self.edges = [np.arange(n + 1) * length // n for n, length in zip(cells, output.folded_shape[1:], strict=True)]
        self.grid = np.zeros(cells)
        self.kept: list[tuple[WrongValues, Bits]] = []
        self.worst: tuple[float, WrongValues] | None = None

    def add(self, answer: GatherView[Intervals], block: Block, wrong: Array) -> None:
        """Take in one block. Only sums and a few of its lines leave the device."""
        wrong, bits = (wrong, block.bits) if wrong.ndim == 3 else (wrong[None], block.bits[None])
        by_line = self.eager.judge.download(wrong.sum(axis=2))
        self.count += (count := int(by_line.sum()))
        order = [0, 2, 1] if block.transposed else [0, 1, 2]
        self._locate(block, wrong, by_line, order)

        share = math.prod(wrong.shape) / self.output.size
        budget, lines = max(_FEWEST_EXAMINED, int(_EXAMINED * share)), np.argwhere(by_line)
        lines = lines[_spread(len(lines), max(_FEWEST_LINES, -(-len(lines) * budget // count)))]
        places = np.argwhere(self.eager.judge.download(wrong[lines[:, 0], lines[:, 1]]))
        line, inner = places[_spread(len(places), budget)].T
        bits = self.eager.device.download(bits[lines[:, 0], lines[:, 1]])[line, inner]
        self.examined += len(bits)
        positions = np.column_stack([lines[line], inner])[:, order] + block.origin
        batch, row, col = (positions - answer.origin).T
        cell, table = (_codes(answer.rows, batch, row), _codes(answer.columns, batch, col)), answer.content
        got = self.output.format.decode(bits)
        values = WrongValues(positions, got, table.reference[cell], table.low[cell], table.high[cell])

        with np.errstate(all="ignore"):
            distance = np.nan_to_num(np.maximum(values.low - got, got - values.high), nan=np.inf, posinf=np.inf)
        if self.worst is None or distance.max() > self.worst[0]:
            self.worst = distance.max(), _select(values, np.array([distance.argmax()]))
        keep = _spread(len(bits), max(64, int(_KEPT * share)))
        self.kept.append((_select(values, keep), bits[keep]))

    def _locate(self, block: Block, wrong: Array, by_line: NDArray[Any], order: list[int]) -> None:
        _, outer, inner = order
        batches, outers, inners = (
            self.touched[axis][block.origin[axis] :][:length] for axis, length in zip(order, wrong.shape, strict=True)
        )
        batches |= by_line.any(axis=1)
        outers |= by_line.any(axis=0)
        grid = self.grid.T if block.transposed else self.grid
        down, across = (
            np.clip(self.edges[axis - 1] - block.origin[axis], 0, len(part))
            for axis, part in ((outer, outers), (inner, inners))
        )
        judge, cells = self.eager.judge, np.flatnonzero(np.diff(down))
        by_cell = judge.xp.stack([wrong[:, down[cell] : down[cell + 1]].sum(axis=(0, 1)) for cell in cells])
        for cell, counts in zip(cells, judge.download(by_cell), strict=True):
            inners |= counts > 0
            grid[cell] += np.diff(np.append(0, counts.cumsum())[across])

    def result(self) -> Mismatches:
        assert self.worst is not None
        fields = (
            np.concatenate([getattr(part, field.name) for part, _ in self.kept])
            for field in dataclasses.fields(WrongValues)
        )
        share = self.grid / np.outer(*map(np.diff, self.edges)) / self.output.folded_shape[0]
        bits = np.concatenate([bits for _, bits in self.kept])
        return Mismatches(
            self.output, self.count, self.touched, share, WrongValues(*fields), bits, self.worst[1], self.examined
        )


def _codes(index_map: Array | None, batch: NDArray[np.intp], index: NDArray[np.intp]) -> Array:
    return index if index_map is None else index_map[batch % len(index_map), index]


def _spread(count: int, most: int) -> NDArray[np.intp]:
    """At most `most` of `count` indexes, from the first to the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.intp)


def _select(values: WrongValues, which: NDArray[np.intp]) -> WrongValues:
    return WrongValues(*(getattr(values, field.name)[which] for field in dataclasses.fields(WrongValues)))

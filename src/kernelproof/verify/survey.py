"""Count and locate the wrong values of an output, in bounded memory."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kernelproof.devices.base import Array
from kernelproof.devices.sweep import Block, Sweeper
from kernelproof.numerics.expansion import Patch
from kernelproof.numerics.formats import Bits, Floats
from kernelproof.numerics.intervals import Intervals
from kernelproof.numerics.layout import Operand
from kernelproof.ops.base import WrongValues

_GRID = (8, 48)
_EXAMINED = 1 << 21  # Wrong values that are looked at one by one, give or take a few for each block.
_FEWEST_EXAMINED = 1024  # In each block.
_KEPT = 1 << 14  # As evidence.


@dataclass(frozen=True, slots=True)
class Survey:
    output: Operand
    count: int
    touched: tuple[NDArray[np.bool_], ...]  # For batches, rows and columns: which hold a wrong value.
    grid: Floats  # The share of wrong values in each part of the matrix, over all batches.
    sample: WrongValues
    sample_bits: Bits
    worst: WrongValues  # One value.
    examined: int  # How many values it is the worst of.


def survey(sweeper: Sweeper, bits: Array, output: Operand, answers: Iterable[Patch[Intervals]]) -> Survey | None:
    """None if every value is right."""
    tally = _Tally(output)
    for answer in answers:
        for blocks in sweeper.answer_strips(bits, answer):
            for block in blocks:
                wrong = sweeper.wrong(block, output.format)
                if wrong.any():
                    tally.add(answer, block, sweeper.judge.download(wrong), sweeper.device.download(block.bits))
    return tally.result() if tally.count else None


class _Tally:
    def __init__(self, output: Operand) -> None:
        self.output = output
        self.count = self.examined = 0
        self.touched = tuple(np.zeros(length, np.bool_) for length in output.shape)
        cells = [min(most, max(length, 1)) for most, length in zip(_GRID, output.shape[1:], strict=True)]
        self.edges = [np.arange(n + 1) * length // n for n, length in zip(cells, output.shape[1:], strict=True)]
        self.grid = np.zeros(cells)
        self.kept: list[tuple[WrongValues, Bits]] = []
        self.worst: tuple[float, WrongValues] | None = None

    def add(self, answer: Patch[Intervals], block: Block, wrong: NDArray[np.bool_], bits: Bits) -> None:
        wrong = wrong.reshape(-1, *wrong.shape[-2:])
        bits = bits.reshape(wrong.shape)
        count = int(np.count_nonzero(wrong))
        self.count += count
        order = [0, 2, 1] if block.turned else [0, 1, 2]
        self._locate(block, wrong.transpose(order))

        budget = max(_FEWEST_EXAMINED, _EXAMINED * wrong.size // self.output.size)
        places = np.flatnonzero(wrong)
        if count > budget:
            places = places[_spread(count, budget)]
        self.examined += len(places)
        index = np.unravel_index(places, wrong.shape)
        positions = np.stack(index, axis=1)[:, order] + block.origin
        batch, row, col = (positions - answer.origin).T
        cell, table = (answer.rows[batch, row], answer.cols[batch, col]), answer.content
        got = self.output.format.decode(bits[index])
        values = WrongValues(positions, got, table.reference[cell], table.low[cell], table.high[cell])

        with np.errstate(all="ignore"):
            distance = np.nan_to_num(np.maximum(values.low - got, got - values.high), nan=np.inf, posinf=np.inf)
        if self.worst is None or distance.max() > self.worst[0]:
            self.worst = distance.max(), _select(values, np.array([distance.argmax()]))
        keep = _spread(len(places), max(64, _KEPT * wrong.size // self.output.size))
        self.kept.append((_select(values, keep), bits[index][keep]))

    def _locate(self, block: Block, wrong: NDArray[np.bool_]) -> None:
        self.touched[0][block.origin[0] : block.origin[0] + len(wrong)] |= wrong.any(axis=(1, 2))
        counts = wrong.sum(axis=0) if len(wrong) > 1 else wrong[0]
        spans = []
        for axis, (start, edges) in enumerate(zip(block.origin[1:], self.edges, strict=True)):
            length = wrong.shape[1 + axis]
            self.touched[1 + axis][start : start + length] |= wrong.any(axis=(0, 2 - axis))
            first, last = np.searchsorted(edges, [start, start + length - 1], side="right") - 1
            spans.append(slice(first, last + 1))
            cuts = np.maximum(edges[first : last + 1] - start, 0)[1:]
            counts = np.stack([part.sum(axis=axis) for part in np.split(counts, cuts, axis=axis)], axis=axis)
        self.grid[spans[0], spans[1]] += counts

    def result(self) -> Survey:
        assert self.worst is not None
        fields = (
            np.concatenate([getattr(part, field.name) for part, _ in self.kept])
            for field in dataclasses.fields(WrongValues)
        )
        share = self.grid / np.outer(*map(np.diff, self.edges)) / self.output.shape[0]
        bits = np.concatenate([bits for _, bits in self.kept])
        return Survey(
            self.output, self.count, self.touched, share, WrongValues(*fields), bits, self.worst[1], self.examined
        )


def _spread(count: int, most: int) -> NDArray[np.intp]:
    """At most `most` of `count` indexes, from the first to the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.intp)


def _select(values: WrongValues, which: NDArray[np.intp]) -> WrongValues:
    return WrongValues(*(getattr(values, field.name)[which] for field in dataclasses.fields(WrongValues)))

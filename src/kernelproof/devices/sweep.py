"""Walk a large array in blocks, beside what a patch says that each block holds."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelproof.devices.base import Array, Device
from kernelproof.numerics.expansion import Codes, Patch, Table
from kernelproof.numerics.formats import Format, Specials
from kernelproof.numerics.intervals import Intervals
from kernelproof.numerics.layout import Triple

_STRIP_BYTES = 64 << 10  # Of one row. It bounds the size of a table once that is widened.


@dataclass(frozen=True, slots=True)
class Block:
    """Part of an array, turned so that its last axis is the one that runs along memory."""

    bits: Array
    origin: Triple  # In the whole array, not turned.
    turned: bool
    gather: Callable[[int, Array], Array]  # Writes what the table with this number says into the given room.


class Sweeper:
    """Fills and compares the arrays of `device`. With another device as `judge`, comparisons happen there."""

    def __init__(self, device: Device, judge: Device | None = None) -> None:
        self.device = device
        self.judge = judge or device

    def write(self, bits: Array, patches: Iterable[Patch[Table]]) -> None:
        for patch in patches:
            self._write(bits, self._stored(bits, patch))

    def differs(self, bits: Array, patches: Iterable[Patch[Table]]) -> list[Array]:
        """Flags, of which one is true if `bits` is not what `write` would make it."""
        return [flag for patch in patches for flag in self._differs(bits, self._stored(bits, patch))]

    def any_wrong(self, bits: Array, fmt: Format, answers: Iterable[Patch[Intervals]]) -> bool:
        return self.judge.any([flag for answer in answers for flag in self._outside(bits, fmt, answer)])

    def wrong(self, block: Block, fmt: Format) -> Array:
        """Which values of a block from `answer_strips` lie outside their intervals."""
        actual = self._fetch(block.bits)
        keys, room = self.judge.scratch(0, actual), self.judge.scratch(1, actual)
        if fmt.is_integer:
            keys[...] = actual
        else:  # `intervals.sort_keys`, without temporaries.
            self.judge.sign_fill(actual, keys)
            keys &= (1 << (8 * fmt.itemsize - 1)) - 1
            keys ^= actual
            if fmt.specials is Specials.FNUZ:
                keys += actual < 0
                keys[actual == -128] = -128
        keys -= block.gather(0, room)
        return keys > block.gather(1, room)

    def answer_strips(self, bits: Array, answer: Patch[Intervals]) -> Iterator[list[Block]]:
        return self._strips(self.judge, bits, answer, [answer.content.start, answer.content.limit])

    def fill(self, bits: Array, value: int) -> None:
        self.device.each(lambda part: part.__setitem__(..., value), self._parts(self.device, bits))

    def not_all(self, bits: Array, value: int) -> list[Array]:
        """Flags, of which one is true if the array holds anything but `value`."""
        return self.judge.each(lambda part: (self._fetch(part) != value).any(), self._parts(self.judge, bits))

    def _fetch(self, bits: Array) -> Array:
        return bits if self.judge is self.device else self.device.download(bits)

    @staticmethod
    def _parts(worker: Device, bits: Array) -> list[Array]:
        """Pieces of an array that is long in its last axis alone."""
        step, length = worker.block_bytes // bits.itemsize, bits.shape[-1]
        return [bits] if length <= step else [bits[..., start : start + step] for start in range(0, length, step)]

    def _write(self, bits: Array, patch: Patch[Table]) -> None:
        for blocks in self._strips(self.device, bits, patch, [patch.content]):
            self.device.each(lambda block: block.gather(0, block.bits), blocks)

    def _differs(self, bits: Array, patch: Patch[Table]) -> list[Array]:
        def compare(block: Block) -> Array:
            actual = self._fetch(block.bits)
            return (block.gather(0, self.judge.scratch(0, actual)) != actual).any()

        strips = self._strips(self.judge, bits, patch, [patch.content])
        return [flag for blocks in strips for flag in self.judge.each(compare, blocks)]

    def _outside(self, bits: Array, fmt: Format, answer: Patch[Intervals]) -> list[Array]:
        strips = self.answer_strips(bits, answer)
        return [flag for blocks in strips for flag in self.judge.each(lambda each: self.wrong(each, fmt).any(), blocks)]

    def _stored(self, bits: Array, patch: Patch[Table]) -> Patch[Table]:
        """A broadcast axis of an input has one element in memory."""
        batches, rows, cols = (slice(None if stride else 1) for stride in self.device.element_strides(bits))
        return Patch(patch.origin, patch.rows[batches, rows], patch.cols[batches, cols], patch.content)

    def _turned(self, bits: Array, patch: Patch[Any]) -> tuple[Array, Codes, Codes, bool]:
        """The patch's part of the array and its two maps, with the axis that runs along memory last."""
        strides = self.device.element_strides(bits)
        box = bits[tuple(slice(start, start + length) for start, length in zip(patch.origin, patch.shape, strict=True))]
        if box.shape[1] > 1 and (box.shape[2] == 1 or abs(strides[1]) < abs(strides[2])):
            return box.swapaxes(1, 2), patch.cols, patch.rows, True
        return box, patch.rows, patch.cols, False

    def _strips(self, worker: Device, bits: Array, patch: Patch[Any], tables: Sequence[Table]) -> Iterator[list[Block]]:
        """Lists of blocks that cover the patch. Only one list's widened tables are alive at a time."""
        box, rows, cols, turned = self._turned(bits, patch)
        sources = [worker.resident(table, turned) for table in tables]

        def block(part: Array, batch: int, outer: int, inner: int, gather: Callable[[int, Array], Array]) -> Block:
            row, col = (inner, outer) if turned else (outer, inner)
            return Block(part, (patch.origin[0] + batch, patch.origin[1] + row, patch.origin[2] + col), turned, gather)

        count, outers, inners = box.shape
        capacity = worker.block_bytes // max(bits.itemsize, 2)  # The mask of a comparison needs room too.
        if count > 1 and 8 * outers * inners <= capacity:
            step = worker.block_bytes // 8 // (outers * inners) or 1
            yield [
                block(
                    box[at : at + step],
                    at,
                    0,
                    0,
                    _by_element(worker, sources, rows[at : at + step], cols[at : at + step]),
                )
                for at in range(0, count, step)
            ]
            return
        # Gathering along a row is the slow kind, so do it on whichever has fewer rows: the table or the array.
        widen = outers > len(sources[0])
        strip = min(inners, _STRIP_BYTES // bits.itemsize if widen else capacity)
        step = max(1, capacity // (strip if widen else max(strip, sources[0].shape[1])))
        for batch, inner in itertools.product(range(count), range(0, inners, strip)):
            codes = cols[batch, inner : inner + strip]
            down, across = worker.indices(rows[batch]), None if _in_order(codes, sources[0]) else worker.indices(codes)
            wide = sources
            if widen and across is not None:
                wide, across = [worker.take(source, across, 1) for source in sources], None
            yield [
                block(
                    box[batch, at : at + step, inner : inner + strip],
                    batch,
                    at,
                    inner,
                    _by_row(worker, wide, down[at : at + step], across),
                )
                for at in range(0, outers, step)
            ]


def _in_order(codes: Codes, table: Array) -> bool:
    """Whether a map takes the table's columns just as they are."""
    return len(codes) == table.shape[1] and np.array_equal(codes, np.arange(len(codes)))


def _by_row(worker: Device, sources: list[Array], down: Array, across: Array | None) -> Callable[[int, Array], Array]:
    if across is None:
        return lambda number, out: worker.take(sources[number], down, 0, out)
    return lambda number, out: worker.take(worker.take(sources[number], down, 0), across, 1, out)


def _by_element(worker: Device, sources: list[Array], rows: Codes, cols: Codes) -> Callable[[int, Array], Array]:
    """Many small matrices at once, where a call for each would cost more than an index for each element."""

    def gather(number: int, out: Array) -> Array:
        index = (worker.indices(rows) * sources[0].shape[1])[:, :, None] + worker.indices(cols)[:, None, :]
        return worker.take(sources[number].reshape(-1), index, 0, out)

    return gather

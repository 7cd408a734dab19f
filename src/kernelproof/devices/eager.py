"""Run tasks with plain array operations, a block at a time."""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from kernelproof.devices.base import Device
from kernelproof.devices.blocks import Block, Box, strips
from kernelproof.devices.tasks import FindOutside, Search, Write
from kernelproof.numerics.arrays import Array
from kernelproof.numerics.formats import Format, Specials
from kernelproof.numerics.gather import ORIGIN, GatherView, Table
from kernelproof.numerics.intervals import Intervals, sort_keys

_FEWEST_COPIES = 8  # Of each code, on average, for comparing rows with each other to pay.
_MOST_FIRST_COPIES_BYTES = 32 << 20


class EagerExecutor:
    """Fills and searches the arrays of `device`. With another device as `judge`, they are copied there to search."""

    fewest_deduplicated_elements = 1 << 20

    def __init__(self, device: Device, judge: Device | None = None) -> None:
        self.device = device
        self.judge = judge or device

    def write(self, tasks: Iterable[Write]) -> None:
        device = self.device
        for target, source in tasks:
            if isinstance(source, int):
                device.each(functools.partial(_fill, source), _parts(target, device.block_bytes))
                continue
            for blocks in strips(device, Box.of(device, target, source), source.origin, [source.content]):
                device.each(lambda block: block.gather(0, block.bits), blocks)

    def search(self, tasks: Iterable[Search]) -> Callable[[], set[Hashable]]:
        flags = [(task.label, flag) for task in tasks for flag in self._flags(task)]

        def wait() -> set[Hashable]:
            found = [flag for _, flag in flags]
            if found and self.judge.is_gpu:
                found = self.judge.download(self.judge.xp.stack(found)).tolist()
            return {label for (label, _), is_found in zip(flags, found, strict=True) if is_found}

        return wait

    def answer_strips(self, target: Array, answer: GatherView[Intervals]) -> Iterator[list[Block]]:
        tables = [answer.content.start, answer.content.limit]
        return strips(self.judge, Box.of(self.device, target, answer), answer.origin, tables)

    def outside(self, block: Block, fmt: Format) -> Array:
        """Which values of a block from `answer_strips` lie outside their intervals."""
        judge, actual = self.judge, self._fetch(block.bits)
        keys, room = judge.scratch(0, actual), judge.scratch(1, actual)
        keys[...] = actual
        if fmt.specials is Specials.FNUZ:
            keys = sort_keys(judge.xp, keys, fmt)
        elif not fmt.is_integer:  # The same steps, without temporaries.
            keys >>= 8 * fmt.itemsize - 1
            keys &= (1 << (8 * fmt.itemsize - 1)) - 1
            keys ^= actual
        keys -= block.gather(0, room)
        return keys > block.gather(1, room)

    def _flags(self, task: Search) -> list[Array]:
        """Scalars, of which one is true if the search finds something."""
        if isinstance(task, FindOutside):
            if self.device.arrays == "numpy":
                return self._outside_flags_deduplicated(task.target, task.source)
            return self._outside_flags(task.target, task.source)
        source = task.source
        if isinstance(source, int):
            parts = _parts(task.target, self.judge.block_bytes)
            return self.judge.each(lambda part: (self._fetch(part) != source).any(), parts)
        return self._different_flags(task.target, source)

    def _different_flags(self, target: Array, view: GatherView[Table]) -> list[Array]:
        def differs(block: Block) -> Array:
            actual = self._fetch(block.bits)
            return (block.gather(0, self.judge.scratch(0, actual)) != actual).any()

        found = strips(self.judge, Box.of(self.device, target, view), view.origin, [view.content])
        return [flag for blocks in found for flag in self.judge.each(differs, blocks)]

    def _outside_flags(self, target: Array, answer: GatherView[Intervals]) -> list[Array]:
        def any_outside(block: Block) -> Array:
            return self.outside(block, answer.content.format).any()

        return [flag for blocks in self.answer_strips(target, answer) for flag in self.judge.each(any_outside, blocks)]

    def _outside_flags_deduplicated(self, target: Array, answer: GatherView[Intervals]) -> list[Array]:
        """If every row equals the first of its code, only those need the intervals. Equality costs half as much."""
        box = Box.of(self.device, target, answer)
        _, height, width = box.bits.shape
        codes = answer.content.reference.shape[box.transposed]
        if (
            box.outer is None
            or height * width < self.fewest_deduplicated_elements
            or height < _FEWEST_COPIES * codes
            or codes * width * box.bits.itemsize > _MOST_FIRST_COPIES_BYTES
        ):
            return self._outside_flags(target, answer)
        flags = []
        for batch, matrix in enumerate(box.bits):
            down = box.outer[batch % len(box.outer)]
            across = None if box.inner is None else box.inner[batch % len(box.inner)][None]
            used, firsts, first_of = np.unique(down, return_index=True, return_inverse=True)
            copies = GatherView(ORIGIN, (1, height, width), first_of[None], None, Table(matrix[firsts]))
            if not any(self._different_flags(matrix[None], copies)):
                matrix, down = copies.content.bits, used
            if box.transposed:
                matrix, rows, columns = matrix.T, across, down[None]
            else:
                rows, columns = down[None], across
            part = replace(answer, origin=ORIGIN, shape=matrix[None].shape, rows=rows, columns=columns)
            flags += self._outside_flags(matrix[None], part)
        return flags

    def _fetch(self, bits: Array) -> Array:
        """Bring bits to the judge. A search may also be of a table, which the host may hold."""
        if self.judge is self.device or isinstance(bits, np.ndarray):
            return self.judge.upload(bits)
        return self.device.download(bits)


def _fill(bits: int, part: Array) -> None:
    part[...] = bits


def _parts(bits: Array, most_bytes: int) -> list[Array]:
    """Cut an array into pieces of about `most_bytes`, along its outermost axes in memory."""
    if bits.nbytes <= most_bytes:
        return [bits]
    strides = bits.strides if isinstance(bits, np.ndarray) else bits.stride()
    axis = max((axis for axis in range(3) if bits.shape[axis] > 1), key=lambda axis: abs(strides[axis]))
    step = max(bits.shape[axis] * most_bytes // bits.nbytes, 1)
    pieces = (bits[(slice(None),) * axis + (slice(at, at + step),)] for at in range(0, bits.shape[axis], step))
    return [part for piece in pieces for part in _parts(piece, most_bytes)]

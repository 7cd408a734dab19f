"""Walk a large array in blocks, beside what a gather view says that each block holds."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from kernelproof.devices.base import Device
from kernelproof.devices.tasks import is_column_major
from kernelproof.numerics.arrays import Array
from kernelproof.numerics.gather import GatherView, Table
from kernelproof.numerics.tensor_spec import Triple

_STRIP_BYTES = 64 << 10  # Of one row. It bounds the size of a table once that is widened.
Gather = Callable[[int, Array], Array]  # Writes what the table with this number says into the given room.


@dataclass(frozen=True, slots=True)
class Block:
    """Part of an array, transposed if need be so that its last axis is the one that runs along memory."""

    bits: Array
    origin: Triple  # In the whole array, not transposed.
    transposed: bool
    gather: Gather


@dataclass(frozen=True, slots=True)
class Box:
    """The part of an array that a view covers, with its maps, in the orientation of a `Block`."""

    bits: Array
    outer: Array | None
    inner: Array | None
    transposed: bool

    @classmethod
    def of(cls, owner: Device, target: Array, view: GatherView[Any]) -> "Box":
        bits = target[tuple(slice(start, start + n) for start, n in zip(view.origin, view.shape, strict=True))]
        if is_column_major(view.shape, owner.element_strides(target)):
            return cls(bits.swapaxes(1, 2), view.columns, view.rows, True)
        return cls(bits, view.rows, view.columns, False)


def strips(worker: Device, box: Box, origin: Triple, tables: Sequence[Table]) -> Iterator[list[Block]]:
    """Lists of blocks that cover a box. Only one list's widened tables are alive at a time."""
    sources = [worker.resident(table, box.transposed) for table in tables]
    batches, height, width = box.bits.shape

    def block(bits: Array, batch: int, outer: int, inner: int, gather: Gather) -> Block:
        row, column = (inner, outer) if box.transposed else (outer, inner)
        return Block(bits, (origin[0] + batch, origin[1] + row, origin[2] + column), box.transposed, gather)

    if not (batches and height and width):
        return
    capacity = worker.block_bytes // max(box.bits.itemsize, 2)  # The mask of a comparison needs room too.
    if batches > 1 and 8 * height * width <= capacity:
        step = worker.block_bytes // 8 // (height * width) or 1
        parts = [slice(start, min(start + step, batches)) for start in range(0, batches, step)]
        yield [block(box.bits[part], part.start, 0, 0, _by_element(worker, sources, box, part)) for part in parts]
        return
    # Gathering along a row is the slow kind, so do it on whichever has fewer rows: the table or the array.
    widens = height > len(sources[0])
    strip = min(width, _STRIP_BYTES // box.bits.itemsize if widens and box.inner is not None else capacity)
    step = max(1, capacity // (strip if widens or box.inner is None else max(strip, sources[0].shape[1])))
    for batch, start in itertools.product(range(batches), range(0, width, strip)):
        columns = slice(start, min(start + strip, width))
        down, across = _of_batch(worker, box.outer, batch, slice(height)), _of_batch(worker, box.inner, batch, columns)
        narrowed = sources
        if across is None:
            narrowed = [worker.xp.contiguous(source[:, columns]) for source in sources]
        elif widens:
            narrowed, across = [worker.take(source, across, 1) for source in sources], None
        parts = [slice(top, min(top + step, height)) for top in range(0, height, step)]
        yield [
            block(
                box.bits[batch, rows, columns], batch, rows.start, start, _by_row(worker, narrowed, down, rows, across)
            )
            for rows in parts
        ]


def _of_batch(worker: Device, codes: Array | None, batch: int, part: slice) -> Array | None:
    return None if codes is None else worker.indices(codes[batch if len(codes) > 1 else 0, part])


def _by_row(worker: Device, sources: list[Array], down: Array | None, rows: slice, across: Array | None) -> Gather:
    def gather(number: int, out: Array) -> Array:
        source = sources[number]
        if across is not None:
            return worker.take(source[rows] if down is None else worker.take(source, down[rows], 0), across, 1, out)
        if down is not None:
            return worker.take(source, down[rows], 0, out)
        out[...] = source[rows]
        return out

    return gather


def _by_element(worker: Device, sources: list[Array], box: Box, batches: slice) -> Gather:
    """Gather many small matrices at once, where a call for each would cost more than an index for each element."""

    def codes(index_map: Array | None, length: int) -> Array:
        if index_map is None:
            return worker.xp.arange(0, length)[None]
        return worker.indices(index_map[batches if len(index_map) > 1 else slice(None), :length])

    def gather(number: int, out: Array) -> Array:
        rows, columns = codes(box.outer, out.shape[1]), codes(box.inner, out.shape[2])
        index = (rows * sources[0].shape[1])[:, :, None] + columns[:, None, :]
        return worker.take(sources[number].reshape(-1), worker.xp.broadcast_to(index, out.shape), 0, out)

    return gather

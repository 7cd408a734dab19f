"""Run all the writes before a call in one launch, and all the searches after it in another."""

import functools
import struct
import threading
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from kernelproof.devices.base import Device
from kernelproof.devices.fused.runtime import THREADS, Launch, Runtime, handwritten_source
from kernelproof.devices.tasks import FindOutside, Search, Write, is_column_major
from kernelproof.numerics.arrays import Array
from kernelproof.numerics.formats import Specials
from kernelproof.numerics.gather import GatherView, Table
from kernelproof.numerics.tensor_spec import Triple

_WRITE, _FIND_DIFFERENT, _FIND_OUTSIDE = range(3)
_MOST_TASKS = 16  # In one launch. They travel in its parameter, which holds at most 4 KiB.
_MOST_HELD_BYTES = 32 << 20  # Of the tables and maps that wait for their launch.
_VECTOR_BYTES, _MOST_COLUMNS = 16, 8  # What one thread takes of a row.
_FEWEST_TILES = 2048  # Once there are so many to fill the chip, a tile's threads take several rows each.
_MOST_ROUNDS, _ROWS_AT_ONCE = 16, 4
_MOST_BLOCKS = 2**23  # HIP counts a grid's threads in 32 bits.
_MOST_LABELS = 1024
_NEVER = 2**62


class _Tiling(NamedTuple):
    """How a box of memory is dealt to blocks. Columns are the axis that runs along memory. Strides count elements."""

    itemsize: int
    height: int
    width: int
    batch_stride: int
    row_stride: int
    column_stride: int
    is_vectorised: bool  # Each thread's columns are adjacent, and aligned for one load or store.
    lane_bits: int
    tile_height: int
    tiles_down: int
    tiles_across: int


class _Work(NamedTuple):
    """What a task does to its box. With its tiling, this is the `Task` of `tasks.cu`."""

    first_block: int
    mode: int
    flag: int  # The number of the flag that a search sets.
    data: int
    value: int  # Without a table, the bits of every element. With limits, the bits that a negative value's key flips.
    table: int = 0
    table_stride: int = 0
    row_map: int = 0
    row_map_stride: int = 0  # From one batch to the next.
    column_map: int = 0
    column_map_stride: int = 0
    limits: int = 0
    is_fnuz: bool = False


_pack_header, _pack_work, _pack_tiling = (
    struct.Struct(f"{count}q").pack for count in (2, len(_Work._fields), len(_Tiling._fields))
)
_UNUSED_TASK = _pack_work(*_Work(_NEVER, 0, 0, 0, 0)) + _pack_tiling(*[0] * len(_Tiling._fields))


def kernel_source(itemsizes: int, *, is_writing: bool) -> str:
    """The kernel for tasks of these sizes, given as the sum of the distinct ones. Fewer need fewer registers."""
    constants = {
        "WRITE": _WRITE,
        "FIND_DIFFERENT": _FIND_DIFFERENT,
        "FIND_OUTSIDE": _FIND_OUTSIDE,
        "MOST_TASKS": _MOST_TASKS,
        "VECTOR_BYTES": _VECTOR_BYTES,
        "MOST_COLUMNS": _MOST_COLUMNS,
        "ROWS_AT_ONCE": _ROWS_AT_ONCE,
        "THREADS": THREADS,
        "ITEMSIZES": itemsizes,
        "IS_WRITING": int(is_writing),
    }
    return handwritten_source(__package__, "tasks.cu", constants, "Task", _Work._fields + _Tiling._fields)


class FusedExecutor:
    """The `Executor` of a GPU. Searches set flags in the host's memory, so nothing is copied to learn their result."""

    def __init__(self, device: Device, runtime: Runtime) -> None:
        self._device, self._runtime = device, runtime
        self._kernels: dict[tuple[int, bool], Launch] = {}
        self._of_thread = threading.local()

    def write(self, tasks: Iterable[Write]) -> None:
        batch = _Batch(self._device, self._kernel, flags_address=0)
        for target, source in tasks:
            batch.add(_WRITE, 0, target, source)
        batch.launch()

    def search(self, tasks: Iterable[Search]) -> Callable[[], set[Hashable]]:
        if not hasattr(self._of_thread, "flags"):
            shared = self._runtime.shared_flags(_MOST_LABELS)
            self._of_thread.flags = shared.data_ptr(), shared.numpy()
        address, flags = self._of_thread.flags
        flags.fill(0)
        batch, labels = _Batch(self._device, self._kernel, address), dict[Hashable, int]()
        for task in tasks:
            mode = _FIND_OUTSIDE if type(task) is FindOutside else _FIND_DIFFERENT
            batch.add(mode, labels.setdefault(task.label, len(labels)), task.target, task.source)
        batch.launch()

        def wait() -> set[Hashable]:
            self._runtime.wait()
            return {label for label, is_set in zip(labels, flags[: len(labels)].tolist(), strict=True) if is_set}

        return wait

    def _kernel(self, itemsizes: int, is_writing: bool) -> Launch:
        if (itemsizes, is_writing) not in self._kernels:
            self._kernels[itemsizes, is_writing] = self._runtime.load(kernel_source(itemsizes, is_writing=is_writing))
        return self._kernels[itemsizes, is_writing]


class _Batch:
    """Tasks that wait for one launch. It launches them when it is full."""

    def __init__(self, device: Device, kernel: Callable[[int, bool], Launch], flags_address: int) -> None:
        self._device, self._kernel, self._flags_address = device, kernel, flags_address
        self._clear()

    def add(self, mode: int, flag: int, target: Array, source: int | GatherView[Any]) -> None:
        target = self._device.upload(target)
        itemsize, data, strides = target.itemsize, target.data_ptr(), target.stride()
        if isinstance(source, int):
            shape = target.shape
        else:
            shape, (batch, row, column) = source.shape, source.origin
            data += itemsize * (batch * strides[0] + row * strides[1] + column * strides[2])
        tiling, blocks, transposed = _tile(shape, strides, itemsize, data % _VECTOR_BYTES)
        if not blocks:
            return
        if isinstance(source, int):
            work = _Work(self._blocks, mode, flag, data, source)
        else:
            rows, columns = (source.columns, source.rows) if transposed else (source.rows, source.columns)
            maps, content = (*self._map(rows), *self._map(columns)), source.content
            if mode == _FIND_OUTSIDE:
                start, (limits, _) = self._table(content.start, transposed), self._table(content.limit, transposed)
                flipped = 0 if content.format.is_integer else (1 << (8 * itemsize - 1)) - 1
                is_fnuz = content.format.specials is Specials.FNUZ
                work = _Work(self._blocks, mode, flag, data, flipped, *start, *maps, limits, is_fnuz)
            else:
                work = _Work(self._blocks, mode, flag, data, 0, *self._table(content, transposed), *maps)
        self._tasks.append(_pack_work(*work) + tiling)
        self._held.append(target)
        self._blocks += blocks
        self._itemsizes |= itemsize
        if len(self._tasks) == _MOST_TASKS or self._held_bytes > _MOST_HELD_BYTES:
            self.launch()

    def launch(self) -> None:
        if self._tasks:
            unused = _UNUSED_TASK * (_MOST_TASKS - len(self._tasks))
            parameter = b"".join([_pack_header(self._blocks, self._flags_address), *self._tasks, unused])
            self._kernel(self._itemsizes, not self._flags_address)(min(self._blocks, _MOST_BLOCKS), parameter)
            self._clear()

    def _clear(self) -> None:
        self._tasks: list[bytes] = []
        # A task has only addresses, so its arrays are kept until the launch. After that, the stream's order does.
        self._held: list[Array] = []
        self._blocks = self._itemsizes = self._held_bytes = 0

    def _table(self, table: Table, transposed: bool) -> tuple[int, int]:
        """The address of a table, and its stride from one row to the next."""
        resident = self._device.resident(table, transposed)
        self._held.append(resident)
        self._held_bytes += resident.nbytes
        return resident.data_ptr(), resident.shape[1]

    def _map(self, codes: Array | None) -> tuple[int, int]:
        """The address of an index map, and its stride from one batch to the next."""
        if codes is None:
            return 0, 0
        codes = self._device.indices(codes)
        batches, length = codes.shape
        self._held.append(codes)
        self._held_bytes += 4 * batches * length
        return codes.data_ptr(), length if batches > 1 else 0


@functools.lru_cache(256)
def _tile(shape: Triple, strides: Triple, itemsize: int, misalignment_bytes: int) -> tuple[bytes, int, bool]:
    """A box's packed `_Tiling`, its number of blocks, and whether its rows and columns change places."""
    (batches, height, width), (batch_stride, row_stride, column_stride) = shape, strides
    if not (batches and height and width):
        return b"", 0, False
    transposed = is_column_major(shape, strides)
    if transposed:
        height, width, row_stride, column_stride = width, height, column_stride, row_stride
    columns = min(_VECTOR_BYTES // itemsize, _MOST_COLUMNS)
    steps = (width, row_stride if height > 1 else 0, batch_stride if batches > 1 else 0, misalignment_bytes // itemsize)
    lane_bits = min(((width - 1) // columns).bit_length(), THREADS.bit_length() - 1)
    tiles_across, tile_height = -(-width // (columns << lane_bits)), THREADS >> lane_bits
    tile_height *= min(max(batches * tiles_across * height // (tile_height * _FEWEST_TILES), 1), _MOST_ROUNDS)
    tiling = _Tiling(
        itemsize=itemsize,
        height=height,
        width=width,
        batch_stride=batch_stride,
        row_stride=row_stride,
        column_stride=column_stride,
        is_vectorised=column_stride == 1 and all(step % columns == 0 for step in steps),
        lane_bits=lane_bits,
        tile_height=tile_height,
        tiles_down=-(-height // tile_height),
        tiles_across=tiles_across,
    )
    return _pack_tiling(*tiling), batches * tiling.tiles_down * tiles_across, transposed

"""NumPy arrays on the CPU."""

import itertools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelproof.devices.base import ALIGNMENT_BYTES, Array, Device, R, T
from kernelproof.numerics.expansion import Codes
from kernelproof.numerics.formats import Format
from kernelproof.targets.host import free_memory_bytes, usable_cpus

_MOST_THREADS = 8  # More only queue for the interpreter lock and the memory bus.
_FEWEST_BLOCKS_PER_THREAD = 2
_REUSED_BYTES = 32 << 20  # malloc maps anything larger afresh, so it cannot be dirtied.


class NumpyDevice(Device):
    name = "cpu"
    arrays = "numpy"
    target = "cpu"
    block_bytes = 2 << 20  # Smaller blocks wait on the interpreter lock, and larger ones on memory.

    def __init__(self) -> None:
        self._start_threads()
        if hasattr(os, "register_at_fork"):  # A child inherits the pool but not its threads.
            os.register_at_fork(after_in_child=self._start_threads)

    def _start_threads(self) -> None:
        self._threads = min(usable_cpus(), _MOST_THREADS)
        self._pool = ThreadPoolExecutor(self._threads, thread_name_prefix="kernelproof")
        self._local = threading.local()

    def free_bytes(self, wanted: int) -> int:
        return free_memory_bytes()

    def allocate(self, count: int, fmt: Format) -> Array:
        raw = np.empty(count * fmt.itemsize + ALIGNMENT_BYTES, np.uint8)
        skip = -raw.ctypes.data % ALIGNMENT_BYTES
        return raw[skip : skip + count * fmt.itemsize].view(fmt.bits_dtype)

    def strided(self, flat: Array, shape: Sequence[int], strides: Sequence[int], start: int) -> Array:
        return np.ndarray(shape, flat.dtype, flat, start * flat.itemsize, [step * flat.itemsize for step in strides])

    def typed(self, bits: Array, fmt: Format) -> Array:
        return bits.view(fmt.dtype)

    def describe(self, value: object) -> tuple[str, str] | None:
        return (str(value.dtype), self.name) if isinstance(value, np.ndarray) else None

    def untyped(self, array: Array, fmt: Format) -> Array:
        return np.asarray(array).view(fmt.bits_dtype)  # A subclass could hide values, as a masked array does.

    def permuted(self, array: Array, order: Sequence[int]) -> Array:
        return array.transpose(order)

    def element_strides(self, array: Array) -> tuple[int, ...]:
        return tuple(step // array.itemsize for step in array.strides)

    def upload(self, array: NDArray[Any]) -> Array:
        return array

    def indices(self, codes: Codes) -> Array:
        return codes.astype(np.intp, order="C")

    def download(self, array: Array) -> NDArray[Any]:
        return np.asarray(array)

    def take(self, table: Array, index: Array, axis: int, out: Array | None = None) -> Array:
        return table.take(index, axis, out, mode="wrap")  # The default mode goes through a buffer.

    def sign_fill(self, bits: Array, out: Array) -> None:
        np.right_shift(bits, 8 * bits.itemsize - 1, out=out)

    def scratch(self, slot: int, like: Array) -> Array:
        # Fresh temporaries of this size can cost a page fault per 4 KiB, which is five times the work itself.
        slots: dict[int, NDArray[np.uint8]] = self._local.__dict__.setdefault("slots", {})
        if slot not in slots or slots[slot].size < like.nbytes:
            slots[slot] = np.empty(max(like.nbytes, self.block_bytes), np.uint8)
        return slots[slot][: like.nbytes].view(like.dtype).reshape(like.shape)

    def any(self, flags: Sequence[Array]) -> bool:
        return any(flags)

    def dirty_allocator(self, count: int, fmt: Format, bits: int) -> None:
        if count * fmt.itemsize <= _REUSED_BYTES:
            np.full(count, bits, fmt.bits_dtype)

    def synchronize(self) -> None:
        """NumPy has finished when it returns."""

    def each(self, work: Callable[[T], R], items: Sequence[T]) -> list[R]:
        threads = min(self._threads, len(items) // _FEWEST_BLOCKS_PER_THREAD)
        if threads <= 1:
            return super().each(work, items)
        results: dict[int, R] = {}
        numbers = itertools.count()  # Shared, so that a thread which starts late just takes fewer blocks.

        def take_blocks() -> None:
            while (number := next(numbers)) < len(items):
                results[number] = work(items[number])

        helpers = [self._pool.submit(take_blocks) for _ in range(threads - 1)]
        take_blocks()
        for helper in helpers:
            helper.result()
        return [results[number] for number in range(len(items))]

"""What a device must be able to do. Everything else is written once, on top of this."""

import abc
import contextlib
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from numpy.typing import NDArray

from kernelproof.devices.fenced import Edge
from kernelproof.errors import Unsupported
from kernelproof.numerics.arrays import Array, Arrays
from kernelproof.numerics.formats import Format
from kernelproof.numerics.gather import Table
from kernelproof.targets.host import total_memory_bytes

T = TypeVar("T")
R = TypeVar("R")

ALIGNMENT_BYTES = 512


class Device(abc.ABC):
    """The memory that a kernel works on. Its arrays hold raw bits as integers, except those that `typed` gives."""

    name: str  # As the user says it: cpu, cuda, cuda:1.
    arrays: str  # numpy or torch.
    xp: Arrays  # The namespace of its own arrays.
    target: str  # The chip: cpu, sm_90, gfx942.
    features = ""  # Of an AMD chip, as in `:sramecc+:xnack-`.
    block_bytes: int  # How much of an array an eager task works on at once.
    usual_bytes = 16 << 20  # A check of this size is tried at once, since asking for the free memory is slow.
    memory_errors: tuple[type[Exception], ...] = (MemoryError,)

    @property
    def is_gpu(self) -> bool:
        return self.name != "cpu"

    @abc.abstractmethod
    def free_bytes(self, wanted: int) -> int:
        """The memory that can be had. If `wanted` bytes are plainly there, any figure from that up will do."""

    @abc.abstractmethod
    def allocate(self, count: int, fmt: Format) -> Array:
        """A flat, aligned, uninitialised array."""

    @abc.abstractmethod
    def allocate_fenced(self, count: int, fmt: Format, edge: Edge) -> Array:
        """A flat, uninitialised array between unmapped pages, placed as `edge` says."""

    @abc.abstractmethod
    def strided(self, flat: Array, shape: Sequence[int], strides: Sequence[int], start: int) -> Array:
        """A view of `flat`. Raises Unsupported if this array type has no such view."""

    @abc.abstractmethod
    def typed(self, bits: Array, fmt: Format) -> Array:
        """The same memory, as a kernel sees it."""

    @abc.abstractmethod
    def describe(self, value: object) -> tuple[str, str] | None:
        """The element type's name and the device of an array of our kind; None for anything else."""

    @abc.abstractmethod
    def untyped(self, array: Array, fmt: Format) -> Array:
        """The inverse of `typed`, for an array that someone else made."""

    @abc.abstractmethod
    def element_strides(self, array: Array) -> tuple[int, ...]: ...

    @abc.abstractmethod
    def upload(self, array: Array) -> Array:
        """An array of the host as one of ours. One that is ours already stays as it is."""

    @abc.abstractmethod
    def download(self, array: Array) -> NDArray[Any]: ...

    @abc.abstractmethod
    def indices(self, codes: Array) -> Array:
        """An index map, in the integer type that `take` is fastest with."""

    @abc.abstractmethod
    def take(self, table: Array, index: Array, axis: int, out: Array | None = None) -> Array: ...

    @abc.abstractmethod
    def scratch(self, slot: int, like: Array) -> Array:
        """Contiguous room of the same shape and type, valid until this thread asks for the slot again."""

    @abc.abstractmethod
    def dirty_allocator(self, count: int, fmt: Format, bits: int) -> None:
        """Leave `bits` in the memory that the next allocation of this size is likely to get."""

    @abc.abstractmethod
    def synchronize(self) -> None:
        """Wait for all streams, and raise what went wrong on them."""

    def raise_launch_error(self) -> None:  # noqa: B027
        """Raise the error of a launch that failed unchecked, which the runtime keeps for whoever asks next."""

    def gradients(self, forward: Callable[[], object], inputs: Sequence[Array], grad: Array) -> tuple[Array, ...]:
        """Differentiate what `forward` returns, with respect to arrays that it uses."""
        raise Unsupported("NumPy arrays have no autograd; give the kernel a `grad` argument, or use torch arrays")

    def capture(self, work: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """Record the launches of `work` in a graph. The result is what replays them, and what `work` returned."""
        raise Unsupported("only a GPU has graphs")

    def mark_changed(self, arrays: Sequence[Array]) -> None:  # noqa: B027
        """Tell the array library that we have written to these, if it keeps count."""

    @abc.abstractmethod
    def layout(self, array: Array) -> Hashable:
        """All that says where an array's elements lie, and how they are read."""

    def most_workers(self) -> int:
        """How many processes can well use this device at once. One of them already keeps all of a CPU busy."""
        return 1

    def total_bytes(self) -> int:
        """All of its memory, whether or not that is free."""
        return total_memory_bytes()

    def kernel_listener(self) -> Callable[[set[bytes]], contextlib.AbstractContextManager[None]] | None:
        """If it can be had cheaply, a context that adds the name of each kernel that is launched to a set."""
        return None

    def made_current(self) -> contextlib.AbstractContextManager[object]:
        """A context in which launches go to this device."""
        return contextlib.nullcontext()

    def seconds(self, work: Callable[[], object]) -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    def fault(self) -> RuntimeError | None:
        """The error that has made the device unusable, as an illegal access makes a GPU for the rest of the process."""
        try:
            self.synchronize()
        except RuntimeError as error:
            return error
        return None

    def is_usable(self) -> bool:
        return self.fault() is None

    def release_memory(self, *, keep_bytes: int) -> None:  # noqa: B027
        """Hand back what the allocator has cached, if that is more than `keep_bytes`, for other processes to use."""

    def each(self, work: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Work on blocks that are independent of each other."""
        return [work(item) for item in items]

    def resident(self, table: Table, transposed: bool) -> Array:
        """A contiguous copy of a table, or of its transpose, in this device's memory."""
        key = (self, transposed)
        if key not in table.copies:
            bits = self.upload(table.bits)
            table.copies[key] = self.xp.contiguous(bits.T if transposed else bits)
        return table.copies[key]

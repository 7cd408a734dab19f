"""The work that a device does around a call of a kernel: writes before it, and searches after it.

Each task has a `target`, which is a batch of matrices of raw bits. The tasks of one list never overlap in what they
write, so they may run in any order, or all at once.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, Protocol

from kernelproof.numerics.arrays import Array
from kernelproof.numerics.gather import GatherView, Table
from kernelproof.numerics.intervals import Intervals


class Write(NamedTuple):
    """Set every element to the same bits, or a box of them to what a view says."""

    target: Array
    source: int | GatherView[Table]


class FindDifferent(NamedTuple):
    """Look for an element that is not what the same `Write` would make it."""

    label: Hashable
    target: Array
    source: int | GatherView[Table]


class FindOutside(NamedTuple):
    """Look for a value that lies outside its allowed interval."""

    label: Hashable
    target: Array
    source: GatherView[Intervals]


Search = FindDifferent | FindOutside


class Executor(Protocol):
    """Runs tasks. It takes them one by one, so a generator need not hold all their tables at once."""

    def write(self, tasks: Iterable[Write]) -> None: ...

    def search(self, tasks: Iterable[Search]) -> Callable[[], set[Hashable]]:
        """Start the searches. The result waits for them, and gives the labels of those that found something."""


def is_column_major(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Whether the rows' axis of a batch of matrices is the one that runs along memory."""
    return shape[1] > 1 and (shape[2] == 1 or abs(strides[1]) < abs(strides[2]))

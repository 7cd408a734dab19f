"""Where the elements of an operand lie in memory."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from kernelproof.numerics.formats import Format

Triple = tuple[int, int, int]  # Batch, row, column.
_ROW_ELEMENTS = 512  # Rows of about this length are gathered fastest.
_LONG_ROW_ELEMENTS = 1 << 20


@dataclass(frozen=True, slots=True)
class Axes:
    """How a kernel sees an operand that is no batch of matrices, and how its axes fold into three."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    folds: tuple[tuple[int, ...], ...]  # The axes that make up the batch, the rows and the columns, outermost first.

    @property
    def order(self) -> list[int]:
        """All axes, with those that have one element in memory first."""
        folded = [axis for fold in self.folds for axis in fold]
        return [axis for axis in range(len(self.shape)) if axis not in folded] + folded

    def unfold(self, position: Sequence[int]) -> list[int]:
        index = [0] * len(self.shape)
        for fold, rest in zip(self.folds, map(int, position), strict=True):
            for axis in reversed(fold):
                rest, index[axis] = divmod(rest, self.shape[axis])
        return index


@dataclass(frozen=True, slots=True)
class Operand:
    """A batch of matrices. Strides and offsets count elements."""

    name: str  # As the kernel knows it.
    format: Format
    shape: Triple
    strides: Triple  # Zero broadcasts an axis; a negative stride reverses it.
    offset: int = 0  # From an aligned address to the element that lies lowest.
    axes: Axes | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """Elements from the lowest to the highest, padding included."""
        if self.size == 0:
            return 0
        return 1 + sum((length - 1) * abs(stride) for length, stride in self._axes())

    @property
    def start(self) -> int:
        """From the aligned address to element [0, 0, 0]."""
        if self.size == 0:
            return self.offset
        return self.offset - sum((length - 1) * stride for length, stride in self._axes() if stride < 0)

    @property
    def has_padding(self) -> bool:
        return self.size > 0 and self.span > math.prod(length for length, stride in self._axes() if stride)

    @property
    def overlaps(self) -> bool:
        """Whether two elements may share an address other than by broadcasting."""
        reach = 1
        for stride, length in sorted((abs(stride), length) for length, stride in self._axes()):
            if stride and length > 1 and self.size:
                if stride < reach:
                    return True
                reach += (length - 1) * stride
        return False

    def seen(self, *, batched: bool) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shape and strides that a kernel gets."""
        if self.axes:
            return self.axes.shape, self.axes.strides
        return self.shape[not batched :], self.strides[not batched :]

    def broadcasts(self, axis: int) -> bool:
        return self.strides[axis] == 0 and self.shape[axis] > 1

    def _axes(self) -> list[tuple[int, int]]:
        return list(zip(self.shape, self.strides, strict=True))


def tensor(
    name: str,
    fmt: Format,
    sizes: Mapping[str, int],
    order: Sequence[str] = (),
    *,
    pad: int = 0,
    offset: int = 0,
    broadcast: Collection[str] = (),
) -> Operand:
    """`order` has the axes as they lie in memory, outermost first. `pad` follows each run of the innermost."""
    names, shape = tuple(sizes), tuple(sizes.values())
    stored = [names.index(axis) for axis in order or names if axis not in broadcast]
    strides, step = [0] * len(shape), 1
    for axis in reversed(stored):
        strides[axis], step = step, step * max(shape[axis], 1) + pad * (axis == stored[-1])
    long = [axis for axis in stored if shape[axis] != 1]
    inner = int(stored[-1] in long) if pad else _axes_in_a_row([shape[axis] for axis in long])
    folds = ((), tuple(long[: len(long) - inner]), tuple(long[len(long) - inner :]))
    rows, cols = (math.prod(shape[axis] for axis in fold) for fold in folds[1:])
    row_step = strides[folds[1][-1]] if folds[1] else max(cols, 1)
    return Operand(
        name,
        fmt,
        (1, rows, cols),
        (max(rows, 1) * row_step, row_step, 1),
        offset,
        Axes(names, shape, tuple(strides), folds),
    )


def _axes_in_a_row(lengths: Sequence[int]) -> int:
    """How many of the last axes to fold into columns. A map has an entry for each row and for each column."""
    count = min(len(lengths), 1)
    while count < len(lengths) - 1 and math.prod(lengths[-count:]) < _ROW_ELEMENTS:
        if math.prod(lengths[-count - 1 :]) > max(_LONG_ROW_ELEMENTS, math.prod(lengths[:-count])):
            break
        count += 1
    return count

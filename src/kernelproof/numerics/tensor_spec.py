"""A tensor described without its data: named axes, strides and a format."""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from kernelproof.numerics.formats import Format

Triple = tuple[int, int, int]  # Batch, row, column.
Folds = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]

_ROW_ELEMENTS = 512  # Rows of about this length are gathered fastest.
_LONG_ROW_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class TensorSpec:
    """One operand of a kernel. Strides and offsets count elements.

    Devices treat every tensor as a batch of matrices. `folds` says which axes make up the batch, the rows and the
    columns, outermost first. An axis that is in no fold has one element in memory.
    """

    name: str  # As the kernel knows it.
    format: Format
    axes: tuple[str, ...]
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # Zero broadcasts an axis; a negative stride reverses it.
    folds: Folds
    folded_shape: Triple
    folded_strides: Triple
    offset: int = 0  # From an aligned address to the element that lies lowest.
    is_matrix: bool = False  # Its axes are a matmul's: perhaps a batch, then rows and columns.

    @property
    def size(self) -> int:
        return math.prod(self.folded_shape)

    @functools.cached_property
    def stored_axes(self) -> list[tuple[int, int]]:
        """The stride and length of each folded axis that has several elements in memory, innermost first."""
        pairs = zip(self.folded_strides, self.folded_shape, strict=True)
        return sorted([(abs(stride), length) for stride, length in pairs if stride and length > 1])

    @functools.cached_property
    def span(self) -> int:
        """The number of elements from the lowest to the highest, padding included."""
        if self.size == 0:
            return 0
        return 1 + sum([(length - 1) * stride for stride, length in self.stored_axes])

    @property
    def start(self) -> int:
        """The distance from the aligned address to the element whose indexes are all zero."""
        if self.size == 0 or min(self.folded_strides) >= 0:
            return self.offset
        pairs = zip(self.folded_strides, self.folded_shape, strict=True)
        return self.offset - sum((length - 1) * stride for stride, length in pairs if stride < 0)

    @property
    def overlaps(self) -> bool:
        """Whether two elements may share an address other than by broadcasting."""
        reach = 1
        for stride, length in self.stored_axes:
            if stride < reach:
                return self.size > 0
            reach += (length - 1) * stride
        return False

    @functools.cached_property
    def fold_order(self) -> list[int]:
        """All axes in the order of the folds, after those that are in none."""
        folded = [axis for fold in self.folds for axis in fold]
        return [axis for axis in range(len(self.shape)) if axis not in folded] + folded

    def broadcasts(self, folded_axis: int) -> bool:
        return self.folded_strides[folded_axis] == 0 and self.folded_shape[folded_axis] > 1

    def unfold(self, position: Sequence[int]) -> list[int]:
        """The kernel's index of the element at a batch, row and column."""
        index = [0] * len(self.shape)
        for fold, rest in zip(self.folds, map(int, position), strict=True):
            for axis in reversed(fold):
                rest, index[axis] = divmod(rest, self.shape[axis])
        return index


def matrices(name: str, fmt: Format, shape: Triple, strides: Triple, offset: int = 0) -> TensorSpec:
    """A batch of matrices with any strides. The kernel sees no batch axis if there is just one matrix."""
    if shape[0] == 1:
        return TensorSpec(
            name, fmt, ("row", "column"), shape[1:], strides[1:], ((), (0,), (1,)), shape, strides, offset, True
        )
    axes = ("batch", "row", "column")
    return TensorSpec(name, fmt, axes, shape, strides, ((0,), (1,), (2,)), shape, strides, offset, True)


def tensor(
    name: str,
    fmt: Format,
    sizes: Mapping[str, int],
    order: Sequence[str] = (),
    *,
    pad: int = 0,
    step: int = 1,
    offset: int = 0,
    broadcast: Collection[str] = (),
) -> TensorSpec:
    """A tensor whose axes lie in memory in the given order, outermost first.

    `pad` elements follow each run of the innermost axis, and `step` multiplies every stride.
    """
    axes, shape = tuple(sizes), tuple(sizes.values())
    stored = [axes.index(axis) for axis in order or axes if axis not in broadcast]
    strides, extent = [0] * len(shape), 1
    for axis in reversed(stored):
        strides[axis] = step * extent
        extent *= max(shape[axis], 1)
        if axis == stored[-1]:
            extent += pad
    long = [axis for axis in stored if shape[axis] != 1]
    # Padding must come between rows, so then the innermost axis alone makes the columns.
    inner = int(stored[-1] in long) if pad else _axes_in_a_row([shape[axis] for axis in long])
    folds = ((), tuple(long[: len(long) - inner]), tuple(long[len(long) - inner :]))
    rows, columns = (math.prod([shape[axis] for axis in fold]) for fold in folds[1:])
    row_stride = strides[folds[1][-1]] if folds[1] else step * max(columns, 1)
    folded_strides = (max(rows, 1) * row_stride, row_stride, step)
    return TensorSpec(name, fmt, axes, shape, tuple(strides), folds, (1, rows, columns), folded_strides, offset)


def _axes_in_a_row(lengths: Sequence[int]) -> int:
    """How many of the last axes to fold into columns. An index map has an entry for each row and for each column."""
    count = min(len(lengths), 1)
    while count < len(lengths) - 1 and math.prod(lengths[-count:]) < _ROW_ELEMENTS:
        if math.prod(lengths[-count - 1 :]) > max(_LONG_ROW_ELEMENTS, math.prod(lengths[:-count])):
            break
        count += 1
    return count

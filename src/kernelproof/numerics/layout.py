"""Where the elements of an operand lie in memory."""

import math
from dataclasses import dataclass

from kernelproof.numerics.formats import Format

Triple = tuple[int, int, int]  # Batch, row, column.


@dataclass(frozen=True, slots=True)
class Operand:
    """A batch of matrices. Strides and offsets count elements."""

    name: str  # As the kernel knows it: a, b, c or out.
    format: Format
    shape: Triple
    strides: Triple  # Zero broadcasts an axis; a negative stride reverses it.
    offset: int = 0  # From an aligned address to the element that lies lowest.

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

    def broadcasts(self, axis: int) -> bool:
        return self.strides[axis] == 0 and self.shape[axis] > 1

    def _axes(self) -> list[tuple[int, int]]:
        return list(zip(self.shape, self.strides, strict=True))

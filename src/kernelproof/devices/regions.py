"""Parts of a device's memory, by their addresses."""

from typing import NamedTuple

from kernelproof.devices.base import Array
from kernelproof.numerics.layout import Triple


class Region(NamedTuple):
    """A batch of matrices."""

    address: int
    itemsize: int
    shape: Triple
    strides: Triple

    @classmethod
    def of(cls, tensor: Array) -> "Region":
        return cls(tensor.data_ptr(), tensor.itemsize, tuple(tensor.shape), tensor.stride())

    @property
    def is_turned(self) -> bool:
        """Whether it is the rows' axis that runs along memory."""
        return self.shape[1] > 1 and (self.shape[2] == 1 or abs(self.strides[1]) < abs(self.strides[2]))

    def part(self, origin: Triple, shape: Triple) -> "Region":
        start = sum(at * stride for at, stride in zip(origin, self.strides, strict=True))
        return Region(self.address + start * self.itemsize, self.itemsize, shape, self.strides)

    def stored(self) -> "Region":
        """A broadcast axis has one element in memory."""
        if all(self.strides):
            return self
        batch, rows, cols = (n if stride else min(n, 1) for n, stride in zip(self.shape, self.strides, strict=True))
        return Region(self.address, self.itemsize, (batch, rows, cols), self.strides)

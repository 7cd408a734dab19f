"""An operand in a device's memory, between guard bands."""

import functools
from dataclasses import dataclass

import numpy as np

from kernelproof.devices.base import ALIGNMENT_BYTES, Array
from kernelproof.devices.regions import Region
from kernelproof.devices.sweep import Sweeper
from kernelproof.numerics.layout import Operand, Triple

_GUARD_LINES = 128  # An overrun is usually by part of a tile.
_GUARD_BYTES = (4 << 10, 1 << 20)  # The least and the most.
_SCAN_ELEMENTS, _REGION_ELEMENTS = 1 << 22, 1 << 30


def _guard_elements(operand: Operand) -> int:
    itemsize = operand.format.itemsize
    wanted = _GUARD_LINES * max(map(abs, operand.strides[1:])) * itemsize
    return min(max(wanted, _GUARD_BYTES[0]), _GUARD_BYTES[1]) // ALIGNMENT_BYTES * ALIGNMENT_BYTES // itemsize


def buffer_bytes(operand: Operand) -> int:
    return (2 * _guard_elements(operand) + operand.offset + operand.span) * operand.format.itemsize


@dataclass(frozen=True, slots=True)
class Damage:
    """Writes that landed around an operand."""

    count: int
    first: int  # In elements from the operand's lowest; negative before it.


class Buffer:
    def __init__(self, sweeper: Sweeper, operand: Operand) -> None:
        self.operand = operand
        self._sweeper = sweeper
        self._device = device = sweeper.device
        guard = _guard_elements(operand)
        self._flat = device.allocate(buffer_bytes(operand) // operand.format.itemsize, operand.format)
        self._start = guard + operand.start
        self._lowest = guard + operand.offset
        self.guard = 0  # The bits around the operand.
        self.is_padded = operand.has_padding
        self.bits = device.strided(self._flat, operand.shape, operand.strides, self._start)

    @functools.cached_property
    def region(self) -> Region:
        """Of a torch tensor, as is the next."""
        return Region.of(self.bits)

    @functools.cached_property
    def surrounding_regions(self) -> list[Region]:
        """Where there is padding, that is all of the buffer."""
        return [
            Region.of(each[(None,) * (3 - each.ndim)][..., start : start + _REGION_ELEMENTS])
            for each in self._surroundings
            for start in range(0, each.shape[-1], _REGION_ELEMENTS)
        ]

    @functools.cached_property
    def _surroundings(self) -> list[Array]:
        if self.is_padded:
            return [self._flat]
        # Both bands as one view, since each call to a GPU costs more than a band does.
        band = self._lowest - self.operand.offset
        bands = self._device.strided(self._flat, (2, band), (len(self._flat) - band, 1), 0)
        return [bands, self._flat[band : self._lowest]] if self.operand.offset else [bands]

    def argument(self, *, batched: bool) -> Array:
        """A fresh view for the kernel, so that nothing it does to the view's shape reaches ours."""
        bits = self._device.strided(self._flat, *self.operand.seen(batched=batched), self._start)
        return self._device.typed(bits, self.operand.format)

    def misread(self, strides: Triple) -> Array | None:
        """What a kernel would see if it assumed these (positive) strides; None if that leaves the buffer."""
        last = sum((length - 1) * stride for length, stride in zip(self.operand.shape, strides, strict=True))
        if self._start + last >= len(self._flat):
            return None
        return self._device.strided(self._flat, self.operand.shape, strides, self._start)

    def poison(self, bits: int) -> None:
        """Fill guard bands and padding. The operand's own elements may be lost."""
        self.guard = bits
        for region in self._surroundings:
            self._sweeper.fill(region, bits)

    def fill(self, bits: int) -> None:
        """Set the operand's own elements."""
        if self.is_padded:
            self.bits[tuple(slice(None if stride else 1) for stride in self.operand.strides)] = bits
        else:
            self._sweeper.fill(self._flat[self._lowest : self._lowest + self.operand.span], bits)

    def damaged(self) -> list[Array]:
        """Flags, of which one is true if the poison was overwritten. The operand's own elements may be lost."""
        if self.is_padded:
            # Padding can have any shape. With the elements poisoned too, the whole buffer is one flat region.
            self.fill(self.guard)
        return [flag for region in self._surroundings for flag in self._sweeper.not_all(region, self.guard)]

    def damage(self) -> Damage | None:
        """What `damaged` found."""
        count, first = 0, None
        for begin, end in self._extents():
            for start in range(begin, end, _SCAN_ELEMENTS):
                changed = self._device.download(self._flat[start : min(end, start + _SCAN_ELEMENTS)]) != self.guard
                count += int(np.count_nonzero(changed))
                if count and first is None:
                    first = start + int(changed.argmax()) - self._lowest
        return None if first is None else Damage(count, first)

    def _extents(self) -> list[tuple[int, int]]:
        if self.is_padded:
            return [(0, len(self._flat))]
        return [(0, self._lowest), (self._lowest + self.operand.span, len(self._flat))]

"""Expansion along one spatial axis: positions take their codes in runs, so that few distinct windows occur.

These maps are as short as one side of an image and decide the shapes of all tables, so the host makes them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kernelproof.devices.numpy_arrays import HOST
from kernelproof.numerics.random import random_bits

Codes = NDArray[np.int32]
Taps = NDArray[np.intp]  # [position or code, tap]: what each tap reads. -1 is padding.

_HASH_FACTOR = 0x2545F4914F6CDD1D  # Its powers wrap around in 64 bits.


@dataclass(frozen=True, slots=True)
class Span:
    """One spatial axis. A plain convolution goes from its wide side to the narrow one, and a transposed one back."""

    wide: int
    narrow: int
    taps: int
    stride: int
    padding: int
    dilation: int

    @classmethod
    def of(
        cls, size: int, taps: int, stride: int, padding: int, dilation: int, extra: int, *, transposed: bool
    ) -> "Span":
        reach = dilation * (taps - 1) + 1 - 2 * padding
        if transposed:
            return cls((size - 1) * stride + reach + extra, size, taps, stride, padding, dilation)
        return cls(size, (size - reach) // stride + 1, taps, stride, padding, dilation)

    @property
    def meets(self) -> bool:
        """Whether any tap reads anything but padding."""
        return bool((self.reads() >= 0).any())

    def reads(self) -> Taps:
        """The wide positions of each narrow one."""
        index = np.arange(self.narrow)[:, None] * self.stride + np.arange(self.taps) * self.dilation - self.padding
        return np.where((index >= 0) & (index < self.wide), index, -1)

    def read_by(self) -> Taps:
        """The narrow positions of each wide one."""
        index, rest = np.divmod(
            np.arange(self.wide)[:, None] + self.padding - np.arange(self.taps) * self.dilation, self.stride
        )
        return np.where((rest == 0) & (index >= 0) & (index < self.narrow), index, -1)


@dataclass(frozen=True, slots=True)
class Windows:
    """A map whose codes are the distinct windows over another map."""

    map: Codes
    taps: Taps

    @classmethod
    def over(cls, source: Codes, index: Taps, *, each_its_own: bool = False) -> "Windows":
        taps = np.append(source, -1)[index].astype(np.intp)
        if each_its_own:
            return cls(np.arange(len(taps), dtype=np.int32), taps)
        hashes = taps @ np.cumprod(np.full(taps.shape[1], _HASH_FACTOR))
        _, first, codes = np.unique(hashes, return_index=True, return_inverse=True)
        return cls(codes.astype(np.int32), taps[first])


def walk(span: Span, longest: int, key: int) -> Codes:
    """Count up in steps of the stride, and start again after `longest` of them or two fewer, at random."""
    blocks = -(-span.wide // span.stride)
    if blocks <= longest + 3:
        return np.arange(span.wide, dtype=np.int32)
    is_short = random_bits(HOST, key, np.arange(blocks // (longest - 2) + 1)) & 1
    runs = longest - 2 * is_short
    counter = (np.arange(runs.sum()) - (np.cumsum(runs) - runs).repeat(runs))[:blocks]
    return np.asarray(counter[:, None] * span.stride + np.arange(span.stride), np.int32).ravel()[: span.wide]


def flat_taps(windows: Sequence[Windows], lengths: Sequence[int]) -> Codes:
    """[tap, position code], each over all axes: the flat index of what the tap reads in an image of these lengths.

    Padding has the index that follows the image's last.
    """
    index, is_padding = np.zeros((1, 1), np.int32), np.zeros((1, 1), np.bool_)
    for axis, length in zip(windows, lengths, strict=True):
        taps = axis.taps.T.astype(np.int32)[None, :, None, :]
        shape = (index.shape[0] * taps.shape[1], index.shape[1] * taps.shape[3])
        index = (index[:, None, :, None] * length + taps).reshape(shape)
        is_padding = (is_padding[:, None, :, None] | (taps < 0)).reshape(shape)
    return np.where(is_padding, np.int32(math.prod(lengths)), index)

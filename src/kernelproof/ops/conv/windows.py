"""Expansion along one spatial axis: positions take their codes in runs, so that few distinct windows occur."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kernelproof.numerics.expansion import Codes

Taps = NDArray[np.intp]  # [position or code, tap]: what each tap reads. -1 is padding.


@dataclass(frozen=True, slots=True)
class Span:
    """A plain convolution goes from the wide side to the narrow one, and a transposed one back."""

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
        hashes = taps @ np.random.default_rng(0).integers(1 << 62, size=taps.shape[1])
        _, first, codes = np.unique(hashes, return_index=True, return_inverse=True)
        return cls(codes.astype(np.int32), taps[first])


def walk(rng: np.random.Generator, span: Span, longest: int) -> Codes:
    """Count up in steps of the stride, and start again after a random number of them, so that there is no period."""
    blocks = -(-span.wide // span.stride)
    if blocks <= longest + 3:
        return np.arange(span.wide, dtype=np.int32)
    runs = rng.choice([longest - 2, longest], blocks // (longest - 2) + 1)
    counter = (np.arange(runs.sum()) - (np.cumsum(runs) - runs).repeat(runs))[:blocks]
    return np.asarray(counter[:, None] * span.stride + np.arange(span.stride), np.int32).ravel()[: span.wide]

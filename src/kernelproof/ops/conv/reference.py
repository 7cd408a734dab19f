"""The three products of a convolution, on tables of codes.

An image is [group, n, *positions, channel], and a filter [*taps, group, wide channel, narrow channel].
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelproof.ops.conv.windows import Taps

Array = NDArray[Any]


def slide(image: Array, filters: Array, taps: Sequence[Taps]) -> Array:
    """The other side's image. To go from narrow to wide, swap the filter's channels."""
    total = sum(window @ filters[tap] for tap, window in _windows(image, taps))
    return np.reshape(total, (*image.shape[:2], *map(len, taps), filters.shape[-1]))


def correlate(wide: Array, narrow: Array, taps: Sequence[Taps]) -> Array:
    """The filter's gradient."""
    flat = narrow.reshape(len(narrow), -1, narrow.shape[-1])
    products = np.stack([window.swapaxes(1, 2) @ flat for _, window in _windows(wide, taps)])
    return products.reshape(*(each.shape[1] for each in taps), *products.shape[1:])


def _windows(image: Array, taps: Sequence[Taps]) -> Iterator[tuple[tuple[int, ...], Array]]:
    """For each tap, what it reads at every position: [group, n and positions, channel]."""
    padded = np.pad(image, [(0, 0), (0, 0), *[(0, 1)] * len(taps), (0, 0)])  # Index -1 finds the zeros.

    def along(array: Array, chosen: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], Array]]:
        if len(chosen) == len(taps):
            yield chosen, array.reshape(len(array), -1, array.shape[-1])
            return
        for tap, index in enumerate(taps[len(chosen)].T):
            yield from along(array.take(index, 2 + len(chosen)), (*chosen, tap))

    return along(padded, ())

"""The three products of a convolution, on tables of codes.

An image is [moment, group, n, position, channel], and a filter [moment, group, tap, wide channel, narrow channel].
Positions and taps are flat. The two moments are the values and their squares, so each product also gives the sum of
its terms' squares.
"""

from collections.abc import Iterator

from kernelproof.numerics.arrays import Array, Arrays


def slide(xp: Arrays, image: Array, filters: Array, taps: Array) -> Array:
    """The other side's image. To go from narrow to wide, swap the filter's channels."""
    *lead, images, _, _ = image.shape
    total = None
    for part, windows in _windows(xp, image, taps):
        product = xp.matmul(windows, filters[:, :, part].reshape(*lead, windows.shape[-1], filters.shape[-1]))
        total = product if total is None else total + product
    assert total is not None
    return total.reshape(*lead, images, taps.shape[1], filters.shape[-1])


def correlate(xp: Arrays, wide: Array, narrow: Array, taps: Array) -> Array:
    """The filter's gradient."""
    *lead, images, positions, channels = narrow.shape
    flat = narrow.reshape(*lead, images * positions, channels)
    products = [xp.matmul(windows.swapaxes(-1, -2), flat) for _, windows in _windows(xp, wide, taps)]
    return xp.concat(products, -2).reshape(*lead, len(taps), wide.shape[-1], channels)


def _windows(xp: Arrays, image: Array, taps: Array) -> Iterator[tuple[slice, Array]]:
    """What some taps at a time read: [moment, group, n and position, tap and channel]."""
    moments, groups, images, _, channels = image.shape
    padded = xp.concat([image, xp.zeros((moments, groups, images, 1, channels))], -2)
    positions = taps.shape[1]
    step = max(xp.working_bytes // max(8 * moments * groups * images * positions * channels, 1), 1)
    for start in range(0, len(taps), step):
        index = taps[start : start + step]
        windows = xp.take(padded, index.T.reshape(-1), -2)
        yield slice(start, start + step), windows.reshape(moments, groups, images * positions, len(index) * channels)

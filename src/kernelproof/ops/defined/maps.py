"""The maps of a defined problem's free axes, in panels, so that one axis may be longer than 2^31."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from kernelproof.numerics.expansion import Codes, Patch, coded, folded_map
from kernelproof.numerics.layout import Axes

T = TypeVar("T")
Panels = Sequence[Codes]

_PANEL = 2 * 1_048_573  # No power of two, or an index that wraps around would find the same panel.
_DISTINCT = 8


def plain_map(rng: np.random.Generator, length: int, count: int) -> Panels:
    whole, rest = _split(length)
    return [
        *_in_any_order(rng, [coded(rng, _PANEL, count) for _ in range(min(whole, _DISTINCT))], whole),
        coded(rng, rest, count),
    ]


def signed_map(rng: np.random.Generator, length: int, count: int, net: int) -> Panels:
    """Into a table that is followed by its negation. Of each code, `net` more copies are positive than negative.

    So a sum over the axis is `net` times that of the table, whatever the map, and a lost copy shows in it.
    """

    def panel(length: int, net: int) -> Codes:
        pairs = coded(rng, (length - net * count) // 2, count)
        return rng.permutation(np.concatenate([np.tile(np.arange(count, dtype=np.int32), net), pairs, pairs + count]))

    whole, rest = _split(length)
    return [*_in_any_order(rng, [panel(_PANEL, 0) for _ in range(min(whole, _DISTINCT))], whole), panel(rest, net)]


def net_copies(length: int, count: int) -> int:
    """Enough for the sum to stand out from the error of adding so many terms. It is odd."""
    return min(length >> 18, _PANEL // count - 1) | 1


def unsigned(panels: Panels, count: int) -> Panels:
    codes = {id(panel): panel for panel in panels}
    codes = {key: panel % count for key, panel in codes.items()}
    return [codes[id(panel)] for panel in panels]


def patches(axes: Axes, maps: Mapping[int, Panels], shape: Sequence[int], content: T) -> Iterator[Patch[T]]:
    """Of an operand whose table had `shape` before it was folded. `maps` is by axis."""

    def pieces(fold: Sequence[int]) -> Iterator[tuple[int, Codes]]:
        inner = [
            np.concatenate(maps[axis]) if axis in maps and axis in fold[1:] else None for axis in range(len(shape))
        ]
        start = 0
        for panel in maps[fold[0]] if fold and fold[0] in maps else [None]:
            codes = folded_map(fold, [panel if (axis,) == fold[:1] else each for axis, each in enumerate(inner)], shape)
            yield start, codes
            start += codes.size

    for row, rows in pieces(axes.folds[1]):
        for col, cols in pieces(axes.folds[2]):
            yield Patch((0, row, col), rows, cols, content)


def _split(length: int) -> tuple[int, int]:
    """The number of whole panels, and the length of the last, which is no shorter than they."""
    whole = max(length // _PANEL - 1, 0)
    return whole, length - whole * _PANEL


def _in_any_order(rng: np.random.Generator, panels: Panels, count: int) -> Panels:
    return [panels[number] for number in coded(rng, count, _DISTINCT)]

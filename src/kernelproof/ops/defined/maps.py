"""The maps of a defined problem's free axes, in panels, so that one axis may be longer than 2^31."""

from collections.abc import Callable

from kernelproof.devices.numpy_arrays import HOST
from kernelproof.numerics.arrays import Array, Arrays, Indexes, Math, elementwise
from kernelproof.numerics.index_maps import Shuffle, draw_map, shuffled
from kernelproof.numerics.random import random_key

Panels = list[Array]

_PANEL = 2 * 1_048_573  # No power of two, or an index that wraps around would find the same panel.
_DISTINCT = 8  # A longer axis repeats these panels, in a random order.


def plain_map(xp: Arrays, key: int, length: int, count: int) -> Panels:
    return _in_panels(key, length, lambda key, length, is_last: draw_map(xp, key, length, count))


def signed_map(xp: Arrays, key: int, length: int, count: int, net: int, *, with_signs: bool) -> Panels:
    """A map into a table that is followed by its negation, or the same map without its signs.

    Of each code, `net` more copies are positive than negative. So a sum over the axis is `net` times that of the
    table, whatever the map, and a lost copy shows in it.
    """

    def panel(key: int, length: int, is_last: bool) -> Array:
        unpaired = net * count if is_last else 0
        return _paired(xp, key, Indexes(length), Shuffle.of(length), count, unpaired, count if with_signs else 0)

    return _in_panels(key, length, panel)


def net_copies(length: int, count: int) -> int:
    """An odd number of copies that is enough for a sum to stand out from the error of adding so many terms."""
    return min(length >> 18, _PANEL // count - 1) | 1


def _in_panels(key: int, length: int, panel: Callable[[int, int, bool], Array]) -> Panels:
    """Whole panels, and then a last one that is no shorter than they are."""
    whole = max(length // _PANEL - 1, 0)
    last = panel(key, length - whole * _PANEL, True)
    if not whole:
        return [last]
    distinct = [panel(random_key(key, number), _PANEL, False) for number in range(min(whole, _DISTINCT))]
    return [*(distinct[number] for number in draw_map(HOST, random_key(key), whole, _DISTINCT)), last]


@elementwise
def _paired(
    xp: Math, key: Array, position: Array, positions: Shuffle, count: Array, unpaired: Array, negation: Array
) -> Array:
    rank = shuffled(xp, xp.mix(key), position, positions)
    paired = xp.maximum(rank - unpaired, 0)
    return xp.narrow(xp.where(rank < unpaired, rank, paired >> 1) % count + negation * (paired & 1), 4)

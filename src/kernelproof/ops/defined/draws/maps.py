"""The maps of a defined problem's free axes, in panels, so that one axis may be longer than 2^31."""

from dataclasses import dataclass
from typing import NamedTuple

from kernelproof.devices.numpy_arrays import HOST
from kernelproof.numerics.arrays import Array, Arrays, Indexes, Math, elementwise
from kernelproof.numerics.index_maps import Digit, Shuffle, digits_needed, draw_map, shuffled, with_digit
from kernelproof.numerics.random import random_key

Panels = list[Array]

_PANEL = 2 * 1_048_573  # No power of two, or an index that wraps around would find the same panel.
_DISTINCT = 8  # A longer axis repeats these panels.


class Maps(NamedTuple):
    """The codes of an axis in one call."""

    plain: Panels
    signed: Panels  # The same codes, in a table that is followed by its negation. Only a summed axis has any signs.


class _Pairing(NamedTuple):
    """How the positions of a panel pair off, so that they cancel in a sum."""

    unpaired: Array
    pairs: Array
    rank_shift: Array  # Either shift gives each position another partner.
    partner_shift: Array


@dataclass(frozen=True, slots=True)
class FreeAxis:
    """An axis whose indexes are copies of a few codes.

    If a gradient sums over it, then `net` more copies of each code are positive than negative. So that sum is `net`
    times the table's, whatever the map, and a lost copy shows in it.
    """

    length: int
    codes: int
    net: int = 0  # Zero if nothing sums over it.

    @property
    def digits(self) -> int:
        """How many calls it takes until no two indexes have had the same code in all.

        The first calls tell the places in a panel apart, the next the two halves of each pair, and the rest the panels.
        """
        panel_digits = digits_needed(self._whole_panels + 1, self._panel_base) if self._whole_panels else 0
        return self._place_digits + bool(self.net) + panel_digits

    def draw(self, xp: Arrays, call_key: int, axis_key: int, digit: int | None) -> Maps:
        """The maps of one call. Calls with a digit share an `axis_key`, and any other call's maps are random."""
        if digit is None or digit >= self.digits or self.length <= self.codes:
            order = draw_map(HOST, random_key(call_key), self._whole_panels, _DISTINCT) if self._whole_panels else []
            plain = Digit.of(0, self.codes, 0)
            distinct = {each: self._panel(xp, random_key(call_key, int(each)), plain) for each in set(order)}
            last = self._panel(xp, call_key, plain, is_last=True)
        else:
            place_digit = digit if digit < self._place_digits else 0
            repairs = bool(self.net) and digit == self._place_digits
            panel_digit = digit - self._place_digits - bool(self.net)

            def rotation_of(panel: int) -> int:
                return panel // self._panel_base**panel_digit % self._panel_base if panel_digit >= 0 else 0

            def rotated(rotation: int, *, is_last: bool = False) -> tuple[Array, Array]:
                own = Digit.of(place_digit, self.codes, call_key + rotation)
                return self._panel(xp, axis_key, own, is_last=is_last, repairs=repairs)

            order = list(map(rotation_of, range(self._whole_panels)))
            distinct = {rotation: rotated(rotation) for rotation in set(order)}
            last = rotated(rotation_of(self._whole_panels), is_last=True)
        panels = [*(distinct[each] for each in order), last]
        return Maps([plain for plain, _ in panels], [signed for _, signed in panels])

    @property
    def _whole_panels(self) -> int:
        """They come first, and the last panel is no shorter than they are."""
        return max(self.length // _PANEL - 1, 0)

    @property
    def _last_length(self) -> int:
        return self.length - self._whole_panels * _PANEL

    @property
    def _place_digits(self) -> int:
        places = (self._last_length + self.net * self.codes) // 2 if self.net else self._last_length
        return digits_needed(places, self.codes)

    @property
    def _panel_base(self) -> int:
        return min(self.codes, _DISTINCT)

    def _panel(
        self, xp: Arrays, key: int, digit: Digit, *, is_last: bool = False, repairs: bool = False
    ) -> tuple[Array, Array]:
        length = self._last_length if is_last else _PANEL
        if not self.net:
            codes = draw_map(xp, key, length, self.codes, digit if length > self.codes else None)
            return codes, codes
        unpaired = self.net * self.codes if is_last else 0
        pairs, rank_shift, partner_shift = max((length - unpaired) // 2, 1), 0, 0
        if repairs and unpaired:
            rank_shift = length - 1
        elif repairs:  # The shift wraps around, and must not come back to the same code there.
            partner_shift = 2 if pairs % self.codes == 1 else 1
        pairing = _Pairing(unpaired, pairs, rank_shift, partner_shift)
        return _paired(xp, key, Indexes(length), Shuffle.of(length), self.codes, pairing, digit)


def net_copies(length: int, count: int) -> int:
    """An odd number of copies that is enough for a sum to stand out from the error of adding so many terms."""
    return min(length >> 18, _PANEL // count - 1) | 1


@elementwise
def _paired(
    xp: Math, key: Array, position: Array, positions: Shuffle, count: Array, pairing: _Pairing, digit: Digit
) -> tuple[Array, Array]:
    rank = (shuffled(xp, xp.mix(key), position, positions) + pairing.rank_shift) % positions.count_
    paired = xp.maximum(rank - pairing.unpaired, 0)
    negative = paired & 1
    pair = ((paired >> 1) + negative * pairing.partner_shift) % pairing.pairs
    place = xp.where(rank < pairing.unpaired, rank, pairing.unpaired + pair)
    code = with_digit(place, place, count, digit)
    return xp.narrow(code, 4), xp.narrow(code + count * negative, 4)

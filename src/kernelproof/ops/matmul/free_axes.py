"""The index maps of a matmul's free axes: the rows of A and the columns of B, over all batches."""

from typing import NamedTuple

from kernelproof.numerics import random
from kernelproof.numerics.arrays import Array, Indexes, Math, elementwise
from kernelproof.numerics.index_maps import Shuffle, code_at
from kernelproof.ops.base import Pass
from kernelproof.ops.matmul.codebooks import Codebook
from kernelproof.ops.matmul.problem import Matmul
from kernelproof.ops.matmul.recipes import Recipe
from kernelproof.ops.matmul.scaling import CLASSES, TILE

_ROWS_PER_SPECIAL = 6  # Leaves three quarters of the outputs finite.
EVERY_BATCH = -(2**62)


class FreeAxis(NamedTuple):
    """One of the two free axes, and what ties its entries to each other."""

    side: str
    length: int
    same_entries: bool  # The operand is broadcast along the axis.
    same_batches: bool  # The operand is broadcast along the batch.
    same_codes: bool  # Batches differ in their signs at most.
    flat_k: bool  # The operand is broadcast along K.
    places: int  # How many entries can differ from each other.
    specials: range = range(0)  # The special codes that this call uses.

    @classmethod
    def of(cls, problem: Matmul, side: str, *, full: bool) -> "FreeAxis":
        spec, along = problem.operands[side], 1 if side == "a" else 2
        length, same_entries, same_batches = spec.folded_shape[along], spec.broadcasts(along), spec.broadcasts(0)
        has_bias = problem.epilogue.adds_bias and problem.bias_axis == ("m" if side == "a" else "n")
        has_vector = has_bias or (side == "a" and problem.alpha_vector)
        # C and vectors are looked up by the codes, so one that all batches share needs codes that all batches share.
        same_codes = same_batches or full or has_vector or problem.operands["c"].broadcasts(0)
        places = max(1, (1 if same_entries else length) * (1 if same_codes else problem.batch))
        return cls(side, length, same_entries, same_batches, same_codes, spec.broadcasts(3 - along), places)

    def panel_name(self, batch: int, start: int) -> tuple[int, int]:
        """Panels that are one in memory have one name."""
        return 0 if self.same_batches else batch, 0 if self.same_entries else start


class _Usable(NamedTuple):
    """The codes that a map may take: a range of the special ones, and all ordinary ones."""

    first_special: Array
    specials: Array
    first_ordinary: Array
    codes: Array
    rotation: Array  # A short axis takes only some ordinary codes, from this one on.


def share_specials(recipe: Recipe, rows: FreeAxis, columns: FreeAxis) -> list[tuple[FreeAxis, FreeAxis]]:
    """The axes of each call: one if both have room for all special codes. Otherwise those take turns."""
    specials = range(len(recipe.specials))
    if not specials:
        return [(rows, columns)]
    if min(rows.places, columns.places) >= _ROWS_PER_SPECIAL * len(specials):
        return [(rows._replace(specials=specials), columns._replace(specials=specials))]
    if recipe.kind is Pass.EXACT:  # Counting terms is not worth a call, nor a large share of a short axis.
        return [(rows, columns)]

    def turns(axis: FreeAxis) -> list[FreeAxis]:
        step = max(1, axis.places // 3)
        return [axis._replace(specials=specials[start : start + step]) for start in range(0, len(specials), step)]

    return [(turn, columns) for turn in turns(rows)] + [(rows, turn) for turn in turns(columns)]


def draw_panel_map(
    axis: FreeAxis, book: Codebook, call_key: int, origin: tuple[int, int], shape: tuple[int, int]
) -> Array:
    """The signed codes of some batches and entries of an axis. It has one row if all batches share it."""
    batches, entries = shape
    panel = axis.panel_name(*origin)
    key = random.random_key(call_key, axis.side, panel[1] if axis.same_codes else panel)
    sign_key = random.random_key(call_key, axis.side, panel, "signs") if book.signs > 1 else None
    first_ordinary = len(book.recipe.specials)
    ordinary = book.codes - first_ordinary
    usable = _Usable(axis.specials.start, len(axis.specials), first_ordinary, book.codes, key % ordinary)
    width = 1 if axis.same_entries else entries
    length, count = width * (1 if axis.same_codes else batches), len(axis.specials) + ordinary
    return _panel_map(
        book.xp,
        key,
        sign_key,
        Indexes(1 if axis.same_batches else batches, -2),
        Indexes(entries),
        (0 if axis.same_codes else width, int(not axis.same_entries)),
        Shuffle.of(min(length, count)),
        usable,
        repeats=length > count,
        by_tile=book.scaling.mode == "128x128",
    )


@elementwise
def _panel_map(
    xp: Math,
    key: Array,
    sign_key: Array | None,
    batch: Array,
    entry: Array,
    steps: tuple[Array, Array],
    shuffle: Shuffle,
    usable: _Usable,
    *,
    repeats: bool,
    by_tile: bool,
) -> Array:
    batch_step, entry_step = steps
    entry = entry * entry_step
    slot = code_at(xp, key, batch * batch_step + entry, shuffle, repeats=repeats)
    ordinary = slot - usable.specials + usable.rotation + usable.first_ordinary
    ordinary = xp.where(ordinary < usable.codes, ordinary, ordinary - usable.codes + usable.first_ordinary)
    code = xp.where(slot < usable.specials, usable.first_special + slot, ordinary)
    if by_tile:
        wanted = random.below(random.random_grid(xp, key, batch * batch_step, entry // TILE), CLASSES)
        code = _in_class(xp, code, wanted, usable)
    if sign_key is not None:
        code = code + usable.codes * (random.random_grid(xp, sign_key, batch, entry) & 1)
    return xp.narrow(code, 4)


def _in_class(xp: Math, code: Array, wanted: Array, usable: _Usable) -> Array:
    """Move a code into its tile's class, but not onto a special code that this call is to leave out."""
    moved = code - code % CLASSES + wanted
    is_its_turn = (moved >= usable.first_special) & (moved < usable.first_special + usable.specials)
    return xp.where(is_its_turn | (moved >= usable.first_ordinary), moved, usable.codes - CLASSES + wanted)


@elementwise
def loudness(xp: Math, value: Array) -> Array:
    """A score whose largest marks the peak of a table. Of two values that differ in sign alone, the negative wins."""
    value = xp.finite_or_zero(value)
    return abs(value) * xp.where(value < 0, 1 + 2.0**-40, 1.0)


@elementwise
def with_lone_peak(
    xp: Math, entry: Array, codes: Array, peak: Array, is_here: tuple[Array, Array, Array, Array]
) -> Array:
    """Take the peak's code out of a map, and put it at one batch and index alone, or at that index of every batch."""
    batch, index, peak_batch, peak_index = is_here
    entry = xp.to_int(entry)
    code = entry % codes
    entry = xp.where(code == peak % codes, entry - code + (peak + 1) % codes, entry)
    return xp.narrow(
        xp.where((index == peak_index) & ((batch == peak_batch) | (peak_batch == EVERY_BATCH)), peak, entry), 4
    )

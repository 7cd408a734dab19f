"""Axes that a reference only looks up, such as a cache's pages, an embedding's rows or the experts of a layer.

The small problem has a few entries of such a pool. A call spreads them over the real one, and moves the indexes with
them. No index refers to the last two entries, which so stand for all that are unused.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from kernelproof.devices.numpy_arrays import HOST
from kernelproof.numerics import random
from kernelproof.numerics.arrays import Array, Arrays, Indexes, Lookup, Math, elementwise
from kernelproof.ops.defined.spec.inputs import Input, evaluate, names_in

UNUSED_CODES = 2  # With one, a kernel could copy an unused entry over another unseen.
_PANEL = 1 << 22
_FEWEST_ENTRIES = 4
_BUDGET = 1 << 18  # Elements of a small pool, unless the indexes need more entries.
_SPARSENESS, _SPARSE_BUDGET = 4, 1 << 24


@dataclass(frozen=True, slots=True)
class PoolAxis:
    """A real pool of `length` entries, made of a small one of `codes`.

    A pool that is only read is filled with copies of the codes, and an index picks any copy of its own. If it is
    written, or has a gradient, each used code has one place.
    """

    length: int
    codes: int
    is_written: bool

    def panels(self, xp: Arrays, key: int) -> list[Array]:
        """The code of each entry."""
        pieces = [Indexes(min(_PANEL, self.length - start), start=start) for start in range(0, self.length, _PANEL)]
        if not self.is_written:
            return [_copied_code(xp, key, each, self.length, self.codes) for each in pieces]
        places, used = Lookup(xp.asarray(self._places(key))), self.codes - UNUSED_CODES
        return [_placed_code(xp, key, each, places, self.length, self.length // used, used) for each in pieces]

    def moved(self, xp: Arrays, key: int, indexes: Array) -> Array:
        """Indexes into the real pool for those into the small one. Negative ones stay as they are."""
        flat = indexes.reshape(-1)
        if self.is_written:
            found = _place_of(xp, flat, Lookup(xp.asarray(self._places(key))))
        else:
            found = _copy_of(xp, key, flat, Indexes(len(flat)), self.length, self.codes)
        return found.reshape(indexes.shape)

    def _places(self, key: int) -> Array:
        """A place for each used code, in a stretch of its own. The pool's last and first entries are among them."""
        used = self.codes - UNUSED_CODES
        width, stretch = self.length // used, (np.arange(used) + key % used) % used
        within = np.where(stretch == 0, 0, _below(HOST, key, Indexes(used), width))
        places = self.length - 1 - stretch * width - within
        return np.where((stretch == used - 1) & (used > 1), 0, places)


def candidates(inputs: Sequence[Input], free: Sequence[str]) -> Iterator[str]:
    """The sizes that stand alone as axes, and otherwise only in ranges such as `0..pages-1 or -1`."""
    for name in dict.fromkeys(dim for each in inputs for dim in each.dims if dim.isidentifier() and dim not in free):
        users = [each for each in inputs if any(name in names_in(end) for end in each.range)]
        in_arithmetic = any(dim != name and name in names_in(dim) for each in inputs for dim in each.dims)
        if users and not in_arithmetic and users == indexes_into(name, inputs):
            yield name


def indexes_into(name: str, inputs: Sequence[Input]) -> list[Input]:
    return [
        each
        for each in inputs
        if each.format.is_integer
        and tuple(end.replace(" ", "") for end in each.range[:2]) == ("0", f"{name}-1")
        and all(not names_in(further) and evaluate(further, {}) < 0 for further in each.range[2:])
        and name not in each.dims
        and not each.is_sorted
    ]


def codes_for(
    name: str, inputs: Sequence[Input], sizes: Mapping[str, int], *, is_written: bool, is_sparse: bool = False
) -> int:
    """How many entries the small pool gets. `sizes` has the small problem's other lengths.

    A sparse one has so many that indexes seldom share one, and what an index leaves unread of its entry stays so.
    """
    needed, useful = _FEWEST_ENTRIES, 0
    for each in indexes_into(name, inputs):
        shape = each.shape(sizes) or (1,)
        useful += math.prod(shape)
        if each.make or (each.is_unique and is_written):
            needed = max(needed, math.prod(shape))
        elif each.is_unique:  # Lines then differ in the entries that they use.
            needed = max(needed, shape[-1] + 1)
    entry = max(math.prod(each.shape({**sizes, name: 1})) for each in inputs if name in each.dims)
    wanted = min(_SPARSENESS * useful, _SPARSE_BUDGET // entry) if is_sparse else min(useful, _BUDGET // entry)
    return UNUSED_CODES + max(needed, wanted)


def _rotation(xp: Math, key: Array, block: Array, codes: Array) -> Array:
    return xp.where(block == 0, 0, random.below(random.random_bits(xp, key, block), codes))


def _counted(xp: Math, key: Array, entry: Array, length: Array) -> Array:
    """Blocks of copies start at the pool's far end in half of the calls, so that no entry is always left over."""
    return xp.where((key & 1) == 0, length - 1 - entry, entry)


@elementwise
def _copied_code(xp: Math, key: Array, entry: Array, length: Array, codes: Array) -> Array:
    place = _counted(xp, key, entry, length)
    return xp.narrow((place + _rotation(xp, key, place // codes, codes)) % codes, 4)


@elementwise
def _copy_of(xp: Math, key: Array, index: Array, element: Array, length: Array, codes: Array) -> Array:
    """An eighth of the indexes go to the first block, and as many to the last. So do the first two."""
    bits, blocks = random.random_bits(xp, key + 1, element), length // codes
    eighth = xp.where(element < 2, element, bits & 7)
    anywhere = xp.to_int(random.uniform(xp, random.more_bits(xp, bits)) * xp.to_float(blocks))
    block = xp.where(eighth == 0, 0, xp.where(eighth == 1, blocks - 1, anywhere))
    code = xp.to_int(xp.maximum(index, 0.0))
    place = block * codes + (code + codes - _rotation(xp, key, block, codes)) % codes
    return xp.where(index < 0, index, xp.to_float(_counted(xp, key, place, length)))


@elementwise
def _placed_code(xp: Math, key: Array, entry: Array, places: Lookup, length: Array, width: Array, used: Array) -> Array:
    stretch = (length - 1 - entry) // width
    code = (xp.where(stretch < used, stretch, used - 1) + used - key % used) % used
    unused = used + random.below(random.random_bits(xp, key + 1, entry), UNUSED_CODES)
    return xp.narrow(xp.where(xp.look_up(places, code) == entry, code, unused), 4)


@elementwise
def _place_of(xp: Math, index: Array, places: Lookup) -> Array:
    return xp.where(index < 0, index, xp.to_float(xp.look_up(places, xp.to_int(xp.maximum(index, 0.0)))))


@elementwise
def _below(xp: Math, key: Array, index: Array, count: Array) -> Array:
    return xp.to_int(random.uniform(xp, random.random_bits(xp, key, index)) * xp.to_float(count))

"""Large tensors described by a small table and the index maps that expand it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from kernelproof.numerics.arrays import Array, Arrays, Indexes, Math, elementwise
from kernelproof.numerics.tensor_spec import TensorSpec, Triple

T = TypeVar("T")
ORIGIN: Triple = (0, 0, 0)
IndexMap = Array  # 32-bit codes for one axis. A very long axis has a list of such arrays, which lie end to end.
# The maps of folded axes, by what they were made of. Each keeps its parts alive, since the key has their identities.
FoldedMaps = dict[tuple[tuple[int, int, int], ...], tuple[Array, object]]


@dataclass(eq=False, slots=True)
class Table:
    """A small matrix of raw bits. A device keeps its own copies with it, so that they are freed together."""

    bits: Array
    copies: dict[tuple[object, bool], Array] = field(default_factory=dict)  # By device, and whether transposed.

    @property
    def nbytes(self) -> int:
        return 2 * int(self.bits.nbytes)  # With one copy.


@dataclass(slots=True)
class GatherView(Generic[T]):
    """A box of a batch of matrices, whose element `origin + (b, i, j)` is `content[rows[b, i], columns[b, j]]`.

    A map with one row serves every batch, and None maps each index to itself.
    """

    origin: Triple
    shape: Triple
    rows: Array | None
    columns: Array | None
    content: T


def in_fold_order(xp: Arrays, spec: TensorSpec, table: Array) -> Array:
    """Reorder a table, which has an axis for each of the tensor's, so that a reshape can fold it to a matrix."""
    order = spec.fold_order
    if order != sorted(order):
        table = xp.permute(table, order)
    unfolded = len(order) - sum(map(len, spec.folds))
    if unfolded and math.prod(table.shape[:unfolded]) > 1:
        table = table[(slice(1),) * unfolded]
    return table


def folded_table_shape(spec: TensorSpec, table_shape: Sequence[int]) -> tuple[int, int]:
    _, rows, columns = spec.folds
    return math.prod([table_shape[axis] for axis in rows]), math.prod([table_shape[axis] for axis in columns])


def gather_views(
    xp: Arrays,
    spec: TensorSpec,
    maps: Mapping[int, IndexMap],
    table_shape: Sequence[int],
    content: T,
    shared: FoldedMaps | None = None,
) -> Iterator[GatherView[T]]:
    """Cover a tensor whose element [i, j, ...] is that of a table at [maps[0][i], maps[1][j], ...].

    `table_shape` is from before the table was folded into `content`. An axis without a map is taken as it is.
    Tensors that are given the same `shared` fold the same maps only once.
    """
    for row, height, rows in _folded_maps(xp, spec, spec.folds[1], maps, table_shape, shared):
        for column, width, columns in _folded_maps(xp, spec, spec.folds[2], maps, table_shape, shared):
            yield GatherView((0, row, column), (1, height, width), rows, columns, content)


def _folded_maps(
    xp: Arrays,
    spec: TensorSpec,
    fold: Sequence[int],
    maps: Mapping[int, IndexMap],
    table_shape: Sequence[int],
    shared: FoldedMaps | None,
) -> Iterator[tuple[int, int, Array | None]]:
    """The start, length and map of each piece of a folded axis. Only its outermost axis stays in pieces."""
    if maps.keys().isdisjoint(fold):
        yield 0, math.prod([spec.shape[axis] for axis in fold]), None
        return
    inner = [_whole(xp, maps.get(axis)) for axis in fold[1:]]
    outer: IndexMap = maps.get(fold[0])
    start = 0
    for piece in outer if isinstance(outer, list) else [outer]:
        if inner:
            axes = [(each, spec.shape[a], table_shape[a]) for each, a in zip([piece, *inner], fold, strict=True)]
            codes = _fold(xp, axes, {} if shared is None else shared)
        else:
            codes = piece[None]
        yield start, codes.shape[1], codes
        start += codes.shape[1]


def _whole(xp: Arrays, index_map: IndexMap | None) -> Array | None:
    return xp.concat(index_map, 0) if isinstance(index_map, list) else index_map


def _fold(xp: Arrays, axes: Sequence[tuple[Array | None, int, int]], shared: FoldedMaps) -> Array:
    """One map for several axes, each of which is given as its map, its length and its number of codes."""
    key = tuple([(id(codes), length, count) for codes, length, count in axes])
    if key not in shared:
        spread = []
        for number, (codes, length, count) in enumerate(axes):
            later = len(axes) - 1 - number
            spread.append((Indexes(length, -1 - later) if codes is None else codes.reshape(-1, *[1] * later), count))
        shared[key] = _flat_index(xp, tuple(spread)).reshape(1, -1), axes
    return shared[key][0]


@elementwise
def _flat_index(xp: Math, axes: tuple[tuple[Array, Array], ...]) -> Array:
    index = xp.to_int(axes[0][0])
    for code, count in axes[1:]:
        index = index * count + code
    return xp.narrow(index, 4)

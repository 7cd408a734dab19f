"""Large arrays described by small tables and the maps that expand them."""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from kernelproof.numerics.formats import Bits
from kernelproof.numerics.layout import Axes, Operand, Triple

Codes = NDArray[np.int32]
T = TypeVar("T")

_PERMUTATIONS = 8  # A longer map reuses these, each time under a fresh rotation of the codes.


@dataclass(frozen=True, eq=False, slots=True)
class Table:
    """A small matrix that is gathered from. Devices keep their copies with it, so they are freed together."""

    bits: Bits
    copies: dict[tuple[str, bool], Any] = field(default_factory=dict)  # By device, and whether transposed.

    @property
    def nbytes(self) -> int:
        return 2 * self.bits.nbytes


@dataclass(frozen=True, slots=True)
class Patch(Generic[T]):
    """A box of a large array: the element at `origin + (b, i, j)` is `content[rows[b, i], cols[b, j]]`."""

    origin: Triple
    rows: Codes
    cols: Codes
    content: T

    @property
    def shape(self) -> Triple:
        return self.rows.shape[0], self.rows.shape[1], self.cols.shape[1]


def generator(seed: int, *purpose: object) -> np.random.Generator:
    """A stream that depends on the seed and the purpose alone, so that any piece of data can be drawn again."""
    words = [seed, *(zlib.crc32(str(part).encode()) for part in purpose)]
    return np.random.default_rng(np.array(words, np.uint32) if seed < 2**32 else words)  # The same stream, sooner.


def draw_map(rng: np.random.Generator, codes: Codes, length: int) -> Codes:
    """A run of random permutations of `codes`, with no equal neighbours and no period.

    A map that is shorter than `codes` uses the first of them, each once.
    """
    codes = codes[:length]
    count = len(codes)
    runs = -(-length // count)
    order = rng.permuted(np.tile(np.arange(count, dtype=np.int32), (min(runs, _PERMUTATIONS), 1)), axis=1)
    if runs > _PERMUTATIONS:
        order = order[rng.integers(_PERMUTATIONS, size=runs)]
        order += rng.integers(count, size=(runs, 1), dtype=np.int32)
        order %= count
    if count > 2:
        clashes = 1 + np.flatnonzero(order[1:, 0] == order[:-1, -1])
        order[clashes, :2] = order[clashes, 1::-1]
    return codes.take(order.ravel()[:length])


def coded(rng: np.random.Generator, length: int, most: int) -> Codes:
    """A map onto as many codes as it needs, up to `most`."""
    return draw_map(rng, np.arange(min(length, most), dtype=np.int32), length) if length else np.zeros(0, np.int32)


def spread(operand: Operand, maps: Sequence[Codes | None], make: Callable[..., T], *tables: NDArray[Any]) -> Patch[T]:
    """An operand whose element [i, j, ...] is that of the tables at [maps[0][i], maps[1][j], ...].

    None maps an axis to itself. `make` gets the tables, folded to matrices as the operand is.
    """
    axes = operand.axes
    assert axes is not None
    shape = np.broadcast_shapes(*(table.shape for table in tables))
    whole = [
        np.arange(n, dtype=np.int32) if given is None else given for n, given in zip(axes.shape, maps, strict=True)
    ]
    rows, cols = (folded_map(fold, whole, shape) for fold in axes.folds[1:])
    # An axis with one element in memory has one code.
    single = tuple(
        slice(None)
        if any(axis in fold for fold in axes.folds)
        else slice(at := 0 if given is None else int(given[0]), at + 1)
        for axis, given in enumerate(maps)
    )
    content = make(*(folded_table(axes, np.broadcast_to(table, shape)[single]) for table in tables))
    return Patch((0, 0, 0), rows, cols, content)


def folded_map(fold: Sequence[int], maps: Sequence[Codes | None], shape: Sequence[int]) -> Codes:
    """One for several axes of a table of this shape."""
    along = [np.arange(shape[axis], dtype=np.int32) if (given := maps[axis]) is None else given for axis in fold]
    codes = along[0] if along else np.zeros(1, np.int32)
    for axis, inner in zip(fold[1:], along[1:], strict=True):
        codes = np.add.outer(codes * np.int32(shape[axis]), inner).ravel()
    return codes[None]


def folded_table(axes: Axes, table: NDArray[Any]) -> NDArray[Any]:
    matrix = [math.prod(table.shape[axis] for axis in fold) for fold in axes.folds[1:]]
    return table.transpose(axes.order).reshape(matrix)

"""Expand small problems to full size: the calls of a check, and the maps of each."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from kernelproof.numerics.expansion import Codes, Patch, Table, draw_map, generator
from kernelproof.numerics.intervals import Intervals
from kernelproof.numerics.layout import Operand, Triple
from kernelproof.numerics.packing import element_bits
from kernelproof.ops.base import Pass, Sampling
from kernelproof.ops.matmul import extras, small
from kernelproof.ops.matmul.arithmetic import Arithmetic, Units
from kernelproof.ops.matmul.codebooks import Codebook, Recipe, Special, designs
from kernelproof.ops.matmul.epilogue import Epilogue
from kernelproof.ops.matmul.scaling import CLASSES, TILE

_CODES = 128
_FEWEST_CODES = 8  # Room for the special ones and some others.
_PANEL = 1 << 20  # Entries of a map that exist at a time.
_FULL_PANEL = 256  # Without expansion, a panel has a code for each entry.
_FEWEST_OUTPUTS = 16  # In the accuracy pass, over all its calls. A few can be lucky.
_ROWS_PER_SPECIAL = 6  # Leaves three quarters of the outputs finite.


@dataclass(frozen=True, slots=True)
class Axis:
    """A free axis: the rows of A or the columns of B, over all batches."""

    side: str
    length: int
    same_entries: bool  # The operand is broadcast along the axis.
    same_batches: bool  # The operand is broadcast along the batch.
    same_codes: bool  # Batches differ in their signs at most.
    flat_k: bool
    places: int  # How many entries can differ from each other.
    specials: tuple[int, ...] = ()  # The special codes that this call uses.


def plan(
    problem_id: str,
    operands: Mapping[str, Operand],
    k: int,
    arithmetic: Arithmetic,
    epilogue: Epilogue,
    sampling: Sampling,
) -> Iterator["MatmulTrial"]:
    batch = operands["a"].shape[0]
    vectors = {"m" if arithmetic.scalings[0].vector else "", epilogue.bias_axis if epilogue.adds_bias else ""}
    axes = []
    for side, along in (("a", 1), ("b", 2)):
        operand = operands[side]
        length, same_entries, same_batches = operand.shape[along], operand.broadcasts(along), operand.broadcasts(0)
        # C and vectors are looked up by the codes, so one that all batches share needs codes that all batches share.
        same_codes = same_batches or sampling.full or operands["c"].broadcasts(0) or "mn"[along - 1] in vectors
        places = max(1, (1 if same_entries else length) * (1 if same_codes else batch))
        axes.append(Axis(side, length, same_entries, same_batches, same_codes, operand.broadcasts(3 - along), places))
    for recipe in designs(sampling.seed, k, arithmetic, flat_k=any(axis.flat_k for axis in axes)):
        kind = recipe.kind
        repeats = {Pass.EXACT: sampling.repeat, Pass.ACCURACY: -(-_FEWEST_OUTPUTS // (axes[0].places * axes[1].places))}
        calls = _share_specials(recipe, *axes) * repeats.get(kind, 1)
        for call, (rows, cols) in enumerate(calls):
            yield MatmulTrial(
                f"{problem_id} {kind}{recipe.probed} {call}",
                operands,
                arithmetic,
                epilogue,
                sampling,
                recipe,
                rows,
                cols,
            )
        if kind is Pass.ACCURACY and epilogue.amax and operands["out"].size and not sampling.full:
            for peak in ("last", "anywhere"):
                name = f"{problem_id} peak {peak}"
                yield MatmulTrial(name, operands, arithmetic, epilogue, sampling, recipe, axes[0], axes[1], peak)


def _share_specials(recipe: Recipe, rows: Axis, cols: Axis) -> list[tuple[Axis, Axis]]:
    """One call if both axes have room for all special codes. Otherwise they take turns, a few at a time."""
    specials = tuple(range(len(recipe.specials)))
    if all(axis.places >= _ROWS_PER_SPECIAL * len(specials) for axis in (rows, cols)):
        return [(replace(rows, specials=specials), replace(cols, specials=specials))]
    if recipe.kind is Pass.EXACT:  # Counting terms is not worth a call, nor a large share of a short axis.
        return [(rows, cols)]

    def turns(axis: Axis) -> list[Axis]:
        step = max(1, axis.places // 3)
        return [replace(axis, specials=specials[start : start + step]) for start in range(0, len(specials), step)]

    return [(turn, cols) for turn in turns(rows)] + [(rows, turn) for turn in turns(cols)]


@dataclass(frozen=True)
class MatmulTrial:
    name: str  # Seeds the maps, so that no two calls share them.
    operands: Mapping[str, Operand]
    arithmetic: Arithmetic
    epilogue: Epilogue
    sampling: Sampling
    recipe: Recipe
    rows: Axis
    cols: Axis
    peak: str = ""  # Where the one largest magnitude lies. Otherwise its codes recur all over, and amax is easy.
    _latest: dict[str, tuple[object, Codes]] = field(default_factory=dict)

    @property
    def kind(self) -> Pass:
        return self.recipe.kind

    @property
    def theme(self) -> str:
        return f"every code of {self.recipe.probed.upper()}" if self.recipe.probed else self.peak and "a lone peak"

    def data(self, operand: str) -> Iterator[Patch[Table]]:
        if self.operands[operand].size == 0:
            return
        if operand in ("a", "b"):
            yield from self._matrix(self.rows if operand == "a" else self.cols)
        elif operand in ("c", "aux"):
            table = small.c_table if operand == "c" else small.aux_table
            yield from (Patch(origin, rows, cols, table(problem)) for origin, rows, cols, problem in self._panels())
        elif operand in ("scale_c", "scale_d"):
            yield extras.scalar(small.output_scale(self._codebook(self.rows, 0, 0), operand))
        elif operand in ("scale_a", "scale_b"):
            axis = self.rows if operand == "scale_a" else self.cols
            shape = (self.operands["out"].shape[0], axis.length, self.recipe.k)
            yield from extras.scale_patches(self.operands[operand], self._along(axis), shape)
        else:
            fmt, is_bias = self.operands[operand].format, operand == "bias"
            axis = self.cols if is_bias and self.epilogue.bias_axis == "n" else self.rows
            for _, start, codes, book in self._along(axis, batches=1):
                yield extras.vector(small.biases(book, fmt) if is_bias else small.alphas(book), fmt, codes, start)

    def answers(self, output: str = "out") -> Iterator[Patch[Intervals]]:
        fmt, summed = self.operands[output].format, self.epilogue.dbias
        if output in ("out", "aux"):
            for origin, rows, cols, problem in self._panels():
                yield Patch(origin, rows, cols, small.answers(problem, output))
        elif output == "amax":
            yield extras.amax(self._panels())
        elif summed == "d":
            yield from extras.summed_output(self._panels(), fmt, 2 if self.epilogue.bias_axis == "n" else 1)
        else:
            for _, start, codes, book in self._along(self.rows if summed == "a" else self.cols):
                yield Patch((0, 0, start), extras.ONLY, codes, small.code_sums(book, self._signed, fmt))

    def _along(self, axis: Axis, batches: int | None = None) -> Iterator[tuple[int, int, Codes, Codebook]]:
        for batch, start in itertools.product(self._batch_starts[:batches], self._starts(axis)):
            yield batch, start, self._map(axis, batch, start), self._codebook(axis, batch, start)

    def _matrix(self, axis: Axis) -> Iterator[Patch[Table]]:
        for batch, start, codes, book in self._along(axis, 1 if axis.same_batches else None):
            for block in range(self.recipe.blocks):
                table, order, k = (
                    small.codes_table(book, block, self._signed),
                    self._order(block),
                    self.recipe.start(block),
                )
                if book.scaling.packed:
                    order, k = order[: len(order) * element_bits(book.format) // 8], k * element_bits(book.format) // 8
                order = np.broadcast_to(order, (len(codes), len(order)))
                if axis.side == "a":
                    yield Patch((batch, start, k), codes, order, table)
                else:
                    yield Patch((batch, k, start), order, codes, table)

    def counting_cell(self) -> tuple[Triple, float] | None:
        """An output whose terms are all 1 or all -1, and its right value."""
        if Special.ONES not in self.recipe.specials or not self.rows.specials:
            return None
        first = next(self.answers())
        rows, cols = first.rows % self._codes(self.rows) == 0, first.cols % self._codes(self.cols) == 0
        for batch in np.flatnonzero(rows.any(axis=1) & cols.any(axis=1))[:1]:
            row, col = int(rows[batch].argmax()), int(cols[batch].argmax())
            return (int(batch), row, col), float(
                first.content.reference[first.rows[batch, row], first.cols[batch, col]]
            )
        return None

    def _panels(self) -> Iterator[tuple[Triple, Codes, Codes, small.Small]]:
        if self.operands["c"].size == 0:
            return
        for origin in itertools.product(self._batch_starts, self._starts(self.rows), self._starts(self.cols)):
            batch, row, col = origin
            yield origin, self._map(self.rows, batch, row), self._map(self.cols, batch, col), self._small(origin)

    def _small(self, origin: Triple) -> small.Small:
        (batch, row, col), c = origin, self.operands["c"]
        first, second, third = (at if self.sampling.full and not c.broadcasts(i) else 0 for i, at in enumerate(origin))
        return small.Small(
            self._codebook(self.rows, batch, row),
            self._codebook(self.cols, batch, col),
            self.arithmetic,
            self._signed,
            Units(self.sampling.matrix_units, self.sampling.fp8_bits),
            (first, second, third),
            (c.broadcasts(1), c.broadcasts(2)),
            self.epilogue,
        )

    @property
    def _signed(self) -> bool:
        return not self.sampling.full

    @property
    def _batch_starts(self) -> range:
        step = 1 if self.sampling.full else max(1, _PANEL // max(self.rows.length, self.cols.length, 1))
        return range(0, self.operands["a"].shape[0], step)

    def _starts(self, axis: Axis) -> range:
        return range(0, axis.length, _FULL_PANEL if self.sampling.full else _PANEL)

    def _codes(self, axis: Axis) -> int:
        # A power of two, so that problems of similar size share their codebooks.
        wanted = 1 << (axis.places + len(self.recipe.specials) - 1).bit_length()
        fewest = _FEWEST_CODES * (2 if self.arithmetic.scalings[axis.side == "b"].mode == "128x128" else 1)
        return max(fewest, min(wanted, _FULL_PANEL + _FEWEST_CODES if self.sampling.full else _CODES))

    def _codebook(self, axis: Axis, batch: int, start: int) -> Codebook:
        panel = _distinct(axis, batch, start) if self.sampling.full else (0, 0)
        return Codebook(
            self.recipe, axis.side, self._codes(axis), panel, axis.flat_k, self.arithmetic.scalings[axis.side == "b"]
        )

    def _length(self, block: int) -> int:
        return self.recipe.start(block + 1) - self.recipe.start(block)

    def _order(self, block: int) -> Codes:
        """The order of K within a block. Pairs that are lost together cancel, so they move on every call."""
        order = np.arange(self._length(block), dtype=np.int32)
        if not self.recipe.pairs:
            return order
        return self._keep("k", block, lambda: generator(self.sampling.seed, self.name, block).permutation(order))

    def _map(self, axis: Axis, batch: int, start: int) -> Codes:
        return self._keep(axis.side, (batch, start), lambda: self._draw_map(axis, batch, start))

    def _keep(self, axis: str, panel: object, draw: Callable[[], Codes]) -> Codes:
        """Keep the latest panel of each axis. Most problems have only one."""
        if axis not in self._latest or self._latest[axis][0] != panel:
            self._latest[axis] = panel, draw()
        return self._latest[axis][1]

    def _draw_map(self, axis: Axis, batch: int, start: int) -> Codes:
        batches, entries = self._batch_starts, self._starts(axis)
        shape = min(batches.step, batches.stop - batch), min(entries.step, entries.stop - start)
        width = 1 if axis.same_entries else shape[1]
        panel = _distinct(axis, batch, start)
        seed, count = self.sampling.seed, self._codes(axis)
        rng = generator(seed, self.name, axis.side, (0, panel[1]) if axis.same_codes else panel)
        ordinary = np.arange(len(self.recipe.specials), count)
        if axis.places < count:  # A short axis takes only some.
            rng.shuffle(ordinary)
        usable = np.concatenate([axis.specials, ordinary]).astype(np.int32)
        codes = draw_map(rng, usable, width * (1 if axis.same_codes else shape[0])).reshape(-1, width)
        if self.arithmetic.scalings[axis.side == "b"].mode == "128x128":
            classes = rng.integers(CLASSES, size=(len(codes), -(-width // TILE)), dtype=np.int32)
            codes = self._in_classes(codes, classes.repeat(TILE, axis=1)[:, :width], usable)
        if self._signed:
            signs = generator(seed, self.name, axis.side, "signs", panel) if axis.same_codes else rng
            codes = codes + count * signs.integers(
                2, size=(1 if axis.same_batches else shape[0], width), dtype=np.int32
            )
        if self.peak and not axis.same_entries and self.arithmetic.scalings[axis.side == "b"].mode != "128x128":
            codes = self._with_lone_peak(codes, axis, batch, start)
        return np.broadcast_to(codes, shape)

    def _with_lone_peak(self, codes: Codes, axis: Axis, batch: int, start: int) -> Codes:
        side, count, batches = int(axis.side == "b"), self._codes(axis), self.operands["out"].shape[0]
        with np.errstate(all="ignore"):
            values = np.nan_to_num(small.activated(self._small((0, 0, 0))).reference)
        # Of two that differ only in their sign, the negative one.
        loudest = int(np.unravel_index((abs(values) * (1 + 2.0**-40 * (values < 0))).argmax(), values.shape)[side])
        codes = np.where(codes % count == loudest % count, codes - codes % count + (loudest + 1) % count, codes)
        lengths = np.array([batches, self.rows.length, self.cols.length])
        place = lengths - 1 if self.peak == "last" else generator(self.sampling.seed, self.name).integers(lengths)
        here = range(len(codes)) if axis.same_codes else [each for each in [place[0] - batch] if 0 <= each < len(codes)]
        if 0 <= place[1 + side] - start < codes.shape[1]:
            codes[here, place[1 + side] - start] = loudest
        return codes

    @staticmethod
    def _in_classes(codes: Codes, classes: Codes, usable: Codes) -> Codes:
        """Move each code into its tile's class, but not onto a special code that this call is to leave out."""
        moved = codes - codes % CLASSES + classes
        return np.where(np.isin(moved, usable), moved, (usable.max() + 1 - CLASSES) + classes)


def _distinct(axis: Axis, batch: int, start: int) -> tuple[int, int]:
    """A panel's name. Panels that are one in memory have one name."""
    return 0 if axis.same_batches else batch, 0 if axis.same_entries else start

"""The calls of a matmul's check: small problems, expanded to full size under new index maps for each call."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

from kernelproof.numerics.arrays import Array, Arrays, Indexes
from kernelproof.numerics.gather import GatherView, Table
from kernelproof.numerics.intervals import Intervals
from kernelproof.numerics.random import random_key
from kernelproof.ops.base import Pass
from kernelproof.ops.extreme import Extreme, ExtremeSample, huge_and_tiny
from kernelproof.ops.matmul import free_axes, side_operands, solving
from kernelproof.ops.matmul.codebooks import Codebook, draw_alphas
from kernelproof.ops.matmul.epilogue import PLAIN
from kernelproof.ops.matmul.free_axes import CODES, FreeAxis, MapKeys
from kernelproof.ops.matmul.problem import Matmul
from kernelproof.ops.matmul.recipes import BEFORE_ALPHA, Recipe, Special, left_out, overflowing_product, recipes
from kernelproof.ops.matmul.scaling import CLASSES
from kernelproof.ops.matmul.side_operands import AxisPanel, OutputPanel
from kernelproof.ops.matmul.sparsity import NEGATIVE_ZEROS, has_negative_zero
from kernelproof.ops.sample import Call, LeftOut, Regenerated, Sample, Sampling

T = TypeVar("T")

_FEWEST_CODES = 8  # Room for the special ones and some others.
_PANEL = 1 << 20  # Entries of a map that exist at a time.
_FULL_PANEL = 256  # Without expansion, a panel has a code for each entry.
_MOST_KEPT_BLOCKS = 4
_FEWEST_OUTPUTS = 16  # In the accuracy pass, over all its calls. A few can be lucky.
_LONE_PEAK = "a lone peak"  # Otherwise the codes of the largest magnitude recur all over, and amax is easy.


class _Plan(NamedTuple):
    """What sets one call apart."""

    recipe: Recipe
    rows: FreeAxis
    columns: FreeAxis
    peak: str = ""  # Where the one largest magnitude lies: last, or anywhere.


def samples(problem: Matmul, xp: Arrays, sampling: Sampling) -> Iterator[Sample | LeftOut]:
    rows, columns = FreeAxis.of(problem, "a", full=sampling.full), FreeAxis.of(problem, "b", full=sampling.full)
    flat_k = rows.flat_k or columns.flat_k
    chosen = recipes(problem.k, problem.arithmetic, problem.scalings, flat_k, problem.epilogue == PLAIN)
    yield from left_out(chosen, problem.arithmetic, flat_k)
    if problem.sparse != "none" and Special.NAN in chosen[2].specials:
        yield LeftOut("NaN and Inf in the dense operand", "a kernel may or may not multiply them by a pruned term")
    key = random_key(sampling.seed, problem.data_id, "maps")
    for call, plan in _calls(problem, chosen, rows, columns, sampling):
        yield Sample(problem, xp, sampling, call, functools.partial(_build, problem, plan, key))
    if problem.has_extreme_values:
        yield from _extreme_samples(problem, xp, sampling, _Plan(chosen[0], rows, columns), key)
    if problem.sparse != "none" and chosen[2].specials and has_negative_zero(problem.operands[problem.sparse].format):
        # The data is the exact pass's but for these zeros. It comes last, so that a fault in it hides no other.
        plan = _Plan(chosen[0]._replace(pruning_keeps_signs=True), rows, columns)
        call = Call(Pass.SPECIAL, NEGATIVE_ZEROS)
        yield Sample(problem, xp, sampling, call, functools.partial(_build, problem, plan, key))


def _extreme_samples(
    problem: Matmul, xp: Arrays, sampling: Sampling, exact: _Plan, key: int
) -> Iterator[Sample | LeftOut]:
    def sample(extreme: Extreme, plan: _Plan) -> Sample:
        return ExtremeSample(problem, xp, sampling, extreme, functools.partial(_build, problem, plan, key))

    arithmetic, (_, rows, columns, _) = problem.arithmetic, exact
    of_a, of_b = arithmetic.dtypes
    if not problem.k or arithmetic.scaled_inputs or min(of_a.itemsize, of_b.itemsize) == 1:
        why = "they need inputs of 16 bits or more, without scales" if problem.k else "k is 0"
        yield LeftOut("extreme values", why)
        return
    if problem.dbias in ("a", "b"):
        yield LeftOut("huge times tiny values", "dbias would be out of range")
    else:
        yield sample(huge_and_tiny("a", of_a, ["b"], of_b), exact)
        yield sample(huge_and_tiny("b", of_b, ["a"], of_a), exact)
    is_plain = problem.epilogue == PLAIN and not (problem.alpha_vector or rows.flat_k or columns.flat_k)
    recipe = overflowing_product(problem.k, arithmetic, is_plain=is_plain)
    if isinstance(recipe, LeftOut):
        yield recipe
    else:
        axes = rows._replace(specials=range(1)), columns._replace(specials=range(1))
        yield sample(Extreme(BEFORE_ALPHA, {}), _Plan(recipe, *axes))


def _calls(
    problem: Matmul, chosen: tuple[Recipe, ...], rows: FreeAxis, columns: FreeAxis, sampling: Sampling
) -> Iterator[tuple[Call, _Plan]]:
    """The accuracy pass goes on until no two rows, and no two columns, have been alike in every call."""
    exact, accuracy, *specials = chosen
    plan = _Plan(exact, *free_axes.share_specials(exact, rows, columns)[0])
    has_all_codes = len(plan.rows.specials) == len(exact.specials) and not (rows.by_tile or columns.by_tile)
    first_digit = int(has_all_codes and exact.codes_differ and not (rows.flat_k or columns.flat_k))
    for number in range(sampling.repeat):
        yield Call(Pass.EXACT, "", number, 0 if first_digit and not number else None), plan

    digits = 1 if sampling.full else max(rows.digits(), columns.digits())
    count = max(-(-_FEWEST_OUTPUTS // (rows.places * columns.places)), digits - first_digit)
    for number in range(count):
        yield Call(Pass.ACCURACY, "", number, first_digit + number), _Plan(accuracy, rows, columns)
    if problem.amax and problem.output.size and not sampling.full:
        for number, peak in enumerate(("last", "anywhere"), count):
            yield Call(Pass.ACCURACY, _LONE_PEAK, number), _Plan(accuracy, rows, columns, peak)

    for recipe in specials:
        distribution = f"every code of {recipe.probed.upper()}" if recipe.probed else ""
        for number, axes in enumerate(free_axes.share_specials(recipe, rows, columns)):
            yield Call(Pass.SPECIAL, distribution, number), _Plan(recipe, *axes)


def _build(problem: Matmul, plan: _Plan, check_key: int, sample: Sample) -> None:
    expansion = _Expansion(problem, plan, MapKeys(sample.next_key(), check_key, sample.call.digit), sample)
    for name in [*(spec.name for spec in problem.inputs), *problem.in_place.values()]:
        if problem.operands[name].size:
            sample.inputs[name] = expansion.kept(expansion.input_views, name)
    for spec in problem.outputs:
        if spec.size:
            sample.answers[spec.name] = expansion.kept(expansion.answer_views, spec.name)
    if Special.ONES in plan.recipe.specials and plan.rows.specials:
        sample.ones_code_count = expansion.codes(plan.rows), expansion.codes(plan.columns)


class _Expansion:
    """Makes the views of one call. A long axis is cut into panels, each with a map of its own."""

    def __init__(self, problem: Matmul, plan: _Plan, keys: MapKeys, sample: Sample) -> None:
        self._problem, self._plan = problem, plan
        self._xp, self._sampling, self._keys = sample.xp, sample.sampling, keys
        self._order = sample.call.number if plan.recipe.pairs else 0
        self._panel_length = _FULL_PANEL if self._sampling.full else _PANEL
        self._panel_batches = 1 if self._sampling.full else max(1, _PANEL // max(problem.m, problem.n, 1))
        self._latest: dict[str, AxisPanel] = {}  # For each side. Most problems have only one panel.
        has_one_panel = problem.batch <= self._panel_batches and max(problem.m, problem.n) <= self._panel_length
        self._keeps_views = has_one_panel and plan.recipe.blocks <= _MOST_KEPT_BLOCKS

    def kept(self, views: Callable[[str], Iterator[T]], name: str) -> Iterable[T]:
        return list(views(name)) if self._keeps_views else Regenerated(self._xp, functools.partial(views, name))

    def codes(self, axis: FreeAxis) -> int:
        """How many codes an axis has. It is one of a few numbers, so that similar problems share their codebooks."""
        places = CLASSES * axis.places if axis.by_tile else axis.places
        wanted = max(1 << (places - 1).bit_length(), 2 * _FEWEST_CODES if axis.by_tile else _FEWEST_CODES)
        if wanted < places + len(self._plan.recipe.specials):
            wanted += _FEWEST_CODES
        return min(wanted, _FULL_PANEL + _FEWEST_CODES if self._sampling.full else CODES)

    def input_views(self, name: str) -> Iterator[GatherView[Table]]:
        problem, (_, rows, columns, _) = self._problem, self._plan
        spec = problem.operands[name]
        match name:
            case "a" | "b":
                yield from self._matrix_views(rows if name == "a" else columns)
            case "c" | "aux":
                table = solving.c_table if name == "c" else solving.aux_table
                yield from (panel.view(table(panel.small)) for panel in self._output_panels())
            case "scale_a" | "scale_b":
                yield from side_operands.scale_views(self._axis_panels(rows if name == "scale_a" else columns))
            case "scale_c" | "scale_d":
                yield side_operands.scalar_view(self._xp, solving.output_scale(self._codebook(rows, 0, 0), name))
            case "alpha_vector":
                for panel in self._axis_panels(rows, first_batches_only=True):
                    yield side_operands.vector_view(panel, draw_alphas(panel.book).reshape(1, -1), spec.format)
            case _:
                for panel in self._axis_panels(rows if problem.bias_axis == "m" else columns, first_batches_only=True):
                    yield side_operands.vector_view(panel, solving.biases(panel.book, spec.format), spec.format)

    def answer_views(self, name: str) -> Iterator[GatherView[Intervals]]:
        problem, fmt = self._problem, self._problem.operands[name].format
        if name in ("out", "aux"):
            yield from (panel.view(solving.answers(panel.small, name)) for panel in self._output_panels())
        elif name == "amax":
            yield side_operands.amax_view(self._xp, self._output_panels())
        elif problem.dbias == "d":
            yield from side_operands.summed_output_views(self._output_panels(), fmt, problem.bias_axis)
        else:
            axis = self._plan.rows if problem.dbias == "a" else self._plan.columns
            for panel in self._axis_panels(axis):
                yield side_operands.summed_input_view(panel, fmt, may_truncate=problem.arithmetic.may_truncate)

    def _matrix_views(self, axis: FreeAxis) -> Iterator[GatherView[Table]]:
        recipe = self._plan.recipe
        for panel in self._axis_panels(axis, first_batches_only=axis.same_batches):
            for block in range(recipe.blocks):
                start = recipe.start(block)
                stored_start = start * panel.book.format.bits // 8 if panel.book.scaling.packed else start
                yield panel.view_along_k(solving.codes_table(panel.book, block, self._order), stored_start)

    def _axis_panels(self, axis: FreeAxis, *, first_batches_only: bool = False) -> Iterator[AxisPanel]:
        for batch in range(0, 1 if first_batches_only else self._problem.batch, self._panel_batches):
            for start in range(0, axis.length, self._panel_length):
                yield self._axis_panel(axis, batch, start)

    def _output_panels(self) -> Iterator[OutputPanel]:
        problem, plan, length = self._problem, self._plan, self._panel_length
        starts = range(0, problem.batch, self._panel_batches), range(0, problem.m, length), range(0, problem.n, length)
        for batch, row, column in itertools.product(*starts):
            rows, columns = self._axis_panel(plan.rows, batch, row), self._axis_panel(plan.columns, batch, column)
            yield OutputPanel(rows, columns, self._small(rows.book, columns.book, (batch, row, column)))

    def _small(self, a: Codebook, b: Codebook, origin: tuple[int, int, int]) -> solving.SmallMatmul:
        problem, c = self._problem, self._problem.operands["c"]
        c_panel = (0, 0, 0)
        if self._sampling.full:
            batch, row, column = (0 if c.broadcasts(axis) else start for axis, start in enumerate(origin))
            c_panel = (batch, row, column)
        units, broadcast = self._sampling.units, (c.broadcasts(0), c.broadcasts(1), c.broadcasts(2))
        return solving.SmallMatmul(
            a, b, problem.arithmetic, problem.epilogue, problem.saturate, units, c_panel, broadcast
        )

    def _axis_panel(self, axis: FreeAxis, batch: int, start: int) -> AxisPanel:
        latest = self._latest.get(axis.side)
        if latest is not None and latest.batch == batch and latest.start == start:
            return latest
        book = self._codebook(axis, batch, start)
        shape = (
            min(self._panel_batches, max(self._problem.batch, 1) - batch),
            min(self._panel_length, axis.length - start),
        )
        codes = free_axes.draw_panel_map(axis, book, self._keys, (batch, start), shape)
        if self._plan.peak and not axis.same_entries and not axis.by_tile:
            codes = self._with_lone_peak(codes, axis, batch, start)
        panel = self._latest[axis.side] = AxisPanel(batch, start, *shape, codes, book)
        return panel

    def _codebook(self, axis: FreeAxis, batch: int, start: int) -> Codebook:
        signs, panel = (1, axis.panel_name(batch, start)) if self._sampling.full else (2, (0, 0))
        recipe, scaling = self._plan.recipe, self._problem.scalings[axis.side == "b"]
        return Codebook(
            self._xp, self._sampling.seed, recipe, axis.side, self.codes(axis), signs, panel, axis.flat_k, scaling
        )

    def _with_lone_peak(self, codes: Array, axis: FreeAxis, batch: int, start: int) -> Array:
        problem, plan = self._problem, self._plan
        small = self._small(self._codebook(plan.rows, 0, 0), self._codebook(plan.columns, 0, 0), (0, 0, 0))
        cell = free_axes.loudness(self._xp, solving.activated(small).reference).reshape(-1).argmax()
        peak = cell // small.table_shape[1] if axis.side == "a" else cell % small.table_shape[1]
        peak_batch, peak_index = problem.batch - 1, axis.length - 1
        if plan.peak == "anywhere":
            key = self._keys.call
            peak_batch, peak_index = key % problem.batch, random_key(key, axis.side) % axis.length
        place = (
            Indexes(codes.shape[0], -2, batch),
            Indexes(codes.shape[1], -1, start),
            free_axes.EVERY_BATCH if axis.same_codes else peak_batch,
            peak_index,
        )
        return free_axes.with_lone_peak(self._xp, codes, self.codes(axis), peak, place)

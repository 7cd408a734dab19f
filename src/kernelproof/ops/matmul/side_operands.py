"""The operands beside A, B, C and D: scales, vectors, and the outputs that sum or scan the others."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

from kernelproof.numerics.arrays import Array, Arrays, Indexes, Lookup, Math, elementwise
from kernelproof.numerics.bounds import Summation, plain_sum_error
from kernelproof.numerics.formats import F32, F64, Format
from kernelproof.numerics.gather import ORIGIN, GatherView, Table
from kernelproof.numerics.intervals import Cast, Estimate, Intervals, allow
from kernelproof.numerics.packing import padded_shape, swizzled_position
from kernelproof.ops.base import Pass
from kernelproof.ops.matmul import solving
from kernelproof.ops.matmul.codebooks import Codebook, sign_of
from kernelproof.ops.matmul.recipes import Special
from kernelproof.ops.matmul.scaling import TILE
from kernelproof.ops.sample import to_bits

T = TypeVar("T")

_BATCHES_AT_ONCE = 4096  # When finding the pairs of codes that meet.
_PADDING_SCALE = 256.0  # Padding along K meets zeros, so it may not be NaN. Padding rows meet nothing, and are.


class AxisPanel(NamedTuple):
    """Some batches and entries of a free axis, with their index map and the codebook that it points into."""

    batch: int
    start: int
    batches: int
    length: int
    codes: Array
    book: Codebook

    def view_along_k(self, table: Table, start_in_k: int) -> GatherView[Table]:
        """Expand a table of codes × K for A, or of K × codes for B."""
        if self.book.side == "a":
            shape = (self.batches, self.length, table.bits.shape[1])
            return GatherView((self.batch, self.start, start_in_k), shape, self.codes, None, table)
        shape = (self.batches, table.bits.shape[0], self.length)
        return GatherView((self.batch, start_in_k, self.start), shape, None, self.codes, table)

    def view_of_vector(self, content: T) -> GatherView[T]:
        """Expand a table of one row, by the first batch's codes."""
        return GatherView((0, 0, self.start), (1, 1, self.length), None, self.codes[:1], content)


class OutputPanel(NamedTuple):
    """Part of the output, and the small problem that it is expanded from."""

    rows: AxisPanel
    columns: AxisPanel
    small: solving.SmallMatmul

    def view(self, content: T) -> GatherView[T]:
        rows, columns = self.rows, self.columns
        origin, shape = (rows.batch, rows.start, columns.start), (rows.batches, rows.length, columns.length)
        return GatherView(origin, shape, rows.codes, columns.codes, content)


def scalar_view(xp: Arrays, value: Array) -> GatherView[Table]:
    return _only_element(Table(to_bits(xp, value, fmt=F32).reshape(1, 1)))


def vector_view(panel: AxisPanel, values: Array, fmt: Format) -> GatherView[Table]:
    """Expand a row of values, one for each code, whatever its sign."""
    book = panel.book
    bits = to_bits(book.xp, book.xp.broadcast_to(values, (book.signs, book.codes)), fmt=fmt)
    return panel.view_of_vector(Table(bits.reshape(1, -1)))


def scale_views(panels: Iterable[AxisPanel]) -> Iterator[GatherView[Table]]:
    for panel in panels:
        book, scaling, scales = panel.book, panel.book.scaling, solving.scales(panel.book)
        if scaling.mode == "tensor":
            yield scalar_view(book.xp, scales[0, 0])
            return
        if scaling.swizzle != "none":
            yield _swizzled_view(panel, scales)
            continue
        if scaling.mode == "128x128":
            panel = panel._replace(
                start=panel.start // TILE, length=-(-panel.length // TILE), codes=panel.codes[:, ::TILE]
            )
        for_both_signs = book.xp.broadcast_to(scales, (book.signs, *scales.shape))
        bits = to_bits(book.xp, for_both_signs, fmt=scaling.format).reshape(book.signs * book.codes, -1)
        yield panel.view_along_k(Table(bits if book.side == "a" else bits.T), 0)


def amax_view(xp: Arrays, panels: Iterable[OutputPanel]) -> GatherView[Intervals]:
    """The largest magnitude, over the pairs of codes that meet in some batch."""
    ends = [xp.zeros((3, 1))]
    for panel in panels:
        value, shape = solving.activated(panel.small), panel.small.table_shape
        meetings = _meetings(xp, panel.rows.codes, panel.columns.codes, shape).reshape(value.reference.shape)
        ends = [xp.max(xp.concat([*ends, _magnitudes(xp, value, meetings).reshape(3, -1)], 1), 1)]
    return _only_element(allow(xp, _between(xp, *ends[0]), Cast(F32), (1, 1)))


def summed_output_views(panels: Iterable[OutputPanel], fmt: Format, kept_axis: str) -> Iterator[GatherView[Intervals]]:
    """D's sums along one axis, before or after it is rounded. Copies of a code share their errors."""
    found: dict[int, tuple[AxisPanel, Array, int]] = {}  # For each panel of the kept axis: its sums, and their terms.
    for rows, columns, small in panels:
        xp, shape, arithmetic = small.a.xp, small.table_shape, small.arithmetic
        kept, summed, axis = (columns, rows, 0) if kept_axis == "n" else (rows, columns, 1)
        value = Estimate(*[None if part is None else part.reshape(shape) for part in solving.activated(small)])
        copies = xp.bincount(summed.codes[0], None, shape[axis])
        parts = _summands(
            xp,
            value,
            copies[:, None] if axis == 0 else copies,
            out=arithmetic.out,
            may_truncate=arithmetic.may_truncate,
        )
        _, before, count = found.get(kept.start, (kept, 0.0, 0))
        found[kept.start] = kept, before + xp.sum(parts, 1 + axis).reshape(len(parts), 1, -1), count + summed.length
    for kept, sums, count in found.values():
        working = arithmetic.working
        estimate = _sum_of_outputs(xp, tuple(sums), Summation.of(working.roundoff, count), working.largest)
        cast = Cast(fmt, may_truncate=arithmetic.may_truncate, saturate=fmt.kind == "f8")
        yield kept.view_of_vector(allow(xp, estimate, cast))


def summed_input_view(panel: AxisPanel, fmt: Format, *, may_truncate: bool) -> GatherView[Intervals]:
    """The sums of A's rows or B's columns along K, unscaled."""
    book, recipe = panel.book, panel.book.recipe
    xp, working = book.xp, F64 if book.format is F64 else F32
    sums = xp.zeros((3, book.codes))
    for moments in solving.moment_slices(book, scaled=False):
        sums = sums + xp.sum(moments, 2)[..., 0]
    is_exact = recipe.kind is Pass.EXACT and 2 * recipe.k < 2**working.precision
    summation = None if is_exact else Summation.of(working.roundoff, recipe.k)
    signed_code = Indexes(book.signs, -2), Indexes(book.codes)
    estimate = _sum_of_inputs(xp, tuple(sums), signed_code, summation, specials=recipe.specials)
    cast = Cast(fmt, may_truncate=may_truncate, saturate=fmt.kind == "f8")
    return panel.view_of_vector(allow(xp, estimate, cast, (1, book.signs * book.codes)))


def _only_element(content: T) -> GatherView[T]:
    return GatherView(ORIGIN, (1, 1, 1), None, None, content)


def _swizzled_view(panel: AxisPanel, scales: Array) -> GatherView[Table]:
    """A panel's rows start at a whole tile, so their scales lie together in memory."""
    book, blocks = panel.book, scales.shape[1]
    height, width = padded_shape(book.scaling.swizzle, panel.length, blocks)
    batch_step = panel.length if len(panel.codes) > 1 else 0
    bits = _swizzled_scales(
        book.xp,
        Indexes(panel.batches, -2),
        Indexes(height * width),
        (Lookup(panel.codes), batch_step, panel.length, book.codes),
        (Lookup(scales), blocks, width),
        swizzle=book.scaling.swizzle,
        fmt=book.scaling.format,
    )
    return GatherView(
        (0, panel.batch, panel.start * width), (1, panel.batches, height * width), None, None, Table(bits)
    )


def _meetings(xp: Arrays, rows: Array, columns: Array, shape: tuple[int, int]) -> Array:
    """A table of pairs of signed codes, which is above zero where some batch has both."""
    if min(len(rows), len(columns)) == 1:
        rows, columns = rows.reshape(1, -1), columns.reshape(1, -1)

    def counts(codes: Array, size: int) -> Array:
        in_batch = codes + xp.arange(0, len(codes))[:, None] * size
        return xp.bincount(in_batch.reshape(-1), None, len(codes) * size).reshape(-1, size)

    parts = (slice(start, start + _BATCHES_AT_ONCE) for start in range(0, len(rows), _BATCHES_AT_ONCE))
    return sum(xp.matmul(counts(rows[part], shape[0]).T, counts(columns[part], shape[1])) for part in parts)


@elementwise
def _swizzled_scales(
    xp: Math,
    batch: Array,
    place: Array,
    index_map: tuple[Lookup, Array, Array, Array],
    table: tuple[Lookup, Array, Array],
    *,
    swizzle: str,
    fmt: Format,
) -> Array:
    (entries, batch_step, rows, codes), (scales, blocks, width) = index_map, table
    row, block = swizzled_position(swizzle, place, width)
    code = xp.to_int(xp.look_up(entries, batch * batch_step + xp.minimum(row, rows - 1))) % codes
    scale = xp.look_up(scales, code * blocks + xp.minimum(block, blocks - 1))
    return xp.encode(xp.where(row < rows, xp.where(block < blocks, scale, _PADDING_SCALE), math.nan), fmt)


@elementwise
def _magnitudes(xp: Math, value: Estimate, meetings: Array) -> Array:
    """The least and the largest that each magnitude may be, and 1 if it may be anything. Zeros where it is unused."""
    size, bound = abs(value.reference), value.bound
    is_open = value.undefined | ~xp.isfinite(size + bound)
    counts = (meetings > 0) & ~is_open
    return [
        xp.where(counts, size - bound, 0.0),
        xp.where(counts, size + bound, 0.0),
        xp.to_float((meetings > 0) & is_open),
    ]


@elementwise
def _between(xp: Math, low: Array, high: Array, is_open: Array) -> Estimate:
    return Estimate(low / 2 + high / 2, high / 2 - low / 2, is_open > 0)


@elementwise
def _summands(xp: Math, value: Estimate, copies: Array, *, out: Format, may_truncate: bool) -> Array:
    """What the copies of one output add to the sums that `_sum_of_outputs` takes."""
    x = xp.where(value.undefined, math.nan, value.reference)
    below, above = (abs(xp.round(end, out) - x) for end in (x - value.bound, x + value.bound))
    error = xp.maximum(xp.maximum(below, above), value.bound)
    if may_truncate:
        error = error + 2 * out.roundoff * abs(x)
    x, error = (xp.where(copies > 0, copies * part, 0.0) for part in (x, error))
    return [x, x * x, abs(x), error * error, error]


@elementwise
def _sum_of_outputs(xp: Math, sums: tuple[Array, ...], summation: Summation, largest: Array) -> Estimate:
    total, squares, magnitude, error_squares, errors = sums
    bound = xp.minimum(4 * xp.sqrt(error_squares), errors) + plain_sum_error(
        xp, summation, total, xp.sqrt(squares), magnitude
    )
    return Estimate(total, bound, ~(magnitude + bound < largest))


@elementwise
def _sum_of_inputs(
    xp: Math,
    sums: tuple[Array, ...],
    signed_code: tuple[Array, Array],
    summation: Summation | None,
    *,
    specials: tuple[Special, ...],
) -> Estimate:
    total, squares, magnitude = sums
    reference = total * sign_of(xp, *signed_code, specials)
    if summation is None:
        return Estimate(reference, 0.0 * xp.finite_or_zero(total))
    return Estimate(
        reference, plain_sum_error(xp, summation, total, xp.minimum(xp.sqrt(squares), magnitude), magnitude)
    )

"""The calls of a quantiser. Rows of blocks are free, and each row keeps its full length."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from kernelproof.numerics import packing
from kernelproof.numerics.arrays import Array, Arrays, Indexes, Lookup, Math, elementwise
from kernelproof.numerics.formats import U8
from kernelproof.numerics.intervals import Estimate
from kernelproof.ops.quantize import reference, values
from kernelproof.ops.quantize.problem import Quantize
from kernelproof.ops.sample import LeftOut, Sample, Sampling, rearranged, to_bits, usual_samples

_BUDGET = 1 << 18  # Elements of a table, unless the fewest codes have more.
_FEWEST_CODES, _MOST_CODES = 3, 128


class _Rows(NamedTuple):
    """How the table's rows are expanded."""

    extent: values.Extent
    down: int  # Blocks in the table.
    of_values: Array | None
    of_scales: Array | None


class _Tables(NamedTuple):
    x: Array
    faults: Array
    rows: _Rows


def samples(problem: Quantize, xp: Arrays, sampling: Sampling) -> Iterator[Sample | LeftOut]:
    length, codes = _free_axis(problem)
    blocks = 1 if problem.scale == "tensor" else max(min(problem.blocks[0], codes), 1) * problem.blocks[1]
    distributions = []
    for distribution, kinds in values.KINDS.items():
        if distribution != values.POWERS or problem.exponent != "none":
            distributions += [distribution] * math.ceil(kinds / blocks)
    distributions += [values.PLACES] * _calls_for_places(problem, codes)
    if problem.nan == "any":
        yield LeftOut("what becomes of a block with NaN or Inf", "nan=any allows anything")
    build = functools.partial(_build, problem)
    yield from usual_samples(problem, xp, sampling, distributions, build, expanded=[(length, min(length, codes))])


def _calls_for_places(problem: Quantize, most_codes: int) -> int:
    """How many calls it takes until a maximum that skips a part of its block has missed a peak."""
    height, width = problem.block
    whole_blocks = min(problem.rows // height, most_codes) * (problem.cols // width)
    return math.ceil(min(values.PLACES_TRIED, height * width) / whole_blocks) if whole_blocks else 0


def _free_axis(problem: Quantize) -> tuple[int, int]:
    """How many whole rows of blocks there are, and the most codes for them. Under one scale, single rows are free."""
    height = 1 if problem.scale == "tensor" else problem.block[0]
    return problem.rows // height, min(max(_BUDGET // (height * problem.cols), _FEWEST_CODES), _MOST_CODES)


def _build(problem: Quantize, sample: Sample) -> None:
    if not problem.rows:
        return
    xp, rows = sample.xp, _draw_rows(problem, sample)
    x = values.draw(problem, sample, rows.extent, rows.down)
    largest, faults = reference.largest_and_faults(xp, x)
    scales = reference.true_scales(problem, xp, largest)
    if problem.is_packed:
        x = reference.without_negative_zeros(xp, x, scales, out=problem.out)
    sample.input("x", _as_matrix(rows.extent, x), row=rows.of_values)

    shape = (1,) if problem.scale == "tensor" else (rows.down, rows.extent.across)
    due = reference.scales_due(problem, xp, scales, largest, faults)
    sample.expect("scale", rearranged(due, lambda table: table.reshape(shape)), row=rows.of_scales)
    tables = _Tables(x, faults, rows)
    _expect_values(problem, sample, tables, scales)
    sample.follow_outputs = functools.partial(_follow_scales, problem, tables)


def _follow_scales(problem: Quantize, tables: _Tables, sample: Sample, read: Callable[[str], Array]) -> None:
    """Judge the values by the kernel's own scales. The first copy of each code speaks for all."""
    xp, rows, bits = sample.xp, tables.rows, read("scale")
    if rows.of_scales is not None:
        bits = xp.take(bits, xp.maximum(xp.first_places(rows.of_scales, rows.down), 0), 0)
    scales = reference.decoded_scales(xp, bits, is_mx=problem.is_mx)
    _expect_values(problem, sample, tables, scales.reshape(tables.faults.shape))


def _expect_values(problem: Quantize, sample: Sample, tables: _Tables, scales: Array) -> None:
    xp, rows = sample.xp, tables.rows
    due = reference.values_due(problem, xp, tables.x, scales, tables.faults)
    due = rearranged(due, functools.partial(_as_matrix, rows.extent))
    if problem.is_packed:
        packed = packing.pack(xp, to_bits(xp, due.reference, fmt=problem.out), problem.out)
        # No byte holds values of two blocks, so a byte is free if its first value is.
        first_values = xp.arange(0, packed.shape[1]) * 8 // problem.out.bits
        due = _bytes_due(xp, packed, xp.take(due.undefined, first_values, 1))
    sample.expect("out", due, row=rows.of_values)


def _draw_rows(problem: Quantize, sample: Sample) -> _Rows:
    xp, (height, width), (length, most_codes) = sample.xp, problem.block, _free_axis(problem)
    across = problem.blocks[1]
    if sample.sampling.full or length <= most_codes:
        return _Rows(
            values.Extent(height, width, problem.rows, problem.cols, across, -1), problem.blocks[0], None, None
        )
    index_map, codes = sample.index_map("row", length, most_codes)
    if problem.scale == "tensor":  # The peak must occur once, so its row has a code of its own.
        place = values.row_of_only_peak(sample, length)
        of_values = _with_own_code(xp, index_map, Indexes(length), place, codes)
        return _Rows(values.Extent(codes + 1, width, codes + 1, problem.cols, 1, codes), 1, of_values, None)
    rest = problem.rows % height  # A partial row of blocks has a code of its own.
    if rest:
        index_map = xp.concat([index_map, xp.narrow(xp.arange(codes, codes + 1), 4)], 0)
    of_values = index_map if height == 1 else _row_codes(xp, Lookup(index_map), Indexes(problem.rows), height)
    extent = values.Extent(height, width, codes * height + rest, problem.cols, across, -1)
    return _Rows(extent, codes + bool(rest), of_values, index_map)


def _as_matrix(extent: values.Extent, table: Array) -> Array:
    return table.reshape(-1, extent.across * extent.width)[: extent.rows, : extent.cols]


@elementwise
def _with_own_code(xp: Math, code: Array, row: Array, place: Array, own: Array) -> Array:
    return xp.narrow(xp.where(row == place, own, xp.to_int(code)), 4)


@elementwise
def _row_codes(xp: Math, blocks: Lookup, row: Array, height: Array) -> Array:
    return xp.narrow(xp.to_int(xp.look_up(blocks, row // height)) * height + row % height, 4)


@elementwise
def _bytes_due(xp: Math, byte: Array, is_free: Array) -> Estimate:
    value = xp.to_float(xp.to_int(byte) & int(U8.largest))
    return Estimate(value, 0.0 * value, is_free)

"""Draw the input of a quantiser. Each block has a *peak*, which sets its scale, and other values below that.

A table is [block down, row in it, block across, column in it], and holds zeros beyond the matrix. Blocks take turns
with the places of the peak, and with the kinds of block where a call has several.
"""

import itertools
import math
from typing import NamedTuple

from kernelproof.numerics import random
from kernelproof.numerics.arrays import Array, Indexes, Math, elementwise
from kernelproof.numerics.formats import F16, Format
from kernelproof.numerics.rounding import exponent_of, power_of_two
from kernelproof.ops.base import Pass
from kernelproof.ops.quantize.problem import Quantize
from kernelproof.ops.sample import Sample

TIES, POWERS, UNEVEN = "ties", "exact powers of two, and their neighbours", "zero blocks and outliers"
NAN, INF = "NaN", "Inf"
PLACES = "largest values all over their blocks"
PLACES_TRIED = 32  # At least, over the calls of that distribution. One call can try only one place in each block.
# How many kinds of block each call has.
KINDS = {TIES: 1, POWERS: 7, UNEVEN: 2, NAN: 2, INF: 2}

_BELOW_PEAK = 0.98  # No other value is rounded to the peak's size, so a maximum that misses the peak shows.
_GOLDEN = 0.6180339887
_LEAST_EXPONENT = -6  # Of a peak. Libraries put a floor under f32 scales, and vLLM's is that of a peak of 2^-9.
_LEAST_MX_EXPONENT = -80  # The smallest values of such a block are still normal in f32.
_MOST_EXPONENT, _MOST_F16_EXPONENT, _MOST_USUAL_EXPONENT = 120, 14, 6


class Extent(NamedTuple):
    """The part of the table that stands for the matrix."""

    height: Array
    width: Array
    rows: Array
    cols: Array
    across: Array  # Blocks.
    peak_row: Array  # In a block. With -1, each block chooses its own.


class _Walk(NamedTuple):
    """Takes the peaks of whole blocks through their rows and columns in even steps, where `is_on` says so."""

    is_on: Array
    first_turn: Array
    whole_across: Array  # Blocks.
    row_step: Array
    column_step: Array


class _Data(NamedTuple):
    """The kind of data, as flags, so that one compiled kernel serves all calls."""

    is_exact: Array
    has_ties: Array
    has_powers: Array
    is_uneven: Array
    non_finite: Array  # NaN, Inf, or else zero.
    number: Array  # Of the call.
    first_turn: Array
    least_exponent: Array
    exponents: Array


def draw(problem: Quantize, sample: Sample, extent: Extent, down: int) -> Array:
    """A table with so many blocks down."""
    call, is_f16 = sample.call, problem.dtype is F16
    least, most = _LEAST_EXPONENT, _MOST_USUAL_EXPONENT
    if call.distribution in (POWERS, UNEVEN):
        least = _LEAST_MX_EXPONENT if problem.is_mx and not is_f16 else least
        most = _MOST_F16_EXPONENT if is_f16 else _MOST_EXPONENT
    data = _Data(
        is_exact=call.kind is Pass.EXACT or call.distribution == PLACES,
        has_ties=call.distribution == TIES,
        has_powers=call.distribution == POWERS,
        is_uneven=call.distribution == UNEVEN,
        non_finite={NAN: math.nan, INF: math.inf}.get(call.distribution, 0.0),
        number=call.number,
        first_turn=call.number * down * extent.across,
        least_exponent=least,
        exponents=most - least + 1,
    )
    places = Indexes(down, -4), Indexes(extent.height, -3), Indexes(extent.across, -2), Indexes(extent.width)
    keys = sample.next_key(), sample.next_key()
    whole_across = extent.cols // extent.width
    first_turn = _first_turn_of_walk(sample, extent.rows // extent.height * whole_across)
    steps = _even_step(extent.height), _even_step(extent.width)
    walk = _Walk(call.distribution == PLACES, first_turn, whole_across, *steps)
    return _values(sample.xp, keys, places, extent, data, walk, fmt=problem.dtype, out=problem.out)


def row_of_only_peak(sample: Sample, rows: int) -> int:
    """Choose the row of the peak, where one scale serves all of a matrix that is expanded from fewer rows."""
    if sample.call.distribution == PLACES:
        return _first_turn_of_walk(sample, 1) * _even_step(rows) % rows
    return (rows - 1, 0, sample.next_key() % rows)[sample.call.number % 3]


def _first_turn_of_walk(sample: Sample, whole_blocks: int) -> int:
    """Each call goes on where the one before it has stopped, and each seed starts elsewhere."""
    return random.random_key(sample.sampling.seed, "walk") % 2**24 + sample.call.number * whole_blocks


def _even_step(length: int) -> int:
    """A step whose multiples spread evenly over an axis, and reach every index. It is odd, to reach every lane."""
    return next(step for step in itertools.count(round(_GOLDEN * length)) if math.gcd(step, 2 * length) == 1)


@elementwise
def _values(
    xp: Math,
    keys: tuple[Array, Array],
    places: tuple[Array, ...],
    extent: Extent,
    data: _Data,
    walk: _Walk,
    *,
    fmt: Format,
    out: Format,
) -> Array:
    down, inner_row, across, inner_column = places
    row, column = down * extent.height + inner_row, across * extent.width + inner_column
    block = down * extent.across + across
    turn, block_bits = data.first_turn + block, random.random_bits(xp, keys[0], block)
    bits = random.random_grid(xp, keys[1], row, column)

    height = xp.minimum(extent.height, extent.rows - down * extent.height)
    width = xp.minimum(extent.width, extent.cols - across * extent.width)
    placing = data.number + down + across
    row_bits = random.more_bits(xp, block_bits)
    column_bits = random.more_bits(xp, row_bits)
    steps = walk.first_turn + down * walk.whole_across + across
    peak_row = xp.where(walk.is_on, steps * walk.row_step % height, _place(xp, placing, row_bits, height))
    peak_column = xp.where(walk.is_on, steps * walk.column_step % width, _place(xp, placing, column_bits, width))
    is_peak = (inner_row == xp.where(extent.peak_row < 0, peak_row, extent.peak_row)) & (inner_column == peak_column)

    # Values are in units of the scale that a peak of the output's largest value has.
    peak_bits = random.more_bits(xp, column_bits)
    peak = _peak(xp, turn, peak_bits, data, fmt, out)
    value = xp.where(is_peak, xp.where((peak_bits & 1) == 0, peak, -peak), _below(xp, bits, peak, data, fmt, out))
    top = math.frexp(out.largest)[1] - 1
    value = value * power_of_two(xp, data.least_exponent + random.below(block_bits, data.exponents) - top)

    is_chosen = turn % 2 == 0
    value = xp.where(data.is_uneven & is_chosen, 0.0, value)
    non_finite = xp.where((peak_bits & 1) == 0, data.non_finite, -data.non_finite)
    value = xp.where((data.non_finite != 0) & is_chosen & is_peak, non_finite, value)
    return xp.where((row < extent.rows) & (column < extent.cols), xp.round(value, fmt), 0.0)


def _place(xp: Math, turn: Array, bits: Array, length: Array) -> Array:
    """The last index, the first, or any."""
    return xp.where(turn % 3 == 0, length - 1, xp.where(turn % 3 == 1, 0, random.below(bits, length)))


def _peak(xp: Math, turn: Array, bits: Array, data: _Data, fmt: Format, out: Format) -> Array:
    """An exponent changes at a power of two if it is rounded down, and at the largest value if it is rounded up."""
    power, kind = 2.0 ** (math.frexp(out.largest)[1] - 1), turn % KINDS[POWERS]
    step = 2 * fmt.roundoff * power
    edge = xp.where(kind % 2 == 0, power, out.largest)
    below = edge - xp.where(kind % 2 == 0, step / 2, step)
    near_an_edge = xp.where((kind < 2) | (kind == 6), edge, xp.where(kind < 4, below, edge + step))
    usual = xp.where(data.is_exact | data.has_ties, out.largest, power * (1 + random.uniform(xp, bits)))
    return xp.where(data.has_powers, near_an_edge, usual)


def _below(xp: Math, bits: Array, peak: Array, data: _Data, fmt: Format, out: Format) -> Array:
    """The other values of a block. Half of those that are not normal are spread over all the output's binades."""
    further = random.more_bits(xp, bits)
    binades = round(math.log2(out.largest / out.smallest)) + 2
    lowering = xp.where((further & 1) == 0, random.below(further, binades), 0)
    size = _BELOW_PEAK * peak * random.uniform(xp, bits) * power_of_two(xp, -lowering)

    held = xp.round(size, out)
    spacing = 1.0
    if not out.is_integer:
        spacing = power_of_two(xp, exponent_of(xp, xp.maximum(held, out.smallest_normal)) + (1 - out.precision))
    tie = held + xp.where(held < out.largest, 0.5, -0.5) * spacing
    # In the exact pass, a lost peak changes even an exponent.
    size = xp.where(data.is_exact, xp.round(0.4 * size, out), xp.where(data.has_ties, tie, size))
    size = xp.where(data.is_uneven, size * 2.0**-6, size)

    normal = xp.clip(random.bell_curve(xp, bits, fmt) / 3, -_BELOW_PEAK, _BELOW_PEAK) * peak
    is_shaped = data.is_exact | data.has_ties | data.has_powers | data.is_uneven
    return xp.where(is_shaped, xp.where((further & 2) == 0, size, -size), normal)

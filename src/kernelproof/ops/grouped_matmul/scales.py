"""Draw the scales of a grouped FP8 matmul, and apply them to the tables of A and B."""

import numpy as np

from kernelproof.numerics import random
from kernelproof.numerics.arrays import Array, Indexes, Math, elementwise
from kernelproof.numerics.formats import F32
from kernelproof.numerics.index_maps import identity_map
from kernelproof.numerics.rounding import power_of_two
from kernelproof.ops.base import Pass
from kernelproof.ops.grouped_matmul.problem import BLOCK, BLOCK_MODES, GroupedMatmul
from kernelproof.ops.sample import Coded, Sample

# With 128x128, a tile of columns takes all its codes from one class, and the codes of a class share their scales.
_CLASSES = 4


def column_axes(problem: GroupedMatmul, most_codes: int) -> list[tuple[int, int]]:
    """The length and the number of codes of each map that goes into that of the columns."""
    if problem.scale_b != "128x128":
        return [(problem.n, most_codes)]
    return [(problem.n, most_codes // _CLASSES), (-(-problem.n // BLOCK), _CLASSES)]


def map_columns(problem: GroupedMatmul, sample: Sample, most_codes: int) -> Coded:
    if problem.scale_b != "128x128":
        return sample.index_map("n", problem.n, most_codes)
    xp = sample.xp
    if sample.sampling.full or problem.n <= most_codes:
        return Coded(identity_map(xp, problem.n), problem.n)
    columns, tiles = column_axes(problem, most_codes)
    inner, classes = sample.index_map("n", *columns), sample.index_map("tile", *tiles)
    of_column = xp.take(classes.map, xp.arange(0, problem.n) // BLOCK, 0)
    return Coded(of_column * inner.codes + inner.map, classes.codes * inner.codes)


def applied_along_m(
    problem: GroupedMatmul, sample: Sample, tables: tuple[Array, Array], rows: Coded, columns: Coded, groups: Coded
) -> tuple[Array, Array]:
    """Set the scales, and multiply A [code, term] and B [group, code, term] by them."""
    xp, (a, b) = sample.xp, tables

    def for_each_term(scales: Array, mode: str) -> Array:
        return xp.take(scales, xp.arange(0, problem.k) // BLOCK, scales.ndim - 1) if mode in BLOCK_MODES else scales

    def blocks(mode: str) -> int:
        return -(-problem.k // BLOCK) if mode in BLOCK_MODES else 1

    if (mode := problem.scale) != "none":
        scales = _draw(sample, 1, 1 if mode == "tensor" else rows.codes, blocks(mode))[0]
        sample.input("scale_a", scales, m=None if mode == "tensor" else rows.map)
        a = a * for_each_term(scales, mode)
    if (mode := problem.scale_b) == "128x128":
        # Either each column has its own code, or there are a few classes.
        width = BLOCK if columns.codes == problem.n else columns.codes // min(_CLASSES, -(-problem.n // BLOCK))
        scales = _draw(sample, groups.codes, -(-columns.codes // width), blocks(mode))
        sample.input("scale_b", scales.swapaxes(1, 2), group=groups.map, n=xp.contiguous(columns.map[::BLOCK] // width))
        b = b * for_each_term(xp.take(scales, xp.arange(0, columns.codes) // width, 1), mode)
    elif mode != "none":
        scales = _draw(sample, groups.codes, 1 if mode == "tensor" else columns.codes, blocks(mode))
        sample.input("scale_b", scales.swapaxes(1, 2), group=groups.map, n=None if mode == "tensor" else columns.map)
        b = b * for_each_term(scales, mode)
    return a, b


def applied_along_k(
    problem: GroupedMatmul, sample: Sample, tables: tuple[Array, Array], rows: Coded, columns: Coded
) -> tuple[Array, Array]:
    """Set the scales, and multiply A and B, each [code, term], by those of each term's group."""
    xp, (a, b), count = sample.xp, tables, len(problem.groups)

    def for_each_term(scales: Array) -> Array:
        return xp.take(scales[..., 0], xp.asarray(np.arange(count).repeat(problem.groups)), 0).T

    if (mode := problem.scale) != "none":
        scales = _draw(sample, count, 1 if mode == "tensor" else rows.codes, 1)
        sample.input("scale_a", scales, m=None if mode == "tensor" else rows.map)
        a = a * for_each_term(scales)
    if (mode := problem.scale_b) != "none":
        scales = _draw(sample, count, 1 if mode == "tensor" else columns.codes, 1)
        sample.input("scale_b", scales.swapaxes(1, 2), n=None if mode == "tensor" else columns.map)
        b = b * for_each_term(scales)
    return a, b


def _draw(sample: Sample, groups: int, codes: int, blocks: int) -> Array:
    """A table [group, code, block]. In the exact pass it holds 1, 2 and 4, so that the terms stay whole."""
    place, is_whole = (Indexes(groups * codes, -2), Indexes(blocks)), sample.call.kind is Pass.EXACT
    return _scales(sample.xp, sample.next_key(), *place, is_whole=is_whole).reshape(groups, codes, blocks)


@elementwise
def _scales(xp: Math, key: Array, code: Array, block: Array, *, is_whole: bool) -> Array:
    bits = random.random_grid(xp, key, code, block)
    power = power_of_two(xp, random.below(bits, 3))
    return power if is_whole else xp.round(power / 4 * (1 + random.uniform(xp, random.more_bits(xp, bits))), F32)

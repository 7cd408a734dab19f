"""The data of a grouped matmul's calls."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kernelproof.numerics import random
from kernelproof.numerics.arrays import Array, Arrays, Indexes, Math, elementwise
from kernelproof.numerics.dot_products import Terms, estimate_dot_products, moments
from kernelproof.numerics.formats import F16, Format
from kernelproof.numerics.intervals import Estimate
from kernelproof.ops.base import Pass
from kernelproof.ops.cancelling import first_of_pair, pairs_needed
from kernelproof.ops.extreme import extreme_samples, huge_and_tiny
from kernelproof.ops.grouped_matmul import scales
from kernelproof.ops.grouped_matmul.problem import GroupedMatmul
from kernelproof.ops.sample import NO_SPECIAL_VALUES, LeftOut, Sample, Sampling, rearranged, usual_samples

NAN, INF, LARGE = "NaN", "Inf", "large values"
_CODES, _GROUP_CODES = 64, 8
_NOWHERE = -1
_moments = elementwise(moments)


class _Pairing(NamedTuple):
    """Where each term's sum starts, and how many pairs cancel in that sum."""

    start: Array = 0
    pairs: Array = 0


class _Features(NamedTuple):
    """What sets the codes of one side apart from plain random ones."""

    scale: Array
    sign_of_repeats: Array
    special_at: Array = _NOWHERE  # A term of the first code.
    special: Array = math.nan


def samples(problem: GroupedMatmul, xp: Arrays, sampling: Sampling) -> Iterator[Sample | LeftOut]:
    if not (problem.m and problem.k):
        yield LeftOut(NO_SPECIAL_VALUES, "A is empty")
    is_fp8 = problem.arithmetic.is_fp8
    distributions = [NAN, INF] if problem.dtype.has_inf else [NAN]
    if problem.out is not F16 or not (is_fp8 or problem.dtype is F16):
        distributions.append(LARGE)
    expanded = [(problem.m, _CODES), *scales.column_axes(problem, _CODES)]
    if problem.group_axis == "m":
        expanded.append((len(problem.groups), _GROUP_CODES))
    build = functools.partial(_build, problem)
    yield from usual_samples(problem, xp, sampling, distributions, build, expanded=expanded)
    if is_fp8:
        if problem.has_extreme_values:
            yield LeftOut("extreme values", "they need inputs of 16 bits or more")
        return
    calls = (huge_and_tiny(huge, problem.dtype, [tiny], problem.dtype) for huge, tiny in ("ab", "ba"))
    yield from extreme_samples(problem, xp, sampling, calls, build)


def _build(problem: GroupedMatmul, sample: Sample) -> None:
    xp, ends = sample.xp, list(itertools.accumulate(problem.groups))
    rows, columns = sample.index_map("m", problem.m, _CODES), scales.map_columns(problem, sample, _CODES)
    pairing, (a_features, b_features) = _pairing(problem, sample), _features(problem, sample)
    a = _draw(problem, sample, problem.dtype, rows.codes, pairing, a_features)
    sample.input("offsets", xp.asarray(np.array(ends, np.float64)))
    sample.input("a", a, m=rows.map)

    def products(left: Array, right: Array) -> Estimate:
        """Each side is 3 × ... × codes × terms."""
        terms, is_whole = Terms(*xp.matmul(left, right.swapaxes(-1, -2))), sample.call.kind is Pass.EXACT
        return estimate_dot_products(
            xp, terms, left.shape[-1], problem.arithmetic, sample.sampling.units, whole_numbers=is_whole
        )

    if problem.group_axis == "k":
        b = _draw(problem, sample, problem.dtype_b, columns.codes, pairing, b_features)
        sample.input("b", b.T, n=columns.map)
        a, b = scales.applied_along_k(problem, sample, (a, b), rows, columns)
        left, right = _moments(xp, a), _moments(xp, b)
        parts = [products(left[..., part], right[..., part]) for part in map(slice, [0, *ends], ends)]
        sample.expect("out", Estimate(*map(xp.stack, zip(*parts, strict=True))), m=rows.map, n=columns.map)
        return
    groups = sample.index_map("group", len(problem.groups), _GROUP_CODES)
    b = _draw(problem, sample, problem.dtype_b, groups.codes * columns.codes, pairing, b_features)
    b = b.reshape(groups.codes, columns.codes, problem.k)
    sample.input("b", b.swapaxes(1, 2), group=groups.map, n=columns.map)
    a, b = scales.applied_along_m(problem, sample, (a, b), rows, columns, groups)
    solved = products(_moments(xp, a[None]), _moments(xp, b))
    group_of_row = xp.asarray(np.arange(len(ends), dtype=np.int32).repeat(problem.groups))
    by_row = xp.take(groups.map, group_of_row, 0) * rows.codes + rows.map
    stacked = rearranged(solved, lambda table: table.reshape(groups.codes * rows.codes, columns.codes))
    sample.expect("out", stacked, m=by_row, n=columns.map)


def _pairing(problem: GroupedMatmul, sample: Sample) -> _Pairing:
    if sample.call.kind is not Pass.EXACT or problem.has_block_scales:
        return _Pairing()
    if problem.group_axis == "m":
        return _Pairing(0, pairs_needed(problem.k, problem.out))
    starts = [0, *itertools.accumulate(problem.groups[:-1])]
    pairs = [pairs_needed(length, problem.out) for length in problem.groups]
    if not any(pairs):
        return _Pairing()
    return _Pairing(*(sample.xp.asarray(np.repeat(each, problem.groups)) for each in (starts, pairs)))


def _features(problem: GroupedMatmul, sample: Sample) -> tuple[_Features, _Features]:
    """The features of A and of B."""
    distribution, exponents = sample.call.distribution, (0, 0)
    if distribution == LARGE and problem.arithmetic.is_fp8:  # Up to 224, which every FP8 type holds.
        exponents = (5, 5)
    elif distribution == LARGE:  # Whatever has a wider range than f16 leaves that of f16.
        exponents = (10, 10) if problem.dtype is F16 else (24, -24) if problem.out is F16 else (20, 20)
    of_a, of_b = _Features(2.0 ** exponents[0], 1.0), _Features(2.0 ** exponents[1], -1.0)
    if distribution in (NAN, INF) and problem.k:
        inf = -math.inf if sample.next_key() % 2 else math.inf
        of_a = of_a._replace(special_at=sample.next_key() % problem.k, special=inf if distribution == INF else math.nan)
    return of_a, of_b


def _draw(
    problem: GroupedMatmul, sample: Sample, fmt: Format, codes: int, pairing: _Pairing, features: _Features
) -> Array:
    """A table [code, term], with values like those of `Sample.draw`."""
    indexes, amplitude = (Indexes(codes, -2), Indexes(problem.k)), 2 if sample.call.kind is Pass.EXACT else None
    return _values(sample.xp, sample.next_key(), *indexes, amplitude, pairing, features, fmt=fmt)


@elementwise
def _values(
    xp: Math,
    key: Array,
    code: Array,
    term: Array,
    amplitude: Array | None,
    pairing: _Pairing,
    features: _Features,
    *,
    fmt: Format,
) -> Array:
    source, is_repeat = first_of_pair(xp, term - pairing.start, pairing.pairs)
    value = random.random_value(xp, random.random_grid(xp, key, code, pairing.start + source), amplitude, fmt)
    value = value * (features.scale * xp.where(is_repeat, features.sign_of_repeats, 1.0))
    return xp.where((code == 0) & (term == features.special_at), features.special, value)

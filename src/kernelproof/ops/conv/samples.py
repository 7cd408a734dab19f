"""The calls of a convolution's check. Tables are laid out as `reference.py` says."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from kernelproof.numerics.arrays import Array, Arrays, Indexes, Math, elementwise
from kernelproof.numerics.dot_products import Terms, estimate_dot_products
from kernelproof.numerics.index_maps import nested_map
from kernelproof.numerics.intervals import OR_NAN, Estimate
from kernelproof.ops.base import GRAD, Pass
from kernelproof.ops.cancelling import pairs_needed, signed_for_a_sum
from kernelproof.ops.conv.calls import (
    ALL_AT_ONCE,
    CANCELLING,
    INF,
    NAN,
    PEAKED,
    Exponents,
    extreme_calls,
    special_calls,
)
from kernelproof.ops.conv.geometry import Codes, Geometry, Positions
from kernelproof.ops.conv.problem import Conv
from kernelproof.ops.conv.reference import correlate, slide
from kernelproof.ops.conv.values import Features, draw_moments
from kernelproof.ops.conv.windows import half_periods
from kernelproof.ops.extreme import extreme_samples
from kernelproof.ops.sample import (
    LeftOut,
    Sample,
    Sampling,
    for_both_signs,
    rearranged,
    usual_samples,
    with_negation,
)

_TRANSFORM_ROUNDOFFS = 2**10  # Of Winograd's and Fourier's transforms, as a share of the largest sums nearby.
_FEWEST_DISTINCT = 16  # Two codes that have so many small integers each are never the same.
_NON_FINITE_IMAGES = {NAN: 1, INF: 1, ALL_AT_ONCE: 2}  # How many of the first codes hold a NaN or an Inf.


class _Side(NamedTuple):
    """The maps of x or of the output. None leaves an axis as it is."""

    channels: Array | None
    members: Array | None  # The channels within a group.
    member_codes: int
    positions: Positions


def samples(problem: Conv, xp: Arrays, sampling: Sampling) -> Iterator[Sample | LeftOut]:
    distributions, left_out = special_calls(problem)
    yield from left_out
    codes = Codes.of(problem, full=sampling.full)
    has_long_codes = min(problem.c, problem.k) // problem.groups >= _FEWEST_DISTINCT and not problem.bias
    build = functools.partial(_build, problem, codes)
    yield from usual_samples(
        problem,
        xp,
        sampling,
        distributions,
        build,
        expanded=codes.expanded(problem),
        exact_codes_differ=has_long_codes,
    )
    yield from extreme_samples(problem, xp, sampling, extreme_calls(problem), build)


def _build(problem: Conv, codes: Codes, sample: Sample) -> None:
    if sample.call.distribution == CANCELLING:
        codes = codes.with_even_periods(problem)
    _SmallConv(problem, codes, sample).build()


class _SmallConv:
    """Draws and solves one call."""

    def __init__(self, problem: Conv, codes: Codes, sample: Sample) -> None:
        self._problem, self._codes, self._sample, self._xp = problem, codes, sample, sample.xp
        call = sample.call
        self._is_whole = call.kind is Pass.EXACT or call.distribution == CANCELLING
        self._amplitude = 2 if self._is_whole else None
        geometry = self._geometry = Geometry(
            problem, sample.xp, codes, call.number if call.digit is None else call.digit
        )
        self._images = sample.index_map("image", problem.n, codes.images)
        groups = sample.index_map("group", problem.groups, codes.groups).map if problem.groups > 1 else None

        def side(axis: str, channels: int, member_codes: int, is_wide: bool) -> _Side:
            length = channels // problem.groups
            members = by_channel = sample.index_map(axis, length, member_codes).map if member_codes < length else None
            if groups is not None:
                by_channel = nested_map(self._xp, groups, Indexes(length) if members is None else members, member_codes)
            return _Side(by_channel, members, member_codes, geometry.wide if is_wide else geometry.narrow)

        self._x = side("c", problem.c, codes.x_members, not problem.transposed)
        self._out = side("k", problem.k, codes.out_members, problem.transposed)
        self._wide, self._narrow = (self._out, self._x) if problem.transposed else (self._x, self._out)
        self._exponents = Exponents.of(problem, call.distribution, self._out.positions.squared_copies)
        self._non_finite_images = _NON_FINITE_IMAGES.get(call.distribution, 0)
        self._taps = math.prod(problem.per_axis("filter"))
        # Of the channels that the output, or dx, sums over.
        self._pairs = 0
        if call.kind is Pass.EXACT and (not problem.backward or "x" in problem.differentiated):
            summed = self._out if problem.backward else self._x
            self._pairs = pairs_needed(summed.member_codes, problem.dtype, self._taps)

    def build(self) -> None:
        problem, sample, exponents = self._problem, self._sample, self._exponents
        w = self._draw_filter()
        sample.input("w", self._as_filter(w[0]), **self._filter_maps("w"))
        bias = None
        if problem.bias:
            bias = sample.draw((self._codes.groups, 1, 1, self._out.member_codes), problem.dtype)
            bias = bias * 2.0**exponents.bias if exponents.bias else bias
            sample.input("bias", bias.reshape(-1), k=self._out.channels)
        features = Features(self._amplitude, 2.0**exponents.x)
        x = self._draw_image(self._x, features if problem.backward else self._of_summed_image(features, self._x))
        self._set_image("x", x[0, :, :, :-1], self._images.map, self._x)
        if problem.backward:
            self._build_backward(x, w)
            return
        estimate, positions = self._slide(x, w, to_wide=problem.transposed, bias=bias)
        self._expect_image("out", estimate, self._images.map, self._out._replace(positions=positions))

    def _build_backward(self, x: Array, w: Array) -> None:
        problem, sample, xp, out = self._problem, self._sample, self._xp, self._out
        cancelling = self._is_whole or sample.call.distribution == PEAKED
        signed = signed_for_a_sum(sample, self._images, cancelling=cancelling)
        features = Features(self._amplitude, 2.0**self._exponents.grad, 2.0**self._exponents.peak)
        padded_grad = self._draw_image(out, self._of_summed_image(features, out))
        grad = padded_grad[..., :-1, :]
        self._set_image(GRAD, with_negation(xp, grad[0], 1), signed.entries, out)
        if "x" in problem.differentiated:
            dx, positions = self._slide(padded_grad, w, to_wide=not problem.transposed)
            self._expect_image("dx", for_both_signs(xp, dx, 1), signed.entries, self._x._replace(positions=positions))

        def weights(positions: Positions) -> Array:
            """How each code counts in a sum, and in one of squares. Images have signs, and positions have none."""
            images, copies = xp.bincount(self._images.map, None, self._images.codes), positions.copies
            return xp.stack([signed.net[:, None, None] * copies, images[:, None, None] * copies**2])[:, None]

        if "w" in problem.differentiated:
            wide, narrow = (padded_grad, x[..., :-1, :]) if problem.transposed else (x, grad)
            down = self._geometry.down
            sums = correlate(xp, wide, narrow * weights(down.positions), down.taps)
            dw = self._estimate(sums, *self._summed(down.positions), nearby_axis=1)
            # Kernels differ on a NaN or an Inf that meets padding, so any value will do in its channel.
            meets_non_finite = xp.max(~xp.isfinite(sums[0]), (1, 3 if problem.transposed else 2))
            dw = dw._replace(undefined=dw.undefined | meets_non_finite)
            sample.expect("dw", rearranged(dw, self._as_filter), **self._filter_maps("dw"))
        if "bias" in problem.differentiated:
            dbias = self._estimate(xp.sum(grad * weights(out.positions), (2, 3)), *self._summed(out.positions))
            # The copies of an Inf have both signs, so their sum may be NaN.
            dbias = dbias._replace(bound=xp.where(abs(dbias.reference) == math.inf, OR_NAN, dbias.bound))
            sample.expect("dbias", rearranged(dbias, lambda table: table.reshape(-1)), k=out.channels)

    def _slide(self, image: Array, w: Array, *, to_wide: bool, bias: Array | None = None) -> tuple[Estimate, Positions]:
        way = self._geometry.up if to_wide else self._geometry.down
        w = w.swapaxes(-1, -2) if to_wide else w
        sums = slide(self._xp, image, w, way.taps)
        estimate = self._estimate(sums, w.shape[-3] * w.shape[-2], nearby_axis=2, bias=bias)
        if self._problem.algo == "any" and self._non_finite_images:
            image_code = Indexes(self._images.codes, -3)
            estimate = _with_spreading(self._xp, estimate, image_code, self._non_finite_images)
        return estimate, way.positions

    def _summed(self, positions: Positions) -> tuple[int, float]:
        """The number of terms in a sum over the batch and these positions, and how often each distinct one occurs."""
        count = self._problem.n * positions.count
        return count, max(count / max(self._images.codes * math.prod(positions.lengths), 1), 1.0)

    def _estimate(
        self, sums: Array, count: int, copies: float = 1.0, *, nearby_axis: int | None = None, bias: Array | None = None
    ) -> Estimate:
        problem, xp, is_exact = self._problem, self._xp, self._is_whole
        total, squares = sums[0], sums[1]
        exponent = self._exponents.grad if is_exact else 0
        if exponent:  # The terms must be whole numbers.
            total, squares = total * 2.0**-exponent, squares * 4.0**-exponent
        magnitude = _most_magnitude(xp, squares, float(count), 4.0 * count if is_exact else math.inf)
        terms, units = Terms(total, squares, magnitude, exponent or None), self._sample.sampling.units
        estimate = estimate_dot_products(
            xp, terms, count, problem.arithmetic, units, whole_numbers=is_exact, bias=bias, copies=copies
        )
        if problem.algo == "direct" or max(problem.filter) == 1 or nearby_axis is None:
            return estimate
        transform_error = math.ldexp(_TRANSFORM_ROUNDOFFS * problem.arithmetic.acc.roundoff, exponent)
        return estimate._replace(bound=_widened(xp, estimate.bound, transform_error, xp.max(squares, nearby_axis)))

    def _draw_filter(self) -> Array:
        problem, features = self._problem, Features(self._amplitude, 2.0**self._exponents.w, sign_of_repeats=-1.0)
        sums_over_wide = problem.transposed == bool(problem.backward)
        features = features._replace(**{"row_pairs" if sums_over_wide else "column_pairs": self._pairs})
        shape = (self._codes.groups, self._taps, self._wide.member_codes, self._narrow.member_codes)
        return draw_moments(self._sample, shape, problem.dtype, features, padded=False)

    def _draw_image(self, side: _Side, features: Features) -> Array:
        if self._sample.call.distribution == CANCELLING:  # x repeats after half a period, and the gradient is negated.
            sources, signs = half_periods(self._xp, side.positions.cycles)
            features = features._replace(source_rows=sources, row_signs=signs if side is self._out else None)
        shape = (self._codes.groups, self._images.codes, math.prod(side.positions.lengths), side.member_codes)
        return draw_moments(self._sample, shape, self._problem.dtype, features, padded=True)

    def _of_summed_image(self, features: Features, side: _Side) -> Features:
        """Add what the image gets that the filter slides over: pairs of channels, a NaN and an Inf."""
        sample, distribution = self._sample, self._sample.call.distribution

        def place_in(image: int) -> int:
            elements = math.prod(side.positions.lengths) * side.member_codes
            group, element = divmod(sample.next_key() % (self._codes.groups * elements), elements)
            return (group * self._images.codes + image) * elements + element

        if distribution in (NAN, ALL_AT_ONCE):
            features = features._replace(nan_at=place_in(0))
        if distribution in (INF, ALL_AT_ONCE):
            inf = -math.inf if sample.next_key() % 2 else math.inf
            features = features._replace(inf_at=place_in(self._non_finite_images - 1), inf=inf)
        return features._replace(column_pairs=self._pairs)

    def _set_image(self, name: str, table: Array, images: Array, side: _Side) -> None:
        self._sample.input(name, self._as_image(table, side), **self._image_maps(name, images, side))

    def _expect_image(self, name: str, estimate: Estimate, images: Array, side: _Side) -> None:
        as_image = functools.partial(self._as_image, side=side)
        self._sample.expect(name, rearranged(estimate, as_image), **self._image_maps(name, images, side))

    def _image_maps(self, name: str, images: Array, side: _Side) -> dict[str, Array | None]:
        return dict(zip(self._problem.operands[name].axes, [images, side.channels, *side.positions.maps], strict=True))

    def _filter_maps(self, name: str) -> dict[str, Array | None]:
        narrow_axis, wide_axis, *_ = self._problem.operands[name].axes
        return {narrow_axis: self._narrow.channels, wide_axis: self._wide.members}

    def _as_image(self, table: Array, side: _Side) -> Array:
        """From [group, n, position, channel] to [n, channel, *positions]."""
        groups, images, _, members = table.shape
        return self._xp.permute(table, (1, 0, 3, 2)).reshape(images, groups * members, *side.positions.lengths)

    def _as_filter(self, table: Array) -> Array:
        """From [group, tap, wide, narrow] to [group and narrow, wide, *taps]."""
        groups, _, wide, narrow = table.shape
        return self._xp.permute(table, (0, 3, 2, 1)).reshape(groups * narrow, wide, *self._problem.per_axis("filter"))


@elementwise
def _most_magnitude(xp: Math, squares: Array, count: Array, most: Array) -> Array:
    """A limit on Σ|t|."""
    return xp.minimum(xp.sqrt(count * squares), most)


@elementwise
def _widened(xp: Math, bound: Array, share: Array, nearby_squares: Array) -> Array:
    return bound + share * xp.finite_or_zero(xp.sqrt(nearby_squares))


@elementwise
def _with_spreading(xp: Math, estimate: Estimate, image: Array, non_finite_images: Array) -> Estimate:
    """A transform may turn an Inf into NaN, though not into the other Inf, and spreads a NaN over its image."""
    reference, bound, undefined = estimate
    is_tainted = (image < non_finite_images) & xp.isfinite(reference)
    return Estimate(reference, xp.where(abs(reference) == math.inf, OR_NAN, bound), undefined | is_tainted)

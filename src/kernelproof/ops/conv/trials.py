"""The data of a convolution's calls. Every axis that is not summed over has a few codes, and so do positions."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from kernelproof.numerics.expansion import Codes
from kernelproof.numerics.formats import F16, Floats
from kernelproof.numerics.intervals import Estimate
from kernelproof.ops.base import GRAD, LeftOut, Pass, Sampling
from kernelproof.ops.conv.reference import correlate, slide
from kernelproof.ops.conv.windows import Windows, walk
from kernelproof.ops.matmul.arithmetic import Sums, Units, estimate
from kernelproof.ops.solved import Solved, calls, joined, twice, with_negation
from kernelproof.targets.blas import reference_threads

if TYPE_CHECKING:
    from kernelproof.ops.conv.problem import Conv

_IMAGE_CODES, _GROUP_CODES, _CHANNEL_CODES = 4, 8, 16
_BUDGET = 1 << 16  # Elements of a small image, unless the shortest runs have more.
_RUNS = (5, 61)
_TRANSFORM_ROUNDOFFS = 2**10  # Of Winograd's and Fourier's transforms, as a share of the largest sums nearby.
NAN, LARGE, SUBNORMAL = "NaN", "large values", "subnormal values"


@dataclass(frozen=True, slots=True)
class _Side:
    """The maps of an image."""

    channels: Codes
    members: Codes  # Within a group.
    count: int  # Of member codes.
    positions: list[Codes]

    @property
    def lengths(self) -> list[int]:
        return [int(each.max()) + 1 for each in self.positions]


def trials(problem: "Conv", sampling: Sampling) -> Iterator[Solved]:
    # A transform's own values may pass through f16, so only a direct kernel is taken to the ends of its range.
    ends = problem.dtype is F16 and problem.algo == "direct"
    themes = [NAN] if problem.backward else [NAN, LARGE, *[SUBNORMAL] * ends]
    for trial in calls(problem, problem.operands, sampling, themes):
        with np.errstate(all="ignore"), reference_threads(None if sampling.full else 1):
            _Small(problem, trial).fill()
        yield trial


def left_out(problem: "Conv") -> Iterator[LeftOut]:
    """The kinds of data that `trials` gives to other convolutions of the same type, and not to this one."""
    if problem.backward:
        yield LeftOut(LARGE, "only a forward problem has them")
        if problem.dtype is F16:
            yield LeftOut(SUBNORMAL, "only a forward problem has them")
    elif problem.dtype is F16 and problem.algo != "direct":
        for what in ("overflow", SUBNORMAL):
            yield LeftOut(what, "a transform may lose them; algo=direct has them")


class _Small:
    def __init__(self, problem: "Conv", trial: Solved) -> None:
        self.problem, self.trial = problem, trial
        self.images, self.n = trial.coded(problem.n, _IMAGE_CODES)
        groups, self.g = trial.coded(problem.groups, _GROUP_CODES)
        # The channels of x are summed over on the way forward, and those of the output on the way to dx.
        summed = (not problem.backward, "x" in problem.differentiated)
        counts = [count // problem.groups for count in (problem.c, problem.k)]
        members = [
            trial.coded(count, count if whole else _CHANNEL_CODES) for count, whole in zip(counts, summed, strict=True)
        ]
        room = (_BUDGET / max(self.n * self.g * max(count for _, count in members), 1)) ** (1 / len(problem.spans))
        wide = [
            walk(
                trial.rng,
                span,
                span.wide if trial.sampling.full else min(max(int(room / span.stride), _RUNS[0]), _RUNS[1]),
            )
            for span in problem.spans
        ]
        self.down = [
            Windows.over(codes, span.reads(), each_its_own=trial.sampling.full)
            for codes, span in zip(wide, problem.spans, strict=True)
        ]
        positions = (wide, [each.map for each in self.down])[:: -1 if problem.transposed else 1]
        self.x, self.out = (
            _Side(joined(groups, *pair), *pair, where) for pair, where in zip(members, positions, strict=True)
        )

    def fill(self) -> None:
        problem, trial = self.problem, self.trial
        wide, narrow = (self.out, self.x) if problem.transposed else (self.x, self.out)
        x, w = (
            self._draw(self.x),
            trial.draw((*problem.each("filter"), self.g, wide.count, narrow.count), problem.dtype),
        )
        bias = trial.draw((self.g, *[1] * (1 + len(problem.size)), self.out.count), problem.dtype)
        self.filter_maps = [narrow.channels, wide.members, *[None] * len(problem.size)]
        trial.put("w", self.filter_maps, _as_filter(w))
        trial.put("bias", [self.out.channels], bias.ravel())
        if problem.backward:
            self._backward(x, w)
        else:
            large = 40 if problem.dtype is not F16 else 12 if problem.algo == "direct" else 4
            exponent = {LARGE: large, SUBNORMAL: -18}.get(trial.theme, 0)
            x = problem.dtype.round(np.ldexp(x, exponent)) if exponent else self._with_nan(x)
            value, positions = self._slide(
                np.ldexp(x, -exponent), w, to_wide=problem.transposed, exponent=exponent, bias=bias * problem.bias
            )
            trial.expect("out", [self.images, self.out.channels, *positions], *map(_as_image, _tables(value)))
        trial.put("x", [self.images, self.x.channels, *self.x.positions], _as_image(x))

    def _backward(self, x: Floats, w: Floats) -> None:
        problem, trial = self.problem, self.trial
        signed, signs = trial.signed(self.images, self.n)
        # Copies of a position add up without cancelling, so in f16 the gradient must be small for the sums to fit.
        size = math.sqrt(
            problem.n * math.prod(np.square(np.bincount(each), dtype=np.float64).sum() for each in self.out.positions)
        )
        exponent = -min(max(math.ceil(math.log2(max(size, 1) / 512)), 0), 20) if problem.dtype is F16 else 0
        grad = self._with_nan(problem.dtype.round(np.ldexp(self._draw(self.out), exponent)))
        trial.put(GRAD, [signed, self.out.channels, *self.out.positions], with_negation(_as_image(grad), 0))
        grad = np.ldexp(grad, -exponent)
        if "x" in problem.differentiated:
            value, positions = self._slide(grad, w, to_wide=not problem.transposed, exponent=exponent)
            reference, *others = map(_as_image, _tables(value))
            trial.expect(
                "dx",
                [signed, self.x.channels, *positions],
                with_negation(reference, 0),
                *(twice(each, 0) for each in others),
            )
        by_image = np.bincount(self.images, signs, self.n), np.bincount(self.images, minlength=self.n)
        if "w" in problem.differentiated:
            wide, narrow = (grad, x) if problem.transposed else (x, grad)
            positions, taps = [each.map for each in self.down], [each.taps for each in self.down]
            net, squared = _weights(by_image, positions)
            total, squares = correlate(wide, narrow * net, taps), correlate(wide**2, narrow**2 * squared, taps)
            value = self._estimate(total, squares, exponent, summed=positions, nearby=tuple(range(len(taps))))
            # Kernels differ on a NaN that meets padding, so any value will do in its channel.
            across = (*range(len(taps)), -1 if problem.transposed else -2)
            undefined = value.undefined | np.isnan(total).any(across, keepdims=True)
            trial.expect("dw", self.filter_maps, *map(_as_filter, (value.reference, value.bound, undefined)))
        if "bias" in problem.differentiated:
            net, squared = _weights(by_image, self.out.positions)
            over = tuple(range(1, grad.ndim - 1))
            value = self._estimate(
                (grad * net).sum(over), (grad**2 * squared).sum(over), exponent, summed=self.out.positions
            )
            trial.expect("dbias", [self.out.channels], *(each.ravel() for each in _tables(value)))

    def _slide(
        self, image: Floats, w: Floats, *, to_wide: bool, exponent: int = 0, bias: Floats | None = None
    ) -> tuple[Estimate, list[Codes]]:
        windows = self.down
        if to_wide:
            windows = [
                Windows.over(each.map, span.read_by()) for each, span in zip(windows, self.problem.spans, strict=True)
            ]
            w = w.swapaxes(-1, -2)
        taps, positions = [each.taps for each in windows], tuple(range(2, image.ndim - 1))
        squares = slide(np.square(image, dtype=np.float32), np.square(w, dtype=np.float32), taps).astype(np.float64)
        count = math.prod(w.shape[:-3]) * w.shape[-2]
        value = self._estimate(slide(image, w, taps), squares, exponent, count=count, nearby=positions, bias=bias)
        if self.problem.algo == "any":  # A transform spreads a NaN over its tile, or its image.
            tainted = np.isnan(image).any((*positions, 0, -1), keepdims=True) & ~np.isnan(value.reference)
            value = Estimate(value.reference, value.bound, value.undefined | tainted)
        return value, [each.map for each in windows]

    def _estimate(
        self,
        total: Floats,
        squares: Floats,
        exponent: int,
        *,
        count: int = 0,
        summed: list[Codes] | None = None,
        nearby: tuple[int, ...] = (),
        bias: Floats | None = None,
    ) -> Estimate:
        """Of sums of `count` distinct terms, or over the batch and the `summed` positions."""
        problem, copies, exact = self.problem, 1.0, self.trial.kind is Pass.EXACT
        if summed is not None:
            count = problem.n * math.prod(map(len, summed))
            copies = max(count / max(self.n * math.prod(int(each.max()) + 1 for each in summed), 1), 1)
        norm = np.sqrt(squares)
        magnitude = np.minimum(math.sqrt(count) * norm, 4 * count if exact else np.inf)
        one_sided, exponents = np.maximum(abs(total) - 6 * norm, 0), np.full(total.shape, exponent, np.int32)
        sums = Sums(count, total, norm, magnitude, one_sided, exponents, exact, copies=copies)
        value = estimate(sums, None, problem.arithmetic, Units(self.trial.sampling.matrix_units), bias=bias)
        if problem.algo == "direct" or max(problem.filter) == 1 or not nearby:
            return value
        extra = _TRANSFORM_ROUNDOFFS * problem.arithmetic.acc.roundoff * np.nan_to_num(norm).max(nearby, keepdims=True)
        return Estimate(value.reference, value.bound + np.ldexp(extra, exponent), value.undefined)

    def _draw(self, side: _Side) -> Floats:
        return self.trial.draw((self.g, self.n, *side.lengths, side.count), self.problem.dtype)

    def _with_nan(self, image: Floats) -> Floats:
        if self.trial.theme == NAN and image.size:
            image[tuple(self.trial.rng.integers(image.shape))] = np.nan
        return image


def _weights(by_image: tuple[NDArray[Any], NDArray[Any]], positions: list[Codes]) -> tuple[Floats, Floats]:
    """How each code counts in a sum, and in the sum of squares. Images have signs, and copies of a position do not."""
    counts = functools.reduce(np.multiply.outer, (np.bincount(each).astype(np.float64) for each in positions))
    return np.multiply.outer(by_image[0], counts)[..., None], np.multiply.outer(by_image[1], counts**2)[..., None]


def _tables(value: Estimate) -> tuple[NDArray[Any], ...]:
    return value.reference, value.bound, value.undefined


def _as_image(table: NDArray[Any]) -> NDArray[Any]:
    """From [group, n, *positions, channel] to [n, channel, *positions]."""
    moved = np.moveaxis(table, (0, -1), (1, 2))
    return moved.reshape(moved.shape[0], moved.shape[1] * moved.shape[2], *moved.shape[3:])


def _as_filter(table: NDArray[Any]) -> NDArray[Any]:
    """From [*taps, group, wide, narrow] to [group and narrow, wide, *taps]."""
    moved = np.moveaxis(table, (-3, -1, -2), (0, 1, 2))
    return moved.reshape(-1, *moved.shape[2:])

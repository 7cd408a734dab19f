"""A convolution's periodic maps of positions, and the designs that do not add up windows at all."""

import itertools
import math
import random

import numpy as np
import pytest

from kernelproof import check
from kernelproof.devices.numpy_arrays import HOST
from kernelproof.ops.conv import windows
from kernelproof.ops.conv.windows import Cycle, Span


def random_spans(count):
    rng = random.Random(0)
    while count:
        sizes = rng.randint(1, 60), rng.randint(1, 5), rng.randint(1, 4), rng.randint(0, 9), rng.randint(1, 4)
        span = Span.of(*sizes, 0, transposed=rng.random() < 0.3)
        if min(span.wide, span.narrow) > 0:
            count -= 1
            ends = rng.randint(0, 1)
            yield span, Cycle.of(span.wide, ends, rng.randint(1, 7) * span.stride, ends)


def test_each_position_gets_the_window_of_its_code():
    for span, wide in random_spans(400):
        narrow = wide.down(span)
        pairs = [
            (o, t, o * span.stride + t * span.dilation - span.padding) for o, t in np.ndindex(span.narrow, span.taps)
        ]
        pairs = [(o, t, p) for o, t, p in pairs if 0 <= p < span.wide]
        assert span.meets == bool(pairs)
        for source, target, to_wide in ((wide, narrow, False), (narrow, narrow.up(span), True)):
            source_map, target_map = (windows.position_map(HOST, each) for each in (source, target))
            expected = np.full((target.length, span.taps), source.codes)
            for o, t, p in pairs:
                expected[p if to_wide else o, t] = source_map[o if to_wide else p]
            taps = windows.flat_taps(HOST, [span], [source], [target], to_wide=to_wide)
            assert (taps[target_map] == expected).all(), (span, wide)
            counts = np.bincount(target_map)
            assert (windows.copies(HOST, [target]).ravel() == counts).all()
            assert target.squared_copies == counts @ counts


@pytest.mark.parametrize(("length", "shortest"), [(56, 9), (1031, 5), (10**7, 61)])
def test_no_distance_within_an_axis_is_a_multiple_of_all_its_periods(length, shortest):
    assert math.lcm(*windows.coprime_periods(length, shortest)) >= length


def fourier(x, w):
    size = x.shape[2:]
    product = np.einsum("nchw,kchw->nkhw", np.fft.rfft2(x), np.fft.rfft2(w, size).conj())
    return np.fft.irfft2(product, size)[..., :-2, :-2]


def winograd(x, w):
    """F(2×2, 3×3)."""
    data = np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]], "f4")
    taps = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], "f4")
    back = np.array([[1, 1, 1, 0], [0, 1, -1, -1]], "f4")
    tiles = np.lib.stride_tricks.sliding_window_view(x, (4, 4), (2, 3))[:, :, ::2, ::2]
    out = back @ np.einsum("ncyxij,kcij->nkyxij", data @ tiles @ data.T, taps @ w @ taps.T) @ back.T
    return out.swapaxes(3, 4).reshape(len(x), len(w), x.shape[2] - 2, -1)


@pytest.mark.parametrize("design", [fourier, winograd])
@pytest.mark.parametrize(("images", "dtype"), list(itertools.product([1, 5], ["f32", "bf16"])))
def test_a_transform_passes_unless_the_problem_rules_it_out(design, images, dtype):
    def kernel(x, w):
        return design(x.astype("f4"), w.astype("f4")).astype(x.dtype)

    line = f"conv:n={images},c=8,k=4,size=18x80,filter=3,dtype={dtype}"
    assert check(kernel, line)
    assert check(kernel, f"{line},algo=direct").wrong


@pytest.mark.parametrize("design", [fourier, winograd])
def test_a_transform_passes_on_a_gradient_that_peaks(design):
    def kernel(x, w, grad):
        dx = design(np.pad(grad, [(0, 0), (0, 0), (2, 2), (2, 2)]), w.swapaxes(0, 1)[..., ::-1, ::-1])
        spectra = np.fft.rfft2(x), np.fft.rfft2(grad, x.shape[2:]).conj()
        return dx, np.fft.irfft2(np.einsum("nchw,nkhw->kchw", *spectra), x.shape[2:])[..., :3, :3]

    assert check(kernel, "conv:n=3,c=4,k=4,size=70x80,filter=3,backward=1")

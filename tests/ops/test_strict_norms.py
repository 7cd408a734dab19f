"""Each term of a norm's long sums counts somewhere, and correct designs keep their margin."""

import functools

import numpy as np
import pytest
from support import fails

from kernelproof import check
from kernelproof.ops import parse_problem
from kernelproof.ops.norm import numpy_kernel
from kernelproof.ops.norm.dominant import Segments

STATISTIC = (2, 3)


def miscounting(problem, which, places, times=0):
    """A norm in fp64, one of whose sums takes some of a statistic's elements so many times."""
    shape = problem.shape
    counts = np.ones(shape.per_statistic)
    counts[places] = times
    if problem.fields().get("layout") == "nhwc":
        counts = counts.reshape(-1, shape.channels).T
    counts = counts.reshape(shape.channels, -1)

    def split(array):
        moved = array.swapaxes(0, 1) if shape.batch_in_positions else array
        return moved.astype("f8").reshape(shape.rows, shape.groups, *counts.shape)

    def joined(table, like):
        if shape.batch_in_positions:
            return table.reshape(shape.groups, *shape.positions).swapaxes(0, 1).astype(like.dtype)
        return table.reshape(like.shape).astype(like.dtype)

    def total(name, terms, axes=STATISTIC):
        return (terms * counts if name == which else terms).sum(axes, keepdims=True)

    def kernel(x, eps, weight=None, bias=None, grad=None, **settings):
        w, b = (
            default if each is None else each.astype("f8").reshape(shape.groups, -1, 1)
            for each, default in ((weight, 1), (bias, 0))
        )
        centred = split(x) - problem.centred * total("mean", split(x)) / counts.size
        sigma = np.sqrt(total("variance", centred**2) / counts.size + eps)
        y = centred / sigma
        if grad is None:
            return joined(y * w + b, x)
        g = split(grad)
        dx = g * w - (problem.centred * total("gradient", g * w) + y * total("product", g * w * y)) / counts.size
        sums = {name: total(name, terms, (0, 3)).ravel() for name, terms in (("weight", g * y), ("bias", g))}
        return tuple(
            joined(dx / sigma, x) if name == "x" else sums[name].astype(problem.params.dtype)
            for name in problem.differentiated
        )

    return kernel


LONG_SUMS = [
    ("layer_norm:rows=3,cols=20001,dtype=f32", "mean"),
    ("layer_norm:rows=3,cols=20001,dtype=f16", "variance"),
    ("rms_norm:rows=1,cols=20001,dtype=bf16,weight=0", "variance"),
    ("rms_norm:rows=40,cols=2048,dtype=bf16,partials=bf16", "variance"),
    ("group_norm:n=2,c=6,size=70x71,groups=2,dtype=bf16,layout=nhwc", "variance"),
    ("layer_norm:rows=2,cols=20001,dtype=bf16,backward=x", "gradient"),
    ("layer_norm:rows=2,cols=20001,dtype=f32,backward=x", "mean"),
    ("rms_norm:rows=2,cols=20001,dtype=f16,backward=x", "product"),
    ("batch_norm:n=4,c=2,size=5001,dtype=bf16,backward=weight", "weight"),
    ("batch_norm:n=4,c=2,size=5001,dtype=bf16,training=0,backward=bias", "bias"),
]


@pytest.mark.parametrize(("line", "which"), LONG_SUMS)
@pytest.mark.slow
def test_a_long_sum_that_loses_an_end_or_miscounts_a_chunk_is_caught(line, which):
    problem = parse_problem(line)
    assert check(miscounting(problem, None, 0), problem)
    start = 32 * np.random.default_rng(len(line)).integers(problem.shape.per_statistic // 32)
    for places, times in ((0, 0), (-1, 0), (slice(start, start + 32), 0), (slice(start + 5, start + 37), 2)):
        assert fails(miscounting(problem, which, places, times), problem), (places, times)


@pytest.mark.parametrize("codes", [1, 3, 9, 64])
@pytest.mark.parametrize("cols", [33, 100, 4096, 65537, 3_000_000])
def test_every_element_lies_in_a_segment_that_some_call_has(cols, codes):
    segments = Segments.of(parse_problem(f"layer_norm:rows={codes},cols={cols},dtype=bf16"), codes)
    assert (segments.count_ - 1) * segments.length < cols <= segments.count_ * segments.length
    assert segments.count_ <= segments.calls * codes


def test_a_statistic_too_long_for_the_promise_says_which_loss_shows():
    problem = parse_problem("rms_norm:rows=1,cols=4096,dtype=bf16,partials=bf16")
    verdict = check(numpy_kernel.kernel(problem), problem)
    assert verdict.passed
    assert (
        "left out: data on which any 32 lost terms show (that takes too many calls; a loss of 160 terms" in verdict.note
    )
    assert check(miscounting(problem, "variance", slice(1000, 1160)), problem).wrong


@pytest.mark.parametrize("lost", [0, 54321, -1])
@pytest.mark.slow
def test_a_parameters_gradient_that_loses_one_of_many_rows_is_caught(lost):
    problem = parse_problem("rms_norm:rows=200000,cols=4,dtype=bf16,backward=weight")

    def kernel(x, weight, grad, eps):
        x, grad = (np.delete(each.astype("f8"), lost, 0) for each in (x, grad))
        return (grad * x / np.sqrt((x * x).mean(1, keepdims=True) + eps)).sum(0).astype(weight.dtype)

    assert "in the exact pass" in check(kernel, problem).reason


def in_lanes(x, lanes):
    return x.reshape(*x.shape[:2], -1, lanes)


def two_passes_in_eight_lanes(x):
    def mean(values):
        return in_lanes(values, 8).cumsum(2)[:, :, -1:].sum(3, keepdims=True) / np.float32(x[0, 0].size)

    return mean(x), mean(np.square(x - mean(x)))


def welford(x):
    """Each of 32 lanes keeps a running mean, and then they merge in pairs."""
    values = in_lanes(x, 32)
    mean, squares = np.zeros((2, *values[:, :, :1].shape), x.dtype)
    for count in range(1, values.shape[2] + 1):
        value = values[:, :, count - 1 : count]
        step = value - mean
        mean += step / count
        squares += step * (value - mean)
    while mean.shape[-1] > 1:
        step = mean[..., 1::2] - mean[..., ::2]
        squares = squares[..., ::2] + squares[..., 1::2] + step * step * (count / 2)
        mean, count = mean[..., ::2] + step / 2, 2 * count
    return mean, squares / count


def split_statistics(x):
    """Each part has its own mean and variance."""
    parts = x.reshape(*x.shape[:2], 16, -1)
    means = parts.mean(3, keepdims=True)
    mean = means.mean(2, keepdims=True)
    return mean, (parts.var(3, keepdims=True) + np.square(means - mean)).mean(2, keepdims=True)


@pytest.mark.parametrize("statistics", [two_passes_in_eight_lanes, welford, split_statistics])
@pytest.mark.parametrize(
    "line",
    [
        "layer_norm:rows=3,cols=8192",
        "group_norm:n=2,c=8,size=32x32,groups=2,backward=x",
        "batch_norm:n=4,c=3,size=512,running=1",
    ],
)
def test_correct_designs_pass_with_four_times_the_error_of_their_statistics(line, statistics):
    def exaggerated(x):
        exact = numpy_kernel.two_passes(x.astype("f8"))
        return tuple(
            np.where(np.isfinite(right), right + 4 * (found - right), found).astype(x.dtype)
            for found, right in zip(statistics(x), exact, strict=True)
        )

    problem = parse_problem(line)
    assert check(numpy_kernel.kernel(problem, exaggerated), problem)


@pytest.mark.parametrize("beside", [0.0, np.nan])
def test_an_rms_norm_may_give_zero_or_nan_beside_an_inf(beside):
    problem = parse_problem("rms_norm:rows=5,cols=40")

    @functools.wraps(right := numpy_kernel.kernel(problem))
    def kernel(x, **keywords):
        return np.where(np.isinf(x).any(1, keepdims=True) & np.isfinite(x), beside, right(x, **keywords))

    assert check(kernel, problem)


def test_a_biass_gradient_may_be_a_mean_multiplied_back():
    def kernel(x, weight, bias, grad, eps):
        return (grad * np.float32(1 / len(grad))).sum(0) * np.float32(len(grad))

    line = "layer_norm:rows=60,cols=24,backward=bias"
    assert check(kernel, line)
    assert "exact pass" in check(lambda x, weight, bias, grad, eps: grad[1:].sum(0), line).reason


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "caught_in"),
    [
        ("rows=3,cols=262144,dtype=f64", "exact pass"),
        ("rows=64,cols=5120", "exact pass"),
        ("rows=16,cols=60001", "dominant elements"),
    ],
)
def test_a_long_sum_may_add_one_term_at_a_time_but_not_lose_one(keys, caught_in):
    def kernel(x, eps, lost=0):
        deviations = x - np.cumsum(x, 1)[:, -1:] / x.shape[1]
        return deviations / np.sqrt(np.cumsum(deviations[:, lost:] ** 2, 1)[:, -1:] / x.shape[1] + eps)

    problem = f"layer_norm:{keys},weight=0"
    assert [seed for seed in range(8) if not check(kernel, problem, seed=seed).passed] == []
    assert caught_in in check(lambda x, eps: kernel(x, eps, lost=1), problem).reason


def test_a_long_f64_sum_may_scale_each_square_before_it_adds_it():
    def kernel(x, eps):
        return x / np.sqrt(np.cumsum(x * x / x.shape[1], 1)[:, -1:] + eps)

    assert check(kernel, "rms_norm:rows=8,cols=12288,dtype=f64,weight=0").passed


@pytest.mark.slow
def test_a_row_that_takes_another_rows_mean_is_caught_although_whole_means_are_few():
    def kernel(x, eps):
        mean, variance = x.mean(1, keepdims=True, dtype="f8"), x.var(1, keepdims=True, dtype="f8")
        mean[28] = mean[55]  # Only the last of the usual calls gives these two rows different codes.
        return ((x - mean) / np.sqrt(variance + eps)).astype(x.dtype)

    assert check(kernel, "layer_norm:rows=81,cols=44000,weight=0", seed=0).wrong


@pytest.mark.parametrize(
    "line", ["group_norm:n=0,c=1536,size=868940x64000,groups=3", "layer_norm:rows=0,cols=10000000000000,weight=0"]
)
def test_an_empty_batch_needs_no_memory_for_its_long_statistics(line):
    assert check(lambda x, **others: np.empty_like(x), line).passed

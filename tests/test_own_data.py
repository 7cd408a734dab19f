import ml_dtypes
import numpy as np
import pytest

from kernelproof import InputError, assert_matmul
from kernelproof.ops.matmul import plain_mutants

K = 4096
RNG = np.random.default_rng(0)
DATA = {
    "normal": lambda shape: RNG.standard_normal(shape),
    "positive": lambda shape: RNG.random(shape),
    "constant": lambda shape: np.full(shape, 0.1),
    "far from zero": lambda shape: 3 + RNG.standard_normal(shape) / 100,
    "heavy tails": lambda shape: RNG.standard_cauchy(shape).clip(-100, 100) / 30,
    "one large, many small": lambda shape: np.where(np.arange(shape[1]) == 0, 30, RNG.random(shape) / 300),
    "sparse": lambda shape: RNG.standard_normal(shape) * (RNG.random(shape) < 0.01),
}
SIGNS = {"as drawn": np.ones(K), "halves": np.repeat([1, -1], K // 2), "alternating": np.tile([1, -1], K // 2)}


def normal(*shape, dtype="f4"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("signs", SIGNS)
@pytest.mark.parametrize("kind", DATA)
def test_any_order_of_sums_passes_on_any_data(kind, signs, dtype):
    a, b = (DATA[kind]((12, K)) * SIGNS[signs]).astype(dtype), DATA[kind]((10, K)).T.astype(dtype)
    wide = a.astype("f4"), b.astype("f4")
    two_lanes = sum(plain_mutants.sequential(wide[0][:, lane::2], wide[1][lane::2]) for lane in (0, 1))
    for d in (plain_mutants.product(*wide), plain_mutants.sequential(*wide), plain_mutants.lanes(*wide), two_lanes):
        try:
            assert_matmul(d, a, b)
        except AssertionError as error:
            if "inconclusive" not in str(error):  # Where everything cancels, the right answer is within rounding of 0.
                raise


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (plain_mutants.tf32, "only 11 bits are correct"),
        (lambda a, b: a[:, :-8] @ b[:-8], "8 terms are missing: k = 1016 to 1023"),
        (lambda a, b: 0 * (a @ b), "the wrong values are zero"),
    ],
)
def test_faults_are_found_and_explained(kernel, cause):
    a, b = normal(600, 1024), normal(1024, 40)
    with pytest.raises(AssertionError, match=cause):
        assert_matmul(kernel(a, b), a, b)


def test_terms_lost_from_positive_data_are_found():
    a, b = (np.random.default_rng(1).random(shape).astype("f2") for shape in ((16, 1152), (1152, 16)))
    with pytest.raises(AssertionError, match="256 values are wrong"):
        assert_matmul(a[:, :-8].astype("f4") @ b[:-8].astype("f4"), a, b)


def test_declared_arithmetic_scalars_and_broadcast_batches():
    a, b, c = normal(2, 3, 20, 64), normal(64, 30), normal(30)
    assert_matmul(0.7 * (a @ b) - 2 * c, a, b, c=c, alpha=0.7, beta=-2)
    assert_matmul(a @ b + c, a, b, c=c)
    assert_matmul(plain_mutants.tf32(a, b), a, b, tf32=True)
    d = a @ b
    d[1, 2, 3, 4] += 0.001
    with pytest.raises(AssertionError, match=r"out\[5, 3, 4\]"):
        assert_matmul(d, a, b)


@pytest.mark.parametrize("scale", [1e-150, 1e150])
def test_the_whole_range_of_f64(scale):
    a, b = normal(8, 50, dtype="f8") * scale, normal(50, 8, dtype="f8") * scale
    assert_matmul(a @ b, a, b)
    with pytest.raises(AssertionError):
        assert_matmul(a @ b * (1 + 1e-11), a, b)


def test_nan_and_inf_must_be_where_the_reference_has_them():
    a, b = normal(8, 50), normal(50, 8)
    a[0, 0], a[1, 1] = np.nan, np.inf
    with np.errstate(all="ignore"):
        d = a @ b
    assert_matmul(d, a, b)
    with pytest.raises(AssertionError, match="16 of 64"):
        assert_matmul(np.nan_to_num(d), a, b)


def test_a_product_that_is_all_nan_is_no_pass():
    with pytest.raises(AssertionError, match="inconclusive"):
        assert_matmul(*np.full((3, 2, 2), np.nan))


def test_integers_and_empty_sums():
    a, b = (RNG.integers(-128, 128, shape, dtype="i1") for shape in ((9, 999), (999, 7)))
    assert_matmul(a.astype("i4") @ b.astype("i4"), a, b)
    with pytest.raises(AssertionError):
        assert_matmul(a.astype("i4") @ b.astype("i4") + 1, a, b)
    assert_matmul(np.zeros((3, 2), "f4"), normal(3, 0), normal(0, 2))


def test_a_bound_that_accepts_zeros_is_no_pass():
    a, b = normal(4, 20000, dtype=ml_dtypes.bfloat16), normal(20000, 4, dtype=ml_dtypes.bfloat16)
    with pytest.raises(AssertionError, match="inconclusive"):
        assert_matmul(np.zeros((4, 4), ml_dtypes.bfloat16), a, b, acc="bf16")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((normal(2, 4), normal(4, 3), normal(2, 3)), "in the order d, a, b"),
        (([[1.0]], normal(1, 1), normal(1, 1)), "d is a list"),
        ((normal(1, 1), normal(1, 1, dtype="c8"), normal(1, 1)), "a has the type complex64"),
        ((normal(1, 1), normal(1, 1, dtype="f2"), normal(1, 1)), "a is f16 and b is f32"),
    ],
)
def test_arguments_that_are_no_matmul(arguments, message):
    with pytest.raises(InputError, match=message):
        assert_matmul(*arguments)


@pytest.mark.torch
def test_tensors():
    import torch

    a, b = (
        torch.from_numpy(normal(33, 500)).bfloat16(),
        torch.nn.Parameter(torch.from_numpy(normal(20, 500)).bfloat16()),
    )
    assert_matmul(a @ b.T, a, b.T)
    with pytest.raises(AssertionError, match="the signs are flipped"):
        assert_matmul(-a @ b.T, a, b.T)

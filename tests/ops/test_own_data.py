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
@pytest.mark.slow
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


def cut(values, bits, rounding=np.rint):
    fraction, exponent = np.frexp(values)
    return np.ldexp(rounding(fraction * 2**bits), exponent - bits).astype("f4")


def truncated(values, dtype):
    rounded = values.astype(dtype)
    return (rounded.view("i2") - (abs(rounded.astype("f4")) > abs(values))).view(dtype)


def operands(kind, dtype="f4", k=K):
    rng = np.random.default_rng(k)
    a, b = rng.standard_normal((2, 32, k)) if kind == "signed" else rng.random((2, 32, k))
    if kind == "badly scaled":
        a, b = a * 10 ** rng.uniform(-1.5, 0, (32, 1)), -b * 10 ** rng.uniform(-1.5, 0, k)
    return a.astype(dtype), b.T.astype(dtype)


@pytest.mark.parametrize(("kind", "k"), [("positive", K), ("signed", K), ("badly scaled", K), ("positive", 4 * K)])
@pytest.mark.parametrize("rounding", [np.rint, np.trunc])
@pytest.mark.slow
def test_inputs_that_are_cut_fail_and_only_tf32_can_be_declared(kind, rounding, k):
    a, b = operands(kind, k=k)
    tf32, bf16 = (cut(a, bits, rounding) @ cut(b, bits, rounding) for bits in (11, 8))
    with pytest.raises(AssertionError, match=r"rounded to TF32 or f16 first.*it passes with tf32=True"):
        assert_matmul(tf32, a, b)
    assert_matmul(tf32, a, b, tf32=True)
    for declared in (False, True):
        with pytest.raises(AssertionError, match=r"(?m)rounded to bf16 first$"):
            assert_matmul(bf16, a, b, tf32=declared)


def test_one_input_that_is_cut_fails_in_a_batch_of_vectors():
    a, b = (each.reshape(32, 1, K) for each in (operands("positive")[0], operands("positive")[1].T))
    with pytest.raises(AssertionError, match="rounded to TF32"):
        assert_matmul(cut(a, 11) @ b.swapaxes(1, 2), a, b.swapaxes(1, 2))


@pytest.mark.parametrize("kind", ["positive", "signed", "badly scaled"])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_cheaper_arithmetic_fails_until_the_argument_that_its_cause_names_is_given(kind, dtype):
    a, b = operands(kind, dtype)
    parts = plain_mutants.in_parts(a, b, K // 8)
    name = "f16" if dtype is np.float16 else "bf16"
    for d, key, value in (
        (truncated(sum(parts), dtype), "rounding", "truncate"),
        (sum(part.astype(dtype).astype("f4") for part in parts).astype(dtype), "partials", name),
    ):
        with pytest.raises(AssertionError, match=f"it passes with {key}='{value}'"):
            assert_matmul(d, a, b)
        assert_matmul(d, a, b, **{key: value})


@pytest.mark.parametrize("kind", ["positive", "badly scaled"])
def test_sums_of_one_sign_that_are_a_little_too_large_fail(kind):
    a, b = operands(kind)
    with pytest.raises(AssertionError, match=r"the results are 0\.020% too large"):
        assert_matmul(a @ b * 1.0002, a, b)
    with pytest.raises(AssertionError, match="too large, which no order"):
        assert_matmul((a @ b).astype("f2").astype("f4") * (1 - 1e-5), a, b)


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, shape: 1 + 1e-5 * rng.random(shape),  # A large sum drops the bits that a cut drops.
        lambda rng, shape: 1.7 + 1e-5 * rng.standard_normal(shape),
        lambda rng, shape: rng.random((shape[0], 1)) + np.zeros(shape),  # All terms of a sum round alike.
        lambda rng, shape: rng.integers(1, 6, shape) / 5 + 0.123,
        lambda rng, shape: np.where(np.arange(shape[1]) < rng.integers(0, K, (shape[0], 1)), rng.random(), 0.5),
        lambda rng, shape: np.linspace(1, 1 + rng.random(shape[0]) / 1000, shape[1]).T,
    ],
)
def test_correct_sums_of_regular_data_are_not_taken_for_a_fault(draw):
    rng = np.random.default_rng(2)
    a = draw(rng, (48, K)).astype("f4")
    for b in (np.ones((K, 4), "f4"), draw(rng, (4, K)).T.astype("f4")):
        for left, right, tf32 in ((a, b, False), (cut(a, 11), cut(b, 11), True)):
            assert_matmul(np.cumsum(left[:, None] * right.T, axis=2)[..., -1], a, b, tf32=tf32)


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

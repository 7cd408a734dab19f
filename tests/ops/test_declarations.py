"""Failures that a declaration would allow are told from wrong results."""

import contextlib
import functools
import json

import numpy as np
import pytest

from kernelproof import assert_matmul, check
from kernelproof.ops import parse_problem
from kernelproof.ops.variant import Variant


def wide(array):
    return array.astype("f4")


def cut(array, bits):
    return (np.ascontiguousarray(array, "f4").view("i4") & -(1 << 24 - bits)).view("f4")


def tf32(a, b):
    return cut(a, 11) @ cut(b, 11)


def flushing(a, b):
    return np.where(abs(a) < 2.0**-126, 0, a) @ np.where(abs(b) < 2.0**-126, 0, b)


def truncating(a, b):
    return cut(wide(a) @ wide(b), 8).astype(a.dtype)


def rounding_early(a, b, c):
    return (wide(a) @ wide(b)).astype(a.dtype) + c


def split(a, b):
    parts = zip(np.array_split(wide(a), 8, 1), np.array_split(wide(b), 8), strict=True)
    return sum(wide((x @ y).astype(a.dtype)) for x, y in parts).astype(a.dtype)


@pytest.mark.parametrize(
    ("kernel", "keys", "declaration"),
    [
        (tf32, "k=99", "tf32"),
        (flushing, "k=99", "subnormals"),
        (truncating, "k=99,dtype=bf16", "rounding"),
        (rounding_early, "k=99,dtype=bf16,beta=1", "partials"),
        (split, "k=999,dtype=f16", "partials"),
        (lambda a, b: cut(a, 8) @ cut(b, 8), "k=99", ""),
        (lambda a, b: np.nan_to_num(tf32(a, b)), "k=99", ""),  # TF32 is its first fault, and not its only one.
    ],
)
def test_a_declaration_is_named_only_if_the_kernel_passes_with_it(kernel, keys, declaration):
    verdict = check(kernel, f"matmul:m=40,n=40,{keys}")
    assert (verdict.passed, verdict.findings.declaration) == (False, declaration), verdict


@pytest.mark.parametrize(
    "line",
    ["matmul:m=1,n=6,k=40", "conv:n=1,c=2,k=2,size=3,filter=1", "rms_norm:rows=1,cols=6", "attention:len=2,dim=4"],
)
def test_a_declaration_leaves_the_data_alone(line):
    """Otherwise a kernel with few outputs could pass the second check by luck, and be given a wrong cause."""

    def first_input_of_each_call(problem):
        right, seen = problem.op.numpy_kernel(problem), []

        @functools.wraps(right)
        def kernel(first, *others, **keywords):
            seen.append(first.tobytes())
            return right(first, *others, **keywords)

        assert check(kernel, problem)
        return seen

    plain = parse_problem(f"{line},dtype=bf16")
    declared = plain.declaring(["rounding"])
    assert declared != plain
    assert first_input_of_each_call(declared) == first_input_of_each_call(plain)


@pytest.mark.parametrize("seed", range(4))
def test_narrow_partial_sums_may_overflow_against_an_infinite_term(seed):
    def in_place_split(a, b, alpha):
        total = np.float16(0)
        with np.errstate(all="ignore"):
            for x, y in zip(np.array_split(wide(a), 29, 1), np.array_split(wide(b), 29), strict=True):
                total = (wide(total) + alpha * (x @ y)).astype("f2")
        return total

    verdict = check(in_place_split, "matmul:m=96,n=96,k=20481,dtype=f16,alpha=60,partials=f16", seed=seed)
    assert verdict, verdict


def test_an_infinite_term_must_give_inf_where_no_partial_sum_overflows():
    def spoiling(a, b, alpha):
        with np.errstate(all="ignore"):
            product = alpha * (wide(a) @ wide(b))
            return np.where(np.isinf(product), np.nan, product).astype("f2")

    assert "Inf turns into NaN" in str(check(spoiling, "matmul:m=96,n=96,k=512,dtype=f16,alpha=37.5,partials=f16"))


@pytest.mark.parametrize("sizes", ["m=1,n=512", "m=64,n=1", "m=4,n=4"])
@pytest.mark.parametrize("spoil", [np.zeros_like, np.negative])
def test_an_infinite_term_is_never_dropped_or_negated(spoil, sizes):
    def kernel(a, b, alpha):
        x, y = (np.where(np.isinf(each), spoil(each), each) for each in (wide(a), wide(b)))
        with np.errstate(all="ignore"):
            return (alpha * (x @ y)).astype("f2")

    assert not check(kernel, f"matmul:{sizes},k=4096,dtype=f16,alpha=37.5,partials=f16")


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("others", "result", "is_right"),
    [(-8, np.inf, True), (-8, np.nan, True), (-8, -np.inf, False), (-8, 0, False), (-1, np.nan, False)],
)
def test_own_data_of_one_sign_may_overflow_against_an_infinite_term(others, result, is_right, sign):
    a, b = np.ones((2, 4096), "f2"), np.full((4096, 1), 4, "f2")
    a[0, :-1], a[0, -1] = sign * others, sign * np.inf
    with contextlib.nullcontext() if is_right else pytest.raises(AssertionError, match="wrong"):
        assert_matmul(np.array([[sign * result], [16384]], "f2"), a, b, partials="f16")


@pytest.mark.parametrize("keys", ["k=832,out=f32,alpha=37.5", "k=5000,out=f32"])
def test_i8_products_may_be_added_in_f32_only_if_that_is_declared(keys):
    def in_f32(a, b, out, alpha=1.0):
        out[...] = np.cumsum(wide(a)[:, :, None] * (np.float32(alpha) * wide(b)), axis=1)[:, -1]

    line = f"matmul:m=24,n=24,dtype=i8,{keys}"
    assert not check(in_f32, line)
    assert check(in_f32, f"{line},acc=f32")
    assert not check(lambda a, b, out, alpha=1.0: in_f32(a[:, 1:], b[1:], out, alpha), f"{line},acc=f32")


@pytest.mark.parametrize("start", [5000, -8])
@pytest.mark.parametrize(
    "keys",
    [
        "m=16,k=12808,dtype=f16",
        "m=16,k=40000,dtype=f16,alpha=0.7",
        "m=16,k=40000,dtype=f16,alpha=0.7,act=relu",
        "m=16,k=200000,dtype=bf16,alpha=0.7",
        "m=1,k=12808,dtype=bf16",
        "groups=9+7,k=12808,dtype=bf16",
    ],
)
@pytest.mark.slow
def test_lost_terms_stay_a_wrong_result(keys, start):
    problem = parse_problem(f"matmul:n=16,{keys}")
    right = problem.op.numpy_kernel(problem)

    def kernel(a, b, out, **keywords):
        a = a.copy()
        a[:, start:][:, :8] = 0
        right(a, b, out=out, **keywords)

    verdict = check(kernel, problem)
    assert (verdict.passed, verdict.findings.declaration) == (False, ""), verdict


@pytest.mark.parametrize(("other", "declaration"), [(tf32, "tf32"), (np.matmul, "tf32"), (flushing, "")])
def test_every_failing_variant_must_pass_with_it(other, declaration):
    variants = Variant(tf32, discover=lambda most: ("first", [Variant(lambda a, b: other(a, b), "second")]))
    assert check(variants, "matmul:m=40,n=40,k=99").findings.declaration == declaration


@pytest.mark.slow
def test_a_run_lists_them_after_the_wrong_results_and_still_fails(cli, tmp_path):
    (tmp_path / "kernel.py").write_text(
        "import numpy as np\n"
        "def matmul(a, b):\n"
        "    a, b = ((x.view('i4') & -8192).view('f4') for x in (a, b))\n"
        "    return a[:, :90] @ b[:90]\n"
    )
    lines = [f"matmul:m=40,n=40,k={k},dtype=f32" for k in (70, 80, 99)]
    done = cli(
        "run", *lines, "--backend", f"{tmp_path}/kernel.py:matmul", "--arrays", "numpy", "--out", tmp_path / "out"
    )
    results = map(json.loads, (tmp_path / "out/results.jsonl").read_text().splitlines())
    found = {each["id"]: each.get("declaration", "") for each in results if "outcome" in each}
    assert found == dict(zip(lines, ("tf32", "tf32", ""), strict=True))
    wrong, cheaper = done.stdout.split("one failure has the symptom")[1].split("2 failures pass with --declare tf32")
    assert (lines[2] in wrong, lines[0] in cheaper, done.returncode) == (True, True, 1)

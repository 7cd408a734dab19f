import itertools
import re
import shlex

import ml_dtypes
import numpy as np
import pytest

import kernelproof
from kernelproof import check
from kernelproof.numerics.formats import BF16
from kernelproof.ops.matmul import plain_mutants

PROBLEM = "matmul:m=200,n=150,k=300"


def ties_away(a, b):
    return ((a.astype("f4") @ b.astype("f4")).view("i4") + 0x8000 & -0x10000).view("f4").astype(a.dtype)


def f16_sums(a, b):
    return sum((np.outer(x, y) for x, y in zip(a.T, b, strict=True)), np.float16(0)).astype("f4")


@pytest.mark.parametrize(
    ("kernel", "keys", "cause"),
    [
        (lambda a, b: a[:, 5:] @ b[5:], "m=64,n=64,k=999", "5 terms are missing: k = 0 to 4"),
        (
            lambda a, b: np.delete(a, [3, 50, 90], 1) @ np.delete(b, [3, 50, 90], 0),
            "m=64,n=64,k=999",
            "3 terms are missing",
        ),
        (
            lambda a, b, c: a[:, :-2] @ b[:-2] + c,
            "m=64,n=64,k=99,beta=1,c=inplace",
            "2 terms are missing: k = 97 to 98",
        ),
        (lambda a, b: (a @ b).T, "m=64,n=64,k=99", "the output is transposed"),
        (lambda a, b: (a @ b)[[0, 0, 2]], "m=64,n=64,k=99,batch=3", "batch 1 holds the results of batch 0"),
        (lambda a, b: 2 * a @ b, "m=64,n=64,k=99", "as if alpha were 2, not 1"),
        (lambda a, b, out: a @ b, "m=64,n=64,k=99", "takes `out` but returns another array"),
        (lambda a, b: np.maximum(a @ b, 0), "m=64,n=64,k=99", "as after a ReLU"),
        (
            lambda a, b, c: plain_mutants.product(a, b) + c,
            "m=64,n=64,k=99,dtype=bf16,beta=1",
            "rounded to bf16 before C",
        ),
        (ties_away, "m=64,n=64,k=4000,dtype=bf16", "ties are not rounded to even"),
        (f16_sums, "m=16,n=16,k=3000,dtype=f16,out=f32", "a sum of 3,000 ones gave 2,048, while"),
    ],
)
def test_more_causes(kernel, keys, cause):
    assert cause in check(kernel, f"matmul:{keys}").cause


@pytest.mark.parametrize(("alpha", "beta"), [(0.7, 1), (0.7, 0.5), (-1.3, 0.7)])
@pytest.mark.parametrize(
    ("epilogue", "cause"),
    [
        (
            lambda product, c, alpha, beta: BF16.round(alpha * product) + beta * c,
            "alpha·A·B is rounded to bf16 before C",
        ),
        (lambda product, c, alpha, beta: alpha * BF16.round(product) + beta * c, "A·B is rounded to bf16 before it is"),
        (
            lambda product, c, alpha, beta: BF16.round(alpha) * product + BF16.round(beta) * c,
            "alpha or beta is rounded",
        ),
    ],
)
def test_the_rounded_step_of_an_epilogue_is_told_from_the_others(epilogue, cause, alpha, beta):
    def kernel(a, b, c, out):
        out[...] = epilogue(a.astype("f8") @ b.astype("f8"), c.astype("f8"), alpha, beta)

    assert check(kernel, f"matmul:m=8,n=512,k=640,dtype=bf16,alpha={alpha},beta={beta}").cause.startswith(cause)


def test_no_cause_is_made_up_for_noise():
    def kernel(a, b):
        return a @ b + 50 * np.random.default_rng(0).standard_normal((200, 150), np.float32)

    assert check(kernel, PROBLEM).cause is None


def damaged_at(index):
    def kernel(a, b, out):
        out[...] = a @ b
        out[index] += 1000

    return kernel


@pytest.mark.parametrize("layout", ["nn", "nnt"])
@pytest.mark.parametrize(
    ("index", "count", "where"),
    [
        (np.s_[17, 33], 1, "row 17, column 33\n"),
        (np.s_[192:], 1200, "rows 192-199, all 150 columns: the last, partial tile of 16 rows"),
        (np.s_[:, 128:], 4400, "all 200 rows, columns 128-149: the last, partial tile of 32 columns"),
        (np.s_[64:96, 32:64], 1024, "rows 64-95, columns 32-63\n"),
        (np.s_[31::32, 7], 6, "rows 31, 63, ... 191 (every 32), column 7"),
        (np.s_[[1, 2, 9], 0], 3, "rows 1-2 and 9, column 0"),
    ],
)
def test_the_diagnosis_counts_and_places_the_wrong_values(index, count, where, layout):
    verdict = check(damaged_at(index), f"{PROBLEM},layout={layout}")
    assert verdict.wrong == count
    assert f"where   {where}" in str(verdict)


def test_the_map_and_the_worst_value():
    def kernel(a, b):
        d = a @ b
        d[:4, :6] += 1
        d[15, 95] = 12345
        return d

    text = str(check(kernel, "matmul:m=16,n=96,k=30"))
    assert re.search(r"worst   out\[15, 95\] = 12345, allowed: exactly -?\d+\n", text)
    rows = re.findall(r"[#x.]{48}", text)
    assert rows == ["###" + "." * 45] * 2 + ["." * 48] * 5 + ["." * 47 + "x"]


def test_a_race_is_reported_with_its_rate():
    calls = itertools.count(1)

    def kernel(a, b):
        return a @ b + np.float32(next(calls) in (2, 7, 9))

    assert "it fails in 3 of 12 runs (25%)" in check(kernel, PROBLEM, repeat=12).reason


def test_the_reproducer_of_a_lambda_is_the_call():
    verdict = check(lambda a, b: -a @ b, PROBLEM, seed=7, repeat=2)
    assert verdict.reproducer == f'kernelproof.check(kernel, "{PROBLEM},dtype=f32", device="cpu", seed=7, repeat=2)'
    with pytest.raises(AssertionError, match="the signs are flipped"):
        kernelproof.assert_correct(lambda a, b: -a @ b, PROBLEM)


def loses_a_term(a, b):
    return a[:, 1:] @ b[1:]


@pytest.mark.slow
def test_the_reproducer_of_a_function_gives_the_same_diagnosis(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    verdict = check(loses_a_term, PROBLEM, seed=3, compare="host")
    done = cli(*shlex.split(verdict.reproducer)[1:])
    assert done.returncode == 1
    assert str(verdict) in done.stdout


def test_cheaper_arithmetic_that_shows_only_on_special_values_is_named_as_a_guess():
    def kernel(q, k, v, scale):
        logits = q.astype("f4") @ k.astype("f4").swapaxes(-1, -2) * np.float32(scale)
        logits = np.where((abs(logits) > 100) & (abs(logits) < 200), logits.astype(q.dtype).astype("f4"), logits)
        weights = np.exp(logits - logits.max(-1, keepdims=True))
        return (weights @ v.astype("f4") / weights.sum(-1, keepdims=True)).astype(q.dtype)

    verdict = check(kernel, "attention:heads=2,len=64,dim=64,dtype=bf16")
    assert "special pass" in verdict.reason
    assert verdict.cause.endswith("it passes with logits=bf16 declared")


@pytest.mark.parametrize("out", ["bf16", "f8e4m3"])
def test_copies_of_a_few_wrong_values_suggest_no_other_alpha_or_scale(out):
    """The accumulator is just too narrow, so only a few distinct sums are wrong, each in many rows."""

    def eighteen_bits(a, b):
        total = np.zeros((len(a), b.shape[1]), np.float32)
        for part in plain_mutants.in_parts(a, b, 64):
            fraction, exponent = np.frexp(total + part)
            total = np.ldexp(np.trunc(np.ldexp(fraction, 18)), exponent - 18)
        return total.clip(-448, 448).astype(a.dtype) if out == "f8e4m3" else total.astype(ml_dtypes.bfloat16)

    problem = f"matmul:m=2048,n=32,k=6400,dtype=f8e4m3,out={out},sparse=b,layout=ntt"
    failed = [verdict for seed in range(4) if not (verdict := check(eighteen_bits, problem, seed=seed))]
    assert failed
    assert all(verdict.findings.declaration in ("fast_acc", "rounding") for verdict in failed), failed

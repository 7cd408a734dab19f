"""Correct kernels pass, and the smallest fault in one does not."""

import numpy as np
import pytest
from random_problems import random_matmul
from support import journal

import kernelproof
from kernelproof import check
from kernelproof.devices import open_device
from kernelproof.numerics.formats import BF16
from kernelproof.ops import parse_problem, table_cache
from kernelproof.ops.matmul import plain_mutants, recipes, samples

SMALL = {"scale": 0.9, "longest": 3000, "most_terms": 2**22}
TORCH = pytest.param("torch", marks=pytest.mark.torch)


def correct_kernel(problem, arrays="numpy", damage=lambda out: None):
    """NumPy's product, also for tensors, followed by `damage`."""
    kernel, device = problem.op.numpy_kernel(problem), open_device("cpu", arrays)
    formats = {name: operand.format for name, operand in problem.operands.items()}

    def wrapped(a, b, out, **more):
        for name, array in {"a": a, "b": b, "out": out, **more}.items():
            if name in formats:
                more[name] = device.download(device.untyped(array, formats[name])).view(formats[name].dtype)
        kernel(**more)
        damage(more["out"])

    return wrapped


@pytest.fixture
def tiny_pieces(monkeypatch):
    """Make small problems cross every kind of boundary that large ones do."""
    monkeypatch.setattr(samples, "_PANEL", 150)
    monkeypatch.setattr(samples, "_FULL_PANEL", 56)
    monkeypatch.setattr(recipes, "BLOCK", 200)
    for arrays in ("numpy", "torch"):
        try:
            monkeypatch.setattr(open_device("cpu", arrays), "block_bytes", 1 << 13)
        except kernelproof.SetupError:
            continue
    table_cache.clear()
    yield
    table_cache.clear()


@pytest.mark.parametrize("seed", range(150))
@pytest.mark.slow
def test_random_problems_raise_no_false_alarm(seed):
    problem = random_matmul(seed, most_terms=2**24)
    kernelproof.assert_correct(correct_kernel(problem), str(problem), seed=seed)


@pytest.mark.parametrize("keys", ["dtype=f32,beta=1", "dtype=f32,alpha=3", "dtype=bf16,out=f32,beta=1"])
def test_ties_of_f32_in_a_wider_accumulator_raise_no_false_alarm(keys):
    line = f"matmul:m=64,n=64,k=64,acc=f64,{keys}"
    kernelproof.assert_correct(correct_kernel(parse_problem(line)), line)


@pytest.mark.parametrize("arrays", ["numpy", TORCH])
@pytest.mark.parametrize("mode", [{}, {"reference": "full"}, {"compare": "host"}], ids=str)
@pytest.mark.parametrize("seed", range(1000, 1025))
@pytest.mark.slow
def test_one_wrong_value_is_found_wherever_it_is(seed, mode, arrays, tiny_pieces):
    problem = random_matmul(seed, **SMALL)
    verdict = check(correct_kernel(problem, arrays), str(problem), arrays=arrays, **mode)
    assert verdict.passed or "no reversed views" in verdict.reason, str(verdict)
    if verdict.passed and problem.output.size:
        place = tuple(int(i) for i in np.random.default_rng(seed).integers(problem.output.shape))

        def damage(out):
            out[place] = 100 if out[place] < 50 else -100

        verdict = check(correct_kernel(problem, arrays, damage), str(problem), arrays=arrays, **mode)
        assert verdict.wrong == 1
        assert f"out{list(place)} =" in str(verdict)


@pytest.mark.torch
@pytest.mark.slow
def test_the_torch_backend_passes_the_smoke_suite_but_for_its_gelu(cli, tmp_path):
    """With AVX-512, torch's GELU overflows."""
    cli("run", "smoke", "--backend", "torch", "--device", "cpu", "--triage", 0, "--out", "r")
    lines = journal(tmp_path / "r")
    faults = [line for line in lines if line["outcome"] not in ("passed", "skipped")]
    assert all("act=gelu" in line["id"] and "overflow" in line["symptom"] for line in faults), faults
    assert sum(line["outcome"] == "passed" for line in lines) + len(faults) == 50


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16", "i8", "i8,out=i8"])
@pytest.mark.parametrize("k", [1, 300, 32768])
@pytest.mark.slow
def test_one_term_lost_in_one_output_is_found(k, dtype):
    problem = parse_problem(f"matmul:m=20,n=20,k={k},dtype={dtype}")
    good = problem.op.numpy_kernel(problem)

    def kernel(a, b, out):
        good(a, b, out=out)
        good(np.delete(a[7:8], k // 3, axis=1), np.delete(b[:, 5:6], k // 3, axis=0), out=out[7:8, 5:6])

    assert "1 of 400 values is wrong (0.25%) in the exact pass" in check(kernel, str(problem)).reason


@pytest.mark.parametrize("lost", [slice(0, 8192), slice(8192, 16384), slice(0, 16384), slice(100, 102)], ids=str)
def test_terms_lost_together_do_not_cancel(lost):
    verdict = check(
        lambda a, b: plain_mutants.product(np.delete(a, lost, 1), np.delete(b, lost, 0)),
        "matmul:m=20,n=20,k=32768,dtype=bf16",
    )
    assert "exact pass" in verdict.reason


@pytest.mark.parametrize("keys", ["", "view_b=broadcast_batch", "beta=1,view_c=broadcast_batch"])
def test_a_wrong_batch_of_a_is_found(keys):
    assert not check(lambda a, b, c=0: a[:1] @ b + c, f"matmul:m=9,n=9,k=9,batch=2,{keys}")


@pytest.mark.parametrize("keys", ["k=1000", "k=32768", "k=1000,beta=1", "k=1000,alpha=0.7,layout=tt"])
@pytest.mark.slow
def test_tf32_is_a_fault_unless_declared(keys):
    def kernel(a, b, c=0, alpha=1):
        return alpha * plain_mutants.tf32(a, b) + c

    assert "accuracy pass" in check(kernel, f"matmul:m=40,n=40,{keys}").reason
    kernelproof.assert_correct(kernel, f"matmul:m=40,n=40,{keys},tf32=1")


def test_declared_tf32_does_not_excuse_bf16():
    def kernel(a, b):
        return np.matmul(*(x.astype(BF16.dtype).astype("f4") for x in (a, b)))

    assert "only 8 bits" in check(kernel, "matmul:m=128,n=128,k=512,tf32=1").cause


def test_the_extremes_of_i8_are_tried():
    def kernel(a, b):
        return np.maximum(a, -127).astype("i4") @ b.astype("i4")

    assert "special pass" in check(kernel, "matmul:m=20,n=20,k=64,dtype=i8").reason


@pytest.mark.parametrize("layout", ["nn", "nnt"])
@pytest.mark.parametrize("place", [(0, 0, 0), (1, 2100, 2048), (1, 0, 2048), (0, 2100, 0)], ids=str)
@pytest.mark.slow
def test_one_wrong_value_among_rows_that_share_a_code(place, layout):
    def kernel(a, b, out):
        np.matmul(a, b, out=out)
        out[place] += 1

    assert check(kernel, f"matmul:m=2101,n=2049,k=8,batch=2,layout={layout}").wrong == 1


def test_rows_that_share_a_code_may_differ_and_may_all_be_wrong():
    def two_orders(a, b):
        return np.vstack([a[:1000] @ b, plain_mutants.sequential(a[1000:, ::-1], b[::-1])])

    assert check(two_orders, "matmul:m=2101,n=600,k=16")
    assert check(lambda a, b: a @ b + np.eye(1, 600, 7, "f4"), "matmul:m=2101,n=600,k=16").wrong == 2101


@pytest.mark.parametrize("dtype", ["f64", "f32", "f16", "bf16"])
@pytest.mark.parametrize("change", [np.add, np.multiply], ids=["add", "scale"])
def test_an_overrun_that_accumulates_is_found(change, dtype):
    problem = parse_problem(f"matmul:m=33,n=33,k=8,dtype={dtype},ldd=+3")

    def damage(out):
        beyond = np.lib.stride_tricks.as_strided(out.view(problem.output.format.bits_dtype)[0], (34,))[33:].view(
            out.dtype
        )
        beyond[...] = change(beyond, 2)

    assert "in its padding" in check(correct_kernel(problem, damage=damage), str(problem)).reason


def test_i8_sums_in_f32_are_found():
    assert not check(lambda a, b: (a.astype("f4") @ b.astype("f4")).astype("i4"), "matmul:m=64,n=64,k=4096,dtype=i8")


@pytest.mark.parametrize("seed", range(10))
def test_one_output_is_enough_to_find_narrow_partial_sums(seed):
    assert not check(plain_mutants.narrow_partials, "matmul:m=1,n=1,k=512,dtype=bf16", seed=seed)


@pytest.mark.parametrize("dtype", ["f64", "f32"])
@pytest.mark.parametrize("k", [1, 2])
def test_alpha_may_be_applied_to_either_input_first(k, dtype):
    for kernel in (lambda a, b, alpha: (alpha * a) @ b, lambda a, b, alpha: a @ (alpha * b)):
        kernelproof.assert_correct(kernel, f"matmul:m=40,n=40,k={k},dtype={dtype},alpha=0.01")


@pytest.mark.parametrize("dtype", ["i8", "f32"])
@pytest.mark.parametrize("view", ["view_a=broadcast_cols", "view_b=broadcast_rows"])
def test_an_operand_broadcast_along_a_long_k_is_the_same_in_every_block(view, dtype):
    problem = parse_problem(f"matmul:m=13,n=13,k=8200,dtype={dtype},{view}")
    kernelproof.assert_correct(correct_kernel(problem), problem)

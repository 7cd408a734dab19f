"""What a kernel is given, and what becomes of one that misbehaves."""

import ast
import sys

import ml_dtypes
import numpy as np
import pytest

import kernelproof
from kernelproof import InputError, check
from kernelproof.ops import parse_problem
from kernelproof.verify.symptoms import symptom

SMALL = "matmul:m=40,n=50,k=60"


def test_numpy_does_not_warn_about_the_nan_and_inf_that_a_check_gives_a_kernel():
    with np.errstate(all="raise"):
        kernelproof.assert_correct(lambda a, b: a @ b, SMALL)


def calls_of(problem, **options):
    """Copies of the operands of each call."""
    calls = []

    def kernel(a, b):
        calls.append((a.copy(), b.copy()))
        return (a.astype(np.float32) @ b.astype(np.float32)).astype(a.dtype)

    kernelproof.assert_correct(kernel, problem, **options)
    return calls


@pytest.mark.parametrize(
    ("keys", "a", "b", "out"),
    [
        ("", (6, 1), (5, 1), (5, 1)),
        ("layout=nt", (6, 1), (1, 6), (5, 1)),
        ("layout=tnt,lda=9,ldd=+1", (1, 9), (5, 1), (1, 5)),
        ("view_a=step,view_b=flip_rows,view_d=flip_cols", (12, 2), (-5, 1), (5, -1)),
        ("view_a=broadcast_rows,view_b=broadcast_cols", (0, 1), (1, 0), (5, 1)),
        ("batch=3,view_a=batch_middle,view_b=batch_inner,stride_d=21", (6, 18, 1), (1, 15, 3), (21, 5, 1)),
        ("batch=3,view_b=broadcast_batch", (24, 6, 1), (0, 5, 1), (20, 5, 1)),
    ],
)
def test_operands_have_the_strides_that_the_problem_names(keys, a, b, out):
    seen = set()

    def kernel(a, b, out):
        seen.add(tuple(tuple(step // 4 for step in array.strides) for array in (a, b, out)))
        assert all(array.flags.writeable for array in (a, b, out))
        out[...] = a @ b

    assert check(kernel, f"matmul:m=4,n=5,k=6,{keys}")
    assert seen == {(a, b, out)}


def test_bases_are_aligned_unless_offset():
    seen = set()

    def kernel(a, b):
        seen.add((a.ctypes.data % 256, b.ctypes.data % 256, a.dtype))
        return (a.astype("f4") @ b.astype("f4")).astype(a.dtype)

    assert check(kernel, SMALL + ",dtype=bf16,offset_b=3")
    assert seen == {(0, 6, np.dtype(ml_dtypes.bfloat16))}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [("", set()), ("alpha=2", {"alpha"}), ("beta=3", {"c", "beta"}), ("c=separate", {"c", "beta"})],
)
def test_further_operands_come_only_when_the_problem_has_them(keys, expected):
    def kernel(a, b, **more):
        assert set(more) == expected
        return more.get("alpha", 1) * (a @ b) + (more["beta"] * more["c"] if more.get("beta") else 0)

    kernelproof.assert_correct(kernel, f"{SMALL},{keys}")


def test_a_kernel_may_have_its_scalars_built_in():
    assert check(lambda a, b, c: 2 * (a @ b) - c, SMALL + ",alpha=2,beta=-1")
    assert not check(lambda a, b, c: a @ b - c, SMALL + ",alpha=2,beta=-1")


def test_a_setting_that_the_kernel_lacks_is_only_a_guess_at_the_cause():
    verdict = check(lambda a, b: 2 * (a @ b[::-1]), SMALL + ",alpha=2")
    assert verdict.cause.startswith("perhaps the kernel ignores `alpha`, since it has no such parameter")
    assert verdict.cause.endswith("unless the problem's value is built in")


def test_a_built_in_setting_hides_no_declaration():
    def rounding_twice(x):
        x = x.astype("f4")
        mean_square = (x * x).mean(-1, keepdims=True).astype("f2").astype("f4")
        return (x / np.sqrt(mean_square + 0.01)).astype("f2")

    verdict = check(rounding_twice, "rms_norm:rows=40,cols=64,dtype=f16,weight=0,eps=0.01")
    assert "partials=f16 declared" in verdict.cause
    assert "perhaps the kernel ignores `eps`" in verdict.cause


def test_an_in_place_kernel_needs_no_out():
    def kernel(a, b, c):
        c += a @ b

    assert check(kernel, SMALL + ",beta=1,c=inplace")
    assert not check(lambda a, b, c: None, SMALL + ",beta=1,c=inplace")


def test_numpy_matmul_is_a_kernel_as_it_is():
    assert check(np.matmul, SMALL + ",batch=3")


def test_the_same_seed_gives_the_same_data_and_each_call_gets_new_data():
    first, again, other = ([a.tobytes() + b.tobytes() for a, b in calls_of(SMALL, seed=s, repeat=4)] for s in (1, 1, 2))
    assert first == again
    assert len(set(first + other)) == 12


def test_the_full_reference_repeats_no_row():
    def distinct_rows(**options):
        accuracy_pass = calls_of("matmul:m=700,n=40,k=16,batch=2", **options)[1]
        return len(np.unique(abs(accuracy_pass[0]).reshape(-1, 16), axis=0))

    assert (distinct_rows(), distinct_rows(reference="full")) == (128, 1400)


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
@pytest.mark.parametrize("sizes", ["m=300,n=200", "m=30,n=30", "m=1,n=1", "m=3,n=2048"])
@np.errstate(all="ignore")
def test_the_special_pass_has_nan_inf_and_subnormals_on_both_sides(sizes, dtype):
    calls = calls_of(f"matmul:{sizes},k=33,dtype={dtype}")[2:]
    for side in (0, 1):
        values = np.concatenate([call[side].astype(np.float64).ravel() for call in calls])
        assert np.isnan(values).any()
        assert np.isinf(values).any()
        assert ((values != 0) & (abs(values) < float(ml_dtypes.finfo(calls[0][0].dtype).smallest_normal))).any()
    if "m=1," not in sizes:
        assert np.mean([np.isfinite((a.astype("f4") @ b.astype("f4")).astype(a.dtype)) for a, b in calls]) >= 0.75


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (lambda a, b: 1 / 0, "the kernel raised ZeroDivisionError: division by zero"),
        (lambda a: a, "the kernel raised TypeError"),
        (lambda a, b: None, "the kernel returned None, not a NumPy array"),
        (lambda a, b: (a @ b).tolist(), "the kernel returned a list"),
        (lambda a, b: (a @ b).T, "the kernel returned the shape (50, 40), not (40, 50)"),
        (lambda a, b: (a @ b)[None], "the kernel returned the shape (1, 40, 50)"),
        (lambda a, b: (a @ b).astype(np.float64), "the kernel returned the type float64, not float32"),
        (lambda a, b: (a @ b).astype(">f4"), "the kernel returned the type >f4"),
        (lambda a, b: np.ma.masked_all((40, 50), np.float32), "values are wrong"),
        (lambda a, b: np.broadcast_to((a @ b)[0], (40, 50)), "values are wrong"),
    ],
)
def test_a_kernel_that_misbehaves_fails_with_that_reason(kernel, reason):
    verdict = check(kernel, SMALL)
    assert verdict.outcome == "failed"
    assert reason in verdict.reason


def test_a_kernel_that_exits_has_crashed():
    assert check(lambda a, b: sys.exit(0), SMALL).outcome == "crashed"


def test_a_signature_that_does_not_fit_gets_a_hint():
    cause = check(lambda a, b, d: None, SMALL).cause
    assert "the call kernel(a, b); nothing is passed for `d`; a parameter named `out` would be passed too" in cause
    cause = check(lambda a, b, offset: None, f"{SMALL},beta=1").cause
    assert "it has no parameter named `c`; nothing is passed for `offset`" in cause
    assert check(lambda a, b: len(3), SMALL).cause is None


def test_unsupported_is_no_pass():
    def kernel(a, b):
        raise kernelproof.Unsupported("m must be even")

    verdict = check(kernel, SMALL)
    assert (verdict.outcome, verdict.reason, verdict.passed, bool(verdict)) == (
        "unsupported",
        "m must be even",
        False,
        False,
    )
    with pytest.raises(AssertionError, match="m must be even"):
        kernelproof.assert_correct(kernel, SMALL)


@pytest.mark.parametrize(
    ("kernel", "problem"), [(np.matmul, "matmul:m=2^24,n=2^24,k=8"), (lambda a, b: np.empty(2**50), SMALL)]
)
def test_what_does_not_fit_is_oom_with_the_bytes_needed_and_free(kernel, problem):
    verdict = check(kernel, problem)
    assert verdict.outcome == "oom"
    assert verdict.reason.count(" bytes ") == 2


@pytest.mark.parametrize("alpha", ["1e-15", "1e15"])
def test_a_check_that_could_not_fail_is_no_pass(alpha):
    def kernel(a, b, alpha):
        return (alpha * (a.astype("f8") @ b.astype("f8"))).astype("f2")

    assert "inconclusive" in check(kernel, f"{SMALL},dtype=f16,alpha={alpha}").reason


@pytest.mark.parametrize(
    "options",
    [
        {"repeat": 0},
        {"repeat": 1.5},
        {"seed": -1},
        {"device": "gpu"},
        {"arrays": "jax"},
        {"compare": "x"},
        {"reference": "x"},
    ],
)
def test_a_bad_option_is_an_error_not_a_verdict(options):
    with pytest.raises(InputError, match=str(*options.values())):
        check(np.matmul, SMALL, **options)


@pytest.mark.torch
def test_torch_kernels_get_tensors():
    import torch

    weight = torch.ones(1, requires_grad=True)
    assert check(lambda a, b: torch.matmul(a, b) * weight, SMALL + ",layout=nt", arrays="torch")
    assert "not a torch tensor" in check(lambda a, b: (a @ b).numpy(), SMALL, arrays="torch").reason
    assert check(torch.matmul, SMALL + ",view_a=flip_rows", arrays="torch").outcome == "unsupported"


@pytest.mark.triton
@pytest.mark.parametrize("is_in_a_called_function", [False, True])
@pytest.mark.parametrize("wrapper", ["", "InductorError: "])
def test_the_headline_of_a_triton_compile_error_is_its_message(wrapper, is_in_a_called_function):
    from torch._inductor.exc import InductorError
    from triton.compiler.errors import CompilationError

    source = "def kernel(x):\n" + "    x += 1\n" * 20 + "    return cast(x)"
    node = ast.parse(source).body[0].body[-1].value
    error = CompilationError(source, node, "Cannot bitcast data-type of size 64")
    if is_in_a_called_function:
        cause, error = error, CompilationError(source, node)
        error.__cause__ = cause

    def kernel(a, b):
        raise InductorError(error, None) if wrapper else error

    verdict = check(kernel, SMALL)
    expected = f"matmul: the kernel raised {wrapper}CompilationError: Cannot bitcast data-type of size N"
    assert symptom(parse_problem(SMALL), verdict) == expected
    assert "at 22:11:" in str(verdict)
    assert "return cast(x)" in str(verdict)

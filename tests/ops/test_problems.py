import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from random_problems import random_matmul

import kernelproof
from kernelproof import InputError
from kernelproof.ops import parse_problem

SIZES = "matmul:m=4,n=5,k=6"


@pytest.mark.parametrize(
    ("given_keys", "id_keys"),
    [
        ("", "dtype=f32"),
        ("dtype=bfloat16,batch=1,alpha=1.0,beta=-0,out=bf16,layout=nn,acc=f32", "dtype=bf16"),
        (" DTYPE = FP16 , Layout=NT,", "dtype=f16,layout=nt"),
        ("dtype=int8,out=i32", "dtype=i8"),
        ("dtype=tf32", "dtype=f32,tf32=1"),
        ("layout=nttt,beta=1e-3", "dtype=f32,layout=ntt,beta=0.001"),
        ("layout=nntn", "dtype=f32"),
        ("lda=6,ldb=+3,ldd=0100", "dtype=f32,ldb=8,ldd=100"),
        ("stride_a=99,view_b=batch_inner", "dtype=f32"),
        ("batch=2^4+1,stride_a=24,stride_b=0", "dtype=f32,batch=17,view_b=broadcast_batch"),
        ("view_a=flip-rows+step", "dtype=f32,view_a=step+flip_rows"),
    ],
)
def test_an_id_leaves_out_defaults_and_has_one_spelling(given_keys, id_keys):
    assert str(parse_problem(f"{SIZES},{given_keys}")) == f"{SIZES},{id_keys}"


@given(st.integers(0, 10**6))
def test_an_id_reads_back_as_the_same_problem(seed):
    problem = random_matmul(seed)
    assert parse_problem(str(problem)) == problem


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("matmull:m=1,n=1,k=1", "did you mean 'matmul'"),
        ("matmul", "expected OPERATION:KEY=VALUE"),
        ("matmul:m=0,n=2^48,k=2^48,batch=0", "is empty, but"),
        ("matmul:m=1,n=1", "no k is given"),
        (f"{SIZES},dtpye=f16", "did you mean 'dtype'"),
        (f"{SIZES},dtype=bf61", "did you mean 'bf16'"),
        (f"{SIZES},view_a=flip_row", "did you mean 'flip_rows'"),
        (f"{SIZES},M=7", "M is given twice"),
        (f"{SIZES},batch", "'batch' is not KEY=VALUE"),
        (f"{SIZES},batch=-1", "batch=-1: expected a whole number"),
        (f"{SIZES},batch={'9' * 5000}", "expected a whole number"),
        (f"{SIZES},alpha=nan", "alpha=nan: expected 0, or a number"),
        (f"{SIZES},layout=rc", "layout=rc: expected n"),
        (f"{SIZES},lda=5", "lda=5 is shorter than a row of A; give 6 or more"),
        (f"{SIZES},ldc=9", "for the output give ldd"),
        (f"{SIZES},batch=2,stride_a=7", "the batches of A overlap"),
        (f"{SIZES},view_d=broadcast_rows", "the output cannot be broadcast"),
        (f"{SIZES},dtype=f16,out=i32", "out=i32 does not go with dtype=f16"),
        (f"{SIZES},dtype=f16,tf32=1", "tf32=1 needs f32 inputs"),
        (f"{SIZES},acc=f16", "acc=f16 cannot add f32 values"),
        (f"{SIZES},dtype=i8,alpha=0.5", "alpha=0.5 is not an i32"),
        (f"{SIZES},beta=1,c=none", "contradicts"),
    ],
)
def test_a_bad_problem_is_refused_with_a_way_out(line, message):
    with pytest.raises(InputError, match=message):
        parse_problem(line)


@given(st.text("matul:=,nk123+-^_ .edtypf", max_size=20))
def test_any_text_is_a_problem_or_a_clear_error(tail):
    try:
        problem = parse_problem(f"{SIZES},{tail}")
    except InputError as error:
        assert str(error).startswith(SIZES)  # noqa: PT017
    else:
        assert str(problem).startswith(SIZES)


@pytest.mark.slow
def test_problems_keeps_what_matches_every_field():
    chosen = kernelproof.problems("edges", op="matmul", dtype="bfloat16", layout="nt")
    assert len(chosen) == len(set(chosen)) > 50
    assert all("dtype=bf16" in line and "layout=nt" in line for line in chosen)
    plain = kernelproof.problems("edges", dtype=["f16", "tf32"], batch=1, alpha=1, c="none")
    assert {"tf32=1" in line or "dtype=f16" in line for line in plain} == {True}
    assert any("tf32=1" in line for line in plain)
    assert not any("tf32" in line for line in kernelproof.problems("edges", dtype=np.float32))
    assert all("view_c" in line for line in kernelproof.problems("edges", view_c="broadcast_cols"))
    assert not any(key in line for line in plain for key in ("batch=", "alpha=", "beta=", ",c="))


@pytest.mark.parametrize(
    ("source", "fields", "message"),
    [
        ("edges", {"m": 99999}, "no problem of edges has m=99999"),
        ("smoek", {}, "'smoke'"),
        ("smoke", {"dtyp": 1}, "'dtype'"),
    ],
)
def test_an_empty_or_mistyped_selection_is_an_error(source, fields, message):
    with pytest.raises(InputError, match=message):
        kernelproof.problems(source, **fields)

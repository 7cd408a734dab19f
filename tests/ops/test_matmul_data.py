"""What a matmul's data holds: no two rows, columns or batches that are alike in every call, and scales of all sizes."""

import functools

import numpy as np
import pytest

from kernelproof import check
from kernelproof.ops import parse_problem
from kernelproof.ops.matmul import numpy_kernel


def operands_of_each_call(problem, seed):
    right, calls = numpy_kernel.kernel(parse_problem(problem)), []

    @functools.wraps(right)
    def kernel(a, b, **keywords):
        calls.append({name: np.copy(value) for name, value in {"a": a, "b": b, **keywords}.items()})
        return right(a, b, **keywords)

    assert check(kernel, problem, seed=seed)
    return calls


def distinct(calls, name, axis, *, signs):
    """How many different slices an operand has along an axis, over all calls."""
    parts = [np.moveaxis(call[name].astype(np.float64), axis, 0) for call in calls]
    slices = np.nan_to_num(np.hstack([part.reshape(len(part), -1) for part in parts]))
    return len(np.unique(slices if signs else abs(slices), axis=0))


@pytest.mark.parametrize(
    ("keys", "name", "axis", "length"),
    [
        ("m=16384,n=8,k=32,dtype=bf16", "a", 0, 16384),
        ("m=40000,n=2,k=32,dtype=f32", "a", 0, 40000),
        ("m=1,n=20000,k=4,dtype=f16", "b", 1, 20000),
        ("m=2,n=9000,k=64,dtype=i8", "b", 1, 9000),
        ("m=1,n=1,k=32,batch=5000", "a", 0, 5000),
        ("m=3000,n=130,k=128,dtype=f8e4m3,out=bf16,scale=128x128", "a", 0, 3000),
    ],
)
@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.slow
def test_no_two_indexes_have_the_same_code_in_every_call(keys, name, axis, length, seed):
    calls = operands_of_each_call(f"matmul:{keys}", seed)
    assert distinct(calls[:-1], name, axis, signs=False) == length


@pytest.mark.parametrize("name", ["a", "b", "c"])
def test_batches_that_must_share_their_codes_differ_in_their_signs(name):
    calls = operands_of_each_call("matmul:m=2,n=1,k=32,batch=300,beta=1,bias=f32,alpha_vector=1", 0)
    assert distinct(calls[:-1], name, 0, signs=True) == 300


@pytest.mark.parametrize("scale", ["tensor", "row", "1x128", "mx"])
@pytest.mark.parametrize("name", ["scale_a", "scale_b"])
@pytest.mark.parametrize("limits", [(1e-9, None), (None, 1e9)])
@pytest.mark.slow
def test_scales_are_tiny_and_huge_on_both_sides(scale, name, limits):
    problem = f"matmul:m=40,n=48,k=256,dtype=f8e4m3,out=bf16,layout=nt,scale={scale},beta=1"
    right = numpy_kernel.kernel(parse_problem(problem))

    @functools.wraps(right)
    def clamping(a, b, **keywords):
        keywords[name] = np.clip(keywords[name].astype("f4"), *limits).astype(keywords[name].dtype)
        return right(a, b, **keywords)

    assert check(right, problem)
    assert check(clamping, problem).wrong


@pytest.mark.parametrize("keys", ["f8e4m3,scale=row", "f8e5m2,scale=1x128", "f4e2m1,scale=mx", "f4e2m1,scale=nvfp4"])
@pytest.mark.parametrize("name", ["scale_a", "scale_b"])
def test_a_scale_that_is_nan_must_not_be_swallowed(keys, name):
    problem = f"matmul:m=40,n=9,k=256,out=bf16,layout=nt,dtype={keys}"
    right = numpy_kernel.kernel(parse_problem(problem))

    @functools.wraps(right)
    def swallowing(a, b, **keywords):
        keywords[name] = np.nan_to_num(keywords[name].astype("f4"), nan=1).astype(keywords[name].dtype)
        return right(a, b, **keywords)

    assert check(right, problem)
    assert "swallowed" in check(swallowing, problem).cause


@pytest.mark.parametrize(
    "keys",
    [
        "m=65,n=128,k=48,aux=f64",
        "m=64,n=16,k=1,dtype=f8e5m2fnuz,dtype_b=bf16,batch=3,out=f64,act=gelu_tanh,aux=f8e5m2,backward=1",
        "m=32,n=1,k=72,out=f64,saturate=1",
        "m=256,n=1,k=4,dtype=f6e3m2,bias=f8e4m3fnuz,dbias=d",
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_an_output_may_be_wider_or_far_narrower_than_the_sums(keys, seed):
    problem = parse_problem(f"matmul:{keys}")
    assert check(numpy_kernel.kernel(problem), problem, seed=seed)

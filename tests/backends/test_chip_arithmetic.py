"""What a chip's matrix unit is documented to do is declared for it, and for no other chip."""

import copy

import numpy as np
import pytest

import kernelproof
from kernelproof import assert_matmul, check
from kernelproof.backends import load_backend
from kernelproof.backends.base import Backend
from kernelproof.devices import open_device
from kernelproof.ops import parse_problem
from kernelproof.ops.variant import Variant
from kernelproof.verify.bound_backend import BoundBackend
from kernelproof.verify.options import Options

NOTE = "subnormals=flush is declared for gfx90a, whose matrix unit flushes those of f16"


def flushed(array):
    return np.where(abs(array) < np.finfo(array.dtype).smallest_normal, 0, array).astype(array.dtype)


def matmul(a, b):
    return (flushed(a).astype("f4") @ flushed(b).astype("f4")).astype(a.dtype)


def conv(x, w):
    problem = parse_problem(CONV)
    return load_backend("numpy").variant_for(problem, False).kernel(flushed(x), flushed(w), **problem.scalars)


def attention(q, k, v, scale=0.125):
    logits = flushed(q).astype("f4") @ flushed(k).astype("f4").swapaxes(-1, -2) * np.float32(scale)
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    out = flushed(weights.astype("f2")).astype("f4") @ flushed(v).astype("f4")
    return (out / weights.sum(-1, keepdims=True)).astype("f2")


def verdict_on(target, kernel, line):
    device = copy.copy(open_device())
    device.target = target
    backend = Backend("library", "numpy", lambda problem, on_gpu: Variant(kernel))
    return BoundBackend(backend, device).check(parse_problem(line), Options())


CONV = "conv:c=4,k=4,size=6x6,filter=3,dtype=f16,algo=direct"
MATMUL = "matmul:m=33,n=35,k=70,dtype=f16"


@pytest.mark.parametrize(
    ("kernel", "line"), [(matmul, MATMUL), (conv, CONV), (attention, "attention:len=64,dim=64,dtype=f16")]
)
def test_flushed_f16_passes_only_on_a_chip_that_flushes_it(kernel, line):
    verdict = verdict_on("gfx90a", kernel, line)
    assert verdict.passed
    assert verdict.note.endswith(NOTE)
    assert "subnormals=flush" in verdict.problem
    assert verdict_on("gfx942", kernel, line).outcome == "failed"


def test_a_product_that_the_caller_has_is_judged_for_the_chip_that_holds_it(monkeypatch):
    a, b = np.random.default_rng(0).standard_normal((2, 64, 64)).astype("f2")
    a, b = a * np.float16(2**-14), b * np.float16(2**8)
    with pytest.raises(AssertionError, match="values are wrong"):
        assert_matmul(matmul(a, b), a, b)
    monkeypatch.setattr(open_device(), "target", "gfx90a")
    assert_matmul(matmul(a, b), a, b)
    with pytest.raises(AssertionError, match=NOTE):
        assert_matmul(-matmul(a, b), a, b)


@pytest.mark.torch
@pytest.mark.parametrize("is_widened", [False, True])
def test_a_defined_problem_may_flush_there_only_in_its_products(monkeypatch, is_widened):
    def without_subnormals(x):
        return x * (x.abs() >= 2**-14)

    def kernel(x, w):
        return (without_subnormals(x).float() @ without_subnormals(w).float()).half()

    def outcome_on(target, kernel, problem):
        monkeypatch.setattr(open_device("cpu", "torch"), "target", target)
        return check(kernel, problem)

    inputs, rows = {"x": "f16[rows,64]", "w": "f16[64,48]"}, {"sizes": {"rows": 50}, "free": ["rows"]}
    product = kernelproof.define(
        lambda x, w: (x.float() @ w.float()).half() if is_widened else x @ w, inputs=inputs, **rows
    )
    verdict = outcome_on("gfx90a", kernel, product)
    assert verdict.passed, verdict
    assert verdict.note.endswith("a product may flush the subnormals of f16, as the matrix unit of gfx90a does")
    assert not outcome_on("gfx942", kernel, product)
    assert not outcome_on("gfx90a", lambda x, w: kernel(x[:, 1:], w[1:]), product)
    tripled = kernelproof.define(lambda x: 3 * x, inputs={"x": "f16[rows,64]"}, **rows)
    assert not outcome_on("gfx90a", lambda x: 3 * without_subnormals(x), tripled)


def test_nothing_else_is_forgiven_there():
    assert "subnormal values are flushed" in verdict_on("gfx90a", matmul, "matmul:m=33,n=35,k=70,dtype=f32").cause
    verdict = verdict_on("gfx90a", lambda a, b: matmul(a[:, 1:], b[1:]), MATMUL)
    assert verdict.outcome == "failed"

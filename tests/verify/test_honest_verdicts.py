"""A verdict claims what was checked, names what was not, and blames the kernel for the kernel's faults."""

import functools

import numpy as np
import pytest

import kernelproof


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def gemm(a, b, out, c=0, alpha=1, beta=0):
    out[:] = alpha * (a.astype("f8") @ b.astype("f8")) + beta * c


def test_a_matmul_that_gets_every_kind_of_data_has_no_note():
    verdict = kernelproof.check(gemm, "matmul:m=40,n=40,k=9")
    assert verdict.reason.endswith(": exact, accuracy and special values")
    assert verdict.note is None


@pytest.mark.parametrize(("keys", "reason"), [("k=0", "k is 0"), ("k=9,alpha=0", "alpha is 0")])
def test_a_matmul_with_no_special_values_claims_none(keys, reason):
    finite = []

    def kernel(a, b, out, alpha=1):
        finite.append(np.isfinite(a).all() and np.isfinite(b).all())
        gemm(a, b, out, alpha=alpha)

    verdict = kernelproof.check(kernel, f"matmul:m=40,n=40,{keys}")
    assert verdict.passed
    assert all(finite)
    assert verdict.reason.endswith(": exact and accuracy values")
    assert f"left out: special values ({reason}" in verdict.note


@pytest.mark.parametrize(
    ("keys", "left_out"),
    [
        ("k=9,subnormals=flush", "subnormal values (subnormals=flush is declared)"),
        ("k=0,beta=1", "special values in A and B (k is 0)"),
    ],
)
def test_a_matmul_names_the_special_values_that_its_keys_rule_out(keys, left_out):
    verdict = kernelproof.check(gemm, f"matmul:m=40,n=40,{keys}")
    assert verdict.reason.endswith("and special values")
    assert f"left out: {left_out}" in str(verdict)


def norm(torch):
    return lambda x, weight, bias, eps: torch.layer_norm(x, x.shape[1:], weight, bias, eps)


def attention(torch):
    return lambda q, k, v, scale: (q @ k.mT * scale).softmax(-1) @ v


def conv(torch):
    return lambda x, w: torch.conv2d(x.double(), w.double()).to(x.dtype)


@pytest.mark.parametrize(
    ("kernel_for", "problem", "keys", "left_out"),
    [
        (norm, "layer_norm:rows=4,cols=16,dtype=f64", "backward=1", "NaN and Inf ("),
        (attention, "attention:heads=1,len=4,dim=8,dtype=f64", "backward=1", "NaN ("),
        (conv, "conv:c=2,k=2,size=6x6,filter=3", "dtype=f16,backward=1", "large values and subnormal values ("),
        (conv, "conv:c=2,k=2,size=6x6,filter=3", "dtype=f16", "overflow and subnormal values ("),
    ],
)
def test_a_layer_names_the_calls_that_its_keys_rule_out(torch, kernel_for, problem, keys, left_out):
    whole, less = (
        kernelproof.check(kernel_for(torch), each, arrays="torch") for each in (problem, f"{problem},{keys}")
    )
    assert whole.passed
    assert "left out" not in str(whole)
    assert less.passed
    assert f"left out: {left_out}" in less.note


def test_calls_on_which_the_reference_raises_are_named_with_its_error(torch):
    def reference(x):
        return 2 * x if x.isfinite().all() else x.mistyped()

    verdict = kernelproof.check(lambda x: 2 * x, kernelproof.define(reference, inputs={"x": "f32[8,8]"}))
    assert "left out: NaN and Inf (the reference raised AttributeError at test_honest_verdicts.py:" in verdict.note
    assert "mistyped" in verdict.note


def test_calls_that_a_domain_rules_out_are_named(torch):
    verdict = kernelproof.check(torch.neg, kernelproof.define(torch.neg, inputs={"x": "f32[8,8] positive"}))
    assert verdict.reason.endswith(": ordinary and special values")
    assert "left out: zeros, NaN and Inf (no input's domain" in verdict.note


def data_of_each_call(reference, spec, **options):
    seen = []

    def kernel(x):
        seen.append(x.flatten().tolist())
        return reference(x)

    verdict = kernelproof.check(kernel, kernelproof.define(reference, inputs={"x": spec}), **options)
    assert verdict.passed, verdict
    return verdict, {tuple(each) for each in seen}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("spec", ["f32[64] 0..1", "i32[64] 0..9", "i32[2] 0..1", "i32[] 1..2", "bool[]", "f32[] 1..2"])
def test_a_defined_problem_gets_two_calls_with_different_data(torch, spec, seed):
    _, data = data_of_each_call(lambda x: (x + 1).flatten().repeat(16), spec, seed=seed)
    assert len(data) >= 2


def test_a_reference_that_refuses_every_special_call_still_gets_two(torch):
    def picky(x):
        assert 0.1 < x.abs().max() < 8
        assert x.all()
        return 2 * x

    verdict, data = data_of_each_call(picky, "f32[64]")
    assert len(data) == 2
    assert verdict.reason.endswith("in each of 2 calls: ordinary values")


def test_a_range_of_one_value_says_that_the_data_never_changed(torch):
    verdict, data = data_of_each_call(lambda x: 2 * x, "i32[16] 3..3")
    assert len(data) == 1
    assert "a call with other data (" in verdict.note


@pytest.mark.parametrize("spec", ["f32[8,64] 0..1", "i32[8,64] 0..9"])
def test_a_kernel_that_keeps_its_first_result_fails(torch, spec):
    results = []

    def kernel(x):
        results.append(x + 1)
        return results[0].clone()

    verdict = kernelproof.check(kernel, kernelproof.define(lambda x: x + 1, inputs={"x": spec}))
    assert verdict.outcome == "failed"
    assert verdict.cause.startswith("stale")


def test_an_output_is_not_called_stale_because_the_call_before_allowed_any_value(torch):
    def reference(x):
        return torch.where(x.abs() < 100, (x + 1e30) - 1e30, x)

    verdict = kernelproof.check(lambda x: 2 * x, kernelproof.define(reference, inputs={"x": "f32[8,64]"}))
    assert verdict.outcome == "failed"
    assert "stale" not in str(verdict)


def routed(x, scores, weigh=lambda scores: scores.softmax(-1)):
    """Each row goes to its two best of four experts. How many rows an expert gets depends on the data."""
    weights, best = weigh(scores.float()).topk(2)
    out = x.new_zeros(x.shape).float()
    for expert in range(4):
        rows, ranks = (best == expert).nonzero(as_tuple=True)
        out[rows] += (expert + 1) * weights[rows, ranks, None] * x[rows].float()
    return out.to(x.dtype)


def routed_densely(x, scores):
    weights = scores.double().softmax(-1)
    # Of two equal scores it takes the later one.
    best = 3 - weights.flip(-1).argsort(descending=True, stable=True)[:, :2]
    return ((weights.gather(1, best) * (best + 1)).sum(1, keepdim=True) * x).to(x.dtype)


@functools.cache
def routing(scores="bf16[24,4] finite"):
    return kernelproof.define(routed, inputs={"x": "bf16[24,4] -1..1", "scores": scores})


@pytest.mark.parametrize("problem", [routing, lambda: routing("i32[24,4] 0..3")], ids=["floats", "many ties"])
@pytest.mark.slow
def test_a_reference_whose_inner_sizes_depend_on_rounding_passes_a_right_kernel(torch, problem):
    problem = problem()
    right = kernelproof.check(routed_densely, problem)
    assert right.passed, right
    assert "the reference" not in right.note


def test_a_wrong_kernel_is_not_blamed_on_such_a_reference(torch):
    verdict = kernelproof.check(lambda x, scores: 2 * routed(x, scores), routing("bf16[24,4] -2..2"))
    assert verdict.outcome == "failed"


def test_such_a_reference_gets_its_large_values(torch):
    def overflowing(x, scores):
        return routed(x, scores, lambda scores: scores.exp() / scores.exp().sum(-1, keepdim=True))

    assert "(large values)" in kernelproof.check(overflowing, routing()).reason


def test_the_search_for_a_cause_never_replaces_the_failure(torch):
    def reference(x):
        # No bf16 value is near enough to 3.006 for f32's rounding to change this count, but bf16's does.
        return x + len((2 * x.float() - 3.006).relu().nonzero()) / 64

    problem = kernelproof.define(reference, inputs={"x": "bf16[64] 1.4..1.6"})
    assert kernelproof.check(lambda x: reference(x) + x.sin(), problem).outcome == "failed"


def test_a_reference_that_breaks_later_does_not_hide_a_wrong_kernel(torch):
    called = []

    def reference(x):
        assert not called
        return 2 * x

    def kernel(x):
        called.append(True)
        return 3 * x

    assert kernelproof.check(kernel, kernelproof.define(reference, inputs={"x": "f32[4] 1..2"})).outcome == "failed"


@pytest.mark.parametrize(
    ("reference", "inputs"),
    [
        (lambda x: x[x > 0], {"x": "f32[50] finite"}),
        (lambda x: x.unique(), {"x": "i32[50] 0..60"}),
        (lambda x, n: x[:n], {"x": "f32[50]", "n": "i64[] 1..50"}),
    ],
    ids=["mask", "unique", "slice"],
)
def test_define_refuses_an_output_whose_shape_depends_on_the_data(torch, reference, inputs):
    with pytest.raises(kernelproof.InputError, match=r"the shape of out depends on the data.*pad it"):
        kernelproof.define(reference, inputs=inputs)


def test_a_special_call_that_changes_the_shape_is_left_out(torch):
    problem = kernelproof.define(lambda x: x[~x.isnan()], inputs={"x": "f32[50]"})
    verdict = kernelproof.check(lambda x: x.clone(), problem)
    assert verdict.passed
    assert "left out: NaN (the reference: the shape of out depends on the data" in verdict.note

"""Scales, epilogues, attention, convolution and the norms: correct kernels pass, and every output is checked."""

import functools

import numpy as np
import pytest
from random_problems import KINDS, random_of

import kernelproof
from kernelproof import InputError, check
from kernelproof.backends import load_backend
from kernelproof.devices.numpy_arrays import HOST
from kernelproof.numerics.declarations import DECLARATIONS
from kernelproof.numerics.dot_products import MatrixUnits
from kernelproof.ops import REGISTRY, parse_problem
from kernelproof.ops.attention import numpy_kernel as attention
from kernelproof.ops.base import Pass
from kernelproof.ops.conv import numpy_kernel as conv
from kernelproof.ops.matmul import numpy_kernel as matmul
from kernelproof.ops.mutation import misreading
from kernelproof.ops.sample import Sample, Sampling
from kernelproof.plan.inputs import make_plan

SEVERAL_OUTPUTS = [
    "matmul:m=70,n=50,k=90,dtype=bf16,act=gelu,bias=f32,aux=bf16,amax=1",
    "matmul:m=70,n=50,k=90,dtype=f16,act=relu,aux=f16,backward=1,bias=f32,dbias=d",
    "attention:batch=2,heads=4,kv_heads=2,len=70,dim=32,dtype=f16,causal=1,backward=1",
    "conv:n=9,c=6,k=4,size=40x41,filter=3,stride=2,bias=1,dtype=bf16,backward=1",
    "layer_norm:rows=300,cols=70,dtype=bf16,backward=1",
    "group_norm:n=5,c=6,size=7x9,groups=2,backward=1",
]


def plain(line):
    problem = parse_problem(line)
    return problem.op.numpy_kernel(problem)


def samples_of(problem, **sampling):
    return (each for each in problem.op.samples(problem, HOST, Sampling(**sampling)) if isinstance(each, Sample))


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_a_correct_kernel_raises_no_false_alarm(kind, seed):
    problem = random_of(kind, 5000 + seed)
    assert parse_problem(str(problem)) == problem
    kernelproof.assert_correct(
        plain(str(problem)), str(problem), seed=seed, reference="expanded" if seed % 4 else "full"
    )


@pytest.mark.parametrize(
    ("line", "name"), [(line, each.name) for line in SEVERAL_OUTPUTS for each in parse_problem(line).outputs]
)
@pytest.mark.slow
def test_one_wrong_value_in_any_output_is_found_and_named(line, name):
    names = [each.name for each in parse_problem(line).outputs]

    @functools.wraps(kernel := plain(line))
    def damaged(*operands, **keywords):
        found = kernel(*operands, **keywords)
        target = keywords[name] if name in keywords else found[name if isinstance(found, dict) else names.index(name)]
        target[(-1,) * target.ndim] += 1 + abs(target[(-1,) * target.ndim]) / 4
        return found

    verdict = check(damaged, line)
    assert verdict.wrong == 1
    assert f"{name}[" in str(verdict)


@pytest.mark.parametrize("seed", range(20))
def test_the_signs_of_copies_never_cancel_a_weight_gradient(seed):
    problem = parse_problem("conv:n=8,c=2,k=2,size=9,filter=3,backward=w")
    (answer,) = next(samples_of(problem, seed=seed)).answers["dw"]
    assert answer.content.excludes_zero.any()


def test_a_declared_narrow_sum_may_overflow_before_its_activation():
    def kernel(a, b, act):
        sums = (a.astype("f4") @ b.astype("f4")).astype("f2").astype("f4")
        return (sums / (1 + np.exp(-sums))).astype("f2")

    kernelproof.assert_correct(kernel, "matmul:m=64,n=64,k=64,dtype=f16,act=swish,partials=f16")


@pytest.mark.parametrize("keys", ["m=1,n=16,k=16", "m=40,n=40,k=1", "m=1,n=16,k=16,dtype=bf16,act=relu"])
def test_a_sum_may_overflow_before_its_output_scale(keys):
    line = f"matmul:{keys},scale_d=1"
    kernelproof.assert_correct(plain(line), line)


@pytest.mark.parametrize("op", REGISTRY)
@pytest.mark.slow
def test_each_operations_smoke_cases_pass_and_its_other_suites_parse(op):
    for line in kernelproof.problems("smoke", op=op):
        kernelproof.assert_correct(plain(line), line)
    assert len(make_plan([f"edges:{op}"]).cases) > 50
    sizes = [
        max(each.size for each in (*case.problem.inputs, *case.problem.outputs))
        for case in make_plan([f"huge:{op}"]).cases
    ]
    assert {(size > 2**30) + (size > 2**31) + (size > 2**32) for size in sizes} >= {1, 2, 3}


def test_a_plain_selection_of_a_suite_holds_only_plain_matmuls():
    chosen = map(parse_problem, kernelproof.problems("edges", dtype="bf16", layout="nt"))
    assert {each.name for problem in chosen for each in (*problem.inputs, *problem.outputs)} == {"a", "b", "c", "out"}


@pytest.mark.parametrize("op", [op for op in REGISTRY if op != "matmul"])
@pytest.mark.slow
def test_no_edge_case_would_accept_zeros(op):
    for case in make_plan([f"edges:{op}"]).cases[::7]:
        problem = case.problem
        samples = [
            each for each in samples_of(problem, units=MatrixUnits(truncate=True)) if each.call.kind is not Pass.SPECIAL
        ]
        for name in (each.name for each in problem.outputs if not problem.may_be_zero(each.name)):
            assert any(each.content.excludes_zero.any() for sample in samples for each in sample.answers[name]), case.id


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("attention:heads=6,kv_heads=4,len=8,dim=8", "kv_heads=4 does not divide heads=6"),
        ("attention:len=8", "no dim is given"),
        ("conv:c=4,k=4,size=5x5,filter=7", "the filter is larger"),
        ("conv:c=4,k=4,size=5x5,filter=3,backward=bias", "unknown input 'bias'"),
        ("group_norm:n=1,c=6,size=4,groups=4", "groups=4 does not divide c=6"),
        ("matmul:m=4,n=4,k=3,dtype=f4e2m1,pack=1,layout=nt", "fills no whole bytes"),
        ("matmul:m=4,n=4,k=4,fast_acc=1", "is for FP8 inputs"),
    ],
)
def test_keys_that_contradict_each_other_are_refused(line, message):
    with pytest.raises(InputError, match=message):
        parse_problem(line)


@pytest.mark.torch
@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("kind", [kind for kind in KINDS if "matmul" not in kind])
@pytest.mark.slow
def test_torch_in_f64_agrees_with_our_references(kind, seed):
    # Channels-last group_norm has a real fault, and torch's rms_norm has no bias.
    lacking = {"group_norm": ["layout"], "rms_norm": ["bias"]}.get(kind, [])
    drawn = random_of(
        kind, 6000 + seed, without=["params", *DECLARATIONS, *REGISTRY[kind].schema.operand_keys, *lacking]
    )
    fields = drawn.fields()
    if fields.get("causal") and fields.get("mask"):
        del fields["causal"]
    problem = drawn.from_fields(fields | {"dtype": "f64"})
    kernel = load_backend("torch:math").variant_for(problem, False)
    kernelproof.assert_correct(kernel, str(problem), arrays="torch")


@pytest.mark.torch
def test_a_forward_kernel_is_differentiated_by_autograd():
    import torch

    line = "layer_norm:rows=9,cols=40,weight=0,backward=1"
    kernelproof.assert_correct(lambda x: torch.layer_norm(x, [40]), line, arrays="torch")
    verdict = check(lambda x: (x - x.mean(1, True).detach()) / x.std(1, False, True), line, arrays="torch")
    assert "of dx" in verdict.reason


@pytest.mark.parametrize(
    "amax",
    [lambda d: d.max(), lambda d: abs(d[..., :-1, :]).max(), lambda d: abs(d[..., :-1]).max()],
    ids=["sign", "row", "column"],
)
@pytest.mark.parametrize("keys", ["", "batch=3", "batch=3,view_b=broadcast_batch,alpha=-2"])
@pytest.mark.slow
def test_an_amax_that_misses_part_of_the_output_is_caught(amax, keys):
    line = f"matmul:m=600,n=500,k=64,amax=1,{keys}"

    @functools.wraps(right := plain(line))
    def kernel(a, b, out, **given):
        right(a, b, out=out, **given)
        return {"amax": np.asarray(amax(out))}

    assert check(right, line)
    assert "of amax" in check(kernel, line).reason


@pytest.mark.parametrize(
    ("line", "plant"),
    [
        (
            "attention:len=100,dim=64,dtype=bf16,logits=bf16",
            functools.partial(attention.kernel, weigh=lambda x: np.exp(x - np.maximum(x.max(-1, keepdims=True), 0))),
        ),
        (
            "attention:len=100,dim=64,dtype=bf16,partials=bf16",
            misreading(attention.kernel, v=lambda v: v.astype("f4") * 1.05),
        ),
        ("conv:c=8,k=8,size=9x9,filter=3", misreading(conv.kernel, x=lambda x: x.clip(-1000, 1000))),
        (
            "conv:c=8,k=8,size=9x9,filter=3,dtype=f16,algo=direct",
            misreading(conv.kernel, x=lambda x: x * (abs(x) >= 2**-14)),
        ),
        (
            "matmul:m=64,n=64,k=256,dtype=f8e4m3,out=bf16,scale=mx",
            misreading(matmul.kernel, scale_a=lambda s: s.astype("f4").clip(0, 2**15)),
        ),
    ],
    ids=["maximum from 0", "5% too large", "clamped", "flushed", "scales in f16"],
)
def test_faults_at_the_ends_of_a_range_are_caught_whatever_is_declared(line, plant):
    assert check(plain(line), line)
    assert check(plant(parse_problem(line)), line).wrong


@pytest.mark.torch
def test_declared_rounding_does_not_hide_a_gradient_that_ignores_the_statistics():
    def kernel(x):
        wide = x.float()
        return ((wide - wide.mean((0, 2), True).detach()) / (wide.var((0, 2), False, True).detach() + 1e-5).sqrt()).to(
            x.dtype
        )

    assert check(
        kernel, "batch_norm:n=16,c=4,size=3136,weight=0,backward=1,dtype=bf16,partials=bf16", arrays="torch"
    ).wrong


def test_a_keyword_that_the_kernel_lacks_may_be_the_cause():
    right = plain("attention:len=20,dim=16")
    assert (
        "perhaps the kernel ignores `causal`"
        in check(lambda q, k, v: right(q, k, v, 0.25, False), "attention:len=20,dim=16,causal=1").cause
    )


@pytest.mark.parametrize("op", sorted(REGISTRY.keys() - {"matmul"}))
def test_the_maps_of_a_huge_case_are_far_smaller_than_its_operands(op):
    for line in kernelproof.problems("huge", op=op):
        problem = parse_problem(line)
        for operand in (*problem.inputs, *problem.outputs):
            assert max(operand.shape) <= max(2**20, operand.size // 64), (line, operand.name)


@pytest.mark.parametrize(("line", "axis"), [("layer_norm:rows=8,cols=16", 0), ("attention:heads=3,len=4,dim=8", 1)])
def test_the_nan_of_a_short_axis_moves_with_the_seed(line, axis):
    places = set()

    @functools.wraps(right := plain(line))
    def spy(x, *operands, **keywords):
        places.update(np.argwhere(np.isnan(x))[:, axis])
        return right(x, *operands, **keywords)

    assert all(check(spy, line, seed=seed) for seed in range(10))
    assert len(places) >= 3


@pytest.mark.parametrize("shift", range(12, 36, 2))
def test_a_convolutions_positions_do_not_stay_twins(shift):
    line = "conv:n=4,c=64,k=2,size=56x56,filter=1"

    def kernel(x, w):
        with np.errstate(all="ignore"):
            out = np.einsum("nchw,kc->nkhw", x, w[..., 0, 0])
        out[..., -1] = out[..., -1 - shift]
        return out

    assert check(kernel, line).wrong

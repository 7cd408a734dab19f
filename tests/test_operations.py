"""Scales, epilogues, attention, convolution and the norms: correct kernels pass, and every output is checked."""

import functools

import numpy as np
import pytest
from random_problems import KINDS, random_of

import kernelproof
from kernelproof import InputError, check
from kernelproof.backends import load_backend, numpy_backend
from kernelproof.ops import OPERATIONS, parse_problem
from kernelproof.ops.base import Pass, Sampling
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
    return numpy_backend.kernel_for(parse_problem(line))


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("kind", KINDS[1:])
def test_a_correct_kernel_raises_no_false_alarm(kind, seed):
    problem = random_of(kind, 5000 + seed)
    assert parse_problem(str(problem)) == problem
    kernelproof.assert_correct(
        plain(str(problem)), str(problem), seed=seed, reference="expanded" if seed % 4 else "full"
    )


@pytest.mark.parametrize(
    ("line", "name"), [(line, each.name) for line in SEVERAL_OUTPUTS for each in parse_problem(line).outputs]
)
def test_one_wrong_value_in_any_output_is_found_and_named(line, name, quiet_numpy):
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
    (answer,) = next(problem.trials(Sampling(seed, 1, False, False))).answers("dw")
    assert answer.content.rejects_blanks


def test_a_declared_narrow_sum_may_overflow_before_its_activation(quiet_numpy):
    def kernel(a, b, act):
        sums = (a.astype("f4") @ b.astype("f4")).astype("f2").astype("f4")
        return (sums / (1 + np.exp(-sums))).astype("f2")

    kernelproof.assert_correct(kernel, "matmul:m=64,n=64,k=64,dtype=f16,act=swish,partials=f16")


@pytest.mark.parametrize("op", OPERATIONS)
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


@pytest.mark.parametrize("op", [op for op in OPERATIONS if op != "matmul"])
def test_no_edge_case_would_accept_zeros(op):
    for case in make_plan([f"edges:{op}"]).cases[::7]:
        problem = case.problem
        trials = [each for each in problem.trials(Sampling(0, 1, False, True)) if each.kind is not Pass.SPECIAL]
        for name in (each.name for each in problem.outputs if not problem.may_be_zero(each.name)):
            assert any(each.content.rejects_blanks for trial in trials for each in trial.answers(name)), case.id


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
@pytest.mark.parametrize("kind", KINDS[3:])
def test_torch_in_f64_agrees_with_our_references(kind, seed):
    drawn = random_of(kind, 6000 + seed)
    # Channels-last group_norm has a real fault.
    fields = {
        key: value for key, value in drawn.fields().items() if key not in ("params", "layout" * (kind == "group_norm"))
    }
    if fields.get("causal") and fields.get("mask"):
        del fields["causal"]
    problem = drawn.from_fields(fields | {"dtype": "f64"})
    kernel = load_backend("torch:math").kernel_for(problem, False)
    kernelproof.assert_correct(kernel, str(problem), arrays="torch")


@pytest.mark.torch
def test_a_forward_kernel_is_differentiated_by_autograd():
    import torch

    line = "layer_norm:rows=9,cols=40,weight=0,backward=1"
    kernelproof.assert_correct(lambda x: torch.layer_norm(x, [40]), line, arrays="torch")
    verdict = check(lambda x: (x - x.mean(1, True).detach()) / x.std(1, False, True), line, arrays="torch")
    assert "of dx" in verdict.reason

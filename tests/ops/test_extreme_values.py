"""`values=extreme`: inputs near the ends of their range, with a true result within it."""

import numpy as np
import pytest
from random_problems import KINDS, random_of

from kernelproof import check
from kernelproof.devices import open_device
from kernelproof.devices.numpy_arrays import HOST
from kernelproof.ops import parse_problem
from kernelproof.ops.sample import Sampling
from kernelproof.verify import trust
from kernelproof.verify.causes import ON_THE_WAY
from kernelproof.verify.sample_stream import SampleStream
from kernelproof.verify.symptoms import symptom


def extreme(line):
    return parse_problem(f"{line},values=extreme")


def textbook(line):
    """Without the key, an operation's NumPy kernel takes the plain formula in the accumulator's type."""
    problem = parse_problem(line)
    return problem.op.numpy_kernel(problem)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_the_numpy_kernel_passes_on_random_problems(kind):
    problems = (random_of(kind, seed) for seed in range(1000))
    small = (each for each in problems if sum(spec.size for spec in each.operands.values()) < 20_000)
    for problem in map(extreme, [next(small) for _ in range(6)]):
        assert (verdict := check(problem.op.numpy_kernel(problem), problem)), verdict


@pytest.mark.parametrize("dtype", ["f64", "f32", "bf16"])
@pytest.mark.parametrize(
    ("line", "distribution"),
    [
        ("layer_norm:rows=5,cols=33", "x whose squares overflow"),
        ("rms_norm:rows=5,cols=33,backward=1", "x whose squares overflow"),
        ("group_norm:n=2,c=4,size=9,groups=2", "x whose squares overflow"),
        ("batch_norm:n=2,c=40,size=9,training=0", "a mean near the largest value"),
        ("attention:len=9,dim=16,causal=1", "q·k that overflows before the scale"),
        ("attention:len=9,dim=16,scale=1", "V near the largest value"),
        ("attention:len=9,dim=4,scale=1,backward=1", "V near the largest value"),
        ("matmul:m=1,n=1,k=9,alpha=0.7", "a product that overflows before alpha"),
        ("matmul:m=300,n=5,k=9,alpha=-0.001,beta=1", "a product that overflows before alpha"),
        ("conv:n=2,c=2,k=16,size=30,filter=3,bias=1,backward=1", "huge grad times tiny x and w"),
    ],
)
@pytest.mark.slow
def test_a_textbook_formula_fails_only_if_asked_and_with_one_symptom(line, distribution, dtype):
    line = f"{line},dtype={dtype}"
    problem = extreme(line)
    assert check(textbook(line), line)
    assert check(problem.op.numpy_kernel(problem), problem)
    verdict = check(textbook(line), problem)
    assert (verdict.findings.failure.call.distribution, verdict.findings.declaration) == (distribution, "")
    assert symptom(problem, verdict) == f"{problem.name}: {ON_THE_WAY.name}"


def test_alpha_that_is_applied_first_overflows_on_huge_times_tiny():
    def kernel(a, b, alpha):
        return (alpha * a) @ b

    assert check(kernel, "matmul:m=9,n=9,k=9,alpha=4")
    assert "(huge a times tiny b)" in check(kernel, extreme("matmul:m=9,n=9,k=9,alpha=4")).reason


@pytest.mark.parametrize(("factor", "clamps", "passes"), [(1, True, True), (1.001, True, False), (1, False, False)])
def test_a_norm_in_f32_that_scales_its_rows_passes_and_the_bound_stays_tight(factor, clamps, passes):
    def kernel(x, weight, bias, eps):
        top = np.nan_to_num(abs(x), posinf=0).max(1, keepdims=True)
        exponent = np.maximum(np.frexp(top)[1], 0) if clamps else np.frexp(top)[1]  # Otherwise eps overflows.
        x = np.ldexp(x, -exponent)
        y = x / np.sqrt(np.mean(x * x, 1, keepdims=True) + np.ldexp(np.float32(eps), -2 * exponent))
        return y * weight * np.where(exponent > 100, np.float32(factor), 1) + bias

    problem = extreme("rms_norm:rows=9,cols=500,bias=1" if clamps else "rms_norm:rows=9,cols=500")
    verdict = check(lambda x, weight, eps, bias=0: kernel(x, weight, bias, eps), problem)
    assert (verdict.passed, verdict.cause) == (passes, None if passes else ON_THE_WAY.text), verdict


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("layer_norm:rows=3,cols=9,dtype=f16", "f32 holds the square of any f16"),
        ("batch_norm:n=3,c=2,size=9,running=1", "running_var would be out of range"),
        ("attention:len=3,dim=4,scale=2", "only a scale between 0 and 1"),
        ("matmul:m=3,n=3,k=3", "only an alpha between 0 and 7/8"),
        ("matmul:m=3,n=3,k=3,dtype=f16,out=f32,alpha=0.5", "it cannot be checked with"),
        ("matmul:m=3,n=3,k=3,dtype=i8", "they need inputs of 16 bits or more"),
    ],
)
def test_what_has_no_room_is_left_out_with_its_reason(line, reason):
    problem = extreme(line)
    verdict = check(problem.op.numpy_kernel(problem), problem)
    assert verdict.passed
    assert reason in verdict.note


@pytest.mark.parametrize("line", ["matmul:m=3,n=3,k=3", "matmul:n=3,k=3,groups=1+2", "rms_norm:rows=3,cols=3"])
def test_a_selection_has_it_only_if_it_names_the_key(line):
    wanted = {"group_axis": ["m"]}
    assert not extreme(line).is_asked_for(wanted)
    assert extreme(line).is_asked_for(wanted | {"values": ["extreme"]})


@pytest.mark.torch
@pytest.mark.parametrize(
    "line",
    [
        "matmul:m=9,n=11,k=40,dtype=bf16,alpha=0.5",
        "attention:heads=2,len=9,dim=8,dtype=bf16,causal=1",
        "conv:n=5,c=3,k=4,size=6x5,filter=3,dtype=bf16,padding=1",
        "layer_norm:rows=70,cols=9,dtype=f64,backward=1",
    ],
)
@pytest.mark.slow
def test_every_namespace_gives_the_same_calls(line, fused_engine):
    on_host = [each for each in SampleStream(extreme(line), HOST, Sampling()) if each.call.is_extreme]
    assert on_host
    for xp in (open_device("cpu", "torch").xp, fused_engine.xp):
        for host_sample in on_host:
            sample = host_sample.again(xp)
            assert trust.have_same_inputs(sample, host_sample), sample.call
            assert trust.have_same_answers(sample, host_sample), sample.call

"""What every registered operation must do, and a defined problem too."""

import functools
import inspect
from pathlib import Path

import numpy as np
import pytest
from support import on_any_arrays

import kernelproof
from kernelproof import InputError, check
from kernelproof.devices import open_device
from kernelproof.devices.numpy_arrays import HOST
from kernelproof.ops import all_operations, parse_problem
from kernelproof.ops.base import Pass
from kernelproof.ops.sample import Sampling
from kernelproof.verify import trust
from kernelproof.verify.bound_backend import BoundBackend
from kernelproof.verify.options import Options
from kernelproof.verify.peers import PEERS, peers_accept
from kernelproof.verify.sample_stream import SampleStream

PROBES = [f"{op.name}:{op.probe}" for op in all_operations()]
# These reach the parts of each operation's samples that its probe does not.
FURTHER = [
    "matmul:m=9,n=11,k=2000,dtype=bf16,beta=1,bias=bf16,act=gelu,aux=bf16,amax=1",
    "matmul:m=9,n=11,k=64,dtype=f4e2m1,out=bf16,scale=mx,pack=1,layout=nt,swizzle=128x4",
    "matmul:m=9,n=11,k=64,dtype=f16,sparse=b",
    "matmul:m=9,n=11,k=64,dtype=f16,dtype_b=i8,scale_b=row",
    "matmul:n=136,k=136,dtype=f8e4m3,groups=3+0+5,scale=1x128,scale_b=128x128",
    "attention:heads=4,kv_heads=2,len=70,dim=16,dtype=bf16,mask=add,backward=1",
    "attention:batch=9,heads=4,kv_heads=2,len=5,kv_len=40,dim=8,dtype=f16,softcap=5,varlen=1,kv_dtype=f8e4m3",
    "quantize:rows=300,cols=64,dtype=bf16,out=f4e2m1,scale=mx,exponent=up",
    "conv:n=6,c=20,k=4,size=9,filter=3,groups=2,bias=1,dtype=bf16,backward=1",
    "conv:n=13,c=2,k=2,size=300,filter=3,dtype=bf16,backward=w",
    "batch_norm:n=3,c=4,size=20,dtype=bf16,running=1",
    "group_norm:n=70,c=6,size=11,groups=2,dtype=bf16,backward=1",
]
SOURCE = Path(kernelproof.__file__).parent


def samples_of(problem, xp=HOST, seed=0):
    return list(SampleStream(problem, xp, Sampling(seed)))


def softmax_problem(**keys):
    torch = pytest.importorskip("torch")

    def reference(x, bias):
        return torch.softmax(x.float() + bias, -1).to(x.dtype)

    inputs, sizes = {"x": "bf16[rows,cols]", "bias": "f32[cols] -1..1"}, {"rows": 700, "cols": 50}
    return reference, kernelproof.define(reference, inputs=inputs, sizes=sizes, free=["rows"], **keys)


@pytest.mark.parametrize("line", PROBES)
def test_an_id_reads_back_and_each_key_refuses_nonsense(line):
    problem = parse_problem(line)
    assert parse_problem(str(problem)) == problem
    assert problem.fields().items() <= problem.fields(defaults=True).items()
    with pytest.raises(InputError, match=r"unknown key 'nonsense'.*; docs/reference/keys\.md explains them"):
        parse_problem(f"{line},nonsense=1")
    for key in problem.op.schema.keys:
        with pytest.raises(InputError, match=f"{key}=!"):
            problem.from_fields(problem.fields() | {key: "!"})


def test_each_probe_is_a_problem_of_its_own_operation():
    assert [parse_problem(line).op for line in PROBES] == all_operations()


@pytest.mark.parametrize("line", PROBES)
def test_its_numpy_kernel_passes(line):
    problem = parse_problem(line)
    assert problem.op.numpy_kernel, "give the operation's record a `numpy_kernel`"
    kernelproof.assert_correct(problem.op.numpy_kernel(problem), line)


@pytest.mark.parametrize("line", PROBES + FURTHER)
def test_every_call_covers_every_operand_once_with_new_data(line):
    problem = parse_problem(line)
    samples = samples_of(problem)
    assert {Pass.EXACT, Pass.ACCURACY} <= {sample.call.kind for sample in samples}
    for sample in samples:
        for specs, views in ((problem.inputs, sample.inputs), (problem.outputs, sample.answers)):
            for spec in specs:
                covered = np.zeros(spec.folded_shape, int)
                for view in views[spec.name]:
                    covered[tuple(slice(at, at + n) for at, n in zip(view.origin, view.shape, strict=True))] += 1
                assert (covered == 1).all(), spec.name
    assert trust.have_same_inputs(samples[0], samples_of(problem)[0])
    assert not trust.have_same_inputs(samples[0], samples[1])
    assert not trust.have_same_inputs(samples[0], samples_of(problem, seed=1)[0])


@pytest.mark.torch
@pytest.mark.parametrize("line", [*PROBES, *FURTHER, "defined"])
@pytest.mark.slow
def test_one_seed_gives_the_same_bits_in_every_namespace(line, fused_engine):
    problem = softmax_problem(backward=["x"])[1] if line == "defined" else parse_problem(line)
    on_host = samples_of(problem, seed=5)
    for xp in (open_device("cpu", "torch").xp, fused_engine.xp):
        for sample, host_sample in zip(samples_of(problem, xp, seed=5), on_host, strict=True):
            assert sample.xp is xp
            assert trust.have_same_inputs(sample, host_sample), sample.call
            assert line == "defined" or trust.have_same_answers(sample, host_sample), sample.call


@pytest.mark.torch
@pytest.mark.parametrize("line", PROBES)
@pytest.mark.slow
def test_a_correct_kernel_passes_on_a_gpu_and_one_wrong_value_does_not(line, fused_check, fused_engine):
    right = on_any_arrays(parse_problem(line), fused_engine.device)

    @functools.wraps(right)
    def wrong(*operands, **keywords):
        found = right(*operands, **keywords)
        out = (found or keywords)[parse_problem(line).output.name]
        last = float(out[(-1,) * out.ndim])
        out[(-1,) * out.ndim] = -1 - last if last > 0 else 1 - last
        return found

    assert fused_check(right, line)
    assert fused_check(wrong, line).wrong == 1


@pytest.mark.torch
@pytest.mark.slow
def test_a_defined_problem_is_solved_on_the_gpu_if_its_reference_runs_there(fused_check, monkeypatch):
    reference, problem = softmax_problem(backward=["x"])
    assert fused_check(lambda x, bias: reference(x, bias) * 1.1, problem).wrong
    monkeypatch.setattr(HOST, "apply", None)
    verdict = fused_check(reference, problem, seed=1)
    assert (verdict.passed, verdict.findings.slow_path) == (True, ""), verdict


@pytest.mark.torch
@pytest.mark.parametrize("line", PROBES)
def test_the_torch_backend_checks_it_or_says_why_not(line):
    problem = parse_problem(line).declaring(["partials", "subnormals"])
    verdict = BoundBackend.choose("torch:math", "cpu", None).check(problem, Options())
    assert verdict.passed or (verdict.outcome == "unsupported" and "torch" in verdict.reason), verdict


@pytest.mark.parametrize("op", all_operations(), ids=lambda op: op.problem_class.__name__)
def test_it_has_planted_faults_and_correct_controls(op):
    assert op.mutants, "give the operation's record `mutants`"
    own = [mutant for mutant in op.mutants() if parse_problem(mutant.problem).op is op]
    assert any(mutant.fault for mutant in own), "plant at least one fault"
    assert not all(mutant.fault for mutant in own), "add a correct kernel, as a mutant whose `fault` is empty"


@pytest.mark.parametrize("line", PROBES)
def test_the_tolerance_rules_of_selftest_can_judge_it(line):
    """They take the NumPy kernel in f64 for the truth, so `dtype` must take that type."""
    problem = parse_problem(line)
    accepted = peers_accept(problem.op.numpy_kernel(problem), problem, repeat=1, seed=0)
    assert (tuple(accepted), accepted["2x baseline"]) == (PEERS, True)


@pytest.mark.parametrize("line", [*PROBES, pytest.param("defined", marks=pytest.mark.torch)])
def test_the_kernel_is_at_most_eight_of_our_frames_below_the_caller(line):
    depths = []

    def kernel(*operands, **keywords):
        depths.append(sum(Path(frame.filename).is_relative_to(SOURCE) for frame in inspect.stack(0)))
        raise kernelproof.Unsupported

    with pytest.raises(AssertionError):
        kernelproof.assert_correct(kernel, softmax_problem()[1] if line == "defined" else line)
    assert 0 < max(depths) <= 8


@pytest.mark.parametrize("line", PROBES)
def test_a_kernel_that_does_nothing_fails(line):
    def kernel(*operands, **keywords):
        pass

    # It names every output, so that it is given them and need not return them.
    operands, keywords = inspect.signature(kernel).parameters.values()
    outputs = [inspect.Parameter(spec.name, inspect.Parameter.KEYWORD_ONLY) for spec in parse_problem(line).outputs]
    kernel.__signature__ = inspect.Signature([operands, *outputs, keywords])
    assert check(kernel, line).cause.startswith("never written")

"""Screening gives the verdicts of the plain path: on a GPU if there is one, else in Triton's interpreter."""

import functools
import os
import random
import subprocess
import sys

import numpy as np
import pytest
from support import why_no_gpu

from kernelproof import Unsupported
from kernelproof.backends.numpy_backend import kernel_for
from kernelproof.devices import open_device
from kernelproof.devices.sweep import Sweeper
from kernelproof.ops import parse_problem
from kernelproof.verify.calling import Caller
from kernelproof.verify.check import sampling_on
from kernelproof.verify.options import Options
from kernelproof.verify.passes import run_passes
from kernelproof.verify.rig import Rig

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.torch, pytest.mark.triton, pytest.mark.filterwarnings("ignore::DeprecationWarning:triton")]
PROBLEMS = [
    "matmul:m=33,n=31,k=9,dtype=f16,beta=2,c=inplace,ldd=+3,offset_a=1",
    "matmul:m=31,n=70,k=3,dtype=f64,batch=3,layout=tnt,view_b=broadcast_batch,view_a=batch_middle,beta=1",
    "matmul:m=1,n=9,k=20,dtype=i8,view_a=step",
    "matmul:m=31,n=33,k=32,dtype=f8e4m3,layout=nt,scale=row",
    "matmul:m=31,n=33,k=5,act=gelu,aux=f16,bias=f32",
]

AHEAD_OF_TIME = """
import triton
from triton.backends.compiler import GPUTarget
from kernelproof.devices.batched import _sweep

constants = {"MOST_TASKS": 64, "LANE_BITS": 10}
signature = {"words": "*i64", "counters": "*i64", "first": "i32", "count": "i32", "slot": "i32"}
source = triton.compiler.ASTSource(_sweep, signature | dict.fromkeys(constants, "constexpr"), constants)
assert triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"num_warps": 8}).asm["cubin"]
"""


def correct(problem):
    """Our NumPy kernel, on tensors."""
    formats = {each.name: each.format for each in (*problem.inputs, *problem.outputs)} | {"c": problem.output.format}

    def kernel(a, b, *, out, aux=None, amax=None, **given):
        tensors = {"a": a, "b": b, "out": out, "aux": aux, "amax": amax, **given}
        arrays = {
            name: value.view(getattr(torch, formats[name].bits_dtype.name))
            .cpu()
            .numpy()
            .copy()
            .view(formats[name].dtype)
            for name, value in tensors.items()
            if torch.is_tensor(value)
        }
        found = kernel_for(problem)(arrays.pop("a"), arrays.pop("b"), **{**given, **arrays})
        for each in problem.outputs:
            value = found[each.name] if isinstance(found, dict) and each.name != "out" else arrays[each.name]
            bits = torch.from_numpy(np.array(value).view(each.format.bits_dtype))
            tensors[each.name].view(bits.dtype).copy_(bits)

    return kernel


class Variants:
    def __init__(self, kernels):
        self.kernels = kernels

    def __call__(self, a, b, *, out, aux=None, amax=None, **given):
        next(iter(self.kernels.values()))(a, b, out=out, aux=aux, amax=amax, **given)

    def variants(self, most):
        return next(iter(self.kernels)), dict(list(self.kernels.items())[1:])


def verdict(line, kernels, *, screened=True, ordered=False, **options):
    problem, device = parse_problem(line), open_device("cpu" if why_no_gpu() else "cuda", "torch")
    kernel, options = Variants(kernels), Options(**options)
    kernel.is_ordered = ordered
    rig = Rig(problem, Caller(kernel, problem), Sweeper(device), screened=screened)
    return run_passes(rig, sampling_on(device.target, options), kernel, options)


def counted(kernel):
    @functools.wraps(kernel)
    def counting(*operands, **keywords):
        counting.calls += 1
        kernel(*operands, **keywords)

    counting.calls = 0
    return counting


def damaging(kernel, name, place):
    """Flips a high bit of the element that lies `place(tensor)` elements after an operand's first."""

    def damaged(a, b, **keywords):
        kernel(a, b, **keywords)
        tensor = {"a": a, "b": b, **keywords}[name]
        bits = tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))
        bits.as_strided((1,), (1,), tensor.storage_offset() + place(tensor)).bitwise_xor_(1 << 8 * bits.itemsize - 2)

    return damaged


def last(tensor):
    return sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))


@pytest.mark.parametrize("line", PROBLEMS)
def test_screening_passes_a_correct_kernel_at_once_and_misses_no_damage(line):
    problem = parse_problem(line)
    kernels = {"right": counted(good := correct(problem))}
    for each in (*problem.inputs[:2], *problem.outputs):
        kernels[f"{each.name} itself"] = damaging(good, each.name, last)
    kernels["after out"] = damaging(good, "out", lambda tensor: last(tensor) + 1)
    kernels["before a"] = damaging(good, "a", lambda tensor: -1)
    kernels["unwritten"] = lambda *operands, **keywords: None
    quick = verdict(line, kernels)
    assert kernels["right"].calls == len(list(problem.trials(sampling_on("cpu", Options()))))
    assert str(quick) == str(verdict(line, kernels, screened=False))
    assert [name for name in kernels if f"wrong: {name}\n" not in str(quick)] == ["right"]


@pytest.mark.parametrize("ordered", [False, True])
def test_a_write_into_padding_is_found(ordered):
    kernel = damaging(correct(parse_problem(PROBLEMS[0])), "out", lambda tensor: tensor.shape[1])
    assert "in its padding" in verdict(PROBLEMS[0], {"": kernel}, ordered=ordered).reason


def screened_verdict(line, kernel):
    problem, device = parse_problem(line), open_device("cpu" if why_no_gpu() else "cuda", "torch")
    rig = Rig(problem, Caller(kernel, problem), Sweeper(device), screened=True)
    return run_passes(rig, sampling_on(device.target, Options()), None, Options())


@pytest.mark.parametrize("keys", ["", ",beta=1,c=inplace"])
def test_what_a_kernel_returns_is_judged_as_it_lies_in_memory(keys):
    def returning(change):
        return lambda a, b, c=0: change(a @ b + c)

    line = f"matmul:m=33,n=35,k=9{keys}"
    assert screened_verdict(line, returning(lambda d: d.T.contiguous().T)).passed
    assert screened_verdict(line, returning(lambda d: d[:1].expand_as(d))).wrong > 30 * 30


@pytest.mark.parametrize("ordered", [False, True])
def test_a_call_whose_tables_are_too_large_takes_the_plain_path(ordered, monkeypatch):
    monkeypatch.setattr("kernelproof.devices.batched._MOST_BYTES", 0)
    good = correct(parse_problem(PROBLEMS[0]))
    assert verdict(PROBLEMS[0], {"": good}, ordered=ordered).passed
    assert verdict(PROBLEMS[0], {"": damaging(good, "out", last)}, ordered=ordered).wrong == 1


def test_a_correct_kernel_needs_no_closer_look(monkeypatch):
    monkeypatch.delattr(Rig, "wrong_outputs")
    for line in PROBLEMS:
        assert verdict(line, {"": correct(parse_problem(line))}).passed


def test_a_fault_that_does_not_come_again_still_fails():
    good, turns = correct(parse_problem(PROBLEMS[2])), iter(range(99))
    bad = damaging(good, "out", last)
    found = verdict(
        PROBLEMS[2], {"": lambda *a, **k: (bad if next(turns) == 1 else good)(*a, **k)}, ordered=True, repeat=3
    )
    assert not found.passed
    assert all(text in str(found) for text in ("1 of 3 runs", "repeats 2", "a second check on the same data"))


def test_a_race_in_one_of_300_variants_is_named():
    line, draw = "matmul:m=16,n=16,k=8", random.Random(0)

    def good(a, b, out, **_):
        torch.matmul(a, b, out=out)

    bad = damaging(good, "out", last)
    kernels = dict.fromkeys((f"v{number}" for number in range(300)), good)
    kernels["v217"] = lambda *operands, **keywords: (bad if draw.random() < 1 / 3 else good)(*operands, **keywords)
    found = verdict(line, kernels, screened=not why_no_gpu(), repeat=12)
    assert (found.reason.partition(",")[0], "repeats" in str(found)) == ("with v217", True)
    assert verdict(line, kernels, screened=False, repeat=12, solutions="20").passed


@pytest.mark.parametrize("screened", [False, True])
def test_each_variant_is_judged_by_its_own_arithmetic(screened):
    def halves(a, b, out, **_):
        parts = [(a[:, part].float() @ b[part].float()).half() for part in (slice(32), slice(32, None))]
        out.copy_(parts[0] + parts[1])

    def whole(a, b, out, **_):
        out.copy_(a.float() @ b.float())

    def refusing(*operands, **keywords):
        raise Unsupported("not this one")

    declared, line = counted(halves), "matmul:m=32,n=32,k=64,dtype=f16"
    declared.declares = ("partials",)
    kernels = {"whole": whole, "declared": declared, "refusing": refusing}
    assert verdict(line, kernels, screened=screened).passed
    assert declared.calls >= 3
    found = verdict(line, kernels | {"undeclared": halves}, screened=screened)
    assert (found.problem, found.reason.partition(",")[0]) == (line, "with undeclared")
    assert verdict(line, kernels | {"undeclared": halves}, screened=screened, variant="declared").passed


def test_a_result_with_no_memory_is_judged():
    assert screened_verdict(
        "matmul:m=8,n=8,k=8", lambda a, b: torch._efficientzerotensor((8, 8), device=a.device)
    ).wrong


def test_the_sweep_compiles_for_a_gpu():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    subprocess.run([sys.executable, "-c", AHEAD_OF_TIME], env=environment, check=True)

"""The loop of a check as it goes on a GPU: variants, damage of each kind, and faults that do not come again."""

import functools
import itertools
import random

import pytest
from support import on_any_arrays

import kernelproof
from kernelproof import SetupError, Unsupported, check
from kernelproof.ops import parse_problem
from kernelproof.ops.variant import Variant
from kernelproof.verify.check import check_variants
from kernelproof.verify.options import Options

torch = pytest.importorskip("torch")
define = kernelproof.define
pytestmark = pytest.mark.torch
PROBLEMS = [
    "matmul:m=33,n=31,k=9,dtype=f16,beta=2,c=inplace,ldd=+3,offset_a=1",
    "matmul:m=31,n=70,k=3,dtype=f64,batch=3,layout=tnt,view_b=broadcast_batch,view_a=batch_middle,beta=1",
    "matmul:m=1,n=9,k=20,dtype=i8,view_a=step",
    "matmul:m=31,n=33,k=32,dtype=f8e4m3,layout=nt,scale=row",
    "matmul:m=31,n=33,k=5,act=gelu,aux=f16,bias=f32",
]


def variants(kernels, declaring=()):
    first, *others = (
        Variant(kernel, name, ("partials",) if name in declaring else ()) for name, kernel in kernels.items()
    )
    return Variant(first.kernel, discover=lambda most: (first.name, others))


def counted(kernel):
    @functools.wraps(kernel)
    def counting(*operands, **keywords):
        counting.calls += 1
        return kernel(*operands, **keywords)

    counting.calls = 0
    return counting


def damaging(kernel, name, place):
    """Flips a high bit of the element that lies `place(tensor)` elements after an operand's first."""

    @functools.wraps(kernel)
    def damaged(a, b, **keywords):
        found = kernel(a, b, **keywords)
        tensor = {"a": a, "b": b, **keywords, **(found or {})}[name]
        bits = tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))
        bits.as_strided((1,), (1,), tensor.storage_offset() + place(tensor)).bitwise_xor_(1 << 8 * bits.itemsize - 2)
        return found

    return damaged


def last(tensor):
    return sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))


@pytest.mark.parametrize("line", PROBLEMS)
@pytest.mark.usefixtures("fused_check")
@pytest.mark.slow
def test_a_correct_variant_gets_each_call_once_and_no_damage_is_missed(line, fused_engine):
    problem = parse_problem(line)
    kernels = {"right": counted(good := on_any_arrays(problem, fused_engine.device))}
    for each in (*problem.inputs[:2], *problem.outputs):
        kernels[f"{each.name} itself"] = damaging(good, each.name, last)
    kernels["after out"] = damaging(good, "out", lambda tensor: last(tensor) + 1)
    kernels["before a"] = damaging(good, "a", lambda tensor: -1)
    kernels["unwritten"] = lambda *operands, **keywords: None
    findings = check_variants(variants(kernels), problem, fused_engine.device, Options(), explain=False).findings
    assert len(findings.calls) >= 3
    # A GPU repeats the call with the delay if loading a kernel has used that up.
    assert kernels["right"].calls - len(findings.calls) in ((0, 1) if fused_engine.device.is_gpu else (0,))
    assert (findings.right_variants, [each.variant for each in findings.failures]) == (("right",), list(kernels)[1:])


@pytest.mark.parametrize("line", PROBLEMS[::2])
def test_a_gpu_and_the_host_give_the_same_diagnosis(line, fused_check, fused_engine, monkeypatch):
    kernel = damaging(on_any_arrays(parse_problem(line), fused_engine.device), "out", last)
    fused = fused_check(kernel, line)
    monkeypatch.undo()
    on_host = check(kernel, line, device=fused_engine.device.name, arrays="torch", compare="host")
    assert fused.wrong == 1
    assert str(fused).partition("rerun")[0] == str(on_host).partition("rerun")[0]


def test_a_write_into_padding_is_found(fused_check, fused_engine):
    good = on_any_arrays(parse_problem(PROBLEMS[0]), fused_engine.device)
    assert "in its padding" in fused_check(damaging(good, "out", lambda tensor: tensor.shape[1]), PROBLEMS[0]).reason


@pytest.mark.parametrize("keys", ["", ",beta=1,c=inplace"])
def test_what_a_kernel_returns_is_judged_as_it_lies_in_memory(keys, fused_check):
    def returning(change):
        return lambda a, b, c=0: change(a @ b + c)

    line = f"matmul:m=33,n=35,k=9{keys}"
    assert fused_check(returning(lambda d: d.T.contiguous().T), line).passed
    assert fused_check(returning(lambda d: d[:1].expand_as(d)), line).wrong > 30 * 30


def test_a_result_with_no_memory_is_judged(fused_check):
    assert fused_check(lambda a, b: torch._efficientzerotensor((8, 8), device=a.device), "matmul:m=8,n=8,k=8").wrong


def test_a_passing_check_does_nothing_on_the_host(fused_check, fused_engine, monkeypatch):
    kernels = {line: on_any_arrays(parse_problem(line), fused_engine.device) for line in PROBLEMS}
    assert fused_check(kernels[PROBLEMS[0]], PROBLEMS[0])  # The first one has the host try the device.
    monkeypatch.setattr("kernelproof.devices.numpy_arrays.HOST.apply", None)
    monkeypatch.setattr("kernelproof.verify.harness.examine", None)
    for line, kernel in kernels.items():
        assert fused_check(kernel, line, seed=77)


def test_a_fault_that_does_not_come_again_still_fails(fused_check, fused_engine):
    good, turns = on_any_arrays(parse_problem(PROBLEMS[2]), fused_engine.device), itertools.count()
    bad = damaging(good, "out", last)
    found = fused_check(lambda a, b, out: (bad if next(turns) == 1 else good)(a, b, out=out), PROBLEMS[2], repeat=3)
    assert found.cause.startswith("intermittent")
    assert all(text in str(found) for text in ("1 of 3 runs", "repeats 2", "out[0, 8] ="))


@pytest.mark.slow
def test_a_race_in_one_of_300_variants_is_named(fused_check, fused_engine):
    line, draw = "matmul:m=16,n=16,k=8", random.Random(0)

    def good(a, b, out):
        torch.matmul(a, b, out=out)

    bad = damaging(good, "out", last)
    kernels = dict.fromkeys((f"v{number}" for number in range(300)), good)
    kernels["v217"] = lambda a, b, out: (bad if draw.random() < 1 / 3 else good)(a, b, out=out)
    found = fused_check(variants(kernels), line, repeat=12)
    assert (found.reason.partition(",")[0], "repeats" in str(found)) == ("with v217", True)
    first_twenty = Options(repeat=12, solutions="20")
    assert check_variants(variants(kernels), parse_problem(line), fused_engine.device, first_twenty).passed


def test_each_variant_is_judged_by_its_own_arithmetic(fused_check):
    def halves(a, b, out):
        parts = [(a[:, part].float() @ b[part].float()).half() for part in (slice(32), slice(32, None))]
        out.copy_(parts[0] + parts[1])

    def whole(a, b, out):
        out.copy_(a.float() @ b.float())

    def refusing(a, b, out):
        raise Unsupported("not this one")

    declared, line = counted(halves), "matmul:m=32,n=32,k=64,dtype=f16"
    kernels = {"whole": whole, "declared": declared, "refusing": refusing}
    assert fused_check(variants(kernels, ["declared"]), line).passed
    assert declared.calls >= 3
    with_a_wrong_one = variants(kernels | {"undeclared": halves}, ["declared"])
    found = fused_check(with_a_wrong_one, line)
    assert (found.problem, found.reason.partition(",")[0]) == (line, "with undeclared")
    assert fused_check(with_a_wrong_one, line, variant="declared").passed


def test_an_output_that_is_written_after_the_call_fails(fused_check, fused_engine, monkeypatch):
    pending, search = [], fused_engine.executor.search

    def late(a, b, out):
        pending.append(lambda: torch.matmul(a, b, out=out))

    def search_and_then_write(tasks):
        found = search(tasks)()
        while pending:
            pending.pop()()
        return lambda: found

    assert fused_check(lambda a, b: a @ b, "matmul:m=16,n=16,k=8")
    monkeypatch.setattr(fused_engine.executor, "search", search_and_then_write)
    assert "changed after the kernel had returned" in fused_check(late, "matmul:m=16,n=16,k=8").reason


def test_a_reference_that_reads_its_lengths_into_python_gets_each_calls_own(fused_check):
    def reference(x, lengths):
        return torch.stack([row[:length].sum() for row, length in zip(x, lengths.tolist(), strict=True)])

    seen = []
    problem = define(reference, inputs={"x": "f32[9,33] finite", "lengths": "i64[9] 1..33"})
    assert "tolist" in fused_check(reference, problem).note
    assert fused_check(lambda x, lengths: reference(x, (seen.append(lengths.clone()), seen[0])[1]), problem).wrong


def test_a_fault_that_first_shows_as_we_load_a_kernel_of_our_own_is_the_kernels(fused_check, fused_engine, monkeypatch):
    def unloadable(tasks):
        monkeypatch.setattr(fused_engine.device, "fault", lambda: RuntimeError("an illegal memory access"))
        raise SetupError("cuModuleLoadData failed with status 700")

    assert fused_check(lambda a, b: a @ b, "matmul:m=16,n=16,k=8")
    monkeypatch.setattr(fused_engine.executor, "search", unloadable)
    assert "an illegal memory access" in fused_check(lambda a, b: a @ b, "matmul:m=16,n=16,k=8").reason

"""Compilers, autotuned kernels, several backends side by side, and what stock PyTorch gets wrong."""

import csv
import gc
import importlib.util
import os
import shlex
import subprocess
import sys

import pytest
from support import EXAMPLES, by_id, journal

import kernelproof
from kernelproof.devices.buffer import Buffer
from kernelproof.ops import REGISTRY, parse_problem
from kernelproof.verify.bound_backend import BoundBackend
from kernelproof.verify.options import Options

pytestmark = pytest.mark.slow

SMALL = "matmul:m=33,n=48,k=64,dtype=f32"
CPU = ("--device", "cpu", "--triage", 0)
compiles = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning", "ignore::FutureWarning")

AHEAD_OF_TIME = """
import triton, triton.language as tl
from triton.backends.compiler import GPUTarget
from kernelproof.backends.triton_matmul import matmul_kernel

for target, dtype, out in [
    (("cuda", 90, 32), "fp8e4nv", "bf16"), (("cuda", 90, 32), "i8", "i32"), (("cuda", 80, 32), "fp32", "fp32"),
    (("cuda", 90, 32), "fp16", "fp16"), (("hip", "gfx942", 64), "bf16", "bf16"),
]:
    tensors = {"a": dtype, "b": dtype, "c": out, "out": out} | ({"scale_a": "fp32"} if "8e" in dtype else {})
    given = {name: f"*{kind}" for name, kind in tensors.items()} | {f"{name}_strides": ("i32",) * 3 for name in tensors}
    given |= dict.fromkeys("mnk", "i32") | dict.fromkeys(("alpha", "beta"), "i32" if out == "i32" else "fp32")
    signature = {name: given.get(name, "constexpr") for name in matmul_kernel.arg_names}
    constants = dict.fromkeys(signature.keys() - given.keys()) | matmul_kernel.configs[0].kwargs
    constants |= {"ACC": tl.int32 if out == "i32" else tl.float32, "PRECISION": "ieee", "RELU": True}
    triton.compile(triton.compiler.ASTSource(matmul_kernel.fn, signature, constants), target=GPUTarget(*target))
"""
TWO_LAUNCHES = """
import torch, triton, triton.language as tl

def wide_enough(configs, given, **_):
    return [config for config in configs if config.kwargs["TILE"] >= given["n"]]

configs = [triton.Config({"TILE": tile}) for tile in (32, 128)]

@triton.autotune(configs, ["n"], {"early_config_prune": wide_enough})
@triton.jit
def copy_row(x, y, n, TILE: tl.constexpr):
    at, inside = tl.program_id(0) * n + tl.arange(0, TILE), tl.arange(0, TILE) < n
    tl.store(y + at, tl.load(x + at, inside), inside)

def matmul(a, b):
    copies = torch.zeros_like(a), torch.zeros_like(b)
    for x, y in zip((a, b), copies):
        copy_row[(len(x),)](x, y, x.shape[1])
    return copies[0] @ copies[1]
"""


def check(backend, line):
    return BoundBackend.choose(backend, "cpu", None).check(parse_problem(line), Options())


@pytest.fixture
def register():
    import torch._dynamo

    def named(compiler):
        torch._dynamo.register_backend(compiler, name=f"test_{id(compiler)}")
        return f"torch-compile:test_{id(compiler)}"

    return named


@pytest.mark.triton
def test_the_one_config_that_is_wrong_below_16_rows_is_named(cli, tmp_path):
    cases = [f"matmul:m={m},n=40,k=40,dtype=f16" for m in (3, 17)]
    flags = ("--backend", f"{EXAMPLES}/triton_autotune.py:matmul", "--arrays", "torch", "--triage", 0)
    done = cli("run", *cases, *flags, "--out", "run")
    assert [by_id(tmp_path / "run")[case]["outcome"] for case in cases] == ["failed", "passed"]
    assert (done.stdout.count("wrong: matmul_kernel(TILE=16,"), done.stdout.count("right: matmul_kernel(")) == (1, 2)
    rerun = shlex.split(done.stdout.partition("rerun   kernelproof ")[2].splitlines()[0])
    assert cli(*rerun[:-1], rerun[-1].replace("TILE=16", "TILE=32")).returncode == 0


@pytest.mark.triton
def test_configs_are_checked_if_triton_is_imported_late_and_pruned_for_each_launch(cli, tmp_path):
    (tmp_path / "tuned.py").write_text(TWO_LAUNCHES)
    late = "def matmul(a, b, out):\n    import triton_autotune\n    triton_autotune.matmul(a, b, out)"
    (tmp_path / "late.py").write_text(late)
    flags = ("matmul:m=3,n=100,k=16", "--arrays", "torch", "--triage", 0)
    assert "TILE=16" in cli("run", *flags, "--backend", "late.py:matmul", PYTHONPATH=str(EXAMPLES)).stdout
    assert cli("run", *flags, "--backend", "tuned.py:matmul").returncode == 0


@pytest.mark.triton
def test_our_triton_matmul_compiles_for_gpus():
    """The interpreter accepts much that the compiler does not."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    subprocess.run([sys.executable, "-c", AHEAD_OF_TIME], env=environment, check=True)


@pytest.mark.triton
def test_our_triton_matmul_passes_with_every_config(cli):
    cases = [
        f"{SMALL},batch=2,layout=tnt,beta=2,lda=+1",
        "matmul:m=3,n=32,k=80,dtype=f8e4m3,out=f16,scale=row,bias=f16,act=relu",
        f"{SMALL},beta=1.3,c=inplace",
    ]
    assert cli("run", *cases, "--backend", "triton").stdout.splitlines()[-1].startswith("3 passed in")


@pytest.mark.gpu
@compiles
def test_a_type_that_triton_lacks_for_the_chip_is_no_fault_of_inductors():
    import torch

    if torch.version.hip:
        pytest.skip("Triton has the FNUZ types for AMD's chips")
    problem = parse_problem("quantize:rows=16,cols=256,dtype=f16,out=f8e4m3fnuz,scale=1x64")
    verdict = BoundBackend.choose("torch-compile", "cuda", None).check(problem, Options())
    assert verdict.outcome == "unsupported"
    assert verdict.reason.startswith("Triton has no type")


@pytest.mark.torch
@compiles
def test_a_compiler_is_checked_and_a_fall_back_to_eager_is_no_pass(register):
    def with_sums(graph, examples):
        return lambda a, b: [(a[:, :, None] * b).sum(1)]

    def loses_a_term(graph, examples):
        return lambda a, b: [(a[:, :, None] * b)[:, 1:].sum(1)]

    def gives_up(graph, examples):
        raise NotImplementedError("no such kernel")

    assert check(register(with_sums), SMALL).passed
    assert "1 term is missing" in check(register(loses_a_term), SMALL).cause
    assert (
        check(register(lambda graph, examples: graph.forward), SMALL).reason
        == "the compiler leaves aten::mm to eager PyTorch"
    )
    with importlib.import_module("torch._dynamo").config.patch(suppress_errors=True):
        assert check(register(gives_up), SMALL).outcome == "failed"


@pytest.mark.torch
@compiles
def test_a_compiler_that_is_wrong_only_with_dynamic_shapes_fails(register):
    def compiler(graph, examples):
        is_dynamic = len(examples) > 2  # The sizes are arguments too.

        def compiled(*arguments):
            a, b = (each for each in arguments if not isinstance(each, int))
            return [(a[:, :, None] * b)[:, is_dynamic:].sum(1)]

        return compiled

    verdict = check(register(compiler), SMALL)
    assert verdict.reason.startswith("with dynamic, ")
    assert "dynamic=True" in verdict.cause
    assert "--variant dynamic" in verdict.reproducer


@pytest.mark.torch
@compiles
@pytest.mark.parametrize("name", ["attention", "conv", "layer_norm"])
def test_an_operation_names_the_operators_that_may_not_be_left_to_eager(register, name):
    verdict = check(register(lambda graph, examples: graph.forward), f"{name}:{REGISTRY[name].probe}")
    assert verdict.outcome == "unsupported"
    assert name in verdict.reason


@pytest.mark.torch
@compiles
def test_a_fall_back_to_eager_is_no_pass_for_an_operation_without_a_main_operator(register):
    verdict = check(register(lambda graph, examples: graph.forward), "quantize:rows=5,cols=70")
    assert verdict.outcome == "unsupported"
    assert verdict.reason.endswith("to eager PyTorch")


@pytest.mark.torch
@compiles
def test_nor_is_it_for_a_defined_problem(register):
    import torch

    def with_numpy(graph, examples):
        return lambda x: [torch.from_numpy(x.contiguous().view(-1).numpy() * 3).clone()]

    problem = kernelproof.define(lambda x: x * 3, inputs={"x": "f32[9] -1..1"})
    eager, own = (
        BoundBackend.choose(register(each), "cpu", None).check(problem, Options())
        for each in (lambda graph, examples: graph.forward, with_numpy)
    )
    assert (eager.reason, own.passed) == ("the compiler leaves aten::mul to eager PyTorch", True)


@pytest.mark.torch
@compiles
def test_each_of_inductors_candidates_is_checked():
    verdict = check("torch-autotune", f"{SMALL},batch=3")
    assert verdict.passed, verdict
    assert "right: bmm" in str(verdict)
    assert "right: cpp_" in str(verdict)


@pytest.mark.torch
def test_backends_stand_side_by_side_with_reasons_and_times(cli, tmp_path):
    cases = (SMALL, "matmul:m=4,n=4,k=32,dtype=f6e2m3,scale=mx")
    flags = ("--backend", "numpy", "--backend", "torch", "--allow", "unsupported", "--time", "--csv", "t.csv")
    done = cli("run", *cases, *flags, *CPU)
    assert (done.returncode, "N.A." in done.stdout) == (0, True)
    first, second = csv.DictReader((tmp_path / "t.csv").read_text().splitlines())
    assert (first["numpy"], first["torch"], second["numpy"], second["torch"]) == ("passed", "passed", "passed", "N.A.")
    assert "_scaled_mm takes" in second["torch reason"]
    assert (float(first["torch us"]) > 0, second["torch us"]) == (True, "")


@pytest.mark.torch
def test_edges_find_pytorchs_faults_as_few_findings_and_the_rules_excuse_them(cli, tmp_path):
    import torch

    if not torch.__version__.startswith("2.13."):
        pytest.skip("these faults are known for torch 2.13")
    arguments = ("run", "edges:attention", "edges:group_norm", "-k", "dtype=f32", "--backend", "torch", *CPU)
    assert cli(*arguments, "--rules", EXAMPLES.parent / "rules/torch.yaml", "--out", "ruled").returncode == 0
    excused = [line["id"] for line in journal(tmp_path / "ruled") if line["outcome"] != "passed"]
    done = cli("run", *excused, "--backend", "torch", *CPU, "--allow", "unsupported", "--out", "run")
    symptoms = {line["symptom"] for line in journal(tmp_path / "run") if line["outcome"] == "failed"}
    assert symptoms >= {"attention (flash): NaN where a number is due", "group_norm: wrong values with a large mean"}
    assert done.stdout.count("FAILED ") == len(symptoms) <= 4
    assert "layout=nhwc\n" in done.stdout.partition("one symptom: group_norm")[2].partition("all have")[2]


def test_a_run_can_declare_cheaper_arithmetic(cli, tmp_path):
    (tmp_path / "k.py").write_text("from kernelproof.ops.matmul.plain_mutants import narrow_partials")
    arguments = ("run", "matmul:m=64,n=64,k=4096,dtype=bf16", "--backend", "k.py:narrow_partials", *CPU)
    assert (cli(*arguments).returncode, cli(*arguments, "--declare", "partials").returncode) == (1, 0)


@pytest.mark.skipif(not importlib.util.find_spec("iree"), reason="IREE is not installed; `make peers` installs it")
def test_the_iree_example(cli):
    command = (EXAMPLES / "iree_matmul.py").read_text().partition("\nkernelproof ")[2].splitlines()[0]
    assert cli(*shlex.split(command.replace("examples", str(EXAMPLES)))).returncode == 0


@pytest.mark.torch
@pytest.mark.parametrize(
    "line",
    [
        "attention:len=40,dim=64",  # Some variants refuse it.
        "attention:len=40,dim=64,causal=1,scale=0",
        "matmul:m=8,n=8,k=8,dtype=f64,view_a=flip_rows",
    ],
)
def test_a_checks_operands_are_freed_without_the_cycle_collector(line):
    bound = BoundBackend.choose("torch", "cpu", None)
    bound.check(parse_problem(line), Options())  # A first import may leave cycles.
    gc.collect()
    gc.disable()
    try:
        before = sum(type(each) is Buffer for each in gc.get_objects())
        bound.check(parse_problem(line), Options())
        assert sum(type(each) is Buffer for each in gc.get_objects()) == before
    finally:
        gc.enable()

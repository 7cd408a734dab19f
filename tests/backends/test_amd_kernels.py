"""`--backend hipblaslt` on the real library, with its real kernels run by the test bed's interpreter."""

import json
import os
import subprocess
import sys

import pytest
from amd.packages import RUN, why_no_test_bed
from amd.patching import patched_kernels

pytestmark = [
    pytest.mark.slow,
    pytest.mark.torch,
    pytest.mark.skipif(why_no_test_bed() is not None, reason=why_no_test_bed() or ""),
]

SHAPE = "matmul:m=33,n=35,k=70"
ON_BOTH = [
    "dtype=f64,layout=ttt,alpha=2,beta=3",
    "dtype=f32,layout=ntt,beta=1,c=inplace",
    "dtype=bf16,layout=ntt,batch=2,bias=f32,bias_axis=m,act=relu",
    "dtype=f16,layout=ntt,alpha=0,beta=2",
    "dtype=f16,layout=ntt,alpha_vector=1,lda=80,ldd=41",
    "dtype=f16,layout=ntt,bias=f32,bias_axis=m,act=gelu_tanh,aux=f16",
    "dtype=i8,layout=tnt,alpha=2,beta=3",
    "dtype=i8,out=i8,layout=tnt",
]
SAMPLES = {
    "gfx90a": [
        *ON_BOTH,
        # Debian's build has gradients for this chip alone, and FP8 for the other.
        "dtype=f16,layout=ntt,act=gelu_tanh,aux=f16,backward=1",
        "dtype=f16,layout=tnt,bias=f32,dbias=a",
    ],
    "gfx1201": [
        *ON_BOTH,
        "dtype=f8e4m3,dtype_b=f8e5m2,out=bf16,layout=ttt,scale=tensor",
        "dtype=f8e4m3,layout=ttt,scale=tensor,scale_d=1",
    ],
}
# It has few solutions on gfx90a, and the kernel that the tests change is not the heuristic's choice.
FEW_SOLUTIONS = f"{SHAPE},dtype=i8,layout=tnt"
ITS_FILE = "TensileLibrary_I8I8_II8_UA_Type_I8I_HPA_Contraction_l_Ailk_Bjlk_Cijk_Dijk_gfx90a.co"


@pytest.fixture
def run(tmp_path):
    """Run cases on the test bed, and give the exit code and the results."""

    def run(chip, *arguments, **environment):
        command = [RUN, chip, sys.executable, "-m", "kernelproof", "run", *arguments, "--backend", "hipblaslt"]
        done = subprocess.run(
            [*command, "--triage", "0", "--out", tmp_path / "run"],
            env=os.environ | environment,
            capture_output=True,
            text=True,
            check=False,
        )
        print(done.stdout, done.stderr)
        lines = (tmp_path / "run/results.jsonl").read_text().splitlines()
        return done.returncode, [json.loads(line) for line in lines]

    return run


@pytest.mark.parametrize("chip", SAMPLES)
def test_five_solutions_of_a_problem_pass(run, chip):
    code, (result,) = run(chip, f"{SHAPE},dtype=f16", "--solutions", "5")
    assert (code, result["outcome"]) == (0, "passed")
    assert list(result["variants"].values()) == [""] * 5


@pytest.mark.parametrize("chip", SAMPLES)
def test_a_sample_of_types_and_epilogues_passes(run, chip):
    code, results = run(chip, *(f"{SHAPE},{keys}" for keys in SAMPLES[chip]))
    assert [result["outcome"] for result in results] == ["passed"] * len(SAMPLES[chip])
    assert code == 0


def test_a_solution_that_splits_k_passes_with_its_second_kernel(run):
    """That kernel adds up the parts, and is compiled HIP, where the others are Tensile's assembly."""
    code, (result,) = run("gfx90a", "matmul:m=33,n=35,k=600,dtype=f64,layout=ntt")
    assert (code, result["outcome"]) == (0, "passed")


# Each further output in turn goes to other memory, as if the kernel did not store it.
LOST_OUTPUTS = """
import ctypes, sys
from kernelproof.backends.blaslt.api import Plan
from kernelproof.ops import parse_problem
from kernelproof.verify.bound_backend import BoundBackend
from kernelproof.verify.options import Options

elsewhere, run = ctypes.create_string_buffer(1 << 16), Plan.run
for name, line in zip(sys.argv[1::2], sys.argv[2::2]):
    lost = {name: ctypes.addressof(elsewhere)}
    Plan.run = lambda plan, solution, addresses, *rest: run(plan, solution, addresses | lost, *rest)
    verdict = BoundBackend.choose("hipblaslt", "cpu", None).check(parse_problem(line), Options())
    print(verdict.findings.failure.wrong_output.name)
"""


def test_the_outputs_of_an_epilogue_are_judged_too():
    cases = [
        "aux",
        f"{SHAPE},dtype=f16,layout=ntt,act=relu,aux=f16",
        "dbias",
        f"{SHAPE},dtype=f16,layout=tnt,bias=f32,dbias=a",
    ]
    command = [RUN, "gfx90a", sys.executable, "-c", LOST_OUTPUTS, *cases]
    assert subprocess.check_output(command, text=True).split() == ["aux", "dbias"]


def run_with_a_barrier_replaced(run, folder, instruction):
    kernel = patched_kernels(folder, ITS_FILE, "gfx90a", name_part="_MT128x128x64_", old="s_barrier", new=instruction)
    code, (result,) = run("gfx90a", FEW_SOLUTIONS, "--solutions", "all", HIPBLASLT_TENSILE_LIBPATH=str(folder))
    return kernel, code, result


def test_solutions_names_the_kernel_that_lacks_a_barrier_and_no_other(run, tmp_path):
    kernel, code, result = run_with_a_barrier_replaced(run, tmp_path / "kernels", "s_nop 0")
    assert (code, result["outcome"]) == (1, "failed")
    assert len(result["variants"]) >= 5
    (wrong,) = (name for name, fault in result["variants"].items() if fault)
    assert f"{wrong} is the kernel {kernel}\n" in result["detail"]


def test_an_unknown_instruction_is_neither_a_pass_nor_a_wrong_kernel(run, tmp_path):
    _, code, result = run_with_a_barrier_replaced(run, tmp_path / "kernels", "s_trap 2")
    assert code != 0
    assert result["outcome"] == "not-run"
    assert "the instruction s_trap is not known" in result["reason"]

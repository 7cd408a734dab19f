"""The backend hipblaslt and `coverage --library` as commands. test_amd_kernels.py checks the kernels' numbers."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from amd.packages import KERNELS, LIBRARIES, PREFIX, RUN, why_no_test_bed
from support import COMMAND, by_id, why_no_gpu

from kernelproof.backends.blaslt.hip_files import library_below
from kernelproof.backends.blaslt.settings import Settings
from kernelproof.errors import InputError
from kernelproof.plan.inputs import make_plan

needs_test_bed = pytest.mark.skipif(why_no_test_bed() is not None, reason=why_no_test_bed() or "")

PROBLEM = "matmul:m=9,n=8,k=16,dtype=f64,layout=ttt"  # It has two solutions on gfx90a.
OF_ANOTHER_CHIP = 0  # The index of a solution whose files a prefix for gfx90a lacks.
BENCH = "hipblaslt-bench -m 9 -n 8 -k 16 -r f64_r --compute_type f64_r --algo_method index"


def on_test_bed(folder, *command, **environment):
    return subprocess.run(
        [RUN, "gfx90a", *map(str, command)],
        cwd=folder,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    return make_prefix(tmp_path_factory.mktemp("prefix"))


def make_prefix(root):
    """Debian's library with only its kernels for gfx90a, in a prefix of another shape."""
    folder = root / "lib"
    (folder / "hipblaslt/library").mkdir(parents=True)
    shutil.copy(LIBRARIES / "libhipblaslt.so.1", folder)
    for pattern in ("ld-linux*", "lib[cm].so.6", "libstdc++.so.6", "libgcc_s.so.1", "libpthread*", "libdl*", "librt*"):
        for file in LIBRARIES.glob(pattern):
            (folder / file.name).symlink_to(file)
    for pattern in ("*gfx90a*", "*Mapping*"):
        for file in KERNELS.glob(pattern):
            (folder / "hipblaslt/library" / file.name).symlink_to(file)
    return folder.parent


def rows_of(done):
    return {row["entry"]: row["targets"]["gfx90a"] for row in map(json.loads, done.stdout.splitlines())}


@needs_test_bed
@pytest.mark.torch
@pytest.mark.slow
def test_coverage_names_the_solution_that_the_backend_runs_and_lines_can_pin_another(cli, prefix, tmp_path):
    cases = [PROBLEM, f"{PROBLEM},alpha=2,act=relu", f"{PROBLEM},view_a=step"]
    done = cli("coverage", *cases, "--library", prefix, "--each-case", "--json")
    assert "answered for 2 cases, assuming 104 compute units" in done.stderr
    assert "for 1 case only problem types were compared" in done.stderr
    chosen, no_kernel, not_asked = rows_of(done).values()
    (kernel,) = chosen["kernels"]
    assert kernel["kernel"].startswith("Cijk_Ailk_Bljk_D")
    assert "the heuristic offers none" in no_kernel["holes"][0]["reason"]
    assert "kernels" not in not_asked

    # One neighbour is the problem's other solution, and one is for other transposes.
    indexes = [kernel["index"] - 1, kernel["index"] + 1]
    done = cli("coverage", *(f"{PROBLEM}#solution=hipblaslt:{each}" for each in indexes), "--library", prefix, "--json")
    runs = [row["runs"] for row in rows_of(done).values()]
    other, unfit = indexes[runs.index(1)], indexes[runs.index(0)]

    lines = [PROBLEM, f"{BENCH} --solution_index {other}", f"{BENCH} --solution_index {unfit}"]
    lines.append(f"GemmTunableOp_double_NN,nn_9_8_32,Gemm_Hipblaslt_{other},0.5")
    lines.append(PROBLEM.replace("k=16", "k=0,beta=2"))
    lines.append(f"{PROBLEM}#solution=hipblaslt:{OF_ANOTHER_CHIP}")
    lines.append(f"{BENCH} --solution_index {other} --splitk 2")
    lines += [
        "Validator,HIPBLASLT_VERSION,100000-0f1f8be",
        f"GemmTunableOp_double_NN,nn_9_8_48,Gemm_Hipblaslt_{other},1",
    ]
    (tmp_path / "cases.txt").write_text("\n".join(lines))
    arguments = ["--backend", f"hipblaslt:library={prefix}", "--solutions", 1, "--out", "run"]
    done = on_test_bed(tmp_path, *COMMAND, "run", "cases.txt", *arguments)
    outcomes = {name: (line["outcome"], line.get("variants")) for name, line in by_id(tmp_path / "run").items()}
    results = [outcomes[case.id] for case in make_plan([str(tmp_path / "cases.txt")]).cases]
    default, pinned = (("passed", {f"index={index}": ""}) for index in (kernel["index"], other))
    assert results[:4] == [default, pinned, ("unsupported", None), pinned], done.stdout
    assert [outcome for outcome, _ in results[4:]] == ["passed", *["unsupported"] * 3], done.stdout
    assert "its solution index is from hipBLASLt 1.0.0+0f1f8be" in done.stdout
    covered = rows_of(cli("coverage", "cases.txt", "--library", prefix, "--each-case", "--json"))
    assert {name: bool(row["runs"]) for name, row in covered.items()} == {
        name: line["outcome"] == "passed" for name, line in by_id(tmp_path / "run").items()
    }
    header = json.loads((tmp_path / "run/run.json").read_text())
    assert header["suites"][0]["settings"]["library_path"] == str(prefix / "lib/libhipblaslt.so.1")
    assert header["versions"].keys() >= {"hipblaslt", "libhipblaslt.so", "hip-stand-in"}


@needs_test_bed
@pytest.mark.torch
@pytest.mark.slow
def test_a_build_that_lacks_a_kernels_code_neither_passes_nor_covers_its_case(cli, tmp_path):
    prefix = make_prefix(tmp_path / "prefix")
    for file in (prefix / "lib/hipblaslt/library").glob("*_DD_*Ailk_Bljk*.co"):
        file.unlink()
    (row,) = rows_of(cli("coverage", PROBLEM, "--library", prefix, "--json")).values()
    assert "its solution does not launch" in row["holes"][0]["reason"]

    command = [*COMMAND, "run", PROBLEM, "--backend", f"hipblaslt:library={prefix}", "--triage", 0]
    assert on_test_bed(tmp_path, *command).returncode == 1
    done = on_test_bed(tmp_path, *command, HIPBLASLT_TENSILE_LIBPATH=str(KERNELS))
    assert done.returncode == 0
    assert f"with the kernels in {KERNELS}" in done.stdout + done.stderr


@needs_test_bed
def test_without_a_compiler_coverage_says_so_and_compares_problem_types(cli, prefix, tmp_path):
    done = cli("coverage", PROBLEM, "--library", prefix, "--json", PATH=str(tmp_path), XDG_CACHE_HOME=str(tmp_path))
    assert "only problem types were compared" in done.stderr
    assert "needs a C++ compiler" in done.stderr
    assert rows_of(done) == {PROBLEM: {"runs": 1, "holes": []}}


@needs_test_bed
def test_without_the_library_itself_coverage_says_so(cli, prefix):
    done = cli("coverage", PROBLEM, "--library", prefix / "lib/hipblaslt/library", "--json")
    assert "holds no libhipblaslt.so, so only problem types were compared" in done.stderr
    assert rows_of(done) == {PROBLEM: {"runs": 1, "holes": []}}


# The executor drops the first kernel's launches, and ends the process at any other kernel, as a fault would.
FAULTS = """
import os, sys
from kernelproof.errors import KernelproofError
from kernelproof.ops import parse_problem
from kernelproof.standin.runtime import load_stand_in, loaded_stand_in
from kernelproof.verify.bound_backend import BoundBackend
from kernelproof.verify.options import Options

class Executor:
    kernels = set()
    def has_kernel(self, file, kernel):
        return True
    def execute(self, launch):
        self.kernels.add(launch.kernel)
        if len(self.kernels) > 1:
            print("died after:", announced[-1], flush=True)
            os._exit(0)

loaded_stand_in().executor, announced, problem = Executor(), [], parse_problem(sys.argv[1])
bound = BoundBackend.choose("hipblaslt", "cpu", None)
print(bound.check(problem, Options()))
print("launched:", *Executor.kernels)
for attempt in (
    lambda: bound.backend.variant_for(problem, True),
    lambda: bound.backend.variant_for(parse_problem("matmul:m=8,n=8,k=32,dtype=f8e4m3,layout=nt,scale=mx"), False),
    lambda: bound.backend.variant_for(parse_problem(f"{problem},act=relu,aux=f32,backward=1"), False),
    lambda: BoundBackend.choose(f"hipblaslt:library={sys.argv[2]}", "cpu", None),
    lambda: (load_stand_in("libamdhip64.so.99"), BoundBackend.choose("hipblaslt", "cpu", None)),
):
    try:
        attempt()
    except KernelproofError as error:
        print(f"{type(error).__name__}: {error}")
bound.check(problem, Options(solutions="all"), advance=announced.append)
"""


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    done = on_test_bed(
        tmp_path_factory.mktemp("faults"), sys.executable, "-c", FAULTS, PROBLEM, LIBRARIES / "libm.so.6"
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@needs_test_bed
@pytest.mark.torch
@pytest.mark.slow
def test_a_failure_names_the_index_the_kernel_and_the_bench_command(faults):
    index = faults.partition("with index=")[2].partition(",")[0]
    launched = faults.partition("launched: ")[2].partition("\n")[0]
    assert f"index={index} is the kernel {launched}\n" in faults
    assert "hipblaslt-bench -m 9 -n 8 -k 16 --transA N --transB N" in faults
    assert f"--algo_method index --solution_index {index} " in faults
    assert f"--variant index={index}\n" in faults
    killer = faults.partition("died after: index=")[2].strip()
    assert killer.isdecimal()
    assert killer != index


@needs_test_bed
@pytest.mark.torch
@pytest.mark.parametrize(
    "error",
    [
        "SetupError: the stand-in for the HIP runtime reads only the host's memory",
        "Unsupported: no kernel: gfx90a has no block scales",
        "has no HIPBLASLT_EPILOGUE_DRELU",
        "libm.so.6 is not hipBLASLt",
        "use different HIP runtimes",
    ],
)
@pytest.mark.slow
def test_what_cannot_work_is_refused_before_any_launch(faults, error):
    assert error in faults


# torch has loaded its copy of the library before the named one. No launch is executed, so each check fails.
BESIDE_ANOTHER = """
import ctypes, os, sys
from kernelproof.ops import parse_problem
from kernelproof.standin.runtime import loaded_stand_in
from kernelproof.verify.bound_backend import BoundBackend
from kernelproof.verify.options import Options

class Executor:
    def has_kernel(self, file, kernel):
        return file.suffix == ".co"
    def execute(self, launch):
        print("launched from", launch.file)

loaded_stand_in().executor, problem = Executor(), parse_problem("matmul:m=9,n=8,k=16,dtype=tf32,layout=ttt")
ctypes.CDLL("libhipblaslt.so.1", os.RTLD_GLOBAL)
bound = BoundBackend.choose(f"hipblaslt:library={sys.argv[1]}", "cpu", None)
chosen = bound.check(problem, Options()).findings.failure.variant
print(bound.check(problem, Options(variant=chosen)))
"""


@pytest.fixture(scope="module")
def beside_another(prefix):
    done = on_test_bed(prefix, sys.executable, "-c", BESIDE_ANOTHER, prefix)
    assert done.returncode == 0, done.stderr
    return done.stdout


@needs_test_bed
@pytest.mark.torch
@pytest.mark.slow
def test_a_named_library_runs_its_own_kernels_beside_another_copy(beside_another, prefix):
    (file,) = {line for line in beside_another.splitlines() if line.startswith("launched from")}
    assert file.startswith(f"launched from {prefix}/lib/hipblaslt/library/")


@needs_test_bed
@pytest.mark.torch
@pytest.mark.slow
def test_the_f32_solution_that_stands_in_for_tf32_can_be_pinned_and_benched(beside_another):
    assert "FAILED" in beside_another
    assert "--compute_type f32_r" in beside_another


@pytest.mark.torch
@pytest.mark.skipif(not why_no_gpu(), reason="there is a GPU")
def test_with_no_device_nothing_is_run(cli):
    done = cli("run", PROBLEM, "--backend", f"hipblaslt:library={PREFIX}")
    assert (done.returncode, "needs an AMD GPU" in done.stderr) == (3, True)


def test_settings_keep_the_case_of_a_path():
    settings = Settings(1).changed_by("Library=/My Build/lib,workspace=1MiB", takes_library=True)
    assert (str(settings.library), settings.workspace_bytes) == ("/My Build/lib", 1 << 20)
    with pytest.raises(InputError, match="is not a setting; give workspace"):
        Settings(1).changed_by("library=/opt/rocm", takes_library=False)


@pytest.mark.parametrize("folder", [".", "lib", "lib64", "library", "usr/lib/x86_64-linux-gnu"])
def test_the_library_is_found_below_a_prefix(tmp_path, folder):
    assert library_below(tmp_path) is None
    (tmp_path / folder).mkdir(parents=True, exist_ok=True)
    (tmp_path / folder / "libhipblaslt.so").symlink_to("missing")
    (tmp_path / folder / "libhipblaslt.so.1").touch()
    assert library_below(tmp_path) == (tmp_path / folder / "libhipblaslt.so.1").resolve()

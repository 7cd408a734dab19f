"""`run --loads`, with a real library that reads kernels from beside itself."""

import json
import subprocess
import sys

import pytest
from code_objects import SHARD, library, needs_clang, plain
from jobs import Job
from support import fake_gpus, program, rocminfo, why_no_gpu

pytestmark = needs_clang
LIBRARY = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>
int gemm(void) {
  Dl_info self;
  char path[4096];
  dladdr(gemm, &self);
  sprintf(path, "%s/hipblaslt/library/gfx942/extop_gfx942.co", dirname(strdup(self.dli_fname)));
  FILE *file = fopen(path, "r");
  return file ? fclose(file) : 1;
}
"""
CALL = "import ctypes, time; assert ctypes.CDLL({!r}).gemm() == 0"


@pytest.fixture
def prefixes(tmp_path):
    """The SDK has an older copy of the library."""
    (tmp_path / "lib.c").write_text(LIBRARY)
    for name, version in (("install", 1), ("sdk", 0)):
        folder = library(tmp_path / name, "gfx942", "gfx950").parents[1]
        subprocess.run(
            ["gcc", "-shared", "-fPIC", "lib.c", "-o", folder / f"libhipblaslt.so.{version}"], cwd=tmp_path, check=True
        )
        (folder / "libhipblaslt.so").symlink_to(f"libhipblaslt.so.{version}")
    return {name: str(tmp_path / name / "lib/libhipblaslt.so") for name in ("install", "sdk")}


@pytest.fixture
def run_pytest(cli, tmp_path):
    def run(*lines, flags=()):
        (tmp_path / "test_it.py").write_text(
            "import subprocess\ndef test():\n" + "".join(f"    {line}\n" for line in lines)
        )
        return cli("run", "--pytest", "test_it.py", "--loads", "install", "--out", "run", *flags)

    return run


@pytest.mark.slow
def test_a_gtest_program_that_finds_the_sdks_library_first(prefixes, gtest_build, cli, tmp_path):
    (tmp_path / "t.cc").write_text(
        '#include <gtest/gtest.h>\nextern "C" int gemm();\nTEST(Gemm, Runs) { EXPECT_EQ(gemm(), 0); }\n'
        "int main(int n, char **v) { testing::InitGoogleTest(&n, v); return RUN_ALL_TESTS(); }"
    )
    program = gtest_build.compile("loads", tmp_path / "t.cc", f"-L{tmp_path}/install/lib", "-lhipblaslt")
    arguments = ("run", "--gtest", program, "--loads", "install/lib")
    assert cli(*arguments, "--out", "run", LD_LIBRARY_PATH="install/lib:sdk/lib").returncode == 0
    (loaded,) = json.loads((tmp_path / "run/run.json").read_text())["loaded"]
    assert loaded["libraries"] == [f"{prefixes['install']}.1"]
    assert loaded["kernel_folders"] == [str(tmp_path / "install/lib/hipblaslt/library/gfx942")]
    assert cli(*arguments, "--out", "run", "--resume", LD_LIBRARY_PATH="install/lib").returncode == 0

    done = cli(*arguments, LD_LIBRARY_PATH="sdk/lib:install/lib")
    assert (done.returncode, "it loaded sdk/lib/libhipblaslt.so, and not" in done.stdout) == (1, True)
    assert "1 passed, 1 error outside tests" in done.stdout


@pytest.mark.parametrize("how", ["late", "closed again", "child", "child with no environment"])
@pytest.mark.slow
def test_another_copy_is_seen_however_it_comes(prefixes, run_pytest, how):
    stray = CALL.format(prefixes["sdk"])
    line = {
        "late": stray,
        "closed again": f"import _ctypes; _ctypes.dlclose(_ctypes.dlopen({prefixes['sdk']!r}))",
        "child": f"subprocess.run({[sys.executable, '-c', stray]})",
        "child with no environment": f"subprocess.run({[sys.executable, '-c', stray + '; time.sleep(3)']}, env={{}})",
    }[how]
    done = run_pytest(CALL.format(prefixes["install"]), line)
    assert (done.returncode, f"it loaded {prefixes['sdk']}.0" in done.stdout) == (1, True)


def test_loading_nothing_is_no_pass(prefixes, run_pytest):
    done = run_pytest("pass")
    assert (done.returncode, "none of the libraries" in done.stdout) == (1, True)


@pytest.mark.parametrize(("folder", "code"), [("gfx942", 1), ("gfx950", 0)])
@pytest.mark.slow
def test_the_folder_that_it_read_is_audited(prefixes, run_pytest, tmp_path, folder, code):
    (tmp_path / f"install/lib/hipblaslt/library/{folder}/{SHARD}_{folder}.co").write_bytes(plain("gfx1201"))
    done = run_pytest(CALL.format(prefixes["install"]))
    assert (done.returncode, "the code is for gfx1201" in done.stdout) == (code, bool(code))


def test_a_variable_that_points_at_other_kernels_fails_the_run(prefixes, run_pytest):
    done = run_pytest(CALL.format(prefixes["install"]), flags=("--env", "HIPBLASLT_TENSILE_LIBPATH=sdk/lib"))
    assert (done.returncode, "HIPBLASLT_TENSILE_LIBPATH points" in done.stdout) == (1, True)


@pytest.mark.parametrize("arguments", ["smoke --loads .", "--pytest . --loads .", "--pytest . --loads absent"])
def test_it_needs_a_suite_and_a_prefix_with_libraries(cli, arguments):
    assert cli("run", *arguments.split()).returncode == 2


@pytest.mark.parametrize(("folder", "code"), [("install", 0), ("sdk", 1)])
@pytest.mark.slow
def test_a_relative_path_is_from_the_processs_own_folder(prefixes, run_pytest, folder, code):
    command = [sys.executable, "-c", CALL.format("lib/libhipblaslt.so")]
    assert run_pytest(f"subprocess.run({command}, cwd={folder!r}, check=True)").returncode == code


def test_a_link_to_the_sdks_library_is_not_the_prefixs(prefixes, run_pytest, tmp_path):
    (link := tmp_path / "install/lib/libhipblaslt.so").unlink()
    link.symlink_to(prefixes["sdk"])
    done = run_pytest(CALL.format(str(link)))
    assert done.returncode == 1
    assert f"it loaded {prefixes['sdk']}.0, since {link} only links to that" in done.stdout
    assert "1 passed" in done.stdout


@pytest.mark.skipif(not why_no_gpu(), reason="there is a GPU")
@pytest.mark.parametrize(("chip", "code"), [("gfx942", 0), ("gfx950", 1)])
@pytest.mark.slow
def test_it_must_read_the_kernels_of_the_jobs_chip(prefixes, tmp_path, chip, code):
    gpus = fake_gpus(tmp_path / "bin", (chip, 1))
    (tmp_path / "test_it.py").write_text(f"def test(): {CALL.format(prefixes['install'])}")
    job = Job(tmp_path)
    assert job.run(f"target: {chip}\nsteps: [{{name: p, pytest: test_it.py, loads: install}}]", **gpus) == code
    assert ("the chip is gfx950, and it read kernels only for gfx942" in job.stdout) == bool(code)


@pytest.mark.skipif(not why_no_gpu(), reason="there is a GPU")
def test_in_a_flat_library_the_files_names_give_their_chip(prefixes, run_pytest, tmp_path):
    program(tmp_path / "bin", "rocminfo", rocminfo(("gfx942", 1)))
    flat = tmp_path / "install/lib/rocblas/library"
    flat.mkdir(parents=True)
    for chip in ("gfx942", "gfx950"):
        (flat / f"Kernels.so-000-{chip}.hsaco").write_bytes(plain(chip))
    load = f"import ctypes; ctypes.CDLL({prefixes['install']!r})"
    read = f"open('{flat}/Kernels.so-000-gfx950.hsaco').close()"
    done = run_pytest(load, read, flags=("--env", f"PATH={tmp_path}/bin"))
    assert "the chip is gfx942, and it read kernels only for gfx950" in done.stdout


@pytest.mark.slow
def test_reading_no_kernels_is_no_pass_unless_none_are_needed(prefixes, cli, tmp_path):
    (tmp_path / "test_it.py").write_text(f"def test(): import ctypes; ctypes.CDLL({prefixes['install']!r})")
    job, step = Job(tmp_path), "name: p, pytest: test_it.py, loads: install"
    assert (job.run(f"steps: [{{{step}}}]"), "it read none of the kernels" in job.stdout) == (1, True)
    assert job.run(f"steps: [{{{step}, needs_kernels: false}}]") == 0
    assert cli("run", "--pytest", "test_it.py", "--loads", "install", "--needs-no-kernels").returncode == 0

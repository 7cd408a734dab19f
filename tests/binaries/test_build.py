"""`build`, with real compilers."""

import json
import shutil

import pytest
from code_objects import CUDA, needs_clang, needs_nvcc
from support import EXAMPLES, by_id, why_no_gpu

from kernelproof.binaries.objects import read_objects
from kernelproof.targets.chips import Chips

pytestmark = needs_clang
CLANGS = ["gfx942", "gfx950", "gfx1201", "gfx1250"]
HIP = '#include "gain.h"\nextern "C" __global__ void scale(float *x) { *x *= GAIN; }'


@pytest.fixture
def build(cli, tmp_path):
    shutil.copytree(EXAMPLES / "build", tmp_path, dirs_exist_ok=True)
    (tmp_path / "k.hip").write_text(HIP)
    (tmp_path / "gain.h").write_text("#define GAIN 3")
    (tmp_path / "k.cl").write_text("kernel void scale(global float *x) { *x *= 3; }")

    def run(*arguments):
        done = cli("build", *arguments, "--out", "o", XDG_CACHE_HOME=str(tmp_path / "cache"))
        done.lines = by_id(tmp_path / "o") if done.returncode < 2 else {}
        objects = sorted((tmp_path / "o/objects").glob("*/*"))
        done.targets = [each.target for path in objects for each in read_objects(path, Chips().machines)]
        return done

    return run


def outcomes(done):
    return {name.partition("@")[2]: line["outcome"] for name, line in done.lines.items()}


@pytest.mark.slow
def test_clang_builds_for_each_target_and_never_for_another(build, cli):
    done = build("k.hip", "k.cl", "--target", ";".join(CLANGS))
    assert (done.returncode, done.targets) == (0, sorted(CLANGS * 2))
    assert cli("audit", "o", "--target", ";".join(CLANGS)).returncode == 0
    done = build("k.hip", "--target", "gfx1250-strict")
    assert (done.returncode, outcomes(done), done.targets) == (1, {"gfx1250-strict": "unsupported"}, [])


@pytest.mark.parametrize(
    "arguments",
    [
        "mfma.hip --target gfx1250-strict",
        "--target gfx1250-strict mfma.hip",
        "--target=gfx950 mfma.hip --target gfx1250-strict",
    ],
)
@pytest.mark.slow
def test_a_pin_beats_the_flag_wherever_that_stands(build, arguments):
    done = build(*arguments.split())
    assert (done.returncode, done.targets) == (0, ["gfx942"])
    assert "mfma.hip:2 pins mfma.hip to gfx942, which overrides --target" in done.stderr


def test_a_compilers_flag_cannot_choose_the_target(build):
    done = build("mfma.hip", "--flags=--offload-arch=gfx1250")
    assert (done.returncode, "selects a target" in done.stderr) == (2, True)


@pytest.mark.slow
def test_a_shape_that_the_chip_lacks_is_explained_and_a_rule_can_expect_that(build, tmp_path):
    (tmp_path / "b.yaml").write_text("builds:\n- {source: mfma.hip, target: [gfx950, gfx1201]}")
    line = build("b.yaml").lines["mfma.hip@gfx1201"]
    assert line["reason"].startswith(
        "gfx1201 has no MFMA 16x16x4 for f32: its unit is WMMA, with no shape for f32. It is on"
    )
    assert line["source"] == "b.yaml:2"
    (tmp_path / "r.yaml").write_text("expect:\n- {when: {target: gfx120X}, xfail: no MFMA}")
    assert outcomes(build("b.yaml", "--rules", "r.yaml")) == {"gfx950": "passed", "gfx1201": "xfailed"}


@pytest.mark.slow
def test_the_cache_is_keyed_on_headers_flags_and_target_and_heals(build, tmp_path):
    def is_cached(*arguments):
        (line,) = build("k.hip", *(arguments or ("--target", "gfx942"))).lines.values()
        assert line["outcome"] == "passed"
        return "reason" in line

    assert [is_cached(), is_cached()] == [False, True]
    assert not is_cached("--target", "gfx942:xnack-")
    assert not is_cached("--target", "gfx942", "--flags=-O1")
    (tmp_path / "gain.h").write_text("#define GAIN 4")
    assert not is_cached()
    for path in (tmp_path / "cache").rglob("*.bin"):
        path.write_bytes(path.read_bytes()[:-1])
    assert not is_cached()


def test_what_a_compiler_gives_is_audited(build, tmp_path):
    (wrapper := tmp_path / "old-clang").write_text('#!/bin/bash\nexec clang-22 "${@/gfx1250-strict/gfx1250}"\n')
    wrapper.chmod(0o755)
    done = build("k.hip", "--target", "gfx1250-strict", "--clang", wrapper)
    assert (done.returncode, done.targets) == (1, [])
    assert "the code is for gfx1250, but the name says gfx1250-strict" in done.stdout


@pytest.mark.parametrize(("source", "reason"), [("void f( {", "k.cl:1:9: error"), ("", "to no kernel")])
@pytest.mark.slow
def test_a_source_that_gives_no_kernel_fails(build, tmp_path, source, reason):
    (tmp_path / "k.cl").write_text(source)
    assert reason in build("k.cl", "--target", "gfx942").lines["k.cl@gfx942"]["reason"]


@pytest.mark.parametrize(
    ("comment", "message"),
    [
        ("// kernelproof: target gfx9422", "k.cl:1: unknown chip"),
        ("/* Kernelproof: traget=gfx942 */", "did you mean 'target'"),
        ("// kernelproof: target", "needs a value"),
    ],
)
def test_a_broken_pin_is_an_error_and_not_ignored(build, tmp_path, comment, message):
    (tmp_path / "k.cl").write_bytes(f"\ufeff{comment}\r\n".encode())
    done = build("k.cl", "--target", "gfx950")
    assert (done.returncode, message in done.stderr) == (2, True)


@pytest.mark.skipif(not why_no_gpu(), reason="this machine's GPU would be the target")
def test_with_no_pin_flag_or_gpu_there_is_no_target(build):
    assert "no GPU was found; give --target" in build("k.cl").stderr


def test_objects_that_are_not_an_earlier_builds_are_never_removed(build, tmp_path):
    (tmp_path / "o/objects").mkdir(parents=True)
    (tmp_path / "o/objects/mine.co").write_text("the user's")
    done = build("mfma.hip")
    assert done.returncode == 2
    assert "holds a run or objects that `kernelproof build` did not write" in done.stderr
    assert (tmp_path / "o/objects/mine.co").read_text() == "the user's"


@pytest.mark.triton
@pytest.mark.slow
def test_triton_builds_for_every_chip_and_fp8_is_native_only_on_some(build):
    targets = [*CLANGS, "gfx1250-strict", "sm_90a"]
    done = build("fp8_dot.py", "--target", ";".join(targets))
    assert (done.returncode, sorted(done.targets)) == (0, sorted(targets))
    done = build("fp8_dot.py", "--target", ";".join(targets), "--require", "fp8")
    assert {name for name, outcome in outcomes(done).items() if outcome != "passed"} == {"gfx942", "gfx1250-strict"}
    assert "gfx942 has only FNUZ FP8" in done.stdout
    assert "passed 4: from the cache" in done.stdout


@pytest.mark.triton
@pytest.mark.slow
def test_two_triton_builds_from_two_folders_are_equivalent(build, cli, tmp_path):
    for name in "ab":
        shutil.copytree(EXAMPLES / "build", tmp_path / name)
        cli("build", f"{name}/fp8_dot.py", "--target", "gfx950;sm_90", "--no-cache", "--out", f"{name}/o")
    assert json.loads(cli("diff", "a/o", "b/o", "--json").stdout)["kernels"]["equivalent"] == 2


@needs_nvcc
@pytest.mark.slow
def test_each_source_takes_its_own_vendors_chips(build, tmp_path):
    (tmp_path / "k.cu").write_text(CUDA)
    done = build("k.cu", "k.cl", "--target", "gfx942;sm_90a")
    assert (list(done.lines), done.targets) in [
        (ids, ["gfx942", "sm_90a"]) for ids in (["k.cu@sm_90a", "k.cl@gfx942"], ["k.cl@gfx942", "k.cu@sm_90a"])
    ]
    assert "it uses no matrix unit" in build("k.cu", "--target", "sm_90", "--require", "matrix").stdout


def test_a_target_that_no_source_takes_is_no_pass(build):
    done = build("k.hip", "--target", "gfx942;sm_90")
    assert (done.returncode, outcomes(done)) == (1, {"gfx942": "passed", "sm_90": "unsupported"})


def test_a_pin_may_end_a_line_of_code(build, tmp_path):
    (tmp_path / "k.cl").write_text("kernel void k(global int *x) { *x = 1; } // kernelproof: target gfx942")
    assert build("k.cl", "--target", "gfx950").targets == ["gfx942"]


@pytest.mark.slow
def test_files_that_only_a_flag_or_the_assembler_reads_are_not_cached_over(build, tmp_path):
    (tmp_path / "asm.cl").write_text('kernel void k() { __asm__ volatile(".include \\"body.s\\""); }')
    for level in "12":
        (tmp_path / "options").write_text(f"-O{level}")
        (tmp_path / "body.s").write_text(f"s_nop {level}")
        for arguments in (("k.cl", "--flags=@options"), ("asm.cl",)):
            done = build(*arguments, "--target", "gfx942")
            assert (done.returncode, "cache" in done.stdout) == (0, False)


@pytest.mark.triton
@pytest.mark.slow
def test_each_triton_source_gets_the_modules_beside_it_and_only_real_options(build, tmp_path, cli):
    head = "import triton, triton.language as tl\n"
    for name, step in (("a", 1), ("b", 2)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "helper.py").write_text(f"{head}@triton.jit\ndef step(x):\n    return x + {step}\n")
        kernel = f"{head}from helper import step\n@triton.jit\ndef k(x):\n    tl.store(x, step(tl.load(x)))\n"
        (tmp_path / name / f"{name}.py").write_text(kernel)
    build("a/a.py", "b/b.py", "--kernel", "k(*i32)", "--target", "gfx942", "-j", 1)
    assert "1 changed" in cli("diff", *sorted((tmp_path / "o/objects/gfx942").iterdir())).stdout
    assert (
        "did you mean 'num_warps'" in build("a/a.py", "--kernel", "k(*i32, num_wraps=8)", "--target", "gfx942").stdout
    )

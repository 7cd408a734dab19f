"""`diff`, on pairs of real builds."""

import json
import os
import shutil
import subprocess
import zlib

import pytest
from code_objects import (
    CUDA,
    HOST,
    KERNEL,
    SHARD,
    bundle,
    compile_cuda,
    compile_hip,
    install,
    library,
    needs_clang,
    needs_nvcc,
    plain,
    shard,
)

from kernelproof.binaries.diff import diff
from kernelproof.errors import InputError
from kernelproof.report.diff import diff_lines
from kernelproof.targets.chips import Chips

pytestmark = needs_clang
MACHINES = Chips().machines
SOURCE = """
#define KERNEL extern "C" __attribute__((global)) void
__attribute__((device)) static const float table[5] = {1, 2, 3, 4, 5};
__attribute__((device)) float gain = 2;
__attribute__((device, used)) float unused = 7;
__attribute__((device, noinline)) static float helper(float x) { return x * x + 11; }
KERNEL first(float *x) { x[0] *= 3.5f; /* more */ }
KERNEL looks_up(float *x, int i) { *x = table[i]; }
KERNEL calls(float *x) { *x = helper(*x); }
KERNEL last(float *x) { *x *= gain; }
"""
LONGER = '__attribute__((shared)) volatile float t[9]; _Pragma("unroll") for (int i = 0; i < 300; i++) t[i % 9] = x[i];'
TARGETS = ["gfx942", "gfx1030", "gfx1201", "gfx1250"]


@pytest.fixture
def compare(tmp_path):
    def run(old, new):
        (tmp_path / "old").write_bytes(old)
        (tmp_path / "new").write_bytes(new)
        return diff(tmp_path / "old", tmp_path / "new", MACHINES)

    return run


def changes(found):
    return [(each.status, each.kernel) for each in found.differences]


@pytest.mark.parametrize("flags", [(), ("-g", "-Xoffload-linker", "--build-id=uuid")], ids=["plain", "debug"])
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.slow
def test_two_builds_of_one_source_are_equivalent(compare, target, flags):
    old, new = (compile_hip(SOURCE, target, flags=("--cuda-device-only", *flags)) for _ in range(2))
    assert old != new
    assert (compare(old, new).kernels, compare(old, new).differences) == ({"equivalent": 4}, [])
    assert compare(old, old).kernels == {"identical": 4}


@pytest.mark.parametrize(
    ("old", "new", "kernel"),
    [
        ("3.5f", "3.25f", "first"),
        ("/* more */", LONGER, "first"),
        ("4, 5}", "4, 6}", "looks_up"),
        ("+ 11", "+ 12", "calls"),
        ("gain = 2", "gain = 3", "last"),
        ("unused = 7", "unused = 8", ""),
    ],
    ids=["literal", "longer", "table", "callee", "variable", "unused"],
)
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.slow
def test_only_the_kernel_that_a_change_reaches_is_named(compare, target, old, new, kernel):
    found = compare(*(compile_hip(source, target) for source in (SOURCE, SOURCE.replace(old, new))))
    assert changes(found) == [("changed", kernel)]
    assert found.kernels["identical"] == 4 - bool(kernel)


def test_the_command_gives_resources_and_what_was_added_or_removed(cli, tmp_path):
    (tmp_path / "old.co").write_bytes(compile_hip(SOURCE, "gfx942"))
    (tmp_path / "new.co").write_bytes(
        compile_hip(SOURCE.replace("/* more */", LONGER).replace("last", "final"), "gfx942")
    )
    done = cli("diff", "old.co", "new.co")
    assert done.returncode == 1
    for text in ("lds_bytes 0 → 36", "registers", "removed new.co [gfx942]: last", "added new.co [gfx942]: final"):
        assert text in done.stdout
    assert json.loads(cli("diff", "old.co", "new.co", "--json").stdout)["kernels"]["identical"] == 2
    assert cli("diff", "old.co", "old.co").returncode == 0


def test_another_target_or_label_is_a_real_difference(compare):
    assert {status for status, _ in changes(compare(plain("gfx942"), plain("gfx942:xnack-")))} == {"added", "removed"}
    assert changes(compare(bundle({"gfx942": plain("gfx942")}), bundle({"gfx950": plain("gfx942")}))) == [
        ("changed", "")
    ]


def test_libraries_differ_by_their_indexes_and_not_by_compression(tmp_path, cli):
    old, new = (library(tmp_path / name, "gfx942") for name in ("old", "new"))
    index = new / f"gfx942/{SHARD}_gfx942.dat"
    index.unlink()
    index.with_suffix(".dat.zlib").write_bytes(zlib.compress(shard("gemm")))
    index.with_suffix(".co").write_bytes(bundle({"gfx942": plain("gfx942")}))
    assert cli("diff", old, new).stdout == "kernels: 3 identical; indexes: 4; no kernel differs\n"
    index.with_suffix(".dat.zlib").write_bytes(zlib.compress(shard("other")))
    assert [each.parts for each in diff(old, new, MACHINES).differences] == [["the index's solutions"]]
    index.with_suffix(".co").write_bytes(b"CCOB")
    done = cli("diff", old, new)
    assert (done.returncode, "cut short" in done.stderr) == (2, True)


def test_a_lost_host_library_is_named_and_a_dead_link_is_blamed_on_its_side(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    for side in (old, new):
        install(side, {"k.co": plain("gfx942"), "version": side.name.encode()})
        (side / "libblas.so").symlink_to("libblas.so.1")
    shutil.copy(shutil.which("true"), old / "libblas.so.1")
    assert list(diff_lines(diff(old, new, MACHINES))) == [
        "changed, and not counted as a difference: 1 file with no GPU code: version",
        "removed, and not counted as a difference: 2 files with no GPU code: libblas.so, libblas.so.1",
        "kernels: 1 identical; no kernel differs",
    ]
    assert diff(new, old, MACHINES).other_files["libblas.so.1"] == "added"
    (new / "k.co").unlink()
    (new / "k.co").symlink_to("gone")
    with pytest.raises(InputError, match=r"^\S*/new/k.co: .*dead link"):
        diff(old, new, MACHINES)


def test_nothing_to_compare_is_no_pass(cli):
    assert cli("diff", ".", ".").returncode == 3


@needs_nvcc
@pytest.mark.slow
def test_cuda(compare):
    old, again, new = (
        compile_cuda("-fatbin", "-arch=sm_90", "-lineinfo", source=each)
        for each in (CUDA, CUDA, CUDA.replace("3;", "5;"))
    )
    assert compare(old, again).kernels == {"equivalent": 4}
    assert sorted((each.target, each.kernel) for each in compare(old, new).differences) == [
        ("compute_90", "scale"),
        ("sm_90", "scale"),
    ]


def test_reading_another_variable_that_starts_alike_is_a_change(compare):
    source = """__attribute__((device)) int low[64], high[64];
    extern "C" __attribute__((global)) void put(int *p) { low[*p] = 1, high[*p] = 2; }
    extern "C" __attribute__((global)) void get(int *p) { *p = WHICH[*p]; }"""
    old, new = (compile_hip(source.replace("WHICH", name), "gfx942") for name in ("low", "high"))
    assert changes(compare(old, new)) == [("changed", "get")]


@needs_nvcc
@pytest.mark.slow
def test_a_cubins_pointers_and_its_a_suffix_count(compare):
    source = "__device__ int x = 1, y = 1; __device__ int *p = &x; __global__ void k() { *p = x + y; }"
    old, new = (compile_cuda("-cubin", "-arch=sm_90", source=each) for each in (source, source.replace("&x", "&y")))
    assert compare(old, new).differences
    assert {
        each.target for each in compare(old, compile_cuda("-cubin", "-arch=sm_90a", source=source)).differences
    } == {"sm_90", "sm_90a"}


def test_bitcode_that_differs_is_a_difference(compare):
    flags = ("--cuda-device-only", "-fgpu-rdc", "--gpu-bundle-output", "-c")
    old, new = (compile_hip(each, "gfx942", "gfx950", flags=flags) for each in (SOURCE, SOURCE.replace("3.5f", "2.f")))
    assert changes(compare(old, new)) == [("changed", "")]


def test_a_pipe_is_refused(cli, tmp_path):
    os.mkfifo(tmp_path / "k.co")
    assert cli("diff", "k.co", "k.co").returncode == 2


@pytest.mark.parametrize("form", ["gnu", "bsd"])
@pytest.mark.slow
def test_a_static_archive_is_opened(compare, tmp_path, form):
    def archive(factor):
        flags = ("-c", *["--cuda-device-only"] * (form == "bsd"))  # That gives a bare bundle.
        for name, text in (("same", KERNEL.format("same")), ("other", KERNEL.format("other").replace("3", factor))):
            (tmp_path / f"a-long-name-for-{name}.o").write_bytes(compile_hip(HOST + text, "gfx942", flags=flags))
        (tmp_path / "odd.txt").write_text("odd")
        subprocess.run(f"llvm-ar-22 --format={form} rcs lib.a odd.txt *.o", shell=True, cwd=tmp_path, check=True)
        return (tmp_path / "lib.a").read_bytes()

    old = archive("3")
    found = compare(old, archive("5"))
    assert (changes(found), found.kernels.total()) == ([("changed", "other")], 2)
    with pytest.raises(InputError, match="archive"):
        compare(old, old[:-100])

"""The readers of code objects, their containers and Tensile's indexes."""

import contextlib
import hashlib
import os
import random
import re
import struct
import subprocess
import zlib
from pathlib import Path

import pytest
from code_objects import (
    KERNEL,
    bundle,
    compile_cuda,
    compile_hip,
    host_library,
    master,
    needs_clang,
    needs_nvcc,
    plain,
    shard,
)

from kernelproof import InputError
from kernelproof.binaries.diff import diff
from kernelproof.binaries.files import read_file
from kernelproof.binaries.objects import read_objects
from kernelproof.errors import SetupError
from kernelproof.targets.chips import Chips

pytestmark = needs_clang
CHIPS = Chips()
SPILLS = """
extern "C" __attribute__((global, amdgpu_flat_work_group_size(1024, 1024))) void spills(volatile float *x) {
  __attribute__((shared)) volatile float tile[100];
  float kept[200];
  _Pragma("unroll") for (int i = 0; i < 200; i++) kept[i] = x[i];
  _Pragma("unroll") for (int i = 0; i < 200; i++) tile[i / 2] = kept[199 - i];
}
"""


@pytest.fixture
def read(tmp_path):
    def objects(content):
        (tmp_path / "file").write_bytes(content)
        return read_objects(tmp_path / "file", CHIPS.machines, checksums=True)

    return objects


def summary(objects):
    return [(each.target, sorted(kernel.name for kernel in each.kernels)) for each in objects]


def version_1(content):
    """No bundler of today writes it."""
    return (
        b"CCOB" + struct.pack("<HHI", 1, 0, len(content)) + hashlib.md5(content).digest()[:8] + zlib.compress(content)
    )


@pytest.mark.slow
def test_every_machine_number_is_the_one_that_clang_writes(read):
    known = subprocess.run(["clang-22", "-target", "amdgcn", "--print-supported-cpus"], capture_output=True, text=True)
    names = sorted(set(CHIPS.machines.values()) & set((known.stdout + known.stderr).split()))
    assert len(names) > 35
    assert [
        each.target for each in read(compile_hip(KERNEL.format("k"), *names, flags=["--cuda-device-only"]))
    ] == names


@pytest.mark.parametrize("target", ["gfx942", "gfx90a:xnack+", "gfx942:sramecc+:xnack-", "gfx1250"])
@pytest.mark.slow
def test_a_kernels_resources_are_those_that_llvm_reads(read, tmp_path, target):
    (found,) = read(compile_hip(SPILLS, target))
    text = subprocess.check_output(["llvm-readelf-22", "-n", tmp_path / "file"], text=True)
    theirs = [int(re.search(rf"\.{key}: +(\d+)", text)[1]) for key in ("vgpr_count", "sgpr_count", "vgpr_spill_count")]
    (kernel,) = found.kernels
    assert (found.target, kernel.lds_bytes) == (target, 400)
    assert [kernel.registers, kernel.scalar_registers, kernel.spills] == theirs
    assert kernel.spills > 0 or target == "gfx1250"


def test_every_note_of_an_object_that_was_linked_from_several_is_read(read, tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.cl").write_text(f"kernel void {name}(global int *x) {{ *x = 1; }}")
    command = ["clang-22", "-target", "amdgcn-amd-amdhsa", "-mcpu=gfx942", "-nogpulib", "-O2"]
    subprocess.run([*command, "-c", "a.cl", "b.cl"], cwd=tmp_path, check=True)
    subprocess.run(["ld.lld-22", "-shared", "a.o", "b.o", "-o", "both"], cwd=tmp_path, check=True)
    assert (tmp_path / "both").read_bytes().count(b"amdhsa.kernels") == 2
    assert summary(read((tmp_path / "both").read_bytes())) == [("gfx942", ["a", "b"])]


def test_bundles_of_each_version_follow_one_another(read):
    entries = {target: plain(target) for target in ("gfx942", "gfx1201")}
    second = bundle(entries, "--compress", env={"COMPRESSED_BUNDLE_FORMAT_VERSION": "2"})
    third = bundle(entries, "--compress")
    assert (second[:6], third[:6]) == (b"CCOB\2\0", b"CCOB\3\0")
    found = read(bundle(entries) + bytes(77) + second + third + bytes(5) + version_1(bundle(entries)))
    assert summary(found) == [("gfx942", ["gemm"]), ("gfx1201", ["gemm"])] * 4
    assert all(each.label == each.target and not each.spoiled for each in found)


def test_a_host_library(read, tmp_path):
    found = read(host_library(tmp_path / "libk.so", "gfx1250", "gfx950").read_bytes())
    assert summary(found) == [(target, [name]) for name in ("first", "second") for target in ("gfx1250", "gfx950")]


def test_debians_rocrand(cli):
    if "KERNELPROOF_TEST_ROCRAND" not in os.environ:
        pytest.skip("KERNELPROOF_TEST_ROCRAND does not name Debian 12's librocrand1, unpacked")
    prefix = os.environ["KERNELPROOF_TEST_ROCRAND"]
    assert cli("audit", prefix, "--target", "gfx90a;gfx1030").stdout.endswith(
        "no findings in 1 file, with 7 objects and 560 kernels\n"
    )
    done = cli("audit", prefix, "--target", "gfx942")
    assert (done.returncode, "librocrand.so.1.1: missing-target" in done.stdout) == (1, True)
    library = next(Path(prefix).rglob("librocrand.so.1"))
    assert "560 identical" in cli("diff", library, library.resolve()).stdout


@needs_nvcc
@pytest.mark.parametrize("mode", ["none", "speed", "size"])
@pytest.mark.slow
def test_cubins_and_fatbins(read, mode):
    codes = ("-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_90,code=[sm_90,compute_90]")
    flags = ("-Xfatbin=-compress-all", f"--compress-mode={mode}", *codes)
    found = read(
        compile_cuda(*flags, *(["-fatbin"] if mode != "size" else ["-shared", "-Xcompiler=-fPIC", "-cudart=none"]))
    )
    holding = [each for each in found if each.kernels]
    assert sorted(summary(holding)) == [(name, ["flip", "scale"]) for name in ("compute_90", "sm_80", "sm_90")]
    flip = next(
        kernel for each in holding if each.target == "sm_80" for kernel in each.kernels if kernel.name == "flip"
    )
    assert (flip.lds_bytes, 4 <= flip.registers <= 32) == (256, True)


def test_a_huge_claimed_size_is_refused_by_its_limit(read):
    content = bytearray(bundle({"gfx942": plain("gfx942")}, "--compress"))
    content[16:24] = struct.pack("<Q", 1 << 50)
    with pytest.raises(InputError, match="the limit is 2 GiB"):
        read(content)


SAMPLES = {
    "k.hsaco": lambda path: compile_hip(SPILLS + KERNEL.format("k"), "gfx942"),
    "bundle.co": lambda path: bundle({target: plain(target) for target in ("gfx942", "gfx1201")}),
    "zstd.co": lambda path: bundle({"gfx942": plain("gfx942")}, "--compress"),
    "zlib.co": lambda path: version_1(bundle({"gfx942": plain("gfx942")})),
    "libk.so": lambda path: host_library(path, "gfx942").read_bytes(),
    "k.cubin": lambda path: compile_cuda("-cubin", "-arch=sm_90"),
    "k.fatbin": lambda path: compile_cuda("-fatbin", "-arch=sm_90", "-Xfatbin=-compress-all", "--compress-mode=speed"),
    "TensileLibrary_lazy_gfx942.dat": lambda path: master("gfx942", "one", "two"),
    "TensileLibrary_a_gfx942.dat": lambda path: shard("one", "two"),
    "TensileLibrary_b_gfx942.dat.zlib": lambda path: zlib.compress(shard("one", "two")),
}


def mutants(content, count):
    rng = random.Random(0)
    # Headers and tables lie near the two ends, and among the zeros.
    places = [at for at in range(len(content)) if at < 200 or at > len(content) - 1500 or content[at]]
    for _ in range(count):
        changed = bytearray(content)
        for at in rng.sample(places, rng.choice([1, 1, 3])):
            patch = rng.choice([rng.randbytes(1), bytes([changed[at] ^ 1]), b"\0", b"\xff" * 4, b"\xff" * 8])
            changed[at : at + len(patch)] = patch
        yield changed[: len(content)]


@pytest.mark.parametrize("name", [pytest.param(name, marks=[needs_nvcc] * name.endswith("bin")) for name in SAMPLES])
@pytest.mark.slow
def test_a_mutant_gives_an_answer_or_a_clear_error(name, tmp_path):
    (tmp_path / "old").mkdir()
    original, path = tmp_path / "old" / name, tmp_path / name
    original.write_bytes(content := SAMPLES[name](original))
    right, refused = read_file(original, CHIPS.machines), 0
    assert right.objects or right.index
    for mutant in mutants(content, 400):
        path.unlink(missing_ok=True)
        path.write_bytes(mutant)
        found = read_file(path, CHIPS.machines)
        refused += bool(found.damage)
        if name in ("zstd.co", "zlib.co") or name.endswith(".zlib"):  # They have checksums.
            assert (
                found.damage
                or any(each.spoiled for each in found.objects)
                or (found.objects, found.index) == (right.objects, right.index)
            )
        with contextlib.suppress(InputError, SetupError):
            same = not diff(original, path, CHIPS.machines).differences
            assert not same or found.damage or summary(found.objects) == summary(right.objects)
    assert refused > 20
    for length in random.Random(0).sample(range(32, len(content)), 50):
        path.unlink()
        path.write_bytes(content[:length])
        assert read_file(path, CHIPS.machines).damage, f"cut to {length} of {len(content)} bytes"

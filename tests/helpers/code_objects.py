"""Real GPU code for the tests, and small libraries of it in hipBLASLt's layout."""

import functools
import shutil
import subprocess
import tempfile
import zlib
from pathlib import Path

import msgspec
import pytest

TOOLS = ("clang-22", "ld.lld-22", "clang-offload-bundler-22", "llvm-readelf-22", "llvm-ar-22", "gcc")
needs_clang = pytest.mark.skipif(
    not all(map(shutil.which, TOOLS)), reason="needs Debian's gcc, clang-22, lld-22, llvm-22 and clang-tools-22"
)
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
KERNEL = 'extern "C" __attribute__((global)) void {}(float *x) {{ *x *= 3; }}\n'
HOST = """
struct dim3 { unsigned x, y, z; };
extern "C" int hipLaunchKernel(const void *, dim3, dim3, void **, unsigned long, void *);
"""
CUDA = """
extern "C" __global__ void scale(float *x) { x[threadIdx.x] *= 3; }
extern "C" __global__ void flip(float *x) {
  __shared__ float tile[64];
  tile[threadIdx.x] = x[threadIdx.x];
  __syncthreads();
  x[threadIdx.x] = tile[63 - threadIdx.x];
}
"""
SHARD = "TensileLibrary_HH_Bias_Contraction_l_Alik_Bljk_Cijk_Dijk"
HALF_TN = {
    "operationIdentifier": "Contraction_l_Alik_Bljk_Cijk_Dijk",
    **dict.fromkeys(("aType", "bType", "dType"), "Half"),
    **{"highPrecisionAccumulate": True, "useBias": 1, "biasDataTypeWhiteList": ["Half"]},
}


def _output(command, source, suffix):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, f"source{suffix}")).write_text(source)
        subprocess.run([*command, path, "-o", Path(folder, "out")], check=True)
        return Path(folder, "out").read_bytes()


def compile_hip(source, *targets, flags=("--cuda-device-only", "--no-gpu-bundle-output")):
    archs = [f"--offload-arch={target}" for target in targets]
    return _output(["clang-22", "-x", "hip", "-nogpuinc", "-nogpulib", "-O2", *archs, *flags], source, ".hip")


def compile_cuda(*flags, source=CUDA):
    return _output(["nvcc", *flags], source, ".cu")


@functools.cache
def plain(target, *kernels):
    return compile_hip("".join(map(KERNEL.format, kernels or ["gemm"])), target)


def bundle(entries, *flags, env=None):
    """By LLVM's own bundler, which believes the labels that it is given."""
    with tempfile.TemporaryDirectory() as folder:
        inputs = [Path(folder, str(number)) for number in range(len(entries))]
        for path, content in zip(inputs, entries.values(), strict=True):
            path.write_bytes(content)
        labels = ",".join(["host-x86_64-unknown-linux-gnu", *(f"hipv4-amdgcn-amd-amdhsa--{each}" for each in entries)])
        files = [f"--input={path}" for path in ("/dev/null", *inputs)]
        command = [shutil.which(TOOLS[2]), "--type=o", f"--targets={labels}", *files, f"--output={folder}/out", *flags]
        subprocess.run(command, check=True, env=env)
        return Path(folder, "out").read_bytes()


def host_library(path, *targets):
    """Two sources, so that it has two bundles."""
    for name in ("first", "second"):
        path.with_name(f"{name}.o").write_bytes(
            compile_hip(HOST + KERNEL.format(name), *targets, flags=("-fPIC", "-c"))
        )
    objects = [path.with_name(f"{name}.o") for name in ("first", "second")]
    subprocess.run(["gcc", "-shared", *objects, "-o", path], check=True)
    for each in objects:
        each.unlink()
    return path


def shard(*kernels, problem_type=HALF_TN):
    solutions = [{"name": f"{name}_WGM8", "kernelName": name, "problemType": problem_type} for name in kernels]
    return msgspec.msgpack.encode({"solutions": solutions, "library": {"type": "Single", "index": 0}})


def master(target, *stems):
    rows = [
        {"predicate": {"type": "Processor", "value": target}, "library": {"type": "Placeholder", "value": stem}}
        for stem in stems
    ]
    return msgspec.msgpack.encode({"solutions": [], "library": {"type": "Hardware", "rows": rows}})


@functools.cache
def files_for(target, code=None):
    """All that hipBLASLt has for a target. `code` has the kernel `gemm`."""
    code, stem = code or plain(target), f"{SHARD}_{target}"
    extra_ops = {target: {"AMax": {"S": [{"func_name": "gemm", "co_path": f"extop_{target}.co"}]}}}
    return {
        f"TensileLibrary_lazy_{target}.dat.zlib": zlib.compress(master(target.removesuffix("-strict"), stem)),
        f"{stem}.dat": shard("gemm"),
        f"{stem}.co": bundle({target: code}, "--compress") if "strict" not in target else code,
        f"TensileLiteLibrary_lazy_{target}_Mapping.dat": msgspec.msgpack.encode({0: stem}),
        f"hipblasltExtOpLibrary_{target}.dat": msgspec.msgpack.encode(extra_ops),
        f"hipblasltTransform_{target}.hsaco": code,
        f"extop_{target}.co": code,
    } | ({"rr_custom_kernels_gfx950.co": code} if target == "gfx950" else {})


def install(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def library(prefix, *targets, owner="hipblaslt"):
    root = prefix / "lib" / owner / "library"
    for target in targets:
        install(root / target, files_for(target))
    return root

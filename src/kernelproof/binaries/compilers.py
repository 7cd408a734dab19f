"""Compile HIP, OpenCL and CUDA with their own compilers, and keep what comes out."""

import contextlib
import functools
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from kernelproof.binaries.recipe import Recipe
from kernelproof.errors import KernelproofError, SetupError, Unsupported
from kernelproof.targets.rocm_installs import rocm_installs

VARIABLES = {"clang": "KERNELPROOF_CLANG", "nvcc": "KERNELPROOF_NVCC"}
_NEWEST_CLANG, _OLDEST_CLANG = 40, 15
_UNKNOWN_TARGET = re.compile(r"invalid target ID|unsupported \w* ?gpu architecture|unknown target CPU", re.IGNORECASE)
# What ROCm's headers would define.
_KEYWORDS = [f"-D__{name}__=__attribute__(({name}))" for name in ("global", "device", "host", "shared", "constant")]
_FLAG_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN", "CCC_OVERRIDE_OPTIONS")


class CompileError(KernelproofError):
    """The message is what the compiler said."""


@dataclass(frozen=True, slots=True)
class Compiled:
    binary: bytes
    assembly: str  # Only if the recipe requires instructions.
    was_cached: bool


def find_compiler(language: str, environment: Mapping[str, str]) -> str:
    name, path = "nvcc" if language == "CUDA" else "clang", environment.get("PATH", "")
    if given := environment.get(VARIABLES[name]):
        if found := shutil.which(given, path=path):
            return str(Path(found).absolute())
        raise SetupError(f"there is no program {given}; correct --{name}")
    if name == "nvcc":
        candidates = [name, f"{environment.get('CUDA_HOME', '/usr/local/cuda')}/bin/nvcc"]
    else:
        rocms = [f"{root}/{below}/clang" for root in _rocm_roots(environment) for below in ("llvm/bin", "lib/llvm/bin")]
        candidates = [*rocms, *(f"clang-{each}" for each in range(_NEWEST_CLANG, _OLDEST_CLANG, -1)), name]
    if found := next(filter(None, (shutil.which(each, path=path) for each in candidates)), None):
        return found
    raise SetupError(f"{language} needs {name}{' and lld' * (name == 'clang')}; install it, or give --{name} PATH")


def compile_source(recipe: Recipe, cache: Path | None) -> Compiled:
    """The cache's key has the source as the preprocessor leaves it, so a changed header counts too."""
    compiler = find_compiler(recipe.language, os.environ)
    command = [compiler, *_flags(recipe), *recipe.flags, str(Path(recipe.source).absolute())]
    binary, assembly = (["-cubin"], ["-ptx"]) if recipe.language == "CUDA" else ([], ["-S"])
    facts = [_identity(compiler), *command, *(os.environ.get(name, "") for name in _FLAG_VARIABLES)]
    # A flag may name a file, as @options does.
    named = (Path(flag.rpartition("=")[2].removeprefix("@")) for flag in recipe.flags)
    facts += [hashlib.sha256(path.read_bytes()).hexdigest() for path in named if os.path.isfile(path)]  # noqa: PTH113
    text = _run([*command, "-E"], recipe) if cache else b""
    if re.search(rb'\.inc(lude|bin)\s*\\"', text):  # The assembler reads files that the preprocessor does not.
        cache = None
    key = hashlib.sha256(repr(facts).encode() + text).hexdigest()

    def made(stage: list[str], suffix: str) -> tuple[bytes, bool]:
        if cache and (kept := _load(cache / f"{key}{suffix}")) is not None:
            return kept, True
        content = _run([*command, *stage], recipe)
        if cache:
            _store(cache / f"{key}{suffix}", content)
        return content, False

    content, was_cached = made(binary, ".bin")
    return Compiled(content, made(assembly, ".s")[0].decode(errors="replace") if recipe.requires else "", was_cached)


def _rocm_roots(environment: Mapping[str, str]) -> list[Path]:
    return [*rocm_installs(environment), Path("/opt/rocm")]


def _flags(recipe: Recipe) -> list[str]:
    if recipe.language == "CUDA":
        return [f"-arch={recipe.target}"]
    root = next((each for each in _rocm_roots(os.environ) if (each / "include/hip/hip_runtime.h").is_file()), None)
    libraries = [f"--rocm-path={root}"] if root else ["-nogpulib"]
    if recipe.language == "OpenCL":
        return ["-x", "cl", "-target", "amdgcn-amd-amdhsa", f"-mcpu={recipe.target}", "-O2", *libraries]
    device = ["--cuda-device-only", "--no-gpu-bundle-output", "-fuse-cuid=none", f"--offload-arch={recipe.target}"]
    return ["-x", "hip", *device, "-O2", *libraries, *([] if root else ["-nogpuinc", *_KEYWORDS])]


@functools.cache
def _identity(compiler: str) -> str:
    """A compiler that was built again may keep its version."""
    file, version = Path(compiler).resolve(), subprocess.run([compiler, "--version"], capture_output=True, check=False)
    return f"{file} {file.stat().st_size} {file.stat().st_mtime_ns} {version.stdout!r}"


def _run(command: list[str], recipe: Recipe) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "out")
        done = subprocess.run([*command, "-o", out], capture_output=True, text=True, errors="replace", check=False)
        if refusal := next(filter(_UNKNOWN_TARGET.search, done.stderr.splitlines()), None):
            what = re.split(r"error: |fatal *: ", refusal)[-1].partition("; format")[0]
            raise Unsupported(f"{Path(command[0]).name} cannot build for {recipe.target} ({what})")
        if done.returncode or not out.exists():
            raise CompileError(
                done.stderr or done.stdout or f"{command[0]} gave no output, and exit code {done.returncode}"
            )
        return out.read_bytes()


def _load(path: Path) -> bytes | None:
    """None unless it is there, and whole."""
    with contextlib.suppress(OSError):
        kept = path.read_bytes()
        if hashlib.sha256(kept[32:]).digest() == kept[:32]:
            return kept[32:]
    return None


def _store(path: Path, content: bytes) -> None:
    with contextlib.suppress(OSError):  # A cache that cannot be written only costs time.
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(hashlib.sha256(content).digest() + content)

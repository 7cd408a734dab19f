"""Compile CUDA C++ with the run-time compiler that comes with torch, and launch it on torch's current stream.

NVIDIA's and AMD's libraries have the same functions under other names. A launch through them costs a few
microseconds, which matters more than anything else for a small check.
"""

import ctypes
import hashlib
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch

from kernelproof.errors import SetupError
from kernelproof.numerics.arrays import Array

THREADS = 256  # In a block.
KERNEL_NAME = "kernelproof"
Launch = Callable[[int, bytes], None]  # Takes the number of blocks, and the kernel's one parameter, a struct.


class Runtime(Protocol):
    """What the fused code needs of a device."""

    def load(self, source: str) -> Launch: ...

    def shared_flags(self, count: int) -> Array:
        """A tensor of 32-bit integers in the host's memory that kernels can write to."""

    def wait(self) -> None:
        """Wait for all that has been launched."""


@dataclass(frozen=True)
class _Vendor:
    compiler_file: str
    compiler_prefix: str
    code_name: str  # In the names of the functions that give the compiled code.
    driver_file: str
    driver_prefix: str
    launch_name: str
    options: tuple[str, ...]  # Contracting a product and a sum would change the bits of random values.


def _vendor(target: str) -> _Vendor:
    if torch.version.hip:
        folder = Path(torch.__file__).parent / "lib"
        compiler, driver = (
            str(folder / name) if (folder / name).exists() else name for name in ("libhiprtc.so", "libamdhip64.so")
        )
        options = (f"--offload-arch={target}", "-std=c++17", "-ffp-contract=off")
        return _Vendor(compiler, "hiprtc", "Code", driver, "hip", "hipModuleLaunchKernel", options)
    major = str(torch.version.cuda).partition(".")[0]
    options = (f"--gpu-architecture={target}", "--std=c++17", "--fmad=false")
    return _Vendor(f"libnvrtc.so.{major}", "nvrtc", "CUBIN", "libcuda.so.1", "cu", "cuLaunchKernel", options)


class GpuRuntime:
    """The `Runtime` of one GPU, which must be the current one. Compiled code is kept in the user's cache folder."""

    def __init__(self, device: torch.device, target: str) -> None:
        self._device, self._vendor = device, _vendor(target)
        self._driver = _open_library(self._vendor.driver_file)

    def load(self, source: str) -> Launch:
        prefix, module, function = self._vendor.driver_prefix, ctypes.c_void_p(), ctypes.c_void_p()
        _call(self._driver, f"{prefix}ModuleLoadData", ctypes.byref(module), self._code(source))
        _call(self._driver, f"{prefix}ModuleGetFunction", ctypes.byref(function), module, KERNEL_NAME.encode())
        launch_kernel, index = getattr(self._driver, self._vendor.launch_name), self._device.index

        def launch(blocks: int, parameter: bytes) -> None:
            stream = ctypes.c_void_p(torch._C._cuda_getCurrentRawStream(index))
            parameters = ctypes.byref(ctypes.c_char_p(parameter))
            if status := launch_kernel(function, blocks, 1, 1, THREADS, 1, 1, 0, stream, parameters, None):
                self.wait()  # If an earlier fault is the reason, torch has the words for it.
                raise RuntimeError(f"{self._vendor.launch_name} failed with status {status}")

        return launch

    def shared_flags(self, count: int) -> Array:
        return torch.zeros(count, dtype=torch.int32, device="cpu", pin_memory=True)

    def wait(self) -> None:
        torch.cuda.synchronize(self._device.index)

    def _code(self, source: str) -> bytes:
        build = (source, self._vendor.options, torch.version.cuda, torch.version.hip)
        path = _cache_folder() / hashlib.sha256(repr(build).encode()).hexdigest()
        if path.is_file():
            return path.read_bytes()
        code = compile_source(source, self._vendor)
        _keep(path, code)
        return code


def compile_source(source: str, vendor: _Vendor) -> bytes:
    library, program, size = _open_library(vendor.compiler_file), ctypes.c_void_p(), ctypes.c_size_t()
    prefix = vendor.compiler_prefix

    def fetch(what: str) -> bytes:
        _call(library, f"{prefix}Get{what}Size", program, ctypes.byref(size))
        room = ctypes.create_string_buffer(size.value)
        _call(library, f"{prefix}Get{what}", program, room)
        return room.raw

    _call(library, f"{prefix}CreateProgram", ctypes.byref(program), source.encode(), b"kernelproof.cu", 0, None, None)
    try:
        options = (ctypes.c_char_p * len(vendor.options))(*map(str.encode, vendor.options))
        if getattr(library, f"{prefix}CompileProgram")(program, len(options), options):
            log = fetch("ProgramLog").decode(errors="replace").strip("\0\n ").partition("\n")[0]
            raise SetupError(f"{prefix} does not compile for this chip: {log[:300]}")
        return fetch(vendor.code_name)
    finally:
        _call(library, f"{prefix}DestroyProgram", ctypes.byref(program))


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "kernelproof", "gpu-code")  # noqa: PTH111


def _keep(path: Path, code: bytes) -> None:
    """Store a file whole or not at all, since other workers read it. Without a cache, each process just compiles."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(code)
        Path(file.name).replace(path)
    except OSError:
        return


def _open_library(name: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(name)
    except OSError as error:
        raise SetupError(f"{name} cannot be loaded ({error})") from None


def _call(library: ctypes.CDLL, name: str, *arguments: object) -> None:
    if status := getattr(library, name)(*arguments):
        raise SetupError(f"{name} failed with status {status}")

"""Our own GPU code and driver calls, held against HIP's real headers, which come with Triton."""

import ctypes
import importlib.util
import shutil
import subprocess
from pathlib import Path

import pytest

from kernelproof.ops import all_operations, parse_problem
from kernelproof.ops.sample import Sampling
from kernelproof.verify.sample_stream import SampleStream

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.triton, pytest.mark.skipif(not shutil.which("clang-22"), reason="clang-22 is not installed")]

# hiprtc declares these by itself, in this mode and order, and has no C++ library.
BUILT_INS = """
#define __HIPCC_RTC__
#define CHAR_BIT __CHAR_BIT__
#define INT_MAX __INT_MAX__
#include <hip/hip_version.h>
#include <__clang_hip_runtime_wrapper.h>
#include <hip/hip_runtime.h>
#include <hip/amd_detail/device_library_decls.h>
#include <hip/amd_detail/hip_assert.h>
#include <hip/amd_detail/math_fwd.h>
#include <hip/amd_detail/amd_warp_functions.h>
#include <hip/amd_detail/amd_device_functions.h>
#include <hip/amd_detail/amd_hip_unsafe_atomics.h>
#include <hip/amd_detail/amd_hip_atomic.h>
#include <hip/amd_detail/amd_math_functions.h>
"""


def clang(source, *flags):
    headers = Path(importlib.util.find_spec("triton").origin).parent / "backends/amd/include"
    command = ["clang-22", "-isystem", headers, "-D__HIP_PLATFORM_AMD__", *flags, "-o-", "-"]
    done = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr[:5000]
    return done.stdout


@pytest.fixture(scope="module")
def own_kernels():
    """The source of each handwritten kernel, and of each fused one that an operation's probe needs."""
    from kernelproof.backends import gpu_mutants
    from kernelproof.devices.fused import executor, stressor
    from kernelproof.devices.fused.elementwise import FusedArrays
    from kernelproof.devices.torch_arrays import TorchArrays

    sources = [executor.kernel_source(1 + 2 + 4 + 8, is_writing=is_writing) for is_writing in (False, True)]
    sources += [stressor.kernel_source(), gpu_mutants.kernel_source()]

    class Recorder:
        def load(self, source):
            sources.append(source)
            return lambda blocks, parameter: None

    class RecordedArrays(FusedArrays):
        """Writes each kernel, and leaves its work to torch, since later steps depend on the values."""

        def apply(self, *arguments):
            super().apply(*arguments)
            return TorchArrays.apply(self, *arguments)

    for op in all_operations():
        xp, before = RecordedArrays(torch.device("cpu"), Recorder()), len(sources)
        xp.is_gpu = True
        list(SampleStream(parse_problem(f"{op.name}:{op.probe}"), xp, Sampling()))
        assert len(sources) > before, op.name
    return list(dict.fromkeys(sources))


@pytest.mark.parametrize("chip", ["gfx942", "gfx950", "gfx1201"])
@pytest.mark.slow
def test_our_own_kernels_compile_for_amd_chips(own_kernels, chip):
    from kernelproof.devices.fused.runtime import KERNEL_NAME, Compiler

    text = BUILT_INS
    for number, source in enumerate(own_kernels):
        text += f"namespace part{number} {{{source.replace(f' {KERNEL_NAME}(', f' kernel{number}(')}}}\n"
    as_hiprtc = ["-xhip", "--offload-device-only", "-nogpuinc", "-nostdinc++", "-O3", *Compiler.of(chip).options]
    assembly = clang(text, *as_hiprtc, "-nogpulib", "-S")
    assert f"amdgcn-amd-amdhsa--{chip}" in assembly
    assert assembly.count(".amdhsa_kernel ") == len(own_kernels)


def test_our_constants_and_structs_are_hips():
    from kernelproof.devices import gpu_driver, gpu_fences
    from kernelproof.devices.fused import runtime

    properties, access = gpu_fences._Properties, gpu_fences._Access
    ours = {
        "hipErrorOutOfMemory": gpu_driver.OUT_OF_MEMORY,
        "hipStreamNonBlocking": runtime._NON_BLOCKING,
        "hipEventDisableTiming": runtime._NO_TIMING,
        "hipMemAllocationTypePinned": gpu_fences._PINNED,
        "hipMemLocationTypeDevice": gpu_fences._ON_DEVICE,
        "hipMemAccessFlagsProtReadWrite": gpu_fences._READ_WRITE,
        "hipMemAllocationGranularityMinimum": gpu_fences._LEAST_GRANULARITY,
        "sizeof(hipMemAllocationProp)": ctypes.sizeof(properties),
        "offsetof(hipMemAllocationProp, type)": properties.type.offset,
        "offsetof(hipMemAllocationProp, location.type)": properties.location_type.offset,
        "offsetof(hipMemAllocationProp, location.id)": properties.location_id.offset,
        "sizeof(hipMemAccessDesc)": ctypes.sizeof(access),
        "offsetof(hipMemAccessDesc, location.type)": access.location_type.offset,
        "offsetof(hipMemAccessDesc, location.id)": access.location_id.offset,
        "offsetof(hipMemAccessDesc, flags)": access.flags.offset,
    }
    assertions = "".join(f"static_assert({name} == {value});\n" for name, value in ours.items())
    includes = "#include <stddef.h>\n#include <hip/hip_runtime_api.h>\n"
    clang(includes + assertions, "-xc++", "-std=c++17", "-fsyntax-only")


@pytest.mark.skipif(bool(torch.version.hip), reason="the real libraries would be found")
def test_rocms_libraries_are_found_without_its_development_files(tmp_path, monkeypatch):
    from kernelproof.devices.fused.runtime import Compiler
    from kernelproof.devices.gpu_driver import Library, driver

    for name in ("libamdhip64.so.99", "libhiprtc.so.99"):
        command = ["clang-22", "-xc", "-shared", "-nostdlib", f"-Wl,-soname,{name}", "-o", tmp_path / name, "-"]
        subprocess.run(command, input="int hipAnswer() { return 42; }", text=True, check=True)
        ctypes.CDLL(tmp_path / name)  # As importing torch does.
    monkeypatch.setattr("torch.version.hip", "99.1.25424")
    assert driver.__wrapped__().function("Answer")() == 42
    assert Library(Compiler.of("gfx942").file, "hip").function("Answer")() == 42

"""Runs the fused kernels without a GPU: g++ compiles their very source, and a loop stands in for the grid."""

import ctypes
import hashlib
import os
import subprocess

import torch

from kernelproof.devices import open_device
from kernelproof.devices.eager import EagerExecutor
from kernelproof.devices.fused.elementwise import FusedArrays
from kernelproof.devices.fused.executor import FusedExecutor
from kernelproof.devices.fused.runtime import KERNEL_NAME, THREADS
from kernelproof.devices.stress import Stressor
from kernelproof.verify.engine import Engine

BEFORE = """
#define __device__
#define __global__
#define __launch_bounds__(threads)
#define fabs __builtin_fabs
#define sqrt __builtin_sqrt
#define exp __builtin_exp
#define log __builtin_log
#define erfc __builtin_erfc
#define rint __builtin_rint
#define __double_as_longlong(x) __builtin_bit_cast(long long, x)
#define __longlong_as_double(x) __builtin_bit_cast(double, x)
static struct { unsigned x; } gridDim, blockIdx, threadIdx;
"""
AFTER = f"""
extern "C" void launch(unsigned blocks, const char* bytes) {{
  Parameter parameter;
  __builtin_memcpy(&parameter, bytes, sizeof parameter);
  gridDim.x = blocks;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)
    for (threadIdx.x = 0; threadIdx.x < {THREADS}; ++threadIdx.x) {KERNEL_NAME}(parameter);
}}
"""
# A vector access that is not aligned is a fault on a GPU, so it must be one here.
FLAGS = ["-O0", "-w", "-shared", "-nostdlib", "-fPIC", "-ffp-contract=off", "-fsanitize=alignment"]


class CpuRuntime:
    def __init__(self, folder):
        self.folder = folder

    def load(self, source):
        path = self.folder / f"{hashlib.sha256(source.encode()).hexdigest()}.so"
        if not path.exists():
            own = path.with_suffix(f".{os.getpid()}")
            command = ["g++", "-xc++", *FLAGS, "-fsanitize-undefined-trap-on-error", "-o", own, "-"]
            subprocess.run(command, input=BEFORE + source + AFTER, text=True, check=True)
            own.replace(path)
        return ctypes.CDLL(path).launch

    def shared_flags(self, count):
        return torch.zeros(count, dtype=torch.int32)

    def wait(self):
        pass


def engine(folder):
    folder.mkdir(exist_ok=True)
    runtime, device = CpuRuntime(folder), open_device("cpu", "torch")
    xp = FusedArrays(torch.device("cpu"), runtime)
    xp.is_gpu = True
    return Engine(device, xp, FusedExecutor(device, runtime), EagerExecutor(device), lambda: Stressor(device))

"""A matmul that IREE compiles for the CPU: pip install iree-base-compiler iree-base-runtime

kernelproof run matmul:m=129,n=65,k=1000,subnormals=flush --backend examples/iree_matmul.py:matmul --device cpu

IREE's CPU runtime flushes subnormals, so the problem must declare that.
"""

import functools

import iree.compiler
import iree.runtime
import numpy as np

import kernelproof

SOURCE = """
func.func @matmul(%a: tensor<{m}x{k}xf32>, %b: tensor<{k}x{n}xf32>) -> tensor<{m}x{n}xf32> {{
  %zero = arith.constant dense<0.0> : tensor<{m}x{n}xf32>
  %d = linalg.matmul ins(%a, %b : tensor<{m}x{k}xf32>, tensor<{k}x{n}xf32>)
                     outs(%zero : tensor<{m}x{n}xf32>) -> tensor<{m}x{n}xf32>
  return %d : tensor<{m}x{n}xf32>
}}
"""


@functools.cache
def compiled(m, n, k):
    flags = ["--iree-llvmcpu-target-cpu=host"]
    binary = iree.compiler.compile_str(SOURCE.format(m=m, n=n, k=k), target_backends=["llvm-cpu"], extra_args=flags)
    return iree.runtime.load_vm_flatbuffer(binary, driver="local-task")


def matmul(a, b):
    if a.dtype != np.float32 or a.ndim != 2 or not (a.size and b.size):
        raise kernelproof.Unsupported("this example has one f32 product that is not empty")
    module = compiled(len(a), b.shape[1], len(b))
    return module.matmul(np.ascontiguousarray(a), np.ascontiguousarray(b)).to_host().copy()

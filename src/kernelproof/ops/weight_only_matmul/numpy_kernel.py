"""A correct matmul with integer weights, in NumPy."""

import numpy as np

from kernelproof.numerics.arrays import Array
from kernelproof.ops.base import Kernel
from kernelproof.ops.weight_only_matmul.problem import WeightOnlyMatmul

_STRIP = 1 << 22  # Weights that are dequantised at a time.


def kernel(problem: WeightOnlyMatmul, *, rounds_weights: bool = False) -> Kernel:
    """Make a correct kernel. `rounds_weights` rounds the weights to A's type, as a kernel on matrix units does."""

    @np.errstate(all="ignore")
    def weight_only(a: Array, b: Array, out: Array, scale_b: Array = None, zeros_b: Array = None, **_: object) -> None:
        group, wide = np.arange(problem.k) // problem.group_length, a.astype(np.float32)
        width = max(_STRIP // max(problem.k, 1), 1)
        for start in range(0, problem.n, width):
            strip = np.s_[:, start : start + width]
            weights = (unpacked(b[strip], problem) if problem.pack else b[strip]).astype(np.float32)
            weights -= problem.dtype_b.middle if zeros_b is None else zeros_b[strip][group]
            if scale_b is not None:
                weights *= scale_b[strip].astype(np.float32)[group]
            out[strip] = wide @ (weights.astype(a.dtype).astype(np.float32) if rounds_weights else weights)

    return weight_only


def unpacked(b: Array, problem: WeightOnlyMatmul) -> Array:
    nibbles = np.stack([b & 15, b >> 4], 1).reshape(problem.k, b.shape[1]).astype(np.int8)
    return (nibbles ^ 8) - 8 if problem.dtype_b.least < 0 else nibbles

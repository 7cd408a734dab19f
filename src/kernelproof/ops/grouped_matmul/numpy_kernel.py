"""A correct grouped matmul in NumPy."""

import numpy as np

from kernelproof.numerics.arrays import Array
from kernelproof.ops.base import Kernel
from kernelproof.ops.grouped_matmul.problem import BLOCK, BLOCK_MODES, GroupedMatmul


def kernel(problem: GroupedMatmul) -> Kernel:
    working = problem.arithmetic.acc.dtype

    def widened(matrix: Array, scales: Array, mode: str, k_axis: int) -> Array:
        if scales is None:
            return matrix.astype(working)
        if mode in BLOCK_MODES:
            scales = scales.take(np.arange(problem.k) // BLOCK, k_axis)
        if mode == "128x128":
            scales = scales.take(np.arange(problem.n) // BLOCK, 1)
        return matrix.astype(working) * scales

    @np.errstate(all="ignore")
    def grouped(a: Array, b: Array, offsets: Array, out: Array, scale_a: Array = None, scale_b: Array = None) -> None:
        for group, part in enumerate(map(slice, [0, *offsets], offsets)):
            of_b = None if scale_b is None else scale_b[group]
            if problem.group_axis == "m":
                of_a = scale_a if problem.scale in ("none", "tensor") else scale_a[part]
                out[part] = widened(a[part], of_a, problem.scale, 1) @ widened(b[group], of_b, problem.scale_b, 0)
            else:
                of_a = None if scale_a is None else scale_a[group]
                out[group] = widened(a[:, part], of_a, problem.scale, 1) @ widened(b[part], of_b, problem.scale_b, 0)

    return grouped

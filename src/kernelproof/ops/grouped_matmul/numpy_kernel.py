"""A correct grouped matmul in NumPy."""

import numpy as np

from kernelproof.numerics.arrays import Array
from kernelproof.ops.base import Kernel
from kernelproof.ops.grouped_matmul.problem import GroupedMatmul


def kernel(problem: GroupedMatmul) -> Kernel:
    working = problem.arithmetic.acc.dtype

    @np.errstate(all="ignore")
    def grouped(a: Array, b: Array, offsets: Array, out: Array) -> None:
        for group, part in enumerate(map(slice, [0, *offsets], offsets)):
            if problem.group_axis == "m":
                out[part] = a[part].astype(working) @ b[group].astype(working)
            else:
                out[group] = a[:, part].astype(working) @ b[part].astype(working)

    return grouped

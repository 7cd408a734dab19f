"""Faults planted in the NumPy kernel, and that kernel as a control. `selftest` runs them."""

from collections.abc import Iterator

import numpy as np

from kernelproof.numerics.arrays import Array
from kernelproof.ops.base import Kernel
from kernelproof.ops.grouped_matmul import numpy_kernel
from kernelproof.ops.grouped_matmul.problem import GroupedMatmul
from kernelproof.ops.mutation import Mutant, misreading, mutant, through_f16


def _skips_empty_groups(problem: GroupedMatmul) -> Kernel:
    def kernel(a: Array, b: Array, offsets: Array, out: Array) -> None:
        numpy_kernel.kernel(problem)(a, b, offsets, result := np.empty_like(out))
        filled = np.array(problem.groups) > 0
        out[filled] = result[filled]

    return kernel


def mutants() -> Iterator[Mutant]:
    with_an_empty_group = "matmul:m=48,n=40,groups=16+0+24,group_axis=k"
    yield mutant("F20", "an empty group is not zeroed", with_an_empty_group, _skips_empty_groups)
    narrowing = misreading(numpy_kernel.kernel, b=through_f16)
    yield mutant("F17", "a group's bf16 B goes through f16", "matmul:n=40,k=48,dtype=bf16,groups=16+0+24", narrowing)
    fp8 = "matmul:n=144,k=256,dtype=f8e4m3,groups=16+0+24,layout=nt"
    by_row, by_block = f"{fp8},scale=row", f"{fp8},scale=1x128,scale_b=128x128"
    of_first_group = misreading(numpy_kernel.kernel, scale_b=lambda scales: scales[:1].repeat(len(scales), 0))
    yield mutant("F15", "the first group's scales for all", by_block, of_first_group)
    restarting = misreading(numpy_kernel.kernel, scale_a=lambda scales: np.concatenate([scales[:16], scales[:24]]))
    yield mutant("F15", "A's scales lack the group's offset", by_row, restarting)
    yield mutant("", "FP8 groups with block scales", by_block, numpy_kernel.kernel)
    yield mutant("", "groups along K", with_an_empty_group, numpy_kernel.kernel)

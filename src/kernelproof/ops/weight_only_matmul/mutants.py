"""Faults planted in the NumPy kernel, and correct kernels as controls. `selftest` runs them."""

import functools
from collections.abc import Iterator

import numpy as np

from kernelproof.ops.mutation import Mutant, misreading, mutant, solving
from kernelproof.ops.weight_only_matmul.numpy_kernel import kernel

_SHAPE = "matmul:m=24,n=48,k=512,dtype=bf16,layout=nt"
_I4, _I8 = f"{_SHAPE},dtype_b=i4,scale_b=1x64,pack=1", f"{_SHAPE},dtype_b=i8,scale_b=row"
_U4 = f"{_SHAPE},dtype_b=u4,scale_b=1x128,zeros_b=1,pack=1"

SWAPPED_NIBBLES = misreading(kernel, b=lambda b: b >> 4 | b << 4)
SHARED_SCALES = misreading(kernel, scale_b=lambda scales: scales[np.arange(len(scales)) // 2 * 2])


def mutants() -> Iterator[Mutant]:
    yield mutant("F16", "int4 nibbles swapped", _I4, SWAPPED_NIBBLES)
    yield mutant("F15", "one scale for two groups", _I4, SHARED_SCALES)
    yield mutant("F16", "i4 read as u4 less 8", _I4, solving(kernel, dtype_b="u4"))
    yield mutant("F15", "zero points off by one", _U4, misreading(kernel, zeros_b=lambda zeros: zeros + 1))
    yield mutant("F16", "the weight -128 read as -127", _I8, misreading(kernel, b=lambda b: np.maximum(b, -127)))
    yield mutant("", "u4 weights, rounded to bf16", _U4, functools.partial(kernel, rounds_weights=True))
    yield mutant("", "i8 weights", _I8, kernel)

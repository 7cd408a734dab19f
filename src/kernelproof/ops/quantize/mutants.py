"""Faults planted in the NumPy quantiser, and that kernel itself. `selftest` runs them."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from kernelproof.numerics.formats import BF16
from kernelproof.ops.mutation import Array, Kernel, Mutant, Planter, misreading, mutant, zeroing
from kernelproof.ops.quantize.numpy_kernel import Design, kernel
from kernelproof.ops.quantize.problem import Quantize


def _designed(**changes: Any) -> Planter:
    return functools.partial(kernel, design=Design(**changes))


def _doubled_at_powers_of_two(largest: Array) -> Array:
    return np.where(np.frexp(largest)[0] == 0.5, 2 * largest, largest)


def _swapping_nibbles(problem: Quantize) -> Kernel:
    def quantize(x: Array, exponent: str) -> tuple[Array, Array]:
        found: Any = kernel(problem)(x, exponent)
        return found[0] << 4 | found[0] >> 4, found[1]

    return quantize


def mutants() -> Iterator[Mutant]:
    shape = "rows=40,cols=384,dtype=bf16"
    mx, blocks, int8 = f"{shape},scale=mx", f"{shape},scale=1x128", f"{shape},out=i8,scale=row"
    rows: list[tuple[str, str, str, Planter]] = [
        ("F15", "an MX exponent is one too large at powers of two", "rows=40,cols=384,dtype=f32,scale=mx",
         _designed(largest=_doubled_at_powers_of_two)),
        ("F2", "the largest value misses the last column", "rows=4,cols=4099,dtype=bf16,scale=row",
         _designed(sizes=lambda x: zeroing(np.s_[:, -1])(abs(x)))),
        ("F23", "ties are rounded away from zero", int8,
         _designed(rounding=lambda x: np.trunc(x + np.copysign(0.5, x)))),
        ("F23", "MX values are not saturated", mx, _designed(saturates=False)),
        ("F17", "the quotient is rounded to bf16", blocks, _designed(rounding=BF16.round)),
        ("F20", "a block of zeros is divided by zero", blocks, _designed(empty_scale=0.0)),
        ("F12", "NaN becomes zero", blocks, misreading(kernel, x=lambda x: np.where(x != x, np.zeros_like(x), x))),
        ("F16", "nibbles are swapped", f"{mx},out=f4e2m1", _swapping_nibbles),
        ("", "MX with exponents rounded up", f"{mx},exponent=up", kernel),
        ("", "by a reciprocal", blocks, _designed(multiplies=True, empty_scale=1e-12)),
    ]  # fmt: skip
    return (mutant(kind, f"quantize: {what}", f"quantize:{keys}", plant) for kind, what, keys, plant in rows)

"""Random values that a format holds."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from kernelproof.numerics.expansion import generator
from kernelproof.numerics.formats import F64, Floats, Format

_SMALLEST = 2.0**-10  # Normal in every input type, so that only the special pass sees a flush.


def draw_values(
    rng: np.random.Generator, shape: Sequence[int], amplitude: int, fmt: Format, dtype: DTypeLike = np.float64
) -> Floats:
    """Whole numbers up to ±amplitude and never zero; with no amplitude, normal values that `fmt` holds."""
    if amplitude:
        whole = rng.integers(-amplitude, amplitude, shape, dtype=np.int8)
        whole += whole >= 0
        return whole.astype(dtype)
    if fmt.itemsize <= 2:  # It has few values anyway, and a look-up costs a fifth of a draw.
        return _some_normals(fmt, np.dtype(dtype)).take(rng.integers(1 << 16, size=shape, dtype=np.uint16))
    return _normals(rng, shape, fmt, dtype)


def _normals(rng: np.random.Generator, shape: Sequence[int], fmt: Format, dtype: DTypeLike) -> Floats:
    values = rng.standard_normal(shape, dtype=np.float64 if fmt is F64 else np.float32)
    if fmt.has_nan:
        values += np.copysign(max(_SMALLEST, fmt.smallest_normal), values)
    return values.astype(fmt.dtype, copy=False).astype(dtype, copy=False)


@functools.cache
def _some_normals(fmt: Format, dtype: DTypeLike) -> Floats:
    """With a mean of exactly zero."""
    half = _normals(generator(0, "normals"), [1 << 15], fmt, dtype)
    return np.concatenate([half, -half])

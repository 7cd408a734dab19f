"""A correct quantiser in NumPy, which works in f32 as GPU kernels do."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelproof.numerics.formats import F64
from kernelproof.ops.quantize.problem import MX_BIAS, MX_NAN, Quantize

Array = NDArray[Any]
_STRIP_ELEMENTS = 1 << 22  # Worked on at a time, so that a huge problem needs little more than its operands.


def _unchanged(array: Array) -> Array:
    return array


@dataclass(frozen=True, slots=True)
class Design:
    """One way to quantise. Its functions are the places where a fault can be planted."""

    multiplies: bool = False  # By the reciprocal of the scale.
    empty_scale: float = 1.0  # Of a block of zeros.
    sizes: Callable[[Array], Array] = np.abs
    largest: Callable[[Array], Array] = _unchanged  # Of each block's largest size.
    rounding: Callable[[Array], Array] = _unchanged  # Of the quotients, before their cast.
    saturates: bool = True


def kernel(problem: Quantize, design: Design | None = None) -> Callable[..., object]:
    design = design or Design()
    working: Any = np.float64 if problem.dtype is F64 else np.float32
    (height, width), fmt = problem.block, problem.out

    def scales_of(largest: Array, exponent: str) -> Array:
        if exponent == "none":
            scales = largest / working(fmt.largest)
        else:
            fraction, power = np.frexp(largest)
            is_clipped = np.ldexp(fraction, problem.top_exponent + 1) > fmt.largest
            power += is_clipped & (exponent == "up")
            scales = np.where(np.isfinite(largest), np.ldexp(1.0, power - 1 - problem.top_exponent), np.nan)
        return np.where(largest == 0, design.empty_scale, scales).astype(np.float32)

    def values_of(x: Array, scales: Array) -> Array:
        """Some rows, beside the scales of each."""
        wide, each = x.astype(working), scales.repeat(width, 1)[:, : problem.cols]
        quotients = design.rounding(wide * (1 / each) if design.multiplies else wide / each)
        bits = fmt.encode(quotients.clip(-fmt.largest, fmt.largest) if design.saturates else quotients)
        return _packed(bits, fmt.bits) if problem.is_packed else bits.view(fmt.dtype)

    @np.errstate(all="ignore")
    def quantize(x: Array, exponent: str = "none") -> tuple[Array, Array]:
        (rows, cols), step = x.shape, max(_STRIP_ELEMENTS // problem.cols, 1)
        strips = [slice(start, start + step) for start in range(0, max(rows, 1), step)]
        starts = np.arange(0, cols, width)
        largest = np.vstack([np.maximum.reduceat(design.sizes(x[at].astype(working)), starts, 1) for at in strips])
        scales = scales_of(design.largest(np.maximum.reduceat(largest, np.arange(0, rows, height), 0)), exponent)
        block_of_row = np.arange(rows) // height
        out = np.vstack([values_of(x[at], scales[block_of_row[at]]) for at in strips])
        if problem.is_mx:
            scales = np.where(np.isnan(scales), MX_NAN, np.frexp(scales)[1] - 1 + MX_BIAS).astype(np.uint8)
        return out, scales.reshape(1) if problem.scale == "tensor" else scales

    return quantize


def _packed(codes: Array, width: int) -> Array:
    rows, cols = codes.shape
    bits = np.unpackbits(codes.view(np.uint8)[..., None], axis=-1, count=width, bitorder="little")
    return np.packbits(bits.reshape(rows, cols * width), axis=-1, bitorder="little")

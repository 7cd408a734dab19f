"""A correct quantiser in NumPy, which works in f32 as GPU kernels do."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelproof.numerics.formats import F64
from kernelproof.ops.quantize.problem import MX_BIAS, MX_NAN, Quantize

Array = NDArray[Any]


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

    @np.errstate(all="ignore")
    def quantize(x: Array, exponent: str = "none") -> tuple[Array, Array]:
        rows, cols = x.shape
        wide = x.astype(working)
        largest = np.maximum.reduceat(design.sizes(wide), np.arange(0, cols, width), 1)
        scales = scales_of(design.largest(np.maximum.reduceat(largest, np.arange(0, rows, height), 0)), exponent)
        each = scales.repeat(height, 0)[:rows].repeat(width, 1)[:, :cols]
        quotients = design.rounding(wide * (1 / each) if design.multiplies else wide / each)
        if design.saturates:
            quotients = quotients.clip(-fmt.largest, fmt.largest)
        bits = fmt.encode(quotients)
        out = _packed(bits, fmt.bits) if problem.is_packed else bits.view(fmt.dtype)
        if problem.is_mx:
            scales = np.where(np.isnan(scales), MX_NAN, np.frexp(scales)[1] - 1 + MX_BIAS).astype(np.uint8)
        return out, scales.reshape(1) if problem.scale == "tensor" else scales

    return quantize


def _packed(codes: Array, width: int) -> Array:
    rows, cols = codes.shape
    bits = np.unpackbits(codes.view(np.uint8)[..., None], axis=-1, count=width, bitorder="little")
    return np.packbits(bits.reshape(rows, cols * width), axis=-1, bitorder="little")

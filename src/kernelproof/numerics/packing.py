"""How narrow elements and their block scales lie in memory."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelproof.numerics.formats import Bits, Format

# A tile's rows and columns are split into these parts, outermost first. Then the order of those parts in memory.
_SWIZZLES = {
    "128x4": ((4, 32), (1, 4), (1, 0, 2, 3)),  # cuBLASLt.
    "8x4": ((1, 8), (1, 4), (0, 1, 2, 3)),  # TensorRT-LLM, for few rows.
    "32x8": ((2, 16), (2, 4), (3, 1, 2, 0)),  # aiter, which pads rows to 256.
}
SWIZZLES = tuple(_SWIZZLES)


def element_bits(fmt: Format) -> int:
    return {"f4": 4, "f6": 6}.get(fmt.kind, 8 * fmt.itemsize)


def pack(codes: Bits, fmt: Format) -> Bits:
    """Along the last axis, the low bits first: two FP4 values in a byte, or four FP6 values in three."""
    bits = np.unpackbits(codes.view(np.uint8)[..., None], axis=-1, count=element_bits(fmt), bitorder="little")
    flat = bits.reshape(*codes.shape[:-1], codes.shape[-1] * element_bits(fmt))
    return np.packbits(flat, axis=-1, bitorder="little").view(np.int8)


def unpack(packed: NDArray[Any], fmt: Format) -> Bits:
    bits = np.unpackbits(packed.view(np.uint8), axis=-1, bitorder="little")
    elements = bits.reshape(*packed.shape[:-1], bits.shape[-1] // element_bits(fmt), element_bits(fmt))
    return np.packbits(elements, axis=-1, bitorder="little")[..., 0].view(np.int8)


def padded_shape(swizzle: str, rows: int, cols: int) -> tuple[int, int]:
    height, width = map(int, swizzle.split("x"))
    height = 256 if swizzle == "32x8" else height
    return -(-rows // height) * height, -(-cols // width) * width


def swizzled_order(swizzle: str, rows: int, cols: int) -> NDArray[np.intp]:
    """For each place in memory, the row-major index of its entry in the padded matrix."""
    down, across, order = _SWIZZLES[swizzle]
    height, width = padded_shape(swizzle, rows, cols)
    tiles = np.arange(height * width).reshape(
        height // (down[0] * down[1]), *down, width // (across[0] * across[1]), *across
    )
    return tiles.transpose(0, 3, *((1, 2, 4, 5)[part] for part in order)).ravel()

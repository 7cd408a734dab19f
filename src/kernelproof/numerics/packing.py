"""How narrow elements and their block scales lie in memory."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelproof.numerics.arrays import Array, Arrays, Indexes, Lookup, Math, elementwise
from kernelproof.numerics.formats import Bits, Format

# A tile's rows and columns are split into these parts, outermost first. Then the order of those parts in memory.
_SWIZZLES = {
    "128x4": ((4, 32), (1, 4), (1, 0, 2, 3)),  # cuBLASLt.
    "8x4": ((1, 8), (1, 4), (0, 1, 2, 3)),  # TensorRT-LLM, for few rows.
    "32x8": ((2, 16), (2, 4), (3, 1, 2, 0)),  # aiter, which pads rows to 256.
}
SWIZZLES = tuple(_SWIZZLES)


def pack(xp: Arrays, codes: Array, fmt: Format) -> Array:
    """Pack the rows of a matrix, the low bits first: two FP4 values in a byte, or four FP6 values in three."""
    rows, length = codes.shape
    return _packed_byte(xp, Lookup(codes), Indexes(rows, -2), Indexes(length * fmt.bits // 8), length, bits=fmt.bits)


@elementwise
def _packed_byte(xp: Math, codes: Lookup, row: Array, byte: Array, length: Array, *, bits: int) -> Array:
    first = row * length + 8 * byte // bits
    low, high = (xp.to_int(xp.look_up(codes, index)) for index in (first, first + 1))
    return xp.narrow((low | (high << bits)) >> (8 * byte % bits), 1)


def unpack(packed: NDArray[Any], fmt: Format) -> Bits:
    bits = np.unpackbits(packed.view(np.uint8), axis=-1, bitorder="little")
    elements = bits.reshape(*packed.shape[:-1], bits.shape[-1] // fmt.bits, fmt.bits)
    return np.packbits(elements, axis=-1, bitorder="little")[..., 0].view(np.int8)


def padded_shape(swizzle: str, rows: int, cols: int) -> tuple[int, int]:
    height, width = map(int, swizzle.split("x"))
    height = 256 if swizzle == "32x8" else height
    return -(-rows // height) * height, -(-cols // width) * width


def swizzled_position(swizzle: str, place: Array, width: Array) -> tuple[Array, Array]:
    """The row and column of the entry at a place in memory, in a padded matrix of this width."""
    down, across, order = _SWIZZLES[swizzle]
    sizes, digits = (*down, *across), {}
    for part in reversed(order):
        place, digits[part] = place // sizes[part], place % sizes[part]
    tiles_across = width // (across[0] * across[1])
    row = (place // tiles_across * down[0] + digits[0]) * down[1] + digits[1]
    column = (place % tiles_across * across[0] + digits[2]) * across[1] + digits[3]
    return row, column


def swizzled_order(swizzle: str, rows: int, cols: int) -> NDArray[np.intp]:
    """The row-major index, in the padded matrix, of the entry at each place in memory."""
    height, width = padded_shape(swizzle, rows, cols)
    row, column = swizzled_position(swizzle, np.arange(height * width), width)
    return np.asarray(row * width + column)

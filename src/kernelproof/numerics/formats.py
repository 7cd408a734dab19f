"""Element types as data, and rounding into them."""

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kernelproof.errors import unknown

Floats = NDArray[np.float64]
Bits = NDArray[np.signedinteger[Any]]  # Elements of any format, seen as integers of the same width.


@dataclass(frozen=True)
class Format:
    name: str
    array_name: str = field(compare=False)  # NumPy and torch agree on it.
    itemsize: int = field(compare=False)
    precision: int = field(compare=False)  # Every integer below 2**precision is exact.
    largest: float = field(compare=False)
    smallest_normal: float = field(compare=False)
    smallest: float = field(compare=False)  # The smallest subnormal; 1 for integers.

    def __str__(self) -> str:
        return self.name

    @property
    def is_integer(self) -> bool:
        return self.name.startswith("i")

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        if not hasattr(np, self.array_name):
            import ml_dtypes  # noqa: F401  Adds its types to NumPy's, which takes a second that planning can spare.
        return np.dtype(self.array_name)

    @property
    def bits_dtype(self) -> np.dtype[Any]:
        return np.dtype(f"i{self.itemsize}")

    @property
    def roundoff(self) -> float:
        """The largest relative error of one rounding to nearest."""
        return 2.0**-self.precision

    def encode(self, values: ArrayLike) -> Bits:
        """Round to nearest, ties to even. Floats overflow to Inf; integers saturate."""
        wide = np.asarray(values, dtype=np.float64)
        if self.is_integer:
            wide = np.clip(np.rint(wide), -self.largest - 1, self.largest)
        with np.errstate(all="ignore"):
            return wide.astype(self.dtype).view(self.bits_dtype)

    def decode(self, bits: Bits) -> Floats:
        with np.errstate(invalid="ignore"):  # Widening a signalling NaN sets the flag.
            return bits.view(self.dtype).astype(np.float64)

    def round(self, values: ArrayLike) -> Floats:
        return self.decode(self.encode(values))


def _floating(name: str, array_name: str, itemsize: int, precision: int, exponents: tuple[int, int]) -> Format:
    least, most = exponents  # Of normal numbers.
    largest = (2 - 2.0 ** (1 - precision)) * 2.0**most
    return Format(name, array_name, itemsize, precision, largest, 2.0**least, 2.0 ** (least + 1 - precision))


def _integer(name: str, bits: int) -> Format:
    return Format(name, f"int{bits}", bits // 8, bits - 1, 2.0 ** (bits - 1) - 1, 1.0, 1.0)


F64 = _floating("f64", "float64", 8, 53, (-1022, 1023))
F32 = _floating("f32", "float32", 4, 24, (-126, 127))
F16 = _floating("f16", "float16", 2, 11, (-14, 15))
BF16 = _floating("bf16", "bfloat16", 2, 8, (-126, 127))
I8 = _integer("i8", 8)
I32 = _integer("i32", 32)

FORMATS = {fmt.name: fmt for fmt in (F64, F32, F16, BF16, I8, I32)}
_ALIASES = {
    **{fmt.array_name: fmt for fmt in FORMATS.values()},
    **{f"{fmt.name}_r": fmt for fmt in FORMATS.values()},
    **{"fp64": F64, "double": F64, "fp32": F32, "float": F32, "single": F32, "fp16": F16, "half": F16},
}


def find_format(name: str) -> Format | None:
    """The format with this name or alias (`bf16`, `bfloat16`, `torch.bfloat16`), if there is one."""
    key = name.lower().removeprefix("torch.")
    return FORMATS.get(key) or _ALIASES.get(key)


def parse_format(name: str) -> Format:
    fmt = find_format(name)
    if fmt is None:
        raise unknown("type", name, FORMATS, aliases=_ALIASES)
    return fmt

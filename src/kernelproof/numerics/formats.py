"""Element types as data, and rounding into them."""

import enum
import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from kernelproof.errors import unknown

Floats = NDArray[np.float64]
Bits = NDArray[np.signedinteger[Any]]  # Elements of any format, seen as integers of the same width.

_FEW = 256  # Values, for which a short cut costs more than it saves.


class Specials(enum.Enum):
    """The codes that are not numbers."""

    IEEE = enum.auto()  # Inf and NaN.
    NAN = enum.auto()  # The largest code of each sign is NaN.
    FNUZ = enum.auto()  # The code of -0 is NaN.
    NONE = enum.auto()


@dataclass(frozen=True, eq=False)
class Format:
    """An element type. There is one object for each, so they are compared by identity."""

    name: str
    array_name: str  # NumPy and torch agree on it.
    itemsize: int
    precision: int  # Every integer below 2**precision is exact.
    largest: float
    smallest_normal: float
    smallest: float  # The smallest subnormal; 1 for integers.
    specials: Specials = Specials.NONE
    is_integer: bool = False

    def __str__(self) -> str:
        return self.name

    @property
    def has_nan(self) -> bool:
        return self.specials is not Specials.NONE

    @property
    def has_inf(self) -> bool:
        return self.specials is Specials.IEEE

    @functools.cached_property
    def kind(self) -> str:
        """The name that a chip's table has for it, such as f8 for any FP8."""
        return self.name.partition("e")[0]

    @property
    def bits(self) -> int:
        """The bits of one element. FP4 and FP6 take the low ones of a byte, unless they are packed."""
        return {"f4": 4, "f6": 6}.get(self.kind, 8 * self.itemsize)

    @property
    def overflow_threshold(self) -> float:
        """The least size that rounds to Inf, in a format that has one."""
        return self.largest + math.ulp(self.largest) * 2.0 ** (52 - self.precision)

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        if not hasattr(np, self.array_name):
            import ml_dtypes  # noqa: F401  Adds its types to NumPy's, which takes a second that planning can spare.
        return np.dtype(self.array_name)

    @functools.cached_property
    def bits_dtype(self) -> np.dtype[Any]:
        return np.dtype(f"i{self.itemsize}")

    @property
    def roundoff(self) -> float:
        """The largest relative error of one rounding to nearest."""
        return 2.0**-self.precision

    def holds(self, other: "Format") -> bool:
        """Whether it has the other's precision and range."""
        return self.precision >= other.precision and self.largest >= other.largest

    def encode(self, values: ArrayLike) -> Bits:
        """Round to nearest, ties to even. What overflows becomes Inf, or else NaN, or else the largest value."""
        if isinstance(values, np.ndarray) and values.dtype == np.float32 and not self.is_integer:
            with np.errstate(all="ignore"):
                return values.astype(self.dtype).view(self.bits_dtype)
        wide = np.asarray(values, dtype=np.float64)
        if self.is_integer:
            wide = np.clip(np.rint(wide), *self.integer_range)
        with np.errstate(all="ignore"):
            if self.is_integer or self.precision > BF16.precision or wide.size < _FEW:
                return wide.astype(self.dtype).view(self.bits_dtype)
            # By way of f32 is several times faster, and rounds twice only what lands on a tie.
            single = wide.astype(np.float32)
            rounded, ties = single.astype(self.dtype), (single.view(np.uint32) << 17 == 0) & (single != wide)
            rounded[ties] = wide[ties].astype(self.dtype)
            return rounded.view(self.bits_dtype)

    @functools.cached_property
    def integer_range(self) -> tuple[float, float]:
        """The least and the largest value of an integer type, as far as fp64 holds them."""
        least = -self.largest - 1 if self.dtype.kind == "i" else 0.0
        return least, min(self.largest, 2.0**63 - 2**10)

    def decode(self, bits: Bits, dtype: DTypeLike = np.float64) -> Floats:
        # A look-up is several times faster than these casts.
        if (self.itemsize == 1 or self is F16) and not self.is_integer and bits.size > _FEW:
            return _every_value(self, np.dtype(dtype)).take(bits.view(f"u{self.itemsize}"))
        with np.errstate(invalid="ignore"):  # Widening a signalling NaN sets the flag.
            return bits.view(self.dtype).astype(dtype)

    def round(self, values: ArrayLike) -> Floats:
        return self.decode(self.encode(values))


@functools.cache
def _every_value(fmt: Format, dtype: np.dtype[Any]) -> Floats:
    with np.errstate(invalid="ignore"):
        return np.arange(1 << 8 * fmt.itemsize, dtype=f"u{fmt.itemsize}").view(fmt.dtype).astype(dtype)


def _floating(
    name: str, array_name: str, precision: int, exponents: tuple[int, int], specials: Specials = Specials.IEEE
) -> Format:
    least, most = exponents  # Of normal numbers.
    largest = (2 - 2.0 ** (1 - precision) * (2 if specials is Specials.NAN else 1)) * 2.0**most
    itemsize = {53: 8, 24: 4, 11: 2, 8: 2}.get(precision, 1)
    return Format(name, array_name, itemsize, precision, largest, 2.0**least, 2.0 ** (least + 1 - precision), specials)


def _integer(name: str, array_name: str, itemsize: int, bits: int) -> Format:
    return Format(name, array_name, itemsize, bits, 2.0**bits - 1, 1.0, 1.0, is_integer=True)


F64 = _floating("f64", "float64", 53, (-1022, 1023))
F32 = _floating("f32", "float32", 24, (-126, 127))
F16 = _floating("f16", "float16", 11, (-14, 15))
BF16 = _floating("bf16", "bfloat16", 8, (-126, 127))
E4M3 = _floating("f8e4m3", "float8_e4m3fn", 4, (-6, 8), Specials.NAN)
E5M2 = _floating("f8e5m2", "float8_e5m2", 3, (-14, 15))
E4M3_FNUZ = _floating("f8e4m3fnuz", "float8_e4m3fnuz", 4, (-7, 7), Specials.FNUZ)
E5M2_FNUZ = _floating("f8e5m2fnuz", "float8_e5m2fnuz", 3, (-15, 15), Specials.FNUZ)
E2M3 = _floating("f6e2m3", "float6_e2m3fn", 4, (0, 2), Specials.NONE)
E3M2 = _floating("f6e3m2", "float6_e3m2fn", 3, (-2, 4), Specials.NONE)
E2M1 = _floating("f4e2m1", "float4_e2m1fn", 2, (0, 2), Specials.NONE)
I8 = _integer("i8", "int8", 1, 7)
I32 = _integer("i32", "int32", 4, 31)
# No built-in operation computes in these.
E8M0 = Format("e8m0", "float8_e8m0fnu", 1, 1, 2.0**127, 2.0**-127, 2.0**-127, Specials.NAN)
I16, I64, U8 = _integer("i16", "int16", 2, 15), _integer("i64", "int64", 8, 63), _integer("u8", "uint8", 1, 8)
BOOL = _integer("bool", "bool", 1, 1)
PACKED_F6 = _integer("packed f6", "uint8", 1, 8)
PACKED_F4 = _integer("packed f4", "uint8", 1, 8)

FORMATS = {fmt.name: fmt for fmt in (F64, F32, F16, BF16, E4M3, E5M2, E4M3_FNUZ, E5M2_FNUZ, E2M3, E3M2, E2M1, I8, I32)}
_ALIASES = {
    **{fmt.array_name: fmt for fmt in FORMATS.values()},
    **{f"{fmt.name}_r": fmt for fmt in FORMATS.values()},
    **{"fp64": F64, "double": F64, "fp32": F32, "float": F32, "single": F32, "fp16": F16, "half": F16},
    **{name: fmt for fmt in FORMATS.values() if "e" in fmt.name for name in (fmt.name[2:], f"fp{fmt.name[1:]}")},
    **{"fp8": E4M3, "bf8": E5M2, "e4m3fn": E4M3, "f8e4m3fn": E4M3, "fp4": E2M1},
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

"""A matmul whose B holds integer weights, with scales and zero points for groups along K."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from kernelproof.errors import InputError
from kernelproof.numerics.dot_products import Arithmetic
from kernelproof.numerics.formats import BF16, F16, F32, I8, U8, Format, find_format
from kernelproof.ops import meanings
from kernelproof.ops.key_values import accepts, choice, parse_count, parse_switch, parse_wide_format
from kernelproof.ops.placement import A_ORDERS, B_ORDERS, Form, Placed
from kernelproof.ops.schema import key, same_as


@dataclass(frozen=True)
class WeightType:
    """The integers that B holds."""

    name: str
    bits: int
    least: int
    byte: Format  # Of a weight that is not packed, and of a zero point.

    def __str__(self) -> str:
        return self.name

    @property
    def middle(self) -> int:
        """The zero point, if none is given."""
        return self.least + (1 << self.bits - 1)


_I4, _U4, _I8 = WeightType("i4", 4, -8, I8), WeightType("u4", 4, 0, U8), WeightType("i8", 8, -128, I8)
_FOUR_BITS = {"i4": _I4, "int4": _I4, "u4": _U4, "uint4": _U4}


def has_integer_weights(fields: Mapping[str, str]) -> bool:
    """Whether a matmul's keys ask for this operation. Two i8 operands make a plain integer matmul."""
    of_a, of_b = fields.get("dtype", ""), fields.get("dtype_b", "")
    return "zeros_b" in fields or of_b in _FOUR_BITS or (find_format(of_b) is I8 and find_format(of_a) is not I8)


@accepts("`i4`, `u4`, `i8`")
def _parse_weight_type(text: str) -> WeightType:
    if text not in _FOUR_BITS and find_format(text) is not I8:
        raise InputError("only integer weights have zero points; expected i4, u4 or i8")
    return _FOUR_BITS.get(text, _I8)


@accepts("`f16`, `bf16`")
def _parse_dtype(text: str) -> Format:
    fmt = find_format(text)
    if fmt is None or fmt not in (F16, BF16):
        raise InputError("integer weights go with a 16-bit A; expected f16 or bf16")
    return fmt


@accepts("`none`, `row`, or `1xN` as in `1x128`")
def _parse_scales(text: str) -> str:
    if text in ("none", "row"):
        return text
    if not text.startswith("1x") or not (length := parse_count(text[2:])):
        raise InputError("integer weights take none, row, or 1xN for groups of N along K, as in 1x128")
    return f"1x{length}"


class WeightOnlyMatmul(Placed, others=("a", "b", "scale_b", "zeros_b", "out")):
    """A matmul with integer weights computes `out = A·W`, where `W = (B − zeros_b)·scale_b`.

    An integer `dtype_b` beside a 16-bit `dtype` selects it. docs/reference/weights.md explains the operands.
    """

    positional = ("a", "b")

    m: int = key(parse_count, meanings.M)
    n: int = key(parse_count, meanings.N)
    k: int = key(parse_count, meanings.K)
    dtype: Format = key(_parse_dtype, "The type of A and of the scales.", always_shown=True)
    dtype_b: WeightType = key(_parse_weight_type, "The type of the weights.", always_shown=True)
    out: Format = key(parse_wide_format, "The type of the output: that of A, or `f32`.", same_as("dtype"))
    layout: str = key(choice("nn", "nt", "tn", "tt"), meanings.LAYOUT, "nn")
    scale_b: str = key(
        _parse_scales, "`1xN` gives a scale to each N weights of a column of B, and `row` to each whole column.", "none"
    )
    zeros_b: bool = key(parse_switch, "Add an input of this name, with a zero point for each scale.", False)
    pack: bool = key(parse_switch, "Pack two 4-bit weights into each byte, along K.", False)
    partials: Format = key(parse_wide_format, meanings.PARTIALS, F32)

    def check_keys(self) -> None:
        if self.out not in (self.dtype, F32):
            raise InputError(f"out={self.out} does not go with dtype={self.dtype}; give {self.dtype} or f32")
        if self.zeros_b and self.scale_b == "none":
            raise InputError("zeros_b=1 puts a zero point beside each scale, and there are none; give scale_b")
        if self.pack and self.dtype_b.bits != 4:
            raise InputError("pack=1 puts two weights into a byte, and an i8 fills one; leave it out")
        if self.pack and self.k % 2:
            raise InputError(f"with pack=1, k={self.k} fills no whole bytes; give a multiple of 2")
        if self.partials not in (F32, self.out):
            raise InputError(f"partials={self.partials} must be the accumulator's type or the output's type")

    @property
    def arithmetic(self) -> Arithmetic:
        """The weights reach the matrix unit in A's type."""
        return Arithmetic((self.dtype, self.dtype), self.out, F32, self.partials)

    @property
    def group_length(self) -> int:
        """How many weights along K share a scale."""
        return int(self.scale_b[2:]) if self.scale_b.startswith("1x") else max(self.k, 1)

    @property
    def group_count(self) -> int:
        return -(-self.k // self.group_length) if self.scale_b.startswith("1x") else 1

    def input_names(self) -> Sequence[str]:
        names = ["a", "b"] if self.scale_b == "none" else ["a", "b", "scale_b"]
        return [*names, "zeros_b"] if self.zeros_b else names

    def output_names(self) -> Sequence[str]:
        return ("out",)

    def form(self, operand: str) -> Form:
        if operand == "a":
            return Form(self.dtype, {"m": self.m, "k": self.k}, "layout", A_ORDERS)
        if operand == "b":
            fmt, length = (U8, self.k // 2) if self.pack else (self.dtype_b.byte, self.k)
            return Form(fmt, {"k": length, "n": self.n}, "layout", B_ORDERS)
        if operand == "out":
            return Form(self.out, {"m": self.m, "n": self.n})
        return Form(self.dtype if operand == "scale_b" else self.dtype_b.byte, {"group": self.group_count, "n": self.n})

    @property
    def scalars(self) -> dict[str, object]:
        return {"group_size": self.group_length}

    @property
    def usual_scalars(self) -> dict[str, object]:
        """A kernel can tell the length of whole groups from the shapes."""
        return self.scalars if self.group_count == 1 or not self.k % self.group_length else {}

    def is_asked_for(self, wanted: Mapping[str, Collection[str]]) -> bool:
        return super().is_asked_for(wanted) and ("dtype_b" in wanted or "zeros_b" in wanted)

    @property
    def longest_dot_product(self) -> int:
        return self.k

    def may_be_zero(self, output: str) -> bool:
        return not (self.m and self.n and self.k)

"""A quantisation problem: a matrix becomes narrow values, and one scale for each of its blocks."""

import math
import re
from collections.abc import Mapping, Sequence

from kernelproof.errors import InputError
from kernelproof.numerics.formats import E4M3, F32, I8, U8, Format, find_format
from kernelproof.ops import meanings
from kernelproof.ops.key_values import accepts, choice, parse_count, parse_wide_format
from kernelproof.ops.placement import Form, Placed
from kernelproof.ops.schema import Derived, key

MX_BLOCK, MX_BIAS, MX_NAN = 32, 127, 255
_MOST_COLUMNS = 2**24  # The reference holds a few whole rows.
_MOST_ROWS = 2**31 - 1
_MOST_BLOCK_ROWS = 512
_ORDERS = {"n": ("row", "column"), "t": ("column", "row")}


@accepts("`i8`, or an FP8, FP6 or FP4 type")
def _parse_out(text: str) -> Format:
    if (fmt := find_format(text)) is None or fmt.itemsize != 1:
        raise InputError("expected i8, or a type of FP8, FP6 or FP4, such as f8e4m3")
    return fmt


@accepts("`tensor`, `row`, `mx`, or a block's rows and columns as in `1x128`")
def _parse_scale(text: str) -> str:
    if text not in ("tensor", "row", "mx") and not re.fullmatch(r"[1-9][0-9]{0,8}x[1-9][0-9]{0,8}", text):
        raise InputError("expected tensor, row, mx, or a block's rows and columns, such as 1x128")
    return text


class Quantize(Placed, padded=("x",), others=("out", "scale")):
    """A quantiser turns `x` into the outputs `out` and `scale`, so that `out · scale` stands for `x`.

    docs/reference/quantize.md explains the scales.
    """

    positional = ("x",)

    rows: int = key(parse_count, "The number of rows of `x`.")
    cols: int = key(parse_count, "The number of columns of `x`, at most 2^24.")
    dtype: Format = key(parse_wide_format, "The type of `x`.", F32, always_shown=True)
    out: Format = key(
        _parse_out, "The type of the quantised values. FP6 and FP4 need `scale=mx`.", E4M3, always_shown=True
    )
    scale: str = key(_parse_scale, "Which elements share a scale.", "tensor", always_shown=True)
    exponent: str = key(
        choice("none", "down", "up"),
        "How a scale is rounded to a power of two, if it is.",
        Derived(lambda v: "down" if v["scale"] == "mx" else "none", "`down` for `scale=mx`, else `none`"),
    )
    nan: str = key(choice("keep", "any"), "`any` allows any result in a block that holds NaN or Inf.", "keep")
    layout: str = key(choice(*_ORDERS), "`x` is row-major (`n`) or column-major (`t`).", "n")
    pad: int = key(parse_count, meanings.PAD, 0)
    offset: int = key(parse_count, meanings.OFFSET, 0)

    def check_keys(self) -> None:
        if not 0 < self.cols <= _MOST_COLUMNS or self.rows > _MOST_ROWS:
            raise InputError("give cols from 1 to 2^24, and rows below 2^31")
        if self.scale == "tensor" and not self.rows:
            raise InputError("an empty tensor has no largest value to take a scale from; give rows from 1")
        if self.scale != "tensor" and self.block[0] > _MOST_BLOCK_ROWS:
            raise InputError(f"a block may have up to {_MOST_BLOCK_ROWS} rows; give fewer, or scale=tensor")
        if self.is_mx and self.exponent == "none":
            raise InputError("an MX scale is a power of two; give exponent=down or exponent=up")
        if self.out is I8 and self.exponent != "none":
            raise InputError("scales that are powers of two are for floating types; with out=i8, give another scale")
        if self.is_packed and not self.is_mx:
            raise InputError(f"out={self.out} is an element of MX; give scale=mx")
        if self.is_packed and self.rounding == "truncate":
            raise InputError(f"packed values of {self.out} are checked only as rounded to nearest; leave rounding out")
        if self.cols * self.out.bits % 8:
            raise InputError(f"a row of {self.cols} values of {self.out} fills no whole bytes; give other cols")

    @property
    def is_mx(self) -> bool:
        return self.scale == "mx"

    @property
    def is_packed(self) -> bool:
        return self.out.bits < 8

    @property
    def block(self) -> tuple[int, int]:
        """The rows and columns that share a scale, as far as the matrix has them."""
        named = {"tensor": (self.rows, self.cols), "row": (1, self.cols), "mx": (1, MX_BLOCK)}
        height, width = named.get(self.scale) or map(int, self.scale.split("x"))
        return max(min(height, self.rows), 1), min(width, self.cols)

    @property
    def blocks(self) -> tuple[int, int]:
        """How many blocks there are down and across. The last of each may be partial."""
        height, width = self.block
        return -(-self.rows // height), -(-self.cols // width)

    @property
    def top_exponent(self) -> int:
        """The exponent of the largest power of two that the output's type holds."""
        return math.frexp(self.out.largest)[1] - 1

    @property
    def batch_keys(self) -> tuple[str, ...]:
        return ("rows",) if self.scale != "tensor" and self.block[0] == 1 else ()

    @property
    def scalars(self) -> Mapping[str, object]:
        return {} if self.exponent == "none" else {"exponent": self.exponent}

    @property
    def usual_scalars(self) -> Mapping[str, object]:
        return {"exponent": "down"} if self.is_mx else {}

    def input_names(self) -> Sequence[str]:
        return ("x",)

    def output_names(self) -> Sequence[str]:
        return ("out", "scale")

    def may_be_zero(self, output: str) -> bool:
        return not self.rows

    def form(self, operand: str) -> Form:
        if operand == "x":
            return Form(self.dtype, {"row": self.rows, "column": self.cols}, "layout", _ORDERS)
        if operand == "out":
            return Form(
                U8 if self.is_packed else self.out, {"row": self.rows, "column": self.cols * self.out.bits // 8}
            )
        if self.scale == "tensor":
            return Form(F32, {"row": 1})
        return Form(U8 if self.is_mx else F32, dict(zip(("row", "column"), self.blocks, strict=True)))

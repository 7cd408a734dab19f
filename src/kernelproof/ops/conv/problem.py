"""A convolution problem."""

import functools
import math
from collections.abc import Mapping, Sequence

from kernelproof.errors import InputError
from kernelproof.numerics.dot_products import Arithmetic, default_accumulator
from kernelproof.numerics.formats import F32, Format
from kernelproof.ops import meanings
from kernelproof.ops.base import GRAD, values_key
from kernelproof.ops.conv.windows import Span
from kernelproof.ops.key_values import (
    Gradients,
    Sizes,
    accepts,
    choice,
    parse_count,
    parse_image_layout,
    parse_sizes,
    parse_switch,
    parse_wide_format,
)
from kernelproof.ops.layers import ACCUMULATOR, Layer, image_form
from kernelproof.ops.placement import Form
from kernelproof.ops.schema import key, same_as

_PER_AXIS = ("filter", "stride", "padding", "dilation", "output_padding")
_ONE, _ZERO = Sizes([1]), Sizes([0])


@accepts("sizes, or one count for all axes")
def _parse_each(text: str) -> Sizes:
    """Read one number for each axis, or a single one that stands for all."""
    sizes = parse_sizes(text)
    return Sizes(sizes[:1]) if len(set(sizes)) == 1 else sizes


class Conv(Layer, padded=("x", "w", GRAD), others=("bias", "out", "dx", "dw", "dbias")):
    """A convolution turns `n` images of `c` channels into as many images of `k` channels.

    The inputs `x`, `w` and `bias` have PyTorch's axes.
    """

    positional = ("x", "w")

    n: int = key(parse_count, "The number of images.", 1, always_shown=True)
    c: int = key(parse_count, "The number of input channels.")
    k: int = key(parse_count, "The number of output channels.")
    size: Sizes = key(parse_sizes, "The spatial sizes of `x`.")
    filter: Sizes = key(_parse_each, "The spatial sizes of the filter `w`.")
    dtype: Format = key(parse_wide_format, meanings.DTYPE, F32, always_shown=True)
    stride: Sizes = key(_parse_each, "The step from one position of the filter to the next.", _ONE)
    padding: Sizes = key(_parse_each, "The convolution's padding at both ends of each axis, as in PyTorch.", _ZERO)
    dilation: Sizes = key(_parse_each, "The distance between the filter's taps.", _ONE)
    groups: int = key(parse_count, "The number of groups of channels. It must divide `c` and `k`.", 1)
    transposed: bool = key(parse_switch, "Check a transposed convolution.", False)
    output_padding: Sizes = key(
        _parse_each, "With `transposed=1`, the size added to one end of each output axis.", _ZERO
    )
    bias: bool = key(parse_switch, "Add an input of this name, with a value for each output channel.", False)
    backward: Gradients = key(Gradients.parse, meanings.BACKWARD, Gradients())
    layout: str = key(parse_image_layout, "The memory order of `x` and `dx`.", "nchw")
    layout_w: str = key(parse_image_layout, "The memory order of `w` and `dw`.", same_as("layout"))
    layout_out: str = key(parse_image_layout, "The memory order of `out` and `grad`.", same_as("layout"))
    pad: int = key(parse_count, meanings.PAD, 0)
    offset: int = key(parse_count, meanings.OFFSET, 0)
    algo: str = key(
        choice("any", "direct"), "`direct` rules out Winograd and FFT, which makes the check stricter.", "any"
    )
    tf32: bool = key(parse_switch, meanings.TF32, False)
    partials: Format = key(parse_wide_format, meanings.PARTIALS, ACCUMULATOR)
    subnormals: str = key(choice("keep", "flush"), meanings.SUBNORMALS, "keep")
    value_range: str = values_key()

    def check_keys(self) -> None:
        for name in _PER_AXIS:
            if len(self.values[name]) not in (1, len(self.size)):
                raise InputError(
                    f"{name} and size={self.size} differ in their number of axes; give one number, or one for each axis"
                )
        if not all((self.c, self.k, self.groups, *self.size, *self.filter, *self.stride, *self.dilation)):
            raise InputError("only n and paddings may be 0; make every other size 1 or more")
        if self.c % self.groups or self.k % self.groups:
            raise InputError(f"groups={self.groups} does not divide both c and k; give a number that does")
        extras = zip(self.per_axis("output_padding"), self.per_axis("stride"), self.per_axis("dilation"), strict=True)
        if any(extra >= (max(stride, dilation) if self.transposed else 1) for extra, stride, dilation in extras):
            raise InputError("output_padding is for transposed=1, and must be below the stride or the dilation")
        if min(self.output_size) < 1:
            raise InputError("the filter is larger than the padded input, or the padding leaves no output; change one")
        if self.partials not in (self.arithmetic.acc, self.dtype):
            raise InputError(f"partials={self.partials} must be the accumulator's type or a floating output's type")
        if self.tf32 and self.dtype is not F32:
            raise InputError("tf32=1 needs f32 inputs and an f32 accumulator; leave it out, or give dtype=f32")

    def per_axis(self, name: str) -> tuple[int, ...]:
        sizes: Sizes = self.values[name]
        return tuple(sizes) * (len(self.size) // len(sizes))

    @functools.cached_property
    def spans(self) -> list[Span]:
        axes = zip(self.size, *map(self.per_axis, _PER_AXIS), strict=True)
        return [Span.of(*axis, transposed=self.transposed) for axis in axes]

    @property
    def output_size(self) -> tuple[int, ...]:
        return tuple(span.wide if self.transposed else span.narrow for span in self.spans)

    @functools.cached_property
    def arithmetic(self) -> Arithmetic:
        dtype = self.dtype
        return Arithmetic((dtype, dtype), dtype, default_accumulator(dtype), self.partials, self.tf32)

    @property
    def differentiable(self) -> tuple[str, ...]:
        return ("x", "w", "bias") if self.bias else ("x", "w")

    def input_names(self) -> Sequence[str]:
        return (*self.differentiable, GRAD) if self.backward else self.differentiable

    @property
    def scalars(self) -> dict[str, object]:
        names = ["stride", "padding", "dilation"]
        if self.transposed:
            names.append("output_padding")
        return {**{name: self.per_axis(name) for name in names}, "groups": self.groups, "transposed": self.transposed}

    @property
    def usual_scalars(self) -> Mapping[str, object]:
        ones, zeros = (1,) * len(self.size), (0,) * len(self.size)
        return {
            "stride": ones,
            "padding": zeros,
            "dilation": ones,
            "output_padding": zeros,
            "groups": 1,
            "transposed": False,
        }

    @property
    def longest_dot_product(self) -> int:
        taps, positions = math.prod(self.per_axis("filter")), self.n * math.prod(self.output_size)
        terms = {"out": taps * self.c // self.groups, "dx": taps * self.k // self.groups}
        return max(terms.get(spec.name, positions) for spec in self.outputs)

    def may_be_zero(self, output: str) -> bool:
        return not (self.n and all(span.meets for span in self.spans))

    def form(self, operand: str) -> Form:
        if operand in ("bias", "dbias"):
            return Form(self.dtype, {"k": self.k})
        if operand in ("w", "dw"):
            narrow, wide = ("c", "k") if self.transposed else ("k", "c")
            channels = {narrow: self.values[narrow], wide: self.values[wide] // self.groups}
            return image_form(self.dtype, channels, self.per_axis("filter"), "layout_w")
        if operand in ("x", "dx"):
            return image_form(self.dtype, {"n": self.n, "c": self.c}, self.size, "layout")
        return image_form(self.dtype, {"n": self.n, "k": self.k}, self.output_size, "layout_out")

"""A convolution problem."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar

from kernelproof.errors import InputError
from kernelproof.numerics.formats import F32, Format
from kernelproof.numerics.layout import Operand, tensor
from kernelproof.ops.base import GRAD, LeftOut, Sampling, Suite, Trial
from kernelproof.ops.conv import suites
from kernelproof.ops.conv.trials import left_out, trials
from kernelproof.ops.conv.windows import Span
from kernelproof.ops.keyed import Gradients, Keyed, accumulator, key, parse_wide_format, same_as
from kernelproof.ops.matmul.arithmetic import Arithmetic
from kernelproof.ops.values import Sizes, choice, image_axes, parse_count, parse_image_layout, parse_sizes, parse_switch

_PER_AXIS = ("filter", "stride", "padding", "dilation", "output_padding")
_ONE, _ZERO = Sizes([1]), Sizes([0])


def _parse_each(text: str) -> Sizes:
    """One number stands for every axis."""
    sizes = parse_sizes(text)
    return Sizes(sizes[:1]) if len(set(sizes)) == 1 else sizes


@dataclass(frozen=True)
class Conv(Keyed):
    op: ClassVar[str] = "conv"
    free_axis = "n"
    positional: ClassVar[tuple[str, ...]] = ("x", "w")
    suites: ClassVar[Mapping[str, Suite]] = suites.SUITES

    n: int = key(parse_count, 1, shown=True)
    c: int = key(parse_count)
    k: int = key(parse_count)
    size: Sizes = key(parse_sizes)
    filter: Sizes = key(_parse_each)
    dtype: Format = key(parse_wide_format, F32, shown=True)
    stride: Sizes = key(_parse_each, _ONE)
    padding: Sizes = key(_parse_each, _ZERO)
    dilation: Sizes = key(_parse_each, _ONE)
    groups: int = key(parse_count, 1)
    transposed: bool = key(parse_switch, False)
    output_padding: Sizes = key(_parse_each, _ZERO)
    bias: bool = key(parse_switch, False)
    backward: Gradients = key(Gradients.parse, Gradients())
    layout: str = key(parse_image_layout, "nchw")
    layout_w: str = key(parse_image_layout, same_as("layout"))
    layout_out: str = key(parse_image_layout, same_as("layout"))
    pad: int = key(parse_count, 0)
    offset: int = key(parse_count, 0)
    algo: str = key(choice("any", "direct"), "any")
    tf32: bool = key(parse_switch, False)
    partials: Format = key(parse_wide_format, accumulator)

    def validate(self) -> None:
        for name in _PER_AXIS:
            if len(getattr(self, name)) not in (1, len(self.size)):
                raise InputError(f"{name} has other axes than size={self.size}; give one number, or one for each")
        if not all((self.c, self.k, self.groups, *self.size, *self.filter, *self.stride, *self.dilation)):
            raise InputError("only n and paddings may be 0; give the others from 1")
        if self.c % self.groups or self.k % self.groups:
            raise InputError(f"groups={self.groups} does not divide both c and k; give a number that does")
        extras = zip(self.each("output_padding"), self.each("stride"), self.each("dilation"), strict=True)
        if any(extra >= (max(stride, dilation) if self.transposed else 1) for extra, stride, dilation in extras):
            raise InputError("output_padding is for transposed=1, and must be below the stride or the dilation")
        if min(self.output_size) < 1:
            raise InputError("the filter is larger than the padded input, or the padding leaves no output; change one")
        _ = self.arithmetic

    def each(self, name: str) -> tuple[int, ...]:
        sizes: Sizes = getattr(self, name)
        return tuple(sizes) * (len(self.size) // len(sizes))

    @functools.cached_property
    def spans(self) -> list[Span]:
        axes = zip(self.size, *map(self.each, _PER_AXIS), strict=True)
        return [Span.of(*axis, transposed=self.transposed) for axis in axes]

    @property
    def output_size(self) -> tuple[int, ...]:
        return tuple(span.wide if self.transposed else span.narrow for span in self.spans)

    @property
    def arithmetic(self) -> Arithmetic:
        return Arithmetic(self.dtype, self.dtype, accumulator({"dtype": self.dtype}), self.partials, self.tf32)

    @property
    def differentiable(self) -> tuple[str, ...]:
        return (*self.positional, *["bias"] * self.bias)

    @property
    def inputs(self) -> tuple[Operand, ...]:
        names = (*self.differentiable, *[GRAD] * bool(self.backward))
        return tuple(self._tensor(name, "out" if name == GRAD else name, placed=True) for name in names)

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return tuple(self._tensor(f"d{name}", name) for name in self.differentiated) or (self._tensor("out", "out"),)

    @property
    def scalars(self) -> dict[str, object]:
        names = _PER_AXIS[1 : None if self.transposed else -1]
        return {**{name: self.each(name) for name in names}, "groups": self.groups, "transposed": self.transposed}

    @property
    def usual(self) -> Mapping[str, object]:
        ones, zeros = (1,) * len(self.size), (0,) * len(self.size)
        return {
            "stride": ones,
            "padding": zeros,
            "dilation": ones,
            "output_padding": zeros,
            "groups": 1,
            "transposed": False,
        }

    def may_be_zero(self, output: str) -> bool:
        return not (self.n and all(span.meets for span in self.spans))

    def trials(self, sampling: Sampling) -> Iterator[Trial]:
        return trials(self, sampling)

    def left_out(self) -> Iterator[LeftOut]:
        return left_out(self)

    def _tensor(self, name: str, like: str, *, placed: bool = False) -> Operand:
        if like == "bias":
            return tensor(name, self.dtype, {"k": self.k})
        if like == "w":
            narrow, wide = ("c", "k") if self.transposed else ("k", "c")
            counts = getattr(self, narrow), getattr(self, wide) // self.groups
            axes = image_axes(*counts, self.each("filter"), self.layout_w, (narrow, wide))
        elif like == "x":
            axes = image_axes(self.n, self.c, self.size, self.layout)
        else:
            axes = image_axes(self.n, self.k, self.output_size, self.layout_out, ("n", "k"))
        return tensor(name, self.dtype, *axes, pad=self.pad * placed, offset=self.offset * placed)

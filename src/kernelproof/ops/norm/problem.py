"""The four norms. Each is one computation on x[r, g, c, s], with statistics over c and s and a weight for g and c."""

import abc
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar

from kernelproof.errors import InputError
from kernelproof.numerics.formats import F32, Format
from kernelproof.numerics.layout import Operand, tensor
from kernelproof.ops.base import GRAD, NAN_IN_GRADIENTS, LeftOut, Sampling, Suite, Trial
from kernelproof.ops.keyed import Gradients, Keyed, accumulator, key, parse_wide_format, same_as
from kernelproof.ops.norm import suites
from kernelproof.ops.norm.trials import Shape, trials
from kernelproof.ops.values import (
    Sizes,
    choice,
    image_axes,
    parse_count,
    parse_image_layout,
    parse_scalar,
    parse_sizes,
    parse_switch,
)

_EPS, _MOMENTUM = 1e-5, 0.1
_RUNNING = ("running_mean", "running_var")


@dataclass(frozen=True)
class Norm(Keyed):
    positional: ClassVar[tuple[str, ...]] = ("x",)
    centred: ClassVar[bool] = True

    dtype: Format = key(parse_wide_format, F32, shown=True)
    weight: bool = key(parse_switch, True)
    bias: bool = key(parse_switch, same_as("weight"))
    params: Format = key(parse_wide_format, same_as("dtype"))
    eps: float = key(parse_scalar, _EPS)
    backward: Gradients = key(Gradients.parse, Gradients())
    partials: Format = key(parse_wide_format, accumulator)
    pad: int = key(parse_count, 0)
    offset: int = key(parse_count, 0)

    @property
    @abc.abstractmethod
    def shape(self) -> Shape: ...

    @abc.abstractmethod
    def like_x(self, name: str, *, placed: bool = False) -> Operand: ...

    def validate(self) -> None:
        if self.eps <= 0:
            raise InputError("eps must be above 0")
        if not self.shape.per_statistic or not self.shape.g:
            raise InputError(
                "a statistic needs at least one element, and only the batch may be empty; give sizes from 1"
            )
        if self.partials not in (accumulator({"dtype": self.dtype}), self.dtype):
            raise InputError(f"partials={self.partials} must be the input's type, or be left out")

    @property
    def differentiable(self) -> tuple[str, ...]:
        return ("x", *["weight"] * self.weight, *["bias"] * self.bias)

    @property
    def inputs(self) -> tuple[Operand, ...]:
        grad = [self.like_x(GRAD, placed=True)] if self.backward else []
        return (self.like_x("x", placed=True), *map(self.like_weight, self.differentiable[1:]), *grad)

    @property
    def outputs(self) -> tuple[Operand, ...]:
        gradients = (self.like_x("dx") if name == "x" else self.like_weight(f"d{name}") for name in self.differentiated)
        return tuple(gradients) or (self.like_x("out"),)

    def like_weight(self, name: str) -> Operand:
        return tensor(name, self.params, {"c": self.shape.g * self.shape.c})

    @property
    def scalars(self) -> dict[str, object]:
        return {"eps": self.eps}

    @property
    def usual(self) -> Mapping[str, object]:
        return {"eps": _EPS, "momentum": _MOMENTUM, "training": True}

    def may_be_zero(self, output: str) -> bool:
        # With so few elements, the normalised values hardly depend on x.
        few = self.shape.per_statistic <= self.centred + (output == "dx") and not self.shape.given_statistics
        return not self.operands["x"].size or (few and output != "dbias")

    def trials(self, sampling: Sampling) -> Iterator[Trial]:
        return trials(self, sampling)

    def left_out(self) -> Iterator[LeftOut]:
        if self.backward:
            yield NAN_IN_GRADIENTS


@dataclass(frozen=True)
class LayerNorm(Norm):
    op: ClassVar[str] = "layer_norm"
    free_axis = "row"
    suites: ClassVar[Mapping[str, Suite]] = suites.ROWS
    leading: ClassVar[tuple[str, ...]] = ("rows", "cols")

    rows: int = key(parse_count)
    cols: int = key(parse_count)
    layout: str = key(choice("n", "t"), "n")

    @property
    def shape(self) -> Shape:
        return Shape(self.rows, 1, self.cols, ())

    def like_x(self, name: str, *, placed: bool = False) -> Operand:
        sizes = {"row": self.rows, "column": self.cols}
        if not placed:
            return tensor(name, self.dtype, sizes)
        return tensor(
            name, self.dtype, sizes, list(sizes)[:: 1 if self.layout == "n" else -1], pad=self.pad, offset=self.offset
        )


@dataclass(frozen=True)
class RmsNorm(LayerNorm):
    op: ClassVar[str] = "rms_norm"
    free_axis = "row"
    centred: ClassVar[bool] = False

    bias: bool = key(parse_switch, False)


@dataclass(frozen=True)
class _ImageNorm(Norm):
    leading: ClassVar[tuple[str, ...]] = ("n", "c", "size", "groups")

    n: int = key(parse_count)
    c: int = key(parse_count)
    size: Sizes = key(parse_sizes)
    layout: str = key(parse_image_layout, "nchw")
    layout_grad: str = key(parse_image_layout, same_as("layout"))

    def like_x(self, name: str, *, placed: bool = False) -> Operand:
        sizes, order = image_axes(self.n, self.c, self.size, self.layout_grad if name == GRAD else self.layout)
        return tensor(name, self.dtype, sizes, order, pad=self.pad * placed, offset=self.offset * placed)


@dataclass(frozen=True)
class GroupNorm(_ImageNorm):
    op: ClassVar[str] = "group_norm"
    free_axis = "n"
    suites: ClassVar[Mapping[str, Suite]] = suites.GROUPS

    groups: int = key(parse_count)

    def validate(self) -> None:
        if not self.groups or self.c % self.groups:
            raise InputError(f"groups={self.groups} does not divide c={self.c}; give a number that does")
        super().validate()

    @property
    def shape(self) -> Shape:
        return Shape(self.n, self.groups, self.c // self.groups, self.size)

    @property
    def scalars(self) -> dict[str, object]:
        return {"groups": self.groups, **super().scalars}


@dataclass(frozen=True)
class BatchNorm(_ImageNorm):
    op: ClassVar[str] = "batch_norm"
    free_axis = "c"
    suites: ClassVar[Mapping[str, Suite]] = suites.BATCHES

    training: bool = key(parse_switch, True)
    running: bool = key(parse_switch, False)  # In training, it also updates running statistics in place.
    momentum: float = key(parse_scalar, _MOMENTUM)

    def validate(self) -> None:
        super().validate()
        if self.training and self.n * math.prod(self.size) < 2:
            raise InputError("training needs two values or more in each channel; raise n or size")
        if self.running and (self.backward or not self.training):
            raise InputError("running=1 is for the forward pass of training; leave it out")

    @property
    def shape(self) -> Shape:
        momentum = self.momentum if self.running else None
        return Shape(1, self.c, 1, (self.n, *self.size), True, not self.training, momentum)

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return (*super().inputs, *map(self.like_weight, () if self.training else _RUNNING))

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (*super().outputs, *map(self.like_weight, self.in_place))

    @property
    def in_place(self) -> Mapping[str, str]:
        return {name: name for name in _RUNNING if self.running}

    @property
    def scalars(self) -> dict[str, object]:
        return {**super().scalars, "training": self.training, "momentum": self.momentum}

"""The four norms. Each is one computation on x[row, group, channel, position].

A statistic is taken over the channels and positions of one row and group, and each group and channel has a weight.
"""

import abc
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from kernelproof.errors import InputError
from kernelproof.numerics.dot_products import default_accumulator
from kernelproof.numerics.formats import F32, Format
from kernelproof.ops import meanings
from kernelproof.ops.base import GRAD, values_key
from kernelproof.ops.key_values import (
    Gradients,
    Sizes,
    choice,
    parse_count,
    parse_image_layout,
    parse_scalar,
    parse_sizes,
    parse_switch,
    parse_wide_format,
)
from kernelproof.ops.layers import ACCUMULATOR, Layer, image_form
from kernelproof.ops.placement import Form
from kernelproof.ops.schema import key, same_as

_EPS, _MOMENTUM = 1e-5, 0.1
_BIAS = "Add an input of this name, which shifts the normalised values."
RUNNING = ("running_mean", "running_var")
_MATRIX_ORDERS = {"n": ("row", "column"), "t": ("column", "row")}


@dataclass(frozen=True, slots=True)
class Shape:
    """A norm's sizes, in the terms that all four share."""

    rows: int
    groups: int
    channels: int  # In one group.
    positions: tuple[int, ...]
    batch_in_positions: bool = False  # x is [first position, group, other positions].
    given_statistics: bool = False
    momentum: float | None = None  # Only if running statistics are updated.

    @property
    def per_statistic(self) -> int:
        return self.channels * math.prod(self.positions)


class Norm(Layer, padded=("x", GRAD), others=("weight", "bias", "out", "dx", "dweight", "dbias")):
    """What the four norms have in common."""

    positional = ("x",)
    centred: ClassVar[bool] = True
    leading_keys: ClassVar[tuple[str, ...]]  # Its sizes, which an id has first.

    dtype: Format = key(parse_wide_format, "The type of `x` and of the output.", F32, always_shown=True)
    weight: bool = key(parse_switch, "Add an input of this name, which scales the normalised values.", True)
    bias: bool = key(parse_switch, _BIAS, same_as("weight"))
    params: Format = key(
        parse_wide_format, "The type of the weight, the bias and any running statistics.", same_as("dtype")
    )
    eps: float = key(
        parse_scalar, "What is added to the variance, or to the mean square, before its root is taken.", _EPS
    )
    backward: Gradients = key(Gradients.parse, meanings.BACKWARD, Gradients())
    partials: Format = key(parse_wide_format, meanings.PARTIALS, ACCUMULATOR)
    pad: int = key(parse_count, meanings.PAD, 0)
    offset: int = key(parse_count, meanings.OFFSET, 0)
    value_range: str = values_key()

    @property
    @abc.abstractmethod
    def shape(self) -> Shape: ...

    @abc.abstractmethod
    def like_x(self, operand: str) -> Form: ...

    def form(self, operand: str) -> Form:
        if operand in ("x", GRAD, "out", "dx"):
            return self.like_x(operand)
        return Form(self.params, {"c": self.shape.groups * self.shape.channels})

    def check_keys(self) -> None:
        if self.eps <= 0:
            raise InputError("eps must be above 0")
        if not self.shape.per_statistic or not self.shape.groups:
            raise InputError(
                "a statistic needs at least one element, and only the batch may be empty; "
                "make every other size 1 or more"
            )
        if self.partials not in (default_accumulator(self.dtype), self.dtype):
            raise InputError(f"partials={self.partials} must be the input's type, or be left out")

    @property
    def differentiable(self) -> tuple[str, ...]:
        return ("x", *(name for name in ("weight", "bias") if self.values[name]))

    def input_names(self) -> Sequence[str]:
        names = (*self.differentiable, GRAD) if self.backward else self.differentiable
        return (*names, *RUNNING) if self.shape.given_statistics else names

    def output_names(self) -> Sequence[str]:
        return (*super().output_names(), *self.in_place)

    @property
    def scalars(self) -> dict[str, object]:
        return {"eps": self.eps}

    @property
    def usual_scalars(self) -> Mapping[str, object]:
        return {"eps": _EPS, "momentum": _MOMENTUM, "training": True}

    def may_be_zero(self, output: str) -> bool:
        if not self.operands["x"].size:
            return True
        # With so few elements, the normalised values hardly depend on x.
        too_few = int(self.centred) + int(output == "dx")
        return self.shape.per_statistic <= too_few and not self.shape.given_statistics and output != "dbias"


class LayerNorm(Norm):
    """A layer norm normalises each row of a matrix."""

    leading_keys = ("rows", "cols")

    rows: int = key(parse_count, "The number of rows.")
    cols: int = key(parse_count, "The length of each row.")
    layout: str = key(choice("n", "t"), "`x` and `grad` are row-major (`n`) or column-major (`t`).", "n")

    @functools.cached_property
    def shape(self) -> Shape:
        return Shape(self.rows, 1, self.cols, ())

    def like_x(self, operand: str) -> Form:
        sizes = {"row": self.rows, "column": self.cols}
        return Form(self.dtype, sizes, "layout", _MATRIX_ORDERS) if operand in ("x", GRAD) else Form(self.dtype, sizes)


class RmsNorm(LayerNorm):
    """An RMS norm is a layer norm that subtracts no mean."""

    centred = False

    bias: bool = key(parse_switch, _BIAS, False)


class _ImageNorm(Norm):
    n: int = key(parse_count, "The number of images.")
    c: int = key(parse_count, "The number of channels.")
    size: Sizes = key(parse_sizes, "The spatial sizes of `x`.")
    layout: str = key(parse_image_layout, "The memory order of `x`, `out` and `dx`.", "nchw")
    layout_grad: str = key(parse_image_layout, "The memory order of `grad`.", same_as("layout"))

    def like_x(self, operand: str) -> Form:
        layout_key = "layout_grad" if operand == GRAD else "layout"
        return image_form(self.dtype, {"n": self.n, "c": self.c}, self.size, layout_key)


class GroupNorm(_ImageNorm):
    """A group norm normalises each group of channels of each image."""

    leading_keys = ("n", "c", "size", "groups")

    groups: int = key(parse_count, "The number of groups of channels. It must divide `c`.")

    def check_keys(self) -> None:
        if not self.groups or self.c % self.groups:
            raise InputError(f"groups={self.groups} does not divide c={self.c}; give a number that does")
        super().check_keys()

    @functools.cached_property
    def shape(self) -> Shape:
        return Shape(self.n, self.groups, self.c // self.groups, self.size)

    @property
    def scalars(self) -> dict[str, object]:
        return {"groups": self.groups, **super().scalars}


class BatchNorm(_ImageNorm, others=RUNNING):
    """A batch norm normalises each channel over all images."""

    leading_keys = ("n", "c", "size")

    training: bool = key(
        parse_switch, "`1` uses the batch's statistics, and `0` the inputs `running_mean` and `running_var`.", True
    )
    running: bool = key(parse_switch, "In training, also update `running_mean` and `running_var` in place.", False)
    momentum: float = key(parse_scalar, "The weight of the batch's statistics in the update of `running=1`.", _MOMENTUM)

    def check_keys(self) -> None:
        super().check_keys()
        if self.training and self.n * math.prod(self.size) < 2:
            raise InputError("training needs two values or more in each channel; raise n or size")
        if self.running and (self.backward or not self.training):
            raise InputError("running=1 is for the forward pass of training; leave it out")

    @functools.cached_property
    def shape(self) -> Shape:
        return Shape(
            rows=1,
            groups=self.c,
            channels=1,
            positions=(self.n, *self.size),
            batch_in_positions=True,
            given_statistics=not self.training,
            momentum=self.momentum if self.running else None,
        )

    @property
    def in_place(self) -> Mapping[str, str]:
        return {name: name for name in RUNNING} if self.running else {}

    @property
    def scalars(self) -> dict[str, object]:
        return {**super().scalars, "training": self.training, "momentum": self.momentum}

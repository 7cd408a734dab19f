"""An attention problem: softmax(scale·Q·Kᵀ + mask)·V for each batch and head."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar

from kernelproof.errors import InputError
from kernelproof.numerics.formats import BOOL, F32, Format
from kernelproof.numerics.layout import Operand, tensor
from kernelproof.ops.attention import suites
from kernelproof.ops.attention.trials import trials
from kernelproof.ops.base import GRAD, NAN_IN_GRADIENTS, LeftOut, Sampling, Suite, Trial
from kernelproof.ops.keyed import Gradients, Keyed, accumulator, key, parse_wide_format, same_as
from kernelproof.ops.values import choice, parse_count, parse_scalar, parse_switch

_AXES = {"b": "batch", "h": "head", "l": "position", "d": "feature"}


def _parse_causal(text: str) -> str:
    with contextlib.suppress(InputError):
        return str(int(parse_switch(text)))
    return choice("0", "1", "end")(text)


def _parse_layout(text: str) -> str:
    if sorted(text) != sorted(_AXES):
        raise InputError("expected b, h, l and d in their order in memory, such as bhld or blhd")
    return text


@dataclass(frozen=True)
class Attention(Keyed):
    op: ClassVar[str] = "attention"
    free_axis = "batch"
    positional: ClassVar[tuple[str, ...]] = ("q", "k", "v")
    suites: ClassVar[Mapping[str, Suite]] = suites.SUITES

    batch: int = key(parse_count, 1)
    heads: int = key(parse_count, 1)
    kv_heads: int = key(parse_count, same_as("heads"))
    len: int = key(parse_count)
    kv_len: int = key(parse_count, same_as("len"))
    dim: int = key(parse_count)
    v_dim: int = key(parse_count, same_as("dim"))
    dtype: Format = key(parse_wide_format, F32, shown=True)
    causal: str = key(_parse_causal, "0")  # 1 aligns the first query with the first key, and end the last two.
    mask: str = key(choice("none", "bool", "add"), "none")
    mask_axes: str = key(choice("k", "qk", "bk", "hk", "bqk", "hqk", "bhk", "bhqk"), "qk")
    masked_rows: bool = key(parse_switch, False)  # Some queries see no key, and get zeros.
    scale: float = key(parse_scalar, lambda values: max(values["dim"], 1) ** -0.5)
    broadcast: bool = key(parse_switch, False)  # The one head of K and V is repeated by a stride of 0.
    backward: Gradients = key(Gradients.parse, Gradients())
    layout: str = key(_parse_layout, "bhld")
    layout_grad: str = key(_parse_layout, same_as("layout"))
    pad: int = key(parse_count, 0)
    offset: int = key(parse_count, 0)
    tf32: bool = key(parse_switch, False)
    logits: Format = key(parse_wide_format, accumulator)
    partials: Format = key(parse_wide_format, accumulator)

    def validate(self) -> None:
        if not (self.heads and self.kv_heads and self.kv_len and self.dim and self.v_dim):
            raise InputError("only batch and len may be 0; give the other sizes from 1, kv_len too")
        if self.heads % self.kv_heads:
            raise InputError(f"kv_heads={self.kv_heads} does not divide heads={self.heads}; give a number that does")
        if self.broadcast and self.kv_heads != 1:
            raise InputError("broadcast=1 repeats one head of K and V; give kv_heads=1")
        leading = self.causal == "end" and self.len > self.kv_len
        if leading and not self.masked_rows:
            raise InputError(
                "with causal=end and len above kv_len, the first queries see no key; declare masked_rows=1"
            )
        if self.masked_rows and not leading and not (self.mask != "none" and "q" in self.mask_axes):
            raise InputError("masked_rows=1 needs a mask with an axis q; give mask=bool, or leave it out")
        if self.mask == "none" and self.mask_axes != "qk":
            raise InputError("mask_axes describes a mask, and there is none; give mask=bool or mask=add")
        if self.tf32 and self.dtype is not F32:
            raise InputError("tf32=1 needs dtype=f32; leave it out")
        if {self.logits, self.partials} - {self.dtype, accumulator({"dtype": self.dtype})}:
            raise InputError("logits and partials must be the input's type, or be left out")

    @property
    def reach(self) -> int | None:
        """Query l sees the keys up to l + this."""
        return {"0": None, "1": 0, "end": self.kv_len - self.len}[self.causal]

    @property
    def differentiable(self) -> tuple[str, ...]:
        return self.positional

    @property
    def inputs(self) -> tuple[Operand, ...]:
        operands = [self._tensor(name, placed=True) for name in (*self.positional, *[GRAD] * bool(self.backward))]
        if self.mask != "none":
            sizes = zip(
                "bhqk", ("batch", "head", "query", "key"), (self.batch, self.heads, self.len, self.kv_len), strict=True
            )
            shape = {name: size if letter in self.mask_axes else 1 for letter, name, size in sizes}
            operands.append(tensor("mask", BOOL if self.mask == "bool" else self.dtype, shape))
        return tuple(operands)

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return tuple(map(self._tensor, [f"d{name}" for name in self.differentiated] or ["out"]))

    @property
    def scalars(self) -> dict[str, object]:
        return {"causal": {"0": False, "1": True}.get(self.causal, self.causal), "scale": self.scale}

    @property
    def usual(self) -> Mapping[str, object]:
        return {"causal": False, "scale": self.dim**-0.5}

    def may_be_zero(self, output: str) -> bool:
        one_key = self.kv_len == 1 or (self.causal == "1" and self.len == 1)
        few_keys = self.mask != "none" and min(self.kv_len, self.len if self.causal == "1" else 9) < 9
        return not (self.batch and self.len) or (output in ("dq", "dk") and (one_key or few_keys or not self.scale))

    def trials(self, sampling: Sampling) -> Iterator[Trial]:
        return trials(self, sampling)

    def left_out(self) -> Iterator[LeftOut]:
        if self.backward:
            yield NAN_IN_GRADIENTS

    def _tensor(self, name: str, *, placed: bool = False) -> Operand:
        is_key = name in ("k", "v", "dk", "dv")
        heads = self.kv_heads if is_key and not self.broadcast else self.heads
        features = self.dim if name in ("q", "k", "dq", "dk") else self.v_dim
        sizes = dict(
            zip(_AXES.values(), (self.batch, heads, self.kv_len if is_key else self.len, features), strict=True)
        )
        order = [_AXES[letter] for letter in (self.layout_grad if name == GRAD else self.layout)]
        repeated = ["head"] * (is_key and placed and self.broadcast)
        return tensor(
            name, self.dtype, sizes, order, pad=self.pad * placed, offset=self.offset * placed, broadcast=repeated
        )

"""An attention problem: softmax(scale·Q·Kᵀ + mask)·V for each batch and head."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence

from kernelproof.config.text import SWITCHES
from kernelproof.errors import InputError
from kernelproof.numerics.dot_products import default_accumulator
from kernelproof.numerics.formats import BOOL, F32, Format
from kernelproof.ops import meanings
from kernelproof.ops.base import GRAD, values_key
from kernelproof.ops.key_values import (
    Gradients,
    accepts,
    choice,
    parse_count,
    parse_optional_format,
    parse_scalar,
    parse_switch,
    parse_wide_format,
)
from kernelproof.ops.layers import ACCUMULATOR, Layer
from kernelproof.ops.placement import Form
from kernelproof.ops.schema import Derived, key, same_as

_AXES = {"b": "batch", "h": "head", "l": "position", "d": "feature"}
_ORDERS = {"".join(letters): [_AXES[each] for each in letters] for letters in itertools.permutations(_AXES)}
_LAYOUT_KEYS = {"q": "layout", "dq": "layout", GRAD: "layout_grad", "out": "layout_out"}
_LAYOUT_KEYS |= {"k": "layout_k", "dk": "layout_k", "v": "layout_v", "dv": "layout_v"}
SERVING_KEYS = ("window", "softcap", "sinks", "lse", "varlen", "page", "kv_dtype")


@accepts("`0`, `1`, `end`")
def _parse_causal(text: str) -> str:
    return str(int(SWITCHES[text])) if text in SWITCHES else choice("0", "1", "end")(text)


@accepts("a count, or `none`")
def _parse_window(text: str) -> int | None:
    return None if text == "none" else parse_count(text)


@accepts("an FP8 type, or `none`")
def _parse_kv_dtype(text: str) -> Format | None:
    if (fmt := parse_optional_format(text)) is not None and fmt.kind != "f8":
        raise InputError("expected a type of FP8, such as f8e4m3; without this key, K and V have the type dtype")
    return fmt


@accepts("`bhld` in any order")
def parse_layout(text: str) -> str:
    if text not in _ORDERS:
        raise InputError("expected b, h, l and d in their order in memory, such as bhld or blhd")
    return text


class Attention(Layer, padded=("q", "k", "v", GRAD), others=("mask", "out", "dq", "dk", "dv")):
    """Attention computes `softmax(scale·Q·Kᵀ + mask)·V` for each batch entry and head.

    The inputs `q`, `k` and `v` have the axes batch (`b`), head (`h`), position (`l`) and feature (`d`).
    """

    positional = ("q", "k", "v")

    batch: int = key(parse_count, "The number of sequences.", 1)
    heads: int = key(parse_count, "The number of query heads.", 1)
    kv_heads: int = key(parse_count, "The number of heads of K and V. It must divide `heads`.", same_as("heads"))
    len: int = key(parse_count, "The number of queries in a sequence.")
    kv_len: int = key(parse_count, "The number of keys in a sequence.", same_as("len"))
    dim: int = key(parse_count, "The head dimension of Q and K.")
    v_dim: int = key(parse_count, "The head dimension of V.", same_as("dim"))
    dtype: Format = key(parse_wide_format, meanings.DTYPE, F32, always_shown=True)
    causal: str = key(
        _parse_causal,
        "Hide later keys. `1` aligns the first query with the first key, and `end` the last query with the last key.",
        "0",
    )
    mask: str = key(
        choice("none", "bool", "add"), "Add an input of this name, which is boolean or is added to the logits.", "none"
    )
    mask_axes: str = key(
        choice("k", "qk", "bk", "hk", "bqk", "hqk", "bhk", "bhqk"),
        "The axes along which the mask varies: batch, head, query and key.",
        "qk",
    )
    masked_rows: bool = key(parse_switch, "Some queries see no key, and their output must be zero.", False)
    scale: float = key(
        parse_scalar, "The factor of Q·Kᵀ.", Derived(lambda values: max(values["dim"], 1) ** -0.5, "1/√`dim`")
    )
    # Any of the next seven keys makes it a problem of the class `Serving`.
    window: int | None = key(
        _parse_window, "A query sees no key that lies more than this many positions before its own.", None
    )
    softcap: float = key(parse_scalar, "Each scaled logit s becomes `softcap·tanh(s/softcap)`. 0 means no cap.", 0.0)
    sinks: bool = key(
        parse_switch, "Add an input of this name: one more logit for each head, which has no value.", False
    )
    lse: bool = key(parse_switch, "Add an output of this name, the log-sum-exp of each query's logits.", False)
    varlen: bool = key(parse_switch, "The sequences differ in length, and are packed end to end.", False)
    page: int = key(parse_count, "K and V are a paged cache with this many keys in a page. 0 means no pages.", 0)
    kv_dtype: Format | None = key(_parse_kv_dtype, "Store K and V in this type, with a scale for each.", None)
    broadcast: bool = key(parse_switch, "With `kv_heads=1`, repeat the head of K and V with a stride of 0.", False)
    backward: Gradients = key(Gradients.parse, meanings.BACKWARD, Gradients())
    layout: str = key(parse_layout, "The order of the axes of `q` and `dq` in memory, outermost first.", "bhld")
    layout_k: str = key(parse_layout, "The order of the axes of `k` and `dk`.", same_as("layout"), operand="k")
    layout_v: str = key(parse_layout, "The order of the axes of `v` and `dv`.", same_as("layout"), operand="v")
    layout_out: str = key(parse_layout, "The order of the axes of `out`.", same_as("layout"), operand="out")
    layout_grad: str = key(parse_layout, "The order of the axes of `grad`.", same_as("layout"))
    pad: int = key(parse_count, meanings.PAD, 0)
    offset: int = key(parse_count, meanings.OFFSET, 0)
    tf32: bool = key(parse_switch, meanings.TF32, False)
    logits: Format = key(
        parse_wide_format,
        "Declares that the logits, or the scaled Q, may be rounded to this type, which must be the input's.",
        ACCUMULATOR,
    )
    partials: Format = key(parse_wide_format, meanings.PARTIALS, ACCUMULATOR)
    subnormals: str = key(choice("keep", "flush"), meanings.SUBNORMALS, "keep")
    value_range: str = values_key()

    def check_keys(self) -> None:
        if not (self.heads and self.kv_heads and self.kv_len and self.dim and self.v_dim):
            raise InputError("only batch and len may be 0; make every other size 1 or more, including kv_len")
        if self.heads % self.kv_heads:
            raise InputError(f"kv_heads={self.kv_heads} does not divide heads={self.heads}; give a number that does")
        if self.broadcast and self.kv_heads != 1:
            raise InputError("broadcast=1 repeats one head of K and V; give kv_heads=1")
        if self.causal == "end" and self.len > self.kv_len:
            if not self.masked_rows:
                raise InputError(
                    "with causal=end and len above kv_len, the first queries see no key; declare masked_rows=1"
                )
        else:
            self._check_masked_rows()
        if self.mask == "none" and self.mask_axes != "qk":
            raise InputError("mask_axes describes a mask, and there is none; give mask=bool or mask=add")
        if self.tf32 and self.dtype is not F32:
            raise InputError("tf32=1 needs dtype=f32; leave it out")
        if {self.logits, self.partials} - {self.dtype, default_accumulator(self.dtype)}:
            raise InputError("logits and partials must be the input's type, or be left out")

    def _check_masked_rows(self) -> None:
        if self.masked_rows and not (self.mask != "none" and "q" in self.mask_axes):
            raise InputError(
                "masked_rows=1 needs a mask that varies along the queries (q in mask_axes); give mask=bool, "
                "or leave it out"
            )

    @property
    def reach(self) -> int | None:
        """Query l sees the keys up to l + this."""
        return {"0": None, "1": 0, "end": self.kv_len - self.len}[self.causal]

    @property
    def keys_seen(self) -> int:
        """How many first keys the last query sees, but for a mask; at least 1."""
        return max(min(self.kv_len, self.len), 1) if self.causal == "1" else self.kv_len

    @property
    def rounds_logits(self) -> bool:
        return self.logits.itemsize == 2

    def query_gain(self, wanted: float) -> float:
        """The power of two that, times the scale, is at least `wanted` in size, as far as f16 leaves room for it."""
        return 2.0 ** min(max(math.ceil(math.log2(wanted / abs(self.scale))), -10), 10) if self.scale else 1.0

    @functools.cached_property
    def logit_deviation(self) -> float:
        """The logits' deviation in the accuracy pass, which is from 1 up to 2, unless the scale is extreme."""
        return self.query_gain(self.dim**-0.5) * abs(self.scale) * math.sqrt(self.dim)

    @property
    def has_varied_narrow_weights(self) -> bool:
        """Whether the weights of the accuracy pass may be rounded to 16 bits, with errors that average out."""
        return self.dtype.itemsize == 2 and self.dim >= 8 and 0.5 <= self.logit_deviation <= 2

    @property
    def differentiable(self) -> tuple[str, ...]:
        return self.positional

    def input_names(self) -> Sequence[str]:
        names = [*self.positional, GRAD] if self.backward else [*self.positional]
        return names if self.mask == "none" else [*names, "mask"]

    @property
    def scalars(self) -> dict[str, object]:
        return {"causal": {"0": False, "1": True}.get(self.causal, self.causal), "scale": self.scale}

    @property
    def usual_scalars(self) -> Mapping[str, object]:
        return {"causal": False, "scale": self.dim**-0.5}

    def may_be_zero(self, output: str) -> bool:
        if not (self.batch and self.len):
            return True
        may_see_one_key = self.keys_seen == 1 or (self.mask != "none" and self.keys_seen < 9)
        return output in ("dq", "dk") and (may_see_one_key or not self.scale)

    def form(self, operand: str) -> Form:
        if operand == "mask":
            lengths = {"batch": self.batch, "head": self.heads, "query": self.len, "key": self.kv_len}
            alike = {axis: length for axis, length in lengths.items() if axis[0] not in self.mask_axes and length != 1}
            fmt = BOOL if self.mask == "bool" else self.dtype
            return Form(fmt, lengths | dict.fromkeys(alike, 1), expandable=alike)
        is_by_key = operand in ("k", "v", "dk", "dv")
        sizes = {
            "batch": self.batch,
            "head": self.kv_heads if is_by_key and not self.broadcast else self.heads,
            "position": self.kv_len if is_by_key else self.len,
            "feature": self.dim if operand in ("q", "k", "dq", "dk") else self.v_dim,
        }
        broadcast = ["head"] if self.broadcast and operand in ("k", "v") else []
        return Form(self.dtype, sizes, _LAYOUT_KEYS[operand], _ORDERS, broadcast)

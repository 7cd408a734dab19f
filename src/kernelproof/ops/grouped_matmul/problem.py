"""Several matmuls whose rows or whose sums are laid end to end. A group may be empty."""

from collections.abc import Collection, Mapping, Sequence

from kernelproof.errors import InputError
from kernelproof.numerics.dot_products import Arithmetic, default_accumulator
from kernelproof.numerics.formats import BF16, F32, I32, Format, parse_format
from kernelproof.ops import meanings
from kernelproof.ops.base import values_key
from kernelproof.ops.key_values import (
    Groups,
    accepts,
    choice,
    parse_count,
    parse_groups,
    parse_switch,
    parse_wide_format,
)
from kernelproof.ops.layers import ACCUMULATOR
from kernelproof.ops.placement import A_ORDERS, B_ORDERS, Form, Placed
from kernelproof.ops.schema import Derived, key, same_as

_MOST_GROUPS = 4096
BLOCK = 128  # Terms that share a block scale, and columns too in 128x128.
BLOCK_MODES = ("1x128", "128x128")
_GROUPED_B_ORDERS = {layout: ("group", *axes) for layout, axes in B_ORDERS.items()}


def _total_along(axis: str) -> Derived:
    return Derived(
        lambda values: sum(values["groups"]) if values["group_axis"] == axis else None,
        f"the sum of `groups` if they split `{axis}`, else required",
    )


@accepts("`f64`, `f32`, `f16`, `bf16` or an FP8 type")
def _parse_dtype(text: str) -> Format:
    if text in ("tf32", "xf32"):
        raise InputError("a grouped matmul has no TF32; give dtype=f32")
    fmt = parse_format(text)
    if not fmt.has_nan:
        raise InputError("expected f64, f32, f16, bf16 or an FP8 type")
    return fmt


class GroupedMatmul(Placed, others=("a", "b", "offsets", "scale_a", "scale_b", "out")):
    """A grouped matmul computes several matmuls in one call.

    The key `groups` selects it. The kernel also gets the input `offsets`, which says where each group ends.
    """

    positional = ("a", "b")

    m: int = key(parse_count, meanings.M, _total_along("m"), always_shown=True)
    n: int = key(parse_count, meanings.N)
    k: int = key(parse_count, meanings.K, _total_along("k"), always_shown=True)
    dtype: Format = key(_parse_dtype, "The type of A.", F32, always_shown=True)
    dtype_b: Format = key(_parse_dtype, "The type of B. Only FP8 types can be mixed.", same_as("dtype"))
    groups: Groups = key(parse_groups, "The size of each of up to 4,096 groups. A group may be empty.")
    group_axis: str = key(
        choice("m", "k"),
        "The axis that is split. Along `m` each group has its own B, and along `k` its own output.",
        "m",
    )
    out: Format = key(
        parse_wide_format,
        "The type of the output.",
        Derived(lambda values: BF16 if values["dtype"].kind == "f8" else values["dtype"], "as `dtype`; `bf16` for FP8"),
    )
    layout: str = key(choice("nn", "nt", "tn", "tt"), meanings.LAYOUT, "nn")
    scale: str = key(choice("none", "tensor", "row", "1x128"), "Which elements of an FP8 A share a scale.", "none")
    scale_b: str = key(
        choice("none", "tensor", "row", *BLOCK_MODES), "Which elements of an FP8 B share a scale.", same_as("scale")
    )
    fast_acc: bool = key(parse_switch, meanings.FAST_ACC, False)
    partials: Format = key(parse_wide_format, meanings.PARTIALS, ACCUMULATOR)
    value_range: str = values_key()

    def check_keys(self) -> None:
        if None in (self.m, self.k):
            raise InputError("groups give one of m and k, and the other must be given too")
        if self.values[self.group_axis] != sum(self.groups):
            raise InputError(f"the groups add up to {sum(self.groups)}, which is not {self.group_axis}; leave that out")
        if len(self.groups) > _MOST_GROUPS or sum(self.groups) >= 2**31:
            raise InputError(f"the limit is {_MOST_GROUPS:,} groups that add up to less than 2^31; give fewer")
        if self.partials not in (self.arithmetic.acc, self.out):
            raise InputError(f"partials={self.partials} must be the accumulator's type or a floating output's type")
        if not self.arithmetic.is_fp8:
            if self.dtype_b is not self.dtype:
                raise InputError("a grouped matmul mixes only FP8 types; leave dtype_b out")
            if self.scale_modes or self.fast_acc:
                raise InputError("in a grouped matmul, scales and fast_acc=1 are for FP8 inputs; give dtype=f8e4m3")
        if self.group_axis == "k" and self.has_block_scales:
            raise InputError("a block of scales along K would span two groups; with group_axis=k give tensor or row")

    @property
    def scale_modes(self) -> dict[str, str]:
        """The mode of each operand that holds scales."""
        return {name: mode for name, mode in (("scale_a", self.scale), ("scale_b", self.scale_b)) if mode != "none"}

    @property
    def has_block_scales(self) -> bool:
        return self.scale in BLOCK_MODES or self.scale_b in BLOCK_MODES

    @property
    def arithmetic(self) -> Arithmetic:
        dtypes, acc = (self.dtype, self.dtype_b), default_accumulator(self.dtype)
        return Arithmetic(dtypes, self.out, acc, self.partials, fast_acc=self.fast_acc)

    def input_names(self) -> Sequence[str]:
        return ("a", "b", "offsets", *self.scale_modes)

    def output_names(self) -> Sequence[str]:
        return ("out",)

    def form(self, operand: str) -> Form:
        if operand == "a":
            return Form(self.dtype, {"m": self.m, "k": self.k}, "layout", A_ORDERS)
        if operand == "b":
            orders = _GROUPED_B_ORDERS if self.group_axis == "m" else B_ORDERS
            return Form(self.dtype_b, {**self._group_axis_if("m"), "k": self.k, "n": self.n}, "layout", orders)
        if operand == "offsets":
            return Form(I32, {"group": len(self.groups)})
        if mode := self.scale_modes.get(operand):
            blocks = -(-self.k // BLOCK) if mode in BLOCK_MODES else 1
            if operand == "scale_a":
                return Form(F32, {**self._group_axis_if("k"), "m": 1 if mode == "tensor" else self.m, "block": blocks})
            columns = {"tensor": 1, "128x128": -(-self.n // BLOCK)}.get(mode, self.n)
            return Form(F32, {"group": len(self.groups), "block": blocks, "n": columns})
        return Form(self.out, {**self._group_axis_if("k"), "m": self.m, "n": self.n})

    def is_asked_for(self, wanted: Mapping[str, Collection[str]]) -> bool:
        has_scales_wanted = not self.scale_modes or any(name in wanted for name in ("dtype", "scale", "scale_b"))
        return super().is_asked_for(wanted) and ("groups" in wanted or "group_axis" in wanted) and has_scales_wanted

    @property
    def longest_dot_product(self) -> int:
        return max(self.groups) if self.group_axis == "k" else self.k

    def may_be_zero(self, output: str) -> bool:
        return not (self.m and self.n and self.k)

    def _group_axis_if(self, axis: str) -> dict[str, int]:
        return {"group": len(self.groups)} if self.group_axis == axis else {}

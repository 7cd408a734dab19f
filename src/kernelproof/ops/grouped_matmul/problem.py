"""Several matmuls whose rows or whose sums are laid end to end. A group may be empty."""

from collections.abc import Collection, Mapping, Sequence

from kernelproof.errors import InputError
from kernelproof.numerics.dot_products import Arithmetic, default_accumulator
from kernelproof.numerics.formats import F32, I32, Format
from kernelproof.ops.base import values_key
from kernelproof.ops.key_values import Groups, choice, parse_count, parse_groups, parse_wide_format
from kernelproof.ops.layers import ACCUMULATOR
from kernelproof.ops.placement import Form, Placed
from kernelproof.ops.schema import Derived, key, same_as

_MOST_GROUPS = 4096
_A_ORDERS = {"nn": "mk", "nt": "mk", "tn": "km", "tt": "km"}
_B_ORDERS = {"nn": "kn", "nt": "nk", "tn": "kn", "tt": "nk"}
_GROUPED_B_ORDERS = {layout: ("group", *axes) for layout, axes in _B_ORDERS.items()}


def _total_along(axis: str) -> Derived:
    return Derived(lambda values: sum(values["groups"]) if values["group_axis"] == axis else None)


def _parse_dtype(text: str) -> Format:
    if text in ("tf32", "xf32"):
        raise InputError("a grouped matmul has no TF32; give dtype=f32")
    return parse_wide_format(text)


class GroupedMatmul(Placed, others=("a", "b", "offsets", "out")):
    """Several matmuls in one call. Along m each group has a B of its own, and along k an output of its own."""

    positional = ("a", "b")

    m: int = key(parse_count, _total_along("m"), always_shown=True)
    n: int = key(parse_count)
    k: int = key(parse_count, _total_along("k"), always_shown=True)
    dtype: Format = key(_parse_dtype, F32, always_shown=True)
    groups: Groups = key(parse_groups)
    group_axis: str = key(choice("m", "k"), "m")
    out: Format = key(parse_wide_format, same_as("dtype"))
    layout: str = key(choice("nn", "nt", "tn", "tt"), "nn")
    partials: Format = key(parse_wide_format, ACCUMULATOR)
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

    @property
    def arithmetic(self) -> Arithmetic:
        return Arithmetic((self.dtype, self.dtype), self.out, default_accumulator(self.dtype), self.partials)

    def input_names(self) -> Sequence[str]:
        return ("a", "b", "offsets")

    def output_names(self) -> Sequence[str]:
        return ("out",)

    def form(self, operand: str) -> Form:
        if operand == "a":
            return Form(self.dtype, {"m": self.m, "k": self.k}, "layout", _A_ORDERS)
        if operand == "b":
            orders = _GROUPED_B_ORDERS if self.group_axis == "m" else _B_ORDERS
            return Form(self.dtype, {**self._group_axis_if("m"), "k": self.k, "n": self.n}, "layout", orders)
        if operand == "offsets":
            return Form(I32, {"group": len(self.groups)})
        return Form(self.out, {**self._group_axis_if("k"), "m": self.m, "n": self.n})

    def is_asked_for(self, wanted: Mapping[str, Collection[str]]) -> bool:
        return super().is_asked_for(wanted) and ("groups" in wanted or "group_axis" in wanted)

    @property
    def longest_dot_product(self) -> int:
        return max(self.groups) if self.group_axis == "k" else self.k

    def may_be_zero(self, output: str) -> bool:
        return not (self.m and self.n and self.k)

    def _group_axis_if(self, axis: str) -> dict[str, int]:
        return {"group": len(self.groups)} if self.group_axis == axis else {}

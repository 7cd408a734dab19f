"""Several matmuls whose rows or whose sums are laid end to end. A group may be empty."""

import functools
from collections.abc import Collection, Mapping

from kernelproof.errors import InputError
from kernelproof.numerics.dot_products import Arithmetic, default_accumulator
from kernelproof.numerics.formats import F32, I32, Format
from kernelproof.numerics.tensor_spec import TensorSpec, tensor
from kernelproof.ops.base import Problem
from kernelproof.ops.key_values import Groups, choice, parse_count, parse_groups, parse_wide_format
from kernelproof.ops.layers import ACCUMULATOR, refuse_oversized
from kernelproof.ops.schema import Derived, key, same_as

_MOST_GROUPS = 4096


def _total_along(axis: str) -> Derived:
    return Derived(lambda values: sum(values["groups"]) if values["group_axis"] == axis else None)


def _parse_dtype(text: str) -> Format:
    if text in ("tf32", "xf32"):
        raise InputError("a grouped matmul has no TF32; give dtype=f32")
    return parse_wide_format(text)


class GroupedMatmul(Problem):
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

    def validate(self) -> None:
        if None in (self.m, self.k):
            raise InputError("groups give one of m and k, and the other must be given too")
        if self.values[self.group_axis] != sum(self.groups):
            raise InputError(f"the groups add up to {sum(self.groups)}, which is not {self.group_axis}; leave that out")
        if len(self.groups) > _MOST_GROUPS or sum(self.groups) >= 2**31:
            raise InputError(f"the limit is {_MOST_GROUPS:,} groups that add up to less than 2^31; give fewer")
        if self.partials not in (self.arithmetic.acc, self.out):
            raise InputError(f"partials={self.partials} must be the accumulator's type or a floating output's type")
        refuse_oversized(self.operands.values())

    @property
    def arithmetic(self) -> Arithmetic:
        return Arithmetic((self.dtype, self.dtype), self.out, default_accumulator(self.dtype), self.partials)

    @functools.cached_property
    def inputs(self) -> tuple[TensorSpec, ...]:
        per_group = self._group_axis_if("m")
        a_order, b_order = "mk" if self.layout[0] == "n" else "km", "kn" if self.layout[1] == "n" else "nk"
        return (
            tensor("a", self.dtype, {"m": self.m, "k": self.k}, a_order),
            tensor("b", self.dtype, {**per_group, "k": self.k, "n": self.n}, [*per_group, *b_order]),
            tensor("offsets", I32, {"group": len(self.groups)}),
        )

    @functools.cached_property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return (tensor("out", self.out, {**self._group_axis_if("k"), "m": self.m, "n": self.n}),)

    def is_asked_for(self, wanted: Mapping[str, Collection[str]]) -> bool:
        return "groups" in wanted or "group_axis" in wanted

    @property
    def longest_dot_product(self) -> int:
        return max(self.groups) if self.group_axis == "k" else self.k

    def may_be_zero(self, output: str) -> bool:
        return not (self.m and self.n and self.k)

    def _group_axis_if(self, axis: str) -> dict[str, int]:
        return {"group": len(self.groups)} if self.group_axis == axis else {}

"""Several matmuls in one call, whose rows or whose sums are laid end to end. A group may be empty."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from kernelproof.errors import InputError
from kernelproof.numerics.formats import F32, I32, Floats, Format
from kernelproof.numerics.intervals import Estimate
from kernelproof.numerics.layout import Operand, tensor
from kernelproof.ops.base import NO_SPECIAL_VALUES, LeftOut, Pass, Sampling, Trial
from kernelproof.ops.keyed import Keyed, Values, accumulator, key, parse_wide_format, same_as
from kernelproof.ops.matmul.arithmetic import Arithmetic, Sums, Units, estimate
from kernelproof.ops.solved import Solved, calls
from kernelproof.ops.values import Groups, choice, parse_count, parse_groups

_CODES, _GROUP_CODES = 64, 8
_MOST_GROUPS = 4096


def _total(axis: str) -> object:
    def default(values: Values) -> int | None:
        return sum(values["groups"]) if values.get("group_axis", "m") == axis else None

    return key(parse_count, default, shown=True)


@dataclass(frozen=True)
class GroupedMatmul(Keyed):
    op: ClassVar[str] = "matmul"
    positional: ClassVar[tuple[str, ...]] = ("a", "b")

    m: int = _total("m")  # type: ignore[assignment]
    n: int = key(parse_count)
    k: int = _total("k")  # type: ignore[assignment]
    dtype: Format = key(parse_wide_format, F32, shown=True)
    groups: Groups = key(parse_groups)
    group_axis: str = key(choice("m", "k"), "m")
    out: Format = key(parse_wide_format, same_as("dtype"))
    layout: str = key(choice("nn", "nt", "tn", "tt"), "nn")
    partials: Format = key(parse_wide_format, accumulator)

    def validate(self) -> None:
        if None in (self.m, self.k):
            raise InputError("groups give one of m and k, and the other must be given too")
        if getattr(self, self.group_axis) != sum(self.groups):
            raise InputError(f"the groups add up to {sum(self.groups)}, which is not {self.group_axis}; leave that out")
        if len(self.groups) > _MOST_GROUPS or sum(self.groups) >= 2**31:
            raise InputError(f"the limit is {_MOST_GROUPS:,} groups that add up to less than 2^31; give fewer")
        _ = self.arithmetic

    @property
    def arithmetic(self) -> Arithmetic:
        return Arithmetic(self.dtype, self.out, accumulator({"dtype": self.dtype}), self.partials)

    @property
    def inputs(self) -> tuple[Operand, ...]:
        group = {"group": len(self.groups)}
        per_group = group if self.group_axis == "m" else {}
        return (
            tensor("a", self.dtype, {"m": self.m, "k": self.k}, "mk" if self.layout[0] == "n" else "km"),
            tensor(
                "b",
                self.dtype,
                {**per_group, "k": self.k, "n": self.n},
                [*per_group, *("kn" if self.layout[1] == "n" else "nk")],
            ),
            tensor("offsets", I32, group),
        )

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (
            tensor(
                "out",
                self.out,
                {**({"group": len(self.groups)} if self.group_axis == "k" else {}), "m": self.m, "n": self.n},
            ),
        )

    @property
    def scalars(self) -> dict[str, object]:
        return {}

    def is_asked_for(self, wanted: Mapping[str, Collection[str]]) -> bool:
        return "groups" in wanted or "group_axis" in wanted

    def may_be_zero(self, output: str) -> bool:
        return not (self.m and self.n and self.k)

    def trials(self, sampling: Sampling) -> Iterator[Trial]:
        for trial in calls(self, self.operands, sampling, ["NaN"]):
            self._fill(trial)
            yield trial

    def left_out(self) -> Iterator[LeftOut]:
        if not (self.m and self.k):
            yield LeftOut(NO_SPECIAL_VALUES, "A is empty")

    def _fill(self, trial: Solved) -> None:
        (rows, row_codes), (cols, col_codes) = trial.coded(self.m, _CODES), trial.coded(self.n, _CODES)
        ends, a = np.cumsum(self.groups), trial.draw((row_codes, self.k), self.dtype)
        if trial.kind is Pass.SPECIAL and a.size:
            a[0, trial.rng.integers(self.k)] = np.nan
        trial.put("offsets", [None], ends)
        trial.put("a", [rows, None], a)
        if self.group_axis == "k":
            b = trial.draw((col_codes, self.k), self.dtype)
            trial.put("b", [None, cols], b.T)
            parts = [
                self._product(trial, a[:, end - size : end], b[:, end - size : end])
                for size, end in zip(self.groups, ends, strict=True)
            ]
            tables = (np.stack([getattr(part, name) for part in parts]) for name in ("reference", "bound"))
            trial.expect("out", [None, rows, cols], *tables)
            return
        groups, group_codes = trial.coded(len(self.groups), _GROUP_CODES)
        b = trial.draw((group_codes, col_codes, self.k), self.dtype)
        trial.put("b", [groups, None, cols], b.swapaxes(1, 2))
        parts = [self._product(trial, a, each) for each in b]
        tables = (np.vstack([getattr(part, name) for part in parts]) for name in ("reference", "bound"))
        trial.expect("out", [groups.repeat(self.groups) * np.int32(row_codes) + rows, cols], *tables)

    def _product(self, trial: Solved, a: Floats, b: Floats) -> Estimate:
        sums = Sums.of([(a, b)], np.zeros((len(a), len(b)), np.int32), integers=trial.kind is Pass.EXACT)
        return estimate(sums, None, self.arithmetic, Units(trial.sampling.matrix_units))

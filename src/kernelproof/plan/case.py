"""One planned check, and what its file says about where it runs."""

import abc
import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from kernelproof.errors import SetupError, note
from kernelproof.plan.solutions import Solution
from kernelproof.targets.chip import Target

if TYPE_CHECKING:
    from kernelproof.ops.base import Problem

MOST_CASES = 1_000_000


class Effect(enum.StrEnum):
    ABSENT = "absent"  # The case does not exist on this target.
    SKIP = "skip"
    MAY_FAIL = "may-fail"  # A mark for a whole file, of which only some cases need fail.


@dataclass(frozen=True, slots=True)
class Fate:
    effect: Effect
    code: str  # One word, for a table.
    reason: str
    source: str


@dataclass(frozen=True, kw_only=True)
class Origin(abc.ABC):
    """An entry of another project's file. Many cases share one."""

    name: str
    source: str  # Of the entry. A case may come from one of its lines.
    category: str = ""
    needs: tuple[str, ...] = ()  # Types and `mx`, for `Chip.has`.
    remarks: tuple[tuple[str, str], ...] = ()  # From `# Not on CHIP: TEXT` comments.

    @abc.abstractmethod
    def fate(self, target: Target) -> Fate | None:
        """None if the case simply runs. Architecture filters count only on AMD's chips."""

    @abc.abstractmethod
    def facts(self) -> dict[str, str | list[str]]:
        """Its filters, in the file's own terms."""


class Case(NamedTuple):
    id: str  # A problem, and after `#` what tells it from other tests of that problem.
    source: str = ""  # FILE:LINE, or the suite's name.
    unsupported: str = ""  # What it needs that we cannot check.
    built_in: bool = False
    origin: Origin | None = None
    build: str = (
        ""  # Of the hipBLASLt that its solution's index is from, if its file says: RELEASE+REVISION, or one part.
    )

    @classmethod
    def of(cls, problem: "Problem", source: str = "", *, built_in: bool = False) -> "Case":
        return cls(str(problem), source, built_in=built_in)

    @property
    def problem(self) -> "Problem | None":
        from kernelproof.ops import parse_problem  # Brings NumPy, which a gtest or pytest run should not wait for.

        return None if self.unsupported else parse_problem(self.id)

    @property
    def solution(self) -> Solution | None:
        """The library's kernel that its line asks for."""
        return Solution.of(self.id)

    def other_build(self, version: str) -> str:
        """Why its index means nothing to this version of hipBLASLt, where the same number may be another kernel."""
        theirs, ours = (text.lower().partition("+")[::2] for text in (self.build, version))
        if all(part in ("", own) for part, own in zip(theirs, ours, strict=True)):
            return ""
        return (
            f"its solution index is from hipBLASLt {self.build.removeprefix('+')}, and this is {version}; "
            "give that library, or remove the file's lines with the version"
        )


def fates_on(target: Target, cases: Iterable[Case]) -> dict[str, Fate]:
    """By id, for the cases that do not simply run."""
    known: dict[int, Fate | None] = {id(None): None}
    fates = {}
    for case in cases:
        if case.origin and id(case.origin) not in known:
            known[id(case.origin)] = case.origin.fate(target)
        if fate := known[id(case.origin)]:
            fates[case.id] = fate
    return fates


def cases_on(target: Target, cases: Sequence[Case]) -> tuple[list[Case], dict[str, Fate]]:
    """Return the cases that exist on a chip, and what their files expect of some of them."""
    fates = fates_on(target, cases)
    absent = {name for name, fate in fates.items() if fate.effect is Effect.ABSENT}
    if len(absent) == len(cases):
        example = fates[cases[0].id]
        raise SetupError(f"none of these cases exists on {target}; for the first, {example.reason} ({example.source})")
    if absent:
        note(f"{len(absent):,} cases do not exist on {target}, and are left out; `kernelproof coverage` says why")
    if target.chip.vendor != "amd" and any(case.origin for case in cases):
        note(f"{target} is not an AMD chip, so the architecture filters and chip marks of these files are ignored")
    return [case for case in cases if case.id not in absent], {
        name: fate for name, fate in fates.items() if name not in absent
    }

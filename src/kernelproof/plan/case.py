"""One planned check."""

from dataclasses import dataclass

from kernelproof.ops.base import Problem

MOST_CASES = 1_000_000


@dataclass(frozen=True, slots=True)
class Case:
    id: str
    problem: Problem | None  # None if it needs something that we cannot check.
    source: str = ""  # FILE:LINE, or the suite's name.
    unsupported: str = ""  # What that something is.
    built_in: bool = False

    @classmethod
    def of(cls, problem: Problem, source: str = "", *, built_in: bool = False) -> "Case":
        return cls(str(problem), problem, source, built_in=built_in)

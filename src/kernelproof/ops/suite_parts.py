"""How an operation describes its part of the built-in suites.

docs/explanation/blind-spots.md numbers the kinds of fault.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

TYPES = ("dtype=f32", "dtype=f16", "dtype=bf16")
DIRECTIONS = ("backward=0", "backward=1")


@dataclass(frozen=True)
class Family:
    """Problems that are drawn from the search's space, for one kind of fault.

    `covers` and `beside` list keys, as in `m,k=one|tiny,layout=nn|nt`. A key takes the values or the search's kinds
    that follow it. Alone, it takes what the search draws. A required key that nothing names gets a usual value.
    """

    name: str
    claims: Sequence[str]  # The fixed keys of each kernel that is to get problems of its own, such as `dtype=f16`.
    count: int = 1  # Of the problems for each claim.
    covers: str = ""  # A claim gets each kind of these keys before it gets one again.
    beside: str = ""  # Every problem has these keys, at random.
    at_once: int | None = None  # How many of the covered keys one problem has. The default is all.
    grows: str = ""  # One of these sizes grows until an operand crosses a limit of 32-bit indexes.
    most_work: float = 2e6  # About the values that a check handles. It takes more only if the kinds leave no less.
    is_rare: bool = False  # `problems` gives its keys only if asked, unless another family names them too.

    @property
    def keys(self) -> set[str]:
        """All that it names."""
        return {name for text in (*self.claims, self.covers, self.beside) for name in choices(text)}


@dataclass(frozen=True)
class Suite:
    """One operation's part of a suite."""

    families: Sequence[Family] = ()  # Their problems are in a file beside the operation, which `make suites` writes.
    # Ids without the operation's name. In `edges` and `huge`, they need exact sizes, as most real faults have.
    listed: Sequence[str] = ()

    @property
    def usual_keys(self) -> set[str]:
        listed = {name for text in self.listed for name in choices(text)}
        return listed.union(*(family.keys for family in self.families if not family.is_rare))


def choices(text: str) -> dict[str, list[str]]:
    """Read `KEY=A|B,OTHER` as the choices of each key."""
    pairs = (pair.partition("=") for pair in text.split(",") if pair)
    return {name: values.split("|") if values else [] for name, _, values in pairs}


def each_of(keys: str, *values: object) -> str:
    """Give each of several keys the same choices."""
    return ",".join(f"{name}={'|'.join(map(str, values))}" for name in keys.split(","))


def every(*factors: Iterable[str]) -> list[str]:
    """Join one item of each factor, in every combination."""
    return [",".join(keys) for keys in itertools.product(*factors)]

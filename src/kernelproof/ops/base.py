"""What the checker needs to know about an operation."""

import abc
import enum
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from kernelproof.numerics.expansion import Patch, Table
from kernelproof.numerics.formats import Floats
from kernelproof.numerics.intervals import Intervals
from kernelproof.numerics.layout import Operand, Triple

WHOLE = slice(None)


class Pass(enum.StrEnum):
    EXACT = "exact"  # Small integers, with no rounding to hide behind.
    ACCURACY = "accuracy"  # Full mantissas, against a derived bound.
    SPECIAL = "special"  # NaN, Inf, subnormals, overflow and ties.


@dataclass(frozen=True, slots=True)
class Sampling:
    """How the data for a check is drawn and judged."""

    seed: int
    repeat: int  # Calls in the exact pass.
    full: bool  # Every row is distinct: no expansion.
    matrix_units: bool  # The chip may add on units that truncate.


class Trial(Protocol):
    """The data and the right answer for one call of the kernel. Asking twice gives the same patches."""

    @property
    def kind(self) -> Pass: ...

    def data(self, operand: str) -> Iterator[Patch[Table]]: ...

    def answers(self) -> Iterator[Patch[Intervals]]: ...


class Reader(Protocol):
    def __call__(
        self, operand: str, batch: int, rows: slice = WHOLE, cols: slice = WHOLE, *, strides: Triple | None = None
    ) -> Floats:
        """Part of one matrix as the kernel left it. With `strides`, as these would misread it; NaN if they cannot."""


@dataclass(frozen=True, slots=True)
class WrongValues:
    """A sample of wrong output values, spread over all that there are."""

    positions: NDArray[np.int64]  # One row for each value: batch, row, column.
    got: Floats
    reference: Floats
    low: Floats
    high: Floats


@dataclass(frozen=True, slots=True)
class Evidence:
    wrong: WrongValues
    read: Reader
    trial: Trial | None  # None for the caller's own data.

    @property
    def kind(self) -> Pass | None:
        return self.trial.kind if self.trial else None


@dataclass(frozen=True, slots=True)
class Specimen:
    """A kernel that is known to be faulty, or known to be correct, on a problem."""

    fault: str  # Its kind, such as F7; empty for a correct kernel.
    what: str
    problem: str
    kernel: Callable[..., object]
    repeat: int = 1


class Problem(abc.ABC):
    """One case of an operation. `str()` gives its id."""

    op: ClassVar[str]
    keys: ClassVar[Collection[str]]  # Of an id.
    positional: ClassVar[tuple[str, ...]]  # The inputs that a kernel gets by position.
    suites: ClassVar[Mapping[str, Callable[[], Iterator[str]]]]  # Built-in cases, each without `op:`.

    @classmethod
    @abc.abstractmethod
    def from_fields(cls, fields: Mapping[str, str]) -> "Problem":
        """Raises InputError for an unknown key, a bad value or values that contradict each other."""

    @classmethod
    @abc.abstractmethod
    def canonical(cls, key: str, value: str) -> str:
        """A value as `fields` would spell it."""

    @abc.abstractmethod
    def fields(self, *, defaults: bool = False) -> dict[str, str]:
        """The keys of the id, in order; with `defaults`, those that it leaves out too."""

    @property
    @abc.abstractmethod
    def inputs(self) -> tuple[Operand, ...]: ...

    @property
    @abc.abstractmethod
    def output(self) -> Operand: ...

    @property
    @abc.abstractmethod
    def in_place(self) -> str | None:
        """The name under which the output's buffer is also an input. It is not among `inputs`."""

    @property
    @abc.abstractmethod
    def scalars(self) -> dict[str, float]:
        """Numbers that a kernel may take by keyword."""

    @property
    @abc.abstractmethod
    def is_zero(self) -> bool:
        """Whether the right output is zero, or empty, whatever the data."""

    @abc.abstractmethod
    def trials(self, sampling: Sampling) -> Iterator[Trial]: ...

    @abc.abstractmethod
    def explain(self, evidence: Evidence) -> str | None:
        """The likely cause of wrong values, if the data shows one."""

    def matches(self, wanted: Mapping[str, Collection[str]]) -> bool:
        """Whether each key has one of the wanted values, which are spelled by `canonical`."""
        fields = self.fields(defaults=True)
        return all(fields[key] in values for key, values in wanted.items())

    @property
    def batched(self) -> bool:
        """Whether a kernel sees the batch axis."""
        return self.output.shape[0] != 1

    def __str__(self) -> str:
        return format_id(self.op, self.fields())


def format_id(op: str, fields: Mapping[str, object]) -> str:
    return f"{op}:" + ",".join(f"{key}={value}" for key, value in fields.items())

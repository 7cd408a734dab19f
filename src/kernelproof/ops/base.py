"""What the checker needs to know about an operation."""

import abc
import contextlib
import enum
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from kernelproof.errors import InputError
from kernelproof.numerics.expansion import Patch, Table
from kernelproof.numerics.formats import Floats
from kernelproof.numerics.intervals import Intervals
from kernelproof.numerics.layout import Operand, Triple

WHOLE = slice(None)
Suite = Callable[[], Iterable[str]]  # Built-in cases, each without `op:`.
GRAD = "grad"  # The input of a backward problem that holds the gradient of the output.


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
    fp8_bits: int = 24  # How many significant bits its units keep of a sum of FP8 products.


class Trial(Protocol):
    """The data and the right answer for one call of the kernel. Asking twice gives the same patches."""

    @property
    def kind(self) -> Pass: ...

    @property
    def theme(self) -> str:
        """What is particular about its data, if the pass has several calls."""

    def data(self, operand: str) -> Iterator[Patch[Table]]: ...

    def answers(self, output: str) -> Iterator[Patch[Intervals]]: ...


@dataclass(frozen=True, slots=True)
class LeftOut:
    """A kind of data that other problems of the operation are checked on, and this one is not."""

    what: str
    reason: str


NO_SPECIAL_VALUES = "special values"  # The `what` of a problem whose special pass holds none at all.
NAN_IN_GRADIENTS = LeftOut("NaN", "how far it spreads in a gradient depends on the formula")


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
    output: Operand
    wrong: WrongValues
    read: Reader
    trial: Trial | None  # None for the caller's own data.

    @property
    def kind(self) -> Pass | None:
        return self.trial.kind if self.trial else None


class Problem(abc.ABC):
    """One case of an operation. `str()` gives its id."""

    is_defined: ClassVar[bool] = False  # By a user's reference. To ask its class would load torch.
    solves_on_demand: ClassVar[bool] = False  # A trial holds no tables, so it costs nothing to take the next early.
    free_axis: ClassVar[str] = ""  # A slice along it is a problem of its own, for a script's reference.
    repeated: ClassVar[Pass] = Pass.EXACT  # By `repeat`.
    way_out: ClassVar[str] = "give scalars that keep the results in range, or declare less"  # If zeros would pass.

    @property
    @abc.abstractmethod
    def op(self) -> str: ...

    @property
    @abc.abstractmethod
    def positional(self) -> tuple[str, ...]:
        """The inputs that a kernel gets by position."""

    @abc.abstractmethod
    def from_fields(self, fields: Mapping[str, str]) -> "Problem":
        """Raises InputError for an unknown key, a bad value or values that contradict each other."""

    @abc.abstractmethod
    def canonical(self, key: str, value: str) -> str:
        """A value as `fields` would spell it."""

    @abc.abstractmethod
    def fields(self, *, defaults: bool = False) -> dict[str, str]:
        """The keys of the id, in order; with `defaults`, those that it leaves out too."""

    @property
    @abc.abstractmethod
    def inputs(self) -> tuple[Operand, ...]: ...

    @property
    @abc.abstractmethod
    def outputs(self) -> tuple[Operand, ...]:
        """In the order in which a kernel returns those that it does not take by name."""

    @property
    def in_place(self) -> Mapping[str, str]:
        """For an output, the name under which its buffer is also an input. That is not among `inputs`."""
        return {}

    @property
    def clobbered(self) -> tuple[str, ...]:
        """The inputs that a kernel may leave in any state."""
        return ()

    @property
    def differentiated(self) -> tuple[str, ...]:
        """For a backward problem, the input that each output is the gradient of."""
        return ()

    @property
    @abc.abstractmethod
    def scalars(self) -> Mapping[str, object]:
        """Numbers and settings that a kernel may take by keyword."""

    @property
    def usual(self) -> Mapping[str, object]:
        """A kernel need not take a scalar that has this value."""
        return {}

    @abc.abstractmethod
    def may_be_zero(self, output: str) -> bool:
        """Whether its right value is empty, or within rounding of zero, whatever the data."""

    @abc.abstractmethod
    def trials(self, sampling: Sampling) -> Iterator[Trial]: ...

    def left_out(self) -> Iterator[LeftOut]:
        """The kinds of data that the problem's keys rule out."""
        return iter(())

    def planned(self, sampling: Sampling) -> Iterator[Trial | LeftOut]:
        """The trials, and among them each kind of data that gets none."""
        yield from self.left_out()
        yield from self.trials(sampling)

    def estimated(self, trial: Trial) -> str | None:
        """What to say of a bound that is not derived, given the first call."""
        return None

    def declaring(self, names: Iterable[str]) -> "Problem":
        """With those of these kinds of cheaper arithmetic that apply to it."""
        problem = self
        for name in names:
            fields = problem.fields(defaults=True)
            narrow = (name == "partials" and fields.get("out")) or fields.get("dtype", "")
            value = {"tf32": "1", "fast_acc": "1", "subnormals": "flush"}.get(name, narrow)
            if name in fields and (value != narrow or narrow in ("f16", "bf16")):
                with contextlib.suppress(InputError):
                    problem = self.from_fields(problem.fields() | {name: value})
        return problem

    def explain(self, evidence: Evidence) -> str | None:
        """The likely cause of wrong values, if the data shows one."""
        return index_overflow(evidence.wrong.positions, evidence.output)

    def matches(self, wanted: Mapping[str, Collection[str]]) -> bool:
        """Whether each key has one of the wanted values, which are spelled by `canonical`."""
        fields = self.fields(defaults=True)
        return all(fields.get(key) in values for key, values in wanted.items())

    def is_asked_for(self, wanted: Mapping[str, Collection[str]]) -> bool:
        """False if it has features that few kernels have, and that a selection does not mention."""
        return True

    @property
    def batched(self) -> bool:
        """Whether a kernel sees the batch axis of matrices."""
        return False

    @property
    def output(self) -> Operand:
        return self.outputs[0]

    def __str__(self) -> str:
        return format_id(self.op, self.fields())


class BuiltIn(Problem):
    """Its class is the operation."""

    op: ClassVar[str]
    positional: ClassVar[tuple[str, ...]]
    suites: ClassVar[Mapping[str, Suite]] = {}

    @classmethod
    @abc.abstractmethod
    def key_names(cls) -> Collection[str]:
        """Those of an id, in order."""

    @classmethod
    @abc.abstractmethod
    def from_fields(cls, fields: Mapping[str, str]) -> Problem: ...

    @classmethod
    @abc.abstractmethod
    def canonical(cls, key: str, value: str) -> str: ...


def index_overflow(positions: NDArray[np.int64], operand: Operand, free: Triple = (1, 1, 1)) -> str | None:
    """The wrong values begin where an operand's offsets outgrow 32 bits. `free` marks the axes that it shares."""
    first = int((positions @ (np.array(operand.strides) * free)).min())
    slack = min(256 * max(map(abs, operand.strides[1:])), 2**24)
    for power, (unit, size) in itertools.product((31, 32), (("elements", 1), ("bytes", operand.format.itemsize))):
        if 2**power // size < operand.span and abs(first - 2**power // size) <= slack:
            return f"the wrong values begin 2^{power} {unit} into {operand.name}: an index overflows"
    return None


def format_id(op: str, fields: Mapping[str, object]) -> str:
    return f"{op}:" + ",".join(f"{key}={value}" for key, value in fields.items())

"""What went wrong with one variant of a kernel, as data. `wording.py` turns it into text."""

import enum
from dataclasses import dataclass

from kernelproof.devices.buffer import Damage
from kernelproof.devices.stress import Stress
from kernelproof.numerics.spread import Trend
from kernelproof.numerics.tensor_spec import TensorSpec
from kernelproof.ops.evidence import Cause
from kernelproof.ops.sample import Call
from kernelproof.verify.mismatches import Mismatches

INTERMITTENT = "intermittent"  # The name of each cause that says so.


class FailureKind(enum.Enum):
    WRONG_VALUES = enum.auto()
    WRONG_TOGETHER = enum.auto()  # Each value is within its bound, but their errors together are not.
    ILLEGAL_WRITE = enum.auto()  # Its outputs are right, but it wrote to something else.
    LATE_WRITE = enum.auto()  # Its output was wrong when it returned, and right later.
    OTHER_BITS = enum.auto()  # It is within the bounds, but does not give the same bits where that is required.
    RAISED = enum.auto()
    EXITED = enum.auto()  # It called `sys.exit`.
    BAD_SIGNATURE = enum.auto()  # It never ran, since it does not take the problem's arguments.
    BAD_RESULT = enum.auto()  # It returned something that is not the output.
    INCONCLUSIVE = enum.auto()  # The check could not have failed.


@dataclass(frozen=True, slots=True)
class IllegalWrite:
    """A write to something other than an output."""

    spec: TensorSpec
    damage: Damage | None  # None: the input's own elements were changed.


@dataclass(frozen=True, slots=True)
class JointError:
    """What the errors of an output's values show together."""

    output: TensorSpec
    trend: Trend


@dataclass(frozen=True, slots=True)
class Failure:
    """The first call in which a variant failed, and what further calls showed."""

    kind: FailureKind
    message: str = ""  # What happened, unless there are mismatches or illegal writes to tell it.
    causes: tuple[Cause, ...] = ()  # The likely ones, where the data shows any.
    variant: str = ""
    call: Call | None = None
    call_index: int = 0  # Among the calls of the check.
    mismatches: Mismatches | None = None  # Of the first wrong output.
    joint_error: JointError | None = None  # Only where no single value is wrong.
    also_wrong: tuple[str, ...] = ()  # The other outputs with wrong values.
    illegal_writes: tuple[IllegalWrite, ...] = ()
    trace: str = ""
    repeats: tuple[bool, ...] = ()  # For each call of the repeated pass, whether it failed.
    passes_with: str = ""  # A declaration that explains it, and with which the variant was seen to be right.
    needs: Stress = Stress.NONE  # It does not occur without this.
    requirement: str = ""  # The one in whose calls it occurred.

    @property
    def wrong_output(self) -> TensorSpec | None:
        """The output whose values are wrong, singly or together."""
        found = self.mismatches or self.joint_error
        return found.output if found else None

    @property
    def is_intermittent(self) -> bool:
        return any(cause.name == INTERMITTENT for cause in self.causes)


class CallFailed(Exception):
    """A call has ended with no outputs to judge."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure

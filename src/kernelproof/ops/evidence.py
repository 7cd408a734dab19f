"""What an operation is shown of a failure, and the causes that it can name."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from kernelproof.numerics.formats import Floats
from kernelproof.numerics.tensor_spec import TensorSpec, Triple
from kernelproof.ops.base import Pass, Problem
from kernelproof.ops.sample import Sample

WHOLE = slice(None)


class Cause(NamedTuple):
    """Why a kernel has failed, as far as the data shows it."""

    name: str  # Without sizes or places, so that all failures of one bug have the same.
    text: str  # For people, with the particulars and the way out.
    declaration: str = ""  # The one that should allow it. Only a check with that declared can tell.

    @classmethod
    def named(cls, name: str, more: str = "", declaration: str = "") -> "Cause":
        """A cause whose text is its name and then `more`."""
        return cls(name, name + more, declaration)


class Reader(Protocol):
    """Reads part of one matrix of an operand as the kernel left it.

    With `strides`, it reads as a kernel that assumed those would, and gives NaN if that leaves the buffer.
    """

    def __call__(
        self, operand: str, batch: int, rows: slice = WHOLE, cols: slice = WHOLE, *, strides: Triple | None = None
    ) -> Floats: ...


@dataclass(frozen=True, slots=True)
class WrongValues:
    """Some of an output's wrong values, spread over all that there are."""

    positions: NDArray[np.int64]  # One row for each value: batch, row, column.
    got: Floats
    reference: Floats
    low: Floats
    high: Floats


@dataclass(frozen=True, slots=True)
class Evidence:
    """The wrong values of one output, and the means to look into them."""

    output: TensorSpec
    wrong: WrongValues
    read: Reader
    sample: Sample | None  # On the host. None for the caller's own data.

    @property
    def kind(self) -> Pass | None:
        return self.sample.call.kind if self.sample else None

    def distinct_values(self) -> NDArray[np.intp]:
        """Which of the wrong values to count. Rows that share a code repeat one error, and any guess fits its copies.

        Only ordinary values can tell a copy: in the other passes, different sums often have the same result.
        """
        if self.kind is not Pass.ACCURACY:
            return np.arange(len(self.wrong.got))
        return np.sort(np.unique([self.wrong.reference, self.wrong.got], axis=1, return_index=True)[1])


def explain_by_position(problem: Problem, evidence: Evidence) -> list[Cause]:
    """The causes that any operation can name."""
    cause = index_overflow(evidence.wrong.positions, evidence.output)
    return [cause] if cause else []


def index_overflow(positions: NDArray[np.int64], spec: TensorSpec, shared: Triple = (1, 1, 1)) -> Cause | None:
    """Whether the wrong values begin where an operand's offsets outgrow 32 bits.

    `shared` has a 1 for each folded axis that the operand has in common with the output.
    """
    first = int((positions @ (np.array(spec.folded_strides) * shared)).min())
    slack = min(256 * max(map(abs, spec.folded_strides[1:])), 2**24)
    for power, (unit, size) in itertools.product((31, 32), (("elements", 1), ("bytes", spec.format.itemsize))):
        if 2**power // size < spec.span and abs(first - 2**power // size) <= slack:
            text = f"the wrong values begin 2^{power} {unit} into {spec.name}: an index overflows"
            return Cause(f"the wrong values begin N {unit} into {spec.name}", text)
    return None

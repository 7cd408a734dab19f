"""The guarded operands of one problem, and one call of the kernel on them."""

import enum
import math
from collections.abc import Iterable
from dataclasses import dataclass

from kernelproof.devices.base import Array
from kernelproof.devices.buffer import Buffer, Damage, buffer_bytes
from kernelproof.devices.sweep import Sweeper
from kernelproof.errors import Unsupported
from kernelproof.numerics.formats import Format
from kernelproof.ops.base import Pass, Problem, Trial
from kernelproof.verify.calling import BadCall, Caller, returned_bits

_WORKING_BYTES = 256 << 20  # Blocks and tables, at most.


class Poison(enum.Enum):
    """What lies around the inputs."""

    LARGE = enum.auto()  # Shows in any sum that it gets into.
    NAN = enum.auto()  # Shows even when multiplied by zero.
    ZERO = enum.auto()  # Harmless: tells whether a fault comes from reading the others.

    def bits(self, fmt: Format) -> int:
        if self is Poison.ZERO:
            return 0
        if self is Poison.NAN and not fmt.is_integer:
            return int(fmt.encode([math.nan])[0])
        return int(fmt.encode([min(0.75 * fmt.largest, 3.0 * 2**40)])[0])


def sentinel(fmt: Format) -> int:
    """The bits of an output that was never written: a NaN that no arithmetic makes, or an unlikely integer."""
    pattern = int.from_bytes(b"\x5a" * fmt.itemsize)
    return pattern if fmt.is_integer else int(fmt.encode([math.nan])[0]) & ~(-1 << 8 * fmt.itemsize - 1) | pattern


def _output_guard(fmt: Format) -> int:
    """Small and finite, so that adding to it or scaling it shows too. A NaN would keep its bits."""
    return int(fmt.encode([-93 if fmt.is_integer else -0.0123])[0])


def bytes_needed(problem: Problem) -> int:
    """Whoever allocates the output, it is there once."""
    operands = sum(map(buffer_bytes, (*problem.inputs, problem.output)))
    return operands + min(operands, _WORKING_BYTES)


@dataclass(frozen=True, slots=True)
class Trespass:
    """A write to something other than the output."""

    operand: str
    damage: Damage | None  # None: the input's own elements were changed.


class Rig:
    def __init__(self, problem: Problem, caller: Caller, sweeper: Sweeper) -> None:
        self.problem = problem
        self.sweeper = sweeper
        self._caller = caller
        self._device = sweeper.device
        self.inputs = {operand.name: Buffer(sweeper, operand) for operand in problem.inputs}
        self.out = Buffer(sweeper, problem.output) if caller.takes_out or problem.in_place else None
        self.returned_another = False  # The kernel was given `out`, and returned other memory.
        self.guarded = True  # Every output so far was in our buffer.

    def call(self, trial: Trial, poison: Poison | None = None) -> Array:
        """Set up the operands, call the kernel, and return the bits of its output."""
        problem, output, device = self.problem, self.problem.output, self._device
        poison = poison or (Poison.NAN if trial.kind is Pass.SPECIAL else Poison.LARGE)
        for name, buffer in self.inputs.items():
            buffer.poison(poison.bits(buffer.operand.format))
            self.sweeper.write(buffer.bits, trial.data(name))
        arrays = {name: buffer.argument(batched=problem.batched) for name, buffer in self.inputs.items()}
        if self.out:
            self.out.poison(_output_guard(output.format))
            target = self.out.argument(batched=problem.batched)
            if problem.in_place:
                self.sweeper.write(self.out.bits, trial.data(problem.in_place))
                arrays[problem.in_place] = target
            else:
                self.out.fill(sentinel(output.format))
            if self._caller.takes_out:
                arrays["out"] = target
        else:
            device.dirty_allocator(output.size, output.format, sentinel(output.format))
        device.synchronize()  # The kernel may use a stream of its own.
        try:
            result = self._caller(arrays)
            device.synchronize()
        except (Exception, SystemExit) as error:
            if isinstance(error, (Unsupported, *device.memory_errors)):
                raise
            raise BadCall.raised(error, self._caller.mismatch(arrays)) from error
        if self.out and (self._caller.takes_out or result is None or result is target):
            self.returned_another = result is not target and device.describe(result) is not None
            return self.out.bits
        self.guarded = False
        return returned_bits(result, device, output, batched=problem.batched)

    def is_wrong(self, bits: Array, trial: Trial) -> bool:
        return self.sweeper.any_wrong(bits, self.problem.output.format, trial.answers())

    def trespasses(self, trial: Trial) -> list[Trespass]:
        """Check the inputs and all guards. This uses up the operands, the output included."""
        changed = {name: self.sweeper.differs(buffer.bits, trial.data(name)) for name, buffer in self.inputs.items()}
        buffers = self.inputs | ({"out": self.out} if self.out else {})
        damaged = {name: buffer.damaged() for name, buffer in buffers.items()}
        if not self._any([*changed.values(), *damaged.values()]):
            return []
        return [Trespass(name, None) for name, flags in changed.items() if self._any([flags])] + [
            Trespass(name, buffers[name].damage()) for name, flags in damaged.items() if self._any([flags])
        ]

    def _any(self, groups: Iterable[list[Array]]) -> bool:
        return self.sweeper.judge.any([flag for flags in groups for flag in flags])

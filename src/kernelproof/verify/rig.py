"""The guarded operands of one problem, and one call of the kernel on them."""

import enum
import functools
import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from kernelproof.devices.base import Array
from kernelproof.devices.buffer import Buffer, Damage, buffer_bytes
from kernelproof.devices.sweep import Sweeper
from kernelproof.errors import Unsupported
from kernelproof.numerics.formats import Format, Specials
from kernelproof.numerics.layout import Operand
from kernelproof.ops.base import Pass, Problem, Trial
from kernelproof.verify.calling import BadCall, Caller, match_results, returned_bits

_WORKING_BYTES = 256 << 20  # Blocks and tables, at most.
_TIMED_CALLS, _TIMED_S = (3, 25), 0.2


class Poison(enum.Enum):
    """What lies around the inputs."""

    LARGE = enum.auto()  # Shows in any sum that it gets into.
    NAN = enum.auto()  # Shows even when multiplied by zero.
    ZERO = enum.auto()  # Harmless: tells whether a fault comes from reading the others.

    @functools.cache
    def bits(self, fmt: Format) -> int:
        if self is Poison.ZERO:
            return 0
        if self is Poison.NAN and fmt.has_nan:
            return int(fmt.encode([math.nan])[0])
        return int(fmt.encode([min(0.75 * fmt.largest, 3.0 * 2**40)])[0])


def poison_for(trial: Trial) -> Poison:
    return Poison.NAN if trial.kind is Pass.SPECIAL else Poison.LARGE


@functools.cache
def sentinel(fmt: Format) -> int:
    """The bits of an output that was never written: a NaN that no arithmetic makes, or an unlikely integer."""
    if fmt.specials is Specials.FNUZ:
        return int(fmt.encode([math.nan])[0])
    pattern = int.from_bytes(b"\x5a" * fmt.itemsize)
    return pattern if fmt.is_integer else int(fmt.encode([math.nan])[0]) & ~(-1 << 8 * fmt.itemsize - 1) | pattern


@functools.cache
def output_guard(fmt: Format) -> int:
    """Small and finite, so that adding to it or scaling it shows too. A NaN would keep its bits."""
    return int(fmt.encode([-93 if fmt.is_integer else -0.0123])[0])


def bytes_needed(problem: Problem) -> int:
    """Whoever allocates the output, it is there once."""
    operands = sum(map(buffer_bytes, (*problem.inputs, *problem.outputs)))
    return operands + min(operands, _WORKING_BYTES)


@dataclass(frozen=True, slots=True)
class Trespass:
    """A write to something other than the output."""

    operand: Operand
    damage: Damage | None  # None: the input's own elements were changed.


class Rig:
    def __init__(self, problem: Problem, caller: Caller, sweeper: Sweeper, *, may_screen: bool = False) -> None:
        self.may_screen = may_screen
        self.problem = problem
        self.sweeper = sweeper
        self.caller = caller
        self._device = sweeper.device
        self.inputs = {operand.name: Buffer(sweeper, operand) for operand in problem.inputs}
        self.outputs = {operand.name: operand for operand in problem.outputs}
        ours = (*caller.takes, *problem.in_place)
        self.given = {name: Buffer(sweeper, operand) for name, operand in self.outputs.items() if name in ours}
        self.returned_another = False  # The kernel was given `out`, and returned other memory.
        self.unguarded: list[str] = []  # The outputs that were not in our buffers.

    def call(self, trial: Trial, poison: Poison | None = None) -> dict[str, Array]:
        """Set up the operands, call the kernel, and return the bits of each output."""
        arrays = self._arguments(trial, poison or poison_for(trial))
        return self._results(self.invoke(self.caller, arrays, wait=True), arrays)

    def invoke(self, caller: Caller, arrays: dict[str, Array], *, wait: bool) -> object:
        """Without `wait`, the kernel must work on the current stream."""
        device = self._device
        if wait:
            device.synchronize()
        try:
            result = caller(arrays, device)
            if wait:
                device.synchronize()
        except (Exception, SystemExit) as error:
            if isinstance(error, (BadCall, Unsupported, *device.memory_errors)):
                raise
            raise BadCall.raised(error, caller.mismatch(arrays)) from error
        return result

    def views(self) -> dict[str, Array]:
        """What the kernel is given."""
        problem = self.problem
        arrays = {name: buffer.argument(batched=problem.batched) for name, buffer in self.inputs.items()}
        for name, buffer in self.given.items():
            names = (problem.in_place.get(name), name if name in self.caller.takes else None)
            arrays |= dict.fromkeys(filter(None, names), buffer.argument(batched=problem.batched))
        return arrays

    def median_seconds(self, trial: Trial) -> float:
        """Of calls that follow one another on the same operands."""
        arrays, times = self._arguments(trial, Poison.LARGE), list[float]()
        while len(times) < _TIMED_CALLS[0] or (len(times) < _TIMED_CALLS[1] and sum(times) < _TIMED_S):
            times.append(self._device.seconds(lambda: self.caller(arrays, self._device)))
        return statistics.median(times)

    def wrong_outputs(self, bits: Mapping[str, Array], trial: Trial) -> list[str]:
        outputs = self.outputs.items()
        return [name for name, each in outputs if self.sweeper.any_wrong(bits[name], each.format, trial.answers(name))]

    def trespasses(self, trial: Trial) -> list[Trespass]:
        """Check the inputs and all guards. This uses up the operands, the outputs included."""
        kept = {name: buffer for name, buffer in self.inputs.items() if name not in self.problem.clobbered}
        changed = {name: self.sweeper.differs(buffer.bits, trial.data(name)) for name, buffer in kept.items()}
        buffers = self.inputs | self.given
        damaged = {name: buffer.damaged() for name, buffer in buffers.items()}
        if not self._any([*changed.values(), *damaged.values()]):
            return []
        return [Trespass(buffers[name].operand, None) for name, flags in changed.items() if self._any([flags])] + [
            Trespass(buffers[name].operand, buffers[name].damage())
            for name, flags in damaged.items()
            if self._any([flags])
        ]

    def _arguments(self, trial: Trial, poison: Poison) -> dict[str, Array]:
        problem = self.problem
        for name, buffer in self.inputs.items():
            buffer.poison(poison.bits(buffer.operand.format))
            self.sweeper.write(buffer.bits, trial.data(name))
        for name, output in self.outputs.items():
            if (ours := self.given.get(name)) is None:
                self._device.dirty_allocator(output.size, output.format, sentinel(output.format))
                continue
            ours.poison(output_guard(output.format))
            if source := problem.in_place.get(name):
                self.sweeper.write(ours.bits, trial.data(source))
            else:
                ours.fill(sentinel(output.format))
        return self.views()

    def _results(self, result: object, arrays: Mapping[str, Array]) -> dict[str, Array]:
        device, bits = self._device, {name: buffer.bits for name, buffer in self.given.items()}
        returned = [name for name in self.outputs if name not in bits]
        if not returned and device.describe(result) and not any(result is array for array in arrays.values()):
            # A kernel may leave an in-place operand alone, and return the result.
            returned = [name for name in list(self.outputs)[:1] if name not in self.caller.takes]
            self.returned_another = not returned
        if isinstance(result, tuple | list) and len(result) == len(self.outputs):  # Those that it was given, too.
            result = dict(zip(self.outputs, result, strict=True))
        for name, value in match_results(result, returned).items() if returned else ():
            bits[name] = returned_bits(value, device, self.outputs[name], batched=self.problem.batched)
        self.unguarded = returned or self.unguarded
        return bits

    def _any(self, groups: Iterable[list[Array]]) -> bool:
        return self.sweeper.judge.any([flag for flags in groups for flag in flags])

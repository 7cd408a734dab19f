"""The guarded operands of one problem, and one call of the kernel on them."""

import contextlib
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kernelproof.devices.base import Array
from kernelproof.devices.buffer import Buffer, Damage, buffer_bytes
from kernelproof.devices.sweep import Sweeper
from kernelproof.errors import Unsupported
from kernelproof.numerics.layout import Operand
from kernelproof.ops.base import Problem, Trial
from kernelproof.verify.calling import BadCall, Caller, match_results, returned_bits
from kernelproof.verify.guards import Poison, output_guard, poison_for, sentinel

if TYPE_CHECKING:
    from kernelproof.verify.screening import Screen

_WORKING_BYTES = 256 << 20  # Blocks and tables, at most.
_TIMED_CALLS, _TIMED_S = (3, 25), 0.2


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
    def __init__(self, problem: Problem, caller: Caller, sweeper: Sweeper, *, screened: bool = False) -> None:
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
        self.screen = self._new_screen() if screened else None
        self.upcoming: Trial | None = None
        self._was_screened = False  # The latest call.

    def call(self, trial: Trial, poison: Poison | None = None) -> dict[str, Array]:
        """Set up the operands, call the kernel, and return the bits of each output."""
        arrays = self._arguments(trial, poison)
        return self._results(self.invoke(self.caller, arrays, wait=True), arrays)

    def is_cleared(self, bits: Mapping[str, Array]) -> bool:
        """Whether screening finds nothing amiss after a call. Otherwise all is left as it is, for a closer look."""
        returned = {name: each for name, each in bits.items() if name not in self.given}
        # What a kernel returns in place of an operand that it leaves alone is not what the screen would judge.
        ours = all(bits[name] is buffer.bits for name, buffer in self.given.items())
        screen = self.screen if self._was_screened and ours else None
        return bool(screen and screen.compare(returned) and not screen.latest_failed())

    def invoke(self, caller: Caller, arrays: dict[str, Array], *, wait: bool) -> object:
        """Without `wait`, the kernel must work on the current stream."""
        device = self._device
        if wait:
            device.synchronize()
        try:
            result = caller(arrays, device)
            if wait and self.screen and self.upcoming:
                with contextlib.suppress(
                    Exception
                ):  # No fault of the kernel's. It comes again when that call is set up.
                    self.screen.look_ahead(self.upcoming)
            if wait:
                device.synchronize()
        except (Exception, SystemExit) as error:
            if isinstance(error, (BadCall, Unsupported, *device.memory_errors)):
                raise
            # After a fault on the GPU, the kernel's next library call fails with some error of its own.
            fault = device.fault()
            raise BadCall.raised(
                fault.with_traceback(error.__traceback__) if fault else error, caller.mismatch(arrays)
            ) from error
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
        arrays, times = self._arguments(trial, None), list[float]()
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

    def _new_screen(self) -> "Screen | None":
        from kernelproof.verify.screening import Screen, can_screen

        fits = can_screen(self.problem, self._device)
        return Screen(self.problem, self._device, self.inputs, self.given) if fits else None

    def _arguments(self, trial: Trial, poison: Poison | None) -> dict[str, Array]:
        self._was_screened = bool(self.screen and poison is None and self.screen.set_up(trial))
        if not self._was_screened:
            self._set_up(trial, poison or poison_for(trial))
        for name, output in self.outputs.items():
            if name not in self.given:
                self._device.dirty_allocator(output.size, output.format, sentinel(output.format))
        return self.views()

    def _set_up(self, trial: Trial, poison: Poison) -> None:
        for name, buffer in self.inputs.items():
            buffer.poison(poison.bits(buffer.operand.format))
            self.sweeper.write(buffer.bits, trial.data(name))
        for name, buffer in self.given.items():
            buffer.poison(output_guard(buffer.operand.format))
            if source := self.problem.in_place.get(name):
                self.sweeper.write(buffer.bits, trial.data(source))
            else:
                buffer.fill(sentinel(buffer.operand.format))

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

"""The quick way through a call: every operand and guard, but one launch before it, one after it, and one count."""

from collections.abc import Mapping

from kernelproof.devices.base import Array, Device
from kernelproof.devices.batched import Counters, Sweeps, TooLarge, works_on
from kernelproof.devices.buffer import Buffer
from kernelproof.devices.regions import Region
from kernelproof.numerics.formats import Specials
from kernelproof.ops.base import Problem, Trial
from kernelproof.verify.guards import output_guard, poison_for, sentinel

_POISON, _WRITE, _COMPARE = range(3)  # Padding lies among an operand's elements, so it is written before them.


def can_screen(problem: Problem, device: Device) -> bool:
    operands = (*problem.inputs, *problem.outputs)
    return (
        all(each.format.specials is not Specials.FNUZ for each in problem.outputs)
        # Tiles are counted in 32 bits.
        and all(max(each.shape) < 2**31 - 2**16 and each.shape[0] < 2**24 and each.size < 2**36 for each in operands)
        and works_on(device)
    )


class Screen:
    def __init__(
        self, problem: Problem, device: Device, inputs: Mapping[str, Buffer], given: Mapping[str, Buffer]
    ) -> None:
        self._problem, self._device, self._inputs, self._given = problem, device, inputs, given
        self._counters = Counters(device)
        self._counter: tuple[Array, int] = None, 0
        self._trial: Trial | None = None
        self._sweeps = Sweeps(device, 0)
        self._next: tuple[Trial, Sweeps] | None = None
        self._fits = True

    def look_ahead(self, trial: Trial) -> None:
        """Draw and solve a call, as the host can while the device works on the one before."""
        if self._fits and not (self._next and self._next[0] is trial):
            try:
                self._next = trial, self._prepare(trial)
            except TooLarge:
                self._next, self._fits = None, False

    def set_up(self, trial: Trial) -> bool:
        """False, with nothing done, if the call's tables do not fit in a launch."""
        if trial is not self._trial:
            self.look_ahead(trial)
            if self._next is None:
                return False
            (self._trial, self._sweeps), self._next = self._next, None
        for buffer in self._inputs.values():
            buffer.guard = poison_for(trial).bits(buffer.operand.format)
        for buffer in self._given.values():
            buffer.guard = output_guard(buffer.operand.format)
        self._counter = self._counters.new()
        for stage in (_POISON, _WRITE):
            self._sweeps.launch(stage, self._counter)
        return True

    def compare(self, returned: Mapping[str, Array]) -> bool:
        """Count what is amiss after a call, with the outputs that are not in our buffers. False as for `set_up`."""
        assert self._trial is not None
        self._sweeps.launch(_COMPARE, self._counter)
        if not all(bits.data_ptr() for bits in returned.values()):  # A subclass of Tensor may only wrap others.
            return False
        if returned:
            sweeps, formats = Sweeps(self._device, 1), {each.name: each.format for each in self._problem.outputs}
            try:
                for name, bits in returned.items():
                    sweeps.judge(0, Region.of(bits), formats[name], self._trial.answers(name))
            except TooLarge:
                return False
            sweeps.launch(0, self._counter)
        return True

    def latest_failed(self) -> bool:
        return self._counters.latest() != 0

    def failed(self) -> list[bool]:
        """For each call."""
        return [count != 0 for count in self._counters.all()]

    def _prepare(self, trial: Trial) -> Sweeps:
        problem, sweeps, poison = self._problem, Sweeps(self._device, 3), poison_for(trial)
        for name, buffer in self._inputs.items():
            _guard(sweeps, buffer, poison.bits(buffer.operand.format))
            check = None if name in problem.clobbered else _COMPARE
            sweeps.gather(_WRITE, buffer.region, trial.data(name), check=check)
        for name, buffer in self._given.items():
            fmt = buffer.operand.format
            _guard(sweeps, buffer, output_guard(fmt))
            if source := problem.in_place.get(name):
                sweeps.gather(_WRITE, buffer.region, trial.data(source))
            else:
                sweeps.fill(_WRITE, buffer.region, sentinel(fmt))
            sweeps.judge(_COMPARE, buffer.region, fmt, trial.answers(name))
        return sweeps


def _guard(sweeps: Sweeps, buffer: Buffer, bits: int) -> None:
    padded = buffer.is_padded
    for around in buffer.surrounding_regions:
        sweeps.fill(_POISON if padded else _WRITE, around, bits)
        sweeps.count_others(_COMPARE, around, bits)
    if padded:
        sweeps.count_others(_COMPARE, buffer.region.stored(), bits, subtract=True)

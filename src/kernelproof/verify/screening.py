"""The quick way through a check: every pass and guard, but one flag for each call, and one wait at the end."""

import numpy as np
from numpy.typing import NDArray

from kernelproof.devices.base import Array
from kernelproof.devices.batched import Sweeps
from kernelproof.numerics.formats import I32, Specials
from kernelproof.ops.base import Trial
from kernelproof.verify.calling import Caller
from kernelproof.verify.rig import Rig, output_guard, poison_for, sentinel

# Padding lies among an operand's elements, so it is written before them, and compared once they look the same.
_POISON, _WRITE, _COMPARE, _COVER, _COMPARE_PADDED = range(5)
_FLAGS = 1 << 12


def can_screen(rig: Rig) -> bool:
    formats = [operand.format for operand in rig.outputs.values()]
    operands = (*rig.problem.inputs, *rig.problem.outputs)
    return (
        rig.given.keys() == rig.outputs.keys()
        and all(fmt.specials is not Specials.FNUZ for fmt in formats)
        # Tiles are counted in 32 bits.
        and all(max(each.shape) < 2**31 and each.shape[0] < 2**24 and each.size < 2**36 for each in operands)
    )


class Screen:
    def __init__(self, rig: Rig) -> None:
        self._rig, self._device = rig, rig.sweeper.device
        self._flags = [self._new_flags()]
        self._calls = 0
        self._prepared: tuple[Trial, Sweeps] | None = None
        self._arguments = rig.views()

    def call(self, caller: Caller, trial: Trial, *, wait: bool) -> int:
        """Returns the number of this call. With `wait`, a fault on the GPU shows in the call that made it."""
        if self._prepared is None or self._prepared[0] is not trial:
            self._prepared = trial, self._sweeps(trial)
        sweeps, (page, slot) = self._prepared[1], divmod(self._calls, _FLAGS)
        self._flags += [self._new_flags()] if page == len(self._flags) else []
        self._calls += 1
        for stage in (_POISON, _WRITE):
            sweeps.launch(stage, self._flags[page], slot)
        self._rig.invoke(caller, self._arguments, wait=wait)
        for stage in (_COMPARE, _COVER, _COMPARE_PADDED):
            sweeps.launch(stage, self._flags[page], slot)
        return self._calls - 1

    def failed(self) -> NDArray[np.bool_]:
        """For each call."""
        return np.concatenate([self._device.download(page) for page in self._flags]).astype(np.bool_)

    def _new_flags(self) -> Array:
        return self._device.allocate(_FLAGS, I32).zero_()

    def _sweeps(self, trial: Trial) -> Sweeps:
        rig, sweeps, poison = self._rig, Sweeps(self._device, 5), poison_for(trial)
        for name, buffer in (*rig.inputs.items(), *rig.given.items()):
            fmt, padded, region = buffer.operand.format, buffer.operand.has_padding, buffer.region
            is_input = rig.inputs.get(name) is buffer
            guard = poison.bits(fmt) if is_input else output_guard(fmt)
            for around in buffer.surrounding_regions:
                sweeps.fill(_POISON if padded else _WRITE, around, guard)
                sweeps.fill(_COMPARE_PADDED if padded else _COMPARE, around, guard, compare=True)
            if padded:
                sweeps.fill(_COVER, region, guard)
            if is_input:
                patches = list(trial.data(name))
                sweeps.gather(_WRITE, region, patches)
                sweeps.gather(_COMPARE, region, patches, compare=True)
                continue
            if source := rig.problem.in_place.get(name):
                sweeps.gather(_WRITE, region, trial.data(source))
            else:
                sweeps.fill(_WRITE, region, sentinel(fmt))
            sweeps.judge(_COMPARE, region, fmt, trial.answers(name))
        return sweeps

"""The guarded operands of one problem, and the three steps of a call on them: fill, launch and search."""

import enum
import statistics
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager

import numpy as np

from kernelproof.devices.buffer import Buffer, buffer_bytes
from kernelproof.devices.fenced import Edge
from kernelproof.devices.numpy_arrays import HOST
from kernelproof.devices.stress import Stress
from kernelproof.devices.tasks import Executor, FindDifferent, FindOutside, Search, Write
from kernelproof.errors import SetupError, Unsupported
from kernelproof.numerics.arrays import Array, Arrays
from kernelproof.numerics.spread import JointAnswer
from kernelproof.ops.base import Problem
from kernelproof.ops.calling import BadResult, Caller, match_results, returned_bits
from kernelproof.ops.sample import Sample
from kernelproof.ops.variant import Variant
from kernelproof.verify.engine import Engine
from kernelproof.verify.exceptions import failure_of_bad_result, failure_of_exception
from kernelproof.verify.failure import CallFailed
from kernelproof.verify.guards import Poison, output_guard, poison_for, sentinel
from kernelproof.verify.stress_plan import MOST_PATIENCE_S

_WORKING_BYTES = 256 << 20  # Blocks and tables, at most.
_FEWEST_TIMED_CALLS, _MOST_TIMED_CALLS, _TIMED_S = 3, 25, 0.2

Outputs = dict[str, Array]  # The bits of each, as a batch of matrices.


class Found(enum.IntEnum):
    """What a search can find. Its label is one of these with the operand's name."""

    WRONG_VALUE = enum.auto()
    WRONG_TOGETHER = enum.auto()
    CHANGED_INPUT = enum.auto()
    DAMAGED_GUARD = enum.auto()
    ZERO_EXCLUDED = enum.auto()  # No fault: it shows that the output's check could have failed.


def bytes_needed(problem: Problem) -> int:
    """The memory that a check takes. Whoever allocates an output, it is there once."""
    operands = sum([buffer_bytes(spec) for spec in (*problem.inputs, *problem.outputs)])
    return operands + min(operands, _WORKING_BYTES)


class Operands:
    """A buffer for each input, and for each output that the kernel is given.

    Attributes:
        unguarded: The outputs that the kernel returned in memory of its own.
        returned_another: The kernel was given `out`, and returned other memory.
    """

    def __init__(self, problem: Problem, caller: Caller, engine: Engine) -> None:
        self.problem, self.caller, self.engine, self.stressor = problem, caller, engine, engine.new_stressor()
        device, ours = engine.device, (*caller.takes, *problem.in_place)
        self.inputs = {spec.name: Buffer(device, spec) for spec in problem.inputs}
        self.given = {spec.name: Buffer(device, spec) for spec in problem.outputs if spec.name in ours}
        self.guard_bits: dict[str, int] = {}  # What lies around each buffer in the latest call.
        self.unguarded: list[str] = []
        self.returned_another = False

    def call(self, stress: Stress, patience_s: float = MOST_PATIENCE_S) -> AbstractContextManager[None]:
        """The context for the three steps of one call. On a GPU, they are queued on the stream that the kernel gets."""
        if self.problem.stream == "default":
            stress |= Stress.DEFAULT_STREAM
        return self.stressor.call(stress, patience_s)

    def fill(self, sample: Sample, poison: Poison | None = None) -> None:
        """Write the inputs and the guards, and mark the outputs as unwritten."""
        device = self.engine.device
        self.engine.executor.write(self._writes(sample, poison or poison_for(sample.call)))
        device.mark_changed([buffer.typed for buffer in (*self.inputs.values(), *self.given.values())])
        self.stressor.dirty_scratch()
        for spec in self.problem.outputs:
            if spec.name not in self.given:
                self.stressor.dirty_output(spec.size, spec.format, sentinel(spec.format))

    def launch(self, variant: Variant) -> Outputs:
        """Call the kernel. Raises CallFailed if there are no outputs to judge, and Unsupported if the kernel does."""
        device, arrays = self.engine.device, self._arguments()
        self.stressor.before_launch()
        try:
            # The check itself has put NaN and Inf into the inputs, so NumPy's warnings about them are no fault.
            with variant.around(), np.errstate(all="ignore"):
                result = self.caller(variant.kernel, arrays, device)
            if not any(spec.size for spec in self.problem.outputs):  # No value would show that a launch has failed.
                device.raise_launch_error()
            self.stressor.after_launch()
            return self._outputs(result, arrays)
        except BadResult as error:
            raise CallFailed(failure_of_bad_result(error)) from None
        except (Exception, SystemExit) as error:
            if isinstance(error, (Unsupported, SetupError, *device.memory_errors)):  # None is the kernel's fault.
                raise
            raise CallFailed(
                failure_of_exception(error, self.stressor.fault(), self.caller.signature_advice(arrays))
            ) from None

    def search(
        self, sample: Sample, outputs: Outputs, *, unproven: Collection[str] = (), executor: Executor | None = None
    ) -> Callable[[], set[Hashable]]:
        """Start to compare every output, input and guard. The result waits, and gives a set of `Found` with names.

        For the outputs in `unproven`, it also looks for an answer that excludes zero.
        """
        if self.engine.xp is HOST:  # It copies in several threads, whose current stream is not ours.
            self.stressor.drain()
        if sample.follow_outputs is not None:
            with sample.xp.solving():
                sample.follow_outputs(sample, lambda name: self._unfolded(name, outputs[name], sample.xp))
        found = (executor or self.engine.executor).search(self._searches(sample, outputs, unproven))

        def wait() -> set[Hashable]:
            self.stressor.finish()
            labels = found()
            if (fault := self.caller.later_fault()) and labels <= {(Found.ZERO_EXCLUDED, name) for name in unproven}:
                raise CallFailed(failure_of_bad_result(fault))
            return labels

        return wait

    def spoil_inputs(self) -> None:
        """Overwrite the inputs, but for wide integers, which may be indexes."""
        self.engine.executor.write(
            Write(buffer.bits, Poison.LARGE.bits(buffer.spec.format))
            for buffer in self.inputs.values()
            if not buffer.spec.format.is_integer or buffer.spec.format.itemsize == 1
        )

    def renew_arguments(self) -> None:
        """Give the next call new array objects, for the same memory."""
        for buffer in (*self.inputs.values(), *self.given.values()):
            buffer.forget_argument()

    def move(self, names: Collection[str], fence: Edge) -> None:
        """Put some operands where `fence` says, and all others between guard bands."""
        for buffers in (self.inputs, self.given):
            for name in list(buffers):
                if name in names or buffers[name].fence is not None:
                    spec = buffers.pop(name).spec  # Its memory is free before the new buffer needs any.
                    buffers[name] = Buffer(self.engine.device, spec, fence if name in names else None)

    def selected(self, joint: JointAnswer, bits: Array) -> Array:
        """The values of an output that are judged together, in the arrays of their answer."""
        device = self.engine.device
        selected = joint.select(bits, device.upload)
        return device.download(selected) if joint.xp is HOST else selected

    def median_seconds(self, sample: Sample, variant: Variant) -> float:
        """Time calls that follow one another on the same operands."""
        self.fill(sample)
        device, arrays, times = self.engine.device, self._arguments(), list[float]()

        def call() -> None:
            with variant.around(), np.errstate(all="ignore"):
                self.caller(variant.kernel, arrays, device)

        while len(times) < _FEWEST_TIMED_CALLS or (len(times) < _MOST_TIMED_CALLS and sum(times) < _TIMED_S):
            times.append(device.seconds(call))
        return statistics.median(times)

    def _unfolded(self, name: str, bits: Array, xp: Arrays) -> Array:
        spec = self.problem.operands[name]
        order, bits = spec.fold_order, self.engine.device.download(bits) if xp is HOST else bits
        in_fold_order = bits.reshape([spec.shape[axis] for axis in order])
        return xp.permute(in_fold_order, [order.index(axis) for axis in range(len(order))])

    def _writes(self, sample: Sample, poison: Poison) -> Iterator[Write]:
        in_place = self.problem.in_place
        for name, buffer in (*self.inputs.items(), *self.given.items()):
            fmt, is_input = buffer.spec.format, name in self.inputs
            guard = self.guard_bits[name] = poison.bits(fmt) if is_input else output_guard(fmt)
            for around in buffer.surroundings:
                yield Write(around, guard)
            if is_input or name in in_place:
                for view in buffer.stored_parts(sample.inputs.get(in_place.get(name, name), ())):
                    yield Write(buffer.bits, view)
            else:
                yield Write(buffer.bits, sentinel(fmt))

    def _searches(self, sample: Sample, outputs: Outputs, unproven: Collection[str]) -> Iterator[Search]:
        for name, bits in outputs.items():
            if (joint := sample.joint_answers.get(name)) is not None:
                yield FindDifferent((Found.WRONG_TOGETHER, name), joint.flag(self.selected(joint, bits)), 0)
            for answer in sample.answers.get(name, ()):
                yield FindOutside((Found.WRONG_VALUE, name), bits, answer)
                if name in unproven:
                    yield FindDifferent((Found.ZERO_EXCLUDED, name), answer.content.excludes_zero[None], 0)
        clobbered = self.problem.clobbered
        for name, buffer in self.inputs.items():
            for view in () if name in clobbered else buffer.stored_parts(sample.inputs.get(name, ())):
                yield FindDifferent((Found.CHANGED_INPUT, name), buffer.bits, view)
        for name, buffer in (*self.inputs.items(), *self.given.items()):
            for around in buffer.surroundings:
                yield FindDifferent((Found.DAMAGED_GUARD, name), around, self.guard_bits[name])

    def _arguments(self) -> dict[str, Array]:
        """The arrays that the kernel is given. An output in place is one array under two names."""
        arrays = {name: buffer.argument() for name, buffer in self.inputs.items()}
        for name, buffer in self.given.items():
            array = buffer.argument()
            if name in self.problem.in_place:
                arrays[self.problem.in_place[name]] = array
            if name in self.caller.takes:
                arrays[name] = array
        return arrays

    def _outputs(self, result: object, arrays: Mapping[str, Array]) -> Outputs:
        device, names = self.engine.device, [spec.name for spec in self.problem.outputs]
        returned = [name for name in names if name not in self.given]
        if not returned and not any(result is array for array in arrays.values()) and device.describe(result):
            # A kernel may leave an in-place operand alone, and return the result.
            self.returned_another = names[0] in self.caller.takes
            returned = [] if self.returned_another else names[:1]
        bits = {name: buffer.bits for name, buffer in self.given.items()}
        if returned:
            if isinstance(result, tuple | list) and len(result) == len(names):  # Those that it was given, too.
                result = dict(zip(names, result, strict=True))
            for name, value in match_results(result, returned).items():
                bits[name] = returned_bits(value, device, self.problem.operands[name])
            self.unguarded = returned
        return bits

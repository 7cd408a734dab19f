"""Look into a call in which a search has found something: solve it again on the host, and find the likely cause."""

import numpy as np

from kernelproof.devices.numpy_arrays import HOST
from kernelproof.devices.tasks import FindOutside
from kernelproof.ops import table_cache
from kernelproof.ops.evidence import Cause
from kernelproof.ops.sample import Sample
from kernelproof.verify import trust
from kernelproof.verify.causes import (
    NEVER_WRITTEN,
    ON_THE_WAY,
    STALE,
    causes_of_all_values,
    causes_of_trend,
    likely_causes,
    make_reader,
)
from kernelproof.verify.failure import Failure, FailureKind, IllegalWrite, JointError
from kernelproof.verify.mismatches import Mismatches, find_mismatches
from kernelproof.verify.operands import Found, Operands, Outputs

_FEWEST_FOR_STALE = 8  # Fewer values, and zeros and NaN, may equal those of the call before by chance.
_IGNORES_OUT = Cause.named(
    "never written", ": the kernel takes `out` but returns another array; write into `out`, or drop the argument"
)
_LATE_WRITE = Failure(
    FailureKind.LATE_WRITE,
    "the output changed after the kernel had returned",
    (Cause.named("a missing wait", ": another thread or stream was still writing"),),
)


def examine(operands: Operands, sample: Sample, previous: Sample | None, outputs: Outputs) -> Failure | None:
    """The failure of the call that has just been made; None if the host finds nothing wrong with it."""
    problem, eager, on_host = operands.problem, operands.engine.eager, sample.on(HOST)
    if on_host is not sample and not trust.have_same_inputs(sample, on_host):
        return _overwritten_tables(operands, sample, on_host)
    found = operands.search(on_host, outputs, executor=eager)()
    if not found:
        # Unless the first search finds the same again, it was not the answers that differed, but the memory.
        return None if operands.search(sample, outputs)() else _LATE_WRITE
    wrong = [spec for spec in problem.outputs if (Found.WRONG_VALUE, spec.name) in found]
    mismatches = (
        find_mismatches(eager, outputs[wrong[0].name], wrong[0], on_host.answers[wrong[0].name]) if wrong else None
    )
    causes = _causes_from_values(operands, outputs, mismatches, on_host, previous) if mismatches else ()

    # From here on, the operands are used up.
    writes = [
        IllegalWrite(buffer.spec, None)
        for name, buffer in operands.inputs.items()
        if (Found.CHANGED_INPUT, name) in found
    ]
    for name, buffer in (operands.inputs | operands.given).items():
        if (Found.DAMAGED_GUARD, name) in found:
            writes.append(IllegalWrite(buffer.spec, buffer.damage(operands.guard_bits[name])))
    if mismatches is None:
        if not writes:
            return _wrong_together(operands, on_host, outputs) or _LATE_WRITE
        advice = operands.caller.advice_for_changed_input if writes[0].damage is None else ""
        return Failure(
            FailureKind.ILLEGAL_WRITE, causes=(Cause.named(advice),) if advice else (), illegal_writes=tuple(writes)
        )
    also_wrong = tuple(spec.name for spec in wrong[1:])
    return Failure(
        FailureKind.WRONG_VALUES, "", causes, mismatches=mismatches, also_wrong=also_wrong, illegal_writes=tuple(writes)
    )


def _wrong_together(operands: Operands, on_host: Sample, outputs: Outputs) -> Failure | None:
    trends = {
        name: joint.trend(operands.selected(joint, outputs[name])) for name, joint in on_host.joint_answers.items()
    }
    wrong = [spec for spec in operands.problem.outputs if spec.name in trends and trends[spec.name].severity > 1]
    if not wrong:
        return None
    first, *others = wrong
    return Failure(
        FailureKind.WRONG_TOGETHER,
        causes=causes_of_trend(trends[first.name], first.format),
        joint_error=JointError(first, trends[first.name]),
        also_wrong=tuple(spec.name for spec in others),
    )


def _overwritten_tables(operands: Operands, sample: Sample, on_host: Sample) -> Failure:
    """The device's tables are not the host's. If it draws the host's a second time, something has written into them."""
    table_cache.clear()
    if not trust.have_same_inputs(sample.again(), on_host):
        raise trust.distrust(operands.engine, f"the inputs of {sample.problem}")
    return Failure(FailureKind.ILLEGAL_WRITE, "the kernel wrote far out of bounds, into the tables of the check itself")


def _is_stale(operands: Operands, outputs: Outputs, found: Mismatches, previous: Sample) -> bool:
    """Whether the wrong output is the right one for the call before, and not merely within that call's wide bounds."""
    name = found.output.name
    if np.count_nonzero(np.nan_to_num(found.examples.got, posinf=0, neginf=0)) < _FEWEST_FOR_STALE:
        return False
    answers = previous.answers.get(name, ())
    if operands.engine.executor.search(FindOutside(name, outputs[name], answer) for answer in answers)():
        return False
    return any(previous.xp.to_numpy(answer.content.excludes_zero).any() for answer in answers)


def _causes_from_values(
    operands: Operands, outputs: Outputs, found: Mismatches, on_host: Sample, previous: Sample | None
) -> tuple[Cause, ...]:
    problem, name = operands.problem, found.output.name
    if previous is not None and _is_stale(operands, outputs, found, previous):
        return (STALE,)
    if on_host.call.is_extreme:  # These calls come last, so data like theirs has passed at a moderate size.
        return (ON_THE_WAY,)
    inputs = operands.inputs
    bits = {name: buffer.bits for name, buffer in inputs.items()} | outputs
    bits |= {source: bits[output] for output, source in problem.in_place.items()}
    read = make_reader(
        operands.engine.device,
        problem,
        bits,
        lambda name, strides: inputs[name].misread(strides) if name in inputs else None,
    )
    causes = likely_causes(on_host.problem, found, read, on_host)
    if not causes and (joint := on_host.joint_answers.get(name)) is not None:
        return causes_of_all_values(joint.trend(operands.selected(joint, outputs[name])), found)
    if operands.returned_another and found.count == found.output.size and causes == (NEVER_WRITTEN,):
        return (_IGNORES_OUT,)
    return causes

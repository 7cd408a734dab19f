"""Make one call, and look into it if it fails."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from kernelproof.devices.base import Array
from kernelproof.ops.base import Pass, Trial
from kernelproof.results.outcome import Outcome
from kernelproof.verify import diagnosis, places
from kernelproof.verify.guards import Poison
from kernelproof.verify.rig import Rig
from kernelproof.verify.survey import Survey, count_wrong, survey
from kernelproof.verify.verdict import Verdict

_REPLAYS = 2  # Of a failing call, to learn whether it fails the same way each time.
_MOST_REPEATS = 20  # That a verdict lists.
_STALE = "stale: the output is the right one for the call before, so something is cached or not reset"
_INTERMITTENT = "intermittent"
_FEWEST_FOR_STALE = 8  # Fewer values, and zeros and NaN, may equal those of the call before by chance.


def with_rate(failure: Verdict, failed: Sequence[bool]) -> Verdict:
    """`failed` is for each repeat."""
    failures, runs = sum(failed), len(failed)
    numbers = [str(number) for number, each in enumerate(failed, 1) if each]
    which = (("repeats", ", ".join(numbers[:_MOST_REPEATS]) + ", ..." * (failures > _MOST_REPEATS)),) * (
        failures < runs
    )
    rate = f"{failures} of {runs} runs"
    cause = failure.cause
    if failures < runs and cause != _STALE and _INTERMITTENT not in (cause or ""):
        cause = "; ".join(filter(None, (f"{_INTERMITTENT}, or dependent on the data", cause)))
    return dataclasses.replace(
        failure,
        reason=f"{failure.reason}; it fails in {rate} ({failures / runs:.0%})",
        cause=cause,
        _details=(*failure._details, *which),
    )


def first_failure(rig: Rig, trial: Trial, previous: Trial | None) -> Verdict | None:
    """One call of the kernel, and its diagnosis if anything is amiss."""
    problem = rig.problem
    bits = rig.call(trial)
    if rig.is_cleared(bits):
        return None
    wrong = rig.wrong_outputs(bits, trial)
    found = survey(rig.sweeper, bits[wrong[0]], rig.outputs[wrong[0]], trial.answers(wrong[0])) if wrong else None
    cause = _cause_from_values(rig, bits, found, trial, previous) if found else None
    del bits
    trespasses = rig.trespasses(trial)
    guards = [("guards", diagnosis.trespass_text(each)) for each in trespasses]
    if found:
        cause = _cause_from_replays(rig, trial, found, cause)
        others = [("also", f"wrong values in {', '.join(wrong[1:])}")] * (len(wrong) > 1)
        details = (*places.describe(found, batched=problem.batched), *others, *guards)
        reason = f"{diagnosis.how_many(found)} in the {trial.kind} pass" + (f" ({trial.theme})" if trial.theme else "")
        failure = Verdict(str(problem), Outcome.FAILED, reason, cause, found.count, _details=details)
        return dataclasses.replace(
            failure, _call=(trial.kind, trial.theme), _output=wrong[0], _picture=places.picture(found)
        )
    if not trespasses:
        return None
    is_in_place = problem.is_defined and trespasses[0].damage is None
    hint = "if it is meant to, name that in the definition's mutates= or clobbers=" if is_in_place else None
    return Verdict(str(problem), Outcome.FAILED, guards[0][1], hint, _details=(("guards", ""), *guards[1:]))


def _cause_from_values(
    rig: Rig, bits: Mapping[str, Array], found: Survey, trial: Trial, previous: Trial | None
) -> str | None:
    problem, output = rig.problem, found.output
    telling = np.count_nonzero(np.nan_to_num(found.sample.got, posinf=0, neginf=0))
    if previous and telling >= _FEWEST_FOR_STALE and output.name not in rig.wrong_outputs(bits, previous):
        return _STALE
    buffers = rig.inputs
    arrays = {name: (buffer.operand, buffer.bits) for name, buffer in buffers.items()}
    arrays |= {name: (operand, bits[name]) for name, operand in rig.outputs.items()}
    arrays |= {source: arrays[name] for name, source in problem.in_place.items()}
    read = diagnosis.make_reader(
        rig.sweeper.device, arrays, lambda name, strides: buffers[name].misread(strides) if name in buffers else None
    )
    cause = diagnosis.likely_cause(problem, found, read, trial)
    if rig.returned_another and found.count == output.size and cause == diagnosis.NEVER_WRITTEN:
        return "never written: the kernel takes `out` but returns another array; write into `out`, or drop the argument"
    return cause


def _cause_from_replays(rig: Rig, trial: Trial, first: Survey, cause: str | None) -> str | None:
    """Call again on the same data: a race gives something else, and so does a read of the padding once that is zero."""

    def wrong(poison: Poison | None = None) -> int:
        name = first.output.name
        return count_wrong(rig.sweeper, rig.call(trial, poison)[name], first.output, trial.answers(name))

    if cause == _STALE:
        return cause
    counts = [first.count, *(wrong() for _ in range(_REPLAYS))]
    # Sums in a varying order move a few values across their bounds, which is no race.
    if min(counts) < max(counts) * (1 if trial.kind is Pass.EXACT else 0.5):
        seen = ", ".join(f"{each:,}" for each in counts)
        return "; ".join(
            filter(None, (f"{_INTERMITTENT}, as a race is: calls on the same data gave {seen} wrong values", cause))
        )
    if not wrong(Poison.ZERO) and wrong():
        return "memory around an input is read: the output is right once the padding and the guard bands hold zeros"
    return cause

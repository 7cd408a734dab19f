"""Take a kernel through the calls of one problem, and look into the first that fails."""

import dataclasses
import itertools

import numpy as np

from kernelproof.devices.base import Array
from kernelproof.ops.base import Pass, Sampling, Trial
from kernelproof.results.outcome import Outcome
from kernelproof.verify import diagnosis, places
from kernelproof.verify.rig import Poison, Rig
from kernelproof.verify.survey import Survey, survey
from kernelproof.verify.verdict import Verdict

_REPLAYS = 2  # Of a failing call, to learn whether it fails the same way each time.
_STALE = "stale: the output is the right one for the call before, so something is cached or not reset"
_INTERMITTENT = "intermittent"
_FEWEST_FOR_STALE = 8  # Fewer values may equal those of the call before by chance.


def run_passes(rig: Rig, sampling: Sampling) -> Verdict:
    problem = rig.problem
    previous, calls, can_fail = None, 0, problem.is_zero
    for _, group in itertools.groupby(problem.trials(sampling), lambda trial: trial.kind):
        failure, failures, runs = None, 0, 0
        for trial in group:
            runs += 1
            if failure is None:
                failure = _first_failure(rig, trial, previous)
                failures += failure is not None
            elif trial.kind is Pass.EXACT:
                failures += rig.is_wrong(rig.call(trial), trial) or bool(rig.trespasses(trial))
            can_fail = can_fail or _rejects_blanks(trial)
            previous = trial
        calls += runs
        if failure is not None:
            return _with_rate(failure, failures, runs) if trial.kind is Pass.EXACT and runs > 1 else failure
    if not can_fail:
        reason = "inconclusive: zeros or a negated result would pass; give an alpha that keeps the results in range"
        return Verdict(str(problem), Outcome.FAILED, reason)
    note = None if rig.guarded else "the kernel takes no `out`, so the output had no guards and no set layout"
    reason = (
        f"all {problem.output.size:,} values are right in each of {calls} calls: exact, accuracy and special values"
    )
    return Verdict(str(problem), Outcome.PASSED, reason, note=note)


def _rejects_blanks(trial: Trial) -> bool:
    """Whether some finite answer excludes zero, and with it its own negation."""
    tables = (answer.content for answer in trial.answers())
    return trial.kind is not Pass.SPECIAL and any(
        (np.isfinite(t.low) & np.isfinite(t.high) & ((t.low > 0) | (t.high < 0))).any() for t in tables
    )


def _with_rate(failure: Verdict, failures: int, runs: int) -> Verdict:
    rate = f"{failures} of {runs} runs"
    cause = failure.cause
    if failures < runs and cause != _STALE and _INTERMITTENT not in (cause or ""):
        cause = "; ".join(filter(None, (f"{_INTERMITTENT}, or dependent on the data", cause)))
    return dataclasses.replace(
        failure, reason=f"{failure.reason}; it fails in {rate} ({failures / runs:.0%})", cause=cause
    )


def _first_failure(rig: Rig, trial: Trial, previous: Trial | None) -> Verdict | None:
    """One call of the kernel, and its diagnosis if anything is amiss."""
    problem = rig.problem
    bits = rig.call(trial)
    found = survey(rig.sweeper, bits, problem.output, trial.answers()) if rig.is_wrong(bits, trial) else None
    cause = _cause_from_values(rig, bits, found, trial, previous) if found else None
    del bits
    operands = {operand.name: operand for operand in (*problem.inputs, problem.output)}
    trespasses = [diagnosis.trespass_text(each, operands[each.operand]) for each in rig.trespasses(trial)]
    guards = [("guards", text) for text in trespasses]
    if found:
        cause = _cause_from_replays(rig, trial, found.count, cause)
        details = (*places.describe(found, batched=problem.batched), *guards)
        reason = f"{diagnosis.how_many(found)} in the {trial.kind} pass"
        return Verdict(str(problem), Outcome.FAILED, reason, cause, found.count, _details=details)
    return Verdict(str(problem), Outcome.FAILED, trespasses[0], _details=tuple(guards[1:])) if trespasses else None


def _cause_from_values(rig: Rig, bits: Array, found: Survey, trial: Trial, previous: Trial | None) -> str | None:
    problem = rig.problem
    if previous and found.count >= _FEWEST_FOR_STALE and not rig.is_wrong(bits, previous):
        return _STALE
    buffers = rig.inputs
    arrays = {name: (buffer.operand, buffer.bits) for name, buffer in buffers.items()} | {"out": (problem.output, bits)}
    if problem.in_place:
        arrays[problem.in_place] = arrays["out"]
    read = diagnosis.make_reader(
        rig.sweeper.device, arrays, lambda name, strides: buffers[name].misread(strides) if name in buffers else None
    )
    cause = diagnosis.likely_cause(problem, found, read, trial)
    if rig.returned_another and found.count == problem.output.size and cause == diagnosis.NEVER_WRITTEN:
        return "never written: the kernel takes `out` but returns another array; write into `out`, or drop the argument"
    return cause


def _cause_from_replays(rig: Rig, trial: Trial, count: int, cause: str | None) -> str | None:
    """Call again on the same data: a race gives something else, and so does a read of the padding once that is zero."""

    def wrong(poison: Poison | None = None) -> int:
        found = survey(rig.sweeper, rig.call(trial, poison), rig.problem.output, trial.answers())
        return found.count if found else 0

    if cause == _STALE:
        return cause
    counts = [count, *(wrong() for _ in range(_REPLAYS))]
    # Sums in a varying order move a few values across their bounds, which is no race.
    if min(counts) < max(counts) * (1 if trial.kind is Pass.EXACT else 0.5):
        seen = ", ".join(f"{each:,}" for each in counts)
        return "; ".join(
            filter(None, (f"{_INTERMITTENT}, as a race is: calls on the same data gave {seen} wrong values", cause))
        )
    if not wrong(Poison.ZERO) and wrong():
        return "memory around an input is read: the output is right once the padding and the guard bands hold zeros"
    return cause

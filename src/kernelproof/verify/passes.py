"""Take a kernel through the calls of one problem, and each of its variants too."""

import dataclasses
from collections.abc import Iterator, Mapping

from kernelproof.backends.base import Varied
from kernelproof.errors import Unsupported, unknown
from kernelproof.ops.base import Pass, Sampling, Trial
from kernelproof.results.outcome import Outcome
from kernelproof.verify.calling import BadCall, Caller
from kernelproof.verify.failures import first_failure, with_rate
from kernelproof.verify.rig import Rig
from kernelproof.verify.verdict import Verdict

_WAY_OUT = "give scalars that keep the results in range, or declare less"
_MOST_RIGHT = 4  # Variants that a verdict lists.


@dataclasses.dataclass
class _Course:
    """One variant's way through the calls."""

    caller: Caller
    failure: Verdict | None = None
    refusal: str = ""  # Not the exception, whose frames would keep the operands alive.
    exact_runs: int = 0
    exact_failures: int = 0
    raised: bool = False
    good_calls: int = 0

    def take(self, rig: Rig, trial: Trial, previous: Trial | None) -> None:
        rig.caller = self.caller
        try:
            if self.failure is None:
                failed = (failure := first_failure(rig, trial, previous)) is not None
                self.failure, self.good_calls = failure, self.good_calls + (not failed)
            else:
                failed = bool(rig.wrong_outputs(rig.call(trial), trial) or rig.trespasses(trial))
        except Unsupported as error:
            self.refusal = str(error) or "the kernel does not support this problem"
        except BadCall as error:
            outcome = Outcome.CRASHED if isinstance(error.__cause__, SystemExit) else Outcome.FAILED
            self.failure = Verdict(
                str(rig.problem), outcome, str(error), error.hint, _details=(("trace", error.trace),)
            )
            self.raised = True
        else:
            self.exact_runs += trial.kind is Pass.EXACT
            self.exact_failures += trial.kind is Pass.EXACT and failed

    def goes_on(self, trial: Trial) -> bool:
        """After a failure, only to learn its rate."""
        return not (self.refusal or self.raised) and (self.failure is None or trial.kind is Pass.EXACT)

    def verdict(self) -> Verdict | None:
        if self.failure is None:
            return None
        failure = dataclasses.replace(self.failure, _number=self.good_calls)
        rated = self.exact_failures and self.exact_runs > 1 and not self.raised
        return with_rate(failure, self.exact_failures, self.exact_runs) if rated else failure


def run_passes(rig: Rig, sampling: Sampling, varied: Varied | None, only: str, *, timed: bool = False) -> Verdict:
    """Every variant gets the same calls. With `timed`, the verdict has the time of the fastest."""
    problem = rig.problem
    courses = {"": _Course(rig.caller)}
    previous, calls, times = None, 0, []
    untested = {name for name in rig.outputs if not problem.may_be_zero(name)}
    for trial in problem.trials(sampling):
        if not any(course.goes_on(trial) for course in courses.values()):
            break
        for course in _due(courses, trial, varied if previous is None else None, only):
            course.take(rig, trial, previous)
            if course.raised and not rig.sweeper.device.is_usable():
                return _combined({varied.variants()[0]: course} if varied and "" in courses else courses)
            if timed and trial.kind is Pass.ACCURACY and course.goes_on(trial):
                times.append(rig.median_seconds(trial))
        if trial.kind is not Pass.SPECIAL:
            untested -= {name for name in untested if any(each.content.rejects_blanks for each in trial.answers(name))}
        previous, calls = trial, calls + 1
    if any(course.failure is not None for course in courses.values()):
        return _combined(courses)
    if not (checked := [name for name, course in courses.items() if not course.refusal]):
        raise Unsupported(next(iter(courses.values())).refusal)
    if untested:
        reason = f"inconclusive: zeros or a negated {min(untested)} would pass; {_WAY_OUT}"
        return Verdict(str(problem), Outcome.FAILED, reason.replace("negated out", "negated result"))
    size = sum(output.size for output in problem.outputs)
    reason = f"all {size:,} values are right in each of {calls} calls: exact, accuracy and special values"
    note = None
    if rig.unguarded:
        note = f"the kernel takes no `{rig.unguarded[0]}`, so the output had no guards and no set layout"
    details = (("variant", "\n".join(_listed("right", checked))),) * (checked != [""])
    fastest = round(1e6 * min(times), 1) if times else None
    return Verdict(str(problem), Outcome.PASSED, reason, note=note, _details=details, _kernel_us=fastest)


def _due(courses: dict[str, _Course], trial: Trial, varied: Varied | None, only: str) -> Iterator[_Course]:
    """A kernel knows its variants only once it has been called."""
    if varied or (only and "" in courses):
        yield (first := courses[""])
        name, others = varied.variants() if varied else ("", {})
        found = {name: first} | {key: _Course(first.caller.calling(kernel)) for key, kernel in others.items()}
        if only and only not in found and not first.raised:
            raise Unsupported(str(unknown("variant", only, filter(None, found))) if others else "it has no variants")
        courses.clear()
        courses |= {only: found[only]} if only in found else found
        yield from (course for course in courses.values() if course is not first)
    else:
        yield from (course for course in courses.values() if course.goes_on(trial))


def _combined(courses: Mapping[str, _Course]) -> Verdict:
    failures = {name: verdict for name, course in courses.items() if (verdict := course.verdict()) is not None}
    name, verdict = max(failures.items(), key=lambda pair: bool(pair[1].cause))
    if not name:
        return verdict
    right = [key for key, course in courses.items() if key not in failures and not course.refusal]
    lines = [*_listed("wrong", list(failures)), *_listed("right", right)]
    reason = f"with {name}{f' and {len(failures) - 1} more' if len(failures) > 1 else ''}, {verdict.reason}"
    return dataclasses.replace(
        verdict, reason=reason, _details=(*verdict._details, ("variant", "\n".join(lines))), _variant=name
    )


def _listed(label: str, names: list[str]) -> list[str]:
    """Every wrong one is named."""
    shown = names if label == "wrong" else names[:_MOST_RIGHT]
    rest = [f"and {len(names) - len(shown):,} more"] * (shown != names)
    return [f"{label}: {name}" for name in (*shown, *rest)]

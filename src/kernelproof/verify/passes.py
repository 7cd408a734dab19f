"""Take a kernel through the calls of one problem, and each of its variants too."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping

from kernelproof.backends.base import Varied
from kernelproof.errors import InputError, Unsupported, unknown
from kernelproof.ops.base import NO_SPECIAL_VALUES, LeftOut, Pass, Problem, Sampling, Trial
from kernelproof.results.outcome import Outcome
from kernelproof.verify.calling import BadCall
from kernelproof.verify.course import Course
from kernelproof.verify.options import Options
from kernelproof.verify.rig import Rig
from kernelproof.verify.verdict import Verdict

_MOST_RIGHT = 4  # Variants that a verdict lists.
Step = Callable[[Course, Trial, Trial | None], None]


class _DeviceLost(Exception):
    pass


class _Unscreened(Exception):
    pass


def run_passes(rig: Rig, sampling: Sampling, varied: Varied | None, options: Options) -> Verdict:
    """Variants with the same arithmetic get the same calls. A timed verdict has the time of the fastest."""
    passes = _Passes(rig, sampling, varied, options)
    try:
        passes.run()
    except _DeviceLost:
        passes.discover(most=1)
    except InputError:
        if not passes.has_failed:  # Trouble with a later call's reference must not hide a fault that has shown.
            raise
    verdict = passes.verdict()
    if (verdict.passed or verdict.wrong) and passes.bound:
        return dataclasses.replace(verdict, _details=(*verdict._details, ("bound", passes.bound)))
    return verdict


class _Passes:
    def __init__(self, rig: Rig, sampling: Sampling, varied: Varied | None, options: Options) -> None:
        self._rig, self._sampling, self._varied, self._options = rig, sampling, varied, options
        self._problem = rig.problem
        self._courses = {"": Course(rig.caller, rig.problem.repeated)}
        self._discovered = False
        self._untested: set[str] = set()
        self._calls = 0
        self._kinds: set[Pass] = set()  # Of the calls that were made.
        self._left_out: dict[str, str] = {}  # The reason for each kind of data.
        self._times: list[float] = []
        self.bound: str | None = None

    @property
    def has_failed(self) -> bool:
        return any(course.has_failed and not course.suspects for course in self._courses.values())

    def run(self) -> None:
        self._check(())
        for declares in dict.fromkeys(course.declares for course in self._courses.values() if course.declares):
            self._check(declares)

    def discover(self, most: int | None) -> None:
        """A kernel knows its variants only once it has been called."""
        if self._discovered:
            return
        self._discovered, first, only = True, self._courses[""], self._options.variant
        if only and self._varied and self._varied.variants(1)[0] == only:  # Listing the others may take seconds.
            most = 1
        name, others = self._varied.variants(most) if self._varied else ("", {})
        found = {name: first} | {
            key: Course(
                first.caller.calling(kernel),
                first.repeated,
                getattr(kernel, "declares", ()),
                getattr(kernel, "suspects", ""),
            )
            for key, kernel in itertools.islice(others.items(), most and most - 1)
        }
        if only and only not in found and not first.raised:
            raise Unsupported(str(unknown("variant", only, filter(None, found))) if others else "it has no variants")
        self._courses = {only: found[only]} if only in found else found

    def verdict(self) -> Verdict:
        problem, first = self._problem, next(iter(self._courses.values()))
        courses = {
            name: each
            for name, each in self._courses.items()
            if each is first or not each.suspects or (each.has_failed and not first.has_failed)
        }
        if any(course.has_failed for course in courses.values()):
            return dataclasses.replace(_combined(courses), problem=str(problem))
        if not (checked := [name for name, course in courses.items() if not course.refusal]):
            raise Unsupported(next(iter(courses.values())).refusal)
        if self._untested:
            reason = f"inconclusive: zeros or a negated {min(self._untested)} would pass; {problem.way_out}"
            return Verdict(str(problem), Outcome.FAILED, reason.replace("negated out ", "negated result "))
        size = sum(output.size for output in problem.outputs)
        how = "within an estimated bound" if problem.is_defined else "right"
        kinds = _in_words(self._kinds_of_values())
        calls = f"each of {self._calls} calls" if self._calls > 1 else "one call"
        reason = f"all {size:,} values are {how} in {calls}: {kinds} values"
        notes = [_left_out_text(self._left_out)] if self._left_out else []
        if self._rig.unguarded and not (problem.is_defined and problem.differentiated):
            name = self._rig.unguarded[0]
            notes.insert(0, f"the kernel takes no `{name}`, so the output had no guards and no set layout")
        details = (("variant", "\n".join(_listed("right", checked))),) * (checked != [""])
        fastest = round(1e6 * min(self._times), 1) if self._times else None
        return Verdict(
            str(problem),
            Outcome.PASSED,
            reason,
            note="; ".join(notes) or None,
            _details=details,
            _kernel_us=fastest,
            _right=tuple(checked),
        )

    def _kinds_of_values(self) -> list[str]:
        kinds = [kind for kind in Pass if kind in self._kinds]
        if NO_SPECIAL_VALUES in self._left_out:
            kinds = [kind for kind in kinds if kind is not Pass.SPECIAL]
        return ["ordinary" if self._problem.is_defined and kind is Pass.ACCURACY else kind for kind in kinds]

    def _check(self, declares: tuple[str, ...]) -> None:
        problem = self._rig.problem = self._problem.declaring(declares)
        if not (self._may_hurry and self._hurry(problem)):
            self._walk(problem, declares, self._look_closely)

    @property
    def _may_hurry(self) -> bool:
        """Among several variants, a fault on the GPU must show in the call that made it."""
        rig, options = self._rig, self._options
        is_alone = getattr(self._varied, "is_ordered", False) and (options.most_variants or 1) == 1
        return is_alone and rig.given.keys() == rig.outputs.keys() and not options.time

    def _look_closely(self, course: Course, trial: Trial, previous: Trial | None) -> None:
        course.take(self._rig, trial, previous)
        if self._options.time and trial.kind is Pass.ACCURACY and course.goes_on(trial):
            self._times.append(self._rig.median_seconds(trial))

    def _hurry(self, problem: Problem) -> bool:
        """Make all calls with no wait for the device. Returns whether that has settled it."""
        rig, course, kinds = self._rig, self._courses[""], list[Pass]()
        if (screen := rig.screen) is None:
            return False
        arrays = rig.views()

        def step(course: Course, trial: Trial, previous: Trial | None) -> None:
            if not screen.set_up(trial):
                raise _Unscreened
            kinds.append(trial.kind)
            with course.calling(rig):
                rig.invoke(course.caller, arrays, wait=False)
                screen.compare({})

        is_whole = False
        try:
            with contextlib.suppress(_Unscreened):
                self._walk(problem, (), step)
                is_whole = True
            course.screened = list(zip(kinds, screen.failed(), strict=True))
        except RuntimeError as error:
            if rig.sweeper.device.is_usable() or not kinds:
                raise
            course.raised_in(rig, BadCall.raised(error, None))
            raise _DeviceLost from None
        return is_whole and not any(failed for _, failed in course.screened)

    def _walk(self, problem: Problem, declares: tuple[str, ...], step: Step) -> None:
        previous, calls = None, 0
        untested = {name for name in self._rig.outputs if not problem.may_be_zero(name)}
        for trial in self._trials(problem):
            taken, self.bound = False, self.bound or problem.estimated(trial)
            for course in self._due(trial, declares):
                step(course, trial, previous)
                taken = True
                if course.raised and not self._rig.sweeper.device.is_usable():
                    raise _DeviceLost
            if not taken:
                return
            self._kinds.add(trial.kind)
            if trial.kind is not Pass.SPECIAL:
                untested -= {
                    name for name in untested if any(each.content.rejects_blanks for each in trial.answers(name))
                }
            previous, calls = trial, calls + 1
        for course in self._courses.values():
            course.is_finished |= course.declares == declares and not course.refusal
        self._untested |= untested
        self._calls = max(self._calls, calls)

    def _trials(self, problem: Problem) -> Iterator[Trial]:
        trials = self._noting_left_out(problem)
        if not problem.solves_on_demand:
            yield from trials
            return
        for trial, upcoming in itertools.pairwise(itertools.chain(trials, [None])):
            assert trial is not None
            self._rig.upcoming = upcoming
            yield trial

    def _noting_left_out(self, problem: Problem) -> Iterator[Trial]:
        for planned in problem.planned(self._sampling):
            if not isinstance(planned, LeftOut):
                yield planned
            elif problem == self._problem:
                self._left_out[planned.what] = planned.reason
            else:
                self._left_out.setdefault(planned.what, f"for some variants, {planned.reason}")

    def _due(self, trial: Trial, declares: tuple[str, ...]) -> Iterator[Course]:
        first = None
        if not self._discovered:
            yield (first := self._courses[""])
            self.discover(self._options.most_variants)
        for course in self._courses.values():
            if course is not first and course.declares == declares and course.goes_on(trial):
                yield course


def _in_words(names: list[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last


def _left_out_text(reasons: Mapping[str, str]) -> str:
    """Name each kind of data that was left out. Kinds with the same reason share it."""
    by_reason: dict[str, list[str]] = {}
    for what, reason in reasons.items():
        by_reason.setdefault(reason, []).append(what)
    return "left out: " + "; ".join(f"{_in_words(kinds)} ({reason})" for reason, kinds in by_reason.items())


def _combined(courses: Mapping[str, Course]) -> Verdict:
    failures = {name: verdict for name, course in courses.items() if (verdict := course.verdict()) is not None}
    name, verdict = max(failures.items(), key=lambda pair: bool(pair[1].cause))
    if not name:
        return verdict
    right = [key for key, course in courses.items() if course.is_finished and key not in failures]
    lines = [*_listed("wrong", list(failures)), *_listed("right", right)]
    reason = f"with {name}{f' and {len(failures) - 1} more' if len(failures) > 1 else ''}, {verdict.reason}"
    return dataclasses.replace(
        verdict,
        reason=reason,
        _details=(*verdict._details, ("variant", "\n".join(lines))),
        _variant=name,
        _right=tuple(right),
        _wrong=tuple(dataclasses.replace(each, _variant=key) for key, each in failures.items()),
    )


def _listed(label: str, names: list[str]) -> list[str]:
    """Every wrong one is named."""
    shown = names if label == "wrong" else names[:_MOST_RIGHT]
    rest = [f"and {len(names) - len(shown):,} more"] * (shown != names)
    return [f"{label}: {name}" for name in (*shown, *rest)]

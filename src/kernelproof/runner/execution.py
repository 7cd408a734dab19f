"""Run the planned tests of each suite, then look again at those that failed."""

import dataclasses
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kernelproof.errors import note
from kernelproof.plan.expectations import Expectations
from kernelproof.plan.rules.flakiness import FlakyReruns
from kernelproof.plan.rules.rule import Override
from kernelproof.results.outcome import TRIAGED, Incident, Outcome, Result
from kernelproof.runner import triage
from kernelproof.runner.driver import Driver, Judged, Listing
from kernelproof.runner.recorder import Recorder
from kernelproof.runner.rounds import Rounds
from kernelproof.runner.signals import Interrupted
from kernelproof.runner.supervisor import Crew, Finding, Supervisor

if TYPE_CHECKING:
    from kernelproof.runner.loads import Prefix


@dataclass(frozen=True, slots=True)
class Listed:
    driver: Driver
    listing: Listing
    startup_s: float
    expectations: Expectations = dataclasses.field(default_factory=lambda: Expectations({}))
    variants: Mapping[Override, Driver] = dataclasses.field(default_factory=dict)

    def under(self, override: Override, crew: Crew) -> tuple[Driver, Crew]:
        limits = dataclasses.replace(crew.limits, test_s=override.timeout_s or crew.limits.test_s)
        return self.variants.get(override, self.driver), dataclasses.replace(
            crew, limits=limits, environment={**crew.environment, **dict(override.env or ())}
        )


@dataclass(frozen=True, slots=True)
class Reruns:
    times: int  # For triage.
    budget_s: float


def execute(
    suites: Sequence[Listed],
    bases: Sequence[Listed],
    crew: Crew,
    recorder: Recorder,
    reruns: Reruns,
    prefix: "Prefix | None",
    *,
    has_gpu: Callable[[], bool],
) -> None:
    alone = []
    for suite in suites:
        with _watching(prefix, suite.driver, crew, recorder) as watched:
            alone.append(_run_suite(suite, watched, recorder))
    for number, suite in enumerate(suites):
        name = suite.driver.name
        failed = [r for r in recorder.run.results if r.suite == name and r.outcome in TRIAGED and not r.triage]
        if flaky := [result.id for result in failed if result.expected is Outcome.FLAKY]:
            note(f"rerunning {len(flaky):,} known-flaky that failed in {name} alone, to learn their rate")
            _rate(suite, flaky, crew, recorder, reruns.budget_s)
        unexpected = [result for result in failed if result.expected is not Outcome.FLAKY]
        if reruns.times and (others := [each.id for each in (unexpected if bases else _one_of_each(unexpected))]):
            note(
                f"rerunning {len(others):,} failed in {name} alone, {reruns.times} times each; "
                "--triage 0 turns this off"
            )
            deadline = time.monotonic() + reruns.budget_s
            outcomes = _rerun(suite, suite, others, crew, reruns)
            notes = {test: triage.describe(outcomes.get(test, []), was_alone=test in alone[number]) for test in others}
            passing = [test for test in others if triage.passes(outcomes.get(test, []))]
            if passing and suite.driver.is_foreign and has_gpu():  # A kernel's check makes its own load.
                for test, text in _under_load(suite, passing, crew, reruns.times, deadline):
                    notes[test] += f"; {text}"
            for test, text in _at_base(suite, bases[number], others, crew, reruns) if bases else ():
                notes[test] += f"; {text}"
            recorder.add_triage(name, notes)


def _watching(prefix: "Prefix | None", driver: Driver, crew: Crew, recorder: Recorder) -> AbstractContextManager[Crew]:
    if not (prefix and driver.is_foreign and recorder.run.plan[driver.name]):
        return nullcontext(crew)
    has_work = sum(result.suite == driver.name for result in recorder.run.results) < len(recorder.run.plan[driver.name])
    return prefix.watching(driver.name, getattr(driver, "cwd", None), crew, recorder, has_work=has_work)


def _one_of_each(failures: Iterable[Result]) -> Iterable[Result]:
    """The first with each symptom, and all that have none."""
    firsts: dict[str, Result] = {}
    for result in failures:
        firsts.setdefault(result.symptom or result.id, result)
    return firsts.values()


def _rerun(suite: Listed, build: Listed, tests: Sequence[str], crew: Crew, reruns: Reruns) -> triage.Reruns:
    outcomes: dict[str, list[Outcome]] = {}
    for override, group in suite.expectations.groups(tests):
        outcomes |= triage.rerun(*build.under(override, crew), group, reruns.times, reruns.budget_s)
    return outcomes


def _rate(suite: Listed, tests: Sequence[str], crew: Crew, recorder: Recorder, budget_s: float) -> None:
    """Rerun known-flaky failures until it is clear whether they fail more often than their rules allow."""
    reruns = {test: FlakyReruns(suite.expectations.flaky_rate(test)) for test in tests}
    deadline = time.monotonic() + budget_s
    unsettled = list(tests)
    while unsettled and (left_s := deadline - time.monotonic()) > 0:
        times = max(1, len(crew.slots) // len(unsettled))
        for test, outcomes in _rerun(suite, suite, unsettled, crew, Reruns(times, left_s)).items():
            reruns[test].outcomes += outcomes
        unsettled = [test for test in unsettled if not reruns[test].is_settled]
    excused = {test for test in tests if reruns[test].is_excused}
    recorder.add_triage(suite.driver.name, {test: reruns[test].describe() for test in tests}, excused)


def _under_load(
    suite: Listed, tests: Sequence[str], crew: Crew, times: int, deadline: float
) -> Iterable[tuple[str, str]]:
    note(f"rerunning {len(tests):,} failed in {suite.driver.name} beside load on the GPU, since they pass alone")
    for override, group in suite.expectations.groups(tests):
        left_s = deadline - time.monotonic()
        yield from triage.rerun_under_load(*suite.under(override, crew), group, times, left_s).items()


def _at_base(
    suite: Listed, base: Listed, tests: Sequence[str], crew: Crew, reruns: Reruns
) -> Iterable[tuple[str, str]]:
    known = set(base.listing.tests)
    outcomes = _rerun(suite, base, [test for test in tests if test in known], crew, reruns)
    broken = {each.id for each in base.listing.settled if each.outcome is Outcome.FAILED}
    for test in tests:
        text = triage.describe_base(outcomes.get(test, []) if test in known else None)
        yield test, "the base cannot collect its file" if test.partition("::")[0] in broken - {test} else text


def _run_suite(suite: Listed, crew: Crew, recorder: Recorder) -> set[str]:
    """Returns the tests that were the first of their process."""
    name, alone = suite.driver.name, set()

    def found(finding: Finding) -> None:
        verdict = finding.verdict
        source = suite.listing.sources.get(verdict.id, "")
        result = Result(
            *(name, verdict.id, verdict.outcome, verdict.reason, verdict.detail, verdict.duration_s, source),
            symptom=verdict.symptom,
            declaration=verdict.declaration,
            variants=verdict.variants,
            kernel_us=verdict.kernel_us,
            picture=verdict.picture,
        )
        recorder.add(suite.expectations.apply(result, ran=verdict.ran), finding.followed)
        if finding.was_alone:
            alone.add(verdict.id)

    done = {result.id for result in recorder.run.results if result.suite == name}
    left = dict.fromkeys(test for test in recorder.run.plan[name] if test not in done)
    for verdict in (*(Judged(test, Outcome.SKIPPED) for test in suite.expectations.skips()), *suite.listing.settled):
        if verdict.id in left:
            del left[verdict.id]
            found(Finding(verdict, was_alone=False))
    rounds = Rounds(int(suite.listing.settings.get("repeat", 1)) if suite.driver.is_foreign else 1, found)
    for override, tests in (group for due in rounds.of(list(left)) for group in suite.expectations.groups(due)):
        driver, group_crew = suite.under(override, crew)
        if driver.is_foreign and suite.expectations.may_excuse(tests[0]):
            group_crew = dataclasses.replace(
                group_crew, limits=dataclasses.replace(group_crew.limits, runs_to_end=True)
            )
        supervisor = Supervisor(
            driver,
            group_crew,
            suite.startup_s,
            rounds.take,
            lambda trouble: recorder.add_incident(Incident(name, trouble.reason, trouble.detail)),
            running=lambda tests: recorder.mark_running(name, tests),
        )
        try:
            supervisor.run(tests)
        except Interrupted:
            # A resumed run would know nothing of these failures, and could end green.
            for doubt in [] if recorder.is_red() else (rounds.doubts | supervisor.doubts).values():
                reason = (
                    f"{doubt.outcome} after {doubt.reason} had failed; the run ended before a fresh process could tell"
                )
                recorder.add(Result(name, doubt.id, Outcome.FLAKY, reason, doubt.detail))
            raise
    return alone

"""Run the planned tests of each suite, then have those that failed triaged."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from kernelproof.plan.rules.rule import Override
from kernelproof.processes import Interrupted
from kernelproof.results.outcome import TRIAGED, Incident, Outcome, Result
from kernelproof.runner import triage
from kernelproof.runner.driver import Driver, Judged
from kernelproof.runner.listed import Listed
from kernelproof.runner.recorder import Recorder
from kernelproof.runner.rerun import RerunCommand, RerunSetting
from kernelproof.runner.supervisor import Settled, Supervisor, Workers

if TYPE_CHECKING:
    from kernelproof.runner.loads import Prefix


class _TooManyFailures(Exception):
    pass


def execute(
    suites: Sequence[Listed],
    bases: Sequence[Listed],
    workers: Workers,
    recorder: Recorder,
    reruns: triage.Reruns,
    prefix: "Prefix | None",
    *,
    rerun: RerunSetting,
    warn: Callable[[str], None],
    has_gpu: Callable[[], bool],
) -> None:
    """Run the suites in turn, and then triage the failures of each."""

    def tick() -> None:
        workers.tick()
        if recorder.failures_left() <= 0 and recorder.has_tests_left():
            raise _TooManyFailures

    limited = dataclasses.replace(workers, tick=tick, failures_left=recorder.failures_left)
    runs = [_SuiteRun(suite, recorder, rerun, workers.tick) for suite in suites]
    try:
        for run in runs:
            with _watching(prefix, run.suite.driver, limited, recorder) as watched:
                run.run_tests(watched)
    except _TooManyFailures:
        warn("the run stopped early, at its limit of failures; the tests that it did not reach are not-run")
    for number, run in enumerate(runs):
        run.triage_failures(bases[number] if bases else None, workers, reruns, has_gpu)


def _watching(
    prefix: "Prefix | None", driver: Driver, workers: Workers, recorder: Recorder
) -> contextlib.AbstractContextManager[Workers]:
    """Watch what the suite loads, under `--loads`."""
    planned = recorder.run.plan[driver.name]
    if not (prefix and driver.is_foreign and planned):
        return contextlib.nullcontext(workers)
    has_work = sum(result.suite == driver.name for result in recorder.run.results) < len(planned)
    return prefix.watching(driver.name, getattr(driver, "cwd", None), workers, recorder, has_work=has_work)


class _SuiteRun:
    """Turns the verdicts of one suite into results."""

    def __init__(self, suite: Listed, recorder: Recorder, rerun: RerunSetting, tick: Callable[[], None]) -> None:
        self.suite, self._recorder, self._rerun = suite, recorder, rerun
        self._tick = tick  # The run's own, which knows no limit of failures.
        self._name = suite.driver.name
        self._company: dict[str, Sequence[str]] = {}  # For each failure, the tests that its process started.
        self._recovered: dict[str, Sequence[str]] = {}  # The same for each test that failed only after another.

    def run_tests(self, workers: Workers) -> None:
        """Run the planned tests that have no result yet."""
        suite, run = self.suite, self._recorder.run
        done = {result.id for result in run.results if result.suite == self._name}
        left = dict.fromkeys(test for test in run.plan[self._name] if test not in done)
        skipped = [Judged(test, Outcome.SKIPPED) for test in suite.expectations.skips()]
        for verdict in (*skipped, *suite.listing.settled):
            if verdict.id in left:
                del left[verdict.id]
                self._record(Settled(verdict))
        times = int(suite.listing.settings.get("repeat", 1)) if suite.driver.is_foreign else 1
        repeats = _Repeats(times, self._record)
        for tests in repeats.rounds(list(left)):
            for override, group in suite.expectations.groups(tests):
                self._run_group(group, override, workers, repeats)

    def triage_failures(
        self, base: Listed | None, workers: Workers, reruns: triage.Reruns, has_gpu: Callable[[], bool]
    ) -> None:
        if reruns.times and self._recovered:
            self._reveal_hidden_failures(workers, reruns.budget_s)
        results = (result for result in self._recorder.run.results if result.suite == self._name)
        failed = {result.id: result for result in results if result.outcome in TRIAGED and not result.triage}
        if flaky := [test for test, result in failed.items() if result.expected is Outcome.FLAKY]:
            self._amend(failed, triage.rate_known_flaky(self.suite, flaky, workers, reruns.budget_s))
        unexpected = [result for result in failed.values() if result.expected is not Outcome.FLAKY]
        if unexpected and reruns.times:
            self._amend(failed, triage.diagnose(self.suite, unexpected, self._company, base, workers, reruns, has_gpu))

    def _reveal_hidden_failures(self, workers: Workers, budget_s: float) -> None:
        """Fail the tests that a passing test makes fail, which an unrelated failure before them had excused."""
        results = (result for result in self._recorder.run.results if result.suite == self._name)
        passed = {result.id for result in results if result.outcome in (Outcome.PASSED, Outcome.FLAKY)}
        processes = {id(company): company for company in self._recovered.values()}.values()
        companies = ([test for test in company if test in passed] for company in processes)
        for settled in triage.hidden_failures(self.suite, companies, self._recovered, workers, budget_s):
            self._recorder.replace([self._result_of(settled)])

    def _run_group(self, tests: list[str], override: Override, workers: Workers, repeats: "_Repeats") -> None:
        recorder = self._recorder
        driver, workers = self.suite.under(override, workers)
        if driver.is_foreign and self.suite.expectations.may_excuse(tests[0]):
            workers = dataclasses.replace(workers, limits=dataclasses.replace(workers.limits, runs_to_end=True))
        supervisor = Supervisor(
            driver,
            workers,
            self.suite.startup_s,
            repeats.take,
            lambda trouble: recorder.add_incident(Incident(self._name, trouble.reason, trouble.detail)),
            running=lambda running: recorder.mark_running(self._name, running),
        )
        try:
            supervisor.run(tests)
        except _TooManyFailures:
            supervisor.clean_up(self._tick)
            raise
        except Interrupted:
            if not recorder.is_red():  # A resumed run would know nothing of the failures in doubt, and could end green.
                for doubt in (repeats.doubts | supervisor.doubts).values():
                    reason = f"{doubt.outcome} after {doubt.reason} had failed"
                    reason += "; the run ended before a fresh process could tell"
                    recorder.add(Result(self._name, doubt.id, Outcome.FLAKY, reason, doubt.detail))
            raise

    def _record(self, settled: Settled) -> None:
        if settled.followed and settled.followed.outcome in TRIAGED and settled.verdict.outcome is Outcome.PASSED:
            self._recovered[settled.verdict.id] = settled.company
        self._recorder.add(self._result_of(settled), settled.followed)

    def _result_of(self, settled: Settled) -> Result:
        verdict = settled.verdict
        result = verdict.as_result(self._name, self.suite.listing.sources.get(verdict.id, ""))
        result = self.suite.expectations.apply(result, ran=verdict.ran)
        if not result.is_good(()):
            result = replace(result, rerun=self._rerun_line([verdict.id]), detail=self._completed_detail(result))
            self._company[verdict.id] = settled.company
        return result

    def _amend(self, failed: dict[str, Result], diagnoses: dict[str, triage.Diagnosis]) -> None:
        amended = []
        for test, diagnosis in diagnoses.items():
            result = replace(failed[test], triage=diagnosis.text, on_base=diagnosis.on_base)
            if diagnosis.is_excused:
                result = replace(result, outcome=Outcome.FLAKY)
            if diagnosis.culprits:
                rerun = self._rerun_line([*diagnosis.culprits, test])
                result = replace(result, culprits=list(diagnosis.culprits), rerun=rerun)
            amended.append(result)
        self._recorder.add_triage(amended)

    def _rerun_line(self, tests: Sequence[str]) -> str:
        command, variables = self._rerun_command(tests)
        return self._rerun.shell_line(command, variables) if command else ""

    def _completed_detail(self, result: Result) -> str:
        if self.suite.driver.is_foreign:
            return result.detail
        command, variables = self._rerun_command([result.id])
        return self._rerun.completed(result.detail, command, variables) if command else result.detail

    def _rerun_command(self, tests: Sequence[str]) -> tuple[RerunCommand | None, Sequence[tuple[str, str]]]:
        """Return the driver's command, and the variables that a rule sets."""
        override = self.suite.expectations.override_of(tests[-1])
        return self.suite.overridden.get(override, self.suite.driver).rerun_command(tests), override.env or ()


class _Repeats:
    """Repeats each test for as long as it passes, and hands on its last verdict."""

    def __init__(self, times: int, record: Callable[[Settled], None]) -> None:
        self._times, self._record = times, record
        self._round = 0
        self._passed: list[str] = []
        self.doubts: dict[str, Judged] = {}  # As a supervisor's, for the tests that have rounds to go.

    def rounds(self, tests: list[str]) -> Iterator[list[str]]:
        """Yield the tests of each round. `take` must have had the verdicts of one before the next is asked for."""
        while tests:
            self._round, self._passed = self._round + 1, []
            yield tests
            tests = self._passed

    def take(self, settled: Settled) -> None:
        verdict = settled.verdict
        doubt = self.doubts.pop(verdict.id, settled.followed)
        if verdict.outcome is not Outcome.PASSED:
            if self._round > 1:
                reason = f"in repeat {self._round} of {self._times}: {verdict.reason}"
                settled = dataclasses.replace(settled, verdict=dataclasses.replace(verdict, reason=reason))
            self._record(settled)
        elif self._round < self._times:
            self._passed.append(verdict.id)
            if doubt:
                self.doubts[verdict.id] = doubt
        else:
            self._record(dataclasses.replace(settled, followed=doubt) if doubt else settled)

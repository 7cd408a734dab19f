"""All that a report says, whatever its format. docs/reference/reports.md has the rules."""

import collections
import datetime
import enum
import heapq
from collections.abc import Sequence
from dataclasses import dataclass

from kernelproof.errors import ExitCode
from kernelproof.report.comparison import Change, Entry, absent, change_of, departed, last_passed, with_range
from kernelproof.results.history import Past, start_time
from kernelproof.results.journal import Run, RunHeader
from kernelproof.results.outcome import Incident, Outcome, Result, exit_code, idle_suites
from kernelproof.results.phrases import TOO_FEW, UNCOLLECTED, UNNAMED
from kernelproof.results.steps import STEP, Conclusion, JobRecord

_INCOMPLETE = frozenset({Outcome.TIMEOUT, Outcome.CRASHED, Outcome.NOT_RUN})
_STOPPED = (Conclusion.FAILURE, Conclusion.CANCELLED, Conclusion.PENDING)
_RECALLED = "never reached; its name is from the previous run"
_MOST_SLOWEST, _LEAST_SLOW_S = 10, 0.01
_IDLE = "nothing was checked, which is not a pass"


class JobOutcome(enum.StrEnum):
    PASSED = "passed"
    CANCELLED = "cancelled"
    TESTS_INCOMPLETE = "tests_incomplete"
    TESTS_FAILED = "tests_failed"
    SETUP_FAILED = "setup_failed"

    @property
    def exit_code(self) -> ExitCode:
        others = ExitCode.NOTHING_RUN if self is JobOutcome.SETUP_FAILED else ExitCode.FINDINGS
        return ExitCode.GOOD if self is JobOutcome.PASSED else others


@dataclass(frozen=True, slots=True)
class Step:
    name: str
    conclusion: Conclusion
    reason: str
    detail: str
    suites: list[str]
    duration_s: float | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    header: RunHeader
    job: JobRecord  # One with no name and no steps, if the run was no job.
    started: datetime.datetime
    outcome: JobOutcome
    failed_step: str | None
    steps: list[Step]  # Without a job, each suite is one.
    counts: dict[str, collections.Counter[Outcome]]  # By suite.
    tests: list[Result]
    incidents: list[Incident]
    failures: list[Entry]  # The tests that fail the run.
    changes: list[Entry]  # The others that differ from the baseline.
    flaky: list[Result]  # Those that failed at first, and that a rule excuses.
    backends: dict[str, dict[str, str]]  # The backend, device and target of each suite of kernel cases.
    baseline: Past | None
    history: Sequence[Past]  # The oldest first.
    warnings: list[str]

    @property
    def earlier_runs(self) -> list[Past]:
        """Return the history together with the baseline, with the oldest first."""
        if self.baseline and all(past.started != self.baseline.started for past in self.history):
            return sorted([*self.history, self.baseline], key=lambda past: past.started)
        return list(self.history)

    @property
    def slowest(self) -> list[Result]:
        timed = (test for test in self.tests if (test.duration_s or 0) >= _LEAST_SLOW_S)
        return heapq.nlargest(_MOST_SLOWEST, timed, key=lambda test: test.duration_s or 0)

    def failure_rate(self, test: Result) -> tuple[int, int]:
        """Count the earlier runs in which a test failed, and those in which it either failed or passed."""
        failures = passes = 0
        for past in self.earlier_runs:
            outcome = past.outcomes.get(test.suite, {}).get(test.id)
            if outcome is Outcome.FLAKY or (test.suite, test.id) in past.failed:
                failures += 1
            elif outcome is Outcome.PASSED:
                passes += 1
        return failures, failures + passes


def describe(run: Run, baseline: Past | None, history: Sequence[Past] = (), warnings: Sequence[str] = ()) -> Report:
    """Work out all that a report says of a run, given the run to compare it with and the history."""
    header, allowed = run.header, run.header.allowed
    job = header.job or JobRecord(name="", steps=[], commit=header.commit)
    lines = [*run.results, *run.unreached()]
    tests = [line for line in lines if line.id != STEP]
    steps = _steps(run, job, lines)
    outcome = _outcome(run, job, lines)
    quiet = {test.suite for test in tests if test.id.startswith(UNNAMED)}
    left: list[Entry] = []
    lost: list[str] = []  # The baseline's suites that this run should have had.
    if baseline:
        asked = {suite for suite in baseline.outcomes if baseline.step_of.get(suite) not in job.left_out}
        if job.has_keyword:  # The tests that it lacks were not asked for.
            asked = set()
        listed = asked - {suite.name for suite in header.suites if suite.is_search}
        gone = [(suite, test, outcome) for suite, test, outcome in absent(tests, baseline) if suite in listed]
        blocked = _blocked(steps, lines, baseline)
        lost = sorted(asked - blocked - run.plan.keys())
        uncollected = {test.suite for test in tests if test.reason.startswith(UNCOLLECTED)}
        broken = {incident.suite for incident in run.incidents if not incident.reason.startswith(TOO_FEW)}
        cut = (broken | uncollected) - quiet - blocked
        tests += [Result(suite, test, Outcome.NOT_RUN, _RECALLED) for suite, test, _ in gone if suite in cut]
        left = list(
            departed(
                (absent_test for absent_test in gone if absent_test[0] not in cut),
                baseline,
                blocked=blocked,
                quiet=quiet,
            )
        )
    failures, changes = [], []
    counts: dict[str, collections.Counter[Outcome]] = collections.defaultdict(collections.Counter)
    earlier_runs = [baseline, *reversed(history)] if baseline else history[::-1]
    for place, test in enumerate(tests):
        counts[test.suite][test.outcome] += 1
        change = change_of(test, baseline, allowed) if baseline else None
        if not test.is_good(allowed):
            passed_at = last_passed(test, earlier_runs) if job.commit and test.outcome is not Outcome.NOT_RUN else ""
            if passed_at:
                tests[place] = test = with_range(test, passed_at, job)
            failures.append(Entry(test.suite, test.id, test, change, passed_at))
        elif change:
            changes.append(Entry(test.suite, test.id, test, change))
    return Report(
        header=header,
        job=job,
        started=start_time(header.started, "run.json"),
        outcome=outcome,
        failed_step=next((step.name for step in steps if step.conclusion in _STOPPED), None),
        steps=steps,
        counts={suite: counts[suite] for suite in (*run.plan, *counts) if suite in counts},
        tests=tests,
        incidents=run.incidents,
        failures=failures,
        changes=changes + left,
        flaky=[test for test in tests if test.outcome is Outcome.FLAKY and test.is_good(allowed)],
        backends={suite.name: suite.backend_settings for suite in header.suites if suite.backend_settings},
        baseline=baseline,
        history=history,
        warnings=[*warnings, *_doubts(run, baseline, changes + left, lost)],
    )


def _outcome(run: Run, job: JobRecord, lines: list[Result]) -> JobOutcome:
    conclusions = {step.conclusion for step in job.steps}
    good = exit_code(lines, run.incidents, run.header.allowed) is ExitCode.GOOD
    if good and not job.cancelled and conclusions <= {Conclusion.SUCCESS}:
        return JobOutcome.PASSED
    if job.cancelled:
        return JobOutcome.CANCELLED
    bad = {line.outcome for line in lines if line.id != STEP and not line.is_good(run.header.allowed)}
    if bad & _INCOMPLETE or run.incidents or Conclusion.PENDING in conclusions:
        return JobOutcome.TESTS_INCOMPLETE
    return JobOutcome.TESTS_FAILED if bad else JobOutcome.SETUP_FAILED


def _steps(run: Run, job: JobRecord, lines: list[Result]) -> list[Step]:
    own = {line.suite: line for line in lines if line.id == STEP}
    steps = []
    for step in job.steps:
        told = [own[suite] for suite in dict.fromkeys([*step.suites, step.name]) if suite in own]
        reasons = dict.fromkeys(filter(None, [step.reason, *(line.reason for line in told)]))
        detail = "\n".join(filter(None, (line.detail for line in told)))
        steps.append(Step(step.name, step.conclusion, "; ".join(reasons), detail, step.suites, step.duration_s))
    taken = {suite for step in job.steps for suite in (*step.suites, step.name)}
    suites = dict.fromkeys(
        [*run.plan, *(line.suite for line in lines), *(incident.suite for incident in run.incidents)]
    )
    bad = {line.suite for line in lines if not line.is_good(run.header.allowed)} | {e.suite for e in run.incidents}
    idle = idle_suites(lines)
    for suite in (suite for suite in suites if suite not in taken):
        conclusion = Conclusion.FAILURE if suite in bad or suite in idle else Conclusion.SUCCESS
        reason = _IDLE if suite in idle and suite not in bad else ""
        line = own.get(suite)
        steps.append(Step(suite, conclusion, line.reason if line else reason, line.detail if line else "", [suite]))
    return steps


def _blocked(steps: list[Step], lines: list[Result], baseline: Past) -> set[str]:
    """Return the earlier run's suites whose step did not come to list all its tests this time."""
    suites = {line.suite for line in lines if line.id == STEP and line.outcome is not Outcome.PASSED}
    names = {
        step.name
        for step in steps
        if step.conclusion not in (Conclusion.SUCCESS, Conclusion.FAILURE) or suites.intersection(step.suites)
    }
    return {suite for suite in baseline.outcomes if suite in suites or baseline.step_of.get(suite, suite) in names}


def _doubts(run: Run, baseline: Past | None, changes: list[Entry], lost: list[str]) -> list[str]:
    doubts = []
    if run.header.job and run.header.job.left_out:
        doubts.append(f"this is only part of the job, without {', '.join(run.header.job.left_out)}")
    if baseline and baseline.outcomes.keys().isdisjoint(run.plan):
        doubts.append("the previous run has none of this run's suites; give both the same labels")
    elif lost:
        doubts.append(f"whole suites of the previous run are absent: {', '.join(lost)}; check that they still run")
    unknown = [entry for entry in changes if entry.change is Change.UNKNOWN]
    if any(entry.result for entry in unknown):
        doubts.append(
            "some tests cannot be reported as fixed, since their scrubbed names may belong to other tests; "
            "keep secrets out of names and labels"
        )
    if not all(entry.result for entry in unknown):
        doubts.append(
            "the log does not name the tests that passed, so a fixed test cannot be told from a skipped one; "
            "give pytest -v or -rA, or read the XML"
        )
    return doubts

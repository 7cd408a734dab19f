"""Run a step again and again, to learn whether a failure that was seen in one build is there in another."""

import dataclasses
import enum
from collections.abc import Iterable, Sequence

from kernelproof.config.job import Step, Tests
from kernelproof.jobs.output import Log
from kernelproof.jobs.steps import StepOptions, StepResult
from kernelproof.jobs.workspace import Workspace
from kernelproof.results.outcome import UNCHECKED, Outcome, Result
from kernelproof.results.phrases import UNCOLLECTED
from kernelproof.results.steps import STEP
from kernelproof.runner.on_base import Tally

OUTSIDE_TESTS = "(outside tests)"


class Sighting(enum.Enum):
    """What one run of a step shows of one failure."""

    FAILED = "failed"
    PASSED = "passed"
    ABSENT = "absent"  # There is no such test, or it is skipped or expected to fail.
    NO_VERDICT = "no verdict"  # The step did not get as far as the test.


class Trial:
    """One run of a step, in which failures that were seen elsewhere are looked for."""

    def __init__(self, result: StepResult, step_name: str, keyword: str | None) -> None:
        self._result = result
        self._lines = {(line.suite, line.id): line for line in result.results}
        self._keyword = keyword or ""  # A command runs all its tests, whatever was asked for.
        if result.incidents:
            reason = result.incidents[0].reason
            self._lines[step_name, OUTSIDE_TESTS] = Result(step_name, OUTSIDE_TESTS, Outcome.FAILED, reason)
        self._is_broken = any(line.id == STEP and not line.is_good(()) for line in result.results)

    @property
    def failures(self) -> list[Result]:
        """The failed tests, and a line each for a step that failed as a whole and for errors outside tests."""
        if not self.has_verdicts:
            return []
        return [
            line
            for line in self._lines.values()
            if not line.is_good(()) and (self._keyword in line.id or line.id in (STEP, OUTSIDE_TESTS))
        ]

    @property
    def has_verdicts(self) -> bool:
        if self._result.could_not_test or self._result.found_no_tests or self._result.cancelled:
            return False
        return any(self._keyword in test or test == STEP for _, test in self._lines)

    @property
    def reason(self) -> str:
        """Why the step has no verdict on a test."""
        if not any(self._keyword in test or test == STEP for _, test in self._lines):
            return "it has no such test"
        return self._result.reason

    def sighting(self, failure: Result) -> Sighting:
        if self._result.could_not_test or self._result.cancelled:
            return Sighting.NO_VERDICT
        if self._result.found_no_tests:
            return Sighting.ABSENT
        line = self._lines.get((failure.suite, failure.id))
        if line is None:
            return self._sighting_without_a_line(failure)
        if line.is_good(()):
            # An expected failure is the opposite of an unexpected pass, and says nothing of any other failure.
            is_excused = line.outcome is Outcome.XFAILED and failure.outcome is not Outcome.XPASSED
            return Sighting.ABSENT if is_excused or line.outcome in UNCHECKED else Sighting.PASSED
        if line.outcome is Outcome.NOT_RUN and failure.outcome is not Outcome.NOT_RUN:
            return Sighting.NO_VERDICT
        return Sighting.FAILED

    def reason_of(self, failure: Result) -> str:
        """Return the reason of a failure that this run shows too."""
        return self._lines[failure.suite, failure.id].reason

    def _sighting_without_a_line(self, failure: Result) -> Sighting:
        if self._is_broken:
            return Sighting.NO_VERDICT
        if failure.id in (STEP, OUTSIDE_TESTS):
            return Sighting.PASSED
        # A pytest file that cannot be collected has one line, which stands for its tests.
        within = f"{failure.id}::"
        if failure.reason.startswith(UNCOLLECTED) and any(test.startswith(within) for _, test in self._lines):
            return Sighting.PASSED
        file = self._lines.get((failure.suite, failure.id.partition("::")[0]))
        if self._result.incidents or (file and not file.is_good(())):
            return Sighting.NO_VERDICT
        return Sighting.ABSENT


def tally_of(trials: Iterable[Trial], failures: Sequence[Result]) -> Tally:
    """Count the trials that show any of these failures, among those that have a verdict."""
    failed = passed = 0
    for trial in trials:
        sightings = {trial.sighting(failure) for failure in failures}
        if Sighting.FAILED in sightings:
            failed += 1
        elif Sighting.PASSED in sightings and Sighting.NO_VERDICT not in sightings:
            passed += 1
    return Tally(failed, failed + passed)


def run_trials(workspace: Workspace, step: Step, log: Log, options: StepOptions) -> list[Trial]:
    """Run a step as often as the options say, without triage."""
    if isinstance(step, Tests):
        step = dataclasses.replace(step, triage=0, max_failures=None)
    options = dataclasses.replace(options, is_trial=True)
    return [Trial(result, step.name, options.keyword) for result in workspace.repeat(step, log, options)]

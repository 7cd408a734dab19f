"""Notice a suite that checks far fewer tests than it did, or than its step demands."""

import collections
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelproof.errors import ExitCode, InputError
from kernelproof.results.history import run_folders
from kernelproof.results.journal import Run, Suite, read_run
from kernelproof.results.outcome import UNCHECKED, Incident, Result, exit_code
from kernelproof.results.phrases import TOO_FEW
from kernelproof.results.steps import STEP, Conclusion
from kernelproof.scrub.fields import Secrets

_MOST_PASSING_RUNS = 30  # How far back a history is read.


@dataclass(frozen=True, slots=True)
class _Size:
    selection: str
    checked: int


def has_passed(run: Run) -> bool:
    """Whether the run passes by itself, before any comparison with another."""
    job = run.header.job
    if job and (job.cancelled or any(step.conclusion is not Conclusion.SUCCESS for step in job.steps)):
        return False
    code = exit_code([*run.results, *run.unreached()], run.incidents, run.header.allowed)
    return code is ExitCode.GOOD and run.header.finished and run.header.shard[1] == 1


class PassingSizes:
    """How many tests each suite checked in the runs that passed."""

    def __init__(self, secrets: Secrets | None) -> None:
        self._secrets = secrets
        self._runs: list[dict[str, _Size]] = []  # The oldest first.

    def add(self, run: Run) -> None:
        """Remember a run that is later than those so far, if it passed."""
        if has_passed(run):
            self._remember(run.header.suites, _count_checked(run.results), is_judged=_is_a_job(run))

    def add_history(self, folder: Path, *, until: str | None = None) -> None:
        """Remember the runs of a history that started no later than `until`. The report warns of damaged ones."""
        passing = []
        for child in reversed(run_folders(folder, until=until)):
            try:
                run = read_run(child)
            except InputError:
                continue
            if has_passed(run):
                passing.append((run.header.suites, _count_checked(run.results), _is_a_job(run)))
            if len(passing) == _MOST_PASSING_RUNS:
                break
        for suites, counts, is_judged in reversed(passing):
            self._remember(suites, counts, is_judged=is_judged)

    def shortfalls(
        self, suites: Sequence[Suite], results: Sequence[Result], incidents: Iterable[Incident]
    ) -> list[Incident]:
        """Return an error for each suite that checked too few tests, unless it has an error that explains this."""
        explained = {incident.suite for incident in incidents} | {
            result.suite for result in results if result.id == STEP
        }
        found = self._shortfalls(suites, _count_checked(results))
        return [incident for incident in found if incident.suite not in explained]

    def lost_suites(self, suites: Sequence[Suite]) -> list[Incident]:
        """Return an error for each suite that the same selection gave before and now lacks, as a second pytest run."""
        names = {self._name(suite.name) for suite in suites}
        lost = []
        for selection in sorted({suite.selection for suite in suites} - {""}):
            earlier = ({name: size for name, size in run.items() if size.selection == selection} for run in self._runs)
            latest: dict[str, _Size] = next(filter(None, reversed(list(earlier))), {})
            lost += [Incident(name, _fewer(0, size.checked)) for name, size in latest.items() if name not in names]
        return lost

    def _remember(self, suites: Sequence[Suite], counts: collections.Counter[str], *, is_judged: bool) -> None:
        """Add a passing run, unless it fell short of the one before. Only a job has recorded that itself."""
        if is_judged or not (any(self._shortfalls(suites, counts)) or self.lost_suites(suites)):
            self._runs.append({self._name(suite.name): _Size(suite.selection, counts[suite.name]) for suite in suites})

    def _shortfalls(self, suites: Sequence[Suite], counts: collections.Counter[str]) -> Iterator[Incident]:
        for suite in suites:
            checked = counts[suite.name]
            if suite.min_tests is not None:
                if checked < suite.min_tests:
                    reason = f"{TOO_FEW}{_tests(checked)}, and min_tests asks for {_tests(suite.min_tests)}"
                    yield Incident(suite.name, reason)
            elif not suite.is_search and (before := self._last_checked(suite)) and 5 * checked <= 4 * before:
                yield Incident(suite.name, _fewer(checked, before))

    def _last_checked(self, suite: Suite) -> int:
        """Return how many tests the suite last checked under this selection, or under one that is not known."""
        name = self._name(suite.name)
        for run in reversed(self._runs):
            size = run.get(name)
            if size and (size.selection == suite.selection or not size.selection or not suite.selection):
                return size.checked
        return 0

    def _name(self, suite: str) -> str:
        return self._secrets.name(suite) if self._secrets else suite


def _is_a_job(run: Run) -> bool:
    return bool(run.header.job and run.header.job.steps)


def _count_checked(results: Iterable[Result]) -> collections.Counter[str]:
    """Count the checked tests of each suite. One that was never reached counts, as it fails the run by itself."""
    return collections.Counter(
        result.suite for result in results if result.id != STEP and result.outcome not in UNCHECKED
    )


def _tests(count: int) -> str:
    return "1 test" if count == 1 else f"{count} tests"


def _fewer(checked: int, before: int) -> str:
    return (
        f"{TOO_FEW}{_tests(checked)}, and the last passing run checked {_tests(before)}; "
        "if that is meant, start a new history, or in a job give its step min_tests"
    )

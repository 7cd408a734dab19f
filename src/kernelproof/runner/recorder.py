"""Where a run's results go: the journal and the console, each exactly once."""

import math
from collections.abc import Sequence

import msgspec

from kernelproof.report.console import LiveReport
from kernelproof.results.journal import Journal, Loaded, Run
from kernelproof.results.outcome import TRIAGED, Incident, Outcome, Result
from kernelproof.runner.driver import Judged


class Recorder:
    """Keeps a run's results, and passes each to the journal and the console."""

    def __init__(self, run: Run, journal: Journal | None, report: LiveReport, max_failures: int | None) -> None:
        self.run = run
        self._journal = journal
        self._report = report
        self._written = len(run.results)
        self._provisional: list[int] = []  # The results of tests that failed only after another.
        self._unrated: list[int] = []  # Failures that their reruns may yet excuse.
        self._amended = False
        self._planned = sum(map(len, run.plan.values()))
        self._failures_left = max_failures or math.inf

    def add(self, result: Result, doubt: Judged | None = None) -> None:
        """Record a result. `doubt` is how the test ended in a process where another had failed."""
        if doubt and result.expected is not Outcome.XFAILED:
            # Written as flaky, so that a run which dies now cannot resume to green. `close` may lift it.
            self._provisional.append(len(self.run.results))
            reason = f"{doubt.outcome} after {doubt.reason} had failed; {result.outcome} in a fresh process"
            outcome = Outcome.FLAKY if result.outcome is Outcome.PASSED else result.outcome
            result = msgspec.structs.replace(result, outcome=outcome, reason=reason, detail=doubt.detail)
        elif result.expected is Outcome.FLAKY and result.outcome in TRIAGED:
            self._unrated.append(len(self.run.results))
        else:
            self._report.add(result)
            if result.outcome in TRIAGED:
                self._failures_left -= 1
        self.run.results.append(result)

    def failures_left(self) -> float:
        """Return how many more tests may fail before the run stops. Those from before a resume do not count."""
        return self._failures_left

    def has_tests_left(self) -> bool:
        return len(self.run.results) < self._planned

    def add_incident(self, incident: Incident) -> None:
        if not any((known.suite, known.reason) == (incident.suite, incident.reason) for known in self.run.incidents):
            self.run.incidents.append(incident)
            self._report.add_incident(incident)
            if self._journal:
                self._journal.append([incident])

    def add_loaded(self, loaded: Loaded) -> None:
        self.run.header.loaded.append(loaded)
        if self._journal:
            self._journal.write(self.run)
        self._written = len(self.run.results)

    def replace(self, results: Sequence[Result]) -> None:
        """Put these results in the place of those that their tests have."""
        by_key = {(result.suite, result.id): result for result in results}
        self.run.results[:] = [by_key.get((result.suite, result.id), result) for result in self.run.results]
        self._amended = True

    def add_triage(self, triaged: Sequence[Result]) -> None:
        self.replace(triaged)
        self._report.add_triage(triaged)

    def flush(self) -> None:
        if self._journal:
            self._journal.append(self.run.results[self._written :])
        self._written = len(self.run.results)
        self._report.refresh()

    def mark_running(self, suite: str, tests: Sequence[str]) -> None:
        """Record the tests that a resumed run must repeat, should this one be stopped before their tear-down."""
        self.flush()  # pytest reports a failed tear-down as its last test's result, which must be saved first.
        if self._journal:
            self._journal.write_running(suite, tests)

    def mark_finished(self) -> None:
        """Record that every process was seen to end. A folder without this does not read as passed."""
        if self._journal:
            self._journal.write_header(msgspec.structs.replace(self.run.header, finished=True))

    def is_red(self) -> bool:
        """Whether the run has failed, leaving aside the tests that failed only after another."""
        allowed, provisional = self.run.header.allowed, set(self._provisional)
        results = (result for number, result in enumerate(self.run.results) if number not in provisional)
        return bool(self.run.incidents) or not all(result.is_good(allowed) for result in results)

    def close(self) -> None:
        """Settle what only the whole run can, and give every planned test its line."""
        results, red = self.run.results, self.is_red()
        for number in self._provisional:
            if red and results[number].outcome is Outcome.FLAKY:  # The failure that it followed has the blame.
                results[number] = msgspec.structs.replace(results[number], outcome=Outcome.PASSED, detail="")
                self._amended = True
            self._report.add(results[number])
        for number in self._unrated:
            self._report.add(results[number])
        if self.has_tests_left():
            results += self.run.unreached()
        if self._journal and self._amended:
            self._journal.write(self.run)
        else:
            self.flush()

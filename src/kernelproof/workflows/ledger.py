"""Where a run's results go: the journal and the console, each exactly once."""

import msgspec

from kernelproof.report.console import LiveReport
from kernelproof.results.journal import Journal, Run
from kernelproof.results.outcome import HARMLESS, Incident, Outcome, Result
from kernelproof.run.driver import Judged
from kernelproof.run.supervisor import Finding


class Ledger:
    def __init__(self, run: Run, journal: Journal | None, report: LiveReport) -> None:
        self.run = run
        self._journal = journal
        self._report = report
        self._written = len(run.results)
        self._provisional: list[int] = []
        self._amended = False

    def add(self, suite: str, finding: Finding, source: str = "") -> None:
        verdict, doubt = finding.verdict, finding.followed
        if doubt:
            # Written as flaky, so that a run which dies now cannot resume to green. `close` may lift it.
            self._provisional.append(len(self.run.results))
            reason = f"{doubt.outcome} after {doubt.reason} had failed; {verdict.outcome} in a fresh process"
            outcome = Outcome.FLAKY if verdict.outcome is Outcome.PASSED else verdict.outcome
            verdict = Judged(verdict.id, outcome, reason, doubt.detail, verdict.duration_s)
        result = Result(suite, verdict.id, verdict.outcome, verdict.reason, verdict.detail, verdict.duration_s, source)
        self.run.results.append(result)
        if not doubt:
            self._report.add(result)

    def add_incident(self, incident: Incident) -> None:
        if not any((each.suite, each.reason) == (incident.suite, incident.reason) for each in self.run.incidents):
            self.run.incidents.append(incident)
            self._report.add_incident(incident)
            if self._journal:
                self._journal.append([incident])

    def add_triage(self, suite: str, notes: dict[str, str]) -> None:
        for number, result in enumerate(self.run.results):
            if result.suite == suite and result.id in notes:
                self.run.results[number] = msgspec.structs.replace(result, triage=notes[result.id])
                self._amended = True
        self._report.add_triage(notes)

    def flush(self) -> None:
        if self._journal:
            self._journal.append(self.run.results[self._written :])
        self._written = len(self.run.results)
        self._report.refresh()

    def is_red(self) -> bool:
        """Leaving aside the tests that failed only after another."""
        excused, provisional = HARMLESS | set(self.run.header.allowed), set(self._provisional)
        outcomes = (result.outcome for number, result in enumerate(self.run.results) if number not in provisional)
        return bool(self.run.incidents) or not excused.issuperset(outcomes)

    def close(self) -> None:
        """Settle what only the whole run can, and give every planned test its line."""
        results, red = self.run.results, self.is_red()
        for number in self._provisional:
            if red and results[number].outcome is Outcome.FLAKY:  # The failure that it followed has the blame.
                results[number] = msgspec.structs.replace(results[number], outcome=Outcome.PASSED, detail="")
                self._amended = True
            self._report.add(results[number])
        if len(results) < sum(map(len, self.run.plan.values())):
            results += self.run.unreached()
        if self._journal and self._amended:
            self._journal.write(self.run)
        else:
            self.flush()

"""Failures that have one cause, and the simplest problem that shows it."""

from collections.abc import Iterable
from dataclasses import dataclass

from kernelproof.results.outcome import AND, Result


@dataclass(frozen=True, slots=True)
class Shrunk:
    """What `kernelproof shrink` has found out."""

    given: str
    problem: str
    diagnosis: str
    matters: dict[str, str]  # Each key that is left, and what a change of it does.
    irrelevant: list[str]
    checks: int
    finished: bool  # Within the budget.
    script: str
    script_shows_it: bool
    script_output: str


@dataclass
class Finding:
    """The failures of one suite that have the same symptom, or that one declaration would allow."""

    suite: str
    title: str
    declaration: str
    failures: list[Result]
    shrunk: Shrunk | None = None
    not_shrunk: str = ""  # Why not, if that was tried.

    @property
    def example(self) -> Result:
        """The failure that is likely to be the quickest to shrink: one with a sole symptom and a short id."""
        return min(self.failures, key=lambda result: (AND in result.symptom, len(result.id), result.id))


class Findings:
    """Sorts failures into findings as they come."""

    def __init__(self) -> None:
        self._by_title: dict[tuple[str, str], Finding] = {}

    def add(self, failure: Result) -> Finding | None:
        """The result is a finding that this failure is the first of."""
        title = failure.symptom.partition(AND)[0] or failure.reason
        if failure.declaration:
            title = f"{failure.id.rpartition(':')[0]}: it passes with --declare {failure.declaration}"
        finding = self._by_title.setdefault(
            (failure.suite, title), Finding(failure.suite, title, failure.declaration, [])
        )
        finding.failures.append(failure)
        return finding if len(finding.failures) == 1 else None

    def of_suite(self, suite: str) -> list[Finding]:
        """Wrong results come first, and among them the rarest, which a list of cases is least likely to hold."""
        own = [finding for finding in self._by_title.values() if finding.suite == suite]
        return sorted(own, key=lambda finding: (bool(finding.declaration), len(finding.failures), finding.title))

    def __len__(self) -> int:
        return len(self._by_title)


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """Join the findings that have shrunk to the same problem, since one bug may show in several ways."""
    firsts: dict[tuple[str, str], Finding] = {}
    for finding in findings:
        first = firsts.setdefault((finding.suite, finding.shrunk.problem if finding.shrunk else finding.title), finding)
        if first is not finding:
            first.failures += finding.failures
    return list(firsts.values())

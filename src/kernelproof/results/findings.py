"""Failures that have one cause, and the simplest problem that shows it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from kernelproof.results.outcome import AND, Result


@dataclass(frozen=True, slots=True)
class Shrunk:
    """What `kernelproof shrink` has found out."""

    given: str
    problem: str
    diagnosis: str
    matters: dict[str, str]  # Each key that is left, and what a change of it does.
    irrelevant: list[str]
    needs: list[str]  # The keys for which a neighbouring value passes.
    checks: int
    finished: bool  # Within the budget.
    script: str
    script_shows_it: bool
    script_needs_kernelproof: bool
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
        self._split_off: list[Finding] = []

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

    def split(self, finding: Finding, failures: list[Result]) -> Finding:
        """Move some of a finding's failures into a new finding."""
        ids = {each.id for each in failures}
        finding.failures = [each for each in finding.failures if each.id not in ids]
        self._split_off.append(Finding(finding.suite, finding.title, finding.declaration, failures))
        return self._split_off[-1]

    def of_suite(self, suite: str) -> list[Finding]:
        """Wrong results come first, and among them the rarest, which a list of cases is least likely to hold."""
        own = [finding for finding in (*self._by_title.values(), *self._split_off) if finding.suite == suite]
        return sorted(own, key=_rank)


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """Join the findings that have shrunk alike, since one bug may show in several ways and on several problems."""
    joined: list[Finding] = []
    for finding in sorted(findings, key=lambda each: (each.shrunk is None, _rank(each))):
        if first := next((each for each in joined if _are_alike(each, finding)), None):
            first.failures += finding.failures
        else:
            joined.append(replace(finding, failures=list(finding.failures)))
    return sorted(joined, key=_rank)


def _are_alike(first: Finding, second: Finding) -> bool:
    """Two findings of one symptom stay apart only if shrinking has shown that they depend on different keys."""
    if first.suite != second.suite:
        return False
    if first.shrunk is None or second.shrunk is None:
        return first.title == second.title
    has_same_keys = first.title == second.title and first.shrunk.needs == second.shrunk.needs
    return has_same_keys or first.shrunk.problem == second.shrunk.problem


def _rank(finding: Finding) -> tuple[bool, int, str]:
    return bool(finding.declaration), len(finding.failures), finding.title

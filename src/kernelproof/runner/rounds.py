"""Repeat a suite's tests, each for as long as it passes."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from kernelproof.results.outcome import Outcome
from kernelproof.runner.driver import Judged
from kernelproof.runner.supervisor import Finding


class Rounds:
    def __init__(self, count: int, found: Callable[[Finding], None]) -> None:
        self._count, self._found = count, found
        self._number = 0
        self._passed: list[str] = []
        self.doubts: dict[str, Judged] = {}  # As a supervisor's, of the tests that have rounds to go.

    def of(self, tests: list[str]) -> Iterator[list[str]]:
        """Those of each round. `take` must have had the findings of one before the next is asked for."""
        while tests:
            self._number, self._passed = self._number + 1, []
            yield tests
            tests = self._passed

    def take(self, finding: Finding) -> None:
        verdict = finding.verdict
        doubt = self.doubts.pop(verdict.id, finding.followed)
        if verdict.outcome is not Outcome.PASSED:
            if self._number > 1:
                reason = f"in repeat {self._number} of {self._count}: {verdict.reason}"
                finding = replace(finding, verdict=replace(verdict, reason=reason))
            self._found(finding)
        elif self._number < self._count:
            self._passed.append(verdict.id)
            if doubt:
                self.doubts[verdict.id] = doubt
        else:
            self._found(replace(finding, followed=doubt) if doubt else finding)

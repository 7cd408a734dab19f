"""Decide whether a process's many failures are their own, in far fewer processes than one for each.

A failure is believed once it has been seen without each of the failures that came before it. Number the tests in doubt
in the order in which they ran, from 1. Round B runs those whose number has bit B set. Of two numbers, the higher has
a bit that the lower lacks, so each test runs at least once without any given earlier one. 63 failures take six rounds.

If a verdict changes in a round, one failure does affect another, and what has been seen so far proves nothing.
"""

from collections.abc import Sequence

from kernelproof.results.outcome import Outcome
from kernelproof.results.phrases import gist
from kernelproof.runner.batch import TAINTING, Batch
from kernelproof.runner.driver import Judged


class SecondLook:
    def __init__(self, batch: Batch, verdicts: Sequence[Judged]) -> None:
        """Plan the rounds for some of the verdicts that a batch has left in doubt."""
        self.company = batch.started  # The tests of the process in which they first failed.
        self.troubles = batch.doubted_troubles
        self.verdicts: dict[str, Judged] = {}  # Those that are still in doubt, in the order in which they ran.
        self._numbers: dict[str, int] = {}
        number = 1
        for verdict in sorted(verdicts, key=lambda verdict: batch.position[verdict.id]):
            self.verdicts[verdict.id] = verdict
            self._numbers[verdict.id] = number
            if verdict.outcome in TAINTING:  # A skip harms no other test, so it can share the next one's number.
                number += 1
        self.rounds_left = max(self._numbers.values(), default=0).bit_length()

    def next_round(self) -> list[str]:
        """Return the tests for the next process, or none if those still in doubt can now be believed."""
        while self.rounds_left:
            self.rounds_left -= 1
            if tests := [test for test in self.verdicts if self._numbers[test] >> self.rounds_left & 1]:
                return tests
        return []

    def confirms(self, batch: Batch) -> bool:
        """Take the result of a round, and say whether each of its tests ended as it had at first."""
        seen = {verdict.id: _signature(verdict) for verdict in (*batch.judged, *batch.doubted)}
        is_same = all(seen.get(test) == _signature(self.verdicts[test]) for test in batch.tests)
        for verdict in batch.judged:
            del self.verdicts[verdict.id]
        self.troubles += batch.doubted_troubles
        return is_same


def is_worth_rounds(verdict: Judged, spent_s: float, startup_s: float) -> bool:
    """Whether a test can join a second look. One that ends its process, or is slow, is cheaper to run just once."""
    ends_process = verdict.outcome in (Outcome.CRASHED, Outcome.TIMEOUT)
    return not ends_process and spent_s + (verdict.duration_s or 0) < startup_s


def _signature(verdict: Judged) -> tuple[Outcome, list[str]]:
    return verdict.outcome, gist(verdict.reason)

"""Decide from counted runs whether a failure is new, for `run --base` and for a job's base alike.

A failure proves itself, and a pass does not: a test that fails one run in three passes three runs in a row 30% of the
time. So the test is first counted where it is known to fail, and that count says how many passes are enough elsewhere.
"""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

from kernelproof.results.outcome import OnBase
from kernelproof.results.phrases import clipped, gist

DOUBT = 0.01  # How often a failure that the base has too may be called new.
BaseVerdict = tuple[OnBase | None, str]  # With its words. None if the base gave no verdict.
ABSENT: BaseVerdict = (OnBase.NEW, "new: the base has no such test, skips it or expects it to fail")


@dataclass(frozen=True, slots=True)
class Tally:
    """How often a test ran, and how often it failed."""

    failures: int = 0
    runs: int = 0

    def __str__(self) -> str:
        return f"{self.failures} of {self.runs} runs"

    @property
    def always_fails(self) -> bool:
        return 0 < self.failures == self.runs

    def chance_of_passing(self, times: int) -> float:
        """Return the chance that the test passes so many times in a row somewhere that it fails just as often.

        If both places are alike, every order of all the runs is equally likely. This is the share of those orders in
        which the new runs hold none of the failures, so it needs no estimate of the rate.
        """
        chance = 1.0
        for number in range(1, times + 1):
            chance *= (self.runs - self.failures + number) / (self.runs + number)
        return chance

    def passes_needed(self, doubt: float, *, most: int) -> int:
        """Return how many passes in a row make that chance no more than `doubt`, or else `most`."""
        counts = range(1, most)
        return 1 + bisect.bisect_left(counts, True, key=lambda times: self.chance_of_passing(times) <= doubt)


def counted_here(reruns: Tally) -> Tally:
    """Return a failure's rate in its own build.

    The run that first showed it is no fair sample, since its failure is why we look. It counts only if no other does.
    """
    return reruns if reruns.failures else Tally(1, reruns.runs + 1)


def compare(here: Tally, base: Tally, reason: str, reasons_on_base: Sequence[str]) -> BaseVerdict:
    """Judge a failure that has run on the base at least once."""
    if not base.failures:
        kind = OnBase.NEW if here.chance_of_passing(base.runs) <= DOUBT else OnBase.PROBABLY_NEW
        return kind, f"{kind}: passes in {base.runs} of {base.runs} runs on the base, and fails in {here} here"
    kind = OnBase.NOT_NEW if base.always_fails or here.always_fails else OnBase.INTERMITTENT_ON_BOTH
    text = f"{kind}: fails in {base} on the base, and fails in {here} here"
    if gist(reason) not in map(gist, reasons_on_base):  # The base may only lack a file that git does not track.
        text += f"; its reason on the base differs: {clipped(reasons_on_base[0], 160)}"
    return kind, text

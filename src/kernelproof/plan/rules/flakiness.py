"""Decide from its reruns whether a known-flaky test fails more often than its rule allows.

This is Wald's sequential test. It weighs the rule's rate against a worse one after each rerun, and its confidence
holds wherever it stops. The failure that prompted the reruns is no fair sample, so it is not counted.
"""

import math
from dataclasses import dataclass, field

from kernelproof.errors import InputError
from kernelproof.results.outcome import Outcome

DEFAULT_RATE = 0.5
MOST_RERUNS = 60
_MOST_WITHOUT_VERDICT = 3
_WORSE_ODDS = 4  # The worse rate has this many times the odds of the rule's: 80% against 50%.
_SURE_ABOVE = math.log(100)  # A test within its rate gets this far less than once in 100 times.
_SURE_WITHIN = -math.log(20)
_FAILURES = (Outcome.FAILED, Outcome.CRASHED, Outcome.TIMEOUT)


def parse_rate(text: str) -> float:
    """Read a share of runs, such as `0.2` or `20%`."""
    try:
        rate = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        rate = math.nan
    if not 0 < rate < 1:
        raise InputError(f"rate: {text[:80]!r} is not a fraction between 0 and 1; write it as 0.2 or 20%")
    return rate


@dataclass(slots=True)
class FlakyReruns:
    """The reruns of one test that has failed under a `flaky` rule."""

    allowed_rate: float
    outcomes: list[Outcome] = field(default_factory=list)

    @property
    def is_settled(self) -> bool:
        """Whether further reruns are needless."""
        without_verdict = len(self.outcomes) - self._failures - self._passes
        return (
            not _SURE_WITHIN < self._evidence < _SURE_ABOVE
            or len(self.outcomes) >= MOST_RERUNS
            or without_verdict >= _MOST_WITHOUT_VERDICT
        )

    @property
    def is_excused(self) -> bool:
        """Whether the rule covers the test. Where the reruns were cut short, the rate so far decides."""
        if not self._passes or self._evidence >= _SURE_ABOVE:
            return False
        return self.is_settled or self._failures / (self._failures + self._passes) <= self.allowed_rate

    def describe(self) -> str:
        failures, runs = self._failures + 1, self._failures + self._passes + 1
        if self.is_excused:
            return f"known flaky: fails in {failures} of {runs} runs ({failures / runs:.0%})"
        if not self.is_settled:
            why = "the triage budget was spent before its reruns could excuse it"
        elif self._passes:
            why = f"that is more often than the {self.allowed_rate * 100:g}% that it allows"
        else:
            why = "a test that never passes is not flaky"
        return f"fails in {failures} of {runs} runs, and its rule does not cover it: {why}"

    @property
    def _failures(self) -> int:
        return sum(outcome in _FAILURES for outcome in self.outcomes)

    @property
    def _passes(self) -> int:
        return self.outcomes.count(Outcome.PASSED)

    @property
    def _evidence(self) -> float:
        """The logarithm of how much likelier these reruns are at the worse rate than at the rule's."""
        rate = self.allowed_rate
        worse = _WORSE_ODDS * rate / (1 - rate + _WORSE_ODDS * rate)
        return self._failures * math.log(worse / rate) + self._passes * math.log((1 - worse) / (1 - rate))

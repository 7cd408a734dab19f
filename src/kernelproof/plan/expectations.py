"""What the rules, and a file's own marks, make of one suite's tests and their verdicts."""

import dataclasses
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from kernelproof.plan.case import Fate
from kernelproof.plan.rules.rule import Override, Rule, Treatment, Verb
from kernelproof.results.outcome import TRIAGED, Outcome, Result

_PLAIN = Treatment()


@dataclasses.dataclass(frozen=True, slots=True)
class Expectations:
    treatments: Mapping[str, Treatment]

    @classmethod
    def of(cls, treatments: Mapping[str, Treatment], fates: Mapping[str, Fate]) -> "Expectations":
        """A user's rule comes before a file's mark."""
        marks = {fate: Rule.of(fate) for fate in set(fates.values())}
        marked = {test: Treatment((*treatments.get(test, _PLAIN).rules, marks[fate])) for test, fate in fates.items()}
        return cls({**treatments, **marked})

    def skips(self) -> list[str]:
        return [test for test, treatment in self.treatments.items() if treatment.verb is Verb.SKIP]

    def may_excuse(self, test: str) -> bool:
        """Whether the run can pass though this test fails."""
        return self.treatments.get(test, _PLAIN).verb is not None

    def flaky_rate(self, test: str) -> float:
        """The share of its runs in which a test under a `flaky` rule may fail."""
        rule = self.treatments[test].deciding
        assert rule is not None
        return rule.rate

    def override_of(self, test: str) -> Override:
        return self.treatments.get(test, _PLAIN).override

    def overrides(self) -> set[Override]:
        return {treatment.override for treatment in set(self.treatments.values()) if treatment.verb is not Verb.SKIP}

    def groups(self, tests: Iterable[str]) -> list[tuple[Override, list[str]]]:
        """Tests that are expected to fail get processes of their own, so that they take the blame for no other."""
        groups: dict[tuple[Override, Verb | None], list[str]] = {(Override(), None): []}
        plain = groups[Override(), None]
        for test in tests:
            treatment = self.treatments.get(test)
            (groups.setdefault((treatment.override, treatment.verb), []) if treatment else plain).append(test)
        return [(override, members) for (override, _), members in groups.items() if members]

    def apply(self, result: Result, *, ran: bool) -> Result:
        """A test that could not even be called has not failed in the way that a rule expects."""
        if (treatment := self.treatments.get(result.id)) is None:
            return result
        rule, outcome = treatment.deciding, result.outcome
        if rule and rule.verb is Verb.SKIP:
            return replace(
                result,
                outcome=Outcome.SKIPPED,
                reason=rule.reason,
                detail="",
                expected=Outcome.SKIPPED,
                rule=rule.source,
            )
        if allowing := treatment.allowing(outcome):
            return replace(result, expected=outcome, rule=allowing.source)
        if treatment.override != Override():
            overriding = next(each for each in treatment.rules if each.override != Override())
            remark = f"run with {treatment.override}: {overriding.reason}"
            result = replace(result, reason="; ".join(filter(None, (result.reason, remark))), rule=overriding.source)
        rule = (outcome in TRIAGED and treatment.knowing(_symptom_of(result))) or rule
        if rule is None or not ran:
            return result
        if rule.verb is Verb.FLAKY:  # A failure stays one until its reruns excuse it.
            return replace(result, expected=Outcome.FLAKY, rule=rule.source)
        if outcome in TRIAGED:
            detail = result.detail or f"{outcome}: {result.reason}"
            result = replace(result, outcome=Outcome.XFAILED, reason=rule.reason, detail=detail)
        elif outcome is Outcome.PASSED and rule.verb is Verb.XFAIL:
            reason = f"it passed, and {rule.source} expects it to fail ({rule.reason}); narrow or remove that rule"
            result = replace(result, outcome=Outcome.XPASSED, reason=reason)
        return replace(result, expected=Outcome.XFAILED, rule=rule.source)


def _symptom_of(result: Result) -> str:
    """A kernel that ends its process leaves no verdict, so the way that it ended is its symptom."""
    return result.symptom or (result.reason if result.outcome is Outcome.CRASHED else "")

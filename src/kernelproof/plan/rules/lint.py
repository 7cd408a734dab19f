"""Rules that have expired, that can never hold, or that an earlier one always comes before."""

import datetime
from collections.abc import Collection, Iterator, Sequence

from kernelproof.plan.findings import Finding, missed_steppings
from kernelproof.plan.rules.conditions import Subject, is_possible
from kernelproof.plan.rules.rule import Rule, Verb
from kernelproof.targets.chips import Chips


def lint(
    rules: Sequence[Rule], tests: Collection[str], chips: Chips, today: datetime.date, *, has_runs: bool
) -> Iterator[Finding]:
    """Find mistakes in rules, even with no `tests`. Only a run folder can show that a named suite's rule is dead."""
    matched: dict[Rule, set[str]] = {rule: set() for rule in rules}
    for test in map(Subject, tests):
        for rule in rules:
            if rule.which.holds(test):
                matched[rule].add(test.id)
    for number, rule in enumerate(rules):
        if rule.has_expired(today):
            yield Finding(
                rule.source, "expired-rule", f"this rule expired on {rule.until}", "remove it, or move its date"
            )
        elif impossible := [key for key, choices in rule.which.fields.items() if not any(map(is_possible, choices))]:
            yield Finding(
                rule.source,
                "dead-rule",
                f"no value of {impossible[0]} satisfies all of this rule's conditions",
                "correct or remove it",
            )
        elif tests and not matched[rule] and (has_runs or not rule.where.suites):
            yield Finding(rule.source, "dead-rule", "this rule matches no test of these inputs", "correct or remove it")
        elif shadows := _shadows(rule, rules[:number], matched):
            text = f"{', '.join(each.source for each in shadows)} always decides before this rule does"
            yield Finding(rule.source, "shadowed-rule", text, "remove it, or put the narrower rule first")
        yield from _missed_steppings(rule, rules, chips)


def _shadows(rule: Rule, earlier: Sequence[Rule], matched: dict[Rule, set[str]]) -> list[Rule]:
    before = [
        each
        for each in earlier
        if (each.verb is Verb.SKIP or rule.decides <= each.decides)
        and (each.until or datetime.date.max) >= (rule.until or datetime.date.max)
        and each.where.covers(rule.where)
    ]
    if alone := [each for each in before if each.which.covers(rule.which)]:
        return alone[:1]
    together = [each for each in before if matched[each] & matched[rule]]
    return together if matched[rule] <= set().union(*(matched[each] for each in together)) else []


def _missed_steppings(rule: Rule, rules: Sequence[Rule], chips: Chips) -> Iterator[Finding]:
    """A stepping that another rule treats in its own way was not forgotten."""
    treated = {name for each in rules if each.which.covers(rule.which) for name in each.where.chips or ()}
    named = [chip for chip in chips if chip.name in (rule.where.chips or ())]
    yield from missed_steppings(rule.source, named, [chip for chip in chips if chip.name in treated], chips, "{}")

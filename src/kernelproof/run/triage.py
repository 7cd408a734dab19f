"""Rerun failures alone, and on a base build, to learn whose fault they are."""

import collections
import time
from collections.abc import Iterable, Mapping

from kernelproof.results.outcome import Outcome
from kernelproof.run.driver import Driver
from kernelproof.run.supervisor import Crew, Finding, Supervisor

TRIAGED = frozenset({Outcome.FAILED, Outcome.CRASHED, Outcome.TIMEOUT})
Reruns = Mapping[str, list[Outcome]]


def rerun(driver: Driver, crew: Crew, tests: Iterable[str], times: int, budget_s: float) -> Reruns:
    outcomes = collections.defaultdict(list)
    deadline = time.monotonic() + budget_s

    def found(finding: Finding) -> None:
        outcomes[finding.verdict.id].append(finding.verdict.outcome)

    supervisor = Supervisor(driver, crew, 0.0, found, lambda trouble: None)
    supervisor.run_alone(list(tests) * times, lambda: time.monotonic() < deadline)
    return outcomes


def describe(alone: list[Outcome], *, was_alone: bool) -> str:
    failures, runs = _tally(alone)
    if not runs:
        return "no verdict: its reruns did not run" if alone else "not rerun: the triage budget was spent"
    if failures == runs:
        return f"always fails: {failures} of {runs} runs alone"
    if failures:
        return f"intermittent: fails in {failures} of {runs} runs alone ({failures / runs:.0%})"
    if was_alone:
        return f"intermittent: fails in 1 of {runs + 1} runs alone ({1 / (runs + 1):.0%})"
    return f"fails only in company: 0 of {runs} runs alone"


def describe_base(outcomes: list[Outcome] | None) -> str:
    """None: the base has no such test."""
    if outcomes is None:
        return "new: the base has no such test"
    failures, runs = _tally(outcomes)
    if not runs:
        return f"on the base it is {outcomes[0]}" if outcomes else "not run on the base: the triage budget was spent"
    return (
        f"not new: fails in {failures} of {runs} runs on the base"
        if failures
        else f"new: passes in {runs} of {runs} runs on the base"
    )


def _tally(outcomes: list[Outcome]) -> tuple[int, int]:
    failures = sum(outcome in TRIAGED for outcome in outcomes)
    return failures, failures + outcomes.count(Outcome.PASSED)

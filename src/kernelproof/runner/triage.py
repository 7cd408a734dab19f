"""Rerun failures alone, beside load on the GPU and on a base build, to learn whose fault they are."""

import collections
import time
from collections.abc import Iterable, Mapping, Sequence

from kernelproof.results.outcome import TRIAGED, Outcome
from kernelproof.runner.driver import Driver
from kernelproof.runner.gpu_load import BUDGET_SPENT, NoLoad, running_load
from kernelproof.runner.supervisor import Crew, Finding, Supervisor

Reruns = Mapping[str, list[Outcome]]


def rerun(driver: Driver, crew: Crew, tests: Iterable[str], times: int, budget_s: float) -> Reruns:
    outcomes = collections.defaultdict(list)
    deadline = time.monotonic() + budget_s

    def found(finding: Finding) -> None:
        outcomes[finding.verdict.id].append(finding.verdict.outcome)

    supervisor = Supervisor(driver, crew, 0.0, found, lambda trouble: None)
    supervisor.run_alone(list(tests) * times, lambda: time.monotonic() < deadline)
    return outcomes


def rerun_under_load(driver: Driver, crew: Crew, tests: Sequence[str], times: int, budget_s: float) -> dict[str, str]:
    """Rerun tests one at a time while another process keeps their GPU busy, and say what that shows of each."""
    outcomes: dict[str, list[Outcome]] = {test: [] for test in tests}
    deadline = time.monotonic() + budget_s
    why_not = BUDGET_SPENT

    def go_on() -> bool:
        return time.monotonic() < deadline

    try:
        with running_load(crew, driver.python, go_on) as load:

            def found(finding: Finding) -> None:
                load.require_running()  # A rerun counts only if the load has lasted to its end.
                outcomes[finding.verdict.id].append(finding.verdict.outcome)

            Supervisor(driver, load.crew, 0.0, found, lambda trouble: None).run_alone(list(tests) * times, go_on)
    except NoLoad as error:
        why_not = str(error)
    return {
        test: _describe_under_load(seen) if seen else f"not tried under load: {why_not}"
        for test, seen in outcomes.items()
    }


def passes(alone: list[Outcome]) -> bool:
    """Whether a test passed in its reruns, and failed in none."""
    failures, runs = _tally(alone)
    return runs > 0 and failures == 0


def describe(alone: list[Outcome], *, was_alone: bool) -> str:
    failures, runs = _tally(alone)
    if not runs:
        return "no verdict: its reruns did not run" if alone else f"not rerun: {BUDGET_SPENT}"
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
        return f"on the base it is {outcomes[0]}" if outcomes else f"not run on the base: {BUDGET_SPENT}"
    return (
        f"not new: fails in {failures} of {runs} runs on the base"
        if failures
        else f"new: passes in {runs} of {runs} runs on the base"
    )


def _describe_under_load(outcomes: list[Outcome]) -> str:
    failures, runs = _tally(outcomes)
    if not runs:
        return f"no verdict under load: there it is {outcomes[0]}"
    if not failures:
        return f"does not return under load: passes in {runs} of {runs} runs beside another process on the GPU"
    text = f"returns under load: fails in {failures} of {runs} runs beside another process on the GPU"
    if outcomes.count(Outcome.TIMEOUT) == failures:
        text += ", but only by timing out, which a slower GPU may explain"
    return text


def _tally(outcomes: list[Outcome]) -> tuple[int, int]:
    failures = sum(outcome in TRIAGED for outcome in outcomes)
    return failures, failures + outcomes.count(Outcome.PASSED)

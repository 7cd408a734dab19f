"""Rerun failures to learn whose fault they are: alone, after earlier tests, under load and on a base build."""

import collections
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from kernelproof.errors import note
from kernelproof.plan.rules.flakiness import FlakyReruns
from kernelproof.results.outcome import TRIAGED, Outcome, Result
from kernelproof.runner.culprits import Search, find_culprits
from kernelproof.runner.driver import Driver
from kernelproof.runner.gpu_load import BUDGET_SPENT, NoLoad, running_load
from kernelproof.runner.listed import Listed
from kernelproof.runner.supervisor import Settled, Supervisor, Workers

Outcomes = dict[str, list[Outcome]]  # Those of each test's reruns.


@dataclass(frozen=True, slots=True)
class Reruns:
    times: int
    budget_s: float  # For one suite. No rerun starts after it.


@dataclass(frozen=True, slots=True)
class Diagnosis:
    """What triage has found out about one failure."""

    text: str
    culprits: Sequence[str] = ()  # The earlier tests after which it fails.
    is_excused: bool = False  # It fails no more often than its `flaky` rule allows.


def rate_known_flaky(suite: Listed, tests: Sequence[str], workers: Workers, budget_s: float) -> dict[str, Diagnosis]:
    """Rerun known-flaky failures until it is clear whether they fail more often than their rules allow."""
    note(f"rerunning {len(tests):,} known-flaky that failed in {suite.driver.name} alone, to learn their rate")
    reruns = {test: FlakyReruns(suite.expectations.flaky_rate(test)) for test in tests}
    go_on = _within(budget_s)
    unsettled = list(tests)
    while unsettled and go_on():
        times = max(1, len(workers.slots) // len(unsettled))
        for test, outcomes in _rerun_alone(suite, suite, unsettled, workers, times, go_on).items():
            reruns[test].outcomes += outcomes
        unsettled = [test for test in unsettled if not reruns[test].is_settled]
    return {test: Diagnosis(reruns[test].describe(), is_excused=reruns[test].is_excused) for test in tests}


def diagnose(
    suite: Listed,
    failures: Sequence[Result],
    company: Mapping[str, Sequence[str]],
    base: Listed | None,
    workers: Workers,
    reruns: Reruns,
    has_gpu: Callable[[], bool],
) -> dict[str, Diagnosis]:
    """Rerun unexpected failures. `company` has, for each, the tests that its process started."""
    tests = [result.id for result in (failures if base else _first_of_each_symptom(failures))]
    note(
        f"rerunning {len(tests):,} failed in {suite.driver.name} alone, {reruns.times} times each; "
        "--triage 0 turns this off"
    )
    go_on = _within(reruns.budget_s)
    alone = _rerun_alone(suite, suite, tests, workers, reruns.times, go_on)
    texts, culprits, unexplained = {}, {}, []
    for test in tests:
        started = company.get(test, ())
        texts[test] = [_describe_alone(alone[test], was_alone=list(started[:1]) == [test])]
        failed, runs = _tally(alone[test])
        if failed or not runs:
            continue
        if test in started[1:]:
            search = _search(suite, test, started[: started.index(test)], workers, reruns.times, go_on)
            texts[test].append(search.describe())
            culprits[test] = search.culprits
        if not culprits.get(test):
            unexplained.append(test)
    if unexplained and suite.driver.is_foreign and has_gpu():  # A kernel's check makes its own load.
        for test, text in _rerun_under_load(suite, unexplained, workers, reruns.times, go_on):
            texts[test].append(text)
    if base:
        for test, text in _rerun_on_base(suite, base, tests, culprits, workers, reruns):
            texts[test].append(text)
    return {test: Diagnosis("; ".join(texts[test]), culprits.get(test, ())) for test in tests}


def hidden_failures(
    suite: Listed, companies: Iterable[Sequence[str]], recovered: Collection[str], workers: Workers, budget_s: float
) -> Iterator[Settled]:
    """Find the tests that were taken for victims of another failure, and fail without it too.

    Each company holds the passing tests of one process, among them those that passed only in a fresh one.
    """
    go_on = _within(budget_s)
    for company in companies:
        tests = list(company)
        while go_on() and (suspects := [test for test in tests if test in recovered]):
            verdicts: list[Settled] = []
            driver, its_workers = suite.under(suite.expectations.override_of(tests[0]), workers)
            supervisor = Supervisor(driver, its_workers, 0.0, verdicts.append, lambda trouble: None)
            supervisor.run_each([tests[: tests.index(suspects[-1]) + 1]], go_on)
            failures = [settled for settled in verdicts if settled.verdict.outcome in TRIAGED]
            first = min(failures, key=lambda settled: tests.index(settled.verdict.id), default=None)
            if first is None or first.verdict.id not in recovered:
                break
            yield first
            tests.remove(first.verdict.id)


def _within(budget_s: float) -> Callable[[], bool]:
    deadline = time.monotonic() + budget_s
    return lambda: time.monotonic() < deadline


def _first_of_each_symptom(failures: Sequence[Result]) -> list[Result]:
    """Keep the first failure with each symptom, and all that have none."""
    firsts: dict[str, Result] = {}
    for result in failures:
        firsts.setdefault(result.symptom or result.id, result)
    return list(firsts.values())


def _run_each(
    driver: Driver, workers: Workers, batches: Sequence[Sequence[str]], go_on: Callable[[], bool]
) -> Outcomes:
    outcomes: Outcomes = collections.defaultdict(list)

    def record(settled: Settled) -> None:
        outcomes[settled.verdict.id].append(settled.verdict.outcome)

    Supervisor(driver, workers, 0.0, record, lambda trouble: None).run_each(batches, go_on)
    return outcomes


def _rerun_alone(
    suite: Listed, build: Listed, tests: Sequence[str], workers: Workers, times: int, go_on: Callable[[], bool]
) -> Outcomes:
    """Run each test in processes of its own, in `build` and under the rules of `suite`."""
    outcomes: Outcomes = collections.defaultdict(list)
    for override, group in suite.expectations.groups(tests):
        outcomes |= _run_each(*build.under(override, workers), [[test] for test in group] * times, go_on)
    return outcomes


def _search(
    suite: Listed, test: str, earlier: Sequence[str], workers: Workers, times: int, go_on: Callable[[], bool]
) -> Search:
    note(f"{test} passes alone, so looking for the earlier test that makes it fail")
    driver, workers = suite.under(suite.expectations.override_of(test), workers)

    def fails_after(others: Sequence[str]) -> bool | None:
        if not go_on():
            return None
        return not TRIAGED.isdisjoint(_run_each(driver, workers, [[*others, test]], lambda: True)[test])

    known = set(suite.listing.tests)  # A look-alike name may have dragged others in.
    return find_culprits([other for other in earlier if other in known], fails_after, times)


def _rerun_under_load(
    suite: Listed, tests: Sequence[str], workers: Workers, times: int, go_on: Callable[[], bool]
) -> Iterator[tuple[str, str]]:
    """Rerun tests one at a time while another process keeps their GPU busy, and say what that shows of each."""
    note(f"rerunning {len(tests):,} failed in {suite.driver.name} beside load on the GPU, since they pass alone")
    for override, group in suite.expectations.groups(tests):
        outcomes, why_not = _run_beside_load(*suite.under(override, workers), group * times, go_on)
        for test in group:
            yield test, _describe_under_load(outcomes[test]) if outcomes[test] else f"not tried under load: {why_not}"


def _run_beside_load(
    driver: Driver, workers: Workers, tests: Sequence[str], go_on: Callable[[], bool]
) -> tuple[Outcomes, str]:
    """Return the outcomes, and why any are missing."""
    outcomes: Outcomes = collections.defaultdict(list)
    try:
        with running_load(workers, driver.python, go_on) as load:

            def record(settled: Settled) -> None:
                load.require_running()  # A rerun counts only if the load has lasted to its end.
                outcomes[settled.verdict.id].append(settled.verdict.outcome)

            supervisor = Supervisor(driver, load.workers, 0.0, record, lambda trouble: None)
            supervisor.run_each([[test] for test in tests], go_on)
    except NoLoad as error:
        return outcomes, str(error)
    return outcomes, BUDGET_SPENT


def _rerun_on_base(
    suite: Listed,
    base: Listed,
    tests: Sequence[str],
    culprits: Mapping[str, Sequence[str]],
    workers: Workers,
    reruns: Reruns,
) -> Iterator[tuple[str, str]]:
    known, go_on = set(base.listing.tests), _within(reruns.budget_s)
    alone = [test for test in tests if test in known and not culprits.get(test)]
    outcomes = _rerun_alone(suite, base, alone, workers, reruns.times, go_on)
    uncollected = {verdict.id for verdict in base.listing.settled if verdict.outcome is Outcome.FAILED}
    for test in tests:
        if test in known and culprits.get(test):  # Alone it would pass on any build.
            batch = [other for other in (*culprits[test], test) if other in known]
            driver, its_workers = base.under(suite.expectations.override_of(test), workers)
            outcomes[test] = _run_each(driver, its_workers, [batch] * reruns.times, go_on)[test]
        if test.partition("::")[0] in uncollected - {test}:
            yield test, "the base cannot collect its file"
        elif test in known:
            yield test, _describe_on_base(outcomes[test])
        else:
            yield test, "new: the base has no such test"


def _describe_alone(outcomes: list[Outcome], *, was_alone: bool) -> str:
    failures, runs = _tally(outcomes)
    if not outcomes:
        return f"not rerun: {BUDGET_SPENT}"
    if not runs:
        return "no verdict: its reruns did not run"
    if failures == runs:
        return f"always fails: {failures} of {runs} runs alone"
    if not failures and not was_alone:
        return f"fails only in company: 0 of {runs} runs alone"
    if not failures:  # Its first failure was in a run alone too.
        failures, runs = 1, runs + 1
    return f"intermittent: fails in {failures} of {runs} runs alone ({failures / runs:.0%})"


def _describe_on_base(outcomes: list[Outcome]) -> str:
    failures, runs = _tally(outcomes)
    if not outcomes:
        return f"not run on the base: {BUDGET_SPENT}"
    if not runs:
        return f"on the base it is {outcomes[0]}"
    if failures:
        return f"not new: fails in {failures} of {runs} runs on the base"
    return f"new: passes in {runs} of {runs} runs on the base"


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
    """Count the failures, and the runs that either failed or passed."""
    failures = sum(outcome in TRIAGED for outcome in outcomes)
    return failures, failures + outcomes.count(Outcome.PASSED)

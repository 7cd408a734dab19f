"""Rerun failures to learn whose fault they are: alone, after earlier tests, under load and on a base build."""

import collections
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from kernelproof.errors import note
from kernelproof.plan.rules.flakiness import FlakyReruns
from kernelproof.results.outcome import HARMLESS, TRIAGED, OnBase, Outcome, Result
from kernelproof.results.phrases import counted
from kernelproof.runner.culprits import Search, find_culprits
from kernelproof.runner.driver import Driver, Judged
from kernelproof.runner.gpu_load import BUDGET_SPENT, NoLoad, running_load
from kernelproof.runner.listed import Listed
from kernelproof.runner.on_base import ABSENT, DOUBT, BaseVerdict, Tally, compare, counted_here
from kernelproof.runner.supervisor import Settled, Supervisor, Workers

Verdicts = dict[str, list[Judged]]  # Those of each test's reruns.
_MOST_ON_BASE = 3  # Times `--triage`. Seven passes show a failure to be new that returned in three runs of three.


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
    on_base: OnBase | None = None


def rate_known_flaky(suite: Listed, tests: Sequence[str], workers: Workers, budget_s: float) -> dict[str, Diagnosis]:
    """Rerun known-flaky failures until it is clear whether they fail more often than their rules allow."""
    note(
        f"rerunning {counted(len(tests), 'failed test')} of {suite.driver.name}, marked as flaky, "
        "to measure how often each fails"
    )
    reruns = {test: FlakyReruns(suite.expectations.flaky_rate(test)) for test in tests}
    go_on = _within(budget_s)
    unsettled = list(tests)
    while unsettled and go_on():
        times = max(1, len(workers.slots) // len(unsettled))
        for test, verdicts in _rerun_alone(suite, suite, unsettled, workers, times, go_on).items():
            reruns[test].outcomes += [verdict.outcome for verdict in verdicts]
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
        f"rerunning {counted(len(tests), 'failed test')} of {suite.driver.name}, "
        f"each alone in a fresh process, {counted(reruns.times, 'time')}; "
        "--triage 0 turns this off"
    )
    go_on = _within(reruns.budget_s)
    alone = _rerun_alone(suite, suite, tests, workers, reruns.times, go_on)
    texts, culprits, unexplained = {}, {}, []
    rates: dict[str, Tally | None] = {}  # How often each fails as it is rerun. None if only its company makes it fail.
    for test in tests:
        started, tally = company.get(test, ()), _tally(alone[test])
        was_alone = list(started[:1]) == [test]
        texts[test] = [_describe_alone(alone[test], was_alone=was_alone)]
        rates[test] = counted_here(tally)
        if tally.failures or not tally.runs:
            continue
        if test in started[1:]:
            search = _search(suite, test, started[: started.index(test)], workers, reruns.times, go_on)
            texts[test].append(search.describe())
            culprits[test] = search.culprits
            rates[test] = Tally(reruns.times, reruns.times) if search.culprits else None
        if not culprits.get(test):
            unexplained.append(test)
    if unexplained and suite.driver.is_foreign and has_gpu():  # A kernel's check makes its own load.
        for test, text in _rerun_under_load(suite, unexplained, workers, reruns.times, go_on):
            texts[test].append(text)
    on_base = {}
    if base:
        verdicts = _rerun_on_base(suite, base, rates, culprits, workers, reruns)
        for failure in failures:
            on_base[failure.id], text = _judge_on_base(failure, rates[failure.id], base, verdicts.get(failure.id))
            texts[failure.id].append(text)
    return {
        test: Diagnosis("; ".join(texts[test]), culprits.get(test, ()), on_base=on_base.get(test)) for test in tests
    }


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
) -> Verdicts:
    verdicts: Verdicts = collections.defaultdict(list)

    def record(settled: Settled) -> None:
        verdicts[settled.verdict.id].append(settled.verdict)

    Supervisor(driver, workers, 0.0, record, lambda trouble: None).run_each(batches, go_on)
    return verdicts


def _rerun_alone(
    suite: Listed, build: Listed, tests: Sequence[str], workers: Workers, times: int, go_on: Callable[[], bool]
) -> Verdicts:
    """Run each test in processes of its own, in `build` and under the rules of `suite`."""
    verdicts: Verdicts = collections.defaultdict(list)
    for override, group in suite.expectations.groups(tests):
        verdicts |= _run_each(*build.under(override, workers), [[test] for test in group] * times, go_on)
    return verdicts


def _search(
    suite: Listed, test: str, earlier: Sequence[str], workers: Workers, times: int, go_on: Callable[[], bool]
) -> Search:
    note(f"{test} passes alone, so looking for the earlier test that makes it fail")
    driver, workers = suite.under(suite.expectations.override_of(test), workers)

    def fails_after(others: Sequence[str]) -> bool | None:
        if not go_on():
            return None
        return _tally(_run_each(driver, workers, [[*others, test]], lambda: True)[test]).failures > 0

    known = set(suite.listing.tests)  # A look-alike name may have dragged others in.
    return find_culprits([other for other in earlier if other in known], fails_after, times)


def _rerun_under_load(
    suite: Listed, tests: Sequence[str], workers: Workers, times: int, go_on: Callable[[], bool]
) -> Iterator[tuple[str, str]]:
    """Rerun tests one at a time while another process keeps their GPU busy, and say what that shows of each."""
    note(
        f"rerunning {counted(len(tests), 'failed test')} of {suite.driver.name} while another process loads "
        "the GPU, since each passes alone"
    )
    for override, group in suite.expectations.groups(tests):
        verdicts, why_not = _run_beside_load(*suite.under(override, workers), group * times, go_on)
        for test in group:
            yield test, _describe_under_load(verdicts[test]) if verdicts[test] else f"not tried under load: {why_not}"


def _run_beside_load(
    driver: Driver, workers: Workers, tests: Sequence[str], go_on: Callable[[], bool]
) -> tuple[Verdicts, str]:
    """Return the verdicts, and why any are missing."""
    verdicts: Verdicts = collections.defaultdict(list)
    try:
        with running_load(workers, driver.python, go_on) as load:

            def record(settled: Settled) -> None:
                load.require_running()  # A rerun counts only if the load has lasted to its end.
                verdicts[settled.verdict.id].append(settled.verdict)

            supervisor = Supervisor(driver, load.workers, 0.0, record, lambda trouble: None)
            supervisor.run_each([[test] for test in tests], go_on)
    except NoLoad as error:
        return verdicts, str(error)
    return verdicts, BUDGET_SPENT


def _rerun_on_base(
    suite: Listed,
    base: Listed,
    rates: Mapping[str, Tally | None],
    culprits: Mapping[str, Sequence[str]],
    workers: Workers,
    reruns: Reruns,
) -> Verdicts:
    """Run each failure that the base has until it fails there too, or has passed often enough."""
    known = set(base.listing.tests) - {verdict.id for verdict in base.listing.settled}
    go_on = _within(reruns.budget_s)
    verdicts: Verdicts = {test: [] for test in rates if test in known}

    def run(tests: Sequence[str], times: int) -> None:
        alone = _rerun_alone(suite, base, [test for test in tests if not culprits.get(test)], workers, times, go_on)
        for test in tests:
            if culprits.get(test):  # Alone it would pass on any build.
                batch = [other for other in (*culprits[test], test) if other in known]
                driver, its_workers = base.under(suite.expectations.override_of(test), workers)
                verdicts[test] += _run_each(driver, its_workers, [batch] * times, go_on)[test]
            else:
                verdicts[test] += alone[test]

    run(list(verdicts), reruns.times)
    by_missing_runs = collections.defaultdict(list)
    for test, so_far in verdicts.items():
        if (rate := rates[test]) and _tally(so_far) == Tally(0, reruns.times):
            by_missing_runs[rate.passes_needed(DOUBT, most=_MOST_ON_BASE * reruns.times) - reruns.times].append(test)
    for missing, tests in by_missing_runs.items():
        if missing > 0:
            run(tests, missing)
    return verdicts


def _judge_on_base(failure: Result, rate: Tally | None, base: Listed, verdicts: list[Judged] | None) -> BaseVerdict:
    uncollected = {verdict.id for verdict in base.listing.settled if verdict.outcome is Outcome.FAILED}
    if failure.id in uncollected:
        return OnBase.NOT_NEW, "not new: the base cannot collect it either"
    if failure.id.partition("::")[0] in uncollected:
        return None, "no verdict on the base: it cannot collect that file"
    if verdicts is None:
        return ABSENT
    if not verdicts:
        return None, f"not run on the base: {BUDGET_SPENT}"
    tally = _tally(verdicts)
    if not tally.runs:
        outcome = verdicts[0].outcome
        return ABSENT if outcome in HARMLESS else (None, f"no verdict on the base: its outcome there is {outcome}")
    if rate is None and not tally.failures:
        return None, "no verdict on the base: when run alone, it passes on both builds"
    reasons = [verdict.reason for verdict in verdicts if verdict.outcome in TRIAGED]
    return compare(rate or Tally(1, 1), tally, failure.reason, reasons)


def _describe_alone(verdicts: list[Judged], *, was_alone: bool) -> str:
    tally = _tally(verdicts)
    if not verdicts:
        return f"not rerun: {BUDGET_SPENT}"
    if not tally.runs:
        return "no verdict: its reruns did not run"
    if tally.always_fails:
        return f"always fails: {tally} alone"
    if not tally.failures and not was_alone:
        return (
            f"fails only in company: it failed among other tests, but passes in {tally.runs} of {tally.runs} runs alone"
        )
    tally = counted_here(tally)
    return f"intermittent: fails in {tally} alone ({tally.failures / tally.runs:.0%})"


def _describe_under_load(verdicts: list[Judged]) -> str:
    tally, beside = _tally(verdicts), "beside another process on the GPU"
    if not tally.runs:
        return f"no verdict under load: its outcome under load is {verdicts[0].outcome}"
    if not tally.failures:
        return f"does not return under load: passes in {tally.runs} of {tally.runs} runs {beside}"
    text = f"returns under load: fails in {tally} {beside}"
    if sum(verdict.outcome is Outcome.TIMEOUT for verdict in verdicts) == tally.failures:
        text += ", but only by timing out, which a slower GPU may explain"
    return text


def _tally(verdicts: Sequence[Judged]) -> Tally:
    """Count the failures, and the runs that either failed or passed."""
    failures = sum(verdict.outcome in TRIAGED for verdict in verdicts)
    return Tally(failures, failures + sum(verdict.outcome is Outcome.PASSED for verdict in verdicts))

"""`kernelproof run`: list each suite, run what is planned, look into the failures, and record it all."""

import contextlib
import datetime
import os
import platform
import signal
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

import kernelproof
from kernelproof.errors import InputError, SetupError
from kernelproof.plan.reruns import select_failed
from kernelproof.plan.shards import select_shard
from kernelproof.report.console import LiveReport
from kernelproof.results.journal import UNREACHED, Journal, Plan, Run, RunHeader, Suite, digest, holds_run, read_run
from kernelproof.results.outcome import ExitCode, Incident, Outcome, exit_code
from kernelproof.run import triage
from kernelproof.run.batch import Limits
from kernelproof.run.child import no_strays
from kernelproof.run.driver import Driver, Judged, Listing
from kernelproof.run.sharing import Sharing, worker_environments
from kernelproof.run.slots import Slot, disk_errors
from kernelproof.run.supervisor import Crew, Finding, Supervisor
from kernelproof.workflows.ledger import Ledger
from kernelproof.workflows.suites import note

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    keyword: str | None
    shard: tuple[int, int]
    rerun_failed: Path | None
    out: Path | None
    resume: bool
    allowed: list[Outcome]
    seed: int
    environment: dict[str, str]  # On top of our own.
    sharing: Sharing
    limits: Limits
    takeover: bool
    triage_runs: int
    triage_budget_s: float
    bases: Sequence[str]


@dataclass(frozen=True, slots=True)
class _Listed:
    driver: Driver
    listing: Listing
    startup_s: float


class _Interrupted(Exception):
    pass


def run_suites(drivers: Sequence[Driver], request: Request) -> ExitCode:
    began = time.monotonic()
    _validate(drivers, request)
    earlier = read_run(request.rerun_failed) if request.rerun_failed else None
    with contextlib.ExitStack() as stack:
        with disk_errors():
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kp-", ignore_cleanup_errors=True)))
        stack.enter_context(no_strays())
        slots = [Slot(each, folder) for each in worker_environments(request.sharing, os.environ | request.environment)]
        with _on_signal(at_once=True):
            try:
                suites = [_list(driver, slots[0], request.limits) for driver in drivers]
                bases = [
                    _list_base(*pair, slots[0], request.limits) for pair in zip(drivers, request.bases, strict=False)
                ]
            except _Interrupted:
                raise SetupError("interrupted before any test had run") from None
        for suite in suites:
            if suite.listing.remark:
                note(suite.listing.remark)
        run = _plan(suites, request, earlier)
        journal = stack.enter_context(contextlib.closing(Journal(request.out))) if request.out else None
        if journal and request.out:
            run = _resumed(run, request.out, resume=request.resume)
            journal.write(run)
        signalled = stack.enter_context(_on_signal(at_once=False))
        report = stack.enter_context(LiveReport(run))
        ledger = Ledger(run, journal, report)

        def tick() -> None:
            ledger.flush()
            if signalled:
                raise _Interrupted

        try:
            _execute(suites, bases, Crew(slots, request.limits, tick, request.takeover), ledger, request)
        except _Interrupted:
            note("interrupted" + ("; the same command with --resume runs what is left" if journal else ""))
        ledger.close()
        code = exit_code(run.results, run.incidents, run.header.allowed)
        if signalled:  # Even if every test has passed, a process's end was not seen.
            code = ExitCode.FINDINGS
        report.finish(code, time.monotonic() - began)
        return code


def _validate(drivers: Sequence[Driver], request: Request) -> None:
    if request.resume and not request.out:
        raise InputError("--resume needs the run's folder; give it with --out")
    if request.bases and len(request.bases) != len(drivers):
        raise InputError(
            f"there are {len(drivers)} suites and {len(request.bases)} of --base; give one for each, in order"
        )
    if request.bases and not request.triage_runs:
        raise InputError("--base is used in triage, which --triage 0 turns off; leave one of them out")
    if request.out and not request.resume and holds_run(request.out):
        raise _occupied(request.out)


def _occupied(folder: Path) -> InputError:
    return InputError(f"{folder} already holds a run; add --resume, give another folder, or remove that one")


@contextlib.contextmanager
def _on_signal(*, at_once: bool) -> Iterator[list[int]]:
    """Note a signal. Raising in mid-round could lose a result, so that happens only where there are none."""
    seen: list[int] = []

    def handler(number: int, frame: object) -> None:
        seen.append(number)
        if at_once and len(seen) == 1:
            raise _Interrupted

    with contextlib.ExitStack() as restore:
        for number in _SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup.
                restore.callback(signal.signal, number, signal.signal(number, handler))
        yield seen


def _list(driver: Driver, slot: Slot, limits: Limits) -> _Listed:
    began, place = time.monotonic(), slot.take()
    assert place is not None
    try:
        with disk_errors():
            return _Listed(driver, driver.list_tests(place, limits.startup_s), time.monotonic() - began)
    finally:
        slot.release()


def _list_base(driver: Driver, base: str, slot: Slot, limits: Limits) -> _Listed:
    try:
        return _list(driver.at_base(base), slot, limits)
    except SetupError as error:
        raise SetupError(f"--base {base}: {error}") from error


def _plan(suites: Sequence[_Listed], request: Request, earlier: Run | None) -> Run:
    whole: Plan = {}
    for suite in suites:
        if not suite.listing.tests:
            raise SetupError(f"{suite.driver.name} has no tests, which is not a pass; check its filter and arguments")
        if suite.driver.name in whole:
            raise InputError(f"two suites are named {suite.driver.name}; run them separately")
        whole[suite.driver.name] = [test for test in suite.listing.tests if (request.keyword or "") in test]
    if earlier:
        whole, gone = select_failed(whole, earlier)
        if gone:
            more = f" and {len(gone) - 1:,} more" if len(gone) > 1 else ""
            note(f"not run again, since these suites no longer list them: {gone[0]}{more}")
    if not any(whole.values()):
        why = (
            f"failed, or was left unrun, in {request.rerun_failed}"
            if earlier
            else f"has an id that contains {request.keyword!r}"
        )
        raise SetupError(f"no test of these suites {why}, so there is nothing to run")
    described = [
        Suite(name, len(tests), digest(tests), each.listing.settings)
        for each, (name, tests) in zip(suites, whole.items(), strict=True)
    ]
    targets = [str(suite.settings["target"]) for suite in described if "target" in suite.settings]
    versions = {"kernelproof": kernelproof.__version__, "python": platform.python_version()}
    header = RunHeader(
        started=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        target=max(targets, key=lambda target: target != "cpu", default=None),
        versions=versions | {name: version for suite in suites for name, version in suite.listing.versions.items()},
        seed=request.seed,
        plan_digest=digest(f"{suite.name} {suite.plan_digest}" for suite in described),
        suites=described,
        shard=request.shard,
        allowed=request.allowed,
        build_digest=digest([*(suite.listing.build for suite in suites), *map(str, request.environment.items())]),
    )
    return Run(header, {name: select_shard(tests, *request.shard) for name, tests in whole.items()}, [], [])


def _resumed(run: Run, folder: Path, *, resume: bool) -> Run:
    if not holds_run(folder):  # Also a run that was killed before it wrote anything.
        return run
    if not resume:
        raise _occupied(folder)
    old = read_run(folder)
    if (old.header.suites, old.header.shard) != (run.header.suites, run.header.shard):
        raise InputError(
            f"{folder} holds a run of other tests, settings or shard; give the same command, or another folder"
        )
    if old.header.build_digest != run.header.build_digest:
        raise InputError(f"{folder} holds a run of another program, interpreter or --env; give another folder")
    results = [result for result in old.results if result.reason != UNREACHED]
    note(f"resuming: {len(results):,} tests already have an outcome")
    return Run(replace(old.header, allowed=run.header.allowed), run.plan, results, old.incidents)


def _execute(suites: Sequence[_Listed], bases: Sequence[_Listed], crew: Crew, ledger: Ledger, request: Request) -> None:
    alone = [_run_suite(suite, crew, ledger) for suite in suites]
    for number, suite in enumerate(suites if request.triage_runs else ()):
        name, times, budget_s = suite.driver.name, request.triage_runs, request.triage_budget_s
        failed = [r.id for r in ledger.run.results if r.suite == name and r.outcome in triage.TRIAGED and not r.triage]
        if not failed:
            continue
        note(f"rerunning {len(failed):,} failed in {name} alone, {times} times each; --triage 0 turns this off")
        reruns = triage.rerun(suite.driver, crew, failed, times, budget_s)
        notes = {test: triage.describe(reruns.get(test, []), was_alone=test in alone[number]) for test in failed}
        if bases:
            known = set(bases[number].listing.tests)
            reruns = triage.rerun(bases[number].driver, crew, filter(known.__contains__, failed), times, budget_s)
            broken = {each.id for each in bases[number].listing.settled if each.outcome is Outcome.FAILED}
            for test in failed:
                at_base = triage.describe_base(reruns.get(test, []) if test in known else None)
                notes[test] += "; " + (
                    "the base cannot collect its file" if test.partition("::")[0] in broken - {test} else at_base
                )
        ledger.add_triage(name, notes)


def _run_suite(suite: _Listed, crew: Crew, ledger: Ledger) -> set[str]:
    """Returns the tests that were the first of their process."""
    name, alone = suite.driver.name, set()

    def found(finding: Finding) -> None:
        ledger.add(name, finding, suite.listing.sources.get(finding.verdict.id, ""))
        if finding.was_alone:
            alone.add(finding.verdict.id)

    done = {result.id for result in ledger.run.results if result.suite == name}
    left = dict.fromkeys(test for test in ledger.run.plan[name] if test not in done)
    for verdict in suite.listing.settled:
        if verdict.id in left:
            del left[verdict.id]
            found(Finding(verdict, was_alone=False))
    supervisor = Supervisor(
        suite.driver,
        crew,
        suite.startup_s,
        found,
        lambda trouble: ledger.add_incident(Incident(name, trouble.reason, trouble.detail)),
    )
    try:
        supervisor.run(list(left))
    except _Interrupted:
        # A resumed run would know nothing of these failures, and could end green.
        for doubt in [] if ledger.is_red() else supervisor.doubts.values():
            reason = f"{doubt.outcome} after {doubt.reason} had failed; the run ended before a fresh process could tell"
            found(Finding(Judged(doubt.id, Outcome.FLAKY, reason, doubt.detail), was_alone=False))
        raise
    if supervisor.cut_short:
        note(f"{name}: processes that ran no tear-down: {supervisor.cut_short}; --no-takeover prevents that")
    return alone

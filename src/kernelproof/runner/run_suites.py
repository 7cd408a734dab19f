"""`kernelproof run`: list each suite, run what is planned, look into the failures, and record it all."""

import contextlib
import dataclasses
import math
import platform
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

import kernelproof
from kernelproof.config.git import uncommitted_digest
from kernelproof.errors import ExitCode, InputError, SetupError, note
from kernelproof.plan.reruns import select_failed
from kernelproof.plan.rules.rule import Rule
from kernelproof.plan.setting import Setting
from kernelproof.plan.shards import select_shard
from kernelproof.processes import Interrupted, no_strays, on_signal
from kernelproof.report.console import LiveReport
from kernelproof.report.side_by_side import write_csv
from kernelproof.results.journal import (
    UNREACHED,
    Journal,
    Plan,
    Run,
    RunHeader,
    Suite,
    digest,
    holds_run,
    read_run,
    read_running,
    started_now,
)
from kernelproof.results.merge import different_code
from kernelproof.results.outcome import Outcome, Result, exit_code
from kernelproof.runner.batch import Limits
from kernelproof.runner.driver import Driver
from kernelproof.runner.execution import execute
from kernelproof.runner.listed import Listed, check_overrides, list_suite, with_expectations, with_repeats
from kernelproof.runner.pool import LONGEST_BATCH_S
from kernelproof.runner.recorder import Recorder
from kernelproof.runner.rerun import RerunSetting
from kernelproof.runner.shards import origin_of
from kernelproof.runner.sharing import Sharing, worker_environments
from kernelproof.runner.slots import Slot, disk_errors
from kernelproof.runner.supervisor import Workers
from kernelproof.runner.triage import Reruns


class NoTests(SetupError):
    """The suites could be listed, and none of their tests is selected."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """How to run some suites, as a command line or a job's step has asked for it."""

    sharing: Sharing
    limits: Limits
    setting: Setting
    keyword: str | None = None
    selects: Callable[[str, str], bool] | None = None  # Given a suite and a test, it says whether to run the test.
    allows_empty_suites: bool = False  # In another build, one of several programs may have no tests yet.
    shard: tuple[int, int] = (1, 1)
    rerun_failed: Path | None = None
    out: Path | None = None
    csv: Path | None = None
    loads: Path | None = None
    needs_kernels: bool = True  # Under `loads`, a suite must read some of the prefix's kernels, if it has any.
    selection: Sequence[str] = ()  # What the user chose the tests with. Runs are compared only if it is the same.
    resume: bool = False
    as_json: bool = False
    allowed: Sequence[Outcome] = ()
    seed: int = 0
    repeat: int = 1  # For gtest and pytest. A kernel's check has it among its options.
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)  # On top of our own.
    takeover: bool = True
    max_failures: int | None = None
    rerun: RerunSetting = dataclasses.field(default_factory=RerunSetting)
    triage_runs: int = 0
    triage_budget_s: float = 120
    bases: Sequence[str] = ()
    warn: Callable[[str], None] = note  # Of what a gtest or pytest suite may leave out.
    check_variables: Callable[[Mapping[str, str]], None] | None = None  # Those of a rule's override. It may raise.
    is_a_step: bool = False  # A job's rules are for its other steps too, and the job says how to resume it.


def run_suites(drivers: Sequence[Driver], request: Request) -> ExitCode:
    began = time.monotonic()
    _validate(drivers, request)
    _ = request.setting.rulebook  # A mistake in the rules shows before any suite is listed.
    prefix = None
    if request.loads:
        from kernelproof.runner.loads import Prefix  # Other runs should not wait for the readers of binaries.

        prefix = Prefix(request.loads, request.setting, needs_kernels=request.needs_kernels)
    earlier = read_run(request.rerun_failed) if request.rerun_failed else None
    with contextlib.ExitStack() as stack:
        with disk_errors():
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kp-", ignore_cleanup_errors=True)))
        stack.enter_context(no_strays())
        environments = worker_environments(request.sharing, request.setting.for_workers())
        slots = [Slot(environment, folder) for environment in environments]
        with on_signal(at_once=True):
            try:
                suites = [_list(driver, slots[0], request) for driver in drivers]
                bases = [
                    _list_base(*pair, slots[0], request.limits) for pair in zip(drivers, request.bases, strict=False)
                ]
            except Interrupted:
                raise SetupError("interrupted before any test had run") from None
        if not request.is_a_step:
            request.setting.report_unused_rules()
        run = _plan(suites, request, earlier)
        journal = None
        if request.out:
            journal = stack.enter_context(contextlib.closing(Journal(request.out, has_resume_flag=True)))
        if journal and request.out:
            run = _resumed(run, request.out, resume=request.resume)
            journal.write(run)
        signalled = stack.enter_context(on_signal(at_once=False))
        report = stack.enter_context(LiveReport(run, as_json=request.as_json))
        recorder = Recorder(run, journal, report, request.max_failures)

        def tick() -> None:
            recorder.flush()
            if signalled:
                raise Interrupted

        resumable = journal and not request.is_a_step
        longest_batch_s = LONGEST_BATCH_S if journal else math.inf
        try:
            workers = Workers(slots, request.limits, tick, request.takeover, longest_batch_s=longest_batch_s)
            reruns = Reruns(request.triage_runs, request.triage_budget_s)
            execute(
                suites,
                bases,
                workers,
                recorder,
                reruns,
                prefix,
                rerun=request.rerun,
                warn=request.warn,
                has_gpu=request.setting.has_gpu,
            )
        except Interrupted:
            note("interrupted" + ("; the same command with --resume runs what is left" if resumable else ""))
        recorder.close()
        code = exit_code(run.results, run.incidents, run.header.allowed)
        if signalled:  # Even if every test has passed, a process's end was not seen.
            code = ExitCode.FINDINGS
        else:
            recorder.mark_finished()
        report.finish(code, time.monotonic() - began)
        if request.csv:
            write_csv(run, request.csv)
        return code


def _validate(drivers: Sequence[Driver], request: Request) -> None:
    if request.loads and not any(driver.is_foreign for driver in drivers):
        raise InputError("--loads is for gtest programs, CTest and pytest suites; give one, or leave it out")
    if request.repeat < 1:
        raise InputError(f"--repeat is {request.repeat}; give 1 or more")
    if request.resume and not request.out:
        raise InputError("--resume needs the run's folder; give it with --out")
    if request.bases and len(request.bases) != len(drivers):
        raise InputError(
            f"the number of --base flags ({len(request.bases)}) is not the number of suites ({len(drivers)}); "
            "give one for each suite, in order"
        )
    if request.bases and not request.triage_runs:
        raise InputError("--base is used in triage, which --triage 0 turns off; leave one of them out")
    check_csv_path(request)
    if request.out and not request.resume and holds_run(request.out):
        raise _occupied(request.out)


def check_csv_path(request: Request) -> None:
    """Refuse a table that cannot be written now, and not after the last test."""
    if request.csv and (request.csv.is_dir() or not (request.csv.parent.is_dir() or request.csv.parent == request.out)):
        raise InputError(f"--csv {request.csv}: give a file in a folder that exists")


def _occupied(folder: Path) -> InputError:
    return InputError(f"{folder} already holds a run; add --resume, give another folder, or remove that one")


def _list(driver: Driver, slot: Slot, request: Request) -> Listed:
    suite = with_repeats(list_suite(driver, slot, request.limits), request.repeat)
    if suite.listing.remark:
        (request.warn if driver.is_foreign else note)(suite.listing.remark)
    suite = with_expectations(suite, request.setting)
    check_overrides(suite, slot, request.limits, request.check_variables)
    return suite


def _list_base(driver: Driver, base: str, slot: Slot, limits: Limits) -> Listed:
    try:
        return list_suite(driver.at_base(base), slot, limits)
    except SetupError as error:
        raise SetupError(f"--base {base}: {error}") from error


def _plan(suites: Sequence[Listed], request: Request, earlier: Run | None) -> Run:
    whole: Plan = {}
    has_any_tests = any(suite.listing.tests for suite in suites)
    for suite in suites:
        if not (suite.listing.tests or (request.allows_empty_suites and has_any_tests)):
            raise NoTests(f"{suite.driver.name} has no tests, which is not a pass; check its filter and arguments")
        if suite.driver.name in whole:
            raise InputError(f"two suites are named {suite.driver.name}; run them separately")
        whole[suite.driver.name] = [test for test in suite.listing.tests if (request.keyword or "") in test]
    if not any(whole.values()):
        raise _nothing_to_run(f"has an id that contains {request.keyword!r}")
    if request.selects:
        whole = {name: [test for test in tests if request.selects(name, test)] for name, tests in whole.items()}
    if earlier:
        whole, gone = select_failed(whole, earlier)
        if gone:
            more = f" and {len(gone) - 1:,} more" if len(gone) > 1 else ""
            note(f"not run again, since these suites no longer list them: {gone[0]}{more}")
    if not any(whole.values()):
        raise _nothing_to_run(f"failed, or was left unrun, in {request.rerun_failed}" if earlier else "was asked for")
    selection = digest(request.selection) if request.selection else ""
    described = [
        Suite(name, len(tests), digest(tests), suite.listing.settings, selection)
        for suite, (name, tests) in zip(suites, whole.items(), strict=True)
    ]
    plan = {name: select_shard(tests, *request.shard) for name, tests in whole.items()}
    return Run(new_header(suites, described, request), plan, [], [])


def _nothing_to_run(condition: str) -> NoTests:
    return NoTests(f"no test of these suites {condition}, so there is nothing to run")


def new_header(suites: Sequence[Listed], described: list[Suite], request: Request) -> RunHeader:
    rules = request.setting.rulebook.rules
    targets = [str(suite.settings["target"]) for suite in described if "target" in suite.settings]
    if rules and not targets:
        targets = [request.setting.host_target.chip.name]
    versions = {"kernelproof": kernelproof.__version__, "python": platform.python_version()}
    listings = [suite.listing for suite in suites] if request.shard[1] > 1 else []  # Hashing a program takes time.
    origin = origin_of(request.setting.environment, Path.cwd(), listings)
    # Only a run that can be resumed needs this. A job looks for edits itself.
    edits = uncommitted_digest(Path.cwd()) if origin.checkout and request.out and not request.is_a_step else ""
    return RunHeader(
        origin=origin,
        finished=False,
        started=started_now(),
        target=max(targets, key=lambda target: target != "cpu", default=None),
        versions=versions | {name: version for suite in suites for name, version in suite.listing.versions.items()},
        seed=request.seed,
        plan_digest=digest(f"{suite.name} {suite.plan_digest}" for suite in described),
        suites=described,
        shard=request.shard,
        allowed=list(request.allowed),
        build_digest=digest(
            [
                *(suite.listing.build for suite in suites),
                *map(str, request.environment.items()),
                *([edits] if edits else []),
                *map(Rule.meaning, rules),
                *([f"loads {request.loads.resolve()}"] if request.loads else []),
            ]
        ),
    )


def _resumed(run: Run, folder: Path, *, resume: bool) -> Run:
    if not holds_run(folder):  # Also a run that was killed before it wrote anything.
        return run
    if not resume:
        raise _occupied(folder)
    old = read_run(folder)
    old_suites, new_suites = ([suite.identity for suite in part.header.suites] for part in (old, run))
    if (old_suites, old.header.shard) != (new_suites, run.header.shard):
        raise InputError(
            f"{folder} holds a run of other tests, settings or shard; give the same command, or another folder"
        )
    if old.header.build_digest != run.header.build_digest:
        raise InputError(
            f"{folder} holds a run of another program, interpreter, --env, --rules or --loads, "
            "or its sources have been edited since; give another folder"
        )
    if old.header.origin and (difference := different_code(old.header.origin, run.header.origin)):
        raise InputError(f"{folder} and this run {difference}")
    results = [result for result in old.results if result.reason != UNREACHED]
    if not old.incidents:
        results = _with_tear_down(results, read_running(folder), run.header.allowed)
    note(f"resuming: {len(results):,} tests already have an outcome")
    return Run(replace(old.header, allowed=run.header.allowed, finished=False), run.plan, results, old.incidents)


def _with_tear_down(results: list[Result], running: Plan, allowed: Sequence[Outcome]) -> list[Result]:
    """Leave out the good results of processes that were stopped, since their tear-down could have failed the run.

    A run that has failed already keeps them. A known-flaky failure does not count, as its reruns may excuse it.
    """
    if any(not result.is_good(allowed) and result.expected is not Outcome.FLAKY for result in results):
        return results
    stopped = {(suite, test) for suite, tests in running.items() for test in tests}
    return [result for result in results if (result.suite, result.id) not in stopped or not result.is_good(allowed)]

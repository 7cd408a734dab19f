"""Set a search up for each backend, record it as a run, and shrink what it finds."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from kernelproof.backends import search_hints
from kernelproof.errors import ExitCode, InputError, SetupError, note
from kernelproof.ops import REGISTRY, parse_problem
from kernelproof.plan.rules.conditions import Scene
from kernelproof.plan.rules.rule import Treatment
from kernelproof.plan.search.budget import Machine
from kernelproof.plan.search.search import Search
from kernelproof.plan.search.space import Space, spaces_of
from kernelproof.plan.setting import Setting
from kernelproof.processes import Interrupted, no_strays, on_signal
from kernelproof.report.fuzz import FuzzReport, progress
from kernelproof.report.shrunk import script_verdict
from kernelproof.results.findings import Finding, Findings, merged
from kernelproof.results.journal import Journal, Run, Suite, describing, refuse_if_occupied
from kernelproof.results.outcome import UNCHECKED, Incident, Outcome, Result, exit_code
from kernelproof.runner.drivers.cases import CasesDriver
from kernelproof.runner.fuzz.hunt import Extent, Hunt
from kernelproof.runner.fuzz.shrinking import shrink_findings
from kernelproof.runner.listed import Listed, list_suite
from kernelproof.runner.prober import Prober
from kernelproof.runner.run_named import most_workers_on_a_gpu
from kernelproof.runner.run_suites import Request, new_header
from kernelproof.runner.sharing import worker_environments
from kernelproof.runner.shrink import ShrinkJob
from kernelproof.runner.slots import Slot, disk_errors
from kernelproof.runner.suites import require_kernel
from kernelproof.targets.host import usable_cpus
from kernelproof.targets.simulators import simulator_sign


def fuzz(
    names: Sequence[str],
    drivers: Sequence[CasesDriver],
    extent: Extent,
    request: Request,
    *,
    chooses_workers: bool,
    scripts: Path | None = None,
) -> ExitCode:
    """Search the named operations or defined problems. The backends share the time, and each gets the count.

    The scripts go into the run folder, unless `scripts` names another.
    """
    _require_operations(names, drivers)
    spaces, out = [_spaces(names, driver) for driver in drivers], request.out or _free_folder()
    refuse_if_occupied(out)
    _ = request.setting.rulebook  # A mistake in the rules shows before any worker starts.
    with contextlib.ExitStack() as stack:
        with disk_errors():
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kp-", ignore_cleanup_errors=True)))
        stack.enter_context(no_strays())
        suites = _opened(drivers, _slots(request, scratch)[0], request)
        searches = [_search(*pair, extent, request) for pair in zip(spaces, suites, strict=True)]
        journal = stack.enter_context(contextlib.closing(Journal(out)))
        session = _Session(suites, request, journal, out, stack.enter_context(on_signal(at_once=False)))
        stack.callback(session.report.status.close)
        share = dataclasses.replace(extent, seconds=extent.seconds / len(suites))
        try:
            for suite, search in zip(suites, searches, strict=True):
                slots = _slots(_with_chosen_workers(request, suite) if chooses_workers else request, scratch)
                session.hunt(suite, search, slots, share)
                if request.triage_runs:
                    session.shrink(suite, slots, scripts or out, request.triage_budget_s / len(suites))
        except Interrupted:
            note("interrupted")
        finally:
            session.save()
        return session.finish()


class _Session:
    """The record of one command: its run folder, its findings, and what it prints."""

    def __init__(
        self, suites: Sequence[Listed], request: Request, journal: Journal, out: Path, signals: Sequence[int]
    ) -> None:
        self._request, self._journal, self._out, self._signals = request, journal, out, signals
        self.report, self._findings = FuzzReport(as_json=request.as_json), Findings()
        described = [Suite(each.driver.name, 0, "", each.listing.settings, is_search=True) for each in suites]
        # The search has chosen the sizes, so it is no finding if one does not fit.
        allowed = [*dict.fromkeys([*request.allowed, Outcome.OOM])]
        header = replace(new_header(suites, described, request), allowed=allowed)
        self._run = Run(header, {each.driver.name: [] for each in suites}, [], [])
        self._written = 0
        self._counts: collections.Counter[tuple[str, bool]] = collections.Counter()  # By suite, and whether checked.
        self._scripts = itertools.count(1)
        self._drivers = {each.driver.name: _cases_driver(each) for each in suites}
        self._scenes = {each.driver.name: _scene(each, request.setting) for each in suites}
        journal.write(self._run)

    def hunt(self, suite: Listed, search: Search, slots: Sequence[Slot], extent: Extent) -> None:
        name = suite.driver.name

        def line() -> str:
            seconds = time.monotonic() - hunt.began if hunt.began else 0.0
            findings = len(self._findings.of_suite(name))
            return progress(self._counts[name, True], self._counts[name, False], seconds, search.seen, findings)

        def tick() -> None:
            self._journal.append(self._run.results[self._written :])
            self._written = len(self._run.results)
            self.report.status.show(line)
            self._stop_if_signalled()

        probers = [Prober(self._drivers[name], slot, self._request.limits) for slot in slots]
        hunt = Hunt(
            name,
            search,
            probers,
            self._request.limits.test_s,
            functools.partial(self._treatment_of, name),
            self._record,
        )
        try:
            hunt.run(extent, tick)
        finally:
            self.report.add_extent(name, line())

    def shrink(self, suite: Listed, slots: Sequence[Slot], folder: Path, budget_s: float) -> None:
        findings = self._findings.of_suite(suite.driver.name)

        def job_for(finding: Finding, share_s: float) -> ShrinkJob:
            driver = self._driver_for(finding.example)
            problem = parse_problem(finding.example.id).declaring(str(driver.options.get("declare", "")).split())
            script, limit_s = str(folder / f"finding-{next(self._scripts)}.py"), self._request.limits.test_s
            return ShrinkJob(str(problem), driver.choice, {**driver.options, "declare": ""}, script, limit_s, share_s)

        def tick(done: int) -> None:
            self.report.status.show(lambda: f"shrinking: {done:,} of {len(findings):,} findings are done")
            self._stop_if_signalled()

        if findings:
            with disk_errors():
                folder.mkdir(parents=True, exist_ok=True)
            note(f"shrinking one problem of each finding, {len(findings):,} in all; --triage 0 turns this off")
        shrink_findings(findings, job_for, slots, budget_s, tick)

    def save(self) -> None:
        """Write the whole run folder, now that its plan is known."""
        notes = {(each.suite, each.example.id): _triage(each) for each in self._all_findings()}
        results = [replace(each, triage=notes.get((each.suite, each.id), "")) for each in self._run.results]
        header = describing(self._run.header, self._run.plan, self._run.header.suites)
        self._run = Run(header, self._run.plan, results, self._run.incidents)
        self._journal.write(self._run)

    def finish(self) -> ExitCode:
        run = self._run
        code = exit_code(run.results, run.incidents, run.header.allowed)
        if self._signals:  # As for any run that was stopped.
            code = ExitCode.FINDINGS
        else:
            self._journal.write_header(replace(run.header, finished=True))
        self.report.finish(run, merged(self._all_findings()), str(self._out), code)
        return code

    def _record(self, line: Result | Incident) -> None:
        if isinstance(line, Incident):
            self._run.incidents.append(line)
            self._journal.append([line])
            self.report.add_incident(line)
            return
        if not line.is_good(self._run.header.allowed):
            line = replace(line, rerun=self._rerun_line(line))
            if finding := self._findings.add(line):
                self.report.add_finding(finding)
        self._run.plan[line.suite].append(line.id)
        self._run.results.append(line)
        self._counts[line.suite, line.outcome not in UNCHECKED] += 1

    def _rerun_line(self, failure: Result) -> str:
        command = self._driver_for(failure).rerun_command([failure.id])
        return self._request.rerun.shell_line(command) if command else ""

    def _driver_for(self, failure: Result) -> CasesDriver:
        """The driver of its suite, with the options that its rules add."""
        override = (self._treatment_of(failure.suite, failure.id) or Treatment()).override
        return self._drivers[failure.suite].varied(None, {"repeat": override.repeat, "declare": override.declare})

    def _treatment_of(self, suite: str, problem: str) -> Treatment | None:
        setting = self._request.setting
        return setting.rulebook.treat(self._scenes[suite], [problem]).get(problem) if setting.rules else None

    def _all_findings(self) -> list[Finding]:
        return [finding for suite in self._run.plan for finding in self._findings.of_suite(suite)]

    def _stop_if_signalled(self) -> None:
        if self._signals:
            raise Interrupted


def _require_operations(names: Sequence[str], drivers: Sequence[CasesDriver]) -> None:
    backends = [driver.choice.backend for driver in drivers]
    for name in names:
        require_kernel(name, backends)
    if not names and (own := next((each.choice.backend for each in drivers if _is_own_kernel(each)), None)):
        raise InputError(f"say which operation {own} is, as in: kernelproof fuzz matmul:dtype=f32 --backend {own}")


def _spaces(names: Sequence[str], driver: CasesDriver) -> list[Space]:
    narrowed = search_hints(driver.choice.backend or "")
    return spaces_of(names or narrowed or REGISTRY, for_own_kernel=_is_own_kernel(driver), narrowed=narrowed)


def _triage(finding: Finding) -> str:
    if shrunk := finding.shrunk:
        return f"shrinks to {shrunk.problem}; {Path(shrunk.script).name} {script_verdict(shrunk)}"
    return finding.not_shrunk and f"not shrunk: {finding.not_shrunk}"


def _opened(drivers: Sequence[CasesDriver], slot: Slot, request: Request) -> list[Listed]:
    with on_signal(at_once=True):
        try:
            suites = [list_suite(driver, slot, request.limits) for driver in drivers]
        except Interrupted:
            raise SetupError("interrupted before any problem had been checked") from None
    for suite in suites:
        note(suite.listing.remark)
    return suites


def _search(spaces: Sequence[Space], suite: Listed, extent: Extent, request: Request) -> Search:
    driver = _cases_driver(suite)
    machine = Machine(driver.choice.device != "cpu", driver.description["memory_bytes"], extent.most_bytes)
    return Search(spaces, machine, request.seed)


def _scene(suite: Listed, setting: Setting) -> Scene:
    target = setting.chips.detected(suite.listing.target, simulator=bool(simulator_sign(setting.environment)))
    return setting.scene(target, suite.driver.name, str(suite.listing.settings["backend"]), suite.driver.python)


def _cases_driver(suite: Listed) -> CasesDriver:
    assert isinstance(suite.driver, CasesDriver)
    return suite.driver


def _slots(request: Request, scratch: Path) -> list[Slot]:
    return [Slot(each, scratch) for each in worker_environments(request.sharing, request.setting.for_workers())]


def _with_chosen_workers(request: Request, suite: Listed) -> Request:
    """A worker for each CPU, or as many as one GPU is good for. A user's own kernel has its GPU to itself."""
    driver, sharing = _cases_driver(suite), request.sharing
    if driver.choice.device == "cpu":
        workers = usable_cpus() // sharing.runners
    elif _is_own_kernel(driver) or sharing.lock_folder:
        workers = 1
    else:
        workers = most_workers_on_a_gpu(sharing, driver.description)
    return dataclasses.replace(request, sharing=dataclasses.replace(sharing, workers=max(workers, 1), pin=False))


def _is_own_kernel(driver: CasesDriver) -> bool:
    return ".py:" in str(driver.choice.backend)


def _free_folder() -> Path:
    folders = (Path(f"fuzz-{number}") for number in itertools.count(1))
    return next(folder for folder in folders if not folder.exists())

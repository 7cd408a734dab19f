"""Record the searches of one `fuzz` command as a run, and turn their failures into shrunk findings."""

import collections
import dataclasses
import itertools
import math
import time
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from kernelproof.errors import ExitCode, SetupError, note
from kernelproof.ops import parse_problem
from kernelproof.plan import simpler
from kernelproof.plan.rules.conditions import Scene
from kernelproof.plan.rules.rule import Treatment
from kernelproof.plan.search.search import Search
from kernelproof.plan.setting import Setting
from kernelproof.processes import Interrupted
from kernelproof.report.fuzz import FuzzReport, progress
from kernelproof.report.shrunk import script_verdict
from kernelproof.report.side_by_side import write_csv
from kernelproof.results.findings import Finding, Findings, merged
from kernelproof.results.journal import Journal, Run, Suite, describing
from kernelproof.results.outcome import TRIAGED, UNCHECKED, Incident, Outcome, Result, exit_code, idle_suites
from kernelproof.results.phrases import counted
from kernelproof.runner.drivers.cases import CasesDriver
from kernelproof.runner.fuzz.hunt import Extent, Hunt
from kernelproof.runner.fuzz.named import Named, fixed_keys, never_checked
from kernelproof.runner.fuzz.shrinking import shrink_findings
from kernelproof.runner.listed import Listed
from kernelproof.runner.prober import Prober
from kernelproof.runner.run_suites import Request, new_header
from kernelproof.runner.shrink import ShrinkJob
from kernelproof.runner.slots import Slot, disk_errors
from kernelproof.targets.simulators import simulator_sign
from kernelproof.verify.operands import bytes_needed

_MOST_FINDINGS_OF_A_SYMPTOM = 3
_SMALL_BYTES = 16 << 20
_WANTS_TOO_MUCH = "the kernel runs out of memory on a small problem"


class Session:
    """The record of one command: its run folder, its findings, and what it prints."""

    def __init__(
        self, suites: Sequence[Listed], request: Request, journal: Journal, out: Path, signals: Sequence[int]
    ) -> None:
        self._request, self._journal, self._out, self._signals = request, journal, out, signals
        self.report, self._findings = FuzzReport(as_json=request.as_json), Findings()
        described = [Suite(each.driver.name, 0, "", each.listing.settings, is_search=True) for each in suites]
        # The search has chosen the sizes, so it is no finding if a large one does not fit.
        allowed = [*dict.fromkeys([*request.allowed, Outcome.OOM])]
        header = replace(new_header(suites, described, request), allowed=allowed)
        self._run = Run(header, {each.driver.name: [] for each in suites}, [], [])
        self._written = 0
        self._counts: collections.Counter[tuple[str, bool]] = collections.Counter()  # By suite, and whether checked.
        self._failures: collections.Counter[str] = collections.Counter()  # By suite.
        self._scripts = itertools.count(1)
        self._drivers = {each.driver.name: cases_driver_of(each) for each in suites}
        self._scenes = {each.driver.name: _scene(each, request.setting) for each in suites}
        rulebook = request.setting.rulebook
        self._treatment_in = {name: rulebook.treatment_in(scene) for name, scene in self._scenes.items()}
        journal.write(self._run)

    @property
    def has_results(self) -> bool:
        return bool(self._run.results)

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
            if not hunt.is_stopped and self._failures[name] >= (self._request.max_failures or math.inf):
                hunt.is_stopped = True
                # A job may excuse the failures as those of its base build, and the search is incomplete even then.
                self._record(Incident(name, f"the search was stopped after {counted(self._failures[name], 'failure')}"))

        probers = [Prober(self._drivers[name], slot, self._request.limits) for slot in slots]
        hunt = Hunt(
            name,
            search,
            probers,
            self._drivers[name].description["free_bytes"],
            self._request.limits.test_s,
            self._treatment_in[name],
            self._record,
        )
        try:
            hunt.run(extent, tick)
        finally:
            self.report.add_extent(name, line())

    def require_checks(self, suite: Listed, named: Sequence[Named], *, were_given: bool) -> None:
        """Fail the run for each given operation that went unchecked, since the others' passes say nothing of it.

        If the user gave none, any one operation will do.
        """
        name = suite.driver.name
        results = [each for each in self._run.results if each.suite == name]
        if not results or idle_suites(results):  # That has an exit code of its own.
            return
        unchecked = never_checked(named, results)
        if not were_given:
            if len(unchecked) == len(named):
                reason = "only problems with a size of 0 were checked; raise --count, --for or --memory, or skip fewer"
                self._record(Incident(name, reason))
            return
        if len(unchecked) == len(named):
            advice = "only its problems with a size of 0 were, so fix other keys, or raise --count, --for or --memory"
        elif Outcome.UNSUPPORTED not in self._run.header.allowed:
            advice = "search for longer, leave it out, or give --allow unsupported"
        else:
            return
        for each in unchecked:
            self._record(Incident(name, f"{each.text} was not checked; {advice}"))

    def add_early_end(self, suite: Listed, error: SetupError) -> None:
        reason, _, output = str(error).partition("\n")
        self._record(Incident(suite.driver.name, f"the search ended early: {reason}", output))

    def shrink(
        self, suite: Listed, named: Sequence[Named], slots: Sequence[Slot], folder: Path, budget_s: float
    ) -> None:
        findings, scene = self._findings.of_suite(suite.driver.name), self._scenes[suite.driver.name]
        rules = tuple(rule for rule in self._request.setting.rulebook.rules if rule.where.holds(scene))

        def job_for(finding: Finding, share_s: float) -> ShrinkJob:
            example = finding.example
            driver, drawn = self._driver_for(example), parse_problem(example.id)
            problem = drawn.declaring(str(driver.options.get("declare", "")).split())
            limit_s = self._request.limits.test_s
            if example.outcome is not Outcome.TIMEOUT:  # Its size, or a rule, may have given it longer.
                limit_s = max(limit_s, 2 * (example.duration_s or 0))
            options, script = {**driver.options, "declare": ""}, folder / f"finding-{next(self._scripts)}.py"
            kept = fixed_keys(named, drawn)
            return ShrinkJob(
                str(problem), driver.choice, options, str(script), limit_s, share_s, kept, rules, driver.python
            )

        def take(finding: Finding) -> Finding | None:
            if finding.shrunk:
                diagnosis = self._completed(finding.shrunk.diagnosis, finding.example)
                finding.shrunk = dataclasses.replace(finding.shrunk, diagnosis=diagnosis)
            return self._split(finding)

        def tick(done: int, total: int) -> None:
            self.report.status.show(lambda: f"shrinking: {done:,} of {total:,} findings are done")
            self._stop_if_signalled()

        if findings:
            with disk_errors():
                folder.mkdir(parents=True, exist_ok=True)
            note(f"shrinking one problem of each finding, {len(findings):,} in all; --triage 0 turns this off")
        shrink_findings(findings, job_for, take, slots, budget_s, tick)

    def save(self) -> None:
        """Write the whole run folder, now that its plan is known."""
        notes = {(each.suite, name): text for each in self._all_findings() for name, text in _triage(each).items()}
        results = [
            replace(each, triage="; ".join(filter(None, (each.triage, notes.get((each.suite, each.id))))))
            for each in self._run.results
        ]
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
        if self._request.csv:
            write_csv(run, self._request.csv)
        return code

    def _split(self, finding: Finding) -> Finding | None:
        """Make a new finding of the failures that lack what the shrunk problem needs, as they may be another bug's."""
        shrunk = finding.shrunk
        if shrunk is None or not shrunk.finished or finding.declaration:
            return None
        titles = [each.title for each in self._findings.of_suite(finding.suite)]
        if titles.count(finding.title) >= _MOST_FINDINGS_OF_A_SYMPTOM:
            return None
        small, example = parse_problem(shrunk.problem), finding.example
        others = [
            each
            for each in finding.failures
            if each is not example and not simpler.may_shrink_to(parse_problem(each.id), small, shrunk.needs)
        ]
        return self._findings.split(finding, others) if others else None

    def _record(self, line: Result | Incident) -> None:
        if isinstance(line, Incident):
            self._run.incidents.append(line)
            self._journal.append([line])
            self.report.add_incident(line)
            return
        if self._wants_too_much_memory(line):
            symptom = f"{line.id.rpartition(':')[0]}: {_WANTS_TOO_MUCH}"
            reason = f"{_WANTS_TOO_MUCH}: {line.reason}; if it does need that much, give --allow oom"
            line = replace(line, outcome=Outcome.FAILED, reason=reason, symptom=symptom)
        if not line.is_good(self._run.header.allowed):
            line = replace(line, rerun=self._rerun_line(line), detail=self._completed(line.detail, line))
            self._failures[line.suite] += line.outcome in TRIAGED
            if finding := self._findings.add(line):
                self.report.add_finding(finding)
        self._run.plan[line.suite].append(line.id)
        self._run.results.append(line)
        self._counts[line.suite, line.outcome not in UNCHECKED] += 1

    def _wants_too_much_memory(self, result: Result) -> bool:
        """Whether a user's kernel has run out of memory on small operands, as one does that miscounts its workspace.

        A library is excused, since its fallbacks may hold all the logits of a long attention.
        """
        if result.outcome is not Outcome.OOM or result.is_good(self._request.allowed):
            return False
        return is_own_kernel(self._drivers[result.suite]) and bytes_needed(parse_problem(result.id)) < _SMALL_BYTES

    def _rerun_line(self, failure: Result) -> str:
        command = self._driver_for(failure).rerun_command([failure.id])
        return self._request.rerun.shell_line(command) if command else ""

    def _completed(self, verdict: str, failure: Result) -> str:
        command = self._driver_for(failure).rerun_command([failure.id])
        return self._request.rerun.completed(verdict, command) if command else verdict

    def _driver_for(self, failure: Result) -> CasesDriver:
        """The driver of its suite, with the options that its rules add."""
        override = (self._treatment_in[failure.suite](failure.id) or Treatment()).override
        return self._drivers[failure.suite].varied(None, {"repeat": override.repeat, "declare": override.declare})

    def _all_findings(self) -> list[Finding]:
        return [finding for suite in self._run.plan for finding in self._findings.of_suite(suite)]

    def _stop_if_signalled(self) -> None:
        if self._signals:
            raise Interrupted


def _triage(finding: Finding) -> dict[str, str]:
    """What shrinking has shown, for the line of each of a finding's failures."""
    example, shrunk = finding.example, finding.shrunk
    if shrunk is None:
        return {example.id: finding.not_shrunk and f"not shrunk: {finding.not_shrunk}"}
    text = f"shrinks to {shrunk.problem}; {Path(shrunk.script).name} {script_verdict(shrunk)}"
    return {each.id: f"a failure with this symptom {text}" for each in finding.failures} | {example.id: text}


def _scene(suite: Listed, setting: Setting) -> Scene:
    target = setting.chips.detected(suite.listing.target, simulator=bool(simulator_sign(setting.environment)))
    backend = str(suite.listing.settings["backend"])
    return setting.scene(target, suite.driver.name, backend, suite.driver.python, suite.listing.versions)


def cases_driver_of(suite: Listed) -> CasesDriver:
    assert isinstance(suite.driver, CasesDriver)
    return suite.driver


def is_own_kernel(driver: CasesDriver) -> bool:
    return ".py:" in str(driver.choice.backend)

"""Compare a job with its base: rerun failures there to learn whether they are new, and find its side of a `diff`.

A base is built only after all the job's own tests. Its build may install files outside its worktree, and no test of
the job may meet those.
"""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from kernelproof.config.job import Command, Ctest, Diff, Gtest, Job, Kernels, Step, Tests, has_tests
from kernelproof.config.text import SWITCHES
from kernelproof.errors import InputError, KernelproofError, SetupError
from kernelproof.jobs.folder import LOGS
from kernelproof.jobs.other_commit import OtherCommit
from kernelproof.jobs.output import Log, Output
from kernelproof.jobs.schedule import Schedule
from kernelproof.jobs.steps import StepOptions, StepResult, TestKey
from kernelproof.jobs.trials import Sighting, Trial, run_trials, tally_of
from kernelproof.jobs.variables import substituted
from kernelproof.jobs.workspace import Workspace
from kernelproof.jobs.worktree import Repository
from kernelproof.results.journal import UNREACHED
from kernelproof.results.outcome import Result
from kernelproof.results.steps import STEP
from kernelproof.runner.on_base import ABSENT, DOUBT, BaseVerdict, Tally, compare, counted_here

_FIRST_RERUNS, _FURTHER_RERUNS = 4, 16  # Here. The further ones are for failures that did not return every time.
_FIRST_RUNS_ON_BASE, _MOST_RUNS_ON_BASE = 5, 100  # The first are enough for a test that always fails here.
_BUDGET_S = 120.0  # For starting reruns, on each side.


def base_of(step: Step, job: Job) -> str | None:
    """Return the base that a step is compared with, as it is written."""
    if not isinstance(step, Command | Diff | Tests) or (isinstance(step, Diff) and len(step.diff) == 2):
        return None
    if step.base is None:
        return job.base if has_tests(step) or isinstance(step, Diff) else None
    if step.base.lower() in ("true", "false"):
        return job.base if SWITCHES[step.base.lower()] else None
    return step.base


@dataclass(frozen=True, slots=True)
class _Side:
    """A step, and the workspace that it runs in."""

    workspace: Workspace
    step: Step


@dataclass(frozen=True, slots=True)
class _Counted:
    """Failures of one step, and how often each returned in the job's own build."""

    tallies: dict[TestKey, Tally]
    failures: Sequence[Result]
    alone: bool  # They are rerun by themselves. Otherwise the whole step is.


class _Reruns:
    """Reruns the failures of one step on one side, within the time budget."""

    def __init__(self, side: _Side, log: Log) -> None:
        self._side, self._log = side, log
        self._deadline = time.monotonic() + _BUDGET_S

    @property
    def may_go_on(self) -> bool:
        return time.monotonic() < self._deadline and not self._side.workspace.is_cancelled()

    def run(self, failures: Sequence[Result], runs: int, *, alone: bool, stop_at_failure: bool = False) -> list[Trial]:
        tests = frozenset(map(_key, failures)) if alone else None
        options = StepOptions(tests=tests, runs=runs, stop_at_failure=stop_at_failure, deadline=self._deadline)
        return run_trials(self._side.workspace, self._side.step, self._log, options)


class Bases:
    """The base builds of a job. Each is made when a step first needs it, so a job that passes may make none."""

    def __init__(
        self,
        here: Workspace,
        plan: Schedule,
        output: Output,
        folder: Path,
        *,
        is_scrubbed: bool,
        before_building: Callable[[], None],
    ) -> None:
        self._here, self._plan, self._output, self._folder = here, plan, output, folder
        self._is_scrubbed, self._before_building = is_scrubbed, before_building
        self._counted: dict[str, list[_Counted]] = {}  # By step.
        self._built: dict[str, OtherCommit] = {}  # By commit.
        self._worktrees = contextlib.ExitStack()

    @property
    def commits(self) -> list[str]:
        return list(self._built)

    def close(self, is_cancelled: Callable[[], bool]) -> None:
        with self._worktrees:
            while self._built:
                self._built.popitem()[1].clean_up(is_cancelled)

    def with_old_side(self, step: Diff) -> Diff:
        """Return a `diff` step that has both its paths. Raises if the base cannot be built."""
        if len(step.diff) == 2:
            return step
        return dataclasses.replace(step, diff=(str(_path_of(self._side_of_base(step))), step.diff[0]))

    def count_failures(self, step: Step, result: StepResult, duration_s: float) -> bool:
        """Rerun a step's failures in the job's own build. Returns whether there are any for `judge_failures`."""
        if not base_of(step, self._here.job) or isinstance(step, Diff) or result.could_not_test or result.cancelled:
            return False
        failures = [line for line in result.results if not line.is_good(()) and line.reason != UNREACHED]
        if not failures:
            return False
        self._counted[step.name] = []
        with contextlib.suppress(KernelproofError):  # `judge_failures` says why there is no base.
            self._find_base(step)
            self._output.say(f"--- {step.name}: rerunning its failures, to compare them with the base's")
            with self._log(step, "reruns") as log:
                self._counted[step.name] = _count(_Reruns(_Side(self._here, step), log), step, failures, duration_s)
        return True

    def judge_failures(self, step: Step, result: StepResult) -> None:
        """Add to each failure of a step whether the base has it too. No outcome changes."""
        verdicts: dict[TestKey, BaseVerdict] = {}
        try:
            base = self._side_of_base(step)
            self._output.say(f"--- {step.name}: running its failures on the base")
            with self._log(step, "base") as log:
                reruns = _Reruns(base, log)
                for counted in self._counted[step.name]:
                    verdicts |= _judge(reruns, counted)
        except KernelproofError as error:
            result.warnings.append(f"the failures of {step.name} were not run on the base: {error}")
            verdict = (None, f"not run on the base: {error}")
            verdicts = {_key(line): verdict for line in result.results if not line.is_good(())}
        if not self._here.is_cancelled():
            result.results = [_with_verdict(line, verdicts.get(_key(line))) for line in result.results]

    def _find_base(self, step: Step) -> str | _Side:
        """Return the commit that is a step's base, or the step in a build that is there already."""
        written = base_of(step, self._here.job) or ""
        name = substituted(written, self._here.variables_of(step))
        if not name:
            raise InputError(f"the base {written} is empty; set that variable, or give --base")
        try:
            return Repository.around(self._here.job.folder).commit_of(name)
        except InputError:
            if written == self._here.job.base or not _is_a_build(name, _Side(self._here, step)):
                raise
            return _Side(self._here, _in_build(step, name))

    def _side_of_base(self, step: Step) -> _Side:
        """Build what a step needs at its base."""
        commit = self._find_base(step)
        if isinstance(commit, _Side):
            return commit
        if commit not in self._built:
            self._output.say(f"--- building the base, commit {commit[:12]}")
            self._before_building()
            self._built[commit] = OtherCommit(
                self._here.job,
                self._plan,
                self._here.setting,
                self._worktrees.enter_context(Repository.around(self._here.job.folder).worktree(commit)),
                open_log=lambda needed: self._log(needed, "base"),
                is_cancelled=self._here.is_cancelled,
                is_scrubbed=self._is_scrubbed,
            )
        base = _Side(self._built[commit].workspace, step)
        with contextlib.suppress(InputError):  # The path may have a variable that the base's build has yet to export.
            self._require_own_files(base)
        if failed := self._built[commit].prepare(step):
            needed, result = failed
            raise SetupError(f"the base does not build: {needed.name}: {result.reason}")
        self._require_own_files(base)
        return base

    def _require_own_files(self, base: _Side) -> None:
        """Raise if the base would test, or build over, the very files that the job has tested."""
        if (path := _path_of(base)) == _path_of(_Side(self._here, base.step)):
            raise SetupError(
                f"the base build would use the same {path} as this build; "
                "give a path inside the checkout, relative to the job file's folder"
            )

    def _log(self, step: Step, side: str) -> contextlib.AbstractContextManager[Log]:
        return self._output.log(self._folder / LOGS / self._output.log_name(f"{step.name}@{side}"), is_shown=False)


def _count(reruns: _Reruns, step: Step, failures: Sequence[Result], duration_s: float) -> list[_Counted]:
    """Count failures in reruns of just those tests. Any that do not return so are counted in reruns of the step."""

    def tallies(lines: Sequence[Result], run_s: float, *, alone: bool) -> dict[TestKey, Tally]:
        trials = []
        if lines and run_s <= _BUDGET_S and reruns.may_go_on:
            trials = reruns.run(lines, _FIRST_RERUNS, alone=alone)
            unsure = [line for line in lines if not tally_of(trials, [line]).always_fails]
            if unsure and reruns.may_go_on:
                trials += reruns.run(unsure, _FURTHER_RERUNS, alone=alone)
        return {_key(line): tally_of(trials, [line]) for line in lines}

    tests = [failure for failure in failures if failure.id != STEP and isinstance(step, Tests)]
    by_themselves = tallies(tests, sum(test.duration_s or 0 for test in tests), alone=True)
    returning = {key for key, tally in by_themselves.items() if tally.failures or not tally.runs}
    others = [failure for failure in failures if _key(failure) not in returning]
    groups = [
        _Counted(by_themselves, [test for test in tests if _key(test) in returning], alone=True),
        _Counted(tallies(others, duration_s, alone=False), others, alone=False),
    ]
    return [group for group in groups if group.failures]


def _judge(reruns: _Reruns, counted: _Counted) -> dict[TestKey, BaseVerdict]:
    """Run failures on the base until each has failed there too, or has passed often enough."""
    failures = counted.failures
    here = {_key(failure): counted_here(counted.tallies[_key(failure)]) for failure in failures}
    needed = {tally: tally.passes_needed(DOUBT, most=_MOST_RUNS_ON_BASE) for tally in set(here.values())}
    trials = reruns.run(failures, _FIRST_RUNS_ON_BASE, alone=counted.alone)
    while reruns.may_go_on and len(trials) < _MOST_RUNS_ON_BASE:
        missing = {}
        for failure in failures:
            base, wanted = tally_of(trials, [failure]), needed[here[_key(failure)]]
            if 0 < base.runs < wanted and not base.failures:
                missing[_key(failure)] = wanted - base.runs
        if not missing:
            break
        unsure = [failure for failure in failures if _key(failure) in missing]
        trials += reruns.run(unsure, max(missing.values()), alone=counted.alone, stop_at_failure=True)
    return {_key(failure): _verdict(failure, here[_key(failure)], trials) for failure in failures}


def _verdict(failure: Result, here: Tally, trials: Sequence[Trial]) -> BaseVerdict:
    base = tally_of(trials, [failure])
    if not base.runs:
        if trials[0].sighting(failure) is Sighting.ABSENT:
            return ABSENT
        return None, f"no verdict on the base: {trials[0].reason}"
    reasons = [trial.reason_of(failure) for trial in trials if trial.sighting(failure) is Sighting.FAILED]
    return compare(here, base, failure.reason, reasons)


def _with_verdict(line: Result, verdict: BaseVerdict | None) -> Result:
    if verdict is None:
        return line
    kind, text = verdict
    if line.id == STEP:  # Reports show only the reason of a step's own line.
        return replace(line, on_base=kind, reason=f"{line.reason}; {text}")
    return replace(line, on_base=kind, triage=f"{line.triage}; {text}" if line.triage else text)


def _key(line: Result) -> TestKey:
    return line.suite, line.id


def _path_of(side: _Side) -> Path:
    """Return what a step tests: its program, its kernels, or else the folder that it runs in."""
    step = side.workspace.expand(side.step)
    folder = side.workspace.root / step.cwd
    if isinstance(step, Diff):
        return (folder / step.diff[0]).resolve()
    if isinstance(step, Gtest) and "/" in step.gtest[0]:
        return (folder / step.gtest[0]).resolve()
    if isinstance(step, Ctest):
        return (folder / step.ctest).resolve()
    return folder.resolve()


def _is_a_build(name: str, here: _Side) -> bool:
    if not isinstance(here.step, Kernels):
        return (here.workspace.root / here.workspace.expand(here.step).cwd / name).exists()
    from kernelproof.backends import check_backend_name  # It brings NumPy.

    try:
        check_backend_name(name)
    except InputError:
        return False
    return True


def _in_build(step: Step, build: str) -> Step:
    """Return a step for a build that is there already, which is named as for `run --base`."""
    if isinstance(step, Diff):
        return dataclasses.replace(step, diff=(build,))
    if isinstance(step, Kernels):
        if len(step.backend) > 1:
            raise InputError(
                "this step has several backends, but its base names only one; put each backend in a step of its own"
            )
        return dataclasses.replace(step, backend=(build,))
    if isinstance(step, Gtest) and step.is_one_program:
        return dataclasses.replace(step, gtest=(build,), loads=None)
    if isinstance(step, Ctest):
        return dataclasses.replace(step, ctest=build, loads=None)
    return dataclasses.replace(step, cwd=str(Path(step.cwd, build)))

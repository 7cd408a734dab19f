"""Compare a job with its base: rerun failures there to learn whether they are new, and find its side of a `diff`."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from kernelproof.config.job import Cases, Command, Ctest, Diff, Gtest, Job, Step, Tests, has_tests
from kernelproof.config.text import SWITCHES
from kernelproof.errors import InputError, KernelproofError, SetupError
from kernelproof.jobs.folder import LOGS
from kernelproof.jobs.other_commit import OtherCommit
from kernelproof.jobs.output import Log, Output
from kernelproof.jobs.schedule import Schedule
from kernelproof.jobs.steps import StepOptions, StepResult, TestKey
from kernelproof.jobs.trials import Sighting, Tally, Trial, run_trials, tally_of
from kernelproof.jobs.variables import substituted
from kernelproof.jobs.workspace import Workspace
from kernelproof.jobs.worktree import Repository
from kernelproof.results.journal import UNREACHED
from kernelproof.results.outcome import OnBase, Result
from kernelproof.results.steps import STEP

_DOUBT = 0.01  # How often a failure that the base has too may be called new.
_FIRST_RERUNS, _FURTHER_RERUNS = 4, 16  # Here. The further ones are for failures that did not return every time.
_MOST_RUNS_ON_BASE = 100
_BUDGET_S = 120.0  # For starting reruns, on each side.
Verdict = tuple[OnBase | None, str]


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


class Bases:
    """The base builds of a job. Each is made when a step first needs it, so a job that passes may make none."""

    def __init__(self, here: Workspace, plan: Schedule, output: Output, folder: Path, *, is_scrubbed: bool) -> None:
        self._here, self._plan, self._output, self._folder = here, plan, output, folder
        self._is_scrubbed = is_scrubbed
        self._built: dict[str, OtherCommit] = {}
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
        base = self._side_of_base(step)
        return dataclasses.replace(step, diff=(str(_path_of(base)), step.diff[0]))

    def judge_failures(self, step: Step, result: StepResult, duration_s: float) -> None:
        """Add to each failure of a step whether the base has it too. No outcome changes."""
        if not base_of(step, self._here.job) or isinstance(step, Diff) or result.could_not_test:
            return
        failures = [line for line in result.results if not line.is_good(()) and line.reason != UNREACHED]
        if not failures or self._here.is_cancelled():
            return
        try:
            base = self._side_of_base(step)
            self._output.say(f"--- {step.name}: rerunning its failures here and on the base")
            with self._log(step, "reruns") as log_here, self._log(step, "base") as log_on_base:
                comparison = _Comparison(_Side(self._here, step), log_here, base, log_on_base)
                verdicts = comparison.verdicts(failures, duration_s)
        except KernelproofError as error:
            result.warnings.append(f"the failures of {step.name} were not run on the base: {error}")
            verdicts = {_key(failure): (None, f"not run on the base: {error}") for failure in failures}
        if self._here.is_cancelled():
            result.cancelled = True  # So a resumed job takes the step up again.
        else:
            result.results = [_with_verdict(line, verdicts.get(_key(line))) for line in result.results]

    def _side_of_base(self, step: Step) -> _Side:
        written = base_of(step, self._here.job) or ""
        name = substituted(written, self._here.variables_of(step))
        if not name:
            raise InputError(f"the base {written} is empty; set that variable, or give --base")
        try:
            repository = Repository.around(self._here.job.folder)
            commit = repository.commit_of(name)
        except InputError:
            if written == self._here.job.base or not _is_a_build(name, _Side(self._here, step)):
                raise
            return _Side(self._here, _in_build(step, name))
        if commit not in self._built:
            self._output.say(f"--- building the base, commit {commit[:12]}")
            self._built[commit] = OtherCommit(
                self._here.job,
                self._plan,
                self._here.setting,
                self._worktrees.enter_context(repository.worktree(commit)),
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
            raise SetupError(f"{path} would be the base's too; give a path within the checkout, from the job's folder")

    @contextlib.contextmanager
    def _log(self, step: Step, side: str) -> Iterator[Log]:
        name = f"{step.name}@{side}"
        with self._output.log(self._folder / LOGS / self._output.log_name(name), is_shown=False) as log:
            yield log


class _Comparison:
    """Reruns the failures of one step here and on the base."""

    def __init__(self, here: _Side, log_here: Log, base: _Side, log_on_base: Log) -> None:
        self._here, self._log_here, self._base, self._log_on_base = here, log_here, base, log_on_base
        self._spent_s = {"here": 0.0, "base": 0.0}

    def verdicts(self, failures: Sequence[Result], duration_s: float) -> dict[TestKey, Verdict]:
        """Judge failures by reruns of just those tests. Any that do not return so are judged by the whole step's."""
        verdicts: dict[TestKey, Verdict] = {}
        if isinstance(self._here.step, Tests):
            tests = [failure for failure in failures if failure.id != STEP]
            is_slow = sum(test.duration_s or 0 for test in tests) > _BUDGET_S
            here = self._count_here(tests, alone=True) if tests and not is_slow else {}
            returning = [test for test in tests if is_slow or here[_key(test)].failures]
            verdicts |= self._judge_on_base(returning, here, alone=True)
        others = [failure for failure in failures if _key(failure) not in verdicts]
        here = self._count_here(others, alone=False) if others and duration_s <= _BUDGET_S else {}
        return verdicts | self._judge_on_base(others, here, alone=False)

    def _count_here(self, failures: Sequence[Result], *, alone: bool) -> dict[TestKey, Tally]:
        trials = self._run("here", failures, _FIRST_RERUNS, alone=alone)
        unsure = [failure for failure in failures if not tally_of(trials, [failure]).always_fails]
        if unsure and self._spent_s["here"] < _BUDGET_S:
            trials += self._run("here", unsure, _FURTHER_RERUNS, alone=alone)
        return {_key(failure): tally_of(trials, [failure]) for failure in failures}

    def _judge_on_base(
        self, failures: Sequence[Result], counted: dict[TestKey, Tally], *, alone: bool
    ) -> dict[TestKey, Verdict]:
        if not failures:
            return {}
        here = {}
        for failure in failures:
            # The job's own run is no fair sample, since its failure is why we look. It counts if there is no other.
            tally = counted.get(_key(failure), Tally())
            here[_key(failure)] = tally if tally.failures else Tally(1, tally.runs + 1)
        needed = {key: tally.passes_needed(_DOUBT, most=_MOST_RUNS_ON_BASE) for key, tally in here.items()}
        trials = self._run("base", failures, min(*needed.values(), _FIRST_RERUNS + 1), alone=alone)
        while self._spent_s["base"] < _BUDGET_S and not self._base.workspace.is_cancelled():
            tallies = {_key(failure): tally_of(trials, [failure]) for failure in failures}
            missing = {key: needed[key] - base.runs for key, base in tallies.items() if base.runs and not base.failures}
            unsure = [failure for failure in failures if missing.get(_key(failure), 0) > 0]
            if not unsure or len(trials) >= _MOST_RUNS_ON_BASE:
                break
            trials += self._run("base", unsure, max(missing.values()), alone=alone, stop_at_failure=True)
        return {_key(failure): _verdict(failure, here[_key(failure)], trials) for failure in failures}

    def _run(
        self, where: str, failures: Sequence[Result], runs: int, *, alone: bool, stop_at_failure: bool = False
    ) -> list[Trial]:
        side, log = (self._here, self._log_here) if where == "here" else (self._base, self._log_on_base)
        began = time.monotonic()
        options = StepOptions(
            tests=frozenset(map(_key, failures)) if alone else None,
            runs=runs,
            stop_at_failure=stop_at_failure,
            deadline=began + _BUDGET_S - self._spent_s[where],
        )
        trials = run_trials(side.workspace, side.step, log, options)
        self._spent_s[where] += time.monotonic() - began
        return trials


def _verdict(failure: Result, here: Tally, trials: Sequence[Trial]) -> Verdict:
    base = tally_of(trials, [failure])
    if not base.runs:
        if trials[0].sighting(failure) is Sighting.ABSENT:
            return OnBase.NEW, "new: the base has no such test, or skips it"
        return None, f"no verdict on the base: {trials[0].reason}"
    if not base.failures:
        kind = OnBase.NEW if here.chance_of_passing(base.runs) <= _DOUBT else OnBase.PROBABLY_NEW
        return kind, f"{kind}: passes in {base.runs} of {base.runs} runs on the base, and fails in {here} here"
    kind = OnBase.NOT_NEW if base.always_fails or here.always_fails else OnBase.INTERMITTENT_ON_BOTH
    return kind, f"{kind}: fails in {base} on the base, and fails in {here} here"


def _with_verdict(line: Result, verdict: Verdict | None) -> Result:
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
    if not isinstance(here.step, Cases):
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
    if isinstance(step, Cases):
        if len(step.backend) > 1:
            raise InputError("a base that is a backend stands for one backend; give each a step of its own")
        return dataclasses.replace(step, backend=(build,))
    if isinstance(step, Gtest) and step.is_one_program:
        return dataclasses.replace(step, gtest=(build,), loads=None)
    if isinstance(step, Ctest):
        return dataclasses.replace(step, ctest=build, loads=None)
    return dataclasses.replace(step, cwd=str(Path(step.cwd, build)))

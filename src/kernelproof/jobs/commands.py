"""Perform a `run` step: give its script a share of the host, run it, and read and judge the tests that it reports."""

import contextlib
import dataclasses
import fcntl
import glob
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from kernelproof.config.job import Command, Job
from kernelproof.errors import InputError, KernelproofError
from kernelproof.jobs.output import Log
from kernelproof.jobs.steps import StepResult
from kernelproof.jobs.variables import expanded
from kernelproof.plan.expectations import Expectations
from kernelproof.plan.rules.rule import Override, Treatment
from kernelproof.plan.setting import Setting
from kernelproof.results.journal import Loaded
from kernelproof.results.outcome import Incident, Outcome, Result
from kernelproof.results.phrases import UNCOLLECTED
from kernelproof.results.steps import STEP
from kernelproof.results.xml_reports import read_xml
from kernelproof.runner.command import Ending, run_command
from kernelproof.runner.sharing import Sharing, worker_environments
from kernelproof.runner.workers.link import GPU_LOCK, open_lock
from kernelproof.targets.detect import detect_target

_CODES_OF_FAILED_TESTS = (1, 2, 8)  # Most test runners, make and CTest use these.
_CANNOT_BE_TESTED = 125  # As for `git bisect run`.
_STOPPED_EARLY = re.compile(r"! .*stopping after \S+ failures")
_LOCK_POLL_S = 0.05


@dataclass(frozen=True, slots=True, kw_only=True)
class Shell:
    """Where a step's process runs, and where its output goes."""

    environment: Mapping[str, str]
    cwd: Path
    scratch: Path  # Its own, and removed after the step.
    log: Log
    is_cancelled: Callable[[], bool]

    def run(self, command: Sequence[str], limit_s: float | None) -> Ending:
        ending = run_command(
            command, self.environment, self.cwd, limit_s=limit_s, write=self.log.write, is_cancelled=self.is_cancelled
        )
        self.log.flush()
        return ending


def ended_without_tests(name: str, ending: Ending, log: Log, reason: str = "") -> StepResult:
    """Turn the end of a step's process into the step's one line."""
    if ending.is_good:
        return StepResult([Result(name, STEP, Outcome.PASSED)])
    outcome = Outcome.FAILED
    if ending.cancelled:
        outcome = Outcome.NOT_RUN
    elif ending.expired_s:
        outcome = Outcome.TIMEOUT
    detail = "" if log.last_words == reason else log.last_words
    return StepResult([Result(name, STEP, outcome, reason or str(ending), detail)])


def perform_command(step: Command, shell: Shell, job: Job, setting: Setting) -> StepResult:
    """Run a command as often as its `repeat` says, or until it fails."""
    holds_lock = bool(step.results or step.loads) if step.gpu_lock is None else step.gpu_lock
    shell = dataclasses.replace(shell, environment=_with_share(step, shell.environment, job, holds_lock=holds_lock))
    setting = dataclasses.replace(setting, environment=shell.environment)
    with _holding_the_gpu(shell) if holds_lock else contextlib.nullcontext(shell) as shell:
        began = time.monotonic()
        for number in range(1, step.repeat + 1):
            limits_s = [step.timeout, step.total_timeout and max(began + step.total_timeout - time.monotonic(), 1e-3)]
            result = _run_once(step, shell, setting, min(filter(None, limits_s), default=None))
            if not result.passed:
                return _in_repeat(result, number, step.repeat) if number > 1 else result
    return result


def _with_share(step: Command, environment: Mapping[str, str], job: Job, *, holds_lock: bool) -> dict[str, str]:
    """Add the thread budget, and the path of the GPU's lock, to a command's variables."""
    sharing = Sharing(step.workers, job.host.runners, pin=False)
    if job.host.gpu_lock:
        try:
            folder = job.folder / str(expanded(job.host, environment).gpu_lock)
            return worker_environments(dataclasses.replace(sharing, lock_folder=folder), environment)[0]
        except KernelproofError:
            if holds_lock:  # Any other command may be the very one that makes the folder, or exports its name.
                raise
    return worker_environments(sharing, environment)[0]


@contextlib.contextmanager
def _holding_the_gpu(shell: Shell) -> Iterator[Shell]:
    """Wait for the GPU's lock, if the job has one, and hold it."""
    if GPU_LOCK not in shell.environment:
        yield shell
        return
    descriptor = open_lock(shell.environment[GPU_LOCK])
    try:
        while not shell.is_cancelled():
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                time.sleep(_LOCK_POLL_S)
        # The script's processes take turns among themselves. With the real lock they would wait for us for ever.
        yield dataclasses.replace(shell, environment={**shell.environment, GPU_LOCK: str(shell.scratch / "gpu.lock")})
    finally:
        os.close(descriptor)


def _run_once(step: Command, shell: Shell, setting: Setting, limit_s: float | None) -> StepResult:
    files = ResultFiles(step.results, shell.cwd)
    wrong_loads: list[Incident] = []
    loaded: list[Loaded] = []
    with _watching_loads(step, shell, setting, wrong_loads.append, loaded.append) as watched:
        if shell.is_cancelled():
            ending = Ending(0, cancelled=True)
        else:
            ending = watched.run(["bash", "-eo", "pipefail", "-c", step.run], limit_s)
    if step.results:
        result = _with_tests(step, ending, files, shell.log, setting)
    else:
        result = ended_without_tests(step.name, ending, shell.log)
    result.incidents += wrong_loads
    result.loaded = loaded
    result.cancelled = ending.cancelled
    result.could_not_test = ending.code == _CANNOT_BE_TESTED
    return result


@contextlib.contextmanager
def _watching_loads(
    step: Command,
    shell: Shell,
    setting: Setting,
    add_incident: Callable[[Incident], None],
    add_loaded: Callable[[Loaded], None],
) -> Iterator[Shell]:
    if not step.loads:
        yield shell
        return
    from kernelproof.runner.loads import Prefix  # Other steps should not wait for the readers of binaries.

    prefix = Prefix(shell.cwd / step.loads, setting, needs_kernels=step.needs_kernels)
    with prefix.observing(step.name, shell.cwd, add_incident, add_loaded) as (variables, poll):

        def poll_and_ask() -> bool:
            poll()
            return shell.is_cancelled()

        yield dataclasses.replace(shell, environment={**shell.environment, **variables}, is_cancelled=poll_and_ask)


def _in_repeat(result: StepResult, number: int, count: int) -> StepResult:
    prefix = f"in repeat {number} of {count}: "
    result.results = [
        line if line.is_good(()) else replace(line, reason=prefix + line.reason) for line in result.results
    ]
    result.incidents = [replace(incident, reason=prefix + incident.reason) for incident in result.incidents]
    return result


def _with_tests(step: Command, ending: Ending, files: "ResultFiles", log: Log, setting: Setting) -> StepResult:
    """Read a command's tests, and check that they explain how it ended."""
    tests, incidents = files.read(step.name)
    is_explained = ending.code > 0 and not all(test.is_good(()) for test in tests)
    if not (ending.is_good or is_explained):
        is_a_surprise = not (ending.expired_s or ending.cancelled or incidents)
        reason = f"{ending}, which no failed test in its results explains" if is_a_surprise else str(ending)
        incidents.append(Incident(step.name, reason, log.last_words))
    if not tests:
        return StepResult([Result(step.name, STEP, Outcome.NOT_RUN, "it gave no tests")], incidents)
    result = StepResult(tests, incidents)
    if setting.rules:
        _apply_rules(step.name, result, setting)
    if result.passed and not ending.is_good and (beyond := _beyond_failed_tests(ending, log)):
        result.incidents.append(Incident(step.name, beyond, log.last_words))
    return result


def _beyond_failed_tests(ending: Ending, log: Log) -> str | None:
    """Say what else went wrong in a command whose failed tests are all excused by rules."""
    if ending.code not in _CODES_OF_FAILED_TESTS:
        return (
            f"{ending}, which is not how failed tests end a command, "
            "so the rules that excuse those tests do not cover it"
        )
    if _STOPPED_EARLY.search(log.last_words):
        return "pytest stopped at a failure that a rule excuses; leave -x and --maxfail out"
    return None


def _apply_rules(suite: str, result: StepResult, setting: Setting) -> None:
    """Judge the tests that a command has already run by the job's rules."""
    target, warnings = detect_target(setting.environment, setting.chips)
    venv = setting.environment.get("VIRTUAL_ENV")
    scene = setting.scene(target, suite, python=f"{venv}/bin/python" if venv else sys.executable)
    # A test that a second file holds too has that file's name after its id, which no rule would expect.
    plain_ids = {test.id: test.id.removesuffix(f" [{test.source}]") for test in result.results}
    by_plain_id = setting.rulebook.treat(scene, {*plain_ids.values()})
    treatments = {}
    for test_id, plain_id in plain_ids.items():
        if treatment := by_plain_id.get(plain_id):
            rules = tuple(dataclasses.replace(rule, override=Override()) for rule in treatment.rules)
            treatments[test_id] = Treatment(rules, kernel_case=False)
    matched = (rule for treatment in by_plain_id.values() for rule in treatment.rules)
    for place in sorted({rule.source for rule in matched if rule.override != Override()}):
        warnings.append(f"{place}: this rule's override has no effect on {suite}, since that step runs its own command")
    expectations = Expectations(treatments)
    result.results = [expectations.apply(test, ran=not test.reason.startswith(UNCOLLECTED)) for test in result.results]
    result.warnings = [*warnings, *setting.rulebook.unknown_versions("the job versions: [{}=VERSION]")]
    result.rules = setting.rulebook.usage()


class ResultFiles:
    """The XML files that a command must write.

    Make this before the command runs. A file counts as written if it has changed since, whatever any clock says.
    """

    def __init__(self, patterns: Sequence[str], folder: Path) -> None:
        self._patterns, self._folder = patterns, folder
        self._before = {name: self._stamp(name) for pattern in patterns for name in self._matches(pattern)}

    def read(self, suite: str) -> tuple[list[Result], list[Incident]]:
        results: dict[str, Result] = {}
        matches = {pattern: self._matches(pattern) for pattern in self._patterns}
        incidents = [Incident(suite, f"it wrote no {pattern}") for pattern, names in matches.items() if not names]
        for name in dict.fromkeys(name for names in matches.values() for name in names):
            if self._before.get(name) == self._stamp(name):
                incidents.append(Incident(suite, f"{name} is stale: it was there before, and was not written again"))
                continue
            try:
                found, troubles = read_xml(self._folder / name, suite)
            except InputError as error:
                found, troubles = [], [Incident(suite, str(error).replace(str(self._folder / name), name))]
            incidents += troubles
            if not (found or troubles):
                incidents.append(Incident(suite, f"{name} holds no tests"))
            for result in found:  # Two of tox's environments may run one test.
                test = f"{result.id} [{name}]" if result.id in results else result.id
                results[test] = replace(result, id=test, source=name)
        return list(results.values()), incidents

    def _matches(self, pattern: str) -> list[str]:
        names = glob.glob(pattern, root_dir=self._folder, recursive=True, include_hidden=True)  # noqa: PTH207  It may be absolute.
        return sorted(name for name in names if (self._folder / name).is_file())

    def _stamp(self, name: str) -> tuple[int, int, int]:
        status = (self._folder / name).stat()
        return status.st_ino, status.st_size, status.st_mtime_ns

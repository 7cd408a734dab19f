"""Perform a job's steps in one checkout: the user's own, or a worktree at another commit."""

import dataclasses
import os
import pickle
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from kernelproof.config.job import MACHINE, Command, Job, Step, Variables
from kernelproof.errors import ExitCode, InputError, KernelproofError
from kernelproof.jobs.commands import Shell, ended_without_tests, perform_command
from kernelproof.jobs.output import Log
from kernelproof.jobs.schedule import MachineStep, agree
from kernelproof.jobs.steps import ANSWER_FILE, Answer, StepOptions, StepResult, Task
from kernelproof.jobs.variables import EXPORTS, check_chip_again, expanded, extended, not_inherited, read_exports
from kernelproof.jobs.worktree import Worktree
from kernelproof.plan.setting import Setting
from kernelproof.results.job_shards import split_digest
from kernelproof.results.journal import Run, holds_run, read_run
from kernelproof.results.outcome import Incident, Outcome, Result
from kernelproof.results.steps import STEP, SplitTests
from kernelproof.runner.command import Ending
from kernelproof.scrub.patterns import PATTERNS

S = TypeVar("S", bound=Step)
STEP_SUMMARY = "GITHUB_STEP_SUMMARY"
_WHOLE_STEP = StepOptions()


class Workspace:
    """A checkout that steps run in, and the variables that they have exported so far."""

    def __init__(
        self,
        job: Job,
        setting: Setting,
        scratch: Path,
        *,
        is_cancelled: Callable[[], bool],
        is_scrubbed: bool,
        is_nightly: bool = False,
        worktree: Worktree | None = None,
    ) -> None:
        self.job, self.setting, self.is_cancelled = job, setting, is_cancelled
        self._scratch, self._is_nightly = scratch, is_nightly
        self._removed = not_inherited(job, os.environ)
        withheld = {job.report.webhook, *self._removed}
        if is_scrubbed:  # A step could print the patterns, or write around the scrubber.
            withheld |= {PATTERNS, STEP_SUMMARY}
        inherited = {name: value for name, value in os.environ.items() if name not in withheld}
        self.root = job.folder
        if worktree:
            inherited = worktree.redirected(inherited)
            self.root = worktree.path / job.folder.resolve().relative_to(worktree.repository.root)
        self._environment = extended(inherited, job.env, self._removed)
        self._exports: list[tuple[Variables, Mapping[str, str]]] = []  # Each with its step's combination.
        self._chip_checked_in: Mapping[str, str] | None = None

    def add_exports(self, step: Step, exports: Mapping[str, str]) -> None:
        self._exports.append((step.combination, exports))
        if isinstance(step, MachineStep):
            self._chip_checked_in = self.environment_of(step)

    def environment_of(self, step: Step) -> dict[str, str]:
        """Return a step's variables. What one combination of a matrix has exported does not reach another."""
        environment = dict(self._environment)
        for combination, exports in self._exports:
            if agree(combination, step.combination):
                environment.update(exports)
        return extended(environment, step.env, self._removed)

    def expand(self, step: S) -> S:
        """Return a step with its variables replaced by their values here."""
        return expanded(step, self.variables_of(step))

    def variables_of(self, step: Step) -> dict[str, str]:
        """Return all that `${NAME}` can stand for in a step."""
        return {**self._removed, **self.environment_of(step)}

    def perform(self, step: Step, log: Log, options: StepOptions = _WHOLE_STEP) -> StepResult:
        """Perform a step once, and keep what it exports for the later ones."""
        result = self.repeat(step, log, options)[0]
        self.add_exports(step, result.exports)
        return result

    def repeat(self, step: Step, log: Log, options: StepOptions) -> list[StepResult]:
        """Perform a step at least once, and as often as the options say. An error in doing so is its failed result."""
        results: list[StepResult] = []
        while True:
            # A time limit is for one run, so such a step cannot do several in one process.
            runs = 1 if step.total_timeout else options.runs - len(results)
            results += self._start(step, log, dataclasses.replace(options, runs=runs))
            last = results[-1]
            if len(results) >= options.runs or time.monotonic() > options.deadline or self.is_cancelled():
                return results
            if last.could_not_test or last.found_no_tests or (options.stop_at_failure and not last.passed):
                return results

    def _start(self, step: Step, log: Log, options: StepOptions) -> list[StepResult]:
        """Start one process for a step, and return a result for each run that it has made."""
        try:
            environment = self.environment_of(step)
            warnings = []
            if self._chip_checked_in is not None and MACHINE in step.needs:
                warnings = check_chip_again(environment, self._chip_checked_in, self.job.target, self.setting.chips)
            step = self.expand(step)
            if not (cwd := self.root / step.cwd).is_dir():
                raise InputError(f"there is no folder {step.cwd}; make it in an earlier step, or correct cwd")
            with tempfile.TemporaryDirectory(dir=self._scratch, ignore_cleanup_errors=True) as name:
                scratch = Path(name)
                environment |= {EXPORTS: str(scratch / "exports"), "PWD": os.path.normpath(cwd)}
                shell = Shell(
                    environment=environment, cwd=cwd, scratch=scratch, log=log, is_cancelled=self.is_cancelled
                )
                if isinstance(step, Command):
                    results = [perform_command(step, shell, self.job, self.setting)]
                else:
                    results = self._run_our_own(step, shell, options)
                _add_exports(results[-1], step, scratch / "exports")
            results[-1].warnings += warnings
            return results
        except (KernelproofError, OSError) as error:
            return [StepResult([Result(step.name, STEP, Outcome.FAILED, str(error))], could_not_test=True)]

    def _run_our_own(self, step: Step, shell: Shell, options: StepOptions) -> list[StepResult]:
        task = Task(
            job=self.job,
            step=step,
            options=options,
            job_folder=self.job.folder,
            venv=self._scratch / "venv",
            outer_venv=os.environ.get("VIRTUAL_ENV"),
            is_nightly=self._is_nightly,
        )
        (task_file := shell.scratch / "task").write_bytes(pickle.dumps(task))
        command = [sys.executable, "-u", "-P", "-m", "kernelproof.jobs.step_process", str(task_file)]
        ending = shell.run(command, step.total_timeout)
        answer_file = shell.scratch / ANSWER_FILE
        answer = msgspec.json.decode(answer_file.read_bytes(), type=Answer) if answer_file.exists() else None
        folders = (task.run_folder(shell.scratch, number) for number in range(options.runs))
        results = [_from_run(read_run(folder)) for folder in folders if holds_run(folder)]
        if results:
            if reason := _unexplained_end(results[-1], ending, answer):
                suite = results[-1].suites[0].name
                results[-1].incidents.append(Incident(suite, reason, shell.log.last_words))
        elif answer and answer.results:
            results = [StepResult(answer.results)]
        else:
            reason = answer.error.partition("\n")[0] if answer and ending.code >= 0 else ""
            results = [ended_without_tests(step.name, ending, shell.log, reason)]
        last = results[-1]
        last.cancelled = ending.cancelled
        if answer:
            last.warnings, last.rules, last.found_no_tests = answer.warnings, answer.rules, answer.found_no_tests
        return results


def _from_run(run: Run) -> StepResult:
    header = run.header
    # The job's journal has no list of allowed outcomes, since each step allows its own.
    lines = [
        replace(line, expected=line.outcome) if line.outcome in header.allowed else line
        for line in (*run.results, *run.unreached())
    ]
    result = StepResult(lines, run.incidents, versions=header.versions, loaded=header.loaded, suites=header.suites)
    if header.shard[1] > 1 and header.origin:
        count = sum(suite.tests for suite in header.suites)
        result.split = SplitTests(count, split_digest(header.suites), header.origin.programs_digest)
    return result


def _unexplained_end(result: StepResult, ending: Ending, answer: Answer | None) -> str:
    """Say what was wrong with the end of a step's process, if its tests do not show that."""
    if answer and answer.error:
        return answer.error
    is_empty_part = result.split is not None and ending.code == ExitCode.NOTHING_RUN
    if answer is None or ending.expired_s or (ending.code and result.passed and not is_empty_part):
        return str(ending)
    return ""


def _add_exports(result: StepResult, step: Step, file: Path) -> None:
    try:
        result.exports = read_exports(file)
    except InputError as error:
        result.results = [line for line in result.results if line.id != STEP]
        result.results.append(Result(step.name, STEP, Outcome.FAILED, str(error)))

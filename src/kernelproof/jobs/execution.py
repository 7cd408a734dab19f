"""`kernelproof run` with a job file: take the job through its steps."""

import contextlib
import dataclasses
import os
import shutil
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelproof.config.event import Event, Trigger, read_event
from kernelproof.config.git import uncommitted_digest
from kernelproof.config.job import Command, Diff, Fuzz, Job, Step, Tests
from kernelproof.config.job_file import read_job
from kernelproof.config.text import read_text
from kernelproof.errors import ExitCode, InputError, KernelproofError, SetupError, about
from kernelproof.jobs import folder as run_folder
from kernelproof.jobs.base import Bases
from kernelproof.jobs.checkpoint import CHECKPOINT_FILE, Checkpoint
from kernelproof.jobs.hygiene import hand_back
from kernelproof.jobs.output import Output, scrubbed_errors, secrets_of
from kernelproof.jobs.publishing import history_of, publish, report_of
from kernelproof.jobs.record import Record, finished_steps, new_header
from kernelproof.jobs.schedule import (
    Schedule,
    builds,
    describe,
    preview,
    runs_last,
    schedule,
    selection_of,
    setting_of,
    steps_named,
)
from kernelproof.jobs.steps import StepOptions, StepResult
from kernelproof.jobs.validation import doubts, require_bases, validate
from kernelproof.jobs.workspace import Workspace
from kernelproof.jobs.worktree import Repository
from kernelproof.plan.rules.rule import Rule, complaints_about_unmatched
from kernelproof.plan.setting import Setting
from kernelproof.processes import no_strays, on_signal
from kernelproof.report import reporting
from kernelproof.report.model import Report
from kernelproof.results.journal import Journal, Run, RunHeader, Suite, digest, holds_run, read_run
from kernelproof.results.outcome import Outcome
from kernelproof.results.sizes import PassingSizes
from kernelproof.results.steps import Conclusion, JobRecord
from kernelproof.runner.shards import origin_of
from kernelproof.scrub.fields import Secrets


@dataclass(frozen=True, slots=True, kw_only=True)
class JobOptions:
    """The flags of `run` that go with a job."""

    out: Path | None = None
    steps: Sequence[str] = ()
    keyword: str | None = None
    base: str | None = None
    shard: tuple[int, int] = (1, 1)
    resume: bool = False
    dry_run: bool = False
    as_json: bool = False


def run_job(path: Path, options: JobOptions) -> ExitCode:
    job = read_job(path)
    secrets = secrets_of(job)
    with scrubbed_errors(secrets):
        if options.base:
            with about("--base"):
                job = dataclasses.replace(job, base=Repository.around(job.folder).commit_of(options.base))
        setting, event = setting_of(job, path.parent), read_event(os.environ)
        validate(job, setting)
        plan = schedule(job, event.trigger, options.steps)
        require_bases(job, plan)
        named = _named_steps(plan, options)
        if options.keyword and not (named and all(isinstance(step, Tests) for step in named)):
            raise InputError(
                "with a job, -k needs --step to name a build, gtest, ctest, pytest or cases step; "
                "it cannot select the tests of a `run` command"
            )
        if options.dry_run:
            lines = [*preview(job, plan, options.shard), *(f"warning: {text}" for text in doubts(job, setting))]
            print(Output(secrets).scrubbed("\n".join(lines)))
            return ExitCode.GOOD
        report = _run(job, plan, setting, event, secrets, options)
    Output(secrets).report(reporting.render(report, "json" if options.as_json else "text"))
    return report.outcome.exit_code


def cancel_job(path: Path, out: Path | None) -> None:
    folder = out or run_folder.default_folder(path)
    print(f"the job in {folder} is cancelled" if run_folder.cancel(folder) else f"no job is running in {folder}")


def _named_steps(plan: Schedule, options: JobOptions) -> list[Step]:
    return [step for name in options.steps for step in steps_named(name, plan.steps)]


def _run(
    job: Job, plan: Schedule, setting: Setting, event: Event, secrets: Secrets | None, options: JobOptions
) -> Report:
    output, folder = Output(secrets), options.out or run_folder.default_folder(job.path)
    if options.out and not (options.resume and holds_run(folder)):
        run_folder.refuse_to_overwrite(folder, [output.log_name(step.name) for step in plan.all_steps])
    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(on_signal(at_once=False))
        if job.host.hand_back:
            stack.enter_context(_handing_back(Path(os.environ.get("GITHUB_WORKSPACE") or job.folder), output))
        journal = stack.enter_context(contextlib.closing(Journal(folder, has_resume_flag=True)))
        header = _header(job, plan, setting, event, options, is_scrubbed=bool(secrets))
        assert header.job
        stopped = _stopped_run(folder, header) if options.resume else None
        if stopped and not _is_unfinished(stopped, folder):
            output.say(f"--- the job in {folder} has finished already")
            return report_of(stopped, job, secrets)
        checkpoint = Checkpoint(folder, header.job.uncommitted, resume=bool(stopped))
        is_finished = False
        # On a CI runner, the next job could read the variables that this one has exported.
        is_private = event.trigger is Trigger.DESK
        stack.callback(lambda: checkpoint.close(is_finished=is_finished, keeps_private_folder=is_private))
        if stopped:
            run_folder.clear_reports(folder)
        elif not options.out:
            run_folder.clear_default_folder(folder)
        stack.enter_context(run_folder.cancellable(folder))
        workspace = Workspace(
            job,
            setting,
            checkpoint.scratch,
            is_cancelled=lambda: bool(signals),
            is_scrubbed=bool(secrets),
            is_nightly=event.trigger is Trigger.NIGHTLY,
        )
        record = Record(stopped.header if stopped else header, plan.all_steps, journal, secrets)
        steps = _Steps(workspace, plan, record, checkpoint, output, folder, secrets, options)
        if stopped:
            steps.keep_finished(stopped)
        record.write()
        steps.warn(list(doubts(job, setting)))
        with no_strays():
            steps.run(is_cleanup_cancelled=lambda: signals.count(signal.SIGINT) > 1)
        has_seen_all = not (stopped or options.steps or plan.left_out or options.shard[1] > 1)
        if has_seen_all and all(step.conclusion is not Conclusion.SKIPPED for step in record.steps.values()):
            rules = {rule.source: rule for rule in setting.rules}
            steps.warn(complaints_about_unmatched([rules[place] for place in record.idle_rules()]))
        if header.origin and header.origin.checkout in record.bases and not header.job.uncommitted:
            steps.warn(["the base is the same commit as the one under test, so comparing with it shows nothing"])
        run = record.write()
        is_finished = not record.cancelled
        report = publish(run, job, folder, secrets)
        output.say(f"--- the results are in {folder}")
        return report


def _header(
    job: Job, plan: Schedule, setting: Setting, event: Event, options: JobOptions, *, is_scrubbed: bool
) -> RunHeader:
    origin = origin_of(os.environ, job.folder)
    flags = repr((options.keyword, job.base, [step.name for step in plan.all_steps]))
    record = JobRecord(
        name=job.name,
        steps=[],
        left_out=plan.left_out,
        is_partial=bool(options.steps),
        has_keyword=bool(options.keyword),
        scrubbed=is_scrubbed,
        commit=origin.commit or origin.checkout,
        uncommitted=uncommitted_digest(job.folder) if origin.checkout else "",
        digest=digest([read_text(job.path), flags, *map(Rule.meaning, setting.rules)]),
        branch=event.branch,
        run_url=event.run_url,
    )
    return new_header(record, job.target, origin, options.shard)


def _stopped_run(folder: Path, header: RunHeader) -> Run | None:
    """Read the run that is to be resumed. Returns None if none has started, and raises if it is another job's."""
    if not holds_run(folder):
        return None
    run = read_run(folder)
    assert header.job
    if run.header.job and not (run.header.job.digest or run.header.job.name):  # It did not start.
        return None
    if not run.header.job or (run.header.job.digest, run.header.shard) != (header.job.digest, header.shard):
        raise InputError(f"{folder} holds a run of another job file, event, shard or flags; leave --resume out")
    checkouts = {origin.checkout for origin in (run.header.origin, header.origin) if origin}
    if run.header.commit != header.commit or len(checkouts) > 1:
        raise InputError(f"{folder} holds a run of another commit; check that one out, or leave --resume out")
    # A checkpoint knows better, since it also has the edits that the job's own commands made.
    if not (folder / CHECKPOINT_FILE).exists() and run.header.job.uncommitted != header.job.uncommitted:
        raise InputError(f"the sources have been edited since the job in {folder} ran; leave --resume out")
    return run


def _is_unfinished(run: Run, folder: Path) -> bool:
    assert run.header.job
    has_pending_steps = any(step.conclusion is Conclusion.PENDING for step in run.header.job.steps)
    return run.header.job.cancelled or has_pending_steps or (folder / CHECKPOINT_FILE).exists()


class _Steps:
    """Runs a job's steps in order, and records each."""

    def __init__(
        self,
        workspace: Workspace,
        plan: Schedule,
        record: Record,
        checkpoint: Checkpoint,
        output: Output,
        folder: Path,
        secrets: Secrets | None,
        options: JobOptions,
    ) -> None:
        self._workspace, self._job, self._plan, self._record = workspace, workspace.job, plan, record
        self._checkpoint, self._output, self._folder = checkpoint, output, folder
        self._secrets, self._options = secrets, options
        self._bases = Bases(
            workspace, plan, output, folder, is_scrubbed=bool(secrets), before_building=checkpoint.note_base_build
        )
        self._unjudged: list[tuple[Step, StepResult]] = []  # Their failures have yet to be run on the base.
        self._sizes = PassingSizes(secrets)
        self._sizes.add_history(history_of(self._job))
        self._places = {step.name: place for place, step in enumerate(plan.all_steps)}
        self._kept_exports: dict[str, dict[str, str]] = {}  # For each step that a resumed job does not run again.

    def keep_finished(self, stopped: Run) -> None:
        """Take over the steps of a stopped run that have ended, unless what they made for later ones may be gone."""
        assert stopped.header.job
        finished = finished_steps(stopped, self._plan.all_steps)
        cleanup = stopped.header.job.steps[len(self._plan.setup) + len(self._plan.steps) :]
        has_cleaned_up = bool(cleanup) and stopped.header.job.cancelled
        are_builds_lost = has_cleaned_up or self._job.sdk or not self._checkpoint.are_builds_intact
        for step in self._plan.steps:
            place = self._places[step.name]
            exports = self._checkpoint.exports_of(place)
            is_done = step.name in finished and not self._checkpoint.is_unjudged(place)
            if are_builds_lost and builds(step):
                shutil.rmtree(self._checkpoint.run_folder_of(place), ignore_errors=True)
            elif is_done and exports is not None:
                self._record.restore(step, *finished[step.name])
                self._kept_exports[step.name] = exports

    def run(self, *, is_cleanup_cancelled: Callable[[], bool]) -> None:
        try:
            for step in (*self._plan.setup, *sorted(self._plan.steps, key=runs_last)):
                self._take(step)
            for step, result in self._unjudged:
                self._judge(step, result)
            self._record.bases = list(dict.fromkeys([*self._record.bases, *self._bases.commits]))
            self._record.cancelled = self._workspace.is_cancelled()
        finally:
            self._bases.close(is_cleanup_cancelled)
        self._workspace.is_cancelled = is_cleanup_cancelled
        for step in self._plan.cleanup:
            self._take(step)

    def warn(self, texts: Sequence[str]) -> None:
        for text in texts:
            self._output.warn(text)
            if text not in self._record.warnings:
                self._record.warnings.append(text)

    def _take(self, step: Step) -> None:
        number, count = self._options.shard
        unmet = [name for name in step.needs if self._record.steps[name].conclusion is not Conclusion.SUCCESS]
        if step.name in self._kept_exports:
            self._output.say(f"--- {step.name}: it had ended before the job was stopped")
            self._workspace.add_exports(step, self._kept_exports[step.name])
        elif count > 1 and self._plan.shard_of(step, count) not in (None, number):
            self._record.leave_to_another_shard(step)
        elif self._workspace.is_cancelled():
            self._record.add_skipped(step, "the job was cancelled")
        elif unmet:
            self._record.add_skipped(step, f"it needs {unmet[0]}, which did not pass")
        else:
            self._perform(step)
        ended = self._record.steps[step.name]
        self._output.say(f"--- {step.name}: {ended.conclusion}" + (f": {ended.reason}" if ended.reason else ""))
        with contextlib.suppress(SetupError):  # The last write says so, after the clean-up.
            self._record.write()

    def _judge(self, step: Step, result: StepResult) -> None:
        if self._workspace.is_cancelled():
            return
        result.warnings = []
        self._bases.judge_failures(step, result)
        if not self._workspace.is_cancelled():
            self.warn(result.warnings)
            self._record.add(step, result, self._record.steps[step.name].duration_s)

    def _perform(self, step: Step) -> None:
        self._output.say(f"--- {step.name}: {describe(step, self._job)}")
        place, began = self._places[step.name], time.monotonic()
        options = StepOptions(
            keyword=self._options.keyword if step in _named_steps(self._plan, self._options) else None,
            shard=self._options.shard if self._options.shard[1] > 1 and self._plan.splits(step) else (1, 1),
            run_folder=self._checkpoint.run_folder_of(place),
            # A script is not scrubbed, so a job that has secrets keeps none.
            scripts=None
            if self._secrets
            else (self._folder / run_folder.LOGS / self._output.log_name(step.name)).absolute().with_suffix(""),
        )
        with self._output.log(self._folder / run_folder.LOGS / self._output.log_name(step.name)) as log:
            try:
                complete = self._bases.with_old_side(step) if isinstance(step, Diff) else step
                result = self._workspace.perform(complete, log, options)
            except KernelproofError as error:
                result = StepResult.without_tests(step, Outcome.FAILED, str(error))
                result.cancelled = self._workspace.is_cancelled()
        if log.write_error:
            result.warnings.append(f"the log of {step.name} is cut short: {log.write_error}")
        self._check_its_size(step, result, options)
        duration_s = round(time.monotonic() - began, 1)
        is_unjudged = step in self._plan.steps and self._bases.count_failures(step, result, duration_s)
        if is_unjudged:
            self._unjudged.append((step, result))
        self.warn(result.warnings)
        self._checkpoint.set_unjudged(place, is_unjudged)
        self._checkpoint.save(place, result.exports, uncommitted_digest(self._job.folder) if builds(step) else None)
        self._record.add(step, result, duration_s)

    def _check_its_size(self, step: Step, result: StepResult, options: StepOptions) -> None:
        """Describe the step's suites for later runs, and fail those that checked too few tests."""
        selection = selection_of(step, self._job, self._workspace.environment_of(step), self._secrets)
        min_tests = step.min_tests if isinstance(step, Command | Tests) and not options.keyword else None
        settings = {suite.name: suite.backend_settings for suite in result.suites}
        names = [line.suite for line in result.results]
        if result.split:  # This shard's part of a suite may be empty.
            names = [*settings, *names]
        result.suites = [
            Suite(name, 0, "", {**settings.get(name, {})}, selection, min_tests, is_search=isinstance(step, Fuzz))
            for name in dict.fromkeys(names)
        ]
        if not (result.split or options.keyword):
            result.incidents += self._sizes.shortfalls(result.suites, result.results, result.incidents)


@contextlib.contextmanager
def _handing_back(workspace: Path, output: Output) -> Iterator[None]:
    """Give all in a workspace back to its owner at the end. That owner is noted before any step can change it."""
    try:
        status = workspace.stat()
    except OSError as error:
        raise SetupError(f"{workspace}: {error.strerror}; correct GITHUB_WORKSPACE") from error
    try:
        yield
    finally:
        try:
            hand_back(workspace, (status.st_uid, status.st_gid))
        except OSError as error:
            output.warn(f"cannot hand {workspace} back to its owner: {error.strerror}")

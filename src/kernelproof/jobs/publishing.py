"""What every job ends with, also one that ran in shards: its reports, its place in the history, and the webhook."""

import contextlib
import dataclasses
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from kernelproof.config.event import Trigger, read_event
from kernelproof.config.job import Job
from kernelproof.config.job_file import read_job
from kernelproof.config.text import SWITCHES
from kernelproof.errors import ExitCode, InputError, SetupError
from kernelproof.jobs.folder import LOGS, REPORTS, refuse_to_overwrite
from kernelproof.jobs.output import Output, scrubbed_errors, secrets_of
from kernelproof.jobs.workspace import STEP_SUMMARY
from kernelproof.report import reporting
from kernelproof.report.model import JobOutcome, Report
from kernelproof.results.history import run_folders
from kernelproof.results.job_shards import with_shortfalls
from kernelproof.results.journal import Journal, Run, read_run
from kernelproof.results.sizes import PassingSizes, has_passed
from kernelproof.results.steps import Conclusion
from kernelproof.scrub.fields import Secrets

SEND = "KERNELPROOF_SEND"
_KEPT_RUNS = 14


def history_of(job: Job) -> Path:
    return job.folder / job.report.history


def report_of(run: Run, job: Job | None, secrets: Secrets | None) -> Report:
    """Build a job's report. A shard is not compared with the history, which holds the other shards' tests too."""
    assert run.header.job
    number, count = run.header.shard
    if count == 1:
        history = history_of(job) if job and history_of(job).is_dir() else None
        return reporting.build_report(run, history=history, secrets=secrets)
    report = reporting.build_report(run, doubts=[f"this is shard {number} of {count}; `merge` judges the whole job"])
    own_steps = [step for step in run.header.job.steps if step.suites]
    if not run.header.job.cancelled and all(step.conclusion is Conclusion.SUCCESS for step in own_steps):
        return dataclasses.replace(report, outcome=JobOutcome.PASSED)
    return report


def publish(run: Run, job: Job | None, folder: Path, secrets: Secrets | None) -> Report:
    """Write the reports, call the webhook and keep the run. Nothing that goes wrong here changes the outcome."""
    assert run.header.job
    output, trigger = Output(secrets), read_event(os.environ).trigger
    report = report_of(run, job, secrets)
    files = [(folder / name, "w", form) for form, name in REPORTS.items()]
    if summary := os.environ.get(STEP_SUMMARY):
        files.append((Path(summary), "a", "markdown"))
    is_whole_job = run.header.shard[1] == 1
    if job and is_whole_job:
        _send(report, job, trigger, output)
    for path, mode, form in files:
        try:
            with path.open(mode, encoding="utf-8") as file:
                file.write(reporting.render(report, form))
        except OSError as error:
            output.warn(f"cannot write {path}: {error.strerror}")
    if job and is_whole_job and not (run.header.job.is_partial or run.header.job.cancelled):
        # A desk has a history of its own, and leaves a shared one alone.
        is_own = trigger is Trigger.DESK and history_of(job).resolve().is_relative_to(job.folder.resolve())
        if is_own or trigger is Trigger.NIGHTLY:
            _keep(run, history_of(job), output)
    return report


def publish_merged(run: Run, shards: Sequence[Path], out: Path, job_file: Path | None, *, as_json: bool) -> ExitCode:
    """Write the merged shards of a job as the run folder that a single run would have left."""
    job = read_job(job_file) if job_file else None
    secrets = secrets_of(job) if job else None
    with scrubbed_errors(secrets):
        refuse_to_overwrite(out, [f"shard-{number}" for number in range(1, len(shards) + 1)])
        if job and not (run.header.job and run.header.job.has_keyword):
            sizes = PassingSizes(secrets)
            sizes.add_history(history_of(job))
            run = with_shortfalls(run, sizes)
        with contextlib.closing(Journal(out)) as journal:
            journal.write(run)
        for folder in shards:
            with contextlib.suppress(OSError):  # A shard's logs need not have been fetched.
                shutil.copytree(folder / LOGS, out / LOGS / f"shard-{read_run(folder).header.shard[0]}", symlinks=True)
        report = publish(run, job, out, secrets)
    Output(secrets).report(reporting.render(report, "json" if as_json else "text"))
    return report.outcome.exit_code


def _send(report: Report, job: Job, trigger: Trigger, output: Output) -> None:
    is_wanted = trigger is Trigger.NIGHTLY or SWITCHES.get(os.environ.get(SEND, "").lower(), False)
    if not is_wanted or trigger is Trigger.PULL_REQUEST:
        return
    if not (url := os.environ.get(job.report.webhook)):
        output.warn(f"{job.report.webhook} is not set, so no report was sent")
    elif warning := reporting.send(report, url):
        output.warn(warning)


def _keep(run: Run, history: Path, output: Output) -> None:
    try:
        history.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=f"run-{run.header.started[:19].replace(':', '')}-", dir=history))
        folder.chmod(history.stat().st_mode & 0o777)
        with contextlib.closing(Journal(folder)) as journal:
            journal.write(run)
        _prune(history)
    except (OSError, SetupError) as error:
        output.warn(f"cannot keep this run in {history}: {error}")


def _prune(history: Path) -> None:
    """Keep the latest runs, and the last that passed however old it is, since the next is held against it."""
    ours = [folder for folder in run_folders(history) if folder.match("run-????-*") and not folder.is_symlink()]
    if len(ours) > _KEPT_RUNS:
        last_passing = next(filter(_holds_a_pass, reversed(ours)), None)
        for old in ours[:-_KEPT_RUNS]:
            if old != last_passing:
                shutil.rmtree(old)


def _holds_a_pass(folder: Path) -> bool:
    try:
        return has_passed(read_run(folder))
    except InputError:
        return False

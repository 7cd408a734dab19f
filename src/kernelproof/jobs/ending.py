"""What every job ends with: its reports, its place in the history, and the webhook."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from kernelproof.config.event import Event, Trigger
from kernelproof.config.job import Job
from kernelproof.config.text import SWITCHES
from kernelproof.errors import InputError, SetupError
from kernelproof.jobs.folder import REPORTS
from kernelproof.report import reporting
from kernelproof.report.model import Report
from kernelproof.results.history import run_folders
from kernelproof.results.journal import Journal, Run, read_run
from kernelproof.results.sizes import has_passed
from kernelproof.scrub.fields import Secrets

SEND, STEP_SUMMARY = "KERNELPROOF_SEND", "GITHUB_STEP_SUMMARY"
_KEPT_RUNS = 14


def publish(
    run: Run,
    job: Job,
    *,
    out: Path,
    history: Path,
    event: Event,
    environment: Mapping[str, str],
    secrets: Secrets | None,
    warn: Callable[[str], None],
) -> Report:
    """Nothing that goes wrong here changes the outcome."""
    report = reporting.build_report(run, history=history if history.is_dir() else None, secrets=secrets)
    is_wanted = event.trigger is Trigger.NIGHTLY or SWITCHES.get(environment.get(SEND, "").lower(), False)
    if is_wanted and event.trigger is not Trigger.PULL_REQUEST:
        url = environment.get(job.report.webhook)
        if warning := reporting.send(report, url) if url else f"{job.report.webhook} is not set, so no report was sent":
            warn(warning)
    files = [(out / name, "w", form) for form, name in REPORTS.items()]
    files += [(Path(environment[STEP_SUMMARY]), "a", "markdown")] if environment.get(STEP_SUMMARY) else []
    for path, mode, form in files:
        try:
            with path.open(mode, encoding="utf-8") as file:
                file.write(reporting.render(report, form))
        except OSError as error:
            warn(f"cannot write {path}: {error.strerror}")
    return report


def keep(run: Run, history: Path, warn: Callable[[str], None]) -> None:
    try:
        history.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=f"run-{run.header.started[:19].replace(':', '')}-", dir=history))
        folder.chmod(history.stat().st_mode & 0o777)
        with contextlib.closing(Journal(folder)) as journal:
            journal.write(run)
        _prune(history)
    except (OSError, SetupError) as error:
        warn(f"cannot keep this run in {history}: {error}")


def _prune(history: Path) -> None:
    """Keep the latest runs, and the last that passed however old it is, since the next is held against it."""
    ours = [each for each in run_folders(history) if each.match("run-????-*") and not each.is_symlink()]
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

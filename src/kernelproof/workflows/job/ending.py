"""What every job ends with: its reports, its place in the history, and the webhook."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from kernelproof.ci.event import Event, Trigger
from kernelproof.config.job import Job
from kernelproof.config.text import SWITCHES
from kernelproof.errors import SetupError
from kernelproof.report.model import Report
from kernelproof.results.journal import Journal, Run, holds_run
from kernelproof.scrub.fields import Secrets
from kernelproof.workflows import reporting

SEND, STEP_SUMMARY = "KERNELPROOF_SEND", "GITHUB_STEP_SUMMARY"
REPORTS = {"html": "report.html", "json": "report.json", "junit": "junit.xml"}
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
        ours = sorted(each for each in history.glob("run-????-*") if not each.is_symlink() and holds_run(each))
        for old in ours[:-_KEPT_RUNS]:
            shutil.rmtree(old)
    except (OSError, SetupError) as error:
        warn(f"cannot keep this run in {history}: {error}")

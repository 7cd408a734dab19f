"""`kernelproof report`, and the report at the end of a job."""

from pathlib import Path

from kernelproof.errors import InputError, unknown
from kernelproof.report.exports import as_csv, as_json, as_junit
from kernelproof.report.markdown import as_markdown
from kernelproof.report.model import Report, describe
from kernelproof.report.pages import as_mail, as_page
from kernelproof.report.text import as_text
from kernelproof.report.webhook import post
from kernelproof.results.history import Past, read_history, remembered, start_time
from kernelproof.results.journal import HEADER_FILE, Run, read_run
from kernelproof.scrub.fields import Secrets

__all__ = ["FORMATS", "MOST_RUNS_SHOWN", "Report", "build_report", "compared", "render", "send"]

MOST_RUNS_SHOWN = 20  # In each test's history on the page.
FORMATS = {
    "text": as_text,
    "json": as_json,
    "markdown": as_markdown,
    "html": as_page,
    "junit": as_junit,
    "csv": as_csv,
    "mail": as_mail,
}


def build_report(run: Run, *, previous: Path | None, history: Path | None, secrets: Secrets | None = None) -> Report:
    """`run` is scrubbed already. An earlier run that cannot be read only warns, so a job never loses its report."""
    try:
        earlier, warnings = previous and remembered(read_run(previous), previous, secrets), []
    except InputError as error:
        earlier, warnings = None, [f"cannot compare with the previous run: {error}"]
    return compared(run, earlier, history, secrets=secrets, runs_shown=MOST_RUNS_SHOWN, warnings=warnings)


def compared(
    run: Run,
    previous: Past | None,
    history: Path | None,
    *,
    secrets: Secrets | None,
    runs_shown: int,
    warnings: list[str],
) -> Report:
    if previous and not previous.has_verdicts:
        previous, warnings = None, [*warnings, "the previous run has no test results to compare with"]
    runs: list[Past] = []
    if history:
        started = start_time(run.header.started, HEADER_FILE)
        latest, runs, damage = read_history(history, started, most=runs_shown, secrets=secrets)
        previous, warnings = previous or latest, warnings + damage
    return describe(run, previous, runs, list(map(secrets.text, warnings)) if secrets else warnings)


def render(report: Report, format: str) -> str:
    if format not in FORMATS:
        raise unknown("format", format, FORMATS)
    return FORMATS[format](report)


def send(report: Report, url: str) -> str | None:
    """A warning, or None if it was delivered."""
    return post(as_json(report), url)

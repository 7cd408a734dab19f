"""`kernelproof report`, and the report at the end of a job."""

import contextlib
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path

from kernelproof.config.event import read_event
from kernelproof.errors import unknown
from kernelproof.report.exports import as_csv, as_json, as_junit
from kernelproof.report.markdown import as_markdown
from kernelproof.report.model import Report, describe
from kernelproof.report.pages import as_mail, as_page
from kernelproof.report.text import as_text
from kernelproof.report.webhook import post
from kernelproof.results.history import Past, read_history, remembered, start_time
from kernelproof.results.journal import HEADER_FILE, Journal, Run, refuse_if_occupied, with_whole_plan
from kernelproof.results.outcome import HARMLESS, Result
from kernelproof.results.scrubbed import published
from kernelproof.results.sizes import PassingSizes, has_passed
from kernelproof.results.sources import read_sources
from kernelproof.results.steps import JobRecord
from kernelproof.scrub.fields import Secrets

__all__ = ["FORMATS", "Report", "build_report", "render", "report_on", "send"]

_MOST_RUNS_SHOWN = 14  # In each test's history on the page, and behind each failure's rate.
FORMATS = {
    "text": as_text,
    "json": as_json,
    "markdown": as_markdown,
    "html": as_page,
    "junit": as_junit,
    "csv": as_csv,
    "mail": as_mail,
}


def report_on(
    inputs: Sequence[str],
    *,
    previous: Sequence[str],
    history: Path | None,
    out: Path | None,
    secrets: Secrets | None,
    environment: Mapping[str, str],
    with_timeline: bool,
) -> Report:
    """Read the inputs of `kernelproof report`, and describe them."""
    refuse_if_occupied(out)
    warnings: list[str] = []
    run = read_sources(inputs, _origin(environment), warnings=warnings)
    if secrets is None and run.header.job and run.header.job.scrubbed:
        # An earlier run may not be scrubbed, and the report names its tests.
        secrets = Secrets(host=socket.gethostname())
    sizes = PassingSizes(secrets)
    if history:
        sizes.add_history(history, until=run.header.started)
    earlier = None
    if previous:
        previous_run = read_sources(previous, warnings=warnings)
        sizes.add(previous_run)
        earlier = remembered(previous_run, previous[0], secrets)
    if history or previous:
        lines = [*run.results, *run.unreached()]
        run = run.with_incidents(sizes.shortfalls(run.header.suites, lines, run.incidents))
        if has_passed(run) and not (run.header.job and run.header.job.steps):
            run = run.with_incidents(sizes.lost_suites(run.header.suites))
    if secrets:
        run = published(with_whole_plan(run), secrets)
    report = build_report(
        run,
        previous=earlier,
        history=history,
        secrets=secrets,
        runs_shown=_MOST_RUNS_SHOWN if with_timeline or any(map(_has_a_rate, run.results)) else 0,
        doubts=warnings,
    )
    if out:
        # With the names of the tests that were never reached, or the next run would not miss them.
        known, cut = (
            {(result.suite, result.id) for result in run.results},
            {incident.suite for incident in run.incidents},
        )
        added = [test for test in report.tests if test.suite in cut and (test.suite, test.id) not in known]
        with contextlib.closing(Journal(out)) as journal:
            journal.write(with_whole_plan(Run(run.header, run.plan, [*run.results, *added], run.incidents)))
    return report


def _has_a_rate(result: Result) -> bool:
    """Whether a report says how often this test failed before. If none has, it need not read the whole history."""
    return result.outcome not in HARMLESS


def _origin(environment: Mapping[str, str]) -> JobRecord | None:
    event = read_event({name: value for name, value in environment.items() if name != "GITHUB_EVENT_PATH"})
    if not (event.commit or event.branch or event.run_url):
        return None
    name = environment.get("GITHUB_WORKFLOW", "")
    return JobRecord(name=name, steps=[], commit=event.commit, branch=event.branch, run_url=event.run_url)


def build_report(
    run: Run,
    *,
    previous: Past | None = None,
    history: Path | None = None,
    secrets: Secrets | None = None,
    runs_shown: int = _MOST_RUNS_SHOWN,
    doubts: Sequence[str] = (),
) -> Report:
    """Compare a run, which is scrubbed already, with earlier ones.

    A history that cannot be read only warns, so that a job never loses its report.
    """
    warnings = list(doubts)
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
    """Post the report as JSON. The result is a warning, or None if it was delivered."""
    return post(as_json(report), url)

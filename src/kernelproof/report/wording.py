"""The sentences and lists that the formats for people share."""

import collections
import datetime
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from kernelproof.report.comparison import Change, Entry
from kernelproof.report.escaping import on_one_line
from kernelproof.report.model import JobOutcome, Report
from kernelproof.results.outcome import HARMLESS, OnBase, Outcome, Result
from kernelproof.results.phrases import counted

HEADLINES = {
    JobOutcome.PASSED: "Passed",
    JobOutcome.CANCELLED: "Cancelled",
    JobOutcome.TESTS_INCOMPLETE: "Tests incomplete",
    JobOutcome.TESTS_FAILED: "Tests failed",
    JobOutcome.SETUP_FAILED: "Set-up failed",
}
_MOST_VARIANTS = 10
_LISTS = {  # The title and the tone of each.
    "new": ("New failures", "bad"),
    "not-new": ("Not new: the base fails them too", "bad"),
    "intermittent": ("Intermittent on both builds", "bad"),
    "existing": ("Existing failures", "bad"),
    "failures": ("Failures", "bad"),
    "not-run": ("Not run", "bad"),
    "flaky": ("Flaky, and excused by a rule", "plain"),
    "fixed": ("Fixed", "good"),
    "skipped": ("No longer checked", "plain"),
    "removed": ("Removed", "plain"),
    "unknown": ("Failed before, not known now", "plain"),
}
_LISTS_BY_BASE = {
    OnBase.NEW: "new",
    OnBase.PROBABLY_NEW: "new",
    OnBase.NOT_NEW: "not-new",
    OnBase.INTERMITTENT_ON_BOTH: "intermittent",
}


@dataclass(frozen=True, slots=True)
class Listing:
    key: str
    title: str
    tone: str
    entries: list[Entry]


def listings(report: Report) -> list[Listing]:
    """Return the lists of tests that are not empty, with the most urgent first."""
    found: dict[str | None, list[Entry]] = collections.defaultdict(list)
    for entry in report.failures:
        found[list_of_failure(entry)].append(entry)
    for entry in report.changes:
        found[entry.change].append(entry)
    for test in report.flaky:
        shown = replace(test, reason=test.triage or test.reason, triage="")
        found["flaky"].append(Entry(test.suite, test.id, shown, None))
    return [Listing(key, title, tone, found[key]) for key, (title, tone) in _LISTS.items() if key in found]


def list_of_failure(entry: Entry) -> str:
    """Choose a failure's list. What a base build has shown counts for more than an earlier run."""
    if entry.result and entry.result.outcome is Outcome.NOT_RUN:
        return "not-run"
    if entry.result and entry.result.on_base:
        return _LISTS_BY_BASE[entry.result.on_base]
    return entry.change or "failures"


def notes(report: Report, test: Result | None) -> dict[str, str]:
    """Return what a reader needs beside a failure's reason, by its label. What is not known is left out."""
    if test is None:
        return {}
    found = {"triage": test.triage}
    if wrong := test.wrong_variants:
        more = f" and {len(wrong) - _MOST_VARIANTS:,} more" if len(wrong) > _MOST_VARIANTS else ""
        found["variants"] = (
            f"{len(wrong):,} of {len(test.variants or ()):,} wrong: {', '.join(wrong[:_MOST_VARIANTS])}{more}"
        )
    if test.outcome not in HARMLESS:
        failures, runs = report.failure_rate(test)
        if runs:
            found["history"] = f"failed in {failures} of {counted(runs, 'earlier run')}"
    found["rerun"] = test.rerun
    return {label: text for label, text in found.items() if text}


def is_a_verdict(test: Result) -> bool:
    """Return whether a result's detail is a kernel's verdict, which is laid out and ends with a rerun command."""
    return bool(test.symptom) and test.detail.startswith(f"{test.outcome.upper()} {test.id.partition(':')[0]}:")


def output(test: Result) -> str:
    """Return the detail to show beside `notes`, without a second rerun command.

    The command in `notes` is the one to keep, since it has the run's folder, variables and interpreter.
    """
    return test.detail.partition("\n  rerun   ")[0] if test.rerun and is_a_verdict(test) else test.detail


def totals(report: Report) -> collections.Counter[Outcome]:
    return sum(report.counts.values(), collections.Counter())


def tally(counts: Mapping[Outcome, int]) -> str:
    return ", ".join(f"{counts[outcome]:,} {outcome}" for outcome in Outcome if counts.get(outcome)) or "no tests"


def ran_on(settings: Mapping[str, str]) -> str:
    """Name a suite's backend and device, as in `torch on cuda:0 (sm_90)`."""
    device, target = settings.get("device"), settings.get("target")
    text = f"{settings.get('backend')} on {device}"
    return on_one_line(text if target in (None, device) else f"{text} ({target})", 300)


def subject(report: Report) -> str:
    outcomes = [(entry.result.outcome, entry.change) for entry in report.failures if entry.result]
    failing = [change for outcome, change in outcomes if outcome is not Outcome.NOT_RUN]
    changes = collections.Counter(entry.change for entry in report.changes)
    is_compared = report.baseline or any(entry.result and entry.result.on_base for entry in report.failures)
    new = f" ({sum(list_of_failure(entry) == 'new' for entry in report.failures):,} new)" if is_compared else ""
    parts = [f"{len(failing):,} failing{new}"] if failing else []
    if len(outcomes) > len(failing):
        parts.append(f"{len(outcomes) - len(failing):,} not run")
    if report.outcome is JobOutcome.PASSED:
        parts.append(tally(totals(report)))
    parts += [f"{changes[change]:,} {change}" for change in (Change.FIXED, Change.REMOVED) if changes[change]]
    where = f" in {report.failed_step}" if report.failed_step and not report.failures else ""
    title = f"[{report.job.name or 'kernelproof'}] {HEADLINES[report.outcome]}{where}"
    return on_one_line(f"{title}: {', '.join(parts)}" if parts else title, 300)


def when(time: datetime.datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M} UTC"


def duration(seconds: float) -> str:
    if seconds >= 60:
        return f"{seconds // 60:.0f} min {seconds % 60 // 1:.0f} s"
    return f"{seconds:.2f} s" if seconds < 1 else f"{seconds:.1f} s"


def compared_with(report: Report) -> str:
    if report.baseline is None:
        return "There is no previous run to compare with."
    return f"Compared with the run of {when(report.baseline.started)}."


def facts(report: Report) -> dict[str, str]:
    job = report.job
    named = {"failed step": report.failed_step, "target": report.header.target, "branch": job.branch}
    named["commit"] = f"{job.commit[:12]} with uncommitted changes" if job.uncommitted else job.commit[:12]
    named |= {"base": ", ".join(base[:12] for base in job.bases), "started": when(report.started)}
    return {name: on_one_line(value, 200) for name, value in named.items() if value}


def all_warnings(report: Report) -> list[str]:
    return list(dict.fromkeys([*report.job.warnings, *report.warnings]))


def excerpt(output: str, most_lines: int) -> str:
    lines = output.strip("\n").split("\n")
    if len(lines) > most_lines:
        lines = [*lines[: most_lines // 2], "[...]", *lines[-most_lines // 2 :]]
    return "\n".join(line[:300] for line in lines)

"""The report for programs: JSON, JUnit XML and CSV."""

import csv
import html
import io
from collections.abc import Iterator

import msgspec

from kernelproof.report import wording
from kernelproof.report.comparison import Change, Entry
from kernelproof.report.escaping import in_a_cell, in_a_log, json_line, markup_in_a_log, on_one_line, printable
from kernelproof.report.model import JobOutcome, Report
from kernelproof.report.pages import as_mail
from kernelproof.report.text import as_text
from kernelproof.results.outcome import Outcome, Result
from kernelproof.results.steps import STEP, Conclusion

_ERRORS = (Outcome.CRASHED, Outcome.TIMEOUT, Outcome.NOT_RUN)
_INCIDENT = "(outside tests)"


def as_json(report: Report) -> str:
    job, baseline = report.job, report.baseline
    fields = {
        "subject": wording.subject(report),
        "ok": report.outcome is JobOutcome.PASSED,
        "outcome": report.outcome,
        "failed_step": report.failed_step,
        "run_url": job.run_url,
        "commit": job.commit,
        "bases": job.bases,
        "branch": job.branch,
        "started": report.started.isoformat(),
        "previous": baseline
        and {"started": baseline.started.isoformat(), "commit": baseline.commit, "run_url": baseline.run_url},
        "steps": [{"name": step.name, "conclusion": step.conclusion, "reason": step.reason} for step in report.steps],
        "counts": {suite: {each: counts[each] for each in Outcome} for suite, counts in report.counts.items()},
        "backends": report.backends,
        "flaky": [{"suite": test.suite, "test": test.id, "triage": test.triage} for test in report.flaky],
        "incidents": [{"suite": each.suite, "reason": each.reason} for each in report.incidents],
        "warnings": wording.all_warnings(report),
        "tests": [
            *(_test(entry, _failing(entry)) for entry in report.failures),
            *(_test(each, "fixed" if each.change is Change.FIXED else "skipped_or_removed") for each in report.changes),
        ],
        "text": as_text(report),
        "html": as_mail(report),
    }
    return json_line(fields) + "\n"


def _failing(entry: Entry) -> str:
    outcome = entry.result and entry.result.outcome
    return str(outcome) if outcome in (Outcome.TIMEOUT, Outcome.CRASHED) else "failing"


def _test(entry: Entry, status: str) -> dict[str, object]:
    return {
        "suite": entry.suite,
        "test": entry.id,
        "status": status,
        "new": entry.change and entry.change is Change.NEW,
        "change": entry.change,
        "outcome": entry.result and entry.result.outcome,
        "reason": entry.reason,
        "triage": entry.triage,
        "on_base": entry.result and entry.result.on_base,
        "last_passed": entry.last_passed or None,
    }


def _beside_tests(report: Report) -> Iterator[Result]:
    """What else fails the run, so that a reader who sees only rows never sees it green."""
    explained = {entry.suite for entry in report.failures} | {incident.suite for incident in report.incidents}
    for step in report.steps:
        if step.conclusion is not Conclusion.SUCCESS and explained.isdisjoint(step.suites):
            outcome = Outcome.FAILED if step.conclusion is Conclusion.FAILURE else Outcome.NOT_RUN
            explained |= {step.name}
            yield Result(step.name, STEP, outcome, step.reason or step.conclusion, step.detail)
    yield from (Result(each.suite, _INCIDENT, Outcome.FAILED, each.reason, each.detail) for each in report.incidents)
    if report.outcome is not JobOutcome.PASSED and not explained:
        yield Result(report.job.name or "kernelproof", STEP, Outcome.NOT_RUN, wording.HEADLINES[report.outcome])


def as_csv(report: Report) -> str:
    changes = {(entry.suite, entry.id): entry.change or "" for entry in (*report.failures, *report.changes)}
    present = {(test.suite, test.id) for test in report.tests} if report.changes else set()
    writer = csv.writer(out := io.StringIO(), lineterminator="\n")
    of_cases = ("backend", "device") if report.backends else ()
    writer.writerow(["suite", "test", "outcome", "change", "reason", "symptom", "duration_s", "triage", *of_cases])

    def ran_on(suite: str) -> list[str]:
        return [_cell(report.backends.get(suite, {}).get(key, "")) for key in of_cases]

    for test in (*report.tests, *_beside_tests(report)):
        change = changes.get((test.suite, test.id), "")
        texts = (_cell(test.reason), _cell(test.symptom))
        names = (_cell(test.suite), _cell(test.id))
        writer.writerow(
            [*names, test.outcome, change, *texts, test.duration_s, _cell(test.triage), *ran_on(test.suite)]
        )
    for entry in report.changes:
        if (entry.suite, entry.id) not in present:
            outcome = entry.result and entry.result.outcome
            names = (_cell(entry.suite), _cell(entry.id))
            writer.writerow([*names, outcome, entry.change, _cell(entry.reason), "", "", "", *ran_on(entry.suite)])
    return out.getvalue()


def _cell(text: str) -> str:
    return text and in_a_cell(in_a_log(on_one_line(text)))


class _Suite(msgspec.Struct):
    cases: list[str] = []
    tags: dict[str, int] = {}


def as_junit(report: Report) -> str:
    suites: dict[str, _Suite] = {}
    for test in (*report.tests, *_beside_tests(report)):
        if (suite := suites.get(test.suite)) is None:
            suite = suites[test.suite] = _Suite()
        time = "" if test.duration_s is None else f' time="{test.duration_s:.3f}"'
        case = f'    <testcase classname="{_attribute(test.suite)}" name="{_attribute(test.id)}"{time}'
        if tag := _tag(test, report):
            suite.tags[tag] = suite.tags.get(tag, 0) + 1
            said = f'<{tag} type="{test.outcome}" message="{_attribute(test.reason or test.outcome)}">'
            body = f"triage: {test.triage}\n{test.detail}" if test.triage else test.detail
            suite.cases.append(f"{case}>{said}{html.escape(printable(body), quote=False)}</{tag}></testcase>")
        else:
            suite.cases.append(f"{case}/>")
    lines = ['<?xml version="1.0" encoding="UTF-8"?>', f'<testsuites name="{_attribute(report.job.name)}">']
    for name, suite in suites.items():
        failures, errors, skipped = (suite.tags.get(tag, 0) for tag in ("failure", "error", "skipped"))
        counts = f'tests="{len(suite.cases)}" failures="{failures}" errors="{errors}" skipped="{skipped}"'
        lines.append(f'  <testsuite name="{_attribute(name)}" {counts}>')
        if settings := report.backends.get(name):
            properties = (f'<property name="{key}" value="{_attribute(value)}"/>' for key, value in settings.items())
            lines.append(f"    <properties>{''.join(properties)}</properties>")
        lines += [*suite.cases, "  </testsuite>"]
    return markup_in_a_log("\n".join([*lines, "</testsuites>\n"]))


def _tag(test: Result, report: Report) -> str:
    if test.is_good(report.header.allowed):
        return "" if test.outcome is Outcome.PASSED else "skipped"
    return "error" if test.outcome in _ERRORS or test.id in (STEP, _INCIDENT) else "failure"


def _attribute(text: str) -> str:
    return html.escape(printable(text)).replace("\n", "&#10;").replace("\t", "&#9;")

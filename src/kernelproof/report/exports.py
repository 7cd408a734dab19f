"""The report for programs: JSON, JUnit XML and CSV."""

import csv
import io
from collections.abc import Iterator
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from kernelproof.report import wording
from kernelproof.report.comparison import Change, Entry
from kernelproof.report.escaping import in_a_cell, in_a_log, json_line, markup_in_a_log, on_one_line, printable
from kernelproof.report.model import JobOutcome, Report
from kernelproof.report.pages import as_mail
from kernelproof.report.text import as_text
from kernelproof.results.outcome import HARMLESS, Outcome, Result
from kernelproof.results.steps import STEP, Conclusion

_ERRORS = (Outcome.CRASHED, Outcome.TIMEOUT, Outcome.NOT_RUN)
_COLUMNS = ("suite", "test", "outcome", "change", "reason", "symptom", "duration_s", "triage")
_COLUMNS_OF_FAILURES = ("rerun", "wrong_variants", "earlier_failures", "earlier_runs")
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
        "counts": {suite: {outcome: counts[outcome] for outcome in Outcome} for suite, counts in report.counts.items()},
        "backends": report.backends,
        "flaky": [{"suite": test.suite, "test": test.id, "triage": test.triage} for test in report.flaky],
        "incidents": [{"suite": incident.suite, "reason": incident.reason} for incident in report.incidents],
        "warnings": wording.all_warnings(report),
        "tests": [
            *(_test(report, entry, _failing(entry)) for entry in report.failures),
            *(
                _test(report, entry, "fixed" if entry.change is Change.FIXED else "skipped_or_removed")
                for entry in report.changes
            ),
        ],
        "slowest": [{"suite": test.suite, "test": test.id, "duration_s": test.duration_s} for test in report.slowest],
        "text": as_text(report),
        "html": as_mail(report),
    }
    return json_line(fields) + "\n"


def _failing(entry: Entry) -> str:
    outcome = entry.result and entry.result.outcome
    return str(outcome) if outcome in (Outcome.TIMEOUT, Outcome.CRASHED) else "failing"


def _test(report: Report, entry: Entry, status: str) -> dict[str, object]:
    test = entry.result or Result(entry.suite, entry.id, Outcome.NOT_RUN)
    failures, runs = report.failure_rate(test)
    return {
        "suite": entry.suite,
        "test": entry.id,
        "status": status,
        "rerun": test.rerun,
        "culprits": test.culprits or [],
        "wrong_variants": test.wrong_variants,
        "earlier_failures": failures,
        "earlier_runs": runs,
        "new": entry.change and entry.change is Change.NEW,
        "change": entry.change,
        "outcome": entry.result and entry.result.outcome,
        "reason": entry.reason,
        "triage": entry.triage,
        "on_base": entry.result and entry.result.on_base,
        "last_passed": entry.last_passed or None,
    }


def _beside_tests(report: Report) -> Iterator[Result]:
    """Yield a row for all else that fails the run, so that a reader who sees only rows never sees it green."""
    explained = {entry.suite for entry in report.failures} | {incident.suite for incident in report.incidents}
    for step in report.steps:
        if step.conclusion is not Conclusion.SUCCESS and explained.isdisjoint(step.suites):
            outcome = Outcome.FAILED if step.conclusion is Conclusion.FAILURE else Outcome.NOT_RUN
            explained |= {step.name}
            yield Result(step.name, STEP, outcome, step.reason or step.conclusion, step.detail)
    yield from (
        Result(incident.suite, _INCIDENT, Outcome.FAILED, incident.reason, incident.detail)
        for incident in report.incidents
    )
    if report.outcome is not JobOutcome.PASSED and not explained:
        yield Result(report.job.name or "kernelproof", STEP, Outcome.NOT_RUN, wording.HEADLINES[report.outcome])


def as_csv(report: Report) -> str:
    changes = {(entry.suite, entry.id): entry.change for entry in (*report.failures, *report.changes)}
    of_cases = ("backend", "device") if report.backends else ()
    writer = csv.writer(out := io.StringIO(), lineterminator="\n")
    writer.writerow([*_COLUMNS, *_COLUMNS_OF_FAILURES, *of_cases])

    def write(suite: str, name: str, test: Result | None) -> None:
        row: list[object] = [_cell(suite), _cell(name), test and test.outcome, changes.get((suite, name))]
        if test:
            row += [_cell(test.reason), _cell(test.symptom), test.duration_s, _cell(test.triage)]
        if test and test.outcome not in HARMLESS:
            row += [_cell(test.rerun), _cell(" ".join(test.wrong_variants)), *report.failure_rate(test)]
        row += [""] * (len(_COLUMNS) + len(_COLUMNS_OF_FAILURES) - len(row))
        writer.writerow([*row, *(_cell(report.backends.get(suite, {}).get(key, "")) for key in of_cases)])

    for test in (*report.tests, *_beside_tests(report)):
        write(test.suite, test.id, test)
    present = {(test.suite, test.id) for test in report.tests} if report.changes else set()
    for entry in report.changes:
        if (entry.suite, entry.id) not in present:
            write(entry.suite, entry.id, entry.result)
    return out.getvalue()


def _cell(text: str) -> str:
    return text and in_a_cell(in_a_log(on_one_line(text)))


def as_junit(report: Report) -> str:
    by_suite: dict[str, list[Result]] = {}
    for test in (*report.tests, *_beside_tests(report)):
        by_suite.setdefault(test.suite, []).append(test)
    root = Element("testsuites", name=printable(report.job.name))
    for name, tests in by_suite.items():
        suite = SubElement(root, "testsuite", name=printable(name), tests=str(len(tests)))
        if settings := report.backends.get(name):
            properties = SubElement(suite, "properties")
            for key, value in settings.items():
                SubElement(properties, "property", name=key, value=printable(value))
        suite.extend([_junit_case(report, test) for test in tests])
        for attribute, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
            suite.set(attribute, str(len(list(suite.iter(tag)))))
    ElementTree.indent(root)
    return markup_in_a_log(f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, "unicode")}\n')


def _junit_case(report: Report, test: Result) -> Element:
    case = Element("testcase", classname=printable(test.suite), name=printable(test.id))
    if test.duration_s is not None:
        case.set("time", f"{test.duration_s:.3f}")
    if test.outcome is Outcome.PASSED:
        return case
    if test.is_good(report.header.allowed):
        tag = "skipped"
    elif test.outcome in _ERRORS or test.id in (STEP, _INCIDENT):
        tag = "error"
    else:
        tag = "failure"
    notes = [f"{label}: {text}\n" for label, text in wording.notes(report, test).items()]
    ending = SubElement(case, tag, type=str(test.outcome), message=printable(test.reason or str(test.outcome)))
    ending.text = printable("".join(notes) + wording.output(test))
    return case

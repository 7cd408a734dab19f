"""What the page's script shows, in columns, which keep 70,000 tests small."""

import collections
import itertools
import re
from collections.abc import Sequence

from kernelproof.report import wording
from kernelproof.report.comparison import Entry
from kernelproof.report.escaping import on_one_line, printable
from kernelproof.report.model import Report
from kernelproof.results.history import Past
from kernelproof.results.outcome import Outcome, Result

_MOST_OUTPUT = 8 << 20  # Characters, for all tests together.
_LEFT_OUT = "[The page has no room for this output. results.jsonl has it.]"
_LETTERS: dict[Outcome | None, str] = {None: "-", **{outcome: chr(97 + at) for at, outcome in enumerate(Outcome)}}
_PARTICULARS = re.compile(r"(?<![\w.])(?:0x[\da-f]+|-?\d[\d,.]*(?:e[-+]?\d+)?)")


def page_data(report: Report) -> dict[str, object]:
    """Return the columns, in which each test is a row. The failures come first, then the other changes."""
    entries = [*report.failures, *report.changes]
    noted = {(entry.suite, entry.id) for entry in entries}
    others = [test for test in report.tests if (test.suite, test.id) not in noted]
    results = [*(entry.result for entry in entries), *others]
    keys = [*((entry.suite, entry.id) for entry in entries), *((test.suite, test.id) for test in others)]
    suites: dict[str, int] = collections.defaultdict(itertools.count().__next__)
    reasons: dict[str, int] = collections.defaultdict(itertools.count().__next__)
    groups = _groups(report.failures)
    return {
        "ids": [on_one_line(test) for _, test in keys],
        "suite": [suites[suite] for suite, _ in keys],
        "suites": list(map(on_one_line, suites)),
        "reason": [reasons[result.reason if result else ""] for result in results],
        "reasons": list(map(on_one_line, reasons)),
        "outcome": "".join(_LETTERS[result.outcome if result else None] for result in results),
        "outcomes": {letter: outcome for outcome, letter in _LETTERS.items()},
        "change": [(entry.result and entry.result.on_base) or entry.change for entry in entries],
        "list": [wording.list_of_failure(entry) for entry in report.failures],
        "seconds": [result and result.duration_s and round(result.duration_s, 3) for result in results],
        "failures": len(report.failures),
        "groups": [{"title": title, "rows": rows} for title, rows in groups],
        "more": _more(report, results, [rows[0] for _, rows in groups]),
        "runs": [_run(past, keys) for past in report.earlier_runs],
    }


def _groups(failures: Sequence[Entry]) -> list[tuple[str, list[int]]]:
    """Group the failures that differ only in their numbers. Groups with new failures come first."""
    found: dict[tuple[Outcome, str], list[int]] = {}
    general: dict[str, str] = {}
    for row, entry in enumerate(failures):
        assert entry.result
        if entry.reason not in general:
            general[entry.reason] = _PARTICULARS.sub("N", entry.reason)
        found.setdefault((entry.result.outcome, entry.result.symptom or general[entry.reason]), []).append(row)

    def urgency(group: tuple[tuple[Outcome, str], list[int]]) -> tuple[bool, bool, int]:
        (outcome, _), rows = group
        return (
            outcome is Outcome.NOT_RUN,
            all(wording.list_of_failure(failures[row]) != "new" for row in rows),
            -len(rows),
        )

    groups = []
    for (_, title), rows in sorted(found.items(), key=urgency):
        first = failures[rows[0]]
        alike = first.result and not first.result.symptom and all(failures[r].reason == first.reason for r in rows)
        groups.append((on_one_line(first.reason if alike else title) or "no reason given", rows))
    return groups


def _more(report: Report, results: Sequence[Result | None], first: list[int]) -> dict[int, dict[str, object]]:
    """Collect, by row, what only few tests have. The rows in `first` are the last to lose their output."""
    found, room = {}, _MOST_OUTPUT
    for row in dict.fromkeys([*first, *range(len(results))]):
        test = results[row]
        if not (test and (test.detail or test.picture or test.triage or test.rule or test.source or test.rerun)):
            continue
        texts = {"from": test.source, "rule": test.rule, **wording.notes(report, test)}
        texts.pop("history", None)  # The script words it, for every test.
        more: dict[str, object] = {name: printable(text) for name, text in texts.items() if text}
        if test.detail:
            room -= len(test.detail)
            more["detail"] = printable(wording.output(test)) if room >= 0 else _LEFT_OUT
        if picture := test.picture:
            more["picture"] = {"rows": picture.rows, "down": picture.down, "across": picture.across}
        found[row] = more
    return found


def _run(past: Past, keys: list[tuple[str, str]]) -> dict[str, str]:
    """Describe an earlier run, with a letter for each row. A capital is an outcome that failed that run."""
    nothing: dict[str, Outcome] = {}
    letters = [_LETTERS[past.outcomes.get(suite, nothing).get(test)] for suite, test in keys]
    if past.failed:
        letters = [letter.upper() if key in past.failed else letter for letter, key in zip(letters, keys, strict=True)]
    return {"name": on_one_line(f"{wording.when(past.started)} {past.commit[:8]}".strip()), "outcome": "".join(letters)}

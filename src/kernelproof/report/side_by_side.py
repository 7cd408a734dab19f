"""The kernel cases of a run as one table, with a column for each backend."""

import csv
from pathlib import Path

from rich import box
from rich.table import Table
from rich.text import Text

from kernelproof.errors import SetupError
from kernelproof.report.escaping import in_a_cell
from kernelproof.results.journal import Run
from kernelproof.results.outcome import ALLOWABLE, Outcome, Result

_MOST_ROWS = 40
_NOT_APPLICABLE = "N.A."
Rows = dict[str, dict[str, Result]]  # By id, then by backend.


def _rows(run: Run) -> tuple[list[str], Rows]:
    backends = [suite.name for suite in run.header.suites if suite.settings.get("kind") == "cases"]
    rows: Rows = {test: {} for backend in backends for test in run.plan[backend]}
    for result in run.results:
        if result.suite in backends:
            rows[result.id][result.suite] = result
    return backends, rows


def _word(result: Result | None) -> str:
    return _NOT_APPLICABLE if result is None or result.outcome in (*ALLOWABLE, Outcome.SKIPPED) else result.outcome


def table(run: Run) -> Table | None:
    """Return the table, or None if there is nothing to compare. Of many cases, it shows first those that fail."""
    backends, rows = _rows(run)
    if len(backends) < 2 and not any(result.kernel_us for result in run.results):
        return None
    allowed, shown = run.header.allowed, list(rows)
    if len(rows) > _MOST_ROWS:
        shown.sort(
            key=lambda test: (
                all(result.is_good(allowed) for result in rows[test].values()),
                len({_word(rows[test].get(backend)) for backend in backends}) == 1,
            )
        )
    found = Table("case", box=box.SIMPLE, pad_edge=False, caption_justify="left")
    for backend in backends:
        found.add_column(Text(backend))
    for test in shown[:_MOST_ROWS]:
        cells = []
        for result in map(rows[test].get, backends):
            time = f" {result.kernel_us:,.1f} us" if result and result.kernel_us else ""
            cells.append(Text(_word(result) + time, "red" if result and not result.is_good(allowed) else ""))
        found.add_row(Text(test), *cells)
    if len(rows) > _MOST_ROWS:
        found.caption = f" {_MOST_ROWS} of {len(rows):,} cases; --csv FILE has them all."
    return found


def write_csv(run: Run, path: Path) -> None:
    backends, rows = _rows(run)
    lines = [["id", "source", *(f"{name}{column}" for name in backends for column in ("", " reason", " us"))]]
    for test, results in rows.items():
        line = [test, next((result.source for result in results.values()), "")]
        for result in map(results.get, backends):
            reason = result.reason if result else "it is not among this backend's cases"
            line += [_word(result), reason, str(result.kernel_us) if result and result.kernel_us else ""]
        lines.append(line)
    try:
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(map(in_a_cell, line) for line in lines)
    except OSError as error:
        raise SetupError(f"--csv {path}: {error.strerror}; give another file") from error

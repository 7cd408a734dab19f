"""A run as it goes: findings and the summary on stdout, a progress bar on stderr if that is a terminal."""

import collections
import itertools
import sys
import time
from collections.abc import Iterable
from types import TracebackType
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, track
from rich.table import Table
from rich.text import Text

from kernelproof.errors import ExitCode
from kernelproof.report import side_by_side
from kernelproof.report.escaping import in_a_log, json_line
from kernelproof.report.findings import describe_groups
from kernelproof.report.wording import is_a_verdict, tally
from kernelproof.results.journal import Run
from kernelproof.results.outcome import Incident, Outcome, Result, idle_suites
from kernelproof.results.phrases import ESTIMATED, NEXT_NOTE, clipped

T = TypeVar("T")
Remarks = collections.Counter[tuple[Outcome, str]]
_ANY_WIDTH = 1000
_MOST_ESTIMATES = 3
_MOST_SHOWN, _MOST_LINES, _MOST_REMARKS = 200, 40, 20
_REFRESH_S = 0.1


def plain_console(*, stderr: bool = False) -> Console:
    """Return a console that neither wraps lines nor reads markup, since they hold commands and users' text."""
    return Console(stderr=stderr, soft_wrap=True, markup=False, highlight=False, emoji=False)


def with_progress(items: Iterable[T]) -> Iterable[T]:
    errors = plain_console(stderr=True)
    return track(items, "", console=errors, transient=True) if errors.is_terminal else items


def print_tables(tables: Iterable[Table], *, stderr: bool = False) -> None:
    """Print tables at their full width, however narrow the terminal."""
    console = Console(width=_ANY_WIDTH, stderr=stderr)
    for table in tables:
        console.print(table)


class LiveReport:
    """Prints a run's findings as they come, and then its summary.

    It starts with what the run already holds, as a resumed or merged one does. With `as_json`, what is for people
    goes to stderr, and stdout gets the journal's lines at the end.
    """

    def __init__(self, run: Run, *, as_json: bool = False) -> None:
        self._run, self._as_json = run, as_json
        self._counts: collections.Counter[Outcome] = collections.Counter()
        self._remarks: Remarks = collections.Counter()  # Why tests did not pass.
        self._notes: Remarks = collections.Counter()  # What passing tests say.
        self._symptoms: set[tuple[str, str]] = set()
        self._shown = 0
        self._out = plain_console(stderr=as_json)
        errors = plain_console(stderr=True)
        columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}"))
        # Refreshed by hand: a thread would make it unsafe to start workers.
        self._bar = Progress(
            *columns,
            console=errors,
            auto_refresh=False,
            transient=True,
            disable=not errors.is_terminal,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("", total=sum(map(len, run.plan.values())))
        self._refreshed = 0.0

    def __enter__(self) -> "LiveReport":
        self._bar.start()
        for result in self._run.results:
            self.add(result)
        for incident in self._run.incidents:
            self.add_incident(incident)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._bar.live.stop()

    def add(self, result: Result) -> None:
        self._counts[result.outcome] += 1
        if result.outcome is Outcome.PASSED:
            if result.reason:
                self._notes.update((result.outcome, clipped(note, 200)) for note in NEXT_NOTE.split(result.reason))
            return
        remark = (result.outcome, clipped(result.reason, 200))
        if result.is_good(self._run.header.allowed):
            self._remarks[remark] += bool(result.reason) and result.outcome is not Outcome.FLAKY
            return
        # Thousands of tests under one failed set-up, or that lack one feature, read as one finding.
        folds = result.outcome in (Outcome.NOT_RUN, Outcome.UNSUPPORTED)
        if not (folds and self._remarks[remark]) and (result.suite, result.symptom) not in self._symptoms:
            self._show(result)
        self._symptoms |= {(result.suite, result.symptom)} if result.symptom else set()
        self._remarks[remark] += folds

    def add_incident(self, incident: Incident) -> None:
        self._print("ERROR", f"{incident.suite}: {incident.reason}", _excerpt(incident.detail))

    def add_backends(self) -> None:
        """Say what each suite of kernel cases ran on, which a live run says as it starts."""
        from kernelproof.report.wording import ran_on  # A live run should not wait for the report's modules.

        for suite in self._run.header.suites:
            if suite.backend_settings:
                self._out.print(in_a_log(f"checked {ran_on(suite.backend_settings)}"), style="dim")

    def add_triage(self, triaged: Iterable[Result]) -> None:
        for result in itertools.islice(triaged, _MOST_SHOWN):
            lines = [f"  {'rerun':8}{result.rerun}"] if result.culprits and result.rerun else []
            self._print("TRIAGE", f"{result.id}: {result.triage}", lines)

    def refresh(self) -> None:
        if (now := time.monotonic()) > self._refreshed + _REFRESH_S:
            self._refreshed = now
            self._bar.update(self._task, completed=self._counts.total(), description=tally(self._counts), refresh=True)

    def finish(self, code: ExitCode, duration_s: float | None = None) -> None:
        self._bar.live.stop()
        if self._shown > _MOST_SHOWN:
            self._out.print(
                f"{self._shown - _MOST_SHOWN:,} more findings are not shown; "
                "results.jsonl in the --out folder has them all"
            )
        if compared := side_by_side.table(self._run):
            print_tables([compared], stderr=self._as_json)
        failures = (result for result in self._run.results if not result.is_good(self._run.header.allowed))
        for line in describe_groups(failures, name_suite=len(self._run.plan) > 1):
            self._out.print(in_a_log(line))
        self._print_remarks(_with_one_estimate(self._notes), "notes")
        self._print_remarks(+self._remarks, "reasons")
        for line in _flaky_rates(self._run.results):
            self._out.print(in_a_log(line), style="yellow")
        line = tally(collections.Counter(result.outcome for result in self._run.results))
        if errors := len(self._run.incidents):
            line += f", {errors:,} {'errors' if errors > 1 else 'error'} outside tests"
        timing = "" if duration_s is None else f" in {duration_s:.1f} s"
        self._out.print(line + timing, style="bold green" if code is ExitCode.GOOD else "bold red")
        if code is ExitCode.NOTHING_RUN:
            idle = ", ".join(idle_suites(self._run.results)) or "this shard"
            plain_console(stderr=True).print(f"nothing was checked in {idle}, which is not a pass")
        if self._as_json:
            sys.stdout.writelines(f"{json_line(each)}\n" for each in (*self._run.results, *self._run.incidents))

    def _print_remarks(self, remarks: Remarks, kind: str) -> None:
        for (outcome, text), count in remarks.most_common(_MOST_REMARKS):
            self._out.print(in_a_log(f"{outcome} {count:,}: {text}"), style="dim")
        if len(remarks) > _MOST_REMARKS:
            self._out.print(f"and {len(remarks) - _MOST_REMARKS:,} more such {kind}", style="dim")

    def _show(self, result: Result) -> None:
        self._shown += 1
        if self._shown > _MOST_SHOWN:
            return
        title = result.id + (f" [{result.suite}]" if len(self._run.plan) > 1 else "")
        notes = {"from": result.source, "rule": result.rule, "triage": result.triage}
        if is_a_verdict(result):
            lines = result.detail.splitlines()[1:_MOST_LINES]
        else:
            lines = [f"  {result.reason}"] if result.reason else []
            lines += _excerpt(result.detail)
            notes["rerun"] = result.rerun
        lines += [f"  {label:8}{text}" for label, text in notes.items() if text]
        self._print(result.outcome.upper(), title, lines)

    def _print(self, label: str, title: str, lines: list[str]) -> None:
        self._bar.live.stop()
        self._out.print(
            Text.assemble((label, "bold red"), f" {in_a_log(title)}"),
            *(Text(in_a_log(line)) for line in lines),
            sep="\n",
        )
        self._bar.start()


def _with_one_estimate(remarks: Remarks) -> Remarks:
    """Fold many estimated bounds into one note, since each has figures of its own and would crowd out the others."""
    estimates = {remark: count for remark, count in remarks.items() if remark[1].startswith(ESTIMATED)}
    if len(estimates) <= _MOST_ESTIMATES:
        return remarks
    folded = (
        Outcome.PASSED,
        f"{ESTIMATED}; results.jsonl in the --out folder says how small an error each check would catch",
    )
    return remarks - collections.Counter(estimates) + collections.Counter({folded: sum(estimates.values())})


def _flaky_rates(results: Iterable[Result]) -> Iterable[str]:
    by_rule = collections.defaultdict(list)
    for result in results:
        if result.expected is Outcome.FLAKY and result.outcome in (Outcome.PASSED, Outcome.FLAKY):
            by_rule[result.rule].append(result)
    for rule, tests in by_rule.items():
        flaky = [test.id for test in tests if test.outcome is Outcome.FLAKY]
        share = len(flaky) / len(tests)
        yield f"known flaky ({rule}): {len(flaky):,} of {len(tests):,} tests failed at first ({share:.0%})"
        yield from (f"  {test}" for test in flaky[:_MOST_SHOWN])


def _excerpt(output: str) -> list[str]:
    lines = output.splitlines()
    if len(lines) > _MOST_LINES:
        lines = [*lines[: _MOST_LINES // 2], "[...]", *lines[-_MOST_LINES // 2 :]]
    return [f"  | {clipped(line, 500)}".rstrip() for line in lines]

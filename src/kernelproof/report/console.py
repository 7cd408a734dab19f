"""A run as it goes: findings and the summary on stdout, a progress bar on stderr if that is a terminal."""

import collections
from collections.abc import Iterable, Mapping
from types import TracebackType
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, track
from rich.table import Table
from rich.text import Text

from kernelproof.results.outcome import HARMLESS, Outcome, Result

T = TypeVar("T")
_ANY_WIDTH = 1000


def plain_console(*, stderr: bool = False) -> Console:
    """It neither wraps lines nor reads markup in them, since they hold commands and users' text."""
    return Console(stderr=stderr, soft_wrap=True, markup=False, highlight=False, emoji=False)


def with_progress(items: Iterable[T]) -> Iterable[T]:
    errors = plain_console(stderr=True)
    return track(items, "", console=errors, transient=True) if errors.is_terminal else items


def print_tables(tables: Iterable[Table]) -> None:
    """At their full width, however narrow the terminal."""
    console = Console(width=_ANY_WIDTH)
    for table in tables:
        console.print(table)


def summary(counts: Mapping[Outcome, int]) -> str:
    return ", ".join(f"{counts[outcome]:,} {outcome}" for outcome in Outcome if counts.get(outcome)) or "no tests"


class LiveReport:
    def __init__(self, total: int, *, name_suites: bool) -> None:
        self.counts: collections.Counter[Outcome] = collections.Counter()
        self._remarks: collections.Counter[tuple[Outcome, str]] = collections.Counter()
        self._name_suites = name_suites
        self._out = plain_console()
        errors = plain_console(stderr=True)
        columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}"))
        self._bar = Progress(
            *columns, console=errors, transient=True, disable=not errors.is_terminal, redirect_stdout=False
        )
        self._task = self._bar.add_task("", total=total)

    def __enter__(self) -> "LiveReport":
        self._bar.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._bar.live.stop()

    def add(self, result: Result) -> None:
        self.counts[result.outcome] += 1
        if result.outcome not in HARMLESS:
            self._show(result)
        elif result.reason:
            self._remarks[result.outcome, result.reason] += 1
        self._bar.update(self._task, advance=1, description=summary(self.counts))

    def finish(self, duration_s: float, *, good: bool) -> None:
        for (outcome, reason), count in self._remarks.most_common():
            self._out.print(f"{outcome} {count:,}: {reason}", style="dim")
        self._out.print(f"{summary(self.counts)} in {duration_s:.1f} s", style="bold green" if good else "bold red")

    def _show(self, result: Result) -> None:
        heading = Text.assemble((result.outcome.upper(), "bold red"), f" {result.id}")
        if self._name_suites:
            heading.append(f" [{result.suite}]")
        lines = result.detail.splitlines()[1:] or [f"  {result.reason}"]
        self._bar.live.stop()
        self._out.print(heading, *lines, *[f"  {'from':8}{result.source}"] * bool(result.source), sep="\n")
        self._bar.start()

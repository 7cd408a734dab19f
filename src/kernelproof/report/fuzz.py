"""What `kernelproof fuzz` prints: each finding as it is first seen, the progress, and all findings at the end."""

import collections
import re
import sys
from collections.abc import Collection, Sequence

from rich.text import Text

from kernelproof.errors import ExitCode
from kernelproof.plan.search.search import Seen
from kernelproof.report.console import plain_console
from kernelproof.report.escaping import in_a_log, json_line
from kernelproof.report.shrunk import shrunk_lines
from kernelproof.report.status_line import StatusLine
from kernelproof.report.wording import tally
from kernelproof.results.findings import Finding
from kernelproof.results.journal import Run
from kernelproof.results.outcome import UNCHECKED, Incident, Outcome, Result, idle_suites
from kernelproof.results.phrases import clipped, counted

_MOST_REASONS, _MOST_LINES = 5, 40
_NUMBERS = re.compile(r"\d[\d,.]*")


class FuzzReport:
    """Shows a search's progress and findings. With `as_json` those go to stderr, and the journal's lines to stdout."""

    def __init__(self, *, as_json: bool) -> None:
        self._as_json, self._out = as_json, plain_console(stderr=as_json)
        self.status = StatusLine()

    def add_finding(self, finding: Finding) -> None:
        self._print("FOUND", finding.title, [finding.failures[0].id], is_wrong=not finding.declaration)

    def add_incident(self, incident: Incident) -> None:
        self._print(
            "ERROR", f"{incident.suite}: {incident.reason}", incident.detail.splitlines()[-_MOST_LINES:], is_wrong=True
        )

    def add_extent(self, suite: str, line: str) -> None:
        self.status.close()
        self._out.print(in_a_log(f"{suite}: {line}"))

    def finish(self, run: Run, findings: Sequence[Finding], folder: str, code: ExitCode) -> None:
        self.status.close()
        wrong = [finding for finding in findings if not finding.declaration]
        cheaper = [finding for finding in findings if finding.declaration]
        for heading, group in (
            ("Wrong results", wrong),
            ("Cheaper arithmetic that a declaration would allow", cheaper),
        ):
            if group:
                self._out.print(f"\n{heading}", style="bold")
            for finding in group:
                self._print_finding(finding, name_suite=len(run.plan) > 1)
        self._out.print()
        known = collections.Counter(each.reason for each in run.results if each.outcome is Outcome.XFAILED)
        self._print_reasons(known, "known", most=None)
        # These have a line of their own, since a kernel that miscounts its workspace runs out of memory too.
        self._print_reasons(_reasons(run.results, {Outcome.OOM}), "out of memory", _MOST_REASONS)
        self._print_reasons(_reasons(run.results, UNCHECKED - {Outcome.OOM}), "not checked", _MOST_REASONS)
        counts = tally(collections.Counter(result.outcome for result in run.results))
        if run.incidents:
            counts += f"; {counted(len(run.incidents), 'error')} above"
        line = (
            f"{counted(len(wrong), 'finding')}, and {len(cheaper):,} that a declaration would allow; {counts}; "
            f"see {folder}"
        )
        self._out.print(in_a_log(line), style="bold green" if code is ExitCode.GOOD else "bold red")
        if code is ExitCode.NOTHING_RUN:
            idle = ", ".join(idle_suites(run.results) or run.plan)
            plain_console(stderr=True).print(in_a_log(f"nothing was checked in {idle}, which is not a pass"))
        if self._as_json:
            sys.stdout.writelines(f"{json_line(each)}\n" for each in (*run.results, *run.incidents))

    def _print_finding(self, finding: Finding, *, name_suite: bool) -> None:
        title = f"{finding.title}{f' [{finding.suite}]' if name_suite else ''}"
        example = finding.example
        if finding.shrunk:
            lines = shrunk_lines(finding.shrunk)
        else:
            lines = (example.detail or f"{example.id}: {example.reason}").splitlines()[:_MOST_LINES]
            if finding.not_shrunk:
                lines.append(f"not shrunk: {finding.not_shrunk}")
        self._print(counted(len(finding.failures), "problem"), title, lines, is_wrong=not finding.declaration)

    def _print_reasons(self, reasons: collections.Counter[str], label: str, most: int | None) -> None:
        for reason, count in reasons.most_common(most):
            self._out.print(in_a_log(f"{label} {count:,}: {clipped(reason, 200)}"), style="dim")
        if most and len(reasons) > most:
            self._out.print(f"and {len(reasons) - most:,} more such reasons", style="dim")

    def _print(self, label: str, title: str, lines: Sequence[str], *, is_wrong: bool) -> None:
        self.status.close()
        head = Text.assemble((label, "bold red" if is_wrong else "bold yellow"), f" {in_a_log(title)}")
        self._out.print(head, *(Text(in_a_log(f"  {line}")) for line in lines), sep="\n")


def _reasons(results: Sequence[Result], outcomes: Collection[Outcome]) -> collections.Counter[str]:
    """Count the reasons of some outcomes. Those that differ only in numbers or in missing parameters count as one."""
    firsts: dict[str, str] = {}
    reasons, lacking, unclaimed = collections.Counter[str](), collections.Counter[str](), 0
    for result in (each for each in results if each.outcome in outcomes):
        if result.missing_parameters:
            lacking.update(result.missing_parameters)
            unclaimed += 1
        else:
            reasons[firsts.setdefault(_NUMBERS.sub("N", result.reason), result.reason)] += 1
    if unclaimed:
        reasons[f"the kernel has no parameter for {', '.join(name for name, _ in lacking.most_common())}"] = unclaimed
    return reasons


def progress(checked: int, refused: int, seconds: float, seen: Seen, findings: int) -> str:
    kernels = f"{counted(seen.kernels, 'kernel')}, " if seen.kernels else ""
    return (
        f"{counted(checked, 'problem')} checked in {seconds:,.0f} s ({checked / max(seconds, 1e-3):,.0f} a second), "
        f"{refused:,} refused; covered {kernels}{seen.pairs:,} pairs and {seen.triples:,} triples "
        f"of problem features; {counted(findings, 'finding')}"
    )

"""The report for a console."""

from collections.abc import Iterator

from kernelproof.report import wording
from kernelproof.report.escaping import in_a_log, on_one_line, printable
from kernelproof.report.model import Report
from kernelproof.results.steps import Conclusion

_MOST_LISTED, _MOST_LINES, _WIDEST = 50, 12, 40


def as_text(report: Report) -> str:
    return in_a_log("".join(f"{line.rstrip()}\n" for line in _lines(report)))


def _lines(report: Report) -> Iterator[str]:
    yield wording.subject(report)
    facts = {"outcome": report.outcome, **wording.facts(report), "run": on_one_line(report.job.run_url)}
    yield from (f"  {name:13}{value}" for name, value in facts.items() if value)
    yield wording.compared_with(report)
    yield from (f"warning: {on_one_line(warning)}" for warning in wording.all_warnings(report))
    width = min(max(map(len, [*report.counts, *(step.name for step in report.steps)]), default=0), _WIDEST)
    yield "\nSteps"
    for step in report.steps:
        yield f"  {on_one_line(step.name):{width}}  {step.conclusion:9}  {on_one_line(step.reason, 300)}"
        if step.conclusion is not Conclusion.SUCCESS:
            yield from _quoted(step.detail)
    if report.counts:
        yield "\nTests"
        for name, counts in report.counts.items():
            yield f"  {on_one_line(name):{width}}  {wording.tally(counts)}"
    if report.backends:
        yield "\nBackends"
        for name, settings in report.backends.items():
            yield f"  {on_one_line(name):{width}}  {wording.ran_on(settings)}"
    if report.incidents:
        yield f"\nErrors outside tests ({len(report.incidents):,})"
        for incident in report.incidents[:_MOST_LISTED]:
            yield f"  {on_one_line(incident.suite)}: {on_one_line(incident.reason)}"
            yield from _quoted(incident.detail)
    for listing in wording.listings(report):
        yield f"\n{listing.title} ({len(listing.entries):,})"
        said = ""
        for entry in listing.entries[:_MOST_LISTED]:
            outcome = f"{entry.result.outcome:8} " if entry.result else ""
            yield f"  {outcome}{_name(report, entry.suite, entry.id)}"
            if entry.reason:
                yield f"{'':11}{'(the same)' if entry.reason == said else on_one_line(entry.reason, 300)}"
            for label, text in wording.notes(report, entry.result).items():
                yield f"{'':11}{label}: {on_one_line(text)}"
            said = entry.reason
        if len(listing.entries) > _MOST_LISTED:
            yield f"  and {len(listing.entries) - _MOST_LISTED:,} more, which --format html, json or csv shows"
    if slowest := report.slowest:
        yield "\nSlowest tests"
        for test in slowest:
            yield f"  {wording.duration(test.duration_s or 0):>8} {_name(report, test.suite, test.id)}"


def _name(report: Report, suite: str, test: str) -> str:
    return on_one_line(f"{test} [{suite}]" if len(report.steps) > 1 else test)


def _quoted(output: str) -> list[str]:
    return [f"    | {line}" for line in printable(wording.excerpt(output, _MOST_LINES)).split("\n")] if output else []

"""The report for GitHub's step summary."""

from collections.abc import Iterator

from kernelproof.report import wording
from kernelproof.report.escaping import in_a_code_block, in_a_code_span, in_a_log, in_a_table_cell, is_link, on_one_line
from kernelproof.report.model import JobOutcome, Report
from kernelproof.results.outcome import Outcome
from kernelproof.results.steps import Conclusion

MOST_BYTES = 900_000  # GitHub drops a summary above 1 MiB, and the step may add to it.
_MOST_LISTED, _MOST_OUTPUTS, _MOST_LINES = 100, 10, 30
_LONGEST_NOTE = 2000  # A command is of no use once it is cut.
_SIGNS = {Conclusion.SUCCESS: "✅", Conclusion.FAILURE: "❌", Conclusion.SKIPPED: "⏭️"}


def as_markdown(report: Report) -> str:
    kept, size = [], 0
    for piece in map(in_a_log, _pieces(report)):
        if (size := size + len(piece.encode()) + 1) > MOST_BYTES:
            kept.append("\nThe rest does not fit in a step summary; `--format html` has it.")
            break
        kept.append(piece)
    return "\n".join(kept) + "\n"


def _pieces(report: Report) -> Iterator[str]:
    """Yield the summary in pieces, after any of which it may be cut off."""
    name = f"{_span(report.job.name)}: " if report.job.name else ""
    yield f"## {'✅' if report.outcome is JobOutcome.PASSED else '❌'} {name}{wording.HEADLINES[report.outcome]}\n"
    facts = [f"{label} {_span(value)}" for label, value in wording.facts(report).items()]
    if is_link(report.job.run_url):
        facts.append(f"[the run](<{report.job.run_url}>)")
    yield f"**{wording.tally(wording.totals(report))}.** {wording.compared_with(report)}\n\n{' · '.join(facts)}"
    yield from (f"\n⚠️ {_span(warning)}" for warning in wording.all_warnings(report)[:_MOST_LISTED])
    yield "\n| Step | Conclusion | Reason |\n|---|---|---|"
    for step in report.steps:
        yield f"| {_cell(step.name)} | {_SIGNS.get(step.conclusion, '⏹️')} {step.conclusion} | {_cell(step.reason)} |"
    if columns := [outcome for outcome in Outcome if wording.totals(report)[outcome]]:
        yield f"\n| Suite | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}"
        for suite, counts in report.counts.items():
            cells = (f"{counts[outcome]:,}" if counts[outcome] else "" for outcome in columns)
            yield f"| {_cell(suite)} | {' | '.join(cells)} |"
    if report.backends:
        yield "\n| Suite | Backend and device |\n|---|---|"
        yield from (
            f"| {_cell(suite)} | {_cell(wording.ran_on(settings))} |" for suite, settings in report.backends.items()
        )
    for step in report.steps:
        if step.detail and step.conclusion is not Conclusion.SUCCESS:
            yield f"\n### Step {_span(step.name)}\n\n{_block(step.detail)}"
    if report.incidents:
        yield f"\n### Errors outside tests ({len(report.incidents):,})"
    for incident in report.incidents[:_MOST_LISTED]:
        yield f"\nIn {_span(incident.suite)}: {_span(incident.reason)}\n\n{_block(incident.detail)}"
    for listing in wording.listings(report):
        yield from _listing(report, listing)
    if slowest := report.slowest:
        rows = (
            f"| {wording.duration(test.duration_s or 0)} | {_cell(test.suite)} | {_cell(test.id)} |" for test in slowest
        )
        table = "\n".join(["| Time | Suite | Test |", "|--:|---|---|", *rows])
        yield f"\n<details><summary>Slowest tests</summary>\n\n{table}\n\n</details>"


def _listing(report: Report, listing: wording.Listing) -> Iterator[str]:
    yield f"\n### {listing.title} ({len(listing.entries):,})\n\n| Suite | Test | Outcome | Reason |\n|---|---|---|---|"
    for entry in listing.entries[:_MOST_LISTED]:
        outcome = entry.result.outcome if entry.result else ""
        notes = "".join(
            f"<br>{label.capitalize()}: {in_a_table_cell(on_one_line(text, _LONGEST_NOTE))}"
            for label, text in wording.notes(report, entry.result).items()
        )
        yield f"| {_cell(entry.suite)} | {_cell(entry.id)} | {outcome} | {_cell(entry.reason)}{notes} |"
    if len(listing.entries) > _MOST_LISTED:
        yield f"\nAnd {len(listing.entries) - _MOST_LISTED:,} more."
    # One output for each kind of failure.
    results = [entry.result for entry in reversed(listing.entries[:_MOST_LISTED]) if entry.result]
    kinds = {result.symptom or result.reason: result for result in results if result.detail and listing.tone == "bad"}
    if shown := list(kinds.values())[::-1][:_MOST_OUTPUTS]:
        outputs = "\n\n".join(f"Of {_span(result.id)}:\n\n{_block(wording.output(result))}" for result in shown)
        yield f"\n<details><summary>Output</summary>\n\n{outputs}\n\n</details>"


def _span(text: str) -> str:
    return in_a_code_span(on_one_line(text, 300))


def _cell(text: str) -> str:
    return in_a_table_cell(on_one_line(text, 300))


def _block(output: str) -> str:
    return in_a_code_block(wording.excerpt(output, _MOST_LINES)) if output else ""

"""The summary that a run prints at its end."""

from kernelproof.errors import ExitCode
from kernelproof.report.console import LiveReport
from kernelproof.results.journal import Run, RunHeader
from kernelproof.results.outcome import Outcome, Result


def summary_of(results, capsys):
    header = RunHeader(started="", target=None, versions={}, seed=0, plan_digest="", suites=[])
    with LiveReport(Run(header, {"s": [each.id for each in results]}, results, [])) as report:
        report.finish(ExitCode.GOOD)
    return capsys.readouterr().out.splitlines()


def test_notes_do_not_crowd_out_the_reason_of_a_skip(capsys):
    noted = [Result("s", f"t{number}", Outcome.PASSED, f"variants checked: {number // 2}") for number in range(50)]
    lines = summary_of([*noted, Result("s", "last", Outcome.SKIPPED, "no FP8 here")], capsys)
    assert lines[-3:-1] == ["and 5 more such notes", "skipped 1: no FP8 here"]


def test_a_note_that_many_cases_share_is_said_once(capsys):
    left_out = "left out: zeros (no room); NaN (the reference raised)"
    reasons = [f"the bound is estimated; an error of {number}% would show; {left_out}" for number in range(30)]
    lines = summary_of([Result("s", reason, Outcome.PASSED, reason) for reason in reasons], capsys)
    assert (len(lines), lines.count(f"passed 30: {left_out}")) == (3, 1)

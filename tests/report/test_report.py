"""A run's outcome, its comparison with earlier runs, and the formats of its report."""

import csv
import datetime
import html.parser
import io
import json
import re
from xml.etree import ElementTree

import pytest
from made_up_runs import BUILD_FAILED, HOSTILE, NOW, a_run, fields, hostile_report, report_of, saved
from markdown_it import MarkdownIt

from kernelproof.report.reporting import FORMATS, render
from kernelproof.results.journal import Run, RunHeader
from kernelproof.results.outcome import Incident, Outcome, Result
from kernelproof.results.scrubbed import scrubbed
from kernelproof.scrub.fields import Secrets


@pytest.mark.parametrize(
    ("run", "outcome", "failed_step"),
    [
        (a_run({"a": "passed", "b": "skipped", "c": "xfailed"}), "passed", None),
        (a_run({"a": "passed"}, steps={"unit": "success"}), "passed", None),
        (a_run({"a": "passed"}, steps={"unit": "success", "next": "skipped"}), "setup_failed", None),
        (a_run({"a": "passed"}, steps={"unit": "success"}, cancelled=True), "cancelled", None),
        (a_run({"a": "crashed"}, steps={"unit": "cancelled"}, cancelled=True), "cancelled", "unit"),
        (a_run({"a": "passed"}, steps={"unit": "success", "next": "pending"}), "tests_incomplete", "next"),
        (a_run({"a": "failed", "b": "timeout"}), "tests_incomplete", "unit"),
        (a_run({"a": "passed"}, unreached=["b"]), "tests_incomplete", "unit"),
        (a_run({"a": "passed"}, incidents=[Incident("unit", "died")]), "tests_incomplete", "unit"),
        (a_run({"a": "passed", "b": "xpassed"}), "tests_failed", "unit"),
        (a_run(BUILD_FAILED, steps={"build": "failure", "unit": "skipped"}), "setup_failed", "build"),
        (a_run({"a": "skipped"}), "setup_failed", "unit"),
        (a_run({}), "setup_failed", None),
    ],
)
def test_the_outcome_and_the_failed_step(run, outcome, failed_step):
    found = fields(run)
    assert (found["outcome"], found["failed_step"], found["ok"]) == (outcome, failed_step, outcome == "passed")
    junit = ElementTree.fromstring(render(report_of(run), "junit"))
    assert any(each.tag in ("failure", "error") for each in junit.iter()) != found["ok"]
    assert all(render(report_of(run), format) for format in FORMATS)


CHANGES = {  # Before, now, and what the report says.
    ("passed", "failed"): ("failing", "new"),
    (None, "crashed"): ("crashed", "new"),
    ("not-run", "failed"): ("failing", "new"),
    ("failed", "timeout"): ("timeout", "existing"),
    ("failed", "not-run"): ("failing", "existing"),
    ("failed", "passed"): ("fixed", "fixed"),
    ("failed", "skipped"): ("skipped_or_removed", "skipped"),
    ("failed", "xfailed"): ("skipped_or_removed", "skipped"),
    ("passed", "skipped"): ("skipped_or_removed", "skipped"),
    ("failed", None): ("skipped_or_removed", "removed"),
    ("passed", None): ("skipped_or_removed", "removed"),
    ("not-run", "passed"): None,
    ("passed", "passed"): None,
    ("skipped", "skipped"): None,
    ("skipped", None): None,
}


def test_the_comparison(tmp_path):
    before, now = ({str(pair): pair[side] for pair in CHANGES if pair[side]} for side in (0, 1))
    tests = fields(a_run(now), saved(a_run(before, days_ago=1), tmp_path))["tests"]
    assert {each["test"]: (each["status"], each["change"]) for each in tests} == {
        str(pair): said for pair, said in CHANGES.items() if said
    }
    assert all(each["new"] == (each["change"] == "new") for each in tests)


def test_a_pass_says_how_many_tests_and_which_suites_are_gone(tmp_path):
    tests = [Result("unit" if number < 5 else "blas", str(number), Outcome.PASSED) for number in range(10)]
    found = fields(a_run(tests[:1]), saved(a_run(tests, days_ago=1), tmp_path))
    assert (found["subject"], found["ok"]) == ("[kernelproof] Passed: 1 passed, 9 removed", True)
    assert ["absent: blas;" in each for each in found["warnings"]] == [True]


def test_with_no_previous_run_nothing_is_new_or_existing(tmp_path):
    report = report_of(a_run({"a": "failed"}), None, tmp_path / "none")
    assert json.loads(render(report, "json"))["tests"][0]["new"] is None
    assert len(report.warnings) == 1
    for format in ("text", "markdown", "mail"):
        assert "no previous run" in render(report, format)
        assert not re.search(r"\b(new|existing)\b", render(report, format).replace(str(tmp_path), ""), re.IGNORECASE)


def test_a_step_that_did_not_run_removes_and_fixes_nothing(tmp_path):
    previous = saved(a_run({"a": "failed"}, days_ago=1, steps={"unit": "failure"}), tmp_path)
    run = a_run(BUILD_FAILED, steps={"build": "failure", "unit": "skipped"})
    found = fields(run, previous)
    assert [(each["test"], each["change"], each["outcome"]) for each in found["tests"]] == [("a", "skipped", "not-run")]
    assert (found["outcome"], found["counts"], found["steps"][0]["reason"]) == ("setup_failed", {}, "exit code 2")
    assert all("no hipcc" in render(report_of(run), format) for format in ("text", "markdown", "mail", "html", "junit"))


def test_the_baseline_is_the_latest_earlier_run_with_results_within_a_week(tmp_path):
    def baseline():
        found = fields(a_run({"a": "passed"}), history=tmp_path)
        return found["previous"] and (NOW - datetime.datetime.fromisoformat(found["previous"]["started"])).days

    for days in (-1, 0, 7.01):
        saved(a_run({"a": "failed"}, days_ago=days), tmp_path / str(days))
    saved(a_run(BUILD_FAILED, days_ago=1), tmp_path / "no-tests")
    (saved(a_run({"a": "failed"}, days_ago=2), tmp_path / "damaged") / "plan.json").write_text("{")
    (tmp_path / "empty").mkdir()
    assert baseline() is None
    for days in (7, 3):
        saved(a_run({"a": "failed"}, days_ago=days), tmp_path / str(days))
        assert baseline() == days
    assert len(report_of(a_run({"a": "passed"}), history=tmp_path).warnings) == 2


@pytest.mark.parametrize(
    ("pattern", "name", "rerun"),
    [
        ("osprey-b", "Gemm.osprey-b", "t '--gtest_filter=Gemm.osprey?b'"),
        (r"osprey\.b", "osprey.b", r"ctest -R '^osprey\.b$'"),
        ("^osprey", "osprey.b", "t --gtest_filter=osprey.b"),
    ],
)
def test_a_secret_name_is_not_given_away_by_its_spelling_in_a_command(pattern, name, rerun):
    results = [
        Result("s", name, Outcome.FAILED, rerun=rerun),
        Result("s", "Victim", Outcome.FAILED, triage=f"fails after {name}", culprits=[name], rerun=f"{rerun}:Victim"),
    ]
    header = RunHeader(started="2026-01-01", target=None, versions={}, seed=0, plan_digest="", suites=[])
    safe = scrubbed(Run(header, {"s": [name, "Victim"]}, results, []), Secrets([re.compile(pattern, re.MULTILINE)]))
    assert "osprey" not in repr(safe.results)


def test_earlier_runs_are_scrubbed_too(tmp_path):
    saved(a_run({"on_MI300X": "failed", "zeus": "passed"}, days_ago=1), tmp_path / "old")
    (tmp_path / "zeus").mkdir()
    secrets = Secrets([re.compile("zeus")])
    report = report_of(a_run({secrets.name("on_MI300X"): "passed"}), history=tmp_path, secrets=secrets)
    assert [entry.change for entry in report.changes] == ["unknown", "removed"]
    assert not any(re.search("MI300X|zeus", render(report, format)) for format in FORMATS)


@pytest.mark.parametrize("is_scrubbed", [False, True])
@pytest.mark.parametrize("others", [[], ["MI355X"]])
@pytest.mark.parametrize("key", [lambda chip: ("unit", f"G.{chip}"), lambda chip: (chip, "G.a")], ids=["id", "suite"])
def test_names_that_scrubbing_makes_equal_give_no_fix(tmp_path, key, others, is_scrubbed):
    old = [Result(*key("MI300X"), Outcome.FAILED), *(Result(*key(chip), Outcome.PASSED) for chip in others)]
    before, secrets = a_run([*old, Result("plain", "b", Outcome.FAILED)], days_ago=1), Secrets()
    saved(scrubbed(before, secrets) if is_scrubbed else before, tmp_path / "old")
    now = a_run([Result(*key("MI355X"), Outcome.PASSED), Result("plain", "b", Outcome.PASSED)])
    found = fields(scrubbed(now, secrets), history=tmp_path, secrets=secrets)
    assert [each["change"] for each in found["tests"]] == ["unknown", "fixed", *["removed"] * len(others)]
    assert "cannot be reported as fixed" in found["warnings"][-1]


@pytest.mark.parametrize("format", ["html", "markdown", "junit"])
def test_a_kernels_failure_shows_one_rerun_command(format):
    def rendered(**more):
        verdict = "FAILED matmul:m=1\n  cause   a tail\n  rerun   as-checked"
        failure = Result("unit", "matmul:m=1", Outcome.FAILED, "why", verdict, symptom="tail", **more)
        return render(report_of(a_run([failure])), format)

    text = rendered(rerun="as-run")
    assert ("a tail" in text, "as-run" in text, "as-checked" in text) == (True, True, False)
    assert "as-checked" in rendered()


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_says_what_to_do_about_a_failure(cli, tmp_path, format):
    for days, outcome in enumerate(("failed", "passed", "skipped", "failed", "passed"), 1):
        saved(a_run({"gemm": outcome}, days_ago=days), tmp_path / "history" / str(days))
    variants = {"tile64": "", "tile128": "wrong"}
    failure = Result("unit", "gemm", Outcome.FAILED, "why", triage="always", rerun="again -k gemm", variants=variants)
    saved(a_run([failure, Result("unit", "sloth", Outcome.PASSED, duration_s=42.0)]), tmp_path / "run")
    text = cli("report", "run", "--history", "history", "--format", format).stdout
    rates = {"csv": "tile128,2,4", "json": '"earlier_failures":2,"earlier_runs":4', "html": '"runs":[{'}
    for words in ("why", "always", "again -k gemm", "tile128", rates.get(format, "failed in 2 of 4 earlier runs")):
        assert words in text
    assert "tile64" not in text
    assert re.search(r"42\.0.*sloth|sloth.*42\.0", text, re.DOTALL)


@pytest.mark.parametrize("format", FORMATS)
def test_no_format_commands_a_runner_or_a_terminal(tmp_path, format):
    text = render(hostile_report(tmp_path), format)
    assert "planted" in text
    assert not re.search(r"(^|[\r\n])\s*::|##\[|[\x00-\x08\x0b-\x1f\ufffe\u202e]", text)


def tags_in(markup):
    found = []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(markup)
    return found


def test_names_stay_text(tmp_path):
    report = hostile_report(tmp_path)
    assert [each["test"] for each in json.loads(render(report, "json"))["tests"]] == HOSTILE * 2
    names = [each.get("name") for each in ElementTree.fromstring(render(report, "junit")).iter("testcase")]
    assert set(HOSTILE[:5]) <= set(names)
    rows = list(csv.reader(io.StringIO(render(report, "csv"))))
    assert {len(row) for row in rows} == {12}
    assert not [cell for row in rows for cell in row if cell.lstrip().startswith(("=", "+", "-", "@"))]
    assert not {"script", "img", "a"} & {tag for tag, _ in tags_in(render(report, "mail"))}
    page = MarkdownIt("commonmark").enable("table").render(render(report, "markdown"))
    outside_code = re.sub(r"<code.*?</code>", "", page, flags=re.DOTALL)
    assert not re.search("hit|octocat|bold|example|calc|planted|title|&lt;", outside_code)


def test_long_lists_are_cut_to_fit():
    tests = [Result(f"{'é' * 400}{n}", f"case{n}_" + "`" * 900, Outcome.FAILED, "é" * 900) for n in range(1500)]
    report = report_of(a_run(tests))
    summary = render(report, "markdown")
    assert len(summary.encode()) < 1 << 20
    assert "does not fit" in summary
    assert len(re.findall(r"case\d+_", mail := render(report, "mail"))) == 20
    assert "and 1,480 more" in mail

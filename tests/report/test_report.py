"""The outcome, the comparison, the formats, the webhook and the command."""

import contextlib
import csv
import datetime
import html.parser
import http.server
import io
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from kernelproof.report import webhook
from kernelproof.report.reporting import FORMATS, build_report, render, send
from kernelproof.results.history import remembered
from kernelproof.results.journal import Journal, Run, RunHeader, read_run
from kernelproof.results.outcome import Incident, OnBase, Outcome, Picture, Result
from kernelproof.results.scrubbed import scrubbed
from kernelproof.results.steps import STEP, Conclusion, JobRecord, StepRecord
from kernelproof.scrub.fields import Secrets

NOW = datetime.datetime(2026, 3, 20, 2, tzinfo=datetime.UTC)
HOSTILE = [
    "</script><script>window.hit=1</script><img src=x onerror='window.hit=1'>",
    "<!-- <script>",
    "``` `x` **bold** [link](http://example.com) @octocat #1 \\| a | b \\",
    "=cmd|' /C calc'!A0",
    "::error::planted",
    "x\n::error::planted\r::stop-commands::x\n```\n# title ##[error]planted",
    "\x00\x1b[2J\ufffe\u202e]]>&amp;\"'",
]


def a_run(tests, *, days_ago=0, steps=None, cancelled=False, incidents=(), unreached=()):
    """`tests` is Results, or the outcome of each test of the suite `unit`."""
    if isinstance(tests, dict):
        tests = [Result("unit", name, Outcome(outcome)) for name, outcome in tests.items()]
    plan = {"unit": list(unreached)} if unreached else {}
    for each in tests:
        plan.setdefault(each.suite, []).append(each.id)
    records = [StepRecord(name, Conclusion(end), suites=[name] * (name in plan)) for name, end in (steps or {}).items()]
    job = JobRecord(name="nightly", steps=records, cancelled=cancelled) if steps else None
    started = (NOW - datetime.timedelta(days=days_ago)).isoformat()
    header = RunHeader(started=started, target=None, versions={}, seed=0, plan_digest="", suites=[], job=job)
    return Run(header, plan, tests, list(incidents))


def saved(run, folder):
    with contextlib.closing(Journal(folder)) as journal:
        journal.write(run)
    return folder


def report_of(run, previous=None, history=None, **options):
    previous = previous and remembered(read_run(previous), previous, options.get("secrets"))
    return build_report(run, previous=previous, history=history, **options)


def fields(*arguments, **options):
    return json.loads(render(report_of(*arguments, **options), "json"))


BUILD_FAILED = [Result("build", STEP, Outcome.FAILED, "exit code 2", "no hipcc"), Result("unit", STEP, Outcome.NOT_RUN)]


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
    assert "shows no fix" in found["warnings"][-1]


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


def hostile_report(folder):
    tests = [
        Result(
            text,
            text,
            Outcome.FAILED,
            text,
            text,
            symptom=text,
            triage=text,
            rerun=text,
            duration_s=1,
            variants={text: text},
        )
        for text in HOSTILE
    ]
    tests += [Result(f"{text}2", STEP, Outcome.FAILED, text, text) for text in HOSTILE]
    run = a_run(tests, steps=dict.fromkeys(HOSTILE, "failure"), incidents=[Incident(t, t, t) for t in HOSTILE])
    job = run.header.job
    job = JobRecord(name=HOSTILE[0], steps=job.steps, branch=HOSTILE[2], run_url="javascript:hit", warnings=HOSTILE)
    header = RunHeader(
        started=run.header.started, target=HOSTILE[5], versions={}, seed=0, plan_digest="", suites=[], job=job
    )
    previous = saved(a_run(dict.fromkeys(HOSTILE, "failed"), days_ago=1), folder)
    return report_of(Run(header, run.plan, run.results, run.incidents), previous)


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


@pytest.fixture
def server():
    received, release = [], threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            received.append((self.path, self.rfile.read(int(self.headers.get("Content-Length", 0)))))
            if self.path.startswith("/hang"):
                release.wait(30)
                return
            self.send_response(int(self.path[1:4]))
            self.send_header("Location", "/200")
            self.end_headers()

        do_GET = do_POST

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{listening.server_port}", received
        release.set()
        listening.shutdown()


def test_a_failed_send_warns_without_the_url(server, tmp_path):
    url, received = server
    report = report_of(a_run({"a": "passed"}))
    assert send(report, f"{url}/204?token\n") is None
    warnings = [send(report, each) for each in (f"{url}/500?token", f"{url}/302?token", f"{url}/a token")]
    warnings += [send(report, url.replace("http", "https") + "/token"), send(report, f"file://{tmp_path}/token")]
    warnings.append(webhook.post("{}", f"{url}/hang?token", time_limit_s=0.2))
    for warning, said in zip(warnings, ["500", "redirect", "not valid", "reached", "https://", "in time"], strict=True):
        assert said in warning
        assert not re.search(r"token|127\.0", warning)
    assert "/200" not in [path for path, _ in received]


@pytest.mark.slow
def test_a_team_with_only_logs_gets_a_nightly_report(cli, faulty, tmp_path, server):
    def night(name, faults):
        for index in "01":
            variables = {"FAULTS": faults, "GTEST_TOTAL_SHARDS": "2", "GTEST_SHARD_INDEX": index}
            with (tmp_path / f"{name}{index}.log").open("w") as log:
                subprocess.run([faulty], env=variables, stdout=log, stderr=log, check=False)

    night("old", "fail@1,fail@6")
    night("new", "alarm@4,fail@3")
    assert cli("report", "blas=old*.log", "--out", "history/1").returncode == 1
    url, received = server
    github = {"GITHUB_SHA": "abc123", "GITHUB_REF_NAME": "main", "GITHUB_HEAD_REF": "", "WEBHOOK_URL": f"{url}/200"}
    for earlier in (["--history", "history", "--out", "history/2"], ["--previous", "blas=old*.log"]):
        done = cli("report", "blas=new*.log", *earlier, "--format", "json", "--send", **github)
        found = json.loads(done.stdout)
        assert (done.returncode, done.stderr, json.loads(received[-1][1])) == (1, "", found)
        assert [found[key] for key in ("outcome", "failed_step", "commit")] == ["tests_incomplete", "blas", "abc123"]
        expected = {"1": "passed", "3": "failed", "4": "timeout", "6": "not-run", "8": "not-run"}
        assert {each["test"][-1]: each["outcome"] for each in found["tests"]} == expected
        assert sum(found["counts"]["blas"].values()) == 10
    assert "2 not-run" in cli("report", "history/2").stdout


def test_two_files_that_repeat_a_test_warn_of_an_unquoted_glob(cli, tmp_path):
    for name in ("new", "old1", "old2"):
        (tmp_path / name).write_text("[ RUN      ] A.b\n\x1b(B\x1b[m[       OK ] \x1b(B\x1b[mA.b (1 ms)\n")
    found = json.loads(cli("report", "new", "--previous", "old1", "old2", "--json").stdout)
    assert found["counts"]["gtest"]["passed"] == 2
    assert re.fullmatch(r"new and old2 repeat tests of the suite gtest.* --previous 'old/\*.log'", *found["warnings"])


def test_a_quiet_log_claims_no_fix(cli, tmp_path):
    (tmp_path / "old.log").write_text(
        "F. [100%]\n== short test summary info ==\nFAILED t.py::a\n1 failed, 1 passed in 1s"
    )
    (tmp_path / "new.log").write_text("s. [100%]\n1 passed, 1 skipped in 1s\n")
    done = cli("report", "new.log", "--previous", "old.log", "--json", "--send", WEBHOOK_URL="")
    assert [(each["test"], each["change"]) for each in json.loads(done.stdout)["tests"]] == [("t.py::a", "unknown")]
    assert (done.returncode, "-rA" in done.stderr, "WEBHOOK_URL" in done.stderr) == (0, True, True)


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        ("good blas=none-*.log", 3, "no file matches none-*.log"),
        ("empty.log", 3, "holds no tests"),
        ("none.log", 2, "none.log: no such file"),
        ("good --previous none", 2, "none: no such file"),
        ("good --format htm", 2, "did you mean 'html'"),
        ("good --json --format csv", 2, "two formats"),
        ("good --out good", 2, "already holds a run"),
        ("good copy", 2, "two inputs hold the suite 'unit'"),
        (".", 2, "give its logs as './*.log'"),
        ("blas=good", 2, "is a folder"),
    ],
)
def test_missing_and_bad_input(cli, tmp_path, arguments, code, said):
    shutil.copytree(saved(a_run({"a": "passed"}), tmp_path / "good"), tmp_path / "copy")
    (tmp_path / "empty.log").touch()
    done = cli("report", *arguments.split())
    assert (done.returncode, said in done.stdout + done.stderr) == (code, True), done


def test_scrub_covers_the_output_and_the_saved_run_and_needs_no_numpy(tmp_path):
    (tmp_path / "a.log").write_text("[ RUN      ] A.on_MI300X\nzeus took 12.5 ms\n[  FAILED  ] A.on_MI300X (4321 ms)\n")
    flags = ["a.log", "--pattern", "zeus", "--out", "run", "--format", "html"]
    command = [sys.executable, "-X", "importtime", "-m", "kernelproof", "report", *flags]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    text = done.stdout + "".join(path.read_text() for path in (tmp_path / "run").iterdir())
    assert "took <redacted>" in text
    assert not re.search(r"MI300X|zeus|12\.5 ms|4\.321", text)
    assert "numpy" not in done.stderr


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("needs Chromium (Debian: apt-get install chromium)")
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    with playwright.sync_playwright() as driver:
        flags = ["--no-first-run", *(f"--disable-{each}" for each in quiet)]
        with contextlib.closing(
            driver.chromium.launch(executable_path=chromium, args=flags, env=dict(os.environ))
        ) as one:
            yield one


@pytest.fixture
def show(browser, tmp_path):
    """Open a report's page, which must raise no error and ask for no other file."""
    trouble = []
    with contextlib.closing(browser.new_page()) as page:
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("console", lambda message: trouble.append(message.text))
        page.on("request", lambda request: request.url.endswith("page.html") or trouble.append(request.url))

        def show(report):
            (tmp_path / "page.html").write_text(render(report, "html"), encoding="utf-8")
            page.goto((tmp_path / "page.html").as_uri())
            return page

        yield show
    assert not trouble


@pytest.mark.slow
def test_the_page_searches_groups_draws_and_remembers(show, tmp_path):
    for days, outcome in ((3, "passed"), (2, "failed"), (1, "passed")):
        saved(a_run({"edge1": outcome, "case7": "failed"}, days_ago=days), tmp_path / "history" / str(days))
    picture = Picture(["..", "x#"], "2 rows", "2 columns")
    tests = [Result("unit", f"edge{n}", Outcome.FAILED, str(n), "why", symptom="tail", picture=picture) for n in (1, 2)]
    tests += [Result("unit", f"off{n}", Outcome.FAILED, f"off by {n}") for n in range(3)]
    tests += [Result("unit", f"case{n}", Outcome.PASSED) for n in range(70_000)]
    page = show(report_of(a_run(tests), history=tmp_path / "history"))
    assert page.inner_text("h1") == "Tests failed"
    assert page.locator(".group > summary .name b").all_inner_texts() == ["off by N", "tail"]
    assert (page.inner_text("#found"), page.locator("*").count() < 2000) == ("70,005 tests", True)
    page.click("#tests .more")
    assert page.locator("#tests .test").count() == 150
    page.fill("#search", "CASE6999")
    assert page.inner_text("#found") == "11 tests"
    page.click("[data-show='list:fixed']")
    assert page.locator("#tests code").all_inner_texts() == ["case7"]
    page.select_option("#show", "")
    page.fill("#search", "edge1")
    marks = page.eval_on_selector_all("#tests .history i", "marks => marks.map(mark => mark.className)")
    assert marks == ["good", "bad", "good", "bad"]
    page.click("#tests summary")
    drawn = page.locator("#tests figure canvas").evaluate("c => [...c.getContext('2d').getImageData(0, 0, 2, 2).data]")
    assert drawn[3::4] == [0, 0, 255, 255]
    assert "passed in 2 of 3 earlier runs" in page.inner_text("#tests .body")
    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(background) != light
    page.click("#theme")
    assert page.evaluate(background) == light


def test_the_page_lists_failures_by_what_the_base_has_shown(show):
    names, verdicts = ("mine", "old", "racy"), (OnBase.NEW, OnBase.NOT_NEW, OnBase.INTERMITTENT_ON_BOTH)
    tests = [Result("unit", name, Outcome.FAILED, on_base=kind) for name, kind in zip(names, verdicts, strict=True)]
    page = show(build_report(a_run(tests)))
    for key, name, verdict in zip(("new", "not-new", "intermittent"), names, verdicts, strict=True):
        page.locator(f'[data-show="list:{key}"]').click()
        assert page.locator("#tests code").all_inner_texts() == [name]
        assert page.locator("#tests .tag").all_text_contents() == [verdict]


def test_the_page_keeps_names_as_text(show, tmp_path):
    page = show(hostile_report(tmp_path / "old"))
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    page.locator("#tests pre").first.wait_for()
    assert page.locator("#tests code").all_inner_texts()[:5] == HOSTILE[:5]
    assert (page.evaluate("window.hit"), page.locator("img, a").count()) == (None, 0)

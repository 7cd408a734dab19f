"""Runs in which every test that ran has passed, and which must not be green all the same."""

import csv
import io
import json
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
from jobs import Job
from support import EXAMPLES, by_id, fake_gpus, why_no_gpu

FORMATS = ("text", "markdown", "mail", "html", "junit", "csv", "json")
without_a_gpu = pytest.mark.skipif(not why_no_gpu(), reason="there is a GPU")
# Writes out.xml with $PASSED passing tests, then $SKIPPED skipped ones and $FAILED failing ones.
WRITE_XML = """
n=0
cases() { for _ in $(seq "${1:-0}"); do n=$((n + 1)); echo "<testcase name='t$n'>$2</testcase>"; done; }
{ echo '<testsuite>'; cases "${PASSED:-1}"; cases "$SKIPPED" '<skipped/>'; cases "$FAILED" '<failure/>'; } > out.xml
echo '</testsuite>' >> out.xml
test -z "$FAILED"
"""
XML_STEP = "name: unit, run: bash write.sh, results: out.xml"
ONE_CASE = "matmul:m=4,n=4,k=4"


@pytest.fixture
def job(tmp_path):
    (tmp_path / "write.sh").write_text(WRITE_XML)
    return Job(tmp_path)


def test_a_job_of_commands_alone_is_no_pass(job, cli):
    text = "steps: [{name: build, run: touch built}]"
    assert job.run(text) == 3
    assert (job.report["outcome"], (job.folder / "built").exists()) == ("setup_failed", True)
    assert "no step has tests" in job.stdout
    assert cli("report", job.out).returncode == 3
    assert job.run(text, "--step", "build") == 0


@pytest.mark.parametrize("scrub", ["false", "true"])
@pytest.mark.slow
def test_a_suite_that_loses_a_fifth_of_its_tests_is_incomplete(job, cli, scrub):
    def night(**counts):
        return job.run(f"scrub: {scrub}\nsteps: [{{{XML_STEP}}}]", KERNELPROOF_EVENT="nightly", **counts)

    assert night(PASSED="20") == 0
    assert night(PASSED="1", SKIPPED="19") == 1
    assert job.verdict == ("tests_incomplete", "unit")
    assert cli("report", job.out).returncode == 1
    assert night(PASSED="16") == 1  # The red night has not lowered the bar.
    assert night(PASSED="17") == 0


def test_the_last_passing_run_outlives_the_history(job):
    text, history = f"steps: [{{{XML_STEP}}}]", job.folder / ".kernelproof/history"
    assert job.run(text, PASSED="20") == 0
    (passing,) = history.iterdir()
    header = json.loads((passing / "run.json").read_text())
    (passing / "run.json").write_text(json.dumps(header | {"started": "2020-01-01T00:00:00+00:00"}))
    assert job.run(text, PASSED="1") == 1
    (red,) = set(history.iterdir()) - {passing}
    for number in range(14):
        shutil.copytree(red, f"{red}{number}")
    assert [job.run(text, PASSED="1") for _ in range(2)] == [1, 1]
    assert len(list(history.iterdir())) == 15


def test_min_tests_replaces_the_comparison(job):
    assert job.run(f"steps: [{{{XML_STEP}}}]", PASSED="20") == 0
    text = f"steps: [{{{XML_STEP}, min_tests: 3}}]"
    assert job.run(text, PASSED="2", SKIPPED="5") == 1
    assert (job.verdict, "min_tests asks for 3 tests" in job.stdout) == (("tests_incomplete", "unit"), True)
    assert job.run(text, PASSED="3") == 0
    assert job.run("steps: [{name: build, run: make, min_tests: 3}]") == 2


def test_only_runs_of_one_selection_are_compared(job, faulty):
    text = f"steps: [{{name: g, gtest: {faulty}, filter: '${{WANTED}}'}}]"
    assert job.run(text, WANTED="*") == 0
    assert job.run(text, WANTED="*1") == 0
    assert job.run(text, WANTED="*", CASES="2") == 1


@pytest.mark.slow
def test_report_holds_run_folders_against_the_last_that_passed(cli, faulty):
    def night(name, *flags, **variables):
        assert cli("run", "--gtest", faulty, *flags, "--out", f"nights/{name}", **variables).returncode == 0
        return json.loads(cli("report", f"nights/{name}", "--history", "nights", "--json").stdout)["outcome"]

    assert [night(1), night(2, CASES="2"), night(3, CASES="2")] == ["passed", "tests_incomplete", "tests_incomplete"]
    assert night(4, "-k", "Case1") == "passed"
    assert cli("report", "nights/2", "--previous", "nights/1").returncode == 1


def test_a_log_that_has_lost_one_of_its_pytest_runs_is_incomplete(cli, tmp_path):
    one_run = "=== test session starts ===\ncollected 1 item\n\nt.py::a PASSED [100%]\n\n=== 1 passed in 0.01s ===\n"
    (tmp_path / "old.log").write_text(one_run * 2)
    (tmp_path / "new.log").write_text(one_run)
    assert cli("report", "tox=new.log", "--previous", "tox=old.log").returncode == 1
    assert cli("report", "tox=new.log", "--previous", "tox=new.log", "--previous", "other=new.log").returncode == 0


@pytest.mark.parametrize(
    ("typo", "flags"), [("stpes: []", ()), ("steps: [{name: a, rnu: make}]", ()), (None, ("--step", "unti"))]
)
def test_a_job_that_does_not_start_leaves_no_old_pass(job, cli, typo, flags):
    (file := job.folder / "lane.yaml").write_text(f"steps: [{{{XML_STEP}}}]")
    assert job.run("", "lane.yaml") == 0
    if typo:
        file.write_text(typo)
    assert job.run("", "lane.yaml", *flags) == 2
    done = cli("report", ".kernelproof/lane")
    assert (done.returncode, "the job did not start" in done.stdout) == (3, True)
    assert not (job.folder / ".kernelproof/lane/junit.xml").exists()


def test_a_dry_run_and_other_inputs_leave_the_last_run_alone(job, cli):
    assert job.run(f"steps: [{{{XML_STEP}}}]") == 0
    assert job.run("stpes: []", "--dry-run") == 2
    assert job.run("", "kernelproof.csv") == 2
    assert job.run("", "-j", "4") == 2
    assert cli("report", job.out).returncode == 0


def test_shards_of_different_commits_or_programs_do_not_merge(cli, faulty, tmp_path):
    for folder, ending in (("copy", b""), ("other", b"rebuilt")):
        (tmp_path / folder).mkdir()
        shutil.copy(faulty, tmp_path / folder)
        (tmp_path / folder / "faulty").write_bytes(faulty.read_bytes() + ending)
    for name, shard, path, commit in (
        ("first", 1, faulty, "a"),
        ("same-program", 2, "copy/faulty", ""),
        ("same-commit", 2, "other/faulty", "a"),
        ("other-program", 2, "other/faulty", ""),
        ("other-commit", 2, faulty, "b"),
    ):
        assert cli("run", "--gtest", path, "--shard", f"{shard}/2", "--out", name, GITHUB_SHA=commit).returncode == 0
        if shard == 2:
            done = cli("merge", "first", name, "--out", f"merged-{name}")
            assert done.returncode == (2 if name.startswith("other") else 0), name
    assert "different commits" in done.stderr
    assert cli("report", "first", "other-commit").returncode == 2


@pytest.mark.slow
def test_pytest_shards_must_have_the_same_code_under_test(cli, tmp_path):
    (tmp_path / "test_it.py").write_text("import library\ndef test_a(): pass\ndef test_b(): pass")
    for name, shard, code in (("first", 1, "x = 1"), ("same", 2, "x = 1"), ("other", 2, "x = 22")):
        (tmp_path / "library.py").write_text(code)
        assert cli("run", "--pytest", "test_it.py", "--shard", f"{shard}/2", "--out", name).returncode == 0
    assert [cli("report", "first", name).returncode for name in ("same", "other")] == [0, 2]


def test_shards_of_different_checkouts_do_not_merge(cli, faulty, tmp_path):
    git = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    for shard in "12":
        subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", shard], check=True)
        assert cli("run", "--gtest", faulty, "--shard", f"{shard}/2", "--out", shard).returncode == 0
    assert cli("merge", "1", "2", "--out", "whole").returncode == 2


@without_a_gpu
def test_a_cases_step_does_not_fall_back_on_numpy(job):
    assert job.run(f"steps: [{{name: gemm, cases: '{ONE_CASE}'}}]") == 3
    assert (job.verdict, "there is no GPU to use" in job.stdout) == (("setup_failed", "gemm"), True)
    assert job.run(f"steps: [{{name: gemm, cases: '{ONE_CASE}', device: cpu}}]") == 0


@without_a_gpu
@pytest.mark.slow
def test_a_torch_step_does_not_fall_back_on_the_cpu(job):
    pytest.importorskip("torch")
    step = f"{{name: gemm, cases: '{ONE_CASE}', backend: [numpy, 'torch:math']}}"
    assert job.run(f"steps: [{step}]") == 3
    assert "would be checking torch:math on the CPU" in job.stdout


@pytest.mark.slow
def test_every_report_names_the_backend_and_the_device(job, cli):
    shutil.copy(EXAMPLES / "kernels.py", job.folder / "falcon.py")
    step = f"{{name: gemm, cases: '{ONE_CASE}', backend: 'falcon.py:tiled', device: cpu}}"
    assert job.run(f"scrub: {{patterns: falcon}}\nsteps: [{step}]") == 0
    assert "falcon" not in job.everything()
    shown = {name: cli("report", job.out, "--format", name).stdout for name in FORMATS}
    assert [name for name in FORMATS[:4] if ".py:tiled on cpu" not in shown[name]] == []
    properties = ElementTree.fromstring(shown["junit"]).iter("property")
    for fields in (
        json.loads(shown["json"])["backends"]["gemm"],
        next(csv.DictReader(io.StringIO(shown["csv"]))),
        {each.get("name"): each.get("value") for each in properties},
    ):
        assert (fields["backend"].endswith(".py:tiled"), fields["device"]) == (True, "cpu")


@pytest.mark.skipif(not shutil.which("ctest"), reason="needs CTest")
def test_ctest_entries_that_check_nothing_are_no_passes(cli, faulty, tmp_path):
    entries = {
        "real": (faulty, "passed"),
        "empty": (f"{faulty} --gtest_filter=Typo.*", "not-run"),
        "coloured": (f"{faulty} --gtest_filter=Typo.* --gtest_color=yes", "not-run"),
        "no-set-up": (f"WITH=GlobalSkips {faulty}", "not-run"),
        "all-skipped": (f"CASES=2 EVERY=skip {faulty}", "skipped"),
        "exits-early": (f"FAULTS=exit0@1 {faulty}", "crashed"),
        "unittest": ("echo Ran 0 tests in 0.000s", "not-run"),
        "unittest-skipped": (r"printf [[Ran 2 tests in 0.000s\n\nOK (skipped=2)\n]]", "skipped"),
        "pytest-skipped": ("echo === 2 skipped, 1 warning in 0.01s ===", "skipped"),
        "pytest-passed": ("echo === 1 passed, 2 skipped in 0.01s ===", "passed"),
    }
    lines = [f"add_test({name} env {command})\n" for name, (command, _) in entries.items()]
    (tmp_path / "CTestTestfile.cmake").write_text("".join(lines))
    subprocess.run(["ctest", "--output-junit", "out.xml"], cwd=tmp_path, check=True, capture_output=True)
    assert cli("report", "out.xml", "--out", "run").returncode == 1
    outcomes = {name: line["outcome"] for name, line in by_id(tmp_path / "run").items()}
    assert outcomes == {name: outcome for name, (_, outcome) in entries.items()}


@pytest.mark.skipif(not shutil.which("ctest"), reason="needs CTest")
def test_a_long_banner_hides_nothing_from_ctests_xml(cli, faulty, tmp_path):
    entries = {
        "real": f"seq 500; {faulty}",
        "empty": f"seq 500; {faulty} --gtest_filter=Typo.* --gtest_color=yes",
        "all-skipped": f"seq 500; EVERY=skip {faulty}",
        "no-banner": f"CASES=50 {faulty}",
        "script": "seq 500",
        "many-skipped": f"CASES=50 EVERY=skip {faulty}",
        "late-exit": f"CASES=50 FAULTS=exit0@49 {faulty}",
        "ended-before-the-cut": f"CASES=2 {faulty}; seq 500",
        "skipped-before-the-cut": f"CASES=1 EVERY=skip {faulty}; seq 500",
        "pytest": "echo === test session starts ===; echo collected 2 items; seq 500; echo === 2 skipped in 0.01s ===",
    }
    lines = [f"add_test({name} sh -c [[{command.replace(';', ' &&')}]])\n" for name, command in entries.items()]
    (tmp_path / "CTestTestfile.cmake").write_text("".join(lines))

    def outcomes(folder):
        assert cli("report", "out.xml", "--out", folder).returncode == 1
        return {name: line["outcome"] for name, line in by_id(tmp_path / folder).items()}

    subprocess.run(["ctest", "--output-junit", "out.xml"], cwd=tmp_path, check=True, capture_output=True)
    whole = dict.fromkeys(entries, "passed") | {"empty": "not-run", "late-exit": "crashed"}
    whole |= dict.fromkeys(["all-skipped", "many-skipped", "skipped-before-the-cut", "pytest"], "skipped")
    assert outcomes("with-log") == whole
    subprocess.run(["ctest"], cwd=tmp_path, check=True, capture_output=True)  # Its log is of another run.
    still_shown = {"ended-before-the-cut": "passed", "skipped-before-the-cut": "skipped"}
    assert outcomes("without") == dict.fromkeys(entries, "not-run") | still_shown
    assert "raise --test-output-size-passed" in by_id(tmp_path / "without")["many-skipped"]["reason"]


def test_a_log_in_which_one_program_ran_nothing_is_no_pass(cli, faulty, tmp_path):
    subprocess.run(f"({faulty}; {faulty} --gtest_filter=Typo.*) > log", shell=True, cwd=tmp_path, check=True)
    done = cli("report", "log")
    assert (done.returncode, "ran 0 tests" in done.stdout) == (1, True)


@pytest.mark.parametrize("inherited", [{"PYTEST_ADDOPTS": "-k ok"}, {"PYTHONOPTIMIZE": "1"}], ids=str)
@pytest.mark.slow
def test_an_inherited_variable_hides_no_failing_pytest(job, cli, inherited):
    (job.folder / "helper.py").write_text("def check(): assert False")
    (job.folder / "test_it.py").write_text("import helper\ndef test_ok(): pass\ndef test_bad(): helper.check()")
    assert cli("run", "--pytest", "test_it.py", "--triage", 0, **inherited).returncode == 1
    steps = "[{name: a, pytest: test_it.py, triage: 0}, {name: b, run: pytest --junitxml=b.xml, results: b.xml}]"
    assert job.run(f"steps: {steps}", **inherited) == 1
    assert job.steps == {"a": "failure", "b": "failure"}


def test_a_selection_that_the_user_gives_is_kept(cli, tmp_path):
    (tmp_path / "test_it.py").write_text("def test_ok(): pass\ndef test_bad(): assert False")
    assert cli("run", "--pytest", "test_it.py", "--env", "PYTEST_ADDOPTS=-k ok").returncode == 0


def test_inherited_shards_and_filters_do_not_reach_a_command(job, faulty):
    inherited = {"GTEST_TOTAL_SHARDS": "4", "GTEST_SHARD_INDEX": "0", "GTEST_FILTER": "*Case1*", "CASES": "20"}
    step = f"run: '{faulty} --gtest_output=xml:out.xml', results: out.xml"
    asks = "env: {GTEST_FILTER: '${GTEST_FILTER}'}"
    assert job.run(f"steps: [{{name: all, {step}}}, {{name: some, {step}, {asks}}}]", **inherited) == 0
    assert (len(job.outcomes("all")), len(job.outcomes("some"))) == (20, 11)


def test_a_flaky_rule_does_not_cover_a_test_that_fails_nine_runs_of_ten(cli, faulty, tmp_path):
    (tmp_path / "rules.yaml").write_text("expect: [{when: {id: '*'}, flaky: race}]")
    done = cli("run", "--gtest", faulty, "--rules", "rules.yaml", FAULTS="mostly@4", COUNTER="count")
    assert (done.returncode, "more often than the 50% that it allows" in done.stdout) == (1, True)


@pytest.mark.parametrize(("rate", "fault", "code"), [("95%", "mostly", 0), ("0.05", "third", 1), ("2", "third", 2)])
def test_a_flaky_rule_may_state_its_rate(cli, faulty, tmp_path, rate, fault, code):
    (tmp_path / "rules.yaml").write_text(f"expect: [{{when: {{id: '*'}}, flaky: race, rate: {rate}}}]")
    assert cli("run", "--gtest", faulty, "--rules", "rules.yaml", FAULTS=f"{fault}@4", COUNTER="n").returncode == code


def test_every_report_names_flaky_tests(cli, faulty, tmp_path):
    (tmp_path / "rules.yaml").write_text("expect: [{when: {id: '*'}, flaky: race}]")
    done = cli("run", "--gtest", faulty, "--rules", "rules.yaml", "--out", "run", FAULTS="once@4", COUNTER="count")
    assert done.returncode == 0
    shown = {name: cli("report", "run", "--format", name).stdout for name in FORMATS}
    shown["merge"] = cli("merge", "run", "--out", "merged").stdout
    assert [name for name, text in shown.items() if "Many.Case4" not in text or "flaky" not in text] == []
    assert [each["test"] for each in json.loads(shown["json"])["flaky"]] == ["Many.Case4"]


@without_a_gpu
@pytest.mark.slow
def test_the_chip_is_checked_again_in_a_steps_own_environment(job):
    gpus = fake_gpus(job.folder / "sdk", ("gfx942", 1), ("gfx942", 1), ("gfx1100", 0))
    (job.folder / "test_it.py").write_text("def test_it(): pass")
    text = """
target: gfx942
env: {ROCR_VISIBLE_DEVICES: 0}
steps:
- {name: twin, run: "true", env: {ROCR_VISIBLE_DEVICES: 1}}
- {name: other, run: "true", env: {ROCR_VISIBLE_DEVICES: 2}}
- {name: hidden, run: "true", env: {HIP_VISIBLE_DEVICES: ""}}
- {name: overridden, run: "true", env: {HSA_OVERRIDE_GFX_VERSION: 11.0.0}}
- {name: ruled, pytest: test_it.py}
- {name: exports, run: 'echo ROCR_VISIBLE_DEVICES=2 >> $KERNELPROOF_ENV; test -z "$TRITON_INTERPRET"'}
- {name: later, run: "true"}
expect: [{when: {suite: ruled}, override: {env: [ROCR_VISIBLE_DEVICES=2]}, reason: more memory}]
"""
    assert job.run(text, TRITON_INTERPRET="1", **gpus) == 3
    assert [name for name, conclusion in job.steps.items() if conclusion == "success"] == ["machine", "twin", "exports"]
    assert "changes ROCR_VISIBLE_DEVICES, and then the chip is gfx1100, and gfx942 is wanted" in job.stdout


def test_rules_apply_to_the_tests_of_a_commands_results(job, cli):
    text = f"steps: [{{{XML_STEP}}}]\nexpect: [{{when: {{suite: unit, id: t2}}, xfail: known}}]"
    assert job.run(text, FAILED="1") == 0
    assert (job.outcomes("unit"), job.report["warnings"]) == ({"t1": "passed", "t2": "xfailed"}, [])
    assert cli("lint", "kernelproof.yaml").returncode == 0
    assert job.run(text, PASSED="2") == 1
    assert job.outcomes("unit")["t2"] == "xpassed"
    assert job.run(text, FAILED="2") == 1


def test_lint_finds_a_rule_for_a_step_that_has_no_tests(cli, tmp_path):
    (tmp_path / "job.yaml").write_text("steps: [{name: b, run: make}]\nexpect: [{when: {suite: b}, xfail: known}]")
    done = cli("lint", "job.yaml")
    assert (done.returncode, "dead-rule" in done.stdout) == (1, True)


def test_an_excused_failure_does_not_hide_the_tests_that_pytest_never_reached(job):
    (job.folder / "test_it.py").write_text("def test_known(): assert False\ndef test_new(): assert False")
    step = "{name: unit, run: pytest -x --junitxml=out.xml, results: out.xml}"
    assert job.run(f"steps: [{step}]\nexpect: [{{when: {{id: '*known'}}, xfail: known}}]") == 1
    assert "pytest stopped at a failure" in job.stdout


def test_an_excused_failure_does_not_explain_a_crash(job):
    step = "{name: unit, run: 'bash write.sh || exit 139', results: out.xml}"
    assert job.run(f"steps: [{step}]\nexpect: [{{when: {{id: t2}}, xfail: known}}]", FAILED="1") == 1
    assert "exit code 139" in job.stdout


def test_a_run_that_the_user_keeps_beside_the_jobs_is_left_alone(cli, tmp_path):
    (tmp_path / "cases.txt").write_text(ONE_CASE)
    assert cli("run", "cases.txt", "--backend", "numpy", "--out", ".kernelproof/cases").returncode == 0
    (tmp_path / "cases.txt").write_text("matmul:m=")
    assert cli("run", "cases.txt").returncode == 2
    assert by_id(tmp_path / ".kernelproof/cases").keys() == {f"{ONE_CASE},dtype=f32"}


def test_lint_reads_the_chips_and_the_rule_files_of_a_job(cli, tmp_path):
    (tmp_path / "chips.yaml").write_text("chips: [{name: gfx1260, like: gfx1250}]")
    (tmp_path / "bugs.yaml").write_text("expect: [{when: {target: gfx1260}, skip: hangs, until: 2020-01-01}]")
    (tmp_path / "job.yaml").write_text("chips: chips.yaml\nrules: bugs.yaml\nsteps: [{name: unit, gtest: t}]")
    done = cli("lint", "job.yaml", "--target", "gfx1260")
    assert (done.returncode, done.stdout.startswith("bugs.yaml:1: expired-rule")) == (1, True), done.stderr


def test_lint_does_not_pass_a_file_that_has_nothing_to_lint(cli, tmp_path):
    (tmp_path / "calls.log").write_text("hipblaslt-bench -m 8 -n 8 -k 8")
    done = cli("lint", "calls.log")
    assert (done.returncode, "nothing to lint" in done.stderr) == (2, True)


def test_tests_that_a_suite_has_lost_are_reported_as_removed(job):
    text = f"steps: [{{{XML_STEP}}}]\nexpect: [{{when: {{id: t1}}, xfail: known, symptom: NaN}}]"
    assert job.run(text, PASSED="3") == 0
    assert "`symptom` applies only to kernel cases" in job.report["warnings"][0]
    assert job.run(text, PASSED="1") == 1
    assert {test["test"]: test["change"] for test in job.report["tests"]} == {"t2": "removed", "t3": "removed"}


@pytest.mark.slow
def test_a_rule_file_has_one_name_whichever_folder_a_step_runs_in(job, faulty):
    (job.folder / "ci/sub").mkdir(parents=True)
    (job.folder / "ci/write.sh").write_text(WRITE_XML)
    (job.folder / "ci/bugs.yaml").write_text(
        "- {when: {id: t1}, flaky: races}\n- {when: {id: gone}, skip: no such test}\n"
    )
    steps = f"[{{{XML_STEP}}}, {{name: native, gtest: {faulty}, cwd: sub}}]"
    (job.folder / "ci/lane.yaml").write_text(f"rules: bugs.yaml\nsteps: {steps}")
    assert job.run("", "ci/lane.yaml", "--json") == 0
    assert json.loads(job.stdout)["warnings"] == ["ci/bugs.yaml:2: this rule matches no test"]

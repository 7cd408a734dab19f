"""Whole jobs: their outcome, their failed step and each test's status."""

import json
import os
import shutil
import signal
import subprocess

import pytest
from code_objects import needs_clang
from jobs import Job, environment, webhook
from support import EXAMPLES, journal, program, rocminfo, why_no_gpu

PYTEST = """
import os, pathlib, time

def test_first(): pass

def test_second():
    pathlib.Path("reached").touch()
    exec(os.environ.get("SECOND", "pass"))

def test_third(): pass
"""
XML = 'echo \'<testsuite><testcase classname="a" name="b"/></testsuite>\' > '

ONE_TEST = json.dumps({"name": "one", "run": f"{XML}one.xml", "results": "one.xml"})


@pytest.fixture
def job(tmp_path):
    (tmp_path / "test_it.py").write_text(PYTEST)
    return Job(tmp_path)


@needs_clang
@pytest.mark.slow
def test_the_example_lane(gtest_build, tmp_path):
    shutil.copytree(EXAMPLES / "lane", tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("build", ".*"))
    gtest_build.lend_to(tmp_path)
    job, cache = Job(tmp_path), {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    with webhook() as (url, received):
        assert job.run("", WEBHOOK_URL=url, KERNELPROOF_EVENT="nightly", **cache) == 0, job.stderr
        counts = {name: len(job.outcomes(name)) for name in job.steps}
        assert counts == {"host": 1, "kernels": 2, "layout": 1, "axpy": 6, "bindings": 2, "generator": 4, "gemm": 8}
        (tmp_path / "axpy.cc").write_text((tmp_path / "axpy.cc").read_text().replace("i < n", "i < n && i < 64"))
        assert job.run("", WEBHOOK_URL=url, KERNELPROOF_EVENT="nightly", **cache) == 1
    first, second = received
    assert (first["ok"], first["tests"], second["outcome"], second["failed_step"]) == (True, [], "tests_failed", "axpy")
    assert [(each["test"], each["status"], each["new"]) for each in second["tests"]] == [
        ("Axpy/Lengths.AddsEveryElement/4", "failing", True)
    ]
    for secret in ("MI999X", "falcon-b0", "512 GB", "hook-token", "duration_s"):
        assert secret not in job.everything() + json.dumps(received).replace('"duration_s": null', "")


@pytest.mark.parametrize(("fault", "status"), [("alarm", "timeout"), ("segv", "crashed")])
def test_a_gtest_that_dies_loses_no_other(fault, status, faulty, job):
    steps = f"steps:\n- {{name: g, gtest: {faulty}, triage: 0, env: {{FAULTS: {fault}@3}}}}\n- {{name: z, run: 'true'}}"
    assert job.run(steps) == 1
    assert (job.verdict, job.steps) == (("tests_incomplete", "g"), {"g": "failure", "z": "success"})
    assert job.outcomes("g") == {f"Many.Case{number}": "passed" for number in range(10)} | {"Many.Case3": status}
    # With no previous run, nothing is known to be new.
    assert [(each["status"], bool(each["new"])) for each in job.report["tests"]] == [(status, False)]


@pytest.mark.slow
def test_a_pytest_that_hangs(job):
    assert job.run("steps: [{name: p, pytest: test_it.py, timeout: 2s, triage: 0}]", SECOND="time.sleep(99)") == 1
    assert job.verdict == ("tests_incomplete", "p")
    assert list(job.outcomes("p").values()) == ["passed", "timeout", "passed"]


@pytest.mark.slow
def test_a_pytest_run_that_dies_before_its_summary(job):
    run = "pytest -k first --junitxml=one.xml; pytest --junitxml=two.xml"
    assert job.run(f"steps: [{{name: t, run: '{run}', results: [one.xml, two.xml]}}]", SECOND="os._exit(0)") == 1
    assert job.verdict == ("tests_incomplete", "t")
    assert list(job.outcomes("t").values()) == ["passed"]
    assert "it wrote no two.xml" in job.stdout


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("true", "old.xml is stale"),
        ("rm old.xml", "it wrote no *.xml"),
        ("echo '<testsuite/>' > old.xml", "old.xml holds no tests"),
        (": > old.xml", "old.xml"),
        (f"{XML}old.xml; exit 4", "exit code 4, which no failed test in its results explains"),
        (f"{XML}old.xml; sleep 99", "no end within its time limit"),
    ],
)
@pytest.mark.slow
def test_results_that_prove_nothing_fail_their_step(command, reason, job):
    (job.folder / "old.xml").write_text('<testsuite><testcase classname="a" name="b"/></testsuite>')
    assert job.run(f"steps:\n- name: t\n  results: '*.xml'\n  timeout: 1s\n  run: |\n    {command}") == 1
    assert job.verdict == ("tests_incomplete", "t")
    assert reason in job.stdout


@pytest.mark.skipif(not why_no_gpu(), reason="there is a GPU")
def test_with_no_gpu_nothing_is_built(job):
    assert job.run("target: gfx942\nsteps: [{name: b, run: touch built}]\ncleanup: [{name: c, run: touch tidy}]") == 3
    assert job.verdict == ("setup_failed", "machine")
    assert job.steps == {"machine": "failure", "b": "skipped", "c": "success"}
    assert job.outcomes("b") == {"(step)": "not-run"}
    assert "no GPU is visible" in job.stdout
    assert not (job.folder / "built").exists()


@pytest.mark.skipif(not why_no_gpu(), reason="there is a GPU")
@pytest.mark.slow
def test_the_chip_is_checked_in_the_jobs_own_environment(job):
    program(job.folder / "sdk", "rocminfo", rocminfo(("gfx942", 1)))
    text = """
target: gfx942
host: {one_gpu: true}
setup: [{name: rocm, run: 'echo "PATH=$PWD/sdk:$PATH" >> $KERNELPROOF_ENV'}]
compiler: {found: echo clang abc, expected: "${LOOKUP}"}
steps: [{name: b, run: 'test "$ROCR_VISIBLE_DEVICES" = 0'}]
"""
    assert job.run(text, "--step", "b", RUNNER_NAME="box-gpu0", LOOKUP="echo def") == 0, job.stderr
    assert "compiler is not the expected one" in job.stderr
    assert job.run(text, LOOKUP="false") == 3
    assert job.verdict == ("setup_failed", "machine")
    assert "could not be looked up" in job.stderr


def test_a_step_runs_if_what_it_needs_has_passed(job):
    (job.folder / "sub").mkdir()
    text = """
env: {Greeting: hello}
steps:
- {name: a, run: 'echo "WHERE=sub" >> $KERNELPROOF_ENV'}
- {name: b, run: false | cat}
- {name: c, run: touch c, needs: [a, b]}
- {name: d, run: touch d, needs: c}
- {name: e, run: echo $TEXT > e, needs: a, cwd: "${WHERE}", env: ["TEXT=${Greeting} there"]}
- {name: f, gtest: "${UNSET}/tests"}
"""
    assert job.run(text) == 3
    assert list(job.steps.values()) == ["success", "failure", "skipped", "skipped", "success", "failure"]
    assert job.verdict == ("setup_failed", "b")
    assert (job.folder / "sub/e").read_text() == "hello there\n"
    assert "${UNSET} is not set" in job.stdout


@pytest.mark.parametrize("stop", [signal.SIGINT, "--cancel"])
@pytest.mark.slow
def test_after_cancellation_only_the_clean_up_and_the_report_happen(stop, job):
    text = "steps: [{name: p, pytest: test_it.py}, {name: q, run: touch q}]\ncleanup: [{name: c, run: touch tidy}]"
    process = job.start(text, SECOND="time.sleep(99)")
    job.wait_for("reached")
    if stop == "--cancel":
        assert (job.run("", stop), process.poll()) == (0, 1)
    else:
        process.send_signal(stop)
    assert job.finish(process) == 1
    assert (job.verdict, job.steps) == (("cancelled", "p"), {"p": "cancelled", "q": "skipped", "c": "success"})
    assert list(job.outcomes("p").values()) == ["passed", "not-run", "not-run"]
    assert not (job.folder / "q").exists()
    assert not (job.folder / ".kernelproof/history").exists()


def test_a_killed_job_is_not_green(job, cli):
    process = job.start("steps: [{name: a, run: 'true'}, {name: b, run: touch reached; exec sleep 99}]")
    job.wait_for("reached")
    process.kill()
    job.finish(process)
    report = json.loads(cli("report", job.out, "--format", "json").stdout)
    assert (report["outcome"], report["failed_step"]) == ("tests_incomplete", "b")


@pytest.mark.slow
def test_a_step_past_its_total_limit_keeps_what_it_found(cold_starts, job):
    text = "steps: [{name: p, pytest: test_it.py, total_timeout: 8s}, {name: q, run: 'true'}]"
    assert job.run(text, SECOND="time.sleep(99)") == 1
    assert (job.verdict, job.steps["q"]) == (("tests_incomplete", "p"), "success")
    assert list(job.outcomes("p").values()) == ["passed", "not-run", "not-run"]


@pytest.mark.slow
def test_kernel_cases_have_their_rules_lines_and_pictures(job):
    text = f"""
scrub: true
steps:
- name: k
  backend: [numpy, "{EXAMPLES}/kernels.py:tiled_with_bug"]
  device: cpu
  triage: 0
  cases:
  - {{op: matmul, m: [128, 300], n: 300, k: 1000}}
- {{name: u, backend: "{EXAMPLES}/kernels.py:tiled", allow: unsupported, cases: [../{job.folder.name}/some.txt]}}
expect:
- {{when: {{backend: numpy, m: 128}}, skip: slow}}
- {{when: {{suite: u, m: 5}}, skip: nowhere}}
"""
    (job.folder / "some.txt").write_text("matmul:m=8,n=8,k=8")
    assert job.run(text) == 1
    assert (job.verdict, job.steps["u"]) == (("tests_failed", "k"), "success")
    assert list(job.outcomes("k/numpy").values()) == ["skipped", "passed"]
    (failed,) = (line for line in journal(job.out) if line["outcome"] == "failed")
    assert (failed["source"], failed["picture"]["rows"][-1][0] != ".") == ("kernelproof.yaml:9", True)
    assert "40 terms are missing" in failed["detail"]
    assert "values are wrong" in failed["reason"]
    assert "kernelproof.yaml:13: this rule matches no test" in job.stderr


@pytest.mark.parametrize(
    ("event", "asked", "sent"),
    [("nightly", "", 1), ("manual", "", 0), ("manual", "true", 1), ("pull_request", "true", 0)],
)
def test_the_report_is_sent_nightly_or_on_request_and_never_for_a_pull_request(event, asked, sent, job):
    summary = job.folder / "summary.md"
    with webhook() as (url, received):
        variables = {"KERNELPROOF_EVENT": event, "KERNELPROOF_SEND": asked, "GITHUB_STEP_SUMMARY": str(summary)}
        text = f"steps: [{{name: leak, run: env; echo ::error::x}}, {ONE_TEST}]"
        assert job.run(text, WEBHOOK_URL=url, **variables) == 0
    assert len(received) == sent
    assert "hook-token" not in job.everything()
    assert "\n::error" not in job.stderr
    assert "leak" in summary.read_text()
    assert (job.folder / ".kernelproof/history").exists() == (event == "nightly")


@pytest.mark.slow
def test_a_night_with_a_broken_build_does_not_make_old_failures_new(job):
    text = f"""
steps:
- {{name: build, run: 'test -z "$BROKEN"'}}
- {{name: p, pytest: test_it.py, triage: 0, needs: build}}
- name: x
  results: x.xml
  run: {XML}x.xml
expect: [{{when: {{suite: build}}, skip: no effect}}]
"""
    for broken, status in (("", 1), ("1", 3), ("", 1)):
        assert job.run(text, SECOND="assert 0", BROKEN=broken) == status
    assert [each["change"] for each in job.report["tests"]] == ["existing"]
    assert "is for the suite build, but no step with tests" in job.stderr
    assert job.run(text, "--step", "x") == 0
    assert (job.report["tests"], "only part of the job, without build, p" in job.stdout) == ([], True)


def test_a_second_interrupt_stops_the_clean_up(job):
    process = job.start("steps: [{name: a, run: touch a; sleep 99}]\ncleanup: [{name: c, run: touch c; sleep 99}]")
    for name in "ac":
        job.wait_for(name)
        process.send_signal(signal.SIGINT)
    assert (job.finish(process), job.steps) == (1, {"a": "cancelled", "c": "cancelled"})


def test_a_closed_stdout_changes_no_outcome(job):
    process = job.start(f"steps: [{ONE_TEST}]")
    process.stdout.close()
    with process:
        assert process.wait() == 0


@pytest.mark.parametrize(
    ("command", "second"),
    [
        ("pytest -q test_it.py", "raise KeyboardInterrupt"),
        ("pytest -q test_it.py", "import pytest; pytest.exit('no GPU')"),
        ("pytest -q test_it.py; true", "import atexit; atexit.register(os.kill, os.getpid(), 11)"),
        ("tox -q", "pass"),
    ],
)
@pytest.mark.slow
def test_a_log_whose_tests_passed_and_whose_run_did_not_is_red(command, second, job, cli):
    commands = "pytest -q test_it.py\n  pytest --no-such-flag"
    (job.folder / "tox.ini").write_text(
        f"[testenv]\nskip_install = true\nallowlist_externals = pytest\ncommands = {commands}"
    )
    with (job.folder / "log").open("w") as log:
        variables = environment(SECOND=second)
        subprocess.run(["bash", "-c", command], cwd=job.folder, env=variables, stdout=log, stderr=log, check=False)
    done = cli("report", "log", "--format", "json")
    assert json.loads(done.stdout)["outcome"] == "tests_incomplete", (job.folder / "log").read_text()


def test_a_failed_send_only_warns(job):
    with webhook() as (url, _):
        pass
    assert job.run(f"steps: [{ONE_TEST}]", WEBHOOK_URL=url, KERNELPROOF_EVENT="nightly") == 0
    assert "warning" in job.stderr
    assert "127.0.0.1" not in job.everything()


@pytest.mark.skipif(os.geteuid(), reason="only root can change an owner")
def test_the_workspace_is_handed_back_after_a_failure(job):
    os.chown(job.folder, 1234, 1234)
    assert job.run("host: {hand_back: true}\nsteps: [{name: a, run: mkdir d; touch d/f; false}]") == 3
    assert {path.lstat().st_uid for path in job.folder.rglob("*")} == {1234}


def test_a_gtest_process_always_gets_to_its_tear_down(faulty, job):
    step = f"{{name: g, gtest: {faulty}, workers: 2, env: [SLOW_MS=1000, 'FAULTS=leak@0,slow@1']}}"
    assert job.run(f"steps: [{step}]") == 1
    assert "the global tear-down failed" in job.stdout


def test_pytest_runs_in_the_venv_that_a_step_has_activated(job):
    activate = 'python -m venv --without-pip v && echo "VIRTUAL_ENV=$PWD/v" >> $KERNELPROOF_ENV'
    assert job.run(f"steps:\n- name: v\n  run: {activate}\n- {{name: p, pytest: test_it.py}}") == 3
    assert f"install it with: {job.folder}/v/bin/python -m pip install pytest" in job.report["steps"][1]["reason"]


@pytest.mark.slow
def test_what_may_not_do_what_it_seems_to_is_named(faulty, job):
    steps = f"[{{name: g, gtest: {faulty}, filter: 'Many.Case1:Typo.*'}}, {{name: p, pytest: --junitxml=j.xml}}]"
    assert job.run(f"steps: {steps}\nexpect: [{{when: {{version: {{mylib: 2}}}}, skip: old}}]") == 0
    for told in (job.stderr, " ".join(job.report["warnings"])):
        assert "select no test: Typo.*" in told
        assert "--junitxml will cover only one process" in told
    assert "the version of mylib is not known" in job.report["warnings"][1]


def test_a_job_writes_over_none_of_the_users_files(job, tmp_path):
    (tmp_path / "junit.xml").write_text("mine")
    assert job.run("version: 1\nsteps: [{name: a, run: 'true'}]", "--out", ".") == 2
    assert (tmp_path / "junit.xml").read_text() == "mine"


def test_a_dry_run_names_a_rule_for_no_step(job):
    text = "version: 1\nsteps: [{name: unit, pytest: .}]\nexpect: [{when: {suite: unti}, skip: slow}]"
    assert (job.run(text, "--dry-run"), "is for the suite unti" in job.stdout) == (0, True)

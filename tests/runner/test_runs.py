"""Runs that are stopped, resumed and rerun."""

import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
import warm_start
from support import COMMAND, by_id, journal, not_passed

from kernelproof.results.outcome import Outcome
from kernelproof.runner.batch import Limits
from kernelproof.runner.drivers.pytest import PytestDriver
from kernelproof.runner.sharing import Sharing, worker_environments
from kernelproof.runner.slots import Slot
from kernelproof.runner.supervisor import Supervisor, Workers


def workers_of(program):
    return [each for each in psutil.process_iter(["exe"]) if each.info["exe"] == str(program)]


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def interrupt(arguments, folder, when, **environment):
    with subprocess.Popen(
        [*COMMAND, "run", *arguments, "--out", "run"], cwd=folder, env=os.environ | environment
    ) as process:
        wait_until(when)
        process.terminate()
    return process.returncode


def test_an_interrupted_tear_down_is_not_green(cli, faulty, tmp_path):
    def all_passed():
        return (tmp_path / "run/results.jsonl").exists() and (tmp_path / "run/results.jsonl").read_text().count(
            "\n"
        ) == 10

    assert interrupt(["--gtest", faulty], tmp_path, all_passed, WITH="HangAtEnd") == 1
    assert cli("report", "run").returncode == 1
    assert cli("merge", "run", "--out", "merged").returncode == 1


POISONED = """
import pathlib, time, pytest
lost = []

@pytest.mark.xfail
def test_poison():
    lost.append(1)
    assert 0

def test_victim():
    assert not lost
    if not pathlib.Path("fresh").exists():
        pathlib.Path("fresh").touch()
        time.sleep(60)
"""


@pytest.mark.slow
def test_an_interruption_does_not_erase_a_failure_that_was_in_doubt(cli, tmp_path):
    (tmp_path / "test_it.py").write_text(POISONED)
    interrupt(["--pytest", "."], tmp_path, (tmp_path / "fresh").exists)
    assert cli("run", "--pytest", ".", "--out", "run", "--resume").returncode == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
@pytest.mark.slow
def test_a_signal_leaves_no_child_and_a_journal_to_resume(cli, faulty, tmp_path, number):
    arguments = ["run", "--gtest", str(faulty), "--out", "run", "--triage", "0"]
    results = tmp_path / "run/results.jsonl"
    environment = os.environ | {
        "FAULTS": "fail@1,hang@4" + ",orphan@3" * (number != signal.SIGKILL),
        "TMPDIR": str(tmp_path),
    }
    with subprocess.Popen([*COMMAND, *arguments], cwd=tmp_path, env=environment, stdout=subprocess.DEVNULL) as process:
        wait_until(lambda: results.exists() and results.read_text().count("\n") == 4)
        process.send_signal(number)
    wait_until(lambda: not workers_of(faulty))
    if number != signal.SIGKILL:
        assert process.returncode == 1
        assert list(not_passed(tmp_path / "run").values()) == ["failed"] + ["not-run"] * 6
    with results.open("a") as file:
        file.write('{"suite":"faulty","id":"Many.Ca')
    done = cli(*arguments, "--resume", EVERY="trace", TRACE=str(tmp_path / "trace"))
    assert (done.returncode, not_passed(tmp_path / "run")) == (1, {"Many.Case1": "failed"})
    assert (tmp_path / "trace").read_text().count("in") == 6


KILLED_AT_A_FORK = """
import os, signal, time
from kernelproof.processes import Child

def kill_the_parent(parent=os.getpid()):
    os.kill(parent, signal.SIGKILL)
    while os.getppid() == parent:
        time.sleep(0.001)

os.register_at_fork(after_in_child=kill_the_parent)
Child(["touch", "it-ran"], os.environ, None, [os.dup(1)])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ties a process to its parent")
def test_a_worker_does_not_start_if_its_supervisor_is_killed_as_it_forks(tmp_path):
    # The worker holds a copy of stdout, so this waits for its end too.
    done = subprocess.run([sys.executable, "-c", KILLED_AT_A_FORK], cwd=tmp_path, capture_output=True, check=False)
    assert done.returncode == -signal.SIGKILL
    assert not (tmp_path / "it-ran").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda each: each.name)
def test_a_resumed_run_sees_the_tear_down_of_the_process_that_was_stopped(cli, faulty, tmp_path, number):
    arguments = ["run", "--gtest", str(faulty), "--out", "run"]
    results = tmp_path / "run/results.jsonl"
    environment = os.environ | {"CASES": "250", "FAULTS": "leak@101,hang@104", "TMPDIR": str(tmp_path)}
    with subprocess.Popen([*COMMAND, *arguments], cwd=tmp_path, env=environment, stdout=subprocess.DEVNULL) as process:
        wait_until(lambda: results.exists() and results.read_text().count("\n") == 104)
        process.send_signal(number)
    done = cli(*arguments, "--resume", CASES="250", FAULTS="leak@101")
    assert (done.returncode, "the global tear-down failed" in done.stdout) == (1, True)
    assert "100 tests already have an outcome" in done.stderr  # The first batch had ended.
    assert (len(journal(tmp_path / "run")), (tmp_path / "run/running.json").exists()) == (250, False)


LEAKY = """
import pathlib, time, pytest

@pytest.fixture(scope="SCOPE")
def held():
    buffers = []
    yield buffers
    assert not buffers, "a leak"

def test_leaks(held):
    held.append(1)

@pytest.mark.xfail(XFAIL, reason="it puts a later failure in doubt")
def test_between():
    assert not XFAIL

def test_last(held):
    if not pathlib.Path("waiting").exists() and not (XFAIL and held):
        pathlib.Path("waiting").touch()
        time.sleep(60)
"""


@pytest.mark.parametrize(
    ("number", "scope", "xfail"),
    [(signal.SIGINT, "module", False), (signal.SIGKILL, "session", False), (signal.SIGKILL, "session", True)],
    ids=["interrupted", "killed", "killed-in-doubt"],
)
@pytest.mark.slow
def test_a_resumed_run_sees_the_tear_down_of_pytests_fixtures(cli, tmp_path, number, scope, xfail):
    (tmp_path / "test_it.py").write_text(LEAKY.replace("SCOPE", scope).replace("XFAIL", str(xfail)))
    arguments = ["run", "--pytest", ".", "--out", "run", "--triage", "0"]
    results, environment = tmp_path / "run/results.jsonl", os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([*COMMAND, *arguments], cwd=tmp_path, env=environment, stdout=subprocess.DEVNULL) as process:
        wait_until(lambda: (tmp_path / "waiting").exists() and results.read_text().count("\n") == 2)
        process.send_signal(number)
    assert cli(*arguments, "--resume").returncode == 1
    assert "a leak" in by_id(tmp_path / "run")["test_it.py::test_last"]["detail"]
    assert (len(journal(tmp_path / "run")), (tmp_path / "run/running.json").exists()) == (3, False)


def test_a_long_pytest_process_ends_with_its_file_so_that_a_resume_repeats_little(tmp_path):
    (tmp_path / "test_a.py").write_text("import time\ndef test_1(): time.sleep(1)\ndef test_2(): pass")
    (tmp_path / "test_b.py").write_text("def test_1(): pass\ndef test_2(): pass")
    tests = [f"test_{name}.py::test_{number}" for name in "ab" for number in (1, 2)]
    slots = [Slot(each, tmp_path) for each in worker_environments(Sharing(workers=1), os.environ)]
    workers = Workers(slots, Limits(test_s=60), lambda: None, longest_batch_s=0)
    findings, held = [], []
    driver = PytestDriver("pytest", ("test_a.py", "test_b.py"), cwd=tmp_path)
    Supervisor(driver, workers, 1, findings.append, pytest.fail, running=held.append).run(tests)
    assert [(each.verdict.id, each.verdict.outcome) for each in findings] == [(test, Outcome.PASSED) for test in tests]
    assert held == [tests, [], tests[2:], []]


def test_a_failed_test_does_not_explain_an_error_at_the_end_of_pytests_session(cli, tmp_path):
    (tmp_path / "conftest.py").write_text("def pytest_sessionfinish(): assert not __import__('os').getenv('LEAK')")
    (tmp_path / "test_it.py").write_text("import os\ndef test_it():\n    os.environ['LEAK'] = '1'\n    assert 0")
    assert "a process ended badly after its last test" in cli("run", "--pytest", ".", "--triage", 0).stdout


@pytest.mark.slow
def test_50_runs_killed_at_random_moments_all_end_with_one_line_for_each_test(faulty, tmp_path):
    rng, cut_short = random.Random(0), 0
    faults = "slow@100,segv@200,slow@400,fail@500,slow@700,skip@800,slow@900,exit0@1500,slow@1900"
    expected = {
        "Many.Case200": "crashed",
        "Many.Case500": "failed",
        "Many.Case800": "skipped",
        "Many.Case1500": "crashed",
    }
    environment = os.environ | {"CASES": "2000", "FAULTS": faults, "SLOW_MS": "40", "TMPDIR": str(tmp_path)}
    for number in range(50):
        folder = tmp_path / f"run{number}"
        command = [*COMMAND, "run", "--gtest", faulty, "-j", "2", "--triage", "1", "--out", folder, "--resume"]
        with subprocess.Popen(
            command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as process:
            if number % 10:  # Otherwise, perhaps before it has written anything.
                wait_until(folder.exists)
            time.sleep(rng.uniform(0, 0.3))
            process.kill()
        results = folder / "results.jsonl"
        cut_short += not results.exists() or results.read_text().count("\n") < 2000
        resumed = subprocess.run(command, env=warm_start.environment(**environment), capture_output=True, check=False)
        assert resumed.returncode == 1
        assert len(journal(folder)) == 2000
        assert not_passed(folder) == expected
    assert cut_short >= 10


def test_resume_refuses_another_plan(cli, faulty, tmp_path):
    cli("run", "--gtest", faulty, "--out", "run")
    done = cli("run", "--gtest", faulty, "--out", "run", "--resume", CASES="11")
    assert (done.returncode, len(journal(tmp_path / "run"))) == (2, 10)
    assert cli("run", "--gtest", faulty, "--out", "run", "--resume", "--env", "A=1").returncode == 2
    assert cli("run", "--gtest", shutil.copy(faulty, tmp_path), "--out", "run", "--resume").returncode == 2


def test_a_bad_end_is_not_forgotten_by_a_resume(cli, faulty):
    cli("run", "--gtest", faulty, "--out", "run", WITH="Exit7")
    assert cli("run", "--gtest", faulty, "--out", "run", "--resume").returncode == 1


def test_rerun_failed_runs_what_did_not_pass(cli, faulty, tmp_path):
    cli("run", "--gtest", faulty, "--out", "first", "--triage", 0, FAULTS="fail@1,skip@2,segv@3")
    assert cli("run", "--gtest", faulty, "--out", "second", "--rerun-failed", "first").returncode == 0
    assert list(by_id(tmp_path / "second")) == ["Many.Case1", "Many.Case3"]
    assert cli("run", "--gtest", faulty, "--rerun-failed", "second").returncode == 3


@pytest.mark.slow
def test_rerun_failed_loses_no_earlier_failure(cli, faulty, tmp_path):
    (tmp_path / "test_it.py").write_text("import no_such_module")
    cli("run", "--pytest", ".", "--gtest", faulty, "--out", "first", "--triage", 0, WITH="Exit7")
    (tmp_path / "test_it.py").write_text("def test_it(): assert 0")
    done = cli("run", "--pytest", ".", "--out", "second", "--rerun-failed", "first", "--triage", 0)
    assert not_passed(tmp_path / "second") == {"test_it.py::test_it": "failed"}
    assert "no longer list them: faulty: Many.Case0 and 9 more" in done.stderr
    assert cli("run", "--gtest", faulty, "--rerun-failed", "first", WITH="Exit7").returncode == 1


@pytest.mark.slow
def test_a_journal_that_cannot_grow_is_a_clear_error_and_can_be_resumed(cli, tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import pytest\n@pytest.mark.parametrize('n', range(200))\ndef test_it(n): pass"
    )
    arguments = ["run", "--pytest", "test_it.py -p no:cacheprovider", "--out", "run"]
    done = subprocess.run(
        [*COMMAND, *arguments],
        cwd=tmp_path,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000)),
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, done.stderr.splitlines()[-1][:40]) == (3, "kernelproof: cannot write to run: File t")
    assert "add --resume" in done.stderr
    assert cli(*arguments, "--resume").returncode == 0
    assert len(by_id(tmp_path / "run")) == 200


@pytest.mark.parametrize(
    "flags", ["--shard 0/2", "--shard 3/2", "--resume", "--env X", "--base a --base b", "-j 0", "--cwd nowhere"]
)
def test_bad_flags_are_exit_2(cli, faulty, flags):
    assert cli("run", "--gtest", faulty, *flags.split()).returncode == 2


def test_a_run_with_every_option_of_a_check_opens_again(cli):
    options = "--repeat 2 --seed 3 --compare host --reference full --declare tf32 --solutions all --time --out run"
    command = ("run", "matmul:m=4,n=4,k=8,dtype=f32", "--backend", "numpy", *options.split())
    assert [cli(*each).returncode for each in (command, (*command, "--resume"), ("report", "run"))] == [0, 0, 0]

"""Triage, resuming, and shards."""

import os
import random
import resource
import shutil
import signal
import subprocess
import time
from itertools import chain

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import COMMAND, by_id, journal, not_passed

from kernelproof.plan.shards import select_shard
from kernelproof.results.outcome import Outcome
from kernelproof.runner.batch import Limits
from kernelproof.runner.drivers.cases import CasesDriver
from kernelproof.runner.drivers.pytest import PytestDriver
from kernelproof.runner.pool import Pool
from kernelproof.runner.sharing import Sharing, worker_environments
from kernelproof.runner.slots import Slot
from kernelproof.runner.standby import Choice
from kernelproof.runner.supervisor import Supervisor, Workers


def workers_of(program):
    return [each for each in psutil.process_iter(["exe"]) if each.info["exe"] == str(program)]


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_triage_tells_the_kinds_apart_and_turns_nothing_green(cli, faulty, tmp_path):
    faults = "company@1,segv@3,third@6"
    no_gpu = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    done = cli("run", "--gtest", faulty, "--out", "run", FAULTS=faults, COUNTER=str(tmp_path / "count"), **no_gpu)
    lines = by_id(tmp_path / "run")
    assert not_passed(tmp_path / "run") == {"Many.Case1": "failed", "Many.Case3": "crashed", "Many.Case6": "failed"}
    assert (
        lines["Many.Case1"]["triage"]
        == "fails only in company: 0 of 3 runs alone; fails in 3 of 3 runs after Many.Case0"
    )
    assert lines["Many.Case3"]["triage"] == "always fails: 3 of 3 runs alone"
    assert lines["Many.Case6"]["triage"] == "intermittent: fails in 1 of 3 runs alone (33%)"
    assert done.returncode == 1
    assert "TRIAGE Many.Case6: intermittent" in done.stdout


def test_triage_stays_within_its_budget(cli, faulty, tmp_path):
    cli("run", "--gtest", faulty, "--out", "run", "--triage-budget", 0, EVERY="fail")
    assert {line["triage"] for line in journal(tmp_path / "run")} == {"not rerun: the triage budget was spent"}


@pytest.mark.slow
def test_a_base_build_says_whether_a_failure_is_new(cli, faulty, tmp_path):
    base = tmp_path / "base"
    base.write_text(f'#!/bin/sh\nCASES=5 FAULTS=fail@2 exec {faulty} "$@"\n')
    base.chmod(0o755)
    variables = {"COUNTER": "counter", "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    cli("run", "--gtest", faulty, "--base", base, "--out", "run", FAULTS="once@1,fail@2,fail@3,fail@7", **variables)
    assert [by_id(tmp_path / "run")[f"Many.Case{number}"]["triage"].rpartition("; ")[2] for number in (2, 3, 7, 1)] == [
        "not new: fails in 3 of 3 runs on the base, and fails in 3 of 3 runs here",
        "new: passes in 7 of 7 runs on the base, and fails in 3 of 3 runs here",
        "new: the base has no such test, skips it or expects it to fail",
        "no verdict on the base: alone it passes on both builds",
    ]
    assert "4 failing (2 new)" in cli("report", "run").stdout


@pytest.mark.slow
def test_a_pytest_base_is_a_folder(cli, tmp_path):
    for folder, value in (("old", 1), ("new", 0)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "test_it.py").write_text(f"def test_it(): assert {value}")
    assert "probably new: passes" in cli("run", "--pytest", ".", "--cwd", "new", "--base", "old", "--triage", 1).stdout


STUCK_FIRST = """
import pathlib, time, pytest

@pytest.mark.parametrize("number", range(20))
def test_it(number):
    pathlib.Path(f"ran-{number}").touch(exist_ok=False)
    while number == 0 and not pathlib.Path("ran-9").exists():
        time.sleep(0.01)
"""


def test_pytests_behind_a_slow_one_move_to_an_idle_worker(cli, tmp_path):
    (tmp_path / "test_it.py").write_text(STUCK_FIRST)
    done = cli("run", "--pytest", ".", "-j", 2, "--timeout", 30, "--triage", 0)
    assert (done.returncode, "20 passed" in done.stdout) == (0, True)


def test_gtests_that_are_not_handed_out_yet_go_to_the_idle_worker(cli, faulty, tmp_path):
    flags = ("-j", 2, "--timeout", 2, "--triage", 0, "--out", "run")
    cli("run", "--gtest", faulty, *flags, CASES="100", FAULTS="hang@0")
    assert not_passed(tmp_path / "run") == {"Many.Case0": "timeout"}
    assert [line["id"] for line in journal(tmp_path / "run")].index("Many.Case0") > 60


@given(count=st.integers(1, 3000), workers=st.integers(1, 9), test_s=st.floats(0, 10), startup_s=st.floats(0, 100))
def test_the_pool_hands_out_each_test_once(count, workers, test_s, startup_s):
    tests = list(map(str, range(count)))
    pool = Pool(tests, workers, largest=500)
    batches = pool.take(workers, startup_s)
    while pool:
        pool.record(len(batches[-1]), test_s * len(batches[-1]))
        batches += pool.take(1, startup_s)
    assert all(batches)
    assert sorted(test for batch in batches for test in batch) == sorted(tests)


@pytest.mark.parametrize("stride", [1, 2])
def test_three_neighbours_never_share_a_first_batch(stride):
    first, _ = map(set, Pool(range(20_000), workers=2, largest=10_000).take(2, 0.3))
    assert {len(first.intersection(range(at, at + 3 * stride, stride))) for at in range(19_990)} == {1, 2}


def test_batches_of_slow_tests_shrink_towards_the_end():
    pool = Pool(list(map(str, range(100))), workers=2, largest=500)
    sizes = [len(batch) for batch in pool.take(2, 0.3)]
    while pool:
        pool.record(sizes[-1], 2.0 * sizes[-1])
        sizes += map(len, pool.take(1, 0.3))
    assert sizes == sorted(sizes, reverse=True)
    assert (sizes[0], sizes[-1]) == (25, 1)


def interrupt(arguments, folder, when, **environment):
    with subprocess.Popen(
        [*COMMAND, "run", *arguments, "--out", "run"], cwd=folder, env=os.environ | environment
    ) as process:
        wait_until(when)
        process.terminate()
    return process.returncode


@pytest.mark.slow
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
        assert subprocess.run(command, env=environment, capture_output=True, check=False).returncode == 1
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


def test_rerun_failed_loses_no_earlier_failure(cli, faulty, tmp_path):
    (tmp_path / "test_it.py").write_text("import no_such_module")
    cli("run", "--pytest", ".", "--gtest", faulty, "--out", "first", "--triage", 0, WITH="Exit7")
    (tmp_path / "test_it.py").write_text("def test_it(): assert 0")
    done = cli("run", "--pytest", ".", "--out", "second", "--rerun-failed", "first", "--triage", 0)
    assert not_passed(tmp_path / "second") == {"test_it.py::test_it": "failed"}
    assert "no longer list them: faulty: Many.Case0 and 9 more" in done.stderr
    assert cli("run", "--gtest", faulty, "--rerun-failed", "first", WITH="Exit7").returncode == 1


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
    assert cli(*arguments, "--resume").returncode == 0
    assert len(by_id(tmp_path / "run")) == 200


@given(tests=st.lists(st.text(), unique=True), count=st.integers(1, 16), order=st.randoms())
def test_each_test_lands_in_exactly_one_shard_however_a_host_lists_them(tests, count, order):
    shards = [select_shard(order.sample(tests, len(tests)), index, count) for index in range(1, count + 1)]
    assert sorted(chain.from_iterable(shards)) == sorted(tests)
    assert max(map(len, shards)) - min(map(len, shards)) <= 1


@pytest.fixture
def shards(cli, faulty):
    for index in (1, 2, 3):
        cli("run", "--gtest", faulty, "--shard", f"{index}/3", "--out", f"s{index}", "--triage", 0, FAULTS="segv@4")


def test_merged_shards_are_one_run(cli, shards, tmp_path):
    assert cli("merge", "s3", "s1", "s2", "--out", "all").returncode == 1
    assert (len(by_id(tmp_path / "all")), not_passed(tmp_path / "all")) == (10, {"Many.Case4": "crashed"})
    assert cli("merge", "s3", "s1", "s2", "--out", "all").returncode == 2


def test_what_a_dead_shard_never_reached_is_not_run(cli, shards, tmp_path):
    (tmp_path / "s1/results.jsonl").write_text('{"suite":"faulty","id":"Many.Case0","outcome":"passed"}\n{"su')
    assert cli("merge", "s1", "s2", "s3", "--out", "all").returncode == 1
    assert list(not_passed(tmp_path / "all").values()).count("not-run") == 3


@pytest.mark.slow
def test_merge_refuses_a_missing_shard_a_duplicate_and_another_plan(cli, faulty, shards, tmp_path):
    cli("run", "--gtest", faulty, "--shard", "3/3", "--out", "other", CASES="11")
    for name in ("copy", "twice", "damaged", "future"):
        shutil.copytree(tmp_path / "s3", tmp_path / name)
    lines = (tmp_path / "s3/results.jsonl").read_text()
    (tmp_path / "twice/results.jsonl").write_text(lines * 2)
    (tmp_path / "damaged/results.jsonl").write_text("{\n" + lines)
    (tmp_path / "future/run.json").write_text('{"format_version": 99}')
    for folders, message in {
        "": "shard 3/3 is missing",
        "s3 copy": "are duplicates",
        "s3 s3": "given twice",
        "other": "another plan",
        "twice": "duplicate or unplanned result",
        "damaged": "results.jsonl:1 is damaged",
        "future": "upgrade it",
        "nowhere": "No such file",
    }.items():
        done = cli("merge", "s1", "s2", *folders.split(), "--out", "all")
        assert (done.returncode, message in done.stderr) == (2, True), done.stderr
    assert not (tmp_path / "all").exists()


@pytest.mark.parametrize(
    "flags", ["--shard 0/2", "--shard 3/2", "--resume", "--env X", "--base a --base b", "-j 0", "--cwd nowhere"]
)
def test_bad_flags_are_exit_2(cli, faulty, flags):
    assert cli("run", "--gtest", faulty, *flags.split()).returncode == 2


def test_a_run_with_every_option_of_a_check_opens_again(cli):
    options = "--repeat 2 --seed 3 --compare host --reference full --declare tf32 --solutions all --time --out run"
    command = ("run", "matmul:m=4,n=4,k=8,dtype=f32", "--backend", "numpy", *options.split())
    assert [cli(*each).returncode for each in (command, (*command, "--resume"), ("report", "run"))] == [0, 0, 0]


def test_a_long_list_is_dealt_evenly_with_kin_together():
    tests = [f"matmul:m={m},n=1,k={k},dtype=f32" for m in range(1, 9) for k in range(1, 257)]
    batches = CasesDriver("", {}, Choice(), {}).deal(tests, 4)
    assert sorted(test for batch in batches for test in batch) == sorted(tests)
    assert all(len({test.split(",")[2] for test in batch}) <= 2 * 64 for batch in batches)
    assert all(480 < len(batch) < 540 for batch in batches)


@pytest.mark.parametrize("workers", [2, 3, 4, 16])
@pytest.mark.parametrize(("short", "k"), [(2150, 65536), (1080, 31000), (3000, 4_000_000_000), (4000, 30000)])
def test_a_crowd_of_long_cases_is_spread_over_the_workers(short, k, workers):
    long = {f"matmul:m={m},n=1,k={k},dtype=f32" for m in range(1, 31)}
    tests = [*(f"matmul:m={m + 1},n=1,k=8,dtype=f32" for m in range(short)), *sorted(long)]
    batches = CasesDriver("", {}, Choice(), {}).deal(tests, workers)
    counts = [len(long.intersection(batch)) for batch in batches]
    assert sorted(test for batch in batches for test in batch) == sorted(tests)
    assert len(counts) == workers
    assert max(counts) - min(counts) <= 2


def test_a_lost_shard_or_file_is_no_pass(cli, faulty, tmp_path):
    assert cli("run", "--gtest", faulty, "--shard", "1/2", "--out", "one").returncode == 0
    done = cli("report", "one")
    assert (done.returncode, "only shard 1 of 2" in done.stdout) == (1, True)
    (tmp_path / "one/incidents.jsonl").unlink()
    assert "has lost its incidents.jsonl" in cli("report", "one").stderr

"""Many failures in one process, failures that an earlier test causes, and the command that reruns one."""

import json
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import by_id, not_passed

from kernelproof.runner.culprits import Ending, find_culprits
from kernelproof.runner.rerun import RerunCommand, RerunSetting

NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}


@pytest.fixture
def run(cli, faulty, tmp_path):
    """Run 200 cases with faults at these numbers, and give what did not pass and the number of processes."""

    def go(faults, *arguments, **environment):
        planted = ",".join(f"{fault}@{number}" for number, fault in faults.items())
        variables = {"CASES": "200", "FAULTS": planted, "STARTUP_MS": "30", "STARTS": "starts"} | environment
        cli("run", "--gtest", faulty, "--out", "run", "--triage", 0, *arguments, **variables)
        failed = {int(test[9:]): outcome for test, outcome in not_passed(tmp_path / "run").items()}
        return failed, (tmp_path / "starts").stat().st_size

    return go


@pytest.mark.parametrize(("numbers", "printer"), [(range(0, 180, 3), ""), (range(140, 200), "NoPrinter")])
def test_60_failures_take_few_processes(run, numbers, printer):
    failed, processes = run(dict.fromkeys(numbers, "fail"), WITH=printer, STARTUP_MS="100")
    assert failed == dict.fromkeys(numbers, "failed")
    assert processes <= 14  # Seven, unless the host is so busy that the failures take longer than a start-up.


@pytest.mark.parametrize(("sticky", "victim"), [(1, 199), (61, 62), (100, 130), (4, 95)])
@pytest.mark.slow
def test_the_one_victim_of_a_sticky_error_is_found_among_many_failures(run, sticky, victim, tmp_path):
    # The device is lost only for the victim. The other failures and the passes do not show it.
    failures = dict.fromkeys(range(0, 180, 6), "hostfail") | {sticky: "sticky"}
    failed, _ = run(failures | {victim: "uses"}, EVERY="host", WITH="SyncAtEnd")
    assert failed == dict.fromkeys(failures, "failed")
    assert "had failed; passed in a fresh process" in by_id(tmp_path / "run")[f"Many.Case{victim}"]["reason"]


def test_failures_behind_a_sticky_error_keep_their_own_reasons(run, tmp_path):
    failures = dict.fromkeys(range(0, 200, 10), "fail") | {55: "sticky", 56: "sticky"}
    assert run(failures)[0] == dict.fromkeys(failures, "failed")
    assert not [line for line in by_id(tmp_path / "run").values() if "device is lost" in line.get("reason", "")]


@pytest.mark.parametrize(("faults", "errors"), [({3: "sticky"}, 0), ({1: "leak", 3: "fail", 5: "fail", 7: "fail"}, 1)])
def test_a_failed_tear_down_counts_unless_a_sticky_error_explains_it(run, tmp_path, faults, errors):
    run(faults, WITH="SyncAtEnd")
    assert len((tmp_path / "run/incidents.jsonl").read_text().splitlines()) == errors


@pytest.mark.slow
def test_many_pytest_failures_share_processes_too(cli, tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import pytest\nopen('starts', 'a').write('x')\n"
        "@pytest.mark.parametrize('n', range(14))\ndef test_it(n, tmp_path):\n    assert n % 2, tmp_path\n"
    )
    cli("run", "--pytest", "test_it.py --tb=line", "--triage", 0, "--out", "run", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert not_passed(tmp_path / "run") == {f"test_it.py::test_it[{n}]": "failed" for n in range(0, 14, 2)}
    assert (tmp_path / "starts").stat().st_size < 8  # The listing, the batch and three rounds, on a quiet host.


def test_max_failures_stops_early_as_incomplete_and_can_be_resumed(cli, faulty, tmp_path):
    arguments = ["run", "--gtest", faulty, "--out", "run", "--triage", 0]
    broken = {"CASES": "40", "EVERY": "slowfail", "SLOW_MS": "20", "STARTUP_MS": "100"}
    done = cli(*arguments, "--max-failures", 3, **broken)
    outcomes = list(not_passed(tmp_path / "run").values())
    assert done.returncode == 1
    assert "stopped early" in done.stderr
    assert 3 <= outcomes.count("failed") < 20
    assert outcomes.count("not-run") == 40 - outcomes.count("failed")
    assert json.loads(cli("report", "run", "--json").stdout)["outcome"] == "tests_incomplete"
    cli(*arguments, "--resume", CASES="40")
    assert set(not_passed(tmp_path / "run").values()) == {"failed"}


def test_the_victims_of_a_sticky_error_do_not_count_towards_max_failures(run):
    assert run({3: "sticky"}, "--max-failures", 2)[0] == {3: "failed"}


@pytest.mark.slow
def test_the_one_of_2000_tests_that_poisons_a_later_one_is_named(cli, faulty, tmp_path):
    flags = ("--env", "CASES=2000", "--env", "FAULTS=poison@437,victim@1900", "--env", "API_TOKEN=hush")
    done = cli("run", "--gtest", faulty, "--out", "run", *flags, **NO_GPU)
    line = by_id(tmp_path / "run")["Many.Case1900"]
    assert line["culprits"] == ["Many.Case437"]
    assert "fails in 3 of 3 runs after Many.Case437" in done.stdout
    assert "hush" not in line["rerun"]
    again = subprocess.run(line["rerun"], shell=True, capture_output=True, text=True, check=False)
    assert "[  FAILED  ] Many.Case1900" in again.stdout
    assert "2 tests from" in again.stdout
    scrubbed = json.loads(cli("report", "run", "--scrub", "--json").stdout)["tests"][0]
    assert scrubbed["triage"].endswith("fails in 3 of 3 runs after Many.Case437")
    assert scrubbed["rerun"].endswith("--gtest_filter=Many.Case437:Many.Case1900")


def test_an_unrelated_failure_does_not_hide_a_poisoned_test(cli, faulty, tmp_path):
    done = cli(
        "run", "--gtest", faulty, "--out", "run", "--triage", 1, FAULTS="fail@1,poison@3,victim@5,sticky@7", **NO_GPU
    )
    assert not_passed(tmp_path / "run") == {f"Many.Case{number}": "failed" for number in (1, 5, 7)}
    assert by_id(tmp_path / "run")["Many.Case5"]["culprits"] == ["Many.Case3"]
    assert "7 passed, 3 failed" in done.stdout


@pytest.mark.slow
def test_a_poisoned_pytest_is_rerun_with_its_culprit_on_the_base_too(cli, tmp_path):
    source = "seen = []\ndef test_a(): pass\ndef test_b(): seen.append(1)\ndef test_c(): assert not seen\n"
    for folder in ("old", "new"):
        (tmp_path / folder / "unit").mkdir(parents=True)
        (tmp_path / folder / "unit/test_it.py").write_text(source)
    flags = ("--cwd", "new", "--base", "old", "--triage", 1, "--out", "run")
    cli("run", "--pytest", "unit -p no:cacheprovider", *flags, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", **NO_GPU)
    line = by_id(tmp_path / "run")["unit/test_it.py::test_c"]
    assert "after unit/test_it.py::test_b; not new: fails in 1 of 1 runs on the base" in line["triage"]
    command = f"export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1; {line['rerun']}"
    again = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert "1 failed, 1 passed" in again.stdout


@given(count=st.integers(1, 3000), data=st.data())
def test_the_search_names_exactly_the_tests_that_a_failure_needs(count, data):
    earlier = [f"t{number}" for number in range(count)]
    needed = data.draw(st.sets(st.sampled_from(earlier), min_size=1, max_size=3))
    trials = []
    search = find_culprits(earlier, lambda tests: trials.append(1) or needed <= set(tests), confirmations=3)
    assert set(search.culprits) == needed
    assert len(trials) <= 2 * len(needed) * count.bit_length() + 7


def test_the_search_blames_nobody_for_a_leak_a_race_or_a_lack_of_time():
    earlier = [f"t{number}" for number in range(64)]
    assert find_culprits(earlier, lambda tests: len(tests) >= 40, 3).ending is Ending.TOO_MANY
    assert find_culprits(earlier, lambda tests: False, 3).ending is Ending.NOT_REPRODUCED
    assert find_culprits(earlier, lambda tests: True, 3).ending is Ending.INCONSISTENT
    late = find_culprits(earlier, lambda tests: "t40" in tests if len(tests) > 8 else None, 3)
    assert not late.culprits
    assert late.describe().endswith("between t32 and t47")


def test_a_rerun_command_keeps_users_text_as_text():
    text = "a b;$(echo no)'\"`"
    command = RerunCommand(["sh", "-c", 'printf %s "$A|$B|$0"', text], variables={"A": text})
    line = RerunSetting([("B", "${HOME}/x y")]).shell_line(command)
    assert subprocess.check_output(line, shell=True, text=True, env={"HOME": "/h"}) == f"{text}|/h/x y|{text}"


def test_the_name_of_a_variable_stays_text_too(tmp_path):
    variables = {"$(touch live)": "1", "KEY;touch live;": "hush", "A": "${HOME}"}
    line = RerunSetting().shell_line(RerunCommand(["env"], variables=variables))
    printed = subprocess.check_output(line, shell=True, text=True, cwd=tmp_path).splitlines()
    assert {"$(touch live)=1", "A=${HOME}"} <= set(printed)
    assert "hush" not in line
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("is_a_job", [False, True])
def test_the_printed_and_the_recorded_command_have_the_runs_chips_and_variables(cli, tmp_path, is_a_job):
    (tmp_path / "k.py").write_text("def wrong(a, b): return a @ b + 1")
    (tmp_path / "chips.yaml").write_text("chips: [{name: gfx1260, like: gfx1250}]")
    problem = "matmul:m=4,n=4,k=8,dtype=f32"
    arguments = [problem, "--backend", "k.py:wrong", "--device", "cpu", "--triage", 0]
    arguments += ["--chips", "chips.yaml", "--env", "TILE=16"]
    if is_a_job:
        step = {"name": "gemm", "cases": [problem], "backend": "k.py:wrong", "device": "cpu", "triage": 0}
        job = {"version": 1, "chips": ["chips.yaml"], "env": {"TILE": "16"}, "steps": [step]}
        (tmp_path / "kernelproof.yaml").write_text(json.dumps(job))
        arguments = []
    done = cli("run", *arguments, "--out", "run")
    printed = (done.stderr if is_a_job else done.stdout).partition("rerun   ")[2].splitlines()[0]
    for command in (printed, by_id(tmp_path / "run")[problem]["rerun"]):
        assert command.startswith(f"TILE=16 kernelproof run {problem} ")
        assert command.endswith(" --chips chips.yaml")


def test_the_command_of_a_kernel_case_fails_again(cli, tmp_path):
    (tmp_path / "k.py").write_text("def wrong(a, b): return a @ b + 1")
    flags = ("--backend", "k.py:wrong", "--seed", 5, "--declare", "tf32", "--triage", 0, "--device", "cpu")
    cli("run", "matmul:m=4,n=4,k=8,dtype=f32", *flags, "--out", "run")
    [first] = by_id(tmp_path / "run").values()
    assert "--seed 5 --declare tf32" in first["rerun"]
    again = json.loads(cli(*first["rerun"].split()[1:], "--triage", 0, "--json").stdout)
    assert again["reason"] == first["reason"]

"""Failures are rerun alone, and on a base build."""

import pytest
from support import by_id, journal, not_passed


def test_triage_tells_the_kinds_apart_and_turns_nothing_green(cli, faulty, tmp_path):
    faults = "company@1,segv@3,third@6"
    no_gpu = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    done = cli("run", "--gtest", faulty, "--out", "run", FAULTS=faults, COUNTER=str(tmp_path / "count"), **no_gpu)
    lines = by_id(tmp_path / "run")
    assert not_passed(tmp_path / "run") == {"Many.Case1": "failed", "Many.Case3": "crashed", "Many.Case6": "failed"}
    assert (
        lines["Many.Case1"]["triage"]
        == "fails only in company: it failed among other tests, but passes in 3 of 3 runs alone; "
        "fails in 3 of 3 runs after Many.Case0"
    )
    assert lines["Many.Case3"]["triage"] == "always fails: 3 of 3 runs alone"
    assert lines["Many.Case6"]["triage"] == "intermittent: fails in 1 of 3 runs alone (33%)"
    assert done.returncode == 1
    assert "TRIAGE Many.Case6: intermittent" in done.stdout


def test_triage_stays_within_its_budget(cli, faulty, tmp_path):
    cli("run", "--gtest", faulty, "--out", "run", "--triage-budget", 0, EVERY="fail")
    assert {line["triage"] for line in journal(tmp_path / "run")} == {"not rerun: the triage budget was spent"}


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
        "no verdict on the base: when run alone, it passes on both builds",
    ]
    assert "4 failing (2 new)" in cli("report", "run").stdout


@pytest.mark.slow
def test_a_pytest_base_is_a_folder(cli, tmp_path):
    for folder, value in (("old", 1), ("new", 0)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "test_it.py").write_text(f"def test_it(): assert {value}")
    assert "probably new: passes" in cli("run", "--pytest", ".", "--cwd", "new", "--base", "old", "--triage", 1).stdout

"""Shards, and merging them."""

import shutil
from itertools import chain

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import by_id, not_passed

from kernelproof.plan.shards import select_shard


@given(tests=st.lists(st.text(), unique=True), count=st.integers(1, 16), order=st.randoms())
@pytest.mark.slow
def test_each_test_lands_in_exactly_one_shard_however_a_host_lists_them(tests, count, order):
    shards = [select_shard(order.sample(tests, len(tests)), index, count) for index in range(1, count + 1)]
    assert sorted(chain.from_iterable(shards)) == sorted(tests)
    assert max(map(len, shards)) - min(map(len, shards)) <= 1


@pytest.fixture
def shards(cli, faulty):
    for index in (1, 2, 3):
        cli("run", "--gtest", faulty, "--shard", f"{index}/3", "--out", f"s{index}", "--triage", 0, FAULTS="segv@4")


@pytest.mark.slow
def test_merged_shards_are_one_run(cold_starts, cli, shards, tmp_path):
    assert cli("merge", "s3", "s1", "s2", "--out", "all").returncode == 1
    assert (len(by_id(tmp_path / "all")), not_passed(tmp_path / "all")) == (10, {"Many.Case4": "crashed"})
    assert cli("merge", "s3", "s1", "s2", "--out", "all").returncode == 2


def test_what_a_dead_shard_never_reached_is_not_run(cli, shards, tmp_path):
    (tmp_path / "s1/results.jsonl").write_text('{"suite":"faulty","id":"Many.Case0","outcome":"passed"}\n{"su')
    assert cli("merge", "s1", "s2", "s3", "--out", "all").returncode == 1
    assert list(not_passed(tmp_path / "all").values()).count("not-run") == 3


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
        "other": "not shards of the same run",
        "twice": "duplicate or unplanned result",
        "damaged": "results.jsonl:1 is damaged",
        "future": "upgrade it",
        "nowhere": "No such file",
    }.items():
        done = cli("merge", "s1", "s2", *folders.split(), "--out", "all")
        assert (done.returncode, message in done.stderr) == (2, True), done.stderr
    assert not (tmp_path / "all").exists()


def test_a_lost_shard_or_file_is_no_pass(cli, faulty, tmp_path):
    assert cli("run", "--gtest", faulty, "--shard", "1/2", "--out", "one").returncode == 0
    done = cli("report", "one")
    assert (done.returncode, "only shard 1 of 2" in done.stdout) == (1, True)
    (tmp_path / "one/incidents.jsonl").unlink()
    assert "has lost its incidents.jsonl" in cli("report", "one").stderr

"""How tests are dealt to workers."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import journal, not_passed

from kernelproof.runner.drivers.cases import CasesDriver
from kernelproof.runner.pool import Pool
from kernelproof.runner.standby import Choice

STUCK_FIRST = """
import pathlib, time, pytest

@pytest.mark.parametrize("number", range(20))
def test_it(number):
    pathlib.Path(f"ran-{number}").touch(exist_ok=False)
    while number == 0 and not pathlib.Path("ran-9").exists():
        time.sleep(0.01)
"""


@pytest.mark.slow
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

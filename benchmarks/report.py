"""Time `kernelproof report`, whole command, on 70,000 tests with a comparison: python benchmarks/report.py"""

import contextlib
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from kernelproof.report.reporting import FORMATS
from kernelproof.results.journal import Journal, Run, RunHeader
from kernelproof.results.outcome import Outcome, Result

TESTS, NIGHTS, REPEATS = 70_000, 15, 3
OUTPUT = "matmul_gtest.cpp:88: Failure\nExpected: (error) < (bound), actual: 0.5 vs 0.001\n" * 10


def night(seed):
    """One test in 100 fails, and one in 50 is skipped."""
    draw = random.Random(seed)
    outcomes = draw.choices([Outcome.PASSED, Outcome.FAILED, Outcome.SKIPPED], [97, 1, 2], k=TESTS)
    for number, outcome in enumerate(outcomes):
        name = f"_/matmul_test.matmul/pre_checkin_matmul_f16_rf16_rf32_r_NT_{number}_1024_1_128_128_0_1"
        told = (f"the error is {draw.random():.3f}", OUTPUT) if outcome is Outcome.FAILED else ("", "")
        yield Result("blas", name, outcome, *told, draw.random())


def save(results, day, folder):
    started = f"2026-03-{day:02}T02:00:00+00:00"
    header = RunHeader(started=started, target=None, versions={}, seed=0, plan_digest="", suites=[])
    with contextlib.closing(Journal(folder)) as journal:
        journal.write(Run(header, {"blas": [each.id for each in results]}, results, []))


def gtest_log(results):
    tags = {Outcome.PASSED: "       OK ", Outcome.FAILED: "  FAILED  ", Outcome.SKIPPED: "  SKIPPED "}
    tests = "".join(
        f"[ RUN      ] {each.id}\n{each.detail}[{tags[each.outcome]}] {each.id} (3 ms)\n" for each in results
    )
    return (
        f"[==========] Running {TESTS} tests from 1 test suite.\n{tests}[==========] {TESTS} tests from 1 suite ran.\n"
    )


def pytest_log(results):
    tests = "".join(f"test_gemm.py::test[{each.id}] {each.outcome.upper()} [ 50%]\n" for each in results)
    counts = ", ".join(f"{tests.count(word.upper())} {word}" for word in ("failed", "passed", "skipped"))
    return f"=== test session starts ===\ncollected {TESTS} items\n{tests}=== {counts} in 9.00s ===\n"


def measure(folder, arguments):
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        command = [sys.executable, "-m", "kernelproof", "report", *arguments.split()]
        done = subprocess.run(command, cwd=folder, capture_output=True, check=False)
        times.append(time.perf_counter() - start)
        assert (done.returncode, done.stderr) == (1, b""), done.stderr
    print(f"{statistics.median(times):5.2f} s {len(done.stdout) / 1e6:6.2f} MB  {arguments}", flush=True)


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for day in range(1, NIGHTS + 1):
            save(results := list(night(day)), day, folder / "runs" / str(day))
            if day >= NIGHTS - 1:
                (folder / f"gtest{day}.log").write_text(gtest_log(results))
                (folder / f"pytest{day}.log").write_text(pytest_log(results))
        print(f"{TESTS:,} tests; the median of {REPEATS} runs, and the size of the output")
        pair = f"runs/{NIGHTS} --previous runs/{NIGHTS - 1}"
        for format in FORMATS:
            measure(folder, f"{pair} --format {format}")
        measure(folder, f"runs/{NIGHTS} --history runs --format html")
        measure(folder, f"{pair} --scrub")
        for kind in ("gtest", "pytest"):
            measure(folder, f"{kind}{NIGHTS}.log --previous {kind}{NIGHTS - 1}.log")


if __name__ == "__main__":
    main()

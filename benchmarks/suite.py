"""hipBLASLt's own suite through cuBLASLt: how much of it is checked, how fast, and against the usual way.

python benchmarks/suite.py FOLDER [-j 8 16] [--out DIR]

FOLDER has gtest/hipblaslt_gtest.yaml and include/. Our time is the whole command, listing and start-up included.
The large cases then run again in this one process, which has all CPUs, as the usual way has.
"""

import argparse
import collections
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from speed import TOLERANCE

from kernelproof.ops import parse_problem
from kernelproof.results.journal import read_run
from kernelproof.verify.lane import Lane
from kernelproof.verify.options import Options

LARGE = 10**9  # Of M·N·K.
ONLY_HIPBLASLT = re.compile("amaxscale|compute_input_type|grouped_gemm")  # Features that cuBLASLt lacks on Hopper.


def run(folder, jobs, out):
    inputs = [folder / "gtest/hipblaslt_gtest.yaml", "-I", folder / "include"]
    flags = ["--backend", "cublaslt", "-j", str(jobs), "--allow", "unsupported", "--triage", "0", "--out", out]
    command = [sys.executable, "-m", "kernelproof", "run", *inputs, *flags]
    started, journal = time.perf_counter(), out / "results.jsonl"
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not (journal.exists() and b'"passed"' in journal.read_bytes()):
            time.sleep(0.1)
        start_up_s = time.perf_counter() - started
    return time.perf_counter() - started, start_up_s, read_run(out).results


def usual_seconds(problem):
    """Data, an f32 reference of the plain product on all CPU threads, and `assert_close`. Ours includes the kernel."""
    import torch

    started = time.perf_counter()
    a, b = (torch.randn(operand.shape, device="cuda") for operand in problem.inputs[:2])
    reference = a.cpu() @ b.cpu()
    torch.testing.assert_close(reference.cuda().cpu(), reference, **TOLERANCE)
    return time.perf_counter() - started


def describe(results):
    checked = [each for each in results if each.outcome in ("passed", "failed")]
    lacking = [each for each in results if each.id.startswith("matmul:") and "kernelproof cannot" in each.reason]
    lacking = [each for each in lacking if not ONLY_HIPBLASLT.search(each.reason)]
    twins = sum("fnuz" in each.id for each in checked)
    print(dict(collections.Counter(str(each.outcome) for each in results)), f"{twins:,} of the checked are twins")
    # The library may have no kernel for some of those that we lack, so this is the least.
    print(f"at least {len(checked) / max(len(checked) + len(lacking), 1):.0%} of the matmuls that have a kernel")
    reasons = (re.sub(r"=[^,]*", "", each.reason) for each in results if each.outcome == "unsupported")
    for reason, count in collections.Counter(reasons).most_common(20):
        print(f"{count:8,}  {reason}")
    return checked


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("-j", "--jobs", type=int, nargs="+", default=[16])
    parser.add_argument("--out", type=Path, help="keep the run folders there")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for jobs in args.jobs:
            seconds, start_up_s, results = run(args.folder, jobs, Path(args.out or scratch, f"j{jobs}"))
            checked = describe(results)
            print(f"-j {jobs}: {len(checked):,} checked in {seconds:.0f} s, {len(checked) / seconds:.0f} a second")
            print(f"  from the first pass, at {start_up_s:.1f} s: {len(checked) / (seconds - start_up_s):.0f} a second")
    problems = (parse_problem(each.id.replace("fnuz", "")) for each in checked if each.outcome == "passed")
    large = [problem for problem in problems if problem.m * problem.n * problem.k >= LARGE]
    lane = Lane.choose("cublaslt", None, None)
    lane.check(parse_problem("matmul:m=8,n=8,k=8"), Options())  # Libraries load on first use.
    usual_seconds(large[0])
    started = time.perf_counter()
    assert all(lane.check(problem, Options()).passed for problem in large)
    ours, usual = time.perf_counter() - started, sum(map(usual_seconds, large))
    print(f"{len(large):,} large cases: {ours:.1f} s, and the usual way {usual:.1f} s ({usual / ours:.1f}×)")


if __name__ == "__main__":
    main()

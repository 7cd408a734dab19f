"""The supervisor's overhead, beside a plain gtest program and GoogleTest's static shards, in one run.

python benchmarks/runner.py [failures]

With `failures`, it times only runs that have many failures.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from gtest_programs import Build

WORKERS = 2
EMPTY = "20,000 empty cases"
FEW_SLOW = "20,000 cases, of which four in one shard take 2 s"
MANY = "200,000 empty cases"
SLOW = {"FAULTS": ",".join(f"slow@{number}" for number in (0, 2, 4, 6)), "SLOW_MS": "2000"}


def timed(commands, environment, *, watch=False):
    """Seconds until all have ended. With `watch`, also the peak memory of the first and its descendants, in MB."""
    began, peak = time.perf_counter(), 0
    processes = [
        psutil.Popen(command, env=os.environ | environment | extra, stdout=subprocess.DEVNULL)
        for command, extra in commands
    ]
    while watch and processes[0].poll() is None:
        try:
            peak = max(
                peak, sum(each.memory_info().rss for each in (processes[0], *processes[0].children(recursive=True)))
            )
        except psutil.Error:
            continue
        time.sleep(0.1)
    assert not any(process.wait() for process in processes)
    return time.perf_counter() - began, peak / 1e6


def many_failures(program):
    """60 failures among 200 cases with 0.5 s of start-up, without triage, beside one run of the plain program."""
    spread, together = (dict.fromkeys(numbers, "fail") for numbers in (range(0, 180, 3), range(140, 200)))
    for title, faults in (
        ("60 failures, every third case", spread),
        ("60 failures in a row", together),
        ("one sticky error", {3: "sticky"}),
        ("60 failures and a sticky error", spread | {100: "sticky"}),
    ):
        planted = ",".join(f"{fault}@{number}" for number, fault in faults.items())
        environment = os.environ | {"STARTUP_MS": "500", "CASES": "200", "FAULTS": planted}
        ours = [sys.executable, "-m", "kernelproof", "run", "--gtest", program, "--triage", "0", "--json"]
        seconds = {"plain": [], "ours": []}
        for _ in range(3):
            for name, command in (("plain", [program]), ("ours", ours)):
                began = time.perf_counter()
                done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
                seconds[name].append(time.perf_counter() - began)
            failed = {line["id"] for line in map(json.loads, done.stdout.splitlines()) if line["outcome"] != "passed"}
            assert failed == {f"Many.Case{number}" for number in faults}
        plain_s, ours_s = map(statistics.median, seconds.values())
        print(f"{title:32}{ours_s:6.2f} s {ours_s / plain_s:5.1f}× the plain program", flush=True)
    print("the aim for 60 failures is at most 10× the plain program")


def main():
    with tempfile.TemporaryDirectory() as folder:
        program = Build(Path(folder)).faulty()
        many_failures(program)
        if sys.argv[1:] == ["failures"]:
            return

        def ours():
            out = tempfile.mkdtemp(dir=folder)
            return [
                ([sys.executable, "-m", "kernelproof", "run", "--gtest", program, "-j", str(WORKERS), "--out", out], {})
            ]

        def shards():
            return [
                ([program], {"GTEST_TOTAL_SHARDS": str(WORKERS), "GTEST_SHARD_INDEX": str(i)}) for i in range(WORKERS)
            ]

        ways = {"plain program": lambda: [([program], {})], "static shards": shards, "kernelproof": ours}
        base, medians = {"STARTUP_MS": "300", "CASES": "20000"}, {}
        for title, environment, runs in (
            (EMPTY, base, 5),
            (FEW_SLOW, base | SLOW, 3),
            (MANY, base | {"CASES": "200000"}, 3),
        ):
            samples = [{name: timed(way(), environment)[0] for name, way in ways.items()} for _ in range(runs)]
            seconds = {name: statistics.median(sample[name] for sample in samples) for name in ways}
            medians[title] = seconds
            print(title)
            for name, value in seconds.items():
                print(
                    f"  {name:16}{value:7.2f} s {value / seconds['plain program']:6.2f}× the plain program", flush=True
                )
        for title, peer, limit in ((EMPTY, "plain program", 5), (FEW_SLOW, "static shards", 1.1)):
            ratio = medians[title]["kernelproof"] / medians[title][peer]
            print(f"{title}: {ratio:.2f}× the {peer}; the aim is at most {limit}×")
        print(f"ten times the cases take {medians[MANY]['kernelproof'] / medians[EMPTY]['kernelproof']:.1f}× the time")
        print(f"peak memory at 200,000, workers included: {timed(ours(), environment, watch=True)[1]:.0f} MB")


if __name__ == "__main__":
    main()

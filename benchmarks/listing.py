"""`kernelproof list` on hipBLASLt's suite, beside upstream's generator, and on ten times as many cases.

python benchmarks/listing.py FOLDER

FOLDER has hipBLASLt's `gtest` and `include` folders, and an ORACLE.json with the generator's own time and memory.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def listed(*arguments):
    """Lines, seconds and peak MB of the whole command; the best of three."""
    runs = []
    for _ in range(3):
        began = time.perf_counter()
        command = [sys.executable, "-m", "kernelproof", "list", *map(str, arguments)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            lines = sum(chunk.count(b"\n") for chunk in iter(lambda: process.stdout.read(1 << 20), b""))
            usage = os.wait4(process.pid, 0)[2]
        runs.append((lines, time.perf_counter() - began, usage.ru_maxrss / 1e3))
    return min(runs)


def main():
    folder = Path(sys.argv[1])
    theirs = json.loads((folder / "ORACLE.json").read_text())["files"]["hipblaslt_gtest.yaml"]
    lines, seconds, peak = listed(folder / "gtest/hipblaslt_gtest.yaml", "-I", folder / "include")
    print(
        f"{lines:,} cases: {seconds:.2f} s, {peak:.0f} MB; {theirs['cpu_seconds'] / seconds:.1f}× the generator's speed"
    )
    with tempfile.TemporaryDirectory() as scratch:
        gtest = shutil.copytree(folder / "gtest", Path(scratch, "gtest"))
        suite = (gtest / "matmul_gtest.yaml").read_text()
        (gtest / "tenfold.yaml").write_text("".join(re.sub(r"\bname: ", f"name: c{n}_", suite) for n in range(10)))
        more, longer, peak = listed(gtest / "tenfold.yaml", "-I", folder / "include")
        print(f"{more:,} cases: {longer:.2f} s, {peak:.0f} MB; {longer / seconds:.1f}× as long")

        aliases = "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(30))
        for name, text in {
            "an include cycle": "include: bad.yaml\n",
            "an alias bomb": f"a0: &a0 [1]\n{aliases}Tests: [{{M: *a30}}]\n",
            "10^12 cases": "include: hipblaslt_common.yaml\nTests: [{M: 1..10000, N: 1..10000, K: 1..10000}]\n",
        }.items():
            (gtest / "bad.yaml").write_text(text)
            lines, seconds, _ = listed(gtest / "bad.yaml", "-I", folder / "include")
            print(f"{name}: {lines} cases, refused in {seconds:.2f} s")


if __name__ == "__main__":
    main()

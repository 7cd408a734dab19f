"""Small cases of hipBLASLt's own suite, and solutions drawn from all that it offers for them, on the AMD test bed.

tests/amd/run CHIP python benchmarks/amd_test_bed.py FOLDER OUT [--cases 150] [--solutions 100] [--seed 0]

FOLDER has hipBLASLt's `gtest` and `include` folders. OUT gets the drawn cases and a run folder, and the same command
resumes that run. Cases for which this build of the library has no kernel are counted, and not drawn.
"""

import argparse
import collections
import itertools
import os
import random
import re
import subprocess
import sys
from pathlib import Path

from kernelproof.backends import load_backend
from kernelproof.errors import Unsupported
from kernelproof.ops import parse_problem
from kernelproof.plan.solutions import Solution, tagged
from kernelproof.results.journal import holds_run
from kernelproof.standin.runtime import loaded_stand_in

KERNELPROOF = [sys.executable, "-m", "kernelproof"]
LARGEST_SIDE = 130


def small_cases(folder, chip, rng):
    """The cases in random order. The suite's entries take turns, so a small one counts as much as a large one."""
    suite = [folder / "gtest/hipblaslt_gtest.yaml", "-I", folder / "include"]
    listed = subprocess.run([*KERNELPROOF, "list", *suite, "--target", chip], stdout=subprocess.PIPE, check=True)
    by_entry = collections.defaultdict(list)
    for line in listed.stdout.decode().splitlines():
        found = re.fullmatch(r"(matmul:m=(\d+),n=(\d+),k=(\d+)[^#]*)#(\w+/\w+)\S*", line)
        if found and all(0 < int(side) <= LARGEST_SIDE for side in found.group(2, 3, 4)):
            by_entry[found[5]].append(found[1])
    for cases in by_entry.values():
        rng.shuffle(cases)
    return dict.fromkeys(filter(None, itertools.chain.from_iterable(itertools.zip_longest(*by_entry.values()))))


def draw(candidates, rng, *, case_count, solution_count):
    """The ids of cases for the heuristic's choice, and then of cases that each pin another solution."""
    backend, cases, pinned, refusals = load_backend("hipblaslt"), [], {}, collections.Counter()
    for case in candidates:
        if len(cases) == case_count and len(pinned) == solution_count:
            break
        try:
            first = backend.variant_for(parse_problem(case), False)
        except Unsupported as error:
            refusals[str(error)] += 1
            continue
        if len(cases) < case_count:
            cases.append(case)
        if len(pinned) < solution_count:
            _, others = first.discover(sys.maxsize)
            # The library does not always list them in the same order.
            if unused := sorted(each.name for each in others if each.name not in pinned):
                name = rng.choice(unused)
                pinned[name] = tagged(case, Solution("hipblaslt", name.removeprefix("index=")))
    print(f"drawn: {len(cases)} cases and {len(pinned)} solutions")
    for reason, count in refusals.most_common():
        print(f"passed over, {count}: {reason}")
    return [*cases, *pinned.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--cases", type=int, default=150)
    parser.add_argument("--solutions", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if (stand_in := loaded_stand_in()) is None:
        parser.error("start this under tests/amd/run")
    chip = stand_in.target.partition(":")[0]

    drawn, run = options.out / f"{chip}.txt", options.out / chip
    if not drawn.exists():
        rng = random.Random(options.seed)
        candidates = small_cases(options.folder, chip, rng)
        ids = draw(candidates, rng, case_count=options.cases, solution_count=options.solutions)
        options.out.mkdir(parents=True, exist_ok=True)
        drawn.write_text("".join(f"{each}\n" for each in ids))
    command = [*KERNELPROOF, "run", drawn, "--backend", "hipblaslt", "--triage", "0", "--out", run]
    if holds_run(run):
        command.append("--resume")
    sys.stdout.flush()
    os.execv(sys.executable, command)


if __name__ == "__main__":
    main()

"""Count how often `kernelproof bisect` names a planted commit: `python benchmarks/bisection.py [TRIES]`.

Each try has a new repository of 64 commits, of which eight do not build. From the planted one on, a test fails.
"""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

COMMITS, BROKEN = 64, 8
JOB = """
steps:
  - {name: build, run: '! grep -q broken state'}
  - {name: unit, run: 'read state < state; [[ $state = good ]] || ((SRANDOM % ONE_IN))', needs: build}
"""


def git(folder: Path, *arguments: str) -> str:
    command = ["git", "-c", "user.name=benchmark", "-c", "user.email=benchmark@example.com", *arguments]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout.strip()


def names_the_commit(folder: Path, seed: int, one_in: int) -> bool:
    generator = random.Random(seed)
    planted = generator.randrange(1, COMMITS)
    # With a broken commit on either side of the change, no search could name one commit.
    broken = generator.sample([n for n in range(1, COMMITS - 1) if n not in (planted - 1, planted)], BROKEN)
    git(folder, "init", "--quiet")
    (folder / "kernelproof.yaml").write_text(f"env: {{ONE_IN: {one_in}}}{JOB}")
    (folder / "state").touch()
    git(folder, "add", "--all")
    for number in range(COMMITS):
        state = "good" if number < planted else "bad"
        (folder / "state").write_text("broken\n" if number in broken else f"{state}\n")
        git(folder, "commit", "--quiet", "--all", "--allow-empty", "-m", str(number))
    commits = git(folder, "rev-list", "--reverse", "HEAD").split()
    command = [sys.executable, "-m", "kernelproof", "bisect", "--good", commits[0], "--step", "unit", "--json"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    return done.returncode == 0 and json.loads(done.stdout)["commit"] == commits[planted]


def main() -> None:
    tries = int(sys.argv[1]) if len(sys.argv) > 1 else 20
    for one_in in (3, 1):
        right = 0
        for seed in range(tries):
            with tempfile.TemporaryDirectory() as folder:
                right += names_the_commit(Path(folder), seed, one_in)
        print(f"a test that fails one run in {one_in}: the planted commit in {right} of {tries} tries", flush=True)


if __name__ == "__main__":
    main()

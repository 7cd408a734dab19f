"""What several test files share."""

import functools
import importlib.util
import json
import subprocess
import sys

from kernelproof.targets.detect import has_gpu_driver

COMMAND = [sys.executable, "-m", "kernelproof"]


@functools.cache
def why_no_gpu():
    if not has_gpu_driver() or importlib.util.find_spec("torch") is None:
        return "no GPU found"
    question = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return "torch sees no GPU" if subprocess.run([sys.executable, "-c", question], check=False).returncode else None


def journal(folder):
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]


def by_id(folder):
    """The journal, which must have one line for each planned test."""
    lines = journal(folder)
    planned = [test for tests in json.loads((folder / "plan.json").read_text()).values() for test in tests]
    assert sorted(line["id"] for line in lines) == sorted(planned)
    return {line["id"]: line for line in lines}


def not_passed(folder):
    return {name: line["outcome"] for name, line in by_id(folder).items() if line["outcome"] != "passed"}

"""Runs under AMD's emulator, for which an empty library of its name stands in."""

import shutil
import subprocess
import sys

import pytest
from support import by_id

from kernelproof.targets.simulators import simulator_sign

KERNEL = """
import os
from pathlib import Path

def matmul(a, b):
    assert "librocjitsu" in Path("/proc/self/maps").read_text()
    assert os.environ["ROCJITSU_INVOCATION_DIR"] == "somewhere"
    return a @ b
"""
RULES = "expect:\n  - {when: {simulator: true, m: 9}, skip: it is slow there}\n"


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    path = tmp_path_factory.mktemp("emulator") / "librocjitsu_kmd.so"
    subprocess.run(["g++", "-shared", "-o", path, "-xc++", "/dev/null"], check=True)
    return str(path)


def test_its_variables_alone_are_no_simulator():
    assert not simulator_sign({"ROCJITSU_RUNTIME_DIR": "/tmp", "RJ_CONFIG": "gfx942.json", "LD_PRELOAD": "libasan.so"})


def test_rules_for_a_simulator_apply_and_workers_inherit_it(library, cli, tmp_path):
    (tmp_path / "kernels.py").write_text(KERNEL)
    (tmp_path / "rules.yaml").write_text(RULES)
    cases = [f"matmul:m={m},n=8,k=8,dtype=f32" for m in (8, 9)]
    flags = ["--backend", "kernels.py:matmul", "--arrays", "numpy", "--rules", "rules.yaml", "--out", "r"]
    done = cli("run", *cases, *flags, LD_PRELOAD=library, ROCJITSU_INVOCATION_DIR="somewhere")
    assert done.returncode == 0, done.stdout + done.stderr
    assert [by_id(tmp_path / "r")[case]["outcome"] for case in cases] == ["passed", "skipped"]


def test_it_is_found_and_passed_on_after_the_preload_was_unset(library):
    script = (
        "import os; del os.environ['LD_PRELOAD']\n"
        "from kernelproof.runner.sharing import Sharing, worker_environments\n"
        "from kernelproof.targets.detect import has_gpu_driver\n"
        "print(has_gpu_driver(), worker_environments(Sharing(), os.environ)[0]['LD_PRELOAD'])"
    )
    command = ["env", f"LD_PRELOAD={library}", sys.executable, "-c", script]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.split() == ["True", library]

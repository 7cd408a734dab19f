"""The tests' own shortcut for starting processes is taken where it may be, and nowhere else."""

import json

import pytest

# Only the server imports the code of jobs into a worker.
KERNEL = """
import sys

def kernel(a, b):
    raise ValueError("warm" if "kernelproof.jobs.execution" in sys.modules else "cold")
"""


@pytest.mark.parametrize(
    ("variables", "start"),
    [
        ({}, "warm"),
        ({"KERNELPROOF_TEST_SERVER": ""}, "cold"),
        ({"PYTHONHASHSEED": "7"}, "cold"),
        ({"PYTHONPATH": "other"}, "cold"),
    ],
)
@pytest.mark.slow
def test_a_worker_starts_cold_if_it_would_load_anything_else(cli, tmp_path, monkeypatch, variables, start):
    monkeypatch.delenv("KERNELPROOF_TEST_SERVER", raising=False)
    (tmp_path / "k.py").write_text(KERNEL)
    (tmp_path / "other").mkdir()
    (tmp_path / "other/jinja2.py").touch()
    done = cli("run", "matmul:m=2,n=2,k=2", "--backend", "k.py:kernel", "--triage", 0, "--json", **variables)
    assert done.returncode == 1
    assert f"ValueError: {start}" in json.loads(done.stdout)["reason"]

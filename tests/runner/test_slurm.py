import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import by_id

HERE = Path(__file__).parent


@pytest.mark.slow
def test_a_slurm_arrays_merged_result_equals_a_single_runs(cli, faulty, tmp_path):
    if not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "ip", "unshare"))) or os.geteuid():
        pytest.skip("needs root, and Debian's slurmctld, slurmd, slurm-client and iproute2")
    faults = {"CASES": "200", "FAULTS": "fail@3,segv@50,skip@51,exit0@199"}
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    arguments = ["--gtest", faulty, "matmul:m=8,n=8,k=8", "matmul:m=9,n=8,k=8", "--device", "cpu"]
    command = [HERE / "one-node-slurm.sh", HERE.parents[1] / "examples/slurm-array.sh", "3", "array", *arguments]
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | faults | path, capture_output=True, text=True, timeout=180, check=False
    )
    assert done.returncode == cli("run", *arguments, "--out", "single", **faults).returncode == 1, done.stderr
    merged, single = (
        {name: (line["suite"], line["outcome"], line.get("triage")) for name, line in by_id(tmp_path / folder).items()}
        for folder in ("array/merged", "single")
    )
    assert len(merged) == 202
    assert merged == single

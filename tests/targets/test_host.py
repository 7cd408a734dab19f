import os
import subprocess
import sys

import numpy as np
import pytest
import threadpoolctl

import kernelproof
from kernelproof.targets import blas, host


def fake_root(folder, membership, files):
    for name, text in {"proc/self/cgroup": membership, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text + "\n")
    return folder


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/pod/job", {"pod/cpu.max": "50000 100000", "pod/job/cpu.max": "800000 100000"}, 1),
        (
            "3:cpu,cpuacct:/docker/x",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_the_tightest_cpu_quota_counts(tmp_path, membership, files, quota):
    root = fake_root(tmp_path, membership, files)
    assert host.cpu_quota(root) == quota
    assert host.usable_cpus(root) == min(quota or 10**6, host.usable_cpus(tmp_path / "none"))


def test_a_cgroup_limits_free_memory_and_its_idle_page_cache_does_not(tmp_path):
    files = {"memory.max": "1000000", "memory.current": "900000", "memory.stat": "anon 1\ninactive_file 300000"}
    assert host.free_memory_bytes(fake_root(tmp_path, "0::/", files)) == 400000


def blas_threads():
    return {each["num_threads"] for each in threadpoolctl.threadpool_info() if "numpy" in each["filepath"]}


@pytest.fixture
def openblas():
    if not blas_threads():
        pytest.skip("NumPy was not built with its own OpenBLAS")


@pytest.mark.parametrize("callers", [1, 3])
def test_the_reference_gets_the_usable_cpus_and_the_kernel_the_callers_setting(callers, openblas):
    seen = set()

    def kernel(a, b):
        seen.update(blas_threads())
        return a @ b

    with threadpoolctl.threadpool_limits(callers):
        with blas.reference_threads():
            assert blas_threads() == {min(host.usable_cpus(), 64)}
        assert kernelproof.check(kernel, "matmul:m=9,n=9,k=9", seed=callers + 100)
        assert seen == blas_threads() == {callers}


def test_never_more_threads_than_the_library_was_built_for(monkeypatch, openblas):
    ((_, built_for),) = (each for each in blas._libraries() if "numpy" in each[0].filepath)
    assert f"MAX_THREADS={built_for}" in np.show_config("dicts")["Build Dependencies"]["blas"]["openblas configuration"]
    monkeypatch.setattr(blas, "usable_cpus", lambda: 384)
    with blas.reference_threads():
        assert blas_threads() == {built_for}


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="no affinity masks here")
def test_the_affinity_mask_counts():
    script = (
        "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);"
        "from kernelproof.targets.host import usable_cpus; print(usable_cpus())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1\n"

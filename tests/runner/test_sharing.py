"""Threads, GPUs and locks."""

import json
import shutil

import pytest

from kernelproof.runner import sharing
from kernelproof.runner.sharing import Sharing, worker_environments
from kernelproof.targets.detect import visible_gpus
from kernelproof.targets.host import usable_cpus

REPORT_THREADS = """
import json, os, numpy, threadpoolctl
from kernelproof.targets import blas

def threads():
    return max(each["num_threads"] for each in threadpoolctl.threadpool_info())

def test_it():
    with blas.reference_threads():
        reference = threads()
    with open("threads.json", "w") as file:
        json.dump([threads(), reference], file)
"""


@pytest.mark.parametrize(
    ("flags", "divisor"), [((), 1), (("-j", 2), 2), (("--runners", 2), 2), (("--env", "OPENBLAS_NUM_THREADS=1"), None)]
)
@pytest.mark.slow
def test_the_thread_budget_reaches_a_real_blas(cli, tmp_path, monkeypatch, flags, divisor):
    for name in sharing._POOLS:
        monkeypatch.delenv(name, raising=False)
    if sharing.cpu_quota() and "--runners" in flags:
        divisor = 1
    (tmp_path / "test_it.py").write_text(REPORT_THREADS)
    assert cli("run", "--pytest", "test_it.py", *flags).returncode == 0
    share = min(max(1, usable_cpus() // (divisor or 1)), 64)
    assert json.loads((tmp_path / "threads.json").read_text()) == [share if divisor else 1, share]


@pytest.mark.parametrize(("quota", "threads"), [("max 100000", 24), ("6400000 100000", 16)])
def test_a_large_host_is_divided_and_a_quota_is_already_a_share(monkeypatch, tmp_path, quota, threads):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(384), raising=False)
    for name, text in {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": quota}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    first, *_ = worker_environments(Sharing(4, 4, pin=False), {"MKL_NUM_THREADS": "3"}, tmp_path)
    assert [first[name] for name in sharing._POOLS] == [str(threads), str(threads), "3", "8"]


@pytest.fixture
def amd_host(tmp_path):
    """A CPU node, then GPUs with the ids a, b, c and d, of which the container was not given c."""
    for node, unique in enumerate([None, 10, 11, 12, 13]):
        folder = tmp_path / f"sys/class/kfd/kfd/topology/nodes/{node}"
        folder.mkdir(parents=True)
        (folder / "properties").write_text(
            f"simd_count {256 * bool(unique)}\nunique_id {unique or 0}\ndrm_render_minor {127 + node}\n"
        )
    (tmp_path / "dev/dri").mkdir(parents=True)
    for minor in (128, 129, 131):
        (tmp_path / f"dev/dri/renderD{minor}").touch()
    return tmp_path


@pytest.mark.parametrize(
    ("base", "variable", "selectors", "gpus"),
    [
        ({}, "ROCR_VISIBLE_DEVICES", "0120", "abda"),
        ({"ROCR_VISIBLE_DEVICES": "2,1,9,0"}, "ROCR_VISIBLE_DEVICES", "2121", "dbdb"),
        ({"ROCR_VISIBLE_DEVICES": "2,0", "HIP_VISIBLE_DEVICES": "1,0"}, "HIP_VISIBLE_DEVICES", "1010", "adad"),
        ({"CUDA_VISIBLE_DEVICES": "1"}, "CUDA_VISIBLE_DEVICES", "1111", "bbbb"),
    ],
)
def test_amd_workers_are_pinned_inside_the_visible_set(amd_host, base, variable, selectors, gpus):
    environments = worker_environments(Sharing(4, lock_folder=amd_host / "locks"), base, amd_host)
    assert "".join(each[variable] for each in environments) == selectors
    assert "".join(each["KERNELPROOF_GPU_LOCK"][-6] for each in environments) == gpus
    assert all(len(visible_gpus(each, amd_host)) == 1 for each in environments)


def test_a_real_kfd_topology(real_data, tmp_path):
    shutil.copytree(real_data / "devices/kfd/old_kernel_no_target_version", tmp_path / "sys/class/kfd/kfd/topology")
    (tmp_path / "dev/dri").mkdir(parents=True)
    (tmp_path / "dev/dri/renderD129").touch()
    assert [gpu.identity for gpu in visible_gpus({}, tmp_path)] == [f"GPU-{18369614217784328194:x}"]


@pytest.mark.parametrize(
    ("visible", "pinned"), [(None, ["0", "1", "2"]), ("GPU-c,0", ["GPU-c", "0", "GPU-c"]), ("", [""] * 3)]
)
def test_nvidia_workers_are_pinned_inside_the_visible_set(tmp_path, visible, pinned):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\nprintf 'GPU-%s, 9.0, H100\\n' a1 b2 c3\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    base = {"PATH": str(tmp_path)} | ({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
    assert [each["CUDA_VISIBLE_DEVICES"] for each in worker_environments(Sharing(3), base, tmp_path)] == pinned


def test_gtest_processes_take_turns_under_the_lock(cli, faulty, tmp_path):
    done = cli(
        "run", "--gtest", faulty, "-j", 3, "--no-pin", "--gpu-lock", "locks", CASES="6", EVERY="trace", TRACE="trace"
    )
    assert done.returncode == 0
    assert (tmp_path / "trace").read_text() == "in\nout\n" * 6


TURNS = """
import pathlib, time, pytest

def note(text):
    with open("trace", "a") as file:
        print(text, file=file)

@pytest.mark.parametrize("number", range(3))
def test_it(number, gpu_lock):
    note("compile")
    while open("trace").read().count("compile") < 3:  # So all three overlap.
        time.sleep(0.01)
    with gpu_lock(), gpu_lock():
        note("in")
        time.sleep(1.5)
        note("out")
"""


@pytest.mark.slow
def test_compiles_overlap_while_gpu_work_takes_turns_and_the_wait_is_free(cold_starts, cli, tmp_path):
    (tmp_path / "test_it.py").write_text(TURNS)
    done = cli("run", "--pytest", "test_it.py", "-j", 3, "--no-pin", "--gpu-lock", "locks", "--timeout", 4)
    assert done.returncode == 0, done.stdout
    assert (tmp_path / "trace").read_text() == "compile\n" * 3 + "in\nout\n" * 3


HUNGRY = """
import time, numpy as np
from kernelproof.devices.numpy_device import NumpyDevice

NumpyDevice.free_bytes = lambda self, wanted: 20 << 20  # A small host.

@np.errstate(all="ignore")
def kernel(a, b, out):
    with open("trace", "a", buffering=1) as file:
        print("in", len(a), file=file)
        time.sleep(0.05)
        np.matmul(a, b, out=out)
        print("out", len(a), file=file)
"""


def test_a_memory_hungry_case_runs_alone(cli, tmp_path):
    (tmp_path / "hungry.py").write_text(HUNGRY)
    problems = [f"matmul:m={m},n={1000 if m >= 1000 else 40},k=40" for m in (1000, 41, 42, 1001, 43, 44, 1002, 45)]
    assert cli("run", *problems, "--backend", "hungry.py:kernel", "--device", "cpu", "-j", 2).returncode == 0
    running = set()
    for line in (tmp_path / "trace").read_text().splitlines():
        running ^= {int(line.split()[1])}
        assert len(running) < 2 or max(running) < 1000


MEETING = """
import pathlib, time, numpy as np
from kernelproof.devices.numpy_device import NumpyDevice

NumpyDevice.free_bytes = lambda self, wanted: 60 << 20  # A share is 7.5 MiB, and a large case needs over 10.

def meet(mine, theirs):
    pathlib.Path(mine).touch()
    while not pathlib.Path(theirs).exists():
        time.sleep(0.01)

@np.errstate(all="ignore")
def kernel(a, b, out):
    if len(a) < 1000:
        meet("small", "large")
    else:
        pathlib.Path("busy").touch(exist_ok=False)
        meet("large", "small")
        time.sleep(0.1)
        pathlib.Path("busy").unlink()
    np.matmul(a, b, out=out)
"""


def test_cases_a_little_over_their_share_take_turns_beside_the_small_ones(cli, tmp_path):
    (tmp_path / "meeting.py").write_text(MEETING)
    problems = [f"matmul:m={m},n=1000,k=40,dtype=f32" for m in (1000, 1001, 1002, 41)]
    done = cli("run", *problems, "--backend", "meeting.py:kernel", "--device", "cpu", "-j", 4, "--timeout", 30)
    assert done.returncode == 0, done.stdout


COUNTING = """
import os, numpy as np

with open("loads", "a") as file:
    print(os.getpid(), file=file)

@np.errstate(all="ignore")
def kernel(a, b, out):
    np.matmul(a, b, out=out)
"""


@pytest.mark.parametrize("workers", [1, 2])
def test_each_worker_loads_its_backend_once_and_listing_needs_no_further_process(workers, cli, tmp_path):
    (tmp_path / "k.py").write_text(COUNTING)
    problems = [f"matmul:m={m},n=8,k=8" for m in range(1, 7)]
    assert cli("run", *problems, "--backend", "k.py:kernel", "--device", "cpu", "-j", workers).returncode == 0
    assert len((tmp_path / "loads").read_text().split()) == workers

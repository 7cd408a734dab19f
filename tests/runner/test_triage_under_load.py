"""A failure that passes alone is rerun while another process keeps its GPU busy."""

import fcntl
import html
import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
from support import COMMAND, by_id, program

# Stands in for torch under the real load. After its first round, the file `load` names its process and its GPU.
TORCH = """
import os, pathlib, time
from unittest.mock import MagicMock

here = pathlib.Path(__file__).parent.parent
exec(os.environ.get("ON_IMPORT", ""))
version, cuda, float16, uint8 = MagicMock(hip=os.environ.get("HIP", "7.1")), MagicMock(), None, None
randn = zeros = lambda count, *shape, **options: [MagicMock() for _ in range(count)]
mm = MagicMock()

def wait():
    if not (here / "load").exists():
        time.sleep(0.3)  # A rerun that did not wait for the first round would miss the load.
        (here / "load").write_text(f"{os.getpid()} {os.environ.get('CUDA_VISIBLE_DEVICES')}")
    time.sleep(0.01)

cuda.Stream().record_event().synchronize = wait
"""
SUITE = """
import fcntl, os, pathlib, time, pytest

def test_gemm(gpu_lock):
    if not os.path.exists("failed"):
        pathlib.Path("failed").touch()
        pytest.fail("wrong values")
    if os.path.exists("load"):
        pid, gpu = pathlib.Path("load").read_text().split()
        exec(os.environ["UNDER_LOAD"])
"""
BESIDE = "runs beside another process on the GPU"


@pytest.fixture
def host(tmp_path):
    """The variables of a machine with two GPUs and a stand-in for torch."""
    folder = program(tmp_path / "host", "nvidia-smi", "GPU-a, 9.0, H100\nGPU-b, 9.0, H100\n")
    (folder / "torch.py").write_text(TORCH)
    (tmp_path / "test_it.py").write_text(SUITE)
    return {
        "PATH": f"{folder}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")])),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "CUDA_VISIBLE_DEVICES": "1,0",
        "UNDER_LOAD": "pytest.fail('wrong values')",
    }


@pytest.fixture
def under_load(cli, host, tmp_path):
    """Run the suite, and return what triage says after the reruns alone."""

    def run(*flags, **variables):
        done = cli("run", "--pytest", "test_it.py", "--out", "run", "--triage", 1, *flags, **host | variables)
        (line,) = by_id(tmp_path / "run").values()
        assert (done.returncode, line["outcome"]) == (1, "failed")
        assert line["triage"] in done.stdout
        return line["triage"].partition("; ")[2]

    return run


def load_has_ended(folder):
    try:
        return psutil.Process(int((folder / "load").read_text().split()[0])).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def forking_python(folder):
    """An interpreter that is a script, whose child does not die with it."""
    (folder / "python").write_text(f'#!/bin/sh\nON_IMPORT= "{sys.executable}" "$@"\nexit $?\n')
    (folder / "python").chmod(0o755)
    return "./python"


NO_TORCH = "raise ModuleNotFoundError(name='torch')"


@pytest.mark.slow
def test_a_failure_that_returns_under_load_is_named_in_every_report(under_load, cli, tmp_path):
    returns = f"returns under load: fails in 1 of 1 {BESIDE}"
    assert under_load() == returns
    assert load_has_ended(tmp_path)
    for name in ("text", "markdown", "mail", "html", "junit", "csv"):
        assert returns in html.unescape(cli("report", "run", "--scrub", "--format", name).stdout), name
    assert f'{returns}"' in cli("report", "run", "--json").stdout


def test_a_gtest_failure_that_load_does_not_explain_says_so(cli, faulty, host, tmp_path):
    cli(
        "run", "--gtest", faulty, "--out", "run", "--gpu-lock", "locks", FAULTS="once@1,segv@3", COUNTER="count", **host
    )
    lines = by_id(tmp_path / "run")
    assert lines["Many.Case1"]["triage"] == (
        "fails only in company: it failed among other tests, but passes in 3 of 3 runs alone; "
        "passes when rerun after the same tests, so it may be a rare race; "
        f"does not return under load: passes in 3 of 3 {BESIDE}"
    )
    assert lines["Many.Case3"]["triage"] == "always fails: 3 of 3 runs alone"


SHARES_GPU_AND_TURN = """
assert gpu == os.environ["CUDA_VISIBLE_DEVICES"] == "1"
with gpu_lock(), open("locks/GPU-b.lock") as lock, pytest.raises(BlockingIOError):
    assert os.path.exists(os.environ["KERNELPROOF_GPU_LOCK"])
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
"""


@pytest.mark.slow
def test_load_and_rerun_share_one_gpu_and_one_turn_on_it(under_load):
    said = under_load("-j", 2, "--triage", 2, "--gpu-lock", "locks", UNDER_LOAD=SHARES_GPU_AND_TURN)
    assert said == f"does not return under load: passes in 2 of 2 {BESIDE}"


def test_no_load_starts_in_another_jobs_turn(under_load, tmp_path):
    (tmp_path / "locks").mkdir()
    with (tmp_path / "locks/GPU-b.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        said = under_load("--gpu-lock", "locks", "--triage-budget", 1)
    assert said == "not tried under load: the triage budget was spent while another process had the GPU's lock"
    assert not (tmp_path / "load").exists()


@pytest.mark.parametrize(
    ("variables", "flags", "reason"),
    [
        ({"ON_IMPORT": NO_TORCH}, (), "torch is not installed (in kernelproof's interpreter)"),
        ({"ON_IMPORT": "raise RuntimeError('out of memory')"}, (), "torch raised RuntimeError: out of memory"),
        ({"ON_IMPORT": "os._exit(7)"}, (), "the load ended as it started, with exit code 7"),
        ({"ON_IMPORT": "time.sleep(600)"}, ("--triage-budget", 1), "the triage budget was spent"),
        ({"UNDER_LOAD": "os.kill(int(pid), 9); time.sleep(0.3)"}, (), "the load ended early, with signal SIGKILL"),
    ],
)
@pytest.mark.slow
def test_without_load_triage_says_why(under_load, variables, flags, reason):
    assert under_load(*flags, **variables).startswith(f"not tried under load: {reason}")


@pytest.mark.skipif(not shutil.which("g++"), reason="g++ is not installed")
@pytest.mark.parametrize(
    ("mode", "said"),
    [(0, "returns under load"), (3, "not tried under load: the GPU is in an exclusive compute mode")],
)
@pytest.mark.slow
def test_a_gpu_that_takes_one_process_gets_no_load(under_load, tmp_path, mode, said):
    source = (
        f"void cuInit() {{}} void cuDeviceGetAttribute(int* value, int what) {{ if (what == 20) *value = {mode}; }}"
    )
    command = ["g++", "-xc", "-shared", "-nostdlib", "-fPIC", "-o", tmp_path / "libcuda.so.1", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    assert under_load(HIP="", LD_LIBRARY_PATH=str(tmp_path)).startswith(said)
    assert (tmp_path / "load").exists() == (mode == 0)


def test_without_a_gpu_load_is_not_mentioned(under_load, tmp_path):
    assert under_load(CUDA_VISIBLE_DEVICES="") == ""
    assert not (tmp_path / "load").exists()


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_the_suites_interpreter_stands_in_and_its_load_ends_with_the_run(host, tmp_path, stop):
    waits = "pathlib.Path('rerun').touch(); os.read(os.open('fifo', os.O_RDONLY), 1)"
    os.mkfifo(tmp_path / "fifo")
    command = [*COMMAND, "run", "--pytest", "test_it.py", "--python", forking_python(tmp_path), "--triage", "1"]
    environment = os.environ | host | {"ON_IMPORT": NO_TORCH, "UNDER_LOAD": waits, "TMPDIR": str(tmp_path)}
    # Closing the FIFO ends the rerun, which outlives a killed wrapper.
    with (tmp_path / "fifo").open("r+b", buffering=0), subprocess.Popen(command, cwd=tmp_path, env=environment) as run:
        try:
            wait_until((tmp_path / "rerun").exists)
            assert not load_has_ended(tmp_path)
        finally:
            run.send_signal(stop)
        wait_until(lambda: load_has_ended(tmp_path))


# The first run fails, and the second notes the free memory. Later ones fail if another process has taken some of it.
ON_A_GPU = """
import ctypes, pathlib

def test_gemm():
    driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    free, total, record = ctypes.c_size_t(), ctypes.c_size_t(), pathlib.Path("free")
    assert driver.cuInit(0) == driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert driver.cuCtxSetCurrent(context) == driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)) == 0
    if not record.exists():
        record.touch()
        raise AssertionError("wrong values")
    if not record.read_text():
        record.write_text(str(free.value))
    assert free.value > int(record.read_text()) - (200 << 20)
"""


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="the suite asks NVIDIA's driver for the free memory")
def test_the_real_load_is_on_the_gpu_during_the_reruns(cli, tmp_path):
    """No other process may use the GPU meanwhile."""
    (tmp_path / "test_it.py").write_text(ON_A_GPU)
    cli("run", "--pytest", "test_it.py", "--out", "run", "--triage", 2, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    triage = by_id(tmp_path / "run")["test_it.py::test_gemm"]["triage"]
    assert triage.endswith(f"; returns under load: fails in 2 of 2 {BESIDE}"), triage

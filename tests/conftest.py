import contextlib
import dataclasses
import fcntl
import functools
import gc
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import gtest_programs
import pytest
import warm_start
from hypothesis import settings
from support import why_no_gpu

import kernelproof
from kernelproof.devices import open_device
from kernelproof.verify.engine import engine_for

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# Threads that spin would starve the tests beside them.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each of some thousand processes would compile the source again.
# What the tests start is on a desk unless they say otherwise, even where they themselves run in CI.
for name in list(os.environ):
    if re.match(r"CI$|PYTEST_ADDOPTS|GITHUB_|RUNNER_|WEBHOOK_|KERNELPROOF_(?!TEST_)", name):
        del os.environ[name]
gc.set_threshold(100_000)
if why_no_gpu():
    os.environ["TRITON_INTERPRET"] = "1"
warm_start.SERVER_ENVIRONMENT.update(os.environ)


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would walk torch and every test.


def pytest_unconfigure():
    gc.unfreeze()  # Or Triton would report its objects as leaks.


def pytest_itemcollected(item):
    if item.get_closest_marker("gpu") or item.get_closest_marker("triton") or "fused_engine" in item.fixturenames:
        item.add_marker("uses_gpu")


def pytest_runtest_setup(item):
    for package in ("torch", "triton"):
        if item.get_closest_marker(package) and importlib.util.find_spec(package) is None:
            pytest.skip(f"{package} is not installed; `make torch` installs it")
    if item.get_closest_marker("gpu") and why_no_gpu():
        pytest.skip(why_no_gpu())
    if item.get_closest_marker("triton"):
        # The interpreter spends much of its time on overflow conditions, which it asserts only in debug mode.
        builder = importlib.import_module("triton.runtime.interpreter").interpreter_builder
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    """A folder for what the workers of one pytest run compile, and share."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@contextlib.contextmanager
def one_worker_at_a_time(folder):
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@pytest.fixture(scope="session")
def fused_engine(compiled):
    """The engine of a GPU if there is one. Otherwise it is the same code, with its kernels compiled for the CPU."""
    pytest.importorskip("torch")
    if not why_no_gpu():
        return engine_for(open_device("cuda"))
    if not shutil.which("g++"):
        pytest.skip("there is no GPU, and no g++ to stand in for one")
    import cpu_runtime

    return cpu_runtime.engine(compiled / "kernels")


@pytest.fixture
def fused_check(fused_engine, monkeypatch):
    """`check` as it goes on a GPU."""
    monkeypatch.setattr("kernelproof.verify.check.engine_for", lambda device, on_host: fused_engine)
    return functools.partial(kernelproof.check, device=fused_engine.device.name, arrays="torch")


@pytest.fixture(scope="session")
def real_data():
    if "KERNELPROOF_TEST_DATA" not in os.environ:
        pytest.skip("KERNELPROOF_TEST_DATA does not name a folder of real files")
    return Path(os.environ["KERNELPROOF_TEST_DATA"])


@pytest.fixture(scope="session")
def gtest_build(compiled, tmp_path_factory):
    if reason := gtest_programs.why_not():
        pytest.skip(reason)
    with one_worker_at_a_time(compiled):
        return gtest_programs.Build(tmp_path_factory.mktemp("gtest"), "-O0", objects=compiled)


@pytest.fixture(scope="session")
def faulty(gtest_build, compiled):
    """The path of the fault-injecting gtest program. Each worker has its own, since tests look for its processes."""
    with one_worker_at_a_time(compiled):
        return gtest_build.faulty()


@pytest.fixture
def cold_starts(monkeypatch):
    """Start every process from nothing, as a user does. See `warm_start.py`."""
    monkeypatch.setenv(warm_start.SERVER, "")


@pytest.fixture
def cli(request, tmp_path):
    """Run the real command in a temporary folder."""
    # A GPU's driver does not survive a fork, so where there is one, each process imports torch by itself.
    with_torch = any(map(request.node.get_closest_marker, ("torch", "triton"))) and why_no_gpu() is not None

    def run(*arguments, **environment):
        command = [sys.executable, "-m", "kernelproof", *map(str, arguments)]
        done = subprocess.run(
            command,
            cwd=tmp_path,
            env=warm_start.environment(with_torch=with_torch, **environment),
            capture_output=True,
            text=True,
            timeout=600,
            check=False,
        )
        assert "Traceback" not in done.stderr, done.stderr
        return done

    return run

"""Plain pytest, with the plugin."""

import importlib.metadata
import os
import re
import subprocess
import sys

import pytest

SUITE = """
import os, pathlib, pytest

def fails_first(name):
    path = pathlib.Path(name)
    seen = path.exists()
    path.touch()
    assert seen

def test_fixture(target):
    assert target == "gfx1250-strict" and not target.simulator
    assert target.matches("gfx125X") and not target.matches("gfx1250")
    assert target.has("f8e4m3") and target.has("mx") is None

@pytest.mark.skip_on("gfx1250", reason="the other stepping")
def test_runs(): pass

@pytest.mark.skip_on("gfx942", "gfx1250v0", reason="hangs")
def test_skipped(): assert 0

@pytest.mark.xfail_on("gfx1250-all", reason="drifts")
def test_xfailed(): assert 0

@pytest.mark.xfail_on("gfx1250-all", reason="drifts")
def test_xpassed(): pass

@pytest.mark.skip_on("amd", reason="old", until="2020-01-01")
def test_expired(): pass

@pytest.mark.flaky_on("amd", reason="race")
def test_flaky(): fails_first("flaky")

@pytest.mark.flaky_on("amd", reason="race")
def test_broken(): assert 0

@getattr(pytest.mark, "xfail-gfx1250v0")
def test_dashed(): assert 0

@pytest.mark.parametrize("problem", ["matmul:m=1,n=1,k=1", "matmul:m=99,n=1,k=1"], ids=str)
def test_ruled(problem): assert "99" in problem

def test_variable(): assert os.environ["MODE"] == "plain"
"""
RULES = """expect:
- {when: {m: "<16"}, xfail: small}
- {when: {id: "*variable"}, override: {env: [MODE=plain]}, reason: mode}
- {when: {id: "*nothing"}, skip: stale}
"""


@pytest.fixture
def plain_pytest(tmp_path):
    installed = importlib.metadata.entry_points(group="pytest11", name="kernelproof")

    def run(text, *arguments):
        (tmp_path / "test_it.py").write_text(text)
        (tmp_path / "rules.yaml").write_text(RULES)
        plugin = [] if installed else ["-p", "kernelproof.pytest_plugin"]
        command = [sys.executable, "-m", "pytest", "-v", *plugin, *arguments]
        environment = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)

    return run


@pytest.mark.parametrize("workers", [[], ["-n", "2"]], ids=["alone", "xdist"])
@pytest.mark.slow
def test_marks_rules_and_the_fixture(plain_pytest, workers):
    if workers:
        pytest.importorskip("xdist")
    done = plain_pytest(SUITE, "--kp-target", "gfx1250v0", "--kp-rules", "rules.yaml", "--kp-dashed-marks", *workers)
    lines = [line for line in done.stdout.splitlines() if "%]" in line]
    outcomes = {
        re.search(r"::test_(\w+(\[matmul:m=\d+)?)", line)[1]: re.search(r"[A-Z]{5,}", line)[0] for line in lines
    }
    assert outcomes == {
        **dict.fromkeys(["fixture", "runs", "expired", "ruled[matmul:m=99", "variable"], "PASSED"),
        **dict.fromkeys(["xfailed", "flaky", "dashed", "ruled[matmul:m=1"], "XFAIL"),
        **dict.fromkeys(["xpassed", "broken"], "FAILED"),
        "skipped": "SKIPPED",
    }
    for text in (
        "rules.yaml:4: this rule matches no test",
        "this rule expired",
        "fails in 1 of 5 runs",
        "11 of 11 runs",
    ):
        assert text in done.stdout


@pytest.mark.parametrize(
    ("mark", "message"),
    [('"gfx1205", reason="a"', "unknown chip 'gfx1205'"), ('"gfx942"', "needs a chip and a reason")],
)
@pytest.mark.slow
def test_a_bad_mark_is_a_usage_error(plain_pytest, mark, message):
    done = plain_pytest(f"import pytest\n@pytest.mark.skip_on({mark})\ndef test_it(): pass", "--strict-markers")
    assert done.returncode == pytest.ExitCode.USAGE_ERROR
    assert re.search(f"test_it.py:2: skip_on: .*{message}", done.stderr)


def test_an_xfail_does_not_excuse_a_broken_fixture(plain_pytest):
    text = "import pytest\n@pytest.fixture\ndef gpu(): raise OSError\n"
    done = plain_pytest(text + "@pytest.mark.xfail_on('all', reason='drifts')\ndef test_it(gpu): pass")
    assert (done.returncode, "1 error" in done.stdout) == (1, True)


def test_a_suite_that_does_not_use_it_loads_none_of_it(plain_pytest):
    text = "import sys\ndef test_it(): assert not {'numpy', 'kernelproof.targets'} & set(sys.modules)"
    assert plain_pytest(text).returncode == 0


LOCKING = """
import fcntl, os, pytest

def test_with_no_lock_file(gpu_lock):
    with gpu_lock():
        pass

def test_with_one(gpu_lock, monkeypatch):
    monkeypatch.setenv("KERNELPROOF_GPU_LOCK", "gpu.lock")
    with gpu_lock(), gpu_lock(), open("gpu.lock") as file, pytest.raises(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    with open("gpu.lock") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
"""


@pytest.mark.slow
def test_a_test_that_takes_the_gpu_lock_also_runs_in_plain_pytest(plain_pytest):
    assert "2 passed" in plain_pytest(LOCKING).stdout

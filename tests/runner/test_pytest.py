"""Real pytest suites that misbehave."""

import collections
import re
import shlex
import subprocess
import sys
import sysconfig
import textwrap
import venv
from pathlib import Path

import pytest
from support import by_id, not_passed

PRELUDE = """
import os, signal, sys, time, pytest
lost = []

@pytest.fixture
def broken():
    raise RuntimeError("no handle")

@pytest.fixture
def crashes_after():
    yield
    os.abort()

@pytest.fixture
def fails_after():
    yield
    raise RuntimeError("leak")

def test_before():
    pass

"""
NEIGHBOURS = """

@pytest.mark.parametrize("name", ["gfx1250-strict", "a::b", "é [x]"])
def test_after(name):
    assert not lost
"""


@pytest.fixture
def run(cli, tmp_path):
    def go(source, *arguments, suite="test_it.py", **environment):
        (tmp_path / "test_it.py").write_text(PRELUDE + textwrap.dedent(source) + NEIGHBOURS)
        done = cli("run", "--pytest", suite, "--out", "run", "--triage", 0, *arguments, **environment)
        return done.returncode, {name.rpartition("::")[2]: each for name, each in not_passed(tmp_path / "run").items()}

    return go


@pytest.mark.parametrize(
    ("source", "outcome"),
    [
        ("def test_it(): assert 0", "failed"),
        ("def test_it(): os.kill(os.getpid(), signal.SIGSEGV)", "crashed"),
        ("def test_it(): os.abort()", "crashed"),
        ("def test_it(): os._exit(0)", "crashed"),
        ("def test_it(): sys.exit(0)", "crashed"),
        ("def test_it(): pytest.exit('bye', 0)", "crashed"),
        ("def test_it(): time.sleep(99)", "timeout"),
        ("def test_it(): lost.append(1); assert 0", "failed"),
        ("def test_it(): print('test_it.py::test_it PASSED\\n1 passed'); assert 0", "failed"),
        ("def test_it(crashes_after): pass", "crashed"),
        ("def test_it(fails_after): pass", "failed"),
        ("def test_it(broken): pass", "not-run"),
        ("def test_it(): pytest.skip()", "skipped"),
        ("@pytest.mark.skip\ndef test_it(): pass", "skipped"),
        ("@pytest.mark.xfail\ndef test_it(): assert 0", "xfailed"),
        ("@pytest.mark.xfail\ndef test_it(): pass", "xpassed"),
        ("@pytest.mark.xfail(strict=True)\ndef test_it(): pass", "xpassed"),
        ("def test_it(capfd): print('x'); assert capfd.readouterr().out == 'x\\n'", None),
    ],
)
@pytest.mark.slow
def test_a_fault_is_blamed_on_its_own_test_and_the_rest_pass(run, source, outcome):
    code, outcomes = run(source, "--timeout", 2, suite="test_it.py -x")
    assert outcomes == ({"test_it": outcome} if outcome else {})
    assert code == (outcome not in (None, "skipped", "xfailed"))


@pytest.mark.slow
def test_a_test_that_an_expected_failure_breaks_is_flaky(run, tmp_path):
    code, outcomes = run("@pytest.mark.xfail\ndef test_it(): lost.append(1); assert 0")
    assert (code, outcomes.pop("test_it")) == (1, "xfailed")
    assert set(outcomes.values()) == {"flaky"}
    assert "after test_it.py::test_it" in by_id(tmp_path / "run")["test_it.py::test_after[gfx1250-strict]"]["reason"]


def test_a_file_that_is_not_collected_fails_and_the_others_run(run, tmp_path):
    (tmp_path / "test_bad.py").write_text("import no_such_module")
    (tmp_path / "test_gone.py").write_text("import pytest; pytest.importorskip('no_such_module')")
    assert run("", suite=".") == (1, {"test_bad.py": "failed", "test_gone.py": "skipped"})
    assert len(by_id(tmp_path / "run")) == 6


@pytest.mark.parametrize("ending", ["os.abort", "lambda: os._exit(5)"])
@pytest.mark.slow
def test_a_bad_end_after_the_last_test_fails_the_run(run, ending):
    assert run(f"def test_it(): import atexit; atexit.register({ending})") == (1, {})


def test_a_replaced_terminal_changes_nothing(run, tmp_path):
    (tmp_path / "conftest.py").write_text(
        "def pytest_report_teststatus(report): return 'passed', '.', 'PASSED'\n"
        "def pytest_sessionfinish(session): session.exitstatus = 0\n"
    )
    assert run("def test_it(): assert 0") == (1, {"test_it": "failed"})


def test_a_crash_keeps_the_tests_own_output(run, tmp_path):
    run("def test_loud(): print('earlier')\ndef test_it(): print('last words'); os.abort()")
    detail = by_id(tmp_path / "run")["test_it.py::test_it"]["detail"]
    assert "last words" in detail
    assert "in test_it" in detail
    assert "earlier" not in detail


@pytest.mark.slow
def test_another_interpreter_folder_and_environment(cli, tmp_path):
    venv.create(tmp_path / "other")
    packages = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "other"}))
    for name in ("pytest", "_pytest", "pluggy", "iniconfig", "packaging", "pygments", "py"):
        source = Path(__import__(name).__file__)
        source = source.parent if source.name == "__init__.py" else source
        (packages / source.name).symlink_to(source)
    (tmp_path / "project").mkdir()
    (tmp_path / "project/link.py").write_text("MINE = True")
    (tmp_path / "project/test_it.py").write_text(
        textwrap.dedent("""
        import importlib.util, os, pathlib, tempfile, pytest, link

        @pytest.mark.parametrize("number", range(4))
        def test_it(number, tmp_path):
            assert link.MINE and os.environ["MINE"] == "a=b" and not importlib.util.find_spec("kernelproof")
            pathlib.Path(f"seen{number}").write_text(f"{tempfile.gettempdir()} {tmp_path.parent}")
        """)
    )
    flags = ("--python", "other/bin/python", "--cwd", "project", "--env", "MINE=a=b", "-j", 2)
    done = cli("run", "--pytest", "", *flags, PYTHONPATH="")
    assert done.returncode == 0, done.stdout
    assert len({word for seen in (tmp_path / "project").glob("seen*") for word in seen.read_text().split()}) == 4


@pytest.mark.parametrize("arguments", ["--no-such-flag", "no_such_file.py", "-k nothing"])
@pytest.mark.slow
def test_an_empty_or_wrong_selection_is_exit_3(cli, tmp_path, arguments):
    (tmp_path / "test_it.py").write_text(PRELUDE)
    assert cli("run", f"--pytest={arguments}").returncode == 3


@pytest.mark.slow
def test_an_idle_worker_takes_over_from_a_busy_one(run, tmp_path):
    source = """
    @pytest.mark.parametrize("number", range(40))
    def test_it(number):
        with open("ran", "a") as file:
            print(number, file=file)
        while number == 0 and "1" not in open("ran").read().split():
            time.sleep(0.01)
    """
    assert run(source, "-j", 2, "--timeout", 30) == (0, {})
    assert sorted(map(int, (tmp_path / "ran").read_text().split())) == list(range(40))


@pytest.mark.slow
def test_numpys_tests_give_the_counts_of_a_direct_run(cli, tmp_path):
    suite = "--pyargs numpy.linalg.tests.test_linalg numpy.fft numpy._core.tests.test_half -m 'not slow'"
    direct = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *shlex.split(suite)],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
    )
    counts = re.findall(r"(\d+) (passed|skipped|xfailed|xpassed|failed)", direct.stdout.splitlines()[-1])
    cli("run", "--pytest", suite, "-j", 2, "--out", "run")
    ours = collections.Counter(line["outcome"] for line in by_id(tmp_path / "run").values())
    assert ours == {outcome: int(count) for count, outcome in counts}
    assert ours["passed"] > 500


@pytest.mark.slow
def test_a_test_is_repeated_until_it_fails(run, tmp_path):
    source = """
    def count(name):
        with open(name, "a") as file:
            return file.write("x") and file.tell()

    def test_steady(): count("steady")
    def test_racy(): assert count("racy") < 2
    """
    assert run(source, "--repeat", 3) == (1, {"test_racy": "failed"})
    assert [(tmp_path / name).read_text() for name in ("steady", "racy")] == ["xxx", "xx"]
    assert by_id(tmp_path / "run")["test_it.py::test_racy"]["reason"].startswith("in repeat 2 of 3: ")


@pytest.mark.parametrize("flags", [("--csv", "t.csv"), ("--gtest-filter", "A.*")])
def test_a_flag_for_another_kind_of_suite_is_refused(cli, flags):
    done = cli("run", "--pytest", ".", *flags)
    assert (done.returncode, f"{flags[0]} is for" in done.stderr) == (2, True)


@pytest.mark.slow
def test_an_interrupted_repeat_keeps_a_failure_that_followed_another(run):
    source = """
    @pytest.mark.xfail
    def test_spoils(): lost.append(1); assert 0

    def test_spoiled():
        assert not lost
        if os.path.exists("passed once"):
            os.kill(os.getppid(), signal.SIGTERM)
            time.sleep(99)
        open("passed once", "w").close()
    """
    assert run(source, "--repeat", 2)[1]["test_spoiled"] == "flaky"

"""Users' text neither drives a terminal nor commands a CI service, whichever command prints it."""

import contextlib
import os
import pty
import re
import subprocess
import sys

import pytest
from jobs import Job
from support import COMMAND

HOSTILE = "x\n::error::planted\r::warning::planted ##[error]planted ##vso[task.complete]\x1b[2J\x1b[31m\x07 end"
LIVE = re.compile(r"(?:^|[\r\n])\s*::|##(?:vso)?\[|[\x00-\x08\x0b\x0c\x0e-\x1f]")
RULES = 'expect:\n- when: {op: matmul}\n  skip: "%s"\n' % HOSTILE.encode("unicode_escape").decode()  # noqa: UP031
KERNEL = f"def broken(a, b):\n    raise RuntimeError({HOSTILE[1:].replace(chr(10), ' ', 1)!r})\n"
PROBLEM = "matmul:m=1,n=1,k=1"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "rules.yaml").write_text(RULES)
    (tmp_path / "kernel.py").write_text(KERNEL.replace("\\r", " "))
    return tmp_path


@pytest.mark.parametrize(
    "arguments",
    [
        ["list", PROBLEM, "--target", "gfx942", "--rules", "rules.yaml"],
        ["list", PROBLEM, "--explain", "matmul", "--rules", "rules.yaml"],
        ["coverage", PROBLEM, "--target", "gfx942", "--rules", "rules.yaml"],
        ["shrink", PROBLEM, "--backend", "kernel.py:broken", "--device", "cpu", "--budget", "0"],
        ["run", PROBLEM, "--backend", "kernel.py:broken", "--device", "cpu", "--triage", "0"],
        ["list", f"--{HOSTILE}"],
        ["selftest", HOSTILE],
        ["audit", HOSTILE],
    ],
    ids=["list", "explain", "coverage", "shrink", "run", "unknown flag", "extra argument", "bad input"],
)
@pytest.mark.slow
def test_users_text_is_only_text(arguments, folder):
    done = subprocess.run([*COMMAND, *arguments], cwd=folder, capture_output=True, check=False)
    output = f"{done.stdout.decode()}\n{done.stderr.decode()}"
    assert "planted" in output
    assert not LIVE.search(output), output


def test_scrub_lets_no_command_through():
    done = subprocess.run(
        [*COMMAND, "scrub"], input=b"\x1b[1m::error::a\nb ##[error]c\n", capture_output=True, check=True
    )
    assert done.stdout == b"| ::error::a\nb ## [error]c\n"


def test_a_step_neither_drives_the_terminal_nor_shows_what_it_asks_to_mask(tmp_path):
    (tmp_path / "said").write_text(f"{HOSTILE}\n::add-mask::hush\n")
    job = Job(tmp_path)
    assert job.run("steps: [{name: a, run: cat said; false}]") != 0
    assert "planted" in job.stderr
    assert not LIVE.search(f"{job.stdout}\n{job.stderr}")
    assert "hush" not in job.stdout + job.stderr


@pytest.mark.slow
def test_a_terminal_gets_our_colours_and_not_a_kernels(folder):
    ours, theirs = pty.openpty()
    command = [*COMMAND, "run", PROBLEM, "--backend", "kernel.py:broken", "--device", "cpu", "--triage", "0"]
    environment = {name: value for name, value in os.environ.items() if name != "NO_COLOR"} | {"TERM": "xterm"}
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=theirs, stderr=theirs):
        os.close(theirs)
        shown = b""
        with os.fdopen(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):  # Its end is an error.
            while piece := terminal.read(4096):
                shown += piece
    assert b"\x1b[1;31mFAILED" in shown
    assert b"\x1b[2J" not in shown
    assert b"\x1b[31m\x07" not in shown
    assert set(re.findall(rb"\\x1b\[[^a-zA-Z]*.|\\r", shown)) == {rb"\x1b[2J", rb"\x1b[31m"}


def test_the_replaced_streams_still_work_when_they_are_put_back():
    program = (
        "import sys; from kernelproof.cli.streams import make_inert; make_inert(); print('first', end=' '); "
        "sys.stdout = sys.__stdout__; print('second')"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (0, "first second\n")

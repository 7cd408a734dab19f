import collections
import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from support import COMMAND, EXAMPLES, journal, why_no_gpu

from kernelproof.cli import app

TINY, HUGE = "matmul:m=8,n=8,k=8,dtype=f32", "matmul:m=16777216,n=16777216,k=8,dtype=f32"
KERNELS = """
import os
import numpy as np
import kernelproof

np.seterr(all="ignore")

def by_size(a, b):
    if len(a) == 2:
        raise kernelproof.Unsupported("no kernel for m=2 [red]")
    if len(a) == 3:
        raise RuntimeError("launch failed")
    if len(a) == 5:
        os.abort()
    if len(a) == 6:
        raise SystemExit(0)
    return a @ b + np.float32(len(a) == 4)

def never(a, b):
    raise kernelproof.Unsupported("not mine")
"""


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine.py").write_text(KERNELS)
    return lambda name: ("--backend", f"mine.py:{name}", "--device", "cpu")


def with_m(m):
    return f"matmul:m={m},n=8,k=8,dtype=f32"


def test_every_planned_case_gets_one_line_and_the_run_goes_on(cli, mine, tmp_path):
    problems = [with_m(2), with_m(3), HUGE, with_m(4), with_m(1)]
    done = cli("run", *problems, with_m(1), *mine("by_size"), "--out", "run", "--seed", 5, "--triage", 0)
    assert done.returncode == 1
    lines = journal(tmp_path / "run")
    assert [(line["suite"], line["id"]) for line in lines] == [("mine.py:by_size", each) for each in problems]
    assert [line["outcome"] for line in lines] == ["unsupported", "failed", "oom", "failed", "passed"]
    assert "no kernel for m=2 [red]" in done.stdout
    assert 'mine.py", line 12, in by_size' in done.stdout
    assert "1 passed, 2 failed, 1 unsupported, 1 oom in" in done.stdout
    header = json.loads((tmp_path / "run/run.json").read_text())
    assert (header["format_version"], header["target"], header["seed"]) == (1, "cpu", 5)
    assert {"kernelproof", "python", "numpy"} <= set(header["versions"])
    assert len(header["plan_digest"]) == 64


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ((with_m(1), with_m(2)), 1),
        ((with_m(1), with_m(2), HUGE, "--allow", "unsupported"), 1),
        ((with_m(1), with_m(2), HUGE, "--allow", "unsupported", "--allow", "oom"), 0),
        ((with_m(2), "--allow", "unsupported"), 3),
        ((with_m(1), with_m(4), "-k", "m=1,"), 0),
        ((with_m(1), "-k", "nothing"), 3),
        ((with_m(1), "--timeout", "20m", "--triage-budget", "0"), 0),
        ((with_m(1), "--timeout", "soon"), 2),
        ((with_m(4), "--allow", "failed"), 2),
    ],
)
@pytest.mark.slow
def test_exit_codes(cli, mine, arguments, code):
    assert cli("run", *arguments, *mine("by_size"), "--triage", 0).returncode == code


@pytest.mark.slow
def test_a_suite_skips_what_a_backend_does_not_claim_and_all_skipped_is_not_green(cli, mine):
    done = cli("run", "smoke", *mine("never"))
    assert done.returncode == 3
    assert "skipped 28: not mine" in done.stdout
    assert "skipped 2: the kernel has no parameter for c, alpha, beta" in done.stdout


@pytest.mark.slow
def test_a_backend_that_checked_nothing_is_not_hidden_by_another(cli, mine):
    assert cli("run", "smoke", "--backend", "numpy", *mine("never")).returncode == 3


@pytest.mark.slow
def test_a_kernel_that_kills_its_process_loses_no_other_case(cold_starts, cli, mine, tmp_path):
    done = cli("run", *map(with_m, (1, 5, 7, 6, 8)), *mine("by_size"), "--out", "run", "--triage", 0)
    assert [line["outcome"] for line in journal(tmp_path / "run")] == [
        "passed",
        "crashed",
        "passed",
        "crashed",
        "passed",
    ]
    assert "SIGABRT" in done.stdout
    assert "in by_size" in done.stdout


def test_a_failure_is_compared_with_a_base_backend(cli, mine):
    done = cli("run", with_m(4), *mine("by_size"), "--base", "numpy", "--triage", 1)
    assert "always fails: 1 of 1 runs alone; probably new: passes in 3 of 3 runs on the base" in done.stdout


def test_a_pass_without_guards_says_so(cli, mine, tmp_path):
    assert "passed 1: the kernel takes no `out`" in cli("run", TINY, *mine("by_size"), "--out", "run").stdout
    assert "no guard bands" in journal(tmp_path / "run")[0]["reason"]


@pytest.mark.slow
def test_smoke_passes_with_no_flags_and_says_where_it_ran(cold_starts, cli):
    done = cli("run", "smoke")
    assert done.returncode == 0, done.stdout
    assert ("checking numpy on the CPU" if why_no_gpu() else "checking torch on cuda") in done.stderr
    assert "\x1b" not in done.stdout + done.stderr


@pytest.mark.slow
def test_each_backend_is_a_suite(cli, mine, tmp_path):
    done = cli("run", with_m(4), "--backend", "numpy", *mine("by_size"), "--out", "run")
    assert [(line["suite"], line["outcome"]) for line in journal(tmp_path / "run")] == [
        ("numpy", "passed"),
        ("mine.py:by_size", "failed"),
    ]
    assert "[mine.py:by_size]" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("run", "matmul:m=8,n=8,k=8,dtype=bf61"), "did you mean 'bf16'"),
        (("run", "smok"), "did you mean 'smoke'"),
        (("run", "cases.yaml"), "there is no such file"),
        (("run", "."), "found no cases in it"),
        (("run",), "there is nothing to check"),
        (("run", TINY, "--backend", "nunpy"), "did you mean 'numpy'"),
        (("run", TINY, "--backend", "mine.py"), "write it as FILE.py:FUNC"),
        (("run", TINY, "--backend", "gone.py:f"), "there is no file gone.py"),
        (("run", TINY, "--backend", "mine.py:bysize"), "did you mean 'by_size'"),
        (("run", TINY, "--backend", "broken.py:f"), "broken.py:2: importing it raised ModuleNotFoundError"),
        (("run", TINY, "--backend", "numpy", "--device", "cuda"), "NumPy arrays cannot live on 'cuda'"),
        (("run", TINY, "--repeat", "0"), "repeat is 0"),
        (("run", "--pytest", ".", "--repeat", "0"), "repeat is 0"),
        (("selftest", "--seed", "-1"), "seed is -1"),
    ],
)
@pytest.mark.slow
def test_bad_input_is_exit_2_with_a_way_out(cli, mine, tmp_path, arguments, message):
    (tmp_path / "broken.py").write_text("\nimport no_such_module\n")
    done = cli(*arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


@pytest.mark.slow
def test_a_missing_device_or_an_unwritable_folder_is_exit_3(cli, mine):
    assert cli("run", TINY, "--device", "cuda:63").returncode == 3
    assert cli("run", TINY, "--device", "cpu", "--out", "mine.py/run").returncode == 3


def test_a_run_folder_is_never_overwritten(cli, tmp_path):
    assert cli("run", TINY, "--device", "cpu", "--out", "run").returncode == 0
    before = journal(tmp_path / "run")
    assert cli("run", with_m(1), "--device", "cpu", "--out", "run").returncode == 2
    assert journal(tmp_path / "run") == before


def test_a_kernel_in_a_package_can_import_its_neighbours(cli, tmp_path):
    (tmp_path / "pkg").mkdir()
    for name, text in {"__init__": "", "base": KERNELS, "top": "from .base import by_size as kernel"}.items():
        (tmp_path / f"pkg/{name}.py").write_text(text)
    assert cli("run", TINY, "--backend", "pkg/top.py:kernel", "--device", "cpu").returncode == 0


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar():
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    subprocess.run(
        [*COMMAND, "run", TINY, "--device", "cpu"],
        stderr=theirs,
        stdout=subprocess.DEVNULL,
        env=environment,
        check=True,
    )
    shown = os.read(ours, 1 << 16)
    for end in (ours, theirs):
        os.close(end)
    assert b"0/1" in shown


def test_what_list_prints_is_an_input(cli, tmp_path):
    listed = cli("list", EXAMPLES / "cases.yaml").stdout
    (tmp_path / "again.txt").write_text(listed)
    assert len(listed.splitlines()) == 14
    assert [json.loads(line)["id"] for line in cli("list", "again.txt", "--json").stdout.splitlines()] == listed.split()


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["list", "edges"],
        ["lint", EXAMPLES / "suite"],
        ["coverage", EXAMPLES / "suite"],
        ["init", "--schema"],
        ["run", TINY, "--backend", "numpy"],
        ["run", TINY, "--backend", "numpy", "--json"],
    ],
)
@pytest.mark.slow
def test_a_closed_pipe_is_quiet(arguments):
    buffered = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    with subprocess.Popen(
        [*COMMAND, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=buffered
    ) as process:
        process.stdout.close()
        assert b"pipe" not in process.stderr.read().lower()
    assert process.returncode != 0


def test_a_full_disk_is_exit_3():
    with Path("/dev/full").open("w") as full:
        done = subprocess.run([*COMMAND, "list", TINY], stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert (done.returncode, done.stderr.endswith("device; the output is not whole\n")) == (3, True)


@pytest.mark.slow
def test_with_json_stdout_has_the_journal_and_nothing_else(cli, mine, tmp_path):
    ran = cli("run", with_m(1), with_m(4), *mine("by_size"), "--backend", "numpy", "--out", "run", "--json")
    for done in (ran, cli("merge", "run", "--out", "merged", "--json")):
        lines = sorted(map(json.loads, done.stdout.splitlines()), key=str)
        assert (done.returncode, lines) == (1, sorted(journal(tmp_path / "run"), key=str))
        assert "3 passed, 1 failed" in done.stderr
    (tmp_path / "job.yaml").write_text("version: 1\nsteps: [{name: a, cases: ['matmul:m=8,n=8,k=8'], backend: numpy}]")
    assert json.loads(cli("run", "job.yaml", "--json").stdout)["outcome"] == "passed"


def test_the_commands_speak_with_one_voice():
    commands, meanings = typer.main.get_command(app).commands, collections.defaultdict(set)
    for name, command in commands.items():
        flags = {flag: each for each in command.params for flag in each.opts if flag.startswith("-")}
        assert f"Example: kernelproof {name} " in command.epilog
        assert set(re.findall(r" (-[\w-]+)", command.epilog)) <= flags.keys()
        assert name in ("scrub", "init") or flags.keys() & {"--json", "--format"}
        for flag, each in flags.items():
            assert each.help, flag
            meanings[flag].add(each.metavar)
    assert {flag: kinds for flag, kinds in meanings.items() if len(kinds) > 1} == {}


def test_help_imports_nothing_large():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "run", "--help"], capture_output=True, text=True, check=True
    )
    assert "Example:" in done.stdout
    assert not {"numpy", "torch", "pydantic"} & {line.split("|")[-1].strip() for line in done.stderr.splitlines()}


@pytest.mark.slow
def test_text_that_the_locale_lacks_is_no_crash(cli):
    done = cli(
        "run",
        "matmul:m=129,n=40,k=65",
        "--backend",
        f"{EXAMPLES}/kernels.py:tiled_with_bug",
        "--device",
        "cpu",
        "--triage",
        0,
        PYTHONIOENCODING="ascii",
    )
    assert (done.returncode, "129 \\xd7 40" in done.stdout) == (1, True)

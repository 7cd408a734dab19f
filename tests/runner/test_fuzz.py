"""`kernelproof fuzz`, with real workers."""

import csv
import json
import re
import signal
import subprocess
import sys
import time

import pytest

from kernelproof.ops import parse_problem
from kernelproof.plan.search.space import spaces_of
from kernelproof.results.journal import read_run
from kernelproof.results.outcome import Outcome
from kernelproof.runner.fuzz.named import Named, fixed_keys

KERNELS = """
import os, time
import numpy as np

def right(a, b, out):
    with np.errstate(all="ignore"):
        out[...] = a.astype("f4") @ b.astype("f4")

def needs_three_conditions(a, b, out):
    is_met = len(b) % 16 == 1 and len(a) > 8 and b.strides[0] < b.strides[1]
    right(a[:, :-1], b[:-1], out) if is_met and len(b) > 1 else right(a, b, out)

def has_two_bugs(a, b, out):
    is_met = len(a) > 32 or b.strides[0] < b.strides[1]
    out.fill(1000) if is_met or a.dtype != "f2" else right(a, b, out)

def has_a_known_and_a_new_bug(a, b, out):
    out.fill(np.nan) if len(a) < 3 else out.fill(1000) if len(a) > 8 else right(a, b, out)

def wrong_in_another_python(a, b, out):
    out.fill(1000) if {"IS_OTHER", "IS_SET"} <= set(os.environ) else right(a, b, out)

def breaks_its_file(a, b, out):
    open(__file__, "w").write("raise ImportError('the build is gone')")
    os.abort()

def always_wrong(a, b, out):
    out.fill(1000)

calls = []

def wrong_only_at_first(a, b, out):
    calls.append(None)
    always_wrong(a, b, out) if len(calls) == 1 else right(a, b, out)

def miscounts_its_workspace(a, b, out):
    np.empty(2**52 if len(b) % 8 else 1, "u1")
    right(a, b, out)

def dies_and_hangs(a, b, out):
    if len(a) > 300:
        os.abort()
    if len(a) < 7:
        time.sleep(600)
    right(a, b, out)

def truncates_or_loses(a, b, out):
    if len(a) > 100:
        return right(a[:, 1:], b[1:], out)
    with np.errstate(all="ignore"):
        wide = a.astype("f4") @ b.astype("f4")
    cut = (wide.view("u4") >> 16).astype("u2").view(out.dtype)
    out[...] = np.where(np.isfinite(wide), cut, wide.astype(out.dtype))
"""
PLAIN = "values=usual,batch=1,alpha=1,c=none,beta=0,"
PLAIN += "dtype={0},dtype_b={0},out={0},scale=none,scale_b=none,bias=none,act=none"
SMALL = f"matmul:{PLAIN.format('f32')},n=8"
NO_EXTRAS = "sparse=none,amax=0,aux=none,alpha_vector=0,scale_d=0"
DEFINED = """
import torch, kernelproof

def reference(x):
    return x * x.sum(-1, keepdim=True)

scaled = kernelproof.define(reference, inputs={"x": "f32[rows,cols]"}, sizes={"rows": 8, "cols": 24}, free=["rows"])

def wrong_on_ragged_rows(x):
    return x * x[:, : x.shape[1] // 8 * 8 or None].sum(-1, keepdim=True)
"""


@pytest.fixture(autouse=True)
def kernels(tmp_path):
    (tmp_path / "k.py").write_text(KERNELS)


def fuzz(cli, kernel, *flags, name=SMALL):
    return cli("fuzz", name, "--backend", f"k.py:{kernel}", "--device", "cpu", "-j", "1", *flags)


@pytest.mark.slow
def test_a_fault_is_found_shrunk_and_scripted_and_then_known(cli, tmp_path):
    done = fuzz(cli, "needs_three_conditions", "--count", 100, "--triage-budget", 10)
    assert done.returncode == 1, done.stdout
    run = read_run(tmp_path / "fuzz-1")
    failed = [result for result in run.results if result.outcome is Outcome.FAILED]
    assert run.header.finished
    assert sorted(run.plan["k.py:needs_three_conditions"]) == sorted(result.id for result in run.results)
    assert len(run.results) == 100
    assert any(",k=17," in result.triage and "m=9," in result.triage for result in failed)
    script = subprocess.run([sys.executable, "fuzz-1/finding-1.py"], cwd=tmp_path, capture_output=True, check=False)
    assert script.returncode == 1
    assert cli(*failed[0].rerun.split()[1:], "--triage", 0).returncode == 1
    assert cli("report", "fuzz-1").returncode == 1

    symptoms = sorted({result.symptom for result in failed})
    rule = {"when": {"op": "matmul"}, "xfail": "the tail is lost", "symptom": symptoms}
    (tmp_path / "rules.yaml").write_text(json.dumps({"expect": [rule]}))
    done = fuzz(cli, "needs_three_conditions", "--count", 64, "--rules", "rules.yaml")
    assert done.returncode == 0, done.stdout
    assert "known" in done.stdout.split("the tail is lost")[0].splitlines()[-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "outcome", "words"),
    [("always_wrong", Outcome.FAILED, "never passes is not flaky"), ("wrong_only_at_first", Outcome.FLAKY, "known")],
)
def test_a_flaky_rule_covers_only_a_failure_that_reruns_show_to_be_rare(cli, tmp_path, kernel, outcome, words):
    (tmp_path / "rules.yaml").write_text("expect: [{when: {op: matmul}, flaky: a race}]")
    name = f"{SMALL},m=3,{NO_EXTRAS}"
    done = fuzz(cli, kernel, "--count", 6, "--memory", 16, "--rules", "rules.yaml", "--triage", 0, name=name)
    results = read_run(tmp_path / "fuzz-1").results
    rerun = [each for each in results if each.triage]
    assert (done.returncode, len(results)) == (int(outcome is Outcome.FAILED), 6)
    assert {each.outcome for each in rerun} == {outcome}
    assert words in rerun[0].triage


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "code"), [((), 1), (("--allow", "oom"), 0)])
def test_running_out_of_memory_on_a_small_problem_is_a_finding(cli, flags, code):
    name = f"{SMALL},{NO_EXTRAS}"
    done = fuzz(cli, "miscounts_its_workspace", "--count", 20, "--memory", 16, "--triage", 0, *flags, name=name)
    assert (done.returncode, "runs out of memory on a small problem" in done.stdout) == (code, bool(code))
    assert "an allocation failed" in done.stdout


@pytest.mark.slow
def test_the_search_stops_drawing_arguments_that_a_kernel_does_not_take(cli, tmp_path):
    name = "matmul:m=3,n=4,k=5,dtype=f32,dtype_b=f32,out=f32,batch=1,values=usual"
    done = fuzz(cli, "right", "--count", 200, "--triage", 0, name=name)
    lacks = [bool(result.missing_parameters) for result in read_run(tmp_path / "fuzz-1").results]
    assert re.search(f"not checked {sum(lacks)}: the kernel has no parameter for .*alpha", done.stdout)
    assert sum(lacks[:64]) > 20
    assert sum(lacks[128:]) < 5


@pytest.mark.slow
def test_a_finding_is_shrunk_and_shown_with_the_interpreter_and_variables_that_found_it(cli, tmp_path):
    (python := tmp_path / "python").write_text(f'#!/bin/sh\nIS_OTHER=1 exec {sys.executable} "$@"\n')
    python.chmod(0o755)
    (tmp_path / "chips.yaml").write_text("chips: [{name: gfx1260, like: gfx1250}]")
    flags = ("--count", 2, "--python", python, "--env", "IS_SET=1", "--chips", "chips.yaml")
    done = fuzz(cli, "wrong_in_another_python", *flags, name=f"{SMALL},m=3,k=5")
    assert done.returncode == 1, done.stdout
    assert "shrinks to" in "".join(result.triage for result in read_run(tmp_path / "fuzz-1").results)
    assert "finding-1.py shows the fault" in done.stdout
    assert re.search(f"rerun   IS_SET=1 kernelproof run .* --chips chips.yaml --python {python}\n", done.stdout)


@pytest.mark.slow
def test_any_number_of_workers_gets_the_same_problems(cold_starts, cli, tmp_path):
    for workers in (1, 3):
        done = fuzz(cli, "right", "--count", 120, "-j", workers, "--out", workers, name=f"{SMALL},k=5")
        assert done.returncode == 0, done.stdout
    first, second = (read_run(tmp_path / name).header.plan_digest for name in "13")
    assert first == second


ROOM_FOR_ONE = """
import pathlib, time, numpy as np
from kernelproof.devices.numpy_device import NumpyDevice

NumpyDevice.free_bytes = lambda self, wanted: 40 << 20
busy, calls, waited = map(pathlib.Path, ("busy", "calls", "waited"))

def kernel(a, b, out):
    if len(a) < 1000:
        with calls.open("a") as file:
            file.write("x")
    else:
        busy.touch(exist_ok=False)
        while not waited.exists() and len(calls.read_text()) < 80:
            time.sleep(0.01)
        waited.touch()
        busy.unlink()
    np.matmul(a, b, out=out)
"""


@pytest.mark.slow
def test_small_problems_go_on_while_large_ones_wait_for_memory(cold_starts, cli, tmp_path):
    (tmp_path / "k.py").write_text(ROOM_FOR_ONE)
    (tmp_path / "calls").touch()
    small, large = (f"matmul:{PLAIN.format('f32')},{NO_EXTRAS},m={m},n={m},k=40" for m in (9, 1000))
    done = fuzz(cli, "kernel", large, "--count", 60, "--timeout", 10, "--triage", 0, "-j", 2, name=small)
    assert done.returncode == 0, done.stdout
    results = read_run(tmp_path / "fuzz-1").results
    assert sum("m=1000" in each.id and each.outcome is Outcome.PASSED for each in results) >= 10


@pytest.mark.slow
def test_problems_that_wait_for_memory_are_left_out_once_the_search_is_stopped(cold_starts, cli, tmp_path):
    (tmp_path / "k.py").write_text(ROOM_FOR_ONE + "\ndef wrong(a, b, out):\n    out[...] = 1\n")
    large = f"matmul:{PLAIN.format('f32')},{NO_EXTRAS},m=1000,n=1000,k=40"
    done = fuzz(cli, "wrong", "--count", 200, "--max-failures", 1, "--triage", 0, "-j", 2, name=large)
    results = read_run(tmp_path / "fuzz-1").results
    assert done.returncode == 1
    assert 1 <= sum(each.outcome is Outcome.FAILED for each in results) <= 14  # Each of two workers holds up to six.


@pytest.mark.slow
def test_a_search_goes_on_after_crashes_and_hangs(cold_starts, cli, tmp_path):
    dying, hanging, passing = (f"{SMALL},k=5,m={m},amax=0,aux=none,alpha_vector=0,scale_d=0" for m in (301, 5, 16))
    flags = ["--count", 10, "--timeout", 1.5, "--triage", 0, "-j", 2, "--json"]
    done = fuzz(cli, "dies_and_hangs", dying, hanging, *flags, name=passing)
    results = list(map(json.loads, done.stdout.splitlines()))
    assert done.returncode == 1
    assert len(results) == 10
    for result in (result for result in results if result["outcome"] != "skipped"):
        m = int(result["id"].split(",")[0].partition("=")[2])
        assert result["outcome"] == ("crashed" if m > 300 else "timeout" if m < 7 else "passed"), result
    assert {result["outcome"] for result in results} >= {"crashed", "timeout", "passed"}


@pytest.mark.slow
def test_cheaper_arithmetic_is_listed_apart(cli, tmp_path):
    name = f"matmul:{PLAIN.format('bf16')},n=32,k=40"
    done = fuzz(cli, "truncates_or_loses", "--count", 40, "--triage", 0, name=name)
    wrong, _, cheaper = done.stdout.partition("Wrong results")[2].partition("Cheaper arithmetic")
    assert "missing" in wrong
    assert "--declare rounding" in cheaper
    assert "--declare" not in wrong
    assert {result.declaration for result in read_run(tmp_path / "fuzz-1").results} == {"", "rounding"}


@pytest.mark.slow
def test_a_search_ends_one_time_limit_after_its_time_whatever_is_queued(cli, tmp_path):
    fuzz(cli, "dies_and_hangs", "--for", 0.5, "--timeout", 1, "--triage", 0, name=f"{SMALL},m=3")
    results = read_run(tmp_path / "fuzz-1").results
    assert sum(result.outcome is Outcome.TIMEOUT for result in results) <= 1
    assert sum("time ended" in result.reason for result in results) >= 4


@pytest.mark.slow
def test_two_bugs_with_one_symptom_are_both_shrunk_and_keep_the_fixed_keys(cli, tmp_path):
    name = f"matmul:{PLAIN.format('f16')},n=2,k=2,{NO_EXTRAS}"
    done = fuzz(cli, "has_two_bugs", "--count", 40, "--memory", 1, name=name)
    summary = done.stdout.partition("Wrong results")[2]
    small, tall = sorted(re.findall("FAILED (.*)", summary))
    assert small.startswith("matmul:m=1,n=2,k=2,dtype=f16,layout=")
    assert tall == "matmul:m=33,n=2,k=2,dtype=f16"
    failed = [result for result in read_run(tmp_path / "fuzz-1").results if result.outcome is Outcome.FAILED]
    assert all("shrinks to" in result.triage for result in failed)


@pytest.mark.slow
def test_a_new_fault_does_not_shrink_into_a_known_one(cli, tmp_path):
    rules = [{"when": {"m": 1}, "skip": "it hangs"}, {"when": {"op": "matmul"}, "xfail": "old", "symptom": "NaN"}]
    (tmp_path / "rules.yaml").write_text(json.dumps({"expect": rules}))
    name = f"{SMALL},k=2,layout=nn,{NO_EXTRAS}"
    done = fuzz(cli, "has_a_known_and_a_new_bug", "--count", 8, "--memory", 1, "--rules", "rules.yaml", name=name)
    assert re.findall("FAILED (.*)", done.stdout) == ["matmul:m=9,n=8,k=2,dtype=f32"], done.stdout


@pytest.mark.slow
def test_a_named_operation_that_was_not_checked_fails_the_run(cli, tmp_path):
    plain = f"{SMALL},k=4,m=4,{NO_EXTRAS}"
    biased = plain.replace("bias=none", "bias=f32")
    done = fuzz(cli, "right", biased, "--count", 20, name=plain)
    run = read_run(tmp_path / "fuzz-1")
    assert {result.outcome for result in run.results} == {Outcome.SKIPPED, Outcome.PASSED}
    assert (done.returncode, [each.reason.split()[0] for each in run.incidents]) == (1, [biased])


@pytest.mark.slow
def test_a_search_of_all_operations_fails_if_it_checks_only_empty_problems(cli, tmp_path):
    (tmp_path / "r.yaml").write_text('expect: [{when: {id: "*:n=0,*"}, flaky: kept}, {when: {id: "*"}, skip: all}]')
    done = cli("fuzz", "--backend", "numpy", "--count", 60, "--memory", 8, "-j", 1, "--rules", "r.yaml")
    run = read_run(tmp_path / "fuzz-1")
    assert Outcome.PASSED in {result.outcome for result in run.results}
    assert done.returncode == 1
    assert "only problems with a size of 0 were checked" in done.stdout


def test_a_search_names_the_rules_that_have_expired_or_need_an_unknown_version(cli, tmp_path):
    rules = ["{when: {op: matmul}, skip: old, until: 2020-01-01}", "{when: {version: {nosuch: '1'}}, skip: other}"]
    (tmp_path / "r.yaml").write_text("expect:\n" + "".join(f"  - {rule}\n" for rule in rules))
    done = fuzz(cli, "right", "--count", 1, "--rules", "r.yaml", name=f"{SMALL},k=4,m=4,{NO_EXTRAS}")
    assert "r.yaml:2: this rule expired on 2020-01-01" in done.stderr
    assert "r.yaml:3: the version of nosuch is not known" in done.stderr


@pytest.mark.parametrize(
    ("name", "problem", "counts"),
    [
        ("matmul:out=f32,ldd=+8", "matmul:m=3,n=4,k=5,ldd=12", True),
        ("matmul:out=f16", "matmul:m=3,n=4,k=5", False),
        ("matmul:m=3", "matmul:m=3,n=4,k=5,batch=0", False),
        ("matmul:batch=0", "matmul:m=3,n=4,k=5,batch=0", True),
    ],
)
def test_a_problem_counts_for_a_name_if_it_has_its_keys_and_some_values(name, problem, counts):
    assert Named(name, spaces_of([name])).is_checked_by(parse_problem(problem)) is counts


@pytest.mark.slow
def test_findings_are_reported_though_no_worker_starts_any_more(cli):
    done = fuzz(cli, "breaks_its_file", "--count", 40)
    assert done.returncode == 1
    assert "the build is gone" in done.stdout
    assert "SIGABRT" in done.stdout.partition("Wrong results")[2]


def test_a_search_that_checks_nothing_is_no_pass(cli):
    done = fuzz(cli, "right", "--count", 20, name="matmul:bias=f32,dbias=none")
    assert done.returncode == 3
    assert "nothing was checked" in done.stderr


@pytest.mark.slow
def test_a_search_stops_at_its_limit_of_failures_and_writes_a_table(cli, tmp_path):
    flags = ["--for", "1h", "--max-failures", "3", "--triage", "0", "--csv", "table.csv"]
    assert fuzz(cli, "always_wrong", *flags).returncode == 1
    run = read_run(tmp_path / "fuzz-1")
    assert sum(result.outcome is Outcome.FAILED for result in run.results) >= 3
    assert any("was stopped after" in incident.reason for incident in run.incidents)
    rows = list(csv.reader((tmp_path / "table.csv").read_text().splitlines()))
    assert {row[0] for row in rows[1:]} == {result.id for result in run.results}


@pytest.mark.slow
def test_searches_that_start_together_each_get_a_folder(tmp_path):
    command = [sys.executable, "-m", "kernelproof", "fuzz", SMALL, "--backend", "k.py:right", "--device", "cpu", "-j1"]
    searches = [subprocess.Popen([*command, "--count", "20", "--seed", seed], cwd=tmp_path) for seed in "12"]
    assert [search.wait() for search in searches] == [0, 0]
    assert {read_run(tmp_path / name).header.seed for name in ("fuzz-1", "fuzz-2")} == {1, 2}


@pytest.mark.slow
def test_an_interrupted_search_keeps_its_results_and_is_no_pass(cli, tmp_path):
    command = [sys.executable, "-m", "kernelproof", "fuzz", SMALL, "--backend", "k.py:right", "--for", "1h", "-j", "1"]
    with subprocess.Popen([*command, "--device", "cpu"], cwd=tmp_path, stdout=subprocess.DEVNULL) as process:
        journal = tmp_path / "fuzz-1/results.jsonl"
        while process.poll() is None and not (journal.exists() and b"passed" in journal.read_bytes()):
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
    assert process.returncode == 1
    assert read_run(tmp_path / "fuzz-1").results
    assert cli("report", "fuzz-1").returncode != 0


@pytest.mark.torch
def test_a_defined_problem_is_searched(cli, tmp_path):
    (tmp_path / "k.py").write_text(DEFINED)
    done = fuzz(cli, "wrong_on_ragged_rows", "--count", 5, "--triage", 0, name="k.py:scaled:dtype=f32,rows=3")
    assert done.returncode == 1, done.stderr
    for result in read_run(tmp_path / "fuzz-1").results:
        columns = int(result.id.partition("cols=")[2].partition(",")[0])
        if result.outcome is not Outcome.SKIPPED:
            assert (result.outcome is Outcome.FAILED) == bool(columns > 8 and columns % 8), result.id


@pytest.mark.torch
def test_a_search_of_a_defined_problem_passes_with_a_correct_kernel(cli, tmp_path):
    (tmp_path / "k.py").write_text(DEFINED)
    done = fuzz(cli, "reference", "--count", 3, "--memory", 16, name="k.py:scaled:dtype=f32")
    assert (done.returncode, "3 passed" in done.stdout) == (0, True), done.stdout


@pytest.mark.torch
def test_a_defined_problem_keeps_its_fixed_keys_and_stands_for_no_other_operation(tmp_path):
    file = tmp_path / "k.py"
    file.write_text(DEFINED + "matmul = kernelproof.define(torch.neg, inputs={'x': 'f32[rows]'}, sizes={'rows': 8})")
    named = [Named(text, spaces_of([text])) for text in (f"{file}:scaled:rows=3", f"{file}:matmul", "matmul")]
    scaled, negated = parse_problem(f"{file}:scaled:rows=3,cols=5"), parse_problem(f"{file}:matmul:rows=3")
    assert fixed_keys(named, scaled) == ("rows",)
    assert [each.is_checked_by(scaled) for each in named] == [True, False, False]
    assert [each.is_checked_by(negated) for each in named] == [False, True, False]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["matmul"], "--for 10m"),
        (["--for", "1", "--backend", "k.py:right"], "say which operation"),
        (["k.py:scaled", "--for", "1"], "needs a kernel"),
        (["matmul", "--for", "1", "--csv", "nowhere/table.csv"], "a folder that exists"),
        (["conv:size", "--for", "1"], "is not KEY=VALUE"),
        (["matmul", "conv:c=7,groups=2", "--count", "1", "--device", "cpu"], "does not divide"),
    ],
)
def test_bad_usage(cli, tmp_path, arguments, message):
    done = cli("fuzz", *arguments)
    assert done.returncode == 2
    assert message in done.stderr
    assert not (tmp_path / "fuzz-1").exists()


@pytest.mark.slow
def test_a_search_is_a_jobs_step_and_a_nightly_takes_a_new_seed(cli, tmp_path):
    step = {"name": "hunt", "fuzz": [f"{SMALL},k=17,layout=nt"], "count": 12, "for": "5m", "workers": 1}
    step |= {"backend": "k.py:needs_three_conditions", "device": "cpu", "base": "k.py:right"}
    (tmp_path / "kernelproof.yaml").write_text(json.dumps({"version": 1, "steps": [step]}))
    assert cli("run", "--out", "desk").returncode == 1
    failed = [result for result in read_run(tmp_path / "desk").results if result.outcome is Outcome.FAILED]
    assert failed
    assert all(result.on_base == "new" for result in failed)
    assert (tmp_path / "desk/logs/hunt/finding-1.py").exists()

    step |= {"backend": "k.py:right", "base": "false"}
    for name, count, event in (("first", 12, "push"), ("second", 4, "nightly")):
        (tmp_path / "kernelproof.yaml").write_text(json.dumps({"version": 1, "steps": [step | {"count": count}]}))
        assert cli("run", "--out", name, KERNELPROOF_EVENT=event).returncode == 0
    first, second = (read_run(tmp_path / name).plan["hunt"] for name in ("first", "second"))
    assert second != first[:4]
    compared = cli("report", "second", "--previous", "first")
    assert compared.returncode == 0
    assert "removed" not in compared.stdout.lower()

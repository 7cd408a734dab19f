"""A job's matrix, events and repeats, its shards, and resuming it."""

import fcntl
import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml
from jobs import Job, Repository, environment, junit, webhook
from msgspec.structs import replace
from support import journal

from kernelproof.errors import InputError
from kernelproof.results.journal import Run, read_run
from kernelproof.results.merge import merge

ONE = {"name": "one", "run": junit("check a true"), "results": "r.xml"}


@pytest.fixture
def job(tmp_path, monkeypatch):
    for name in ("tmp", "job"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    return Job(tmp_path / "job")


def essence(folder):
    """All of a job's run folder that does not depend on when and where it ran."""
    header, report = (json.loads((folder / name).read_text()) for name in ("run.json", "report.json"))
    return {
        "lines": sorted((line["suite"], line["id"], line["outcome"], line.get("reason")) for line in journal(folder)),
        "header": {key: header[key] for key in ("plan_digest", "suites", "shard", "versions", "loaded")},
        "report": {key: report[key] for key in ("outcome", "failed_step", "steps", "counts", "incidents")},
    }


def test_a_matrix_runs_each_combination_with_the_needs_and_exports_that_agree_with_it(job):
    text = f"""
steps:
- {{name: make, run: 'test $Lib != b/c; echo BUILT=$Lib >> $KERNELPROOF_ENV', matrix: {{Lib: [a, b/c, "off"]}}}}
- name: t
  needs: make
  matrix: {{Lib: [a, b/c, off], N: [1, 2]}}
  results: r.xml
  run: {json.dumps(junit('check same test "$BUILT" = "$Lib"; check known false'))}
expect: [{{when: {{suite: t, id: known}}, xfail: known}}]
"""
    assert job.run(text) == 3
    assert job.steps == {
        "make[Lib=a]": "success",
        "make[Lib=b/c]": "failure",
        "make[Lib=off]": "success",
        **{f"t[Lib={lib},N={n}]": "skipped" if "/" in lib else "success" for lib in ("a", "b/c", "off") for n in "12"},
    }
    assert job.report["warnings"] == []
    assert job.run(text, "--step", "t[Lib=off,N=2]") == 0
    assert list(job.steps) == ["make[Lib=off]", "t[Lib=off,N=2]"]


def test_a_step_runs_only_for_its_events(job):
    text = f"""
steps:
- {{name: long, run: 'true', on: [schedule, manual]}}
- {{name: after, run: 'true', needs: long}}
- {json.dumps(ONE)}
"""
    assert job.run(text, KERNELPROOF_EVENT="nightly") == 0
    assert list(job.steps) == ["long", "after", "one"]
    text = yaml.safe_dump(yaml.safe_load(text), sort_keys=False)
    assert "on:" not in text  # PyYAML has taken it for a boolean, and written `true`.
    assert job.run(text, KERNELPROOF_EVENT="pull_request") == 0
    assert list(job.steps) == ["one"]
    assert "without long, after" in job.stdout


def test_a_repeated_step_stops_at_its_first_failure(faulty, job):
    text = """
steps:
- {name: c, run: 'echo >> runs; test $(wc -l < runs) != 3', repeat: 5}
- {name: g, gtest: ./counted, repeat: 4}
"""
    (job.folder / "counted").write_text(f'#!/bin/sh\necho >> starts\nexec {faulty} "$@"\n')
    (job.folder / "counted").chmod(0o755)
    assert job.run(text) == 3
    assert job.report["steps"][0]["reason"] == "in repeat 3 of 5: exit code 1"
    assert (job.folder / "starts").read_text().count("\n") >= 1 + 4


def test_the_tests_that_a_keyword_leaves_out_are_neither_removed_nor_too_few(faulty, job):
    assert job.run(f"steps: [{{name: g, gtest: {faulty}}}]") == 0
    (header,) = job.folder.glob(".kernelproof/history/*/run.json")  # A run of the same second is not an earlier one.
    header.write_text(header.read_text().replace("+00:00", "+01:00"))
    assert job.run("", "--step", "g", "-k", "Case3") == 0
    assert job.outcomes("g") == {"Many.Case3": "passed"}
    assert job.report["previous"]
    assert job.report["tests"] == []


def test_a_command_gets_the_thread_budget_and_holds_the_gpus_lock(job, monkeypatch):
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    script = 'check held bash -c \'! flock -n "$LOCK" true\'; check nested flock "$KERNELPROOF_GPU_LOCK" true'
    first = """
echo "LOCK=$KERNELPROOF_GPU_LOCK" >> $KERNELPROOF_ENV
echo $OMP_NUM_THREADS > threads
until test -e locked; do sleep 0.02; done
"""
    steps = [
        {"name": "a", "run": first, "workers": 1024},
        {"name": "t", "run": "touch started\n" + junit(script), "results": "r.xml"},
    ]
    process = job.start(yaml.safe_dump({"host": {"gpu_lock": "locks"}, "steps": steps}))
    job.wait_for("threads")
    with next((job.folder / "locks").iterdir()).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (job.folder / "locked").touch()
        job.wait_for(".kernelproof/kernelproof/logs/t.log")
        time.sleep(0.2)
        assert not (job.folder / "started").exists()
    assert job.finish(process) == 0, job.stdout
    assert (job.folder / "threads").read_text() == "1\n"


def test_a_command_must_load_the_libraries_of_its_prefix(job):
    for name in ("ours", "theirs"):
        (job.folder / name).mkdir()
        subprocess.run(["gcc", "-shared", "-xc", "/dev/null", "-o", job.folder / name / "libx.so"], check=True)
    script = junit("check a env LD_PRELOAD=$PWD/$FROM/libx.so true")
    step = {"name": "t", "run": script, "results": "r.xml", "loads": "ours", "matrix": {"FROM": ["ours", "theirs"]}}
    assert job.run(yaml.safe_dump({"steps": [step]})) == 1
    assert job.steps == {"t[FROM=ours]": "success", "t[FROM=theirs]": "failure"}
    assert "theirs/libx.so, and not" in job.report["incidents"][0]["reason"]


@pytest.mark.slow
def test_kernel_cases_run_in_the_interpreter_that_a_step_names(job):
    for name in ("stable", "nightly"):
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", job.folder / name], check=True)
        site = next((job.folder / name).glob("lib/*/site-packages"))
        (site / "blas.py").write_text(f"def matmul(a, b): return a @ b {'+ 1' if name == 'nightly' else ''}")
    (job.folder / "k.py").write_text(
        "import importlib.util, blas\n"
        "assert importlib.util.find_spec('torch') is None  # Ours must not stand in for the venv's own.\n"
        "def kernel(a, b, out): out[...] = blas.matmul(a, b)\n"
    )
    text = """
steps:
- name: k
  cases: matmul:m=8,n=8,k=8,dtype=f32
  backend: k.py:kernel
  triage: 0
  python: ${V}/bin/python
  matrix: {V: [stable, nightly]}
"""
    assert job.run(text) == 1, job.stderr
    assert job.steps == {"k[V=stable]": "success", "k[V=nightly]": "failure"}
    (failure,) = job.report["tests"]
    assert "values are wrong" in failure["reason"]
    rerun = ["bash", "-c", f"{failure['rerun']} --triage 0"]
    done = subprocess.run(rerun, cwd=job.folder, env=environment(), capture_output=True, text=True)
    assert "values are wrong" in done.stdout, done.stderr


def lane(faulty):
    """A job with a build, tests that can be split, fewer tests than shards, and steps that cannot be split."""
    return f"""
scrub: true
steps:
- {{name: build, run: 'echo >> builds; echo PROGRAM={faulty} >> $KERNELPROOF_ENV'}}
- {{name: g, gtest: "${{PROGRAM}}", needs: build, triage: 0, min_tests: 10, env: ["FAULTS=fail@3,segv@6"]}}
- {{name: few, gtest: "${{PROGRAM}}", filter: Many.Case1}}
- {json.dumps(ONE | {"run": "echo >> ones; " + ONE["run"]})}
cleanup: [{{name: tidy, run: 'true'}}]
"""


@pytest.mark.slow
def test_merged_shards_equal_a_single_run(cold_starts, faulty, job, cli):
    text = lane(faulty)
    assert job.run(text, "--out", "single") == 1
    shards = [job.folder / f"shard-{number}" for number in (1, 2)]
    with webhook() as (url, received):
        variables = {"KERNELPROOF_EVENT": "nightly", "WEBHOOK_URL": url}
        codes = [job.run("", "--shard", f"{n}/2", "--out", f"shard-{n}", **variables) for n in (1, 2)]
        assert (codes, received) == ([1, 1], [])
        command = ["merge", *shards, "--job", job.folder / "kernelproof.yaml", "--out", job.folder / "merged"]
        assert cli(*command, **variables).returncode == 1
    assert essence(job.folder / "merged") == essence(job.folder / "single")
    assert len(received) == 1
    assert (job.folder / "ones").read_text().count("\n") == 1 + 1
    assert (job.folder / "merged/logs/shard-2/g.log").exists()
    assert cli("merge", shards[0], "--out", "half").returncode == 2


def test_only_the_merge_can_tell_that_too_few_tests_were_checked(faulty, job, cli):
    text = f"steps: [{{name: g, gtest: {faulty}, filter: Many.Case1, min_tests: 2}}]"
    assert [job.run(text, "--shard", f"{n}/2", "--out", f"s{n}") for n in (1, 2)] == [0, 0]
    assert cli("report", job.folder / "s1").returncode == 1
    done = cli("merge", job.folder / "s1", job.folder / "s2", "--out", "merged")
    assert (done.returncode, "min_tests asks for 2 tests" in done.stdout) == (1, True)
    shards = {name: read_run(job.folder / name) for name in ("s1", "s2")}
    shards["s2"].header.versions["python"] = "2.7"
    assert "different versions of python: 2.7, 3." in merge(shards).header.job.warnings[0]
    for name, run in shards.items():
        header = replace(run.header, job=replace(run.header.job, run_url=f"runs/{name}"))
        shards[name] = Run(header, run.plan, run.results, run.incidents)
    with pytest.raises(InputError, match="different runs of the workflow"):
        merge(shards)


@pytest.mark.slow
def test_a_build_that_fails_in_one_shard_fails_the_job_and_other_code_is_refused(faulty, job, cli):
    job = Repository(job.folder)
    text = f"steps: [{{name: b, run: 'test -z \"$BREAK\"'}}, {{name: g, gtest: {faulty}, needs: b}}]"
    job.commit({"kernelproof.yaml": text, "source": "1"})
    assert job.run("", "--shard", "1/2", "--out", "../s1") == 0
    assert job.run("", "--shard", "2/2", "--out", "../s2", BREAK="1") == 3
    report = json.loads(cli("merge", "s1", "s2", "--out", "merged", "--json").stdout)
    assert (report["outcome"], report["failed_step"]) == ("setup_failed", "b")
    (job.folder / "source").write_text("2")
    assert job.run("", "--shard", "2/2", "--out", "../edited") == 0
    done = cli("merge", "s1", "edited", "--out", "other")
    assert (done.returncode, "different uncommitted changes" in done.stderr) == (2, True)


KERNEL = """
import os, pathlib, time
def kernel(a, b, out):
    with open("calls", "a") as calls:
        print(len(a), file=calls)
    if len(a) == 3 and os.environ.get("STALL"):
        time.sleep(0.3)
        pathlib.Path("reached").touch()
        time.sleep(99)
    out[...] = a @ b * float(os.environ["ONE"])
"""


@pytest.mark.slow
def test_a_job_that_was_killed_and_resumed_equals_a_single_run(job, tmp_path):
    (job.folder / "k.py").write_text(KERNEL)
    text = f"""
scrub: true
steps:
- {{name: build, run: 'echo >> builds; echo ONE=$((20 / 20)).00000000000 >> $KERNELPROOF_ENV'}}
- {json.dumps({"name": "early", "run": "echo >> builds; " + junit("check a false"), "results": "r.xml"})}
- {{name: k, backend: "k.py:kernel", cases: [{{op: matmul, dtype: f32, m: [2, 3, 4], n: 8, k: 8}}]}}
- {json.dumps(ONE)}
"""
    process = job.start(text, STALL="1")
    job.wait_for("reached")
    process.kill()
    job.finish(process)
    assert "1.00000000000" not in job.everything()
    (job.folder / "calls").unlink()
    assert job.run("", "--resume", "--step", "k") == 2
    assert job.run("", "--resume") == 1
    assert set((job.folder / "calls").read_text().split()) == {"3", "4"}
    assert (job.folder / "builds").read_text().count("\n") == 2
    assert list((tmp_path / "tmp").glob("kp-job-*")) == []
    assert job.run("", "--resume") == 1
    assert "has finished already" in job.stderr
    assert job.run("", "--out", "single") == 1
    assert essence(job.out) == essence(job.folder / "single")


@pytest.mark.slow
def test_a_resumed_job_builds_again_after_its_clean_up_and_refuses_edited_sources(job):
    job = Repository(job.folder)
    script = 'test -z "$STALL" || { touch reached; exec sleep 99; }\n' + junit("check a test -e built")
    steps = [{"name": "b", "run": "touch built"}, ONE | {"run": script}]
    job.commit(
        {
            "source": "1",
            "kernelproof.yaml": yaml.safe_dump({"steps": steps, "cleanup": [{"name": "c", "run": "rm built"}]}),
        }
    )
    process = job.start("", STALL="1", KERNELPROOF_EVENT="push")
    job.wait_for("reached")
    process.terminate()
    assert job.finish(process) == 1
    assert list(Path(job.folder.parent, "tmp").iterdir()) == []  # A CI runner keeps no exported variable.
    (job.folder / "source").write_text("2")
    assert job.run("", "--resume") == 2
    (job.out / ".resume.json").unlink()  # GitHub leaves hidden files out of an artifact.
    assert job.run("", "--resume") == 2
    (job.folder / "source").write_text("1")
    assert job.run("", "--resume") == 0

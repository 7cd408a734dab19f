"""Whose fault is it? A job's base, its `diff` steps, and the commits since a test last passed."""

import json
import shutil

import pytest
import yaml
from code_objects import needs_clang
from jobs import Job, Repository, junit
from support import EXAMPLES, journal

from kernelproof.report.reporting import FORMATS, build_report, render
from kernelproof.results.journal import read_run

COMMAND = """
base: HEAD^
steps:
- {name: build, run: 'cp source built; echo "BUILT=$PWD/built" >> $KERNELPROOF_ENV'}
- {name: t, run: bash tests.sh, results: r.xml, needs: build}
"""
# Each build counts its own runs, and `third` fails in its first and in every third after that.
TESTS = junit("""
runs=$(cat runs 2> /dev/null || echo 0); echo $((runs + 1)) > runs
check broken grep -q good "$BUILT"
check old false
check third test $((runs % 3)) != 0
check rare test $((runs % 3)) != 0 -o "$(cat "$BUILT")" = good
check fine true
grep -q good "$BUILT" || check added false
""")


@pytest.fixture
def repository(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    return Repository(tmp_path / "checkout")


def verdicts(job):
    return {test["test"]: test["on_base"] for test in job.report["tests"]}


@needs_clang
@pytest.mark.slow
def test_the_example_test_plan(gtest_build, repository, tmp_path):
    job, folder = repository, repository.folder
    shutil.copytree(EXAMPLES / "lane", folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("build", ".*"))
    assert len((folder / "test-plan.yaml").read_text().splitlines()) < 60
    gtest_build.lend_to(folder)  # It is committed, so that the base need not compile GoogleTest either.
    base = job.commit({})
    library, kernel = ((folder / name).read_text() for name in ("axpy.cc", "kernels/axpy.hip"))
    job.commit({"axpy.cc": library.replace("first < split", "first < split && first < 3")})
    (folder / "kernels/axpy.hip").write_text(kernel.replace("i < n", "i <= n"))
    job.out = folder / ".kernelproof/test-plan"
    assert job.run("", "test-plan.yaml", XDG_CACHE_HOME=str(tmp_path / "cache")) == 1, job.stderr
    assert job.steps == {
        "host": "success",
        "kernels": "success",
        "same-kernels": "failure",
        "axpy[AXPY_SPLIT=1]": "success",
        "axpy[AXPY_SPLIT=2]": "success",
        "axpy[AXPY_SPLIT=4]": "failure",
    }
    assert verdicts(job) == {"diff": None} | {f"Axpy/Lengths.AddsEveryElement/{n}": "new" for n in (2, 3, 4)}
    assert "2 changed" in job.report["tests"][0]["reason"]
    assert job.report["bases"] == [base]
    loaded = json.loads((job.out / "run.json").read_text())["loaded"]
    assert [entry["libraries"] for entry in loaded] == [[str(folder / "build/libaxpy.so")]] * 3
    assert job.git("worktree", "list").count("\n") == 0


@pytest.mark.slow
def test_each_failure_is_new_not_new_or_intermittent_on_both(repository, tmp_path):
    job = repository
    job.commit({"source": "good", "tests.sh": TESTS, "kernelproof.yaml": COMMAND})
    job.commit({"source": "bad"})
    assert job.run("") == 1
    assert verdicts(job) == {
        "broken": "new",
        "old": "not new",
        "third": "intermittent on both",
        "rare": "new",
        "added": "new",
    }
    triage = {line["id"]: line.get("triage", "") for line in journal(job.out)}
    # Three passes would prove little of a test that fails one run in three.
    assert int(triage["rare"].removeprefix("new: passes in ").split()[0]) > 12
    assert "5 failing (3 new)" in job.stdout
    report = build_report(read_run(job.out))
    for form in FORMATS:
        text = render(report, form)
        for verdict in ("new: passes in", "not new: fails in", "intermittent on both: fails in"):
            assert verdict in text, form
    assert list((tmp_path / "tmp").iterdir()) == []


@pytest.mark.slow
def test_a_base_that_does_not_build_changes_no_outcome(repository):
    job = repository
    job.commit({"tests.sh": TESTS, "kernelproof.yaml": COMMAND + "scrub: true"})
    job.commit({"source": "bad"})
    assert job.run("") == 1
    assert job.verdict == ("tests_failed", "t")
    assert set(verdicts(job).values()) == {None}
    assert "the base does not build: build: exit code 1" in job.report["tests"][0]["triage"]
    assert job.run("", "--base", "typo") == 2
    assert "'typo' is not a commit" in job.stderr


@pytest.mark.parametrize("editable", [False, True])
@pytest.mark.slow
def test_the_base_imports_its_own_code(editable, repository, tmp_path):
    job, library = repository, repository.folder / "lib"
    library.mkdir()
    job.commit({"lib/mine.py": "good = True"})
    (library / "mine.py").write_text("good = False")
    # This does what the .pth file of an editable install does.
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.path.append({str(library)!r})")
    text = "steps: [{name: p, run: python -Bc 'import mine; exit(not mine.good)', base: main}]"
    assert job.run(text, PYTHONPATH=str(tmp_path if editable else library)) == 3
    assert "; new: passes in" in job.report["steps"][0]["reason"]
    assert "with uncommitted changes" in job.stdout


@pytest.mark.slow
def test_no_test_meets_what_the_base_has_installed_even_after_a_resume(repository, tmp_path):
    job, prefix = repository, tmp_path / "installed"
    install = f'cp source {prefix}; test -z "$STALL" -o $(cat source) = bad || {{ touch $STALL; exec sleep 99; }}'
    steps = [
        {"name": "install", "run": install},
        {"name": "first", "run": junit(f"check a grep -q good {prefix}"), "results": "r.xml"},
        {"name": "second", "run": junit(f"check b grep -q good {prefix}"), "results": "r.xml"},
    ]
    job.commit({"source": "good"})
    job.commit({"source": "bad"})
    process = job.start(yaml.safe_dump({"base": "HEAD^", "steps": steps}), STALL=str(job.folder / "reached"))
    job.wait_for("reached")
    process.terminate()
    assert job.finish(process) == 1
    assert job.git("worktree", "list").count("\n") == 0
    assert job.run("", "--resume") == 1
    assert verdicts(job) == {"a": "new", "b": "new"}


def test_a_build_that_is_there_already_is_a_base_too(faulty, tmp_path):
    job = Job(tmp_path)
    assert job.run(f"steps: [{{name: g, gtest: {faulty}, triage: 0, base: {faulty}, env: [FAULTS=fail@3]}}]") == 1
    assert verdicts(job) == {"Many.Case3": "not new"}


@pytest.mark.slow
def test_a_program_that_has_no_tests_at_the_base_does_not_make_anothers_failure_new(faulty, tmp_path):
    for folder, name, variables in [
        (".", "a", "FAULTS=fail@3"),
        (".", "b", ""),
        ("old", "a", "FAULTS=sticky@3"),
        ("old", "b", "CASES=0"),
    ]:
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / name).write_text(f'#!/bin/sh\n{variables} exec {faulty} "$@"\n')
        (tmp_path / folder / name).chmod(0o755)
    job = Job(tmp_path)
    assert job.run("steps: [{name: g, gtest: [./a, ./b], triage: 0, base: old}]") == 1
    assert verdicts(job) == {"Many.Case3": "not new"}
    assert "its reason on the base differs: Failed illegal address" in job.report["tests"][0]["triage"]


def test_a_base_that_would_test_the_jobs_own_program_is_not_built(faulty, repository):
    job = repository
    job.commit({})
    steps = f"[{{name: b, run: 'true'}}, {{name: g, gtest: {faulty}, triage: 0, env: [FAULTS=fail@3]}}]"
    assert job.run(f"base: HEAD\nsteps: {steps}") == 1
    assert verdicts(job) == {"Many.Case3": None}
    assert "the base build would use the same" in job.stdout
    assert not (job.out / "logs/b@base.log").exists()


@needs_clang
@pytest.mark.slow
def test_a_diff_passes_only_for_the_same_kernels_or_those_that_may_change(tmp_path):
    job = Job(tmp_path)
    build = f"build: {EXAMPLES}/lane/kernels, target: gfx942"
    text = f"""
steps:
- {{name: old, {build}, objects: old}}
- {{name: new, {build}, objects: new, flags: -O1}}
- {{name: copy, run: cp -r old copy}}
- {{name: same, diff: copy, base: old}}
- {{name: changed, diff: [old, new], may_change: gemm*}}
- {{name: meant, diff: [old, new], may_change: ax*}}
- {{name: itself, diff: [old, ./old]}}
"""
    assert job.run(text, XDG_CACHE_HOME=str(tmp_path / "cache")) == 1
    assert list(job.steps.values())[3:] == ["success", "failure", "success", "failure"]


def test_a_failure_shows_the_commits_since_it_last_passed(repository):
    job = repository
    files = {"tests.sh": junit("check a grep -q good built"), "kernelproof.yaml": COMMAND.replace("base: HEAD^", "")}
    good = job.commit({"source": "good", ".gitignore": "built\nr.xml", **files})
    assert job.run("") == 0
    assert job.report["commit"] == good
    job.git("rm", "source")
    job.commit({})
    assert job.run("") == 3  # The test did not run that night, so it did not pass at that commit.
    bad = job.commit({"source": "bad"})
    for header in job.folder.glob(".kernelproof/history/*/run.json"):  # Runs in one second are not earlier.
        run = json.loads(header.read_text())
        header.write_text(json.dumps(run | {"started": run["started"].replace("+00:00", "+01:00")}))
    assert job.run("") == 1
    assert job.report["tests"][0]["last_passed"] == good
    assert f"{good[:12]}..{bad[:12]}" in job.stdout


def test_a_run_that_is_no_job_is_not_resumed_after_an_edit(faulty, repository):
    job, flags = repository, ("--gtest", str(faulty), "--out", "run", "--resume")
    job.commit({"source": "1"})
    assert job.run("", *flags) == 0
    (job.folder / "source").write_text("2")
    assert job.run("", *flags) == 2
    assert "edited" in job.stderr


def test_a_run_that_is_no_job_records_its_commit_too(faulty, repository, cli):
    commit = repository.commit({})
    assert repository.run("", "--gtest", faulty, "--out", "out") == 0
    assert json.loads(cli("report", repository.folder / "out", "--json", "--scrub").stdout)["commit"] == commit

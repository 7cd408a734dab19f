import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from kernelproof.config.event import Trigger, read_event
from kernelproof.config.git import Unknown, listed_files
from kernelproof.config.job import Gate, Job
from kernelproof.config.job_file import read_job
from kernelproof.errors import InputError
from kernelproof.jobs.gate import decide
from kernelproof.jobs.paths import read_paths

JOB = "gate: {label: GPU, paths: [src, '!src/docs', third_party/lib/]}\nsteps: [{name: a, run: 'true'}]\n"
PULL_REQUEST = {"KERNELPROOF_EVENT": "pull_request"}


@pytest.fixture(autouse=True)
def no_ci(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("GITHUB_", "GIT_")) or name == "CI"]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")


def git(folder, *arguments):
    command = ["git", "-c", "user.name=A", "-c", "user.email=a@example.com", *map(str, arguments)]
    return os.fsdecode(subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout).strip()


def commit(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).unlink() if text is None else (folder / name).write_text(text)
    git(folder, "add", "--ignore-removal", ".")
    git(folder, "rm", "--cached", "--ignore-unmatch", "none", *(name for name in files if files[name] is None))
    git(folder, "commit", "--allow-empty", "-m", "A change")
    return git(folder, "rev-parse", "HEAD")


def check_out_sparsely(folder, lines, revision):
    """As actions/checkout does it."""
    git(folder, "config", "core.sparseCheckout", "true")
    with (folder / ".git/info/sparse-checkout").open("a", encoding="utf-8") as file:
        file.write("\n" + "\n".join(line.strip() for line in lines) + "\n")
    git(folder, "checkout", "--force", revision)


def present(folder):
    files = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {str(path) for path in files if path.parts[0] != ".git"}


def event_file(folder, *, head="0" * 40, draft=False, labels=("gpu",), added=None):
    request = {"draft": draft, "labels": [{"name": name} for name in labels], "head": {"sha": head}, "body": None}
    payload = {"action": "labeled" if added else "synchronize", "pull_request": request}
    (folder / "event.json").write_text(json.dumps(payload | ({"label": {"name": added}} if added else {})))
    return {"GITHUB_EVENT_NAME": "pull_request", "GITHUB_EVENT_PATH": str(folder / "event.json")}


@pytest.fixture
def origin(tmp_path):
    """On the branch of a pull request, whose base has since changed a file that the gate looks for."""
    git(tmp_path, "init", "--initial-branch=main", "origin")
    folder = tmp_path / "origin"
    git(folder, "config", "uploadpack.allowFilter", "true")
    commit(folder, {"ci/job.yaml": JOB, "src/a.cpp": "a\n" * 50, "src/docs/a.md": "a", "third_party/b": "b"})
    git(folder, "branch", "topic")
    commit(folder, {"src/base.cpp": "base"})
    git(folder, "checkout", "topic")
    return folder


def open_request(origin, *, depth=2, merge=True):
    """Gives the job file in a blobless, sparse checkout that can fetch no more, and the event's variables."""
    head, clone = git(origin, "rev-parse", "HEAD"), origin.with_name("clone")
    if merge:
        git(origin, "checkout", "main")
        git(origin, "merge", "--no-ff", "--no-edit", "topic")
    git(origin.parent, "clone", "--no-checkout", "--filter=blob:none", f"--depth={depth}", origin.as_uri(), clone)
    check_out_sparsely(clone, ["/ci/job.yaml"], "HEAD")
    origin.rename(origin.with_name("gone"))
    assert present(clone) == {"ci/job.yaml"}
    return clone / "ci/job.yaml", event_file(origin.parent, head=head)


def decided(job, environment):
    decision = decide(read_job(job), read_event(environment))
    return decision.run, decision.reason


@pytest.mark.parametrize(
    ("changes", "run", "reason"),
    [
        ({"README": "a", "src/docs/b.md": "b"}, False, "no changed file is in gate.paths (2 changed)"),
        ({"ci/job.yaml": JOB + "name: new\n"}, True, "changes 'ci/job.yaml'"),
        ({"src/a.cpp": None, "old/a.cpp": "a\n" * 50}, True, "changes 'src/a.cpp'"),
        ({'src/é "\n::error::\udcff': "a"}, True, "changes 'src/é \"\\n::error::\\udcff'"),
        ({"x\nsrc/a.cpp": "a", "src2/a": "a", "x/src/a": "a"}, False, "(3 changed)"),
    ],
)
def test_the_files_of_all_of_a_pull_requests_commits_decide(origin, changes, run, reason):
    commit(origin, changes)
    commit(origin, {})
    decision = decided(*open_request(origin))
    assert decision[0] is run
    assert reason in decision[1]


def test_a_submodule_that_moves_is_a_change_even_where_git_is_told_to_ignore_it(origin):
    head = commit(origin, {".gitmodules": '[submodule "lib"]\npath = third_party/lib\nurl = ../lib\nignore = all\n'})
    git(origin, "update-index", "--add", "--cacheinfo", f"160000,{head},third_party/lib")
    git(origin, "commit", "-m", "Add a submodule")
    assert decided(*open_request(origin)) == (True, "the pull request changes 'third_party/lib'")


@pytest.mark.parametrize("checkout", [{"depth": 1}, {"merge": False}])
def test_the_job_runs_when_head_is_not_the_merge_with_its_parents(origin, checkout):
    commit(origin, {"README": "a"})
    git(origin, "merge", "--no-edit", "main")
    run, reason = decided(*open_request(origin, **checkout))
    assert run
    assert "unknown" in reason
    assert "fetch-depth: 2" in reason


def test_the_gate_fetches_nothing_that_the_clone_lacks(origin, tmp_path):
    head, clone = commit(origin, {"README": "a"}), tmp_path / "clone"
    git(origin, "checkout", "main")
    git(origin, "merge", "--no-edit", "topic")
    git(tmp_path, "clone", "--no-checkout", "--filter=tree:0", origin.as_uri(), clone)
    (clone / "job.yaml").write_text(JOB)
    before = git(clone, "count-objects", "-v")
    run, reason = decided(clone / "job.yaml", event_file(tmp_path, head=head))
    assert run
    assert "unknown: git diff-tree says" in reason
    assert git(clone, "count-objects", "-v") == before


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "kernelproof.yaml").write_text(JOB)
    return tmp_path / "kernelproof.yaml"


@pytest.mark.parametrize(
    ("state", "run", "reason"),
    [
        ({}, True, "changes 'src/a'"),
        ({"draft": True}, False, "is a draft"),
        ({"labels": ["bug"]}, False, "lacks the label 'GPU'"),
        ({"added": "Gpu"}, True, "changes 'src/a'"),
        ({"labels": ["gpu", "bug"], "added": "bug"}, False, "'bug' is not the gate's label"),
    ],
)
def test_drafts_and_labels(job, state, run, reason):
    decision = decide(read_job(job), read_event(event_file(job.parent, **state)), lambda: [b"src/a"])
    assert decision.run is run
    assert reason in decision.reason


@pytest.mark.parametrize(
    ("environment", "trigger"),
    [
        ({}, Trigger.DESK),
        ({"CI": "true"}, Trigger.PUSH),
        ({"GITHUB_EVENT_NAME": "push"}, Trigger.PUSH),
        ({"GITHUB_EVENT_NAME": "schedule"}, Trigger.NIGHTLY),
        ({"GITHUB_EVENT_NAME": "workflow_dispatch"}, Trigger.MANUAL),
        ({"GITHUB_EVENT_NAME": "merge_group"}, Trigger.PULL_REQUEST),
        ({"GITHUB_EVENT_NAME": "push", "KERNELPROOF_EVENT": "nightly"}, Trigger.NIGHTLY),
        (PULL_REQUEST, Trigger.PULL_REQUEST),
    ],
)
def test_only_a_known_pull_request_is_turned_away(job, environment, trigger):
    assert read_event(environment).trigger is trigger
    assert decided(job, environment)[0]


def test_an_event_names_its_commit_branch_and_run(tmp_path):
    values = {"SHA": "abc", "HEAD_REF": "topic", "REF_NAME": "7/merge", "EVENT_NAME": "pull_request_target"}
    values |= {"SERVER_URL": "https://example.com", "REPOSITORY": "a/b", "RUN_ID": "9"}
    event = read_event(event_file(tmp_path) | {f"GITHUB_{name}": value for name, value in values.items()})
    assert (event.trigger, event.commit, event.branch) == (Trigger.PULL_REQUEST, "abc", "topic")
    assert event.run_url == "https://example.com/a/b/actions/runs/9"


def test_with_no_paths_any_change_counts_and_all_is_checked_out(job):
    job.write_text("steps: [{name: a, run: 'true'}]")
    decision = decide(read_job(job), read_event(event_file(job.parent, labels=[])))
    assert (decision.run, decision.sparse_checkout) == (True, [])


def test_the_job_runs_outside_a_repository_and_without_git(job, monkeypatch):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(job.parent.parent))
    assert "unknown: git rev-parse says" in decided(job, event_file(job.parent))[1]
    monkeypatch.setenv("PATH", "")
    assert decided(job, event_file(job.parent))[0]


def test_a_broken_event_is_an_error_and_not_a_no(job):
    with pytest.raises(InputError, match="did you mean 'nightly'"):
        read_event({"KERNELPROOF_EVENT": "nightyl"})
    environment = event_file(job.parent)
    for text in ("{", '{"pull_request": {"labels": 3}}', "{}"):
        Path(environment["GITHUB_EVENT_PATH"]).write_text(text)
        with pytest.raises(InputError, match="GITHUB_EVENT_PATH"):
            decided(job, environment)


def test_lists_of_changed_files():
    assert listed_files(b"./a b\r\n\nc\n", "list") == [b"a b", b"c"]
    assert listed_files(b'"a\nb\0c\0', "list") == [b'"a\nb', b"c"]
    with pytest.raises(InputError, match="git diff -z"):
        listed_files(b'"src/\\303\\251"\n', "list")
    with pytest.raises(Unknown, match="empty"):
        listed_files(b"\n", "list")


@pytest.mark.parametrize("path", ["a[bc]", "*.{h,c}", "a\\b", "**.py", "../a", "a//b", ".", "/", "a /", "a\nb", "!a"])
def test_a_path_that_could_mean_two_things_is_refused(tmp_path, path):
    with pytest.raises(InputError, match=r"job\.yaml: gate\.paths"):
        read_paths(Job(path=tmp_path / "job.yaml", gate=Gate(paths=(path,)), steps=()), tmp_path)


@pytest.mark.slow
def test_paths_mean_the_same_to_the_gate_and_to_gits_sparse_checkout(tmp_path):
    rng = random.Random(0)
    folders, leaves = ["a", "ab", "a b", "é", ".a", "#a", "!a"], ["b", "B", "a.c", "é.c", "[a]", "a\nb", "*", "b}"]
    files = {"/".join([*rng.choices(folders, k=rng.randrange(4)), rng.choice(leaves)]) for _ in range(150)}
    files.add("a/job.yaml")
    git(tmp_path, "init")
    commit(tmp_path, dict.fromkeys(files, ""))
    names = [*folders, "b", "a.c", "b}", "*", "*", "**", "**", "**", "?", "??", "a*", "*.c", "?.c", "*a*", "?a?"]
    selections = set()
    for _ in range(120):
        texts = [
            rng.choice(["", "/", "./", "!", "!/"] if number else ["/", "./"])
            + "/".join(rng.choices(names, k=rng.randint(1, 3)))
            + rng.choice(["", "/"])
            for number in range(rng.randint(1, 4))
        ]
        paths = read_paths(Job(path=tmp_path / "a/job.yaml", gate=Gate(paths=tuple(texts)), steps=()), tmp_path)
        check_out_sparsely(tmp_path, paths.sparse_checkout(), "HEAD")  # After the lines of every earlier round.
        selected = frozenset(name for name in files if paths.selects(os.fsencode(name)))
        assert present(tmp_path) == selected, texts
        assert "a/job.yaml" in selected
        selections.add(selected)
    assert len(selections) > 50


def test_the_outputs_check_out_what_the_gate_matches(cli, origin, tmp_path):
    head = commit(origin, {"README": "a"})
    git(origin, "checkout", "main")
    git(origin, "merge", "--no-edit", "topic")
    (outputs := tmp_path / "outputs").write_text("earlier=1\n")
    done = cli("gate", "origin/ci/job.yaml", GITHUB_OUTPUT=str(outputs), **event_file(tmp_path, head=head))
    assert (done.returncode, done.stdout) == (0, "skip: no changed file is in gate.paths (1 changed)\n")
    assert done.stderr == "warning: 'third_party/lib' of gate.paths matches no file in the repository\n"
    earlier, run, start, *lines, end = outputs.read_text().splitlines()
    assert (earlier, run, start) == ("earlier=1", "run=false", f"sparse-checkout<<{end}")
    check_out_sparsely(origin, lines, "HEAD")
    assert present(origin) == {"ci/job.yaml", "src/a.cpp", "src/base.cpp"}


def test_names_do_not_become_workflow_commands(cli, job):
    name = "a\n::error::b ##[error]c"
    environment = event_file(job.parent, added=name)
    text, data = cli("gate", **environment).stdout, cli("gate", "--json", **environment).stdout
    assert repr(name) in json.loads(data)["reason"]
    job.write_text(JOB + json.dumps(name) + ": 1\n")
    refused = cli("gate", **environment)
    assert refused.returncode == 2
    for output in (text, data, refused.stderr):
        assert len(output.splitlines()) == 1
        assert "error]c" in output
        assert "##[" not in output


def test_the_gate_reads_stdin_and_starts_without_numpy_or_torch(job):
    command = [sys.executable, "-X", "importtime", "-m", "kernelproof", "gate", "--changed", "-"]
    done = subprocess.run(
        command, input="README\nsrc/a\n", env=os.environ | PULL_REQUEST, capture_output=True, text=True, check=True
    )
    assert done.stdout == "run: the pull request changes 'src/a' (this event has no draft state or labels to check)\n"
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "kernelproof.jobs.gate" in imported
    assert not imported & {"numpy", "torch"}


def test_a_list_with_statuses_is_refused():
    with pytest.raises(InputError, match="has a status"):
        listed_files(b"M\tsrc/a.cc\n", "files.txt")

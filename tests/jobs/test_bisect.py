"""`kernelproof bisect`, in real repositories."""

import itertools
import json
import signal
import subprocess
import time
from pathlib import Path

import pytest
from jobs import Repository, environment, junit
from support import COMMAND

from kernelproof.runner.on_base import Tally

pytestmark = pytest.mark.slow

JOB = """
steps:
- {name: build, run: 'test ! -e built; grep -qv broken state; cp state built'}
- {name: unit, run: bash tests.sh, results: r.xml, needs: build}
- {name: plain, run: grep -q good built}
- {name: stuck, run: 'touch "$REACHED"; exec sleep 99'}
"""
# `third` fails in the last of every three runs of a bad build.
TESTS = junit("""
runs=$(cat runs 2> /dev/null || echo 0); echo $((runs + 1)) > runs
check sure grep -q good built
check third test $((runs % 3)) != 2 -o "$(cat built)" = good
check always false
check fine true
""")
STATES = ["good"] * 3 + ["broken"] * 2 + ["good"] * 5 + ["bad"] * 2 + ["broken"] + ["bad"] * 3


class History(Repository):
    def __init__(self, folder, states):
        super().__init__(folder)
        files = {"kernelproof.yaml": JOB, "tests.sh": TESTS}
        self.commits = [self.commit({"state": state, **files}, f"number {n}") for n, state in enumerate(states)]

    def start_bisect(self, *arguments, **variables):
        command = [*COMMAND, "bisect", "--good", self.commits[0], *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, cwd=self.folder, env=environment(**variables), **pipes)

    def bisect(self, *arguments, **variables):
        return self.finish(self.start_bisect(*arguments, **variables))


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    history = History(tmp_path_factory.mktemp("history"), STATES)
    (history.folder / "state").write_text("not committed")
    (history.folder / "untracked").write_text("mine")
    hook = history.folder / ".git/hooks/post-checkout"
    hook.write_text(f"#!/bin/sh\ntouch {history.folder}/hooked\n")
    hook.chmod(0o755)
    return history


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    return tmp_path / "tmp"


@pytest.mark.parametrize("arguments", [["unit"], ["unit", "-k", "third", "--confidence", "0.9"]], ids=" ".join)
def test_it_names_the_first_bad_commit_and_touches_nothing(arguments, history, temporary):
    before = history.snapshot()
    # A git hook that calls it has these set.
    variables = {"GIT_DIR": str(history.folder / ".git"), "GIT_INDEX_FILE": str(history.folder / ".git/index")}
    assert history.bisect("--step", *arguments, **variables) == 0, history.stderr
    assert history.stdout.splitlines()[-1] == f"{history.commits[10]} is the first bad commit: number 10"
    assert ("fails at the good commit too: always" in history.stderr) == (arguments == ["unit"])
    assert history.snapshot() == before
    assert list(temporary.iterdir()) == []


def test_commits_that_do_not_build_leave_a_range(tmp_path):
    history = History(tmp_path / "r", ["good", "good", "broken", "broken", "bad", "bad"])
    assert history.bisect("--step", "plain", "--confidence", "0") == 1
    assert [commit in history.stdout for commit in history.commits] == [False, False, True, True, True, False]
    assert "skip: it does not build: build: exit code 1" in history.stderr
    assert history.stdout.splitlines()[-1].startswith("The first bad commit is one of these 3")


def test_it_goes_into_a_merged_branch(tmp_path):
    history = History(tmp_path / "r", ["good"])
    history.git("checkout", "-b", "side")
    history.commit({"other": "1"})
    culprit = history.commit({"state": "bad"})
    history.commit({"other": "2"})
    history.git("checkout", "main")
    history.commit({"third": "1"})
    history.git("merge", "--no-edit", "side")
    assert history.bisect("--step", "plain", "--confidence", "0", "--json") == 0
    assert json.loads(history.stdout)["commit"] == culprit


def test_an_old_fault_in_a_branch_that_forked_before_the_good_commit_is_not_blamed(tmp_path):
    history = History(tmp_path / "r", ["bad"])
    history.git("checkout", "-b", "side")
    for number in range(4):
        history.commit({"other": str(number)})
    history.git("checkout", "main")
    history.commits = [history.commit({"state": "good"})]
    history.git("merge", "--no-edit", "side")
    culprit = history.commit({"state": "bad"})
    assert history.bisect("--step", "plain", "--confidence", "0", "--json") == 0
    assert json.loads(history.stdout)["commit"] == culprit


def test_a_gtest_step_is_bisected_in_the_combination_that_fails(faulty, tmp_path):
    history = History(tmp_path / "r", ["good", "good", "bad"])
    (history.folder / "kernelproof.yaml").write_text(f"""
steps:
- {{name: b, run: 'grep -q good state || echo FAULTS=fail@$N >> $KERNELPROOF_ENV', matrix: &n {{N: [99, 3]}}}}
- {{name: g, gtest: {faulty}, needs: b, matrix: *n}}
""")
    assert history.bisect("--step", "g", "-k", "Case3", "--confidence", "0.5") == 0, history.stderr
    assert "g[N=3] fails in" in history.stderr
    assert history.stdout.splitlines()[-1].startswith(history.commits[2])


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["--step", "unit", "-k", "fine", "--tries", "3"], 3, "passes in 3 of 3 runs"),
        (["--step", "unit", "-k", "always"], 3, "too"),
        (["--step", "unit", "-k", "typo"], 3, "it has no such test"),
        (["--step", "unit", "--bad", "HEAD~3"], 3, "does not build"),
        (["--step", "unit", "--good", "HEAD", "--bad", "HEAD~1"], 2, "not an ancestor"),
        (["--step", "unit", "--good", "--all"], 2, "is not a commit"),
        (["--step", "plain", "-k", "x"], 2, "has no tests"),
    ],
)
def test_it_names_no_commit_unless_the_ends_are_as_stated(arguments, code, message, history):
    assert history.bisect(*arguments) == code
    assert message in history.stderr
    assert history.stdout == ""


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_no_worktree_is_left_after_an_interruption(stop, history, tmp_path, temporary):
    before, reached = history.snapshot(), Path(tmp_path, "reached")
    job = JOB.replace("- {name: plain, run: grep -q good built}\n", "")
    (history.folder / "stuck.yaml").write_text(job)
    process = history.start_bisect("stuck.yaml", "--step", "stuck", REACHED=str(reached))
    while not reached.exists():
        assert process.poll() is None
        time.sleep(0.02)
    process.send_signal(stop)
    assert history.finish(process) == (1 if stop == signal.SIGINT else -stop)
    if stop == signal.SIGKILL:  # The next use removes it.
        assert history.bisect("--step", "plain", "--confidence", "0") == 0
    (history.folder / "stuck.yaml").unlink()
    assert history.snapshot() == before
    assert list(temporary.iterdir()) == []


@pytest.mark.parametrize(("failures", "runs", "further"), [(1, 1, 3), (4, 4, 5), (2, 6, 4), (3, 9, 6)])
def test_the_chance_of_a_lucky_streak_is_the_share_of_orders_that_have_it(failures, runs, further):
    orders = list(itertools.combinations(range(runs + further), failures))
    chance = sum(max(order) < runs for order in orders) / len(orders)
    tally = Tally(failures, runs)
    assert tally.chance_of_passing(further) == pytest.approx(chance)
    assert tally.passes_needed(chance * 1.001, most=100) == further

"""What was released still works. Nothing in `released/` may change to make these pass."""

import importlib.util
import json
import shutil

import msgspec
import pytest
import surface
from jobs import Job
from support import journal

from kernelproof.results.journal import FORMAT_VERSION, read_run

VERSIONS = sorted(path for path in surface.RELEASED.iterdir() if path.is_dir())
RUNS = sorted(path.parent for path in surface.RELEASED.rglob("run.json"))
FIRST = VERSIONS[0]


def test_the_public_surface_is_the_released_one():
    with_torch = importlib.util.find_spec("torch") is not None
    out_of_reach = () if with_torch else tuple(f"python {name}" for name in surface.NEED_TORCH)
    released = {line for line in surface.released() if not line.startswith(out_of_reach)}
    today = surface.today(with_torch=with_torch)
    assert not released - today, "these promises are broken"
    assert not today - released, "run `make surface` to promise these too"


def test_todays_format_has_its_files():
    assert [int(path.name) for path in VERSIONS] == list(range(1, FORMAT_VERSION + 1))


def holds(new, old):
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@pytest.mark.parametrize("folder", RUNS, ids=lambda folder: f"{folder.parent.name}/{folder.name}")
def test_a_run_folder_opens_whole(folder):
    run = read_run(folder)
    incidents = [json.loads(line) for line in (folder / "incidents.jsonl").read_text().splitlines()]
    written = [json.loads((folder / name).read_text()) for name in ("run.json", "plan.json")]
    read = json.loads(msgspec.json.encode([run.header, run.plan, run.results, run.incidents]))
    assert holds(read, [*written, journal(folder), incidents])


def test_shards_merge_and_their_failures_can_be_compared(cli, tmp_path):
    shards = sorted(FIRST.glob("shard-*"))
    assert cli("merge", *shards, "--out", "whole").returncode == 1
    lines = [line for shard in shards for line in journal(shard)]
    assert len(lines) == 17
    assert sorted(journal(tmp_path / "whole"), key=str) == sorted(lines, key=str)
    report = json.loads(cli("report", "whole", "--previous", shards[0], "--previous", shards[1], "--json").stdout)
    assert [test["change"] for test in report["tests"]] == ["existing"] * 8


def test_a_jobs_report_keeps_its_fields(cli):
    released = json.loads((FIRST / "run-of-job/report.json").read_text())
    report = json.loads(cli("report", FIRST / "run-of-job", "--json").stdout)
    prose = {key: report[key] for key in ("subject", "text", "html")}
    assert holds(report, released | prose)


@pytest.mark.slow
def test_a_job_file_gives_the_results_that_it_gave(tmp_path):
    job = Job(shutil.copytree(FIRST / "job", tmp_path / "job"))
    assert job.run("") == 1
    now, then = (
        {(line["suite"], line["id"]): line["outcome"] for line in journal(folder)}
        for folder in (job.out, FIRST / "run-of-job")
    )
    assert now == then


def test_a_job_file_with_every_key_is_read(cli):
    done = cli("run", FIRST / "job/every-key.yaml", "--dry-run")
    assert (done.returncode, len(done.stdout.splitlines())) == (0, 11), done.stderr


def test_a_problem_keeps_its_id(cli):
    assert cli("list", FIRST / "problems.txt").stdout == (FIRST / "problems.txt").read_text()

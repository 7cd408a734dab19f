import json
import re
import shutil
import subprocess
from pathlib import Path

import jsonschema
import pytest
import yaml

from kernelproof.config.job_file import job_schema, read_job
from kernelproof.errors import InputError
from kernelproof.jobs.starter import SCHEMA, WORKFLOW, Runner, starter_files

STEPS = "steps: [{name: a, run: 'true'}]\n"
SHARED = """\
name: "on: #1"
target: gfx1250-strict
host: {gpu_lock: /var/lock/gpu}
sdk: {install: rocm==7.1.1, cache: /srv/wheel cache}
report: {history: ../nights, webhook: MAIL_URL}
"""
URL = "git+https://example.com/kernelproof@v1#egg=kernelproof"


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch):
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    monkeypatch.chdir(tmp_path)


def generate(*targets, job=None, file="kernelproof.yaml", labels=("self-hosted",), image=None, install=None, shards=1):
    if job:
        Path(file).parent.mkdir(exist_ok=True)
        Path(file).write_text(job + STEPS)
    files = starter_files(
        Path(file), Runner(labels=labels, image=image, install=install, shards=shards), targets=targets, chips=()
    )
    return files[Path.cwd() / WORKFLOW]


def steps_of(workflow):
    return [step for job in workflow["jobs"].values() for step in job["steps"]]


@pytest.mark.slow
def test_the_starter_and_its_commented_lines_fit_the_schema(cli):
    done = cli("init", "ci/job.yaml", "--target", "cpu")
    assert done.stdout.splitlines() == ["wrote ci/job.yaml", f"wrote {SCHEMA}", f"wrote {WORKFLOW}"]
    assert "KERNELPROOF_INSTALL" in done.stderr
    assert "KERNELPROOF_IMAGE" in done.stderr
    text = Path("ci/job.yaml").read_text()
    schema = json.loads(Path("ci", text.splitlines()[0].removeprefix("# yaml-language-server: $schema=")).read_text())
    assert schema == job_schema() == json.loads(cli("init", "--schema").stdout)
    assert not Path("kernelproof.yaml").exists()
    uncommented = re.sub(r"(?m)^( *)# (?!yaml-)", r"\1", text)
    for version, steps in ((text, 1), (uncommented, 4)):
        jsonschema.validate(yaml.safe_load(version), schema)
        Path("ci/job.yaml").write_text(version)
        job = read_job(Path("ci/job.yaml"))
        assert (job.target, len(job.steps)) == (("cpu",), steps)


def test_nothing_is_overwritten(cli):
    Path("kernelproof.yaml").write_text(job := "target: sm_90\n" + STEPS)
    assert cli("init").stdout.splitlines() == ["kept kernelproof.yaml, which was there already", f"wrote {WORKFLOW}"]
    assert "CUDA_VISIBLE_DEVICES" in Path(WORKFLOW).read_text()
    Path(WORKFLOW).write_text("mine")
    assert f"kept {WORKFLOW}" in cli("init").stdout
    assert (Path("kernelproof.yaml").read_text(), Path(WORKFLOW).read_text()) == (job, "mine")


def test_a_chip_of_ones_own_needs_its_file_and_a_refusal_writes_nothing(cli, tmp_path):
    done = cli("init", "--target", "gfx9999")
    assert (done.returncode, [path.name for path in tmp_path.iterdir()]) == (2, [".git"])
    assert "--chips" in done.stderr
    Path("chips.yaml").write_text("chips: [{name: gfx9999}]")
    assert cli("init", "ci/job.yaml", "--target", "gfx9999", "--chips", "chips.yaml").returncode == 0
    assert read_job(Path("ci/job.yaml")).chips == ("../chips.yaml",)


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not on PATH; conda-forge has it")
@pytest.mark.parametrize(
    ("targets", "options"),
    [
        ((), {}),
        (("sm_90",), {"image": "example.com/cuda:13", "install": URL}),
        ((), {"job": SHARED, "file": "c i/job.yaml"}),
        ((), {"job": "target: cpu\nreport: {history: /srv/nights}\n"}),
        ((), {"job": "base: HEAD^\n", "shards": 3}),
        ((), {"job": "report: {history: /srv/nights}\n", "shards": 2}),
    ],
    ids=["amd", "nvidia", "shared", "cpu", "shards", "shards-with-a-volume"],
)
def test_the_workflow_passes_actionlint(targets, options):
    done = subprocess.run(["actionlint", "-"], input=generate(*targets, **options), capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


def test_shards_are_a_matrix_and_only_their_merge_reports():
    jobs = yaml.safe_load(generate(shards=3))["jobs"]
    assert jobs["test"]["strategy"] == {"fail-fast": False, "matrix": {"shard": [1, 2, 3]}}
    assert "matrix.shard" in jobs["test"]["concurrency"]["group"]  # Or the shards would cancel each other.
    assert "--shard" in str(jobs["test"])
    for word in ("WEBHOOK_URL", "history"):
        assert word not in str(jobs["test"])
        assert word in str(jobs["merge"])
    assert jobs["merge"]["if"].startswith("always()")


@pytest.mark.parametrize(("base", "depth"), [("HEAD^", 2), ("origin/main...", 0)])
def test_the_checkout_has_the_jobs_base(base, depth):
    checkout = yaml.safe_load(generate(job=f"base: {base}\n"))["jobs"]["test"]["steps"][1]
    assert checkout["with"] == {"persist-credentials": False, "fetch-depth": depth}


def test_the_workflow_is_pinned_and_holds_no_logic():
    text = generate()
    workflow = yaml.safe_load(text)
    assert workflow["permissions"] == {"contents": "read"}
    assert len(re.findall(r"uses: actions/[a-z/-]+@[0-9a-f]{40} # v\d+\.\d+\.\d+\n", text)) == text.count("uses:") == 5
    commands = [step["run"] for step in steps_of(workflow) if "run" in step]
    assert len(commands) == 5
    assert not [command for command in commands if re.search(r"[\n|&;<>`]|\$\(|\$\{\{", command)]
    checkouts = [step["with"] for step in steps_of(workflow) if "checkout" in step.get("uses", "")]
    assert [(each["persist-credentials"], each["sparse-checkout-cone-mode"]) for each in checkouts] == [
        (False,) * 2
    ] * 2


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("gfx94X", "--init --device /dev/kfd --device /dev/dri --group-add video --env ROCR_VISIBLE_DEVICES"),
        ("sm_90", "--init --gpus all --env CUDA_VISIBLE_DEVICES"),
        ("cpu", "--init"),
    ],
)
def test_the_container_gets_the_runners_gpu(target, options):
    assert yaml.safe_load(generate(target))["jobs"]["test"]["container"]["options"] == options


def test_the_workflow_follows_the_job_file():
    workflow = yaml.safe_load(generate(job=SHARED, file="ci/job.yaml"))
    assert (workflow["name"], workflow["env"]["JOB_FILE"]) == ("on: #1", "ci/job.yaml")
    volumes = workflow["jobs"]["test"]["container"]["volumes"]
    assert volumes == ["/srv/wheel cache:/srv/wheel cache", "/var/lock/gpu:/var/lock/gpu"]
    assert [step["with"]["path"] for step in steps_of(workflow) if "cache" in step.get("uses", "")] == ["./nights"] * 2
    [webhook] = [step["env"]["MAIL_URL"] for step in steps_of(workflow) if "MAIL_URL" in step.get("env", ())]
    assert webhook == "${{ (github.event_name == 'schedule' || inputs.send) && secrets.MAIL_URL || '' }}"


def test_a_history_on_the_runner_is_a_volume_and_not_a_cache():
    text = generate(job="report: {history: /srv/nights}\n")
    assert yaml.safe_load(text)["jobs"]["test"]["container"]["volumes"] == ["/srv/nights:/srv/nights"]
    assert "actions/cache" not in text


@pytest.mark.parametrize("value", ["no", "1e3", "a: b # c", "*a, [b]", "\"'\\ é 😀", "<< 1 >> {% if %}", "$(id)"])
def test_flag_values_stay_text(value):
    workflow = yaml.safe_load(generate(labels=[value], image=value, install=URL + value))
    test = workflow["jobs"]["test"]
    assert (test["runs-on"], test["container"]["image"], workflow["env"]["INSTALL_URL"]) == (
        [value],
        value,
        URL + value,
    )


@pytest.mark.parametrize(
    ("targets", "options", "message"),
    [
        ((), {"image": "${{ secrets.KEY }}"}, "cannot be written safely"),
        ((), {"image": ""}, "cannot be written safely"),
        ((), {"labels": ["a\nb"]}, "cannot be written safely"),
        ((), {"install": "kernelproof[torch]"}, "in no package index"),
        ((), {"file": "../job.yaml"}, "is outside"),
        ((), {"file": "job[1].yaml"}, "rename it"),
        (("gfx942;sm_90",), {}, "one workflow serves one kind"),
        (("sm_90",), {"job": "target: gfx942\n"}, "set target and chips in it"),
        ((), {"job": "report: {history: ../nights}\n"}, "not a folder inside the repository"),
        ((), {"job": "host: {gpu_lock: '/a:b'}\n"}, "no colon"),
        ((), {"job": "gate: {paths: '**.py'}\n"}, "between slashes"),
    ],
)
def test_what_would_give_a_broken_workflow_is_refused(targets, options, message):
    with pytest.raises(InputError, match=message):
        generate(*targets, **options)

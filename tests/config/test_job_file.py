"""Reading a job file, and what can be said of it before anything runs."""

import jsonschema
import pytest
import yaml
from support import EXAMPLES

from kernelproof import InputError
from kernelproof.config.event import Trigger
from kernelproof.config.job_file import job_schema, read_job
from kernelproof.jobs.schedule import schedule, setting_of
from kernelproof.jobs.validation import validate

FILES = [EXAMPLES / "gfx1250.yaml", EXAMPLES / "lane/kernelproof.yaml"]
STEP = "steps:\n- {name: a, run: x}\n"


def planned(path, only=()):
    job = read_job(path)
    validate(job, setting_of(job, path.parent))
    return job, schedule(job, Trigger.DESK, only)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", ":1: the job has no steps; add it"),
        ("steps: []", ":1: there are no steps"),
        (f"{STEP}version: 2\nnovelty: 1", ":3: this is version 2, .* upgrade"),
        (f"{STEP}taget:\n  - cpu", ":3: unknown key of the job 'taget'; did you mean 'target'"),
        (f"{STEP}cleanup: [{{name: c, run: x, needs: a}}]", ":3: a command of cleanup always runs"),
        (f"{STEP}report: {{history: '${{HOME}}/h'}}", ":3: report cannot use variables"),
        (f"{STEP}- {{name: b, build: cmake -B out}}", ":3: build takes kernel sources"),
        (f"{STEP}- {{name: b, gtest: x, args: --gtest_shuffle}}", ":3: --gtest_shuffle would change"),
        (f"{STEP}- {{name: b, gtest: x}}\nenv: [GTEST_FILTER=x]", ":\\d: GTEST_FILTER has no effect"),
        (f"{STEP}target: gfx9999", ":3: .*gfx9999"),
        (f"{STEP}- {{name: b, gtst: x}}", ":3: unknown kind of step 'gtst'; did you mean 'gtest'"),
        (f"{STEP}- {{name: b, gtest: x, pytest: y}}", ":3: a step has exactly one of"),
        (f"{STEP}- {{run: x}}", ":3: this run step has no name"),
        (f"{STEP}- {{name: A, run: x}}", ":3: A is the name of an earlier step"),
        (f"{STEP}- {{name: ../b, run: x}}", ":3: name: '../b' is not valid here"),
        (f"{STEP}- {{name: b, run: x, needs: aa}}", ":3: unknown step in needs 'aa'; did you mean 'a'"),
        (f"{STEP}- {{name: b, run: x, needs: b}}", ":3: b needs b, which does not come before it"),
        (f"{STEP}- name: b\n  run: x\n  triage: 2", ":5: unknown key of this run step 'triage'"),
        (f"{STEP}- name: b\n  gtest: x\n  workers: many", ":5: workers: 'many' is not a whole number"),
        (f"{STEP}- name: b\n  gtest: x\n  timeout: soon", ":5: timeout: 'soon' is not a time"),
        (f"{STEP}- name: b\n  pytest: -k 'x", ":4: pytest: no closing quotation"),
        (f"{STEP}- name: b\n  cases:\n  - {{op: matmul, m: 1, n: 1, k: x}}", ":5: .*k"),
        (f"{STEP}- {{name: b, cases: smoek}}", ":3: unknown suite 'smoek'; did you mean 'smoke'"),
        (f"{STEP}- {{name: b, cases: smoke, backend: nump}}", ":3: unknown backend 'nump'"),
        (f"{STEP}- {{name: b, run: x, env: {{PATH: '/opt:$PATH'}}}}", r":3: .* write \${PATH}"),
        (f"{STEP}- {{name: b, gtest: x, env: {{GTEST_FILTER: a}}}}", ":3: GTEST_FILTER has no effect"),
        (f"{STEP}- {{name: b, run: echo ${{HOME}}}}", ":3: this is not valid YAML: .* in quotes"),
        (f"{STEP}gate: {{paths: 'src/[ab]'}}", ": gate.paths: "),
        (f"{STEP}- {{name: b, run: x, on: nighly}}", ":3: on: .* did you mean 'nightly'"),
        (f"{STEP}- {{name: b, run: x, on: []}}", ":3: on names no event"),
        (f"{STEP}- {{name: b, run: x, matrix: {{A: []}}}}", ":3: matrix needs variables and their values"),
        (f"{STEP}- {{name: b, run: x, matrix: {{A: [1, 1]}}}}", ":3: matrix has one combination twice"),
        (f"{STEP}- {{name: b, run: x, matrix: {{A: [[1]]}}}}", ":3: matrix: 'A' must be a name with one value"),
        (f"{STEP}- {{name: b, run: x, matrix: {{A: &n {list(range(99))}, B: *n}}}}", ":3: matrix has more .* 1,000"),
        (f"{STEP}- {{name: b, run: x, matrix: {{A: [1]}}, env: [A=2]}}", ":3: A is in both the matrix and the env"),
        (f"{STEP}- {{name: b, diff: [x, y, z]}}", ":3: diff takes one path and a base, or two"),
        (f"{STEP}- {{name: b, cases: []}}", ":3: there are no cases"),
        (f"{STEP}env:\n  A: 1\n  B C: 2", ":5: env: 'B C' must be a name"),
        (f"{STEP}sdk: {{install: rocm}}", ":3: install: 'rocm' is not valid here; pin one version"),
        (f"{STEP}report: {{webhook: 'https://example.com/token'}}", ":3: webhook: .* name the variable"),
        (f"{STEP}expect:\n- {{when: {{m: 1}}}}", ":4: a rule needs exactly one of"),
    ],
)
def test_a_mistake_is_named_with_its_line_and_fix(text, message, tmp_path):
    (path := tmp_path / "job.yaml").write_text(text)
    with pytest.raises(InputError, match=f"job.yaml{message}") as error:
        planned(path)
    assert "token" not in str(error.value)


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
@pytest.mark.slow
def test_the_schema_takes_the_examples_and_no_mistyped_key(path):
    data = yaml.load(path.read_text(), yaml.SafeLoader)
    jsonschema.validate(data, job_schema())
    data["steps"][-1]["neds"] = "build"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(data, job_schema())


def test_a_file_as_windows_saves_it_has_the_same_plan(tmp_path):
    text = FILES[0].read_text().replace("steps:", "Steps:").replace("one_gpu: true", "One_GPU: True")
    (tmp_path / "job.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert planned(tmp_path / "job.yaml")[1] == planned(FILES[0])[1]


@pytest.mark.slow
def test_the_gfx1250_lane_checks_its_chip_after_the_sdk_and_before_the_build(cli):
    assert len(FILES[0].read_text().splitlines()) < 60
    done = cli("run", FILES[0], "--dry-run")
    names = [line.split()[0] for line in done.stdout.splitlines()]
    assert names == ["sdk", "rocm", "compiler", "machine", "build", "layout", "hipblaslt", "huge-memory", "tensilelite"]
    needs = {step.name: step.needs for step in planned(FILES[0])[1].all_steps}
    assert needs["machine"] == needs["compiler"] == ("sdk", "rocm")
    assert needs["tensilelite"] == ("sdk", "rocm", "machine")


def test_one_step_brings_what_it_needs():
    assert [step.name for step in planned(FILES[1], ["layout"])[1].all_steps] == ["kernels", "layout"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([FILES[1], "-j", 2], "-j cannot be used with the job"),
        ([FILES[1], "smoke"], "is a job file"),
        (["smoke", "--dry-run"], "are for a job"),
        ([FILES[1].with_name("pytest.ini"), "--dry-run"], "pytest.ini is no job file"),
        (["--gtest", "t", "--device", "cuda"], "--device is for kernel cases"),
        (["smoke", "--cwd", "."], "--cwd is for --gtest or --pytest"),
        ([FILES[1], "--step", "gem"], "did you mean 'gemm'"),
    ],
)
def test_flags_that_would_be_ignored_are_refused(arguments, message, cli):
    done = cli("run", *arguments)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize(("step", "code"), [("gtest", 0), ("gtset", 2)])
def test_lint_reads_the_steps_too(step, code, cli, tmp_path):
    (tmp_path / "job.yaml").write_text(f"steps: [{{name: u, {step}: x}}]\nexpect: [{{when: {{suite: u}}, skip: old}}]")
    assert cli("lint", "job.yaml").returncode == code


def test_a_build_step_still_takes_triage_and_its_schema_says_that_it_has_no_effect(tmp_path):
    (tmp_path / "job.yaml").write_text("steps:\n- {name: a, build: k.hip, triage: 5}\n")
    assert read_job(tmp_path / "job.yaml").steps[0].triage == 5
    kinds = job_schema()["properties"]["steps"]["anyOf"][0]["oneOf"]
    idle = [kind for kind in kinds if "no effect" in kind["properties"].get("triage", {}).get("description", "")]
    assert [kind["required"] for kind in idle] == [["name", "build"]]

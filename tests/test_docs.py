"""The manual's examples run."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kernelproof.config.job_file import read_job
from kernelproof.ops import all_operations
from kernelproof.plan.rules.reader import read_rules
from kernelproof.targets.chips import Chips

ROOT = Path(__file__).parent.parent
README, INDEX = ROOT / "README.md", ROOT / "docs/README.md"
ALL_PAGES = [README, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
# test_guides.py follows the others, whose blocks depend on each other.
PAGES = [
    page for page in ALL_PAGES if page.stem not in ("CHANGELOG", "tutorial", "triton", "dlpack", "lane", "release")
]


def blocks(language, pages=PAGES):
    return [block for page in pages for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


def commands(pattern, pages=PAGES):
    found = re.findall(rf"^kernelproof ({pattern})", "".join(blocks("sh", pages)), re.MULTILINE)
    assert found, f"no command of the manual matches {pattern}"
    return found


@pytest.mark.parametrize("code", blocks("python"), ids=lambda code: code.split()[-1][:30])
@pytest.mark.slow
def test_python_examples(code, tmp_path):
    if "import torch" in code or "kernelproof.define(" in code:
        pytest.importorskip("torch")
    (tmp_path / "test_example.py").write_text(code)
    if "import torch" in code and "def test_" not in code:  # A process of its own would spend seconds on that import.
        runpy.run_path(str(tmp_path / "test_example.py"))
        return
    runner = ["-m", "pytest", "-q"] if "def test_" in code else []
    subprocess.run([sys.executable, *runner, "test_example.py"], cwd=tmp_path, check=True)


@pytest.mark.parametrize("line", commands("run .*", [INDEX]))
@pytest.mark.slow
def test_the_first_commands(line, cli, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    done = cli(*shlex.split(line, comments=True), "--device", "cpu")
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("line", commands(".*examples/suite.*"))
def test_the_commands_for_the_example_suite(line, cli, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    done = cli(*shlex.split(line, comments=True))
    assert (done.returncode, bool(done.stdout)) == (0, True), done.stdout


def test_the_yaml_examples_load(tmp_path):
    for page in ("targets", "rules", "jobs"):
        (tmp_path / page).write_text(blocks("yaml", [ROOT / f"docs/reference/{page}.md"])[0])
    chips = Chips([tmp_path / "targets"])
    assert len(chips.select("gfx1260-all")) == 2
    assert len(read_rules([tmp_path / "rules", ROOT / "examples/rules.yaml"], chips)) == 7
    assert len(read_job(tmp_path / "jobs").steps) == 5
    assert len(read_rules([tmp_path / "jobs"], chips)) == 1


@pytest.mark.slow
def test_the_readme_shows_the_real_diagnosis_of_its_first_example_and_of_the_demo():
    example, demo = (
        subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, check=True).stdout
        for arguments in (["-c", blocks("python", [README])[0]], ["examples/demo.py"])
    )
    shown = blocks("text", [README])[0].removesuffix("  ...\n")
    assert "  cause " in shown
    assert example.startswith(shown)
    assert shown in demo
    assert demo.count("PASSED") == 3


@pytest.mark.slow
def test_the_readmes_lane_passes(cli, tmp_path, gtest_build):
    shutil.copytree(ROOT / "examples/lane", tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("build", ".*"))
    gtest_build.lend_to(tmp_path)
    (tmp_path / "lane.yaml").write_text(blocks("yaml", [README])[0])
    done = cli("run", "lane.yaml")
    assert (done.returncode, "11 passed, 1 xfailed" in done.stdout) == (0, True), done.stdout


def test_the_index_has_a_row_for_every_page():
    listed = re.findall(r"^\| \[.*?\]\((\S+\.md)\) \|", INDEX.read_text(), re.MULTILINE)
    assert sorted(INDEX.parent / each for each in listed) == sorted(set(ROOT.glob("docs/**/*.md")) - {INDEX})


def test_the_generated_pages_are_up_to_date():
    for name, page in runpy.run_path(str(ROOT / "docs/generate.py"))["PAGES"].items():
        assert (ROOT / "docs/reference" / name).read_text() == page(), f"{name} is stale; run `make docs`"


def test_every_key_is_described_in_a_sentence():
    for op in all_operations():
        for key in op.schema.keys.values():
            assert re.fullmatch(r"\S+ .+\.", str(key.description)), f"{key.name} of {op.name} needs a description"


@pytest.mark.parametrize("page", ALL_PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text()):
        assert (page.parent / target).exists()
        if not anchor:
            continue
        headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
        assert anchor in {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}

"""Secrets planted in real logs reach no output of a scrubbed job."""

import json
import random
import re
import shutil

import pytest
from jobs import Job, webhook
from support import EXAMPLES, journal
from test_scrub import BENCH, BENCH_ROW, TENSILE, TENSILE_ROW, planted
from test_scrub_numbers import random_sentence

pytestmark = pytest.mark.slow

# Each has the mark in it, as has every measurement of the logs once `planted` has made those sevens.
MARK = re.compile("7{3}|7[.]7")
SECRETS = [
    "Marketing Name: Some Chip 777",
    "the MI777X is ready",
    "fetching from node777.lab.example.com",
    "at 0000:c1:00.0 it took 777 ms",
    "codename osprey777",
    "Serial Number: 7777",
]
PLAYER = """
import pathlib, sys, time
for piece in sorted(pathlib.Path("pieces").iterdir()):
    sys.stdout.buffer.write(piece.read_bytes())
    sys.stdout.flush()
    time.sleep(0.001)
sys.exit(1)
"""
TESTS = """
import pathlib, pytest

@pytest.mark.parametrize("path", sorted(pathlib.Path("logs").iterdir()), ids=lambda path: f"MI777X-{path.name}")
def test_it(path):
    print(text := path.read_text())
    [pytest.fail, pytest.skip, pytest.xfail][int(path.name) % 3](text)
"""
JOB = """
name: the osprey777 lane
scrub: {patterns: ['osprey\\d+']}
steps:
- {name: play, run: python player.py}
- {name: ours, pytest: test_it.py --tb=short, triage: 0}
- {name: theirs, run: pytest --junitxml=r.xml -o junit_logging=all -rA --tb=short, results: r.xml}
"""


def damaged(lines, draw):
    """A stretch of a log, with secrets among its lines and its rows cut anywhere."""
    text = ""
    for line, is_a_row in lines[(first := draw.randrange(len(lines) // 2)) : first + 12]:
        cut = draw.randrange(len(line) + 1)
        text += draw.choice([line, line, line[:cut], line[cut:], f"{line[:cut]}\n{line[cut:]}"]) if is_a_row else line
        text += "\n" + f"{draw.choice(SECRETS)}\n" * (draw.random() < 0.3)
    return text


@pytest.fixture(params=["written", "real"])
def log(request):
    if request.param == "written":
        return (BENCH + BENCH_ROW * 2 + TENSILE + TENSILE_ROW * 2) * 2
    data = request.getfixturevalue("real_data")
    paths = [*sorted(data.glob("rocm-libraries-2026/*.log")), data / "rocblas-bench/gemm_gfx90a.csv"]
    return "\n".join(path.read_text() for path in paths)


def test_no_secret_survives_in_any_output(log, tmp_path, cli):
    lines, draw, job = list(planted(log)), random.Random(0), Job(tmp_path)
    stretches = [damaged(lines, draw) for _ in range(60)]
    data = "".join(stretches).encode()
    cuts = sorted(draw.choices(range(len(data)), k=500))
    pieces = [data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    for folder, contents in (("logs", map(str.encode, stretches)), ("pieces", pieces)):
        (tmp_path / folder).mkdir()
        for number, content in enumerate(contents):
            (tmp_path / folder / f"{number:04}").write_bytes(content)
    (tmp_path / "player.py").write_text(PLAYER)
    (tmp_path / "test_it.py").write_text(TESTS)

    assert job.run(JOB, GITHUB_STEP_SUMMARY=str(tmp_path / "summary.md")) == 1
    assert len(MARK.findall((tmp_path / "r.xml").read_text())) > 200
    assert sum(line["outcome"] == "failed" for line in journal(job.out)) == 41
    others = [cli("report", job.out, "--format", form).stdout for form in ("csv", "mail")]
    text = "\n".join([job.everything(), (tmp_path / "summary.md").read_text(), *others])
    assert marked_lines(text, tmp_path) == []


def marked_lines(text, folder):
    text = re.sub(r"[0-9a-f]{64}|kp-\w+/\w+|run-[\w-]+|sha256-[\w+/=]+", "", text).replace(str(folder), "")  # Random.
    text = re.sub(r"20\d\d-\d\d-\d\dT[\d:.]+\+00:00", "", text)  # The run's own start may have the mark by chance.
    return [line[:300] for line in text.splitlines() if MARK.search(line)][:5]


FREE_TEXT_JOB = """
scrub: true
steps:
- {name: prints, run: cat logs/*; cat logs/0 >&2; exit 3}
- {name: ours, pytest: test_it.py --tb=short, triage: 0}
- {name: theirs, run: pytest --junitxml=r.xml -o junit_logging=all -rA --tb=short, results: r.xml}
- {name: kernel, backend: "kernel.py:talks", device: cpu, triage: 0, cases: ["matmul:m=33,n=5,k=9"]}
"""
KERNEL = """
import pathlib

def talks(a, b):
    print(text := pathlib.Path("logs/1").read_text())
    raise RuntimeError(text)
"""


def test_no_number_in_free_text_survives_in_any_output(tmp_path, cli):
    draw, job, summary = random.Random(0), Job(tmp_path), tmp_path / "summary.md"
    (tmp_path / "logs").mkdir()
    for number in range(30):
        (tmp_path / "logs" / str(number)).write_text("".join(f"{random_sentence(draw)}\n" for _ in range(12)))
    (tmp_path / "test_it.py").write_text(TESTS)
    (tmp_path / "kernel.py").write_text(KERNEL)

    with webhook() as (url, received):
        assert (
            job.run(FREE_TEXT_JOB, KERNELPROOF_EVENT="nightly", WEBHOOK_URL=url, GITHUB_STEP_SUMMARY=str(summary)) == 1
        )
    assert len(MARK.findall((tmp_path / "r.xml").read_text())) > 500
    assert (len(received), len(list((tmp_path / ".kernelproof/history").iterdir()))) == (1, 1)
    others = [cli("report", job.out, "--format", form).stdout for form in ("csv", "mail", "markdown")]
    assert (
        marked_lines("\n".join([job.everything(), summary.read_text(), json.dumps(received), *others]), tmp_path) == []
    )

    assert [step["reason"] for step in job.report["steps"]] == ["exit code 3", "10 failed", "10 failed", "1 failed"]
    assert job.outcomes("kernel") == {"matmul:m=33,n=5,k=9,dtype=f32": "failed"}
    assert "test_it.py:7: in test_it" in (job.out / "junit.xml").read_text()


@pytest.mark.skipif(not shutil.which("ctest"), reason="CTest is not installed")
def test_colours_in_ctests_xml_hide_nothing(tmp_path):
    (tmp_path / "said").write_text("took \x1b[32m777.7\x1b[0m ms on os\x1b[1mprey\n")
    (tmp_path / "CTestTestfile.cmake").write_text('add_test(gemm_128 sh -c "cat said; exit 1")\n')
    job = Job(tmp_path)
    assert (
        job.run("scrub: {patterns: [osprey]}\nsteps: [{name: c, run: ctest --output-junit r.xml, results: r.xml}]") == 1
    )
    assert "[NON-XML-CHAR-0x1B]" in (tmp_path / "r.xml").read_text()
    assert marked_lines(job.everything(), tmp_path) == []
    assert [(line["id"], line["detail"]) for line in journal(job.out)] == [
        ("gemm_128", "took <redacted> on <redacted>")
    ]


def test_the_example_lanes_scrubbed_logs_show_which_test_failed_and_where(gtest_build, tmp_path):
    shutil.copytree(EXAMPLES / "lane", tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("build", ".*"))
    gtest_build.lend_to(tmp_path)
    (tmp_path / "axpy.cc").write_text((tmp_path / "axpy.cc").read_text().replace("i < n", "i < n && i < 64"))
    job = Job(tmp_path)
    assert job.run("", "--step", "axpy") == 1
    for text in (job.stderr, (job.out / "logs/axpy.log").read_text(), (job.out / "junit.xml").read_text()):
        assert "[  FAILED  ] Axpy/Lengths.AddsEveryElement/4, where GetParam() = 65" in text
        assert "axpy_test.cc:14: Failure" in text
        assert not re.search(r"Which is: \{ \d", text)


def test_report_on_a_scrubbed_job_scrubs_the_run_that_it_is_compared_with(cli, tmp_path):
    job, xml = Job(tmp_path), '<testsuite><testcase name="gemm_MI455X"></testcase></testsuite>'
    (tmp_path / "old.xml").write_text(xml)
    (tmp_path / "new.xml").write_text(xml.replace("gemm_MI455X", "other"))
    assert job.run("scrub: true\nsteps: [{name: unit, run: cp new.xml out.xml, results: out.xml}]") == 0
    shown = cli("report", job.out, "--previous", "unit=old.xml", "--json").stdout
    assert ("gemm_<redacted>" in shown, "MI455X" in shown) == (True, False)

"""Secrets planted in real logs reach no output of a scrubbed job."""

import random
import re

import pytest
from jobs import Job
from support import journal
from test_scrub import BENCH, BENCH_ROW, TENSILE, TENSILE_ROW, planted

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
    text = re.sub(r"[0-9a-f]{64}|kp-\w+/\w+|run-[\w-]+|sha256-[\w+/=]+", "", text).replace(str(tmp_path), "")  # Random.
    assert not [line[:300] for line in text.splitlines() if MARK.search(line)][:5]

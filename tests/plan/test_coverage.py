"""`list --target`, `coverage` and `lint`."""

import json
import shutil

import pytest
from support import EXAMPLES
from test_tensile import config

from kernelproof.jobs.lint import lint
from kernelproof.plan.setting import Setting

SUITE = EXAMPLES / "suite"


def objects(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_list_shows_what_exists_on_a_chip(cli, tmp_path):
    (tmp_path / "rules.yaml").write_text("expect:\n- {when: {target: gfx11X, dtype: f16, m: 127}, xfail: drift}")
    done = cli("list", SUITE, "--target", "gfx1100", "--rules", "rules.yaml", "--json")
    assert [(each["name"], each.get("expected")) for each in objects(done)] == [
        *[("tails", None)] * 2,
        *[("tails", "skip")] * 2,
        *[("tails", "xfail")] * 2,
        *[("tails", "skip")] * 2,
    ]
    assert "4 cases do not exist on gfx1100" in done.stderr


def test_list_explains_a_case_even_where_it_does_not_exist(cli):
    text = cli("list", SUITE, "--explain", "k=8192").stdout
    assert "on gfx942          runs\n" in text
    assert "on gfx1250-strict  does not run (explained): the kernels for long sums are not ported yet." in text


def test_a_chip_with_no_case_is_not_a_pass(cli):
    done = cli("list", SUITE, "--target", "gfx1100", "-k", "fp8")
    assert (done.returncode, done.stdout) == (3, "")


def test_coverage_tells_a_missing_type_from_a_missing_filter(cli):
    rows = objects(cli("coverage", SUITE, "--target", "gfx942,gfx1100", "--target", "gfx1250", "--json"))
    cells = {
        row["entry"]: [(cell["runs"], *(hole["why"] for hole in cell["holes"])) for cell in row["targets"].values()]
        for row in rows
    }
    assert cells == {
        "tails": [(8,), (4, "known-bug"), (8,)],
        "long_sums": [(2,), (0, "not-enabled"), (0, "explained")],
        "fp8_fnuz": [(1,), (0, "lacks-type"), (0, "lacks-type")],
        "fp8": [(0, "lacks-type"), (0, "lacks-type"), (0, "not-enabled")],
    }


def test_coverage_shows_what_one_chip_runs_and_another_does_not(cli, tmp_path):
    (tmp_path / "rules.yaml").write_text("- {when: {target: gfx1250, id: '*tails', beta: 2}, skip: hangs}")
    done = cli("coverage", SUITE, "--target", "gfx1250", "--against", "gfx950", "--rules", "rules.yaml", "--json")
    assert [(row["entry"], row["targets"]["gfx950"]["runs"]) for row in objects(done)] == [
        ("tails", 4),
        ("long_sums", 2),
        ("fp8", 1),
    ]


def findings(*inputs, targets=(), includes=()):
    setting = Setting()
    return lint(list(map(str, inputs)), includes, targets, setting)[0]


def brief(found):
    return [(int(each.place.rpartition(":")[2]), each.code) for each in found]


@pytest.mark.parametrize(
    ("line", "code", "fix"),
    [
        (r"- {gpu_arch: '1[1-2]\d{2}'}", "too-wide", r"'11\d\d|120\d'"),
        ("- {gpu_arch: '94?'}", "too-wide", r"'94\d'"),
        (r"- {precision: [{gpu_arch_exclude: '(9|1)0'}]}", "too-wide", "apart"),
        ("- {gpu_arch: '942|gfx950'}", "no-chip", "leave out `gfx`"),
        ("- {gpu_arch: '942$'}", "no-chip", "(:|$)"),
        ("- {gpu_arch: '1250$'}", "missed-stepping", "gfx1250-strict"),
        ("- {gpu_arch: '950', gpu_arch_exclude: '950'}", "no-chip", "mend one"),
        ("- {M: 128..16}", "no-effect", "empty list or range"),
        ("Tests: [{}]", "no-effect", "join the two"),
        ("- {gpu_arch: gfx942}", "no-chip", "leave out `gfx`"),
        ("- {gpu_arch: '9(0a|42|50)|1250'}", "too-long", "15 characters"),
        ("- {gpu_arch: '9(0a|42|50)|1250|950'}", "too-long", "15 characters"),
        ("- {gpu_arch: '9(0a'}", "bad-pattern", "mend"),
        ("- {compute_type: f32_r}", "wrong-enum", "c_f32_r"),
        ("- {batchcount: 2}", "no-effect", "batch_count"),
        ("- {known_bug_platforms: gfx942}", "no-effect", "Known bugs"),
        (r"- {gpu_arch: '(942|1201)|11\d', a_type: half, fortran: 1}", None, None),
        (r"- {gpu_arch: '12\d\d', gpu_arch_exclude: '125'}", None, None),
        (r"- {gpu_arch: '12\d\d'}  # kernelproof: allow too-wide", None, None),
    ],
)
def test_lint_of_an_entry(tmp_path, line, code, fix):
    (tmp_path / "suite.yaml").write_text(f"include: common.yaml\nTests:\n{line}\n")
    found = findings(tmp_path / "suite.yaml", includes=[SUITE])
    assert brief(found) == ([(3, code)] if code else [])
    assert all(fix in each.fix for each in found)


def test_lint_of_known_bugs(tmp_path):
    shutil.copy(SUITE / "common.yaml", tmp_path)
    (tmp_path / "suite.yaml").write_text("""include: common.yaml
Known bugs:
- {M: 1, known_bug_platforms: gfx1250}
- {M: 1, K: 16, known_bug_platforms: gfx942}
- {M: 2, known_bug_platforms: gfx94}
- {M: 9}
- {function: 'mat*'}
- {function: of_another_suite}
Tests:
- {M: [1, 2]}
""")
    codes = ["missed-stepping", "shadowed-rule", "no-chip", "dead-rule", "dead-rule"]
    assert brief(findings(tmp_path)) == list(enumerate(codes, 3))


MFMA = {"problem": "DataType: h", "instruction": "[32, 32, 8, 1]"}


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ({"marks": "skip-gfx1250"}, [(2, "missed-stepping")]),
        ({"marks": "xfail-gfx1250, skip-gfx1250v0"}, []),
        ({"marks": "skip-gfx120X, Skip-GFX942"}, [(2, "no-chip")] * 2),
        (MFMA | {"marks": "skip-gfx1100, skip-gfx1250, skip-gfx1250-strict"}, [(7, "no-instruction")]),
        (MFMA | {"marks": "skip-gfx1100, skip-gfx1201, skip-gfx1250, skip-gfx1250-strict"}, []),
    ],
)
def test_lint_of_a_config(tmp_path, parts, expected):
    assert brief(findings(config(tmp_path / "c.yaml", **parts))) == expected


RULES = """expect:
- {when: {target: gfx120X, m: "<16"}, xfail: a}
- {when: {target: gfx1201, m: ["<=4", 7], dtype: f16}, skip: b}
- {when: {target: gfx1201, m: "<17"}, skip: c}
- {when: {target: gfx1201, m: 3}, override: {timeout: 1h}, reason: d}
- {when: {m: ">4,<2"}, skip: e}
- {when: {id: "*gsu*"}, flaky: f, until: 2020-01-01}
- {when: {target: gfx1250, k: 1}, skip: g}
- {when: {id: "Many.*"}, skip: h}
"""


def test_lint_of_rules_alone_and_against_cases(tmp_path):
    (tmp_path / "rules.yaml").write_text(RULES)
    alone = [(3, "shadowed-rule"), (5, "shadowed-rule"), (6, "dead-rule"), (7, "expired-rule"), (8, "missed-stepping")]
    assert brief(findings(tmp_path / "rules.yaml")) == alone
    against = brief(findings(tmp_path / "rules.yaml", "matmul:m=3,n=1,k=1,dtype=f16"))
    assert sorted(set(against) - set(alone)) == [(4, "shadowed-rule"), (9, "dead-rule")]


@pytest.mark.slow
def test_lint_of_the_real_files(real_data):
    def codes(name, **options):
        return [(each.place.rpartition("/")[2], each.code) for each in findings(real_data / name, **options)]

    assert codes("rocm-libraries-2026") == [
        ("known_bugs.yaml:13", "missed-stepping"),
        ("sk_queue_selfclean.yaml:16", "missed-stepping"),
    ]
    assert codes("hipblaslt-2024") == [
        ("matmul_gtest.yaml:1438", "too-wide"),
        ("matmul_gtest.yaml:1455", "too-wide"),
        ("matmul_probset1_bench.yaml:61", "too-wide"),
    ]
    assert codes("tensilelite-2024", targets=["gfx90a,gfx94X,gfx110X-dgpu,gfx120X"]) == []


def test_the_command_gives_file_line_and_fix(cli, tmp_path):
    config(tmp_path / "c.yaml", marks="skip-gfx1250")
    done = cli("lint", "c.yaml", SUITE, EXAMPLES / "rules.yaml", "--json")
    assert done.returncode == 1
    assert {"file": "c.yaml", "line": 2, "fix": "add skip-gfx1250-strict"}.items() <= objects(done)[-1].items()
    assert cli("lint", SUITE).stdout == "no findings in 1 file\n"
    (tmp_path / "empty").mkdir()
    assert cli("lint", "empty").returncode == 2

"""One rule language, for kernel cases, gtest programs and pytest suites."""

import dataclasses
import datetime
import os

import pytest
from support import EXAMPLES, by_id, program, rocminfo

from kernelproof import InputError
from kernelproof.plan.rules.conditions import Scene
from kernelproof.plan.rules.reader import read_rules
from kernelproof.plan.rules.rule import Override, Rulebook
from kernelproof.plan.setting import Setting
from kernelproof.targets.chips import Chips

CHIPS = Chips()
TODAY = datetime.date(2027, 2, 1)
SCENE = Scene(CHIPS.target("gfx1250-strict"), "torch", "torch-autotune", {"torch": "2.11.0a0+git1"})
CASE = "matmul:m=3,n=64,k=100,dtype=bf16#quick/gsu"


@pytest.fixture
def book(tmp_path):
    def read(*rules):
        (tmp_path / "rules.yaml").write_text("expect:\n" + "".join(f"- {rule}\n" for rule in rules))
        return Rulebook(read_rules([tmp_path / "rules.yaml"], CHIPS), TODAY)

    return read


def test_cases_that_differ_in_size_alone_are_told_apart_by_what_follows_from_it(book):
    cases = [f"matmul:m={m},n=8,k={k},dtype=f16,act=relu" for m in (1, 2) for k in (3, 4)]
    assert list(book("{when: {act: relu, m: 2, lda: 4}, skip: why}").treat(SCENE, cases)) == cases[-1:]


@pytest.mark.parametrize(
    ("when", "holds"),
    [
        ("target: gfx1250", False),
        ("target: gfx1250v0", True),
        ("target: [gfx942, gfx1250-all]", True),
        ("target: gfx120X", False),
        ("backend: torch", False),
        ("backend: 'torch-*', suite: torch", True),
        ("simulator: true", False),
        ("simulator: no", True),
        ("version: {torch: 2.11}", True),
        ("version: {torch: 2.1}", False),
        ("version: {torch: '>=2.11,<2.12'}", True),
        ("version: {triton: '>0'}", False),
        ("id: gsu", False),
        ("id: '*/gs?'", True),
        ("M: '<16', dtype: [f16, bfloat16]", True),
        ("m: '>3,<16'", False),
        ("k: '%8!=0', n: 2^6, op: matmul", True),
        ("batch: 1, layout: nn, out: bf16", True),
        ("beta: '!=0'", False),
    ],
)
def test_when(book, when, holds):
    assert bool(book(f"{{when: {{{when}}}, skip: why}}").treat(SCENE, [CASE])) is holds


@pytest.mark.parametrize(("comparison", "holds"), [("!=0", True), ("==0", False), (">0", False), ("%2!=0", False)])
@pytest.mark.parametrize("key", ["backward", "stride"])
def test_a_value_that_is_not_one_number_differs_from_every_number(book, key, comparison, holds):
    case = "conv:n=1,c=2,k=2,size=8x8,filter=3,stride=1x2,backward=w"
    assert bool(book(f"{{when: {{{key}: '{comparison}'}}, skip: why}}").treat(SCENE, [case])) is holds


def test_features_are_ignored(book):
    scene = dataclasses.replace(SCENE, target=CHIPS.target("gfx942:sramecc+:xnack-"))
    assert book("{when: {target: 'gfx942:xnack+'}, skip: why}").treat(scene, ["test"])


def test_fields_are_found_in_a_pytest_id_and_in_a_case_that_we_cannot_check(book):
    tests = ["t.py::t[matmul:m=3,n=1,k=1,alpha=-1-True]", "matmul:m=3,n=1,k=1,hmm=1#a", "Suite.Case", "t[m=3]"]
    assert list(book("{when: {m: 3, batch: 1}, skip: why}").treat(SCENE, tests)) == tests[:2]
    assert list(book("{when: {id: 't[m=3]'}, skip: why}").treat(SCENE, tests)) == tests[3:]


def test_the_first_rule_decides_each_thing(book):
    treatment = book(
        "{when: {m: 3}, override: {timeout: 2m}, reason: slow}",
        "{when: {m: 3}, xfail: first}",
        "{when: {m: 3}, skip: second, override: {timeout: 1, env: [A=b]}}",
    ).treat(SCENE, [CASE])[CASE]
    assert (treatment.deciding.reason, treatment.override) == ("first", Override(120, env=(("A", "b"),)))


def test_many_rules_that_match_no_test_share_a_line(book):
    rules = book(*(f"{{when: {{m: {m}}}, skip: why}}" for m in range(1, 8)))
    assert rules.treat(SCENE, [CASE])
    (complaint,) = rules.complaints("")
    assert complaint.endswith("rules.yaml: the rules at these lines match no test: 2, 3, 5, 6, 7, 8")


def test_each_rule_that_had_no_effect_is_reported(book):
    rules = book(
        "{when: {m: 3}, skip: a, until: 2027-02-01}",
        "{when: {m: 3}, skip: b, until: 2027-01-31}",
        "{when: {m: 4}, skip: c}",
        "{when: {version: {hipblaslt: 1}}, skip: d}",
        "{when: {target: gfx942}, skip: e}",
    )
    assert [rule.reason for rule in rules.treat(SCENE, [CASE])[CASE].rules] == ["a"]
    expected = (":3: this rule expired", ":4: this rule matches no test", "--flag hipblaslt=VERSION", "rules.yaml:6")
    assert all(part in line for part, line in zip(expected, rules.complaints("--flag"), strict=True))


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("{when: {target: gfx1205}, skip: a}", "unknown chip 'gfx1205'"),
        ("{when: {dtpye: f16}, skip: a}", "unknown condition 'dtpye'; did you mean 'dtype'"),
        ("{when: {dtype: f61}, skip: a}", "unknown type 'f61'"),
        ("{when: {dtype: '<16'}, skip: a}", "cannot be compared"),
        ("{when: {m: '<a'}, skip: a}", "cannot be compared"),
        ("{when: {m: []}, skip: a}", "m needs a value"),
        ("{when: {version: {torch: new}}, skip: a}", "names no versions"),
        ("{when: {m: 1}, skip: true}", "no reason"),
        ("{when: {m: 1}, skip: false, reason: a}", "to turn the rule off"),
        ("{when: {m: 1}, override: {timeout: 1}}", "no reason"),
        ("{when: {m: 1}, skip: a, xfail: b}", "one of skip, xfail and flaky"),
        ("{when: {m: 1}, skipp: a}", "did you mean 'skip'"),
        ("{skip: a}", "when must be a mapping"),
        ("{when: {m: 1}, skip: a, until: 1 Feb}", "not a date"),
        ("{when: {m: 1}, allow: failed, reason: a}", "unknown outcome to allow"),
        ("{when: {m: 1}, override: {timeout: soon}, reason: a}", "not a time"),
        ("{when: {m: 1}, override: {env: {A: b}}, reason: a}", r"NAME=VALUE"),
    ],
)
def test_a_bad_rule_is_refused_with_its_line(book, rule, message):
    with pytest.raises(InputError, match=f"rules.yaml:2: .*{message}"):
        book(rule)


@pytest.fixture
def run(cli, tmp_path):
    def with_rules(rules, *arguments, out="r", **environment):
        (tmp_path / "rules.yaml").write_text("expect:\n" + "".join(f"- {rule}\n" for rule in rules))
        done = cli("run", *arguments, "--rules", "rules.yaml", "--out", out, **environment)
        return done, by_id(tmp_path / out)

    return with_rules


def test_rules_for_a_gtest_program_on_the_detected_chip(run, faulty, tmp_path):
    path = f"{program(tmp_path / 'bin', 'rocminfo', rocminfo(('gfx1250-strict', 0)))}:{os.environ['PATH']}"
    rules = [
        "{when: {target: gfx1250, id: '*'}, skip: the other stepping}",
        "{when: {target: gfx1250v0, id: '*0'}, skip: hangs}",
        "{when: {id: ['*1', '*2']}, xfail: loses the device}",
        "{when: {id: '*4'}, flaky: race}",
        "{when: {id: '*5'}, override: {timeout: 1m}, reason: slow}",
        "{when: {id: '*6'}, override: {env: [EVERY=skip]}, reason: mode}",
    ]
    faults = {"FAULTS": "hang@0,sticky@1,segv@2,third@4,slow@5", "COUNTER": "count", "SLOW_MS": "2500", "CASES": "8"}
    done, lines = run(rules, "--gtest", faulty, "--timeout", 2, PATH=path, **faults)
    outcomes = ["skipped", "xfailed", "xfailed", "passed", "flaky", "passed", "skipped", "passed"]
    assert [lines[f"Many.Case{number}"]["outcome"] for number in range(8)] == outcomes
    assert done.returncode == 0, done.stdout
    assert lines["Many.Case4"]["triage"] == "known flaky: fails in 2 of 6 runs (33%)"
    assert "known flaky (rules.yaml:5): 1 of 1 tests failed at first" in done.stdout
    assert "for another target, backend, suite or version: rules.yaml:2" in done.stderr
    assert '"target": "gfx1250-strict"' in (tmp_path / "r/run.json").read_text()


def test_rules_excuse_no_more_than_they_say(run, cli, faulty):
    rules = [
        "{when: {id: '*0'}, xfail: fixed since}",
        "{when: {id: '*1'}, flaky: race}",
        "{when: {id: '*2'}, flaky: race, until: 2020-01-01}",
    ]
    done, lines = run(rules, "--gtest", faulty, "--triage", 0, CASES="3", FAULTS="fail@1,once@2", COUNTER="count")
    assert [lines[f"Many.Case{number}"]["outcome"] for number in range(3)] == ["xpassed", "failed", "failed"]
    assert "fails in 11 of 11 runs" in lines["Many.Case1"]["triage"]
    assert (done.returncode, done.stdout.count("FAILED Many")) == (1, 2)
    assert cli("run", "--gtest", faulty, "--out", "r", "--resume", CASES="3").returncode == 2


def test_an_excuse_survives_a_merge_and_is_not_run_again(run, cli, faulty):
    for shard in (1, 2):
        arguments = ("--gtest", faulty, "--shard", f"{shard}/2")
        run(["{when: {id: '*0'}, flaky: race}"], *arguments, out=str(shard), CASES="2", FAULTS="once@0", COUNTER="n")
    done = cli("merge", 1, 2, "--out", "all")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "1 passed, 1 flaky")
    assert cli("run", "--gtest", faulty, "--rerun-failed", "all", CASES="2").returncode == 3


def test_skipping_everything_is_not_a_pass(run, faulty):
    assert run(["{when: {id: '*'}, skip: all}"], "--gtest", faulty)[0].returncode == 3


def test_rules_for_kernel_cases(run, tmp_path):
    (tmp_path / "log").write_text("hipblaslt-bench -m 4 -n 4 -k 4 --brand_new 1\n")
    problems = [f"matmul:m=5,n=5,k={k},dtype=f32" for k in (64, 65, 66)]
    rules = [
        "{when: {target: cpu, k: 65, version: {numpy: '>=2'}}, xfail: loses the tail}",
        "{when: {k: 66}, override: {backend: numpy, repeat: 2}, reason: the plain path}",
        "{when: {k: 4}, allow: unsupported, reason: later}",
    ]
    done, lines = run(rules, *problems, "log", "--backend", f"{EXAMPLES}/kernels.py:tiled_with_bug", "--device", "cpu")
    assert done.returncode == 0, done.stdout
    assert [lines[problem]["outcome"] for problem in problems] == ["passed", "xfailed", "passed"]
    assert "k = 64" in lines[problems[1]]["detail"]
    assert lines[problems[2]]["reason"] == "run with backend=numpy repeat=2: the plain path"


@pytest.mark.slow
def test_rules_for_a_pytest_suite(run, tmp_path):
    (tmp_path / "test_it.py").write_text("def test_a(): pass\ndef test_b(): assert 0\ndef test_c(): assert 0\n")
    rules = [
        "{when: {id: '*::test_b', version: {pytest: '>=8'}}, xfail: known}",
        "{when: {id: '*::test_c', version: {hipblaslt: '<1.3'}}, skip: old}",
    ]
    done, lines = run(rules, "--pytest", "test_it.py", "--version-of", "hipblaslt=1.2.0")
    assert {name[-1]: line["outcome"] for name, line in lines.items()} == {
        "a": "passed",
        "b": "xfailed",
        "c": "skipped",
    }
    assert done.returncode == 0


@pytest.mark.slow
def test_marks_are_rules_under_run(cli, tmp_path):
    (tmp_path / "chips.yaml").write_text("chips: [{name: gfx1299}]")
    (tmp_path / "test_it.py").write_text("""
import os, pytest
calls = []
@pytest.mark.xfail_on("all", reason="aborts")
def test_a(): os.abort()
@pytest.mark.flaky_on("all", reason="race")
def test_b(): calls.append(1); assert len(calls) > 1
@pytest.mark.skip_on("gfx1299", reason="not there")
def test_c(): pass
""")
    done = cli("run", "--pytest", "test_it.py --strict-markers", "--chips", "chips.yaml", "-j", 2, "--out", "r")
    outcomes = {name[-1]: line["outcome"] for name, line in by_id(tmp_path / "r").items()}
    assert (done.returncode, outcomes) == (1, {"a": "xfailed", "b": "failed", "c": "passed"})


def test_an_xfail_does_not_excuse_a_test_that_was_never_called(run, tmp_path):
    (tmp_path / "test_it.py").write_text("import no_such_module")
    (tmp_path / "mine.py").write_text("def kernel(x): pass")
    arguments = ("matmul:m=4,n=4,k=4", "--backend", "mine.py:kernel", "--pytest", "test_it.py", "--triage", 0)
    lines = run(["{when: {id: '*'}, xfail: drifts}"], *arguments)[1]
    assert [line["outcome"] for line in lines.values()] == ["failed", "failed"]


def test_a_symptom_excuses_only_its_own_failures_and_lets_a_pass_be(run):
    cases = ("matmul:m=128,n=4,k=65", "matmul:m=129,n=40,k=65")
    arguments = (*cases, "--backend", f"{EXAMPLES}/kernels.py:tiled_with_bug", "--device", "cpu", "--triage", 0)
    rules = [f"{{when: {{op: matmul}}, xfail: known, symptom: {text}}}" for text in ("never written", "Missing")]
    assert [line["outcome"] for line in run(rules[:1], *arguments)[1].values()] == ["passed", "failed"]
    assert [line["outcome"] for line in run(rules, *arguments, out="s")[1].values()] == ["passed", "xfailed"]


def test_the_symptom_of_a_crash_is_its_signal(run, tmp_path):
    (tmp_path / "dies.py").write_text("import os\ndef kernel(a, b):\n    os.abort()\n")
    arguments = ("matmul:m=2,n=2,k=2", "--backend", "dies.py:kernel", "--device", "cpu", "--triage", 0)
    for signal, outcome in (("SIGSEGV", "crashed"), ("SIGABRT", "xfailed")):
        rule = f"{{when: {{op: matmul}}, xfail: known, symptom: {signal}}}"
        assert [line["outcome"] for line in run([rule], *arguments, out=signal)[1].values()] == [outcome]


def test_an_override_for_kernel_cases_does_not_hold_for_a_program(book):
    rules = book("{when: {id: '*'}, override: {repeat: 50}, reason: race}")
    assert not rules.treat(Scene(SCENE.target, "a-gtest"), ["Suite.Case"])
    assert "matches no test" in rules.complaints("")[0]


def test_a_family_holds_for_a_chip_that_has_no_row(book):
    assert book("{when: {target: gfx120X}, skip: why}").treat(Scene(CHIPS.detected("gfx1205")), ["test"])


def test_a_known_bug_is_skipped_and_a_marked_config_may_fail(cli, tmp_path):
    from test_tensile import config

    (tmp_path / "s.yaml").write_text("include: common.yaml\nKnown bugs: [{M: 1}]\nTests: [{M: [1, 2], K: 64}]")
    config(tmp_path / "wip.yaml", size="Range: [[3], [3], [1], [64, 1, 65]]")
    backend = f"{EXAMPLES}/kernels.py:tiled_with_bug"
    done = cli("run", "s.yaml", "wip.yaml", "-I", EXAMPLES / "suite", "--backend", backend, "--device", "cpu")
    assert done.returncode == 0
    assert done.stdout.splitlines()[-1].startswith("2 passed, 1 skipped, 1 xfailed")


def test_a_rule_sees_the_version_that_a_backend_has_loaded_unless_the_user_states_one(tmp_path):
    (tmp_path / "rules.yaml").write_text('expect: [{when: {version: {hipblaslt: "<1.2"}}, xfail: GELU overflows}]')
    for stated, holds in (([], True), (["hipblaslt=1.2.0"], False)):
        setting = Setting([], [tmp_path / "rules.yaml"], stated)
        scene = setting.scene(CHIPS.target("gfx90a"), "hipblaslt", "hipblaslt", loaded={"hipblaslt": "1.1.0"})
        assert bool(setting.rulebook.treat(scene, ["matmul:m=1,n=1,k=1"])) is holds


def test_hipblaslts_known_bugs_are_not_taken_for_rules(tmp_path):
    (tmp_path / "known_bugs.yaml").write_text("Known bugs:\n- {function: matmul, known_bug_platforms: gfx942}")
    with pytest.raises(InputError, match="any test YAML that includes this file"):
        read_rules([tmp_path / "known_bugs.yaml"], CHIPS)

"""A real GoogleTest program that misbehaves in every way that we know of."""

import json
import re
import subprocess

import psutil
import pytest
from gtest_programs import SOURCES
from support import by_id, not_passed

PRINTERS = pytest.mark.parametrize("printer", ["", "NoPrinter"])


@pytest.fixture
def run(cli, faulty, tmp_path):
    """Gives the exit code, what did not pass, and what was printed."""

    def go(*arguments, **environment):
        done = cli("run", "--gtest", faulty, "--out", "run", "--triage", 0, *arguments, **environment)
        return done.returncode, not_passed(tmp_path / "run"), done.stdout

    return go


@PRINTERS
@pytest.mark.parametrize(
    ("fault", "outcome"),
    [
        *((fault, "crashed") for fault in ("segv", "abort", "kill", "exit0", "liarcrash", "caught")),
        *((fault, "timeout") for fault in ("hang", "alarm", "sigalrm")),
        *((fault, "failed") for fault in ("fail", "sticky", "liar", "wordy")),
        *((fault, "skipped") for fault in ("skip", "liarskip", "lowmem")),
        *((fault, None) for fault in ("liarpass", "death", "orphan", "daemon")),
    ],
)
@pytest.mark.slow
def test_a_fault_is_blamed_on_its_own_test_and_the_rest_pass(run, fault, outcome, printer, faulty):
    code, outcomes, _ = run("--timeout", 1 if fault == "hang" else 60, FAULTS=f"{fault}@3", WITH=printer)
    assert outcomes == ({"Many.Case3": outcome} if outcome else {})
    assert code == (outcome not in (None, "skipped"))
    assert not [each for each in psutil.process_iter(["exe"]) if each.info["exe"] == str(faulty)]


@PRINTERS
@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.slow
def test_many_faults_at_once(run, workers, printer):
    faults = "skip@0,fail@1,skip@2,fail@3,segv@4,sticky@6,exit0@9,fail@20,fail@21,fail@22,skip@28,abort@29"
    outcomes = {"skip": "skipped", "fail": "failed", "sticky": "failed"}
    expected = {f"Many.Case{at}": outcomes.get(fault, "crashed") for fault, at in re.findall(r"(\w+)@(\d+)", faults)}
    assert run("-j", workers, FAULTS=faults, CASES="30", WITH=printer)[:2] == (1, expected)


def test_a_neighbour_of_a_sticky_error_says_what_it_followed(run, tmp_path):
    run(FAULTS="sticky@3")
    assert by_id(tmp_path / "run")["Many.Case4"]["reason"].startswith("failed after Many.Case3 had failed; passed in")


@PRINTERS
def test_a_skip_that_a_lost_device_caused_is_not_believed(run, printer):
    outcomes = run(FAULTS="skip@0,sticky@7,polite@8,polite@9", WITH=printer)[1]
    assert outcomes == {"Many.Case0": "skipped", "Many.Case7": "failed"}


def test_a_forked_child_that_runs_on_cannot_make_the_run_green(run):
    assert run(FAULTS="runaway@3")[0] == 1


def test_skips_whose_verdicts_were_lost_are_still_skips(run):
    outcomes = run(EVERY="skip", FAULTS="segv@40,fail@41", CASES="50", WITH="NoPrinter")[1]
    assert outcomes == {f"Many.Case{n}": {40: "crashed", 41: "failed"}.get(n, "skipped") for n in range(50)}


def test_a_failure_does_not_turn_green_when_its_verdict_was_lost(run, tmp_path):
    outcomes = run(FAULTS="once@1,segv@5", WITH="NoPrinter", COUNTER=str(tmp_path / "count"))[1]
    assert outcomes == {"Many.Case1": "failed", "Many.Case5": "crashed"}


@PRINTERS
@pytest.mark.parametrize(
    ("suite", "outcome"), [("SetUpFails", "not-run"), ("SetUpCrashes", "not-run"), ("OwnTearDownCrashes", "crashed")]
)
def test_a_suite_that_cannot_run(run, suite, outcome, printer):
    assert run(WITH=f"{suite},{printer}")[:2] == (1, {f"{suite}.One": outcome, f"{suite}.Two": outcome})


@PRINTERS
def test_a_skip_in_a_suites_set_up_is_no_failure(run, printer):
    code, outcomes, _ = run(WITH=f"SetUpSkips,{printer}")
    assert code == 0
    assert outcomes in ({}, {"SetUpSkips.One": "skipped", "SetUpSkips.Two": "skipped"})  # The first before 1.14.


@PRINTERS
@pytest.mark.parametrize("trouble", ["GlobalFails", "GlobalSkips", "HangAtStart"])
@pytest.mark.slow
def test_nothing_passes_when_nothing_ran(run, trouble, printer):
    code, outcomes, _ = run("--startup-timeout", 1.5, WITH=f"{trouble},{printer}")
    assert (code, outcomes) == (1, {f"Many.Case{number}": "not-run" for number in range(10)})


@PRINTERS
@pytest.mark.parametrize(
    "trouble", ["TearDownFails", "TearDownCrashes", "CrashAtEnd", "HangAtEnd", "ExitAtEnd", "Exit7"]
)
@pytest.mark.slow
def test_a_bad_end_that_no_test_explains_fails_the_run(run, trouble, printer, tmp_path):
    code, outcomes, printed = run("--timeout", 1, WITH=f"{trouble},{printer}")
    assert (code, outcomes) == (1, {})
    assert "1 error outside tests" in printed
    assert json.loads((tmp_path / "run/incidents.jsonl").read_text())["suite"] == "faulty"


def test_every_process_of_a_balanced_run_reaches_its_tear_down(run):
    code, outcomes, printed = run("-j", 2, FAULTS="leak@0,slow@1", SLOW_MS="1200")
    assert (code, outcomes, "the global tear-down failed" in printed) == (1, {}, True)


def test_failures_that_a_rule_excuses_cost_no_tear_down(run, tmp_path):
    (tmp_path / "rules.yaml").write_text("expect: [{when: {id: '*'}, flaky: race}]")
    faults = {"FAULTS": "leak@0,once@1,company@2,slow@3", "SLOW_MS": "200", "COUNTER": "count"}
    code, _, printed = run("--rules", "rules.yaml", **faults)
    assert (code, "the global tear-down failed" in printed) == (1, True)


def test_an_exit_code_can_be_declared_harmless(run):
    assert run("--harmless-exit", 7, WITH="Exit7")[:2] == (0, {})


def test_a_harmless_code_does_not_excuse_an_exit_in_mid_test(run):
    assert run("--harmless-exit", 0, FAULTS="exit0@3")[:2] == (1, {"Many.Case3": "crashed"})


def test_start_up_has_a_limit_of_its_own(run):
    assert run("--timeout", 0.5, STARTUP_MS="1000", EVERY="slow", SLOW_MS="100")[:2] == (0, {})


@pytest.mark.parametrize("workers", [1, 6])
def test_odd_names_run_and_only_disabled_ones_do_not(run, workers, tmp_path):
    failed = ["Names.gfx1250-strict", "Names.gfx90a:xnack-", "Names.NotDISABLED_Case"]
    disabled = ["Names.DISABLED_Case", "Names.x/DISABLED_y", "DISABLED_Suite.Case"]
    outcomes = run("-j", workers, WITH="Names", CASES="0")[1]
    assert outcomes == dict.fromkeys(failed, "failed") | dict.fromkeys(disabled, "skipped")
    assert len(by_id(tmp_path / "run")) == 9  # Nothing was invented from the banner.


def test_a_filter_and_further_arguments(run, tmp_path):
    outcomes = run(
        "--gtest-filter", "*DISABLED*-*Not*", "--gtest-args", "--gtest_also_run_disabled_tests", WITH="Names"
    )[1]
    assert list(outcomes.values()) == ["failed"] * 3


def test_inherited_variables_drop_no_test(run, tmp_path):
    inherited = {"GTEST_TOTAL_SHARDS": "4", "GTEST_SHARD_INDEX": "1", "GTEST_FILTER": "*1", "GTEST_REPEAT": "0"}
    inherited |= {"GTEST_FAIL_FAST": "1", "TESTBRIDGE_TEST_ONLY": "*2", "GTEST_LISTENER": "NO_PASS_LINE_IN_LOG"}
    assert run(FAULTS="fail@3", GTEST_SHUFFLE="1", XML_OUTPUT_FILE="x.xml", **inherited)[1] == {"Many.Case3": "failed"}
    assert len(by_id(tmp_path / "run")) == 10


def test_a_batch_may_be_longer_than_a_command_line(run, tmp_path):
    assert run(CASES="3000", SUFFIX="_" * 100)[:2] == (0, {})
    assert len(by_id(tmp_path / "run")) == 3000


def test_a_failure_keeps_its_own_output_within_bounds(run, tmp_path):
    run(FAULTS="liarpass@1,fail@2,loud@4,segv@6")
    lines = by_id(tmp_path / "run")
    for number in (2, 6):
        assert re.findall(r"output of (\S+)", lines[f"Many.Case{number}"]["detail"]) == [f"Many.Case{number}"]
    assert "planted: 100% = a&b" in lines["Many.Case2"]["reason"]
    assert "last words" in lines["Many.Case4"]["detail"]
    assert len(lines["Many.Case4"]["detail"]) < 40_000
    assert "detail" not in lines["Many.Case1"]


@pytest.mark.parametrize(
    ("arguments", "environment", "code", "message"),
    [
        (("--gtest-filter", "Nothing.*"), {}, 3, "faulty has no tests"),
        ((), {"WITH": "CrashAtStart"}, 3, "did not list its tests (signal SIGABRT)"),
        (("--startup-timeout", "0.2"), {"STARTUP_MS": "9000"}, 3, "raise --startup-timeout"),
        (("--gtest", "no-such-program"), {}, 3, "cannot start no-such-program"),
        (("--gtest", "true"), {}, 3, "true did not list its tests"),
        (("--gtest-args", "--gtest_repeat=2"), {}, 2, "leave it out"),
        (("--gtest-args", "--gtest_total_shards=4"), {}, 2, "use kernelproof's own --shard"),
        (("--gtest-args", "--gtest_shard_index=1"), {}, 2, "use kernelproof's own --shard"),
        ((), {"EVERY": "skip"}, 3, "nothing was checked"),
    ],
)
def test_a_run_that_checks_nothing_is_never_green(cli, faulty, arguments, environment, code, message):
    done = cli("run", "--gtest", faulty, *arguments, **environment)
    assert done.returncode == code
    assert message in done.stderr


@pytest.mark.slow
def test_googletests_samples_give_the_counts_of_a_direct_run(cli, gtest_build, tmp_path):
    samples = SOURCES / "samples"
    sources = [*samples.glob("sample[1-8]_unittest.cc"), *samples.glob("sample[124].cc"), SOURCES / "src/gtest_main.cc"]
    program = gtest_build.compile("samples", *sources)
    direct = re.search(r"PASSED  \] (\d+) tests", subprocess.check_output(program, text=True))[1]
    assert cli("run", "--gtest", program, "-j", 2, "--out", "run").returncode == 0
    assert len(by_id(tmp_path / "run")) == int(direct) == 48
    assert not not_passed(tmp_path / "run")


@pytest.mark.parametrize("arguments", ["", "--terse_output"])
@pytest.mark.slow
def test_sample_9s_hidden_failure_is_reported(cli, gtest_build, arguments, tmp_path):
    program = gtest_build.compile("sample9", SOURCES / "samples/sample9_unittest.cc")
    assert subprocess.run([program, arguments], capture_output=True, check=False).returncode == 0
    assert cli("run", "--gtest", program, f"--gtest-args={arguments}", "--out", "run").returncode == 1
    assert (len(by_id(tmp_path / "run")), not_passed(tmp_path / "run")) == (3, {"CustomOutputTest.Fails": "failed"})

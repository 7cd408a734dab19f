"""CTest as a driver, held against CTest itself; and gtest's patterns and categories."""

import json
import shutil
import subprocess
import textwrap
from xml.etree import ElementTree

import pytest
from jobs import Job
from support import by_id, not_passed

from kernelproof.errors import InputError
from kernelproof.plan.categories import find_category

pytestmark = pytest.mark.skipif(shutil.which("ctest") is None, reason="needs CTest (Debian: apt-get install cmake)")


@pytest.fixture
def add(tmp_path):
    """Add an entry to a build folder. A text is a shell script."""
    (tmp_path / "build").mkdir()

    def add(name, command, **properties):
        words = ["/bin/sh", "-c", command] if isinstance(command, str) else command
        with (tmp_path / "build/CTestTestfile.cmake").open("a") as file:
            print(f"add_test([=[{name}]=] {' '.join(f'[=[{word}]=]' for word in words)})", file=file)
            for key, value in properties.items():
                print(f"set_tests_properties([=[{name}]=] PROPERTIES {key} [=[{value}]=])", file=file)

    return add


@pytest.fixture
def run(cli):
    return lambda *flags, **variables: cli("run", "--ctest", "build", "--out", "run", *flags, **variables)


def test_each_property_gives_ctests_own_verdict(add, run, tmp_path):
    add("ok", "true")
    add("bad (1)", "echo start; echo 'Error: 3 is not 4'; echo bye; exit 3")
    add("crash", "echo 'an expected error'; echo 'Assertion x failed'; kill -SEGV $$")
    add("will-fail", "false", WILL_FAIL="TRUE")
    add("will-not", "true", WILL_FAIL="TRUE")
    add("will-crash", "kill -SEGV $$", WILL_FAIL="TRUE")
    add("matches", "echo 'a{2}'; echo d; exit 1", PASS_REGULAR_EXPRESSION=r"nothing;^a{2}.\d")
    add("no-match", "echo x; echo y", PASS_REGULAR_EXPRESSION="^y;x$")
    add("forbidden", "echo leak", FAIL_REGULAR_EXPRESSION="[k-l]eak")
    add("skip-code", "exit 77", SKIP_RETURN_CODE=77)
    add("skip-text", "echo no GPU; exit 1", SKIP_REGULAR_EXPRESSION="no GPU")
    add("off", "false", DISABLED="TRUE")
    add("gone", ["/no/such"])
    add("lacks", "true", REQUIRED_FILES="absent.bin")
    add("slow", "sleep 60", TIMEOUT=0.3)
    add("folder", '[ "$PWD" = / ]', WORKING_DIRECTORY="/")
    changes = "A=path_list_prepend:0;B=unset:;C=string_append:x;C=reset:;D=cmake_list_append:e"
    add("env", '[ "$A/${B-no}/$C/$D" = 0:1/no/3/e ]', ENVIRONMENT="A=1;B=2;C=3", ENVIRONMENT_MODIFICATION=changes)
    add("set-up", "echo no disk; exit 1", FIXTURES_SETUP="disk")
    add("blocked", "true", FIXTURES_REQUIRED="disk")
    assert run("--triage", 0, "-j", 2).returncode == 1
    lines = by_id(tmp_path / "run")
    subprocess.run(["ctest", "--output-junit", "c.xml"], cwd=tmp_path / "build", capture_output=True, check=False)
    theirs = {
        case.get("name"): case.get("status") for case in ElementTree.parse(tmp_path / "build/c.xml").iter("testcase")
    }
    statuses = {"passed": {"run"}, "skipped": {"notrun", "disabled"}, "not-run": {"notrun"}}
    assert lines.keys() == theirs.keys()
    assert [name for name, line in lines.items() if theirs[name] not in statuses.get(line["outcome"], {"fail"})] == []
    assert all(line.get("reason") for line in lines.values() if line["outcome"] != "passed")
    assert lines["bad (1)"]["reason"] == "exit code 3: Error: 3 is not 4"
    assert lines["crash"]["reason"].endswith("SIGSEGV; Assertion x failed")
    assert lines["slow"]["reason"] == "no end after 0.3 s"
    assert lines["blocked"]["reason"] == "set-up, the set-up of its fixture disk, failed: exit code 1: no disk"
    again = subprocess.run(lines["bad (1)"]["rerun"], shell=True, cwd=tmp_path, capture_output=True, check=False)
    assert b"1 tests failed out of 1" in again.stdout


def test_a_failure_in_ctests_xml_has_a_reason_and_a_command(add, cli, faulty, tmp_path):
    add("cases", [faulty], ENVIRONMENT="FAULTS=fail@2,fail@3")
    add("silent", "false")
    subprocess.run(["ctest", "--output-junit", "c.xml"], cwd=tmp_path / "build", capture_output=True, check=False)
    cases, silent = json.loads(cli("report", "build/c.xml", "--json").stdout)["tests"]
    assert cases["reason"].endswith("Many.Case2 (and 1 more): Failed planted: 100% = a&b")
    assert silent["reason"]
    assert silent["rerun"] == "ctest -R '^silent$' --output-on-failure"


@pytest.mark.parametrize("selection", [(), ("-k", "uses"), ("--ctest-args", "-L quick -LE slow")])
def test_fixtures_surround_the_tests_and_their_reruns(add, run, tmp_path, selection):
    add("clean-up", "rm data; echo down >> log", FIXTURES_CLEANUP="f")
    add("uses", "cat data && echo use >> log; false", FIXTURES_REQUIRED="f", LABELS="quick")
    add("set-up", "sleep 0.1; touch data; echo up >> log", FIXTURES_SETUP="f")
    add("other", "true", LABELS="quick;slow")
    run("-j", 3, "--triage", 2, *selection)
    assert (tmp_path / "build/log").read_text().split() == ["up", "use", "down", "up", "use", "use", "down"]
    assert not_passed(tmp_path / "run") == {"uses": "failed"}
    assert ("other" in by_id(tmp_path / "run")) == (not selection)


def test_a_clean_up_that_was_not_asked_for_can_fail_the_run(add, run):
    add("builds", "cp /bin/true made", FIXTURES_SETUP="f")
    add("uses", ["made"], FIXTURES_REQUIRED="f")
    add("clean-up", "false", FIXTURES_CLEANUP="f")
    done = run("-k", "uses")
    assert done.returncode == 1
    assert "the clean-up clean-up failed" in done.stdout
    assert "1 passed, 1 error outside tests" in done.stdout


def test_dependencies_and_locks_hold_on_several_workers(add, run):
    add("second", "test -e first", DEPENDS="first")
    add("first", "mkdir busy.1; sleep 0.2; touch first; rmdir busy.1")
    for number in range(3):
        add(f"locks{number}", "mkdir busy.2 && sleep 0.1 && rmdir busy.2", RESOURCE_LOCK="gpu")
    add("serial", "sleep 0.05; ! ls -d busy.*", RUN_SERIAL="TRUE")
    assert run("-j", 4).returncode == 0


def test_a_gtest_entry_is_run_case_by_case(add, run, faulty, tmp_path):
    add("all", [faulty, "--gtest_output=xml:a.xml"], ENVIRONMENT="CASES=5;FAULTS=segv@1,skip@2,hang@3", TIMEOUT=1)
    add("some", [faulty, "--gtest_filter=*1:*2:*3-*2"], ENVIRONMENT="FAULTS=fail@3")
    add("none", [faulty, "--gtest_filter=Gone.*"])
    add("inverted", [faulty], ENVIRONMENT="FAULTS=fail@3", WILL_FAIL="TRUE")
    add("wrapped", f"exec {faulty}", ENVIRONMENT="FAULTS=skip@1,fail@3", SKIP_REGULAR_EXPRESSION="SKIPPED")
    run("--triage", 0)
    lines = by_id(tmp_path / "run")
    outcomes = ["passed", "crashed", "skipped", "timeout", "passed"]
    assert {name: line["outcome"] for name, line in lines.items()} == {
        **{f"all::Many.Case{number}": outcome for number, outcome in enumerate(outcomes)},
        **{"some::Many.Case1": "passed", "some::Many.Case3": "failed"},
        **{"none": "not-run", "inverted": "passed", "wrapped": "failed"},
    }
    again = subprocess.run(lines["some::Many.Case3"]["rerun"], shell=True, capture_output=True, check=False)
    assert b"1 FAILED TEST" in again.stdout


@pytest.mark.parametrize(
    ("properties", "said"),
    [({"TIMEOUT": 0.5}, "longer than its TIMEOUT"), ({"FAIL_REGULAR_EXPRESSION": "output of"}, "matches its FAIL_")],
)
def test_what_ctest_holds_against_a_whole_gtest_entry_still_fails_the_run(add, run, faulty, properties, said):
    add("all", [faulty], ENVIRONMENT="CASES=4;EVERY=slow;SLOW_MS=150", **properties)
    done = run()
    assert (done.returncode, said in done.stdout) == (1, True), done.stdout


def test_a_failed_gtest_shows_through_a_wrapper_and_a_careless_property(add, run, faulty, tmp_path):
    add("piped", f"{faulty} | cat", ENVIRONMENT="FAULTS=fail@3")
    add("tear-down", f"{faulty} | cat", ENVIRONMENT="FAULTS=leak@3")
    add("then-another", f"FAULTS=fail@3 {faulty}; {faulty}")
    add("fine", f"{faulty} | cat", ENVIRONMENT="FAULTS=liarpass@3")
    # GoogleTest prints "[  PASSED  ] 9 tests." beside a failure, and "[  PASSED  ] 0 tests." for an empty filter.
    add("summary", [faulty], ENVIRONMENT="FAULTS=fail@3", PASS_REGULAR_EXPRESSION="PASSED")
    add("empty", [faulty, "--gtest_filter=Gone.*"], PASS_REGULAR_EXPRESSION="PASSED")
    add("meant", [faulty], ENVIRONMENT="FAULTS=fail@3", PASS_REGULAR_EXPRESSION="1 FAILED TEST")
    add("meant-too", f"! {faulty}", ENVIRONMENT="FAULTS=fail@3", PASS_REGULAR_EXPRESSION="planted")
    add("unbuilt", "./absent", WILL_FAIL="TRUE")
    run("--triage", 0)
    failed = dict.fromkeys(["piped", "tear-down", "then-another", "summary"], "failed")
    assert not_passed(tmp_path / "run") == failed | {"empty": "not-run", "unbuilt": "not-run"}
    assert "Many.Case3" in by_id(tmp_path / "run")["piped"]["reason"]


def test_a_run_that_stops_at_its_limit_of_failures_cleans_up(add, run, tmp_path):
    for name in ("used", "unused"):
        add(f"up-{name}", f"touch {name}", FIXTURES_SETUP=name)
        add(f"fails-{name}", "false", FIXTURES_REQUIRED=name)
        add(f"later-{name}", "sleep 60", FIXTURES_REQUIRED=name)
        add(f"down-{name}", f"rm {name}", FIXTURES_CLEANUP=name)
    run("--max-failures", 1, "--triage", 0)
    lines = by_id(tmp_path / "run")
    assert {name: line["outcome"] for name, line in lines.items() if line["outcome"] != "not-run"} == {
        "up-used": "passed",
        "fails-used": "failed",
        "down-used": "passed",
    }


def test_discovered_cases_keep_their_names_and_share_a_process(add, run, faulty, tmp_path):
    for number in range(10):
        command = [faulty, f"--gtest_filter=Many.Case{number}", "--gtest_also_run_disabled_tests"]
        add(f"pretty {number}", command, SKIP_REGULAR_EXPRESSION=r"\[  SKIPPED \]", LABELS=f"l{number}")
    run("--triage", 0, FAULTS="skip@1,exit0@9", STARTS="starts")
    assert not_passed(tmp_path / "run") == {"pretty 1": "skipped", "pretty 9": "crashed"}
    assert len(by_id(tmp_path / "run")) == 10
    assert (tmp_path / "build/starts").read_text() == "x"


@pytest.mark.parametrize(
    ("flags", "code", "said"),
    [
        (("--ctest", "nowhere"), 3, "nowhere has no CTestTestfile.cmake"),
        (("--ctest-args", "-R nothing"), 3, "ctest has no tests"),
        (("--ctest-args", "-j8"), 2, "give run -j"),
        (("--ctest-args", "-L"), 2, "needs a value"),
        (("--ctest-args", "-R loop"), 2, "wait for each other"),
    ],
)
def test_a_bad_selection_is_a_clear_error(add, cli, flags, code, said):
    add("loop1", "true", DEPENDS="loop2")
    add("loop2", "true", DEPENDS="loop1")
    done = cli("run", *(() if "--ctest" in flags else ("--ctest", "build")), *flags)
    assert done.returncode == code
    assert said in done.stderr


CATEGORIES = """
_known: &known ["*7"]
test_categories:
  quick:
    test_patterns: ["*1", "*2", "*3", "*7"]
    exclude: *known
    exclude_linux: ["*2"]
    exclude_windows: ["*1"]
  full: {test_patterns: ["*"], extra_args: --seed 4}
exclude_gpu:
  exclude_gpu_gfx11X: {test_patterns: [*known, "*3"], labels: [quick, ex_gpu_gfx11X]}
execution_settings:
  environment: {FAULTS: fail@3}
"""


def test_a_pattern_of_programs_with_a_category(cli, faulty, tmp_path):
    (tmp_path / "test_categories.yaml").write_text(CATEGORIES)
    for name in ("test_a", "test_b"):
        (tmp_path / name).symlink_to(faulty)
    assert cli("list", "test_categories.yaml").stdout.startswith("test_categories.yaml:quick  # *1:*2:*3:*7-*7:*2\n")
    flags = ("--gtest-filter", "test_categories.yaml:quick", "--triage", 0, "--json")
    lines = map(json.loads, cli("run", "--gtest", "./test_*", *flags).stdout.splitlines())
    assert [(line["suite"], line["id"][-1], line["outcome"]) for line in lines] == [
        (suite, *test) for suite in ("test_a", "test_b") for test in (("1", "passed"), ("3", "failed"))
    ]
    assert "no program matches" in cli("run", "--gtest", "gone_*").stderr


def test_a_job_takes_ctest_and_a_list_of_programs(add, faulty, tmp_path):
    add("ok", "true", LABELS="quick")
    add("bad", '[ "$MODE" != "a b" ]', LABELS="quick")
    add("nightly", "false")
    (tmp_path / "c.yaml").write_text(CATEGORIES)
    for name in ("test_a", "test_b"):
        (tmp_path / name).symlink_to(faulty)
    job = Job(tmp_path)
    text = """
    env: {MODE: a b}
    steps:
      - {name: cmake, ctest: ., cwd: build, args: -L quick, triage: 0}
      - {name: unit, gtest: [./test_a, ./test_b], filter: "c.yaml:quick", triage: 0, max_failures: 5}
    expect:
      - {when: {suite: unit/test_b, id: "*3"}, xfail: known}
    """
    assert job.run(textwrap.dedent(text)) == 1
    assert job.outcomes("cmake") == {"ok": "passed", "bad": "failed"}
    assert job.outcomes("unit/test_a") == {"Many.Case1": "passed", "Many.Case3": "failed"}
    assert job.outcomes("unit/test_b") == {"Many.Case1": "passed", "Many.Case3": "xfailed"}
    assert not [warning for warning in job.report["warnings"] if "kernelproof.yaml" in warning]
    for test in job.report["tests"]:
        again = subprocess.run(test["rerun"], shell=True, cwd=tmp_path, capture_output=True, check=False)
        assert b"FAILED" in again.stdout


def test_a_category_follows_the_chip(tmp_path):
    (path := tmp_path / "c.yaml").write_text(CATEGORIES)
    assert find_category(f"{path}:quick", lambda: "gfx1151").filter == "*1:*2:*3:*7-*7:*2:*3"
    assert find_category(f"{path}:quick", lambda: "gfx1201").filter == "*1:*2:*3:*7-*7:*2"
    assert find_category(f"{path}:full", lambda: "gfx1151").arguments == ("--seed", "4")
    assert find_category("*quick*:A.b", lambda: "") is None
    with pytest.raises(InputError, match="did you mean 'quick'"):
        find_category(f"{path}:quik", lambda: "")

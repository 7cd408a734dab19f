"""Logs and XML of real GoogleTest, pytest and CTest runs."""

import collections
import os
import re
import shutil
import subprocess
import sys

import pytest

from kernelproof.errors import InputError
from kernelproof.report.reporting import build_report
from kernelproof.results.sources import read_sources
from kernelproof.results.xml_reports import read_xml
from kernelproof.scrub.fields import Secrets

SUITE = """
import os, time, pytest
@pytest.fixture
def broken(): raise RuntimeError("no handle")
@pytest.fixture
def leaky():
    yield
    raise RuntimeError("leak")
def test_ok(): print("FAILED\\n1 passed in 0.1s")
def test_bad():
    print("=== test session starts ===\\nother.py::test_inner PASSED\\n=== 1 passed in 0.1s ===\\n1 passed in 0.1s")
    assert 1 == 2, "one is - not two"
@pytest.mark.skip(reason="no gpu")
def test_skip(): pass
@pytest.mark.xfail(reason="known")
def test_xfail(): assert 0
@pytest.mark.xfail(reason="known", strict=True)
def test_strict(): pass
def test_setup(broken): pass
def test_down(leaky): pass
def test_both(leaky): assert 0
class TestK:
    @pytest.mark.parametrize("x", ["a.b - c", "d::e PASSED"])
    def test_p(self, x):
        print("PASSED")
        assert x[0] == "d"
@pytest.mark.timeout(0.05)
def test_slow(): time.sleep(9)
def test_die():
    if "DIE" in os.environ: os._exit(3)
def test_last(): pass
"""
VERDICTS = {
    f"tests/test_a.py::{name}": outcome
    for outcome, names in {
        "passed": ["test_ok", "TestK::test_p[d::e PASSED]", "test_die", "test_last"],
        "failed": ["test_bad", "test_down", "test_both", "TestK::test_p[a.b - c]"],
        "skipped": ["test_skip"],
        "xfailed": ["test_xfail"],
        "xpassed": ["test_strict"],
        "not-run": ["test_setup"],
        "timeout": ["test_slow"],
    }.items()
    for name in names
}
AS_SHIPPED = {
    "plain": lambda log: log,
    "crlf": lambda log: log.replace("\n", "\r\n"),
    "pasted": lambda log: log.replace("  ", "\xa0 "),
    "github": lambda log: "\ufeff" + "".join(f"2026-01-02T03:04:05.1234567Z {line}\n" for line in log.split("\n")),
    "gh": lambda log: "".join(f"job\tRun it\t2026-01-02T03:04:05.1234567Z {line}\n" for line in log.split("\n")),
    "scrubbed": lambda log: Secrets().text(log),
    "github, scrubbed": lambda log: Secrets().text(AS_SHIPPED["github"](log)),
}


def output(command, folder, **environment):
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")} | environment
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    return subprocess.run(command, cwd=folder, env=variables, check=False, timeout=60, **pipes).stdout


def verdicts(run):
    return {result.id: result.outcome for result in run.results}


def not_passed(run):
    return {name: outcome for name, outcome in verdicts(run).items() if outcome != "passed"}


def outcome_of(run):
    return build_report(run, previous=None, history=None).outcome


@pytest.fixture
def read(tmp_path):
    def read(log, spec="{}"):
        (tmp_path / "test.log").write_bytes(log.encode())
        return read_sources([spec.format(tmp_path / "test.log")])

    return read


@pytest.fixture
def gtest(faulty, tmp_path):
    return lambda *flags, **environment: output([faulty, *flags], tmp_path, **environment)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "tests").mkdir()
    (folder / "tests/test_a.py").write_text(SUITE)
    (folder / "test_broken.py").write_text("import no_such_module")
    return folder


@pytest.fixture(scope="module")
def run_pytest(project):
    logs = {}

    def run(flags, **environment):
        if (key := (flags, *environment)) not in logs:
            plugins = ["-p", "pytest_timeout", "-p", "no:cacheprovider", *["-p", "xdist.plugin"] * ("-n2" in flags)]
            command = [sys.executable, "-m", "pytest", *plugins, *flags.split()]
            logs[key] = output(command, project, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", **environment)
        return logs[key]

    return run


@pytest.mark.parametrize("form", AS_SHIPPED)
def test_a_gtest_log_gives_each_verdict(gtest, read, form):
    log = gtest("--gtest_color=yes", FAULTS="fail@1,skip@2,liar@3,liarpass@4,liarskip@5,caught@9")
    run = read(AS_SHIPPED[form](log))
    wrong = {1: "failed", 2: "skipped", 3: "failed", 5: "skipped", 9: "crashed"}
    assert verdicts(run) == {f"Many.Case{number}": wrong.get(number, "passed") for number in range(10)}
    number = "<redacted>" if "scrubbed" in form else "100"
    assert [each.reason for each in run.results[1:3]] == [f"Failed planted: {number}% = a&b", "no such device"]
    assert not run.incidents


@pytest.mark.parametrize(("fault", "outcome"), [("alarm", "timeout"), ("segv", "crashed"), ("exit0", "crashed")])
def test_a_gtest_with_no_verdict_says_how_many_were_never_reached(gtest, read, fault, outcome):
    run = read(gtest(FAULTS=f"{fault}@3") + gtest(CASES="1", SUFFIX="b"))
    assert not_passed(run) == {"Many.Case3": outcome}
    assert ["6 of its 10 tests were never reached" in each.reason for each in run.incidents] == [True]
    assert (len(run.results), outcome_of(run)) == (5, "tests_incomplete")


@pytest.mark.parametrize(
    ("trouble", "said"),
    [
        ("GlobalSkips", "the global set-up skipped"),
        ("GlobalFails", "the global set-up failed"),
        ("SetUpFails", "the set-up of SetUpFails failed"),
        ("SetUpCrashes", "12 of its 12|no verdict for its 12"),
        ("TearDownFails", "the tear-down of TearDownFails failed"),
        ("TearDownCrashes", "10 of its 12 tests were never reached"),
        ("CrashAtEnd", "before its summary"),
    ],
)
def test_trouble_outside_gtests_is_never_a_pass(gtest, read, trouble, said):
    run = read(gtest(WITH=trouble))
    reasons = " ".join(each.reason for each in (*run.results, *run.incidents))
    assert any(words in reasons for words in said.split("|")), reasons
    assert outcome_of(run) == "tests_incomplete"


def test_no_start_of_a_log_passes(gtest, run_pytest, read):
    for log, end in ((gtest(CASES="2"), " ran."), (run_pytest("tests -v -k last"), "1 passed")):
        assert outcome_of(read(log)) == "passed"
        assert "passed" not in {outcome_of(read(log[:cut])) for cut in range(0, log.index(end), 7)}


def test_rocms_listener_is_understood(gtest, read):
    log = gtest(CASES="3", FAULTS="lowmem@1").replace("[ RUN ", "[Test #1/3] [ RUN ")
    run = read(log.replace("output of Many.Case1", "Skipped test due to limited memory environment."))
    assert (not_passed(run), len(run.results)) == ({"Many.Case1": "skipped"}, 3)


@pytest.mark.parametrize("quiet", ["brief", "listener"])
def test_a_quiet_gtest_log_counts_what_it_does_not_name(gtest, read, quiet):
    log = gtest(*["--gtest_brief=1"] * (quiet == "brief"), FAULTS="fail@1,skip@2")
    if quiet == "listener":
        log = "".join(line for line in log.splitlines(True) if not line.startswith("[ RUN") and " ms)" not in line)
    run = read(log)
    assert collections.Counter(verdicts(run).values()) == {"passed": 8, "failed": 1, "skipped": 1}
    assert (verdicts(run)["Many.Case1"], run.incidents) == ("failed", [])


def test_a_missing_or_empty_shard_is_noticed(gtest, tmp_path):
    for index in range(3):
        (tmp_path / f"shard{index}.log").write_text(gtest(GTEST_TOTAL_SHARDS="3", GTEST_SHARD_INDEX=str(index)))
    whole = read_sources([f"blas={tmp_path}/shard*.log"])
    assert (len(whole.plan["blas"]), outcome_of(whole)) == (10, "passed")
    (tmp_path / "shard1.log").write_text("no GPU\n")
    reasons = [each.reason for each in read_sources([f"blas={tmp_path}/shard*.log"]).incidents]
    assert reasons == ["there is no log of shard 2 of 3", f"{tmp_path}/shard1.log holds no tests"]


def test_gtest_xml(gtest, tmp_path):
    gtest("--gtest_output=xml:a.xml", CASES="4", FAULTS="fail@1,skip@2,caught@3", WITH="Names")
    found = {each.id: each.outcome for each in read_xml(tmp_path / "a.xml", "s")[0]}
    assert [found[f"Many.Case{number}"] for number in range(4)] == ["passed", "failed", "skipped", "crashed"]
    assert (found["Names.x/DISABLED_y"], found["Names.gfx90a:xnack-"]) == ("skipped", "failed")


@pytest.mark.parametrize("trouble", ["GlobalSkips", "GlobalFails", "SetUpFails"])
def test_gtest_xml_of_a_bad_set_up_is_never_a_pass(gtest, tmp_path, trouble):
    gtest("--gtest_output=xml:a.xml", WITH=trouble)
    assert outcome_of(read_sources([str(tmp_path / "a.xml")])) == "tests_incomplete"


@pytest.mark.parametrize("form", AS_SHIPPED)
@pytest.mark.parametrize("flags", ["-v --color=yes", "-vv -rA", "-v -rN"])
@pytest.mark.slow
def test_a_verbose_pytest_log_gives_each_verdict(run_pytest, read, flags, form):
    run = read(AS_SHIPPED[form](run_pytest(f"tests {flags}")))
    assert (verdicts(run), run.incidents) == (VERDICTS, [])
    bad = next(each for each in run.results if each.id.endswith("test_bad"))
    assertion = "assert <redacted> == <redacted>" if "scrubbed" in form else "assert 1 == 2"
    assert (bad.reason, assertion in bad.detail) == ("AssertionError: one is - not two", True)


def test_a_verdict_may_follow_a_tests_output(run_pytest, read):
    run = read(run_pytest("tests -sv --deselect tests/test_a.py::test_bad"))
    assert (verdicts(run) | {"tests/test_a.py::test_bad": "failed"}, run.incidents) == (VERDICTS, [])


@pytest.mark.parametrize("flags", ["-q", "--tb=short"])
def test_a_quiet_pytest_log_names_its_failures_and_counts_the_rest(run_pytest, read, flags):
    run = read(run_pytest(f"tests {flags}"))
    named = {name: outcome for name, outcome in VERDICTS.items() if outcome not in ("passed", "skipped", "xfailed")}
    assert {name for name in verdicts(run) if "unnamed" not in name} == set(named)
    counts = collections.Counter(verdicts(run).values())
    assert (counts["passed"], counts["skipped"], counts["xfailed"], run.incidents) == (4, 1, 1, [])


@pytest.mark.slow
def test_a_dead_xdist_worker_is_a_crash_in_the_log_and_the_xml(run_pytest, read, project):
    expected = VERDICTS | {"tests/test_a.py::test_die": "crashed"}
    run = read(run_pytest("tests -v -n2 --junitxml=xdist.xml", DIE="1"))
    assert (verdicts(run), run.incidents) == (expected, [])
    results, incidents = read_xml(project / "xdist.xml", "s")
    assert ({each.id: each.outcome for each in results}, len(results), incidents) == (expected, len(expected), [])


def test_a_collection_error_fails(run_pytest, read, project):
    for run in (read(run_pytest("-v --junitxml=all.xml")), read_sources([str(project / "all.xml")])):
        assert verdicts(run) == {"test_broken.py": "failed"}
        assert run.results[0].reason == "not collected: ModuleNotFoundError: No module named 'no_such_module'"


def test_a_pytest_run_that_dies_is_incomplete(run_pytest, read):
    run = read(run_pytest("tests -v", DIE="1"))
    assert verdicts(run)["tests/test_a.py::test_die"] == "crashed"
    assert run.incidents[0].reason.endswith("before its summary; 1 of its 13 tests was never reached")
    run = read(run_pytest("tests -v -k slow -o timeout_method=thread"))
    assert (verdicts(run), outcome_of(run)) == ({"tests/test_a.py::test_slow": "timeout"}, "tests_incomplete")
    assert "11 of its 13 tests were never reached" in read(run_pytest("tests -v -x")).incidents[0].reason


@pytest.mark.parametrize("flags", ["-q", "-v"])
@pytest.mark.parametrize("between", ["", "\npy3: commands[1]> pytest tests\n"])
def test_a_good_pytest_run_does_not_hide_a_dead_one(run_pytest, read, flags, between):
    dead, good = run_pytest(f"tests {flags}", DIE="1"), run_pytest(f"tests {flags} -k last")
    assert outcome_of(read(good + between + good)) == "passed"
    assert outcome_of(read(dead + between + good)) == outcome_of(read(good + between + dead)) == "tests_incomplete"


def test_each_pytest_run_of_a_log_is_a_suite(run_pytest, gtest, read):
    log = gtest() + run_pytest("tests -v -rN") + run_pytest("tests -q -k last")
    assert {suite: len(tests) for suite, tests in read(log).plan.items()} == {"gtest": 10, "pytest": 13, "pytest-2": 1}
    outcomes = [outcome_of(read(log, f"unit={{}}#{number}")) for number in (1, 2, -1, 3)]
    assert outcomes == ["tests_incomplete", "passed", "passed", "setup_failed"]


def test_a_crash_after_the_summary_shows_in_toxs_line(run_pytest, read):
    log = f"py3: commands[0]> pytest\n{run_pytest('tests -v -k last')}py3: exit -11 (0.50 seconds) /src> pytest pid=7\n"
    assert [each.reason for each in read(log).incidents] == [
        "test.log: no test failed, but pytest ended with exit code -11"
    ]


@pytest.mark.skipif(shutil.which("ctest") is None, reason="needs CTest (Debian: apt-get install cmake)")
def test_ctest_xml(tmp_path):
    (tmp_path / "CTestTestfile.cmake").write_text(
        "add_test(ok /bin/true)\nadd_test(bad /bin/false)\nadd_test(gone /no/such)\nadd_test(off /bin/true)\n"
        "add_test(skip /bin/false)\nset_tests_properties(skip PROPERTIES SKIP_RETURN_CODE 1)\n"
        "set_tests_properties(off PROPERTIES DISABLED TRUE)\n"
    )
    output(["ctest", "--output-junit", "c.xml"], tmp_path)
    expected = {"ok": "passed", "bad": "failed", "gone": "not-run", "off": "skipped", "skip": "skipped"}
    assert verdicts(read_sources([str(tmp_path / "c.xml")])) == expected


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "cut short"),
        ('<testsuite><testcase name="a"/>', "cut short"),
        ('<?xml version="1.0" encoding="nonsense"?><testsuite/>', "not XML"),
        ("<coverage/>", "not a test report"),
        ('<!DOCTYPE a [<!ENTITY b "c">]><testsuite name="&b;"/>', "has a DTD"),
        (None, "limit of 256 MiB"),
    ],
)
def test_bad_xml_is_refused(tmp_path, text, said):
    (path := tmp_path / "a.xml").write_text(text or "")
    if text is None:
        os.truncate(path, 257 << 20)
    with pytest.raises(InputError, match=f"a.xml.*{said}"):
        read_xml(path, "s")


def test_a_long_output_is_never_cut_within_a_secret(read):
    for shift in range(0, 14, 3):
        lines = f"{'.' * shift}\n" + "project-zeus\n" * 4000
        [result] = read(f"[ RUN      ] A.b\na.cc:1: Failure\n{lines}{'.' * shift}\n[  FAILED  ] A.b\n").results
        assert "left out" in result.detail
        left = Secrets([re.compile("project-zeus")]).text(f"{result.reason}\n{result.detail}")
        assert not re.search(r"pro|us\b", left)


def test_xml_ids_are_unique_and_its_totals_are_believed(tmp_path):
    (path := tmp_path / "a.xml").write_text("<testsuites/>")
    assert read_xml(path, "s") == ([], [])
    path.write_text('<testsuite errors="1"><testcase name="a" time="nan"/><testcase name="a"/></testsuite>')
    results, incidents = read_xml(path, "s")
    assert ([(each.id, each.duration_s) for each in results], len(incidents)) == ([("a", None), ("a #2", None)], 1)


@pytest.mark.skipif(shutil.which("ctest") is None, reason="needs CTest (Debian: apt-get install cmake)")
@pytest.mark.parametrize(("other", "outcome"), [("true", "passed"), ("false", "tests_incomplete")])
def test_a_good_gtest_program_does_not_hide_what_else_failed(faulty, tmp_path, read, other, outcome):
    (tmp_path / "CTestTestfile.cmake").write_text(f"add_test(good {faulty})\nadd_test(other /bin/{other})\n")
    (tmp_path / "Makefile").write_text(f"test:\n\t{faulty}\n\t{other}\n")
    logs = [output(["ctest", "-V"], tmp_path), (tmp_path / "Testing/Temporary/LastTest.log").read_text()]
    assert [outcome_of(read(log)) for log in (*logs, output(["make"], tmp_path))] == [outcome] * 3


@pytest.mark.parametrize(
    "line",
    [
        "SUMMARY: LeakSanitizer: 64 byte(s) leaked in 1 allocation(s).",
        "make: *** No rule to make target 'missing'.  Stop.",
        "./b: error while loading shared libraries: libb.so: cannot open shared object file",
    ],
)
def test_an_error_after_gtests_summary_is_no_pass(gtest, read, line):
    assert outcome_of(read(f"{gtest()}{line}\n")) == "tests_incomplete"
    assert outcome_of(read(f"{gtest()}a skip's reason: {line}\n")) == "passed"


def test_a_listing_is_no_pass(gtest, tmp_path):
    gtest("--gtest_list_tests", "--gtest_output=xml:a.xml")
    assert {each.outcome for each in read_xml(tmp_path / "a.xml", "s")[0]} == {"not-run"}


BENCH_HEADER = "transA,transB,m,n,k,beta,a_type,b_type,d_type,bias_vector,hipblaslt-Gflops,us"


def bench_log(*ends, columns=",norm_error,atol,rtol", dtype="f32_r"):
    rows = (f"    T,N,{m},8,8,0,{dtype},{dtype},f32_r,1,9.5,1.5{end}" for m, end in enumerate(ends, 1))
    return "".join(f"[0]:{BENCH_HEADER}{columns}\n{row}\n    --Solution index: 7\n" for row in rows)


@pytest.mark.parametrize("form", ["plain", "crlf", "github", "gh"])
def test_a_bench_logs_rows_are_judged(read, form):
    ends = [",2e-07,1e-05,1e-05", ",0.003,0.1,0.1", ",-nan,1e-05,1e-05", ",0,failed,failed", ",2e-0"]
    log = bench_log(*ends) + "Winner: \n" + bench_log(ends[0]) + bench_log("", columns="")
    run = read(AS_SHIPPED[form](log))
    assert [each.outcome for each in run.results] == ["passed", "failed", "failed", "failed", "crashed", "skipped"]
    assert run.results[1].id == "transA=T,transB=N,m=2,n=8,k=8,a_type=f32_r,b_type=f32_r,d_type=f32_r,bias_vector=1"
    assert run.results[1].rerun.endswith("--d_type f32_r --bias_vector --algo_method index --solution_index 7 -v")


@pytest.mark.parametrize(
    ("log", "outcome"),
    [
        (bench_log(",0.003,0.1,0.1", dtype="f16_r"), "passed"),
        (bench_log("", "", columns=""), "setup_failed"),
        (bench_log(",0,1e-06,1e-06") + f"[0]:{BENCH_HEADER}\n", "tests_incomplete"),
        (bench_log(",0,1e-06,1e-06") + "error: NO solution found! at testing_matmul.hpp:1\n", "tests_incomplete"),
        (bench_log(",0,1e-06,1e-06") + "Segmentation fault (core dumped)\n", "tests_incomplete"),
    ],
    ids=["narrow inputs", "only timed", "no row", "no solution", "crash"],
)
def test_a_bench_log_passes_only_if_it_verified_all_that_it_started(read, log, outcome):
    assert outcome_of(read(log)) == outcome


GTEST_RUN = """[==========] Running 1 test from 1 test suite.
[ RUN      ] A.b
{}[       OK ] A.b (0 ms)
[==========] 1 test from 1 test suite ran. (0 ms total)
[  PASSED  ] 1 test.
"""
PYTEST_RUN = "=== test session starts ===\ncollected 1 item\n\n{}t.py::a PASSED [100%]\n\n=== 1 passed in 0.01s ===\n"


@pytest.mark.parametrize("tests", [GTEST_RUN, PYTEST_RUN], ids=["gtest", "pytest"])
def test_passing_tests_do_not_hide_a_wrong_bench_row_in_the_same_log(read, tests):
    wrong, timed = bench_log(",0,failed,failed"), bench_log("", columns="")
    assert outcome_of(read(tests.format("") + wrong)) == "tests_failed"
    assert outcome_of(read(wrong + tests.format(""))) == "tests_failed"
    assert outcome_of(read(tests.format(wrong))) == "passed"  # The test has judged what it printed.
    assert outcome_of(read(tests.format("") + timed)) == "passed"


def test_the_rows_of_tensiles_client_are_judged(read):
    rows = (f'0,0/1,{n}/3,Cijk,"(8,8,1,8)",MT{n},{word},1.5' for n, word in enumerate(["PASSED", "FAILED", "NO_CHECK"]))
    header = "run,problem-progress,solution-progress,operation,problem-sizes,solution,validation,time-us"
    run = read("\n".join([header, *rows, "Index: 3, wrong", "0,0/1,3/3,Cijk"]))
    assert list(verdicts(run).values()) == ["passed", "failed", "skipped", "crashed"]
    assert run.results[1].id == "Cijk (8,8,1,8) MT1"


def test_real_bench_logs_are_judged(real_data):
    run = read_sources([str(real_data / "rocm-libraries-2026/bench_readme_outputs.log")])
    assert [each.outcome for each in run.results] == ["passed", "skipped", "skipped"]

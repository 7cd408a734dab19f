"""hipBLASLt's test YAML."""

import collections
import itertools
import json
import re
import shutil

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import EXAMPLES, by_id

from kernelproof import InputError
from kernelproof.ops import parse_problem
from kernelproof.plan.case import fates_on
from kernelproof.plan.inputs import make_plan
from kernelproof.targets.chips import Chips

CHIPS = Chips()
PLAIN = "matmul:m=16,n=16,k=16,dtype=f32,layout=ttt"


@pytest.fixture
def plan(tmp_path):
    shutil.copy(EXAMPLES / "suite/common.yaml", tmp_path)

    def read(*entries, before=""):
        text = f"include: common.yaml\n{before}\nTests:\n" + "".join(f"- {entry}\n" for entry in entries)
        (tmp_path / "suite.yaml").write_text(text)
        return make_plan([str(tmp_path / "suite.yaml")])

    return read


def effects(cases, name):
    fates = fates_on(CHIPS.target(name), cases)
    return [fates[case.id].code if case.id in fates else "runs" for case in cases]


@pytest.fixture(scope="module")
def real(real_data):
    folder = real_data / "hipblaslt-2024"
    cases = make_plan([str(folder / "gtest/hipblaslt_gtest.yaml")], includes=[folder / "include"]).cases
    return cases, json.loads((folder / "ORACLE.json").read_text())


@pytest.mark.slow
def test_the_real_suite_gives_every_count_of_upstreams_generator(real, real_data):
    cases, oracle = real
    detail = oracle["hipblaslt_gtest.yaml_detail"]
    assert len(cases) == detail["unique"]
    for key, name in (("by_category", "category"), ("by_name", "name"), ("by_gpu_arch_pattern", "gpu_arch")):
        assert collections.Counter(getattr(case.origin, name) for case in cases) == detail[key]
    for device, counts in detail["by_device"].items():
        seen = collections.Counter(effects(cases, device))
        assert {"selected": seen["runs"] + seen["known-bug"], "of_which_known_bug": seen["known-bug"]} == counts
    folder = real_data / "hipblaslt-2024"
    for name, counts in oracle["files"].items():
        part = make_plan([str(folder / "gtest" / name)], includes=[folder / "include"])
        assert collections.Counter(case.origin.category for case in part.cases) == counts["by_category"]
    assert f"{detail['raw'] - detail['unique']} cases repeat" in part.notes[0]


SPMM = """
Arguments: [function: c_char*64, M: c_int64, N: c_int64, K: c_int64, transA: c_char, transB: c_char, alpha: c_float,
  a_type: c_char*8, b_type: c_char*8, c_type: c_char*8, d_type: c_char*8, batch_count: c_int32, orderA: c_char,
  orderB: c_char, orderC: c_char, lda: c_int64, ldb: c_int64,
  sparse_b: c_bool, alpha_vector_scaling: c_bool, activation_type: c_char*16, activation_arg1: c_float,
  activation_arg2: c_float]
Defaults: {function: spmm, M: 8, N: 8, K: 8, transA: N, transB: N, alpha: 1, batch_count: 1, orderA: C, orderB: C,
  orderC: C,  a_type: f16_r, b_type: f16_r, c_type: f16_r, d_type: f16_r, activation_type: none}
"""


@pytest.mark.parametrize(
    ("fields", "keys", "unsupported"),
    [
        ("batch_count: 3, alpha: 2", "alpha=2,sparse=a", ""),
        ("sparse_b: true, alpha: 2, alpha_vector_scaling: true", "sparse=b,alpha_vector=1", ""),
        ("activation_type: clippedrelu, activation_arg2: 3", "sparse=a,act=clamp,clamp=0..3", ""),
        ("activation_type: gelu, activation_arg1: 1", "sparse=a,act=gelu_tanh", ""),
        ("activation_type: clippedrelu, activation_arg1: 1, activation_arg2: 3", "", "clippedrelu"),
        ("activation_type: gelu, activation_arg1: 2", "", "scaled_gelu"),
        ("orderC: R", "", "orderc=r"),
        ("lda: 4", "", "lda=4 is less than 8"),
        ("K: 6", "", "no multiple of 4"),
        ("function: matmul, sparse_b: true", "", "sparse_b"),
    ],
)
def test_a_case_of_hipsparselt_is_a_sparse_matmul(tmp_path, fields, keys, unsupported):
    (tmp_path / "spmm.yaml").write_text(f"{SPMM}Tests:\n- {{{fields}}}\n")
    (case,) = make_plan([str(tmp_path / "spmm.yaml")]).cases
    if unsupported:
        assert unsupported in case.unsupported
    else:
        assert not case.unsupported
        assert case.id.partition("#")[0] == f"matmul:m=8,n=8,k=8,dtype=f16,layout=ttt,{keys}"


@pytest.mark.parametrize(
    ("fields", "keys"),
    [
        ("orderA: R, lda: 64", "layout=ntt,sparse=a,lda=64"),
        ("orderB: R, transB: T, ldb: 64", "layout=ttt,sparse=a,ldb=64"),
        ("lda: 16", "layout=ntt,sparse=a"),
        ("orderB: R, ldb: 16", "layout=ttt,sparse=a"),
    ],
)
def test_hipsparselts_orders_and_leading_dimensions_give_the_layout_that_its_test_calls(tmp_path, fields, keys):
    (tmp_path / "spmm.yaml").write_text(f"{SPMM}Tests:\n- {{M: 32, N: 24, K: 16, {fields}}}\n")
    (case,) = make_plan([str(tmp_path / "spmm.yaml")]).cases
    assert case.id.partition("#")[0] == f"matmul:m=32,n=24,k=16,dtype=f16,{keys}"


def test_most_of_hipsparselts_real_suite_can_be_checked(real_data):
    cases = make_plan([str(real_data / "hipsparselt/spmm_gtest.yaml")]).cases
    checked = [case for case in cases if not case.unsupported]
    assert (len(cases), len(checked)) == (16105, 15922)
    assert all(case.problem.sparse in "ab" for case in checked[::50])


def test_the_id_of_a_real_case_is_its_problem_as_we_spell_it(real):
    problems = {case.id.partition("#")[0] for case in real[0][::7] if not case.unsupported}
    assert len(problems) > 500
    assert {str(parse_problem(problem)) for problem in problems} == problems


@pytest.mark.slow
def test_a_sample_of_the_real_quick_cases_passes(cli, real_data, tmp_path):
    done = cli("run", real_data / "hipblaslt-2024", "-k", "#quick/", "--shard", "1/40", "--device", "cpu", "--out", "r")
    assert done.returncode == 0, done.stdout
    assert "architecture filters and chip marks of these files are ignored" in done.stderr
    assert [line["outcome"] for line in by_id(tmp_path / "r").values()] == ["passed"] * 31


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ("transA: T, M: 3, lda: 0x20", "m=3,n=16,k=16,dtype=f32,layout=ntt,lda=32"),
        ("batch_count: 2, stride_a: 0", "m=16,n=16,k=16,dtype=f32,batch=2,layout=ttt,view_a=broadcast_batch"),
        ("alpha: 0.1, compute_type: c_xf32_r", "m=16,n=16,k=16,dtype=f32,layout=ttt,alpha=0.1,tf32=1"),
        ("beta: .NaN", "m=16,n=16,k=16,dtype=f32,layout=ttt,c=separate"),
        ("c_equal_d: true", "m=16,n=16,k=16,dtype=f32,layout=ttt,c=inplace"),
        ("precision: *f16, compute_type: c_f16_r", "m=16,n=16,k=16,dtype=f16,layout=ttt"),
        ("a_type: 2, b_type: 2, c_type: 2, d_type: 2, compute_type: 0", "m=16,n=16,k=16,dtype=f16,layout=ttt,acc=f16"),
    ],
)
def test_a_case_becomes_its_problem(plan, fields, problem):
    (case,) = plan(f"{{name: t, {fields}}}").cases
    assert (case.id, case.unsupported) == (f"matmul:{problem}#nightly/t", "")


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ("HMM: true", "hmm=1"),
        ("grouped_gemm: 2, M: [3, 4]", "grouped_gemm=2"),
        ("alpha: .NaN", "alpha=nan"),
        ("function: matmul_bad_arg", "matmul_bad_arg is not a GEMM"),
        ("lda: 15", "lda=15 is less than 16"),
        ("M: -1", "no valid GEMM"),
        ("transA: '*'", "no valid GEMM"),
    ],
)
def test_what_we_cannot_run_is_unsupported_by_name(plan, fields, reason):
    (case,) = plan(f"{{name: t, {fields}}}").cases
    assert reason in case.unsupported


def test_a_sibling_librarys_fields_come_from_its_schema(plan, tmp_path):
    common = tmp_path / "common.yaml"
    common.write_text(common.read_text().replace("  - HMM: c_bool\n", "  - HMM: c_bool\n  - incx: c_int64\n"))
    found = plan("{name: t, incx: [0, 2], undeclared: [1, 2]}", "{name: u, rocblas_function: rocblas_gemm, beta: 1}")
    assert [(case.id.removeprefix(PLAIN), case.unsupported) for case in found.cases] == [
        ("#nightly/t", ""),
        (",incx=2#nightly/t", "kernelproof cannot check incx=2"),
        (",beta=1,c=inplace#nightly/u", ""),
    ]
    assert found.notes[-1].endswith("declared fields that have no value count as 0: incx")


def test_a_feature_that_the_defaults_turn_on_is_not_run_without_it(plan, tmp_path):
    common = tmp_path / "common.yaml"
    text = common.read_text().replace("  - HMM: c_bool\n", "  - HMM: c_bool\n  - sparse: c_bool\n")
    common.write_text(text.replace("HMM: false", "HMM: true\n  sparse: true"))
    found = plan("{name: t, HMM: [true, false]}")
    assert [case.unsupported for case in found.cases] == ["kernelproof cannot check hmm=1", ""]
    assert found.notes[-1].endswith("at their default: sparse")


def test_cases_are_the_same_if_their_bytes_are(plan):
    found = plan(
        "{name: t, alpha: [1, 1.0, 1.00000001], batch_count: [1, 0x100000001], lda: 16}",
        "{name: t}",
        "{name: t, algo_method: 1}",
        "{name: t, category: quick}",
        "{name: t, stride_a: 999}",
        "{name: t, M: []}",
    )
    tags = [case.id.partition("#")[2] for case in found.cases]
    assert tags[:1] + tags[-3:] == ["nightly/t", "nightly/t/algo_method=1", "quick/t", "nightly/t~2"]


def plainly(entry):
    """The format's rules, followed one step at a time."""
    grouped = entry.get("grouped_gemm")
    for key in ("transA_transB", "matrix_size", "precision"):
        if isinstance(entry.get(key), list | dict) and not (key == "matrix_size" and grouped):
            rest = {name: value for name, value in entry.items() if name != key}
            rows = entry[key] if isinstance(entry[key], list) else [entry[key]]
            return [case for row in rows for case in plainly(rest | row)]
    for key in sorted(entry):
        value = entry[key]
        if isinstance(value, str) and ".." in value:
            value = list(range(int(value.split("..")[0]), int(value.split("..")[1]) + 1))
        if isinstance(value, list) and not (grouped and key in ("M", "N", "K", "matrix_size")):
            return [case for each in value for case in plainly(entry | {key: each})]
    sizes = [value if isinstance(value := entry.get(key, 16), list) else [value] for key in "MNK"]
    members = list(itertools.product(*sizes))
    if grouped and "matrix_size" in entry:
        members = [(row["M"], row["N"], row["K"]) for row in entry["matrix_size"]]
    return [(tuple(members), grouped or 0, entry.get("beta", 0), entry.get("algo_method", 0))]


def as_expanded(case):
    """Read a case's id back into the form that `plainly` gives."""
    keys = dict(re.findall(r"(\w+)=([\d+]+)", case.id))
    members = zip(*(map(int, keys[size].split("+")) for size in "mnk"), strict=True)
    return (tuple(members), *(int(keys.get(key, 0)) for key in ("grouped_gemm", "beta", "algo_method")))


SIZE = st.integers(1, 3)
SOME = st.one_of(SIZE, st.lists(SIZE, min_size=1, max_size=2))
NESTED = st.one_of(SOME, st.just("1..2"), st.lists(st.one_of(SOME, st.just("2..3")), max_size=2))
ROW = st.fixed_dictionaries({}, optional={"beta": NESTED, "algo_method": NESTED})
ENTRY = st.fixed_dictionaries(
    {"name": st.just("t")},
    optional={
        **dict.fromkeys("MNK", SOME),
        "beta": NESTED,
        "grouped_gemm": st.sampled_from([0, 2, [0, 2]]),
        "matrix_size": st.lists(st.fixed_dictionaries(dict.fromkeys("MNK", SIZE)), min_size=1, max_size=3),
        "transA_transB": st.one_of(ROW, st.lists(ROW, max_size=2)),
        "precision": st.lists(ROW, min_size=1, max_size=2),
    },
)


@settings(max_examples=120, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(entry=ENTRY)
def test_expansion_agrees_with_the_rules_followed_one_step_at_a_time(plan, entry):
    expected = plainly(entry)
    found = plan(yaml.safe_dump(entry, default_flow_style=True, width=10_000).strip(), "{name: last}")
    assert sorted(map(as_expanded, found.cases[:-1])) == sorted(set(expected))


@pytest.mark.parametrize(
    ("fields", "runs_on"),
    [
        ("gpu_arch: '1250'", "gfx1250 gfx1250-strict sm_90"),
        ("gpu_arch: '1250', gpu_arch_exclude: strict", "gfx1250 sm_90"),
        ("gpu_arch: 'xnack-'", "gfx942:xnack- sm_90"),
        ("gpu_arch: gfx942", "sm_90"),
        ("gpu_arch: '942', precision: {gpu_arch: '1100'}", "gfx1100 sm_90"),
    ],
)
def test_architecture_filters_search_the_name(plan, fields, runs_on):
    cases = plan(f"{{name: t, {fields}}}").cases
    names = ("gfx942:xnack-", "gfx1100", "gfx1250", "gfx1250-strict", "sm_90")
    assert [name for name in names if effects(cases, name) == ["runs"]] == runs_on.split()


def test_known_bugs_match_as_upstreams_do(plan):
    bugs = """Known bugs:
- {function: 'mat*'}
- {lda: 1, known_bug_platforms: 'GFX1250: gfx950'}
- {M: 1, known_bug_platforms: gfx942}
- {M: 2, a_type: 0}
- {M: 3, known_bug_platforms: gfx1250v0}"""
    cases = plan("{name: t, M: 1..4, known_bug_platforms: gfx942}", "{name: u, M: 2, category: bug}", before=bugs).cases
    assert [case.origin.category for case in cases] == ["nightly", "known_bug", "nightly", "nightly", "bug"]
    skipped = {
        name: [number for number, effect in enumerate(effects(cases, name), 1) if effect == "known-bug"]
        for name in ("gfx1250", "gfx1250-strict", "gfx942", "cpu")
    }
    assert skipped == {"gfx1250": [1, 2], "gfx1250-strict": [2, 3], "gfx942": [2], "cpu": [2]}


@pytest.mark.parametrize("save", [lambda text: text.replace("\n", "\r\n"), lambda text: "\ufeff" + text.rstrip()])
def test_files_as_they_are_saved(tmp_path, save):
    for name in ("common.yaml", "matmul.yaml"):
        (tmp_path / name).write_bytes(save((EXAMPLES / "suite" / name).read_text()).encode())
    ours, clean = (make_plan([str(folder)]).cases for folder in (tmp_path, EXAMPLES / "suite"))
    assert [(case.id, case.source[-3:]) for case in ours] == [(case.id, case.source[-3:]) for case in clean]


THOUSAND = str(list(range(1, 1001)))
ROWS = {key: "[" + ", ".join(f"{{{key}: {n}}}" for n in range(1, 1001)) + "]" for key in ("M", "N", "K", "beta")}


@pytest.mark.parametrize(
    ("entry", "before", "message"),
    [
        (f"{{M: {THOUSAND}, N: {THOUSAND}, K: {THOUSAND}, beta: {THOUSAND}}}", "", "4: .*1,000,000,000,000 cases"),
        (f"{{matrix_size: {ROWS['M']}, precision: {ROWS['N']}, transA_transB: {ROWS['K']}}}", "", "limit is 1,000,000"),
        ("{M: 1..1000000000000, N: []}", "", "limit is 1,000,000"),
        ("{grouped_gemm: 1..1000000000000}", "", "limit of 1,000,000"),
        (f"{{grouped_gemm: 1, M: {THOUSAND}, N: {THOUSAND}, K: {THOUSAND}}}", "", "its field holds 8"),
        (
            "{M: *a40}",
            "a0: &a0 [1, 1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40)),
            "5,000,000",
        ),
        ("{M: *a40}", "a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(40)), "limit of 32"),
        ("{}", "include: suite.yaml", "suite.yaml:2: this line makes an include cycle"),
        ("{}", "include: absent.yaml", "suite.yaml:2: absent.yaml is not beside this file.*-I"),
        ("{}", "include: common.yaml\n" * 1001, "limit of 1,000"),
        ("{M: 1..5..0}", "", "step of 0"),
        ("{a_type: f61_r}", "", "suite.yaml:4: a_type: f61_r is not a value for it; give one of f32_r"),
        ("{M: {a: 1}}", "", "M: .* is not a value"),
        ("{gpu_arch: 942}", "", "put it in quotes"),
        ("{gpu_arch: '9(42'}", "", "not a regular expression"),
        ("{gpu_arch: '90a|942|950|1250|1'}", "", "longer than its field of 16"),
        ("{matrix_size: [1]}", "", "each row of matrix_size must be a mapping"),
        ("text", "", "a test is a mapping"),
        ("{M: *absent}", "", r"suite.yaml:4: \*absent has no anchor"),
        ("{}", "Arguments: [{M: __import__}]", "suite.yaml:2: unknown type"),
        ("{}", "Arguments:", "no `Arguments`"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_file_is_refused_with_its_line(plan, entry, before, message):
    with pytest.raises(InputError, match=message):
        plan(entry, before=before)


def test_files_of_a_folder_that_only_include_each_other_are_not_lost(tmp_path):
    for name, other in ("ab", "ba"):
        (tmp_path / f"{name}.yaml").write_text(f"include: {other}.yaml\n")
    with pytest.raises(InputError, match=r"a.yaml -> b.yaml -> a.yaml"):
        make_plan([str(tmp_path)])

"""Packed types, swizzled scales, offsets and demands in the files of hipBLASLt and rocBLAS."""

import pytest
from support import EXAMPLES, by_id

from kernelproof import InputError, check
from kernelproof.backends import load_backend
from kernelproof.plan.inputs import make_plan

BENCH = "hipblaslt-bench -m 8 -n 6 -k 64 --transA T --c_type f32_r --d_type f32_r"
FIELDS = """\
  - scaleA: scaling
  - scaleB: scaling
  - batch_offset_a: c_int64
  - batch_offset_d: c_int64
  - requested_solution_num: c_int32
  - fast_check_repeat: c_int32
  - placement: c_char*16
  - placement_offset: c_size_t
  - repeatability_check: c_bool
  - graph_test: c_bool
  - outofplace: c_bool
  - pointer_mode_host: c_bool
"""
PLAIN = "matmul:m=16,n=16,k=16,dtype=f32,layout=ttt"
COUNTING = """
from kernelproof.ops.variant import Variant

def right(a, b):
    with open("calls", "a") as file:
        file.write("x")
    return a @ b

def wrong(a, b):
    return -(a @ b)

matmul = Variant(right, discover=lambda most: ("right", [Variant(wrong, "wrong")] if most else []))
"""


@pytest.fixture
def line(tmp_path):
    def read(flags):
        (tmp_path / "bench.log").write_text(f"{BENCH} {flags}\n")
        (case,) = make_plan([str(tmp_path / "bench.log")]).cases
        return case

    return read


@pytest.fixture
def entry(tmp_path):
    common = (EXAMPLES / "suite/common.yaml").read_text()
    common = common.replace("  - HMM: c_bool\n", "  - HMM: c_bool\n" + FIELDS)
    common = common.replace("  - {half", "  - scaling: {attr: {none: 0, Scalar: 1, Vector: 2}}\n  - {half")
    common = common.replace("f8_r: 28", "f8_r: 28, f4_r: 33")
    common += "  requested_solution_num: 1\n  fast_check_repeat: 1\n  pointer_mode_host: true\n"

    def read(fields):
        (tmp_path / "suite.yaml").write_text(f"{common}Tests:\n- {{name: t, {fields}}}\n")
        (case,) = make_plan([str(tmp_path / "suite.yaml")]).cases
        return case

    return read


@pytest.mark.parametrize(
    ("flags", "keys"),
    [
        ("-r f4_r --scaleA 3 --scaleB 3 --lda 80", "dtype=f4e2m1,out=f32,layout=ntt,scale=mx,pack=1,lda=40"),
        (
            "--a_type f8_r --b_type bf6_r --lda 80 --ldb 80 --batch_count 2 --stride_b 800",
            "dtype=f8e4m3,dtype_b=f6e3m2,batch=2,out=f32,layout=ntt,pack=1,lda=80,ldb=60,stride_b=600",
        ),
        ("-r f6_r --scaleA 1001 --scaleB 1001", "dtype=f6e2m3,out=f32,layout=ntt,scale=mx,swizzle=32x8,pack=1"),
        ("-r f4_r --bias_vector", "dtype=f4e2m1,out=f32,layout=ntt,pack=1,bias=bf16,bias_axis=m"),
        (
            "--a_type f8_r --b_type f4_r --bias_vector",
            "dtype=f8e4m3,dtype_b=f4e2m1,out=f32,layout=ntt,pack=1,bias=f32,bias_axis=m",
        ),
    ],
)
def test_a_packed_matrix_is_counted_in_bytes(line, flags, keys):
    case = line(flags)
    assert (case.id, case.unsupported) == (f"matmul:m=8,n=6,k=64,{keys}", "")
    assert check(load_backend("numpy").variant_for(case.problem, False), case.id)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("-r f4_r --transB T", "packs f4e2m1 only along K"),
        ("-r f6_r --lda 66", "with lda=66, the lines of f6e2m3 values do not fill whole bytes"),
        ("-r f4_r -k 63", "with k=63"),
        ("-r f8_r --scaleA 1001 --scaleB 3", "scalea=1001"),
        ("-r f4_r --scaleA 4 --scaleB 4", "scalea=4, scaleb=4"),
        ("-r f8_r --scaleA 1001 --scaleB 1001 --batch_count 2", "pads a batch's swizzled scales in another way"),
    ],
)
def test_memory_that_no_problem_states_is_unsupported(line, flags, reason):
    assert reason in line(flags).unsupported


@pytest.mark.parametrize(
    ("flags", "tag"),
    [
        ("--algo_method all", "solutions=all"),
        ("--requested_solution -1", "solutions=all"),
        ("--requested_solution 5", "solutions=5"),
        ("--requested_solution 1", ""),
        ("--requested_solution 5 --algo_method index --solution_index 7", "solution=hipblaslt:7"),
    ],
)
def test_a_bench_line_says_how_many_solutions_run(line, flags, tag):
    assert line(flags).id.partition("#")[2] == tag


@pytest.mark.parametrize(
    ("fields", "rest"),
    [
        ("scaleA: 1, scaleB: Vector", ",scale=tensor,scale_b=row#nightly/t"),
        ("batch_offset_a: 64, batch_offset_d: 3", ",offset_a=64,offset_d=3#nightly/t"),
        ("requested_solution_num: -1", "#nightly/t/requested_solution_num=-1,solutions=all"),
        ("fast_check_repeat: 8", "#nightly/t/fast_check_repeat=8,repeat=8"),
        ("placement: b", "#nightly/t/placement=b,require=address-carry"),
        ("function: gemm, pointer_mode_host: false", "#nightly/t/pointer_mode_host=0"),
        ("function: gemm, beta: .NaN", ",c=inplace#nightly/t"),
        ("function: gemm_ex, beta: 1", ",beta=1,c=inplace#nightly/t"),
        ("function: gemm_ex, beta: 1, outofplace: true", ",beta=1#nightly/t"),
        (
            "function: gemm, graph_test: true, repeatability_check: true",
            "#nightly/t/repeatability_check=1,graph_test=1,require=graph+deterministic",
        ),
    ],
)
def test_an_entry_becomes_that_very_case(entry, fields, rest):
    case = entry(fields)
    assert (case.id, case.unsupported) == (PLAIN + rest, "")


def test_a_packed_entry_has_its_offset_in_bytes(entry):
    case = entry("a_type: f4_r, b_type: f4_r, transA: T, lda: 32, batch_offset_a: 64")
    assert case.id == "matmul:m=16,n=16,k=16,dtype=f4e2m1,out=f32,layout=ntt,pack=1,lda=16,offset_a=32#nightly/t"


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ("placement: workspace", "placement=workspace"),
        ("placement: a, placement_offset: 4096", "placement_offset=4096"),
        ("batch_offset_a: -8", "batch_offset_a=-8"),
        ("c_equal_d: true, batch_offset_d: 8", "batch_offset_d=8"),
    ],
)
def test_an_entry_that_we_cannot_follow_says_why(entry, fields, reason):
    assert entry(fields).unsupported == f"kernelproof cannot check {reason}"


@pytest.mark.parametrize("tag", ["repeat=0", "solutions=some", "require=speed"])
def test_a_bad_demand_is_refused(tag):
    with pytest.raises(InputError, match=tag):
        make_plan([f"{PLAIN}#{tag}"])


def test_a_run_does_what_each_case_demands(cli, tmp_path):
    (tmp_path / "kernels.py").write_text(COUNTING)
    ids = [f"{PLAIN}#{tag}" for tag in ("repeat=50", "solutions=all", "require=graph")]
    cli("run", *ids, "--backend", "kernels.py:matmul", "--arrays", "numpy", "--triage", "0", "--out", "r")
    results = by_id(tmp_path / "r")
    assert [results[each]["outcome"] for each in ids] == ["passed", "failed", "unsupported"]
    assert len((tmp_path / "calls").read_text()) > 50

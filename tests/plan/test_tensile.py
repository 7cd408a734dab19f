"""TensileLite's configs."""

import dataclasses

import pytest
from support import by_id

from kernelproof import InputError
from kernelproof.plan.case import fates_on
from kernelproof.plan.inputs import make_plan
from kernelproof.targets.chips import Chips

CHIPS = Chips()
MX = "DestDataType: s, ComputeDataType: s, TransposeA: True, MXBlockA: 32, MXBlockB: 32"
CONFIG = """\
TestParameters:
  marks: [{marks}]
GlobalParameters: {{DataInitTypeAlpha: 1, DataInitTypeBeta: 0, {settings}}}
BenchmarkProblems:
- - {{OperationType: GEMM, DataType: s, TransposeB: False, Batched: True, {problem}}}
  - ForkParameters:
    - MatrixInstruction: [{instruction}]
    BenchmarkFinalParameters:
    - ProblemSizes:
      - {size}
    {final}
"""


def config(path, **parts):
    path.parent.mkdir(parents=True, exist_ok=True)
    usual = dict.fromkeys(("marks", "settings", "problem", "final", "instruction"), "") | {
        "size": "Exact: [4, 5, 1, 6]"
    }
    path.write_text(CONFIG.format(**usual | parts))
    return path


@pytest.fixture
def cases(tmp_path):
    return lambda name="c.yaml", **parts: make_plan([str(config(tmp_path / name, **parts))]).cases


@pytest.mark.parametrize(
    ("parts", "keys"),
    [
        ({"size": "Exact: [4, 5, 2, 6]"}, "dtype=f32,batch=2,layout=ttt"),
        (
            {"problem": "UseBias: 1, Activation: True, ActivationType: relu"},
            "dtype=f32,layout=ttt,bias=f32,bias_axis=m,act=relu",
        ),
        ({"problem": "UseBias: 2, UseScaleAB: Vector"}, "dtype=f32,layout=ttt,scale=row,bias=f32"),
        ({"size": "Exact: [4, 5, 6]", "problem": "Batched: 0, TransposeA: 1"}, "dtype=f32,layout=ntt"),
        (
            {"size": "Exact: [4, 5, 1, 6, 10, 11, 1, 13]", "settings": "DataInitTypeBeta: 2"},
            "dtype=f32,layout=ttt,beta=2,ldb=13,ldc=11,ldd=10",
        ),
        (
            {"size": "Exact: {sizes: [4, 5, 2, 6], stridesA: [-1, 8, 99]}"},
            "dtype=f32,batch=2,layout=ttt,lda=8,stride_a=99",
        ),
        ({"problem": "DataType: H"}, "dtype=f16,layout=ttt,acc=f16"),
        ({"problem": "DataType: h, HighPrecisionAccumulate: True, DestDataType: s"}, "dtype=f16,out=f32,layout=ttt"),
        ({"problem": "DataType: I8, DestDataType: I8, ComputeDataType: s"}, "dtype=i8,out=i8,layout=ttt"),
        ({"problem": "F32XdlMathOp: x, UseBias: 0"}, "dtype=f32,layout=ttt,tf32=1"),
        ({"settings": "CEqualD: True, DataInitTypeBeta: 1"}, "dtype=f32,layout=ttt,beta=1,c=inplace"),
        ({"settings": "BufferOffsetA: 3, BufferOffsetC: 5"}, "dtype=f32,layout=ttt,offset_a=3"),
        (
            {"problem": f"{MX}, DataType: F8, MacDataTypeB: F4, DataTypeMXSA: E8"},
            "dtype=f8e4m3,dtype_b=f4e2m1,out=f32,layout=ntt,scale=mx,pack=1",
        ),
        (
            {"problem": f"{MX}, DataType: F8", "settings": "MXScaleFormat: 1"},
            "dtype=f8e4m3,out=f32,layout=ntt,scale=mx,swizzle=32x8",
        ),
        (
            {"problem": f"{MX}, DataType: F4, MXBlockA: 16, MXBlockB: 16, DataTypeMXSA: F8, DataTypeMXSB: F8"},
            "dtype=f4e2m1,out=f32,layout=ntt,scale=nvfp4,pack=1",
        ),
        ({"problem": "UseBeta: False", "settings": "DataInitTypeBeta: 1"}, "dtype=f32,layout=ttt"),
    ],
)
def test_a_size_becomes_its_problem(cases, parts, keys):
    assert [(case.id, case.unsupported) for case in cases(**parts)] == [(f"matmul:m=4,n=5,k=6,{keys}#c.yaml", "")]


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        ("[[2, 6], [1], [1], [3]]", [(2, 1, 3), (4, 1, 3), (6, 1, 3)]),
        ("[[1, 3, 8], 0, [1]]", [(1, 1, 1), (4, 4, 4), (7, 7, 7)]),
        ("[[1], [2], [1], [1, 1, 2, 10]]", [(1, 2, 1), (1, 2, 2), (1, 2, 5), (1, 2, 10)]),
    ],
)
def test_ranges(cases, text, sizes):
    assert [(case.problem.m, case.problem.n, case.problem.k) for case in cases(size=f"Range: {text}")] == sizes


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        ({"problem": "Sparse: 1"}, "sparse=1"),
        ({"problem": "BrandNew: True"}, "brandnew=1"),
        ({"problem": "StridedBatched: False"}, "stridedbatched=0"),
        ({"problem": "Activation: True, ActivationType: tanh"}, "activation_type=tanh"),
        ({"problem": "OperationType: TensorContraction"}, "is not a GEMM"),
        ({"problem": "DataType: z"}, "f64_c"),
        ({"settings": "DataInitTypeAlpha: 4"}, "alpha=nan"),
        ({"problem": "DataType: F8, DestDataType: s, ComputeDataType: s, MXBlockA: 16"}, "scalea=16/e8"),
        ({"problem": "DataType: F4, DestDataType: s, ComputeDataType: s"}, "packs f4e2m1 only along K"),
    ],
)
def test_what_we_cannot_run_is_unsupported_by_name(cases, parts, reason):
    (case,) = cases(**parts)
    assert reason in case.unsupported


def test_each_activation_is_a_case(cases):
    found = cases(problem="Activation: True", final="- ActivationArgs: [[Enum: none], [Enum: Tanh]]")
    assert [case.unsupported for case in found] == ["", "kernelproof cannot check activation_type=tanh"]


@pytest.mark.parametrize(
    ("parts", "fates"),
    [
        ({"marks": "skip-gfx1250"}, ["absent", None, None, None]),
        ({"marks": "xfail-gfx1250v0"}, [None, "may-fail", "may-fail", None]),
        ({"marks": "gfx1250, skip-gfx125X, ffm_fail"}, [None, None, "may-fail", None]),
        ({"name": "Tests/skip-gfx1250-strict/c.yaml"}, [None, "absent", "absent", None]),
        ({"name": "Tests/disabled/c.yaml"}, ["skip"] * 4),
        ({"name": "wip/Tests/c.yaml"}, [None] * 4),
        ({"name": "c_wip.yaml"}, ["may-fail"] * 4),
    ],
)
def test_marks_fire_on_the_exact_name(cases, parts, fates):
    found, strict = cases(**parts), CHIPS.target("gfx1250-strict")
    targets = (CHIPS.target("gfx1250"), strict, dataclasses.replace(strict, simulator=True), CHIPS.target("cpu"))
    assert [(fate := fates_on(target, found).get(found[0].id)) and fate.effect for target in targets] == fates


@pytest.mark.parametrize(
    ("size", "message"),
    [
        ("Range: [[1, 1, 1000], [1, 1, 1000], [1, 1, 1000], [1, 1, 1000]]", "1,000,000,000,000 cases or more"),
        ("Range: [[1, 1, 1000000000000], [1], [1], [1]]", "the limit is 1,000,000"),
        ("Range: [[1, 0, 9]]", "would never end"),
        ("Range: [2, [1], [1], [1]]", "or an earlier index"),
        ("Exact: [1, 2, 3]", r"Exact takes \[m, n, batch_count, k\]"),
        ("Exact: [1, 2, 3, -4]", "negative"),
        ("Exacts: [1, 2, 3, 4]", "did you mean 'Exact'"),
    ],
)
def test_a_bad_size_is_refused_with_its_line(cases, size, message):
    with pytest.raises(InputError, match=f"c.yaml:10: .*{message}"):
        cases(size=size)


def test_a_folder_is_searched_as_upstream_does(tmp_path):
    for name in ("a.yaml", "deep/a.yaml", "build_client.yaml", "logic_yaml/a.yaml", "test_data/a.yaml"):
        config(tmp_path / name)
    (tmp_path / "logic.yaml").write_text("- gfx942\n")
    plan = make_plan([str(tmp_path)])
    assert [case.id.partition("#")[2] for case in plan.cases] == ["a.yaml", "deep/a.yaml"]
    assert "skipped 4 YAML files" in plan.notes[0]


def test_every_real_config_loads(real_data):
    folder = real_data / "tensilelite-2024"
    names = {case.origin.name for case in make_plan([str(folder)]).cases}
    assert names == {path.relative_to(folder).as_posix() for path in folder.rglob("*.yaml")}
    assert len(names) == 31


def test_a_sample_of_the_real_gemms_passes(cli, real_data, tmp_path):
    gemm = real_data / "tensilelite-2024/common/gemm"
    files = [gemm / "xfp32.yaml", gemm / "i8_gsu.yaml", real_data / "rocm-libraries-2026/sk_queue_selfclean.yaml"]
    done = cli("run", *files, "--device", "cpu", "--allow", "unsupported", "--out", "r")
    assert done.returncode == 0, done.stdout
    passed = {name.partition("#")[2] for name, line in by_id(tmp_path / "r").items() if line["outcome"] == "passed"}
    assert passed == {file.name for file in files}

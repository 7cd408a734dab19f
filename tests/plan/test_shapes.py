"""Users' own shapes: BOO and MIOpenDriver commands, and PyTorch's profiler traces."""

import collections

import pytest

from kernelproof import InputError
from kernelproof.plan.inputs import make_plan

CONV = "-n 2 -c 8 -k 4 -H 9 -W 7 -y 3 -x 1 -p 1 -q 0 -u 2 -v 2"
SIZES = "conv:n=2,c=8,k=4,size=9x7,filter=3x1,dtype=bf16,stride=2,padding=1x0"


@pytest.fixture
def cases(tmp_path):
    def read(text):
        (tmp_path / "commands.txt").write_bytes(text.encode())
        return make_plan([str(tmp_path / "commands.txt")]).cases

    return read


@pytest.mark.parametrize(
    ("line", "ids"),
    [
        (f"convbfp16 {CONV}", [SIZES]),
        (
            f"convbfp16 {CONV} -F 4 --in_layout NHWC --fil_layout NHWC --out_layout NHWC",
            [f"{SIZES},backward=w,layout=nhwc"],
        ),
        (f"./bin/MIOpenDriver convbfp16 {CONV} -t 1", [SIZES, f"{SIZES},backward=x", f"{SIZES},backward=w"]),
        (f"MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver convbfp16 {CONV} -F 2", [f"{SIZES},backward=x"]),
        (
            "conv -n 1 -c 2 -k 2 -_ 3 -! 4 -H 5 -W 6 -@ 1 -y 1 -x 1 -# 2",
            ["conv:n=1,c=2,k=2,size=4x5x6,filter=1,dtype=f32,stride=2x1x1"],
        ),
        ("gemmfp16 -m 3 -k 5 -n 7", ["matmul:m=5,n=7,k=3,dtype=f16"]),
        ("MIOpenDriver gemmfp16 -m 3 -k 5 -n 7", ["matmul:m=3,n=7,k=5,dtype=f16"]),
        ("layernorm -X 2x3x4x5 -m 1 -F 2", ["layer_norm:rows=24,cols=5,dtype=f32,backward=x"]),
        (
            """aten::mm "[[3, 5], [5, 7]]" "['c10::Half', 'c10::Half']" "[[8, 1], [1, 5]]" "['', '']" """,
            ["matmul:m=3,n=7,k=5,dtype=f16,layout=nt,lda=8"],
        ),
    ],
)
def test_a_command_becomes_its_problems(cases, line, ids):
    assert [(case.id, case.unsupported) for case in cases(line)] == [(each, "") for each in ids]


def test_no_command_of_a_mixed_file_or_line_is_lost(cases):
    driver = f"MIOpenDriver convbfp16 {CONV}"
    found = cases(f"hipblaslt-bench -m 4 -n 5 -k 6\n{driver} -F 1 && {driver} -F 2; {driver} -F 4 > log")
    assert [case.id for case in found[1:]] == [SIZES, f"{SIZES},backward=x", f"{SIZES},backward=w"]
    with pytest.raises(InputError, match=":2: this looks like a case"):
        cases(f"{driver}\n$DRIVER conv {CONV}")


def test_a_case_keeps_its_line_however_the_file_was_saved(cases):
    found = cases(f"\ufeff# Shapes\r\n\r\nconvbfp16 {CONV}\r\nCONVBFP16 {CONV} -F 2\r\n")
    assert [(case.id, case.source[-2:]) for case in found] == [(SIZES, ":3"), (f"{SIZES},backward=x", ":4")]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (f"conv {CONV} --pad_mode same", "pad_mode=same"),
        (f"conv {CONV} --brand_new 3", "brand_new=3"),
        ("MIOpenDriver pool -n 3", "pool"),
    ],
)
def test_what_we_cannot_check_is_unsupported_by_name(cases, line, reason):
    assert reason in cases(line)[0].unsupported


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("conv -n $N", r"\$N needs a shell"),
        ("conv -n", "-n needs a value"),
        ('aten::mm "[[" "" "" ""', "four quoted lists"),
    ],
)
def test_a_broken_command_is_named(cases, line, message):
    with pytest.raises(InputError, match=f"commands.txt:2: .*{message}"):
        cases(f"conv {CONV}\n{line}")


def test_every_real_command_parses_or_is_unsupported_by_name(real_data):
    files = [*(real_data / "iree-turbine").glob("*.txt"), *(real_data / "miopen").glob("*_BS*.txt")]
    plans = [make_plan([str(file)]) for file in files]
    lines = sum(bool(line.strip()) and line[0] != "#" for file in files for line in file.read_text().splitlines())
    assert sum(len(plan.cases) + plan.repeats for plan in plans) >= lines > 600
    reasons = collections.Counter(case.unsupported for plan in plans for case in plan.cases if case.unsupported)
    assert reasons == {f"kernelproof cannot check aten::{name}": 1 for name in ("argmax", "argmin")}


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_recorded_model_gives_each_of_its_kernels_once(tmp_path, cli):
    import torch
    from torch import nn

    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, stride=2), nn.GroupNorm(2, 8), nn.Flatten(2), nn.LayerNorm(16), nn.Linear(16, 24)
    )
    with torch.profiler.profile(record_shapes=True, activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for _ in range(2):
            x = model(torch.randn(5, 3, 9, 9))[:, None]
            nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True).sum().backward()
    profile.export_chrome_trace(str(trace := tmp_path / "trace.json"))
    found = make_plan([str(trace)]).cases
    assert {case.id for case in found} >= {
        "conv:n=5,c=3,k=8,size=9x9,filter=3,dtype=f32,stride=2,bias=1",
        "conv:n=5,c=3,k=8,size=9x9,filter=3,dtype=f32,stride=2,bias=1,backward=bias+w",
        "group_norm:n=5,c=8,size=4x4,groups=2,dtype=f32",
        "layer_norm:rows=40,cols=16,dtype=f32,backward=1",
        "matmul:m=40,n=24,k=16,dtype=f32,layout=nt,bias=f32",
        "attention:batch=5,len=8,dim=24,dtype=f32,causal=1",
    }
    assert len(found) == 11
    lines = trace.read_text().splitlines()
    assert "aten::convolution" in "".join(lines[(line := int(found[0].source.rpartition(":")[2])) - 1 : line + 4])
    assert "11 passed" in cli("run", trace, "--backend", "numpy").stdout

"""A line that looks like a case becomes that very case, or an error with its place."""

import json
import re

import pytest
from logged_calls import BENCH, CONV, GEMM, ROCBLAS_SUITE, hipblaslt_trace

from kernelproof import InputError
from kernelproof.plan.inputs import make_plan

LOGGED = "MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver"
HEADER = "transA,transB,m,n,k,beta,a_type,b_type,c_type,d_type,compute_type,bias_vector,hipblaslt-Gflops,us"
ROW = "N,N,40,50,60,0,f16_r,f16_r,f16_r,f16_r,f32_r,0,7.5,2.5"
TUNED = "matmul:m=24,n=8,k=16"
TRACED = f"{TUNED},dtype=f16,layout=ntt"


@pytest.mark.parametrize(
    "text",
    [
        f"{BENCH}\n  --transA T --alpha 2",
        f"{BENCH}\n96",
        f"{BENCH}\n96 2>&1 | tee log",
        f"{BENCH} --scaleA\n2",
        f"{BENCH} --tra\nnsA T",
        f"{BENCH}\n--transA T && {BENCH}",
        "rocblas-bench\n-f gemm -r h",
        f"MIOpenDriver {CONV} -F 1\n -p 1 -q 1",
        f"MIOpenDriver\n{CONV}",
        f"{CONV}\n-u 2",
        "matmul:m=1,n=2,k=3\n0",
        "GemmTunableOp_Half_TN,tn_24_8_1\n6_ld_16_16_24",
    ],
)
def test_the_rest_of_a_wrapped_line_is_an_error(read, text):
    with pytest.raises(InputError, match="given:3: this looks like the rest of line 2, which was wrapped"):
        read(f"{BENCH}\n{text}\n")


@pytest.mark.parametrize(
    "line",
    [
        "rocblas-bench -f gemm_ex -m 640 -n 32 -k 16 --iters 10 --initialization hpl -r bf16_r --alpha -1.5 --beta 10",
        f"{BENCH} --scaleA 2 --bias_vector --solution_index 1234 --activation_type gelu --rotating 0 --use_e",
        f"{LOGGED} {CONV} -m trans -g 2 -F 1 -t 1 -M 0",
    ],
)
def test_no_place_to_wrap_a_command_gives_another_problem(read, line):
    clean = read(f"{BENCH}\n{line}")
    outcomes = set()
    for cut in range(1, len(line)):
        try:
            assert read(f"{BENCH}\n{line[:cut]}\n{line[cut:]}") == clean, cut
            outcomes.add("the same")
        except InputError as error:
            outcomes.add(re.search(r"given:(\d):", str(error))[1])
    assert "3" in outcomes
    assert outcomes <= {"the same", "2", "3"}


@pytest.mark.parametrize(
    "line",
    [
        "$BENCH -f gemm -r s --sizem 65",
        "$RUN -f gemm -m 66 -k 8",
        '"${TOOL}" $SIZES',
        "./rocblas-bench $COMMON -m 67 -k 8 -n 4",
        'hipblaslt-bench "$@"',
        f"{BENCH} --verify $MORE",
        f"{BENCH} -r $TYPE",
        f"{BENCH} `cat options`",
        f"{BENCH} && $TOOL -m 3",
        "MIOpenDriver $KIND -n 2",
        f"MIOpenDriver {CONV} -m $MODE",
    ],
)
def test_a_shell_variable_is_an_error_at_its_line(read, line):
    with pytest.raises(InputError, match=r"given:3: .*\$.*write (it out|out its value)"):
        read(f"TOOL=/opt/bin/hipblaslt-bench\n{BENCH}\n{line}\n")


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("./gemm-bench -k 8 -m 66", "start it with the program's name"),
        ('run(["hipblaslt-bench", "-m", "4", "-n", "5"])', "start it with the program's name"),
        ("./driver convfp16 -n 2 -c 8", "start it with the program's name"),
        ("GEMM", "has no options"),
        ("1. matmul:m=1,n=2,k=3", "nor a problem on a line of its own"),
        ("- function: matmul", "looks like a profile line"),
        ("- { function: matmul, matrix_size: *sizes }", "has no M"),
        ("- { function: matmul, M: 1, N: 2, K: 3 } - { function: matmul, M: 4, N: 5, K: 6 }", "more than one mapping"),
        (ROW, "fits no header"),
        ("rocblas_sgemm,N,N,40,50,60,1,0x10,40", "ROCBLAS_LAYER=2"),
        (HEADER.partition(",hip")[0], "has no hipblaslt-Gflops"),
        (HEADER.partition("transB,")[2], "has no transa, transb"),
        (f"m,{HEADER}", "has m twice"),
        (f"{HEADER}\n{ROW.replace(',0,7.5', ',,7.5')}", "no value for bias_vector"),
        (f"{BENCH} --activation_type", "activation_type needs a value"),
        (f"{BENCH} --solution_index best", "expected a whole number"),
        ("conv -n 2 -c 8 -H 9 -w 7", "wrong letter case; --in_w is -W"),
        ("conv -n 2 -C 8", "wrong letter case; --in_channels is -c"),
        ("conv -n 2 -Y 5 -X 5", "check their letter case"),
        ("GemmTunableOp_Half_TN", "expected an operation and its arguments"),
        ("GemmTunableOp_Half_NN,tn_24_8_16", "make them agree"),
        ("GemmTunableOp_Half_TN,tn_24_8_16_ld_16_16_2", "ldc=2 is less"),
        (hipblaslt_trace().partition(" alpha")[0], "has no alpha"),
    ],
)
def test_a_line_that_cannot_be_its_case_is_an_error(read, lines, message):
    with pytest.raises(InputError, match=f"given:{2 + len(lines.splitlines())}: .*{re.escape(message)}"):
        read(f"{BENCH}\nsome other program speaks\n{lines}\n")


@pytest.mark.parametrize("row", [f"b, c,{ROW}", "b,N,T,40", f"b;{ROW.replace(',', ';')}", f"b,{ROW[4:]}"])
def test_a_ragged_row_is_an_error_whatever_its_first_cell(read, row):
    with pytest.raises(InputError, match=r"given:3: this row has \d+ values and its header 15"):
        read(f'Note,{HEADER}\n"a, b",{ROW}\n{row}\n')


@pytest.mark.parametrize(
    "prefix",
    [
        "2026-03-04T05:06:07.1234567Z ",
        "test\tRun the bench\t2026-03-04T05:06:07.1234567Z ",
        "2026-03-04 05:06:07,123 [INFO] ",
        "[rank3]: ",
        "[1,0]<stdout>:",
        " 3: ",
        "#12 4.567 ",
        "bench-1  | ",
        "(Worker pid=77) \x1b[36m",
    ],
)
def test_a_prefix_on_each_line_changes_nothing(read, prefix):
    lines = [
        f"[0]:{HEADER}",
        f"    {ROW}",
        "hipblaslt-bench -m 1 \\",
        "  -n 2 -k 3",
        "- { function: matmul, M: 4, N: 5, K: 6 }",
        f"# {BENCH} -r s",
        CONV,
        "matmul:m=7,n=8,k=9",
    ]
    clean = read("\n".join(lines))
    assert len(clean) == 5
    assert read("\n".join(prefix + line for line in lines)) == clean


@pytest.mark.parametrize("separator", [";", "\t", ", "])
def test_a_table_that_a_spreadsheet_saved_gives_the_same_case(read, separator):
    table = f"{HEADER.replace('bias_vector', 'Bias Vector')}\n{ROW.replace(',0,7.5', ',TRUE,7.5')}"
    assert read(table.replace(",", separator)) == [f"{GEMM},bias=f16,bias_axis=m"]


def test_a_link_to_another_folder_is_not_passed_over_in_silence(tmp_path):
    for name in ("suites", "elsewhere"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "cases.yaml").write_text(f"cases: ['{GEMM}']")
    (tmp_path / "suites/more").symlink_to(tmp_path / "elsewhere")
    (note,) = make_plan([str(tmp_path / "suites")]).notes
    assert "more, a link to another folder" in note


def test_the_other_lines_of_a_script_or_a_log_are_passed_over(read):
    others = [
        *("make -j 8", "rm -f out.log", "done", "mpirun -n 4 python -m train --alpha 3", "cp hipblaslt-bench $DEST"),
        *("    --Solution index: 7", "-- Configuring done", "-" * 40, "loss: 0.25", "M=4096, N=4096, K=4096"),
        *("Convolutions", "+ COMMON='-f gemm -r s'", "[2026-03-04 05:06:07][Api][rocblaslt_matmul] A=0x10 Adesc=0x99"),
    ]
    assert read("".join(f"[root@node build]# {BENCH}\n{line}\n" for line in others)) == [GEMM]


@pytest.mark.parametrize(
    ("text", "case"),
    [
        ("hipblaslt-bench -m 40 2>/dev/null -n 50 < /dev/null -k 60", GEMM),
        ("hipblaslt-bench -m 40 --iters $(nproc) -n 50 -k 60", GEMM),
        (f"true # first \\\n{BENCH}", GEMM),
        ('hipblaslt-bench "-m" "40" -n 50 -k 60', GEMM),
        ("- { M: 40, N: 50, K: 60, function: matmul, bias_vector: no }", GEMM),
        ("- { function: matmul, M: 40, N: 50, K: 60, activation: RELU }", f"{GEMM},act=relu"),
        (
            "- { function: matmul, M: 40, N: 50, K: 60, sparse: 1, offset: 0 }",
            f"{GEMM},sparse=1: kernelproof cannot check sparse=1",
        ),
        (
            "transA,transB,M,N,K,a_type,b_type,c_type,d_type,compute_type,batch_count,rocblas-Gflops\n"
            "N,N,40,50,60,f32_r,f32_r,f32_r,f32_r,f32_r,3,1.5",
            "gemm_batched:m=40,n=50,k=60: gemm_batched is not a GEMM with strided batches",
        ),
    ],
)
def test_no_part_of_a_call_is_lost(read, text, case):
    assert read(text) == [case]


@pytest.mark.parametrize(
    ("command", "case"),
    [
        (f"{CONV} -F 1 -t 1 -M 0", "conv:n=2,c=8,k=4,size=9x9,filter=3,dtype=f32,tf32=1"),
        (f"{CONV} -F 1 -t 1 -M 1", "conv:n=2,c=8,k=4,size=9x9,filter=3,dtype=f32"),
        (f"{CONV.replace('conv', 'convfp16')} -F 1 -M 0", "conv:n=2,c=8,k=4,size=9x9,filter=3,dtype=f16"),
        (
            "bnorm -n 2 -c 8 -H 9 -W 9 -m 1 -I 0 --forw 1 -b 0 -r 1 -s 1",
            "batch_norm:n=2,c=8,size=9x9,dtype=f32,running=1",
        ),
        ("bnorm -n 2 -c 8 -H 9 -W 9 -m 1 --forw 2 -b 0 -s 1", "batch_norm:n=2,c=8,size=9x9,dtype=f32,training=0"),
        ("bnorm -n 2 -c 8 -H 9 -W 9 -m 1 --forw 1 -b 1", "batch_norm:n=2,c=8,size=9x9,dtype=f32"),
        ("bnormfp16fp32 -n 2 -c 8 -H 9 -W 9 -m 1 --forw 1", "batch_norm:n=2,c=8,size=9x9,dtype=f16"),
        (
            "bnorm -n 2 -c 8 -H 9 -W 9 -m 1 -I 1 --forw 2 -r 1",
            "batch_norm:n=2,c=8,size=9x9,dtype=f32,training=0,inverse_variance=1: "
            "kernelproof cannot check inverse_variance=1",
        ),
    ],
)
def test_what_miopen_logs_today_becomes_its_case(read, command, case):
    assert read(f"{LOGGED} {command}") == [case]


@pytest.mark.parametrize(
    ("start", "groups", "channels"), [(LOGGED, 2, 8), (LOGGED, 8, 32), ("MIOpenDriver", 8, 32), ("MIOpenDriver", 2, 4)]
)
def test_miopen_logs_a_transposed_convolutions_channels_for_one_group(read, start, groups, channels):
    assert read(f"{start} {CONV} -m trans -g {groups} -F 1") == [
        f"conv:n=2,c=8,k={channels},size=9x9,filter=3,dtype=f32,groups={groups},transposed=1"
    ]


@pytest.mark.parametrize(
    ("row", "keys"),
    [
        ("GemmTunableOp_BFloat16_TN,tn_24_8_16_ld_20_16_24", "dtype=bf16,layout=ntt,lda=20"),
        ("GemmTunableOp_float_NT,nt_24_8_16,Default,0.5", "dtype=f32,layout=tnt"),
        ("GemmTunableOp_tf32_NN,nn_24_8_16_ld_24_16_32,Default,0.5", "dtype=f32,layout=ttt,tf32=1,ldd=32"),
        ('"GemmTunableOp_double_NN";"nn_24_8_16_ld_24_16_24";"Default";"0,5"', "dtype=f64,layout=ttt"),
        ("GemmAndBiasTunableOp_Half_TN,tn_24_8_16_ld_16_16_24", "dtype=f16,layout=ntt,bias=f16,bias_axis=m"),
        ("GemmStridedBatchedTunableOp_Half_NN,nn_24_8_16_B_3_ld_24_16_24", "dtype=f16,batch=3,layout=ttt"),
        (
            "ScaledGemmTunableOp_Float8_e5m2_Float8_e4m3fn_BFloat16_TN,tn_24_8_16_ld_16_16_24_rw_1_bias_Half",
            "dtype=f8e4m3,dtype_b=f8e5m2,out=bf16,layout=ntt,scale=row,bias=f16,bias_axis=m",
        ),
        (
            "ScaledGemmTunableOp_Float8_e4m3fnuz_Float8_e4m3fnuz_float_TN,tn_24_8_16_ld_16_16_24_rw_0_bias_None",
            "dtype=f8e4m3fnuz,out=f32,layout=ntt,scale=tensor",
        ),
        (
            "GemmTunableOp_Half_TN,tn_24_8_16_ld_16_16_24,BLAS_PARAMS: - { function: matmul, alpha: 2.0, beta: 1.0 }",
            "dtype=f16,layout=ntt,alpha=2,beta=1,c=inplace",
        ),
        ("GemmTunableOp_Half_TN,tn_24_8_16,Gemm_Hipblaslt_TN_7,0.5", "dtype=f16,layout=ntt#solution=hipblaslt:7"),
        ("GemmTunableOp_Half_TN,tn_24_8_16,Gemm_Rocblas_-9,0.5", "dtype=f16,layout=ntt#solution=rocblas:-9"),
        (
            "GemmTunableOp_Half_TN,tn_24_8_16_ld_16_16_24_sparse_1",
            "dtype=f16,layout=ntt,unknown=sparse_1: kernelproof cannot check unknown=sparse_1",
        ),
    ],
)
def test_a_tunableop_row_becomes_its_case(read, row, keys):
    assert read(f"Validator,GCN_ARCH_NAME,gfx942:sramecc+:xnack-\n{row}\n") == [f"{TUNED},{keys}"]


@pytest.mark.parametrize(
    ("changes", "case"),
    [
        ({}, f"{TRACED},lda=20"),
        ({"tail": "alpha=0.5 beta=2"}, f"{TRACED},alpha=0.5,beta=2,c=inplace,lda=20"),
        ({"tail": "alpha=1 beta=2", "c": "0x40"}, f"{TRACED},beta=2,lda=20"),
        ({"tail": "alphaVector=0.3 beta=0"}, f"{TRACED},alpha_vector=1,lda=20"),
        ({"epilogue": "EPILOGUE_GELU_BIAS biasType=R_32F"}, f"{TRACED},bias=f32,bias_axis=m,act=gelu_tanh,lda=20"),
        ({"epilogue": "EPILOGUE_DGELU_BGRADA"}, f"{TRACED},bias=f16,dbias=a,lda=20"),
        ({"batch": 3}, f"{TUNED},dtype=f16,batch=3,layout=ntt,lda=20,stride_a=488,stride_b=136,stride_d=200"),
    ],
)
def test_a_hipblaslt_trace_becomes_its_case(read, changes, case):
    (found,) = read(hipblaslt_trace(**changes))
    assert sorted(found.split(",")) == sorted(case.split(","))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"types": "R_8F_E4M3"}, "does not say which scales"),
        ({"scale": "R_64F"}, "garbles alpha and beta"),
        ({"epilogue": "EPILOGUE_CLAMP_EXT"}, "cannot check epilogue=clamp_ext"),
        ({"tail": "alpha=1 beta=0 novelty=3"}, "cannot check novelty=3"),
    ],
)
def test_a_trace_that_does_not_say_enough_is_unsupported(read, changes, reason):
    (found,) = read(hipblaslt_trace(**changes))
    assert reason in found


def test_rocblas_scan_is_a_size_and_no_feature(read):
    found = read(f"{ROCBLAS_SUITE}- {{M: 1}}\n- {{scan: [5..12..7], M: *scanned, K: *scanned}}")
    sizes = ("m=1,n=2,k=3", "m=5,n=2,k=5", "m=12,n=2,k=12")
    assert found == [f"matmul:{each},dtype=f32,layout=ttt#" for each in sizes]


CONFIG = "BenchmarkProblems:\n- - {DataType: h, %s}\n  - BenchmarkFinalParameters: [ProblemSizes: [Exact: [3, 4, 5]]]"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{ROCBLAS_SUITE}- {{m: 1}}", ":7: m has the wrong letter case, and would be ignored; write M"),
        (f"{ROCBLAS_SUITE}- {{M: 1}}\n---\ntests: [{{M: 2}}]", ":9: tests has the wrong letter case"),
        (f"{ROCBLAS_SUITE}- {{M:1}}", ":7: M:1 has no space after its colon, so YAML reads it as one word; write M: 1"),
        (f"{ROCBLAS_SUITE}- {{M:\u00a01}}", ":7: this line has the character no-break space"),
        (f"{ROCBLAS_SUITE}- N: 1\n  M:\u00a01\n  K: 1", ":8: this is not valid YAML: .* no-break space"),
        (CONFIG % "transposeB: False", ":2: transposeB has the wrong letter case"),
        (CONFIG % "TransposeA: N", ":2: TransposeA: N is text; write True or False"),
    ],
)
def test_upstream_yaml_that_would_be_read_as_its_defaults_is_an_error(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_a_profiler_trace_loses_no_call(read):
    def trace(*names):
        shapes = {"Input Dims": [[4, 8], [8, 3]], "Input type": ["float"] * 2, "Input Strides": [[8, 1], [3, 1]]}
        arguments = shapes | {"Concrete Inputs": ["", ""]}
        events = [{"name": name, "ts": 2 * ts, "dur": 1, "args": arguments} for ts, name in enumerate(names)]
        return json.dumps({"traceEvents": events})

    found = read(trace("aten::mm", "aten::miopen_convolution_relu").replace("aten::mm", "aten::\nmm"))
    assert found[0] == "matmul:m=4,n=3,k=8,dtype=f32"
    assert found[1].endswith("cannot check aten::miopen_convolution_relu")
    with pytest.raises(InputError, match="given:2: a second trace starts here"):
        read(f"{trace('aten::mm')}\n{trace('aten::mm')}")


def test_a_mistyped_key_in_an_included_file_costs_only_its_own_cases(cli, read, tmp_path):
    """hipBLASLt's own sizes have had `K:1`, for which its generator takes the default."""
    rows = "Dictionary lists to expand: [matrix_size]\nSizes: &sizes\n- {M: 5, K:1}\n- {M: 6, K: 1}\n"
    (tmp_path / "sizes.yaml").write_text(rows)
    mistyped, right = read(f"include: sizes.yaml\n{ROCBLAS_SUITE}- {{matrix_size: *sizes}}")
    assert mistyped.endswith("sizes.yaml:3: K:1 has no space after its colon, so YAML reads it as one word; write K: 1")
    assert right == "matmul:m=6,n=2,k=1,dtype=f32,layout=ttt#"
    assert (
        "sizes.yaml:3: no-effect: K:1 has no space after its colon, so YAML reads it as one word"
        in cli("lint", "given").stdout
    )

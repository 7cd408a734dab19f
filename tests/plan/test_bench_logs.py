import collections
from pathlib import Path

import pytest

from kernelproof import InputError
from kernelproof.plan.formats import File
from kernelproof.plan.inputs import make_plan
from kernelproof.plan.logs import reader

ROCBLAS, HIPBLASLT = "./rocblas-bench -m 4 -n 5 -k 6", "hipblaslt-bench -m 4 -n 5 -k 6"
ROWS = "[0]:transA,transB,batch_count,m,n,k,alpha,lda,beta,a_type,b_type,c_type,d_type,compute_type,hipblaslt-Gflops,us"


def read(text):
    assert reader.recognise(text)
    return list(reader.read(File(Path("log"), text, Path())))


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        (HIPBLASLT, "dtype=f16,layout=ttt"),
        (
            f"{HIPBLASLT} --bias_vector --activation_type gelu",
            "dtype=f16,layout=ttt,bias=f16,bias_axis=m,act=gelu_tanh",
        ),
        (f"{HIPBLASLT} --scaleA --scaleB v --amaxD", "dtype=f16,layout=ttt,scale=tensor,scale_b=row,amax=1"),
        (
            f"{HIPBLASLT} --a_type f8_fnuz_r --b_type bf8_fnuz_r",
            "dtype=f8e4m3fnuz,dtype_b=f8e5m2fnuz,out=f16,layout=ttt",
        ),
        (f"{HIPBLASLT} --a_type f8_r --b_type f8_r", "dtype=f8e4m3,out=f16,layout=ttt"),
        (
            f"{HIPBLASLT} --gradient --bias_vector --bias_source a --bias_type f32_r",
            "dtype=f16,layout=ttt,bias=f32,dbias=a",
        ),
        (f"{HIPBLASLT} --transA T --lda 2 --ldd 9 -r bf16_r -v --iters 3", "dtype=bf16,layout=ntt,ldd=9"),
        (f"{HIPBLASLT} -r s --compute_type x --alpha -1.000000", "dtype=f32,layout=ttt,alpha=-1,tf32=1"),
        (f"{HIPBLASLT} --beta 2 --ldc 7 --scaleA 0 --activation_type none", "dtype=f16,layout=ttt,beta=2,ldc=7"),
        (f"{HIPBLASLT} --batch_count 2 --stride_a 0", "dtype=f16,batch=2,layout=ttt"),
        (
            f"{HIPBLASLT} --batch_count 2 --stride_a 0 --any_stride",
            "dtype=f16,batch=2,layout=ttt,view_a=broadcast_batch",
        ),
        (f"{HIPBLASLT} --a_type i8_r --b_type i8_r --d_type i32_r --compute_type i32_r", "dtype=i8,layout=ttt"),
        (f"{ROCBLAS} -f gemm -r d --transposeB T --beta 1 --ldc 8", "dtype=f64,layout=tnt,beta=1,c=inplace,ldd=8"),
        (f"{ROCBLAS} -f gemm -r h --batch_count 9", "dtype=f16,layout=ttt,acc=f16"),
        (f"{ROCBLAS} -f gemm_ex -r bf16_r --compute_type s --flags 0", "dtype=bf16,layout=ttt"),
        (
            f"{ROCBLAS} -f gemm_strided_batched --batch 3 --lda 12 --stride_a 4 --stride_b 0 --stride_c 1",
            "dtype=f32,batch=3,layout=ttt,lda=12,stride_a=4,view_b=broadcast_batch",
        ),
        (f"#!/bin/sh\nX=1 /opt/bin/{HIPBLASLT} \\\n  --precision=f32_r 2>&1 | tee log  # -m 9", "dtype=f32,layout=ttt"),
        (f"[rank 0] {HIPBLASLT.upper()}\nhipblaslt-bench INFO: lda < min_lda", "dtype=f16,layout=ttt"),
        (
            "- { function: matmul, M: 4, N: 5, K: 6, transA: T, : , : , a_type: f32_r, b_type: f32_r, c_type: f32_r, "
            "d_type: f32_r, compute_type: c_f32_r, bias_vector: false, call_count: 2 }",
            "dtype=f32,layout=ntt",
        ),
        (
            "- { rocblas_function: \"rocblas_dgemm\", transA: 'N', transB: 'T', M: 4, N: 5, K: 6 }",
            "dtype=f64,layout=tnt",
        ),
        (
            f"ID 0 : a, b\n{ROWS}\n    T,N,1,4,5,6,1,8,0,f16_r,f16_r,f32_r,f32_r,f32_r,1.5,-nan\n--Solution: 3",
            "dtype=f16,out=f32,layout=ntt,lda=8",
        ),
    ],
)
def test_a_call_becomes_its_column_major_problem(text, keys):
    assert [(case.id, case.unsupported) for case in read(text)] == [(f"matmul:m=4,n=5,k=6,{keys}", "")]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (f"{HIPBLASLT} --bias_vector --activation_type tanh", "activation_type=tanh"),
        (f"{HIPBLASLT} --scaleA 9", "scalea=9"),
        (f"{HIPBLASLT} --amaxScaleA", "amaxscalea=1"),
        (f"{HIPBLASLT} --use_e --lde 9", "lde=9"),
        (f"{HIPBLASLT} --b_type f64_r", "b_type=f64_r"),
        (f"{HIPBLASLT} -r s --compute_type f32_bf16_r", "compute_type=f32_bf16_r"),
        (f"{HIPBLASLT} --brand_new 3", "brand_new=3"),
        (f"{ROCBLAS} -f gemm -r z", "dtype=f64_c"),
        (f"{ROCBLAS} -f trsm", "trsm is not a GEMM"),
        (f"{ROCBLAS} -f gemm_strided_batched --batch_count 2 --stride_a 5", "the batches of A overlap"),
    ],
)
def test_what_we_cannot_check_is_unsupported_by_name_and_never_simplified(text, reason):
    (case,) = read(text)
    assert case.problem is None
    assert reason in case.unsupported
    assert case.id != read(HIPBLASLT)[0].id


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("hipblaslt-bench -m $M", r"\$m needs a shell"),
        ("hipblaslt-bench -n 4 -m", "m needs a value"),
        ("hipblaslt-bench -m 4 5", "'5' follows no option"),
        ("hipblaslt-bench --transA X", "transa=x: expected N, T or C"),
        ("hipblaslt-bench --alpha big", "alpha=big"),
        ("- { function: matmul, M: 4", "this profile line has no closing"),
        (ROWS.replace("a_type,", ""), "this header has no a_type"),
        (ROWS.replace(",", " "), "not separated by commas"),
        ("$BENCH -f gemm -m 4 -n 5 -k 6", "names no bench program"),
        ("- {op: matmul, m: 1, n: 1, k: 1}", "is neither a bench command"),
        ("  T,N,1,4,5", "this row has 5 values and its header 16"),
    ],
)
def test_a_broken_line_is_named(line, message):
    with pytest.raises(InputError, match=f"log:2: .*{message}"):
        read(f"{ROWS}\n{line}")


@pytest.mark.parametrize(
    ("name", "calls", "unsupported"),
    [
        ("rocblas-bench/gemm_commands.txt", 381, {"overlap": 16}),
        ("rocblas-bench/gemm_gfx90a.csv", 64, {"dtype=f32_c": 16, "dtype=f64_c": 16}),
        ("rocm-libraries-2026/bench_gfx1250_excerpt.log", 2, {}),
        ("rocm-libraries-2026/bench_readme_outputs.log", 3, {}),
    ],
)
def test_every_call_in_a_real_file_becomes_a_case(real_data, name, calls, unsupported):
    plan = make_plan([str(real_data / name)])
    assert len(plan.cases) + plan.repeats == calls
    reasons = (case.unsupported for case in plan.cases if case.unsupported)
    assert collections.Counter("overlap" if "overlap" in each else each.split()[-1] for each in reasons) == unsupported


def test_no_case_of_a_mixed_file_is_lost():
    text = f"matmul:m=1,n=1,k=1\n{HIPBLASLT} -r s; {HIPBLASLT} -r d --compute_type d && "
    text += f"{HIPBLASLT} --beta nan  # {HIPBLASLT}\nnote:x=1"
    assert [case.id.split("dtype=")[1] for case in read(text)] == [
        "f32",
        "f32,layout=ttt",
        "f64,layout=ttt",
        "f16,layout=ttt,beta=nan",
    ]

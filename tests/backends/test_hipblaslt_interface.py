"""What the backend hipblaslt tells the library, against the header, AMD's bindings and the library's own read-back."""

import ctypes
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from amd.packages import PREFIX, RUN, why_no_test_bed

from kernelproof import Unsupported, check
from kernelproof.backends.blaslt.hip import HIPBLASLT, Algo, Result
from kernelproof.backends.blaslt.hip_bench import bench_command
from kernelproof.ops import parse_problem
from kernelproof.plan.bench_calls import to_case
from kernelproof.plan.logs.bench_commands import read_commands

needs_test_bed = pytest.mark.skipif(why_no_test_bed() is not None, reason=why_no_test_bed() or "")

SHAPE = "matmul:m=48,n=80,k=64"
# For each of our tables: the start of AMD's names, and the rest of the name for each key.
NAMES = {
    "types": ("HIP_R_", {
        "f64": "64F", "f32": "32F", "f16": "16F", "bf16": "16BF", "i8": "8I", "i32": "32I",
        "f8e4m3": "8F_E4M3", "f8e5m2": "8F_E5M2", "f8e4m3fnuz": "8F_E4M3_FNUZ", "f8e5m2fnuz": "8F_E5M2_FNUZ",
        "f6e2m3": "6F_E2M3", "f6e3m2": "6F_E3M2", "f4e2m1": "4F_E2M1",
    }),
    "computes": ("HIPBLAS_COMPUTE_", {"f64": "64F", "f32": "32F", "tf32": "32F_FAST_TF32", "i32": "32I"}),
    "scale_modes": ("HIPBLASLT_MATMUL_MATRIX_SCALE_", {
        ("row", "none"): "OUTER_VEC_32F", ("nvfp4", "none"): "VEC16_UE4M3",
        ("mx", "none"): "VEC32_UE8M0", ("mx", "32x8"): "BLK32_UE8M0_32_8_EXT",
    }),
    "attributes": ("HIPBLASLT_", {
        "batch": "MATRIX_LAYOUT_BATCH_COUNT", "batch_stride": "MATRIX_LAYOUT_STRIDED_BATCH_OFFSET",
        "workspace": "MATMUL_PREF_MAX_WORKSPACE_BYTES",
        "transpose_first": "MATMUL_DESC_TRANSA", "transpose_second": "MATMUL_DESC_TRANSB",
        "epilogue": "MATMUL_DESC_EPILOGUE", "pointer_mode": "MATMUL_DESC_POINTER_MODE",
        "bias": "MATMUL_DESC_BIAS_POINTER", "bias_type": "MATMUL_DESC_BIAS_DATA_TYPE",
        "scale_first": "MATMUL_DESC_A_SCALE_POINTER", "scale_second": "MATMUL_DESC_B_SCALE_POINTER",
        "scale_c": "MATMUL_DESC_C_SCALE_POINTER", "scale_d": "MATMUL_DESC_D_SCALE_POINTER",
        "scale_mode_first": "MATMUL_DESC_A_SCALE_MODE", "scale_mode_second": "MATMUL_DESC_B_SCALE_MODE",
        "aux": "MATMUL_DESC_EPILOGUE_AUX_POINTER", "aux_type": "MATMUL_DESC_EPILOGUE_AUX_DATA_TYPE",
        "aux_ld": "MATMUL_DESC_EPILOGUE_AUX_LD", "aux_stride": "MATMUL_DESC_EPILOGUE_AUX_BATCH_STRIDE",
        "clamp_low": "MATMUL_DESC_EPILOGUE_ACT_ARG0_EXT", "clamp_high": "MATMUL_DESC_EPILOGUE_ACT_ARG1_EXT",
        "amax": "MATMUL_DESC_AMAX_D_POINTER",
    }),
    "constants": ("HIPBLAS", {
        "plain": "_OP_N", "transposed": "_OP_T", "alpha_vector": "LT_POINTER_MODE_ALPHA_DEVICE_VECTOR_BETA_HOST",
    }),
}  # fmt: skip
EPILOGUES = {
    "BIAS": "bias=f32",
    "RELU": "act=relu",
    "RELU_BIAS": "act=relu,bias=f32",
    "RELU_AUX": "act=relu,aux=f32",
    "RELU_AUX_BIAS": "act=relu,aux=f32,bias=f32",
    "DRELU": "act=relu,aux=f32,backward=1",
    "DRELU_BGRAD": "act=relu,aux=f32,backward=1,bias=f32,dbias=d",
    "GELU": "act=gelu_tanh",
    "GELU_BIAS": "act=gelu_tanh,bias=f32",
    "GELU_AUX": "act=gelu_tanh,aux=f32",
    "GELU_AUX_BIAS": "act=gelu_tanh,aux=f32,bias=f32",
    "DGELU": "act=gelu_tanh,aux=f32,backward=1",
    "DGELU_BGRAD": "act=gelu_tanh,aux=f32,backward=1,bias=f32,dbias=d",
    "BGRADA": "bias=f32,dbias=a",
    "BGRADB": "bias=f32,dbias=b",
    "SWISH_EXT": "act=swish",
    "SWISH_BIAS_EXT": "act=swish,bias=f32",
    "CLAMP_EXT": "act=clamp,clamp=-1.5..0.25",
    "CLAMP_BIAS_EXT": "act=clamp,bias=f32",
    "CLAMP_AUX_EXT": "act=clamp,aux=f32",
    "CLAMP_AUX_BIAS_EXT": "act=clamp,aux=f32,bias=f32",
}
COLUMN_MAJOR = f"{SHAPE},layout=ntt,bias_axis=m"
NEWER_THAN_DEBIANS_HEADER = ("DRELU", "DRELU_BGRAD", "BLK32_UE8M0_32_8_EXT")


def gemm_of(line):
    return HIPBLASLT.gemm_of(parse_problem(line))


def our_numbers():
    """Every number that the backend uses, by AMD's name for it."""
    numbers = {f"HIPBLAS_STATUS_{name}": number for number, name in HIPBLASLT.statuses.items()}
    for table, (start, names) in NAMES.items():
        numbers |= {start + names[key]: number for key, number in getattr(HIPBLASLT, table).items()}
    for name, keys in EPILOGUES.items():
        steps = gemm_of(f"{COLUMN_MAJOR},{keys}").epilogue
        numbers[f"HIPBLASLT_EPILOGUE_{name}"] = sum(HIPBLASLT.epilogues[step] for step in steps)
    return numbers


@needs_test_bed
def test_numbers_and_structs_are_those_of_the_header():
    equal = {
        name + "_EXT" if name.startswith(("HIP_R_6F", "HIP_R_4F")) else name: number
        for name, number in our_numbers().items()
        if not name.endswith(NEWER_THAN_DEBIANS_HEADER)
    }
    equal |= {
        "sizeof(hipblasLtMatmulAlgo_t)": ctypes.sizeof(Algo),
        "offsetof(hipblasLtMatmulAlgo_t, max_workspace_bytes)": Algo.most_workspace_bytes.offset,
        "sizeof(hipblasLtMatmulHeuristicResult_t)": ctypes.sizeof(Result),
        "offsetof(hipblasLtMatmulHeuristicResult_t, workspaceSize)": Result.workspace.offset,
        "offsetof(hipblasLtMatmulHeuristicResult_t, state)": Result.state.offset,
    }
    lines = ["#include <hipblaslt/hipblaslt.h>"]
    lines += [f"static_assert(long({theirs}) == {ours});" for theirs, ours in equal.items()]
    command = ["g++", "-fsyntax-only", "-D__HIP_PLATFORM_AMD__", "-idirafter", PREFIX / "include", "-x", "c++", "-"]
    subprocess.run(command, input="\n".join(lines), text=True, check=True)


def test_numbers_and_structs_are_those_of_amds_bindings():
    hip, hipblas, hipblaslt = (pytest.importorskip(f"rocm.bindings.{name}") for name in ("hip", "hipblas", "hipblaslt"))
    enums = [hip.hipDataType, hipblas.hipblasComputeType_t, hipblas.hipblasOperation_t, hipblas.hipblasStatus_t]
    enums += [each for each in vars(hipblaslt).values() if hasattr(each, "__members__")]
    theirs = {name: int(member) for enum in enums for name, member in enum.__members__.items()}
    assert {name: theirs.get(name) for name in our_numbers()} == our_numbers()
    assert hipblaslt.hipblasLtMatmulAlgo_t().c_sizeof() == ctypes.sizeof(Algo)
    assert hipblaslt.hipblasLtMatmulHeuristicResult_t().c_sizeof() == ctypes.sizeof(Result)


# The library traces a call of each problem, which has no kernel. It is then asked for what the trace leaves out.
READ_BACK = """
import ctypes, sys
from ctypes import byref, c_size_t
from kernelproof.backends.blaslt.api import Library, Plan
from kernelproof.backends.blaslt.hip import HIPBLASLT
from kernelproof.ops import parse_problem

library, memory = Library(HIPBLASLT, ctypes.CDLL("libhipblaslt.so.1")), ctypes.create_string_buffer(8)
library.call("Create", byref(library.handle))
for line in sys.argv[1:]:
    plan = Plan(library, HIPBLASLT.gemm_of(parse_problem(line)), 0)
    (alpha, beta), (a, b, c, d) = map(byref, plan.scalars), plan.layouts
    operands = (alpha, memory, a, memory, b, beta, memory, c, memory, d)
    library.function("Matmul")(library.handle, plan.operation, *operands, None, None, c_size_t(), None)
    found = []
    for attribute in (5, 6, 14, 31, 32):
        value = ctypes.c_int64()
        library.call("MatmulDescGetAttribute", plan.operation, attribute, byref(value), c_size_t(8), byref(c_size_t()))
        found.append(value.value if attribute > 30 else int(bool(value.value)))
    print("attributes", *found, flush=True)
"""
TN = "computeType=COMPUTE_32F scaleType=R_32F transA=OP_T transB=OP_N"
# What hipBLASLt's client sets for the same options: the matrices A, B and D, of which C is a copy, and the operation.
# Then whether the scales of A and B and amax have pointers, and the two scale modes.
AS_THE_CLIENT_SETS = {
    "dtype=f8e4m3fnuz,dtype_b=f8e5m2fnuz,scale=tensor,amax=1,bias=f16,act=swish": (
        ["R_8F_E4M3_FNUZ 64 48 64", "R_8F_E5M2_FNUZ 64 80 64", "R_8F_E4M3_FNUZ 48 80 48"],
        f"{TN} epilogue=EPILOGUE_SWISH_BIAS_EXT biasType=R_16F",
        "1 1 1 0 0",
    ),
    "dtype=f8e5m2fnuz,out=bf16,scale=row,ldb=70": (
        ["R_8F_E5M2_FNUZ 64 48 64", "R_8F_E5M2_FNUZ 64 80 70", "R_16BF 48 80 48"],
        f"{TN} epilogue=EPILOGUE_DEFAULT",
        "1 1 0 3 3",
    ),
    "dtype=f8e4m3,out=f32,scale=mx": (
        ["R_8F_E4M3 64 48 64", "R_8F_E4M3 64 80 64", "R_32F 48 80 48"],
        f"{TN} epilogue=EPILOGUE_DEFAULT",
        "1 1 0 2 2",
    ),
    # Our leading dimensions of packed operands count bytes, and the library's count values.
    "dtype=f4e2m1,dtype_b=f6e3m2,out=f16,pack=1,scale=mx,lda=48,ldb=72": (
        ["R_4F_E2M1 64 48 96", "R_6F_E3M2 64 80 96", "R_16F 48 80 48"],
        f"{TN} epilogue=EPILOGUE_DEFAULT",
        "1 1 0 2 2",
    ),
}


@needs_test_bed
def test_descriptors_for_fnuz_and_mx_read_back_as_the_client_sets_them():
    command = [
        RUN,
        "gfx90a",
        sys.executable,
        "-c",
        READ_BACK,
        *(f"{COLUMN_MAJOR},{keys}" for keys in AS_THE_CLIENT_SETS),
    ]
    output = subprocess.check_output(
        command, env=os.environ | {"HIPBLASLT_LOG_MASK": "2"}, stderr=subprocess.STDOUT, text=True
    )
    found = []
    for trace, attributes in re.findall(r"(?s)\[rocblaslt_matmul\](.*?)attributes ([\d ]+)", output):
        a, b, c, d = map(" ".join, re.findall(r"desc=\[type=(\w+) rows=(\d+) cols=(\d+) ld=(\d+)\]", trace))
        assert c == d
        operation = re.search(r"computeDesc=\[(.*?)\]", trace)[1]
        found.append(([a, b, d], re.sub(r" biasPointer=\w+", "", operation), attributes))
    assert found == list(AS_THE_CLIENT_SETS.values()), output


@pytest.mark.parametrize(
    "keys",
    [
        *(f"{COLUMN_MAJOR},{keys}" for keys in EPILOGUES.values()),
        *(f"{SHAPE},layout={layout},lda=+8,ldb=+16,ldd=+24" for layout in ("nnt", "ntt", "tnt", "ttt")),
        f"{COLUMN_MAJOR},batch=3,view_b=broadcast_batch,stride_a=5000,alpha=-0.1,beta=3,ldc=50",
        f"{COLUMN_MAJOR},beta=2,c=inplace,ldd=50,batch=2",
        f"{COLUMN_MAJOR},dtype=f64",
        f"{COLUMN_MAJOR},dtype=tf32",
        f"{COLUMN_MAJOR},dtype=bf16,out=f32,alpha_vector=1",
        f"{COLUMN_MAJOR},dtype=i8,alpha=2",
        f"{COLUMN_MAJOR},dtype=i8,out=i8",
        f"{COLUMN_MAJOR},dtype=f8e4m3fnuz,dtype_b=f8e5m2fnuz,scale=tensor,scale_c=1,scale_d=1,amax=1,beta=1",
        f"{COLUMN_MAJOR},dtype=f8e5m2,out=bf16,scale=row",
        f"{COLUMN_MAJOR},dtype=f8e4m3,out=f32,scale=mx",
        f"{COLUMN_MAJOR},dtype=f8e4m3,out=f32,scale=mx,swizzle=32x8",
        f"{COLUMN_MAJOR},dtype=f4e2m1,dtype_b=f6e3m2,pack=1,scale=mx,ldb=+24",
        f"{COLUMN_MAJOR},dtype=f4e2m1,pack=1,scale=nvfp4,lda=+16",
    ],
)
def test_the_bench_command_reads_back_as_the_same_case(keys):
    (call,) = read_commands(bench_command(gemm_of(keys), 7, 1 << 20))
    case = to_case(call, "")
    assert (case.unsupported, case.id) == ("", f"{parse_problem(keys)}#solution=hipblaslt:7")


def test_the_bench_command_of_a_row_major_problem_is_that_of_its_transpose():
    (call,) = read_commands(bench_command(gemm_of(f"{SHAPE},dtype=f16,dtype_b=bf16,layout=nt,lda=70,bias=f32"), 7, 0))
    transposed = "matmul:m=80,n=48,k=64,dtype=bf16,dtype_b=f16,out=f16,layout=ntt,ldb=70,bias=f32,bias_axis=m"
    assert to_case(call, "").problem == parse_problem(transposed)


@pytest.mark.parametrize(
    ("keys", "limit"),
    [
        ("beta=1,layout=nnnt", "C only in the output's memory order"),
        ("beta=1,layout=nntn", "C only in the output's memory order"),
        ("dtype=i8,out=i8,alpha=0.5", "whole numbers"),
        ("dtype=i8,out=i8,layout=ntt,alpha_vector=1", "whole numbers"),
        ("dtype=f16,acc=f16", "does not accumulate in f16"),
        ("dtype=f4e2m1,scale=mx,layout=nt", "only with pack=1"),
        ("dtype=f6e2m3,scale=mx,layout=nt,pack=1,lda=+1", "whole FP6 values"),
        ("dtype=f8e4m3,scale=1x128", "no 1x128 scales"),
        ("dtype=f8e4m3,scale=mx,layout=nt,swizzle=128x4", "in the order 128x4"),
        ("dtype=f8e4m3,scale=mx", "contiguous K"),
        ("dtype=f8e4m3,scale=row,batch=2", "for all batches"),
        ("act=gelu", "gelu_tanh"),
        ("act=swish,aux=f32", "aux only"),
        ("act=gelu_tanh,aux=f32,backward=1,bias=f32", "no bias to a gradient"),
        ("act=relu,bias=f32,dbias=a", "without an activation"),
    ],
)
def test_what_the_library_would_misread_is_unsupported(keys, limit):
    with pytest.raises(Unsupported, match=limit):
        gemm_of(f"{SHAPE},{keys}")


@pytest.mark.parametrize("out", ["f8e4m3", "f8e5m2", "f8e4m3fnuz", "f8e5m2fnuz"])
def test_saturating_only_finite_results_as_its_kernels_do_passes_once_it_is_declared(out):
    problem = parse_problem(f"matmul:m=33,n=35,k=70,dtype=f8e5m2,out={out}")
    declared, largest = problem.declaring(["infinities"]), problem.out.largest

    def kernel_that(finish):
        @np.errstate(all="ignore")
        def kernel(a, b, *, out):
            out[...] = finish(a.astype("f4") @ b.astype("f4")).astype(out.dtype)

        return kernel

    keeps_inf = kernel_that(lambda sums: np.where(np.isinf(sums), sums, np.clip(sums, -largest, largest)))
    assert not check(keeps_inf, problem)
    assert check(keeps_inf, declared)
    assert check(kernel_that(lambda sums: np.clip(sums, -largest, largest)), declared)
    assert not check(kernel_that(lambda sums: sums), declared)
    assert not check(kernel_that(lambda sums: np.where(np.isinf(sums), 0, np.clip(sums, -largest, largest))), declared)

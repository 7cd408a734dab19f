"""AMD's hipBLASLt: the numbers of its header, its limits, and its way to list kernels."""

import ctypes
import re
from collections.abc import Iterator
from ctypes import c_int, c_size_t, c_uint64
from dataclasses import replace
from typing import Any

from kernelproof.backends.blaslt.api import MOST_FROM_THE_HEURISTIC, Plan, Solution, Vendor
from kernelproof.backends.blaslt.gemm import Gemm, gemm_of
from kernelproof.numerics.formats import F16, I8, I32
from kernelproof.ops.base import Problem
from kernelproof.ops.matmul.problem import Matmul

USUAL_WORKSPACE_BYTES = 128 << 20  # As in hipblaslt-bench. The heuristic's choice depends on it.
_SCALE_MODES = {("nvfp4", "none"): 1, ("mx", "none"): 2, ("row", "none"): 3, ("mx", "32x8"): 1001}


class Algo(ctypes.Structure):
    """hipblasLtMatmulAlgo_t. The header has 16 opaque bytes, of which the first four are the solution's index."""

    _fields_ = (("index", ctypes.c_int32), ("opaque", ctypes.c_uint8 * 12), ("most_workspace_bytes", c_uint64))


class Result(ctypes.Structure):
    """hipblasLtMatmulHeuristicResult_t."""

    _fields_ = (
        ("algo", Algo),
        ("workspace", c_size_t),
        ("state", c_int),
        ("waves", ctypes.c_float),
        ("reserved", c_int * 4),
    )


def _limits(problem: Matmul) -> dict[str, bool]:
    """What the library must not be asked. It takes most of these without a word, and computes something else."""
    return _limits_of_types(problem) | _limits_of_scales(problem) | _limits_of_epilogues(problem)


def _limits_of_types(problem: Matmul) -> dict[str, bool]:
    arithmetic = problem.arithmetic
    narrow = [
        (side, fmt, scaling)
        for side, fmt, scaling in zip("ab", arithmetic.dtypes, problem.scalings, strict=True)
        if fmt.kind in ("f4", "f6")
    ]
    has_whole_scalars = all(float(value).is_integer() and abs(value) < 2**31 for value in (problem.alpha, problem.beta))
    has_float_factors = arithmetic.scaled_inputs or problem.scale_c or problem.scale_d or not has_whole_scalars
    return {
        # Only the leading dimension of a C in the other order reaches the kernel.
        "takes C only in the output's memory order": problem.is_column_major("c") != problem.is_column_major("out"),
        "does not accumulate in f16": arithmetic.acc is F16,
        "takes FP4 and FP6 only with pack=1": any(not scaling.packed for _, _, scaling in narrow),
        "takes only strides of whole FP6 values": any(
            stride_bytes * 8 % fmt.bits
            for side, fmt, _ in narrow
            for stride_bytes in (problem.steps(side).line, problem.steps(side).batch)
        ),
        "scales an i8 output only by whole numbers": arithmetic.out is I8 and bool(has_float_factors),
        "always saturates FP8 outputs, and never other types": problem.saturate != (arithmetic.out.kind == "f8"),
    }


def _limits_of_scales(problem: Matmul) -> dict[str, bool]:
    limits = {}
    for side, scaling in zip("ab", problem.scalings, strict=True):
        mode = scaling.mode
        if mode not in ("none", "tensor") and (mode, scaling.swizzle) not in _SCALE_MODES:
            order = "" if scaling.swizzle == "none" else f" in the order {scaling.swizzle}"
            limits[f"has no {mode} scales{order}"] = True
        if mode == "row" and problem.batch > 1:
            limits["has one vector of scales for all batches"] = True
        has_k_contiguous = problem.is_column_major(side) == (side == "b")
        if scaling.block and (problem.k % scaling.block or not has_k_contiguous or problem.batch > 1):
            limits["is given block scales only for one batch, with whole blocks along a contiguous K"] = True
    return limits


def _limits_of_epilogues(problem: Matmul) -> dict[str, bool]:
    epilogue, act = problem.epilogue, problem.epilogue.act
    return {
        "has GELU only as gelu_tanh": act == "gelu",
        "has an aux only for relu, gelu_tanh and clamp": bool(epilogue.aux) and act in ("none", "swish"),
        "adds no bias to a gradient": epilogue.backward and epilogue.adds_bias,
        "sums A or B only without an activation": epilogue.dbias in ("a", "b") and act != "none",
    }


def _gemm(problem: Problem) -> Gemm:
    # It has no switch for fast accumulation, and a problem that allows that also allows the usual kind.
    gemm = replace(gemm_of(problem, _limits), fast_acc=False)
    if gemm.compute != "i32":
        return gemm
    if gemm.d.format.is_integer:
        return replace(gemm, scalar_format=I32)  # It reads alpha and beta in the compute type, whatever it is told.
    return replace(gemm, compute="f32")


def solution_name(index: int) -> str:
    return f"index={index}"


def index_in(name: str) -> int | None:
    """The index in a solution's name. None for any other text."""
    found = re.fullmatch(r"index=(0|-?[1-9][0-9]{0,18})", name)
    return int(found[1]) if found else None


def version_text(number: int | None, revision: str) -> str:
    """A build's version, such as 1.2.1+5b515cf1bc, from what the library reports. Either part may be unknown."""
    release = "" if number is None else f"{number // 100_000}.{number // 100 % 1000}.{number % 100}"
    return f"{release}+{revision}" if revision else release


def _solution(plan: Plan, result: Any) -> Solution:
    algo = Algo.from_buffer_copy(result.algo)
    return Solution(solution_name(algo.index), algo, result.workspace, rounds_parts=False)


def _further_solutions(plan: Plan) -> Iterator[Solution]:
    """Every solution that takes the problem: the heuristic goes on with them when its own choices run out."""
    count = 16 * MOST_FROM_THE_HEURISTIC
    while len(found := plan.heuristic(count, any_reduction=True)) == count:
        count *= 4
    yield from found


HIPBLASLT = Vendor(
    name="hipBLASLt",
    prefix="hipblasLt",
    files=("libhipblaslt.so.1", "libhipblaslt.so"),
    gemm_of=_gemm,
    types={
        **{"f32": 0, "f64": 1, "f16": 2, "i8": 3, "i32": 10, "bf16": 14, "f8e4m3": 28, "f8e5m2": 29},
        **{"f6e2m3": 31, "f6e3m2": 32, "f4e2m1": 33, "f8e4m3fnuz": 1000, "f8e5m2fnuz": 1001},
    },
    computes={"f32": 2, "tf32": 6, "f64": 7, "i32": 9},
    epilogues={
        **{"relu": 2, "bias": 4, "drelu": 8, "bgrad": 16, "gelu": 32, "dgelu": 64, "aux": 128},
        **{"bgrada": 256, "bgradb": 512, "swish": 65536, "clamp": 131072},
    },
    scale_modes=_SCALE_MODES,
    attributes={
        **{"batch": 0, "batch_stride": 1},
        **{"transpose_first": 0, "transpose_second": 1, "epilogue": 2, "bias": 3, "bias_type": 4},
        **{"scale_first": 5, "scale_second": 6, "scale_c": 7, "scale_d": 8},
        **{"aux": 10, "aux_ld": 11, "aux_stride": 12, "pointer_mode": 13, "amax": 14, "aux_type": 22},
        **{"scale_mode_first": 31, "scale_mode_second": 32, "clamp_low": 102, "clamp_high": 103},
        **{"workspace": 1},
    },
    constants={"plain": 111, "transposed": 112, "alpha_vector": 4},
    statuses={
        **{1: "NOT_INITIALIZED", 2: "ALLOC_FAILED", 3: "INVALID_VALUE", 5: "EXECUTION_FAILED"},
        **{6: "INTERNAL_ERROR", 7: "NOT_SUPPORTED", 8: "ARCH_MISMATCH"},
    },
    refusals=frozenset({3, 7, 8}),
    preferences=lambda gemm, any_reduction: {},
    result=Result,
    solution=_solution,
    further_solutions=_further_solutions,
)

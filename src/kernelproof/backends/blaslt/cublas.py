"""NVIDIA's cuBLASLt: the numbers of its header, its limits, and its way to list kernels."""

import ctypes
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from ctypes import byref, c_int, c_size_t, c_uint16, c_uint32, c_uint64
from dataclasses import replace
from typing import Any

from kernelproof.backends.blaslt.api import MOST_FROM_THE_HEURISTIC, Plan, Solution, Vendor
from kernelproof.backends.blaslt.gemm import Gemm, gemm_of
from kernelproof.numerics.formats import BF16, F16
from kernelproof.ops.base import Problem
from kernelproof.ops.matmul.problem import Matmul

_Algo = c_uint64 * 8
_CONFIG: dict[str, tuple[int, Any]] = {
    **{"algo": (0, c_uint32), "tile": (1, c_uint32), "stages": (6, c_uint32), "inner": (7, c_uint16)},
    **{"cluster": (8, c_uint16), "option": (5, c_uint32), "swizzle": (4, c_uint32)},
    **{"split": (2, ctypes.c_int32), "reduce": (3, c_uint32)},
}
_CAPS = {"split": 0, "reduce": 1, "swizzle": 2, "tile": 6, "option": 7, "stages": 13, "alignment": 16}
_REDUCTIONS = {1: "inplace", 2: "compute", 4: "output"}
_WIDE_REDUCTION = 2  # In the compute type.
_CLUSTERS = (0, *range(2, 52))
_SPLITS = (2, 3, 4, 5, 8, 16, 32)
_MOST_IDS = 1024


class _Result(ctypes.Structure):
    _fields_ = (("algo", _Algo), ("workspace", c_size_t), ("state", c_int), ("rest", c_int * 5))


def _limits(problem: Matmul) -> dict[str, bool]:
    arithmetic, epilogue = problem.arithmetic, problem.epilogue
    pairs = list(zip(arithmetic.dtypes, problem.scalings, strict=True))
    return {
        "takes FP4 only with pack=1, and has no FP6": any(
            fmt.kind == "f6" or (fmt.kind == "f4" and not each.packed) for fmt, each in pairs
        ),
        "takes MX and NVFP4 scales only with swizzle=128x4": any(
            each.mode in ("mx", "nvfp4") and each.swizzle != "128x4" for _, each in pairs
        ),
        "always saturates FP8 outputs, and never other types": problem.saturate != (arithmetic.out.kind == "f8"),
        f"has no {epilogue.act}": epilogue.act not in ("none", "relu", "gelu_tanh"),
        "stores the activation's argument in aux only for GELU": bool(epilogue.aux) and epilogue.act != "gelu_tanh",
    }


def _gemm(problem: Problem) -> Gemm:
    gemm = gemm_of(problem, _limits)
    if problem.values["c"] == "none" and gemm.d.format.kind == "f8":
        # Beside an FP8 output, even a C that is not there has a wider type.
        return replace(gemm, c=replace(gemm.c, format=F16 if gemm.bias is F16 else BF16))
    return gemm


def _preferences(gemm: Gemm, any_reduction: bool) -> dict[str, c_uint32]:
    matrices = zip("abcd", (gemm.a, gemm.b, gemm.c, gemm.d), strict=True)
    wishes = {f"alignment_{letter}": c_uint32(matrix.alignment_bytes) for letter, matrix in matrices}
    if not (any_reduction or gemm.rounds_parts):
        wishes["reductions"] = c_uint32(_WIDE_REDUCTION)
    return wishes


def _solution(plan: Plan, result: Any) -> Solution:
    algo, settings = _Algo.from_buffer_copy(result.algo), {}
    for name, (attribute, kind) in _CONFIG.items():
        value = kind()
        size = c_size_t(ctypes.sizeof(value))
        plan.library.function("MatmulAlgoConfigGetAttribute")(algo, attribute, byref(value), size, byref(c_size_t()))
        settings[name] = value.value
    settings["reduce"] = _REDUCTIONS.get(settings["reduce"], 0)
    shown = (f"{key}={value}" for key, value in settings.items() if key == "algo" or value not in (0, key == "split"))
    return Solution(",".join(shown), algo, result.workspace, settings["reduce"] in ("inplace", "output"))


def _further_solutions(plan: Plan) -> Iterator[Solution]:
    """The algorithms take turns, so that the first few of them differ."""
    library, gemm = plan.library, plan.gemm
    types = [*plan.types, *(library.type_of(matrix.format) for matrix in (gemm.a, gemm.b, gemm.c, gemm.d))]
    ids, found = (c_int * _MOST_IDS)(), c_int()
    library.call("MatmulAlgoGetIds", library.handle, *types, _MOST_IDS, ids, byref(found))
    chosen = " ".join(each.name for each in plan.heuristic(MOST_FROM_THE_HEURISTIC, any_reduction=True))
    families, splits = [], sorted({*_SPLITS, *map(int, re.findall(r"split=(\d+)", chosen))})
    for number in ids[: found.value]:
        if not library.function("MatmulAlgoInit")(library.handle, *types, number, algo := _Algo()):
            families.append(_configurations(plan, algo, splits))
    return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*families)))


def _configurations(plan: Plan, algo: Any, splits: Sequence[int]) -> Iterator[Solution]:
    library, gemm = plan.library, plan.gemm
    configure, check = library.function("MatmulAlgoConfigSetAttribute"), library.function("MatmulAlgoCheck")

    def capability(attribute: int) -> list[int]:
        values, written = (c_uint32 * 4096)(), c_size_t()
        ask = library.function("MatmulAlgoCapGetAttribute")
        ask(algo, attribute, None, c_size_t(0), byref(written))
        ask(algo, attribute, values, c_size_t(min(written.value, ctypes.sizeof(values))), byref(written))
        return list(values[: written.value // 4]) or [0]

    current: dict[str, int] = {}  # What `algo` has. Most of the many candidates differ from the last in one setting.

    def checked(settings: Mapping[str, int]) -> _Result | None:
        for name, value in settings.items():
            if current.get(name) != value:
                attribute, kind = _CONFIG[name]
                if configure(algo, attribute, byref(kind(value)), c_size_t(ctypes.sizeof(kind))):
                    current.pop(name, None)
                    return None
                current[name] = value
        result = _Result()
        if check(library.handle, plan.operation, *plan.layouts, algo, byref(result)):
            return None
        result.algo = algo
        return result if result.workspace <= plan.workspace_bytes else None

    # The library's own check does not see the operands' addresses.
    for number, matrix in enumerate((gemm.a, gemm.b, gemm.c, gemm.d)):
        if capability(_CAPS["alignment"] + number)[0] > matrix.alignment_bytes:
            return
    can = {name: capability(attribute) for name, attribute in _CAPS.items()}
    schemes = [scheme for scheme in _REDUCTIONS if can["split"][0] and can["reduce"][0] & scheme]
    # All combinations would be millions, so each tile has its settings changed one at a time.
    changes = [
        *({"split": split, "reduce": scheme} for split, scheme in itertools.product(splits, schemes)),
        *({name: value} for name in ("option", "swizzle") for value in range(1, can[name][0] + 1)),
    ]
    for tile, stages in itertools.product(can["tile"], can["stages"]):
        plain = {"tile": tile, "stages": stages, "option": 0, "swizzle": 0, "split": 1, "reduce": 0}
        found = {cluster: each for cluster in _CLUSTERS if (each := checked(plain | {"cluster": cluster}))}
        if not found:
            continue
        ignores_clusters, first = len(found) == len(_CLUSTERS), next(iter(found))
        changed = (checked(plain | {"cluster": first} | change) for change in changes)
        for result in itertools.chain([found[first]] if ignores_clusters else found.values(), filter(None, changed)):
            yield _solution(plan, result)


CUBLAS = Vendor(
    name="cuBLASLt",
    prefix="cublasLt",
    files=("libcublasLt.so.13", "libcublasLt.so.12"),
    gemm_of=_gemm,
    types={"f32": 0, "f64": 1, "f16": 2, "i8": 3, "i32": 10, "bf16": 14, "f8e4m3": 28, "f8e5m2": 29, "f4e2m1": 33},
    computes={"f16": 64, "f32": 68, "f64": 70, "i32": 72, "tf32": 77},
    epilogues={"relu": 2, "bias": 4, "bgrad": 16, "gelu": 32, "dgelu": 64, "aux": 128, "bgrada": 256, "bgradb": 512},
    scale_modes={
        ("nvfp4", "128x4"): 1,
        ("mx", "128x4"): 2,
        ("row", "none"): 3,
        ("1x128", "none"): 4,
        ("128x128", "none"): 5,
    },
    attributes={
        **{"order": 1, "batch": 5, "batch_stride": 6},
        **{"pointer_mode": 2, "transpose_first": 3, "transpose_second": 4, "epilogue": 7, "bias": 8, "aux": 11},
        **{"aux_ld": 12, "aux_stride": 13, "scale_first": 17, "scale_second": 18, "scale_c": 19, "scale_d": 20},
        **{
            "amax": 21,
            "aux_type": 22,
            "fast_acc": 25,
            "bias_type": 26,
            "scale_mode_first": 31,
            "scale_mode_second": 32,
        },
        **{"workspace": 1, "reductions": 3, "alignment_a": 5, "alignment_b": 6, "alignment_c": 7, "alignment_d": 8},
    },
    constants={"plain": 0, "transposed": 1, "row_major": 1, "alpha_vector": 4},
    statuses={
        **{1: "NOT_INITIALIZED", 3: "ALLOC_FAILED", 7: "INVALID_VALUE", 8: "ARCH_MISMATCH"},
        **{13: "EXECUTION_FAILED", 14: "INTERNAL_ERROR", 15: "NOT_SUPPORTED"},
    },
    refusals=frozenset({7, 8, 15}),
    preferences=_preferences,
    result=_Result,
    solution=_solution,
    further_solutions=_further_solutions,
)

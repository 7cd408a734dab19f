"""What the fields of a case mean as a problem."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from kernelproof.errors import InputError
from kernelproof.plan.bench_calls import (
    GEMMS,
    HARMLESS,
    HARMLESS_FIELDS,
    OFFSETS,
    BenchCall,
    arithmetic_of,
    not_a_gemm,
    overwrites_c,
    shape_of,
    solution_of,
)
from kernelproof.plan.bench_features import FEATURES, QUALIFIERS, SWIZZLED_MX, is_on
from kernelproof.plan.demands import Demands, solutions_for
from kernelproof.plan.gemm_ids import Part, raw_part
from kernelproof.plan.hipblaslt import spmm
from kernelproof.plan.hipblaslt.schema import Field
from kernelproof.plan.solutions import Solution

Spelled = dict[str, str]  # Names and values in lower case.

SHAPE = (
    "M",
    "N",
    "K",
    "transA",
    "transB",
    "batch_count",
    *(f"{kind}{x}" for kind in ("ld", "stride_") for x in "abcde"),
)
# In rocBLAS's tests, each size that is this placeholder takes the value of the field `scan`.
SCAN, _SCANNED = "scan", -999
_TYPES = ("a_type", "b_type", "c_type", "d_type", "compute_input_typea", "compute_input_typeb")
_LABELLED = (*_TYPES, "bias_type", "aux_type")
_ARITHMETIC = {
    *_TYPES,
    *FEATURES.split(),
    *QUALIFIERS.split(),
    "function",
    "compute_type",
    "alpha",
    "beta",
    "c_equal_d",
    "math_mode",
    "outofplace",
    *OFFSETS,
    *spmm.FIELDS,
}
# These say where a test runs, and how its own program judges it.
_UNSAID = """
    name category gpu_arch gpu_arch_exclude known_bug_platforms scale_type unit_check norm_check allclose_check
    ulp_check fast_check norm_check_assert
"""
# These say how thoroughly a problem is checked. `_demands` reads them.
_DEMANDS = ("requested_solution_num", "fast_check_repeat", "repeatability_check", "graph_test", "placement")
_HARMLESS = {*HARMLESS.split(), *HARMLESS_FIELDS.split(), *_UNSAID.split(), *_DEMANDS, "api"} - {"hmm", "outofplace"}
_PLACED = ("a", "b", "c", "d", "bias", "scale_alpha_vec", "scale_a", "scale_b")  # The workspace is no operand.
# Any other value of these asks for more than a plain check, whatever a file's defaults are.
NEUTRAL = {
    **dict.fromkeys(("hmm", "threads", "streams", "devices", "gsu_vector", "wgm_vector", "requires_streamk"), 0),
    **{f"order{letter}": "C" for letter in "abcd"},  # Column-major, in hipSPARSELt's tests.
    **{"fast_check_inject": -1, "a2a_world": 1},
    # A case's demands are read from the fields that differ from these.
    **{"requested_solution_num": 1, "fast_check_repeat": 1, "repeatability_check": 0, "graph_test": 0, "placement": ""},
}
# The label f8_r has meant both flavours, and the number tells which.
_FP8 = {28: "f8e4m3", 29: "f8e5m2", 1000: "f8e4m3fnuz", 1001: "f8e5m2fnuz"}
_NARROW = {"f6_r": "f6e2m3", "bf6_r": "f6e3m2", "f4_r": "f4e2m1"}


@dataclass(frozen=True, slots=True)
class Computation:
    op: str
    part: Part
    context: tuple[tuple[str, str], ...]  # What the shape's meaning depends on.
    needs: tuple[str, ...]


def is_arithmetic(name: str) -> bool:
    """A field that we do not know may change anything."""
    return name not in (*SHAPE, SCAN) and name.lower() not in _HARMLESS


def is_unknown(name: str) -> bool:
    return is_arithmetic(name) and name.lower() not in {*_ARITHMETIC, *NEUTRAL}


def with_scan(given: Mapping[str, Any]) -> dict[str, Any]:
    scan = given.get(SCAN, _SCANNED)
    return {key: scan if value == _SCANNED else value for key, value in given.items()}


def complete_shape(given: Mapping[str, Any]) -> dict[str, Any]:
    """Add the leading dimensions and strides that the generator computes, for each member of a group."""
    if isinstance(given.get("M"), tuple):
        members = [
            complete_shape({**given, **dict(zip("MNK", sizes, strict=True))})
            for sizes in zip(*(given[key] for key in "MNK"), strict=True)
        ]
        return {key: tuple(member[key] for member in members) for key in SHAPE[6:]} | dict(given)
    values = dict(given)
    m, n, k = (size if isinstance(size := values.get(key), int) else 0 for key in "MNK")
    by_column = [str(values.get(key)).upper() == "N" for key in ("transA", "transB")]
    is_set = "*" not in (values.get("transA", "*"), values.get("transB", "*"))
    stored = {"a": (m, k) if by_column[0] else (k, m), "b": (k, n) if by_column[1] else (n, k)}
    batches = values.get("batch_count")
    for letter in "abcde":
        line, lines = stored.get(letter, (m, n))
        ld = values.setdefault(f"ld{letter}", (line or 1) if is_set else 0)
        strided = is_set and isinstance(ld, int) and isinstance(batches, int) and batches > 0
        values.setdefault(f"stride_{letter}", ld * lines if strided else 0)
    return values


def computation_of(values: Mapping[str, Any], changed: Spelled, fields: Mapping[str, Field]) -> Computation:
    """`values` has the arithmetic's fields, and `changed` those of them that are not at their default."""
    given = {key.lower(): _spell(fields[key], value) for key, value in values.items() if key.lower() in _ARITHMETIC}
    function = given.setdefault("function", "matmul")
    needs = {given[key] for key in _TYPES if given.get(key, "").startswith(("f8", "f6", "f4"))}
    needs |= {"tf32"} if "xf32" in given.get("compute_type", "") else set()
    if any(str(fields[key].store(values[key])) not in "012" for key in ("scaleA", "scaleB") if key in values):
        needs.add("mx")
    sparse = spmm.sparse_side(given)
    if sparse:
        given = spmm.as_matmul(given)
    elif function not in GEMMS:
        part = raw_part({"dtype": given.get("a_type", "").removesuffix("_r")}, trouble=not_a_gemm(function))
        return Computation(function, part, (("function", function),), tuple(sorted(needs)))
    if given.get("a_type", "").endswith("_r"):  # Real types ignore imaginary parts.
        given = {key: value for key, value in given.items() if key not in ("alphai", "betai")}
    if given.get("c_equal_d") == "1":
        given["c_mode"] = "inplace"
    if given.pop("outofplace", "") == "0" and function.endswith("_ex"):  # rocBLAS's tests then pass C for D too.
        given |= {"c_equal_d": "1", "d_type": given.get("c_type", "")}
    if given.get("beta") == "nan":  # It stands for 0 with NaN in C, which is how we check any C that is not to be read.
        given |= {"beta": "0", "c_mode": "inplace" if overwrites_c(given) else "separate"}
    lacking = {key: value for key, value in changed.items() if key not in _ARITHMETIC}
    if not sparse:
        lacking |= {key: changed[key] for key in spmm.FIELDS if key in changed}
    try:
        part = arithmetic_of(_call(given), lacking)
    except InputError as error:
        part = raw_part(
            {key: given[key] for key in ("a_type", "alpha", "beta") if key in given}, trouble=_invalid(error)
        )
    if sparse:
        part = replace(part, words=part.words + raw_part({"sparse": sparse}).words)
        given["sparse"] = sparse
    given["beta"] = "0" if given.get("beta", "0") in ("0", "inf", "-inf") else "1"
    keys = ["function", "beta", "c_mode", "c_equal_d", "sparse", *spmm.ORDERS]
    if is_on(given, "use_e"):
        keys.append("use_e")
    if is_on(given, "gradient"):
        keys += ["gradient", "bias_vector"]
    keys += [key for key in OFFSETS if is_on(given, key)]
    keys += [key for key in ("a_type", "b_type") if given.get(key) in _NARROW.values()]
    if given.get("scalea") == SWIZZLED_MX:
        keys.append("scalea")
    context = tuple((key, given[key]) for key in keys if key in given)
    return Computation("matmul", part, context, tuple(sorted(needs)))


def shape_part_of(shape: Spelled, context: Spelled) -> Part:
    sizes = {key: shape[key] for key in "mnk" if key in shape}
    if context["function"] not in GEMMS:
        return raw_part(sizes)
    transposes = {key: shape.get(key, "*") for key in ("transa", "transb")}
    if any("+" in size for size in sizes.values()):  # A group, which its arithmetic says we cannot check.
        return raw_part(sizes | transposes, trouble="kernelproof cannot check several sizes in one case")
    try:
        if "sparse" in context:
            shape = spmm.as_called(shape, context)
        least = complete_shape(
            {key: shape.get(key.lower()) for key in SHAPE[3:5]}
            | {key.upper(): int(size) for key, size in sizes.items()}
        )
        for key in ("lda", "ldb", "ldc") if overwrites_c(context) else ("lda", "ldb", "ldc", "ldd"):
            if int(shape.get(key, least[key])) < least[key]:
                raise InputError(f"{key}={shape[key]} is less than {least[key]}")
        return shape_of(_call(shape | context))
    except ValueError as error:
        return raw_part(sizes | transposes, trouble=_invalid(error))


def tag_of(changed: Spelled) -> str:
    """What tells a case from others of the same problem and entry."""
    words = [f"{key}={value}" for key, value in changed.items() if key not in _UNSAID.split()]
    if solution := _solution(changed):
        words.append(solution.tag)
    return ",".join(filter(None, (*words, _demands(changed).tag)))


def unmet_demand(changed: Spelled) -> str:
    """Why a case cannot be checked as these fields ask, whatever its problem is."""
    lacking = {key: changed[key] for key in ("placement", "api") if key in changed}
    if lacking.get("placement") in _PLACED:
        del lacking["placement"]
    if "internal" not in lacking.get("api", ""):  # That API takes offsets, which the tests hide in other fields.
        lacking.pop("api", None)
    return ", ".join(f"{key}={value}" for key, value in lacking.items())


def _solution(changed: Spelled) -> Solution | None:
    """The test programs ignore an index unless another field tells them to use it."""
    for library, key, by_index in (("hipblaslt", "algo_method", "2"), ("rocblas", "algo", "1")):
        if changed.get(key) == by_index:
            return solution_of(library, changed.get("solution_index", ""))
    return None


def _demands(changed: Spelled) -> Demands:
    wanted = {
        "graph": is_on(changed, "graph_test"),
        "deterministic": is_on(changed, "repeatability_check"),
        "address-carry": changed.get("placement") in _PLACED,
    }
    return Demands(
        "" if _solution(changed) else solutions_for(changed.get("requested_solution_num", "1")),
        int(changed.get("fast_check_repeat", 1)),
        tuple(name for name, is_wanted in wanted.items() if is_wanted),
    )


def _spell(field: Field, value: object) -> str:
    label = field.spell(value)
    if field.name in ("scaleA", "scaleB") and field.labels:  # Only some of the formats have a label.
        return str(field.store(value))
    if field.name.lower() not in _LABELLED:
        return label
    if "f8" in label:
        return _FP8.get(int(str(field.store(value))), label) if field.labels else label
    return "invalid" if "invalid" in label else _NARROW.get(label, label)


def _call(given: Spelled) -> BenchCall:
    return BenchCall("hipblaslt" if given["function"] == "matmul" else "rocblas", given)


def _invalid(error: Exception) -> str:
    return f"its arguments make no valid GEMM, as in a test of error handling ({str(error).partition(';')[0]})"

"""What one call of rocBLAS or hipBLASLt means as a problem. Their matrices are column-major."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from kernelproof.errors import InputError
from kernelproof.numerics.formats import Format, find_format
from kernelproof.ops import make_problem
from kernelproof.ops.key_values import parse_count, parse_scalar
from kernelproof.ops.matmul.problem import Matmul
from kernelproof.ops.schema import format_id
from kernelproof.plan.bench_features import FEATURES, QUALIFIERS, feature_keys, features_on, is_on, unfit_shape
from kernelproof.plan.bench_packing import NotStorable, packed, require_our_padding
from kernelproof.plan.case import Case
from kernelproof.plan.demands import Demands, solutions_for
from kernelproof.plan.gemm_ids import Part, arithmetic_part, join, shape_part
from kernelproof.plan.refusals import JOIN_IT
from kernelproof.plan.solutions import Solution, tagged

SYNONYMS = {
    **{"sizem": "m", "sizen": "n", "sizek": "k", "transposea": "transa", "transposeb": "transb"},
    **{"f": "function", "rocblas_function": "function", "r": "precision", "batch": "batch_count"},
    **{"swizzle_a": "swizzlea", "swizzle_b": "swizzleb", "activation": "activation_type"},
}
_FP8 = {"f8": "f8e4m3", "bf8": "f8e5m2"}
_LETTERS = {
    **{
        f"{old}{kind}_r": new + kind.strip("_").replace("ocp", "")
        for old, new in _FP8.items()
        for kind in ("", "_ocp", "_fnuz")
    },
    **{"h": "f16_r", "s": "f32_r", "d": "f64_r", "c": "f32_c", "z": "f64_c", "x": "xf32_r", "i": "i32_r"},
    **{"f6_r": "f6e2m3", "bf6_r": "f6e3m2", "f4_r": "f4e2m1"},
}
_READ = """
    function precision m n k transa transb alpha beta batch_count a_type b_type c_type d_type compute_type lda ldb
    ldc ldd stride_a stride_b stride_c stride_d any_stride c_equal_d math_mode compute_input_typea
    compute_input_typeb batch_offset_a batch_offset_b batch_offset_c batch_offset_d
"""
# These choose data, a solution or a way to time it, or qualify a feature that has a switch of its own.
HARMLESS = """
    i iters j cold_iters v verify norm_check unit_check t timing initialization algo algo_method solution_index
    requested_solution api_method workspace workspace_size user_allocated_workspace rotating flush use_gpu_timer
    device splitk wgm function_filter print_kernel_info log_function_name log_datatype adaptive atomics_allowed
    atomics_not_allowed outofplace c_noalias_d use_user_args hmm scale_type lde stride_e
    skip_slow_solution_ratio flush_batch_count flush_memory_size
"""
# Only records and test YAML have these. They name a test, or choose data, a flavour of the API or a way to time.
HARMLESS_FIELDS = """
    name category call_count solution_name kernel_name atomics_mode pad use_ext use_ext_setproblem print_solution_found
    dump_matrix integer_exact_pattern allow_no_solution fast_check_repeat tensile_solution_selection_method warmup_time
    sample_time measure_time max_measure_time noise_threshold min_iters max_iters stability_threshold stability_window
    stability_interval allclose_check ulp_check fast_check norm_check_assert res_check pointer_mode_host
    pointer_mode_device use_hipblaslt os_flags cleanup
"""
OFFSETS = tuple(f"batch_offset_{letter}" for letter in "abcd")
GEMMS = ("matmul", "gemm", "gemm_ex", "gemm_strided_batched", "gemm_strided_batched_ex")
KNOWN = frozenset(f"{_READ} {HARMLESS} {FEATURES} {QUALIFIERS}".split())
NEEDS_A_VALUE = frozenset(f"{_READ} {FEATURES}".split())  # In a record. On a command line, some are switches.
_OPTIONS_WITH_VALUES = frozenset(
    f"{_READ} {QUALIFIERS} activation_type batch_mode alphai betai flags solution_index".split()
) - {"any_stride", "c_equal_d"}


@dataclass(frozen=True, slots=True)
class BenchCall:
    library: str  # rocblas or hipblaslt: whose names and defaults the fields follow.
    fields: dict[str, str]  # In lower case, as written.
    is_command: bool = False  # Otherwise it is a record of what ran.
    solution: Solution | None = None  # If the fields do not say it.
    trouble: str = ""  # Why its line does not say enough for a check.


def to_case(call: BenchCall, source: str) -> Case:
    given = {SYNONYMS.get(key, key): value for key, value in call.fields.items()}
    for key in [key for key, value in given.items() if not value]:
        if key in (_OPTIONS_WITH_VALUES if call.is_command else NEEDS_A_VALUE):
            raise InputError(f"{key} needs a value; add one, or {JOIN_IT}")
        if call.is_command:
            given[key] = "1"
    function, precision = _function(call, given)
    given = ({"precision": precision} if precision else {}) | given
    if function not in GEMMS:
        named: dict[str, str] = {key: given[key] for key in ("m", "n", "k", "precision") if key in given}
        return Case(format_id(function, named), source, not_a_gemm(function))
    solution = call.solution or _solution(call.library, given)
    # An option that we do not know may change anything. A record also lists the fields that are off.
    unknown = {key: value for key, value in given.items() if key not in KNOWN}
    if not call.is_command:
        unknown = {key: value for key, value in unknown.items() if is_on(given, key)}
        unknown = {key: value for key, value in unknown.items() if key not in HARMLESS_FIELDS.split()}
    complete = BenchCall(call.library, given | {"function": function}, call.is_command)
    name, unsupported = join(shape_of(complete), arithmetic_of(complete, unknown))
    if call.trouble:  # Its id must differ from that of a complete line, which would otherwise count as a repeat.
        return Case(f"{name}#incomplete", source, call.trouble)
    demands = Demands(_solutions(given) if call.library == "hipblaslt" else "")
    return Case(demands.added_to(tagged(name, solution)), source, unsupported)


def _solution(library: str, given: Mapping[str, str]) -> Solution | None:
    """The one kernel that a call asks for."""
    solution = solution_of(library, given.get("solution_index", ""))
    if solution is None or library != "hipblaslt":
        return solution
    if given.get("algo_method") in ("heuristic", "all"):  # hipblaslt-bench then ignores the index.
        return None
    # These change how the solution runs, so it alone is not what the line asks for.
    tuning = [key for key in ("splitk", "wgm") if is_on(given, key)]
    return replace(solution, index="+".join([solution.index, *tuning]))


def _solutions(given: Mapping[str, str]) -> str:
    """How many solutions hipblaslt-bench runs. The count is for its heuristic alone."""
    method = given.get("algo_method", "heuristic")
    if method == "all":
        return "all"
    return solutions_for(given.get("requested_solution", "1")) if method == "heuristic" else ""


def solution_of(library: str, index: str) -> Solution | None:
    """Read a logged solution index.

    The result is None if the index leaves the choice to the library: 0 or -1 in rocBLAS, or below 0 in hipBLASLt.
    """
    if not index:
        return None
    if not re.fullmatch(r"-?[0-9]{1,19}", index):
        raise InputError(f"solution_index={index[:80]}: expected a whole number")
    leaves_the_choice = int(index) in (0, -1) if library == "rocblas" else int(index) < 0
    return None if leaves_the_choice else Solution(library, str(int(index)))


def require_room(fields: Mapping[str, str]) -> None:
    """Refuse a record with a leading dimension that no call can have had. Only the bench programs raise one."""
    m, n, k = (_count(fields, key, 0) for key in "mnk")
    stored = {"a": (m, k) if fields["transa"] == "n" else (k, m), "b": (k, n) if fields["transb"] == "n" else (n, k)}
    for letter in "abcd":
        rows, columns = stored.get(letter, (m, n))
        if columns > 1 and (ld := _count(fields, f"ld{letter}", rows)) < rows:
            raise InputError(f"ld{letter}={ld} is less than the matrix's {rows} rows; correct it, or {JOIN_IT}")


def not_a_gemm(function: str) -> str:
    return f"{function} is not a GEMM with strided batches"


def shape_of(call: BenchCall, lacking: Mapping[str, object] | None = None) -> Part:
    """The call's fields must have their usual names."""
    fields = _geometry(call, call.fields["function"], call.fields)
    unfit = unfit_shape(call.fields, fields["m"], fields["n"], fields["batch"])
    lacking = {**(lacking or {}), **unfit, **_unfit_offsets(call.fields)}
    a, b, _, _ = _matrix_types(call, call.fields)
    try:
        require_our_padding(fields, call.fields)
        return shape_part(packed(fields, {"a": find_format(a), "b": find_format(b)}), lacking)
    except NotStorable as error:
        return replace(shape_part(fields, lacking), trouble=str(error))


def _unfit_offsets(given: dict[str, str]) -> dict[str, str]:
    """Negative offsets, and two different ones for a C that is also D."""
    offsets = {key: given[key] for key in OFFSETS if is_on(given, key)}
    unfit = {key: value for key, value in offsets.items() if value.startswith("-")}
    if overwrites_c(given) and offsets.get("batch_offset_d") not in (None, offsets.get("batch_offset_c")):
        unfit["batch_offset_d"] = offsets["batch_offset_d"]
    return unfit


def arithmetic_of(call: BenchCall, lacking: dict[str, str]) -> Part:
    given = dict(call.fields)
    non_finite = {key: given.pop(key) for key in ("alpha", "beta") if given.get(key, "").lstrip("-") in ("nan", "inf")}
    fields, types = _types(call, given)
    fields |= {key: given[key] for key in ("alpha", "beta") if key in given} | {"c": _c_mode(call.fields)}
    features, dtype, out = features_on(given), fields["dtype"], fields["out"]
    if features and isinstance(dtype, Format) and isinstance(out, Format):
        dtypes = dtype, dtype_b if isinstance(dtype_b := fields.get("dtype_b"), Format) else dtype
        keys, done = feature_keys(given, dtypes, out, has_c=fields["c"] != "none")
        if _is_valid(fields | keys):
            fields, features = fields | keys, {key: value for key, value in features.items() if key not in done}
        else:
            features |= {key: given[key] for key in ("bias_type", "bias_axis") if key in given and "bias" in keys}
    return arithmetic_part(fields, types | non_finite | features | lacking)


def _is_valid(fields: Mapping[str, object]) -> bool:
    try:
        return isinstance(make_problem("matmul", {"m": 1, "n": 1, "k": 1, **fields}), Matmul)
    except InputError:
        return False


def _c_mode(given: dict[str, str]) -> str:
    beta = given.get("beta", "0")
    has_c = beta.startswith("(") or (beta.lstrip("-") not in ("nan", "inf") and _scalar(given, "beta", 0))
    return given.get("c_mode") or ("none" if not has_c else "inplace" if overwrites_c(given) else "separate")


def overwrites_c(given: Mapping[str, str]) -> bool:
    """Plain GEMM has no D."""
    return given["function"] in ("gemm", "gemm_strided_batched") or is_on(given, "c_equal_d")


def _function(call: BenchCall, given: dict[str, str]) -> tuple[str, str]:
    """Split a function's name into the name without the type's letter, and that letter if it has one."""
    if call.library == "hipblaslt":
        return given.get("function", "matmul"), ""
    name = given.get("function", "gemv")  # rocblas-bench's own default.
    name = name.removeprefix("rocblas_").removesuffix("_64")
    return (name[1:], name[0]) if name[1:].startswith("gemm") else (name, "")


def _precision(call: BenchCall, given: Mapping[str, str]) -> str:
    """The type of whatever has none of its own."""
    if call.library == "rocblas":
        return given.get("precision", given.get("a_type")) or "f32_r"
    return given.get("precision") or "f16_r"


def _matrix_types(call: BenchCall, given: Mapping[str, str]) -> list[str]:
    names = (given.get(f"{letter}_type", _precision(call, given)) for letter in "abcd")
    return [_LETTERS.get(name, name) for name in names]


def _types(call: BenchCall, given: dict[str, str]) -> tuple[dict[str, object], dict[str, str]]:
    """The problem's keys for types and arithmetic, and the call's fields that these cannot express."""
    fallback, (a, b, c, d) = _precision(call, given), _matrix_types(call, given)
    compute = given.get("compute_type", fallback if call.library == "rocblas" else "f32_r").removeprefix("c_")
    compute = _LETTERS.get(compute, compute).replace("_fast", "").replace("_pedantic", "")
    dtype, out = find_format(a), find_format(d)
    fields: dict[str, object] = {"dtype": dtype or a, "out": out or d}
    second = find_format(b)
    mixes = b != a and dtype and second and _is_valid({"dtype": dtype, "dtype_b": second})
    fields |= {"dtype_b": second} if mixes else {}
    lacking = {"b_type": b} if b != a and not mixes else {}
    if dtype is None or out is None:
        return fields, ({} if dtype else {"dtype": a}) | lacking | ({} if out or d == a else {"out": d})
    if c != d and _scalar(given, "beta", 0):
        lacking["c_type"] = c
    for key, stored in (("compute_input_typea", a), ("compute_input_typeb", b)):
        if given.get(key, stored) not in (stored, "non-supported type", "invalid") and not _widens(given[key], stored):
            lacking[key] = given[key]
    if compute == "xf32_r" or (given.get("math_mode") == "1" and a == compute == "f32_r"):
        fields["tf32"] = int(a == "f32_r")
    elif acc := find_format(compute):
        fields["acc"] = acc
    elif not all(_widens(compute.removeprefix("f32_"), each) for each in (a, b)):  # f32_f16_r narrows f32 inputs.
        lacking["compute_type"] = compute
    if not _is_valid(fields):  # The library has this mix of types, and we do not.
        lacking["compute_type"] = compute
    return fields, lacking


def _widens(to: str, stored: str) -> bool:
    wide, narrow = find_format(_LETTERS.get(to, to)), find_format(stored)
    return bool(wide and narrow and wide.holds(narrow))


def _geometry(call: BenchCall, function: str, given: dict[str, str]) -> dict[str, Any]:
    m, n, k = (_count(given, key, 128) for key in "mnk")
    batch = _count(given, "batch_count", 1) if "batched" in function or call.library == "hipblaslt" else 1
    for key in ("transa", "transb"):
        if given.get(key, "n") not in ("n", "t", "c"):
            raise InputError(f"{key}={given[key][:80]}: expected N, T or C")
    by_column = [given.get(key, "n") == "n" for key in ("transa", "transb")]
    fields: dict[str, Any] = {"m": m, "n": n, "k": k, "batch": batch}
    fields["layout"] = "".join("nt"[flag] for flag in by_column) + "t"
    fields["c"], in_place = _c_mode(given), overwrites_c(given)
    stored = {"a": (m, k) if by_column[0] else (k, m), "b": (k, n) if by_column[1] else (n, k), "d": (m, n)}
    if fields["c"] == "separate":
        stored["c"] = (m, n)
    for letter, (line, lines) in sorted(stored.items()):
        theirs = "c" if letter == "d" and in_place else letter
        # Both programs raise what is too small, except that rocblas-bench leaves the strides of A and B alone.
        ld = fields[f"ld{letter}"] = max(_count(given, f"ld{theirs}", 0), line, 1)
        if is_on(given, offset := f"batch_offset_{theirs}") and not given[offset].startswith("-"):
            fields[f"offset_{letter}"] = _count(given, offset, 0)
        if batch > 1:
            stride = _count(given, f"stride_{theirs}", ld * lines)
            kept = not call.is_command or is_on(given, "any_stride") or (call.library == "rocblas" and letter in "ab")
            fields[f"stride_{letter}"] = stride if kept and (stride or letter != "d") else max(stride, ld * lines, 1)
    return fields


def _count(given: Mapping[str, str], key: str, default: int) -> int:
    try:
        return parse_count(given[key]) if key in given else default
    except InputError as error:
        raise InputError(f"{key}={given[key][:80]}: {error}") from None


def _scalar(given: dict[str, str], key: str, default: float) -> float:
    try:
        return parse_scalar(given[key]) if key in given else default
    except InputError as error:
        raise InputError(f"{key}={given[key][:80]}: {error}") from None

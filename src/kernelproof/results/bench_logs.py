"""Judge the rows of hipblaslt-bench, rocblas-bench and TensileLite's client, which exit with 0 whatever a row shows.

A row is only as strict as its program's own check. `kernelproof run LOG` checks the same problems itself.
"""

import csv
import math
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass

from kernelproof.results.outcome import Incident, Outcome, Result
from kernelproof.results.phrases import one_line

_BENCH_TITLE = re.compile(r"\b(hipblaslt|rocblas)-Gflops\b")
_TENSILE_START = "run,problem-progress,"
_RANK = re.compile(r"\[(\d+)\]:")  # Before a header: which of the problem's solutions the row is for.
_SOLUTION = re.compile(r"--Solution index: *(-?\d+)")
_TENSILE_ROW = re.compile(r"\d+,\d+/\d+,")
_BENCH_ROW = re.compile(r"(?:\w+,)?[NTC],[NTC],")
_ERROR = re.compile(r"NO solution found|^(?:hipBLASLt status|rocBLAS|hip) error|Memory access fault", re.IGNORECASE)
# The largest relative error in the Frobenius norm that hipBLASLt's own tests accept, by the start of a type's name.
_NORM_LIMITS = {
    **{"f64": 1e-12, "f32": 1e-5, "i32": 1e-4, "f16": 0.01, "i8": 0.01, "bf16": 0.1},
    **{"f8": 0.125, "bf8": 0.25, "f4": 0.3, "f6": 0.5, "bf6": 0.5},
}
_COMPUTE_LIMITS = {"f32_bf16_r": 0.5}  # It rounds f32 inputs to bf16.
# The columns that describe a problem, each with the flag that sets it.
_VALUE_FLAGS = {
    **{name: f"-{name}" for name in "mnk"},
    **{name: f"--{name}" for name in ("transA", "transB", "batch_count", "alpha", "beta", "lda", "ldb", "ldc", "ldd")},
    **{f"{name}_type": f"--{name}_type" for name in ("a", "b", "c", "d", "compute", "activation", "bias", "aux")},
    **{f"stride_{name}": f"--stride_{name}" for name in "abcd"},
    **{"scaleA": "--scaleA", "scaleB": "--scaleB", "splitK": "--splitk", "wgm": "--wgm"},
}
_SWITCH_FLAGS = {
    **{name: f"--{name}" for name in ("scaleC", "scaleD", "amaxD", "bias_vector", "grouped_gemm")},
    **{"swizzle_a": "--swizzleA", "swizzle_b": "--swizzleB"},
}
_DEFAULTS = {"batch_count": "1", "alpha": "1", "activation_type": "none"}  # That of the others is 0.
_NOT_IN_AN_ID = re.compile(r"stride_.|aux_type|bias_type")
_NO_ROW = "a header has no row below it, as when the program dies"
_NOT_VERIFIED = "it was only timed; give the program -v to verify it"
_TENSILE_SKIPS = {
    "NO_CHECK": "it was only timed; set NumElementsToValidate to verify it",
    "DID_NOT_SATISFY_ASSERTS": "the solution is not for this problem",
    "WRONG_HARDWARE": "the solution is not for this chip",
}


@dataclass(frozen=True, slots=True)
class _Header:
    program: str  # hipblaslt, rocblas or tensile.
    columns: list[str]
    rank: int = 0


def read_bench_log(log: str, suite: str) -> tuple[list[Result], list[Incident]] | None:
    """Return a test for each row, and the errors outside rows. The result is None if the log has no table."""
    if not (_TENSILE_START in log or _BENCH_TITLE.search(log)):
        return None
    results: list[Result] = []
    incidents: dict[str, Incident] = {}
    header: _Header | None = None
    awaits_row = is_repeated = False
    lines = [line.strip() for line in log.split("\n") if line.strip()]
    for number, line in enumerate(lines):
        if found := _header_of(line):
            if awaits_row:
                incidents[_NO_ROW] = Incident(suite, _NO_ROW)
            header, awaits_row = found, True
            is_repeated = number > 0 and lines[number - 1].startswith("Winner:")
        elif header and _is_row(line, header, follows_header=awaits_row):
            awaits_row = False
            solution = _SOLUTION.match("".join(lines[number + 1 : number + 2]))
            if not is_repeated:
                results.append(_judge(line, header, solution[1] if solution else None, suite))
        elif _ERROR.search(line):
            incidents.setdefault(line, Incident(suite, f"the log says: {one_line(line)}"))
    if header is None:
        return None
    if awaits_row:
        incidents[_NO_ROW] = Incident(suite, _NO_ROW)
    return results, list(incidents.values())


def _header_of(line: str) -> _Header | None:
    if line.startswith(_TENSILE_START):
        return _Header("tensile", _cells(line))
    if not ("," in line and (title := _BENCH_TITLE.search(line))):
        return None
    if rank := _RANK.match(line):
        return _Header(title[1], _cells(line[rank.end() :]), int(rank[1]))
    return _Header(title[1], _cells(line))


def _is_row(line: str, header: _Header, *, follows_header: bool) -> bool:
    """Whether a line is a row of the table, even one that is cut short."""
    if header.program == "tensile":
        return bool(_TENSILE_ROW.match(line))
    return (
        bool(_BENCH_ROW.match(line)) or line.count(",") >= len(header.columns) - 1 or (follows_header and "," in line)
    )


def _cells(line: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line]))]
    except csv.Error:  # A cell is longer than any real one.
        return [line]


def _judge(line: str, header: _Header, solution: str | None, suite: str) -> Result:
    cells = _cells(line)
    row = dict(zip(header.columns, cells, strict=False))
    if header.program == "tensile":
        test = " ".join(row.get(name, "") for name in ("operation", "problem-sizes", "solution")).strip() or cells[1]
    else:
        test = _bench_id(row, header)
    # Tensile's client may be interrupted by other output after it has printed its verdict.
    is_whole = "validation" in row if header.program == "tensile" else len(cells) == len(header.columns)
    if not is_whole:
        outcome, reason = Outcome.CRASHED, f"its row has {len(cells)} of {len(header.columns)} columns"
    elif header.program == "tensile":
        outcome, reason = _tensile_verdict(row["validation"])
    else:
        outcome, reason = _bench_verdict(row)
    if outcome in (Outcome.PASSED, Outcome.SKIPPED):
        return Result(suite, test, outcome, reason)
    rerun = _bench_command(row, solution) if header.program == "hipblaslt" and is_whole else ""
    return Result(suite, test, outcome, reason, f"{','.join(header.columns)}\n{line}", rerun=rerun)


def _tensile_verdict(word: str) -> tuple[Outcome, str]:
    if word == "PASSED":
        return Outcome.PASSED, ""
    if word in _TENSILE_SKIPS:
        return Outcome.SKIPPED, _TENSILE_SKIPS[word]
    return Outcome.FAILED, f"its validation is {one_line(word) or 'empty'}"


def _bench_verdict(row: Mapping[str, str]) -> tuple[Outcome, str]:
    if "failed" in (row.get("atol"), row.get("rtol")):
        return Outcome.FAILED, "no atol and rtol up to 0.1 cover its errors"
    errors = {name: text for name, text in row.items() if name.startswith("norm_error")}
    limit = _norm_limit(row)
    for name, text in errors.items():
        try:
            error = abs(float(text))
        except ValueError:
            error = math.nan
        if not math.isfinite(error):
            return Outcome.FAILED, f"its {name} is {one_line(text) or 'empty'}"
        if limit is not None and error >= limit:
            return Outcome.FAILED, f"its {name} is {text}, and hipBLASLt's tests allow these types less than {limit:g}"
    if errors and limit is not None:
        return Outcome.PASSED, ""
    if re.fullmatch(r"[\d.]+(?:e-\d+)?", row.get("atol", "")):
        return Outcome.PASSED, ""
    return Outcome.SKIPPED, "the row does not name types for which a limit is known" if errors else _NOT_VERIFIED


def _norm_limit(row: Mapping[str, str]) -> float | None:
    """Return the limit of the narrowest type among the inputs and the output."""
    limits = [_NORM_LIMITS.get(row.get(f"{name}_type", "").partition("_")[0]) for name in "abd"]
    if None in limits:
        return None
    return max(*filter(None, limits), _COMPUTE_LIMITS.get(row.get("compute_type", ""), 0))


def _settings(row: Mapping[str, str]) -> dict[str, str]:
    """Return the columns that describe the problem, but for those that have their default."""
    known = {name.lower() for name in (*_VALUE_FLAGS, *_SWITCH_FLAGS, "function")}
    settings = {name: value for name, value in row.items() if name.lower() in known and " " not in value}
    return {name: value for name, value in settings.items() if name in "mnk" or value != _DEFAULTS.get(name, "0")}


def _bench_id(row: Mapping[str, str], header: _Header) -> str:
    """Name a row by its problem. A solution's index changes from build to build, so its rank stands for it."""
    test = ",".join(f"{name}={value}" for name, value in _settings(row).items() if not _NOT_IN_AN_ID.fullmatch(name))
    return f"{test or 'row'} [{header.rank}]" if header.rank else test or "row"


def _bench_command(row: Mapping[str, str], solution: str | None) -> str:
    words = ["hipblaslt-bench"]
    for name, value in _settings(row).items():
        if name in _VALUE_FLAGS:
            words += [_VALUE_FLAGS[name], value]
        elif name in _SWITCH_FLAGS:
            words.append(_SWITCH_FLAGS[name])
    if solution:
        words += ["--algo_method", "index", "--solution_index", solution]
    return shlex.join([*words, "-v"])

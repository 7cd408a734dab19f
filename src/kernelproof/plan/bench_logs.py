"""Find the calls in `rocblas-bench` and `hipblaslt-bench` command lines, library logs and bench output."""

import csv
import re
from collections.abc import Iterator

from kernelproof.errors import InputError, about
from kernelproof.plan.bench_calls import BenchCall, to_case
from kernelproof.plan.case import Case
from kernelproof.plan.case_lists import problem_among_others
from kernelproof.plan.formats import shell_lines

_COMMAND = re.compile(r"\b(rocblas|hipblaslt)-bench(?:\.exe)?[\"']?[ \t]+(?=-|\\$)", re.IGNORECASE | re.MULTILINE)
_PROFILE = re.compile(r"^[ \t]*-[ \t]*\{[ \t]*(rocblas_)?function[ \t]*:", re.IGNORECASE | re.MULTILINE)
_HEADER = re.compile(r"\b(rocblas|hipblaslt)-Gflops\b", re.IGNORECASE)
_END_OF_COMMAND = re.compile(r"\s\d?>|[|;&<>)`]")
_GEMM_COLUMNS = ("transa", "m", "n", "k", "a_type", "b_type", "c_type", "d_type", "compute_type")
# Sizes after some other program's name, or an entry of a YAML case list.
_UNREADABLE = re.compile(r"\s-m\s+\S+\s+-n\s+\S+\s+-k\s|^(-\s*)?\{?\s*op\s*:|^-\s*\w+:\w+=", re.IGNORECASE)
_FLAG = re.compile(r"--?([a-z]\w*(?:-\w+)*)(?:=(.*))?")


def is_bench_log(text: str) -> bool:
    uncommented = re.sub(r"#.*", "", text)
    return any(pattern.search(uncommented) for pattern in (_COMMAND, _PROFILE, _HEADER))


def read_bench_log(text: str, name: str) -> Iterator[Case]:
    """Lines that are none of the three kinds are passed over, as a log has many."""
    header: tuple[str, list[str]] | None = None
    known: dict[str, list[Case]] = {}  # A library logs every call, so most lines are repeats.
    for number, line in shell_lines(text):
        source = f"{name}:{number}"
        with about(source):
            if line in known or _COMMAND.search(line):
                if line not in known:
                    known[line] = [to_case(call, source) for call in _commands(line)]
                yield from known[line]
            elif own := problem_among_others(line, source):
                yield own
            elif _UNREADABLE.search(line):
                raise InputError("this looks like a case, but is no bench command; name the program, or move it")
            elif profile := _PROFILE.match(line):
                yield to_case(BenchCall("rocblas" if profile[1] else "hipblaslt", _pairs(line.lower())), source)
            elif title := _HEADER.search(line):
                header = title[1].lower(), _columns(line)
            elif header and len(cells := _cells(line)) > 1:
                library, columns = header
                if len(cells) == len(columns):
                    yield to_case(BenchCall(library, dict(zip(columns, cells, strict=True))), source)
                elif re.fullmatch(r"[ntc]|\w*gemm\w*", cells[0]):
                    raise InputError(
                        f"this row has {len(cells)} values and its header {len(columns)}; complete or remove it"
                    )


def _commands(line: str) -> Iterator[BenchCall]:
    line = re.split(r"\s#", line.lower(), maxsplit=1)[0]
    for command in _COMMAND.finditer(line):
        yield BenchCall(command[1], _flags(line[command.end() :]), is_command=True)


def _flags(arguments: str) -> dict[str, str]:
    """A switch has an empty value."""
    flags: dict[str, str] = {}
    waiting = None
    for word in _END_OF_COMMAND.split(arguments, maxsplit=1)[0].split():
        word = word.strip("\"'")
        if (flag := _FLAG.fullmatch(word)) and word != "-inf":
            flags[flag[1]] = flag[2] or ""
            waiting = flag[1] if flag[2] is None else None
        elif waiting:
            flags[waiting], waiting = word, None
        else:
            raise InputError(f"{word[:80]!r} follows no option; remove it, or put its option before it")
    return flags


def _pairs(line: str) -> dict[str, str]:
    """Of a flow mapping. Real logs hold empty pairs, which a YAML parser refuses."""
    if "}" not in line:
        raise InputError("this profile line has no closing }; complete or remove it")
    pairs = (pair.partition(":") for pair in line[line.index("{") + 1 : line.rindex("}")].split(","))
    return {key.strip(): value.strip(" \t\"'") for key, _, value in pairs if key.strip()}


def _columns(header: str) -> list[str]:
    """A default in place of a missing column would quietly check another problem."""
    columns = _cells(re.sub(r"^\[\d+\]:", "", header))
    if len(columns) < 2:
        raise InputError("this header is not separated by commas; give the bench program's output as it was printed")
    if "transb" in columns and (missing := [name for name in _GEMM_COLUMNS if name not in columns]):
        raise InputError(f"this header has no {', '.join(missing)}; run the bench program with --log_datatype")
    return columns


def _cells(line: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line.lower().rstrip(",")]))]
    except csv.Error:  # Not a row.
        return []

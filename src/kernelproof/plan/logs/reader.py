"""Find the cases in a script or a log, where the calls of several libraries stand among other lines.

A line gives its cases, or is an error, or looks nothing like a case and is passed over.
"""

import re
from collections.abc import Iterator, Sequence

from kernelproof.errors import InputError
from kernelproof.plan.bench_calls import BenchCall, to_case
from kernelproof.plan.case import Case
from kernelproof.plan.case_lists import problem_among_others
from kernelproof.plan.formats import File
from kernelproof.plan.logs import bench_commands, bench_records, driver_commands, hipblaslt_traces, tunableop
from kernelproof.plan.logs.bench_records import Table
from kernelproof.plan.logs.builds import LatestBuild
from kernelproof.plan.logs.lines import Line, read_lines, without_comment
from kernelproof.plan.logs.suspects import PROGRAM, Suspects
from kernelproof.plan.logs.wraps import Head

_STRAY_BYTE = "\ufffd"
_ANYWHERE = (bench_commands.COMMAND, driver_commands.MIOPEN, tunableop.OPERATION, hipblaslt_traces.TRACE)
_AT_THE_START = (driver_commands.BOO, bench_records.PROFILE)
_WORD_OF_A_CALL = re.compile(r"bench|miopen|tunableop|adesc|function|gflops|conv|gemm|norm|aten::")
_ENDS_IN_A_PROGRAM = re.compile(rf"(?:{PROGRAM.pattern})(?:\.exe)?$", re.IGNORECASE)
_ROCBLAS_TRACE = re.compile(r"rocblas_\w+,")
_ROCBLAS_CALL = re.compile(r"rocblas-bench -f|rocblas_function")


def recognise(text: str) -> bool:
    return any(_start_of_call(line) is not None or bench_records.HEADER.search(line) for line in _candidates(text))


def has_suspects(text: str) -> bool:
    """Whether a file in no known format has a line that looks like a case, so that `read` can say what is wrong."""
    suspects = Suspects()
    return any(suspects.complaint(without_comment(line.text).replace(_STRAY_BYTE, "-")) for line in read_lines(text))


def read(file: File) -> Iterator[Case]:
    reader, build = _Reader(file), LatestBuild()
    if "--Solution index:" in file.text:
        file.notes.append(
            f"{file.path}: its `--Solution index` lines select nothing; give commands with --solution_index"
        )
    for line in read_lines(file.text):
        build.read(line.text)
        try:
            yield from map(build.noted_in, reader.cases_on(line))
        except InputError as error:
            raise InputError(f"{file.path}:{line.number}: {error}") from None


def _candidates(text: str) -> Iterator[str]:
    return (without_comment(line.text) for line in read_lines(text) if _WORD_OF_A_CALL.search(line.text.lower()))


def _start_of_call(line: str) -> int | None:
    if any(pattern.match(line) for pattern in _AT_THE_START):
        return 0
    return min((found.start() for pattern in _ANYWHERE if (found := pattern.search(line))), default=None)


class _Reader:
    def __init__(self, file: File) -> None:
        self._file = file
        self._known: dict[str, Sequence[Case]] = {}  # A library logs every call, so most lines are repeats.
        self._known_calls: dict[str, Case] = {}  # Nor do the addresses in a line change its call.
        self._table: Table | None = None
        self._head: Head | None = None
        self._suspects = Suspects()
        # ROCBLAS_LAYER=3 prints each call twice, and we read the other form.
        self._repeats_rocblas_traces = bool(_ROCBLAS_CALL.search(file.text))
        self._is_boo_file = "miopendriver" not in file.text.lower() and any(
            map(driver_commands.BOO.match, _candidates(file.text))
        )

    def cases_on(self, line: Line) -> Sequence[Case]:
        source = f"{self._file.path}:{line.number}"
        if self._head and self._head.plainly_goes_on_in(line):
            raise self._wrapped(self._head)
        if (cases := self._known.get(line.text)) is None:
            self._refuse_stray_bytes(without_comment(line.text))
            self._suspects.note_assignment(line.text)
            cases = self._whole_cases(line.text, source)
        if cases:
            self._known[line.text] = cases
            self._head = Head(line, cases)
            return cases
        return self._other_line(line, source)

    def _whole_cases(self, line: str, source: str) -> Sequence[Case]:
        """The cases of a line that needs no other line to be understood."""
        if own := problem_among_others(line, source):
            return [own]
        if not _WORD_OF_A_CALL.search(line.lower()):
            return []
        if call := tunableop.read_row(without_comment(line)) or bench_records.read_profile(line):
            return [self._case_of(call, source)]
        line = without_comment(line)
        if call := hipblaslt_traces.read_trace(line):
            return [self._case_of(call, source)]
        if driver_commands.BOO.match(line) and not PROGRAM.search(line):
            return driver_commands.read_boo(line, source, self._file.notes)
        cases = [self._case_of(call, source) for call in bench_commands.read_commands(line)]
        cases += driver_commands.read_miopen(line, source)
        if cases:
            self._refuse_other_commands(line)
        return cases

    def _other_line(self, line: Line, source: str) -> Sequence[Case]:
        """A part of a table, the rest of a wrapped line, a case that we cannot read, or nothing of ours."""
        text = without_comment(line.text)
        if self._repeats_rocblas_traces and _ROCBLAS_TRACE.match(text) and not self._table:
            return []
        if table := Table.of(text):
            self._table, self._head = table, None
            return []
        if self._table and (call := self._table.read_row(line.text)):
            self._head = None
            return [self._case_of(call, source)]
        if self._head and self._head.is_out_of_reach(line):
            self._head = None
        if self._head and self._head.goes_on_in(line, lambda joined: self._try(joined, source)):
            raise self._wrapped(self._head)
        if self._is_boo_file and driver_commands.OTHER_BOO.match(text):
            cases = driver_commands.read_boo(text, source, self._file.notes)
            self._head = Head(line, cases)
            return cases
        if complaint := self._suspects.complaint(text):
            raise InputError(complaint)
        if _ENDS_IN_A_PROGRAM.search(text) and "=" not in text.split()[-1]:
            self._head = Head(line, [])
        return []

    def _try(self, line: str, source: str) -> Sequence[Case]:
        """Read a line that the file does not have, and so leave no trace of it."""
        known_calls, self._known_calls = self._known_calls, {}
        try:
            return self._whole_cases(line, source)
        finally:
            self._known_calls = known_calls

    def _case_of(self, call: BenchCall, source: str) -> Case:
        if (key := repr(call)) not in self._known_calls:
            self._known_calls[key] = to_case(call, source)
        return self._known_calls[key]

    def _refuse_other_commands(self, line: str) -> None:
        """A line may run a command that we read, and then one that we cannot."""
        for command in re.split(r"[;|]|&&", line):
            if _start_of_call(command) is None and (complaint := self._suspects.complaint(command.strip())):
                raise InputError(complaint)

    def _refuse_stray_bytes(self, line: str) -> None:
        """A log may hold any bytes, but not within a case. In a Windows code page, an en dash is such a byte."""
        if _STRAY_BYTE not in line:
            return
        guess = line.replace(_STRAY_BYTE, "-")
        start = _start_of_call(guess)
        if start is None:
            is_within = bool(self._suspects.complaint(guess) or (self._head and re.match(r"\ufffd+\w+ ", line)))
        else:
            is_within = _STRAY_BYTE in line[start:]
        if is_within:
            raise InputError("this line has a byte that is not UTF-8; save the file as UTF-8")

    def _wrapped(self, head: Head) -> InputError:
        return InputError(
            f"this looks like the rest of line {head.number}, which was wrapped; join the two, end a command's first "
            "line with \\, or make this one a comment"
        )

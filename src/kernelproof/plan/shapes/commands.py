"""Find the commands in a file for IREE's BOO driver or for `MIOpenDriver`, or in MIOpen's log."""

import ast
import re
import shlex
from collections.abc import Iterator

from kernelproof.errors import InputError, about
from kernelproof.plan.case import Case
from kernelproof.plan.case_lists import problem_among_others
from kernelproof.plan.formats import File, shell_lines
from kernelproof.plan.shapes import aten, driver_calls

_DRIVER = re.compile(r"\bMIOpenDriver(?:\.exe)?[\"']?[^\S\n]+(?=[a-z])", re.IGNORECASE)
_BOO = re.compile(
    r"^[ \t]*(?:(?:conv|gemm|layernorm|bnorm)\w*(?:[ \t]+(?:-|\\)|[ \t]*$)|aten::\w+[ \t]+[\"'\[])",
    re.IGNORECASE | re.MULTILINE,
)
_LOOKS_LIKE_ONE = re.compile(r"[\w:]+\s+--?[a-z]\w*[ =]", re.IGNORECASE)
_SIZES = re.compile(r"(?:\s--?[a-zA-Z]\w*\s+\d+\b){4}")
_END_OF_COMMAND = re.compile(r"\s(?:\d?>|#\s)|[|;&]")
_LONGEST = 10_000


def recognise(text: str) -> bool:
    return bool(_DRIVER.search(re.sub(r"(?m)^[ \t]*#.*", "", text)) or _BOO.search(text))


def read(file: File) -> Iterator[Case]:
    """Other lines are passed over, as a log has many. A file of bare commands has none that look like one."""
    known: dict[str, list[Case]] = {}  # MIOpen logs every call.
    is_log = bool(_DRIVER.search(file.text))
    for number, line in shell_lines(file.text):
        source = f"{file.path}:{number}"
        with about(source):
            if line not in known:
                known[line] = _cases(line, source, file.notes, is_log=is_log)
        yield from known[line]


def _cases(line: str, source: str, notes: list[str], *, is_log: bool) -> list[Case]:
    if own := problem_among_others(line, source):
        return [own]
    drivers = [*_DRIVER.finditer(re.split(r"\s#\s", line)[0])]
    if not (drivers or _BOO.match(line) or (not is_log and _LOOKS_LIKE_ONE.match(line))):
        if _SIZES.search(line) and "-bench" not in line.lower():
            raise InputError("this looks like a case, but is no known command; name the program, or make it a comment")
        return []
    if len(line) > _LONGEST:
        raise InputError(f"this command is longer than the limit of {_LONGEST:,} characters; put one on each line")
    texts = [line[driver.end() :] for driver in drivers] or line.replace("&&", ";").split(";")
    commands = filter(None, (_END_OF_COMMAND.split(text, maxsplit=1)[0].strip(" ") for text in texts))
    return [case for command in commands for case in _of_command(command, source, notes, is_miopen=bool(drivers))]


def _of_command(command: str, source: str, notes: list[str], *, is_miopen: bool) -> list[Case]:
    is_aten = command.lower().startswith("aten::")
    try:
        name, *words = command.split("\t") if is_aten and "\t[" in command else shlex.split(command)
    except ValueError as error:
        raise InputError(f"{str(error).lower()}; quote it as a shell would") from None
    if not is_aten:
        return driver_calls.to_cases(name.lower(), words, source, is_miopen=is_miopen)
    try:
        dims, types, strides, values = map(ast.literal_eval, words[:4])
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise InputError(f"{name} needs four quoted lists: dimensions, types, strides and values") from None
    return [aten.to_case(name.lower(), dims, types, strides, values, source, notes)]

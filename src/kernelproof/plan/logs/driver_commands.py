"""Read a command for IREE's BOO driver or for `MIOpenDriver`, from a script or from MIOpen's log."""

import ast
import re
import shlex

from kernelproof.errors import InputError
from kernelproof.plan.case import Case
from kernelproof.plan.logs.shell import arguments_at, refuse_long
from kernelproof.plan.refusals import JOIN_IT, refuse_variable
from kernelproof.plan.shapes import aten, driver_calls
from kernelproof.plan.shapes.driver_calls import Dialect

MIOPEN = re.compile(r"\bMIOpenDriver(?:\.exe)?[\"']?[ \t]+(?=[\"']?[a-z$])", re.IGNORECASE)
BOO = re.compile(r"(?:conv|gemm|layernorm|bnorm)\w*[ \t]+[-$]|aten::\w+[ \t]+[\"'\[]", re.IGNORECASE)
OTHER_BOO = re.compile(r"[\w:]+\s+--?[a-z]\w*[ =]", re.IGNORECASE)  # Only in a file of BOO's commands.
_LOGGED = re.compile(r"LogCmd|\bMIOpen\(\w+\):", re.IGNORECASE)


def read_miopen(line: str, source: str) -> list[Case]:
    cases = []
    for program in MIOPEN.finditer(line):
        refuse_long(line)
        dialect = Dialect.MIOPEN_LOG if _LOGGED.search(line, 0, program.start()) else Dialect.MIOPEN
        name, *words = _split(arguments_at(line, program.end()))
        refuse_variable(name)
        cases += driver_calls.to_cases(name.lower(), words, source, dialect)
    return cases


def read_boo(line: str, source: str, notes: list[str]) -> list[Case]:
    refuse_long(line)
    cases = []
    for text in line.replace("&&", ";").split(";"):
        if text.strip().lower().startswith("aten::"):
            cases.append(_aten_case(text.strip(" "), source, notes))
        elif words := _split(arguments_at(text, 0)):
            cases += driver_calls.to_cases(words[0].lower(), words[1:], source, Dialect.BOO)
    return cases


def _aten_case(command: str, source: str, notes: list[str]) -> Case:
    name, *words = command.split("\t") if "\t[" in command else _split(command)
    try:
        dims, types, strides, values = map(ast.literal_eval, words[:4])
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise InputError(
            f"{name} needs four quoted lists: dimensions, types, strides and values; complete them, or {JOIN_IT}"
        ) from None
    return aten.to_case(name.lower(), dims, types, strides, values, source, notes)


def _split(command: str) -> list[str]:
    try:
        return shlex.split(command)
    except ValueError as error:
        raise InputError(f"{str(error).lower()}; quote it as a shell would, or {JOIN_IT}") from None

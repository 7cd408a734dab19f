"""Read the command lines of `rocblas-bench` and `hipblaslt-bench`, from a script or from a library's log."""

import re
from collections.abc import Iterator

from kernelproof.errors import InputError
from kernelproof.plan.bench_calls import HARMLESS, SYNONYMS, BenchCall
from kernelproof.plan.logs.shell import arguments_at, refuse_long
from kernelproof.plan.refusals import JOIN_IT, refuse_variable

COMMAND = re.compile(r"\b(rocblas|hipblaslt)-bench(?:\.exe)?[\"']?[ \t]+(?=[\"']?[-$]|`\w)", re.IGNORECASE)
_FILE_TOOL = re.compile(r"(?:sudo\s+)?(?:cp|mv|ln|install|scp|rsync)\s[^;&|]*$")  # The program is only a file to it.
_OPTION = re.compile(r"--?([a-z]\w*(?:-\w+)*)(?:=(.*))?")
_SWITCHES = """
    v verify any_stride bias_vector scalec scaled scalealpha_vector amaxscalea amaxscaleb amaxd use_e gradient swizzlea
    swizzleb grouped_gemm use_user_args c_equal_d hmm flush use_gpu_timer print_kernel_info log_function_name
    log_datatype adaptive atomics_allowed atomics_not_allowed outofplace c_noalias_d
"""
_IS_SWITCH = frozenset(_SWITCHES.split())
_IS_HARMLESS = frozenset(HARMLESS.split()) - {"solution_index"}


def read_commands(line: str) -> Iterator[BenchCall]:
    line = line.lower()
    for command in COMMAND.finditer(line):
        refuse_long(line)
        if not _FILE_TOOL.match(line):
            yield BenchCall(command[1], _options(arguments_at(line, command.end()), command[1]), is_command=True)


def _options(arguments: str, library: str) -> dict[str, str]:
    """By their usual names. An option with no value has an empty one."""
    options: dict[str, str] = {}
    waiting = ""
    for word in arguments.split():
        word = word.strip("\"'")
        if (option := _OPTION.fullmatch(word)) and word not in ("-inf", "-nan"):
            name, value = SYNONYMS.get(option[1], option[1]), option[2] or ""
            waiting = name if option[2] is None else ""
        elif waiting and _takes(waiting, word, library):
            name, value, waiting = waiting, word, ""
        else:
            refuse_variable(word)
            raise InputError(f"{word[:80]!r} follows no option; remove it, put its option before it, or {JOIN_IT}")
        if name not in _IS_HARMLESS:
            refuse_variable(value)
        options[name] = value
    return options


def _takes(option: str, word: str, library: str) -> bool:
    """Whether a word can be an option's value. A switch that swallowed $OPTIONS would hide what they say."""
    if library == "rocblas" and option in ("v", "verify"):
        return True
    return option not in _IS_SWITCH or word in ("0", "1", "true", "false")

"""Recognise each input, a problem, a suite or a file, and turn it into cases."""

import itertools
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from kernelproof.config.text import read_text
from kernelproof.errors import InputError, unknown
from kernelproof.ops import OPERATIONS, find_operation, parse_problem
from kernelproof.plan.bench_logs import is_bench_log, read_bench_log
from kernelproof.plan.case import MOST_CASES, Case
from kernelproof.plan.case_lists import is_problem_lines, read_problem_lines, read_yaml_cases

SUITES = tuple(dict.fromkeys(name for operation in OPERATIONS.values() for name in operation.suites))


@dataclass(frozen=True, slots=True)
class Plan:
    cases: list[Case]  # Each id once, in the order of the inputs.
    repeats: int  # How many were dropped because an earlier case had the same id.


def make_plan(inputs: Iterable[str], keyword: str | None = None) -> Plan:
    """With `keyword`, only the cases whose id contains it."""
    cases: dict[str, Case] = {}
    repeats = 0
    for case in itertools.chain.from_iterable(map(_cases, inputs)):
        if keyword and keyword not in case.id:
            continue
        repeats += case.id in cases
        # What the user asked for by name is not skipped as a suite's case may be.
        if case.id not in cases or (cases[case.id].built_in and not case.built_in):
            cases[case.id] = case
        if len(cases) > MOST_CASES:
            raise InputError(f"{case.source}: there are more cases than the limit of {MOST_CASES:,}; split the inputs")
    return Plan(list(cases.values()), repeats)


def problems(source: str | os.PathLike[str] = "smoke", /, **fields: object) -> list[str]:
    """The problems of a built-in suite or a file, for `pytest.mark.parametrize`.

    Each keyword keeps the problems whose key has that value, or one of a list of values. Defaults count, so
    `problems("edges", dtype="bf16", out="bf16", batch=1, alpha=1, c="none")` suits a kernel that does just `a @ b`.

    Raises:
        InputError: Nothing is selected, or a selected file holds a case that cannot be checked.
    """
    wanted = {key: list(value) if isinstance(value, list | tuple | set) else [value] for key, value in fields.items()}
    ops = [find_operation(str(name)) for name in wanted.pop("op", OPERATIONS)]
    spelled = {
        op: {
            key: {op.canonical(key, str(getattr(value, "__name__", value)).lower()) for value in values}
            for key, values in wanted.items()
        }
        for op in ops
    }
    selected = []
    for case in make_plan([os.fspath(source)]).cases:
        if case.problem is None:
            raise InputError(f"{case.source}: {case.unsupported}; remove the line, or use `kernelproof run`")
        if (filters := spelled.get(type(case.problem))) is not None and case.problem.matches(filters):
            selected.append(case.id)
    if not selected:
        conditions = ", ".join(f"{key}={value!r}" for key, value in fields.items())
        raise InputError(f"no problem of {source} has {conditions}; `kernelproof list {source}` shows what there is")
    return selected


def _cases(name: str) -> Iterator[Case]:
    if name.lower() in SUITES:
        for op, operation in OPERATIONS.items():
            for fields in operation.suites.get(name.lower(), tuple)():
                yield Case.of(parse_problem(f"{op}:{fields}"), name.lower(), built_in=True)
    elif os.path.exists(name):  # noqa: PTH110  Path.exists raises on a problem that is too long for a file name.
        yield from _file_cases(name)
    elif ":" in name or "=" in name or name.lower() in OPERATIONS:
        yield Case.of(parse_problem(name))
    elif "." in name or os.sep in name:
        raise InputError(f"{name}: there is no such file; give a path from the current folder")
    else:
        raise InputError(f"{name} is no file and no problem, and an {unknown('suite', name, SUITES)}")


def _file_cases(name: str) -> Iterator[Case]:
    text = read_text(Path(name))
    read = read_bench_log if is_bench_log(text) else read_problem_lines if is_problem_lines(text) else read_yaml_cases
    case = None
    for case in read(text, name):
        yield case
    if case is None:
        raise InputError(f"{name}: found no cases in it; add some, or leave the file out")

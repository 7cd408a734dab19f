"""Recognise each input, a problem, a suite or a file, and turn it into cases."""

import contextlib
import gc
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelproof.errors import InputError, unknown
from kernelproof.ops import REGISTRY, defined_suite, find_operation
from kernelproof.plan import kernelbench
from kernelproof.plan.case import MOST_CASES, Case
from kernelproof.plan.case_lists import case_of_line
from kernelproof.plan.files import open_files, read_cases
from kernelproof.plan.suites import SUITES, suite_ids


@dataclass(frozen=True, slots=True)
class Plan:
    cases: list[Case]  # Each id once, in the order of the inputs.
    repeats: int  # How many were dropped because an earlier case had the same id.
    notes: list[str]


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Cases form no cycles, and looking for some among so many would take a fifth of the time."""
    with contextlib.ExitStack() as restore:
        if gc.isenabled():
            restore.callback(gc.enable)
        gc.disable()
        yield


@_no_collection()
def make_plan(inputs: Iterable[str | list[Case]], keyword: str | None = None, includes: Sequence[Path] = ()) -> Plan:
    """Read the inputs into a plan. A `keyword` keeps only the cases whose id contains it."""
    cases: dict[str, Case] = {}
    repeats, notes = 0, list[str]()
    groups = (_cases(each, includes, notes) if isinstance(each, str) else each for each in inputs)
    for case in itertools.chain.from_iterable(groups):
        if keyword and keyword not in case.id:
            continue
        # Two files may use one name for tests that run on different chips.
        name, count = case.id, 1
        while (
            (earlier := cases.get(case.id))
            and case.origin
            and earlier.origin
            and earlier.origin.facts() != case.origin.facts()
        ):
            case = case._replace(id=f"{name}~{(count := count + 1)}")
        repeats += earlier is not None
        # What the user asked for by name is not skipped as a suite's case may be.
        if earlier is None or (earlier.built_in and not case.built_in):
            cases[case.id] = case
        if len(cases) > MOST_CASES:
            raise InputError(f"{case.source}: there are more cases than the limit of {MOST_CASES:,}; split the inputs")
    return Plan(list(cases.values()), repeats, notes)


def is_file(name: str) -> bool:
    """A built-in suite comes before a file or a folder of its name."""
    return name.lower().partition(":")[0] not in SUITES and os.path.exists(name)  # noqa: PTH110  Path.exists raises on a long problem.


def problems(source: str | os.PathLike[str] = "smoke", /, **fields: object) -> list[str]:
    """The problems of a built-in suite or a file, for `pytest.mark.parametrize`.

    Each keyword keeps the problems whose key has that value, or one of a list of values. Defaults count, so
    `problems("edges", dtype="bf16", out="bf16", batch=1, alpha=1, c="none")` suits a kernel that does just `a @ b`.
    Of a built-in suite it gives matmuls, unless `op` says otherwise; and those with scales, an epilogue or groups
    only if a keyword names such a key, or a type that needs scales. Any rarer key, such as `view_k`, must be named.

    Raises:
        InputError: Nothing is selected, or a selected file holds a case that cannot be checked.
    """
    name = os.fspath(source).lower()
    wanted = {key: list(value) if isinstance(value, list | tuple | set) else [value] for key, value in fields.items()}
    ops = [find_operation(str(op)) for op in wanted.pop("op", ["matmul"] if name in SUITES else REGISTRY)]
    spelled, errors = {}, []
    for op in ops:
        try:
            spelled[op.name] = {
                key: {op.canonical(key, str(getattr(value, "__name__", value)).lower()) for value in values}
                for key, values in wanted.items()
            }
        except InputError as error:  # Another operation may have such a key.
            errors.append(error)
    if errors and not spelled:
        raise errors[0]
    selected = []
    for case in make_plan([f"{name}:{op}" for op in spelled] if name in SUITES else [os.fspath(source)]).cases:
        if (problem := case.problem) is None:
            raise InputError(f"{case.source}: {case.unsupported}; remove the line, or use `kernelproof run`")
        filters = spelled.get(problem.name)
        filters = {} if problem.op.has_torch_reference and not fields else filters
        if filters is not None and problem.matches(filters) and (not case.built_in or problem.is_asked_for(filters)):
            selected.append(case.id)
    if not selected:
        conditions = ", ".join(f"{key}={value!r}" for key, value in fields.items())
        raise InputError(f"no problem of {source} has {conditions}; `kernelproof list {source}` shows what there is")
    return selected


def _cases(name: str, includes: Sequence[Path], notes: list[str]) -> Iterator[Case]:
    suite, colon, only = name.lower().partition(":")
    if suite in SUITES:
        for operation in [find_operation(only)] if colon else REGISTRY.values():
            yield from (Case(each, name.lower(), built_in=True) for each in suite_ids(operation, suite))
    elif (defined := defined_suite(name)) is not None:
        yield from (Case.of(each, name, built_in=True) for each in defined)
    elif is_file(name) and (models := kernelbench.cases_in(Path(name))):
        yield from models
    elif is_file(name) and name.endswith(".py"):
        raise InputError(f"{name}: name a problem that it defines, as in {name}:NAME")
    elif is_file(name):
        case = None
        for kind, file in open_files(Path(name), includes, notes):
            for case in read_cases(kind, file):
                yield case
        if case is None:
            raise InputError(f"{name}: found no cases in it; add some, or leave it out")
    elif ":" in name or "=" in name or name.lower() in REGISTRY:
        yield case_of_line(name)
    elif "." in name or os.sep in name:
        raise InputError(f"{name}: there is no such file; give a path from the current folder")
    else:
        raise InputError(f"{name} is neither a file nor a problem, and is an {unknown('suite', name, SUITES)}")

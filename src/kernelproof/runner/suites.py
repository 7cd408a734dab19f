"""From what the user named to drivers."""

import collections
import dataclasses
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kernelproof.config.text import split_words
from kernelproof.errors import InputError, SetupError, about, note
from kernelproof.numerics.declarations import parse_declarations
from kernelproof.plan.case import Case
from kernelproof.plan.setting import Setting
from kernelproof.runner.driver import Driver
from kernelproof.runner.drivers.gtest import GtestDriver, find_programs
from kernelproof.runner.drivers.pytest import PytestDriver
from kernelproof.runner.standby import Choice

if TYPE_CHECKING:
    from kernelproof.runner.drivers.cases import CasesDriver


@dataclass(frozen=True, slots=True, kw_only=True)
class Suites:
    """What a command line has asked to run."""

    inputs: Sequence[str]
    includes: Sequence[Path]
    backends: Sequence[str]
    device: str | None
    arrays: str | None
    options: dict[str, str | int]
    declare: Sequence[str]
    gtests: Sequence[str]
    gtest_filter: str | None
    gtest_arguments: str
    ctests: Sequence[Path]
    ctest_arguments: str
    pytests: Sequence[str]
    python: str | None
    cwd: Path | None

    @property
    def python_of_cases(self) -> str | None:
        """The interpreter of the kernel cases, unless it is ours. Beside a pytest suite, `--python` is that one's."""
        return None if self.pytests else self.python

    @property
    def has_programs(self) -> bool:
        """Whether it names any tests of the user's own."""
        return bool(self.gtests or self.ctests or self.pytests)


def select_cases(
    inputs: Sequence[str | list[Case]], includes: Sequence[Path], keyword: str | None = None
) -> list[Case]:
    from kernelproof.plan.inputs import make_plan  # Brings NumPy, which a gtest or pytest run should not wait for.

    if not inputs:
        raise InputError(
            "there is nothing to check; give a problem, a file or a suite, as in: kernelproof run smoke. "
            "To run a job file that is not named kernelproof.yaml, give its path"
        )
    plan = make_plan(inputs, keyword, includes)
    for text in plan.notes:
        note(text)
    if not plan.cases:
        raise SetupError(f"no case's id contains {keyword!r}; `kernelproof list` without -k shows the ids")
    if plan.repeats:
        note(
            f"{plan.repeats:,} of the {plan.repeats + len(plan.cases):,} cases repeat an earlier one, and are left out"
        )
    return plan.cases


def make_drivers(suites: Suites, setting: Setting) -> list[Driver]:
    """Return the drivers in the order in which they run: kernel cases, gtest programs, CTest, pytest."""
    if suites.cwd and not suites.cwd.is_dir():
        raise InputError(f"--cwd {suites.cwd}: there is no such folder")
    drivers: list[Driver] = []
    if suites.inputs or not suites.has_programs:
        of_cases = cases_drivers(
            select_cases(suites.inputs, suites.includes),
            backends=suites.backends,
            device=suites.device,
            arrays=suites.arrays,
            options=suites.options,
            declare=suites.declare,
        )
        python = suites.python_of_cases or sys.executable
        drivers += [dataclasses.replace(driver, python=python, chip_files=setting.chip_files) for driver in of_cases]
    arguments = _words("--gtest-args", suites.gtest_arguments)
    drivers += gtest_drivers(suites.gtests, arguments, suites.gtest_filter, suites.cwd, setting)
    for number, folder in enumerate(dict.fromkeys(suites.ctests), 1):
        from kernelproof.runner.drivers.ctest import CtestDriver

        name = "ctest" if number == 1 else f"ctest-{number}"
        drivers.append(CtestDriver(name, folder, _words("--ctest-args", suites.ctest_arguments)))
    for number, text in enumerate(dict.fromkeys(suites.pytests), 1):
        name = "pytest" if number == 1 else f"pytest-{number}"
        drivers.append(PytestDriver(name, _words("--pytest", text), suites.python or sys.executable, suites.cwd))
    return drivers


def gtest_drivers(
    programs: Sequence[str], arguments: tuple[str, ...], gtest_filter: str | None, cwd: Path | None, setting: Setting
) -> list[GtestDriver]:
    """Return a driver for each program, or each match of a pattern. The filter may name a category."""
    variables: tuple[tuple[str, str], ...] = ()
    if gtest_filter:
        from kernelproof.plan.categories import find_category  # It brings YAML, which a plain run does not need.

        if category := find_category(gtest_filter, lambda: setting.host_target.chip.name):
            gtest_filter, variables = category.filter, category.variables
            arguments = (*category.arguments, *arguments)
    programs = find_programs(programs)
    # The bare name where it will do, so that shards agree wherever their build lies.
    counts = collections.Counter(Path(program).name for program in programs)
    names = [Path(program).name if counts[Path(program).name] == 1 else program for program in programs]
    return [
        GtestDriver(name, program, arguments, gtest_filter, cwd, variables)
        for name, program in zip(names, programs, strict=True)
    ]


def cases_drivers(
    cases: Sequence[Case],
    *,
    backends: Sequence[str],
    device: str | None,
    arrays: str | None,
    options: Mapping[str, str | int],
    declare: Sequence[str],
) -> "list[CasesDriver]":
    from kernelproof.runner.drivers.cases import CasesDriver
    from kernelproof.verify.options import Options, parse_requirements

    lists = {"declare": parse_declarations(declare), "require": parse_requirements(str(options.get("require", "")))}
    checked = dataclasses.asdict(Options(**{**options, **lists}))  # type: ignore[arg-type]
    given = {name: value for name, value in checked.items() if value or name == "seed"}
    by_id = {case.id: case for case in cases}
    for name in by_id:
        require_kernel(name, backends)
    names: list[str | None] = [*dict.fromkeys(backends)] or [None]
    return [
        CasesDriver(
            backend or "the backend",
            _for_one_kernel(backend, by_id) if backend and ".py:" in backend else by_id,
            Choice(backend, device, arrays),
            given,
            arrays,
        )
        for backend in names
    ]


def require_kernel(problem: str, backends: Sequence[str | None]) -> None:
    """Refuse a defined problem without a backend, since the default one would check its reference against itself."""
    from kernelproof.ops import is_in_file

    if not any(backends) and is_in_file(problem):
        raise InputError(f"{problem} needs a kernel to check; give --backend FILE.py:FUNC")


def _for_one_kernel(backend: str, cases: dict[str, Case]) -> dict[str, Case]:
    """Keep only the matmuls of a built-in suite for a user's function, which can implement only one operation."""
    kept = {
        name: case
        for name, case in cases.items()
        if not case.built_in or ":" in case.source or name.startswith("matmul:")
    }
    if suite := next((case.source for name, case in cases.items() if name not in kept), None):
        note(
            f"{backend} is checked only on the matmuls of {suite}; "
            f"for another operation, name it, as in {suite}:attention"
        )
    return kept


def _words(flag: str, text: str) -> tuple[str, ...]:
    with about(f"{flag} {text!r}"):
        return split_words(text)

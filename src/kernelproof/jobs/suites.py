"""Run a step that has tests: turn its keys into the drivers and the request that the runner takes."""

import dataclasses
import math
import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from kernelproof.config.job import Build, Cases, Ctest, Foreign, Fuzz, Gtest, Job, Kernels, Pytest, Tests
from kernelproof.errors import ExitCode, InputError, SetupError
from kernelproof.jobs.schedule import inline_cases
from kernelproof.jobs.steps import Task
from kernelproof.jobs.variables import check_chip_again, expanded
from kernelproof.plan.case import Case
from kernelproof.plan.setting import Setting, today
from kernelproof.results.outcome import Outcome
from kernelproof.runner.driver import Driver
from kernelproof.runner.rerun import RerunSetting
from kernelproof.runner.suites import cases_drivers, select_cases

if TYPE_CHECKING:
    from kernelproof.runner.drivers.cases import CasesDriver
    from kernelproof.runner.run_suites import Request


def run_tests(task: Task, step: Tests, setting: Setting, out: Path, warn: Callable[[str], None]) -> ExitCode:
    from kernelproof.runner.batch import Limits
    from kernelproof.runner.run_suites import Request, run_suites
    from kernelproof.runner.sharing import Sharing

    host, options = expanded(task.job.host, os.environ), task.options
    foreign = step if isinstance(step, Foreign) else None
    lock = task.job_folder / host.gpu_lock if host.gpu_lock and not isinstance(step, Build) else None

    def check_variables(variables: Mapping[str, str]) -> None:
        try:
            for text in check_chip_again({**os.environ, **variables}, os.environ, task.job.target, setting.chips):
                warn(text)
        except SetupError as error:
            raise SetupError(f"a rule's override: {error}") from None

    request = Request(
        check_variables=check_variables,
        needs_kernels=foreign.needs_kernels if foreign else True,
        sharing=Sharing(step.workers or 1, host.runners, not isinstance(step, Build), lock),
        limits=Limits(step.timeout, foreign.startup_timeout, foreign.harmless_exit)
        if foreign
        else Limits(step.timeout),
        setting=setting,
        keyword=step.keyword or options.keyword,
        selects=options.selects,
        allows_empty_suites=options.is_trial,
        shard=options.shard,
        repeat=foreign.repeat if foreign else 1,
        out=out,
        resume=True,
        loads=Path(foreign.loads) if foreign and foreign.loads else None,
        allowed=list(map(Outcome, step.allow)),
        triage_runs=0 if isinstance(step, Build) else step.triage,
        max_failures=step.max_failures,
        rerun=RerunSetting([*task.job.env, *step.env], step.cwd),
        warn=warn,
        is_a_step=True,
    )
    if isinstance(step, Fuzz) and options.tests is None:
        return _search(task, step, request)
    return run_suites(_drivers(task, step, setting), request)


def _search(task: Task, step: Fuzz, request: "Request") -> ExitCode:
    from kernelproof.runner.fuzz.command import fuzz
    from kernelproof.runner.fuzz.hunt import Extent

    if task.options.keyword:
        raise InputError(
            "a fuzz step has no list of tests for -k to choose from; to check one problem, put it in a cases step"
        )
    seed = _seed_of(step, task)
    extent = Extent(step.for_ or math.inf, step.count or math.inf, (step.memory or math.inf) * 2**20)
    print(f"the seed is {seed}", flush=True)
    drivers, request = _cases_drivers(step, task, request.setting, [], seed), dataclasses.replace(request, seed=seed)
    return fuzz(step.fuzz, drivers, extent, request, chooses_workers=not step.workers, scripts=task.options.scripts)


def _seed_of(step: Fuzz, task: Task) -> int:
    if step.seed is not None:
        return step.seed
    return int(today().strftime("%Y%m%d")) if task.is_nightly else 0


def _drivers(task: Task, step: Tests, setting: Setting) -> list[Driver]:
    if isinstance(step, Gtest):
        from kernelproof.runner.suites import gtest_drivers

        return [
            dataclasses.replace(driver, name=step.name if step.is_one_program else f"{step.name}/{driver.name}")
            for driver in gtest_drivers(step.gtest, step.args, step.filter, None, setting)
        ]
    if isinstance(step, Ctest):
        from kernelproof.runner.drivers.ctest import CtestDriver

        return [CtestDriver(step.name, Path(step.ctest), step.args)]
    if isinstance(step, Pytest):
        from kernelproof.runner.drivers.pytest import PytestDriver

        python = step.python or _python_of_the_job(task) or sys.executable
        print(f"the interpreter is {python}", flush=True)
        return [PytestDriver(step.name, step.pytest, python)]
    if isinstance(step, Build):
        from kernelproof.plan.recipes import Asked
        from kernelproof.runner.build import build_driver, default_cache

        asked = Asked(
            step.target or task.job.gpu_targets, step.flags, step.require, [], lambda: str(setting.host_target)
        )
        objects = Path(step.objects) if step.objects else None
        driver = build_driver(list(map(Path, step.build)), asked, objects, default_cache(), setting.chips)
        driver.name = step.name
        return [driver]
    if isinstance(step, Fuzz):  # Its failures are rerun as a list of cases.
        problems = sorted({test for _, test in task.options.tests or ()})
        return [*_cases_drivers(step, task, setting, select_cases(problems, []), _seed_of(step, task))]
    assert isinstance(step, Cases)
    cases = select_cases(inline_cases(step, task.job), list(map(Path, step.include)))
    return [*_cases_drivers(step, task, setting, cases, step.seed)]


def _python_of_the_job(task: Task) -> str | None:
    """Return the interpreter of the venv that the job has made or activated, if it has one."""
    venv = os.environ.get("VIRTUAL_ENV")
    return f"{venv}/bin/python" if venv and venv != task.outer_venv else None


def _python_for_cases(step: Kernels, task: Task) -> str:
    if step.python:
        return step.python
    python = _python_of_the_job(task)
    has_torch = "import importlib.util, sys; sys.exit(importlib.util.find_spec('torch') is None)"
    if python and Path(python).exists() and not subprocess.run([python, "-c", has_torch], check=False).returncode:
        return python
    return sys.executable


def _cases_drivers(
    step: Kernels, task: Task, setting: Setting, cases: Sequence[Case], seed: int
) -> "list[CasesDriver]":
    job, python = task.job, _python_for_cases(step, task)
    if python != sys.executable:
        print(f"the interpreter is {python}", flush=True)
    # On a GPU's lane, a quiet fall-back to the CPU would be green and check nothing.
    on_gpu = job.gpu_targets and step.backend != ("numpy",) and step.arrays != "numpy"
    drivers = cases_drivers(
        cases,
        backends=step.backend,
        device=step.device or ("cuda" if on_gpu else None),
        arrays=step.arrays,
        options={
            "repeat": step.repeat,
            "seed": seed,
            "solutions": step.solutions,
            "require": " ".join(step.require),
        },
        declare=step.declare,
    )
    return [
        dataclasses.replace(
            driver,
            label=f"{step.name}/{driver.name}" if len(drivers) > 1 else step.name,
            python=python,
            chip_files=setting.chip_files,
            needs_gpu=_needs_gpu(driver.choice.backend, step, job),
        )
        for driver in drivers
    ]


def _needs_gpu(backend: str | None, step: Kernels, job: Job) -> bool:
    """Whether the CPU would only be a fall-back. NumPy always runs there, and a user's own function may."""
    if step.device or job.target:
        return False
    if step.arrays:
        return step.arrays == "torch"
    return backend is None or (backend.startswith("torch") and ".py:" not in backend)

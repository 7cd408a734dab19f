"""A step that has tests, as the drivers and the request of a run."""

import dataclasses
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from kernelproof.config.job import Build, Cases, Foreign, Gtest, Job, Pytest, Tests
from kernelproof.errors import ExitCode, SetupError
from kernelproof.jobs.chip import check_chip_again
from kernelproof.jobs.order import Order
from kernelproof.jobs.planning import gpu_targets, inline_cases
from kernelproof.jobs.variables import expanded
from kernelproof.plan.setting import Setting
from kernelproof.results.outcome import Outcome
from kernelproof.runner.driver import Driver


def run_tests(order: Order, step: Tests, setting: Setting, out: Path, warn: Callable[[str], None]) -> ExitCode:
    from kernelproof.runner.batch import Limits
    from kernelproof.runner.run_suites import Request, run_suites
    from kernelproof.runner.sharing import Sharing

    host, foreign = expanded(order.job.host, os.environ), step if isinstance(step, Foreign) else None
    lock = order.root / host.gpu_lock if host.gpu_lock and not isinstance(step, Build) else None

    def check_variables(variables: Mapping[str, str]) -> None:
        try:
            for text in check_chip_again({**os.environ, **variables}, os.environ, order.job.target, setting.chips):
                warn(text)
        except SetupError as error:
            raise SetupError(f"a rule's override: {error}") from None

    request = Request(
        check_variables=check_variables,
        needs_kernels=foreign.needs_kernels if foreign else True,
        sharing=Sharing(step.workers, host.runners, not isinstance(step, Build), lock),
        limits=Limits(step.timeout, *((foreign.startup_timeout, foreign.harmless_exit) if foreign else ())),
        setting=setting,
        keyword=step.keyword,
        out=out,
        loads=Path(foreign.loads) if foreign and foreign.loads else None,
        allowed=list(map(Outcome, step.allow)),
        triage_runs=0 if isinstance(step, Build) else step.triage,
        warn=warn,
        is_a_step=True,
    )
    return run_suites(_drivers(order, step, setting), request)


def _drivers(order: Order, step: Tests, setting: Setting) -> list[Driver]:
    if isinstance(step, Gtest):
        from kernelproof.runner.drivers.gtest import GtestDriver

        return [GtestDriver(step.name, step.gtest, step.args, step.filter)]
    if isinstance(step, Pytest):
        from kernelproof.runner.drivers.pytest import PytestDriver

        venv = os.environ.get("VIRTUAL_ENV")
        python = step.python or (f"{venv}/bin/python" if venv and venv != order.outer_venv else sys.executable)
        print(f"the interpreter is {python}", flush=True)
        return [PytestDriver(step.name, step.pytest, python)]
    if isinstance(step, Build):
        from kernelproof.plan.recipes import Asked
        from kernelproof.runner.build import build_driver, default_cache

        asked = Asked(
            step.target or gpu_targets(order.job), step.flags, step.require, [], lambda: str(setting.host_target)
        )
        objects = Path(step.objects) if step.objects else None
        driver = build_driver(list(map(Path, step.build)), asked, objects, default_cache(), setting.chips)
        driver.name = step.name
        return [driver]
    assert isinstance(step, Cases)
    return _cases_drivers(step, order.job)


def _cases_drivers(step: Cases, job: Job) -> list[Driver]:
    from kernelproof.runner.suites import cases_drivers, select_cases

    # On a GPU's lane, a quiet fall-back to the CPU would be green and check nothing.
    on_gpu = gpu_targets(job) and step.backend != ("numpy",) and step.arrays != "numpy"
    drivers = cases_drivers(
        select_cases(inline_cases(step, job), list(map(Path, step.include))),
        backends=step.backend,
        device=step.device or ("cuda" if on_gpu else None),
        arrays=step.arrays,
        options={
            "repeat": step.repeat,
            "seed": step.seed,
            "solutions": step.solutions,
            "require": " ".join(step.require),
        },
        declare=step.declare,
    )
    return [
        dataclasses.replace(
            each,
            label=f"{step.name}/{each.name}" if len(drivers) > 1 else step.name,
            needs_gpu=_needs_gpu(each.choice.backend, step, job),
        )
        for each in drivers
    ]


def _needs_gpu(backend: str | None, step: Cases, job: Job) -> bool:
    """Whether the CPU would only be a fall-back. NumPy always runs there, and a user's own function may."""
    if step.device or job.target:
        return False
    if step.arrays:
        return step.arrays == "torch"
    return backend is None or (backend.startswith("torch") and ":" not in backend)

"""Our own steps, each in a process that has the job's environment: `python -m ... ORDER`."""

import dataclasses
import os
import pickle
import sys
from dataclasses import dataclass
from pathlib import Path

import msgspec

from kernelproof.config.job import Audit, Build, Cases, Foreign, Gtest, Job, Pytest, Step, Tests
from kernelproof.errors import ExitCode, KernelproofError, SetupError
from kernelproof.results.outcome import Outcome
from kernelproof.run.driver import Driver
from kernelproof.workflows.job.planning import CompilerStep, MachineStep, SdkStep, gpu_targets, inline_cases, setting_of
from kernelproof.workflows.job.variables import EXPORTS, expanded
from kernelproof.workflows.setting import Setting

ANSWER, RUN = "answer.json", "run"  # Beside the order.


@dataclass(frozen=True, slots=True)
class Order:
    job: Job
    step: Step
    root: Path  # The job file's folder.
    venv: Path
    is_nightly: bool


class Answer(msgspec.Struct):
    error: str = ""
    warnings: list[str] = []
    rules: dict[str, bool] = {}  # Those in force, by place, and whether they matched a test.


def perform(order: Order, folder: Path, answer: Answer) -> ExitCode:
    job, step = order.job, order.step
    setting = setting_of(job, Path(os.path.relpath(order.root)))
    if isinstance(step, Tests):
        code = _run_tests(order, step, setting, folder / RUN)
        answer.rules = setting.rulebook.usage()
        return code
    if isinstance(step, Audit):
        return _audit(step, job, setting)
    if isinstance(step, MachineStep):
        answer.warnings = _check_machine(job, setting)
    elif isinstance(step, SdkStep) and job.sdk:
        from kernelproof.ci.sdk import install

        install(expanded(job.sdk, os.environ), order.venv, is_nightly=order.is_nightly)
        _export(
            {
                "VIRTUAL_ENV": str(order.venv),
                "PATH": f"{order.venv / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
            }
        )
    elif isinstance(step, CompilerStep) and job.compiler:
        from kernelproof.ci.sdk import compiler_warning

        answer.warnings = list(filter(None, [compiler_warning(job.compiler)]))
    return ExitCode.GOOD


def _export(variables: dict[str, str]) -> None:
    Path(os.environ[EXPORTS]).write_text("".join(f"{name}={value}\n" for name, value in variables.items()))


def _check_machine(job: Job, setting: Setting) -> list[str]:
    from kernelproof.workflows.doctor import examine

    found = examine(os.environ, setting.chips, wanted=job.target, one_gpu=job.host.one_gpu)
    if found.refusals:
        raise SetupError("; also, ".join(f"{each.text}; {each.fix}" for each in found.refusals))
    print(f"the target is {', '.join(map(str, found.targets))}")
    _export(found.export)
    return [f"{each.text}; {each.fix}" for each in found.warnings]


def _audit(step: Audit, job: Job, setting: Setting) -> ExitCode:
    from kernelproof.binaries.audit import audit, wanted_targets
    from kernelproof.report.binaries import audit_lines

    found = audit(Path(step.audit), setting.chips, wanted_targets(step.target or gpu_targets(job), setting.chips))
    print(*found.notes, *audit_lines(found, types=False), sep="\n")
    return ExitCode.FINDINGS if found.findings else ExitCode.GOOD


def _run_tests(order: Order, step: Tests, setting: Setting, out: Path) -> ExitCode:
    from kernelproof.run.batch import Limits
    from kernelproof.run.sharing import Sharing
    from kernelproof.workflows.run_suites import Request, run_suites

    host, foreign = expanded(order.job.host, os.environ), step if isinstance(step, Foreign) else None
    lock = order.root / host.gpu_lock if host.gpu_lock and not isinstance(step, Build) else None
    request = Request(
        sharing=Sharing(step.workers, host.runners, not isinstance(step, Build), lock),
        limits=Limits(step.timeout, *((foreign.startup_timeout, foreign.harmless_exit) if foreign else (600, ()))),
        setting=setting,
        keyword=step.keyword,
        out=out,
        loads=Path(foreign.loads) if foreign and foreign.loads else None,
        allowed=list(map(Outcome, step.allow)),
        triage_runs=0 if isinstance(step, Build) else step.triage,
        is_a_step=True,
    )
    return run_suites(_drivers(order, step, setting), request)


def _drivers(order: Order, step: Tests, setting: Setting) -> list[Driver]:
    if isinstance(step, Gtest):
        from kernelproof.run.gtest import GtestDriver

        return [GtestDriver(step.name, step.gtest, step.args, step.filter)]
    if isinstance(step, Pytest):
        from kernelproof.run.pytest_driver import PytestDriver

        python = step.python or (str(order.venv / "bin/python") if order.job.sdk else sys.executable)
        return [PytestDriver(step.name, step.pytest, python)]
    if isinstance(step, Build):
        from kernelproof.plan.recipes import Asked
        from kernelproof.workflows.build import build_driver, default_cache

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
    from kernelproof.workflows.suites import cases_drivers, select_cases

    # On a GPU's lane, a quiet fall-back to the CPU would be green and check nothing.
    on_gpu = gpu_targets(job) and step.backend != ("numpy",) and step.arrays != "numpy"
    drivers = cases_drivers(
        select_cases(inline_cases(step, job), list(map(Path, step.include))),
        backends=step.backend,
        device=step.device or ("cuda" if on_gpu else None),
        arrays=step.arrays,
        options={"repeat": step.repeat, "seed": step.seed, "solutions": step.solutions},
        declare=step.declare,
    )
    several = len(drivers) > 1
    return [dataclasses.replace(each, label=f"{step.name}/{each.name}" if several else step.name) for each in drivers]


def main() -> None:
    path, answer = Path(sys.argv[1]), Answer()
    try:
        code = perform(pickle.loads(path.read_bytes()), path.parent, answer)
    except KernelproofError as error:
        answer.error, code = str(error), ExitCode.NOTHING_RUN
        print(error)
    (path.parent / ANSWER).write_bytes(msgspec.json.encode(answer))
    sys.exit(code)


if __name__ == "__main__":
    main()

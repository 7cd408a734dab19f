"""Our own steps, each in a process that has the job's environment: `python -m ... ORDER`."""

import os
import pickle
import sys
from pathlib import Path

import msgspec

from kernelproof.config.job import Audit, Job, Tests
from kernelproof.errors import ExitCode, KernelproofError, SetupError
from kernelproof.jobs.order import ANSWER, RUN, Answer, Order
from kernelproof.jobs.planning import CompilerStep, MachineStep, SdkStep, gpu_targets, setting_of
from kernelproof.jobs.suites import run_tests
from kernelproof.jobs.variables import EXPORTS, expanded
from kernelproof.plan.setting import Setting


def perform(order: Order, folder: Path, answer: Answer) -> ExitCode:
    job, step = order.job, order.step
    setting = setting_of(job, Path(os.path.relpath(order.root)))
    if isinstance(step, Tests):
        code = run_tests(order, step, setting, folder / RUN, answer.warnings.append)
        answer.rules = setting.rulebook.usage()
        answer.warnings += setting.rulebook.unknown_versions("the job versions: [{}=VERSION]")
        return code
    if isinstance(step, Audit):
        return _audit(step, job, setting)
    if isinstance(step, MachineStep):
        answer.warnings = _check_machine(job, setting)
    elif isinstance(step, SdkStep) and job.sdk:
        from kernelproof.jobs.sdk import install

        install(expanded(job.sdk, os.environ), order.venv, is_nightly=order.is_nightly)
        _export(
            {
                "VIRTUAL_ENV": str(order.venv),
                "PATH": f"{order.venv / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
            }
        )
    elif isinstance(step, CompilerStep) and job.compiler:
        from kernelproof.jobs.sdk import compiler_warning

        answer.warnings = list(filter(None, [compiler_warning(job.compiler)]))
    return ExitCode.GOOD


def _export(variables: dict[str, str]) -> None:
    Path(os.environ[EXPORTS]).write_text("".join(f"{name}={value}\n" for name, value in variables.items()))


def _check_machine(job: Job, setting: Setting) -> list[str]:
    from kernelproof.targets.doctor import examine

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

"""Perform one of kernelproof's own steps, in a process that has the job's environment: `python -m ... TASK`."""

import dataclasses
import os
import pickle
import shutil
import sys
import time
from fnmatch import fnmatchcase
from pathlib import Path

import msgspec

from kernelproof.config.job import Audit, Diff, Job, Sdk, Tests
from kernelproof.errors import ExitCode, InputError, KernelproofError, SetupError
from kernelproof.jobs.schedule import CompilerStep, MachineStep, SdkStep, setting_of
from kernelproof.jobs.steps import ANSWER_FILE, Answer, Task
from kernelproof.jobs.suites import run_tests
from kernelproof.jobs.variables import EXPORTS, expanded
from kernelproof.plan.setting import Setting
from kernelproof.results.journal import holds_run
from kernelproof.results.outcome import Outcome, Result
from kernelproof.results.phrases import shorten


def perform(task: Task, scratch: Path, answer: Answer) -> ExitCode:
    job, step = task.job, task.step
    setting = setting_of(job, Path(os.path.relpath(task.job_folder)))
    if isinstance(step, Tests):
        return _run_tests(task, step, setting, scratch, answer)
    if isinstance(step, Audit):
        answer.results = [_audit(step, job, setting)]
    elif isinstance(step, Diff):
        answer.results = [_diff(step, setting, answer.warnings)]
    elif isinstance(step, MachineStep):
        answer.warnings = _check_machine(job, setting)
    elif isinstance(step, SdkStep) and job.sdk:
        _install_sdk(expanded(job.sdk, os.environ), task)
    elif isinstance(step, CompilerStep) and job.compiler:
        from kernelproof.jobs.sdk import compiler_warning

        if warning := compiler_warning(job.compiler):
            answer.warnings.append(warning)
    return ExitCode.GOOD


def _run_tests(task: Task, step: Tests, setting: Setting, scratch: Path, answer: Answer) -> ExitCode:
    from kernelproof.runner.run_suites import NoTests

    options = task.options
    try:
        for number in range(options.runs):
            folder = task.run_folder(scratch, number)
            is_resumed = holds_run(folder)
            try:
                code = run_tests(task, step, setting, folder, answer.warnings.append)
            except InputError:
                if not is_resumed:
                    raise
                print("the step's programs or tests have changed since it was stopped, so it starts again")
                shutil.rmtree(folder)
                code = run_tests(task, step, setting, folder, answer.warnings.append)
            if (options.stop_at_failure and code is not ExitCode.GOOD) or time.monotonic() > options.deadline:
                break
    except NoTests:
        answer.found_no_tests = True
        raise
    answer.rules = setting.rulebook.usage()
    answer.warnings += setting.rulebook.unknown_versions("the job versions: [{}=VERSION]")
    return code


def _export(variables: dict[str, str]) -> None:
    Path(os.environ[EXPORTS]).write_text("".join(f"{name}={value}\n" for name, value in variables.items()))


def _install_sdk(sdk: Sdk, task: Task) -> None:
    from kernelproof.jobs.sdk import install

    if sdk.cache:  # A build of another commit uses the job's cache too.
        sdk = dataclasses.replace(sdk, cache=str(task.job_folder / sdk.cache))
    install(sdk, task.venv, is_nightly=task.is_nightly)
    search_path = f"{task.venv / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
    _export({"VIRTUAL_ENV": str(task.venv), "PATH": search_path})


def _check_machine(job: Job, setting: Setting) -> list[str]:
    """Raise unless the machine has the job's chip. Returns warnings."""
    from kernelproof.targets.doctor import examine

    found = examine(os.environ, setting.chips, wanted=job.target, one_gpu=job.host.one_gpu)
    if found.refusals:
        raise SetupError("; also, ".join(f"{refusal.text}; {refusal.fix}" for refusal in found.refusals))
    print(f"the target is {', '.join(map(str, found.targets))}")
    _export(found.export)
    return [f"{warning.text}; {warning.fix}" for warning in found.warnings]


def _audit(step: Audit, job: Job, setting: Setting) -> Result:
    from kernelproof.binaries.audit import audit, wanted_targets
    from kernelproof.report.binaries import audit_lines

    found = audit(Path(step.audit), setting.chips, wanted_targets(step.target or job.gpu_targets, setting.chips))
    lines = [*found.notes, *audit_lines(found, types=False)]
    print(*lines, sep="\n")
    if not found.findings:
        return Result(step.name, "audit", Outcome.PASSED)
    return Result(step.name, "audit", Outcome.FAILED, lines[-1], shorten("\n".join(lines)))


def _diff(step: Diff, setting: Setting, warnings: list[str]) -> Result:
    from kernelproof.binaries.diff import diff
    from kernelproof.report.diff import diff_lines

    old, new = map(Path, step.diff)
    if old.resolve() == new.resolve():
        raise InputError(f"both sides of the diff are {new}, so nothing would be compared; give two builds")
    found = diff(old, new, setting.chips.machines)
    lines = list(diff_lines(found))
    print(*lines, sep="\n")

    def may_change(name: str) -> bool:
        return any(fnmatchcase(name, pattern.replace("[", "[[]")) for pattern in step.may_change)

    unexpected = [one for one in found.differences if not (may_change(one.kernel) or may_change(one.file))]
    if unexpected:
        first = next(diff_lines(dataclasses.replace(found, differences=unexpected)))
        return Result(step.name, "diff", Outcome.FAILED, f"{lines[-1]}: {first}", shorten("\n".join(lines)))
    if found.differences:
        warnings.append(f"{step.name}: {lines[-1]}, as may_change allows")
    return Result(step.name, "diff", Outcome.PASSED, lines[-1], shorten("\n".join(lines[:-1])))


def main() -> None:
    task_file, answer = Path(sys.argv[1]), Answer()
    try:
        code = perform(pickle.loads(task_file.read_bytes()), task_file.parent, answer)
    except KernelproofError as error:
        answer.error, code = str(error), ExitCode.NOTHING_RUN
        print(error)
    (task_file.parent / ANSWER_FILE).write_bytes(msgspec.json.encode(answer))
    sys.exit(code)


if __name__ == "__main__":
    main()

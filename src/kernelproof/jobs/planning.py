"""Which steps a job has, in which order, and with which cases."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kernelproof.config.job import COMPILER, MACHINE, SDK, Cases, Command, Job, Step
from kernelproof.config.yaml_nodes import Node
from kernelproof.errors import InputError, unknown
from kernelproof.plan.setting import Setting

if TYPE_CHECKING:
    from kernelproof.plan.case import Case


class SdkStep(Step):
    pass


class CompilerStep(Step):
    pass


class MachineStep(Step):
    pass


@dataclass(frozen=True, slots=True)
class Schedule:
    steps: list[Step]  # Each with all that it needs.
    cleanup: Sequence[Command]


def schedule(job: Job, only: Sequence[str] = ()) -> Schedule:
    """With `only`, those steps and what they need."""
    first: list[Step] = [
        *[SdkStep(name=SDK)] * bool(job.sdk),
        *job.setup,
        *[CompilerStep(name=COMPILER)] * bool(job.compiler),
        *[MachineStep(name=MACHINE)] * bool(job.target or job.host.one_gpu),
    ]
    names = [step.name for step in job.steps]
    for name in set(only) - set(names):
        raise unknown("step", name, names)
    wanted = set(only or names)
    for step in reversed(job.steps):
        wanted.update(step.needs if step.name in wanted else ())
    gates = [step.name for step in first if not isinstance(step, CompilerStep)]
    steps = []
    for step in (*first, *(each for each in job.steps if each.name in wanted)):
        earlier = gates[: gates.index(step.name)] if step.name in gates else gates
        earlier = [name for name in earlier if not (isinstance(step, CompilerStep) and name == MACHINE)]
        steps.append(dataclasses.replace(step, needs=tuple(dict.fromkeys([*earlier, *step.needs]))))
    return Schedule(steps, job.cleanup)


def setting_of(job: Job, root: Path) -> Setting:
    return Setting(
        [root / name for name in job.chips],
        [root / name for name in job.rules],
        [f"{name}={version}" for name, version in job.versions],
        os.environ,
        (job.expect, str(job.path)) if job.expect else None,
    )


def gpu_targets(job: Job) -> list[str]:
    return [name for name in job.target if name.lower() != "cpu"]


def inline_cases(step: Cases, job: Job) -> "list[str | list[Case]]":
    """Suites and files stay names, since a file may not exist before an earlier step has run."""
    from kernelproof.plan.case_lists import cases_of_entries

    def is_a_name(entry: Node) -> bool:
        return isinstance(entry.value, str) and "=" not in entry.value

    if not step.cases.items:
        raise InputError(f"{job.path}:{step.cases.line}: there are no cases; give some, as in: cases: smoke")
    entries = [entry for entry in step.cases.items if not is_a_name(entry)]
    return [
        list(cases_of_entries(entries, str(job.path))),
        *(str(each.value) for each in step.cases.items if is_a_name(each)),
    ]

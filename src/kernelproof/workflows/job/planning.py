"""Which steps a job has, in which order, and whether all that can be known of them beforehand is right."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kernelproof.config.job import COMPILER, KINDS, MACHINE, SDK, Cases, Command, Job, Step
from kernelproof.config.yaml_nodes import Node
from kernelproof.errors import InputError, unknown
from kernelproof.numerics.declarations import parse_declarations
from kernelproof.workflows.setting import Setting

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


def validate(job: Job, setting: Setting) -> None:
    """A mistake in the last step must not wait for an hour's build."""
    _ = setting.rules
    for step in (None, *job.steps):
        if isinstance(step, Cases):
            inline_cases(step, job)
        try:
            if targets := [name for name in getattr(step or job, "target", ()) if "$" not in name and name != "all"]:
                setting.chips.targets(targets)
            parse_declarations(getattr(step, "declare", ()))
        except InputError as error:
            raise InputError(f"{job.path}:{step.line if step else job.target_line}: {error}") from None


def describe(step: Step, job: Job) -> str:
    """What it does, in one line."""
    if isinstance(step, SdkStep):
        return f"a fresh venv with {' '.join(job.sdk.install if job.sdk else ())}"
    if isinstance(step, CompilerStep):
        return "warn if it is not the expected one"
    if isinstance(step, MachineStep):
        chip = f"the chip must be {' or '.join(job.target)}"
        return " and ".join([chip] * bool(job.target) + ["one GPU must be selected"] * job.host.one_gpu)
    if isinstance(step, Cases):
        parts = [
            each if isinstance(each, str) else f"{len(each):,} in this file" for each in inline_cases(step, job) if each
        ]
        return f"cases {', '.join(parts)}" + (f" on {' and '.join(step.backend)}" if step.backend else "")
    kind = next(name for name, cls in KINDS.items() if isinstance(step, cls))
    first, *rest = (value if isinstance(value := getattr(step, kind), str) else " ".join(value)).splitlines()
    return f"{kind} {first}{' ...' * bool(rest)}"


def preview(job: Job, plan: Schedule) -> Iterator[str]:
    own = {step.name: step.needs for step in (*job.setup, *job.steps, *job.cleanup)}
    width = max(len(step.name) for step in (*plan.steps, *plan.cleanup))
    for step in (*plan.steps, *plan.cleanup):
        remarks = [
            *[f"needs {', '.join(own.get(step.name, ()))}"] * bool(own.get(step.name)),
            *[f"in {step.cwd}"] * (step.cwd != "."),
            *[f"tests from {', '.join(getattr(step, 'results', ()))}"] * bool(getattr(step, "results", ())),
            *["always"] * (step in plan.cleanup),
        ]
        yield f"{step.name:{width}}  {describe(step, job)}" + (f"  ({'; '.join(remarks)})" if remarks else "")

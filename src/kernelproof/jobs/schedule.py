"""Decide which steps a job runs, in which order and in which shard, and put that into words."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kernelproof.config.event import Trigger
from kernelproof.config.job import (
    COMPILER,
    KINDS,
    MACHINE,
    SDK,
    Build,
    Cases,
    Command,
    Ctest,
    Diff,
    Fuzz,
    Gtest,
    Job,
    Pytest,
    Step,
    Tests,
    Variables,
)
from kernelproof.config.yaml_nodes import Node
from kernelproof.errors import InputError, unknown
from kernelproof.jobs.variables import substituted
from kernelproof.plan.setting import Setting
from kernelproof.results.journal import digest
from kernelproof.runner.sharing import selections_in
from kernelproof.scrub.fields import Secrets

if TYPE_CHECKING:
    from kernelproof.plan.case import Case


class SdkStep(Step):
    """Makes the job's venv."""


class CompilerStep(Step):
    """Compares the compiler with the expected one."""


class MachineStep(Step):
    """Checks the chip."""


@dataclass(frozen=True, slots=True)
class Schedule:
    """A job's steps, with one for each combination of a matrix. A step's `needs` name all that must have passed."""

    setup: list[Step]
    steps: list[Step]
    cleanup: list[Step]
    left_out: list[str]
    available: list[Step]  # `steps`, and among them those that only `--step` has left out.

    @property
    def all_steps(self) -> list[Step]:
        return [*self.setup, *self.steps, *self.cleanup]

    def prerequisites(self, step: Step) -> list[Step]:
        """List what must run before a step in a fresh checkout, in order.

        A step that declares no needs may still rely on the order, so it gets every earlier step that builds something.
        """
        earlier = self.available[: [other.name for other in self.available].index(step.name)]
        wanted = set(step.needs)
        if wanted.isdisjoint(other.name for other in earlier):
            wanted.update(
                other.name for other in earlier if builds(other) and agree(other.combination, step.combination)
            )
        for other in reversed(earlier):
            if other.name in wanted:
                wanted.update(other.needs)
        return [other for other in (*self.setup, *earlier) if other.name in wanted]

    def splits(self, step: Step) -> bool:
        """Whether a step's tests are dealt out among the shards."""
        return _has_a_list(step) and not self._is_for_every_shard(step)

    def shard_of(self, step: Step, count: int) -> int | None:
        """Return the one shard that runs a step which cannot be split, or None if every shard takes part."""
        dealt = [other.name for other in self.steps if not (_has_a_list(other) or self._is_for_every_shard(other))]
        return dealt.index(step.name) % count + 1 if step.name in dealt else None

    def _is_for_every_shard(self, step: Step) -> bool:
        return builds(step) or any(step.name in other.needs for other in self.steps)


def _has_a_list(step: Step) -> bool:
    """Whether its tests are known before they run."""
    return isinstance(step, Tests) and not isinstance(step, Fuzz)


def builds(step: Step) -> bool:
    """Whether a step is there to make something for later steps."""
    return (isinstance(step, Command) and not step.results) or (isinstance(step, Build) and bool(step.objects))


def runs_last(step: Step) -> bool:
    """Whether a step waits for all others, since it builds a base."""
    return isinstance(step, Diff) and len(step.diff) == 1


def agree(first: Variables, second: Variables) -> bool:
    """Whether two combinations give the same value to each variable that both have."""
    values = dict(first)
    return all(values.get(name, value) == value for name, value in second)


def plain_name(step: Step) -> str:
    """Return a step's name as its file has it, without the values of its matrix."""
    return step.name.partition("[")[0]


def combinations(step: Step) -> list[Step]:
    """Return a step for each combination of its matrix, with a name such as `unit[MODE=1]`."""
    steps = []
    for combination in step.matrix:
        label = ",".join(f"{name}={value}" for name, value in combination)
        name = f"{step.name}[{' '.join(label.split())}]"
        env = (*combination, *step.env)
        steps.append(dataclasses.replace(step, name=name, env=env, matrix=(), combination=combination))
    if len({step.name for step in steps}) < len(steps):
        raise InputError(f"two combinations of the matrix of {step.name} differ only in blanks; remove one")
    return steps or [step]


def schedule(job: Job, trigger: Trigger, only: Sequence[str] = ()) -> Schedule:
    """Schedule the steps that run for an event. Those that `only` names run for any event, with what they need."""
    commands, steps, cleanup = (
        [one for step in part for one in combinations(step)] for part in (job.setup, job.steps, job.cleanup)
    )
    declared = [*commands, *steps, *cleanup]
    needs = {step.name: _needs_of(step, declared, job) for step in declared}
    named = {step.name for name in only for step in steps_named(name, steps)}
    for step in reversed(declared):
        if step.name in named:
            named.update(needs[step.name])
    available = set(named)
    for step in declared:
        if (not step.on or trigger in step.on) and available.issuperset(needs[step.name]):
            available.add(step.name)
    chosen = available - {step.name for step in steps if only and step.name not in named}

    setup: list[Step] = []
    if job.sdk:
        setup.append(SdkStep(name=SDK))
    setup += [command for command in commands if command.name in chosen]
    if job.compiler:
        setup.append(CompilerStep(name=COMPILER))
    if job.target or job.host.one_gpu:
        setup.append(MachineStep(name=MACHINE))

    gates: list[str] = []  # The set-up so far, which every later step needs. The compiler's check only warns.
    scheduled = []
    for step in (*setup, *(step for step in steps if step.name in available)):
        scheduled.append(dataclasses.replace(step, needs=tuple(dict.fromkeys([*gates, *needs.get(step.name, ())]))))
        if len(scheduled) <= len(setup) and not isinstance(step, CompilerStep):
            gates.append(step.name)
    return Schedule(
        setup=scheduled[: len(setup)],
        steps=[step for step in scheduled[len(setup) :] if step.name in chosen],
        available=scheduled[len(setup) :],
        cleanup=[command for command in cleanup if command.name in chosen],
        left_out=[step.name for step in declared if step.name not in chosen],
    )


def steps_named(name: str, steps: Sequence[Step]) -> list[Step]:
    """Return the step of this name, or all the steps of its matrix."""
    found = [step for step in steps if name in (step.name, plain_name(step))]
    if not found:
        raise unknown("step", name, dict.fromkeys([*map(plain_name, steps), *(step.name for step in steps)]))
    return found


def _needs_of(step: Step, steps: Sequence[Step], job: Job) -> list[str]:
    """Name the steps that one needs. Of a matrix, it needs the combinations that agree with its own."""
    names = []
    for need in step.needs:
        agreeing = [other.name for other in steps_named(need, steps) if agree(other.combination, step.combination)]
        if runs_last(steps_named(need, steps)[0]):
            raise InputError(f"{job.path}:{step.line}: {need} runs last, since it builds a base; leave it out of needs")
        if not agreeing:
            raise InputError(
                f"{job.path}:{step.line}: {step.name} needs {need}, "
                f"but the matrix of {need} has no combination with the same values; add one"
            )
        names += agreeing
    return names


def setting_of(job: Job, folder: Path) -> Setting:
    """Return the job's chips, rules and versions. `folder` is the way from the current folder to the job file's."""
    return Setting(
        [folder / name for name in job.chips],
        [folder / name for name in job.rules],
        [f"{name}={version}" for name, version in job.versions],
        os.environ,
        (job.expect, str(job.path)) if job.expect else None,
        [str(job.path.parent / name) for name in job.rules],
    )


def inline_cases(step: Cases, job: Job) -> "list[str | list[Case]]":
    """Read the cases that a step spells out. Suites and files stay names, since an earlier step may write a file."""
    from kernelproof.plan.case_lists import cases_of_entries

    def is_a_name(entry: Node) -> bool:
        return isinstance(entry.value, str) and "=" not in entry.value

    if not step.cases.items:
        raise InputError(f"{job.path}:{step.cases.line}: there are no cases; give some, as in: cases: smoke")
    entries = [entry for entry in step.cases.items if not is_a_name(entry)]
    names = [str(entry.value) for entry in step.cases.items if is_a_name(entry)]
    return [list(cases_of_entries(entries, str(job.path))), *names]


def selection_of(step: Step, job: Job, environment: Mapping[str, str], secrets: Secrets | None) -> str:
    """Digest what chooses a step's tests. Two runs of it are compared in size only if this is the same.

    Paths stay as they are written, since their variables may differ from night to night.
    """
    parts = [step.name, *job.target, *(f"{name}={value}" for name, value in selections_in(environment).items())]
    if isinstance(step, Tests):
        parts.append(substituted(step.keyword or "", environment))
    if isinstance(step, Command):
        parts += step.results  # Not its script, or any edit of that would excuse any loss of tests.
    elif isinstance(step, Gtest):
        parts += [substituted(step.filter or "", environment), *step.args]
    elif isinstance(step, Ctest):
        parts += (substituted(word, environment) for word in step.args)
    elif isinstance(step, Pytest):
        parts += step.pytest
    elif isinstance(step, Build):
        parts += [*step.build, *step.target]
    elif isinstance(step, Fuzz):
        parts += [*step.backend, *step.fuzz]
    elif isinstance(step, Cases):
        parts += step.backend
        for entry in inline_cases(step, job):
            parts += [entry] if isinstance(entry, str) else [case.id for case in entry]
    return digest(secrets.names(parts) if secrets else parts)


def describe(step: Step, job: Job) -> str:
    """Say in one line what a step does."""
    if isinstance(step, SdkStep):
        return f"a fresh venv with {' '.join(job.sdk.install if job.sdk else ())}"
    if isinstance(step, CompilerStep):
        return "warn if it is not the expected one"
    if isinstance(step, MachineStep):
        demands = []
        if job.target:
            demands.append(f"the chip must be {' or '.join(job.target)}")
        if job.host.one_gpu:
            demands.append("one GPU must be selected")
        return " and ".join(demands)
    if isinstance(step, Cases):
        inputs = filter(None, inline_cases(step, job))
        names = ", ".join(entry if isinstance(entry, str) else f"{len(entry):,} in this file" for entry in inputs)
        return f"cases {names} on {' and '.join(step.backend)}" if step.backend else f"cases {names}"
    kind = next(name for name, cls in KINDS.items() if isinstance(step, cls))
    value = getattr(step, kind)
    first, _, rest = (value if isinstance(value, str) else " ".join(value)).partition("\n")
    return f"{kind} {first} ..." if rest else f"{kind} {first}"


def preview(job: Job, plan: Schedule, shard: tuple[int, int]) -> Iterator[str]:
    """Give the lines of `--dry-run`."""
    declared_needs = {step.name: step.needs for step in job.all_steps}
    width = max((len(step.name) for step in plan.all_steps), default=0)
    for step in plan.all_steps:
        remarks = []
        if needs := declared_needs.get(plain_name(step)):
            remarks.append(f"needs {', '.join(needs)}")
        if step.cwd != ".":
            remarks.append(f"in {step.cwd}")
        if isinstance(step, Command) and step.results:
            remarks.append(f"tests from {', '.join(step.results)}")
        if runs_last(step):
            remarks.append("after the other steps")
        if step in plan.cleanup:
            remarks.append("always")
        if shard[1] > 1 and plan.splits(step):
            remarks.append(f"part {shard[0]} of {shard[1]}")
        elif shard[1] > 1 and (owner := plan.shard_of(step, shard[1])):
            remarks.append(f"only in shard {owner}")
        line = f"{step.name:{width}}  {describe(step, job)}"
        yield f"{line}  ({'; '.join(remarks)})" if remarks else line
    if plan.left_out:
        yield f"left out: {', '.join(plan.left_out)}"

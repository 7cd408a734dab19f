"""A job's steps in words."""

from collections.abc import Iterator

from kernelproof.config.job import KINDS, Cases, Job, Step
from kernelproof.jobs.planning import CompilerStep, MachineStep, Schedule, SdkStep, inline_cases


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

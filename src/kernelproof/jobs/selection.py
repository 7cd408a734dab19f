"""What chooses a step's tests. Two runs of a step are compared in size only if this is the same."""

from collections.abc import Mapping

from kernelproof.config.job import Build, Cases, Command, Ctest, Fuzz, Gtest, Job, Pytest, Step, Tests
from kernelproof.jobs.schedule import inline_cases
from kernelproof.jobs.variables import substituted
from kernelproof.results.journal import digest
from kernelproof.runner.sharing import selections_in
from kernelproof.scrub.fields import Secrets


def selection_of(step: Step, job: Job, environment: Mapping[str, str], secrets: Secrets | None) -> str:
    """Return a digest of what chooses the step's tests.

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

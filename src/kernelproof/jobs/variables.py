"""The variables of a job: those of its file, and those that its commands export."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from kernelproof.config.job import Job, Variables
from kernelproof.config.keys import VARIABLE
from kernelproof.config.text import read_text
from kernelproof.errors import InputError
from kernelproof.jobs.planning import gpu_targets
from kernelproof.runner.inherited import selections_in

T = TypeVar("T")
EXPORTS = "KERNELPROOF_ENV"
_REFERENCE = re.compile(rf"\$\{{({VARIABLE.pattern})\}}")
_AS_WRITTEN = ("name", "needs", "env", "run")


def extended(environment: Mapping[str, str], variables: Variables, removed: Mapping[str, str]) -> dict[str, str]:
    """Add the variables of a job or a step to an environment.

    As in a shell, a variable that is not set is empty. `${NAME}` can still ask for one of those `removed`.
    """
    result = dict(environment)
    for name, value in variables:
        result[name] = substituted(value, {**removed, **result})
    return result


def substituted(text: str, environment: Mapping[str, str]) -> str:
    return _REFERENCE.sub(lambda found: environment.get(found[1], ""), text)


def not_inherited(job: Job, environment: Mapping[str, str]) -> dict[str, str]:
    """The caller's variables that would make a step check less than the job file says."""
    removed = selections_in(environment)
    if gpu_targets(job) and "TRITON_INTERPRET" in environment:  # It would run Triton's kernels on the CPU.
        removed["TRITON_INTERPRET"] = environment["TRITON_INTERPRET"]
    return removed


def expanded(record: T, environment: Mapping[str, str]) -> T:
    """An empty variable in a path would name another one, so that is an error."""

    def value_of(found: re.Match[str]) -> str:
        if not environment.get(found[1]):
            raise InputError(f"{found[0]} is not set; give it under env, or export it from an earlier command")
        return environment[found[1]]

    def expand(value: object) -> object:
        if isinstance(value, tuple):
            return tuple(map(expand, value))
        return _REFERENCE.sub(value_of, value) if isinstance(value, str) else value

    changes = {name: expand(value) for name, value in vars(record).items() if name not in _AS_WRITTEN}
    return dataclasses.replace(record, **changes)  # type: ignore[type-var]


def read_exports(path: Path) -> dict[str, str]:
    """An error leaves the value out, since it may be a secret."""
    exports = {}
    for number, line in enumerate(read_text(path).split("\n") if path.exists() else (), 1):
        name, equals, value = line.partition("=")
        if equals and VARIABLE.fullmatch(name) and "\0" not in value:
            exports[name] = value
        elif line.strip():
            raise InputError(f"line {number} of ${EXPORTS} is not NAME=VALUE; write one such pair on each line")
    return exports

"""The variables of a job: those of its file, those that its commands export, and those that choose the chip."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from kernelproof.config.job import Job, Variables
from kernelproof.config.keys import VARIABLE
from kernelproof.config.text import read_text
from kernelproof.errors import InputError, SetupError
from kernelproof.runner.sharing import selections_in
from kernelproof.targets.chips import Chips

T = TypeVar("T")
EXPORTS = "KERNELPROOF_ENV"
_REFERENCE = re.compile(rf"\$\{{({VARIABLE.pattern})\}}")
_NOT_EXPANDED = ("name", "needs", "env", "run", "on", "combination", "base")
_CHOOSES_THE_CHIP = re.compile(
    r"(ROCR|HIP|CUDA)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|CUDA_DEVICE_ORDER|LD_PRELOAD|RJ_CONFIG"
    r"|HSA_(OVERRIDE_GFX_VERSION(_\d+)?|MODEL_\w+|DISABLE_GFX\w+|XNACK)"
)


def extended(environment: Mapping[str, str], variables: Variables, removed: Mapping[str, str]) -> dict[str, str]:
    """Add the variables of a job or a step to an environment.

    As in a shell, a variable that is not set is empty. `${NAME}` can still ask for one of those `removed`.
    """
    result = dict(environment)
    for name, value in variables:
        result[name] = substituted(value, {**removed, **result})
    return result


def substituted(text: str, environment: Mapping[str, str]) -> str:
    """Replace each `${NAME}` in a text by its value, or by nothing."""
    return _REFERENCE.sub(lambda found: environment.get(found[1], ""), text)


def not_inherited(job: Job, environment: Mapping[str, str]) -> dict[str, str]:
    """Return the caller's variables that would make a step check less than the job file says."""
    removed = selections_in(environment)
    if job.gpu_targets and "TRITON_INTERPRET" in environment:  # It would run Triton's kernels on the CPU.
        removed["TRITON_INTERPRET"] = environment["TRITON_INTERPRET"]
    return removed


def expanded(record: T, environment: Mapping[str, str]) -> T:
    """Replace each `${NAME}` in the fields of a step or the like.

    An empty variable is an error, since a path without it would name another file.
    """

    def value_of(found: re.Match[str]) -> str:
        if not environment.get(found[1]):
            raise InputError(f"{found[0]} is not set; give it under env, or export it from an earlier command")
        return environment[found[1]]

    def expand(value: object) -> object:
        if isinstance(value, tuple):
            return tuple(map(expand, value))
        return _REFERENCE.sub(value_of, value) if isinstance(value, str) else value

    changes = {name: expand(value) for name, value in vars(record).items() if name not in _NOT_EXPANDED}
    return dataclasses.replace(record, **changes)  # type: ignore[type-var]


def read_exports(path: Path) -> dict[str, str]:
    """Read what a command has written to $KERNELPROOF_ENV. An error quotes no value, since it may be a secret."""
    if not path.exists():
        return {}
    exports = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        name, equals, value = line.partition("=")
        if equals and VARIABLE.fullmatch(name) and "\0" not in value:
            exports[name] = value
        elif line.strip():
            raise InputError(f"line {number} of ${EXPORTS} is not NAME=VALUE; write one such pair on each line")
    return exports


def check_chip_again(
    environment: Mapping[str, str], checked: Mapping[str, str], wanted: Sequence[str], chips: Chips
) -> list[str]:
    """Check the chip in `environment`, if a variable that chooses it differs from the `checked` environment's.

    Raises unless the chip is a wanted one, and returns warnings.
    """
    names = sorted(filter(_CHOOSES_THE_CHIP.fullmatch, {*environment, *checked}))
    changed = [name for name in names if environment.get(name) != checked.get(name)]
    if not (changed and wanted):
        return []
    from kernelproof.targets.doctor import examine  # Few steps need it, and it is slow to import.

    found = examine(environment, chips, wanted=wanted)
    if found.refusals:
        why = "; also, ".join(refusal.text for refusal in found.refusals)
        raise SetupError(
            f"this step changes {' and '.join(changed)}, and then {why}; correct that, or move the step to another job"
        )
    return [f"{warning.text}; {warning.fix}" for warning in found.warnings]

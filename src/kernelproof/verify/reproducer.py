"""Say how to make a check again."""

import inspect
import json
import shlex
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, cast

from kernelproof.backends.base import Kernel
from kernelproof.config.python_file import importable_file
from kernelproof.devices.base import Device
from kernelproof.ops.base import Problem
from kernelproof.verify.options import Options

if TYPE_CHECKING:
    from kernelproof.ops.defined.problem import Defined


def reproducer(kernel: Kernel, backend: str | None, problem: Problem, device: Device, options: Options) -> str:
    """A command if the kernel and the problem can be named on a command line, else the call to `check`."""
    settings: dict[str, object] = {"device": device.name}
    has_tensors = device.is_gpu or problem.is_defined or (backend or "").startswith(("torch", "triton"))
    if device.arrays == "torch" and not has_tensors:
        settings["arrays"] = "torch"
    settings["seed"] = int(options.seed)
    for name in ("repeat", "compare", "reference", "variant"):
        if getattr(options, name) != getattr(Options(), name):
            settings[name] = getattr(options, name)
    located = cast("Defined", problem).located if problem.is_defined else problem
    if located and (backend := backend or _file_and_name(kernel)):
        flags = [word for name, value in settings.items() for word in (f"--{name}", str(value))]
        return shlex.join(["kernelproof", "run", str(located), "--backend", backend, *flags])
    text = f'"{problem}"'
    if problem.is_defined:
        keys = {key: int(value) if value.isdigit() else value for key, value in problem.fields().items()}
        text = f"{cast('Defined', problem).name or 'problem'}.at({_keywords(keys)})"
    return f"kernelproof.check({_name(kernel)}, {text}, {_keywords(settings)})"


def _name(kernel: Kernel) -> str:
    name, owner = getattr(kernel, "__name__", ""), getattr(kernel, "__self__", None)
    if isinstance(owner, type):  # As for an autograd.Function's apply.
        return f"{owner.__name__}.{name}"
    return name if name.isidentifier() and not inspect.ismethod(kernel) else "kernel"


def _keywords(values: Mapping[str, object]) -> str:
    return ", ".join(f"{key}={json.dumps(value)}" for key, value in values.items())


def _file_and_name(kernel: Kernel) -> str | None:
    module = sys.modules.get(getattr(kernel, "__module__", None) or "")
    name = getattr(kernel, "__name__", "")
    if not inspect.isfunction(kernel) or getattr(module, name, None) is not kernel:
        return None
    return f"{file}:{name}" if (file := importable_file(vars(module))) else None

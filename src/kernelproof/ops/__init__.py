"""One package for each operation: its problem, reference, bound, edge cases and planted faults."""

import functools
import importlib
import pkgutil
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType

from kernelproof.errors import InputError, SetupError, about, import_needing, unknown
from kernelproof.ops.attention.problem import Attention
from kernelproof.ops.base import BuiltIn, Problem
from kernelproof.ops.conv.problem import Conv
from kernelproof.ops.matmul.problem import Matmul
from kernelproof.ops.norm.problem import BatchNorm, GroupNorm, LayerNorm, RmsNorm

OPERATIONS: dict[str, type[BuiltIn]] = {
    each.op: each for each in (Matmul, Attention, Conv, LayerNorm, RmsNorm, GroupNorm, BatchNorm)
}
_EXAMPLE = "matmul:m=128,n=128,k=128,dtype=bf16"
_DEFINED = re.compile(r"\s*([^#]+\.py):([^\W\d]\w*)(?::([^#]*))?(#.*)?\s*")


def find_operation(name: str) -> type[BuiltIn]:
    if name.lower() not in OPERATIONS:
        raise unknown("operation", name, OPERATIONS)
    return OPERATIONS[name.lower()]


def make_problem(op: str, fields: Mapping[str, object]) -> Problem:
    return find_operation(op).from_fields({key: str(value).strip().lower() for key, value in fields.items()})


def parse_problem(line: str) -> Problem:
    """Read a problem such as `matmul:m=4095,n=4095,k=1024,dtype=bf16`. What follows a `#` only names a test.

    `FILE.py:NAME` is a defined problem, and reading it runs that file.
    """
    if not isinstance(line, str):
        raise InputError(
            f"a problem is a line of text, such as {_EXAMPLE!r}, or what `define` returns; got {type(line).__name__}"
        )
    op, colon, rest = line.partition("#")[0].partition(":")
    with about(line.strip()[:300]):
        if found := _DEFINED.fullmatch(line):
            problem: Problem = _defined().load(found[1], found[2], _fields(found[3] or "", str))
            return problem
        if not colon:
            raise InputError(f"expected OPERATION:KEY=VALUE,..., such as {_EXAMPLE}")
        return make_problem(op.strip(), _fields(rest, str.lower))


def is_defined(line: str) -> bool:
    return ".py:" in line and bool(_DEFINED.fullmatch(line))


@functools.cache
def parts_of(operation: type[Problem], start: str) -> list[ModuleType]:
    """The modules of its package whose names start so: `plain` has its NumPy kernel, and `planted` its specimens."""
    package = sys.modules[operation.__module__.rpartition(".")[0]]
    names = [each.name for each in pkgutil.iter_modules(package.__path__) if each.name.startswith(start)]
    if not names:
        raise SetupError(f"{package.__name__} has no {start}.py; CONTRIBUTING.md says what an operation needs")
    return [importlib.import_module(f"{package.__name__}.{name}") for name in names]


def defined_suite(line: str) -> Sequence[Problem] | None:
    """The cases of `FILE.py:NAME[:KEYS]:SUITE`; None for any other line."""
    if not (found := _DEFINED.fullmatch(line)):
        return None
    keys, _, suite = (found[3] or "").rpartition(":")
    if not suite.isalpha():
        return None
    with about(line.strip()[:300]):
        problem = _defined().load(found[1], found[2], fields := _fields(keys, str))
        return list(_defined().suite(problem, suite.lower(), other_views="view" not in fields))


def _fields(text: str, spell: Callable[[str], str]) -> dict[str, str]:
    fields: dict[str, str] = {}
    for pair in filter(str.strip, text.split(",")):
        key, equals, value = (part.strip() for part in pair.partition("="))
        if not (key and equals and value):
            raise InputError(f"{pair.strip()[:80]!r} is not KEY=VALUE, as in {_EXAMPLE}")
        if spell(key) in fields:
            raise InputError(f"{key} is given twice; keep one")
        fields[spell(key)] = value
    return fields


def _defined() -> ModuleType:
    return import_needing("kernelproof.ops.defined.loading", "a defined problem")

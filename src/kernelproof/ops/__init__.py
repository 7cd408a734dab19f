"""The registry of operations, and the reader of problems' ids. Each operation has a package of its own."""

import re
from collections.abc import Mapping, Sequence
from types import ModuleType

from kernelproof.errors import InputError, about, import_needing, unknown
from kernelproof.ops import attention, conv, matmul, norm, quantize
from kernelproof.ops.base import Op, Problem

REGISTRY = {op.name: op for op in (matmul.MATMUL, attention.ATTENTION, conv.CONV, *norm.NORMS, quantize.QUANTIZE)}

_EXAMPLE = "matmul:m=128,n=128,k=128,dtype=bf16"
_IN_FILE = re.compile(r"\s*(?P<file>[^#]+\.py):(?P<name>[^\W\d]\w*)(?::(?P<keys>[^#]*))?(#.*)?\s*")


def find_operation(name: str) -> Op:
    if name.lower() not in REGISTRY:
        raise unknown("operation", name, REGISTRY)
    return REGISTRY[name.lower()]


def all_operations() -> list[Op]:
    """The registered operations, and those that a key selects under the same name."""
    return list(dict.fromkeys(each for op in REGISTRY.values() for each in (op, *op.specialised_by.values())))


def make_problem(op: str, fields: Mapping[str, object]) -> Problem:
    return find_operation(op).problem({key: str(value).strip().lower() for key, value in fields.items()})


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
        if found := _match_in_file(line):
            problem: Problem = _loading().load(
                found["file"], found["name"], parse_fields(found["keys"] or "", keep_case=True)
            )
            return problem
        if not colon:
            raise InputError(f"expected OPERATION:KEY=VALUE,..., such as {_EXAMPLE}")
        return make_problem(op.strip(), parse_fields(rest))


def is_in_file(line: str) -> bool:
    """Whether an id has the form `FILE.py:NAME`."""
    return _match_in_file(line) is not None


def defined_suite(line: str) -> Sequence[Problem] | None:
    """The cases of `FILE.py:NAME[:KEYS]:SUITE`; None for any other line."""
    if not (found := _match_in_file(line)):
        return None
    keys, _, suite = (found["keys"] or "").rpartition(":")
    if not suite.isalpha():
        return None
    with about(line.strip()[:300]):
        problem = _loading().load(found["file"], found["name"], fields := parse_fields(keys, keep_case=True))
        return list(_loading().suite(problem, suite.lower(), other_views="view" not in fields))


def _match_in_file(line: str) -> re.Match[str] | None:
    return _IN_FILE.fullmatch(line) if ".py:" in line else None


def parse_fields(text: str, *, keep_case: bool = False) -> dict[str, str]:
    """Read `KEY=VALUE,...`. Only the sizes of a defined problem have upper case in their names."""
    normalise = str if keep_case else str.lower
    fields: dict[str, str] = {}
    for pair in filter(str.strip, text.split(",")):
        key, equals, value = map(str.strip, pair.partition("="))
        if not (key and equals and value):
            raise InputError(f"{pair.strip()[:80]!r} is not KEY=VALUE, as in {_EXAMPLE}")
        if normalise(key) in fields:
            raise InputError(f"{key} is given twice; keep one")
        fields[normalise(key)] = value
    return fields


def _loading() -> ModuleType:
    return import_needing("kernelproof.ops.defined.loading", "a defined problem")

"""One package for each operation: its problem, reference, bound, edge cases and planted faults."""

from collections.abc import Mapping

from kernelproof.errors import InputError, unknown
from kernelproof.ops.attention.problem import Attention
from kernelproof.ops.base import Problem
from kernelproof.ops.conv.problem import Conv
from kernelproof.ops.matmul.problem import Matmul
from kernelproof.ops.norm.problem import BatchNorm, GroupNorm, LayerNorm, RmsNorm

OPERATIONS: dict[str, type[Problem]] = {
    each.op: each for each in (Matmul, Attention, Conv, LayerNorm, RmsNorm, GroupNorm, BatchNorm)
}
_EXAMPLE = "matmul:m=128,n=128,k=128,dtype=bf16"


def find_operation(name: str) -> type[Problem]:
    if name.lower() not in OPERATIONS:
        raise unknown("operation", name, OPERATIONS)
    return OPERATIONS[name.lower()]


def make_problem(op: str, fields: Mapping[str, object]) -> Problem:
    return find_operation(op).from_fields({key: str(value).strip().lower() for key, value in fields.items()})


def parse_problem(line: str) -> Problem:
    """Read a problem such as `matmul:m=4095,n=4095,k=1024,dtype=bf16`. What follows a `#` only names a test."""
    if not isinstance(line, str):
        raise InputError(f"a problem is a line of text, such as {_EXAMPLE!r}; got {type(line).__name__}")
    op, colon, rest = line.partition("#")[0].partition(":")
    try:
        if not colon:
            raise InputError(f"expected OPERATION:KEY=VALUE,..., such as {_EXAMPLE}")
        fields: dict[str, str] = {}
        for pair in filter(str.strip, rest.split(",")):
            key, equals, value = (part.strip() for part in pair.partition("="))
            if not (key and equals and value):
                raise InputError(f"{pair.strip()[:80]!r} is not KEY=VALUE, as in {_EXAMPLE}")
            if key.lower() in fields:
                raise InputError(f"{key} is given twice; keep one")
            fields[key.lower()] = value
        return make_problem(op.strip(), fields)
    except InputError as error:
        raise InputError(f"{line.strip()[:300]}: {error}") from None

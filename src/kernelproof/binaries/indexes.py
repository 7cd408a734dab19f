"""Tensile's indexes, which are MessagePack: masters, their shards, the map of solutions, and hipBLASLt's extra ops."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from kernelproof.binaries.objects import decode
from kernelproof.binaries.problem_types import ProblemType
from kernelproof.binaries.raw import Damaged, expand, mapped

SUFFIXES = (".dat", ".dat.zlib")
_NOTHING = msgspec.Raw(b"\x80")


class _Solution(msgspec.Struct, rename="camel", gc=False):
    name: str
    kernel_name: str = ""  # rocBLAS has only `name`.
    problem_type: msgspec.Raw = _NOTHING


class _Library(msgspec.Struct):
    solutions: list[_Solution]
    library: msgspec.Raw


class _ExtraOp(msgspec.Struct):
    func_name: str
    co_path: str


@dataclass(frozen=True, slots=True)
class Index:
    solutions: int = 0
    kernels: frozenset[str] = frozenset()
    types: frozenset[ProblemType] = frozenset()
    shards: frozenset[str] = frozenset()  # The stems that it refers to.
    processors: frozenset[str] = frozenset()  # Those that a master has rows for.
    extra_ops: dict[str, set[tuple[str, str]]] = field(default_factory=dict)  # By target: a file, and a kernel in it.


def stem_of(name: str) -> str:
    return name.removesuffix(".zlib").removesuffix(".dat")


def content_of(path: Path) -> memoryview:
    return expand("zlib", mapped(path), None) if path.suffix == ".zlib" else mapped(path)


def read_index(path: Path) -> Index:
    data, stem = content_of(path), stem_of(path.name)
    if stem.endswith("_Mapping"):
        return Index(shards=frozenset(decode(data, dict[int | str, str], "index").values()))
    if "ExtOpLibrary" in stem:
        targets = decode(data, dict[str, dict[str, dict[str, list[_ExtraOp]]]], "index")
        return Index(
            extra_ops={
                target: {
                    (Path(op.co_path).name, op.func_name)
                    for kind in ops.values()
                    for each in kind.values()
                    for op in each
                }
                for target, ops in targets.items()
            }
        )
    found = decode(data, _Library, "index")
    # A shard's own tree is large, and all about sizes.
    refers = not found.solutions or b"\xabPlaceholder" in bytes(found.library)
    leaves = list(_leaves(decode(found.library, dict[Any, Any], "index"))) if refers else []
    return Index(
        len(found.solutions),
        frozenset(each.kernel_name or each.name for each in found.solutions),
        frozenset(
            decode(memoryview(raw), ProblemType, "index")
            for raw in {bytes(each.problem_type) for each in found.solutions}
        ),
        frozenset(value for kind, value in leaves if kind == "Placeholder"),
        frozenset(value for kind, value in leaves if kind == "Processor"),
    )


def _leaves(tree: object) -> Iterator[tuple[str, str]]:
    waiting = [tree]
    while waiting:
        node = waiting.pop()
        if isinstance(node, dict) and (kind := node.get("type")) in ("Placeholder", "Processor"):
            if not isinstance(value := node.get("value"), str):
                raise Damaged(f"its index is damaged: a {kind} has no name")
            yield kind, value
        elif isinstance(node, dict | list):
            waiting += node.values() if isinstance(node, dict) else node

"""Compare two builds, kernel by kernel."""

import collections
import enum
import filecmp
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from kernelproof.binaries import indexes
from kernelproof.binaries.containers import is_host, may_hold_code, pieces
from kernelproof.binaries.files import INDEX_PREFIXES, head_of, in_parallel, is_code, is_index, walk
from kernelproof.binaries.fingerprints import REST, Parts, fingerprints
from kernelproof.binaries.linkage import digest, plain_name
from kernelproof.binaries.names import processor
from kernelproof.binaries.objects import Kernel, Machines, decode, describe, read_objects
from kernelproof.binaries.raw import Damaged, mapped
from kernelproof.errors import InputError, SetupError

T = TypeVar("T")


class Status(enum.StrEnum):
    IDENTICAL = "identical"
    EQUIVALENT = "equivalent"  # Only labels, build ids or debug data differ.
    CHANGED = "changed"
    ADDED = "added"
    REMOVED = "removed"


@dataclass(frozen=True, slots=True)
class Difference:
    status: Status
    file: str
    target: str = ""
    kernel: str = ""  # Empty for an index, or for what lies outside the kernels.
    parts: list[str] = field(default_factory=list)  # Those that differ.
    resources: dict[str, tuple[int, int]] = field(default_factory=dict)  # Before and after.


@dataclass(slots=True)
class Comparison:
    kernels: collections.Counter[Status] = field(default_factory=collections.Counter)
    differences: list[Difference] = field(default_factory=list)
    indexes: int = 0
    other_files: dict[str, Status] = field(default_factory=dict)  # Those that hold no GPU code, and are not the same.


class _Entry(NamedTuple):
    kernel: Kernel
    parts: Parts
    whole: bytes  # A digest of its object.


def diff(old: Path, new: Path, machines: Machines) -> Comparison:
    before, after = _by_name(old), _by_name(new)
    if old.is_dir() != new.is_dir():
        raise InputError(f"{old} and {new} are a file and a folder; give two files, or two folders")
    pairs = [(name, before.get(name), after.get(name)) for name in sorted({*before, *after})]
    total = Comparison()
    for found in in_parallel(
        functools.partial(_compare, machines=machines),
        pairs if old.is_dir() else [(new.name, old.resolve(), new.resolve())],
    ):
        total.kernels += found.kernels
        total.differences += found.differences
        total.indexes += found.indexes
        total.other_files |= found.other_files
    if not (total.kernels or total.indexes or total.differences):
        raise SetupError(f"neither {old} nor {new} holds a kernel or an index, so nothing was compared")
    return total


def _by_name(root: Path) -> dict[str, Path]:
    """An index is the same one whether or not it is compressed, unless both forms are there."""
    found = {str(path.relative_to(root)): path for path in walk(root)}
    return {
        plain if is_index(path) and (plain := name.removesuffix(".zlib")) not in found else name: path
        for name, path in found.items()
    }


def _compare(pair: tuple[str, Path | None, Path | None], machines: Machines) -> Comparison:
    name, old, new = pair
    was, is_now = (bool(path and _read(path, Path.exists)) for path in (old, new))  # A dead link is not there.
    status = Status.CHANGED if was == is_now else Status.REMOVED if was else Status.ADDED
    same = bool(old and new and was and is_now and _read(old, lambda path: filecmp.cmp(path, new, shallow=False)))
    there = [path for path in (old, new) if path]
    if any(_read(path, _indexes) for path in there):
        return Comparison(differences=[] if same else list(_compare_indexes(name, old, new)), indexes=1)
    if not any(_read(path, is_code) for path in there):
        is_an_alias = status is Status.CHANGED and any(path.is_symlink() for path in there)
        return Comparison(other_files={} if same or is_an_alias else {name: status})
    if old and same:
        count = sum(len(each.kernels) for each in _read(old, lambda path: read_objects(path, machines)))
        return Comparison(collections.Counter({Status.IDENTICAL: count}))
    before, after = (_read(path, lambda path: _entries(path, machines)) if path else {} for path in (old, new))
    if not (before or after):
        if all(is_host(memoryview(head_of(path))) for path in there):
            return Comparison(other_files={name: status})
        return Comparison(differences=[Difference(status, name, parts=["bitcode or SPIR-V, compared byte by byte"])])
    found = Comparison()
    found.differences = [
        each for key in {**before, **after} if (each := _difference(name, key, before.get(key), after.get(key)))
    ]
    # In an object with a real change, the kernels that did not change are the very same.
    touched = {each.target for each in found.differences}
    found.kernels.update(each.status for each in found.differences if each.kernel)
    for key in before.keys() & after.keys():
        if key[1] != REST and before[key][:2] == after[key][:2]:
            is_same = key[0] in touched or before[key].whole == after[key].whole
            found.kernels[Status.IDENTICAL if is_same else Status.EQUIVALENT] += 1
    return found


def _indexes(path: Path) -> bool:
    named = path.name.startswith(INDEX_PREFIXES) and path.name.endswith((*indexes.SUFFIXES, ".yaml"))
    return named and not may_hold_code(head_of(path))


def _read(path: Path, reader: Callable[[Path], T]) -> T:
    try:
        return reader(path)
    except OSError as error:  # It may be the other build's file.
        raise InputError(f"{error.filename or path}: {error.strerror}; build or copy it again") from error
    except (Damaged, RecursionError) as error:
        raise InputError(f"{path}: {error}; build or copy it again") from error


def _entries(path: Path, machines: Machines) -> dict[tuple[str, str, int], _Entry]:
    """By target, name and occurrence. A host library has many objects for each target."""
    entries, seen = {}, collections.Counter[tuple[str, str]]()
    rests = collections.defaultdict[str, list[bytes]](list)
    for piece in pieces(mapped(path)):
        described, whole = describe(piece, machines), digest(piece.data)
        found = fingerprints(piece, described)
        # A wrong label keeps the runtime from finding the code.
        rests[described.target].append(found[REST]["content"] + processor(piece.label or described.target).encode())
        for kernel in described.kernels:
            key = described.target, plain_name(kernel.name)
            entries[*key, seen[key]] = _Entry(replace(kernel, name=key[1]), found.get(kernel.name, {}), whole)
            seen[key] += 1
    return entries | {
        (target, REST, 0): _Entry(Kernel(REST), {REST: digest(*sorted(each))}, b"") for target, each in rests.items()
    }


def _difference(file: str, key: tuple[str, str, int], old: _Entry | None, new: _Entry | None) -> Difference | None:
    target, kernel = key[0], "" if key[1] == REST else key[1]
    if old is None or new is None:
        parts = [] if kernel else ["the whole object"]
        return Difference(Status.REMOVED if old else Status.ADDED, file, target, kernel, parts)
    if old[:2] == new[:2]:
        return None
    values = {name: (getattr(old.kernel, name), getattr(new.kernel, name)) for name in Kernel.__struct_fields__}
    parts = [name.strip("()") for name in {**old.parts, **new.parts} if old.parts.get(name) != new.parts.get(name)]
    return Difference(
        Status.CHANGED, file, target, kernel, parts, {name: pair for name, pair in values.items() if pair[0] != pair[1]}
    )


def _compare_indexes(name: str, old: Path | None, new: Path | None) -> Iterator[Difference]:
    def content(path: Path) -> Any:
        return (
            path.read_bytes() if path.suffix == ".yaml" else decode(indexes.content_of(path), dict[Any, Any], "index")
        )

    if not (old and new):
        yield Difference(Status.REMOVED if old else Status.ADDED, name, parts=["the index"])
    elif (before := _read(old, content)) != (after := _read(new, content)):
        keys = [
            key for key in ("solutions", "library") if isinstance(before, dict) and before.get(key) != after.get(key)
        ]
        yield Difference(Status.CHANGED, name, parts=[f"the index's {key}" for key in keys] or ["the index"])

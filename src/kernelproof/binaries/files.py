"""Find the files of a folder that hold kernels or index them, and read them in parallel."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from kernelproof.binaries import indexes
from kernelproof.binaries.containers import is_host, may_hold_code
from kernelproof.binaries.objects import CodeObject, Machines, read_objects
from kernelproof.binaries.raw import Damaged
from kernelproof.errors import InputError
from kernelproof.targets.host import usable_cpus

T = TypeVar("T")
R = TypeVar("R")
CODE_SUFFIXES = (".co", ".hsaco", ".cubin", ".fatbin", ".hipfb")
INDEX_PREFIXES = ("TensileLibrary", "TensileLiteLibrary", "hipblasltExtOpLibrary")
_MOST_THREADS = 8  # Each may hold an expanded object of hundreds of megabytes.


@dataclass(frozen=True, slots=True)
class File:
    path: Path
    objects: list[CodeObject] = field(default_factory=list)
    index: indexes.Index | None = None
    damage: str = ""
    is_host: bool = False


def walk(path: Path) -> list[Path]:
    return tree(path)[0]


def tree(path: Path) -> tuple[list[Path], list[Path]]:
    """Every file and every folder, in order. A link to a folder is followed unless that folder is reached anyway."""
    if not path.exists():
        raise InputError(f"{path}: there is no such file or folder; give a code object, a library folder or a prefix")
    if not path.is_dir():
        return [path], []

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename}: {error.strerror}; make it readable, or give a folder below it")

    found, folders, trees = [], [], [path.resolve()]
    for folder, subfolders, names in os.walk(path, onerror=refuse, followlinks=True):
        for link in [name for name in subfolders if Path(folder, name).is_symlink()]:
            real = Path(folder, link).resolve()
            # A target's folder that stands for another's is audited under its own name.
            is_alias = link.startswith("gfx") and not Path(folder).resolve().is_relative_to(real) and real not in trees
            if not is_alias and any(real.is_relative_to(tree) or tree.is_relative_to(real) for tree in trees):
                subfolders.remove(link)
            else:
                trees.append(real)
        found += [Path(folder, name) for name in names]
        folders.append(Path(folder))
    return sorted(found), sorted(folders)


def is_index(path: Path) -> bool:
    return path.name.startswith(INDEX_PREFIXES) and path.name.endswith(indexes.SUFFIXES)


def head_of(path: Path) -> bytes:
    """Nothing for a pipe, a dead link or the like."""
    if not path.is_file():
        return b""
    try:
        with path.open("rb") as file:
            return file.read(32)
    except OSError as error:
        raise Damaged(f"it cannot be read: {error.strerror}") from error


def is_code(path: Path) -> bool:
    """A library's further names are left out."""
    is_emptied = re.fullmatch(r"lib.*\.so[.\d]*", path.name) and path.is_file() and not path.stat().st_size
    if path.suffix in CODE_SUFFIXES or is_emptied:
        return True
    return not (path.is_symlink() and path.resolve().parent == path.parent.resolve()) and may_hold_code(head_of(path))


def read_file(path: Path, machines: Machines, *, alone: bool = False) -> File:
    """Read a file. `alone` says that the user has named it, so it is taken for what it seems whatever its name."""
    try:
        if is_index(path) or (alone and path.name.endswith(indexes.SUFFIXES) and not may_hold_code(head_of(path))):
            return File(path, index=indexes.read_index(path))
        if path.name.startswith(INDEX_PREFIXES) and path.suffix == ".yaml" and not head_of(path).strip():
            raise Damaged("its index is damaged: it is empty")
        if not (is_code(path) or (alone and may_hold_code(head_of(path)))):
            return File(path)
        objects = read_objects(path, machines, checksums=True)
        if not objects and path.suffix in CODE_SUFFIXES:
            raise Damaged("it is not a code object: it holds no GPU code")
        return File(path, objects, is_host=is_host(memoryview(head_of(path))))
    except Damaged as error:
        return File(path, damage=str(error))


def in_parallel(work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Threads will do, since expanding and hashing let go of the interpreter."""
    with ThreadPoolExecutor(min(usable_cpus(), _MOST_THREADS)) as pool:
        yield from pool.map(work, items)

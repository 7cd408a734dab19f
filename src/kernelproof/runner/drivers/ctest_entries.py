"""Ask CTest which entries a build folder has, and read their properties."""

import graphlib
import json
import mmap
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from kernelproof.errors import InputError, SetupError
from kernelproof.processes import Child
from kernelproof.runner.driver import Launch, no_listing, wait_for

# CTest's flags that select entries, each with the number of values that follow it.
_SELECTING_FLAGS = dict.fromkeys(("-U", "--union"), 0) | dict.fromkeys(
    (
        *("-L", "--label-regex", "-LE", "--label-exclude", "-R", "--tests-regex", "-E", "--exclude-regex"),
        *("-I", "--tests-information", "-C", "--build-config", "--tests-from-file", "--exclude-from-file"),
        *("-FA", "--fixture-exclude-any", "-FS", "--fixture-exclude-setup", "-FC", "--fixture-exclude-cleanup"),
    ),
    1,
)
_OUR_EQUIVALENTS = {"-j": "-j", "--parallel": "-j", "--timeout": "--timeout", "--repeat": "--repeat"}
# The first is in every program that has GoogleTest linked in, and the second in one that takes it from a library.
_GTEST_SIGNS = (b"This program contains tests written using", b"MakeAndRegisterTestInfo")


class _Property(msgspec.Struct):
    name: str
    value: Any


class _Test(msgspec.Struct):
    name: str
    command: list[str] = []  # It is left out if CTest does not find the program.
    properties: list[_Property] = []
    backtrace: int | None = None


class _Node(msgspec.Struct):
    file: int
    line: int | None = None
    parent: int | None = None


class _Backtraces(msgspec.Struct):
    files: list[str] = []
    nodes: list[_Node] = []


class _Answer(msgspec.Struct, rename="camel"):
    tests: list[_Test] = []
    backtrace_graph: _Backtraces = msgspec.field(default_factory=_Backtraces)


@dataclass(frozen=True, slots=True)
class Entry:
    """One `add_test`."""

    name: str
    command: Sequence[str]
    cwd: Path
    source: str = ""  # The file and line that added it.
    properties: Mapping[str, Any] = field(default_factory=dict)

    def values(self, name: str) -> list[str]:
        """Return a property that is a list."""
        return list(self.properties.get(name, ()))

    @property
    def limit_s(self) -> float | None:
        return float(self.properties.get("TIMEOUT", 0)) or None

    @property
    def is_fixture(self) -> bool:
        return "FIXTURES_SETUP" in self.properties or "FIXTURES_CLEANUP" in self.properties

    def environment(self, base: Mapping[str, str]) -> dict[str, str]:
        """Apply ENVIRONMENT, and then ENVIRONMENT_MODIFICATION."""
        start = dict(base)
        for setting in self.values("ENVIRONMENT"):
            name, has_value, value = setting.partition("=")
            if has_value:
                start[name] = value
            else:
                start.pop(name, None)
        result = dict(start)
        for modification in self.values("ENVIRONMENT_MODIFICATION"):
            name, _, change = modification.partition("=")
            changed = _modified(result.pop(name, ""), start.get(name), change, self.name)
            if changed is not None:
                result[name] = changed
        return result


def _modified(current: str, original: str | None, change: str, entry: str) -> str | None:
    operation, _, value = change.partition(":")
    kind, _, side = operation.rpartition("_")
    separators = {"string": "", "path_list": os.pathsep, "cmake_list": ";"}
    if kind in separators and side in ("append", "prepend"):
        parts = [current, value] if side == "append" else [value, current]
        return separators[kind].join(parts) if current else value
    if operation in (results := {"set": value, "unset": None, "reset": original}):
        return results[operation]
    raise InputError(f"{entry}: ENVIRONMENT_MODIFICATION has the unknown operation {operation[:80]!r}; correct it")


def check_arguments(arguments: Sequence[str]) -> None:
    """Refuse all of CTest's flags but those that select entries, since CTest itself runs none of them."""
    words = iter(arguments)
    for word in words:
        flag, has_value, _ = word.partition("=")
        if flag not in _SELECTING_FLAGS:
            ours = _OUR_EQUIVALENTS.get(flag.rstrip("0123456789"))
            way_out = f"give run {ours}" if ours else "give only flags such as -L, -LE, -R, -E and -C"
            raise InputError(f"CTest's {word[:80]} does not select tests; {way_out}")
        if _SELECTING_FLAGS[flag] and not has_value and next(words, None) is None:
            raise InputError(f"CTest's {flag} needs a value; give one after it")


def read_entries(folder: Path, arguments: Sequence[str], launch: Launch, limit_s: float) -> list[Entry]:
    """Return the entries that CTest would run with these arguments, with the fixtures that they need."""
    if not (folder / "CTestTestfile.cmake").is_file():
        raise SetupError(f"{folder} has no CTestTestfile.cmake; give the build folder of a project that has tests")
    if not shutil.which("ctest", path=launch.environment.get("PATH")):
        raise SetupError("ctest is not on PATH; install CMake 3.14 or later")
    answer = launch.folder / "ctest.json"
    # The JSON may be longer than what is kept of a child's output, and warnings must not mix with it.
    command = ["/bin/sh", "-c", 'exec ctest --show-only=json-v1 "$@" > "$0"', str(answer), *arguments]
    child = Child(command, launch.environment, folder)
    try:
        if wait_for(child, limit_s) != 0:
            raise no_listing(child, "ctest", limit_s)
    finally:
        child.close()
    text = answer.read_text(errors="replace")
    start = re.search(r"^\{", text, re.MULTILINE)  # A script that CTest includes may have printed first.
    try:
        found = msgspec.convert(json.loads(text[start.start() :]), _Answer) if start else _Answer()
    except (ValueError, msgspec.ValidationError) as error:
        raise SetupError(f"ctest's list of the tests in {folder} cannot be read: {error}") from error
    entries = []
    for test in found.tests:
        properties = {item.name: item.value for item in test.properties}
        cwd = folder.absolute() / properties.get("WORKING_DIRECTORY", "")
        source = properties.get("DEF_SOURCE_LINE") or _source(test, found.backtrace_graph)
        entries.append(Entry(test.name, test.command, cwd, source, properties))
    return entries


def _source(test: _Test, graph: _Backtraces) -> str:
    """Return the outermost call that led to `add_test`, since that is often in a function of the project's."""
    source, index = "", test.backtrace
    while index is not None:
        node = graph.nodes[index]
        if node.line:
            source = f"{graph.files[node.file]}:{node.line}"
        index = node.parent
    return source


def prerequisites(entries: Mapping[str, Entry]) -> dict[str, list[str]]:
    """Return, for each entry, those that must have ended before it starts."""
    by_name: dict[str, list[str]] = {}
    by_role: dict[tuple[str, str], list[str]] = {}
    for key, entry in entries.items():
        by_name.setdefault(entry.name, []).append(key)
        for role in ("FIXTURES_SETUP", "FIXTURES_REQUIRED"):
            for fixture in entry.values(role):
                by_role.setdefault((role, fixture), []).append(key)
    graph = {}
    for key, entry in entries.items():
        before = [other for name in entry.values("DEPENDS") for other in by_name.get(name, ())]
        for fixture in (*entry.values("FIXTURES_REQUIRED"), *entry.values("FIXTURES_CLEANUP")):
            before += by_role.get(("FIXTURES_SETUP", fixture), ())
        for fixture in entry.values("FIXTURES_CLEANUP"):
            before += by_role.get(("FIXTURES_REQUIRED", fixture), ())
        graph[key] = [other for other in dict.fromkeys(before) if other != key]
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        cycle = " → ".join(error.args[1])
        raise InputError(
            f"these CTest entries wait for each other: {cycle}; correct their DEPENDS or fixtures"
        ) from None
    return graph


def has_gtest_inside(program: str) -> bool:
    """Whether a file is a binary that is built with GoogleTest. Asking an unknown program would run it."""
    try:
        with Path(program).open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content[:2] != b"#!" and any(content.find(sign) >= 0 for sign in _GTEST_SIGNS)
    except (OSError, ValueError):  # The second is for an empty file.
        return False

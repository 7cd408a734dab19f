"""Paste in the files that `include: NAME` lines name, as ROCm's test generators do before they parse."""

import bisect
import os
import re
from collections.abc import Sequence
from pathlib import Path

from kernelproof.config.text import read_text
from kernelproof.errors import InputError

MOST_INCLUDES = 1000
MOST_INCLUDE_DEPTH = 32
MOST_JOINED_BYTES = 16 << 20
INCLUDE = re.compile(r"^include[ \t]*:[ \t]*([-.\w/]+).*\n", re.MULTILINE)


def find_include(name: str, includer: Path, folders: Sequence[Path]) -> Path | None:
    candidates = (folder / name for folder in (includer.parent, *folders))
    return next(filter(os.path.isfile, candidates), None)


class Joined:
    """A file with its includes, which knows where each line came from."""

    def __init__(self, path: Path, text: str, folders: Sequence[Path]) -> None:
        self._folders = folders
        self._parts: list[str] = []
        self._starts = [1]  # The line that each part starts on.
        self._origins: list[tuple[Path, int]] = []
        self._includes = self._bytes = 0
        self._add([path], text)
        self.text = "".join(self._parts)

    def origin(self, line: int) -> tuple[Path, int]:
        part = min(bisect.bisect_right(self._starts, line), len(self._parts)) - 1
        path, first = self._origins[part]
        return path, first + line - self._starts[part]

    def is_included(self, line: int) -> bool:
        return self.origin(line)[0] != self._origins[0][0]

    def place(self, line: int) -> str:
        return "{}:{}".format(*self.origin(line))

    def _add(self, chain: list[Path], text: str) -> None:
        text = text.removesuffix("\n") + "\n"
        self._bytes += len(text)
        if self._bytes > MOST_JOINED_BYTES:
            raise InputError(
                f"{chain[0]}: with its includes it is larger than the limit of {MOST_JOINED_BYTES >> 20} MiB; split it"
            )
        line, start = 1, 0
        for match in INCLUDE.finditer(text):
            line += self._append(text[start : match.start()], chain[-1], line)
            path = self._resolve(match[1], chain, f"{chain[-1]}:{line}")
            self._add([*chain, path], read_text(path))
            line, start = line + 1, match.end()
        self._append(text[start:], chain[-1], line)

    def _append(self, text: str, path: Path, line: int) -> int:
        self._parts.append(text)
        self._origins.append((path, line))
        self._starts.append(self._starts[-1] + text.count("\n"))
        return text.count("\n")

    def _resolve(self, name: str, chain: list[Path], place: str) -> Path:
        path = find_include(name, chain[-1], self._folders)
        if path is None:
            nearby = find_include(name, chain[-1], [chain[-1].parent / "../include"])
            fix = f"add -I {os.path.normpath(nearby.parent)}" if nearby else "name its folder with -I"
            raise InputError(f"{place}: {name} is not beside this file, nor on the include path; {fix}")
        self._includes += 1
        if any(map(path.samefile, chain)):
            cycle = " -> ".join(each.name for each in [*chain, path])
            raise InputError(f"{place}: this line makes an include cycle ({cycle}); remove it")
        if len(chain) > MOST_INCLUDE_DEPTH:
            raise InputError(f"{place}: includes nest deeper than the limit of {MOST_INCLUDE_DEPTH}; flatten them")
        if self._includes > MOST_INCLUDES:
            raise InputError(f"{place}: there are more includes than the limit of {MOST_INCLUDES:,}; remove repeats")
        # `a/../b` reads better as `b`, unless a link makes them differ.
        short = Path(os.path.normpath(path))
        return short if short.is_file() and short.samefile(path) else path

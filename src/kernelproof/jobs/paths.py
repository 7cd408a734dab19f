"""The one list of paths, which the gate matches and git checks out."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from kernelproof.config.job import Job
from kernelproof.errors import InputError

# Each means one thing to git and another to a shell or to GitHub, or does not survive in a list of lines.
_REFUSED = (
    (r"[\[{\\]", "has [, { or \\; list each path, or write ? for that character"),
    (r"[^/]\*\*|\*\*[^/]", "has ** within a name; write it between slashes, as in src/**/*.cpp"),
    (
        r"(?:^|/)\.{0,2}(?:/|$)",
        "has an empty, `.` or `..` component; start from the repository's root, as in src/kernels",
    ),
    (r" $", "ends in a blank; write ? for it"),
)


@dataclass(frozen=True, slots=True)
class Pattern:
    path: str
    excludes: bool = False

    def matches(self, file: bytes) -> bool:
        """Whether it matches a file, or a folder above it. As in git, ? is one byte."""
        names, parts = os.fsencode(self.path).split(b"/"), file.split(b"/")
        depths = {0}
        for number, name in enumerate(names, 1):
            if name == b"**":  # At the end it stands for at least one name.
                depths = set(range(min(depths) + (number == len(names)), len(parts) + 1))
            else:
                depths = {depth + 1 for depth in depths if depth < len(parts) and fnmatchcase(parts[depth], name)}
            if not depths:
                return False
        return True


@dataclass(frozen=True, slots=True)
class Paths:
    patterns: tuple[Pattern, ...] = ()  # With no patterns, every file is selected.

    def selects(self, file: bytes) -> bool:
        """Whether a file is selected. The last pattern that matches it decides."""
        for pattern in reversed(self.patterns):
            if pattern.matches(file):
                return not pattern.excludes
        return not self.patterns

    def sparse_checkout(self) -> list[str]:
        """Return the patterns as lines for git's non-cone mode."""
        # actions/checkout appends to the list that an earlier job has left in the workspace.
        lines = ["!/**"] if self.patterns else []
        for pattern in self.patterns:
            line = f"!/{pattern.path}" if pattern.excludes else f"/{pattern.path}"
            # Git prefers the match of a file to that of its folder, whatever their order.
            lines += [line] if line.endswith("/**") else [line, f"{line}/**"]
        return lines

    def idle(self, files: Iterable[bytes]) -> list[str]:
        """Return the patterns that should select something, and match none of the files."""
        files = list(files)
        return [rule.path for rule in self.patterns if not rule.excludes and not any(map(rule.matches, files))]


def read_paths(job: Job, root: Path) -> Paths:
    """Read `gate.paths`, and add the job file and the files that it names."""
    if not job.gate.paths:
        return Paths()
    patterns = [_pattern(text, f"{job.path}: gate.paths") for text in job.gate.paths]
    if patterns[0].excludes:
        raise InputError(
            f"{job.path}: gate.paths starts with {job.gate.paths[0][:80]!r}, which only excludes files; "
            "put '**' before it"
        )
    named = (job.path.parent / name for name in (*job.rules, *job.chips, *(job.scrub.files if job.scrub else ())))
    own = [path for path in named if path.resolve().is_relative_to(root)]
    return Paths((*patterns, *(Pattern(job_name(path, root)) for path in (*own, job.path))))


def job_name(file: Path, root: Path) -> str:
    """Return a file's path from the repository's root, which is also a pattern that matches this file alone."""
    path = file.parent.resolve() / file.name
    if not path.is_relative_to(root):
        raise InputError(f"{file} is outside {root}; give a job file in the repository")
    name = path.relative_to(root).as_posix()
    if not name.isprintable() or re.search(r"[*?\[{\\]| $", name):
        raise InputError(f"{name[:200]!r} cannot be named in a sparse checkout; rename it, without * ? [ {{ or \\")
    return name


def _pattern(text: str, place: str) -> Pattern:
    path = text.removeprefix("!").removeprefix("./").removeprefix("/").removesuffix("/")
    if not path.isprintable():
        raise InputError(f"{place}: {text[:80]!r} is not one printable line; give each path as an item of a list")
    for refused, why in _REFUSED:
        if re.search(refused, path):
            raise InputError(f"{place}: {text[:80]!r} {why}")
    return Pattern(path, excludes=text.startswith("!"))

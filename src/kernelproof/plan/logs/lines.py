"""Split a script or a log into lines, without what a CI system, a launcher or a word processor has added."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from kernelproof.config.text import LOOKALIKES

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_PREFIXES = re.compile(
    r"""
    (?:[^\t]*+\t[^\t]*+\t(?=\d{4}-\d\d-\d\dT))?               # The job and the step, from `gh run view --log`.
    (?>(?:[ \t]*+(?:
        (?:\d{4}-\d\d-\d\d[T ])?\d\d:\d\d:\d\d(?:[.,]\d++)?(?:Z|[+-]\d\d:?\d\d)?(?![,;\d])
      | \[(?!rocblaslt_|LogCmd)[^\[\]]*+\](?!\#)(?:<\w+>)?:?  # A rank or a time, but no prompt and no library's mark.
      | \(\w++\ pid=\d++[^()]*+\)                             # Ray and vLLM.
      | \d++:(?=\s)                                           # srun --label and ctest -V.
      | \#\d++\ \d++\.\d++(?=\ )                              # docker build.
      | [\w.-]++\ ++\|(?=\ )                                  # docker compose.
      | \++(?=\ )                                             # bash -x.
    )\ ?)+)
    """,
    re.VERBOSE,
)
_COMMENT = re.compile(r"(?:^|\s)#(?!\d)")
_PLAIN = str.maketrans(LOOKALIKES)


class Line(NamedTuple):
    number: int
    text: str  # Without blanks at its ends.
    spaced: str  # With them: they tell whether a wrap fell within a word.


def read_lines(text: str) -> Iterator[Line]:
    """Yield the lines that are neither blank nor comments, with a shell's continued lines joined."""
    parts: list[str] = []
    for number, line in enumerate([*text.split("\n"), ""], 1):
        line = _as_printed(line)
        if line.lstrip().startswith("#"):
            line = ""
        if line.rstrip().endswith("\\") and not _COMMENT.search(line):
            parts.append(line.rstrip().removesuffix("\\"))
            continue
        whole = " ".join([*parts, line])
        if stripped := whole.strip():
            yield Line(number - len(parts), stripped, whole)
        parts = []


def without_comment(line: str) -> str:
    """Cut a line at its comment. A number such as #3 starts none."""
    return _COMMENT.split(line, maxsplit=1)[0] if "#" in line else line


def _as_printed(line: str) -> str:
    if not line.isascii():
        line = line.translate(_PLAIN)
    if "\x1b" in line:
        line = _COLOUR.sub("", line)
    prefixes = _PREFIXES.match(line)
    return line[prefixes.end() :] if prefixes else line

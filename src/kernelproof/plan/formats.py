"""What a reader of one format of file is given, and what it gives."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kernelproof.plan.case import Case
from kernelproof.plan.findings import Finding
from kernelproof.targets.chip import Target
from kernelproof.targets.chips import Chips

_NOT_ON = re.compile(r"#+\s*not on ([^:#]+):(.*)", re.IGNORECASE)
_PROSE = re.compile(r"\s*#+\s*+(?!not on |- |\w+:)(\S.*)", re.IGNORECASE)  # Not YAML that was commented out.


@dataclass(frozen=True, slots=True)
class File:
    path: Path  # As the user gave it.
    text: str
    root: Path  # The folder that was given, or else the file's own.
    includes: Sequence[Path] = ()
    notes: list[str] = field(default_factory=list)  # For stderr. Readers add to it.


@dataclass(frozen=True, slots=True)
class Format:
    recognise: Callable[[str], object]
    read: Callable[[File], Iterable[Case]]
    lint: Callable[[Sequence[File], Chips, Sequence[Target]], Iterable[Finding]] | None = None
    suffixes: tuple[str, ...] = ()  # A folder is searched for such files.
    left_out: re.Pattern[str] | None = None  # Paths within that folder.
    is_log: bool = False  # Programs write it, so the lines around the cases may hold any bytes.


def remarks(lines: Sequence[str]) -> Iterator[tuple[str, str]]:
    """The chips and the text of each `# Not on CHIP: TEXT` comment, which may go on over the next lines."""
    for number, line in enumerate(lines):
        if match := _NOT_ON.search(line):
            words = [match[2].strip()]
            while number + len(words) < len(lines) and (more := _PROSE.match(lines[number + len(words)])):
                words.append(more[1].strip())
            yield match[1].strip(), " ".join(filter(None, words))

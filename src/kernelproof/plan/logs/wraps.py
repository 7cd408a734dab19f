"""Notice that a line is the rest of the case above it, which a mail, a terminal or an editor has wrapped.

The first part of a wrapped command is often a valid command, for another problem. The parts are never joined, since a
shell would not join them either, and only the file's author knows which is meant.
"""

import re
from collections.abc import Callable, Sequence

from kernelproof.errors import InputError
from kernelproof.plan.case import Case
from kernelproof.plan.logs.driver_commands import BOO
from kernelproof.plan.logs.lines import Line

_MOST_LINES = 8  # That are tried below a case.
# An option, perhaps after the end of a number or a type. `--Solution index: 7` is a bench program's output.
_STARTS_WITH_AN_OPTION = re.compile(
    r"(?:-?[\d_][\w.]*\s+)?--?(?:[a-z]\w*|[!@$#^%_])(?=[\s=]|$)(?! \w+:)", re.IGNORECASE
)
# A label such as `loss: `, or three words in a row of which none is an option.
_PROSE = re.compile(r"^\w+: |(?:(?<!\S)[^\s=-][^\s=]*+(?:\s+|$)){3}")
_END_OF_COMMAND = re.compile(r"[|;&<>#]")
_PROGRAM_NAME = re.compile(r"[a-z]{2,}\s", re.IGNORECASE)


class Head:
    """A line that gave cases, or that ends in a program's name, with the lines that have followed it."""

    def __init__(self, line: Line, cases: Sequence[Case]) -> None:
        self.number = line.number
        self._cases = cases
        self._cut_within_words = self._cut_between_words = line.spaced
        self._lines_below = 0

    def plainly_goes_on_in(self, line: Line) -> bool:
        """Whether the line starts with an option, or with the command that a program's name still lacks."""
        is_only_a_program = not self._cases and not self._lines_below
        return bool(_STARTS_WITH_AN_OPTION.match(line.text) or (is_only_a_program and BOO.match(line.text)))

    def is_out_of_reach(self, line: Line) -> bool:
        """Whether neither this line nor a later one can belong to it."""
        command = _END_OF_COMMAND.split(line.text, maxsplit=1)[0]
        return self._lines_below >= _MOST_LINES or bool(_PROSE.search(command))

    def goes_on_in(self, line: Line, read: Callable[[str], Sequence[Case]]) -> bool:
        """Take in the next line, and say whether it makes another valid case of what stands above it."""
        # After a number, a word such as `make` starts a command of its own.
        gap = " " if self._cut_within_words[-1].isdigit() and _PROGRAM_NAME.match(line.spaced) else ""
        self._cut_within_words += gap + line.spaced
        self._cut_between_words += f" {line.text}"
        self._lines_below += 1
        return any(self._differs(text, read) for text in (self._cut_within_words, self._cut_between_words))

    def _differs(self, text: str, read: Callable[[str], Sequence[Case]]) -> bool:
        try:
            joined = read(text.strip())
        except InputError:
            return False
        # Any word can pass for the name of a type that we cannot check.
        reasons = {"", *(case.unsupported for case in self._cases)}
        is_valid = all(case.unsupported in reasons for case in joined)
        return is_valid and bool(joined) and [case.id for case in joined] != [case.id for case in self._cases]

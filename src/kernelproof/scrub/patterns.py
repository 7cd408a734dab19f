"""The user's own patterns."""

import itertools
import re
from collections.abc import Mapping

from kernelproof.errors import InputError
from kernelproof.scrub.words import Span

PATTERNS = "KERNELPROOF_SCRUB_PATTERNS"
# pytest shortens quoted texts and the lines of its summary, and a pattern would not know what is left of its word.
_MAY_BE_CUT = re.compile(r"""['"]| - """)
_CUT_WORDS = re.compile(r"(?<![\w-])[\w-]++(?=\.\.\.)|(?<=\.\.\.)(?!(?i:passed|failed|ok|done)\b)[\w-]++")


def compile_pattern(text: str, place: str) -> re.Pattern[str]:
    """An error names the place and not the pattern, which is a secret."""
    try:
        pattern = re.compile(text, re.IGNORECASE)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(
            f"{place} is not a valid regular expression; put \\ before a special character to match it literally"
        ) from error
    if pattern.match(""):
        raise InputError(f"{place} matches an empty text; give a pattern that needs at least one character")
    return pattern


def patterns_in(text: str, file: str) -> list[re.Pattern[str]]:
    lines = [(number, line.strip()) for number, line in enumerate(text.splitlines(), 1) if line.strip()]
    if not lines:
        raise InputError(f"{file} holds no pattern; write one on each line, or leave the file out")
    return [compile_pattern(line, f"{file}:{number}") for number, line in lines]


def patterns_of(environment: Mapping[str, str]) -> list[re.Pattern[str]]:
    return patterns_in(given, PATTERNS) if (given := environment.get(PATTERNS, "")).strip() else []


def matches(line: bytes, patterns: list[re.Pattern[str]]) -> list[Span]:
    """Return the spans of bytes that the patterns take from a line."""
    text = line.decode("utf-8", "surrogateescape")
    if "..." in text and _MAY_BE_CUT.search(text):
        patterns = [*patterns, _CUT_WORDS]
    spans = []
    for pattern in patterns:
        if pattern.search(text):  # It is quicker than an iteration that finds nothing.
            spans += [found.span() for found in pattern.finditer(text) if found[0]]
    if not spans or text.isascii():
        return spans
    offsets = [0, *itertools.accumulate(len(character.encode(errors="surrogateescape")) for character in text)]
    return [(offsets[start], offsets[end]) for start, end in spans]

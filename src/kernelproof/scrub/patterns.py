"""The user's own patterns."""

import re
from collections.abc import Mapping

from kernelproof.errors import InputError
from kernelproof.scrub.words import MARK

PATTERNS = "KERNELPROOF_SCRUB_PATTERNS"
_MARK = MARK.decode()
# Where pytest shortens a quoted text, a pattern would not know what is left of its word.
_CUT_WORDS = re.compile(r"(?<![\w-])[\w-]++(?=\.\.\.)|(?<=[^\s.]\.\.\.)[\w-]++")


def compile_pattern(text: str, place: str) -> re.Pattern[str]:
    """An error names the place and not the pattern, which is a secret."""
    try:
        pattern = re.compile(text, re.IGNORECASE)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(f"{place} is no regular expression; put \\ before a sign that stands for itself") from error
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


def scrub_patterns(line: bytes, scrubbed: bytes, patterns: list[re.Pattern[str]]) -> bytes:
    """`scrubbed` is what our own rules leave of the line. Both look at the whole, or one would hide the other's cue."""
    text, left = (each.rstrip(b"\r\n").decode(errors="surrogateescape") for each in (line, scrubbed))
    if "..." in text and ("'" in text or '"' in text):
        patterns = [*patterns, _CUT_WORDS]
    if not any(pattern.search(text) for pattern in patterns):
        return scrubbed
    kept = _kept(text, left)
    for pattern in patterns:
        for found in pattern.finditer(text):
            kept[found.start() : found.end()] = bytes(len(found[0]))
    left = "".join(text[run.start() : run.end()] if run[1] else _MARK for run in re.finditer(b"(\1+)|\0+", kept))
    return left.encode(errors="surrogateescape") + line[len(line.rstrip(b"\r\n")) :]


def _kept(text: str, left: str) -> bytearray:
    """For each character, whether it is among what is left, where marks stand for the others."""
    kept, (first, *others) = bytearray(len(text)), left.split(_MARK)
    kept[: len(first)], end = b"\1" * len(first), len(first)
    for number, piece in enumerate(others, 1):
        start = len(text) - len(piece) if number == len(others) else text.find(piece, end + 1)
        if start > end:
            kept[start : (end := start + len(piece))] = b"\1" * len(piece)
    return kept

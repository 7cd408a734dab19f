"""The user's own patterns."""

import re
from collections.abc import Iterator, Mapping

from kernelproof.errors import InputError
from kernelproof.scrub.words import MARK

PATTERNS = "KERNELPROOF_SCRUB_PATTERNS"
_MARK = MARK.decode()
# pytest shortens quoted texts and the lines of its summary, and a pattern would not know what is left of its word.
_MAY_BE_CUT = re.compile(r"""['"]| - """)
_CUT_WORDS = re.compile(r"(?<![\w-])[\w-]++(?=\.\.\.)|(?<=\.\.\.)(?!(?i:passed|failed|ok|done)\b)[\w-]++")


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
    body = line.rstrip(b"\r\n")
    text = body.decode(errors="surrogateescape")
    if "..." in text and _MAY_BE_CUT.search(text):
        patterns = [*patterns, _CUT_WORDS]
    if not (spans := [found.span() for pattern in patterns for found in pattern.finditer(text) if found[0]]):
        return scrubbed
    pieces, done = list[str](), 0
    for start, end in sorted([*spans, *_marked(text, scrubbed.rstrip(b"\r\n").decode(errors="surrogateescape"))]):
        if start > done or not pieces:
            pieces.append(text[done:start])
        done = max(done, end)
    return _MARK.join([*pieces, text[done:]]).encode(errors="surrogateescape") + line[len(body) :]


def _marked(text: str, scrubbed: str) -> Iterator[tuple[int, int]]:
    """The spans of a text that marks stand for."""
    first, *others = scrubbed.split(_MARK)
    start = len(first)
    for number, piece in enumerate(others, 1):
        end = len(text) - len(piece) if number == len(others) else text.find(piece, start + 1)
        if end > start:
            yield start, end
            start = end + len(piece)
        elif number == len(others):
            yield start, len(text)

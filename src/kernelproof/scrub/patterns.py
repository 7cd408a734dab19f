"""The user's own patterns."""

import re

from kernelproof.errors import InputError
from kernelproof.scrub.words import MARK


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


def scrub_patterns(line: bytes, patterns: list[re.Pattern[str]]) -> bytes:
    text = line.rstrip(b"\r\n")
    decoded = text.decode(errors="surrogateescape")
    for pattern in patterns:
        decoded = pattern.sub(MARK.decode(), decoded)
    return decoded.encode(errors="surrogateescape") + line[len(text) :]

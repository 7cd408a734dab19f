"""What the filter's parts share: the mark, spans of a line, and rules that are tried only on their cues."""

import collections
import re
import string
from collections.abc import Iterable
from typing import NamedTuple

MARK = b"<redacted>"
Span = tuple[int, int]

_FOLDED = bytes(ord(chr(code).lower()) if chr(code) in string.ascii_letters else ord(" ") for code in range(256))


def fold(text: bytes) -> list[str]:
    """Return the runs of letters, in lower case: `simd_count` and `SIMD Count` give the same words."""
    return text.translate(_FOLDED).decode().split()


class Line(NamedTuple):
    """A line without its ending. `text` has one character for each byte, so that its spans are the bytes' too."""

    text: str
    words: list[str]

    @classmethod
    def of(cls, line: bytes) -> "Line":
        return cls(line.decode("latin-1"), fold(line))


class Rules:
    """Patterns, each after its cues, of which a line must have one for the pattern to be tried.

    A cue is a word in lower case, or a short pattern that starts with a fixed character, which Python finds quickly.
    A match stands for its group `it` if the pattern has one, and otherwise for all of itself.
    """

    def __init__(self, *rules: tuple[str, str]) -> None:
        self._by_word = collections.defaultdict[str, list[re.Pattern[str]]](list)
        self._by_sign: list[tuple[re.Pattern[str], re.Pattern[str]]] = []
        for cues, text in rules:
            pattern = re.compile(text, re.ASCII)
            for cue in cues.split():
                if cue.isalpha():
                    self._by_word[cue].append(pattern)
                else:
                    self._by_sign.append((re.compile(cue), pattern))

        self._words = frozenset(self._by_word)
        self._any_sign = re.compile("|".join(sign.pattern for sign, _ in self._by_sign))

    def spans(self, line: Line) -> list[Span]:
        text, patterns = line.text, []
        if self._any_sign.search(text):
            patterns += [pattern for sign, pattern in self._by_sign if sign.search(text)]
        for word in self._words.intersection(line.words):
            patterns += [pattern for pattern in self._by_word[word] if pattern not in patterns]
        return [found.span(pattern.groupindex.get("it", 0)) for pattern in patterns for found in pattern.finditer(text)]


def around(hidden: Iterable[Span]) -> list[slice]:
    """Return the stretches of a line that stay, with a mark due between each two. Spans that touch get one mark."""
    kept: list[slice] = []
    done = 0
    for start, end in sorted(hidden):
        if start > done or not kept:
            kept.append(slice(done, start))
        done = max(done, end)
    return [*kept, slice(done, None)]

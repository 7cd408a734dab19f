"""What the filter's parts share: the mark, spans of a line, and rules that are tried only on their cues."""

import collections
import functools
import itertools
import re
import string
from collections.abc import Iterable
from typing import NamedTuple

MARK = b"<redacted>"
WORD = "A-Za-z0-9_"  # In a class, Python matches this twice as fast as it does \w.
Span = tuple[int, int]

_FOLDED = bytes(ord(chr(code).lower()) if chr(code) in string.ascii_letters else ord(" ") for code in range(256))


def fold(text: bytes) -> list[str]:
    """Return the runs of letters, in lower case: `simd_count` and `SIMD Count` give the same words."""
    return text.translate(_FOLDED).decode().split()


class Line(NamedTuple):
    """A line without its ending. `text` has one character for each byte, so that its spans are the bytes' too."""

    text: str
    lower: bytes
    words: list[str]

    @classmethod
    def of(cls, line: bytes) -> "Line":
        return cls(line.decode("latin-1"), line.lower(), fold(line))


@functools.cache
def _compiled(pattern: str) -> re.Pattern[str]:
    """Compile a rule when it is first cued, since a log needs few of them."""
    return re.compile(pattern, re.ASCII)


class Rules:
    """Patterns, each after its cues, of which a line must have one for the pattern to be tried.

    A cue is a word, or a sign: a short pattern that starts with a fixed character, which Python finds quickly. Both are
    looked for in the line in lower case.
    A match stands for its group `it` if the pattern has one, and otherwise for all of itself.
    """

    def __init__(self, *rules: tuple[str, str]) -> None:
        self.patterns = [text for _, text in rules]
        self._by_word = collections.defaultdict[str, set[int]](set)
        by_sign = collections.defaultdict[bytes, set[int]](set)
        for number, (cues, _) in enumerate(rules):
            for cue in cues.split():
                if cue.isalpha():
                    self._by_word[cue].add(number)
                else:
                    by_sign[cue.encode()].add(number)

        self._words = frozenset(self._by_word)
        self._any_sign = re.compile(b"|".join(by_sign))
        self._by_sign = [(re.compile(sign), numbers) for sign, numbers in by_sign.items()]
        # Python skips quickly to a first character that all alternatives share.
        by_start = itertools.groupby(sorted(by_sign), lambda sign: sign.removeprefix(b"\\")[:1])
        self._signs_by_start = [re.compile(b"|".join(signs)) for _, signs in by_start]

    def has_a_sign(self, text: bytes) -> bool:
        """Tell whether a text, best a long one, has any cue that is a sign."""
        lower = text.lower()
        return any(signs.search(lower) for signs in self._signs_by_start)

    def cued(self, line: Line) -> set[int]:
        """Return the numbers of the rules whose cues the line has."""
        cued: set[int] = set()
        for word in self._words.intersection(line.words):
            cued |= self._by_word[word]
        if first := self._any_sign.search(line.lower):
            for sign, numbers in self._by_sign:
                if sign.search(line.lower, first.start()):
                    cued |= numbers
        return cued

    def spans(self, line: Line) -> list[Span]:
        spans = []
        for number in self.cued(line):
            pattern = _compiled(self.patterns[number])
            for found in pattern.finditer(line.text):
                spans.append(found.span(pattern.groupindex.get("it", 0)))
        return spans


def around(hidden: Iterable[Span]) -> list[slice]:
    """Return the stretches of a line that stay, with a mark due between each two. Spans that touch get one mark."""
    kept: list[slice] = []
    done = 0
    for start, end in sorted(hidden):
        if start > done or not kept:
            kept.append(slice(done, start))
        done = max(done, end)
    return [*kept, slice(done, None)]

"""Decide what goes from one line.

Nearly all is decided on the line's shape, in which each digit is 0. Most lines of a log have the shape of an earlier
one, so the stream can keep the answers.
"""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kernelproof.scrub import identities, safe
from kernelproof.scrub.devices import names_a_device
from kernelproof.scrub.names import TESTS, common_name
from kernelproof.scrub.rows import fields_of_a_stray_row
from kernelproof.scrub.words import Line, Span, fold

_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_COVER = "\x01"  # Stands for what is settled, and is neither a letter, a digit nor a blank.

# A number is any run of letters and digits that has a digit, or a long one of hexadecimal letters. Those that a sign
# joins are one, as in 1,024.5 or 12:30:01, and so are a date and its time. The words that hyphens tie to a number go
# with it, since that is how hosts are named. So does a unit that would tell its order of magnitude.
_PART = r"(?:[A-Za-z]*+0[A-Za-z0]*+|(?:[a-f]{8,64}+|[A-F]{8,64}+)(?![A-Za-z]))"
_JOINT = r"(?:-(?:[a-z]++-){0,8}+|, ?|[+.:_]|(?<=-00) (?=00:))"
_NUMBER = rf"(?:[a-z]++-){{0,8}}+{_PART}(?:{_JOINT}{_PART})*+(?:-[a-z]++\b){{0,8}}+(?: {safe.UNIT})?"

# Passing over plain words within one match is several times faster than a search that starts anew at each character.
_PLAIN = r"[^A-Za-z0\"]++|[A-Za-z]++(?![-+0]|_0)(?<![A-Fa-f]{8})"
_NUMBERS, _SAFE_WORDS = (
    re.compile(rf"(?:{_PLAIN})*+(?:(?P<it>{wanted})|[A-Za-z0]++|.|$)", re.ASCII) for wanted in (_NUMBER, safe.WORDS)
)


class Decision(NamedTuple):
    hidden: list[Span]
    widths: list[Span]  # The digits of what may be a type, such as f32. They stay if they are a type's.


def shape_of(text: bytes) -> bytes:
    return text.translate(_ZEROS)


def for_a_name(shape: bytes) -> Decision:
    """Decide what goes from a name, in which numbers are safe."""
    return Decision(identities.EVERYWHERE.spans(Line.of(shape)), [])


def for_text(shape: bytes) -> Decision:
    """Decide what goes from a line of any program's output."""
    if not (common := common_name(shape.decode("latin-1"))):
        return _for_a_whole_line(shape)
    # With a plain name in the place of its own, the line is most likely one that was decided a moment ago.
    (start, end), plain = common
    frame = _for_a_frame(shape[:start] + plain + shape[end:])
    in_the_name = [(start + first, start + last) for first, last in for_a_name(shape[start:end]).hidden]
    if not (frame.hidden or frame.widths):
        return Decision(in_the_name, [])
    growth = end - start - len(plain)
    return Decision(in_the_name + _shifted(frame.hidden, start, growth), _shifted(frame.widths, start, growth))


def _shifted(spans: list[Span], after: int, growth: int) -> list[Span]:
    def moved(place: int) -> int:
        return place + growth if place > after else place

    return [(moved(start), moved(end)) for start, end in spans]


def _for_a_whole_line(shape: bytes) -> Decision:
    line = Line.of(shape)
    hidden = identities.EVERYWHERE.spans(line)
    # A test's name may hold any word, and another process's output may stand on either side of it.
    rest = _covered(line.text.replace(_COVER, " "), TESTS.spans(line))
    outside_names = line if rest == line.text else Line.of(rest.encode("latin-1"))
    if names_a_device(outside_names.words):
        hidden += _device_stretches(rest)
    hidden += identities.OUTSIDE_NAMES.spans(outside_names)
    widths = []
    if "0" in rest:
        fields = fields_of_a_stray_row(rest.partition(_COVER)[0])
        hidden += fields
        rest = _covered(rest, [*fields, *safe.NUMBERS.spans(line)])
    if "0" in rest:
        words = [word for word in _SAFE_WORDS.finditer(rest) if word["it"]]
        widths = [word.span("width") for word in words if word["width"]]
        rest = _covered(rest, [word.span("it") for word in words])
    return Decision(hidden + [number.span("it") for number in _NUMBERS.finditer(rest) if number["it"]], widths)


_for_a_frame = functools.lru_cache(maxsize=128)(_for_a_whole_line)


def _device_stretches(text: str) -> Iterator[Span]:
    for stretch in re.finditer(f"[^{_COVER}]+", text):
        if names_a_device(fold(stretch[0].encode("latin-1"))):
            yield stretch.span()


def _covered(text: str, spans: Iterable[Span]) -> str:
    pieces, done = [], 0
    for start, end in sorted(spans):
        if end > done:
            pieces += [text[done:start], _COVER * (end - max(start, done))]
            done = end
    return "".join([*pieces, text[done:]])

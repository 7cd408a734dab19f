"""Decide what goes from one line.

Nearly all is decided on the line's shape, in which each digit is 0. Most lines of a log have the shape of an earlier
one, so the stream can keep the answers.
"""

import functools
import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from kernelproof.scrub import identities, safe
from kernelproof.scrub.devices import names_a_device
from kernelproof.scrub.names import TESTS
from kernelproof.scrub.rows import fields_of_a_stray_row
from kernelproof.scrub.words import Line, Span, fold

_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_ASCII = bytes(range(128))
_WIDE_CHARACTER = re.compile(
    rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}"
)  # In UTF-8.
_COVER = "\x01"  # Stands for what is settled, and is neither a letter, a digit nor a blank.

# A number is any run of letters and digits that has a digit, or a long one of hexadecimal letters. Those that a sign
# joins are one, as in 1,024.5 or 12:30:01, and so are a date and its time. The words that hyphens tie to a number go
# with it, since that is how hosts are named. So does a unit that would tell its order of magnitude.
_PART = r"(?:[A-Za-z]*+0[A-Za-z0]*+|(?:[a-f]{8,64}+|[A-F]{8,64}+)(?![A-Za-z]))"
_JOINT = r"(?:-(?>(?:[a-z]++-){0,8})|, ?|[+.:_]|(?<=-00) (?=00:))"
_REST = rf"(?>(?:{_JOINT}{_PART})*)(?>(?:-[a-z]++\b){{0,8}})(?: {safe.UNIT})?"
_NUMBER = rf"(?>(?:[a-z]++-){{0,8}}){_PART}{_REST}"

# Without these signs and a run of hexadecimal letters, each number of a line starts with a digit, and none is part of
# a safe word.
SIGNS_OF_OTHER_NUMBERS = (r"0(?<=[a-z_+]0)", r"-(?<=[a-z]-)0", r'"\(0', _COVER)
NUMBER_FROM_A_DIGIT = f"0[A-Za-z0]*+{_REST}"

# Passing over plain words within one match is several times faster than a search that starts anew at each character.
_PLAIN = r"[^A-Za-z0\"]++|[A-Za-z]++(?![-+0]|_0)(?<![A-Fa-f]{8})"
_NUMBERS, _SAFE_WORDS = (
    re.compile(rf"(?>(?:{_PLAIN})*)(?:(?P<it>{wanted})|[A-Za-z0]++|.|$)", re.ASCII) for wanted in (_NUMBER, safe.WORDS)
)
_DIGIT_IN_A_WORD = re.compile("0(?<=[A-Za-z_+(-]0)")  # Each safe word has one.
_HEX_LETTERS = re.compile("[A-Fa-f][A-Fa-f]{7}")  # The one kind of number that has no digit.


class Decision(NamedTuple):
    hidden: list[Span]
    widths: list[Span]  # The digits of what may be a type, such as f32. They stay if they are a type's.


def shape_of(text: bytes) -> bytes:
    """Return the text with 0 for each byte of a digit, in any script."""
    shape = text.translate(_ZEROS)
    if shape.isascii():
        return shape
    if not any(map(_is_a_digit, _WIDE_CHARACTER.findall(shape.translate(None, delete=_ASCII)))):
        return shape  # The search below is slow on the ASCII between them.
    return _WIDE_CHARACTER.sub(lambda found: b"0" * len(found[0]) if _is_a_digit(found[0]) else found[0], shape)


@functools.lru_cache(maxsize=4096)
def _is_a_digit(encoded: bytes) -> bool:
    category = unicodedata.category(encoded.decode(errors="replace")[0])
    return category in ("Nd", "No")  # No: superscripts, fractions and the like.


def for_a_name(shape: bytes) -> Decision:
    """Decide what goes from a name, in which numbers are safe."""
    return Decision(identities.EVERYWHERE.spans(Line.of(shape)), [])


def for_text(shape: bytes) -> Decision:
    """Decide what goes from a line of any program's output."""
    line = Line.of(shape)
    hidden = identities.EVERYWHERE.spans(line)
    if not (_may_have_a_number(line.text) or names_a_device(line.words) or identities.OUTSIDE_NAMES.cues.in_line(line)):
        return Decision(hidden, [])
    # A test's name may hold any word, and another process's output may stand on either side of it.
    rest = _covered(line.text.replace(_COVER, " "), TESTS.spans(line))
    outside_names = line if rest == line.text else Line.of(rest.encode("latin-1"))
    if names_a_device(outside_names.words):
        hidden += _device_stretches(rest)
    hidden += identities.OUTSIDE_NAMES.spans(outside_names)
    if "0" in rest:
        fields = fields_of_a_stray_row(rest.partition(_COVER)[0])
        hidden += fields
        rest = _covered(rest, fields + safe.NUMBERS.spans(line))
    numbers = for_numbers(rest)
    return Decision(hidden + numbers.hidden, numbers.widths)


def for_numbers(text: str) -> Decision:
    """Decide what goes from a shape in which no number is safe by its place."""
    if not _may_have_a_number(text):
        return Decision([], [])
    widths = []
    if _DIGIT_IN_A_WORD.search(text):
        words = [word for word in _SAFE_WORDS.finditer(text) if word["it"]]
        widths = [word.span("width") for word in words if word["width"]]
        text = _covered(text, [word.span("it") for word in words])
    return Decision([number.span("it") for number in _NUMBERS.finditer(text) if number["it"]], widths)


def _may_have_a_number(text: str) -> bool:
    return "0" in text or bool(_HEX_LETTERS.search(text))


def _device_stretches(text: str) -> Iterator[Span]:
    for stretch in re.finditer(f"[^{_COVER}]+", text):
        if names_a_device(fold(stretch[0].encode("latin-1"))):
            yield stretch.span()


def _covered(text: str, spans: list[Span]) -> str:
    if not spans:
        return text
    pieces, done = [], 0
    for start, end in sorted(spans):
        if end > done:
            pieces += [text[done:start], _COVER * (end - max(start, done))]
            done = end
    return "".join([*pieces, text[done:]])

"""Comma-separated results. A value survives only under a known column of a header that its whole row fits."""

import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from kernelproof.scrub.columns import ANCHORS, FORMS, SIZES, VERDICT
from kernelproof.scrub.words import MARK

MOST_COLUMNS = 200

# What a CI service, ctest, pytest, a launcher or our own console puts before a line, and a bench's own `[0]:`.
_PREFIX = rb"[ \t]*+(?:\[?\d{4}-\d\d-\d\dT[\d:.]++Z\]? |\d{1,4}: |\[\w{1,16}\][: ]|[|>E] ++){0,4}[ \t]*+"
_START = re.compile(_PREFIX)
_HEADER = re.compile(rb"(?:[A-Za-z][\w/()%-]*+, ?)++[A-Za-z][\w/()%-]*+ *")
_DIGITS_AT_A_NAMES_END = re.compile(rb"(?<!\d)\d++(?=,| *+$)")  # They may be a row's, after a header that was cut.
_UNKNOWN_VALUE = rb'(?:"[^"]*+"|[^,"[]*+)'  # A bracket starts a gtest's line.

STARTS_WITH_A_NUMBER = re.compile(_PREFIX + rb"[-+.:e]{0,2}\d")
_LONE_NUMBER = re.compile(STARTS_WITH_A_NUMBER.pattern + rb"[-+.:e\d ]*+")
_NOT_A_ROW = re.compile(
    rb"\[[^][]*+\]|\([^()]*+\)|\{[^{}]*+\}"  # Shapes, parameters and arguments.
    rb"|,(?=[A-Za-z_]\w*+=)|-W[lap],\S*+"  # Our own problems, and a compiler's flags.
    rb"|(?<![\d,.])\d{1,3}(?:,\d{3})++(?= (?:of|passed|failed|skipped|xfailed|tests|cases|values|kernels)\b)"
)
_SIGN_OF_A_ROW = re.compile(
    rb",\S|^\S++(?<=,)$"  # Prose has a blank after a comma.
    rb"|(?:^|,) *+[-+.e]{0,2}\d[-+.e\d]*+ *+(?:,|$)|, \d++\.\d++(?! [a-z])"  # So has rocblas-bench.
)
_FIELD = re.compile(rb"%s|[^,]++" % SIZES)
_EVIDENT = re.compile(rb"%s|%s" % (SIZES, VERDICT))


@dataclass(frozen=True, slots=True)
class _Table:
    header: bytes
    scrubbed_header: bytes
    row: re.Pattern[bytes]  # Its groups are the stretches that survive.
    scrubbed_row: bytes  # With `%s` for each group.


@functools.lru_cache(maxsize=64)
def _table(header: bytes) -> _Table | None:
    names = [name.strip() for name in header.lower().split(b",")]
    if ANCHORS.isdisjoint(names) or len(names) > MOST_COLUMNS:
        return None
    row, scrubbed = [], []
    for is_known, stretch in itertools.groupby(_forms(names), bool):
        forms = [b" ?(?:%s) ?" % form if form else _UNKNOWN_VALUE for form in stretch]
        row += [b"(%s)" % b",".join(forms)] if is_known else forms
        scrubbed += [b"%s"] if is_known else [MARK] * len(forms)
    return _Table(header, _DIGITS_AT_A_NAMES_END.sub(MARK, header), re.compile(b",".join(row)), b",".join(scrubbed))


def _forms(names: list[bytes]) -> Iterator[bytes | None]:
    for place, name in enumerate(names):
        may_be_cut = len(name) == 1 and place in (0, len(names) - 1)  # As `n` is what is left of `num_cu`.
        yield None if may_be_cut or names.index(name) < place else FORMS.get(name)


def without_header(text: bytes) -> bytes:
    """Whatever may be a piece of a row keeps only the fields that show by themselves what they are."""
    if b"," not in text:
        return MARK if _LONE_NUMBER.fullmatch(text) else text
    if _SIGN_OF_A_ROW.search(_NOT_A_ROW.sub(b"_", text)):
        return _FIELD.sub(lambda field: field[0] if _EVIDENT.fullmatch(field[0]) else MARK, text)
    return text


class Rows:
    """Remembers the last header."""

    def __init__(self) -> None:
        self._table: _Table | None = None

    def scrubbed(self, line: bytes) -> bytes | None:
        """A header, or a row that fits the last one. None for any other line."""
        start = prefix.end() if (prefix := _START.match(line)) else 0
        text, table = line[start:], self._table
        if table and text == table.header:  # A bench repeats it for each row.
            return line[:start] + table.scrubbed_header
        if table and (row := table.row.fullmatch(text)):
            return line[:start] + table.scrubbed_row % row.groups()
        if _HEADER.fullmatch(text) and (table := _table(text)):
            self._table = table
            return line[:start] + table.scrubbed_header
        return None

"""Comma-separated results. A value survives only under a known column of a header that its whole row fits."""

import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from kernelproof.scrub.columns import ANCHORS, FORMS, SIZES, VERDICT
from kernelproof.scrub.cues import Block
from kernelproof.scrub.names import PREFIX
from kernelproof.scrub.words import MARK, Span

MOST_COLUMNS = 200

_START = re.compile(PREFIX.encode())
_HEADER = re.compile(rb"(?>(?:[A-Za-z][\w/()%-]*+, ?)+)[A-Za-z][\w/()%-]*+ *")
_UNKNOWN_VALUE = rb'(?:"[^"]*+"|[^,"[]*+)'  # A bracket starts a gtest's line.

_STRAY_FIELD = rf'(?:{SIZES.decode()}|[^,"=(){{}}[\]]*+)'
_STRAY_ROW = re.compile(rf"{PREFIX}(?=[^ ,]*+,)(?P<row>{_STRAY_FIELD}(?>(?:,(?! ){_STRAY_FIELD})+))")
_FIELD = re.compile(rf"{SIZES.decode()}|[^,]++")
_EVIDENT = re.compile(f"{SIZES.decode()}|{VERDICT.decode()}")
_BARE_NUMBER = re.compile(r"(?:^|,)[-+.e]{0,2}\d[-+.e\d]*+(?:,|$)")

_COMMA = re.compile(b",")
_COMMA_AT_A_NUMBER = re.compile(rb",(?! )(?:[-+.e]{0,2}0|(?<=[-+.e0],))")  # Each stray row has one.
_END_OF_A_HEADER = re.compile(rb", ?[a-z][\w/()%-]*+ *+\n")


@dataclass(frozen=True, slots=True)
class _Table:
    header: bytes
    row: re.Pattern[bytes]  # Its groups are the stretches that survive.
    scrubbed_row: bytes  # With `%s` for each group.


def _table_under(text: bytes) -> _Table | None:
    """Return the table of which a text is the header, if it is one."""
    return _table(text) if _HEADER.fullmatch(text) else None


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
    return _Table(header, re.compile(b",".join(row)), b",".join(scrubbed))


def _forms(names: list[bytes]) -> Iterator[bytes | None]:
    for place, name in enumerate(names):
        may_be_cut = len(name) == 1 and place in (0, len(names) - 1)  # As `n` is what is left of `num_cu`.
        yield None if may_be_cut or names.index(name) < place else FORMS.get(name)


def fields_of_a_stray_row(line: str) -> list[Span]:
    """Return what goes from a row, or a piece of one, that fits no header: all but a verdict and quoted sizes."""
    if "," not in line or not (found := _STRAY_ROW.fullmatch(line)) or not _BARE_NUMBER.search(found["row"]):
        return []
    return [field.span() for field in _FIELD.finditer(line, found.start("row")) if not _EVIDENT.fullmatch(field[0])]


class Rows:
    """Remembers the last header."""

    def __init__(self) -> None:
        self._table: _Table | None = None
        self._line_of_the_header = b""

    def candidates(self, block: Block) -> Iterator[Span]:
        """Yield the lines of the next block that may be a header, a row or a stray row."""
        if b"," not in block.shapes:
            return iter(())
        lines = (block.shapes[start:end].rstrip(b"\r\n") for start, end in block.lines_with(_END_OF_A_HEADER))
        may_have_a_table = self._table or any(_table_under(line[_end_of_prefix(line) :]) for line in lines)
        return block.lines_with(_COMMA if may_have_a_table else _COMMA_AT_A_NUMBER)

    def scrubbed(self, line: bytes) -> tuple[bytes, bytes] | None:
        """Return what stands before a row that fits the last header, and the row's known values; else None."""
        if line == self._line_of_the_header:  # A bench repeats it for each row.
            return None
        start = _end_of_prefix(line)
        text, table = line[start:], self._table
        if table and text == table.header:
            return None
        if table and (row := table.row.fullmatch(text)):
            return line[:start], table.scrubbed_row % row.groups()
        if table := _table_under(text):
            self._table, self._line_of_the_header = table, line
        return None


def _end_of_prefix(line: bytes) -> int:
    return prefix.end() if (prefix := _START.match(line)) else 0

"""Takes a log in pieces of any size, and gives it back scrubbed, line by line."""

import codecs
import re
from collections.abc import Iterable

from kernelproof.scrub.devices import DeviceLines
from kernelproof.scrub.escapes import ESCAPE
from kernelproof.scrub.measures import scrub_measures
from kernelproof.scrub.names import TEST
from kernelproof.scrub.patterns import scrub_patterns
from kernelproof.scrub.rows import STARTS_WITH_A_NUMBER, Rows, without_header
from kernelproof.scrub.values import scrub_values
from kernelproof.scrub.words import MARK, words_of

LONGEST_LINE = 64 << 10
_TOO_LONG = b"<redacted: too long a line>"

_COMMA, _ESC = b",\x1b"  # `in` finds a number several times faster than it does bytes.
_ESCAPE = re.compile(ESCAPE.pattern.encode(), re.VERBOSE)
_GTEST_TIME = re.compile(rb" \(\d++ ms(?: total)?\)")  # Without it, a line is as under GTEST_PRINT_TIME=0.


class Scrubber:
    """For one stream. What it gives does not depend on where the stream was cut into pieces."""

    def __init__(self, patterns: Iterable[re.Pattern[str]] = (), *, host: str = "") -> None:
        self._patterns = list(patterns)
        self._host = host.partition(".")[0].lower().encode()
        self._rows = Rows()
        self._unfinished = b""

    def feed(self, piece: bytes) -> bytes:
        """The lines that `piece` finishes."""
        piece = piece.replace(b"\0", b"")  # What is left of UTF-16 is readable, by us and by anyone.
        end = max(piece.rfind(b"\n"), piece.rfind(b"\r")) + 1
        lines, rest = (self._unfinished + piece[:end], piece[end:]) if end else (b"", self._unfinished + piece)
        self._unfinished = rest[: LONGEST_LINE + 1]
        return self._scrubbed(lines) if lines else b""

    def close(self) -> bytes:
        """The last line, if it had no end."""
        return self.feed(b"\n")[:-1]

    def without_names(self, block: bytes) -> bytes:
        """Whole lines, with only product codes, hosts and the user's patterns removed."""
        block = _ESCAPE.sub(b"", block.replace(b"\0", b""))
        return self._without_patterns(block, scrub_values(block, set(), self._host, labelled=False))

    def _scrubbed(self, block: bytes) -> bytes:
        if max(map(len, block.splitlines())) > LONGEST_LINE:
            block = b"".join(map(_bounded, block.splitlines(keepends=True)))
        block = block.replace(codecs.BOM_UTF8, b"")
        block = _GTEST_TIME.sub(b"", _ESCAPE.sub(b"", block) if _ESC in block else block)
        words = words_of(block)
        devices = DeviceLines(block, words)
        has_devices = bool(devices)
        lines = block.splitlines(keepends=True)
        for place, line in enumerate(lines):
            if _COMMA in line or STARTS_WITH_A_NUMBER.match(line) or (has_devices and devices.includes(line)):
                text = line.rstrip(b"\r\n")
                lines[place] = self._line(text, devices) + line[len(text) :]
        block = b"".join(lines)
        # In this order, or `K: 64 GFLOPS: 9` would keep its 9.
        return self._without_patterns(block, scrub_measures(scrub_values(block, words, self._host)))

    def _without_patterns(self, block: bytes, scrubbed: bytes) -> bytes:
        if not self._patterns:
            return scrubbed
        pairs = zip(block.splitlines(keepends=True), scrubbed.splitlines(keepends=True), strict=True)
        return b"".join([scrub_patterns(*pair, self._patterns) for pair in pairs])

    def _line(self, line: bytes, devices: DeviceLines) -> bytes:
        if _COMMA in line and (row := self._rows.scrubbed(line)):
            return row
        # A test's name may hold any word, and another process's output may stand on either side of it.
        if test := TEST.search(line):
            return _text(line[: test.start()], devices) + test[0] + _text(line[test.end() :], devices)
        return _text(line, devices)


def _bounded(line: bytes) -> bytes:
    text = line.rstrip(b"\r\n")
    return line if len(text) <= LONGEST_LINE else _TOO_LONG + line[len(text) :]


def _text(text: bytes, devices: DeviceLines) -> bytes:
    return MARK if devices.includes(text) else without_header(text)

"""Takes a log in pieces of any size, and gives it back scrubbed, line by line."""

import codecs
import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from kernelproof.scrub.escapes import without_escapes
from kernelproof.scrub.identities import NVIDIA_CODE, NVIDIA_CODE_SHAPE, own_host
from kernelproof.scrub.lines import Decision, for_a_name, for_text, shape_of
from kernelproof.scrub.patterns import matches
from kernelproof.scrub.rows import Rows
from kernelproof.scrub.safe import TYPE_WIDTHS
from kernelproof.scrub.words import MARK, Span, around

LONGEST_LINE = 64 << 10
_TOO_LONG = b"<redacted: too long a line>"
_MOST_REMEMBERED_BYTES = 4 << 20

_COMMA = ord(",")  # `in` finds a number several times faster than it does bytes.
_GTEST_TIME = re.compile(rb" \(\d++ ms(?: total)?\)")  # Without it, a line is as under GTEST_PRINT_TIME=0.


@dataclass(frozen=True, slots=True)
class _Plan:
    """What goes from every line of one shape."""

    hidden: list[Span]
    kept: list[slice]  # The rest.
    # What may go besides, which only the line's own digits tell.
    widths: list[Span]
    by_digits: list[re.Pattern[bytes]]


_NOTHING_GOES = _Plan([], [slice(None)], [], [])


class _Plans(dict[bytes, _Plan]):
    """The plans for the latest shapes, each made when it is first asked for. A shape may have a line's ending."""

    def __init__(self, decide: Callable[[bytes], Decision], host: bytes) -> None:
        self._decide, self._host = decide, host
        self._host_shape = shape_of(host)
        self._size_bytes = 0

    def __missing__(self, shape: bytes) -> _Plan:
        decision = self._decide(shape.rstrip(b"\r\n"))
        hidden, widths = decision.hidden, decision.widths
        by_digits = []
        if NVIDIA_CODE_SHAPE.search(shape):
            by_digits.append(NVIDIA_CODE)
        if self._host and self._host_shape in shape.lower():
            by_digits.append(own_host(self._host))
        if self._size_bytes > _MOST_REMEMBERED_BYTES:
            self.clear()
            self._size_bytes = 0
        self._size_bytes += len(shape) + 200 * (len(hidden) + len(widths) + 1)
        plan = _Plan(hidden, around(hidden), widths, by_digits) if hidden or widths or by_digits else _NOTHING_GOES
        self[shape] = plan
        return plan


# Streams share them, since each field of a report is a stream of its own.
_plans = functools.lru_cache(maxsize=4)(_Plans)


class Scrubber:
    """For one stream. What it gives does not depend on where the stream was cut into pieces."""

    def __init__(self, patterns: Iterable[re.Pattern[str]] = (), *, host: str = "") -> None:
        self._patterns = list(patterns)
        short_name = host.partition(".")[0].lower().encode()
        self._for_text, self._for_names = _plans(for_text, short_name), _plans(for_a_name, short_name)
        self._rows = Rows()
        self._unfinished = b""

    def feed(self, piece: bytes) -> bytes:
        """Return the lines that `piece` finishes."""
        piece = piece.replace(b"\0", b"")  # What is left of UTF-16 is readable, by us and by anyone.
        end = max(piece.rfind(b"\n"), piece.rfind(b"\r")) + 1
        lines, rest = (self._unfinished + piece[:end], piece[end:]) if end else (b"", self._unfinished + piece)
        self._unfinished = rest[: LONGEST_LINE + 1]
        return self._scrubbed(lines) if lines else b""

    def close(self) -> bytes:
        """Return the last line, if it had no end."""
        return self.feed(b"\n")[:-1]

    def names(self, block: bytes) -> bytes:
        """Return whole lines that are names, from which only identities and the user's patterns go."""
        return b"".join(self._one(line, self._for_names) for line in without_escapes(block).splitlines(keepends=True))

    def _scrubbed(self, block: bytes) -> bytes:
        if len(block) > LONGEST_LINE and max(map(len, block.splitlines())) > LONGEST_LINE:
            block = b"".join(map(_bounded, block.splitlines(keepends=True)))
        block = _GTEST_TIME.sub(b"", without_escapes(block.replace(codecs.BOM_UTF8, b"")))
        lines, plans = block.splitlines(keepends=True), self._for_text
        for number, shape in enumerate(shape_of(block).splitlines(keepends=True)):
            if _COMMA in shape and (row := self._row(lines[number])):
                lines[number] = row
            elif (plan := plans[shape]) is not _NOTHING_GOES or self._patterns:
                lines[number] = self._by_plan(lines[number], plan)
        return b"".join(lines)

    def _row(self, line: bytes) -> bytes | None:
        text = line.rstrip(b"\r\n")
        if not (row := self._rows.scrubbed(text)):
            return None
        prefix, values = row
        return self._one(prefix, self._for_text) + self._one(values, self._for_names) + line[len(text) :]

    def _one(self, line: bytes, plans: _Plans) -> bytes:
        return self._by_plan(line, plans[shape_of(line)])

    def _by_plan(self, line: bytes, plan: _Plan) -> bytes:
        """Every rule sees the whole line, so that none hides another's cue."""
        kept = plan.kept
        if plan.widths or plan.by_digits or self._patterns:
            further = [(start, end) for start, end in plan.widths if line[start:end] not in TYPE_WIDTHS]
            further += [found.span() for pattern in plan.by_digits for found in pattern.finditer(line)]
            if self._patterns:
                further += matches(line.rstrip(b"\r\n"), self._patterns)
            if further:
                kept = around(plan.hidden + further)
        return MARK.join([line[stretch] for stretch in kept])


def _bounded(line: bytes) -> bytes:
    text = line.rstrip(b"\r\n")
    return line if len(text) <= LONGEST_LINE else _TOO_LONG + line[len(text) :]

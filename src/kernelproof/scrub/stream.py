"""Takes a log in pieces of any size, and gives it back scrubbed, in whole lines."""

import codecs
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from kernelproof.scrub.builds import STEP, scrubbed_steps
from kernelproof.scrub.cues import Block
from kernelproof.scrub.escapes import without_escapes
from kernelproof.scrub.identities import exact_patterns
from kernelproof.scrub.lines import Decision, for_a_name, for_text, shape_of
from kernelproof.scrub.names import with_blank_names
from kernelproof.scrub.patterns import matches
from kernelproof.scrub.prose import other_stretches, scrubbed_prose
from kernelproof.scrub.rows import Rows
from kernelproof.scrub.safe import TYPE_WIDTHS
from kernelproof.scrub.words import MARK, Span, around

LONGEST_LINE = 64 << 10
_TOO_LONG = b"<redacted: too long a line>"
_MOST_REMEMBERED_BYTES = 4 << 20
_BLOCK_BYTES = 64 << 10  # The words of a block fit a core's cache.
_LEAST_PROSE_BYTES = 2 << 10  # In less, the search for prose costs more than it saves.
_SHARE_WORTH_A_SEARCH = 0.2

_COMMA, _PARENTHESIS = b",("  # `in` finds a number several times faster than it does bytes.
_GTEST_TIME = re.compile(rb" \(\d++ ms(?: total)?\)")  # Without it, a line is as under GTEST_PRINT_TIME=0.


@dataclass(frozen=True, slots=True)
class _Plan:
    """What goes from every line of one shape."""

    hidden: list[Span]
    kept: list[slice]  # The rest.
    widths: list[Span]  # What may go besides, which only the line's own digits tell.


_NOTHING_GOES = _Plan([], [slice(None)], [])


class _Plans(dict[bytes, _Plan]):
    """The plans for the latest shapes, each made when it is first asked for. A shape may have a line's ending."""

    def __init__(self, decide: Callable[[bytes], Decision]) -> None:
        self._decide = decide
        self._size_bytes = 0
        self.decided_bytes = 0  # Of all the shapes that ever were new.

    def __missing__(self, shape: bytes) -> _Plan:
        hidden, widths = self._decide(shape.rstrip(b"\r\n"))
        self.decided_bytes += len(shape)
        if self._size_bytes > _MOST_REMEMBERED_BYTES:
            self.clear()
            self._size_bytes = 0
        self._size_bytes += len(shape) + 200 * (len(hidden) + len(widths) + 1)
        plan = _Plan(hidden, around(hidden), widths) if hidden or widths else _NOTHING_GOES
        self[shape] = plan
        return plan


# Streams share them, since each field of a report is a stream of its own.
_FOR_TEXT, _FOR_NAMES = _Plans(for_text), _Plans(for_a_name)


class Scrubber:
    """Scrubs one stream. What it gives does not depend on where the stream was cut into pieces."""

    def __init__(self, patterns: Iterable[re.Pattern[str]] = (), *, host: str = "") -> None:
        self._patterns = list(patterns)
        self._host = host.partition(".")[0].lower().encode()
        self._rows = Rows()
        self._unfinished = b""
        self._expects_prose = True

    def feed(self, piece: bytes) -> bytes:
        """Return the lines that `piece` finishes."""
        blocks = (self._whole_lines(piece[at : at + _BLOCK_BYTES]) for at in range(0, len(piece), _BLOCK_BYTES))
        return b"".join([self._scrubbed(block) for block in blocks if block])

    def close(self) -> bytes:
        """Return the last line, if it had no end."""
        return self.feed(b"\n")[:-1]

    def names(self, block: bytes) -> bytes:
        """Return whole lines that are names, from which only identities and the user's patterns go."""
        block = without_escapes(block)
        has_cues = bool(exact_patterns(block, self._host))
        return b"".join(self._one(line, _FOR_NAMES, has_cues) for line in block.splitlines(keepends=True))

    def _whole_lines(self, piece: bytes) -> bytes:
        piece = piece.replace(b"\0", b"")  # What is left of UTF-16 is readable, by us and by anyone.
        end = max(piece.rfind(b"\n"), piece.rfind(b"\r")) + 1
        lines, rest = (self._unfinished + piece[:end], piece[end:]) if end else (b"", self._unfinished + piece)
        self._unfinished = rest[: LONGEST_LINE + 1]
        return lines

    def _scrubbed(self, block: bytes) -> bytes:
        """Scrub prose in bulk, and the rest line by line. Either way a line loses the same."""
        if _may_have_too_long_a_line(block):
            block = b"".join(map(_bounded, block.splitlines(keepends=True)))
        if not block.isascii():
            block = block.replace(codecs.BOM_UTF8, b"")
        block = without_escapes(block)
        if _PARENTHESIS in block:
            block = _GTEST_TIME.sub(b"", block)
        shapes = shape_of(block)
        if self._expects_prose and len(block) >= _LEAST_PROSE_BYTES:
            return self._with_prose_in_bulk(block, shapes)
        decided_before = _FOR_TEXT.decided_bytes
        scrubbed = self._line_by_line(block, shapes)
        # Lines of tests and builds need few new plans, and a search for prose among them would double their cost.
        self._expects_prose = _FOR_TEXT.decided_bytes - decided_before > _SHARE_WORTH_A_SEARCH * len(block)
        return scrubbed

    def _with_prose_in_bulk(self, block: bytes, shapes: bytes) -> bytes:
        stretches = self._other_than_prose(block, Block(shapes))
        prose_bytes = len(block) - sum(end - start for start, end in stretches)
        self._expects_prose = prose_bytes > _SHARE_WORTH_A_SEARCH * len(block)
        scrubbed, done = [], 0
        for start, end in stretches:
            scrubbed += [scrubbed_prose(shapes[done:start]), self._line_by_line(block[start:end], shapes[start:end])]
            done = end
        return b"".join([*scrubbed, scrubbed_prose(shapes[done:])])

    def _other_than_prose(self, block: bytes, searched: Block) -> list[Span]:
        """Return the runs of lines that have a rule's cue, or something that only this stream looks for."""
        lines = list(self._rows.candidates(searched))
        host = shape_of(self._host)
        if host and all(word in searched.vocabulary.lower for word in host.split()):
            lines += searched.lines_with(re.compile(re.escape(host)))
        if self._patterns:
            start = 0
            for line in block.splitlines(keepends=True):
                if matches(line.rstrip(b"\r\n"), self._patterns):
                    lines.append((start, start + len(line)))
                start += len(line)
        return other_stretches(searched, lines)

    def _line_by_line(self, block: bytes, shapes: bytes) -> bytes:
        lines = block.splitlines(keepends=True)
        has_cues = bool(exact_patterns(block, self._host))
        exact: list[Span] = []
        steps = None  # Those of a build are scrubbed together, when the first is met.
        for number, shape in enumerate(with_blank_names(shapes).splitlines(keepends=True)):
            if _COMMA in shape and (row := self._row(lines[number], has_cues)):
                lines[number] = row
                continue
            if has_cues or self._patterns:
                exact = self._exact_secrets(lines[number], has_cues)
            plan = _FOR_TEXT.get(shape)
            if plan is _NOTHING_GOES and not exact:
                continue
            line = lines[number]
            if steps is None and STEP.match(line):
                steps = scrubbed_steps(lines)
            if steps and number in steps and not exact:
                lines[number] = steps[number]
            else:
                lines[number] = _by_plan(line, plan or _FOR_TEXT[shape], exact)
        return b"".join(lines)

    def _row(self, line: bytes, has_cues: bool) -> bytes | None:
        text = line.rstrip(b"\r\n")
        if not (row := self._rows.scrubbed(text)):
            return None
        prefix, values = row
        return self._one(prefix, _FOR_TEXT, has_cues) + self._one(values, _FOR_NAMES, has_cues) + line[len(text) :]

    def _one(self, line: bytes, plans: _Plans, has_cues: bool) -> bytes:
        plan = plans[shape_of(line)]
        if has_cues or self._patterns:
            return _by_plan(line, plan, self._exact_secrets(line, has_cues))
        return line if plan is _NOTHING_GOES else _by_plan(line, plan, [])

    def _exact_secrets(self, line: bytes, has_cues: bool) -> list[Span]:
        """Return what goes that a line's shape cannot tell: the user's patterns, NVIDIA's codes and this host.

        `has_cues` tells whether the line's block has a cue to either of the last two.
        """
        spans = matches(line.rstrip(b"\r\n"), self._patterns) if self._patterns else []
        if has_cues:
            for pattern in exact_patterns(line, self._host):
                spans += [found.span() for found in pattern.finditer(line)]
        return spans


def _by_plan(line: bytes, plan: _Plan, exact: list[Span]) -> bytes:
    """Every rule has seen the whole line, so that none hides another's cue."""
    further = exact
    if plan.widths:
        further = exact + [(start, end) for start, end in plan.widths if line[start:end] not in TYPE_WIDTHS]
    kept = around(plan.hidden + further) if further else plan.kept
    return MARK.join([line[stretch] for stretch in kept])


def _may_have_too_long_a_line(block: bytes) -> bool:
    """Such a line would cover one of these stretches."""
    stretch = LONGEST_LINE // 2
    return any(block.find(b"\n", start, start + stretch) < 0 for start in range(0, len(block) - stretch, stretch))


def _bounded(line: bytes) -> bytes:
    text = line.rstrip(b"\r\n")
    return line if len(text) <= LONGEST_LINE else _TOO_LONG + line[len(text) :]

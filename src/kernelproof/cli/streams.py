"""The stdout and stderr of every command, on which users' text is only text."""

import io
import os
import re
import sys

from kernelproof.report.escaping import printable, without_commands

# All that our progress bar and our coloured lines need: bold, dim, italic, colours, and the cursor of the bar.
_OUR_CONTROLS = re.compile(
    r"(\x1b\[(?>(?:(?:[0-3]|[39]\d|38;5;\d++|38;2(?:;\d++){3});?)+)m|\x1b\[(?:\?25[hl]|2K|1A)|\r)"
)


class InertStream(io.TextIOWrapper):
    """A text stream that spells out control characters, and disarms the commands of CI services.

    It passes on whole lines, unless it is flushed, since such a command could be written in two pieces.
    """

    is_styled = False
    _unfinished = ""

    def write(self, text: str) -> int:
        lines, end, self._unfinished = (self._unfinished + text).rpartition("\n")
        self._pass_on(lines + end)
        return len(text)

    def flush(self) -> None:
        unfinished, self._unfinished = self._unfinished, ""
        self._pass_on(unfinished)
        super().flush()

    def close(self) -> None:
        """Only flush. The buffer belongs to the stream that this one replaced, which may be put back."""
        if not self.closed:
            self.flush()

    def _pass_on(self, text: str) -> None:
        if text:
            pieces = _OUR_CONTROLS.split(text) if self.is_styled else [text]
            pieces[::2] = map(printable, pieces[::2])
            super().write(without_commands("".join(pieces)))


def make_inert() -> None:
    """Replace both streams. Names may hold what the locale cannot, and that is spelled out too."""
    for name in ("stdout", "stderr"):
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper):
            inert = InertStream(stream.buffer, stream.encoding, "backslashreplace")
            inert.reconfigure(line_buffering=stream.line_buffering, write_through=stream.write_through)
            setattr(sys, name, inert)


def allow_styles() -> None:
    """Let colours and the progress bar through where they are drawn: on a terminal, or on request."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, InertStream):
            stream.is_styled = stream.isatty() or any(map(os.environ.get, ("FORCE_COLOR", "TTY_COMPATIBLE")))

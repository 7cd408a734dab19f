"""A line on stderr that says how far a long command has come."""

import time
from collections.abc import Callable

from rich.live import Live
from rich.text import Text

from kernelproof.report.console import plain_console
from kernelproof.report.escaping import in_a_log

_TERMINAL_REFRESH_S, _LOG_REFRESH_S = 0.1, 30.0


class StatusLine:
    """A terminal has it rewritten in place, and a log gets a new line now and then."""

    def __init__(self) -> None:
        self._console = plain_console(stderr=True)
        # It is refreshed by hand, since a thread would make it unsafe to start workers.
        self._live = Live(console=self._console, auto_refresh=False, transient=True, redirect_stdout=False)
        self._refresh_s = _TERMINAL_REFRESH_S if self._console.is_terminal else _LOG_REFRESH_S
        self._shown = time.monotonic()

    def show(self, text: Callable[[], str]) -> None:
        """The text is made only if it is time for a new one."""
        if (now := time.monotonic()) < self._shown + self._refresh_s:
            return
        self._shown, line = now, Text(in_a_log(text()), no_wrap=self._console.is_terminal, overflow="ellipsis")
        if self._console.is_terminal:
            self._live.start()
            self._live.update(line, refresh=True)
        else:
            self._console.print(line)

    def close(self) -> None:
        """Take the line off a terminal, before anything else is printed. It may be shown again."""
        self._live.stop()

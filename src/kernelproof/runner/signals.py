"""Note a request to stop, and leave it to the caller to choose the moment."""

import contextlib
import signal
from collections.abc import Iterator

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interrupted(Exception):
    pass


@contextlib.contextmanager
def on_signal(*, at_once: bool) -> Iterator[list[int]]:
    """Raising in mid-round could lose a result, so `at_once` is for where there are none."""
    seen: list[int] = []

    def handler(number: int, frame: object) -> None:
        seen.append(number)
        if at_once and len(seen) == 1:
            raise Interrupted

    with contextlib.ExitStack() as restore:
        for number in _SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup.
                restore.callback(signal.signal, number, signal.signal(number, handler))
        yield seen

"""A worker's end of the channel to the supervisor.

It runs in the user's interpreter too, so it uses only the standard library, and nothing newer than Python 3.8.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

MARK = b"\x1e"  # Brackets each test's output.
GPU_LOCK = "KERNELPROOF_GPU_LOCK"


def open_lock(path: str) -> int:
    """Read-only, so that one user can lock a file that another made."""
    return os.open(path, os.O_RDONLY) if os.path.exists(path) else os.open(path, os.O_RDONLY | os.O_CREAT, 0o644)  # noqa: PTH110


class Locks:
    """The lock files that one process holds. `announce` is told when a wait for one starts, and when it ends."""

    def __init__(self, announce: Callable[[str], None] = lambda event: None) -> None:
        self._announce = announce
        self._held: set[str] = set()

    @contextlib.contextmanager
    def turn(self, path: str | None, *, shared: bool = False) -> Iterator[None]:
        """Hold a file's lock, if there is a file and we do not hold it yet."""
        if not path or path in self._held:
            yield
            return
        fd, mode = open_lock(path), fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        try:
            try:
                fcntl.flock(fd, mode | fcntl.LOCK_NB)
            except BlockingIOError:
                self._announce("wait")
                fcntl.flock(fd, mode)
                self._announce("ready")
            self._held.add(path)
            yield
        finally:
            self._held.discard(path)
            os.close(fd)


class Link:
    def __init__(self, fd: int, count: int) -> None:
        os.set_inheritable(fd, False)
        self._socket = socket.socket(fileno=fd)
        self._console = os.dup(1)
        self._pid = os.getpid()
        self._count = count
        self._started = 0.0
        self.turn = Locks(self.send).turn  # The supervisor counts an announced wait towards no time limit.

    def send(self, event: str, **fields: Any) -> None:
        if os.getpid() == self._pid:  # A test's forked child can fall through into the runner.
            line = json.dumps({"event": event, **fields}, ensure_ascii=False) + "\n"
            self._socket.sendall(line.encode(errors="replace"))

    def count(self) -> int:
        """Return how many tests of the batch are still ours, since the supervisor may hand its end to others."""
        with contextlib.suppress(BlockingIOError):
            self._count = min([self._count, *map(int, self._socket.recv(1 << 16, socket.MSG_DONTWAIT).split())])
        return self._count if os.getpid() == self._pid else 0

    def questions(self) -> Iterator[Any]:
        """Yield what the supervisor asks of a worker that has no batch."""
        with self._socket.makefile() as lines:
            yield from map(json.loads, lines)

    def start(self, test: str) -> None:
        self._mark(b"<", test)
        self.send("start", id=test)
        self._started = time.perf_counter()

    def end(self, test: str, outcome: str, reason: str = "", detail: str = "", **facts: object) -> None:
        duration_s = round(time.perf_counter() - self._started, 6)
        self._mark(b">", test)
        self.send("end", id=test, outcome=outcome, reason=reason, detail=detail, duration_s=duration_s, **facts)

    def announce_cause(self, cause: str) -> None:
        """Say what it means if the process ends before the next announcement, or the end of the test."""
        self.send("cause", reason=cause)

    def advance(self, variant: str) -> None:
        """Name the variant that is called next, in case it hangs or ends the process. The time limit starts again."""
        self.send("advance", id=variant)

    def _mark(self, side: bytes, test: str) -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):  # A test may have closed or replaced it.
                stream.flush()
        os.write(self._console, MARK + side + test.encode(errors="replace") + MARK)

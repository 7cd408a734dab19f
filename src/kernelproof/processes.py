"""Child processes that cannot outlive their run, what they print, and the signals that ask a run to stop."""

import contextlib
import ctypes
import fcntl
import functools
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import psutil

from kernelproof.errors import SetupError
from kernelproof.results.phrases import shorten

_BUFFER_BYTES = 4 << 20
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PIPE_BYTES = 1 << 20
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exit code {code}"
    return f"signal {signal.Signals(-code).name}" if -code in list(signal.Signals) else f"signal {-code}"


def read_available(fd: int) -> bytes:
    """Read what a non-blocking pipe or socket holds, up to a limit, so that no loud child holds up the rest."""
    chunks: list[bytes] = []
    with contextlib.suppress(BlockingIOError, ConnectionError):
        for _ in range(16):
            chunks.append(os.read(fd, _PIPE_BYTES))
            if not chunks[-1]:
                break
    return b"".join(chunks)


@contextlib.contextmanager
def no_strays() -> Iterator[None]:
    """Adopt what workers leave behind, daemons too, and kill it at the end."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    earlier = set(psutil.Process().children(recursive=True))  # A shell that ran us with exec may have left some.
    try:
        yield
    finally:
        for stray in set(psutil.Process().children(recursive=True)) - earlier:
            with contextlib.suppress(psutil.Error):
                stray.kill()


def _die_with(parent: int, prctl: Callable[[int, int], int]) -> None:
    """Have Linux kill this process when its parent dies, so that even kill -9 of a supervisor leaves no worker."""
    prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # It died between the fork and that call.
        os._exit(1)


class Child:
    """A process in a group of its own, whose output is read without blocking."""

    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], cwd: Path | None, pass_fds: Sequence[int] = ()
    ) -> None:
        self.output = bytearray()  # stdout and stderr together.
        self.on_output: Callable[[bytes], None] | None = None  # It gets every piece, while `output` keeps only the end.
        bind = functools.partial(_die_with, os.getpid(), ctypes.CDLL(None).prctl) if sys.platform == "linux" else None
        try:
            self._process = subprocess.Popen(
                command,
                env=environment,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=pass_fds,
                start_new_session=True,
                preexec_fn=bind,
            )
        except OSError as error:
            raise SetupError(f"cannot start {command[0]}: {error.strerror}; build it, or correct the path") from error
        assert self._process.stdout is not None
        self._pipe = self._process.stdout
        os.set_blocking(self._pipe.fileno(), False)
        with contextlib.suppress(AttributeError, OSError):  # Linux only. It saves the child from waiting for us.
            fcntl.fcntl(self._pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    def poll(self) -> int | None:
        return self._process.poll()

    def read(self) -> None:
        if (excess := len(self.output) - _BUFFER_BYTES) > 0:
            del self.output[: self.output.find(b"\n", excess) + 1 or excess]
        piece = read_available(self._pipe.fileno())
        self.output += piece
        if self.on_output and piece:
            self.on_output(piece)

    def take_output(self, start: int = 0, end: int | None = None) -> str:
        """Return part of the output as text, and drop all up to its end."""
        text = shorten(self.output[start:end].decode(errors="replace"))
        del self.output[:end]
        return text.strip("\n")

    def terminate(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGTERM)

    def kill(self) -> None:
        """Kill the process, its group, and descendants that have left the group."""
        strays = []
        with contextlib.suppress(psutil.Error):
            strays = psutil.Process(self._process.pid).children(recursive=True) if self.poll() is None else []
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        for stray in strays:
            with contextlib.suppress(psutil.Error):
                stray.kill()

    def close(self) -> None:
        self.kill()
        # A process that is stuck in a GPU driver does not die, and must not take the run with it.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self._pipe.close()


class Interrupted(Exception):
    """A signal has asked this process to stop."""


@contextlib.contextmanager
def on_signal(*, at_once: bool) -> Iterator[list[int]]:
    """Yield the list of the signals that have come. With `at_once`, the first also raises `Interrupted`.

    Raising could lose a result, so `at_once` is only for where there are none.
    """
    seen: list[int] = []

    def handler(number: int, frame: object) -> None:
        seen.append(number)
        if at_once and len(seen) == 1:
            raise Interrupted

    with contextlib.ExitStack() as restore:
        for number in _STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup.
                restore.callback(signal.signal, number, signal.signal(number, handler))
        yield seen

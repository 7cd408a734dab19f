"""The one way out for all that a job prints: through the scrubber, then to the step's log and to stderr."""

import contextlib
import os
import re
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from kernelproof.config.job import Job
from kernelproof.config.text import read_text
from kernelproof.errors import KernelproofError, SetupError
from kernelproof.report.escaping import in_a_log
from kernelproof.results.journal import digest
from kernelproof.results.phrases import MOST_DETAIL
from kernelproof.scrub.escapes import ESCAPE
from kernelproof.scrub.fields import Secrets
from kernelproof.scrub.patterns import compile_pattern, patterns_in, patterns_of
from kernelproof.scrub.stream import LONGEST_LINE

_LONGEST_LOG_NAME = 160


class Output:
    """The job's console and its logs."""

    def __init__(self, secrets: Secrets | None) -> None:
        self._secrets = secrets

    def scrubbed(self, text: str) -> str:
        return self._secrets.text(text) if self._secrets else text

    def say(self, text: str) -> None:
        """Print a line to stderr."""
        _show(f"{self.scrubbed(text)}\n".encode(errors="replace"))

    def warn(self, text: str) -> None:
        self.say(f"warning: {text}")

    def report(self, text: str) -> None:
        """Print text that is scrubbed already to stdout."""
        _show(f"{text.rstrip()}\n".encode(errors="replace"), 1)

    def log_name(self, step_name: str) -> str:
        """Return the name of a step's log file. The values of a matrix may be long, or hold slashes."""
        name = re.sub("[<>]", "_", self._secrets.name(step_name)) if self._secrets else step_name
        plain = re.sub(r'[^ -~]|[/\\:"*?|<>]', "_", name)[:_LONGEST_LOG_NAME]
        return f"{name}.log" if plain == name else f"{plain}-{digest([name])[:8]}.log"

    @contextlib.contextmanager
    def log(self, path: Path | None, *, is_shown: bool = True) -> Iterator["Log"]:
        """Open a log that is appended to a file, if there is a path."""
        with contextlib.ExitStack() as stack:
            file = None
            if path:
                try:
                    path.parent.mkdir(exist_ok=True)
                    file = stack.enter_context(path.open("ab", buffering=0))
                except OSError as error:
                    message = f"cannot write {path}: {error.strerror}; make room, or give another --out"
                    raise SetupError(message) from error
            log = Log(file, self._secrets, is_shown=is_shown)
            stack.callback(log.flush)
            yield log


class Log:
    """What the processes of one step print."""

    def __init__(self, file: BinaryIO | None, secrets: Secrets | None, *, is_shown: bool) -> None:
        self._file, self._is_shown = file, is_shown
        self._scrubber = secrets and secrets.stream()
        self._unshown = self._tail = b""
        self.write_error = ""

    def write(self, piece: bytes) -> None:
        self._pass_on(self._scrubber.feed(piece) if self._scrubber else piece)

    def flush(self) -> None:
        """Pass on the rest of what a process has printed, once it has ended."""
        if self._scrubber:
            self._pass_on(self._scrubber.close())
        if self._unshown:
            self._pass_on(b"\n")

    @property
    def last_words(self) -> str:
        return self._tail.decode(errors="replace").strip("\n")

    def _pass_on(self, piece: bytes) -> None:
        if not piece:
            return
        try:
            if self._file:
                self._file.write(piece)
        except OSError as error:  # A full disk must not cost the clean-up.
            self.write_error = error.strerror or ""
        self._tail = (self._tail + piece)[-MOST_DETAIL:]
        # Only whole lines are shown, or a workflow command could arrive in two pieces.
        text = self._unshown + piece
        if len(text) - text.rfind(b"\n") > 2 * LONGEST_LINE:
            text += b"\n"
        end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        self._unshown = text[end:]
        if self._is_shown:
            _show(text[:end])


def secrets_of(job: Job) -> Secrets | None:
    """Return what scrubs the job's output, or None if it is not scrubbed."""
    patterns = patterns_of(os.environ)
    if job.scrub is not None:
        place = f"{job.path}:{job.scrub.line}: pattern number"
        patterns += [compile_pattern(text, f"{place} {number}") for number, text in enumerate(job.scrub.patterns, 1)]
        for name in job.scrub.files:
            patterns += patterns_in(read_text(job.path.parent / name), name)
    elif not patterns:
        return None
    return Secrets(patterns, host=socket.gethostname())


@contextlib.contextmanager
def scrubbed_errors(secrets: Secrets | None) -> Iterator[None]:
    """Scrub the message of an error on its way out."""
    try:
        yield
    except KernelproofError as error:
        raise type(error)(secrets.text(str(error)) if secrets else str(error)) from None


def _show(lines: bytes, fd: int = 2) -> None:
    """Print without a step's colours and other escapes. Its progress bars may still return to a line's start."""
    text = ESCAPE.sub("", lines.decode(errors="replace"))
    view = memoryview("\r".join(map(in_a_log, text.split("\r"))).encode())
    with contextlib.suppress(OSError):  # The terminal may be gone, and the job still has a report to write.
        while view:
            view = view[os.write(fd, view) :]

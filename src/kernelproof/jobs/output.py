"""The one way out for all that a job prints: through the scrubber, then to the step's log and to stderr."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from kernelproof.errors import SetupError
from kernelproof.report.escaping import in_a_log
from kernelproof.results.phrases import MOST_DETAIL
from kernelproof.scrub.escapes import ESCAPE
from kernelproof.scrub.fields import Secrets
from kernelproof.scrub.stream import LONGEST_LINE


class Output:
    def __init__(self, secrets: Secrets | None) -> None:
        self._secrets = secrets

    def say(self, text: str) -> None:
        _show(f"{self._secrets.text(text) if self._secrets else text}\n".encode(errors="replace"))

    def report(self, text: str) -> None:
        """It is made from what is scrubbed already."""
        _show(f"{text.rstrip()}\n".encode(errors="replace"), 1)

    def name(self, name: str) -> str:
        """As part of a file's name."""
        return self._secrets.name(name).translate(str.maketrans("<>", "__")) if self._secrets else name

    @contextlib.contextmanager
    def log(self, path: Path) -> Iterator["Log"]:
        try:
            path.parent.mkdir(exist_ok=True)
            file = path.open("ab", buffering=0)
        except OSError as error:
            raise SetupError(f"cannot write {path}: {error.strerror}; make room, or give another --out") from error
        with file, contextlib.closing(Log(file, self._secrets)) as log:
            yield log


class Log:
    def __init__(self, file: BinaryIO, secrets: Secrets | None) -> None:
        self._file = file
        self._scrubber = secrets and secrets.stream()
        self._unshown = self._tail = b""
        self.trouble = ""

    def write(self, piece: bytes) -> None:
        self._pass_on(self._scrubber.feed(piece) if self._scrubber else piece)

    def close(self) -> None:
        self._pass_on(self._scrubber.close() if self._scrubber else b"")
        if self._unshown:
            self._pass_on(b"\n")

    @property
    def last_words(self) -> str:
        return self._tail.decode(errors="replace").strip("\n")

    def _pass_on(self, piece: bytes) -> None:
        if not piece:
            return
        try:
            self._file.write(piece)
        except OSError as error:  # A full disk must not cost the clean-up.
            self.trouble = error.strerror or ""
        self._tail = (self._tail + piece)[-MOST_DETAIL:]
        # Whole lines, or a workflow command could arrive in two pieces.
        text = self._unshown + piece
        text += b"\n" * (len(text) - text.rfind(b"\n") > 2 * LONGEST_LINE)
        end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        self._unshown = text[end:]
        _show(text[:end])


def _show(lines: bytes, fd: int = 2) -> None:
    """Print without a step's colours and other escapes. Its progress bars may still return to a line's start."""
    text = ESCAPE.sub("", lines.decode(errors="replace"))
    view = memoryview("\r".join(map(in_a_log, text.split("\r"))).encode())
    with contextlib.suppress(OSError):  # The terminal may be gone, and the job still has a report to write.
        while view:
            view = view[os.write(fd, view) :]

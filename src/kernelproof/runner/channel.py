"""Follow a worker of our own, which sends its events as lines of JSON."""

import contextlib
import signal
import socket
from collections.abc import Callable, Mapping, Sequence

import msgspec

from kernelproof.processes import Child, read_available
from kernelproof.results.outcome import Outcome, Picture
from kernelproof.results.phrases import clipped, shorten
from kernelproof.runner.driver import Advanced, Event, Judged, Ready, Session, Started, Stopped, Waiting
from kernelproof.runner.workers.link import MARK


class _Message(msgspec.Struct):
    event: str
    id: str = ""
    outcome: Outcome = Outcome.NOT_RUN
    reason: str = ""
    detail: str = ""
    duration_s: float | None = None
    code: int = 0
    ran: bool = True
    clean: bool = False
    symptom: str = ""
    kernel_us: float | None = None
    picture: Picture | None = None
    variants: dict[str, str] | None = None
    declaration: str = ""
    kernels: tuple[str, ...] = ()
    not_taken: tuple[str, ...] = ()


class ChannelSession(Session):
    def __init__(self, spawn: Callable[[int], Child]) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        self._unread = b""
        self._announced_cause = ""  # What the worker has said that a bad address would mean at this point.
        self._variant = ""  # The name of the one that the running check has gone on to.
        with theirs, contextlib.ExitStack() as on_error:
            on_error.enter_context(self._socket)
            self.child = spawn(theirs.fileno())
            on_error.pop_all()

    def events(self, *, last: bool) -> list[Event]:
        data = read_available(self._socket.fileno())
        self.child.read()
        *lines, self._unread = (self._unread + data).split(b"\n")
        return [event for line in lines for event in self._translate(msgspec.json.decode(line, type=_Message))]

    def shorten(self, count: int) -> None:
        with contextlib.suppress(OSError):  # It may have just died, which the next events show.
            self._socket.send(b"%d\n" % count)

    def ask(self, question: Mapping[str, object]) -> None:
        """Send a question to a worker that has no batch."""
        with contextlib.suppress(OSError):
            self._socket.sendall(msgspec.json.encode(question) + b"\n")

    def last_words(self, test: str | None) -> str:
        return self.child.take_output(self.child.output.rfind(MARK) + 1).replace(MARK.decode(), "")

    def last_call(self) -> str:
        return self._variant and f"the last call was with {self._variant}"

    def cause_of_death(self, code: int, output: str) -> str:
        return self._announced_cause if code in (-signal.SIGSEGV, -signal.SIGBUS) else ""

    def close(self) -> None:
        super().close()
        self._socket.close()

    def _translate(self, message: _Message) -> Sequence[Event]:
        match message.event:
            case "start":
                return [Started(message.id)]
            case "cause":
                self._announced_cause = message.reason
                return []
            case "end":
                self._announced_cause = self._variant = ""
                output = self._output_of(message.id)
                keep = message.outcome not in (Outcome.PASSED, Outcome.SKIPPED, Outcome.XFAILED)
                detail = (
                    "\n".join(filter(None, (shorten(message.detail), output and f"output:\n{output}"))) if keep else ""
                )
                return [
                    Stopped(),
                    Judged(
                        message.id,
                        message.outcome,
                        clipped(message.reason, 500),
                        detail,
                        message.duration_s,
                        message.ran,
                        message.clean,
                        message.symptom,
                        message.kernel_us,
                        message.picture,
                        message.variants,
                        message.declaration,
                        message.kernels,
                        message.not_taken,
                    ),
                ]
            case "advance":
                self._variant = message.id
                return [Advanced()]
            case "wait":
                return [Waiting()]
            case "done":
                self.finished, self.excused_codes = True, (0, message.code)
                return []
        return [Ready()]

    def _output_of(self, test: str) -> str:
        """Return what was printed between the test's two marks, or as much of it as is left."""
        output, name = self.child.output, test.encode(errors="replace")
        end = output.find(MARK + b">" + name + MARK)
        if end < 0:  # The test closed or moved its stdout.
            return ""
        opening = MARK + b"<" + name + MARK
        start = output.rfind(opening, 0, end)
        return self.child.take_output(start + len(opening) if start >= 0 else 0, end)

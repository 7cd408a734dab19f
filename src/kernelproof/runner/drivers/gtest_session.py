"""Follow one GoogleTest process through its result stream, its console and its final report.

The stream is live and survives a replaced printer, but gives a skip and a failure alike as `passed=0`. The console
tells them apart at once, unless the printer is replaced. The report always does, unless the process dies.
"""

import contextlib
import re
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

import msgspec

from kernelproof.processes import Child, read_available
from kernelproof.results.outcome import Outcome
from kernelproof.results.phrases import ALARM, CAUGHT_SIGNAL, clipped, shorten
from kernelproof.runner.driver import Event, Judged, Ready, Session, Started, Stopped, Trouble, Undecided

_MOST_PARTS = 100  # Of one test's messages.
# ROCm's test programs report these skips as successes, and turn a signal into a failure and carry on.
_SKIP_AS_SUCCESS = re.compile(
    r"Succeeded\n.*(Attempting to allocate more .*memory|Too many devices|HMM not supported|Known bug for current)"
)
# How GoogleTest words a failure. In 1.10 with the printer replaced, nothing else shows one outside a test.
_ASSERTION = re.compile(
    r"^(Failed|Expected|Value of: |The difference between|(Unknown )?C\+\+ exception)|evaluates to false"
)


class _ReportedTest(msgspec.Struct, gc=False):
    name: str
    result: str = ""
    failures: list[msgspec.Raw] | None = None


class _ReportedSuite(msgspec.Struct):
    name: str
    testsuite: list[_ReportedTest]


class Report(msgspec.Struct):
    testsuites: list[_ReportedSuite]


@dataclass(frozen=True, slots=True)
class _Part:
    """A failure, a skip or an explicit success. The stream does not say which."""

    file: str
    line: str
    message: str

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}" if self.file else "unknown file"


def _describe(parts: Sequence[_Part], output: str = "") -> str:
    """The output, then the messages that it does not show."""
    unprinted = [part for part in parts if part.message.strip()[:200] not in output]
    return shorten("\n".join([output, *(f"{part.place}: {part.message}" for part in unprinted)]).strip())


@dataclass(slots=True)
class _Ended:
    """A test that did not pass, and waits for its verdict."""

    id: str
    parts: list[_Part]
    duration_s: float
    output: str = ""
    console_says: Outcome | None = None

    def judged(self, outcome: Outcome) -> Judged:
        told = [part.message for part in self.parts if not part.message.startswith("Succeeded")]
        reason = clipped(" ".join(told[0].split()), 200) if told else ""
        if outcome is Outcome.SKIPPED:
            return Judged(self.id, outcome, reason, "", self.duration_s)
        caught = next((message for message in told if CAUGHT_SIGNAL.search(message)), None)
        reason = clipped(" ".join(caught.split()), 200) if caught else reason
        return Judged(self.id, Outcome.CRASHED if caught else outcome, reason, self.detail, self.duration_s)

    @property
    def detail(self) -> str:
        return _describe(self.parts, self.output)


@dataclass(slots=True)
class _SetUp:
    """Something was reported before the tests began, so their verdicts wait until it is known what."""

    parts: list[_Part]
    held: list[Judged | _Ended] = field(default_factory=list)


class GtestSession(Session):
    def __init__(self, spawn: Callable[[int, Path], Child], report: Path) -> None:
        self._report = report
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.setblocking(False)
        self._streams: list[socket.socket] = []  # The first is the program's. Its death tests connect too.
        self._unread = b""
        self._suite: str | None = None
        self._test: str | None = None
        self._tests_seen = self._suite_tests_seen = 0
        self._parts: list[_Part] = []
        self._set_up: _SetUp | None = None
        self._global_set_up: list[_Part] = []
        self._awaiting_console: list[_Ended] = []
        self._awaiting_report: list[_Ended] = []
        self._events: list[Event] = []
        try:
            self.child = spawn(self._listener.getsockname()[1], report)
        except BaseException:
            self._listener.close()
            raise

    def events(self, *, last: bool) -> list[Event]:
        with contextlib.suppress(BlockingIOError):
            while True:
                self._streams.append(self._listener.accept()[0])
                self._streams[-1].setblocking(False)
        for other in self._streams[9:-8]:
            self._streams.remove(other)
            other.close()
        data = read_available(self._streams[0].fileno()) if self._streams else b""
        self.child.read()  # After the stream, so that it holds all that was printed before these events.
        whole, _, self._unread = (self._unread + data).rpartition(b"\n")
        for line in whole.decode(errors="replace").split("\n"):
            self._read_event(line)
        if last:
            self._read_console()
            self._release_suite(suite_failed=False)
            self._read_report()
        events, self._events = self._events, []
        return events

    def last_words(self, test: str | None) -> str:
        start = self.child.output.rfind(f"[ RUN      ] {test}\n".encode()) if test else 0
        parts = [*self._parts, *(self._global_set_up if not self._tests_seen else [])]
        return _describe(parts, self.child.take_output(max(start, 0)))

    def blocked(self, remaining: Sequence[str]) -> Sequence[str]:
        if self._suite is None or self._suite_tests_seen:
            return ()
        return [test for test in remaining if test.startswith(f"{self._suite}.")]

    def timed_itself_out(self, output: str) -> bool:
        return ALARM in output

    def close(self) -> None:
        super().close()
        for each in (self._listener, *self._streams):
            each.close()

    def _read_event(self, line: str) -> None:
        kind, _, rest = line.removeprefix("event=").partition("&")
        if kind == "TestPartResult":
            fields = dict(pair.partition("=")[::2] for pair in rest.split("&"))
            if len(self._parts) < _MOST_PARTS:
                self._parts.append(
                    _Part(*(shorten(unquote(fields.get(key, ""))) for key in ("file", "line", "message")))
                )
            return
        if self._awaiting_console:
            self._read_console()  # The printer has had its turn by now.
        if kind in ("TestStart", "TestEnd") and (self._test is None) != (kind == "TestStart"):
            self._events.append(Trouble("tests began or ended out of turn, as when a forked child runs on as a test"))
        elif kind == "TestStart":
            if self._parts and not self._suite_tests_seen:
                self._set_up = _SetUp(self._parts)
            self._test, self._parts = f"{self._suite}.{rest.removeprefix('name=')}", []
            self._tests_seen += 1
            self._suite_tests_seen += 1
            self._events.append(Started(self._test))
        elif kind == "TestEnd":
            self._end_test(rest)
        elif kind in ("TestCaseStart", "TestSuiteStart"):
            if not self._tests_seen:
                self._global_set_up = [part for part in self._parts if self._failed(part) is not False]
            self._suite, self._suite_tests_seen, self._parts = rest.removeprefix("name="), 0, []
            self._events.append(Ready())
        elif kind in ("TestCaseEnd", "TestSuiteEnd"):
            self._report_tear_down(f"the tear-down of {self._suite} failed")
            self._release_suite(suite_failed=rest.startswith("passed=0"))
            self._suite = None
        elif kind == "TestIterationEnd" and self._tests_seen:
            self._report_tear_down("the global tear-down failed")
        elif kind == "TestProgramEnd":
            self.finished = True

    def _end_test(self, fields: str) -> None:
        assert self._test is not None
        duration_s = int(fields.rpartition("=")[2].removesuffix("ms") or 0) / 1000
        verdict: Judged | _Ended
        if not fields.startswith("passed=1"):
            verdict = _Ended(self._test, self._parts, duration_s)
            self._awaiting_console.append(verdict)
        elif self._parts and (skip := next((p for p in self._parts if _SKIP_AS_SUCCESS.match(p.message)), None)):
            verdict = Judged(
                self._test, Outcome.SKIPPED, skip.message.removeprefix("Succeeded\n").strip(), "", duration_s
            )
        else:
            verdict = Judged(self._test, Outcome.PASSED, "", "", duration_s)
        self._test, self._parts = None, []
        self._events.append(Stopped())
        if self._global_set_up and self._set_up is None:
            self._set_up = _SetUp(self._global_set_up)
        if self._set_up:
            self._set_up.held.append(verdict)
        elif isinstance(verdict, Judged):
            self._events.append(verdict)

    def _read_console(self) -> None:
        for ended in self._awaiting_console:
            output, name = self.child.output, ended.id.encode()
            start = output.find(b"[ RUN      ] %s\n" % name)
            # A test can print look-alikes. The real verdict is the one that the printer's next line follows.
            pattern = rb"\[  (FAILED |SKIPPED) \] %s(?=[ ,\n]).*\n(?=\[ RUN      \] |\[-{10}\] |\[ DISABLED \] |\Z)"
            verdict = re.compile(pattern % re.escape(name)).search(output, max(start, 0))
            said, end = (bytes(verdict[1]), verdict.end()) if verdict else (None, None)
            if said and start >= 0:
                ended.console_says = Outcome.FAILED if said == b"FAILED " else Outcome.SKIPPED
            if not self._set_up:
                ended.output = self.child.take_output(max(start, 0), end)
                self._decide(ended)
        self._awaiting_console.clear()

    def _decide(self, ended: _Ended) -> None:
        if ended.console_says is Outcome.FAILED:
            self.excused_codes = (0, 1)
            self._events.append(ended.judged(Outcome.FAILED))
        else:
            self._awaiting_report.append(ended)

    def _failed(self, part: _Part) -> bool | None:
        """Whether a message from outside any test is a failure; None if nothing shows it."""
        if part.message.startswith("Succeeded"):
            return False
        if f"{part.place}: Failure".encode() in self.child.output:
            return True
        if f"{part.place}: Skipped".encode() in self.child.output:
            return False
        return True if _ASSERTION.search(part.message) else None

    def _report_tear_down(self, reason: str) -> None:
        if failures := [part for part in self._parts if self._failed(part)]:
            self.excused_codes = (0, 1)
            self._events.append(Trouble(reason, _describe(failures)))
        self._parts = []

    def _release_suite(self, *, suite_failed: bool) -> None:
        set_up, self._set_up = self._set_up, None
        if set_up is None:
            return
        # With the printer replaced, a failed suite is the only sign. A skip in the global set-up starts no suite.
        failed = [
            p for p in set_up.parts if self._failed(p) or (self._failed(p) is None and suite_failed)
        ] or self._global_set_up
        if failed:
            self.excused_codes = (0, 1)
            whose = "the global set-up" if self._global_set_up else f"the set-up of {self._suite}"
            detail = _describe(failed)
            self._events += [Judged(verdict.id, Outcome.NOT_RUN, f"{whose} failed", detail) for verdict in set_up.held]
            return
        for verdict in set_up.held:
            if isinstance(verdict, Judged):
                self._events.append(verdict)
            else:
                self._decide(verdict)

    def _read_report(self) -> None:
        skipped: dict[str, bool] = {}
        with contextlib.suppress(OSError, msgspec.DecodeError):
            text = self._report.read_text(errors="replace") if self._awaiting_report else "{}"
            for suite in msgspec.json.decode(text, type=Report).testsuites:
                skipped |= {f"{suite.name}.{t.name}": t.result == "SKIPPED" and not t.failures for t in suite.testsuite}
        for ended in self._awaiting_report:
            if skipped.get(ended.id, ended.console_says is Outcome.SKIPPED):
                self._events.append(ended.judged(Outcome.SKIPPED))
            elif ended.id in skipped:
                self.excused_codes = (0, 1)
                self._events.append(ended.judged(Outcome.FAILED))
            else:
                self._events.append(Undecided(ended.id, ended.detail))

"""Follow one live GoogleTest process, and feed its events to the state machine of `results/gtest_events.py`.

The result stream is live and survives a replaced printer, but gives a skip and a failure alike as `passed=0`. The
console tells them apart at once, unless the printer is replaced. The final report always does, unless the process dies.
"""

import contextlib
import re
import socket
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from urllib.parse import unquote

import msgspec

from kernelproof.processes import Child, read_available
from kernelproof.results.gtest_events import EndedTest, GtestProcess, Kind, Message, OutsideFailure, describe
from kernelproof.results.outcome import Outcome
from kernelproof.results.phrases import ALARM, shorten
from kernelproof.runner.driver import Event, Judged, Ready, Session, Started, Stopped, Trouble, Undecided

# How GoogleTest words a failure. In 1.10 with the printer replaced, nothing else shows one outside a test.
_ASSERTION = re.compile(
    r"^(Failed|Expected|Value of: |The difference between|(Unknown )?C\+\+ exception)|evaluates to false"
)
# A test can print look-alikes. The real verdict is the one that the printer's next line follows.
_CONSOLE_VERDICT = rb"\[  (FAILED |SKIPPED) \] %s(?=[ ,\n]).*\n(?=\[ RUN      \] |\[-{10}\] |\[ DISABLED \] |\Z)"


class _ReportedTest(msgspec.Struct, gc=False):
    name: str
    result: str = ""
    failures: list[msgspec.Raw] | None = None


class _ReportedSuite(msgspec.Struct):
    name: str
    testsuite: list[_ReportedTest]


class JsonReport(msgspec.Struct):
    """What `--gtest_output=json` writes, for a listing or a run."""

    testsuites: list[_ReportedSuite]


class GtestSession(Session):
    def __init__(self, spawn: Callable[[int, Path], Child], report: Path, ids: Mapping[str, str]) -> None:
        """Start the process. `ids` has the id of each test whose id is not its name in GoogleTest."""
        self._report, self._ids = report, ids
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.setblocking(False)
        self._streams: list[socket.socket] = []  # The first is the program's. Its death tests connect too.
        self._unread = b""
        self._process = GtestProcess(self._take_test, self._take_tear_down_failure)
        self._awaiting_console: EndedTest | None = None
        self._awaiting_report: list[EndedTest] = []
        self._events: list[Event] = []
        try:
            self.child = spawn(self._listener.getsockname()[1], report)
        except BaseException:
            self._listener.close()
            raise

    def events(self, *, last: bool) -> list[Event]:
        self._accept_streams()
        data = read_available(self._streams[0].fileno()) if self._streams else b""
        self.child.read()  # After the stream, so that it holds all that was printed before these events.
        whole, _, self._unread = (self._unread + data).rpartition(b"\n")
        for line in whole.decode(errors="replace").split("\n") if whole else ():
            self._read_event(line)
        if last:
            self._read_console()
            self._process.release_tests(suite_has_failed=False)
            self._read_report()
        events, self._events = self._events, []
        return events

    def last_words(self, test: str | None) -> str:
        process = self._process
        start = self.child.output.rfind(f"[ RUN      ] {process.test}\n".encode()) if test else 0
        messages = process.messages if process.tests_started else [*process.messages, *process.global_set_up]
        return describe(messages, self.child.take_output(max(start, 0)))

    def blocked(self, remaining: Sequence[str]) -> Sequence[str]:
        if not self._process.is_in_suite_set_up:
            return ()
        names = {test: name for name, test in self._ids.items()}
        return [test for test in remaining if names.get(test, test).startswith(f"{self._process.suite}.")]

    def timed_itself_out(self, output: str) -> bool:
        return ALARM in output

    def close(self) -> None:
        super().close()
        for connection in (self._listener, *self._streams):
            connection.close()

    def _accept_streams(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while True:
                self._streams.append(self._listener.accept()[0])
                self._streams[-1].setblocking(False)
        for of_a_death_test in self._streams[9:-8]:
            self._streams.remove(of_a_death_test)
            of_a_death_test.close()

    def _read_event(self, line: str) -> None:
        kind, _, fields = line.removeprefix("event=").partition("&")
        process = self._process
        if kind == "TestPartResult":
            process.add_message(self._message(fields))
            return
        if self._awaiting_console:
            self._read_console()  # The printer has had its turn by now.
        if kind == "TestStart" and process.test is None:
            name = f"{process.suite}.{fields.removeprefix('name=')}"
            process.start_test(name)
            self._events.append(Started(self._ids.get(name, name)))
        elif kind == "TestEnd" and process.test is not None:
            self._end_test(fields)
        elif kind in ("TestStart", "TestEnd"):
            self._events.append(Trouble("tests began or ended out of turn, as when a forked child runs on as a test"))
        elif kind in ("TestCaseStart", "TestSuiteStart"):
            process.start_suite(fields.removeprefix("name="))
            self._events.append(Ready())
        elif kind in ("TestCaseEnd", "TestSuiteEnd"):
            process.end_suite(has_failed=fields.startswith("passed=0"))
        elif kind == "TestIterationEnd" and process.tests_started:
            process.end_tests()
        elif kind == "TestProgramEnd":
            self.finished = True

    def _message(self, fields: str) -> Message:
        values = dict(pair.partition("=")[::2] for pair in fields.split("&"))
        file, line, text = (shorten(unquote(values.get(key, ""))) for key in ("file", "line", "message"))
        place = f"{file}:{line}" if file else "unknown file"
        return Message(self._kind_of(text, place), text, place)

    def _kind_of(self, text: str, place: str) -> Kind:
        if text.startswith("Succeeded"):
            return Kind.SUCCESS
        if self._process.test is not None:  # The test's own verdict will tell.
            return Kind.UNKNOWN
        if f"{place}: Failure".encode() in self.child.output:
            return Kind.FAILURE
        if f"{place}: Skipped".encode() in self.child.output:
            return Kind.SKIP
        return Kind.FAILURE if _ASSERTION.search(text) else Kind.UNKNOWN

    def _end_test(self, fields: str) -> None:
        duration_s = int(fields.rpartition("=")[2].removesuffix("ms") or 0) / 1000
        self._events.append(Stopped())
        if fields.startswith("passed=1"):
            self._process.end_test(Outcome.PASSED, duration_s)
        else:
            self._awaiting_console = self._process.end_test(None, duration_s)

    def _read_console(self) -> None:
        """Take the output of the test that has just ended, and the printer's verdict if there is one."""
        test, self._awaiting_console = self._awaiting_console, None
        if test is None:
            return
        output, name = self.child.output, test.name.encode()
        start = output.find(b"[ RUN      ] %s\n" % name)
        verdict = re.compile(_CONSOLE_VERDICT % re.escape(name)).search(output, max(start, 0))
        if verdict and start >= 0:
            test.reported = Outcome.FAILED if verdict[1] == b"FAILED " else Outcome.SKIPPED
        if verdict:
            test.output = self.child.take_output(max(start, 0), verdict.end())
        else:
            test.output = self.child.take_output(max(start, 0))
        if self._awaiting_report and self._awaiting_report[-1] is test and test.reported is Outcome.FAILED:
            self._judge(self._awaiting_report.pop())

    def _read_report(self) -> None:
        """Settle the tests that did not pass, and that the console did not show as failed."""
        if not self._awaiting_report:
            return
        reported: dict[str, Outcome] = {}
        with contextlib.suppress(OSError, msgspec.DecodeError):  # A process that dies writes none.
            for suite in msgspec.json.decode(self._report.read_text(errors="replace"), type=JsonReport).testsuites:
                for case in suite.testsuite:
                    is_skipped = case.result == "SKIPPED" and not case.failures
                    reported[f"{suite.name}.{case.name}"] = Outcome.SKIPPED if is_skipped else Outcome.FAILED
        for test in self._awaiting_report:
            test.reported = reported.get(test.name, test.reported)
            if test.reported:
                self._judge(test)
            else:
                self._events.append(
                    Undecided(self._ids.get(test.name, test.name), describe(test.messages, test.output))
                )

    def _take_test(self, test: EndedTest) -> None:
        # A test can print a look-alike of a skip, so only the report settles one.
        if test.failed_set_up or test.reported in (Outcome.PASSED, Outcome.FAILED):
            self._judge(test)
        else:
            self._awaiting_report.append(test)

    def _judge(self, test: EndedTest) -> None:
        if test.failed_set_up or test.reported is Outcome.FAILED:
            self.excused_codes = (0, 1)
        self._events.append(Judged(self._ids.get(test.name, test.name), *test.verdict(), test.duration_s))

    def _take_tear_down_failure(self, failure: OutsideFailure) -> None:
        self.excused_codes = (0, 1)
        self._events.append(Trouble(failure.reason, failure.detail))

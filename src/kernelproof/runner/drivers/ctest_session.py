"""Follow the process of a CTest entry, and judge it by the properties that CTest judges it by."""

import re
import time
from collections.abc import Sequence

from kernelproof.errors import InputError
from kernelproof.processes import Child, describe_exit
from kernelproof.results import ctest_output
from kernelproof.results.outcome import Outcome
from kernelproof.results.phrases import ALARM, clipped, shorten
from kernelproof.runner.driver import Event, Judged, Ready, Session, Started, Stopped, Trouble
from kernelproof.runner.drivers.ctest_entries import Entry
from kernelproof.runner.drivers.gtest_session import GtestSession

PASS, FAIL, SKIP = (f"{word}_REGULAR_EXPRESSION" for word in ("PASS", "FAIL", "SKIP"))
_KEPT_BYTES = 8 << 20  # Of the start of a long output, and of its end.
_NOT_STARTED_CODES = (126, 127)  # A shell, or the loader, could not start the program.
_TOKEN = re.compile(r"\\.|\[\^?\]?[^\]]*\]|.", re.DOTALL)


def compile_cmake_regex(pattern: str, entry: str) -> re.Pattern[bytes]:
    """Compile a regular expression of CMake's, in which braces, and any character after a backslash, are literal."""
    parts = []
    for token in _TOKEN.findall(pattern):
        if token.startswith("[") and len(token) > 1:
            parts.append("[" + re.sub(r"[\\[&~|]", r"\\\g<0>", token[1:]))
        elif token.startswith("\\") or token in "{}":
            parts.append(re.escape(token[-1]))
        else:
            parts.append(r"\Z" if token == "$" else token)
    try:
        return re.compile("".join(parts).encode(), re.DOTALL)
    except re.error as error:
        raise InputError(f"{entry}: {pattern[:80]!r} is not a regular expression ({error}); correct it") from None


class _Output:
    """What an entry has printed, and which of its regular expressions that matches."""

    def __init__(self, entry: Entry, kinds: Sequence[str]) -> None:
        self._patterns = [
            (kind, pattern, compile_cmake_regex(pattern, entry.name))
            for kind in kinds
            for pattern in entry.values(kind)
        ]
        self._matched: dict[str, str] = {}
        self._bytes = bytearray()

    def add(self, piece: bytes) -> None:
        self._bytes += piece
        if len(self._bytes) > 3 * _KEPT_BYTES:
            self._search(is_whole=False)
            self._bytes[_KEPT_BYTES:-_KEPT_BYTES] = b"\n[... left out ...]\n"

    def matches(self) -> dict[str, str]:
        """Return the first pattern of each kind that matches. The process has ended."""
        self._search(is_whole=True)
        return self._matched

    def text(self) -> str:
        return self._bytes.decode(errors="replace")

    def _search(self, *, is_whole: bool) -> None:
        for kind, pattern, regex in self._patterns:
            found = regex.search(self._bytes)
            if found and (is_whole or found.end() < len(self._bytes) or "$" not in pattern):
                self._matched.setdefault(kind, pattern)


class CommandSession(Session):
    """Runs an entry as one test."""

    def __init__(self, test: str, entry: Entry, child: Child) -> None:
        self.child, self.limit_s = child, entry.limit_s
        self._test, self._entry = test, entry
        self._output = _Output(entry, (PASS, FAIL, SKIP))
        self._events: list[Event] = [Ready(), Started(test)]
        self._began = time.monotonic()
        child.on_output = self._output.add

    def events(self, *, last: bool) -> list[Event]:
        self.child.read()
        self.child.output.clear()
        events, self._events = self._events, []
        code = self.child.poll()
        if last and code is not None and code >= 0:  # No property excuses a signal, which the batch reports.
            self.finished, self.excused_codes = True, (code,)
            output = self._output.text()
            outcome, reason = self._verdict(code, output)
            detail = "" if outcome in (Outcome.PASSED, Outcome.SKIPPED) else shorten(output)
            events += [Stopped(), Judged(self._test, outcome, reason, detail, round(time.monotonic() - self._began, 3))]
        return events

    def last_words(self, test: str | None) -> str:
        return shorten(self._output.text()) if test else ""

    def cause_of_death(self, code: int, output: str) -> str:
        return ctest_output.failure_in(output, has_died=True)

    def timed_itself_out(self, output: str) -> bool:
        return ALARM in output

    def _verdict(self, code: int, output: str) -> tuple[Outcome, str]:
        properties, matches = self._entry.properties, self._output.matches()
        if code == properties.get("SKIP_RETURN_CODE"):
            return self._skip(f"{describe_exit(code)} is its SKIP_RETURN_CODE", output)
        if SKIP in matches:
            return self._skip(f"its output matches its {SKIP}, {clipped(matches[SKIP], 80)}", output)
        fault = ""
        if FAIL in matches:
            fault = f"its output matches its {FAIL}, {clipped(matches[FAIL], 80)}"
        elif PASS in properties and PASS not in matches:
            fault = f"its output does not match its {PASS}, {clipped(' or '.join(properties[PASS]), 120)}"
        elif PASS not in properties and code:
            fault = describe_exit(code)
        if properties.get("WILL_FAIL"):
            if code in _NOT_STARTED_CODES:
                return Outcome.NOT_RUN, ctest_output.explained(
                    f"its program did not start ({describe_exit(code)})", output
                )
            return (Outcome.PASSED, "") if fault else (Outcome.FAILED, "it succeeded, and it has WILL_FAIL")
        if fault:
            return Outcome.FAILED, ctest_output.explained(fault, output)
        if PASS in matches and not self._asks_for_gtest_passes(matches[PASS], output):
            return Outcome.PASSED, ""  # The entry says itself what its output must show.
        if ctest_output.has_failed_gtest_summary(output):
            return Outcome.FAILED, ctest_output.explained(
                "CTest would pass it, but GoogleTest reports a failure", output
            )
        return ctest_output.unchecked(output) or (Outcome.PASSED, "")

    def _asks_for_gtest_passes(self, pattern: str, output: str) -> bool:
        """Whether a pattern, such as PASSED, is content with a line that GoogleTest also prints when it fails."""
        regex = compile_cmake_regex(pattern, self._entry.name)
        return any(regex.search(line.encode()) for line in ctest_output.good_gtest_lines(output))

    def _skip(self, reason: str, output: str) -> tuple[Outcome, str]:
        """Skip, unless the output shows a failed gtest. CTest lets one skipped case hide that."""
        if failure := ctest_output.gtest_failure_in(output):
            return Outcome.FAILED, failure
        return Outcome.SKIPPED, reason


class CasesSession(Session):
    """Runs cases of a gtest entry, and adds the entry's time limit and FAIL_REGULAR_EXPRESSION."""

    def __init__(self, entry: Entry, session: GtestSession) -> None:
        self.child, self.limit_s = session.child, entry.limit_s
        self._entry, self._session = entry, session
        self._output = _Output(entry, (FAIL,))
        if FAIL in entry.properties:
            self.child.on_output = self._output.add

    def events(self, *, last: bool) -> list[Event]:
        events = self._session.events(last=last)
        self.finished, self.excused_codes = self._session.finished, self._session.excused_codes
        has_failed = 1 in self.excused_codes or not self.finished
        if last and not has_failed and (pattern := self._output.matches().get(FAIL)):
            reason = f"the output of {self._entry.name} matches its {FAIL}, {clipped(pattern, 80)}"
            events.append(Trouble(reason, shorten(self._output.text())))
        return events

    def last_words(self, test: str | None) -> str:
        return self._session.last_words(test)

    def blocked(self, remaining: Sequence[str]) -> Sequence[str]:
        return self._session.blocked(remaining)

    def timed_itself_out(self, output: str) -> bool:
        return self._session.timed_itself_out(output)

    def close(self) -> None:
        self._session.close()

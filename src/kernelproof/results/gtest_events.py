"""The state machine that turns the events of one GoogleTest process into verdicts.

Two readers feed it: `runner/drivers/gtest_session.py` from the result stream of a live process, and `gtest_logs.py`
from what a process printed. It decides whom a failure belongs to: a test, a set-up or a tear-down.
"""

import enum
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from kernelproof.results import phrases
from kernelproof.results.outcome import Outcome

DISABLED = re.compile(r"(^|[./])DISABLED_")  # In a test's full name.
_MOST_MESSAGES = 100  # Of one test, set-up or tear-down.


class Kind(enum.Enum):
    FAILURE = enum.auto()
    SKIP = enum.auto()
    SUCCESS = enum.auto()
    UNKNOWN = enum.auto()  # The result stream gives no kind, and the console may not show it either.


@dataclass(frozen=True, slots=True)
class Message:
    """What one assertion, `GTEST_SKIP` or `SUCCEED` has reported."""

    kind: Kind
    text: str
    place: str = ""  # Its file and line, unless the text has them.


@dataclass(frozen=True, slots=True)
class OutsideFailure:
    """A failure of a set-up or a tear-down."""

    reason: str
    detail: str


@dataclass(slots=True)
class EndedTest:
    name: str
    reported: Outcome | None  # As GoogleTest has it. None if it did not pass, and may have failed or been skipped.
    duration_s: float | None
    messages: Sequence[Message]
    output: str = ""
    failed_set_up: OutsideFailure | None = None

    def verdict(self) -> tuple[Outcome, str, str]:
        """Return the outcome, the reason and the detail. A test that is not known to have been skipped has failed."""
        if self.failed_set_up:
            return Outcome.NOT_RUN, self.failed_set_up.reason, self.failed_set_up.detail
        if self.reported is Outcome.PASSED:
            if not self.messages and not self.output:
                return Outcome.PASSED, "", ""
            texts = [self.output, *(message.text for message in self.messages)]
            skip = next(filter(None, map(phrases.hidden_skip, texts)), "")
            return Outcome.SKIPPED if skip else Outcome.PASSED, skip, ""
        if self.reported is Outcome.SKIPPED:
            return Outcome.SKIPPED, phrases.one_line("".join(self._texts(Kind.SKIP)[:1])), ""
        outcome, reason = phrases.gtest_failure(self._texts(Kind.FAILURE))
        return outcome, reason, describe(self.messages, self.output)

    def _texts(self, kind: Kind) -> list[str]:
        return [message.text for message in self.messages if message.kind in (kind, Kind.UNKNOWN)]


def describe(messages: Sequence[Message], output: str = "") -> str:
    """Return the output, followed by the messages that it does not show."""
    lines = [output]
    for message in messages:
        if message.text.strip()[:200] not in output and (message.place or not output):
            lines.append(f"{message.place}: {message.text}" if message.place else message.text)
    return phrases.shorten("\n".join(lines).strip())


@dataclass(slots=True)
class GtestProcess:
    """Where one process stands. It hands on each test that has ended, and each failed tear-down."""

    on_test: Callable[[EndedTest], None]
    on_tear_down_failure: Callable[[OutsideFailure], None]
    suite: str | None = None
    test: str | None = None
    suites_started: int = 0
    tests_started: int = 0
    tests_started_in_suite: int = 0
    messages: list[Message] = field(default_factory=list)  # Those since the last start or end.
    global_set_up: list[Message] = field(default_factory=list)  # Its failures.
    _suite_set_up: list[Message] = field(default_factory=list)  # Its failures, and what may be one.
    _held: list[EndedTest] = field(default_factory=list)  # They wait to learn whether their set-up has failed.

    @property
    def is_in_suite_set_up(self) -> bool:
        return self.suite is not None and not self.tests_started_in_suite

    def add_message(self, message: Message) -> None:
        if len(self.messages) < _MOST_MESSAGES:
            self.messages.append(message)

    def start_suite(self, name: str) -> None:
        if self.suite is not None:
            self.end_suite(has_failed=False)
        self._end_global_set_up()
        self.suite, self.tests_started_in_suite, self.messages = name, 0, []
        self.suites_started += 1

    def start_test(self, name: str) -> None:
        self._end_global_set_up()
        if self.is_in_suite_set_up:
            self._suite_set_up = self._take_messages(Kind.FAILURE, Kind.UNKNOWN)
        elif self.messages:
            self._end_tear_down(f"an assertion failed between two tests, before {name}")
        self.test = name
        self.tests_started += 1
        self.tests_started_in_suite += 1

    def end_test(self, reported: Outcome | None, duration_s: float | None, output: str = "") -> EndedTest:
        assert self.test is not None
        ended = EndedTest(self.test, reported, duration_s, self.messages, output)
        self.test, self.messages = None, []
        if self.global_set_up or self._suite_set_up:
            self._held.append(ended)
        else:
            self.on_test(ended)
        return ended

    def abandon_test(self) -> None:
        """Forget the running test, in which the process has died."""
        self.test, self.messages = None, []

    def end_suite(self, *, has_failed: bool) -> None:
        """End the suite. With the printer replaced, `has_failed` is the only sign that its set-up failed."""
        self._end_tear_down(f"the tear-down of {self.suite} failed")
        self.release_tests(suite_has_failed=has_failed)
        self.suite = None

    def end_tests(self) -> None:
        """Note that the last suite and the global tear-down are over."""
        if self.suite is not None:
            self.end_suite(has_failed=False)
        self._end_global_set_up()
        self._end_tear_down("the global tear-down failed")
        self.release_tests(suite_has_failed=False)

    def release_tests(self, *, suite_has_failed: bool) -> None:
        """Hand on the tests that wait for their suite's end. A reader also calls this when the process has died."""
        failures = [message for message in self._suite_set_up if message.kind is Kind.FAILURE or suite_has_failed]
        failure = self.global_set_up_failure()
        if failures and not failure:
            failure = OutsideFailure(f"the set-up of {self.suite} failed", describe(failures))
        held, self._held, self._suite_set_up = self._held, [], []
        for ended in held:
            ended.failed_set_up = failure
            self.on_test(ended)

    def global_set_up_failure(self) -> OutsideFailure | None:
        return OutsideFailure("the global set-up failed", describe(self.global_set_up)) if self.global_set_up else None

    def _end_global_set_up(self) -> None:
        if not self.suites_started and not self.tests_started:
            # After a skip there, no suite starts. So a message of unknown kind is a failure.
            self.global_set_up += self._take_messages(Kind.FAILURE, Kind.UNKNOWN)

    def _end_tear_down(self, reason: str) -> None:
        if failures := self._take_messages(Kind.FAILURE):
            self.on_tear_down_failure(OutsideFailure(reason, describe(failures)))

    def _take_messages(self, *kinds: Kind) -> list[Message]:
        messages, self.messages = self.messages, []
        return [message for message in messages if message.kind in kinds]

"""Read what GoogleTest programs printed, one after another, as events for `gtest_events.py`."""

import re

from kernelproof.results import phrases
from kernelproof.results.gtest_events import EndedTest, GtestProcess, Kind, Message, OutsideFailure
from kernelproof.results.outcome import Incident, Outcome, Result

_BANNER_TAG, _SUITE_TAG, _RUN_TAG, _FAILED_TAG = "=" * 10, "-" * 10, " RUN      ", "  FAILED  "
# A tag may follow a test's last words, or a prefix of CTest or of a listener.
_TAG = re.compile(r"\[(={10}|-{10}| RUN      |       OK |  FAILED  |  SKIPPED |  PASSED  )\] (.*)")
_VERDICTS = {"       OK ": Outcome.PASSED, _FAILED_TAG: Outcome.FAILED, "  SKIPPED ": Outcome.SKIPPED}
_BANNER = re.compile(r"Running (\d{1,9}) tests? from ")
_RAN = re.compile(r"(\d{1,9}) tests? from .* ran\.")
_BANNER_TO_SUMMARY = re.compile(r"\[={10}\] Running \d+ tests? from .*?(?:\[={10}\] \d+ tests? from |\Z)", re.DOTALL)
_SUITE = re.compile(r"\d+ tests? from (.*)")
_COUNT = re.compile(r"(\d{1,7}) tests?[.,]")
_PARAMETER = re.compile(r", where (?:TypeParam|GetParam\(\)) = ")
_MESSAGE = re.compile(r": (Failure|Skipped) *\n")
_SHARD = re.compile(r"Note: This is test shard (\d{1,6}) of (\d{1,6})\.")
_OF_A_SUITE = ": SetUpTestSuite or TearDownTestSuite"


def shards_in(log: str) -> set[tuple[int, int]]:
    """Return the number, from 1, and the count of each shard that printed into the log."""
    return {(int(index), int(count)) for index, count in _SHARD.findall(log)}


def outside_programs(log: str) -> str:
    """Return the log without what lies between each program's banner and its summary."""
    return _BANNER_TO_SUMMARY.sub("", log)


def read_gtest_log(log: str, suite: str) -> tuple[list[Result], list[Incident]] | None:
    """Return the tests and the errors outside tests, or None if no program ran. A test's id may repeat."""
    readers: list[_ProcessReader] = []
    for tag in _TAG.finditer(log):
        kind, rest = tag[1], tag[2].rstrip()
        banner = _BANNER.match(rest) if kind == _BANNER_TAG else None
        if banner or not readers or readers[-1].is_over_at(kind):
            start = 0
            if readers:
                readers[-1].end(tag.start())
                start = readers[-1].position
            if banner:
                readers.append(_ProcessReader(log, suite, tag.end(), planned=int(banner[1])))
                continue
            readers.append(_ProcessReader(log, suite, start, planned=None))
        readers[-1].read(kind, rest, tag)
    if readers:
        readers[-1].end(len(log))
    readers = [reader for reader in readers if reader.planned is not None or reader.ran is not None or reader.results]
    if not readers:
        return None
    results = [result for reader in readers for result in reader.results]
    incidents = [incident for reader in readers for incident in reader.incidents]
    # One shard of many may rightly be empty.
    if results and any(reader.ran == 0 for reader in readers) and not _SHARD.search(log):
        incidents.append(Incident(suite, "one of its programs ran 0 tests; check that program's filter"))
    return results, incidents


def _name_and_seconds(rest: str) -> tuple[str, float | None]:
    """Take apart what follows a tag, as in `A.b/0, where GetParam() = 4 (12 ms)`."""
    name, _, time = rest.rpartition(" (")
    seconds = None
    if time.endswith(" ms)") and time[:-4].isdecimal() and len(time) < 20:
        rest, seconds = name, int(time[:-4]) / 1000
    if ", where" in rest:
        rest = _PARAMETER.split(rest)[0]
    return rest, seconds


def _messages_in(output: str) -> list[Message]:
    parts = _MESSAGE.split(output)
    # Each but the last ends in the next one's file and line.
    texts = [*(text.rpartition("\n")[0] for text in parts[2:-1:2]), parts[-1]]
    kinds = (Kind.FAILURE if word == "Failure" else Kind.SKIP for word in parts[1::2])
    return [Message(kind, text) for kind, text in zip(kinds, texts, strict=False)]


class _ProcessReader:
    """Reads the part of a log that one process printed."""

    def __init__(self, log: str, suite: str, start: int, *, planned: int | None) -> None:
        self.planned = planned  # The number of tests in its banner, which --gtest_brief leaves out.
        self.ran: int | None = None  # The number in its summary.
        self.position = start  # The first character that is not accounted for.
        self.results: list[Result] = []
        self.incidents: list[Incident] = []
        self._log, self._suite, self._start = log, suite, start
        self._process = GtestProcess(self._add_test, self._add_incident)
        self._verdict: tuple[Outcome, float | None, re.Match[str]] | None = None  # Of the running test, so far.
        self._has_run_lines = False  # A quiet printer names only the tests that fail.
        self._totals: dict[str, int] = {}
        self._listed_as_failed: list[str] = []

    def is_over_at(self, kind: str) -> bool:
        """Whether a tag of this kind can only be the next process's."""
        return self.ran is not None and kind in (_BANNER_TAG, _RUN_TAG)

    def read(self, kind: str, rest: str, tag: re.Match[str]) -> None:
        if self.ran is not None:
            self._read_summary(kind, rest, tag)
        elif kind in _VERDICTS:
            self._read_verdict(kind, rest, tag)
        elif kind == _RUN_TAG:
            self._has_run_lines = True
            self._advance_to(tag)
            self._process.start_test(rest)
        elif kind == _BANNER_TAG and (ran := _RAN.match(rest)):
            self._advance_to(tag)
            self._process.end_tests()
            self.ran = int(ran[1])
        elif kind == _SUITE_TAG and (suite := _SUITE.match(rest)):
            self._advance_to(tag)
            name, _ = _name_and_seconds(suite[1].partition(" (")[0])
            if name == self._process.suite:
                self._process.end_suite(has_failed=False)
            else:
                self._process.start_suite(name)

    def end(self, end: int) -> None:
        """Account for the process, whose output ends at this position."""
        died_in_a_test = self._process.test is not None and self._verdict is None
        self._end_test(end)
        self._process.release_tests(suite_has_failed=False)
        if self.ran is not None:
            self._add_failures_of_summary()
            self._add_unnamed_tests(max(self.ran, self.planned or 0))
            return
        if self.planned and not self._has_run_lines:
            reason = f"the program ended early, with no verdict for its {self.planned:,} tests"
        elif self.planned and (left := self.planned - len(self.results)) > 0:
            ending = "died in a test" if died_in_a_test else "ended early"
            reason = f"the program {ending}; {phrases.never_reached(left, self.planned)}"
        elif not died_in_a_test or self.planned is None:
            reason = "the program ended before its summary"
        else:
            return
        self.incidents.append(Incident(self._suite, reason, phrases.last_words(self._log[self.position : end])))

    def _add_test(self, test: EndedTest) -> None:
        self.results.append(Result(self._suite, test.name, *test.verdict(), test.duration_s))

    def _add_incident(self, failure: OutsideFailure) -> None:
        self.incidents.append(Incident(self._suite, failure.reason, failure.detail))

    def _read_verdict(self, kind: str, rest: str, tag: re.Match[str]) -> None:
        name, seconds = _name_and_seconds(rest)
        if name == self._process.test:  # A test can print look-alikes, so the last one counts.
            self._verdict = _VERDICTS[kind], seconds, tag
        elif kind == _FAILED_TAG and not self._has_run_lines and "." in name and " " not in name:
            self._process.start_test(name)
            self._verdict = Outcome.FAILED, seconds, tag
            self._end_test(tag.end())

    def _read_summary(self, kind: str, rest: str, tag: re.Match[str]) -> None:
        if count := _COUNT.match(rest):
            self._totals.setdefault(kind.strip(), int(count[1]))
        elif kind == _FAILED_TAG:
            self._listed_as_failed.append(_name_and_seconds(rest)[0])
        self.position = tag.end()

    def _advance_to(self, tag: re.Match[str]) -> None:
        """End the running test, and report a failure that was printed between it and the tag."""
        self._end_test(tag.start())
        outside, self.position = self._log[self.position : tag.start()], tag.end()
        # With no RUN lines, the failure of a test also stands between its suite's tags.
        if ": Failure" in outside and (self._has_run_lines or not self._process.suites_started):
            self._process.add_message(Message(Kind.FAILURE, phrases.shorten(_TAG.sub("", outside))))

    def _end_test(self, end: int) -> None:
        if (name := self._process.test) is None:
            return
        if self._verdict is None:
            self._add_death(name, end)
            return
        (reported, seconds, tag), self._verdict = self._verdict, None
        output, self.position = self._log[self.position : tag.start()].strip("\n"), tag.end()
        if reported is not Outcome.PASSED:
            for message in _messages_in(f"{output}\n"):
                self._process.add_message(message)
        self._process.end_test(reported, seconds, output)

    def _add_death(self, name: str, end: int) -> None:
        """Record a test that started and has no verdict."""
        output, self.position = self._log[self.position : end], end
        # stderr is not buffered, so the alarm's line may come before the test's own.
        if self._log.find(phrases.ALARM, self._start, end) >= 0 or "Alarm clock" in output:
            outcome, reason = Outcome.TIMEOUT, "the program's alarm ended it"
        else:
            outcome, reason = Outcome.CRASHED, "the program died in it"
        self._process.abandon_test()
        self.results.append(Result(self._suite, name, outcome, reason, phrases.shorten(output)))

    def _add_failures_of_summary(self) -> None:
        """Let the summary have the last word on what failed."""
        indexes = {result.id: index for index, result in enumerate(self.results)} if self._listed_as_failed else {}
        for name in self._listed_as_failed:
            failure = Result(self._suite, name, Outcome.FAILED, "the summary lists it as failed")
            if name.endswith(_OF_A_SUITE):
                suite = name.removesuffix(_OF_A_SUITE)
                reasons = {result.reason for result in self.results} | {incident.reason for incident in self.incidents}
                if reasons.isdisjoint(f"the {part} of {suite} failed" for part in ("set-up", "tear-down")):
                    self.incidents.append(Incident(self._suite, f"the set-up or tear-down of {suite} failed"))
            elif name not in indexes:
                self.results.append(failure)
            elif self.results[indexes[name]].is_good(()):
                self.results[indexes[name]] = failure
        if self.incidents or not all(result.is_good(()) for result in self.results):
            return
        if set_up := self._process.global_set_up_failure():
            self._add_incident(set_up)
        elif "FAILED" in self._totals:
            reason = f"its summary says that it failed, with {self._totals['FAILED']:,} failed tests"
            self.incidents.append(Incident(self._suite, reason))

    def _add_unnamed_tests(self, total: int) -> None:
        """Add the tests that a quiet printer only counts, or an error if the counts do not explain them."""
        if (left := total - len(self.results)) <= 0:
            return
        output = self._log[self._start : self.position]
        passed, skipped = self._totals.get("PASSED", 0), self._totals.get("SKIPPED", 0)
        # After a skip in the global set-up nothing runs, and the summary says that all passed.
        has_skip = ": Skipped" in output
        ran_nothing = not self._process.suites_started and (self.planned is not None or (has_skip and not skipped))
        if self._has_run_lines or ran_nothing or self._process.global_set_up or passed + skipped != left:
            reason = f"{left:,} of its {total:,} tests have no verdict in the log"
            if ran_nothing and has_skip:
                reason += "; the global set-up skipped"
            self.incidents.append(Incident(self._suite, reason, "" if self.results else phrases.shorten(output)))
            return
        hidden = min(sum(bool(phrases.hidden_skip(line)) for line in output.split("\n")), passed)
        self.results += phrases.unnamed(self._suite, Outcome.PASSED, passed - hidden)
        self.results += phrases.unnamed(self._suite, Outcome.SKIPPED, skipped + hidden)

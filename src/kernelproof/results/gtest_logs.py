"""Read what GoogleTest programs printed, one after another."""

import re
from dataclasses import dataclass, field

from kernelproof.results import phrases
from kernelproof.results.outcome import Incident, Outcome, Result

# A tag may follow a test's last words, or a prefix of CTest or of a listener.
_TAG = re.compile(r"\[(={10}|-{10}| RUN      |       OK |  FAILED  |  SKIPPED |  PASSED  )\] (.*)")
_VERDICTS = {"       OK ": Outcome.PASSED, "  FAILED  ": Outcome.FAILED, "  SKIPPED ": Outcome.SKIPPED}
_BANNER = re.compile(r"Running (\d{1,9}) tests? from ")
_RAN = re.compile(r"(\d{1,9}) tests? from .* ran\.")
_SUITE = re.compile(r"\d+ tests? from (.*)")
_COUNT = re.compile(r"(\d{1,7}) tests?[.,]")
_PARAMETER = re.compile(r", where (?:TypeParam|GetParam\(\)) = ")
_MESSAGE = re.compile(r": (Failure|Skipped) *\n")
_SHARD = re.compile(r"Note: This is test shard (\d{1,6}) of (\d{1,6})\.")
_OF_A_SUITE = ": SetUpTestSuite or TearDownTestSuite"


def shards_in(log: str) -> set[tuple[int, int]]:
    return {(int(index), int(count)) for index, count in _SHARD.findall(log)}


def read_gtest_log(log: str, suite: str) -> tuple[list[Result], list[Incident]] | None:
    """None if no program ran. Ids may repeat."""
    processes: list[_Process] = []
    for tag in _TAG.finditer(log):
        kind, rest = tag[1], tag[2].rstrip()
        banner = _BANNER.match(rest) if kind == "=" * 10 else None
        if banner or not processes or processes[-1].is_followed_by(kind):
            if processes:
                processes[-1].end(tag.start())
            start = tag.end() if banner else processes[-1].position if processes else 0
            processes.append(_Process(log, suite, int(banner[1]) if banner else None, start, start))
        if not banner:
            processes[-1].read(kind, rest, tag)
    if processes:
        processes[-1].end(len(log))
    real = [each for each in processes if each.planned is not None or each.ran is not None or each.results]
    if not real:
        return None
    results = [result for each in real for result in each.results]
    incidents = [error for each in real for error in each.incidents]
    # One shard of many may rightly be empty.
    if results and any(each.ran == 0 for each in real) and not _SHARD.search(log):
        incidents.append(Incident(suite, "one of its programs ran 0 tests; check that program's filter"))
    return results, incidents


def _name_and_seconds(rest: str) -> tuple[str, float | None]:
    name, _, time = rest.rpartition(" (")
    if timed := time.endswith(" ms)") and time[:-4].isdecimal() and len(time) < 20:
        rest = name
    return _PARAMETER.split(rest)[0] if ", where" in rest else rest, int(time[:-4]) / 1000 if timed else None


def _messages(output: str, kind: str) -> list[str]:
    parts = _MESSAGE.split(output)
    # Each but the last ends in the next one's file and line.
    texts = [*(text.rpartition("\n")[0] for text in parts[2:-1:2]), parts[-1]]
    return [text for said, text in zip(parts[1::2], texts, strict=False) if said == kind]


@dataclass(slots=True)
class _Process:
    log: str
    suite: str
    planned: int | None  # By its banner, which --gtest_brief leaves out.
    start: int
    position: int  # Of the first character that is not accounted for.
    results: list[Result] = field(default_factory=list)
    incidents: list[Incident] = field(default_factory=list)
    running: str | None = None
    verdict: tuple[Outcome, float | None, re.Match[str]] | None = None
    group: str | None = None  # GoogleTest's suite.
    group_start: int | None = None
    broken: tuple[str, str] | None = None  # Why the tests that follow check nothing, and the output.
    ran: int | None = None  # By its summary.
    totals: dict[str, int] = field(default_factory=dict)
    listed_as_failed: list[str] = field(default_factory=list)
    started_any: bool = False

    def is_followed_by(self, kind: str) -> bool:
        return self.ran is not None and kind in ("=" * 10, " RUN      ")

    def read(self, kind: str, rest: str, tag: re.Match[str]) -> None:
        if self.ran is not None:
            if count := _COUNT.match(rest):
                self.totals.setdefault(kind.strip(), int(count[1]))
            elif kind == "  FAILED  ":
                self.listed_as_failed.append(_name_and_seconds(rest)[0])
            self.position = tag.end()
        elif kind in _VERDICTS:
            name, seconds = _name_and_seconds(rest)
            if name == self.running:  # A test can print look-alikes, so the last one counts.
                self.verdict = _VERDICTS[kind], seconds, tag
            elif not self.started_any and kind == "  FAILED  " and "." in name and " " not in name:
                self.running, self.verdict = name, (Outcome.FAILED, seconds, tag)  # As with --gtest_brief.
                self._close_test(tag.end())
        elif kind == " RUN      ":
            self._pass_to(tag)
            self.running, self.started_any = rest, True
        elif kind == "=" * 10 and (ran := _RAN.match(rest)):
            self._pass_to(tag)
            self.ran = int(ran[1])
        elif kind == "-" * 10 and (group := _SUITE.match(rest)):
            self._pass_to(tag)
            name = _name_and_seconds(group[1].partition(" (")[0])[0]
            self.group, self.group_start = None if name == self.group else name, len(self.results)
            self.broken = self.broken if self.broken and self.broken[0].startswith("the global") else None

    def _pass_to(self, tag: re.Match[str]) -> None:
        self._close_test(tag.start())
        outside, self.position = self.log[self.position : tag.start()], tag.end()
        # With no RUN lines, a test's failure also stands between the tags.
        if ": Failure" not in outside or not (self.started_any or tag[1] == " RUN      " or self.group_start is None):
            return
        detail = phrases.shorten(_TAG.sub("", outside))
        if self.group_start is None and not self.results:
            self.broken = "the global set-up failed", detail
        elif self.group and self.group_start == len(self.results):
            self.broken = self.broken or (f"the set-up of {self.group} failed", detail)
        else:
            whose = f"the tear-down of {self.group}" if self.group else "the global tear-down"
            self.incidents.append(Incident(self.suite, f"{whose} failed", detail))

    def _close_test(self, end: int) -> None:
        if (test := self.running) is None:
            return
        verdict, self.running, self.verdict = self.verdict, None, None
        if verdict is None:
            output, self.position = self.log[self.position : end], end
            # stderr is not buffered, so the alarm's line may come before the test's own.
            if self.log.find(phrases.ALARM, self.start, end) >= 0 or "Alarm clock" in output:
                outcome, reason = Outcome.TIMEOUT, "the program's alarm ended it"
            else:
                outcome, reason = Outcome.CRASHED, "the program died in it"
            self.results.append(Result(self.suite, test, outcome, reason, phrases.shorten(output)))
            return
        outcome, seconds, tag = verdict
        output, self.position = self.log[self.position : tag.start()], tag.end()
        reason = detail = ""
        if outcome is Outcome.FAILED:
            (outcome, reason), detail = phrases.gtest_failure(_messages(output, "Failure")), phrases.shorten(output)
        elif self.broken:
            outcome, (reason, detail) = Outcome.NOT_RUN, self.broken
        elif outcome is Outcome.SKIPPED:
            reason = phrases.one_line("".join(_messages(output, "Skipped")[:1]))
        elif len(output) > 1 and (reason := phrases.hidden_skip(output)):
            outcome = Outcome.SKIPPED
        self.results.append(Result(self.suite, test, outcome, reason, detail, seconds))

    def end(self, end: int) -> None:
        died_in_a_test = self.running is not None and self.verdict is None
        self._close_test(end)
        if self.ran is not None:
            self._settle(self.ran, self.log[self.start : self.position])
            return
        last_words = phrases.last_words(self.log[self.position : end])
        if self.planned and self.started_any and (left := self.planned - len(self.results)) > 0:
            place = "died in a test" if died_in_a_test else "ended early"
            reason = f"the program {place}; {phrases.never_reached(left, self.planned)}"
            self.incidents.append(Incident(self.suite, reason, last_words))
        elif self.planned and not self.started_any:
            reason = f"the program ended early, with no verdict for its {self.planned:,} tests"
            self.incidents.append(Incident(self.suite, reason, last_words))
        elif not died_in_a_test or self.planned is None:
            self.incidents.append(Incident(self.suite, "the program ended before its summary", last_words))

    def _settle(self, ran: int, output: str) -> None:
        """The summary has the last word on failures, and counts the tests that a quiet printer left out."""
        places = {result.id: at for at, result in enumerate(self.results)} if self.listed_as_failed else {}
        for name in self.listed_as_failed:
            if name.endswith(_OF_A_SUITE):
                group = name.removesuffix(_OF_A_SUITE)
                reasons = {each.reason for each in self.results} | {each.reason for each in self.incidents}
                if reasons.isdisjoint(f"the {part} of {group} failed" for part in ("set-up", "tear-down")):
                    self.incidents.append(Incident(self.suite, f"the set-up or tear-down of {group} failed"))
            elif name not in places:
                self.results.append(Result(self.suite, name, Outcome.FAILED, "the summary lists it as failed"))
            elif self.results[places[name]].is_good(()):
                self.results[places[name]] = Result(self.suite, name, Outcome.FAILED, "the summary lists it as failed")
        passed, skipped, failed = (self.totals.get(word, 0) for word in ("PASSED", "SKIPPED", "FAILED"))
        good = all(each.is_good(()) for each in self.results) and not self.incidents
        if good and ("FAILED" in self.totals or self.broken):
            reason, detail = self.broken or (f"its summary says that it failed, with {failed:,} failed tests", "")
            self.incidents.append(Incident(self.suite, reason, detail))
        if (left := max(ran, self.planned or 0) - len(self.results)) <= 0:
            return
        # After a skip in the global set-up nothing runs, and the summary says that all passed.
        idle = self.group_start is None and (self.planned is not None or (": Skipped" in output and not skipped))
        if self.started_any or idle or self.broken or passed + skipped != left:
            why = "; the global set-up skipped" if idle and ": Skipped" in output else ""
            reason = f"{left:,} of its {max(ran, self.planned or 0):,} tests have no verdict in the log{why}"
            self.incidents.append(Incident(self.suite, reason, "" if self.results else phrases.shorten(output)))
            return
        hidden = min(sum(bool(phrases.hidden_skip(line)) for line in output.split("\n")), passed)
        self.results += phrases.unnamed(self.suite, Outcome.PASSED, passed - hidden)
        self.results += phrases.unnamed(self.suite, Outcome.SKIPPED, skipped + hidden)

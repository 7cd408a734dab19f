"""Read what one pytest run printed: its verdicts, its tracebacks and its summary, which must agree."""

import collections
import re
from dataclasses import dataclass, field

from kernelproof.results import phrases
from kernelproof.results.outcome import Incident, Outcome, Result
from kernelproof.results.pytest_runs import PROGRESS, SECTION, PytestRun

_WORDS = {  # The summary's word for each verdict, and its outcome, with the worst last.
    "PASSED": ("passed", Outcome.PASSED),
    "SKIPPED": ("skipped", Outcome.SKIPPED),
    "XFAIL": ("xfailed", Outcome.XFAILED),
    "RERUN": ("rerun", Outcome.FLAKY),
    "XPASS": ("xpassed", Outcome.XPASSED),
    "ERROR": ("error", Outcome.FAILED),
    "FAILED": ("failed", Outcome.FAILED),
}
_WORD = f"({'|'.join(_WORDS)})"
_ID = r"[^\s:]+\.\w+::[^\s\[]+(?:\[.*?\](?:@\S+)?)?"
_PERCENT = r"(?: +\[ *(?:\d+%|\d+/\d+)\]| +[\d.]+[mu]?s| +<redacted>)?"
_VERBOSE = re.compile(rf"({_ID})(?: <- \S+)? {_WORD}(?: \((.*?)\)?)?{_PERCENT}$")
_OF_A_WORKER = re.compile(rf"\[gw\d+\](?: \[ *(?:\d+%|\d+/\d+)\])? {_WORD} (\S.*?)(?: <- \S+)?$")
_STARTED = re.compile(rf"({_ID})(?: |$)")
_LATE = re.compile(rf"{_WORD}(?: \((.*?)\)?)?{_PERCENT}$")  # After the test's output, under -s.
_LISTED = re.compile(rf"(?:{_WORD}|SUBFAIL(?:ED)?[ \[(].*?) ({_ID}|[^\s:]+\.py)(?: - (.*))?$")
_TITLE = re.compile(r"_+ (?!_ )(?:ERROR (collecting|at setup of|at teardown of) )?(.*[^_ ].*?) _+$")
_COLLECTED = re.compile(r"collected (\d{1,9}) items?(?:.* (\d{1,9}) selected)?|\d+ workers? \[(\d{1,9}) items?\]")
_LOST_WORKER = re.compile(r"worker '\w+' crashed while running '(.*)'$")
_PHASES = {"collecting": "collection", "at setup of": "setup", "at teardown of": "teardown", None: "call"}


@dataclass(slots=True)
class _Traceback:
    title: str
    phase: str
    lines: list[str] = field(default_factory=list)


@dataclass(slots=True)
class _Seen:
    """What the lines of one run say, before it is held against the summary."""

    verdicts: dict[str, dict[str, str]] = field(default_factory=dict)  # For each test, each word and its message.
    unfinished: dict[str, int] = field(default_factory=dict)  # The line that each started on.
    tracebacks: list[_Traceback] = field(default_factory=list)
    lost: set[str] = field(default_factory=set)
    stops: list[str] = field(default_factory=list)
    collected: int | None = None
    letters: int = 0
    subtests: int = 0

    def add(self, test: str, word: str, message: str | None = None) -> None:
        words = self.verdicts.setdefault(test, {})
        words[word] = message or words.get(word, "")
        self.unfinished.pop(test, None)


def read_pytest_run(run: PytestRun, suite: str) -> tuple[list[Result], list[Incident]]:
    """Return the run's tests and its errors outside tests. A test's id may repeat."""
    seen = _scan(run.lines)
    tracebacks = _assign(seen)
    results = [_result(suite, test, words, tracebacks.get(test, []), seen) for test, words in seen.verdicts.items()]
    if run.summary is None:
        reasons = [_account_for_death(run, seen, suite, results)]
    else:
        reasons = _account_for_summary(run.summary, seen, tracebacks, suite, results)
        if run.exit_code and results and not reasons and all(result.is_good(()) for result in results):
            reasons.append(f"no test failed, but pytest ended with exit code {run.exit_code}")
    last_words = phrases.shorten("\n".join(run.lines[-60:]))
    return results, [Incident(suite, reason, last_words) for reason in reasons]


def _account_for_death(run: PytestRun, seen: _Seen, suite: str, results: list[Result]) -> str:
    """Add to `results` the tests that a run without a summary died in, and return the reason for its error."""
    reason = "pytest ended before its summary"
    outcome, why = Outcome.CRASHED, "pytest died in it"
    if any(re.search(r"\++ Timeout \++$", line) for line in run.lines if line.endswith("+")):
        reason += ", at a time-out"
        outcome, why = Outcome.TIMEOUT, "pytest-timeout ended pytest in it"
    for test, start in seen.unfinished.items():
        results.append(Result(suite, test, outcome, why, phrases.shorten("\n".join(run.lines[start:]))))
    if not seen.collected or (left := seen.collected - len(results)) <= 0:
        return reason
    if not results:
        return f"{reason}; the log names none of its {left:,} tests"
    return f"{reason}; {phrases.never_reached(left, seen.collected)}"


def _account_for_summary(
    summary: dict[str, int], seen: _Seen, tracebacks: dict[str, list[_Traceback]], suite: str, results: list[Result]
) -> list[str]:
    """Add to `results` the tests that only the summary counts, and return the ways in which the two disagree."""
    named = collections.Counter(word for words in seen.verdicts.values() for word in words)
    named["FAILED"] += seen.subtests
    reasons = []
    for word, (counted_as, outcome) in _WORDS.items():
        missing = summary.get(counted_as, 0) - named[word]
        if word == "PASSED":
            if missing < 0:
                reasons.append(f"the log names {-missing:,} more passes than its summary counts")
            # The summary counts a test whose tear-down failed as passed, too.
            only_errors = (test for test in tracebacks if seen.verdicts[test].keys() == {"ERROR"})
            missing -= sum(tracebacks[test][0].phase == "teardown" for test in only_errors)
        if missing > 0 and not (word == "RERUN" and named[word]):
            results += phrases.unnamed(suite, outcome, missing)
    if early_stop := _early_stop(seen, results):
        reasons.append(early_stop)
    if seen.letters > sum(summary.get(counted_as, 0) for counted_as, _ in _WORDS.values()):
        reasons.append(
            "the log shows more tests than its summary counts, so an earlier pytest run ended before its own"
        )
    return reasons


def _early_stop(seen: _Seen, results: list[Result]) -> str:
    """Say how pytest stopped before its last test, if it did."""
    reached = sum("::" in result.id or result.id.startswith(phrases.UNNAMED) for result in results)
    left = (seen.collected or 0) - reached
    # With -x, pytest also says that it is stopping when the failure is its last test.
    has_stopped = seen.stops and (seen.collected is None or "stopping after" not in seen.stops[0])
    if left <= 0 and not has_stopped:
        return ""
    reason = "pytest stopped early"
    if seen.stops:
        reason += f" ({phrases.one_line(seen.stops[0])})"
    if seen.collected and left > 0:
        reason += f"; {phrases.never_reached(left, seen.collected)}"
    return reason


def _scan(lines: list[str]) -> _Seen:
    seen, section = _Seen(), ""
    waiting: str | None = None  # A test whose verdict will follow its output.
    late: tuple[str, str | None] | None = None
    for number, line in enumerate([*lines, "= end ="]):
        title = SECTION.match(line) if line.startswith("=") else None
        started = _STARTED.match(line) if not section and "::" in line else None
        if waiting and (title or started or line.startswith("[gw")):
            if late:  # The test may have printed such words too, so the last counts.
                seen.add(waiting, *late)
            waiting = late = None
        if title and _is_pytests(title[1]):
            section = title[1]
        elif line.startswith("INTERNALERROR>"):
            seen.stops.append("an internal error")
        elif line.startswith("!") and line.endswith("!") and " " in line and section not in ("FAILURES", "PASSES"):
            seen.stops.append(line.strip("! "))
        elif section in ("FAILURES", "ERRORS"):
            if line.endswith("_") and (found := _TITLE.match(line)):
                seen.tracebacks.append(_Traceback(found[2], _PHASES[found[1]]))
            elif lost := _LOST_WORKER.match(line):
                seen.lost.add(lost[1])
                del seen.tracebacks[-1:]  # Its title is only the file.
            elif seen.tracebacks:
                seen.tracebacks[-1].lines.append(line)
        elif section == "short test summary info":
            if found := _LISTED.match(line):
                if not found[1]:
                    seen.subtests += 1
                seen.add(found[2], found[1] or "FAILED", found[3])
        elif section:
            continue
        elif found := _VERBOSE.match(line):
            waiting, late = found[1], (found[2], found[3])
        elif found := _OF_A_WORKER.match(line):
            seen.add(found[2], found[1])
        elif started:
            waiting, seen.unfinished[started[1]] = started[1], number
        elif found := PROGRESS.match(line):
            seen.letters += len(found[1].replace("R", ""))
        elif waiting and (found := _LATE.match(line) if late else _LATE.search(line[-300:])):
            late = found[1], found[2]
        elif seen.collected is None and (found := _COLLECTED.search(line)):
            seen.collected = int(found[3] or found[2] or found[1])
    return seen


def _is_pytests(title: str) -> bool:
    """Whether a title between rules is that of one of pytest's sections. Tests print such rules too."""
    titles = ("FAILURES", "ERRORS", "PASSES", "XFAILURES", "XPASSES", "short test summary info", "tests coverage")
    return title in titles or title.startswith(("warnings summary", "slowest ", "rerun test summary"))


def _assign(seen: _Seen) -> dict[str, list[_Traceback]]:
    """Give each traceback to its test. A title lacks the file, so tests of one name take theirs in turn."""
    owners: dict[tuple[str, str], collections.deque[str]] = collections.defaultdict(collections.deque)
    for test, words in seen.verdicts.items():
        for word in words.keys() & {"FAILED", "ERROR"}:
            name, bracket, parameters = (test.partition("::")[2] or test).partition("[")
            owners[word, name.replace("::", ".") + bracket + parameters].append(test)
    found = collections.defaultdict(list)
    named = {word for word, _ in owners}
    for traceback in seen.tracebacks:
        word = "FAILED" if traceback.phase == "call" else "ERROR"
        if queue := owners[word, traceback.title]:
            found[queue.popleft()].append(traceback)
        elif word not in named or traceback.phase == "collection":  # With -r flags that list no failures.
            seen.add(traceback.title, word)
            found[traceback.title].append(traceback)
    return found


def _result(suite: str, test: str, words: dict[str, str], tracebacks: list[_Traceback], seen: _Seen) -> Result:
    word = max(words, key=list(_WORDS).index)
    if word not in ("FAILED", "ERROR"):
        return Result(suite, test, _WORDS[word][1], "a plugin retried it" if word == "RERUN" else words[word])
    tracebacks = sorted(tracebacks, key=lambda traceback: traceback.phase == "teardown")
    texts = ["\n".join(traceback.lines) for traceback in tracebacks]
    # The summary's message is cut to the terminal's width.
    own = re.split(r"^-+ Captured ", texts[0], maxsplit=1, flags=re.MULTILINE)[0] if texts else ""
    strict = re.search(r"^\[XPASS\(strict\)\].*", own, re.MULTILINE)
    message = strict[0] if strict else phrases.pytest_headline(own) or words[word]
    phase = tracebacks[0].phase if tracebacks else _likely_phase(test, word, words)
    outcome, reason = phrases.pytest_failure(message, phase)
    if test in seen.lost:
        outcome, reason = Outcome.CRASHED, phrases.LOST_WORKER
    return Result(suite, test, outcome, reason, phrases.shorten("\n".join(texts)))


def _likely_phase(test: str, word: str, words: dict[str, str]) -> str:
    """Tell where a test failed from its verdicts alone, for a log that has no tracebacks."""
    if word == "FAILED":
        return "call"
    if len(words) > 1:  # It had a verdict before the error.
        return "teardown"
    return "setup" if "::" in test else "collection"

"""The wording of results, and what GoogleTest's and pytest's messages mean in their logs and their XML."""

import re
import shlex
from collections.abc import Iterable

from msgspec.structs import replace

from kernelproof.results.outcome import Outcome, Result

ALARM = "Aborting tests due to an alarm timeout"
LOST_WORKER, UNCOLLECTED = "its xdist worker died", "not collected: "
ESTIMATED = "the bound is estimated"  # How the reason of a defined problem's pass starts.
# Where the reason of a kernel's pass goes on to another note. A note may have semicolons of its own.
NEXT_NOTE = re.compile(
    r"; (?=the bound is |the kernel takes no |left out: |this check took |another kernel was checked)"
)
TOO_FEW = "it checked "  # How the error starts of a suite that has shrunk, though it ran to its end.
UNNAMED = "(unnamed, "  # How the id starts of a test that a log only counts.
MOST_DETAIL, _MOST_REASON = 32 << 10, 200  # Kept for one test.
# ROCm's test programs report these skips as successes, and turn a signal into a failure and carry on.
_SKIP_AS_SUCCESS = re.compile(
    r"^(?:Skipped (?:test due to|known bug for).*"
    r"|(?<=Succeeded\n).*(?:Attempting to allocate more .*memory|Too many devices|HMM not supported|Known bug for).*)",
    re.MULTILINE,
)
CAUGHT_SIGNAL = re.compile(r"^Failed\nReceived .* signal", re.MULTILINE)
_UNSELECTABLE = str.maketrans("-:*\r\n", "?????")  # A gtest filter cannot escape these.
_PYTEST_TIMEOUT = re.compile(r"(?:Failed: )?Timeout (?:\(?>|.*from pytest-timeout)")
_LOST_WORKER = re.compile(r"worker '.*' crashed while running")


def one_line(text: str) -> str:
    """Join the first lines of a text into a reason.

    No function here cuts a line in two, since a scrubber would not recognise half a secret.
    """
    end = text.find("\n", _MOST_REASON)
    return " ".join(_head(text if end < 0 else text[:end], 10 * _MOST_REASON).split())


def shorten(text: str) -> str:
    """Keep the start and the end of a long output, which hold the first error and the last words."""
    text, half = text.strip("\n"), MOST_DETAIL // 2
    if len(text) <= MOST_DETAIL + 64:
        return text
    return f"{_head(text, half) or clipped(text, half)}\n[... left out ...]\n{last_words(text, half)}"


def last_words(text: str, most: int = 4000) -> str:
    return (text if len(text) <= most else text[-most:].partition("\n")[2]).strip("\n")


def clipped(text: str, most: int) -> str:
    """Keep the start of a long text, in whole words."""
    return text if len(text) <= most else "".join(text[: most + 1].rsplit(maxsplit=1)[:1])[:most] + "..."


def _head(text: str, most: int) -> str:
    return text if len(text) <= most else text[:most].rpartition("\n")[0]


def hidden_skip(output: str) -> str:
    """Return why a gtest that is said to have passed checked nothing. The text is empty if it did check."""
    found = _SKIP_AS_SUCCESS.search(output)
    return one_line(found[0]) if found else ""


def gtest_failure(messages: list[str]) -> tuple[Outcome, str]:
    """Return the outcome and reason of a failed gtest, from its messages without their file and line."""
    for message in messages:
        if CAUGHT_SIGNAL.match(message):
            return Outcome.CRASHED, one_line(message)
    return Outcome.FAILED, one_line(messages[0]) if messages else ""


def pytest_failure(message: str, phase: str = "call") -> tuple[Outcome, str]:
    """Return the outcome and reason of a failed pytest. `phase` is collection, setup, call or teardown."""
    reason = one_line(message.strip().partition("\n")[0])
    if _LOST_WORKER.match(reason):
        return Outcome.CRASHED, LOST_WORKER
    if _PYTEST_TIMEOUT.match(reason):
        return Outcome.TIMEOUT, reason.removeprefix("Failed: ")
    if reason.startswith("[XPASS(strict)]"):
        return Outcome.XPASSED, reason
    if phase == "setup":
        return Outcome.NOT_RUN, f"its set-up failed: {reason}"
    return Outcome.FAILED, {"teardown": "its tear-down failed: ", "collection": UNCOLLECTED}.get(phase, "") + reason


def pytest_headline(traceback: str) -> str:
    """Return the first line of the last exception in a traceback."""
    found = re.findall(r"^E {3,}(\S.*)(?:\nE(?: .*)?$)*", traceback, re.MULTILINE)
    return str(found[-1]) if found else ""


def numbered(results: Iterable[Result]) -> list[Result]:
    """Make ids unique, so that a test which ran again keeps each verdict, as `name #2` and so on."""
    found: dict[str, Result] = {}
    times: dict[str, int] = {}
    for result in results:
        name = result.id
        while name in found:
            times[result.id] = times.get(result.id, 1) + 1
            name = f"{result.id} #{times[result.id]}"
        found[name] = result if name == result.id else replace(result, id=name)
    return list(found.values())


def unnamed(suite: str, outcome: Outcome, count: int) -> list[Result]:
    """Return results for tests that a quiet log counts and does not name."""
    return [Result(suite, f"{UNNAMED}{outcome})", outcome, "the log does not name it")] * count


def counted(count: int, noun: str) -> str:
    """Write a count with its noun, as in `1 test` and `1,024 tests`."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def never_reached(count: int, planned: int) -> str:
    return f"{count:,} of its {planned:,} tests {'was' if count == 1 else 'were'} never reached"


def with_gtest_command(result: Result) -> Result:
    """Give a failure from a gtest's log or XML its command. Neither of them names the program."""
    if result.is_good(()) or result.id.startswith(UNNAMED):
        return result
    return replace(result, rerun=f"PROGRAM {shlex.quote(gtest_filter_flag([result.id]))}")


def with_pytest_command(result: Result) -> Result:
    """Give a failure from pytest's log or XML its command."""
    if result.is_good(()) or result.id.startswith(UNNAMED):
        return result
    return replace(result, rerun=f"pytest {shlex.quote(result.id)}")


def gtest_filter_flag(names: Iterable[str]) -> str:
    """Return the flag that selects these gtests, and with them any whose name differs only in a `-`, `:` or `*`."""
    return f"--gtest_filter={':'.join(name.translate(_UNSELECTABLE) for name in names)}"


def gist(reason: str) -> list[str]:
    """Return the words of a reason that stay the same from run to run: no value, address or temporary path."""
    return [word for word in reason.split() if not re.search(r"[\d/]", word)]

"""What the output of a CTest entry shows: why it failed, or that it checked nothing."""

import re
from pathlib import Path

from kernelproof.config.text import read_log
from kernelproof.errors import InputError
from kernelproof.results import phrases
from kernelproof.results.gtest_logs import read_gtest_log
from kernelproof.results.outcome import Outcome

CUT_BY_CTEST = "was removed since it exceeds the threshold"
_CUT_TOO_EARLY = (
    "CTest cut its output before it showed how its tests ended; give --output-junit a plain file name and read it in "
    "the build folder, or raise --test-output-size-passed"
)
_COLOUR = re.compile(r"(?:\[NON-XML-CHAR-0x1B\]|\x1b)\[[\d;]*m")  # As CTest's XML and its log have it.
# How GoogleTest, unittest, pytest and Catch2 say how many tests they ran.
_TESTS_RUN = re.compile(
    r"^\[=+\] (?:Running )?(\d{1,9}) tests? from |^Ran (\d{1,9}) tests? in |^[= ]*(\d{1,9}) passed\b"
    r"|^[= ]*[Nn]o tests ran\b",
    re.MULTILINE,
)
# The summary of a pytest or unittest run in which every test was skipped.
_ALL_SKIPPED = re.compile(
    r"^[= ]*\d{1,9} skipped(?:, \d{1,9} (?:deselected|warnings?))* in \d"
    r"|^Ran (\d{1,9}) tests? in \S+\s+OK \(skipped=\1\)",
    re.MULTILINE,
)
# What GoogleTest and pytest print while they run, and the summaries with which they end.
_RUNNING_OR_ENDED = re.compile(
    r"\[={10}\] |\[ RUN      \] |= test session starts ="
    r"|(?P<ended>^\[  PASSED  \] \d{1,9} tests?\.|^[= ]*\d{1,9} (?:passed|skipped)\b.{0,200} in \d)",
    re.MULTILINE,
)
_GTEST_GOOD_LINE = re.compile(r"^\[(?:  PASSED  |       OK )\] .*", re.MULTILINE)
_GTEST_FAILED_SUMMARY = re.compile(
    r"^\[  PASSED  \] \d+ tests?\.\n(?:\[  SKIPPED \] .*\n)*\[  FAILED  \] ", re.MULTILINE
)
# The lines that tend to say why a program failed. The first pattern that matches is the most telling.
_TELLING_LINES = [
    re.compile(pattern, re.MULTILINE)
    for pattern in (
        r"^(?:FAILED|ERROR) \S+::.*|^SUMMARY: \w+Sanitizer.*",  # pytest's summary, and a sanitizer's.
        r"^.{0,300}: FAILED:\n.*|^CMake Error.*:\n.*",  # Catch2 and CMake give the reason on the next line.
        r"^[\w.]{0,200}(?:Error|Exception): .*|^ +what\(\): .*",  # An exception of Python or of C++.
        r"^.{0,300}?(?i:\b(?:assert(?:ion)?|error|fail(?:ed|ure)?|fatal|mismatch|wrong)\b).*",
    )
]
_LOG = "Testing/Temporary/LastTest.log"
_MOST_LEAD_S = 60  # CTest ends its log just before it writes the XML.
_ENTRY = re.compile(r'^"(.*)" start time: .*\nOutput:\n-{58}\n', re.MULTILINE)
_END = "<end of output>\nTest time"


def ctest_words(entry: str) -> list[str]:
    """Return the arguments with which CTest selects one entry."""
    return ["-R", "^" + re.sub(r"[][\\^$.*+?()|]", r"\\\g<0>", entry) + "$"]


def explained(fault: str, output: str) -> str:
    """Add to what CTest knows of a failure, such as an exit code, what the output says of it."""
    return ": ".join(filter(None, (fault, failure_in(output))))


def failure_in(output: str, *, has_died: bool = False) -> str:
    """Return the line of a failed entry's output that best says why it failed, or else its last line.

    Of several such lines the first counts, but for a process that a signal has ended, whose last words say most.
    """
    plain = _COLOUR.sub("", output).strip()
    if failure := gtest_failure_in(plain):
        return failure
    plain = phrases.shorten(plain)
    for pattern in _TELLING_LINES:
        if lines := pattern.findall(plain):
            return phrases.one_line(lines[-1] if has_died else lines[0])
    return phrases.one_line(plain.rpartition("\n")[2])


def gtest_failure_in(output: str) -> str:
    """Name the first gtest that failed in this output, with its reason. The result is empty if none did."""
    results, _ = read_gtest_log(_COLOUR.sub("", output), "") or ([], [])
    if not (failed := [result for result in results if not result.is_good(())]):
        return ""
    others = f" (and {len(failed) - 1:,} more)" if len(failed) > 1 else ""
    return f"{failed[0].id}{others}: {failed[0].reason}"


def has_failed_gtest_summary(output: str) -> bool:
    """Whether a GoogleTest program has ended with a summary that lists failures, if only of a tear-down."""
    return bool(_GTEST_FAILED_SUMMARY.search(_COLOUR.sub("", output)))


def good_gtest_lines(output: str) -> list[str]:
    """Return the lines with which GoogleTest reports passes. It prints them in a run that fails, too."""
    return _GTEST_GOOD_LINE.findall(_COLOUR.sub("", output))


def unchecked(output: str) -> tuple[Outcome, str] | None:
    """Return the outcome and reason of an entry that exited with 0, if its output shows that it checked nothing."""
    plain = _COLOUR.sub("", output)
    others, skipped_runs = _ALL_SKIPPED.subn("", plain)
    counts = [int(found[found.lastindex]) if found.lastindex else 0 for found in _TESTS_RUN.finditer(others)]
    if counts and not any(counts):
        return Outcome.NOT_RUN, "its output says that 0 tests ran"
    if CUT_BY_CTEST in plain and (_lacks_its_summary(plain) or not (counts or skipped_runs)):
        return Outcome.NOT_RUN, _CUT_TOO_EARLY
    if skipped_runs and not counts:
        return Outcome.SKIPPED, "all its tests were skipped"
    results, incidents = read_gtest_log(plain, "") or ([], [])
    # A printer of the program's own may leave verdicts out, so the summary must be missing too.
    if results and results[-1].outcome is Outcome.CRASHED and "[  PASSED  ]" not in plain:
        return Outcome.CRASHED, f"its program ended in the middle of {results[-1].id}"
    if incidents and not results:
        return Outcome.NOT_RUN, incidents[0].reason
    if results and all(result.outcome is Outcome.SKIPPED for result in results):
        return Outcome.SKIPPED, results[0].reason or "all its tests were skipped"
    # One entry may be a whole program, of which only some tests were skipped.
    if plain.count("[ RUN      ]") <= 1 and (reason := phrases.hidden_skip(plain)):
        return Outcome.SKIPPED, reason
    return None


def _lacks_its_summary(output: str) -> bool:
    """Whether GoogleTest or pytest is seen to run, and is not seen to end."""
    signs = list(_RUNNING_OR_ENDED.finditer(output))
    return bool(signs) and not signs[-1]["ended"]


def whole_outputs(xml: Path) -> dict[str, str]:
    """Return each entry's output by its name, which CTest's XML cuts short and its LastTest.log keeps.

    The log is in the build folder, which is that of the XML or lies directly in it. The result is empty if the log of
    the run that wrote `xml` is not found.
    """
    try:
        written_s = xml.stat().st_mtime
        logs = [xml.parent / _LOG, *xml.parent.glob(f"*/{_LOG}")]
        leads_s = {log: written_s - log.stat().st_mtime for log in logs if log.is_file()}
        of_this_run = [log for log, lead_s in leads_s.items() if 0 <= lead_s <= _MOST_LEAD_S]
        if not of_this_run:
            return {}
        text = read_log(min(of_this_run, key=leads_s.__getitem__))
    except (OSError, InputError):
        return {}
    _, *parts = _ENTRY.split(text)
    return {name: rest.partition(_END)[0] for name, rest in zip(parts[::2], parts[1::2], strict=True) if _END in rest}

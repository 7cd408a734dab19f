"""Find where each pytest run of a log starts and ends."""

import itertools
import re
from dataclasses import dataclass, field

_WORDS = r"passed|failed|skipped|deselected|xfailed|xpassed|warnings?|errors?|rerun|subtests \w+|tests? collected"
_COUNTS = rf"\d{{1,7}} (?:{_WORDS})(?:, \d{{1,7}} [a-z][a-z ]*?)*|no tests (?:ran|collected)"
# A scrubber may have replaced or removed the time.
_SUMMARY = re.compile(rf"(=+ )?({_COUNTS})( in (?:[\d.]+ ?s(?:econds)?|<redacted>)(?: \(.*\))?)?(?: =+)?$")
_BANNER = "= test session starts ="
_TOX_COMMAND = re.compile(r"\S+: commands(?:_pre|_post)?\[\d+\][^>]*> (.*)")
_TOX_EXIT = re.compile(r"\S+: exit (-?\d+) ")
_CALLS_PYTEST = re.compile(r"(?:.* -m |\S*/)?py\.?test(?: |$)(?!.*--(?:version|help))")
_DYING = re.compile(r"[.FEsxX]*(?:Fatal Python error: |\++ Timeout \++$)")
_STOP = re.compile(r"!{3,} (?:KeyboardInterrupt|Interrupted: |(?:_pytest\.outcomes\.)?Exit: ).*!$")
_LETTERS = re.compile(r"[.FEsxX]+(?:Killed|Terminated)?$")
SECTION = re.compile(r"=+ (.*?) =+$")
PROGRESS = re.compile(r"(?:\S+ )?([.FEsxXR]+) +\[ *(?:\d+%|\d+/\d+)\]$")


@dataclass(slots=True)
class PytestRun:
    lines: list[str] = field(default_factory=list)  # Without those of runs within its tests.
    summary: dict[str, int] | None = None
    exit_code: int = 0  # Where tox tells it.
    has_banner: bool = False


def split_runs(log: str) -> tuple[list[PytestRun], str]:
    """Return the runs, and the text that belongs to none that ended, where other programs may have printed."""
    splitter = _Splitter()
    lines = list(map(str.rstrip, log.rstrip().split("\n")))
    for line, next_line in itertools.zip_longest(lines, lines[1:]):
        splitter.read(line, next_line)
    splitter.turn_to(None)
    return splitter.runs, "\n".join(splitter.rest)


class _Splitter:
    """Takes a log line by line, and gives each to the run that printed it."""

    def __init__(self) -> None:
        self.runs: list[PytestRun] = []
        self.rest: list[str] = []
        self._run: PytestRun | None = None
        self._tox_run: PytestRun | None = None  # That of tox's latest command, if that is pytest.
        self._section = ""
        self._inner_runs = 0  # A test can run pytest too, and that run's output is then among its own.
        self._shows_failures = False
        self._has_just_ended = False

    def turn_to(self, run: PytestRun | None) -> None:
        if self._run and self._run.summary is None:
            self.rest += self._run.lines
        self._run, self._section, self._inner_runs, self._shows_failures = run, "", 0, False
        if run:
            self.runs.append(run)

    def read(self, line: str, next_line: str | None) -> None:
        has_just_ended, self._has_just_ended = self._has_just_ended, False
        if line.startswith("[") and not self._run:  # GoogleTest's lines, of which there are many.
            self.rest.append(line)
        elif ": commands" in line and (command := _TOX_COMMAND.match(line)):
            self.turn_to(PytestRun() if _CALLS_PYTEST.match(command[1]) else None)
            self._tox_run = self._run
        elif self._tox_run and ": exit " in line and (ending := _TOX_EXIT.match(line)):
            self._tox_run.exit_code = int(ending[1])
        elif line.endswith("=") and _BANNER in line:
            self._read_banner(line)
        elif (summary := _summary(line, self._run)) is not None:
            self._read_summary(summary)
        elif has_just_ended and _STOP.match(line):  # pytest.exit says so after the summary.
            self.runs[-1].lines += ["= short test summary info =", line]
        elif not self._inner_runs:
            self._read_other(line, next_line)

    def _read_banner(self, line: str) -> None:
        if self._section in ("FAILURES", "ERRORS", "PASSES"):
            self._inner_runs += 1
            return
        if self._run is None and _LETTERS.match(line.partition("=")[0]):
            self.turn_to(PytestRun())  # A quiet run died in the middle of this line.
        if self._run is None or self._run is not self._tox_run or self._run.has_banner:
            self.turn_to(PytestRun())
        self.runs[-1].has_banner = True

    def _read_summary(self, summary: dict[str, int]) -> None:
        if self._inner_runs:
            self._inner_runs -= 1
        elif not self._shows_failures or summary.keys() & {"failed", "error"}:  # Otherwise a test has printed it.
            if self._run is None:
                self.turn_to(PytestRun())
            self.runs[-1].summary, self._has_just_ended = summary, True
            self.turn_to(None)

    def _read_other(self, line: str, next_line: str | None) -> None:
        if self._run is None and (_starts_quietly(line) or _is_cut_off(line, next_line)):
            self.turn_to(PytestRun())
        if self._run is None:
            self.rest.append(line)
            return
        self._run.lines.append(line)
        if line.startswith("=") and (title := SECTION.match(line)):
            self._section = title[1]
            self._shows_failures |= title[1] in ("FAILURES", "ERRORS")


def _summary(line: str, run: PytestRun | None) -> dict[str, int] | None:
    """Return the counts of a line that is a run's summary, by their word."""
    if not (found := _SUMMARY.match(line)):
        return None
    if not found[1] and (run.has_banner if run else not found[3]):
        return None
    pairs = (part.split(" ", 1) for part in found[2].split(", "))
    return {word.replace("errors", "error"): int(count) for count, word in pairs if count != "no"}


def _starts_quietly(line: str) -> bool:
    """Whether a line starts a run under -q, which prints no banner."""
    if line.startswith("="):
        return line.strip("= ") in ("FAILURES", "ERRORS", "short test summary info")
    return line == "bringing up nodes..." or bool(PROGRESS.match(line) or _DYING.match(line) or _STOP.match(line))


def _is_cut_off(line: str, next_line: str | None) -> bool:
    """Whether a line is the progress of a quiet run that died.

    A line of dots could be anyone's, unless the log ends there or another run starts.
    """
    if not _LETTERS.match(line):
        return False
    return next_line is None or _BANNER in next_line or bool(_TOX_COMMAND.match(next_line))

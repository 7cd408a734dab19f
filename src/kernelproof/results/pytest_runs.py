"""Find where each pytest run of a log starts and ends."""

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
    """The runs, and the text that belongs to none that ended, where other programs may have printed."""
    runs: list[PytestRun] = []
    rest: list[str] = []
    run: PytestRun | None = None
    last_command: PytestRun | None = None
    section, depth, failing, ended_at = "", 0, False, -1

    def turn_to(following: PytestRun | None) -> None:
        nonlocal run, section, depth, failing
        if run and run.summary is None:
            rest.extend(run.lines)
        run, section, depth, failing = following, "", 0, False
        runs.extend([following] if following else [])

    lines = list(map(str.rstrip, log.rstrip().split("\n")))
    for number, line in enumerate(lines, 1):
        if line.startswith("[") and not run:  # GoogleTest's lines, of which there are many.
            rest.append(line)
            continue
        banner = line.endswith("=") and _BANNER in line
        if command := ": commands" in line and _TOX_COMMAND.match(line):
            turn_to(PytestRun() if _CALLS_PYTEST.match(command[1]) else None)
            last_command = run
        elif last_command and (ended := ": exit " in line and _TOX_EXIT.match(line)):
            last_command.exit_code = int(ended[1])
        elif banner and section in ("FAILURES", "ERRORS", "PASSES"):
            depth += 1  # A test ran pytest, and this is its output.
        elif banner:
            if run is None and _LETTERS.match(line.partition("=")[0]):
                turn_to(PytestRun())  # It died in the middle of this line.
            if run is None or run is not last_command or run.has_banner:
                turn_to(PytestRun())
            runs[-1].has_banner = True
        elif (summary := _summary(line, run)) is not None:
            if depth:
                depth -= 1
            elif not failing or summary.keys() & {"failed", "error"}:
                if run is None:
                    turn_to(PytestRun())
                runs[-1].summary, ended_at = summary, number
                turn_to(None)
        elif run is None and number == ended_at + 1 and _STOP.match(line):  # pytest.exit says so last.
            runs[-1].lines += ["= short test summary info =", line]
        elif not depth:
            if run is None and (_starts_quietly(line) or (_LETTERS.match(line) and _is_cut_off(lines, number))):
                turn_to(PytestRun())
            if run and line.startswith("=") and (title := SECTION.match(line)):
                section, failing = title[1], failing or title[1] in ("FAILURES", "ERRORS")
            (run.lines if run else rest).append(line)
    turn_to(None)
    return runs, "\n".join(rest)


def _summary(line: str, run: PytestRun | None) -> dict[str, int] | None:
    if not (found := _SUMMARY.match(line)):
        return None
    if not found[1] and (run.has_banner if run else not found[3]):
        return None
    pairs = (part.split(" ", 1) for part in found[2].split(", "))
    return {word.replace("errors", "error"): int(count) for count, word in pairs if count != "no"}


def _starts_quietly(line: str) -> bool:
    """Under -q there is no banner."""
    if line.startswith("="):
        return line.strip("= ") in ("FAILURES", "ERRORS", "short test summary info")
    return line == "bringing up nodes..." or bool(PROGRESS.match(line) or _DYING.match(line) or _STOP.match(line))


def _is_cut_off(lines: list[str], number: int) -> bool:
    """A line of dots could be anyone's, unless the log ends there or another run starts."""
    return all(_BANNER in line or _TOX_COMMAND.match(line) for line in lines[number : number + 1])

"""How a test can end, and what that means for the run."""

import enum
from collections.abc import Collection, Mapping

import msgspec


class Outcome(enum.StrEnum):
    PASSED = "passed"
    SKIPPED = "skipped"
    XFAILED = "xfailed"
    FAILED = "failed"
    CRASHED = "crashed"
    TIMEOUT = "timeout"
    XPASSED = "xpassed"
    NOT_RUN = "not-run"  # Planned but never started.
    FLAKY = "flaky"
    UNSUPPORTED = "unsupported"  # There is no kernel for it.
    OOM = "oom"


HARMLESS = frozenset({Outcome.PASSED, Outcome.SKIPPED, Outcome.XFAILED})
ALLOWABLE = frozenset({Outcome.UNSUPPORTED, Outcome.OOM})  # What `--allow` may excuse.
UNCHECKED = ALLOWABLE | {Outcome.SKIPPED}


class ExitCode(enum.IntEnum):
    GOOD = 0
    FINDINGS = 1
    BAD_INPUT = 2
    NOTHING_RUN = 3  # Also a failed set-up.


class Result(msgspec.Struct, frozen=True, omit_defaults=True):
    """One line of `results.jsonl`."""

    suite: str
    id: str
    outcome: Outcome
    reason: str = ""  # One line.
    detail: str = ""  # The whole diagnosis.
    duration_s: float | None = None
    source: str = ""  # The file and line that the test came from.


def exit_code(counts: Mapping[Outcome, int], allowed: Collection[Outcome] = ()) -> ExitCode:
    seen = {outcome for outcome, count in counts.items() if count}
    if seen - HARMLESS - set(allowed):
        return ExitCode.FINDINGS
    return ExitCode.GOOD if seen - UNCHECKED else ExitCode.NOTHING_RUN

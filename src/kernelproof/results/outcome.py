"""How a test can end, and what that means for the run."""

import enum
from collections.abc import Collection, Iterable

import msgspec

from kernelproof.errors import ExitCode

AND = " | "  # Between the symptoms of one failure.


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
TRIAGED = frozenset({Outcome.FAILED, Outcome.CRASHED, Outcome.TIMEOUT})  # The failures that are worth a rerun.
ALLOWABLE = frozenset({Outcome.UNSUPPORTED, Outcome.OOM})  # What `--allow` may excuse.
UNCHECKED = ALLOWABLE | {Outcome.SKIPPED}


class OnBase(enum.StrEnum):
    """What running a failed test on a base build has shown."""

    NEW = "new"
    PROBABLY_NEW = "probably new"  # It passed there, but in too few runs for a failure of its rate.
    NOT_NEW = "not new"
    INTERMITTENT_ON_BOTH = "intermittent on both"


class Picture(msgspec.Struct, frozen=True):
    """Where an output's wrong values lie."""

    rows: list[str]  # A character for each cell: `.` is right, `x` has some wrong values, `#` mostly such.
    down: str  # The axes along each side, with their lengths.
    across: str


class Result(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """One line of `results.jsonl`."""

    suite: str
    id: str
    outcome: Outcome
    reason: str = ""  # One line.
    detail: str = ""  # The whole diagnosis.
    duration_s: float | None = None
    source: str = ""  # The file and line that the test came from.
    triage: str = ""  # What reruns of a failure showed.
    culprits: list[str] | None = None  # The earlier tests after which it fails, if it passes alone.
    rerun: str = ""  # A shell command that runs it again.
    expected: Outcome | None = None  # What a rule or a mark expects or allows.
    rule: str = ""  # Its file and line.
    symptom: str = ""  # Of a kernel's failure. Those of one bug have the same.
    kernel_us: float | None = None
    picture: Picture | None = None
    variants: dict[str, str] | None = None  # What is wrong with each; empty if it is right.
    declaration: str = ""  # With this, a failing kernel passes. Empty for a wrong result.
    on_base: OnBase | None = None
    missing_parameters: list[str] | None = None  # Those that a search's problem needs, and that the kernel lacks.

    @property
    def wrong_variants(self) -> list[str]:
        return [name for name, fault in (self.variants or {}).items() if fault]

    def is_good(self, allowed: Collection[Outcome]) -> bool:
        return self.outcome in HARMLESS or self.outcome is self.expected or self.outcome in allowed


class Incident(msgspec.Struct, frozen=True, omit_defaults=True):
    """A failure that belongs to no test, such as a crash after the last one. It fails the run."""

    suite: str
    reason: str
    detail: str = ""


def idle_suites(results: Iterable[Result]) -> list[str]:
    """Return the suites in which nothing was checked."""
    seen = {(result.suite, result.outcome) for result in results}
    return sorted({suite for suite, _ in seen} - {suite for suite, outcome in seen if outcome not in UNCHECKED})


def exit_code(results: Collection[Result], incidents: Collection[Incident], allowed: Collection[Outcome]) -> ExitCode:
    if incidents or not all(result.is_good(allowed) for result in results):
        return ExitCode.FINDINGS
    return ExitCode.NOTHING_RUN if not results or idle_suites(results) else ExitCode.GOOD

"""What a run folder holds of a job, beside its tests."""

import collections
import enum
from collections.abc import Collection, Sequence

import msgspec

from kernelproof.results.outcome import Incident, Outcome, Result, idle_suites

STEP = "(step)"  # The id of the one line of a step that has no tests, or never came to list them.
_TESTS = "(tests)"
_NO_TESTS = "no step has tests, which is not a pass; name a command's XML under results, or add a step that has tests"


class Conclusion(enum.StrEnum):
    """GitHub's words, which the readers of a report know."""

    SUCCESS = "success"
    FAILURE = "failure"
    SKIPPED = "skipped"  # What it needs did not pass, or the job was cancelled before it.
    CANCELLED = "cancelled"  # While it ran.
    PENDING = "pending"  # In a folder that is not being written, the job was killed.


class SplitTests(msgspec.Struct, frozen=True):
    """The tests of a step that were dealt out among a job's shards."""

    count: int  # In all shards together, as is the digest.
    plan_digest: str  # Empty in a scrubbed job.
    programs_digest: str


class StepRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    conclusion: Conclusion
    reason: str = ""
    suites: list[str] = []  # Those of the journal that are this step's. A step that another shard runs has none.
    duration_s: float | None = None
    split: SplitTests | None = None


class JobRecord(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    steps: list[StepRecord]
    left_out: list[str] = []  # The steps that `--step` did not ask for, and those for other events.
    is_partial: bool = False  # `--step` chose its steps.
    has_keyword: bool = False  # `-k` chose among their tests.
    cancelled: bool = False
    scrubbed: bool = False
    commit: str = ""
    uncommitted: str = ""  # A digest of how the tracked files differed from the commit. Empty if they did not.
    bases: list[str] = []  # The commits that were built to compare with.
    digest: str = ""  # What its shards, and the parts of a resumed job, must agree on: its file, rules and flags.
    branch: str = ""
    run_url: str = ""
    warnings: list[str] = []


def failure_reason(results: Collection[Result], incidents: Sequence[Incident]) -> str:
    """Say in one line why a step with these results did not pass."""
    bad = collections.Counter(result.outcome for result in results if result.id != STEP and not result.is_good(()))
    reasons = [", ".join(f"{count:,} {outcome}" for outcome, count in sorted(bad.items()))]
    if incidents:
        reasons += [incident.reason for incident in incidents[:2]]
    else:
        reasons += [result.reason for result in results if result.id == STEP]
    reasons += [f"{suite} checked nothing" for suite in idle_suites(results)]
    return "; ".join(filter(None, reasons))


def missing_tests(steps: Sequence[StepRecord], results: Collection[Result]) -> tuple[StepRecord, Result] | None:
    """Return a failed step and its line for a job whose steps all succeeded and had no tests, which is not a pass."""
    if any(step.conclusion is not Conclusion.SUCCESS for step in steps) or any(line.id != STEP for line in results):
        return None
    return StepRecord(_TESTS, Conclusion.FAILURE, _NO_TESTS, [_TESTS]), Result(_TESTS, STEP, Outcome.NOT_RUN, _NO_TESTS)

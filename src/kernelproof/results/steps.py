"""What a run folder holds of a job, beside its tests."""

import enum

import msgspec

STEP = "(step)"  # The id of the one line of a step that has no tests, or never came to list them.


class Conclusion(enum.StrEnum):
    """GitHub's words, which the readers of a report know."""

    SUCCESS = "success"
    FAILURE = "failure"
    SKIPPED = "skipped"  # What it needs did not pass, or the job was cancelled before it.
    CANCELLED = "cancelled"  # While it ran.
    PENDING = "pending"  # In a folder that is not being written, the job was killed.


class StepRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    conclusion: Conclusion
    reason: str = ""
    suites: list[str] = []  # Those of the journal that are this step's.
    duration_s: float | None = None


class JobRecord(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    steps: list[StepRecord]
    left_out: list[str] = []  # The steps that `--step` did not ask for.
    cancelled: bool = False
    scrubbed: bool = False
    commit: str = ""
    branch: str = ""
    run_url: str = ""
    warnings: list[str] = []

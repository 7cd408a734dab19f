"""What goes into a step, and what comes out of it."""

import math
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from kernelproof.config.job import Job, Step
from kernelproof.errors import ExitCode
from kernelproof.results.journal import Loaded, Suite
from kernelproof.results.outcome import Incident, Outcome, Result, exit_code
from kernelproof.results.steps import STEP, SplitTests, failure_reason

ANSWER_FILE = "answer.json"
TestKey = tuple[str, str]  # A suite, and the id of one of its tests.


@dataclass(frozen=True, slots=True, kw_only=True)
class StepOptions:
    """Which of a step's tests are run, and how often. A command always runs all of its own."""

    keyword: str | None = None
    tests: frozenset[TestKey] | None = None
    shard: tuple[int, int] = (1, 1)
    run_folder: Path | None = None  # It outlives the step, so that a stopped one can be resumed from it.
    scripts: Path | None = None  # The folder for those that a search writes.
    is_trial: bool = False  # It only looks for failures that were seen elsewhere.
    runs: int = 1
    stop_at_failure: bool = False
    deadline: float = math.inf  # After this `time.monotonic()`, no further run starts.

    def selects(self, suite: str, test: str) -> bool:
        if self.keyword and self.keyword not in test:
            return False
        if self.tests is None or (suite, test) in self.tests:
            return True
        # A pytest file that cannot be collected stands for its tests.
        file, separator, _ = test.partition("::")
        if separator:
            return (suite, file) in self.tests
        return test.endswith(".py") and any(name.startswith(f"{test}::") for _, name in self.tests)


@dataclass(frozen=True, slots=True, kw_only=True)
class Task:
    """What a job tells the process that performs one of kernelproof's own steps."""

    job: Job
    step: Step
    options: StepOptions
    job_folder: Path
    venv: Path  # Where `sdk` makes one.
    outer_venv: str | None  # The one that was active before the job.
    is_nightly: bool

    def run_folder(self, scratch: Path, number: int) -> Path:
        return self.options.run_folder or scratch / f"run-{number}"


class Answer(msgspec.Struct):
    """What that process tells the job, beside its run folders."""

    error: str = ""
    found_no_tests: bool = False
    results: list[Result] = []  # A step that has no run folder, such as an audit, gives its lines here.
    warnings: list[str] = []
    rules: dict[str, bool] = {}  # For the place of each rule in force, whether it matched a test.


@dataclass(slots=True)
class StepResult:
    """How one run of a step ended."""

    results: list[Result] = field(default_factory=list)
    incidents: list[Incident] = field(default_factory=list)
    exports: dict[str, str] = field(default_factory=dict)
    cancelled: bool = False
    could_not_test: bool = False  # It did not start, or its command exited with 125, as for `git bisect run`.
    found_no_tests: bool = False
    warnings: list[str] = field(default_factory=list)
    rules: dict[str, bool] = field(default_factory=dict)  # As in `Answer`.
    versions: dict[str, str] = field(default_factory=dict)
    loaded: list[Loaded] = field(default_factory=list)
    suites: list[Suite] = field(default_factory=list)
    split: SplitTests | None = None  # It ran one shard's part of these.

    @classmethod
    def without_tests(cls, step: Step, outcome: Outcome, reason: str) -> "StepResult":
        return cls([Result(step.name, STEP, outcome, reason)])

    @property
    def reason(self) -> str:
        """Why it did not pass, in one line."""
        return failure_reason(self.results, self.incidents)

    @property
    def passed(self) -> bool:
        code = exit_code(self.results, self.incidents, ())
        # One shard's part may be empty, or all skipped. Whether the step checked anything is judged after the merge.
        is_good = code is ExitCode.GOOD or (code is ExitCode.NOTHING_RUN and self.split is not None)
        return is_good and not self.cancelled

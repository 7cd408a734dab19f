"""What a job tells the process of one of its own steps, and what that answers."""

from dataclasses import dataclass
from pathlib import Path

import msgspec

from kernelproof.config.job import Job, Step

ANSWER, RUN = "answer.json", "run"  # Beside the order.


@dataclass(frozen=True, slots=True)
class Order:
    job: Job
    step: Step
    root: Path  # The job file's folder.
    venv: Path
    is_nightly: bool
    outer_venv: str | None  # The one that was active before the job.


class Answer(msgspec.Struct):
    error: str = ""
    warnings: list[str] = []
    rules: dict[str, bool] = {}  # Those in force, by place, and whether they matched a test.

"""`kernelproof gate`: decide whether a job runs for an event."""

import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from kernelproof.config.event import Event, PullRequest, Trigger
from kernelproof.config.git import Unknown, merged_files, repository_root, tracked_files
from kernelproof.config.job import Job
from kernelproof.errors import InputError, SetupError
from kernelproof.jobs.paths import Paths, read_paths

Changes = Callable[[], list[bytes]]  # May raise Unknown.
_ALWAYS = {
    Trigger.NIGHTLY: "nightly runs are not gated",
    Trigger.MANUAL: "manual runs are not gated",
    Trigger.PUSH: "only pull requests are gated",
    Trigger.DESK: "only pull requests are gated; to try one here, set KERNELPROOF_EVENT=pull_request",
}


@dataclass(frozen=True, slots=True)
class Decision:
    run: bool
    reason: str  # One line.
    sparse_checkout: list[str]
    idle_paths: list[str]  # These match no file, so they may be mistyped.


def decide(job: Job, event: Event, changes: Changes | None = None) -> Decision:
    root = repository_root(job.path)
    paths, idle = read_paths(job, root), []
    if paths.patterns:
        with suppress(Unknown):
            idle = Paths(paths.patterns[: len(job.gate.paths)]).idle(tracked_files(root))
    run, reason = _judge(event, job.gate.label, paths, changes or partial(_merged, root, event.pull_request))
    return Decision(run, reason, paths.sparse_checkout(), idle)


def append_outputs(decision: Decision, file: Path) -> None:
    """Append a decision to a file, in the format of $GITHUB_OUTPUT."""
    end = uuid.uuid4().hex  # No value can hold it.
    lines = [f"run={str(decision.run).lower()}", f"sparse-checkout<<{end}", *decision.sparse_checkout, end, ""]
    try:
        with file.open("a", encoding="utf-8") as outputs:
            outputs.write("\n".join(lines))
    except OSError as error:
        raise SetupError(f"{file}: {error.strerror}; GITHUB_OUTPUT must name a file that can be written") from error


def _judge(event: Event, label: str | None, paths: Paths, changes: Changes) -> tuple[bool, str]:
    if event.trigger is not Trigger.PULL_REQUEST:
        return True, _ALWAYS[event.trigger]
    if event.pull_request is None:
        if event.name.startswith("pull_request"):  # A label may be all that keeps a stranger's code off the runner.
            raise InputError(f"the {event.name} event holds no pull request; set GITHUB_EVENT_PATH to its JSON file")
        run, reason = _judge_files(paths, changes)
        return (
            run,
            f"{reason} (this event has no draft state or labels to check)" if run else reason,
        )
    if refusal := _refusal(event.pull_request, label):
        return False, refusal
    return _judge_files(paths, changes)


def _refusal(request: PullRequest, label: str | None) -> str | None:
    wanted = label and label.casefold()  # As GitHub compares labels.
    if request.draft:
        return "the pull request is a draft"
    if wanted and wanted not in map(str.casefold, request.labels):
        return f"the pull request lacks the label {label!r}"
    if request.added_label is not None and request.added_label.casefold() != wanted:
        return f"the new label {request.added_label!r} is not the gate's label, so this commit is not run again"
    return None


def _judge_files(paths: Paths, changes: Changes) -> tuple[bool, str]:
    if not paths.patterns:
        return True, "the job has no gate.paths, so any change counts"
    try:
        files = changes()
    except Unknown as why:
        return True, f"the changed files are unknown: {why}"
    if (first := next(filter(paths.selects, files), None)) is not None:
        return True, f"the pull request changes {os.fsdecode(first)!r}"
    return False, f"no changed file is in gate.paths ({len(files):,} changed)"


def _merged(root: Path, request: PullRequest | None) -> list[bytes]:
    if request is None:
        raise Unknown("GITHUB_EVENT_PATH names no pull request event; give --changed")
    return merged_files(root, request.head)

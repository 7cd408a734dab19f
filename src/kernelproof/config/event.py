"""Why the job was started, from GitHub's variables and its event file."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

import msgspec

from kernelproof.config.text import read_text
from kernelproof.errors import InputError, unknown

OVERRIDE = "KERNELPROOF_EVENT"
# Ours, then those of GitHub Actions, GitLab, Buildkite and Jenkins.
_COMMIT_VARIABLES = ("KERNELPROOF_COMMIT", "GITHUB_SHA", "CI_COMMIT_SHA", "BUILDKITE_COMMIT", "GIT_COMMIT")


class Trigger(StrEnum):
    PULL_REQUEST = "pull_request"
    NIGHTLY = "nightly"
    MANUAL = "manual"
    PUSH = "push"  # Or any other event of a CI system.
    DESK = "desk"  # No CI.


@dataclass(frozen=True, slots=True, kw_only=True)
class PullRequest:
    draft: bool
    labels: tuple[str, ...]
    head: str  # The last commit of its branch.
    added_label: str | None = None  # Only a `labeled` event has one.


@dataclass(frozen=True, slots=True, kw_only=True)
class Event:
    """What started a job. A text is empty when it is unknown."""

    trigger: Trigger
    name: str = ""  # GitHub's own.
    commit: str = ""
    branch: str = ""
    run_url: str = ""
    pull_request: PullRequest | None = None  # None too in a merge queue, and where there is no event file.


class _Label(msgspec.Struct):
    name: str


class _Head(msgspec.Struct):
    sha: str = ""


class _PullRequest(msgspec.Struct):
    draft: bool = False
    labels: list[_Label] = []
    head: _Head = msgspec.field(default_factory=_Head)


class _Payload(msgspec.Struct):
    action: str | None = None
    label: _Label | None = None
    pull_request: _PullRequest | None = None


_OVERRIDES = (Trigger.PULL_REQUEST, Trigger.NIGHTLY, Trigger.MANUAL, Trigger.PUSH)


def read_event(environment: Mapping[str, str]) -> Event:
    name, file = environment.get("GITHUB_EVENT_NAME", ""), environment.get("GITHUB_EVENT_PATH")
    trigger = _trigger(name, environment)
    payload = _read_payload(Path(file)) if file and trigger is Trigger.PULL_REQUEST else _Payload()
    server, repository, run = (environment.get(f"GITHUB_{each}") for each in ("SERVER_URL", "REPOSITORY", "RUN_ID"))
    return Event(
        trigger=trigger,
        name=name,
        commit=stated_commit(environment),
        branch=environment.get("GITHUB_HEAD_REF") or environment.get("GITHUB_REF_NAME", ""),
        run_url=f"{server}/{repository}/actions/runs/{run}" if server and repository and run else "",
        pull_request=_pull_request(payload),
    )


def stated_commit(environment: Mapping[str, str]) -> str:
    """Return the commit that the CI system says it runs, or empty text."""
    commits = (environment.get(name, "") for name in _COMMIT_VARIABLES)
    return next((commit for commit in commits if commit not in ("", "HEAD")), "")


def _trigger(name: str, environment: Mapping[str, str]) -> Trigger:
    if override := environment.get(OVERRIDE):
        if override not in _OVERRIDES:
            raise unknown(f"value of {OVERRIDE}", override, _OVERRIDES)
        return Trigger(override)
    if name.startswith("pull_request") or name == "merge_group":
        return Trigger.PULL_REQUEST
    if name or environment.get("CI", "").lower() not in ("", "0", "false"):
        return {"schedule": Trigger.NIGHTLY, "workflow_dispatch": Trigger.MANUAL}.get(name, Trigger.PUSH)
    return Trigger.DESK


def _read_payload(path: Path) -> _Payload:
    try:
        return msgspec.json.decode(read_text(path), type=_Payload)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path}: {error}; GITHUB_EVENT_PATH must name the JSON file of a GitHub event") from None


def _pull_request(payload: _Payload) -> PullRequest | None:
    if (given := payload.pull_request) is None:
        return None
    return PullRequest(
        draft=given.draft,
        labels=tuple(label.name for label in given.labels),
        head=given.head.sha,
        added_label=payload.label.name if payload.label and payload.action == "labeled" else None,
    )

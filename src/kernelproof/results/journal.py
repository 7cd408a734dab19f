"""The run folder: `run.json`, and `results.jsonl` with one line for each planned test."""

import contextlib
import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from kernelproof.errors import InputError, SetupError
from kernelproof.results.outcome import Result

FORMAT_VERSION = 1
HEADER_FILE = "run.json"
RESULTS_FILE = "results.jsonl"


class Suite(msgspec.Struct, frozen=True):
    name: str
    tests: int
    plan_digest: str
    settings: dict[str, str | int] = {}


class RunHeader(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    started: str  # ISO 8601, in UTC.
    target: str
    versions: dict[str, str]
    seed: int
    plan_digest: str
    suites: list[Suite]


def digest(names: Iterable[str]) -> str:
    """The same for the same names in any order."""
    return hashlib.sha256(msgspec.json.encode(sorted(names))).hexdigest()


class Journal:
    """Each result is written as its test ends, so a run that dies keeps what it had."""

    def __init__(self, folder: Path, header: RunHeader) -> None:
        self._folder = folder
        if any((folder / name).exists() for name in (HEADER_FILE, RESULTS_FILE)):
            raise InputError(f"{folder} already holds a run; give another folder, or remove that one")
        with self._writing():
            folder.mkdir(parents=True, exist_ok=True)
            (folder / RESULTS_FILE).touch(exist_ok=False)
            (folder / HEADER_FILE).write_bytes(msgspec.json.format(msgspec.json.encode(header)) + b"\n")

    def append(self, result: Result) -> None:
        with self._writing(), (self._folder / RESULTS_FILE).open("ab") as file:
            file.write(msgspec.json.encode(result) + b"\n")

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SetupError(
                f"cannot write to {self._folder}: {error.strerror}; make room, or give another folder"
            ) from error

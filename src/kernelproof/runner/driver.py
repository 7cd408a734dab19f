"""What the supervisor needs from a kind of suite."""

import abc
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kernelproof.errors import SetupError
from kernelproof.plan.case import Case
from kernelproof.processes import Child, describe_exit
from kernelproof.results.outcome import Outcome, Picture

TICK_S = 0.005  # Events are read in bulk, since waking for each would cost more than an empty test does.


@dataclass(frozen=True, slots=True)
class Ready:
    """Start-up is over, or a wait for a turn is."""


@dataclass(frozen=True, slots=True)
class Waiting:
    """For a lock. No time limit runs until the next event."""


@dataclass(slots=True)
class Started:
    id: str


@dataclass(slots=True)
class Stopped:
    """The running test is over, though its verdict may come later."""


@dataclass(slots=True)
class Judged:
    id: str
    outcome: Outcome
    reason: str = ""
    detail: str = ""
    duration_s: float | None = None
    ran: bool = True  # False if it failed without being called: its file or its signature is amiss.
    clean: bool = False  # It failed, and is known to have left its process and device sound.
    symptom: str = ""
    kernel_us: float | None = None
    picture: Picture | None = None
    variants: dict[str, str] | None = None
    declaration: str = ""


@dataclass(frozen=True, slots=True)
class Undecided:
    """The test ended without passing, and its process died before it said whether that was a skip."""

    id: str
    detail: str


@dataclass(frozen=True, slots=True)
class Trouble:
    """A failure outside any test."""

    reason: str
    detail: str = ""


Event = Ready | Waiting | Started | Stopped | Judged | Undecided | Trouble


@dataclass(frozen=True, slots=True)
class Place:
    """What one process gets to run in."""

    environment: Mapping[str, str]
    folder: Path  # Its own, and empty.


@dataclass(frozen=True, slots=True)
class Listing:
    tests: list[str]
    settled: list[Judged] = field(default_factory=list)  # Those among them that need no run, such as disabled ones.
    sources: Mapping[str, str] = field(default_factory=dict)
    settings: dict[str, str | int] = field(default_factory=dict)  # For run.json. A resumed run must have the same.
    versions: dict[str, str] = field(default_factory=dict)
    remark: str = ""
    build: str = ""  # Tells this host's program from another, or from a rebuilt one.
    files: Sequence[Path] = ()  # The program, or the user's Python files. All shards must have the same contents.
    target: str = ""  # With its features, where the suite itself says which chip it runs on.
    targets: Mapping[str, str] = field(default_factory=dict)  # Where each test is for a chip of its own.
    cases: Sequence[Case] = ()  # Of a suite of kernel cases, whose files may say where they run.
    marks: Mapping[str, Sequence[Sequence[Any]]] = field(default_factory=dict)  # Each as in `plan.rules.marks.Mark`.


class Session(abc.ABC):
    """One process that runs one batch."""

    child: Child
    finished = False  # It said that it came to its regular end.
    excused_codes: tuple[int, ...] = (0,)  # What its tests so far explain.
    cause_of_death = ""  # What it has said that its death would mean, at this point of a test.

    @abc.abstractmethod
    def events(self, *, last: bool) -> list[Event]:
        """What has happened since the call before. With `last`, the process is gone."""

    def shorten(self, count: int) -> None:
        """Ask it to stop after so many tests of its batch. A driver that `can_shorten` must override this."""
        raise TypeError(f"a {type(self).__name__} cannot be shortened")

    @abc.abstractmethod
    def last_words(self, test: str | None) -> str:
        """The output of the test that was running when the process died, or of the process."""

    def blocked(self, remaining: Sequence[str]) -> Sequence[str]:
        """The tests whose shared set-up the process died in."""
        return ()

    def timed_itself_out(self, output: str) -> bool:
        return False

    def close(self) -> None:
        self.child.close()


class Driver(abc.ABC):
    name: str  # The suite's.
    python = sys.executable  # Its libraries' versions are those that this interpreter sees.
    is_foreign = False  # It runs the user's own programs, in the folder `cwd`.
    locks_gpu = True  # Its workers take the GPU's lock themselves. Otherwise it is held while one lives.
    can_shorten = True  # Its workers can be asked to leave the end of their batch to others.

    @abc.abstractmethod
    def list_tests(self, place: Place, limit_s: float) -> Listing: ...

    @abc.abstractmethod
    def start(self, batch: Sequence[str], place: Place) -> Session: ...

    @abc.abstractmethod
    def at_base(self, base: str) -> "Driver":
        """The same suite, in another build."""

    def varied(self, backend: str | None, options: Mapping[str, str | int | None]) -> "Driver":
        """The same suite, with a rule's settings. They mean something only to kernel cases."""
        return self

    def largest_batch(self, startup_s: float) -> int | None:
        return None

    def deal(self, tests: Sequence[str], count: int) -> list[list[str]]:
        """Into at most `count` batches."""
        return split(tests, count)


def split(tests: Sequence[str], count: int) -> list[list[str]]:
    """Neighbours stay together, since they share their set-up."""
    parts = (list(tests[len(tests) * part // count : len(tests) * (part + 1) // count]) for part in range(count))
    return [part for part in parts if part]


def finish_listing(child: Child, name: str, limit_s: float, answer: Path) -> bytes:
    """Wait for a process that writes its list of tests to `answer`."""
    try:
        code = wait_for(child, limit_s)
        if code is None or not answer.exists():
            raise no_listing(child, name, limit_s)
    finally:
        child.close()
    return answer.read_bytes()


def wait_for(child: Child, limit_s: float, has_answered: Callable[[], bool] = lambda: False) -> int | None:
    """Read a process's output until it ends, answers or runs out of time. The result is its exit code, or None."""
    deadline = time.monotonic() + limit_s
    while (code := child.poll()) is None and not has_answered() and time.monotonic() < deadline:
        child.read()
        time.sleep(TICK_S)
    return code


def no_listing(child: Child, name: str, limit_s: float) -> SetupError:
    """The error for a process that has ended, or run out of time, without an answer."""
    code = child.poll()
    child.read()
    ending = f"no answer in {limit_s:g} s; raise --startup-timeout" if code is None else describe_exit(code)
    printed = child.take_output().strip()
    before = "\n" if "\n" in printed else " "
    return SetupError(f"{name} did not list its tests ({ending}). It printed:{before}{printed}")

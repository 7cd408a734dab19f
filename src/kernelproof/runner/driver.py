"""What the supervisor needs from a kind of suite: a `Driver` lists it, and a `Session` follows one of its processes."""

import abc
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kernelproof.errors import SetupError
from kernelproof.plan.case import Case
from kernelproof.processes import Child, describe_exit
from kernelproof.results.outcome import Outcome, Picture, Result
from kernelproof.runner.rerun import RerunCommand

TICK_S = 0.005  # Events are read in bulk, since waking for each would cost more than an empty test does.


@dataclass(frozen=True, slots=True)
class Ready:
    """The process has started up, or has got the lock that it waited for."""


@dataclass(frozen=True, slots=True)
class Waiting:
    """The process waits for a lock. No time limit runs until its next event."""


@dataclass(frozen=True, slots=True)
class Advanced:
    """The running check has gone on to another variant of its kernel, so its time limit starts again."""


@dataclass(slots=True)
class Started:
    id: str


@dataclass(slots=True)
class Stopped:
    """The running test is over, though its verdict may come later."""


@dataclass(slots=True)
class Judged:
    """A test's verdict. The fields without a comment become those of its `Result`."""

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
    kernels: Sequence[str] = ()  # Digests of the names of those that a search's problem has launched.
    not_taken: Sequence[str] = ()  # The arguments that a search's problem needs, and that the user's kernel lacks.

    def as_result(self, suite: str, source: str = "") -> Result:
        return Result(
            suite,
            self.id,
            self.outcome,
            self.reason,
            self.detail,
            self.duration_s,
            source,
            symptom=self.symptom,
            declaration=self.declaration,
            variants=self.variants,
            missing_parameters=list(self.not_taken) or None,
            kernel_us=self.kernel_us,
            picture=self.picture,
        )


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


Event = Ready | Waiting | Advanced | Started | Stopped | Judged | Undecided | Trouble


class CannotStart(SetupError):
    """The tests of one batch cannot be started, though the suite's other tests can."""


@dataclass(frozen=True, slots=True)
class Launch:
    """What one process is started with."""

    environment: Mapping[str, str]
    folder: Path  # An empty folder of its own.


@dataclass(frozen=True, slots=True)
class Listing:
    """A suite's tests, and what else was learned by listing them."""

    tests: list[str]
    settled: list[Judged] = field(default_factory=list)  # The verdicts of those that need no run, as disabled ones.
    sources: Mapping[str, str] = field(default_factory=dict)  # The file and line of each test.
    settings: dict[str, str | int] = field(default_factory=dict)  # For run.json. A resumed run must have the same.
    versions: dict[str, str] = field(default_factory=dict)
    remark: str = ""  # For stderr.
    build: str = ""  # Tells this host's program from another, or from a rebuilt one.
    files: Sequence[Path] = ()  # The program, or the user's Python files. All shards must have the same contents.
    target: str = ""  # The chip with its features, if the suite itself says which one it runs on.
    targets: Mapping[str, str] = field(default_factory=dict)  # By test, if each is for a chip of its own.
    cases: Sequence[Case] = ()  # Kernel cases, whose files may say where they run.
    marks: Mapping[str, Sequence[Sequence[Any]]] = field(default_factory=dict)  # Each as in `plan.rules.marks.Mark`.


class Session(abc.ABC):
    """One process that runs one batch."""

    child: Child
    finished = False  # It said that it came to its regular end.
    excused_codes: tuple[int, ...] = (0,)  # The exit codes that its tests so far explain.
    limit_s: float | None = None  # The suite's own time limit for each of these tests.

    @abc.abstractmethod
    def events(self, *, last: bool) -> list[Event]:
        """Return what has happened since the previous call. With `last`, the process is gone."""

    def shorten(self, count: int) -> None:
        """Ask the process to stop after so many tests of its batch. A driver that `can_shorten` overrides this."""
        raise TypeError(f"a {type(self).__name__} cannot be shortened")

    @abc.abstractmethod
    def last_words(self, test: str | None) -> str:
        """Return the output of the test that was running when the process died, or else that of the process."""

    def last_call(self) -> str:
        """Say which variant of a kernel the running test has called last, if it has a name."""
        return ""

    def cause_of_death(self, code: int, output: str) -> str:
        """Say what is known of why the process ended in mid-test, beyond its exit code."""
        return ""

    def blocked(self, remaining: Sequence[str]) -> Sequence[str]:
        """Return the tests in whose shared set-up the process died."""
        return ()

    def timed_itself_out(self, output: str) -> bool:
        return False

    def close(self) -> None:
        self.child.close()


class Constraints:
    """Which of a suite's tests may share a process, and when each may start. This base class has no constraint.

    Tests that may share a process form a *unit*. A suite of CTest has many, and every other suite is one.
    """

    fixtures: Sequence[str] = ()  # Tests that were not asked for, and must run before or after those that were.

    def unit_of(self, test: str) -> str:
        return ""

    def may_start(self, unit: str, running: Collection[str], is_pending: Callable[[str], bool]) -> bool:
        """Whether a process of the unit may start, given the units of the running processes."""
        return True

    def refusal(self, unit: str) -> Trouble | None:
        """Return why the unit's tests cannot run at all, as after a failed fixture."""
        return None

    def record(self, verdict: Judged) -> Trouble | None:
        """Take note of a verdict, and return an error that it shows beyond its own test."""
        return None

    def clean_ups(self, started: Collection[str]) -> list[str]:
        """Return the units that clean up after those that have started."""
        return []


class Driver(abc.ABC):
    name: str  # The suite's name.
    python = sys.executable  # The versions of its libraries are those that this interpreter sees.
    is_foreign = False  # It runs the user's own programs, in the folder `cwd`.
    locks_gpu = True  # Its workers take the GPU's lock themselves. Otherwise it is held while one lives.
    can_shorten = True  # Its workers can be asked to leave the end of their batch to others.

    @abc.abstractmethod
    def list_tests(self, launch: Launch, limit_s: float) -> Listing:
        """List the suite. This comes before any other call."""

    @abc.abstractmethod
    def start(self, batch: Sequence[str], launch: Launch) -> Session:
        """Start a process for some tests of one unit."""

    @abc.abstractmethod
    def at_base(self, base: str) -> "Driver":
        """Return a driver for the same suite in another build."""

    def rerun_command(self, tests: Sequence[str]) -> RerunCommand | None:
        """Return the command that runs these tests in one process, if there is one."""
        return None

    def constraints(self, tests: Sequence[str], workers: int) -> Constraints:
        return Constraints()

    def varied(self, backend: str | None, options: Mapping[str, str | int | None]) -> "Driver":
        """Return a driver with a rule's settings, which mean something only to kernel cases."""
        return self

    def largest_batch(self, startup_s: float) -> int | None:
        """Return the number of tests beyond which a second process is cheaper than a larger batch."""
        return None

    def deal(self, tests: Sequence[str], count: int) -> list[list[str]]:
        """Divide the tests into at most `count` batches."""
        return split(tests, count)


def split(tests: Sequence[str], count: int) -> list[list[str]]:
    """Cut the tests into at most `count` batches. Neighbours stay together, since they share their set-up."""
    parts = (list(tests[len(tests) * part // count : len(tests) * (part + 1) // count]) for part in range(count))
    return [part for part in parts if part]


def finish_listing(child: Child, name: str, limit_s: float, answer: Path) -> bytes:
    """Wait for a process that writes its list of tests to `answer`, and return that."""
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
    """Return the error for a process that has ended, or run out of time, without an answer."""
    code = child.poll()
    child.read()
    ending = f"no answer in {limit_s:g} s; raise --startup-timeout" if code is None else describe_exit(code)
    printed = child.take_output().strip()
    before = "\n" if "\n" in printed else " "
    return SetupError(f"{name} did not list its tests ({ending}). It printed:{before}{printed}")

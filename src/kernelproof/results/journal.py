"""The run folder. docs/reference/results.md describes its files."""

import contextlib
import datetime
import fcntl
import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

from kernelproof.errors import ExitCode, InputError, SetupError
from kernelproof.results.outcome import Incident, Outcome, Result, exit_code
from kernelproof.results.steps import JobRecord

FORMAT_VERSION = 1
HEADER_FILE, PLAN_FILE, RESULTS_FILE, INCIDENTS_FILE = "run.json", "plan.json", "results.jsonl", "incidents.jsonl"
RUNNING_FILE = "running.json"  # The tests of the gtest or pytest processes that were not seen to end, by suite.
UNREACHED = "the run ended before it had a verdict"  # A resumed run takes these up again.
T = TypeVar("T")
Plan = dict[str, list[str]]  # The tests of each suite.


class Suite(msgspec.Struct, frozen=True):
    name: str
    tests: int  # In all shards together, as is the digest.
    plan_digest: str
    settings: dict[str, str | bool | int] = {}
    selection: str = ""  # A digest of what chose its tests, such as a filter. Empty if that is not known.
    min_tests: int | None = None  # As its step states it.
    is_search: bool = False  # Its tests were drawn, so another run has others, and more or fewer.

    @property
    def identity(self) -> tuple[object, ...]:
        """Return what the suite's shards, and the parts of a resumed run, must agree on."""
        # Each host may keep a library in a folder of its own. The run's versions say whether it is the same one.
        settings = {key: value for key, value in self.settings.items() if not key.endswith("_path")}
        return self.name, self.tests, self.plan_digest, settings

    @property
    def backend_settings(self) -> dict[str, str]:
        """Return the backend, device and target that its kernel cases ran on. Other suites have none."""
        return {key: str(self.settings[key]) for key in ("backend", "device", "target") if key in self.settings}


class Loaded(msgspec.Struct, frozen=True):
    """What a suite was seen to load, under `--loads`."""

    suite: str
    libraries: list[str]  # Those that have the name of one in the prefix.
    kernel_folders: list[str]


class Origin(msgspec.Struct, frozen=True, kw_only=True):
    """What code a run tested. A text is empty where it is not known."""

    commit: str = ""  # As a CI system states it.
    checkout: str = ""  # git's HEAD in the folder that it ran in.
    programs_digest: str = ""  # Of the contents of its programs and test files, and the versions of its libraries.


class _Version(msgspec.Struct):
    format_version: int


class RunHeader(msgspec.Struct, frozen=True, kw_only=True):
    """The contents of `run.json`."""

    format_version: int = FORMAT_VERSION
    started: str  # ISO 8601, in UTC.
    target: str | None  # Known only where kernel cases ran.
    versions: dict[str, str]
    seed: int
    plan_digest: str
    suites: list[Suite]
    shard: tuple[int, int] = (1, 1)
    allowed: list[Outcome] = []
    build_digest: str = ""  # Of what must not change before a resume, though shards may differ in it.
    origin: Origin | None = None
    finished: bool = True  # False until the end of its last process has been seen.
    loaded: list[Loaded] = []
    job: JobRecord | None = None

    @property
    def commit(self) -> str:
        """The commit that the CI system stated, or else git's. It is empty if neither is known."""
        if self.job and self.job.commit:
            return self.job.commit
        return (self.origin.commit or self.origin.checkout) if self.origin else ""


@dataclass(frozen=True, slots=True)
class Run:
    """The contents of a run folder."""

    header: RunHeader
    plan: Plan
    results: list[Result]
    incidents: list[Incident]

    def unreached(self) -> list[Result]:
        """Return a `not-run` result for each planned test that has none."""
        done = {(result.suite, result.id) for result in self.results}
        planned = ((suite, test) for suite, tests in self.plan.items() for test in tests)
        return [Result(*key, Outcome.NOT_RUN, UNREACHED) for key in planned if key not in done]

    def with_incidents(self, incidents: Iterable[Incident]) -> "Run":
        return Run(self.header, self.plan, self.results, [*self.incidents, *incidents])

    def unseen_end(self) -> list[Incident]:
        """Return an error if all tests look good, but the run was stopped before its processes had ended."""
        lines = [*self.results, *self.unreached()]
        if self.header.finished or exit_code(lines, self.incidents, self.header.allowed) is not ExitCode.GOOD:
            return []
        return [Incident(lines[-1].suite, "the run was stopped before its last process had ended; run it again")]


def digest(names: Iterable[str]) -> str:
    """Return a digest of the names that does not depend on their order."""
    return hashlib.sha256(msgspec.json.encode(sorted(names))).hexdigest()


def describing(header: RunHeader, plan: Plan, known: Iterable[Suite] = ()) -> RunHeader:
    """Return the header with this plan's suites. Those in `known` keep their settings, selection and `min_tests`."""
    by_name = {suite.name: suite for suite in known}
    suites = [
        msgspec.structs.replace(by_name.get(name, Suite(name, 0, "")), tests=len(tests), plan_digest=digest(tests))
        for name, tests in plan.items()
    ]
    return msgspec.structs.replace(
        header, suites=suites, plan_digest=digest(f"{suite.name} {suite.plan_digest}" for suite in suites)
    )


def with_whole_plan(run: Run) -> Run:
    """Return the run with a plan that names every suite and test that it speaks of, even after an edit by hand."""
    plan = {suite: dict.fromkeys(tests) for suite, tests in run.plan.items()}
    for result in run.results:
        plan.setdefault(result.suite, {})[result.id] = None
    of_steps = [suite for step in (run.header.job.steps if run.header.job else ()) for suite in step.suites]
    for suite in (*of_steps, *(loaded.suite for loaded in run.header.loaded)):
        plan.setdefault(suite, {})
    return Run(run.header, {suite: list(tests) for suite, tests in plan.items()}, run.results, run.incidents)


def holds_run(folder: Path) -> bool:
    return any((folder / name).exists() for name in (HEADER_FILE, RESULTS_FILE))


def started_now() -> str:
    """The start of a run that begins now. A history is ordered by it, and two runs may begin in the same second."""
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")


def refuse_if_occupied(folder: Path | None) -> None:
    if folder and holds_run(folder):
        raise InputError(f"{folder} already holds a run; give another folder, or remove that one")


def read_run(folder: Path) -> Run:
    place = folder / HEADER_FILE
    try:
        text = place.read_bytes()
        if (version := msgspec.json.decode(text, type=_Version).format_version) > FORMAT_VERSION:
            raise InputError(f"{place} has format {version}, and this kernelproof reads {FORMAT_VERSION}; upgrade it")
        header = msgspec.json.decode(text, type=RunHeader)
        place = folder / PLAN_FILE
        plan = msgspec.json.decode(place.read_bytes(), type=Plan)
        if (folder / RESULTS_FILE).exists() and not (folder / INCIDENTS_FILE).exists():
            raise InputError(f"{folder} has lost its {INCIDENTS_FILE}, which may have failed the run; copy all of it")
        return Run(
            header, plan, _read_lines(folder / RESULTS_FILE, Result), _read_lines(folder / INCIDENTS_FILE, Incident)
        )
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}; give a folder that `run --out` wrote") from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{place} is damaged ({error}); give a folder that `run --out` wrote") from error


def read_running(folder: Path) -> Plan:
    """Read which tests were in a gtest or pytest process when the run was stopped."""
    path = folder / RUNNING_FILE
    try:
        return msgspec.json.decode(path.read_bytes(), type=Plan) if path.exists() else {}
    except (OSError, msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is damaged ({error}); run again into another folder") from error


def _read_lines(path: Path, kind: type[T]) -> list[T]:
    """Read a file of JSON lines. A last line that was cut short, as by kill -9, is left out."""
    decoder, values = msgspec.json.Decoder(kind), []
    lines = path.read_bytes().split(b"\n") if path.exists() else []
    for number, line in enumerate(lines, 1):
        try:
            values += [decoder.decode(line)] if line.strip() else []
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            if number < len(lines):
                raise InputError(
                    f"{path}:{number} is damaged ({error}); remove the line, and resume the run"
                ) from error
    return values


class Journal:
    """Writes one run folder, which it has to itself. At every moment the folder can be resumed from."""

    def __init__(self, folder: Path, *, has_resume_flag: bool = False) -> None:
        self._folder = folder
        self._way_out = "make room and add --resume" if has_resume_flag else "make room"
        self._encoder = msgspec.json.Encoder()
        with self._writing():
            try:
                folder.mkdir(parents=True, exist_ok=True)
            except (FileExistsError, NotADirectoryError):
                raise SetupError(f"a file is in the way of the run folder {folder}; give another folder") from None
            self._lock = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise InputError(f"another run is writing to {folder}; wait for it, or give another folder") from None
        except OSError:  # Some network file systems cannot lock a folder.
            pass

    def close(self) -> None:
        os.close(self._lock)

    def write(self, run: Run) -> None:
        self._replace(PLAN_FILE, self._encoder.encode(run.plan))
        self.write_header(run.header)
        self._replace(INCIDENTS_FILE, self._encoder.encode_lines(run.incidents))
        self._replace(RESULTS_FILE, self._encoder.encode_lines(run.results))

    def write_header(self, header: RunHeader) -> None:
        self._replace(HEADER_FILE, msgspec.json.format(self._encoder.encode(header)) + b"\n")

    def write_running(self, suite: str, tests: Sequence[str]) -> None:
        """Record the tests whose tear-down is still to come. With none, the file goes."""
        if tests:
            self._replace(RUNNING_FILE, self._encoder.encode({suite: tests}))
            return
        with self._writing():
            (self._folder / RUNNING_FILE).unlink(missing_ok=True)

    def append(self, lines: Sequence[Result] | Sequence[Incident]) -> None:
        if lines:
            name = RESULTS_FILE if isinstance(lines[0], Result) else INCIDENTS_FILE
            with self._writing(), (self._folder / name).open("ab") as file:
                file.write(self._encoder.encode_lines(lines))

    def _replace(self, name: str, content: bytes) -> None:
        with self._writing():
            (draft := self._folder / f".{name}.new").write_bytes(content)
            draft.replace(self._folder / name)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SetupError(
                f"cannot write to {self._folder}: {error.strerror}; {self._way_out}, or give another folder"
            ) from error

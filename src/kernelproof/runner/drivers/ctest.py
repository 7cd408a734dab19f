"""The tests of a CMake build folder. CTest lists and selects the entries, and the supervisor runs them.

An entry that is a gtest program becomes one test for each of its cases. The entries of `gtest_discover_tests`, which
hold one case each, keep their names and share processes.
"""

import collections
import dataclasses
import functools
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kernelproof.errors import InputError, SetupError
from kernelproof.processes import Child
from kernelproof.results.ctest_output import ctest_words
from kernelproof.results.gtest_events import DISABLED
from kernelproof.results.outcome import HARMLESS, Outcome
from kernelproof.runner.driver import (
    CannotStart,
    Constraints,
    Driver,
    Judged,
    Launch,
    Listing,
    Session,
    Trouble,
)
from kernelproof.runner.drivers import gtest
from kernelproof.runner.drivers.ctest_entries import (
    Entry,
    check_arguments,
    has_gtest_inside,
    prerequisites,
    read_entries,
)
from kernelproof.runner.drivers.ctest_session import FAIL, PASS, SKIP, CasesSession, CommandSession, compile_cmake_regex
from kernelproof.runner.rerun import RerunCommand

_GTEST_SKIP = r"\[  SKIPPED \]"  # The SKIP_REGULAR_EXPRESSION that CMake's GoogleTest module sets.
_ONLY_FOR_OUTPUT = re.compile(r"--gtest_(output|color|brief)\b")
_CHANGES_THE_RUN = re.compile(r"GTEST_(TOTAL_SHARDS|SHARD_\w+|REPEAT|SHUFFLE|FAIL_FAST|FLAGFILE|ALSO_RUN_\w+)=")
# Entries of one case each share processes if they agree in these. Others, such as DEF_SOURCE_LINE, differ for each.
_HOW_IT_RUNS = (
    *("ENVIRONMENT", "ENVIRONMENT_MODIFICATION", "REQUIRED_FILES", "TIMEOUT", FAIL),
    *("FIXTURES_REQUIRED", "DEPENDS", "RESOURCE_LOCK", "RUN_SERIAL", "PROCESSORS"),
)
_FILTER_FLAG = "--gtest_filter="
_ASK_AGAIN_S = 60.0


@dataclass(slots=True)
class _Unit:
    """Tests that may share a process: an entry, its cases, or alike entries of one case each."""

    entry: Entry  # The first, if there are several.
    program: gtest.GtestDriver | None = None  # Without one, the entry is one test.
    cases: dict[str, str] = field(default_factory=dict)  # GoogleTest's name for each test's id.
    is_shared: bool = False  # Each of its tests is an entry.
    after: list[str] = field(default_factory=list)  # The units that must have ended before it starts.


@dataclass
class CtestDriver(Driver):
    name: str
    folder: Path
    arguments: tuple[str, ...] = ()
    _units: dict[str, _Unit] = field(default_factory=dict, init=False)  # By the id of their first entry.
    _unit_of: dict[str, str] = field(default_factory=dict, init=False)  # By test.
    _entry_of: dict[str, Entry] = field(default_factory=dict, init=False)  # By test.
    locks_gpu = False
    is_foreign = True
    can_shorten = False

    def __post_init__(self) -> None:
        check_arguments(self.arguments)

    def list_tests(self, launch: Launch, limit_s: float) -> Listing:
        entries = _with_unique_ids(read_entries(self.folder, self.arguments, launch, limit_s))
        before = prerequisites(entries)
        awaited = {name for entry in entries.values() if not entry.is_fixture for name in entry.values("DEPENDS")}
        lister = _CaseLister(launch, limit_s)
        self._units, self._unit_of, self._entry_of = {}, {}, {}
        settled: list[Judged] = []
        shared: dict[object, tuple[str, set[str]]] = {}  # The unit of alike entries, and the cases in it.
        units_of_entries = {}
        for key, entry in entries.items():
            for pattern in (*entry.values(PASS), *entry.values(FAIL), *entry.values(SKIP)):
                compile_cmake_regex(pattern, entry.name)
            if entry.properties.get("DISABLED"):
                settled.append(Judged(key, Outcome.SKIPPED, "disabled"))
                self._entry_of[key] = entry
                continue
            unit, verdicts = lister.unit_for(key, entry)
            settled += verdicts
            unit_key = key
            if unit.is_shared and entry.name not in awaited:
                likeness = (unit.program, repr([entry.properties.get(name) for name in _HOW_IT_RUNS]))
                unit_key, names = shared.setdefault(likeness, (key, set()))
                if unit.cases[key] in names:  # A second entry for one case.
                    unit_key = key
                names.add(unit.cases[key])
            self._units.setdefault(unit_key, unit).cases.update(unit.cases)
            units_of_entries[key] = unit_key
            for test in unit.cases or [key]:
                self._unit_of[test], self._entry_of[test] = unit_key, entry
        for key, unit in self._units.items():
            others = (units_of_entries[other] for other in before[key] if other in units_of_entries)
            unit.after = [other for other in dict.fromkeys(others) if other != key]
        return self._listing(settled, lister.remarks)

    def _listing(self, settled: list[Judged], remarks: list[str]) -> Listing:
        commands = {unit.entry.command[0] for unit in self._units.values() if unit.entry.command}
        # A program from outside the build, such as a shell, may differ from host to host.
        root = self.folder.resolve()
        files = sorted(path for path in map(Path, commands) if path.resolve().is_relative_to(root) and path.is_file())
        return Listing(
            list(self._entry_of),
            settled,
            sources={test: entry.source for test, entry in self._entry_of.items()},
            settings={"kind": "ctest", "arguments": " ".join(self.arguments)},
            remark="\n".join(remarks),
            build=" ".join(map(gtest.build_stamp, files)),
            files=files,
        )

    def start(self, batch: Sequence[str], launch: Launch) -> Session:
        unit = self._units[self._unit_of[batch[0]]]
        entry = unit.entry
        for file in entry.values("REQUIRED_FILES"):
            if not (entry.cwd / file).exists():
                raise CannotStart(f"{file}, which is among its REQUIRED_FILES, is missing")
        if not entry.cwd.is_dir():
            raise CannotStart(f"its WORKING_DIRECTORY, {entry.cwd}, is missing")
        its_launch = Launch(entry.environment(launch.environment), launch.folder)
        try:
            if unit.program:
                ids = {unit.cases[test]: test for test in batch}
                return CasesSession(entry, unit.program.start_as(ids, ids, its_launch))
            command = entry.command or self._command_by_now(entry, launch)
            return CommandSession(batch[0], entry, Child(command, its_launch.environment, entry.cwd))
        except SetupError as error:
            raise CannotStart(str(error)) from error

    def _command_by_now(self, entry: Entry, launch: Launch) -> Sequence[str]:
        """Ask CTest again for an entry whose program it did not find, since a fixture may have built it."""
        for found in read_entries(self.folder, self._words_for(entry), launch, _ASK_AGAIN_S):
            if found.name == entry.name and found.command:
                return found.command
        raise SetupError("CTest does not find its program; build it, or give the configuration with -C")

    def at_base(self, base: str) -> Driver:
        if not Path(base).is_dir():
            raise InputError(f"--base {base}: for CTest, give the base's build folder")
        return dataclasses.replace(self, folder=Path(base))

    def rerun_command(self, tests: Sequence[str]) -> RerunCommand:
        entry = self._entry_of[tests[-1]]
        unit = self._units.get(self._unit_of.get(tests[-1], ""))
        if not (unit and unit.program) or (unit.is_shared and len(tests) == 1):
            return RerunCommand(
                ["ctest", "--test-dir", str(self.folder), *self._words_for(entry), "--output-on-failure"]
            )
        if "FIXTURES_REQUIRED" in entry.properties and len(tests) == 1:
            words = ["kernelproof", "run", "--ctest", str(self.folder), "-k", tests[0]]
            if configuration := self._configuration():
                words.append(f"--ctest-args={' '.join(configuration)}")
            return RerunCommand(words)
        command = unit.program.rerun_command([unit.cases[test] for test in tests])
        return dataclasses.replace(command, variables=_set_by(entry))

    def _words_for(self, entry: Entry) -> list[str]:
        return [*self._configuration(), *ctest_words(entry.name)]

    def _configuration(self) -> list[str]:
        """Return the `-C` of the arguments, without which CTest finds nothing in a build of several configurations."""
        for number, word in enumerate(self.arguments):
            flag, _, value = word.partition("=")
            if flag in ("-C", "--build-config"):
                return ["-C", value or self.arguments[number + 1]]
        return []

    def constraints(self, tests: Sequence[str], workers: int) -> Constraints:
        return _CtestConstraints(self._units, self._unit_of, tests, workers)

    def largest_batch(self, startup_s: float) -> int:
        return gtest.longest_filter(startup_s)


def _with_unique_ids(entries: Sequence[Entry]) -> dict[str, Entry]:
    """Key the entries by name. Two folders may use one name, and the second is then `name #2`."""
    counts: collections.Counter[str] = collections.Counter()
    found = {}
    for entry in entries:
        counts[entry.name] += 1
        found[entry.name if counts[entry.name] == 1 else f"{entry.name} #{counts[entry.name]}"] = entry
    return found


def _set_by(entry: Entry) -> dict[str, str]:
    return {name: value for name, value in entry.environment(os.environ).items() if os.environ.get(name) != value}


class _CaseLister:
    """Finds the cases of gtest entries. Each program is asked once, however many entries it has."""

    def __init__(self, launch: Launch, limit_s: float) -> None:
        self.remarks: list[str] = []
        self._launch, self._limit_s = launch, limit_s
        self._is_gtest = functools.cache(has_gtest_inside)
        self._cases: dict[object, dict[str, None] | None] = {}

    def unit_for(self, key: str, entry: Entry) -> tuple[_Unit, list[Judged]]:
        """Return the entry's tests, and the verdicts of those that need no run."""
        if not self._can_be_split(entry):
            return _Unit(entry), []
        path, *arguments = entry.command
        gtest_filter = entry.environment({}).get("GTEST_FILTER", "*")
        for argument in arguments:
            if argument.startswith(_FILTER_FLAG):
                gtest_filter = argument.removeprefix(_FILTER_FLAG)
        kept = [word for word in arguments if not word.startswith(_FILTER_FLAG) and not _ONLY_FOR_OUTPUT.match(word)]
        program = gtest.GtestDriver(path, path, tuple(kept), cwd=entry.cwd)
        if (names := self._list(program, entry)) is None:
            return _Unit(entry), []
        if gtest_filter in names:
            cases = {key: gtest_filter}
        else:
            cases = {f"{key}::{name}": name for name in gtest.filtered(list(names), gtest_filter)}
        if not cases:
            return _Unit(entry), [Judged(key, Outcome.NOT_RUN, f"its gtest filter, {gtest_filter}, selects no test")]
        disabled = [test for test, name in cases.items() if DISABLED.search(name) and gtest.RUN_DISABLED not in kept]
        unit = _Unit(entry, program, cases, is_shared=key in cases)
        return unit, [Judged(test, Outcome.SKIPPED, "disabled") for test in disabled]

    def _can_be_split(self, entry: Entry) -> bool:
        """Whether the entry is a gtest program whose verdict is that of its cases."""
        is_judged_whole = (
            entry.is_fixture
            or entry.properties.get("WILL_FAIL")
            or PASS in entry.properties
            or set(entry.values(SKIP)) - {_GTEST_SKIP}
        )
        flags = [word for word in entry.command if gtest.RESERVED_FLAG.match(word) and not _ONLY_FOR_OUTPUT.match(word)]
        settings = [*entry.values("ENVIRONMENT"), *entry.values("ENVIRONMENT_MODIFICATION")]
        if is_judged_whole or flags or any(map(_CHANGES_THE_RUN.match, settings)):
            return False
        return bool(entry.command) and self._is_gtest(entry.command[0])

    def _list(self, program: gtest.GtestDriver, entry: Entry) -> Mapping[str, None] | None:
        key = (program, *entry.values("ENVIRONMENT"), *entry.values("ENVIRONMENT_MODIFICATION"))
        if key not in self._cases:
            launch = Launch(entry.environment(self._launch.environment), self._launch.folder)
            try:
                listing = program.list_tests(launch, min(self._limit_s, entry.limit_s or self._limit_s))
                self._cases[key] = dict.fromkeys(listing.tests)
            except SetupError:
                self._cases[key] = None
                self.remarks.append(f"{entry.name} did not list its gtest cases, so it runs as one test")
        return self._cases[key]


class _CtestConstraints(Constraints):
    """CTest's fixtures, dependencies and locks, for one selection of tests."""

    def __init__(
        self, units: Mapping[str, _Unit], unit_of: Mapping[str, str], tests: Sequence[str], workers: int
    ) -> None:
        self._units, self._unit_of, self._workers = units, unit_of, workers
        self._failed_fixtures: dict[str, Judged] = {}  # The verdict of the set-up, by the fixture's name.
        self._total_s: dict[str, float] = collections.defaultdict(float)
        asked = {unit_of[test] for test in tests}
        self.fixtures = [unit for unit in self._with_fixtures(asked) if unit not in asked]

    def _with_fixtures(self, asked: set[str]) -> list[str]:
        """Add the set-ups and clean-ups that these units need, and those that they need in turn."""
        fixtures = {key: unit.entry for key, unit in self._units.items() if unit.entry.is_fixture}
        needed, newly_needed = set(asked), set(asked)
        while newly_needed:
            names = {name for key in newly_needed for name in self._units[key].entry.values("FIXTURES_REQUIRED")}
            newly_needed = {
                key
                for key, entry in fixtures.items()
                if key not in needed
                and not names.isdisjoint([*entry.values("FIXTURES_SETUP"), *entry.values("FIXTURES_CLEANUP")])
            }
            needed |= newly_needed
        return [key for key in fixtures if key in needed]

    def unit_of(self, test: str) -> str:
        return self._unit_of[test]

    def may_start(self, unit: str, running: Collection[str], is_pending: Callable[[str], bool]) -> bool:
        if any(map(is_pending, self._units[unit].after)):
            return False
        if not running:
            return True
        if unit in running and not self._units[unit].program:  # Two reruns of one entry would share its files.
            return False
        entry, others = self._units[unit].entry, [self._units[other].entry for other in running]
        locks = {lock for other in others for lock in other.values("RESOURCE_LOCK")}
        slots = sum(map(self._slots_of, (entry, *others)))
        return slots <= self._workers and locks.isdisjoint(entry.values("RESOURCE_LOCK"))

    def _slots_of(self, entry: Entry) -> int:
        return self._workers if entry.properties.get("RUN_SERIAL") else int(entry.properties.get("PROCESSORS", 1))

    def refusal(self, unit: str) -> Trouble | None:
        for name in self._units[unit].entry.values("FIXTURES_REQUIRED"):
            if set_up := self._failed_fixtures.get(name):
                return Trouble(f"{set_up.id}, the set-up of its fixture {name}, failed: {set_up.reason}", set_up.detail)
        return None

    def record(self, verdict: Judged) -> Trouble | None:
        key = self._unit_of[verdict.id]
        unit = self._units[key]
        if verdict.outcome not in HARMLESS:
            self._failed_fixtures |= dict.fromkeys(unit.entry.values("FIXTURES_SETUP"), verdict)
            if verdict.id in self.fixtures and "FIXTURES_CLEANUP" in unit.entry.properties:
                return Trouble(f"the clean-up {verdict.id} failed: {verdict.reason}", verdict.detail)
        limit_s = unit.entry.limit_s
        if unit.program and not unit.is_shared and limit_s and verdict.outcome is Outcome.PASSED:
            self._total_s[key] += verdict.duration_s or 0
            if self._total_s[key] > limit_s:
                return Trouble(f"the cases of {key} together take longer than its TIMEOUT of {limit_s:g} s")
        return None

    def clean_ups(self, started: Collection[str]) -> list[str]:
        entries = [self._units[key].entry for key in started]
        in_use = {
            name for entry in entries for name in (*entry.values("FIXTURES_SETUP"), *entry.values("FIXTURES_REQUIRED"))
        }
        return [key for key, unit in self._units.items() if in_use.intersection(unit.entry.values("FIXTURES_CLEANUP"))]

"""Unmodified GoogleTest programs: list their tests, and select a batch of them."""

import dataclasses
import fnmatch
import glob
import math
import os
import re
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from kernelproof.errors import InputError, SetupError
from kernelproof.processes import Child
from kernelproof.results.gtest_events import DISABLED
from kernelproof.results.outcome import Outcome
from kernelproof.results.phrases import gtest_filter_flag
from kernelproof.runner.driver import Driver, Judged, Launch, Listing, Session, finish_listing
from kernelproof.runner.drivers.gtest_session import GtestSession, JsonReport
from kernelproof.runner.rerun import RerunCommand

# Inherited, each of these would drop, repeat or reorder part of a batch, or hide its verdicts.
_CLEARED = re.compile(
    r"GTEST_(TOTAL_SHARDS|SHARD_\w+|FILTER|REPEAT|SHUFFLE|FAIL_FAST|OUTPUT|BRIEF|COLOR|LISTENER|FLAGFILE|STREAM_RESULT_TO"
    r"|ALSO_RUN_DISABLED_TESTS)|TESTBRIDGE_\w+|XML_OUTPUT_FILE|TEST_PREMATURE_EXIT_FILE|TEST_(TOTAL_SHARDS|SHARD_\w+)"
)
RESERVED_FLAG = re.compile(
    r"--?gtest_(repeat|shuffle|fail_fast|output|list_tests|flagfile|stream_result_to|brief|color"
    r"|shard_index|total_shards)\b"
)
RUN_DISABLED = "--gtest_also_run_disabled_tests"
_FILTER_COST_S = 5e-9  # Each test copies the whole filter, so a batch of n costs about n² times this.


@dataclass(frozen=True)
class GtestDriver(Driver):
    name: str
    program: str
    arguments: tuple[str, ...] = ()
    filter: str | None = None
    cwd: Path | None = None
    variables: tuple[tuple[str, str], ...] = ()  # On top of the run's own.
    locks_gpu = False
    is_foreign = True
    can_shorten = False

    def __post_init__(self) -> None:
        check_arguments(self.arguments)

    def list_tests(self, launch: Launch, limit_s: float) -> Listing:
        answer = launch.folder / "list.json"  # Banners on stdout can look like suites; the JSON has none.
        flags = ["--gtest_list_tests", f"--gtest_output=json:{answer}"]
        if self.filter:
            flags.append(f"--gtest_filter={self.filter}")
        text = finish_listing(self._spawn(launch, flags), self.program, limit_s, answer)
        answer.unlink()  # The next program that is listed in this folder may write none.
        try:
            suites = msgspec.json.decode(text, type=JsonReport).testsuites
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise SetupError(f"{self.program} wrote a list of tests that is not valid JSON: {error}") from error
        tests = list(dict.fromkeys(f"{suite.name}.{test.name}" for suite in suites for test in suite.testsuite))
        disabled = [] if RUN_DISABLED in self.arguments else filter(DISABLED.search, tests)
        file = Path(self.program if Path(self.program).exists() else shutil.which(self.program) or "").resolve()
        return Listing(
            tests,
            [Judged(test, Outcome.SKIPPED, "disabled") for test in disabled],
            settings={"kind": "gtest", "arguments": " ".join(self.arguments)},
            remark=self._idle_patterns(tests),
            build=build_stamp(file),
            files=[file],
        )

    def start(self, batch: Sequence[str], launch: Launch) -> Session:
        return self.start_as(batch, {}, launch)

    def start_as(self, names: Iterable[str], ids: Mapping[str, str], launch: Launch) -> GtestSession:
        """Start the tests of these names, and report those in `ids` under another name."""

        def spawn(port: int, report: Path) -> Child:
            # One argument may hold only 128 KiB. A comment or a CR in this file would make the run a silent no-op.
            flags = launch.folder / "flags"
            flags.write_bytes(f"{gtest_filter_flag(names)}\n".encode())
            ours = [f"flagfile={flags}", f"stream_result_to=127.0.0.1:{port}", f"output=json:{report}", "color=no"]
            return self._spawn(launch, [f"--gtest_{flag}" for flag in ours])

        return GtestSession(spawn, launch.folder / "report.json", ids)

    def at_base(self, base: str) -> Driver:
        return dataclasses.replace(self, program=base)

    def rerun_command(self, tests: Sequence[str]) -> RerunCommand:
        program = self._executable()
        if not self.cwd and "/" in self.program:  # As the user wrote it, which also holds in another checkout.
            program = self.program
        return RerunCommand([program, *self.arguments, gtest_filter_flag(tests)], self.cwd, dict(self.variables))

    def largest_batch(self, startup_s: float) -> int:
        return longest_filter(startup_s)

    def _idle_patterns(self, tests: Sequence[str]) -> str:
        patterns, names = (self.filter or "").partition("-")[0].split(":"), set(tests)
        idle = [pattern for pattern in patterns if pattern and pattern not in names]
        idle = [pattern for pattern in idle if not any(map(_matcher([pattern]), tests))]
        return f"{self.name}: these patterns of the filter select no test: {':'.join(idle[:10])}" if idle else ""

    def _executable(self) -> str:
        return str(Path(self.program).absolute()) if Path(self.program).exists() else self.program

    def _spawn(self, launch: Launch, flags: list[str]) -> Child:
        given = {**launch.environment, **dict(self.variables)}
        environment = {name: value for name, value in given.items() if not _CLEARED.fullmatch(name)}
        environment["TEST_TMPDIR"] = environment.get("TMPDIR", str(launch.folder))
        return Child([self._executable(), *self.arguments, *flags], environment, self.cwd)


def check_arguments(arguments: Sequence[str]) -> None:
    """Refuse the flags that would take the choice of tests, or their report, away from the driver."""
    for argument in filter(RESERVED_FLAG.match, arguments):
        way_out = "leave it out"
        if "gtest_repeat" in argument:
            way_out += ", and use kernelproof's own --repeat"
        elif "shard" in argument.partition("=")[0]:
            way_out += ", and use kernelproof's own --shard"
        raise InputError(f"{argument} would change what runs or how it is reported; {way_out}")


def is_pattern(program: str) -> bool:
    return bool(re.search(r"[*?[]", program)) and not Path(program).exists()


def find_programs(patterns: Iterable[str]) -> list[str]:
    """Replace each pattern with the executable files that it matches. Other names stay as they are."""
    programs = []
    for pattern in patterns:
        if not is_pattern(pattern):
            programs.append(pattern)
            continue
        matches = sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207  Path.glob takes no absolute pattern.
        found = [path for path in matches if Path(path).is_file() and os.access(path, os.X_OK)]
        if not found:
            raise SetupError(f"no program matches {pattern}; build them, or correct the pattern")
        programs += found
    return list(dict.fromkeys(programs))


def filtered(names: Sequence[str], gtest_filter: str) -> list[str]:
    """Return the names that GoogleTest selects with this filter."""
    positive, has_negative, negative = gtest_filter.partition("-")
    is_selected = _matcher((positive or ("*" if has_negative else "")).split(":"))
    is_excluded = _matcher(negative.split(":"))
    return [name for name in names if is_selected(name) and not is_excluded(name)]


def longest_filter(startup_s: float) -> int:
    """Return the number of names beyond which a filter costs more than another start-up."""
    return max(500, int(math.sqrt(startup_s / _FILTER_COST_S)))


def build_stamp(program: Path) -> str:
    """Return a text that changes when the program is rebuilt."""
    return f"{program} {program.stat().st_size} {program.stat().st_mtime_ns}"


def _matcher(patterns: Sequence[str]) -> Callable[[str], object]:
    return re.compile("|".join(fnmatch.translate(pattern.replace("[", "[[]")) for pattern in patterns)).match

"""Unmodified GoogleTest programs: list their tests, and select a batch of them."""

import dataclasses
import fnmatch
import math
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from kernelproof.errors import InputError, SetupError
from kernelproof.processes import Child
from kernelproof.results.outcome import Outcome
from kernelproof.runner.driver import Driver, Judged, Listing, Place, Session, finish_listing
from kernelproof.runner.drivers.gtest_session import GtestSession, Report

# Inherited, each of these would drop, repeat or reorder part of a batch, or hide its verdicts.
_CLEARED = re.compile(
    r"GTEST_(TOTAL_SHARDS|SHARD_\w+|FILTER|REPEAT|SHUFFLE|FAIL_FAST|OUTPUT|BRIEF|COLOR|LISTENER|FLAGFILE|STREAM_RESULT_TO"
    r"|ALSO_RUN_DISABLED_TESTS)|TESTBRIDGE_\w+|XML_OUTPUT_FILE|TEST_PREMATURE_EXIT_FILE|TEST_(TOTAL_SHARDS|SHARD_\w+)"
)
_OURS = re.compile(
    r"--?gtest_(repeat|shuffle|fail_fast|output|list_tests|flagfile|stream_result_to|brief|color"
    r"|shard_index|total_shards)\b"
)
_DISABLED = re.compile(r"(^|[./])DISABLED_")
_UNSELECTABLE = str.maketrans("-:*\r\n", "?????")  # A filter cannot escape these.
# Each test copies the whole filter, so a batch of n costs about n² times this.
_FILTER_COST_S = 5e-9


def _matcher(pattern: str) -> Callable[[str], object]:
    return re.compile(fnmatch.translate(pattern.replace("[", "[[]"))).match


def check_arguments(arguments: Sequence[str]) -> None:
    for argument in filter(_OURS.match, arguments):
        way_out = "leave it out"
        if "gtest_repeat" in argument:
            way_out += ", and give run --repeat"
        elif "shard" in argument.partition("=")[0]:
            way_out += ", and give run --shard"
        raise InputError(f"{argument} would change what runs or how it is reported; {way_out}")


@dataclass(frozen=True)
class GtestDriver(Driver):
    name: str
    program: str
    arguments: tuple[str, ...] = ()
    filter: str | None = None
    cwd: Path | None = None
    locks_gpu = False
    is_foreign = True
    can_shorten = False

    def __post_init__(self) -> None:
        check_arguments(self.arguments)

    def list_tests(self, place: Place, limit_s: float) -> Listing:
        answer = place.folder / "list.json"  # Banners on stdout can look like suites; the JSON has none.
        flags = ["--gtest_list_tests", f"--gtest_output=json:{answer}"]
        child = self._spawn(place, [*flags, f"--gtest_filter={self.filter}"] if self.filter else flags)
        try:
            report = msgspec.json.decode(finish_listing(child, self.program, limit_s, answer), type=Report)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise SetupError(f"{self.program} wrote a list of tests that is not valid JSON: {error}") from error
        tests = list(
            dict.fromkeys(f"{suite.name}.{test.name}" for suite in report.testsuites for test in suite.testsuite)
        )
        disabled = [] if "--gtest_also_run_disabled_tests" in self.arguments else filter(_DISABLED.search, tests)
        settled = [Judged(test, Outcome.SKIPPED, "disabled") for test in disabled]
        file = Path(self.program if Path(self.program).exists() else shutil.which(self.program) or "").resolve()
        build = f"{file} {file.stat().st_size} {file.stat().st_mtime_ns}"
        settings: dict[str, str | int] = {"kind": "gtest", "arguments": " ".join(self.arguments)}
        return Listing(tests, settled, settings=settings, remark=self._idle_patterns(tests), build=build, files=[file])

    def start(self, batch: Sequence[str], place: Place) -> Session:
        def spawn(port: int, report: Path) -> Child:
            # One argument may hold only 128 KiB. A comment or a CR in this file would make the run a silent no-op.
            flags = place.folder / "flags"
            flags.write_bytes(f"--gtest_filter={':'.join(test.translate(_UNSELECTABLE) for test in batch)}\n".encode())
            ours = [f"flagfile={flags}", f"stream_result_to=127.0.0.1:{port}", f"output=json:{report}", "color=no"]
            return self._spawn(place, [f"--gtest_{flag}" for flag in ours])

        return GtestSession(spawn, place.folder / "report.json")

    def at_base(self, base: str) -> Driver:
        return dataclasses.replace(self, program=base)

    def largest_batch(self, startup_s: float) -> int:
        return max(500, int(math.sqrt(startup_s / _FILTER_COST_S)))

    def _idle_patterns(self, tests: Sequence[str]) -> str:
        patterns, names = (self.filter or "").partition("-")[0].split(":"), set(tests)
        idle = [each for each in patterns if each and each not in names and not any(map(_matcher(each), tests))]
        return f"{self.name}: these patterns of the filter select no test: {':'.join(idle[:10])}" if idle else ""

    def _spawn(self, place: Place, flags: list[str]) -> Child:
        environment = {key: value for key, value in place.environment.items() if not _CLEARED.fullmatch(key)}
        program = Path(self.program)
        command = [str(program.absolute()) if program.exists() else self.program, *self.arguments, *flags]
        return Child(command, environment | {"TEST_TMPDIR": environment["TMPDIR"]}, self.cwd)

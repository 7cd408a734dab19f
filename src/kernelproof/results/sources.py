"""Make one run of run folders, plain logs and XML files."""

import collections
import datetime
import glob
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from kernelproof.config.text import read_log
from kernelproof.errors import InputError
from kernelproof.results import phrases
from kernelproof.results.bench_logs import read_bench_log
from kernelproof.results.gtest_logs import outside_programs, read_gtest_log, shards_in
from kernelproof.results.history import start_time
from kernelproof.results.journal import HEADER_FILE, Run, RunHeader, Suite, describing, digest, read_run
from kernelproof.results.merge import merge
from kernelproof.results.outcome import Incident, Outcome, Result
from kernelproof.results.pytest_logs import read_pytest_run
from kernelproof.results.pytest_runs import PytestRun, split_runs
from kernelproof.results.steps import STEP, JobRecord
from kernelproof.results.xml_reports import read_xml
from kernelproof.scrub.escapes import ESCAPE

_TIME = r"\ufeff?(?:\d{4}-\d\d-\d\dT[\d:.]+Z|<redacted>)(?: |$)"
_PREFIX = re.compile(rf"^(?:[^\t\n]*\t[^\t\n]*\t)?{_TIME}", re.MULTILINE)  # `gh run view --log` adds job and step.
_XML = re.compile(r"\s*<!|(?:.*\n)??\s*<(?:\?xml|testsuite)")  # After a title too, so that the error names it.
_SPEC = re.compile(r"(?:([^=/]+)=)?(.*?)(?:#(-?\d{1,6}))?", re.DOTALL)
_BAD_ENDS = [  # Each has a fixed start, which Python finds quickly.
    re.compile(pattern, re.MULTILINE)
    for pattern in (
        r": FAIL code -?\d+",  # tox.
        r"\[error\]Process completed with exit code -?\d+",  # GitHub.
        r" [1-9]\d* tests? failed out of \d+",  # CTest, and its LastTest.log.
        r"\nTest Failed\.$",
        r"\.\*\*\*(?:Failed|Timeout|Exception|Not Run)\b",
        r"\ng?make(?:\[\d+\])?: \*\*\* .{0,200}",
        r"\nninja: build stopped",
        r"\nSUMMARY: (?:Address|Leak|Thread|Memory)Sanitizer",
        r"\n\S+: error while loading shared libraries",
    )
]
_CRASH = re.compile(
    r"(?:^|(?<=\d ))(?:Segmentation fault|Aborted|Bus error|Killed)\b|^Fatal Python error", re.MULTILINE
)
_Part = tuple[str, list[Result], list[Incident]]  # A suite's name, and what one file holds of it.


@dataclass(frozen=True, slots=True)
class _Source:
    label: str | None
    pattern: str
    number: int | None  # Of the pytest run, from 1, or from the end if negative.
    paths: list[Path]


def read_sources(specs: Sequence[str], origin: JobRecord | None = None, *, warnings: list[str] | None = None) -> Run:
    """Read the inputs of `report` as one run, and add to `warnings`.

    `origin` says where plain files come from. A run folder records that itself.
    """
    sources = list(map(_resolve, specs))
    folders = {
        str(path): _of_folder(path) for source in sources if not source.label for path in source.paths if path.is_dir()
    }
    runs = [merge(folders)] if len(folders) > 1 and _are_shards(folders) else list(map(_whole, folders.values()))
    if plain := [
        source for source in sources if not source.paths or not all(map(Path.is_dir, source.paths)) or source.label
    ]:
        runs.append(_of_files(plain, origin, [] if warnings is None else warnings))
    return runs[0] if len(runs) == 1 else _joined(runs)


def _of_folder(path: Path) -> Run:
    if not _exists(str(path / HEADER_FILE)):
        raise InputError(
            f"{path} has no {HEADER_FILE}, so it is not a run folder; give its logs as '{path}/*.log', "
            "or a folder of run folders as --history"
        )
    return read_run(path)


def _whole(run: Run) -> Run:
    """Add an error to a run that is a lone shard or was stopped, so that it cannot read as passed."""
    index, count = run.header.shard
    alone = Incident(next(iter(run.plan), ""), f"this is only shard {index} of {count}; give all shards' folders")
    return run.with_incidents([alone] if count > 1 and alone not in run.incidents else run.unseen_end())


def _are_shards(folders: dict[str, Run]) -> bool:
    return any(run.header.shard[1] > 1 for run in folders.values())


def _resolve(spec: str) -> _Source:
    if spec and _exists(spec):
        return _Source(None, spec, None, [Path(spec)])
    parts = _SPEC.fullmatch(spec)
    assert parts
    label, pattern, number = parts[1], parts[2], int(parts[3]) if parts[3] else None
    if number == 0 or not pattern:
        raise InputError(
            f"{spec!r} is not a valid input; write PATH or LABEL=PATH, with #1 after it for the first pytest run"
        )
    matches = glob.glob(str(Path(pattern).expanduser()), recursive=True)  # noqa: PTH207
    paths = [Path(pattern)] if _exists(pattern) else sorted(map(Path, matches))
    if not paths and not label:
        raise InputError(
            f"{pattern}: no such file or folder; to report it as a suite that did not run, write LABEL={pattern}"
        )
    return _Source(label, pattern, number, paths)


def _exists(name: str) -> bool:
    try:
        return Path(name).exists()
    except OSError as error:
        raise InputError(f"{name[:200]}: {error.strerror}; give a readable file or folder") from error


def _of_files(sources: list[_Source], origin: JobRecord | None, warnings: list[str]) -> Run:
    files = _PlainFiles()
    for source in sources:
        if source.label and not source.paths:
            files.empty.append(Incident(source.label, f"no file matches {source.pattern}"))
        for path in source.paths:
            if not path.is_dir():
                files.read(path, source)
            elif source.label:
                raise InputError(f"{path} is a folder; give a run folder with no label, or files as {path}/*.log")
    warnings += filter(None, (_repeats(suite, held) for suite, held in files.by_suite.items() if len(held) > 1))
    return files.as_run(origin)


class _PlainFiles:
    """The logs and XML files of one run, as far as they have been read."""

    def __init__(self) -> None:
        self.by_suite: dict[str, list[tuple[Path, list[Result]]]] = collections.defaultdict(list)
        self.empty: list[Incident] = []  # For each file or pattern that gave no test.
        self._incidents: list[Incident] = []
        self._shards: dict[str, set[tuple[int, int]]] = collections.defaultdict(set)
        self._labels: dict[str, str] = {}  # By suite. One label may give several.
        self._written_s: dict[tuple[str | None, Path, int | None], float] = {}

    def read(self, path: Path, source: _Source) -> None:
        if (key := (source.label, path.resolve(), source.number)) in self._written_s:
            return
        text, self._written_s[key] = read_log(path), path.stat().st_mtime
        if _XML.match(text):
            parts = _of_xml(path, text, source)
        else:
            text = _plain(text)
            parts = _of_log(text, source)
        if parts:
            self._shards[parts[0][0]] |= shards_in(text)
        for suite, results, incidents in parts or [(source.label or path.name, [], [])]:
            self._labels[suite] = source.label or ""
            self.by_suite[suite].append((path, results))
            self._incidents += [replace(incident, reason=f"{path.name}: {incident.reason}") for incident in incidents]
            if not results and not incidents:
                what = "no tests" if source.number is None or parts else f"no pytest run number {source.number}"
                if "Test project " in text:
                    what += "; for CTest, give the XML of --output-junit"
                self.empty.append(Incident(suite, f"{path} holds {what}", phrases.last_words(text)))

    def as_run(self, origin: JobRecord | None) -> Run:
        by_suite = {
            suite: phrases.numbered(result for _, results in files for result in results)
            for suite, files in self.by_suite.items()
        }
        incidents = [*self._incidents, *self._missing_shards()]
        for empty in self.empty:
            if by_suite.get(empty.suite):
                incidents.append(empty)
            else:
                by_suite[empty.suite] = [Result(empty.suite, STEP, Outcome.NOT_RUN, empty.reason, empty.detail)]
        # It starts with its oldest file, so that the same files, read again, are not a later run.
        started = datetime.datetime.fromtimestamp(min([*self._written_s.values(), time.time()]), datetime.UTC)
        header = RunHeader(
            started=started.isoformat(), target=None, versions={}, seed=0, plan_digest="", suites=[], job=origin
        )
        plan = {suite: [result.id for result in results] for suite, results in by_suite.items()}
        known = [Suite(suite, 0, "", selection=digest([label])) for suite, label in self._labels.items()]
        lines = [result for results in by_suite.values() for result in results]
        return Run(describing(header, plan, known), plan, lines, incidents)

    def _missing_shards(self) -> Iterator[Incident]:
        for suite, seen in self._shards.items():
            for count in sorted({count for _, count in seen}):
                if missing := [str(index) for index in range(1, count + 1) if (index, count) not in seen]:
                    yield Incident(suite, f"there is no log of shard {', '.join(missing[:20])} of {count}")


def _repeats(suite: str, files: list[tuple[Path, list[Result]]]) -> str:
    """Warn if two files of a suite share a test, which shards never do.

    The usual cause is an unquoted glob, of which a shell gives `--previous` only the first file.
    """
    first: dict[str, Path] = {}
    for path, found in files:
        for result in found:
            if first.setdefault(result.id, path) != path and not result.id.startswith(phrases.UNNAMED):
                return (
                    f"{first[result.id]} and {path} repeat tests of the suite {suite}, which count again as NAME #2; "
                    "give each file its own LABEL=, or quote the glob, as in --previous 'old/*.log'"
                )
    return ""


def _plain(log: str) -> str:
    log = ESCAPE.sub("", log).replace("\xa0", " ")  # A log that was copied from a web page has these.
    return _PREFIX.sub("", log) if "Z " in log or "<redacted> " in log else log


def _of_xml(path: Path, text: str, source: _Source) -> list[_Part]:
    if source.number is not None:
        raise InputError(f"{path} is XML, and #{source.number} picks a pytest run of a log; leave it out")
    start = text[:2000]
    kind = "gtest" if 'name="AllTests"' in start else "pytest" if 'name="pytest' in start else "junit"
    return [(source.label or kind, *read_xml(path, source.label or kind))]


def _of_log(log: str, source: _Source) -> list[_Part]:
    """Read a log. Without a label a suite is named for its kind, so that logs of any name can be compared."""
    runs, rest = split_runs(log)
    if source.number is not None:
        if abs(source.number) > len(runs):
            return []
        number = source.number if source.number > 0 else len(runs) + source.number + 1
        return [_of_pytest_run(runs[number - 1], source.label or _numbered_suite("pytest", number))]
    parts: list[_Part] = []
    if gtest := read_gtest_log(rest, suite := source.label or "gtest"):
        parts.append((suite, list(map(phrases.with_gtest_command, gtest[0])), gtest[1]))
    for number, run in enumerate(runs, 2 if parts and source.label else 1):
        parts.append(_of_pytest_run(run, _numbered_suite(source.label or "pytest", number)))
    if parts:
        parts += _bench_beside_tests(rest, f"{source.label}-bench" if source.label else "bench")
    elif bench := read_bench_log(log, suite := source.label or "bench"):
        parts.append((suite, *bench))
    is_good = all(not incidents and all(result.is_good(()) for result in results) for _, results, incidents in parts)
    if parts and is_good and (sign := _sign_of_a_bad_end(log)):
        suite, _, incidents = parts[-1]
        incidents.append(Incident(suite, f"no test failed, but the log says: {sign}", phrases.last_words(log)))
    return parts


def _bench_beside_tests(rest: str, suite: str) -> list[_Part]:
    """Read the rows that a CI log has between its test programs. `rest` is the log without its pytest runs.

    A row that a test printed is left to that test's verdict, and a benchmark that was only timed is no suite.
    """
    results, incidents = read_bench_log(outside_programs(rest), suite) or ([], [])
    if incidents or any(result.outcome is not Outcome.SKIPPED for result in results):
        return [(suite, results, incidents)]
    return []


def _numbered_suite(name: str, number: int) -> str:
    return name if number == 1 else f"{name}-{number}"


def _of_pytest_run(run: PytestRun, suite: str) -> _Part:
    results, incidents = read_pytest_run(run, suite)
    return suite, list(map(phrases.with_pytest_command, results)), incidents


def _sign_of_a_bad_end(log: str) -> str:
    """Return the words with which another program reports a failure in the log, or a crash in its last lines."""
    last_lines = "\n".join(phrases.last_words(log).split("\n")[-5:])
    found = next(filter(None, (pattern.search(log) for pattern in _BAD_ENDS)), None) or _CRASH.search(last_lines)
    return found[0].lstrip(":.").strip() if found else ""


def _joined(runs: list[Run]) -> Run:
    for suite, count in collections.Counter(suite for run in runs for suite in run.plan).items():
        if count > 1:
            raise InputError(
                f"two inputs hold the suite {suite!r}; give one as --previous, or give one of the files another LABEL="
            )
    plan = {suite: tests for run in runs for suite, tests in run.plan.items()}
    jobs = [run.header.job for run in runs if run.header.job]
    job = None
    if jobs:
        steps = [step for job in jobs for step in job.steps]
        warnings = [warning for job in jobs for warning in job.warnings]
        job = replace(jobs[0], steps=steps, warnings=warnings, cancelled=any(job.cancelled for job in jobs))
    # What one run allowed must not excuse another's tests.
    results = [
        replace(result, expected=result.outcome) if result.outcome in run.header.allowed else result
        for run in runs
        for result in run.results
    ]
    started = min(start_time(run.header.started, HEADER_FILE) for run in runs).isoformat()
    header = replace(runs[0].header, started=started, allowed=[], job=job)
    known = [suite for run in runs for suite in run.header.suites]
    return Run(describing(header, plan, known), plan, results, [incident for run in runs for incident in run.incidents])

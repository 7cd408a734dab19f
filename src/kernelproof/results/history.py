"""Earlier runs, of which only the verdicts are kept."""

import dataclasses
import datetime
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from kernelproof.errors import InputError
from kernelproof.results.journal import HEADER_FILE, Run, holds_run, read_run, with_whole_plan
from kernelproof.results.outcome import Outcome, Result
from kernelproof.results.phrases import UNNAMED
from kernelproof.results.scrubbed import scrubbed
from kernelproof.results.steps import STEP
from kernelproof.scrub.fields import Secrets

WINDOW = datetime.timedelta(days=7)


@dataclass(frozen=True, slots=True)
class Past:
    """The verdicts of an earlier run."""

    started: datetime.datetime
    commit: str
    run_url: str
    outcomes: dict[str, dict[str, Outcome]]  # By suite and test.
    failed: set[tuple[str, str]]  # Those that ran and were not good.
    step_of: dict[str, str]  # By suite.
    has_verdicts: bool
    older_commits: dict[tuple[str, str], str] = dataclasses.field(default_factory=dict)  # For verdicts of older runs.

    def commit_of_pass(self, suite: str, test: str) -> str | None:
        """Return the commit at which a test passed here, which may be unknown and empty. None if it did not pass."""
        if self.outcomes.get(suite, {}).get(test) is not Outcome.PASSED:
            return None
        return self.older_commits.get((suite, test), self.commit)


class _Start(msgspec.Struct):
    started: str


def start_time(text: str, place: object) -> datetime.datetime:
    try:
        time = datetime.datetime.fromisoformat(text)
        return time.astimezone(datetime.UTC) if time.tzinfo else time.replace(tzinfo=datetime.UTC)
    except (ValueError, OverflowError) as error:
        raise InputError(f"{place}: started is {text[:40]!r}; expected a time such as 2026-01-31T02:00:00Z") from error


def remembered(run: Run, place: object, secrets: Secrets | None) -> Past:
    """Reduce a run to its verdicts. `place` names it in an error."""
    if secrets:  # Scrubbing is slow, and no old output is shown.
        bare = [Result(result.suite, result.id, result.outcome, expected=result.expected) for result in run.results]
        run = scrubbed(with_whole_plan(Run(replace(run.header, loaded=[]), run.plan, bare, [])), secrets)
    outcomes = {suite: dict.fromkeys(tests, Outcome.NOT_RUN) for suite, tests in run.plan.items()}
    failed, has_verdicts = set(), False
    for result in run.results:
        if result.id != STEP and result.outcome is not Outcome.NOT_RUN:
            outcomes.setdefault(result.suite, {})[result.id], has_verdicts = result.outcome, True
            if result.outcome is not Outcome.PASSED and not result.is_good(run.header.allowed):
                failed.add((result.suite, result.id))
    for tests in outcomes.values():
        for test in [test for test in tests if test == STEP or test.startswith(UNNAMED)]:
            del tests[test]
    job = run.header.job
    step_of = {suite: step.name for step in job.steps for suite in step.suites} if job else {}
    commit, run_url = run.header.commit, job.run_url if job else ""
    return Past(start_time(run.header.started, place), commit, run_url, outcomes, failed, step_of, has_verdicts)


def run_folders(folder: Path, *, until: str | None = None) -> list[Path]:
    """Return the runs of a history, with the oldest first. With `until`, only those that started no later."""
    starts, _ = _starts(folder)
    return [child for started, child in starts if until is None or started <= start_time(until, HEADER_FILE)]


def _starts(folder: Path) -> tuple[list[tuple[datetime.datetime, Path]], list[str]]:
    """Return each run's start and folder, with the oldest first, and warnings.

    Of two runs that started in one second, the one that was written first is the older.
    """
    starts, warnings = [], []
    try:
        children = sorted(folder.iterdir())
    except OSError as error:
        return [], [f"no history: {folder}: {error.strerror}"]
    if holds_run(folder):
        warnings.append(f"{folder} is one run, not a history; give the folder above it, or use --previous")
    for child in children:
        try:
            if child.is_dir():
                header = child / HEADER_FILE
                text = msgspec.json.decode(header.read_bytes(), type=_Start).started
                starts.append((start_time(text, HEADER_FILE), header.stat().st_mtime_ns, child))
        except (OSError, ValueError, msgspec.DecodeError) as error:
            why = f"{HEADER_FILE}: {error.strerror}" if isinstance(error, OSError) else error
            warnings.append(f"left out of the history: {child} is damaged ({why})")
    return [(started, child) for started, _, child in sorted(starts)], warnings


def read_history(
    folder: Path, before: datetime.datetime, *, most: int, secrets: Secrets | None
) -> tuple[Past | None, list[Past], list[str]]:
    """Return the run to compare with, the `most` latest runs with the oldest first, and warnings."""
    starts, warnings = _starts(folder)
    baseline: Past | None = None
    latest: list[Past] = []
    gaps: set[str] = set()  # Its suites with tests that did not run.
    for started, child in reversed([start for start in starts if start[0] < before]):
        may_be_baseline = (baseline is None or bool(gaps)) and before - started <= WINDOW
        if len(latest) >= most and not may_be_baseline:
            break
        try:
            past = remembered(read_run(child), child, secrets)
        except InputError as error:
            warnings.append(f"left out of the history: {str(error).rpartition('; ')[0]}")
            continue
        latest.append(past)
        if may_be_baseline and past.has_verdicts:
            baseline = _completed(baseline, past, gaps) if baseline else past
            gaps = {
                suite for suite, tests in baseline.outcomes.items() if not tests or Outcome.NOT_RUN in tests.values()
            }
    return baseline, latest[:most][::-1], warnings


def _completed(past: Past, older: Past, gaps: set[str]) -> Past:
    """Give each test that did not run in `past`, as after a broken build, its verdict from an older run."""
    outcomes, failed, commits = dict(past.outcomes), set(past.failed), dict(past.older_commits)
    for suite, tests in older.outcomes.items():
        if suite in gaps or (suite not in outcomes and older.step_of.get(suite) in gaps):
            known = outcomes.get(suite) or dict.fromkeys(tests, Outcome.NOT_RUN)
            found = {
                test: tests[test] for test, outcome in known.items() if outcome is Outcome.NOT_RUN and test in tests
            }
            outcomes[suite] = known | found
            failed |= {(suite, test) for test in found} & older.failed
            commits |= {(suite, test): older.commit for test in found}
    return dataclasses.replace(
        past, outcomes=outcomes, failed=failed, older_commits=commits, step_of=older.step_of | past.step_of
    )

"""What changed since an earlier run."""

import enum
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from kernelproof.results.history import Past
from kernelproof.results.outcome import ALLOWABLE, Outcome, Result
from kernelproof.results.phrases import UNNAMED
from kernelproof.results.steps import JobRecord
from kernelproof.scrub.words import MARK

_DID_NOT_RUN = frozenset({Outcome.SKIPPED, Outcome.NOT_RUN})
_REDACTED = MARK.decode()


class Change(enum.StrEnum):
    NEW = "new"
    EXISTING = "existing"
    FIXED = "fixed"
    SKIPPED = "skipped"  # It ran, and now is skipped, excused, or in a step that did not run.
    REMOVED = "removed"
    UNKNOWN = "unknown"  # It failed, and a quiet log or a scrubbed name does not tell whether it now passes.


@dataclass(frozen=True, slots=True)
class Entry:
    """A test that needs a reader's attention."""

    suite: str
    id: str
    result: Result | None  # None if this run has no such test.
    change: Change | None  # None with nothing to compare with.
    last_passed: str = ""  # The commit at which a failed test last passed, if that is known.

    @property
    def reason(self) -> str:
        return self.result.reason if self.result else ""

    @property
    def triage(self) -> str:
        return self.result.triage if self.result else ""


def absent(tests: Iterable[Result], past: Past) -> Iterator[tuple[str, str, Outcome]]:
    """Yield the suite, the id and the old outcome of each test that only the earlier run has."""
    present = {(test.suite, test.id) for test in tests}
    for suite, outcomes in past.outcomes.items():
        yield from ((suite, test, outcome) for test, outcome in outcomes.items() if (suite, test) not in present)


def change_of(test: Result, past: Past, allowed: Collection[Outcome]) -> Change | None:
    """Return how a test has changed since the earlier run, if it has."""
    failed = (test.suite, test.id) in past.failed
    if test.outcome is Outcome.PASSED:
        if not failed or test.id.startswith(UNNAMED):
            return None
        # Tests that differ only in a secret get one name, also when each is alone in its run.
        return Change.UNKNOWN if _REDACTED in test.id or _REDACTED in test.suite else Change.FIXED
    if test.id.startswith(UNNAMED):
        return None
    before = past.outcomes.get(test.suite, {}).get(test.id)
    if not test.is_good(allowed):
        return Change.EXISTING if failed or before is test.outcome is Outcome.NOT_RUN else Change.NEW
    if failed or (before is Outcome.PASSED and test.outcome is not Outcome.FLAKY):
        return Change.SKIPPED
    return Change.SKIPPED if test.outcome is Outcome.SKIPPED and before in (Outcome.XFAILED, Outcome.FLAKY) else None


def last_passed(test: Result, newest_first: Sequence[Past]) -> str:
    """Return the commit of the latest run in which a test passed. It is empty if there is none, or it is unknown."""
    commits = (past.commit_of_pass(test.suite, test.id) for past in newest_first)
    return next((commit for commit in commits if commit is not None), "")


def with_range(test: Result, passed_at: str, job: JobRecord) -> Result:
    """Add to a failure's triage the commits since it last passed."""
    if passed_at != job.commit:
        text = f"the commits since it last passed: {passed_at[:12]}..{job.commit[:12]}"
    elif job.uncommitted:
        text = "it last passed at this same commit, so look in the uncommitted changes"
    else:
        text = "it last passed at this same commit"
    return replace(test, triage=f"{test.triage}; {text}" if test.triage else text)


def departed(
    gone: Iterable[tuple[str, str, Outcome]], past: Past, *, blocked: Collection[str], quiet: Collection[str]
) -> Iterator[Entry]:
    """Yield an entry for each absent test that ran before.

    `blocked` are the suites whose step did not come to its tests, and `quiet` those with unnamed tests.
    """
    for suite, test, before in gone:
        failed = (suite, test) in past.failed
        if not failed and (before in _DID_NOT_RUN or before in ALLOWABLE):
            continue
        if suite in blocked:
            yield Entry(suite, test, Result(suite, test, Outcome.NOT_RUN, "its step did not run it"), Change.SKIPPED)
        elif suite not in quiet:
            yield Entry(suite, test, None, Change.REMOVED)
        elif failed:
            yield Entry(suite, test, None, Change.UNKNOWN)

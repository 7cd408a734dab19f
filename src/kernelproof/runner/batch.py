"""One process's batch: turn its events, and the way that it ends, into at most one verdict for each test.

A failure can leave a process or its device unusable, as a sticky CUDA error does. So what fails or skips after
another failure is only *in doubt*, and the supervisor runs it again elsewhere.
"""

import math
import signal
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from kernelproof.processes import describe_exit
from kernelproof.results.outcome import Outcome
from kernelproof.runner.driver import (
    Advanced,
    Event,
    Judged,
    Ready,
    Session,
    Started,
    Stopped,
    Trouble,
    Undecided,
    Waiting,
)

_FAILURES = frozenset({Outcome.FAILED, Outcome.CRASHED, Outcome.TIMEOUT, Outcome.NOT_RUN, Outcome.FLAKY})
TAINTING = _FAILURES | {Outcome.XFAILED, Outcome.OOM}  # After these, the process or the device may be unusable.
_DOUBTED = _FAILURES | {Outcome.OOM}
_DEATH_S = 10.0  # How long a killed process gets to go.


@dataclass(frozen=True, slots=True)
class Limits:
    test_s: float
    startup_s: float = 600
    harmless_codes: Collection[int] = ()
    # A rule may excuse its failures. The run could then be green, so the process must reach its tear-down.
    runs_to_end: bool = False
    is_overridden: bool = False  # A rule has set `test_s`, which then comes before the suite's own limit.


@dataclass(frozen=True, slots=True)
class Patience:
    """How much a process may spend on tests in doubt before it is stopped."""

    seconds: float
    failures: float = math.inf


@dataclass(frozen=True, slots=True)
class Sink:
    """Where a batch reports."""

    judged: Callable[[Judged, Sequence[str]], None]  # With the tests that its process has started, in their order.
    doubted: Callable[[Judged, str], None]  # With the test whose failure it followed.
    undecided: Callable[[Undecided], None]
    trouble: Callable[[Trouble], None]


@dataclass
class Batch:
    session: Session
    tests: list[str]
    limits: Limits
    patience: Patience | None  # With None, every verdict is believed.
    sink: Sink
    began: float
    startup_s: float | None = None
    running: str | None = None
    running_since: float = 0.0
    is_ending: bool = False  # It has given its later files away.
    is_stopped: bool = False  # We killed it, and nothing but the verdicts that it still gives counts.
    unjudged: dict[str, None] = field(init=False)  # In their order, with those in doubt.
    started: list[str] = field(default_factory=list)  # Also the tests that a look-alike name has dragged in.
    judged: list[Judged] = field(default_factory=list)
    doubted: list[Judged] = field(default_factory=list)
    doubted_troubles: list[Trouble] = field(default_factory=list)  # They followed a test in doubt.
    position: dict[str, int] = field(default_factory=dict)  # Where each of the batch's own tests is in `started`.
    _given_away: set[str] = field(default_factory=set)
    _taint: Judged | None = None  # The first failure.
    _doubted_s: float = 0.0
    _doubted_failures: int = 0
    _deadline: float = math.inf
    _paused_s: float | None = None  # What was left of the limit when a wait began.
    _is_expired: bool = False

    def __post_init__(self) -> None:
        self.unjudged = dict.fromkeys(self.tests)
        self._deadline = self.began + self.limits.startup_s

    @property
    def has_failed(self) -> bool:
        return self._taint is not None

    def poll(self, now: float) -> bool:
        """Handle the process's events. The result is False once it is gone and accounted for."""
        code = self.session.child.poll()
        gone = code is not None or ((self.is_stopped or self._is_expired) and now > self._deadline)
        for event in self.session.events(last=gone):
            self._handle(event, now)
        if gone and not self.is_stopped:
            self._account_for_end(-signal.SIGKILL if code is None else code, now)
        elif not gone and now > self._deadline:
            self._is_expired = True
            self._kill(now)
        return not gone

    def unstarted(self) -> int:
        return 0 if self.is_stopped or self._is_expired else len(self.tests) - len(self.position)

    def give_away(self, keep: int) -> list[str]:
        """Give away all the tests that have not started, but for the first `keep` of them."""
        spare = [test for test in self.tests if test not in self.position][keep:]
        self._given_away.update(spare)
        for test in spare:
            del self.unjudged[test]
        self.tests = [test for test in self.tests if test not in self._given_away]
        self.session.shorten(len(self.tests))
        return spare

    def give_away_later_files(self) -> list[str]:
        """Give away the tests that come after the file of the next one, so that no pytest module is split."""
        self.is_ending = True
        files = [test.partition("::")[0] for test in self.tests if test not in self.position]
        keep = next((number for number, file in enumerate(files) if file != files[0]), len(files))
        return self.give_away(keep)

    @property
    def _test_limit_s(self) -> float:
        if self.session.limit_s and not self.limits.is_overridden:
            return self.session.limit_s
        return self.limits.test_s

    def _handle(self, event: Event, now: float) -> None:
        if isinstance(event, Judged):
            self._judge(event, now)
        elif isinstance(event, Undecided):
            if self._is_open(event.id):
                self.sink.undecided(event)
        elif self.is_stopped:
            return
        elif isinstance(event, Started):
            if event.id in self.unjudged:
                self.position.setdefault(event.id, len(self.started))
            self.started.append(event.id)
            self.running, self.running_since = event.id, now
            self._extend(now, self._test_limit_s)
        elif isinstance(event, Advanced):
            self._extend(now, self._test_limit_s)
        elif isinstance(event, Stopped):
            self.running = None
            self._extend(now, self._test_limit_s)
        elif isinstance(event, Waiting):
            self._paused_s = self._deadline - now
            self._extend(now, math.inf)
        elif isinstance(event, Ready):
            if self.startup_s is None:
                self.startup_s = now - self.began
            self._extend(now, self._test_limit_s if self._paused_s is None else self._paused_s)
            self._paused_s = None
        else:
            self._report_trouble(event)

    def _is_open(self, test: str) -> bool:
        """Whether the test is one of this batch that has started and has no verdict yet."""
        return test in self.unjudged and test in self.position

    def _judge(self, verdict: Judged, now: float) -> None:
        taint, is_open = self._taint, self._is_open(verdict.id)
        if verdict.outcome in TAINTING and not verdict.clean and (is_open or not self.is_stopped):
            self._taint = taint or verdict
        if not is_open:
            if verdict.outcome in _FAILURES and verdict.id in self.position:
                self.sink.trouble(Trouble(f"{verdict.id} ran twice, and failed the second time", verdict.detail))
            return
        if taint and self.patience and self._may_be_caused_by(verdict, taint):
            self._doubt(verdict, taint, self.patience, now)
        else:
            self._settle(verdict)
        if verdict.outcome is Outcome.CRASHED:  # If it has carried on, nothing after that can be trusted.
            self._stop(now)

    def _may_be_caused_by(self, verdict: Judged, taint: Judged) -> bool:
        if verdict.outcome in (Outcome.SKIPPED, Outcome.XFAILED):
            # A lost device also makes tests skip. Only a real failure is reason enough to pay for a second look.
            return taint.outcome in _FAILURES and self.position[verdict.id] > self.position.get(taint.id, -1)
        # Tests under one failed set-up have one cause, and need no process each.
        shares_set_up = verdict.outcome is taint.outcome is Outcome.NOT_RUN and verdict.reason == taint.reason
        return verdict.outcome in _DOUBTED and not shares_set_up

    def _doubt(self, verdict: Judged, taint: Judged, patience: Patience, now: float) -> None:
        self.doubted.append(verdict)
        self.sink.doubted(verdict, taint.id)
        self._doubted_s += verdict.duration_s or 0
        if verdict.outcome in _FAILURES:
            self._doubted_failures += 1
        has_spent_enough = self._doubted_s >= patience.seconds or self._doubted_failures >= patience.failures
        if has_spent_enough and not self.limits.runs_to_end:
            self._stop(now)

    def _settle(self, verdict: Judged) -> None:
        del self.unjudged[verdict.id]
        self.judged.append(verdict)
        self.sink.judged(verdict, self.started)

    def _report_trouble(self, trouble: Trouble) -> None:
        if self.doubted and not self.limits.runs_to_end:
            self.doubted_troubles.append(trouble)
        else:
            self.sink.trouble(trouble)

    def _account_for_end(self, code: int, now: float) -> None:
        """Blame a process's end on the running test, on a set-up or on nobody, unless it was regular."""
        output = self.session.last_words(self.running)
        timed_out = self._is_expired or code == -signal.SIGALRM or (code != 0 and self.session.timed_itself_out(output))
        if self._is_expired:
            ending = f"no end after {self.limits.startup_s if self.startup_s is None else self._test_limit_s:g} s"
        else:
            ending = "its own alarm went off" if timed_out else describe_exit(code)
        is_regular = code in self.limits.harmless_codes or (
            self.session.finished and code in self.session.excused_codes
        )
        unstarted = [test for test in self.unjudged if test not in self.position]
        if self.running is not None and self.running in self.unjudged:
            outcome, cause = Outcome.TIMEOUT, ""
            if not timed_out:
                outcome, cause = Outcome.CRASHED, self.session.cause_of_death(code, output)
                ending = f"the process ended in mid-test, with {ending}"
            reason = "; ".join(filter(None, (ending, self.session.last_call(), cause)))
            self._judge(Judged(self.running, outcome, reason, output, round(now - self.running_since, 3)), now)
        elif self.running in self._given_away:
            return  # Its new owner will see the same.
        elif blocked := self.session.blocked(unstarted):
            if not (self._taint and self.patience):  # Otherwise they get a fresh process.
                self._give_up(blocked, f"the process died in their set-up ({ending})", output)
        elif not self.position:
            what = "never started them" if self.session.finished else "died before it started them"
            self._give_up(unstarted, f"the process {what} ({ending})", output)
        elif timed_out or not is_regular:
            when = "between two tests" if unstarted else "after its last test"
            self._report_trouble(Trouble(f"a process ended badly {when} ({ending})", output))

    def _give_up(self, tests: Sequence[str], reason: str, output: str) -> None:
        for test in tests:
            self._settle(Judged(test, Outcome.NOT_RUN, reason, output if test == tests[0] else ""))

    def _extend(self, now: float, seconds: float) -> None:
        if not self._is_expired:
            self._deadline = now + seconds

    def _stop(self, now: float) -> None:
        if not self.is_stopped:
            self.is_stopped = True
            self._kill(now)

    def _kill(self, now: float) -> None:
        self.session.child.kill()
        self._deadline = now + _DEATH_S

"""One process's batch: turn its events, and the way that it ends, into exactly one fate for each test."""

import math
import signal
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from kernelproof.processes import describe_exit
from kernelproof.results.outcome import Outcome
from kernelproof.runner.driver import Event, Judged, Ready, Session, Started, Stopped, Trouble, Undecided, Waiting

_FAILURES = frozenset({Outcome.FAILED, Outcome.CRASHED, Outcome.TIMEOUT, Outcome.NOT_RUN, Outcome.FLAKY})
_TAINTS = _FAILURES | {Outcome.XFAILED, Outcome.OOM}  # After these, the process or the device may be unusable.
_DOUBTED = _FAILURES | {Outcome.OOM}
_DEATH_S = 10.0  # For a killed process to go.


@dataclass(frozen=True, slots=True)
class Limits:
    test_s: float
    startup_s: float = 600
    harmless_codes: Collection[int] = ()
    # A rule may excuse its failures. The run could then be green, so the process must reach its tear-down.
    runs_to_end: bool = False


@dataclass(frozen=True, slots=True)
class Sink:
    """Where a batch reports."""

    judged: Callable[[Judged, bool], None]  # Also whether it was the first test of its process.
    doubted: Callable[[Judged, str], bool]  # It followed the named test's failure. True if it must be seen afresh.
    undecided: Callable[[Undecided], None]
    trouble: Callable[[Trouble], None]


@dataclass
class Batch:
    session: Session
    tests: list[str]
    limits: Limits
    sink: Sink
    began: float
    startup_s: float | None = None
    running: str | None = None
    running_since: float = 0.0
    started_count: int = 0
    is_ending: bool = False  # It has given its later files away.
    unjudged: dict[str, None] = field(init=False)  # In order. What is left at the end goes back to the queue.
    _started: dict[str, int] = field(default_factory=dict)  # With their order.
    _given_away: set[str] = field(default_factory=set)
    _first: str | None = None
    _taint: Judged | None = None
    _deadline: float = math.inf
    _paused_s: float | None = None  # What was left of the limit when a wait began.
    _stopping: bool = False  # We killed it, and nothing that it still says counts.
    _expired: bool = False

    def __post_init__(self) -> None:
        self.unjudged = dict.fromkeys(self.tests)
        self._deadline = self.began + self.limits.startup_s

    def poll(self, now: float) -> bool:
        """False once the process is gone and accounted for."""
        code = self.session.child.poll()
        gone = code is not None or ((self._stopping or self._expired) and now > self._deadline)
        for event in self.session.events(last=gone):
            self._handle(event, now)
        if gone:
            self._account(-signal.SIGKILL if code is None else code, now)
        elif now > self._deadline:
            self._expired = True
            self._kill(now)
        return not gone

    def unstarted(self) -> int:
        return 0 if self._stopping or self._expired else len(self.tests) - len(self._started)

    def give_away(self, keep: int) -> list[str]:
        """All the tests that have not started, but for the first few."""
        spare = [test for test in self.tests if test not in self._started][keep:]
        self._given_away.update(spare)
        for test in spare:
            del self.unjudged[test]
        self.tests = [test for test in self.tests if test not in self._given_away]
        self.session.shorten(len(self.tests))
        return spare

    def give_away_later_files(self) -> list[str]:
        """Give away the tests that come after the file of the next one, so that no pytest module is split."""
        self.is_ending = True
        files = [test.partition("::")[0] for test in self.tests if test not in self._started]
        keep = next((number for number, file in enumerate(files) if file != files[0]), len(files))
        return self.give_away(keep)

    def _handle(self, event: Event, now: float) -> None:
        if isinstance(event, Judged):
            self._judge(event, now)
        elif isinstance(event, Undecided):
            if event.id in self.unjudged and event.id in self._started:
                self.sink.undecided(event)
        elif self._stopping:
            return
        elif isinstance(event, Started):
            if event.id in self.unjudged:
                self._started.setdefault(event.id, self.started_count)
            self.started_count += 1
            self._first = self._first or event.id
            self.running, self.running_since = event.id, now
            self._extend(now, self.limits.test_s)
        elif isinstance(event, Stopped):
            self.running = None
            self._extend(now, self.limits.test_s)
        elif isinstance(event, Waiting):
            self._paused_s = self._deadline - now
            self._extend(now, math.inf)
        elif isinstance(event, Ready):
            self.startup_s = now - self.began if self.startup_s is None else self.startup_s
            self._extend(now, self.limits.test_s if self._paused_s is None else self._paused_s)
            self._paused_s = None
        else:
            self.sink.trouble(event)

    def _judge(self, verdict: Judged, now: float) -> None:
        taint, ours = self._taint, verdict.id in self.unjudged and verdict.id in self._started
        if verdict.outcome in _TAINTS and not verdict.clean and (ours or not self._stopping):
            self._taint = taint or verdict
        if not ours:
            if verdict.outcome in _FAILURES and verdict.id in self._started:
                self.sink.trouble(Trouble(f"{verdict.id} ran twice, and failed the second time", verdict.detail))
            return
        # Tests under one failed set-up have one cause, and need no process each.
        same_set_up = taint and verdict.outcome is taint.outcome is Outcome.NOT_RUN and verdict.reason == taint.reason
        # A lost device also makes tests skip. Only a real failure is reason enough to pay for a second look at those.
        evaded = (
            taint
            and taint.outcome in _FAILURES
            and verdict.outcome in (Outcome.SKIPPED, Outcome.XFAILED)
            and self._started[verdict.id] > self._started.get(taint.id, -1)
        )
        if (
            taint
            and (evaded or (verdict.outcome in _DOUBTED and not same_set_up))
            and self.sink.doubted(verdict, taint.id)
        ):
            if not self.limits.runs_to_end:
                self._stop(now)
            return
        del self.unjudged[verdict.id]
        self.sink.judged(verdict, verdict.id == self._first)
        if verdict.outcome is Outcome.CRASHED:  # It carried on, but nothing after that can be trusted.
            self._stop(now)

    def _account(self, code: int, now: float) -> None:
        if self._stopping:
            return
        output = self.session.last_words(self.running)
        timed_out = self._expired or code == -signal.SIGALRM or (code != 0 and self.session.timed_itself_out(output))
        if self._expired:
            limit = self.limits.startup_s if self.startup_s is None else self.limits.test_s
            ending = f"no end after {limit:g} s"
        else:
            ending = "its own alarm went off" if timed_out else describe_exit(code)
        if self.running in self.unjudged:
            assert self.running is not None
            outcome = Outcome.TIMEOUT if timed_out else Outcome.CRASHED
            reason = ending if timed_out else f"the process ended in mid-test, with {ending}"
            if self.session.cause_of_death and code in (-signal.SIGSEGV, -signal.SIGBUS):
                reason += f"; {self.session.cause_of_death}"
            self._judge(Judged(self.running, outcome, reason, output, round(now - self.running_since, 3)), now)
        elif self.running in self._given_away:
            return  # Its new owner will see the same.
        elif blocked := self.session.blocked(list(self.unjudged)):
            self._give_up(blocked, f"the process died in their set-up ({ending})", output)
        elif not self._started:
            what = "never started them" if self.session.finished else "died before it started them"
            self._give_up(list(self.unjudged), f"the process {what} ({ending})", output)
        elif timed_out or not (
            code in self.limits.harmless_codes or (self.session.finished and code in self.session.excused_codes)
        ):
            when = "after its last test" if not self.unjudged else "between two tests"
            self.sink.trouble(Trouble(f"a process ended badly {when} ({ending})", output))

    def _give_up(self, tests: Collection[str], reason: str, output: str) -> None:
        for number, test in enumerate(tests):
            del self.unjudged[test]
            self.sink.judged(Judged(test, Outcome.NOT_RUN, reason, "" if number else output), False)

    def _extend(self, now: float, seconds: float) -> None:
        if not self._expired:
            self._deadline = now + seconds

    def _stop(self, now: float) -> None:
        if not self._stopping:
            self._stopping = True
            self._kill(now)

    def _kill(self, now: float) -> None:
        self.session.child.kill()
        self._deadline = now + _DEATH_S

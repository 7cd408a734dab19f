"""Check problems that depend on the verdicts so far, in a worker that may crash or hang."""

import collections
import math
import time
from collections.abc import Collection, Iterator
from typing import NamedTuple

from kernelproof.errors import SetupError
from kernelproof.processes import describe_exit
from kernelproof.results.outcome import Outcome
from kernelproof.runner.batch import Limits
from kernelproof.runner.channel import ChannelSession
from kernelproof.runner.driver import TICK_S, Advanced, Judged, Ready, Started, Waiting
from kernelproof.runner.drivers.cases import CasesDriver
from kernelproof.runner.slots import Slot, disk_errors


class Question(NamedTuple):
    """A problem for a worker to check."""

    id: str
    # A search has drawn it, so it is skipped if it is not for this kernel. Otherwise it is being shrunk, and its
    # symptom is one that other sizes and types keep.
    is_drawn: bool = False
    script: str = ""  # A failing call is written to this file.
    declare: str = ""  # These three are a rule's, and come on top of the run's options.
    repeat: int = 1
    limit_s: float | None = None
    reserved_bytes: int = 0  # The asker keeps this much memory free for it. With 0, the worker waits for its turn.


class LostBetweenChecks(SetupError):
    """A worker's process has ended when it was checking nothing, as when a kernel has damaged its heap."""

    def __init__(self, latest: str, output: str) -> None:
        super().__init__(f"a worker ended between two checks; its last problem was {latest}")
        self.output = output


class Prober:
    """A worker that answers questions in order. It is dropped when it dies, hangs or has lost its GPU.

    Attributes:
        is_ready: It has a process, and that has opened its backend.
    """

    def __init__(self, driver: CasesDriver, slot: Slot, limits: Limits) -> None:
        self._driver, self._slot, self._limits = driver, slot, limits
        self._session: ChannelSession | None = None
        self._asked: collections.deque[Question] = collections.deque()
        self._deadline, self._is_checking = math.inf, False
        self._latest = "none"
        self.is_ready = False

    @property
    def open_questions(self) -> Collection[Question]:
        return self._asked

    def start(self) -> None:
        """Start a process, unless there is one."""
        if self._session is None:
            launch = self._slot.take()
            assert launch is not None
            with disk_errors():
                self._session = self._driver.serve(launch)
            self._deadline = time.monotonic() + self._limits.startup_s

    def ask(self, question: Question) -> None:
        self.start()
        assert self._session is not None
        self._asked.append(question)
        self._session.ask(question._asdict())

    def answers(self) -> Iterator[tuple[Judged, bool]]:
        """The verdicts that have come, each with whether it has cost the worker its process.

        Raises:
            SetupError: The process has ended, or has hung, outside any check.
        """
        if (session := self._session) is None:
            return
        code, now = session.child.poll(), time.monotonic()
        for event in session.events(last=code is not None):
            if isinstance(event, Ready | Waiting):
                self.is_ready, self._deadline = True, math.inf
            elif isinstance(event, Started | Advanced):
                self._is_checking, self._deadline = True, now + self._limit_s
            elif isinstance(event, Judged):
                self._latest = self._asked.popleft().id
                self._is_checking, self._deadline = False, math.inf
                if not event.clean:
                    self.close()
                yield event, not event.clean
                if not event.clean:
                    return
        if code is not None or now > self._deadline:
            yield self._last_verdict(session, code), True

    def take_back(self) -> list[Question]:
        """The questions that a lost process has left unanswered."""
        if self._session is not None:
            return []
        left, self._asked = list(self._asked), collections.deque()
        return left

    def check(self, question: Question) -> Judged:
        """Ask the only question, and wait for its answer."""
        self.ask(question)
        while True:
            for verdict, _ in self.answers():
                return verdict
            time.sleep(TICK_S)

    def close(self) -> None:
        if self._session:
            self._session.close()
            self._slot.release()
        self._session, self.is_ready, self._is_checking = None, False, False

    @property
    def _limit_s(self) -> float:
        return self._asked[0].limit_s or self._limits.test_s

    def _last_verdict(self, session: ChannelSession, code: int | None) -> Judged:
        output = session.last_words(None)
        if not self.is_ready:
            raise SetupError(f"the worker did not start. It printed:\n{output}")
        if not self._is_checking:
            self.close()
            raise LostBetweenChecks(self._latest, output)
        if code is None:
            # The limit may grow with the problem, so it is no part of the symptom.
            outcome, symptom = Outcome.TIMEOUT, "no end in its time limit"
            ending, cause = f"no end in {self._limit_s:g} s", ""
        else:
            outcome, symptom = Outcome.CRASHED, f"its process ended with {describe_exit(code)}"
            ending, cause = symptom, session.cause_of_death(code, output)
        reason = "; ".join(filter(None, (ending, session.last_call(), cause)))
        problem = self._asked.popleft().id
        self.close()
        return Judged(problem, outcome, reason, f"{outcome.upper()} {problem}\n  {reason}", symptom=symptom)

"""Keep a backend's workers busy with the problems of a search, and tell the search what their checks show."""

import contextlib
import math
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from kernelproof.plan.expectations import Expectations
from kernelproof.plan.rules.flakiness import FlakyReruns
from kernelproof.plan.rules.rule import Override, Treatment, Verb
from kernelproof.plan.search.explorer import Ending, Observation
from kernelproof.plan.search.search import Search
from kernelproof.results.outcome import TRIAGED, Incident, Outcome, Result
from kernelproof.runner.driver import TICK_S, Judged
from kernelproof.runner.fuzz.room import Room
from kernelproof.runner.prober import LostBetweenChecks, Prober, Question

_QUEUED = 6  # Questions for each worker, which is enough to last for a round of ours.
_MOST_WAITING = 32  # No further problem is drawn while so many wait for memory.
_COST_OF_A_LIMIT = 100  # A problem that costs more gets more than the time limit, in proportion.
_MOST_LIMITS = 20
_NUMBERS = re.compile(r"\d+")
_OUT_OF_TIME = "the search's time ended before this check did"
_NEEDS_ANOTHER_PROCESS = "a rule gives it another backend or other environment variables, which fuzz cannot apply"


@dataclass(frozen=True, slots=True)
class Extent:
    """How far a search goes. It also ends once it has run out of problems."""

    seconds: float
    count: float
    most_bytes: float = math.inf  # For the check of one problem.


@dataclass(slots=True)
class _Asked:
    """A drawn problem that has not been recorded yet."""

    number: int  # In the search.
    treatment: Treatment | None
    question: Question
    is_huge: bool
    was_given: bool = False  # To a worker.
    result: Result | None = None  # Of its first check.
    reruns: FlakyReruns | None = None  # If that has failed under a `flaky` rule.


class Hunt:
    """One search on one backend.

    Attributes:
        began: When the first worker was ready. The search's time counts from then.
        is_stopped: Set it to draw no further problem. Those that the workers have are still checked.
    """

    def __init__(
        self,
        suite: str,
        search: Search,
        probers: Sequence[Prober],
        free_bytes: int,
        limit_s: float,
        treatment_of: Callable[[str], Treatment | None],
        record: Callable[[Result | Incident], None],
    ) -> None:
        self._suite, self._search, self._probers = suite, search, probers
        self._limit_s, self._treatment_of, self._record = limit_s, treatment_of, record
        self._asked: dict[str, _Asked] = {}  # By id.
        self._room = Room(free_bytes)
        self.began: float | None = None
        self.is_stopped = False

    def run(self, extent: Extent, tick: Callable[[], None]) -> None:
        """Search, and then give the workers one time limit for the problems that they have.

        `tick` may raise to end it at once.
        """
        with contextlib.ExitStack() as stack:
            for prober in self._probers:
                stack.callback(prober.close)
                prober.start()
            while self._wants_more(extent) or (self._asked and not self._is_past(extent.seconds + self._limit_s)):
                for prober in self._probers:
                    self._hear(prober)
                    self._feed(prober, extent)
                tick()
                if self.is_stopped or self._is_past(extent.seconds):
                    self._forget_those_held_back()
                time.sleep(TICK_S)
        for asked in self._asked.values():
            self._record(self._final_result(asked))
        self._search.finish()

    def _wants_more(self, extent: Extent) -> bool:
        has_more = self._search.count < extent.count and not self._search.is_exhausted
        return has_more and not self.is_stopped and not self._is_past(extent.seconds)

    def _is_past(self, seconds: float) -> bool:
        return self.began is not None and time.monotonic() >= self.began + seconds

    def _forget_those_held_back(self) -> None:
        for question in self._room.drop(lambda each: not self._asked[each.id].was_given):
            del self._asked[question.id]

    def _hear(self, prober: Prober) -> None:
        try:
            for verdict, lost_worker in prober.answers():
                self._take(verdict, lost_worker=lost_worker)
        except LostBetweenChecks as error:
            self._record(Incident(self._suite, str(error), error.output))
        self._room.add(prober.take_back())

    def _feed(self, prober: Prober, extent: Extent) -> None:
        if not prober.is_ready:
            if self._room or self._wants_more(extent):
                prober.start()
            return
        self.began = self.began or time.monotonic()
        while self._can_take_more(prober):
            if question := self._room.take_beside(each for each in self._probers if each is not prober):
                self._asked[question.id].was_given = True
                prober.ask(question)
            elif len(self._room) < _MOST_WAITING and self._wants_more(extent) and (new := self._search.next_problem()):
                self._prepare(str(new))
            else:
                return

    def _can_take_more(self, prober: Prober) -> bool:
        """Nothing is queued behind a huge problem, which may take minutes, since the search would wait for it."""
        questions = prober.open_questions
        return len(questions) < _QUEUED and not any(self._asked[each.id].is_huge for each in questions)

    def _prepare(self, name: str) -> None:
        treatment = self._treatment_of(name)
        override = treatment.override if treatment else Override()
        demand = self._search.latest_demand
        limits = min(max(demand.cost / _COST_OF_A_LIMIT, 1.0), _MOST_LIMITS)
        limit_s = (override.timeout_s or self._limit_s) * limits
        declare, repeat = override.declare or "", override.repeat or 1
        question = Question(
            name, is_drawn=True, declare=declare, repeat=repeat, limit_s=limit_s, reserved_bytes=demand.peak_bytes
        )
        self._asked[name] = _Asked(self._search.count - 1, treatment, question, demand.is_huge)
        if (treatment and treatment.verb is Verb.SKIP) or override.backend or override.env:
            self._take(Judged(name, Outcome.SKIPPED, _NEEDS_ANOTHER_PROCESS), lost_worker=False)
        else:
            self._room.add([question])

    def _take(self, verdict: Judged, *, lost_worker: bool) -> None:
        """Record a verdict. A failure under a `flaky` rule is first rerun until its rate is clear, as in `run`."""
        asked = self._asked[verdict.id]
        if asked.reruns is not None:
            asked.reruns.outcomes.append(verdict.outcome)
        else:
            asked.result = result = self._result(verdict, asked.treatment, lost_worker=lost_worker)
            self._search.observe(asked.number, _observation(result, verdict, lost_worker=lost_worker))
            if asked.treatment and result.expected is Outcome.FLAKY and result.outcome in TRIAGED:
                asked.reruns = FlakyReruns(Expectations({result.id: asked.treatment}).flaky_rate(result.id))
        if asked.reruns is None or asked.reruns.is_settled:
            self._record(self._final_result(self._asked.pop(verdict.id)))
        else:
            self._room.add([asked.question])

    def _result(self, verdict: Judged, treatment: Treatment | None, *, lost_worker: bool) -> Result:
        result = verdict.as_result(self._suite)
        operation = verdict.id.rpartition(":")[0]
        has_no_verdict = lost_worker and verdict.outcome in (Outcome.CRASHED, Outcome.TIMEOUT)
        if has_no_verdict:  # A rule is matched against the whole reason, as in `run`.
            result = replace(result, symptom=f"{operation}: {verdict.reason}")
        # A rule that was written for a list of cases may match drawn ones that pass, and that is no news.
        if treatment is not None and (result.outcome is not Outcome.PASSED or treatment.verb is None):
            result = Expectations({result.id: treatment}).apply(result, ran=verdict.ran)
        return replace(result, symptom=f"{operation}: {verdict.symptom}") if has_no_verdict else result

    def _final_result(self, asked: _Asked) -> Result:
        if asked.result is None:
            return Judged(asked.question.id, Outcome.SKIPPED, _OUT_OF_TIME).as_result(self._suite)
        if asked.reruns is None:
            return asked.result
        outcome = Outcome.FLAKY if asked.reruns.is_excused else asked.result.outcome
        return replace(asked.result, outcome=outcome, triage=asked.reruns.describe())


def _observation(result: Result, verdict: Judged, *, lost_worker: bool) -> Observation:
    kernels = tuple(verdict.kernels)
    if result.outcome is Outcome.PASSED:
        return Observation(Ending.PASSED, kernels=kernels)
    if result.outcome in (Outcome.XFAILED, *TRIAGED):
        ending = Ending.FAILED if result.expected is None else Ending.FAILED_AS_KNOWN
        return Observation(ending, result.symptom, kernels, lost_worker, result.declaration)
    return Observation(Ending.REFUSED, _NUMBERS.sub("", result.reason), not_taken=tuple(verdict.not_taken))

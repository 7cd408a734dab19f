"""Keep a backend's workers busy with the problems of a search, and tell the search what their checks show."""

import collections
import contextlib
import math
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from kernelproof.plan.expectations import Expectations
from kernelproof.plan.rules.rule import Override, Treatment, Verb
from kernelproof.plan.search.explorer import Ending, Observation
from kernelproof.plan.search.search import Search
from kernelproof.results.outcome import TRIAGED, Incident, Outcome, Result
from kernelproof.runner.driver import TICK_S, Judged
from kernelproof.runner.prober import LostBetweenChecks, Prober, Question

_QUEUED = 6  # Questions for each worker, which is enough to last for a round of ours.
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


class Hunt:
    """One search on one backend.

    Attributes:
        began: When the first worker was ready. The search's time counts from then.
    """

    def __init__(
        self,
        suite: str,
        search: Search,
        probers: Sequence[Prober],
        limit_s: float,
        treatment_of: Callable[[str], Treatment | None],
        record: Callable[[Result | Incident], None],
    ) -> None:
        self._suite, self._search, self._probers = suite, search, probers
        self._limit_s, self._treatment_of, self._record = limit_s, treatment_of, record
        self._asked: dict[str, tuple[int, Treatment | None]] = {}  # By id: its number in the search, and its rules.
        self._waiting: collections.deque[Question] = collections.deque()  # Those of workers that have been lost.
        self.began: float | None = None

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
                time.sleep(TICK_S)
        for name in self._asked:
            self._record(Judged(name, Outcome.SKIPPED, _OUT_OF_TIME).as_result(self._suite))
        self._search.finish()

    def _wants_more(self, extent: Extent) -> bool:
        has_more = self._search.count < extent.count and not self._search.is_exhausted
        return has_more and not self._is_past(extent.seconds)

    def _is_past(self, seconds: float) -> bool:
        return self.began is not None and time.monotonic() >= self.began + seconds

    def _hear(self, prober: Prober) -> None:
        try:
            for verdict, lost_worker in prober.answers():
                self._take(verdict, lost_worker=lost_worker)
        except LostBetweenChecks as error:
            self._record(Incident(self._suite, str(error), error.output))
        self._waiting.extend(prober.take_back())

    def _feed(self, prober: Prober, extent: Extent) -> None:
        if not prober.is_ready:
            if self._waiting or self._wants_more(extent):
                prober.start()
            return
        self.began = self.began or time.monotonic()
        while prober.open_questions < _QUEUED:
            if self._waiting:
                prober.ask(self._waiting.popleft())
            elif self._wants_more(extent) and (problem := self._search.next_problem()):
                self._prepare(str(problem))
            else:
                return

    def _prepare(self, name: str) -> None:
        treatment = self._treatment_of(name)
        self._asked[name] = self._search.count - 1, treatment
        override = treatment.override if treatment else Override()
        if (treatment and treatment.verb is Verb.SKIP) or override.backend or override.env:
            self._take(Judged(name, Outcome.SKIPPED, _NEEDS_ANOTHER_PROCESS), lost_worker=False)
            return
        limits = min(max(self._search.latest_cost / _COST_OF_A_LIMIT, 1.0), _MOST_LIMITS)
        limit_s = (override.timeout_s or self._limit_s) * limits
        declare, repeat = override.declare or "", override.repeat or 1
        self._waiting.append(Question(name, is_drawn=True, declare=declare, repeat=repeat, limit_s=limit_s))

    def _take(self, verdict: Judged, *, lost_worker: bool) -> None:
        number, treatment = self._asked.pop(verdict.id)
        result = verdict.as_result(self._suite)
        operation = verdict.id.rpartition(":")[0]
        has_no_verdict = lost_worker and verdict.outcome in (Outcome.CRASHED, Outcome.TIMEOUT)
        if has_no_verdict:  # A rule is matched against the whole reason, as in `run`.
            result = replace(result, symptom=f"{operation}: {verdict.reason}")
        if treatment is not None:
            result = _under_rules(result, treatment, ran=verdict.ran)
        if has_no_verdict:
            result = replace(result, symptom=f"{operation}: {verdict.symptom}")
        self._record(result)
        self._search.observe(number, _observation(result, verdict, lost_worker=lost_worker))


def _under_rules(result: Result, treatment: Treatment, *, ran: bool) -> Result:
    """A rule that was written for a list of cases may match drawn ones that pass, and that is no news."""
    if result.outcome is Outcome.PASSED and treatment.verb is not None:
        return result
    ruled = Expectations({result.id: treatment}).apply(result, ran=ran)
    if ruled.expected is Outcome.FLAKY and ruled.outcome in TRIAGED:  # A search does not stop to learn a rate.
        return replace(ruled, outcome=Outcome.FLAKY)
    return ruled


def _observation(result: Result, verdict: Judged, *, lost_worker: bool) -> Observation:
    kernels = tuple(verdict.kernels)
    if result.outcome is Outcome.PASSED:
        return Observation(Ending.PASSED, kernels=kernels)
    if result.outcome in (Outcome.XFAILED, Outcome.FLAKY, *TRIAGED):
        ending = Ending.FAILED if result.outcome in TRIAGED else Ending.FAILED_AS_KNOWN
        return Observation(ending, result.symptom, kernels, lost_worker, result.declaration)
    return Observation(Ending.REFUSED, _NUMBERS.sub("", result.reason), not_taken=tuple(verdict.not_taken))

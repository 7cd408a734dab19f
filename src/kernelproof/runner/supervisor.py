"""Hand batches to workers until every test has exactly one outcome."""

import collections
import dataclasses
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from kernelproof.errors import SetupError
from kernelproof.results.outcome import HARMLESS, Outcome
from kernelproof.runner.batch import Batch, Limits, Patience, Sink
from kernelproof.runner.driver import (
    TICK_S,
    CannotStart,
    Constraints,
    Driver,
    Judged,
    Launch,
    Trouble,
    Undecided,
    split,
)
from kernelproof.runner.pool import Pool
from kernelproof.runner.second_look import SecondLook, is_worth_rounds
from kernelproof.runner.slots import Slot, disk_errors

_LEAST_GAIN_S = 2.0  # A takeover costs a new process, so it must be worth that.
_OUTLIER = 4  # Times the mean duration, for a test to count as slow.


@dataclass(frozen=True, slots=True)
class Settled:
    """A test's final verdict, and the circumstances in which it was reached."""

    verdict: Judged
    company: Sequence[str] = ()  # The tests, in their order, of the process in which it failed, or else ran.
    followed: Judged | None = None  # How it ended in a process where another test had failed. The reason is that test.


@dataclass(frozen=True, slots=True)
class Workers:
    """The worker slots of a run, and the terms on which they work."""

    slots: Sequence[Slot]
    limits: Limits
    tick: Callable[[], None]  # Called every few milliseconds. It may raise to end the run.
    takeover: bool = True  # Idle workers take the end of a busy one's batch, where its driver can shorten one.
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)  # On top of a slot's.
    longest_batch_s: float = math.inf  # Then a pytest process leaves its later files to a fresh one, as a takeover.
    failures_left: Callable[[], float] = lambda: math.inf  # Until `--max-failures` is reached.


@dataclass(frozen=True, slots=True, eq=False)
class _Work:
    """The tests for one process."""

    tests: list[str]
    look: SecondLook | None = None  # If they are one of its rounds.
    is_one_try: bool = False  # Every verdict is believed, and a test that is not reached gets none.


class Supervisor:
    def __init__(
        self,
        driver: Driver,
        workers: Workers,
        startup_s: float,
        settled: Callable[[Settled], None],
        trouble: Callable[[Trouble], None],
        *,
        running: Callable[[Sequence[str]], None] = lambda tests: None,
    ) -> None:
        """Set up the supervision of one suite.

        In a suite of the user's programs, `running` is called with the tests of every process that has not yet ended
        cleanly. A resumed run repeats those, so that their tear-down is seen.
        """
        self._driver, self._workers = driver, workers
        self._settled, self._trouble, self._running = settled, trouble, running
        self._sink = Sink(self._judged, self._doubted, self._undecided, trouble)
        self._constraints = Constraints()
        self._startup_s: dict[str, float] = collections.defaultdict(lambda: startup_s)  # By unit.
        self._queue: collections.deque[_Work] = collections.deque()
        self._pools: dict[str, Pool] = {}  # By unit. None is empty.
        self._active: dict[Slot, tuple[Batch, _Work]] = {}
        self._started_units: set[str] = set()
        self._must_wait = False  # Nothing may start until a process ends.
        self.doubts: dict[str, Judged] = {}  # How each ended; its reason is the test that it followed.
        self._first_company: dict[str, Sequence[str]] = {}  # For each test in doubt, that of its first process.
        self._doubted_twice: set[str] = set()
        self._undecided_once: dict[str, Undecided] = {}
        self._closed: set[str] = set()  # Judged here, though their batch hands them back.
        self._in_doubted_batches: set[str] = set()  # A failure that is in doubt may be that of their tear-down.

    def run(self, tests: Sequence[str]) -> None:
        """Run the tests in large batches, since each process pays the start-up."""
        self._constrain(tests)
        if self._driver.can_shorten:
            self._queue.extend(map(_Work, self._driver.deal(tests, len(self._workers.slots))))
        else:
            self._add_to_pools(tests)
        self._work(lambda: True)

    def run_each(self, batches: Sequence[Sequence[str]], go_on: Callable[[], bool]) -> None:
        """Give each batch one process, for as long as `go_on` says, and believe all that they report."""
        if go_on():
            self._constrain([test for batch in batches for test in batch])
            self._queue.extend(_Work(list(batch), is_one_try=True) for batch in batches)
            self._work(go_on)

    def clean_up(self, tick: Callable[[], None]) -> None:
        """Run only the clean-up fixtures that are due, after the workers' own `tick` has ended the run early."""
        self._workers = dataclasses.replace(self._workers, tick=tick)
        due = set(self._constraints.clean_ups(self._started_units))
        self._pools = {unit: pool for unit, pool in self._pools.items() if unit in due}
        self._queue = collections.deque(work for work in self._queue if self._unit_of(work) in due)
        self._work(lambda: True)

    def _constrain(self, tests: Sequence[str]) -> None:
        self._constraints = self._driver.constraints(tests, len(self._workers.slots))
        self._add_to_pools(self._constraints.fixtures)

    def _add_to_pools(self, tests: Sequence[str]) -> None:
        by_unit = collections.defaultdict(list)
        for test in tests:
            by_unit[self._constraints.unit_of(test)].append(test)
        for unit, members in by_unit.items():
            largest = self._driver.largest_batch(self._startup_s[unit]) or len(members)
            self._pools[unit] = Pool(members, len(self._workers.slots), largest)

    def _work(self, go_on: Callable[[], bool]) -> None:
        try:
            while self._queue or self._pools or self._active:
                if not go_on():  # Fixtures stay, so that they are cleaned up.
                    self._queue = collections.deque(work for work in self._queue if not work.is_one_try)
                self._start_processes()
                time.sleep(TICK_S)
                now = time.monotonic()
                for slot, (batch, work) in list(self._active.items()):
                    if not batch.poll(now):
                        self._release(slot)
                        self._follow_up(batch, work)
                        self._tell_running()
                self._workers.tick()
        finally:
            for batch, work in self._active.values():
                batch.session.child.kill()
                self._queue.append(work)  # It may be a clean-up, which `clean_up` then starts again.
            for slot in list(self._active):
                self._release(slot)

    def _start_processes(self) -> None:
        idle = [slot for slot in self._workers.slots if slot not in self._active]
        if self._workers.takeover and self._driver.can_shorten:
            if idle and not self._queue:
                self._take_over(len(idle))
            self._shorten_long_batches()
        for number, slot in enumerate(idle):
            if self._must_wait or not (self._queue or self._pools):
                return
            if work := self._next_work(len(idle) - number):
                self._launch(slot, work)
            else:
                self._must_wait = bool(self._active)

    def _next_work(self, idle_workers: int) -> _Work | None:
        """Return the first work that may start now. It stays in the queue."""
        running = [self._unit_of(work) for _, work in self._active.values()]

        def is_pending(unit: str) -> bool:
            return unit in self._pools or unit in running or unit in map(self._unit_of, self._queue)

        for work in self._queue:
            if self._constraints.may_start(self._unit_of(work), running, is_pending):
                return work
        for unit, pool in self._pools.items():
            if self._constraints.may_start(unit, running, is_pending):
                taken = list(map(_Work, pool.take(idle_workers, self._startup_s[unit])))
                self._queue.extend(taken)
                if not pool:
                    del self._pools[unit]
                return taken[0]
        return None

    def _unit_of(self, work: _Work) -> str:
        return self._constraints.unit_of(work.tests[0])

    def _launch(self, slot: Slot, work: _Work) -> None:
        if refusal := self._constraints.refusal(self._unit_of(work)):
            self._queue.remove(work)
            self._refuse(work, refusal)
            return
        if (launch := slot.take(lock_gpu=not self._driver.locks_gpu)) is None:
            return
        self._queue.remove(work)
        try:
            with disk_errors():
                launch = Launch({**launch.environment, **self._workers.environment}, launch.folder)
                session = self._driver.start(work.tests, launch)
        except SetupError as error:
            slot.release()
            if not isinstance(error, CannotStart):
                raise
            self._refuse(work, Trouble(str(error)))
            return
        self._started_units.add(self._unit_of(work))
        limits, patience = self._workers.limits, self._patience(work)
        self._active[slot] = Batch(session, work.tests, limits, patience, self._sink, time.monotonic()), work
        self._tell_running()

    def _refuse(self, work: _Work, refusal: Trouble) -> None:
        for number, test in enumerate(work.look.verdicts if work.look else work.tests):
            self._judged(Judged(test, Outcome.NOT_RUN, refusal.reason, "" if number else refusal.detail), ())

    def _patience(self, work: _Work) -> Patience | None:
        if work.is_one_try or len(work.tests) == 1:
            return None
        if work.look:
            return Patience(math.inf)
        if not self._driver.is_foreign:  # A kernel's check says when it has only found wrong values.
            return Patience(0)
        return Patience(self._startup_s[self._unit_of(work)], self._workers.failures_left() - 1)

    def _tell_running(self) -> None:
        if self._driver.is_foreign:  # Kernel cases have no tear-down.
            held = [test for batch, _ in self._active.values() for test in batch.tests]
            self._running([*held, *self._in_doubted_batches])

    def _release(self, slot: Slot) -> None:
        batch, _ = self._active.pop(slot)
        batch.session.close()
        slot.release()
        self._must_wait = False

    def _follow_up(self, batch: Batch, work: _Work) -> None:
        """Learn from a process that has ended, and queue what it has left open."""
        unit = self._unit_of(work)
        if batch.startup_s is not None:
            if unit in self._pools and not work.look:
                self._pools[unit].record(len(batch.started), time.monotonic() - batch.began - batch.startup_s)
            self._startup_s[unit] = batch.startup_s
        for verdict in batch.doubted:
            self._first_company.setdefault(verdict.id, batch.started)
        if work.look:
            self._continue_look(work.look, batch)
        elif not work.is_one_try or len(work.tests) == 1:  # A lone test is left only if its verdict was lost.
            self._queue_rest(batch)
        if not self.doubts:
            self._in_doubted_batches.clear()
        elif not self.doubts.keys().isdisjoint(batch.tests):
            self._in_doubted_batches.update(batch.tests)

    def _queue_rest(self, batch: Batch) -> None:
        """Queue the tests that a process did not reach, and those that it left in doubt."""
        quick, spent_s = [], 0.0
        for verdict in batch.doubted:
            if batch.patience and is_worth_rounds(verdict, spent_s, batch.patience.seconds):
                quick.append(verdict)
                spent_s += verdict.duration_s or 0
        look = SecondLook(batch, quick)
        if look.rounds_left == 1 and batch.is_stopped:  # They can lead the process that the rest needs anyway.
            look = SecondLook(batch, [])
        for verdict in batch.doubted:
            if verdict.id not in look.verdicts and verdict.id in self._doubted_twice and verdict.outcome in HARMLESS:
                self._closed.add(verdict.id)  # Skipped twice, it is a skip.
                self._judged(verdict, batch.started)
        left = [test for test in batch.unjudged if test not in self._closed and test not in look.verdicts]
        # A slow test that is doubted again and again would cost a whole batch each time.
        self._queue.extendleft(_Work([test]) for test in left if test in self._doubted_twice)
        if rest := [test for test in left if test not in self._doubted_twice]:
            self._queue.appendleft(_Work(rest))
        if look.verdicts or not batch.is_stopped:
            self._queue_next_round(look)

    def _continue_look(self, look: SecondLook, batch: Batch) -> None:
        if look.confirms(batch):
            self._queue_next_round(look)
            return
        # If this round had a failure, the harmful one may be among the rest. Halves then close in on it.
        left = [test for test in look.verdicts if test not in self._closed]
        self._queue.extendleft(map(_Work, split(left, 2 if batch.has_failed else 1)))

    def _queue_next_round(self, look: SecondLook) -> None:
        if tests := look.next_round():
            self._queue.appendleft(_Work(tests, look))
            return
        for verdict in look.verdicts.values():
            self._judged(verdict, look.company)
        for trouble in look.troubles:
            self._trouble(trouble)

    def _ordinary_batches(self) -> list[Batch]:
        return [batch for batch, work in self._active.values() if not (work.look or work.is_one_try)]

    def _shorten_long_batches(self) -> None:
        """Let a pytest process that has run for long end with its file, since a resumed run repeats all of it."""
        for batch in self._ordinary_batches() if self._driver.is_foreign else ():
            if batch.startup_s is None or batch.is_ending or not batch.unstarted():
                continue
            if time.monotonic() - batch.began - batch.startup_s > self._workers.longest_batch_s:
                self._queue.extend(map(_Work, split(batch.give_away_later_files(), 1)))

    def _take_over(self, idle_workers: int) -> None:
        """Take work from a worker that will be busy for longer than a new process takes to start."""
        for batch in sorted(self._ordinary_batches(), key=Batch.unstarted, reverse=True):
            if batch.running is None or batch.startup_s is None or not (left := batch.unstarted()):
                continue
            startup_s = self._startup_s[self._constraints.unit_of(batch.running)]
            age_s, current_s = batch.running_since - batch.began, time.monotonic() - batch.running_since
            mean_s = (age_s - batch.startup_s) / max(len(batch.started) - 1, 1)
            if current_s > max(startup_s / 2, _OUTLIER * mean_s, _LEAST_GAIN_S / 4):
                keep = 0  # Slow tests come in groups.
            elif mean_s * left > max(3 * startup_s, _LEAST_GAIN_S) and age_s > 1.5 * batch.startup_s:
                keep = min(left - 1, int((left + idle_workers * startup_s / mean_s) / (idle_workers + 1)))
            else:
                continue
            self._queue.extend(map(_Work, split(batch.give_away(keep), idle_workers)))
            return

    def _judged(self, verdict: Judged, company: Sequence[str]) -> None:
        if (earlier := self._undecided_once.pop(verdict.id, None)) and verdict.outcome is Outcome.PASSED:
            reason = "it did not pass, in a process that then died; in a fresh one it passes"
            verdict = Judged(verdict.id, Outcome.FAILED, reason, earlier.detail)
        doubt = self.doubts.pop(verdict.id, None)
        has_recovered = doubt and verdict.outcome in HARMLESS and verdict.outcome is not doubt.outcome
        if has_recovered:
            company = self._first_company.get(verdict.id, company)
        if trouble := self._constraints.record(verdict):
            self._trouble(trouble)
        if verdict.id not in self._constraints.fixtures:
            self._settled(Settled(verdict, company, doubt if has_recovered else None))

    def _doubted(self, verdict: Judged, after: str) -> None:
        if verdict.id in self.doubts:
            self._doubted_twice.add(verdict.id)
        self.doubts[verdict.id] = dataclasses.replace(verdict, reason=after)

    def _undecided(self, event: Undecided) -> None:
        """Have a test run again, to tell a skip from a failure. That run cannot turn either into a pass."""
        if event.id in self._doubted_twice and event.id in self._undecided_once:
            self._closed.add(event.id)
            self._judged(Judged(event.id, Outcome.FAILED, "it did not pass, and its process died", event.detail), ())
        elif event.id in self._undecided_once:
            self._doubted_twice.add(event.id)
        else:
            self._undecided_once[event.id] = event

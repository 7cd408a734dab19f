"""Hand batches to workers until every test has exactly one outcome."""

import collections
import dataclasses
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from kernelproof.errors import SetupError
from kernelproof.results.outcome import HARMLESS, Outcome
from kernelproof.runner.batch import Batch, Limits, Sink
from kernelproof.runner.driver import TICK_S, Driver, Judged, Place, Trouble, Undecided, split
from kernelproof.runner.pool import Pool
from kernelproof.runner.slots import Slot, disk_errors

_LEAST_GAIN_S = 2.0  # A takeover costs a new process, so it must be worth that.
_OUTLIER = 4  # Times the mean duration, for a test to count as slow.


@dataclass(frozen=True, slots=True)
class Finding:
    verdict: Judged
    was_alone: bool  # No other test had run in its process.
    followed: Judged | None = None  # How it ended in a process where another test had failed, and which.


@dataclass(frozen=True, slots=True)
class Crew:
    slots: Sequence[Slot]
    limits: Limits
    tick: Callable[[], None]  # Called between rounds. It may raise to end the run.
    takeover: bool = True  # Idle workers take the end of a busy one's batch, where its driver can shorten one.
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)  # On top of a slot's.
    longest_batch_s: float = math.inf  # Then a pytest process leaves its later files to a fresh one, as a takeover.


class Supervisor:
    def __init__(
        self,
        driver: Driver,
        crew: Crew,
        startup_s: float,
        found: Callable[[Finding], None],
        trouble: Callable[[Trouble], None],
        *,
        running: Callable[[Sequence[str]], None] = lambda tests: None,
    ) -> None:
        """Set up the supervision of one suite.

        In a gtest or pytest suite, `running` is called with the tests of every process that has not yet ended
        cleanly. A resumed run repeats those, so that their tear-down is seen.
        """
        self._running = running
        self._driver = driver
        self._crew = crew
        self._startup_s = startup_s
        self._found = found
        self._sink = Sink(self._judged, self._doubted, self._undecided, trouble)
        self._queue: collections.deque[list[str]] = collections.deque()
        self._active: dict[Slot, Batch] = {}
        self._pool = Pool([], len(crew.slots), largest=1)
        self.doubts: dict[str, Judged] = {}  # How each ended; its reason is the test that it followed.
        self._doubted_twice: set[str] = set()
        self._unclear: dict[str, Undecided] = {}
        self._closed: set[str] = set()  # Judged here, though their batch hands them back.
        self._in_doubted_batches: set[str] = set()  # A failure that is in doubt may be that of their tear-down.

    def run(self, tests: Sequence[str]) -> None:
        """In large batches, since each process pays the start-up."""
        workers = len(self._crew.slots)
        if self._driver.can_shorten:
            self._queue.extend(self._driver.deal(tests, workers))
        else:
            self._pool = Pool(tests, workers, self._driver.largest_batch(self._startup_s) or len(tests))
        self._work(lambda: True)

    def run_alone(self, tests: Iterable[str], go_on: Callable[[], bool]) -> None:
        """Each in a process of its own, for as long as `go_on` says."""
        self._queue.extend([test] for test in tests)
        self._work(go_on)

    def _work(self, go_on: Callable[[], bool]) -> None:
        try:
            while self._queue or self._pool or self._active:
                if not go_on():
                    self._queue.clear()
                idle = [slot for slot in self._crew.slots if slot not in self._active]
                if self._pool and len(idle) > len(self._queue):
                    self._queue.extend(self._pool.take(len(idle) - len(self._queue), self._startup_s))
                elif idle and not self._queue and self._crew.takeover and self._driver.can_shorten:
                    self._balance(idle)
                self._shorten_long_batches()
                for slot in idle[: len(self._queue)]:
                    self._launch(slot)
                time.sleep(TICK_S)
                now = time.monotonic()
                for slot, batch in list(self._active.items()):
                    if not batch.poll(now):
                        self._retire(slot)
                        self._tell_running()
                self._crew.tick()
        finally:
            for batch in self._active.values():
                batch.session.child.kill()
            for slot in list(self._active):
                self._retire(slot)

    def _launch(self, slot: Slot) -> None:
        if (place := slot.take(lock_gpu=not self._driver.locks_gpu)) is None:
            return
        tests = self._queue.popleft()
        try:
            with disk_errors():
                session = self._driver.start(
                    tests, Place({**place.environment, **self._crew.environment}, place.folder)
                )
        except SetupError:
            slot.release()
            raise
        self._active[slot] = Batch(session, tests, self._crew.limits, self._sink, time.monotonic())
        self._tell_running()

    def _tell_running(self) -> None:
        if self._driver.is_foreign:  # Kernel cases have no tear-down.
            held = [test for batch in self._active.values() for test in batch.tests]
            self._running([*held, *self._in_doubted_batches])

    def _shorten_long_batches(self) -> None:
        """Let a pytest process that has run for long end with its file, since a resumed run repeats all of it."""
        if not (self._driver.is_foreign and self._driver.can_shorten and self._crew.takeover):
            return
        for batch in self._active.values():
            if batch.startup_s is None or batch.is_ending or not batch.unstarted():
                continue
            if time.monotonic() - batch.began - batch.startup_s > self._crew.longest_batch_s:
                self._queue.extend(split(batch.give_away_later_files(), 1))

    def _retire(self, slot: Slot) -> None:
        batch = self._active.pop(slot)
        batch.session.close()
        slot.release()
        if batch.startup_s is not None:
            self._pool.record(batch.started_count, time.monotonic() - batch.began - batch.startup_s)
        self._startup_s = batch.startup_s or self._startup_s
        if not self.doubts:
            self._in_doubted_batches.clear()
        elif not self.doubts.keys().isdisjoint(batch.tests):
            self._in_doubted_batches.update(batch.tests)
        left = [test for test in batch.unjudged if test not in self._closed]
        # Doubted again and again, as when verdicts come only at a process's end, a test would cost a batch each time.
        alone = {test for test in left if test in self._doubted_twice}
        self._queue.extendleft([test] for test in left if test in alone)
        if rest := [test for test in left if test not in alone]:
            self._queue.appendleft(rest)

    def _balance(self, slots: Sequence[Slot]) -> None:
        """Take work from a worker that will be busy for longer than a new process takes to start."""
        now, idle = time.monotonic(), len(slots)
        for batch in sorted(self._active.values(), key=Batch.unstarted, reverse=True):
            if batch.running is None or batch.startup_s is None or not (left := batch.unstarted()):
                continue
            current_s = now - batch.running_since
            mean_s = (batch.running_since - batch.began - batch.startup_s) / max(batch.started_count - 1, 1)
            if current_s > max(self._startup_s / 2, _OUTLIER * mean_s, _LEAST_GAIN_S / 4):
                keep = 0  # Slow tests come in groups.
            elif (
                mean_s * left > max(3 * self._startup_s, _LEAST_GAIN_S)
                and batch.running_since - batch.began > 1.5 * batch.startup_s
            ):
                keep = min(left - 1, int((left + idle * self._startup_s / mean_s) / (idle + 1)))
            else:
                continue
            self._queue.extend(split(batch.give_away(keep), idle))
            return

    def _judged(self, verdict: Judged, was_alone: bool) -> None:
        if (earlier := self._unclear.pop(verdict.id, None)) and verdict.outcome is Outcome.PASSED:
            reason = "it did not pass, in a process that then died; in a fresh one it passes"
            verdict = Judged(verdict.id, Outcome.FAILED, reason, earlier.detail)
        doubt = self.doubts.pop(verdict.id, None)
        changed = doubt and verdict.outcome in HARMLESS and verdict.outcome is not doubt.outcome
        self._found(Finding(verdict, was_alone, doubt if changed else None))

    def _doubted(self, verdict: Judged, after: str) -> bool:
        if verdict.id in self.doubts:
            if verdict.outcome in HARMLESS:  # Skipped twice, it is a skip.
                return False
            self._doubted_twice.add(verdict.id)
        self.doubts[verdict.id] = dataclasses.replace(verdict, reason=after)
        return True

    def _undecided(self, event: Undecided) -> None:
        """Only another run can tell a skip from a failure. It cannot turn either into a pass."""
        if event.id not in self._doubted_twice:
            if event.id in self._unclear:
                self._doubted_twice.add(event.id)
            self._unclear.setdefault(event.id, event)
            return
        self._closed.add(event.id)
        self._judged(Judged(event.id, Outcome.FAILED, "it did not pass, and its process died", event.detail), True)

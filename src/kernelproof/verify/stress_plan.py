"""Which stress each call of a variant gets."""

import time

from kernelproof.devices.stress import Stress, Stressor

_LEAST_PATIENCE_S, MOST_PATIENCE_S = 1e-3, 50e-3
_FIRST = Stress.WAIT_BEFORE | Stress.COUNT_ALLOCATIONS
_HIDDEN_STATE = Stress.DELAY | Stress.DIRTY_SHARED
_SCRATCH = Stress.DIRTY_SCRATCH | Stress.COUNT_ALLOCATIONS


class StressPlan:
    """The first call is left in peace, since it may compile or tune, and shows whether the kernel needs scratch memory.

    The second runs under load, and the third has a delay and dirty memory. What has not worked there is tried once
    more. Further calls of the repeated pass run under load.
    """

    def __init__(self) -> None:
        self.latest = Stress.NONE
        self.patience_s = MOST_PATIENCE_S  # How long the host may take to queue a call.
        self.was_delayed = True  # Unless the latest delay has run out too early.
        self._due = [_FIRST, Stress.LOAD, _HIDDEN_STATE]
        self._started = 0.0

    @property
    def is_complete(self) -> bool:
        return not self._due

    def next(self, stressor: Stressor, *, in_repeated_pass: bool) -> Stress:
        """Further calls under load have it for as long as a whole call takes, which a user who repeats can afford."""
        now, usual = time.perf_counter(), Stress.LOAD if in_repeated_pass else Stress.NONE
        if in_repeated_pass and Stress.DIRTY_SHARED in self.latest and not stressor.load_s:
            stressor.load_s = min(now - self._started, MOST_PATIENCE_S)
        self.latest, self._started = self._due.pop(0) if self._due else usual, now
        return self.latest

    def record(self, stressor: Stressor, returned_outputs: int) -> None:
        """Take note of how the latest call was queued."""
        self.patience_s = min(2 * (time.perf_counter() - self._started) + _LEAST_PATIENCE_S, MOST_PATIENCE_S)
        if self.latest is _FIRST and stressor.allocations > returned_outputs:
            self._due[-1] |= _SCRATCH

    def record_end(self, stressor: Stressor) -> None:
        """Take note of whether the latest call's stress has worked, now that its result is there."""
        if Stress.DELAY in self.latest:
            self.was_delayed = not stressor.delay_ran_out()
        if Stress.DIRTY_SHARED in self.latest:
            # The first launch of any kernel makes all streams wait for one another, and so uses the delay up.
            again = Stress.NONE if self.was_delayed else Stress.DELAY
            if Stress.DIRTY_SCRATCH in self.latest and stressor.got_fresh_memory:
                again |= Stress.DIRTY_SCRATCH
            if again:
                self._due.append(again)

"""Size the batches of a program that cannot be told to stop early.

Such a process must run its whole batch to reach its tear-down, so no work can be taken back from it. The workers
still end together, because each batch is an even sample of the suite, and the batches shrink towards the end.
A lone worker needs no balance. Its batches are sized by time, so that a stopped run loses little.
"""

import math
from collections.abc import Sequence

from kernelproof.runner.driver import split

# Multiples of this fill the interval from 0 to 1 evenly. No half of it gets three tests in a row, nor three that
# alternate with others, as those of a parameter with two values do.
_STEP = (math.sqrt(13) - 3) / 2
_ASSUMED_TEST_S = 0.1  # Until a batch has shown what a test takes.
_LEAST_STARTUPS = 4  # A batch should run for at least as long as this many start-ups.
_FIRST_BATCH = 100  # Of a lone worker, to learn what a test takes.
LONGEST_BATCH_S = 600  # A resumed run repeats the batch that was stopped.
_EVEN_SAMPLE = 5000  # Samples of this many tests take about equally long, so a second start-up would not pay.


class Pool:
    """The tests that no worker has been given yet."""

    def __init__(self, tests: Sequence[str], workers: int, largest: int) -> None:
        self._tests = _spread(tests) if workers > 1 else list(tests)
        self._workers = workers
        self._largest = largest  # A longer filter would cost more than another start-up.
        self._timed_tests = 0
        self._timed_s = 0.0

    def __len__(self) -> int:
        return len(self._tests)

    def record(self, tests: int, duration_s: float) -> None:
        """Note how long a batch took, without its start-up."""
        self._timed_tests += tests
        self._timed_s += duration_s

    def take(self, idle_workers: int, startup_s: float) -> list[list[str]]:
        """Hand out at most one batch for each idle worker."""
        size = self._batch_size(startup_s)
        count = size * idle_workers
        taken, self._tests = self._tests[:count], self._tests[count:]
        return split(taken, idle_workers)

    def _batch_size(self, startup_s: float) -> int:
        share = math.ceil(len(self._tests) / self._workers)
        test_s = max(self._timed_s / self._timed_tests, 1e-6) if self._timed_tests else _ASSUMED_TEST_S
        worth_a_startup = min(math.ceil(_LEAST_STARTUPS * startup_s / test_s), self._largest)
        if self._workers == 1:
            wanted = math.ceil(LONGEST_BATCH_S / test_s) if self._timed_tests else _FIRST_BATCH
            size = min(max(wanted, worth_a_startup), self._largest)
            return size if share > 2 * size else share
        if share > 1.5 * self._largest:
            return self._largest
        if not self._timed_tests and share >= _EVEN_SAMPLE:
            return share
        return max(math.ceil(share / 2), worth_a_startup)


def _spread(tests: Sequence[str]) -> list[str]:
    """Reorder the tests so that every stretch samples the whole suite evenly. Slow tests are often neighbours."""
    order = sorted(range(len(tests)), key=lambda index: index * _STEP % 1)
    return [tests[index] for index in order]

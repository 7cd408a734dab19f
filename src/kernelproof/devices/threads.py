"""A few threads for the host's work on the blocks of large arrays. NumPy lets go of the interpreter's lock for that."""

import functools
import itertools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from kernelproof.targets.host import usable_cpus

T = TypeVar("T")
R = TypeVar("R")

_MOST_THREADS = 8  # More only queue for the interpreter's lock and the memory bus.
_FEWEST_BLOCKS_PER_THREAD = 2


def in_threads(work: Callable[[T], R], blocks: Sequence[T]) -> list[R]:
    """Work on blocks that are independent of each other. The calling thread takes its share."""
    pool, most_threads = _pool(os.getpid())
    threads = min(most_threads, len(blocks) // _FEWEST_BLOCKS_PER_THREAD)
    if threads <= 1:
        return [work(block) for block in blocks]
    results: dict[int, R] = {}
    numbers = itertools.count()  # Shared, so that a thread which starts late just takes fewer blocks.

    def take_blocks() -> None:
        while (number := next(numbers)) < len(blocks):
            results[number] = work(blocks[number])

    helpers = [pool.submit(take_blocks) for _ in range(threads - 1)]
    take_blocks()
    for helper in helpers:
        helper.result()
    return [results[number] for number in range(len(blocks))]


@functools.cache
def _pool(process: int) -> tuple[ThreadPoolExecutor, int]:
    """Each process has its own, since a forked child inherits a pool but not its threads."""
    threads = min(usable_cpus(), _MOST_THREADS)
    return ThreadPoolExecutor(threads, thread_name_prefix="kernelproof"), threads

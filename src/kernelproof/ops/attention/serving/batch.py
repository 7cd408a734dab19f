"""The sequences of one call: their lengths, the keys that each query sees, and their pages. The host plans these.

Each sequence has a *code*, and holds the first keys of that code's table. Sequences with the same code and the same
lengths are copies of each other. The queries of the distinct ones are the *rows* of their code, and lie end to end.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernelproof.devices.numpy_arrays import HOST
from kernelproof.ops.attention.serving.fp8_range import EVERY_CODE
from kernelproof.ops.attention.serving.problem import Serving
from kernelproof.ops.sample import Sample

Integers = NDArray[np.integer[Any]]


class Batch(NamedTuple):
    # For each sequence:
    codes: Integers
    queries: Integers
    keys: Integers
    first_rows: Integers  # Counted through all codes.
    # For each code and row, the first key that it sees and the one after the last. Rows that fill up a code see none.
    low: Integers
    high: Integers
    cached: Integers  # The keys of its sequence that come before those of the queries.
    prefix: int  # So many first keys are the same in all codes.


class Cache(NamedTuple):
    """The pages of one call. Each is a copy of one of the table's pages, of which the last holds only poison."""

    block_table: Integers
    copied: Integers  # For each page of the cache.
    # For each page of the table:
    codes: Integers
    first_keys: Integers
    filled: Integers  # Its slots that hold a key.


def draw_batch(problem: Serving, sample: Sample, code_count: int) -> Batch:
    lengths, generator = np.array(problem.lengths), np.random.default_rng(sample.next_key())
    kinds = generator.permutation(problem.batch) % len(lengths)
    codes = sample.index_map("batch", problem.batch, code_count, xp=HOST).map.astype(np.int64)
    distinct, copied = np.unique(codes * len(lengths) + kinds, return_inverse=True)
    code, (queries, keys) = distinct // len(lengths), lengths[distinct % len(lengths)].T

    starts = np.cumsum(queries) - queries
    in_code = starts - starts[np.searchsorted(code, code)]
    row_count = int((in_code + queries).max())
    first_rows = code * row_count + in_code
    sequence = np.repeat(np.arange(len(distinct)), queries)
    position = np.arange(len(sequence)) - starts[sequence]
    ranges = np.zeros((3, code_count * row_count), np.int64)
    seen = seen_keys(problem, position, queries[sequence], keys[sequence])
    ranges[:, first_rows[sequence] + position] = *seen, (keys - queries)[sequence]
    low, high, cached = ranges.reshape(3, code_count, row_count)

    prefix = 0
    # Every second call has shared pages, unless they would mix the magnitudes of two codes.
    if problem.page and sample.call.number % 2 and sample.call.distribution != EVERY_CODE:
        prefix = -(-(problem.kv_len // problem.page) // 4) * problem.page
    return Batch(codes, queries[copied], keys[copied], first_rows[copied], low, high, cached, prefix)


def draw_cache(problem: Serving, sample: Sample, batch: Batch) -> Cache:
    """Deal out shuffled pages. Two sequences in three share the whole pages of the prefix."""
    size, width, code_count = problem.page, problem.pages_of_longest, len(batch.low)
    entry, (whole, rest) = np.arange(width), np.divmod(batch.keys[:, None], size)
    shuffled = np.random.default_rng(sample.next_key()).permutation(problem.pages)

    is_whole, is_used = entry < whole, entry < whole + (rest > 0)
    is_shared = is_whole & (entry < batch.prefix // size) & (np.arange(problem.batch)[:, None] % 3 < 2)
    is_own = is_used & ~is_shared
    # The shared pages are dealt first. The last page is never dealt, and unused entries point to it.
    places = np.where(is_shared, entry, -1)
    places[is_own] = is_shared.any(0).sum() + np.arange(is_own.sum())
    block_table = shuffled[places]

    # The table has each code's whole pages, then each distinct partial one, and then the poison.
    ends, partial = np.unique(batch.codes * (problem.kv_len + 1) + batch.keys, return_inverse=True)
    end_codes, end_keys = np.divmod(ends, problem.kv_len + 1)
    codes = np.concatenate([np.arange(code_count).repeat(width), end_codes, [0]])
    first_keys = np.concatenate([np.tile(entry * size, code_count), end_keys // size * size, [0]])
    filled = np.concatenate(
        [np.tile(np.minimum(problem.kv_len - entry * size, size), code_count), end_keys % size, [0]]
    )
    sources = np.where(is_whole, batch.codes[:, None] * width + entry, code_count * width + partial[:, None])
    sources = np.where(is_shared, entry, sources)
    copied = np.full(problem.pages, len(codes) - 1)
    copied[block_table[is_used]] = sources[is_used]
    return Cache(block_table, copied, codes, first_keys, filled)


def seen_keys(problem: Serving, position: Integers, queries: Integers, keys: Integers) -> tuple[Integers, Integers]:
    """The first key that each query sees, and the one after the last."""
    own = position if problem.causal == "1" else position + keys - queries
    high = keys if problem.causal == "0" else np.clip(own + 1, 0, keys)
    return np.zeros_like(own) if problem.window is None else np.clip(own - problem.window, 0, high), high

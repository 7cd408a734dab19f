"""Keeps solved tables for later checks with the same seed, since the cases of a suite share most of them."""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_MOST_BYTES = 128 << 20
_ENTRY_BYTES = 2048  # The Python objects of an entry, which outweigh the data of a tiny one.

_entries: dict[Hashable, tuple[Any, int]] = {}  # Each with its size, and the oldest first.
_total_bytes = 0
_seed: int | None = None
_lock = threading.Lock()


def use_seed(seed: int) -> None:
    """Drop what belongs to another seed. Its memory then serves again, and need not come from the driver."""
    global _seed
    if seed != _seed:
        clear()
        _seed = seed


def clear() -> None:
    global _total_bytes
    with _lock:
        _entries.clear()
        _total_bytes = 0


def cached(function: F) -> F:
    """Keep a function's results, by its arguments."""

    @functools.wraps(function)
    def look_up(*arguments: Any) -> Any:
        return kept((function, arguments), lambda: function(*arguments))

    return look_up  # type: ignore[return-value]


def kept(key: Hashable, make: Callable[[], T]) -> T:
    """The entry for a key, which must include the seed. An entry has `nbytes`, or is a tuple of such."""
    found: tuple[T, int] | None = _entries.get(key)
    return _keep(key, make()) if found is None else found[0]


def _keep(key: Hashable, value: T) -> T:
    global _total_bytes
    parts: tuple[Any, ...] = value if isinstance(value, tuple) else (value,)
    entry = value, sum([part.nbytes + _ENTRY_BYTES for part in parts if part is not None])
    with _lock:
        if entry[1] <= _MOST_BYTES and _entries.setdefault(key, entry) is entry:
            _total_bytes += entry[1]
        while _total_bytes > _MOST_BYTES:
            _total_bytes -= _entries.pop(next(iter(_entries)))[1]
    return value

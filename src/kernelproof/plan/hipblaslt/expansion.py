"""Multiply an entry out: first its lists of rows, one after another, then all its plain lists at once."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kernelproof.errors import InputError
from kernelproof.plan.case import MOST_CASES

Values = dict[str, Any]
Axes = dict[str, Sequence[Any]]
_RANGE = re.compile(r"\s*(-?[0-9]{1,18})\s*\.\.\s*(-?[0-9]{1,18})\s*(?:\.\.\s*(-?[0-9]{1,18})\s*)?")
_GROUPED, _SIZES = "grouped_gemm", "matrix_size"
_MOST_STEPS = 200
_MOST_KINDS = 10_000  # Rows that differ only in their values are of one kind.
_MOST_MEMBERS = 4096  # More than any array of a schema holds.


def is_plain(value: object) -> bool:
    return not isinstance(value, list | dict) and not (
        isinstance(value, str) and ".." in value and _range(value) is not None
    )


class Expander:
    def __init__(self, tables: Mapping[str, Any]) -> None:
        self._row_lists = [
            next(iter(each.items())) if isinstance(each, dict) else (each, None)
            for each in _listed(tables.get("Dictionary lists to expand"))
            if isinstance(each, str) or (isinstance(each, dict) and len(each) == 1)
        ]
        self._kept = [each for each in _listed(tables.get("Lists to not expand")) if isinstance(each, str)]
        self._functions = tables["Functions"] if isinstance(tables.get("Functions"), dict) else {}
        self._visits = 0
        self._measured: dict[int, tuple[list[Any], int, bool]] = {}  # By id, with the list that keeps the id taken.

    def count(self, entry: Values, steps: int = 0) -> int:
        """Without making them. An empty list counts as one, and counting stops past the limit."""
        self._visits = self._visits + 1 if steps else 0
        if self._visits > _MOST_KINDS:
            raise InputError(
                f"its rows combine in more kinds than the limit of {_MOST_KINDS:,}; give them the same keys"
            )
        if steps > _MOST_STEPS:
            raise InputError(f"its rows nest deeper than the limit of {_MOST_STEPS}; flatten them")
        if (step := self._step(entry)) is None:
            return math.prod(max(self._measure(value)[0], 1) for value in self._split(entry)[1].values())
        rest, rows = step
        alike: dict[object, list[Values]] = {}
        for row in rows:
            alike.setdefault(tuple(map(self._outline, row.items())), []).append(row)
        total = 0
        for group in alike.values():
            if (total := total + len(group) * self.count(rest | group[0], steps + 1)) > MOST_CASES:
                break
        return max(total, 1)

    def blocks(self, entry: Values) -> Iterator[tuple[Values, Axes]]:
        """Each stands for the product of its axes, the first varying slowest, on top of its fixed values."""
        if (step := self._step(entry)) is None:
            fixed, lists = self._split(entry)
            yield fixed, {key: list(_leaves(lists[key])) for key in sorted(lists)}
        else:
            for row in step[1]:
                yield from self.blocks(step[0] | row)

    def _step(self, entry: Values) -> tuple[Values, list[Values]] | None:
        """What is left of the entry, and the rows to lay over it. None once only plain lists are left."""
        for key, partner in self._row_lists:
            value = entry.get(key)
            if partner is not None:
                if isinstance(value, dict):
                    return entry, [{key: name, str(partner): value[name]} for name in sorted(value)]
            elif isinstance(value, list | dict) and not (key == _SIZES and entry.get(_GROUPED)):
                return _without(entry, key), _rows(key, value)
        for key, value in entry.items():
            # These decide how the rest is read, so they are unrolled before it.
            deciding = key == _GROUPED or key.endswith("_function")
            if isinstance(value, list) and key in self._kept:
                continue
            if (deciding and not is_plain(value) and not isinstance(value, dict)) or (
                isinstance(value, list) and self._measure(value)[1] and not (key == _SIZES and entry.get(_GROUPED))
            ):
                if self._measure(value)[0] > MOST_CASES:
                    raise InputError(f"{key} has more values than the limit of {MOST_CASES:,} cases; shorten it")
                return entry, [{key: leaf} for leaf in _leaves(value)]
            if deciding and key != _GROUPED:
                row = self._functions.get(str(value)) or {"function": str(value).rpartition(key[:-8])[2]}
                return _without(entry, key), [_without(each, key) for each in _rows("Functions", row)]
        return None

    def _split(self, entry: Values) -> tuple[Values, Values]:
        fixed = dict(entry)
        if fixed.get(_GROUPED):
            fixed |= _members(fixed.pop(_SIZES, None), fixed)
        lists = {}
        for key, value in fixed.items():
            if isinstance(value, dict) or (key in self._kept and isinstance(value, list)):
                fixed[key] = _frozen(value)
            elif not is_plain(value):
                lists[key] = value
        return fixed, lists

    def _measure(self, value: object) -> tuple[int, bool]:
        """How many values it unrolls to, and whether a mapping is among them."""
        if not isinstance(value, list):
            numbers = _range(value) if isinstance(value, str) else None
            return 1 if numbers is None else len(numbers), isinstance(value, dict)
        if id(value) not in self._measured:
            parts = [self._measure(each) for each in value]
            self._measured[id(value)] = value, sum(size for size, _ in parts), any(rows for _, rows in parts)
        return self._measured[id(value)][1:]

    def _outline(self, item: tuple[str, object]) -> object:
        """Equal for two values that lead to the same number of cases."""
        key, value = item
        size, has_rows = self._measure(value)
        return key, size, id(value) if has_rows or key == _GROUPED or key.endswith("_function") else 0


def _range(text: str) -> range | None:
    if not (match := _RANGE.fullmatch(text)):
        return None
    if match[3] and not int(match[3]):
        raise InputError(f"the range {text} has a step of 0; give another")
    return range(int(match[1]), int(match[2]) + 1, int(match[3] or 1))


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list):
        for each in value:
            yield from _leaves(each)
    else:
        numbers = _range(value) if isinstance(value, str) and ".." in value else None
        yield from [value] if numbers is None else numbers


def _frozen(value: Any) -> Any:
    """Hashable. No field takes a mapping, so its text will do for the error."""
    return tuple(map(_frozen, value)) if isinstance(value, list) else "{...}" if isinstance(value, dict) else value


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _without(entry: Values, key: str) -> Values:
    return {name: value for name, value in entry.items() if name != key}


def _rows(key: str, value: Any) -> list[Values]:
    if not all(isinstance(row, dict) for row in _listed(value)):
        raise InputError(f"each row of {key} must be a mapping, such as {{M: 128, N: 128}}")
    return _listed(value)


def _members(sizes: Any, entry: Values) -> Values:
    """Read the sizes of a grouped GEMM as the members of one case."""
    if isinstance(sizes, list | dict):
        members = [tuple(row.get(key, entry.get(key)) for key in "MNK") for row in _rows(_SIZES, sizes)]
    else:
        axes = [_listed(entry[key]) if key in entry else [None] for key in "MNK"]
        members = list(itertools.islice(itertools.product(*axes), _MOST_MEMBERS))
    return {key: _frozen([member[axis] for member in members]) for axis, key in enumerate("MNK")}

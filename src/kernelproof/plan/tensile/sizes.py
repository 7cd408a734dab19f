"""The sizes that `Exact` and `Range` stand for. Their order is M, N, batch, K, then ldd, ldc, lda and ldb."""

import bisect
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeGuard

from kernelproof.errors import InputError, unknown
from kernelproof.plan.case import MOST_CASES

_LEADING = ("ldd", "ldc", "lda", "ldb")


@dataclass(frozen=True, slots=True)
class _Steps:
    """Each step is `growth` larger than the one before."""

    low: int
    step: int
    growth: int
    high: int

    def __len__(self) -> int:
        return bisect.bisect_right(range(MOST_CASES + 1), self.high, key=self._at)

    def __iter__(self) -> Iterator[int]:
        return map(self._at, range(len(self)))

    def _at(self, index: int) -> int:
        return self.low + index * self.step + self.growth * index * (index - 1) // 2


@dataclass(frozen=True, slots=True)
class Sizes:
    axes: dict[str, _Steps | str]  # Text names the axis that this one equals.
    extra: dict[str, int]  # Strides. A leading dimension among them is not raised to the least.

    def count(self) -> int:
        return math.prod(max(len(axis), 1) for axis in self.axes.values() if isinstance(axis, _Steps))

    def __iter__(self) -> Iterator[dict[str, int]]:
        free = {name: axis for name, axis in self.axes.items() if isinstance(axis, _Steps)}
        for combination in itertools.product(*free.values()):
            sizes = dict(zip(free, combination, strict=True))
            for name, axis in self.axes.items():
                if isinstance(axis, str):
                    sizes[name] = sizes[axis]
            yield sizes | self.extra


def read_sizes(kind: str, value: Any, *, batched: bool) -> Sizes:
    names = ("m", "n", "batch_count", "k") if batched else ("m", "n", "k")
    if kind == "Range":
        return _range(value, names)
    if kind != "Exact":
        raise unknown("kind of size", kind, ["Exact", "Range"])
    given = value if isinstance(value, dict) else {"sizes": value}
    numbers = given.get("sizes")
    if not _are_integers(numbers) or len(numbers) not in (len(names), len(names) + len(_LEADING)):
        raise InputError(f"Exact takes [{', '.join(names)}], which {', '.join(_LEADING)} may follow")
    pairs = zip((*names, *_LEADING), numbers, strict=False)
    axes: dict[str, _Steps | str] = {
        name: _Steps(size, 1, 0, size) for name, size in pairs if size >= 0 or name in names
    }
    extra: dict[str, int] = {}
    for key, strides in given.items():
        if key not in ("sizes", "count"):
            if key[:-1] != "strides" or key[-1] not in "ABCD" or not _are_integers(strides):
                raise InputError(f"{key}: expected stridesA to stridesD, each a list of whole numbers")
            keys = (each + key[-1].lower() for each in ("inc", "ld", "stride_"))
            extra |= {name: stride for name, stride in zip(keys, strides, strict=False) if stride >= 0}
    return Sizes(axes, extra)


def _range(items: Any, names: tuple[str, ...]) -> Sizes:
    if not isinstance(items, list) or not 0 < len(items) <= len(names) + len(_LEADING):
        raise InputError(f"Range takes a list with an item for each of {', '.join(names)}")
    axes: dict[str, _Steps | str] = {}
    for name, item in zip((*names, *_LEADING), items + [0] * (len(names) - len(items)), strict=False):
        if isinstance(item, int) and 0 <= item < len(axes):
            axes[name] = list(axes)[item]
            continue
        if not _are_integers(item) or not 1 <= len(item) <= 4:
            raise InputError(f"{name} of a Range is [size], [low, high], [low, step, high], or an earlier index")
        step = item[1] if len(item) > 2 else item[0] if len(item) == 2 else 1
        growth = item[2] if len(item) == 4 else 0
        if min(step, growth) < 0 or not (step or growth):
            raise InputError(f"{name} of this Range would never end; give it a step above 0")
        axes[name] = _Steps(item[0], step, growth, item[-1])
    return Sizes(axes, {})


def _are_integers(value: Any) -> TypeGuard[list[int]]:
    return isinstance(value, list) and all(isinstance(each, int) for each in value)

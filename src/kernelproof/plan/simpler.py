"""The problems that are one step simpler than a given one. It knows an operation only by its keys."""

import contextlib
import functools
import re
from collections.abc import Iterable, Iterator, Mapping

from kernelproof.errors import InputError
from kernelproof.ops import REGISTRY
from kernelproof.ops.base import Problem

_SEPARATOR = re.compile(r"([x+])")


def changed(problem: Problem, changes: Mapping[str, str | None]) -> Problem | None:
    """Change some keys, where None leaves one out. If that contradicts one other key, that goes too."""
    fields = {key: value for key, value in {**problem.fields(), **changes}.items() if value is not None}
    for other in (None, *(key for key in fields if key not in changes and key != "dtype")):
        with contextlib.suppress(InputError):
            simpler = _from_fields(problem, {key: value for key, value in fields.items() if key != other})
            return None if simpler == problem else simpler
    return None


def with_value(problem: Problem, key: str, value: str) -> Problem | None:
    """Change one key, and no other but those that follow from it. None if that is not valid, or changes nothing."""
    for fields in (problem.fields(), _needed_fields(problem)):
        with contextlib.suppress(InputError):
            other = _from_fields(problem, {**fields, key: value})
            return None if other == problem else other
    return None


@functools.lru_cache(maxsize=1)
def _needed_fields(problem: Problem) -> dict[str, str]:
    """The keys of its id without those that the others imply, as a matmul's groups imply m."""
    needed = problem.fields()
    for key in problem.fields():
        others = {name: value for name, value in needed.items() if name != key}
        with contextlib.suppress(InputError):
            if problem.from_fields(others) == problem:
                needed = others
    return needed


def _from_fields(problem: Problem, fields: Mapping[str, str]) -> Problem:
    """Build a problem of the same operation from other fields.

    The fields choose its kind anew, so a grouped matmul becomes a plain one if they leave out `groups`.
    """
    if problem.op.has_torch_reference:
        return problem.from_fields(fields)
    return REGISTRY[problem.name].problem(fields)


def may_shrink_to(problem: Problem, small: Problem, keys: Iterable[str]) -> bool:
    """Whether a problem has each of these keys of a small one, and is at least as large in those that are sizes."""
    values, sized = problem.fields(defaults=True), size_keys(small)
    for key in keys:
        if key in sized:
            sizes, least = [int(size) for size in re.findall(r"\d+", values.get(key, ""))], sizes_of(small, key)
            if max(sizes, default=-1) < max(least) or (0 in least and 0 not in sizes):
                return False
        elif key not in problem.fields():
            return False
    return True


def size_keys(problem: Problem) -> list[str]:
    """The keys that take any whole number, and no other."""

    def takes(key: str, value: str) -> bool:
        try:
            return problem.op.canonical(key, value) == value
        except InputError:
            return False

    return [key for key in problem.fields() if takes(key, "7") and not takes(key, "0.5") and key != "backward"]


def sizes_of(problem: Problem, key: str) -> list[int]:
    """A value such as 3x5 has several."""
    return [int(part) for part in _SEPARATOR.split(problem.fields().get(key, ""))[::2] if part]


def resized(problem: Problem, key: str, axis: int, size: int) -> Problem | None:
    parts = _SEPARATOR.split(problem.fields()[key])
    parts[2 * axis] = str(size)
    return with_value(problem, key, "".join(parts))


def smaller_sizes(size: int) -> list[int]:
    """Smaller sizes to try, in rising order: whole tiles, one more, and those with the same remainder."""
    tiles = [1 << power for power in range(size.bit_length())]
    sizes = {each for tile in tiles for each in (tile, tile + 1, size % tile, tile + size % tile)}
    return sorted(each for each in {3, *sizes} if 0 < each < size)


def leaps(problem: Problem) -> Iterator[Problem | None]:
    """Steps that change several sizes at once, or their number."""
    sizes = {key: sizes_of(problem, key) for key in size_keys(problem)}
    single = {key: values[0] for key, values in sizes.items() if len(values) == 1 and values[0] > 2}
    for name, divisor in single.items():  # As groups divides the channels.
        multiples = {key: size for key, size in single.items() if size % divisor == 0}
        if len(multiples) > 1:
            is_tied = resized(problem, name, 0, divisor - 1) is None
            for smaller in smaller_sizes(divisor)[1:] if is_tied else [2]:
                yield changed(problem, {key: str(size // divisor * smaller) for key, size in multiples.items()})
    yield from with_one_size_less(problem)
    if len(wanted := problem.differentiated) > 1:
        yield from (changed(problem, {"backward": name}) for name in wanted)


def with_one_size_less(problem: Problem) -> Iterator[Problem | None]:
    """Leave one axis out of values such as 3x5, or one group out of values such as 8+0+16."""
    for separator in "x+":
        lists = {key: sizes_of(problem, key) for key in size_keys(problem) if separator in problem.fields()[key]}
        for axis in range(max(map(len, lists.values()), default=0)):
            kept = {key: [*values[:axis], *values[axis + 1 :]] for key, values in lists.items()}
            yield changed(problem, {key: separator.join(map(str, values)) for key, values in kept.items()})

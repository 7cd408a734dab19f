"""The problems that are one step simpler than a given one. It knows an operation only by its keys."""

import contextlib
import re
from collections.abc import Iterator, Mapping

from kernelproof.errors import InputError
from kernelproof.ops.base import Problem

_SEPARATOR = re.compile(r"([x+])")


def changed(problem: Problem, changes: Mapping[str, str | None]) -> Problem | None:
    """Change some keys, where None leaves one out. If that contradicts one other key, that goes too."""
    fields = {key: value for key, value in {**problem.fields(), **changes}.items() if value is not None}
    for other in (None, *(key for key in fields if key not in changes and key != "dtype")):
        with contextlib.suppress(InputError):
            simpler = problem.from_fields({key: value for key, value in fields.items() if key != other})
            return None if simpler == problem else simpler
    return None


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
    return changed(problem, {key: "".join(parts)})


def smaller_sizes(size: int) -> list[int]:
    """Smaller sizes to try, in rising order: whole tiles, one more, and those with the same remainder."""
    tiles = [1 << power for power in range(size.bit_length())]
    sizes = {each for tile in tiles for each in (tile, tile + 1, size % tile, tile + size % tile)}
    return sorted(each for each in {3, *sizes} if 0 < each < size)


def leaps(problem: Problem) -> Iterator[Problem | None]:
    """Steps that change several sizes at once, or their number."""
    sizes = {key: sizes_of(problem, key) for key in size_keys(problem)}
    single = {key: values[0] for key, values in sizes.items() if len(values) == 1 and values[0] > 2}
    for divisor in single.values():  # As groups divides the channels.
        multiples = {key: size for key, size in single.items() if size % divisor == 0}
        if len(multiples) > 1:
            yield changed(problem, {key: str(size // divisor * 2) for key, size in multiples.items()})
    for separator in "x+":
        lists = {key: values for key, values in sizes.items() if separator in problem.fields()[key]}
        for axis in range(max(map(len, lists.values()), default=0)):
            kept = {key: [*values[:axis], *values[axis + 1 :]] for key, values in lists.items()}
            yield changed(problem, {key: separator.join(map(str, values)) for key, values in kept.items()})
    if len(wanted := problem.differentiated) > 1:
        yield from (changed(problem, {"backward": name}) for name in wanted)

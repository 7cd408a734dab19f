"""The call in which an FP8 cache holds every code, from zero and the subnormals up to the largest.

One feature of a head has one magnitude in all its keys, with random signs. So each magnitude of V decides outputs of
its own, where no larger value hides it. A query's feature is as much smaller as K's is larger, so each magnitude of K
has the same share in the logits.

Both scales are 1. Then K, V and the output fit f16 in whichever order a kernel casts and scales them.
"""

from collections.abc import Iterator
from typing import NamedTuple

from kernelproof.numerics.arrays import Array, Math
from kernelproof.numerics.formats import E4M3, F16, Format
from kernelproof.ops.attention.serving.problem import Serving
from kernelproof.ops.sample import LeftOut

EVERY_CODE = "every code of the FP8 cache"
_MOST_CALLS = 4


class Magnitudes(NamedTuple):
    """The codes without a sign that the features take in turn, from both ends towards the middle."""

    least: Array
    count: Array
    features: Array  # Of a head.
    first_turn: Array


def planned(problem: Serving, columns: int) -> Iterator[str | LeftOut]:
    """Plan the calls that hold every code. `columns` is the number of distinct features in all heads of V."""
    fmt = problem.kv_dtype
    if fmt is None:
        return
    yield from [EVERY_CODE] * _call_count(problem, fmt, columns)
    if _MOST_CALLS * columns < len(_codes(problem, fmt)):
        yield LeftOut(f"some codes in the middle of {fmt}'s range", "V has too few heads and features to hold them all")
    if _has_f16_steps(problem) and fmt.largest > E4M3.largest:
        yield LeftOut(f"the ends of {fmt}'s range", "logits or partials in f16 cannot hold them")


def magnitudes(
    problem: Serving, fmt: Format, heads: int, features: tuple[int, int], call_number: int
) -> list[Magnitudes]:
    """Return the magnitudes of K and of V in one call. `features` is the number of features in a head of each."""
    codes, call = _codes(problem, fmt), call_number % _call_count(problem, fmt, heads * features[1])
    return [Magnitudes(codes.start, len(codes), each, call * heads * each) for each in features]


def magnitude(xp: Math, magnitudes: Magnitudes, head: Array, feature: Array, fmt: Format) -> Array:
    turn = (magnitudes.first_turn + head * magnitudes.features + feature) % magnitudes.count
    code = magnitudes.least + xp.where(turn % 2 == 0, magnitudes.count - 1 - turn // 2, turn // 2)
    return xp.decode(xp.narrow(code, 1), fmt)


def query(xp: Math, ordinary: Array, key: Array, fmt: Format) -> Array:
    """A feature of a query that meets this magnitude of K. It is a normal number of `fmt`."""
    size = xp.clip(abs(ordinary) / xp.where(key == 0, 1.0, key), fmt.smallest_normal, fmt.largest / 2)
    return xp.where(ordinary < 0, -size, size)


def _codes(problem: Serving, fmt: Format) -> range:
    least, largest = fmt.smallest_normal if problem.subnormals == "flush" else 0.0, fmt.largest
    if _has_f16_steps(problem) and largest > E4M3.largest:
        least, largest = E4M3.smallest, E4M3.largest
    return range(int(fmt.encode(least)), int(fmt.encode(largest)) + 1)


def _has_f16_steps(problem: Serving) -> bool:
    return F16 in (problem.logits, problem.partials)


def _call_count(problem: Serving, fmt: Format, columns: int) -> int:
    return min(-(-len(_codes(problem, fmt)) // columns), _MOST_CALLS)

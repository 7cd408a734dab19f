"""What the built-in suites of all operations draw on. docs/method.md numbers the kinds of fault."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

TYPES = ("dtype=f32", "dtype=f16", "dtype=bf16")
DIRECTIONS = ("backward=0", "backward=1")
# F4: 16-bit elements that cross 2^31 bytes, 2^31 elements or 2^32 bytes, and 2^32 elements. A library may choose its
# kernel by one of these and index by another, so each is a case of its own.
LIMITS = (2**30, 2**31, 2**32)
GRID_LIMIT = 65535  # Of a GPU grid's second and third axis.


def every(*factors: Iterable[str]) -> Iterator[str]:
    """Each combination."""
    return (",".join(filter(None, keys)) for keys in itertools.product(*factors))


def in_turn(cases: Iterable[str], choices: Sequence[str]) -> Iterator[str]:
    """Each case with one of the choices, where all would take too long. No period ties them to the cases' own."""
    for number, case in enumerate(cases):
        yield f"{case},{choices[int(number * 0.6180339887 % 1 * len(choices))]}"


def past(limit: int, each: int) -> int:
    """How many slices of `each` elements reach past a limit, by some whole tiles and a partial one."""
    return (limit // each + 67) | 1

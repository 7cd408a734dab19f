"""How far a correct kernel's sum may lie from the true one. docs/explanation/bounds.md explains the terms."""

import math
from typing import NamedTuple

from kernelproof.numerics.arrays import Array, Math

MOST_SPLITS = 32  # Parts of a sum that a kernel may round to the type of its partial results.


class Summation(NamedTuple):
    """One way of adding up terms, as the factors of its error."""

    walk: Array  # Of the running sum's size. Errors of random sign add up like a random walk.
    lean: Array  # Of the part of the terms that does not cancel, where errors need not be random.
    worst: Array  # Of the terms' magnitude: the worst case, which is the smaller for short sums.

    @classmethod
    def of(cls, roundoff: float, steps: int, *, drift: float = 0.0, copies: float = 1.0) -> "Summation":
        return cls(roundoff * error_growth(steps, drift, copies), roundoff * 2.0 * steps, roundoff * 4.0 * (steps + 2))


def error_growth(steps: int, drift: float = 0.0, copies: float = 1.0) -> float:
    """The roundoffs that so many additions, and a few more steps after them, are likely to come to.

    `drift` is the share of each error that has one sign, as on matrix units that truncate. Each distinct term occurs
    `copies` times, and its copies may all round the same way.
    """
    return math.sqrt(steps * copies + 4) + steps * drift


def running_size(total: Array, norm: Array) -> Array:
    """A generous size for the running sum of terms t, from Σt and sqrt(Σt²)."""
    return 8 * norm + 5 * abs(total)


def one_sided_part(xp: Math, total: Array, norm: Array) -> Array:
    """How much of a total is more than terms of random sign would give."""
    return xp.maximum(abs(total) - 6 * norm, 0.0)


def summation_error(xp: Math, summation: Summation, running: Array, one_sided: Array, magnitude: Array) -> Array:
    return xp.minimum(summation.walk * running + summation.lean * one_sided, summation.worst * magnitude)


def plain_sum_error(xp: Math, summation: Summation, total: Array, norm: Array, magnitude: Array) -> Array:
    """The error of a sum whose terms have random signs, but for what its total shows."""
    return summation_error(xp, summation, running_size(total, norm), one_sided_part(xp, total, norm), magnitude)

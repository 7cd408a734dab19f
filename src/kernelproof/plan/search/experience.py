"""What a search has seen of the features of one space: which go together, which waste time, and which are covered."""

import collections
import functools
import itertools
import random
from collections.abc import Collection, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from kernelproof.numerics.declarations import DECLARATIONS
from kernelproof.ops.base import Problem
from kernelproof.ops.domains import LONG_KINDS
from kernelproof.plan.search.space import Feature

_BENEFIT_OF_DOUBT = 6.0  # The waste that a pair may cause before it is drawn less often.
_WASTE_PER_USE = 2.0  # And the further waste that each good problem with it excuses.
_SWEEPS = 3  # A pair that has not been checked after so many attempts is given up.
_TRIES_FOR_A_TRIPLE = 8
_DELAY = 4
_DOUBTFUL_CHECKS = 2  # So many are taken to have needed no declaration, so that one failure does not settle it.


class Odds:
    """Learns which features, and which pairs of them, lead to problems that are a waste of time.

    A pair that only ever wastes time is never ruled out, but its share falls with the root of the number of draws.
    """

    def __init__(self, features: int) -> None:
        self._credit = np.full((features, features), _BENEFIT_OF_DOUBT, np.float32)  # The diagonal is for one feature.
        self._waste = np.full((features, features), 1e-9, np.float32)

    def chance(self, features: Sequence[int], proven: Collection[int] = ()) -> float:
        """The probability with which a problem with these features should be tried. It may exceed 1.

        A pair of two `proven` features does not count.
        """
        pairs = np.array([each for each in features if each not in proven], int)[:, None], np.array(features, int)
        return float((self._credit[pairs] / self._waste[pairs]).min(initial=np.inf))

    def chances_beside(self, features: Sequence[int]) -> NDArray[np.float32]:
        """Give each further feature the probability with which it should join these."""
        beside = (self._credit[features] / self._waste[features]).min(0)
        chances: NDArray[np.float32] = np.minimum(beside, self._credit.diagonal() / self._waste.diagonal())
        return chances

    def record_use(self, features: Sequence[int]) -> None:
        self._credit[_pairs_of(features)] += _WASTE_PER_USE

    def record_waste(self, features: Sequence[int], amount: float = 1.0) -> None:
        """If one feature is known to waste time whatever it comes with, the others are not blamed."""
        suspects = [each for each in features if self._waste[each, each] > 2 * self._credit[each, each]]
        self._waste[_pairs_of(suspects or features)] += amount


class Declarations:
    """Learns which cheaper arithmetic a backend uses for each type, and declares it as often as it has been needed.

    Otherwise each check of that type would end at its first rounding, and never reach the faults behind it.
    """

    def __init__(self) -> None:
        self._checks: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        self._needs: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)

    def record(self, problem: Problem, needed: str) -> None:
        """Take note of a checked problem, and of the declaration that it lacked, if any."""
        fields = problem.fields()
        dtype = fields.get("dtype", "")
        if needed:
            self._needs[dtype][needed] += 1
        self._checks[dtype].update(name for name in DECLARATIONS if name not in fields)

    def added_to(self, problem: Problem, rng: random.Random) -> Problem:
        dtype = problem.fields().get("dtype", "")
        for name, needs in self._needs[dtype].items():
            if rng.random() < needs / (self._checks[dtype][name] + _DOUBTFUL_CHECKS):
                problem = problem.declaring([name])
        return problem


class Coverage:
    """The pairs and triples of features that checked problems have had, and the goals that are left.

    Attributes:
        pairs: How many have been covered.
        triples: Likewise.
    """

    def __init__(self, features: Sequence[Feature], rng: random.Random, less_urgent: Collection[int] = ()) -> None:
        count, self._rng, self._less_urgent = len(features), rng, less_urgent
        keys, is_long = (
            np.array([each.key for each in features]),
            np.array([each.kind in LONG_KINDS for each in features]),
        )
        # A key has one value, and a problem has one long axis.
        self._may_meet = (keys[:, None] != keys) & ~(is_long[:, None] & is_long)
        self._has_pair = np.zeros((count, count), bool)
        self._has_triple = np.zeros((count, count, count), bool)  # Only with its three indexes in rising order.
        self._open_pairs = self._sweeps()
        self.pairs = self.triples = 0

    def record(self, features: Sequence[int]) -> None:
        """Take note of a checked problem, whose features are in rising order."""
        pairs = _pairs_of(features)
        self.pairs += int(np.count_nonzero(self._may_meet[pairs] & ~self._has_pair[pairs])) // 2
        self._has_pair[pairs] = True
        triples = tuple(np.array(features, int)[_choices_of_three(len(features))])
        self.triples += int(np.count_nonzero(~self._has_triple[triples]))
        self._has_triple[triples] = True

    def has_seen(self, feature: int) -> bool:
        return bool(self._has_pair[feature, feature])

    def next_goal(self) -> list[int]:
        """A pair that is not covered, or such a triple once the pairs have had their turns. It may be empty."""
        return next(self._open_pairs, None) or self._open_triple()

    def gains_beside(self, features: Sequence[int]) -> NDArray[np.int64]:
        """Count the new pairs that each further feature would make with these."""
        gains: NDArray[np.int64] = (~self._has_pair[features]).sum(0) * self._may_meet[features].all(0)
        return gains

    def _sweeps(self) -> Iterator[list[int]]:
        for _ in range(_SWEEPS):
            pairs = np.argwhere(np.triu(self._may_meet & ~self._has_pair)).tolist()
            pairs.sort(key=self._turn_of)
            yield from (pair for pair in pairs if not self._has_pair[pair[0], pair[1]])

    def _turn_of(self, pair: list[int]) -> float:
        """A random place in a sweep, which is later on average for each feature that is less urgent."""
        delay: int = _DELAY ** sum(feature in self._less_urgent for feature in pair)
        return delay * self._rng.random()

    def _open_triple(self) -> list[int]:
        """Three features of which each two have been checked together, and all three have not."""
        rng, count = self._rng, len(self._has_pair)
        for _ in range(_TRIES_FOR_A_TRIPLE if count else 0):
            first = rng.randrange(count)
            partners = self._has_pair[first] & self._may_meet[first]
            partners[:first] = False
            if partners.any():
                second = rng.choice(np.flatnonzero(partners).tolist())
                thirds = partners & self._has_pair[second] & self._may_meet[second] & ~self._has_triple[first, second]
                thirds[:second] = False
                if thirds.any():
                    return [first, second, rng.choice(np.flatnonzero(thirds).tolist())]
        return []


def _pairs_of(features: Sequence[int]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """An index for all pairs of some features."""
    numbers = np.array(features, int)
    return numbers[:, None], numbers


@functools.cache
def _choices_of_three(count: int) -> NDArray[np.int64]:
    return np.array(list(itertools.combinations(range(count), 3)), int).reshape(-1, 3).T

"""One sequence of problems over several spaces. It depends on the seed and the verdicts, and never on timing."""

import heapq
import math
import random
from collections.abc import Sequence
from typing import NamedTuple

from kernelproof.errors import InputError
from kernelproof.ops.base import Problem
from kernelproof.plan.search.budget import USUAL_HUGE_COST, Budget, Machine, peak_bytes
from kernelproof.plan.search.explorer import Drawn, Explorer, Observation
from kernelproof.plan.search.space import Space

_LEAST_LAG = 64  # So many problems can be with the workers at once.
_LEAST_LAG_OF_HUGE = 1024


class Seen(NamedTuple):
    """How much a search has covered."""

    kernels: int
    pairs: int
    triples: int


class Demand(NamedTuple):
    """What the check of a problem is expected to take."""

    cost: float  # About how many of the smallest checks take as long.
    peak_bytes: int
    is_huge: bool


class Search:
    """Problem number N is chosen by the verdicts on the first three quarters of those before it.

    Those on huge problems count only from the first quarter. So workers rarely wait for a slow check, and any number of
    them gets the same problems.

    Attributes:
        count: How many problems it has given.
        explorers: One for each space.
    """

    def __init__(self, spaces: Sequence[Space], machine: Machine, seed: int) -> None:
        self._rng, self._budget = random.Random(seed), Budget(machine)
        ids: set[str] = set()
        self.explorers = [Explorer(space, machine, self._budget, self._rng, ids) for space in spaces]
        self._left = list(self.explorers)  # Those that still have problems.
        self._unlearned: dict[int, tuple[Explorer, Drawn]] = {}
        self._observations: dict[int, Observation] = {}
        self._due: list[tuple[int, int]] = []  # A heap of the count from which a verdict is needed, and its number.
        self.count = 0

    @property
    def is_exhausted(self) -> bool:
        return not self._left

    @property
    def seen(self) -> Seen:
        explorers = self.explorers
        return Seen(
            len(set[str]().union(*(each.kernels for each in explorers))),
            sum(each.coverage.pairs for each in explorers),
            sum(each.coverage.triples for each in explorers),
        )

    def next_problem(self) -> Problem | None:
        """The problem with the number `count`. None if a verdict must come first, or if there are no more.

        Raises:
            InputError: The keys that the user has fixed leave an operation with no problem at all.
        """
        if not self._learn_what_is_due():
            return None
        while self._left:
            if self._budget.has_room_for_huge:  # Any operation has about as many indexes that could overflow.
                (explorer,) = self._rng.choices(self._left, [each.acceptance for each in self._left])
                if drawn := explorer.next_huge_problem():
                    return self._given(explorer, drawn)
                self._budget.spend_on_huge(USUAL_HUGE_COST / 5)  # Not every space has one, and looking takes time.
            (explorer,) = self._rng.choices(self._left, [each.space.weight * each.acceptance for each in self._left])
            if drawn := explorer.next_problem():
                return self._given(explorer, drawn)
            self._left.remove(explorer)
            name = explorer.space.op.name
            if not any(each.count or each in self._left for each in self.explorers if each.space.op.name == name):
                raise InputError(f"no {name} problem can be drawn with those keys: {explorer.why_none}")
        return None

    @property
    def latest_demand(self) -> Demand:
        explorer, drawn = self._unlearned[self.count - 1]
        peak = peak_bytes(drawn.problem, explorer.space.effort(drawn.problem))
        return Demand(explorer.cost(drawn.problem), peak, drawn.is_huge)

    def observe(self, number: int, observation: Observation) -> None:
        self._observations[number] = observation

    def finish(self) -> None:
        """Learn from all verdicts that are left, so that `seen` counts them."""
        for number in sorted(self._observations):
            explorer, drawn = self._unlearned.pop(number)
            explorer.learn(drawn, self._observations.pop(number))

    def _given(self, explorer: Explorer, drawn: Drawn) -> Problem:
        number, self.count = self.count, self.count + 1
        self._unlearned[number] = explorer, drawn
        if drawn.is_huge:
            due = max(self.count + _LEAST_LAG_OF_HUGE, 4 * self.count)
        else:
            due = max(self.count + _LEAST_LAG, math.ceil(4 * self.count / 3))
        heapq.heappush(self._due, (due, number))
        return drawn.problem

    def _learn_what_is_due(self) -> bool:
        """Learn from the verdicts that the next problem depends on. False if one of them has not come yet."""
        while self._due and self._due[0][0] <= self.count:
            if self._due[0][1] not in self._observations:
                return False
            _, number = heapq.heappop(self._due)
            explorer, drawn = self._unlearned.pop(number)
            explorer.learn(drawn, self._observations.pop(number))
        return True

"""Find the plainest problem in which a backend takes a feature that it mostly refuses, and search outwards from there.

A library may take FP8 only with one layout and aligned sizes, and block scales only beside FP8. Problems that are drawn
by chance may never get that far. A *bare* problem has a few wanted features, aligned sizes and no other key, and a
feature's *foothold* is the first bare problem that is checked with it.
"""

import collections
import itertools
import random
from collections.abc import Sequence

from kernelproof.plan.search.space import Space


class Footholds:
    """Chooses the wanted features of bare problems."""

    def __init__(self, space: Space, rng: random.Random) -> None:
        self._space, self._rng = space, rng
        self._checks, self._refusals = collections.Counter[int](), collections.Counter[int]()
        self._footholds: dict[int, tuple[int, ...]] = {}
        self._left_from: set[int] = set()  # The footholds of these features have had their steps planned.
        self._steps: collections.deque[tuple[int, ...]] = collections.deque()
        shares = space.optional_shares
        pairs = [pair for pair in itertools.combinations(space.common_values, 2) if self._have_own_keys(pair)]
        # The pairs of the commonest keys, such as a type and a layout, come first.
        self._pairs = iter(sorted(pairs, key=lambda pair: (-shares[pair[0]] * shares[pair[1]], rng.random())))

    def next_goal(self) -> tuple[int, ...]:
        """A pair that may give a foothold, or else a foothold with one more feature. It is empty if none is left."""
        if pair := next((pair for pair in self._pairs if any(map(self._needs_a_foothold, pair))), ()):
            return pair
        if not self._steps:
            self._plan_steps()
        return self._steps.popleft() if self._steps else ()

    def record(self, features: Sequence[int], goal: tuple[int, ...], *, is_refused: bool) -> None:
        """Take note of any problem's verdict. `goal` is empty unless the problem is a bare one."""
        (self._refusals if is_refused else self._checks).update(features)
        for feature in () if is_refused else goal:
            self._footholds.setdefault(feature, goal)

    def _plan_steps(self) -> None:
        """Add each further feature to the foothold of the feature that is refused most often."""
        candidates = [each for each in self._footholds if each not in self._left_from]
        feature = max(candidates, key=self._refusals_for_each_check, default=None)
        if feature is None or self._refusals_for_each_check(feature) < 1:
            return
        foothold = self._footholds[feature]
        self._left_from.update(each for each in foothold if self._footholds[each] == foothold)
        steps = [(*foothold, each) for each in self._space.optional_shares if each not in self._space.placing]
        self._rng.shuffle(steps)
        self._steps.extend(filter(self._have_own_keys, steps))

    def _needs_a_foothold(self, feature: int) -> bool:
        return feature not in self._footholds and self._refusals[feature] >= self._checks[feature]

    def _refusals_for_each_check(self, feature: int) -> float:
        return self._refusals[feature] / max(self._checks[feature], 1)

    def _have_own_keys(self, features: Sequence[int]) -> bool:
        return len({self._space.features[each].key for each in features}) == len(features)

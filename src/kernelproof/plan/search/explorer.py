"""Choose the next problem of one space: for a goal of coverage, near one that showed something new, or at random."""

import collections
import contextlib
import enum
import math
import random
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernelproof.errors import InputError
from kernelproof.ops.base import Problem
from kernelproof.ops.domains import EMPTY
from kernelproof.plan.search.budget import Budget, Machine
from kernelproof.plan.search.experience import Coverage, Declarations, Odds
from kernelproof.plan.search.footholds import Footholds
from kernelproof.plan.search.space import Fields, Space, Wanted

# Of the attempts. The rest are plain, or at random.
_GOAL_SHARE, _NEIGHBOUR_SHARE, _NEGLECTED_SHARE = 0.35, 0.25, 0.2
_BARE_SHARE = 0.25  # Of the problems, for as long as the footholds have any goals.
_VERDICTS_BEFORE_BARE = 128  # A shorter search does better with what the backend takes readily.
_NEVER_TAKEN_SHARE, _NEW_PAIR_SHARE = 0.3, 0.35  # Of the changes to a problem with a neglected feature.
_RESIZED_SHARE = 0.7
_MOST_GOAL_FEATURES = 4
_PATIENCE, _MOST_ATTEMPTS = 40, 400  # After the first number, experience no longer keeps a problem from being tried.
_SMALLER_SCALES = (0.8, 0.6, 0.3)
_EXEMPLARS = 8  # For each feature.
_HUGE_ATTEMPTS = 40
# A library may choose its kernel by one of these and index by another. Each is a count of bytes, or else of elements.
_LIMITS = ((2**31, True), (2**31, False), (2**32, False))
_FREE_REPEATS = 2  # Of one symptom, before the search steers away from it.
_DIAGNOSIS_WASTE, _RESTART_WASTE = 3.0, 60.0  # In times that of a refusal.


class Drawn(NamedTuple):
    """A problem, and what the search keeps of how it was made."""

    problem: Problem
    fields: Fields
    features: list[int]
    is_huge: bool = False
    bare_goal: tuple[int, ...] = ()  # The wanted features, if it is a bare problem.


class _Candidate(NamedTuple):
    fields: Fields
    proven: Collection[int] = ()  # Earlier refusals and failures of these features do not count against it.


class Ending(enum.Enum):
    PASSED = enum.auto()
    REFUSED = enum.auto()
    FAILED = enum.auto()
    FAILED_AS_KNOWN = enum.auto()


class Observation(NamedTuple):
    """What the check of one problem has shown."""

    ending: Ending
    symptom: str = ""  # Of a failure, or the reason of a refusal without its numbers.
    kernels: tuple[str, ...] = ()  # The names of those that it launched.
    lost_worker: bool = False
    declaration: str = ""  # With which a failure would have passed.
    not_taken: tuple[str, ...] = ()  # The arguments that a refused problem needs, and that the kernel lacks.


class Explorer:
    """Draws the problems of one space, and learns from their checks.

    Attributes:
        kernels: The names of all that have been launched.
        count: How many problems it has given.
    """

    def __init__(self, space: Space, machine: Machine, budget: Budget, rng: random.Random, ids: set[str]) -> None:
        """`ids` has the problems that any space of the search has given, since spaces may overlap."""
        self.space, self._machine, self._budget, self._rng = space, machine, budget, rng
        count = len(space.features)
        self.coverage = Coverage(space.features, rng, less_urgent=space.placing)
        self._validity, self._worth = Odds(count), Odds(count)
        self._safety = Odds(count)  # Against losing a worker. It goes by `Space.families_of`.
        self._declarations, self._footholds = Declarations(), Footholds(space, rng)
        self.kernels: set[str] = set()
        self._contradiction, self._has_had_valid_keys = "", False
        self.count = self.checked = self.refused = 0
        self._ids = ids
        self._not_taken: set[str] = set()  # No further problem may need one of these arguments.
        self._symptoms: collections.Counter[str] = collections.Counter()
        self._novel: list[Fields] = []  # Each was the first with some kernel, feature or reason for a refusal.
        self._exemplars = [collections.deque[Fields](maxlen=_EXEMPLARS) for _ in range(count)]  # That were checked.
        self._attention = np.zeros(count)  # For each feature, its turns and useful checks since its first useful check.
        self._huge_counts: collections.Counter[tuple[str, str, tuple[int, bool]]] = collections.Counter()

    @property
    def acceptance(self) -> float:
        """A factor that is 1 while the backend checks a third of its problems, and falls as it refuses more."""
        return min(1.0, (20 + 2 * self.checked) / (self.refused + 1))

    @property
    def why_none(self) -> str:
        """The reason why it has not found even one problem."""
        return "they need too much memory" if self._has_had_valid_keys else self._contradiction

    def next_problem(self) -> Drawn | None:
        """Draw the next problem to check, or return None if no further one can be found."""
        may_be_bare = self.checked + self.refused >= _VERDICTS_BEFORE_BARE and self._rng.random() < _BARE_SHARE
        if may_be_bare and (bare := self._next_bare_problem()):
            return bare
        for attempt in range(_MOST_ATTEMPTS):
            for fields, proven in self._candidates():
                drawn = self._valid(fields, proven, heeds_experience=attempt < _PATIENCE)
                if drawn is None:
                    continue
                cost = self.cost(drawn.problem)
                if self._budget.affords(cost):
                    self._budget.spend(cost)
                    return self._taken(drawn)
                if attempt >= 2 * _PATIENCE and cost < math.inf:  # The user's own sizes leave no cheaper one.
                    return self._taken(drawn)
        return None

    def _next_bare_problem(self) -> Drawn | None:
        while goal := self._footholds.next_goal():
            fields = self.space.bare_fields(self._rng, self._wanted(goal))
            drawn = self._valid(fields, self.space.features_of(fields), heeds_experience=True)
            if drawn and self._budget.affords(cost := self.cost(drawn.problem)):
                self._budget.spend(cost)
                return self._taken(drawn._replace(bare_goal=goal))
        return None

    def next_huge_problem(self) -> Drawn | None:
        """Lengthen one size until an operand crosses a limit of 32-bit indexes. Each such choice gets its turn."""
        rng, space = self._rng, self.space
        for _ in range(_HUGE_ATTEMPTS if self._machine.fits(_LIMITS[0][0]) else 0):
            wanted = dict.fromkeys(space.sized_keys if rng.random() < 0.5 else ())
            start = self._valid(space.new_fields(rng, wanted, is_plain=rng.random() < 0.7), heeds_experience=True)
            if start is None:
                continue
            specs = [spec for spec in (*start.problem.inputs, *start.problem.outputs) if spec.size > 1]
            keys = [key for key in space.sized_keys if key in start.fields]
            choices = [(spec, key, limit) for spec in specs for key in keys for limit in _LIMITS]
            rng.shuffle(choices)
            for spec, key, limit in sorted(choices, key=lambda each: self._huge_counts[each[0].name, *each[1:]]):
                elements = limit[0] // (spec.format.itemsize if limit[1] else 1)
                with contextlib.suppress(InputError):
                    problem = space.problem(fields := space.lengthened(rng, start.fields, key, elements / spec.size))
                    cost = self.cost(problem)
                    is_suitable = self._machine.suits_a_huge_problem(problem, space.effort(problem))
                    if cost < math.inf and is_suitable and problem.operands[spec.name].size > elements:
                        problem = self._declarations.added_to(problem, rng)
                        if str(problem) in self._ids:
                            continue
                        self._huge_counts[spec.name, key, limit] += 1
                        self._budget.spend_on_huge(cost)
                        return self._taken(Drawn(problem, fields, space.features_of(fields), is_huge=True))
        return None

    def learn(self, drawn: Drawn, seen: Observation) -> None:
        features = drawn.features
        self._symptoms[seen.symptom] += 1
        self._footholds.record(features, drawn.bare_goal, is_refused=seen.ending is Ending.REFUSED)
        if seen.ending is Ending.REFUSED:
            self.refused += 1
            self._not_taken.update(seen.not_taken)
            self._worth.record_waste(features)
            if self._symptoms[seen.symptom] == 1 and not drawn.is_huge:  # It has got past the reasons before.
                self._novel.append(drawn.fields)
            return
        self.checked += 1
        is_novel = not self.kernels.issuperset(seen.kernels) or not all(map(self.coverage.has_seen, features))
        self.kernels.update(seen.kernels)
        self.coverage.record(features)
        self._declarations.record(drawn.problem, "" if seen.declaration in self.space.fixed else seen.declaration)
        if drawn.is_huge:  # Its size is to blame for a fault, and its neighbours are dear.
            return
        if seen.ending is not Ending.PASSED:
            self._budget.spend_on_diagnosis(self.cost(drawn.problem))
        if seen.lost_worker:
            self._safety.record_waste(self.space.families_of(features), _RESTART_WASTE)
            return
        self._safety.record_use(self.space.families_of(features))
        is_repeat = seen.ending is Ending.FAILED_AS_KNOWN or self._symptoms[seen.symptom] > _FREE_REPEATS
        if seen.ending is not Ending.PASSED and is_repeat and not seen.declaration:
            self._worth.record_waste(features, _DIAGNOSIS_WASTE)
            return
        self._worth.record_use(features)
        # A problem with a size of 0 reaches few kernels, so it is no good example of its other features.
        for feature in [each for each in features if self.space.features[each].kind == EMPTY] or features:
            self._attention[feature] = self._attention[feature] + 1 if self._exemplars[feature] else 1
            self._exemplars[feature].append(drawn.fields)
        if is_novel:
            self._novel.append(drawn.fields)

    def _candidates(self) -> Iterator[_Candidate]:
        """A few attempts at one kind of problem, each smaller or plainer than the one before."""
        rng, space, choice = self._rng, self.space, self._rng.random()
        if choice < _GOAL_SHARE:
            yield from map(_Candidate, self._for_a_goal())
        elif choice < _GOAL_SHARE + _NEIGHBOUR_SHARE and self._novel:
            # The latest ones lie where the search has seen least.
            fields = self._perhaps_resized(self._novel[int(len(self._novel) * rng.random() ** 0.7)])
            for _ in range(rng.randint(1, 3)):
                fields = space.changed_fields(rng, fields, space.random_change(rng, fields))
            yield _Candidate(fields)
        elif choice < _GOAL_SHARE + _NEIGHBOUR_SHARE + _NEGLECTED_SHARE and any(self._exemplars):
            yield self._with_a_neglected_feature()
        else:
            yield _Candidate(space.new_fields(rng, {}, is_plain=rng.random() < 0.5))

    def _with_a_neglected_feature(self) -> _Candidate:
        """Change one key of a checked problem that has the feature which is furthest behind its fair share.

        A backend may take a feature only in certain company, as it takes FP8 with one layout and aligned sizes. Most
        other draws of that feature are refused, so experience alone would soon keep the search away from it.
        """
        rng, space, choice = self._rng, self.space, self._rng.random()
        has_exemplar = np.array([bool(each) for each in self._exemplars])
        feature = self._attend_to_one_of(has_exemplar)
        fields = self._perhaps_resized(rng.choice(self._exemplars[feature]))
        proven, new_partners = space.features_of(fields), np.flatnonzero(self.coverage.gains_beside([feature]))
        if choice < _NEVER_TAKEN_SHARE and not has_exemplar.all():  # This may be the company that it needs.
            never_taken = self._attend_to_one_of(~has_exemplar)
            change, proven = self._wanted([never_taken]), [*proven, never_taken]
        elif choice < _NEVER_TAKEN_SHARE + _NEW_PAIR_SHARE and new_partners.size:
            change = self._wanted([rng.choice(new_partners.tolist())])
        else:
            change = space.random_change(rng, fields)
        return _Candidate(space.changed_fields(rng, fields, change), proven)

    def _attend_to_one_of(self, is_eligible: NDArray[np.bool_]) -> int:
        """Give a turn to the eligible feature that is furthest behind its fair share."""
        feature = int(np.where(is_eligible, self._attention / self.space.fair_shares, np.inf).argmin())
        self._attention[feature] += 1
        return feature

    def _perhaps_resized(self, fields: Fields) -> Fields:
        """Give most copies of a problem new sizes of the same kinds, since libraries choose their kernels by size."""
        return self.space.resized(self._rng, fields) if self._rng.random() < _RESIZED_SHARE else fields

    def _for_a_goal(self) -> Iterator[Fields]:
        rng, space, goal = self._rng, self.space, self.coverage.next_goal()
        if not goal or rng.random() > self._chance(goal):
            return
        yield space.new_fields(rng, self._wanted(self._with_further_goals(goal)), is_plain=True)
        wanted = self._wanted(goal)
        # A feature that a backend takes only in certain company keeps the company that it has been checked in.
        if exemplars := self._exemplars[min(goal, key=lambda feature: self._worth.chance([feature]))]:
            yield space.changed_fields(rng, rng.choice(exemplars), wanted)
        for scale in _SMALLER_SCALES:
            yield space.new_fields(rng, wanted, scale=scale, is_plain=True)

    def _with_further_goals(self, goal: list[int]) -> list[int]:
        """Add the features that make the most new pairs, among those that are likely to be of use."""
        features = list(goal)
        while len(features) < _MOST_GOAL_FEATURES:
            chances = np.minimum(self._validity.chances_beside(features), self._worth.chances_beside(features))
            gains = self.coverage.gains_beside(features) * (chances >= 1)
            if not gains.any():
                break
            features.append(self._rng.choice(np.flatnonzero(gains == gains.max()).tolist()))
        return features

    def _chance(self, features: list[int], proven: Collection[int] = ()) -> float:
        """The probability with which experience lets a problem with these features be tried."""
        safety = self._safety.chance(self.space.families_of(features))
        return min(self._validity.chance(features, proven), self._worth.chance(features, proven), safety)

    def _wanted(self, features: Iterable[int]) -> Wanted:
        return dict(self.space.features[number] for number in features)

    def _valid(self, fields: Fields, proven: Collection[int] = (), *, heeds_experience: bool) -> Drawn | None:
        """The problem, unless the keys make none, it is not new, or it is likely to be a waste of time."""
        features = self.space.features_of(fields)
        if heeds_experience and self._rng.random() > self._chance(features, proven):
            return None
        try:
            problem = self.space.problem(fields)
        except InputError as error:
            self._contradiction = str(error)
            self._validity.record_waste(features)
            return None
        if self.space.has_idle_key(fields, problem):
            self._validity.record_waste(features)
            return None
        self._validity.record_use(features)
        self._has_had_valid_keys = True
        if self._not_taken and not self._not_taken.isdisjoint(problem.parameters_of_a_claim):
            self._worth.record_waste(features)
            return None
        problem = self._declarations.added_to(problem, self._rng)
        return None if str(problem) in self._ids else Drawn(problem, fields, features)

    def cost(self, problem: Problem) -> float:
        return self._machine.cost(problem, self.space.effort(problem))

    def _taken(self, drawn: Drawn) -> Drawn:
        self._ids.add(str(drawn.problem))
        self.count += 1
        return drawn

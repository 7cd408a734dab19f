"""Draw the problems of one family of a suite, so that they cover the kinds of its keys and many pairs of them."""

import collections
import contextlib
import dataclasses
import itertools
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kernelproof.errors import InputError
from kernelproof.numerics.tensor_spec import TensorSpec
from kernelproof.ops.base import Problem
from kernelproof.ops.domains import BEYOND_A_GRID, EMPTY, LONG_KINDS, ONE, TINY, Hints, Listed, hint_for
from kernelproof.ops.key_values import spell
from kernelproof.ops.suite_parts import Family, choices
from kernelproof.plan.search.experience import Coverage
from kernelproof.plan.search.space import DEFAULT, Fields, Space
from kernelproof.verify.operands import bytes_needed

_MOST_HUGE_BYTES, _MOST_HUGE_PRODUCTS = 30e9, 2e12
_ATTEMPTS = 200  # After so many, a claim is taken to have no problem with some feature.
_ATTEMPTS_WITH_THE_BEST = 20  # Later attempts choose the further features ever more at random.
_CANDIDATES = 12  # So many valid problems compete for being the smallest, or for being made huge.
_HOSTS = 4  # Of so many problems that can take a further key, the plainest gets it.


class _Found(NamedTuple):
    problem: Problem
    fields: Fields
    features: list[int]  # Those of the covered keys.


class Covering:
    """Chooses each problem's features one by one: those that its claim lacks, and then those that make new pairs."""

    def __init__(self, whole: Space, hints: Hints, family: Family, rng: random.Random) -> None:
        self._family, self._rng = family, rng
        covered, schema = choices(family.covers), whole.op.schema
        self._named: dict[str, list[str]] = {name: [] for name, key in schema.keys.items() if key.is_required}
        self._named |= choices(family.grows) | choices(family.beside) | covered
        self._space = narrowed(whole, hints, self._named)
        self._allowed = {name: self._features_of(name) for name in self._named}
        self._covered = [number for name in covered for number in self._allowed[name]]
        self._at_once = family.at_once or len(covered)
        self._coverage = Coverage(self._space.features, rng)
        self._uses: collections.Counter[object] = collections.Counter()  # Of features, and of ways to be huge.

    def problems(self, taken: set[str]) -> Iterator[Problem]:
        """Draw problems whose ids are not among those that are taken, and add them there.

        A claim gets fewer than its count only if no more can be found.
        """
        for claim in self._family.claims:
            fixed = {name: value for name, (value,) in choices(claim).items()}
            for problem in itertools.islice(self._of_claim(fixed, taken), self._family.count):
                taken.add(str(problem))
                yield problem

    def _of_claim(self, fixed: Fields, taken: set[str]) -> Iterator[Problem]:
        rng, uses = self._rng, collections.Counter[int]()
        possible = [number for number in self._covered if self._space.features[number].key not in fixed]
        while possible or not self._covered:
            goal = sorted(possible, key=lambda number: (uses[number], self._uses[number], rng.random()))[:1]
            candidates = itertools.islice(self._attempts(fixed, goal, possible, uses, taken), _CANDIDATES)
            if best := self._made_huge(candidates) if self._family.grows else self._small_enough(candidates):
                uses.update(best.features)
                self._uses.update(best.features)
                self._coverage.record(sorted(best.features))
                yield best.problem
            elif goal:
                possible.remove(goal[0])
            else:
                return

    def _attempts(
        self, fixed: Fields, goal: list[int], possible: list[int], uses: collections.Counter[int], taken: set[str]
    ) -> Iterator[_Found]:
        """Find valid and new problems that have the goal."""
        space = self._space
        for attempt in range(_ATTEMPTS):
            at_random = max(attempt / _ATTEMPTS_WITH_THE_BEST - 1, 0) / 4
            features = self._with_further_features(goal, possible, uses, at_random)
            if (fields := self._fields(fixed, features)) is None:
                continue
            try:
                problem = space.problem(fields)
            except InputError:
                continue
            # A key that is in only some of the problems is what they are for, so it must change something.
            chosen = {space.features[number].key for number in features} if self._family.at_once else set()
            if chosen <= problem.fields().keys() and str(problem) not in taken:
                yield _Found(problem, fields, features)

    def _with_further_features(
        self, goal: list[int], possible: list[int], uses: collections.Counter[int], at_random: float
    ) -> list[int]:
        rng, all_features, features = self._rng, self._space.features, list(goal)
        while len(features) < self._at_once:
            keys = {all_features[number].key for number in features}
            # A problem has one long axis.
            barred = LONG_KINDS if any(all_features[number].kind in LONG_KINDS for number in features) else ()
            free = [each for each in possible if all_features[each].key not in keys]
            free = [each for each in free if all_features[each].kind not in barred]
            if not free:
                break
            gains = self._coverage.gains_beside(features)
            ranks = {each: (uses[each] > 0, -gains[each], uses[each], self._uses[each], rng.random()) for each in free}
            features.append(rng.choice(free) if rng.random() < at_random else min(free, key=ranks.__getitem__))
        return features

    def _fields(self, fixed: Fields, features: list[int]) -> Fields | None:
        """Draw some features, and the other keys that each problem has. None if a tiny size would hide the features."""
        rng, space, covered = self._rng, self._space, choices(self._family.covers)
        wanted: dict[str, str | None] = dict(space.features[number] for number in features)
        usual = []
        for name, values in self._named.items():
            if name in wanted or name in fixed or (name in covered and not space.op.schema.keys[name].is_required):
                continue
            if values and name not in covered:
                wanted[name] = space.features[rng.choice(self._allowed[name])].kind
            else:
                usual.append(name)
        wanted |= dict.fromkeys(usual)
        fields = space.changed_fields(rng, fixed, wanted) | fixed
        drawn = [space.features[number] for number in space.features_of({name: fields[name] for name in usual})]
        return None if any(feature.kind in (ONE, TINY) for feature in drawn) else fields

    def _features_of(self, name: str) -> list[int]:
        """Number the features that the family allows for a key. An empty size, or one beyond a grid, must be named."""
        kinds = {number: each.kind for number, each in enumerate(self._space.features) if each.key == name}
        if named := self._named[name]:
            return [number for number, kind in kinds.items() if kind in (*named, DEFAULT)]
        return [number for number, kind in kinds.items() if kind not in (EMPTY, BEYOND_A_GRID)]

    def _small_enough(self, candidates: Iterator[_Found]) -> _Found | None:
        """Take the first that is within the family's limit, or else the smallest."""
        too_large = []
        for found in candidates:
            if _work(self._space, found.problem) <= self._family.most_work:
                return found
            too_large.append(found)
        return min(too_large, key=lambda each: _work(self._space, each.problem), default=None)

    def _made_huge(self, candidates: Iterator[_Found]) -> _Found | None:
        """Lengthen one of some problems, in the way that has had the fewest turns."""
        options = [
            (ways, found._replace(problem=huge)) for found in candidates for ways, huge in self._lengthenings(found)
        ]
        if not options:
            return None
        self._rng.shuffle(options)
        ways, best = min(options, key=lambda option: [self._uses[way] for way in option[0]])
        self._uses.update(ways)
        return best

    def _lengthenings(self, found: _Found) -> Iterator[tuple[Sequence[object], Problem]]:
        """Take the largest operand just past each limit, by each size. A library may check one and index by another."""
        space, specs = self._space, (*found.problem.inputs, *found.problem.outputs)
        for spec, key in itertools.product(specs, choices(self._family.grows)):
            for turn, limit in enumerate((2**31 // spec.format.itemsize, 2**31, 2**32)):
                with contextlib.suppress(InputError):
                    huge = space.problem(space.lengthened(self._rng, found.fields, key, limit / max(spec.size, 1)))
                    largest = max((*huge.inputs, *huge.outputs), key=lambda each: each.size)
                    if largest.name == spec.name and limit < largest.size < 1.5 * limit and _fits(space, huge, largest):
                        yield [("limit", turn), (spec.name, turn), (spec.name, key), (key, turn)], huge


def with_further_key(
    whole: Space, hints: Hints, name: str, hosts: Sequence[Problem], rng: random.Random
) -> list[Problem]:
    """Add each kind of one key to a problem that lacks it. The smaller half of those are tried first."""
    problems, space = [], narrowed(whole, hints, {name: []})
    hosts = sorted(hosts, key=lambda host: _work(space, host))
    smaller, larger = hosts[: len(hosts) // 2], hosts[len(hosts) // 2 :]
    for feature in (each for each in space.features if each.kind not in (EMPTY, BEYOND_A_GRID)):
        found = []
        for host in (*rng.sample(smaller, len(smaller)), *larger):
            with contextlib.suppress(InputError):
                problem = space.problem(space.changed_fields(rng, host.fields(), {name: feature.kind}))
                if problem.op is space.op and problem.fields().keys() == {name, *host.fields()}:
                    found.append(problem)
            if len(found) == _HOSTS:
                break
        if found:
            problems.append(min(found, key=lambda each: len(each.fields())))
    return problems


def narrowed(whole: Space, hints: Hints, named: dict[str, list[str]]) -> Space:
    """Make a space that draws only some keys. Choices that are no kinds of a key's domain are taken as its values."""
    op, keys = whole.op, {}
    for name, key in op.schema.keys.items():
        hint, values = hint_for(key, op.schema, hints.keys), named.get(name, [])
        domain = hint.domain
        if values and not (domain and set(values) <= set(domain.kinds)):
            domain = Listed.of(*values)
        has_default = spell(key.default) in values and not (key.is_required or key.always_shown)
        share = 0.0 if name not in named else 0.5 if has_default else 1.0  # Below 1, its default is a feature.
        keys[name] = dataclasses.replace(hint, domain=domain, share=share)
    return Space(op, {}, op.problem, Hints(keys, hints.effort))


def _work(space: Space, problem: Problem) -> float:
    """Count the values that a check solves, fills and searches, with ten of the kernel's multiply-adds as one."""
    effort = space.effort(problem)
    return effort.solved + 3 * sum(spec.size for spec in problem.operands.values()) + effort.products / 10


def _fits(space: Space, huge: Problem, largest: TensorSpec) -> bool:
    """Whether a GPU can check a problem in a moment. An index map is as long as its axis, so none may be very long."""
    has_short_maps = max(largest.shape) <= largest.size // 64
    is_quick = space.effort(huge).products <= _MOST_HUGE_PRODUCTS
    return has_short_maps and is_quick and bytes_needed(huge) <= _MOST_HUGE_BYTES

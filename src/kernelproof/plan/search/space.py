"""The problems of one operation, less the keys that the user has fixed, and the features that tell them apart."""

import functools
import math
import random
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from kernelproof.errors import InputError, about
from kernelproof.ops import find_operation, is_in_file, parse_fields, parse_problem
from kernelproof.ops.base import Op, Problem
from kernelproof.ops.domains import (
    BEYOND_A_GRID,
    EMPTY,
    LONG_KINDS,
    NEVER,
    Count,
    Domain,
    Drawing,
    Effort,
    Hint,
    Hints,
    Sized,
    hint_for,
)
from kernelproof.ops.key_values import spell

Fields = dict[str, str]
Wanted = Mapping[str, str | None]  # Keys to draw, each with its kind, or with None for a usual value.

DEFAULT = "default"  # The kind of a common key that a problem does not have.
_COMMON_SHARE = 0.25
# Of the keys whose hint has no share, a problem gets so many that place one operand, and so many others, on average.
_PLACING_KEYS, _OTHER_RARE_KEYS = 0.6, 1.0
_MOST_RARE_SHARE = 0.15
_ALIGNED_SHARE, _LONG_SHARE, _GRID_SHARE = 0.35, 0.2, 0.1
_FEWEST_WEIGHED_FEATURES = 30  # An operation with most of its keys fixed still gets its turns beside a free one.
_KEYS_OF_ALL_OPERANDS = ("pad", "offset", "layout")  # A key such as pad_q overrides one of these for one operand.


class Feature(NamedTuple):
    """One kind of value of one key."""

    key: str
    kind: str


class _Searched(NamedTuple):
    """A key that is drawn."""

    domain: Domain
    share: float
    needs: Wanted


class Space:
    """Draws the fields of problems. Not all of these are valid, since keys may contradict each other.

    Attributes:
        sized_keys: Those of the lengths that may be long.
        placing: The features that only place one operand in memory.
        weight: Its share of a search of several spaces, which grows with the features that select other kernels.
        features: All that its problems can have. Elsewhere they go by their places in this list.
        fair_shares: For each feature, about the share of all problems that would have it if none were refused.
        optional_shares: For each value of a key that a problem may lack, the share of problems that have that key.
            Sizes that are long, or 0, are left out.
        common_values: The values in `optional_shares` whose keys are common, as a type and a layout are.
    """

    def __init__(
        self, op: Op, fixed: Fields, build: Callable[[Fields], Problem], hints: Hints, *, for_own_kernel: bool = False
    ) -> None:
        self.op, self.fixed, self.effort, self._build = op, fixed, hints.effort, build
        self._hints = {name: hint_for(key, op.schema, hints.keys) for name, key in op.schema.keys.items()}
        self._keys = self._searched_keys(op, for_own_kernel)
        self.sized_keys = [name for name, key in self._keys.items() if BEYOND_A_GRID in key.domain.kinds]
        self._common = [name for name, key in self._keys.items() if _COMMON_SHARE <= key.share < 1]
        self.features = [Feature(name, kind) for name, key in self._keys.items() for kind in key.domain.kinds]
        self.features += [Feature(name, DEFAULT) for name in self._common]
        self.fair_shares = [self._keys[key].share / len(self._keys[key].domain.kinds) for key, _ in self.features]
        self.optional_shares = {
            number: self._keys[key].share
            for number, (key, kind) in enumerate(self.features)
            if self._keys[key].share < 1 and kind not in (DEFAULT, EMPTY, *LONG_KINDS)
        }
        self.common_values = [number for number, share in self.optional_shares.items() if share >= _COMMON_SHARE]
        self.placing = {number for number, (key, _) in enumerate(self.features) if op.schema.keys[key].operand}
        selecting = max(len(self.features) - len(self.placing), _FEWEST_WEIGHED_FEATURES)
        self.weight: float = hints.weight * (selecting + 1) ** 1.5
        self._numbers = {feature: number for number, feature in enumerate(self.features)}
        firsts: dict[tuple[str, str], int] = {}
        self._families = [
            firsts.setdefault((key.partition("_")[0] if op.schema.keys[key].operand else key, kind), number)
            for number, (key, kind) in enumerate(self.features)
        ]

    def new_fields(self, rng: random.Random, wanted: Wanted, *, scale: float = 1.0, is_plain: bool = False) -> Fields:
        """The wanted keys, among others that are drawn by their shares. A plain problem gets no rare ones."""
        least_share = _MOST_RARE_SHARE if is_plain else 0.0
        chosen: dict[str, str | None] = {
            name: None for name, key in self._keys.items() if key.share >= least_share and rng.random() < key.share
        }
        has_long_axis = any(kind in LONG_KINDS for kind in wanted.values())
        if self.sized_keys and not has_long_axis and rng.random() < _LONG_SHARE:
            kind = BEYOND_A_GRID if rng.random() < _GRID_SHARE else rng.choice(LONG_KINDS[:-1])
            chosen[rng.choice(self.sized_keys)] = kind
        return self._drawn(Drawing(rng, {}, rng.random() < _ALIGNED_SHARE, scale), {**chosen, **wanted})

    def bare_fields(self, rng: random.Random, wanted: Wanted) -> Fields:
        """The wanted keys, aligned sizes and nothing else, which is what a backend is most likely to take."""
        required = {name: None for name, key in self._keys.items() if key.share == 1}
        return self._drawn(Drawing(rng, {}, is_aligned=True, tiny_share=0.0), {**required, **wanted})

    def changed_fields(self, rng: random.Random, fields: Fields, wanted: Wanted) -> Fields:
        """Another problem's fields, with the wanted keys drawn anew."""
        return self._drawn(Drawing(rng, dict(fields), rng.random() < _ALIGNED_SHARE), wanted)

    def random_change(self, rng: random.Random, fields: Fields) -> Wanted:
        """A small step from a problem: a new value for one of its keys, one key less, or one more."""
        present = [name for name in fields if name in self._keys]
        if not present or rng.random() < 0.3:
            return dict.fromkeys(rng.sample(list(self._keys), min(len(self._keys), 1)))
        name = rng.choice(present)
        return {name: DEFAULT if self._keys[name].share < 1 and rng.random() < 0.3 else None}

    def resized(self, rng: random.Random, fields: Fields) -> Fields:
        """Another problem's fields, with other sizes of the same kinds."""
        kinds = {name: self._keys[name].domain.kinds_of(fields[name]) for name in self.sized_keys if name in fields}
        return self.changed_fields(rng, fields, {name: rng.choice(each) for name, each in kinds.items() if each})

    def lengthened(self, rng: random.Random, fields: Fields, key: str, factor: float) -> Fields:
        domain = self._keys[key].domain
        assert isinstance(domain, Sized)
        return self._with_multiples({**fields, key: domain.lengthened(fields[key], factor, Drawing(rng))})

    def problem(self, fields: Fields) -> Problem:
        """Raises InputError if the keys contradict each other."""
        return self._build(fields)

    def has_idle_key(self, fields: Fields, problem: Problem) -> bool:
        """Whether a drawn key for an operand's place changes nothing, as padding does for a vector."""
        placing = self.op.schema.operand_keys.intersection(fields).difference(self.fixed)
        return bool(placing) and not placing <= problem.fields().keys()

    def features_of(self, fields: Fields) -> list[int]:
        """The numbers of the features of some fields, in rising order."""
        found = [(name, DEFAULT) for name in self._common if name not in fields]
        for name, text in fields.items():
            if name in self._keys:
                found += [(name, kind) for kind in self._keys[name].domain.kinds_of(text)]
        return sorted([self._numbers[each] for each in found if each in self._numbers])

    def families_of(self, features: Iterable[int]) -> list[int]:
        """Let one feature stand for all that place an operand in the same way, such as an odd pad_q or pad_v."""
        return sorted({self._families[feature] for feature in features})

    def _searched_keys(self, op: Op, for_own_kernel: bool) -> dict[str, _Searched]:
        hints = {name: hint for name, hint in self._hints.items() if name not in self.fixed and hint.share != 0}
        overriding = tuple(f"{name}_" for name in _KEYS_OF_ALL_OPERANDS if name in self.fixed)
        hints = {name: hint for name, hint in hints.items() if not name.startswith(overriding)}
        if for_own_kernel:
            hints = {name: hint for name, hint in hints.items() if not hint.is_unspoken}
        keys, searched = op.schema.keys, {}
        rare = [keys[name] for name, hint in hints.items() if hint.share is None and not keys[name].is_required]
        for name, hint in hints.items():
            key, domain = keys[name], hint.domain
            if domain is None:
                raise TypeError(f"the key {name} of {op.name} has a parser of its own; give it a hint with a domain")
            if not (key.is_required or key.always_shown):
                domain = domain.without(spell(key.default))
            share = 1.0 if key.is_required else hint.share
            if share is None:
                peers = sum(bool(other.operand) == bool(key.operand) for other in rare)
                share = min((_PLACING_KEYS if key.operand else _OTHER_RARE_KEYS) / peers, _MOST_RARE_SHARE)
            searched[name] = _Searched(domain, share, hint.needs)
        return searched

    def _drawn(self, drawing: Drawing, wanted: Wanted) -> Fields:
        fields, due = drawing.fields, dict(wanted)
        for name, kind in wanted.items():
            for other, its_kind in self._keys[name].needs.items() if kind != DEFAULT else ():
                if its_kind or other not in fields:
                    due[other] = due.get(other) or its_kind
        fields |= self.fixed
        for name, key in self._keys.items():  # In the schema's order, since a key may depend on an earlier one.
            if due.get(name) == DEFAULT:
                fields.pop(name, None)
            elif name in due:
                fields[name] = key.domain.draw(drawing, due[name])
        return self._with_multiples(fields)

    def _with_multiples(self, fields: Fields) -> Fields:
        """Round sizes up to multiples of the keys that must divide them. A fixed size lowers that key instead."""
        for name, hint in self._hints.items():
            if hint.divides and name in fields:
                divisor = self._count(fields, name) or 1
                if name not in self.fixed:
                    divisor = math.gcd(
                        divisor, *(self._count(fields, each) for each in hint.divides if each in self.fixed)
                    )
                    fields[name] = str(divisor)
                for each in (each for each in hint.divides if each not in self.fixed):
                    fields[each] = str(-(-max(self._count(fields, each), 1) // divisor) * divisor)
        return fields

    @staticmethod
    def _count(fields: Fields, name: str) -> int:
        return int(fields.get(name, 1))


def spaces_of(
    names: Iterable[str], *, for_own_kernel: bool = False, narrowed: Mapping[str, Mapping[str, Hint]] | None = None
) -> list[Space]:
    """Read operations such as `attention:dtype=bf16`, and defined problems such as `kernels.py:swiglu`.

    A user's own kernel gets only the keys that its arguments tell it of. `narrowed` has a backend's own hints,
    by operation.
    """
    spaces = []
    for name in dict.fromkeys(names):
        if is_in_file(name):
            spaces.append(_defined_space(name, for_own_kernel))
            continue
        with about(name.strip()[:300]):
            op_name, _, keys = name.partition(":")
            op = find_operation(op_name.strip())
            spaces += _built_in_spaces(op, parse_fields(keys), for_own_kernel, (narrowed or {}).get(op.name, {}))
    return spaces


def _built_in_spaces(op: Op, given: Fields, for_own_kernel: bool, narrowed: Mapping[str, Hint]) -> list[Space]:
    """An operation, and those that a key selects under its name, as far as they have the fixed keys.

    A backend's hints are for the operation itself, so with them the others are searched only if a key selects one.
    """
    fixed = {name: op.canonical(name, text.lower()) for name, text in given.items()}
    selected, spaces = op.selected_by(fixed), []
    others = () if narrowed else op.specialised_by.values()
    for each in [selected] if selected else dict.fromkeys([op, *others]):
        try:
            for name, text in fixed.items():
                each.schema.parse(name, text)
        except InputError:
            if each is op or selected:
                raise
            continue
        hints = each.hints() if each.hints else Hints({}, _usual_effort)
        if each is op:
            hints = hints._replace(keys={**hints.keys, **narrowed})
        spaces.append(Space(each, fixed, each.problem, hints, for_own_kernel=for_own_kernel))
    return spaces


def _defined_space(name: str, for_own_kernel: bool) -> Space:
    """Sizes are drawn up to twice their defined values, and free ones need not be large to be long."""
    problem = parse_problem(name)
    fields, keys = problem.fields(), problem.op.schema.keys
    stated = parse_fields(name.partition(".py:")[2].partition(":")[2], keep_case=True)
    hints = {"dtype": Hint(share=0.7), "view": Hint(share=0.4), "backward": Hint(share=0.5), "partials": NEVER}
    for size in (each for each, key in keys.items() if key.is_required):
        hints[size] = Hint(Count(max(2 * min(int(fields[size]), 2048), 8)))
    build = functools.partial(_beside, problem)
    fixed = {each: problem.op.canonical(each, text.lower()) for each, text in stated.items()}
    return Space(problem.op, fixed, build, Hints(hints, _usual_effort), for_own_kernel=for_own_kernel)


def _beside(problem: Problem, fields: Fields) -> Problem:
    return problem.from_fields(problem.fields() | fields)


def _usual_effort(problem: Problem) -> Effort:
    """Assume that a reference runs some dozen times, on a few indexes of the batch."""
    values = sum(spec.size for spec in problem.operands.values())
    batch = math.prod(problem.values[name] for name in problem.batch_keys)
    return Effort(8 * values, 24 * values * min(batch, 16) / max(batch, 1))

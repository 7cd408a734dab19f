"""Turn the entries of one document into cases, each once.

A case's fields fall into three groups: its shape, its arithmetic and the rest. Each group takes few distinct values,
so each value is converted once, and a case costs three look-ups.
"""

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from kernelproof.plan.case import Case
from kernelproof.plan.gemm_ids import Part, join
from kernelproof.plan.hipblaslt import meaning
from kernelproof.plan.hipblaslt.expansion import Axes, Values, is_plain
from kernelproof.plan.hipblaslt.filters import KNOWN_BUG, PLATFORMS, Entry, KnownBug, check_pattern
from kernelproof.plan.hipblaslt.schema import Field
from kernelproof.plan.refusals import Slip

T = TypeVar("T")
_UNSET = object()
_SHAPE_KEYS = (*meaning.SHAPE, meaning.SCAN)
_SLOTS = ("gsu_vector", "wgm_vector")


@dataclass(slots=True)
class Seen:
    """What the documents of one file share."""

    groups: dict[object, int] = field(default_factory=dict)
    records: set[tuple[object, ...]] = field(default_factory=set)
    ids: dict[str, int] = field(default_factory=dict)
    repeats: int = 0
    unset: dict[str, None] = field(default_factory=dict)  # Declared fields that some case left without a value.
    assumed: dict[str, None] = field(default_factory=dict)  # Unknown fields whose default is not 0.
    empty: list[str] = field(default_factory=list)  # Entries that give no case.
    slips: dict[str, Slip] = field(default_factory=dict)  # Mistyped keys in included files, by their place.
    bugs: set[tuple[str, ...]] = field(default_factory=set)  # The known bugs that match one case, in order.
    functions: set[str] = field(default_factory=set)


@dataclass(frozen=True, slots=True)
class _Rest:
    name: str
    category: str
    gpu_arch: str
    gpu_arch_exclude: str
    tag: str
    lacking: str  # What it asks of a check, and we cannot do.


class _Group(dict[tuple[Any, ...], tuple[int, int, T]], Generic[T]):
    """From its raw values: a number for their bytes, a bit for each known bug that they allow, and their meaning."""

    def __init__(self, keys: Sequence[str], convert: Callable[[Values], tuple[int, int, T]]) -> None:
        self._keys = keys
        self._convert = convert
        self.pick = operator.itemgetter(*keys, "", "")  # Always a tuple.

    def __missing__(self, raw: tuple[Any, ...]) -> tuple[int, int, T]:
        pairs = zip(self._keys, raw, strict=False)
        self[raw] = self._convert({key: value for key, value in pairs if value is not _UNSET})
        return self[raw]


def _only_value(default: object) -> object:
    """A list of one value expands to that value, so that is the default."""
    while isinstance(default, list) and len(default) == 1:
        default = default[0]
    return default


class Records:
    def __init__(
        self,
        fields: Mapping[str, Field],
        defaults: Values,
        bugs: Sequence[KnownBug],
        slips: Mapping[str, str],
        seen: Seen,
    ) -> None:
        """`slips` says, for each mistyped key, why a case that has it is unsupported."""
        self._fields, self._bugs, self._slips, self._seen = fields, bugs, slips, seen
        names = [name for name in fields if name != PLATFORMS]  # The generator overwrites that one.
        arithmetic = [name for name in names if meaning.is_arithmetic(name)]
        placed = {*arithmetic, *_SHAPE_KEYS}
        rest = [
            name
            for name in dict.fromkeys([*names, *(key for bug in bugs for key in bug.conditions)])
            if name not in placed
        ]
        defaults = {key: _only_value(value) for key, value in defaults.items()}
        plain = {key: value for key, value in defaults.items() if is_plain(value)}
        self._base = dict.fromkeys(["", *placed, *rest], _UNSET) | plain
        self._defaults = {
            name: fields[name].store(meaning.NEUTRAL.get(name.lower(), plain.get(name))) for name in names
        }
        seen.assumed |= {name: None for name in arithmetic if meaning.is_unknown(name) and plain.get(name)}
        self._stored: dict[tuple[str, object], object] = {}
        self._arithmetic_keys, self._rest_keys = arithmetic, rest
        self._shapes = _Group(_SHAPE_KEYS, self._shape)
        self._computations = _Group(arithmetic, self._computation)
        self._rests = _Group(rest, self._rest)

    def cases(
        self, blocks: Iterator[tuple[Values, Axes]], source: str, remarks: tuple[tuple[str, str], ...]
    ) -> Iterator[Case]:
        seen, shapes, computations, rests = self._seen, self._shapes, self._computations, self._rests
        origins: dict[tuple[object, ...], tuple[Entry, str]] = {}
        for fixed, axes in blocks:
            values = self._base | fixed
            slip = next((reason for key, reason in self._slips.items() if key in fixed), "")
            for combination in itertools.product(*axes.values()):
                values.update(zip(axes, combination, strict=True))
                shape_id, shape_bugs, (shape, parts) = shapes[shapes.pick(values)]
                computation_id, computation_bugs, computation = computations[computations.pick(values)]
                rest_id, rest_bugs, rest = rests[rests.pick(values)]
                bugs = shape_bugs & computation_bugs & rest_bugs
                if (key := (rest_id, rest.category, bugs, computation.needs)) not in origins:
                    origins[key] = self._origin(rest, bugs, computation.needs, source, remarks)
                origin, tag = origins[key]
                record = (
                    shape_id,
                    computation_id,
                    rest_id,
                    origin.category,
                    (origin.bug and origin.bug.platforms) or (),
                )
                if record in seen.records:
                    seen.repeats += 1
                    continue
                seen.records.add(record)
                if computation.context not in parts:
                    parts[computation.context] = meaning.shape_part_of(shape, dict(computation.context))
                name, unsupported = join(parts[computation.context], computation.part, computation.op)
                name += tag
                if rest.lacking and not unsupported:
                    unsupported = f"kernelproof cannot check {rest.lacking}"
                if (count := seen.ids.get(name, 0) + 1) > 1:  # They differ in a field that says nothing to us.
                    seen.ids[name], name = count, f"{name}~{count}"
                seen.ids[name] = 1
                yield Case(name, source, slip or unsupported, False, origin)
        if not origins:
            seen.empty.append(source)

    def _origin(
        self, rest: _Rest, matching: int, needs: tuple[str, ...], source: str, remarks: tuple[tuple[str, str], ...]
    ) -> tuple[Entry, str]:
        # The generator asks whether the category is a part of that word, not whether it is that word.
        bugs = [bug for bit, bug in enumerate(self._bugs) if matching >> bit & 1 and rest.category not in KNOWN_BUG]
        self._seen.bugs.add(tuple(bug.source for bug in bugs))
        category = KNOWN_BUG if bugs and not bugs[0].platforms else rest.category
        entry = Entry(
            name=rest.name,
            source=source,
            category=category,
            needs=needs,
            remarks=remarks,
            gpu_arch=rest.gpu_arch,
            gpu_arch_exclude=rest.gpu_arch_exclude,
            bug=bugs[0] if bugs else None,
        )
        return entry, "#" + "/".join(filter(None, (category, rest.name, rest.tag)))

    def _shape(self, given: Values) -> tuple[int, int, tuple[meaning.Spelled, dict[object, Part]]]:
        values = meaning.complete_shape(meaning.with_scan(given))
        declared = {key: self._fields[key] for key in meaning.SHAPE if key in self._fields}
        spelled = {key.lower(): each.spell(values.get(key)) for key, each in declared.items()}
        return self._identify(self._store(values, meaning.SHAPE)), self._allowed(values, _SHAPE_KEYS), (spelled, {})

    def _computation(self, values: Values) -> tuple[int, int, meaning.Computation]:
        stored = self._store(values, self._arithmetic_keys)
        # A type that has no value is 0 like any field, but an optional one must not become f32.
        known = {key: values.get(key) for key in stored if key in values or "input" not in key}
        computation = meaning.computation_of(known, self._changed(values, stored), self._fields)
        self._seen.functions.add(str(values.get("function")))
        return self._identify(stored), self._allowed(values, self._arithmetic_keys), computation

    def _rest(self, values: Values) -> tuple[int, int, _Rest]:
        stored = self._store(values, self._rest_keys)
        name, category, *patterns = (
            str(stored.get(key, "")) for key in ("name", "category", "gpu_arch", "gpu_arch_exclude")
        )
        for pattern in patterns:
            check_pattern(pattern)
        changed, (arch, arch_exclude) = self._changed(values, stored), patterns
        rest = _Rest(name, category, arch, arch_exclude, meaning.tag_of(changed), meaning.unmet_demand(changed))
        stored.pop("category", None)  # A known bug may replace it.
        return self._identify(stored), self._allowed(values, self._rest_keys), rest

    def _store(self, values: Values, keys: Sequence[str]) -> dict[str, object]:
        stored = {}
        for key in keys:
            if key in self._fields:
                if (pair := (key, values.get(key))) not in self._stored:
                    self._stored[pair] = self._fields[key].store(pair[1])
                    self._seen.unset |= {key: None} if pair[1] is None else {}
                stored[key] = self._stored[pair]
        return stored

    def _changed(self, values: Values, stored: Mapping[str, object]) -> meaning.Spelled:
        keys = (key for key, value in stored.items() if value != self._defaults[key])
        return {key.lower(): self._fields[key].spell(values.get(key)) for key in keys}

    def _identify(self, stored: Mapping[str, object]) -> int:
        return self._seen.groups.setdefault(repr(list(stored.values())), len(self._seen.groups))

    def _allowed(self, values: Values, keys: Sequence[str]) -> int:
        def holds(key: str, wanted: object) -> bool:
            if key in _SLOTS:
                return bool(values.get(key)) and wanted in ([], values[key])
            resolve = self._fields[key].resolve if key in self._fields else lambda value: value
            return key in values and resolve(values[key]) == resolve(wanted)

        return sum(
            all(holds(key, wanted) for key, wanted in bug.conditions.items() if key in keys) << bit
            for bit, bug in enumerate(self._bugs)
        )

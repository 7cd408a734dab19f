"""When a rule holds: where the tests run, and which of them it is about."""

import contextlib
import fnmatch
import functools
import operator
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import cachetools

from kernelproof.errors import InputError
from kernelproof.targets.chip import Target

if TYPE_CHECKING:
    from packaging.specifiers import SpecifierSet

    from kernelproof.ops.base import Problem

COMPARISONS: dict[str, Callable[[float, float], bool]] = {
    "<=": operator.le,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
}
_PROBLEM = re.compile(r"(\w+):(\w+=[^\s#\]]*)")
_COMBINATION = re.compile(r"\[\w+=.*\]")
_SIZES = re.compile(r"(?<=^matmul:)m=\d+,n=\d+,k=\d+")
_SIZED = {*"mnk", *(f"{key}{letter}" for key in ("ld", "stride_") for letter in "abcd")}  # Keys that follow those.
Parsed = tuple["Problem | None", dict[str, str]]
_KIN: cachetools.LRUCache[str, Parsed] = cachetools.LRUCache(4096)


@dataclass(frozen=True, slots=True)
class Scene:
    """Where tests run. A rule that asks for something which is not known here does not hold."""

    target: Target
    suite: str | None = None
    backend: str | None = None
    versions: Mapping[str, str] = field(default_factory=dict)

    @property
    def has_kernel_cases(self) -> bool:
        """Whether its tests may be problems that a backend runs, and not those of a gtest or pytest suite."""
        return self.backend is not None or self.suite is None


@dataclass(frozen=True, slots=True)
class Where:
    chips: frozenset[str] | None = None
    families: tuple[str, ...] = ()  # As written. They also hold for a chip that has no row.
    simulator: bool | None = None
    suites: tuple[str, ...] = ()
    backends: tuple[str, ...] = ()
    versions: "tuple[tuple[str, SpecifierSet], ...]" = ()

    def holds(self, scene: Scene) -> bool:
        return self.holds_but_for_versions(scene) and all(
            # A nightly or a vendor's build counts as the release that it leads to.
            (release := re.match(r"\d+(\.\d+)*", scene.versions.get(name, ""))) and release[0] in wanted
            for name, wanted in self.versions
        )

    def holds_but_for_versions(self, scene: Scene) -> bool:
        return (
            (
                self.chips is None
                or scene.target.chip.name in self.chips
                or any(map(scene.target.chip.is_in, self.families))
            )
            and self.simulator in (None, scene.target.simulator)
            and self.is_for_suite(scene.suite)
            and _any_glob(self.backends, scene.backend)
        )

    def is_for_suite(self, suite: str | None) -> bool:
        """Whether it holds in a suite. A step's name stands for the whole of its matrix, such as `unit[MODE=1]`."""
        return _any_glob(self.suites, suite) or _any_glob(self.suites, suite and _COMBINATION.sub("", suite))

    def covers(self, other: "Where") -> bool:
        """Whether it holds wherever the other does, as far as the two alone show."""
        return (
            (self.chips is None or (other.chips is not None and other.chips <= self.chips))
            and self.simulator in (None, other.simulator)
            and _globs_cover(self.suites, other.suites)
            and _globs_cover(self.backends, other.backends)
            and all(each in other.versions for each in self.versions)
        )


@dataclass(frozen=True, slots=True)
class Comparison:
    sign: str
    number: float
    modulus: int = 0  # It is about the remainder.

    def holds(self, text: str) -> bool:
        try:
            value = float(text)
        except ValueError:  # Such as `backward=w` or `stride=1x2`, which differs from every number and has no order.
            return self.sign == "!=" and not self.modulus
        return COMPARISONS[self.sign](value % self.modulus if self.modulus else value, self.number)


Choice = str | tuple[Comparison, ...]  # A value, or comparisons that all hold.


class Subject:
    """A test, and the problem that its id holds, if any."""

    def __init__(self, test: str) -> None:
        self.id = test

    @functools.cached_property
    def op(self) -> str | None:
        return found[1] if (found := _PROBLEM.search(self.id)) else None

    def has(self, wanted: Mapping[str, Collection[Choice]]) -> bool:
        for key in sorted(wanted, key=_SIZED.__contains__):
            problem, fields = self._problem if key in _SIZED else self._kin
            values = [choice for choice in wanted[key] if isinstance(choice, str)]
            if key not in fields:
                return False
            # Only the problem knows whether its f32 is TF32.
            is_named = (
                problem.matches({key: values}) if problem and fields.get("tf32") == "1" else fields[key] in values
            )
            if not (is_named or _compares(wanted[key], fields[key])):
                return False
        return True

    @functools.cached_property
    def _problem(self) -> Parsed:
        return _parsed(self.id)

    @functools.cached_property
    def _kin(self) -> Parsed:
        """One that differs in its sizes at most. A vendor's suite has a hundred sizes of each matmul."""
        found = _PROBLEM.search(self.id)
        name = _SIZES.sub("", found[0]) if found else ""
        if name not in _KIN:
            if _SIZED - self._problem[1].keys():
                return self._problem
            _KIN[name] = self._problem
        return _KIN[name]


def _parsed(test: str) -> Parsed:
    """Parse an id, and add its defaults. A case that we cannot check has those of the nearest one that we can."""
    from kernelproof.ops import find_operation, make_problem, parse_problem

    if not (found := _PROBLEM.search(test)):
        return None, {}
    for text in (found[0], re.sub(r"(?<=[^=])-[^,]*$", "", found[0])):  # pytest joins parameters with a dash.
        with contextlib.suppress(InputError):
            problem = parse_problem(text)
            return problem, problem.fields(defaults=True)
    given = dict(pair.partition("=")[::2] for pair in found[2].split(","))
    with contextlib.suppress(InputError):
        keys = find_operation(found[1]).schema.keys
        given = make_problem(found[1], {key: given[key] for key in given if key in keys}).fields(defaults=True) | given
    return None, given


@dataclass(frozen=True, slots=True)
class Which:
    ids: tuple[str, ...] = ()
    ops: tuple[str, ...] = ()
    fields: Mapping[str, tuple[Choice, ...]] = field(default_factory=dict)

    def holds(self, test: Subject) -> bool:
        return (
            _any_glob(self.ids, test.id)
            and (not self.ops or test.op in self.ops)
            and (not self.fields or test.has(self.fields))
        )

    def covers(self, other: "Which") -> bool:
        """Whether it holds for every test that the other does, as far as the two alone show."""
        return (
            _globs_cover(self.ids, other.ids)
            and _globs_cover(self.ops, other.ops)
            and all(
                key in other.fields and all(_choices_cover(choices, each) for each in other.fields[key])
                for key, choices in self.fields.items()
            )
        )


def is_possible(choice: Choice) -> bool:
    """False for bounds that leave no number between them."""
    return (
        isinstance(choice, str)
        or any(each.modulus for each in choice)
        or any(_compares([choice], probe) for probe in _probes(choice))
    )


def _choices_cover(choices: Collection[Choice], other: Choice) -> bool:
    if other in choices or isinstance(other, str):
        return other in choices or _compares(choices, str(other))
    every = [*other, *(each for choice in choices if not isinstance(choice, str) for each in choice)]
    return not any(each.modulus for each in every) and all(
        _compares(choices, probe) for probe in _probes(every) if _compares([other], probe)
    )


def _probes(comparisons: Collection[Comparison]) -> list[str]:
    """A number at, just below and just above each bound."""
    return [
        str(each.number + side * 2.0**-20 * max(1, abs(each.number))) for each in comparisons for side in (-1, 0, 1)
    ]


def _compares(choices: Collection[Choice], value: str) -> bool:
    return any(not isinstance(choice, str) and all(each.holds(value) for each in choice) for choice in choices)


def _any_glob(patterns: Collection[str], text: str | None) -> bool:
    return not patterns or (text is not None and any(_glob(pattern).match(text) for pattern in patterns))


def _globs_cover(patterns: Collection[str], others: Collection[str]) -> bool:
    wide = [pattern for pattern in patterns if "?" not in pattern]  # A ? would match the other's *.
    return not patterns or all(other in patterns or (wide and _any_glob(wide, other)) for other in others or ["*"])


@functools.cache
def _glob(pattern: str) -> re.Pattern[str]:
    """Brackets stand for themselves, as pytest's ids need."""
    return re.compile(fnmatch.translate(pattern.replace("[", "[[]")))

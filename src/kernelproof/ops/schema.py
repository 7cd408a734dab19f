"""The keys of a problem's id: how each is read, what it defaults to, and how it is spelled."""

import operator
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from kernelproof.errors import InputError, unknown
from kernelproof.ops.key_values import spell

Values = dict[str, Any]  # Parsed values, by their keys.
COMMON_KEYS = ("rounding", "stream")  # Every problem has them.
KEYS_PAGE = "docs/reference/keys.md"  # `make docs` writes it from the keys' definitions.
_REQUIRED = object()
_OF_A_FAMILY = re.compile(r"(?P<family>ld|stride_|pad_|offset_|view_)(?P<operand>\w+)")


@dataclass(frozen=True)
class Derived:
    """A default that depends on the keys that were given, and on those before it in the id."""

    compute: Callable[[Values], Any]
    description: str  # The rule in words, for the manual.


@dataclass
class Key:
    """One key of an id. As an attribute of a problem's class, it gives the problem's value for that key."""

    parse: Callable[[str], Any]
    description: str  # What the key means, for the manual.
    default: Any = _REQUIRED
    always_shown: bool = False  # An id has the key even at its default.
    name: str = ""  # In an id. By default, that of its attribute.
    operand: str = ""  # The one operand whose place in memory it describes.

    @property
    def is_required(self) -> bool:
        return self.default is _REQUIRED

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = self.name or name

    def __get__(self, problem: Any, owner: type) -> Any:
        return self if problem is None else problem.values[self.name]


def key(
    parse: Callable[[str], Any],
    description: str,
    default: Any = _REQUIRED,
    *,
    always_shown: bool = False,
    name: str = "",
    operand: str = "",
) -> Any:
    """Declare a key in a problem's class, under the type of its values."""
    return Key(parse, description, default, always_shown, name, operand)


def same_as(name: str) -> Derived:
    return Derived(operator.itemgetter(name), f"as `{name}`")


class Schema:
    """The keys of one operation, in the order of its ids."""

    def __init__(self, keys: Iterable[Key], advice: str = "", *, page: str = KEYS_PAGE) -> None:
        self.keys = {each.name: each for each in keys}
        self.operand_keys = frozenset(name for name, each in self.keys.items() if each.operand)
        self._advice = advice  # For an id that lacks a required key.
        self._page = page  # The page of the manual that explains the keys.
        self._required = [name for name, each in self.keys.items() if each.is_required]
        self._derived = {
            name: each.default.compute for name, each in self.keys.items() if type(each.default) is Derived
        }
        self._constants = {name: each.default for name, each in self.keys.items() if name not in self._derived}

    @classmethod
    def of(cls, problem_class: type, advice: str, leading: Iterable[str] = ()) -> "Schema":
        """The keys that a class and its bases declare, with the `leading` ones first and the common ones last."""
        members = (vars(base).values() for base in reversed(problem_class.__mro__))
        keys = {member.name: member for own in members for member in own if isinstance(member, Key)}
        common = {name: keys.pop(name) for name in COMMON_KEYS}
        return cls(({name: keys[name] for name in leading} | keys | common).values(), advice)

    def parse(self, name: str, text: str) -> Any:
        if name not in self.keys:
            raise self._unknown_key(name)
        try:
            return self.keys[name].parse(text)
        except InputError as error:
            raise InputError(f"{name}={text[:80]}: {error}") from None

    def _unknown_key(self, name: str) -> InputError:
        """The error lists a family of keys that every operand has once, as in `pad_X`."""
        listed, operands = [], []
        for known, each in self.keys.items():
            if each.operand and (member := _OF_A_FAMILY.fullmatch(known)):
                listed.append(f"{member['family']}X")
                operands.append(member["operand"])
            else:
                listed.append(known)
        error = unknown("key", name, dict.fromkeys(listed), aliases=self.operand_keys)
        legend = f" (X is one of {', '.join(dict.fromkeys(operands))})" if operands else ""
        return InputError(f"{error}{legend}; {self._page} explains them")

    def with_defaults(self, given: Values) -> Values:
        if missing := [name for name in self._required if name not in given]:
            raise InputError(f"no {' or '.join(missing)} is given{self._advice and '; '}{self._advice}")
        values = self._constants | given
        for name, compute in self._derived.items():
            if name not in given:
                values[name] = compute(values)
        return values

    def spell(self, values: Values, *, defaults: bool) -> dict[str, str]:
        """The fields of an id; with `defaults`, those that it leaves out too."""
        if defaults:
            return {name: spell(values[name]) for name in self.keys}
        usual = self._constants | {name: compute(values) for name, compute in self._derived.items()}
        keys = self.keys.items()
        return {name: spell(values[name]) for name, each in keys if values[name] != usual[name] or each.always_shown}


def format_id(op: str, fields: Mapping[str, object]) -> str:
    return f"{op}:" + ",".join([f"{name}={value}" for name, value in fields.items()])

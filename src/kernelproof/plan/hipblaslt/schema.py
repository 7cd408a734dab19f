"""The fields that a document declares, and the values that its generator would store in them."""

import ctypes
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kernelproof.config.yaml_nodes import Node, Place, to_python
from kernelproof.errors import InputError

_TYPE = re.compile(r"(\w+)(?:\s*\*\s*([0-9]{1,9}))?")
_NUMBER_CODES = set("?bBhHiIlLqQfdg")


@dataclass(frozen=True, slots=True)
class Field:
    name: str
    ctype: Any
    count: int  # Of an array; bytes, for text.
    labels: Mapping[str, int] | None  # Of its own enum.
    namespace: Mapping[str, int]  # Of every enum: any of these labels may stand in any enum's field.
    _spelled: dict[object, str] = field(default_factory=dict)

    @property
    def is_text(self) -> bool:
        return self.ctype is ctypes.c_char

    def resolve(self, value: object) -> object:
        return self.namespace.get(value, value) if self.labels is not None and isinstance(value, str) else value

    def store(self, value: object) -> object:
        """Equal for two values if they give the same bytes."""
        if self.is_text:
            if not isinstance(value, str | None):
                raise InputError(f"{self.name}: {value} must be text; put it in quotes")
            if len((value or "").encode()) > self.count:
                raise InputError(f"{self.name}: {value} is longer than its field of {self.count} bytes; shorten it")
            return value or ""
        if not isinstance(value, tuple):
            return self._number(value)
        if len(value) > self.count:
            raise InputError(f"{self.name} has {len(value)} members, and its field holds {self.count}; remove some")
        numbers = [self._number(each) for each in value]
        while len(numbers) > 1 and not numbers[-1]:
            numbers.pop()
        return tuple(numbers) if len(numbers) > 1 else numbers[0] if numbers else 0

    def spell(self, value: object) -> str:
        """Write a value in lower case. An enum's value goes by its own label for that number."""
        if value not in self._spelled:
            self._spelled[value] = self._spell(value).lower()
        return self._spelled[value]

    def _spell(self, value: object) -> str:
        if isinstance(value, tuple):
            return "+".join(map(self.spell, value))
        stored = self.store(value)
        if self.labels is not None:
            labels = [label for label, number in self.labels.items() if number == stored]
            return min(labels, key=lambda label: label == "default", default=str(stored))
        if isinstance(stored, str) and not self.is_text:  # As written, not as single precision prints.
            return repr(float(str(value or 0))).removesuffix(".0") if not isinstance(value, bool) else stored
        return str(stored)

    def _number(self, value: Any) -> object:
        try:
            if self.ctype._type_ in "fdg":
                return repr(self.ctype(float(value or 0)).value)  # Text, so that NaN equals NaN.
            if self.ctype is ctypes.c_bool and isinstance(value, str):
                raise TypeError
            return int(self.ctype(self.resolve(value or 0)).value)
        except (TypeError, ValueError, OverflowError):
            expected = f"one of {', '.join(self.labels)}" if self.labels else "a number"
            raise InputError(f"{self.name}: {str(value)[:80]} is not a value for it; give {expected}") from None


def read_schema(document: Node, place: Place) -> dict[str, Field]:
    types: dict[str, tuple[Any, dict[str, int] | None]] = {}
    namespace: dict[str, int] = {}

    def find(name: str, node: Node) -> tuple[Any, dict[str, int] | None]:
        ctype = getattr(ctypes, name, None) if name.startswith("c_") else None
        if name not in types and ctype is not ctypes.c_char and getattr(ctype, "_type_", "") not in _NUMBER_CODES:
            raise InputError(f"{place(node.line)}: unknown type {name[:80]!r}; give a ctypes name, or one of Datatypes")
        return types.get(name, (ctype, None))

    for name, node in _pairs(document.get("Datatypes"), place):
        if isinstance(node.value, dict):
            labels = to_python(node.get("attr")) or {}
            if not isinstance(labels, dict) or not all(isinstance(number, int) for number in labels.values()):
                raise InputError(f"{place(node.line)}: the attr of {name} must give each label a whole number")
            base = next((str(base.value) for base in node.get("bases").items), "c_int")
            types[name] = find(base, node)[0], labels
            namespace |= labels
        elif str(node.value) in namespace:
            namespace[name] = namespace[str(node.value)]
            for _, labels in types.values():
                if labels and node.value in labels:
                    labels[name] = labels[node.value]
        else:
            types[name] = find(str(node.value), node)
    fields = {}
    for name, node in _pairs(document.get("Arguments"), place):
        match = _TYPE.fullmatch(str(node.value))
        ctype, labels = find(match[1] if match else str(node.value), node)
        fields[name] = Field(name, ctype, int((match and match[2]) or 1), labels, namespace)
    return fields


def _pairs(table: Node, place: Place) -> list[tuple[str, Node]]:
    pairs: list[tuple[str, Node]] = []
    for row in table.items:
        if not isinstance(row.value, dict):
            raise InputError(f"{place(row.line)}: expected `- NAME: TYPE`")
        pairs += row.value.items()
    return pairs

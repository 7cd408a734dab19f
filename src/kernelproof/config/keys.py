"""The keys of a YAML mapping as the fields of a dataclass. One declaration gives the reader and the JSON Schema."""

import dataclasses
import keyword
import re
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass
from typing import Any

from kernelproof.config.text import SWITCHES, parse_duration, split_words
from kernelproof.config.yaml_nodes import Node
from kernelproof.errors import InputError, unknown

Schema = dict[str, Any]
VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_SCALAR: Schema = {"type": ["string", "number", "boolean"]}


class Misplaced(InputError):
    """An error at a line of a file. Whoever catches it adds the file's name."""

    def __init__(self, line: int, message: object) -> None:
        super().__init__(message)
        self.line = line


@dataclass(frozen=True, slots=True)
class Kind:
    """What a key's value may be: how it is read, and its JSON Schema."""

    read: Callable[[Node, str], Any]  # Takes the key's name too.
    schema: Schema


def key(kind: Kind, description: str, default: Any = MISSING) -> Any:
    """Declare a dataclass's field as a key. One with no default is required."""
    return dataclasses.field(default=default, metadata={"kind": kind, "description": description})


def scalar(parse: Callable[[str], Any], schema: Schema) -> Kind:
    def read(node: Node, name: str) -> Any:
        if not isinstance(node.value, str) or not node.value.strip() or "\0" in node.value:
            raise Misplaced(node.line, f"{name} needs one value; put it in quotes if it has a comma, colon or bracket")
        try:
            return parse(node.value.strip())
        except InputError as error:
            raise Misplaced(node.line, f"{name}: {error}") from None

    return Kind(read, schema)


def several(kind: Kind) -> Kind:
    """Return the kind that takes a list of this kind, or one item alone."""
    return Kind(
        lambda node, name: tuple(kind.read(each, name) for each in node.items),
        {"anyOf": [kind.schema, {"type": "array", "items": kind.schema}]},
    )


def whole(least: int, most: int) -> Kind:
    def parse(text: str) -> int:
        if not (re.fullmatch("[0-9]{1,18}", text) and least <= int(text) <= most):
            raise InputError(f"{text[:80]!r} is not a whole number from {least} to {most:,}; give one")
        return int(text)

    return scalar(parse, {"type": "integer", "minimum": least, "maximum": most})


def choice(*words: str) -> Kind:
    def parse(text: str) -> str:
        if text.lower() not in words:
            raise unknown("value", text, words)
        return text.lower()

    return scalar(parse, {"enum": list(words)})


def matching(pattern: str, way_out: str) -> Kind:
    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise InputError(
                f"{text[:80]!r} is not valid here; {way_out}"
                if "://" not in text
                else f"a URL is not valid here; {way_out}"
            )
        return text

    return scalar(parse, {"type": ["string", "integer"], "pattern": f"^(?:{pattern})$"})


def record(cls: type[Any]) -> Kind:
    """Return the kind that reads a mapping into a dataclass."""
    properties = {name: {"description": about["description"], **about["kind"].schema} for name, about in _keys(cls)}
    required = [field.name for field in dataclasses.fields(cls) if field.metadata and field.default is MISSING]

    def read(node: Node, name: str) -> Any:
        if not isinstance(node.value, dict):
            raise Misplaced(node.line, f"{name} must be a mapping; its keys are {', '.join(properties)}")
        kinds, values = dict(_keys(cls)), {"line": node.line} if "line" in cls.__dataclass_fields__ else {}
        for given, value in node.value.items():
            if given not in kinds:
                raise Misplaced(node.keys[given].line, unknown(f"key of {name}", given, kinds))
            values[f"{given}_" if keyword.iskeyword(given) else given] = kinds[given]["kind"].read(value, given)
        for needed in required:
            if needed not in values:
                raise Misplaced(node.line, f"{name} has no {needed}; add it. {properties[needed]['description']}")
        return cls(**values)

    return Kind(read, {"type": "object", "properties": properties, "required": required, "additionalProperties": False})


def _keys(cls: type[Any]) -> list[tuple[str, Mapping[str, Any]]]:
    """A key that is a keyword of Python has a field with an underscore after its name."""
    return [(field.name.removesuffix("_"), field.metadata) for field in dataclasses.fields(cls) if field.metadata]


def _switch(text: str) -> bool:
    if text.lower() not in SWITCHES:
        raise InputError(f"{text[:80]!r} is neither true nor false; give one of them")
    return SWITCHES[text.lower()]


def _variables(node: Node, name: str) -> tuple[tuple[str, str], ...]:
    def checked(line: int, variable: str, value: object = None) -> tuple[str, str]:
        if not (VARIABLE.fullmatch(variable) and isinstance(value, str) and "\0" not in value):
            raise Misplaced(line, f"{name}: {variable[:80]!r} must be a name with one value, as in CC: gcc")
        return variable, value

    if isinstance(node.value, dict):
        keys = node.keys
        return tuple(checked(keys[each].line, str(keys[each].value), value.value) for each, value in node.value.items())
    return tuple(checked(each.line, *TEXT.read(each, name).split("=", 1)) for each in node.items)


TEXT = scalar(str, _SCALAR)
TEXTS = several(TEXT)
SWITCH = scalar(_switch, {"type": "boolean"})
WORDS = scalar(split_words, {"type": "string"})
DURATION = scalar(parse_duration, {"type": ["string", "number"], "pattern": "^[0-9.]+ ?[smh]?$"})
VARIABLES = Kind(_variables, {"anyOf": [{"type": "object", "additionalProperties": _SCALAR}, TEXTS.schema]})
# A list whose reader is in a higher layer.
LATER = Kind(lambda node, name: node, {"type": "array", "items": {"type": ["object", "string"]}})

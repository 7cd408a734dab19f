"""The one YAML loader. It keeps line numbers, and refuses what would expand past a limit.

Scalars stay text, and the field that takes one reads it. So in our own files `1e-3` is a number, `0100` is a hundred
and `no` is a word, none of which plain PyYAML gives. Other projects' files mean what PyYAML makes of them, which
`to_python` gives.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import yaml

from kernelproof.config.text import LOOKALIKES, lookalike_in
from kernelproof.errors import InputError

MOST_DEPTH = 32
MOST_NODES = 5_000_000
_TITLE = re.compile(r"(?>(?:[ \t]*+(?:#.*)?\n)*)(\w[^:\n]*+)\n")
_MERGE = "<<"
_RESOLVER, _CONSTRUCTOR = yaml.resolver.Resolver(), yaml.constructor.SafeConstructor()
_TYPED = tuple(f"tag:yaml.org,2002:{name}" for name in ("null", "bool", "int", "float"))

Place = Callable[[int], str]  # From a line of the text to FILE:LINE.


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    line: int
    value: "str | list[Node] | dict[str, Node]"
    quoted: bool = False
    size: int = 1  # Nodes, with every alias counted in full, as for the depth.
    depth: int = 0
    last_line: int = 0  # Of a collection: where the next thing starts.
    keys: "Mapping[str, Node]" = field(
        default_factory=dict
    )  # Of a mapping in our own files: each key as it is written.

    @property
    def items(self) -> "list[Node]":
        """The items of a list. Anything else is a list of itself, unless it is empty."""
        return self.value if isinstance(self.value, list) else [self] if self.value else []

    def get(self, key: str) -> "Node":
        """Look up a key of a mapping. One that is not there gives an empty node."""
        return (self.value.get(key) if isinstance(self.value, dict) else None) or Node(self.line, "")


def load_yaml(text: str, name: str) -> Node | None:
    """The one document of a file of ours, or None. Keys are in lower case, and none may be given twice."""
    documents = _Builder(text, lambda line: f"{name}:{line}", ours=True).documents()
    if len(documents) > 1:
        raise InputError(f"{name}:{documents[1].line}: a second YAML document starts here; remove the --- before it")
    return documents[0] if documents else None


def load_foreign_yaml(text: str, place: Place) -> list[Node]:
    """Every document of another project's file. Keys keep their case, and of two the last counts."""
    return _Builder(text, place, ours=False).documents()


def to_text(node: Node) -> Any:
    """Lists, mappings and text."""
    return _convert(node, lambda scalar: scalar.value, {})


def to_python(node: Node) -> Any:
    """Convert a node to Python's values, with the numbers, booleans and nulls of YAML 1.1."""
    return _convert(node, _typed, {})


def walk(node: Node, seen: set[Node]) -> Iterator[Node]:
    """The collections at and below a node, each once however many aliases it has."""
    if not isinstance(node.value, str) and node not in seen:
        seen.add(node)
        yield node
        for child in node.value.values() if isinstance(node.value, dict) else node.value:
            yield from walk(child, seen)


def _convert(node: Node, scalar: Callable[[Node], Any], done: dict[Node, Any]) -> Any:
    if isinstance(node.value, str):
        return scalar(node)
    if node not in done:
        if isinstance(node.value, list):
            done[node] = [_convert(child, scalar, done) for child in node.value]
        else:
            done[node] = {key: _convert(child, scalar, done) for key, child in node.value.items()}
    return done[node]


def _typed(node: Node) -> Any:
    assert isinstance(node.value, str)
    tag = _RESOLVER.resolve(yaml.ScalarNode, node.value, (not node.quoted, False))
    try:
        if tag in _TYPED:
            return yaml.SafeLoader.yaml_constructors[tag](_CONSTRUCTOR, yaml.ScalarNode(tag, node.value))
    except ValueError:  # Such as 0x_, which looks like a number to the resolver alone.
        pass
    return node.value


def _has_false_syntax(text: str) -> bool:
    """Whether a dash or a blank that matters only looks like one. YAML takes it for a letter."""
    if text.isascii():
        return False
    after_colons = (part[:1] for part in text.partition("#")[0].split(":")[1:])
    return LOOKALIKES.get(text[0]) in ("-", " ", "") or " " in map(LOOKALIKES.get, after_colons)


class _Builder:
    def __init__(self, text: str, place: Place, *, ours: bool) -> None:
        self._events = yaml.parse(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        self._text, self._place = text, place
        self._ours = ours
        self._anchors: dict[str | None, Node] = {}

    def documents(self) -> list[Node]:
        documents = []
        try:
            for event in self._events:
                if isinstance(event, yaml.NodeEvent):
                    documents.append(self._node(event, 0))
                    self._anchors.clear()
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            for number, text in enumerate(self._text.split("\n")[:line], 1):
                if _has_false_syntax(text.lstrip(" ")) or (number == line and lookalike_in(text)):
                    raise self._error(number, f"this is not valid YAML: {lookalike_in(text)}") from None
            if title := _TITLE.match(self._text):  # The parser stumbles only later.
                line = self._text.count("\n", 0, title.start(1)) + 1
                raise self._error(
                    line, f"{title[1][:80]!r} is not a key; if it is a title, start it with # to make it a comment"
                ) from None
            way_out = "indent with plain blanks, and put a value that has { [ , : or # in quotes"
            raise self._error(line, f"this is not valid YAML: {error.problem}; {way_out}") from None
        except yaml.YAMLError as error:
            raise self._error(1, f"this file is not valid YAML: {str(error).splitlines()[0]}") from None
        return [document for document in documents if document.value != ""]

    def _node(self, event: yaml.Event, depth: int) -> Node:
        assert isinstance(event, yaml.NodeEvent)
        line = event.start_mark.line + 1 if event.start_mark else 1
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(
                    line, f"*{event.anchor} has no anchor; define &{event.anchor} before it, not around it"
                )
            return self._anchors[event.anchor]
        if isinstance(event, yaml.ScalarEvent):
            if not event.style and _has_false_syntax(event.value):
                raise self._error(line, lookalike_in(event.value))
            node = Node(line, event.value, quoted=not event.implicit[0])
        else:
            node = self._collection(event, line, depth)
        self._anchors[event.anchor] = node
        return node

    def _collection(self, start: yaml.Event, line: int, depth: int) -> Node:
        too_deep = f"the nesting is deeper than the limit of {MOST_DEPTH}; flatten it"
        if depth >= MOST_DEPTH:
            raise self._error(line, too_deep)
        children, size = [], 1
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            children.append(self._node(event, depth + 1))
            size += children[-1].size
            if size > MOST_NODES:
                raise self._error(line, f"this expands to more than the limit of {MOST_NODES:,} values; split the file")
        value = children if isinstance(start, yaml.SequenceStartEvent) else self._mapping(children)
        below = max((child.depth for child in (value.values() if isinstance(value, dict) else value)), default=0)
        if below >= MOST_DEPTH:
            raise self._error(line, too_deep)
        end = event.start_mark.line + 1 if event.start_mark else line
        return Node(line, value, False, size, below + 1, end, self._keys(children) if isinstance(value, dict) else {})

    def _keys(self, children: list[Node]) -> dict[str, Node]:
        keys: dict[str, Node] = {}
        for key, value in zip(children[::2], children[1::2], strict=True) if self._ours else ():
            for source in value.items if key.value == _MERGE else ():
                keys = {**source.keys, **keys}
            keys[str(key.value).lower()] = key
        return keys

    def _mapping(self, children: list[Node]) -> dict[str, Node]:
        mapping: dict[str, Node] = {}
        merged: list[Node] = []
        for key, value in zip(children[::2], children[1::2], strict=True):
            if not isinstance(key.value, str):
                raise self._error(key.line, "a key must be a word, not a list or a mapping")
            name = key.value.lower() if self._ours else key.value
            if self._ours and name in mapping:
                raise self._error(key.line, f"{key.value} is given twice, first on line {mapping[name].line}; keep one")
            mapping[name] = value
            if name == _MERGE:
                merged = [*(value.value if isinstance(value.value, list) else [value]), *merged]
        mapping.pop(_MERGE, None)
        for source in merged:
            if not isinstance(source.value, dict):
                raise self._error(source.line, f"{_MERGE} takes a mapping, as in {_MERGE}: *name")
            mapping |= {key: value for key, value in source.value.items() if key not in mapping}
        return mapping

    def _error(self, line: int, message: str) -> InputError:
        return InputError(f"{self._place(line)}: {message}")

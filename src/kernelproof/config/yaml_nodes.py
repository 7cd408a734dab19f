"""The one loader for our own YAML files: it keeps line numbers and refuses duplicate keys.

Scalars stay text, and the field that takes one reads it. So `1e-3` is a number, `0100` is a hundred and `no` is a
word, none of which plain PyYAML gives.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import yaml

from kernelproof.errors import InputError

MOST_DEPTH = 32
MOST_NODES = 5_000_000  # With every alias counted in full.
_MERGE = "<<"


@dataclass(frozen=True, slots=True)
class Node:
    line: int
    value: "str | list[Node] | dict[str, Node]"  # Keys are in lower case.
    size: int = 1  # Nodes, with every alias counted in full.


def load_yaml(text: str, name: str) -> Node | None:
    """The file's one document; None if it has none."""
    events = yaml.parse(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    builder = _Builder(events, name)
    documents = []
    try:
        for event in events:
            if isinstance(event, yaml.NodeEvent):
                documents.append(builder.node(event, 0))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{name}:{line}: this is not valid YAML: {error.problem}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{name}: this is not valid YAML: {str(error).splitlines()[0]}") from None
    documents = [document for document in documents if document.value != ""]
    if len(documents) > 1:
        raise InputError(f"{name}:{documents[1].line}: a second YAML document starts here; remove the --- before it")
    return documents[0] if documents else None


class _Builder:
    def __init__(self, events: Iterator[yaml.Event], name: str) -> None:
        self._events = events
        self._name = name
        self._anchors: dict[str | None, Node] = {}

    def node(self, event: yaml.Event, depth: int) -> Node:
        assert isinstance(event, yaml.NodeEvent)
        line = event.start_mark.line + 1 if event.start_mark else 1
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(
                    line, f"*{event.anchor} has no anchor; define &{event.anchor} before it, not around it"
                )
            return self._anchors[event.anchor]
        if isinstance(event, yaml.ScalarEvent):
            node = Node(line, event.value)
        else:
            if depth >= MOST_DEPTH:
                raise self._error(line, f"the nesting is deeper than the limit of {MOST_DEPTH}; flatten it")
            children, size = [], 1
            while not isinstance(child := next(self._events), yaml.CollectionEndEvent):
                children.append(self.node(child, depth + 1))
                size += children[-1].size
                if size > MOST_NODES:
                    raise self._error(
                        line, f"this expands to more than the limit of {MOST_NODES:,} values; split the file"
                    )
            node = Node(line, children if isinstance(event, yaml.SequenceStartEvent) else self._mapping(children), size)
        self._anchors[event.anchor] = node
        return node

    def _mapping(self, children: list[Node]) -> dict[str, Node]:
        mapping: dict[str, Node] = {}
        for key, value in zip(children[::2], children[1::2], strict=True):
            if not isinstance(key.value, str):
                raise self._error(key.line, "a key must be a word, not a list or a mapping")
            if (earlier := mapping.setdefault(key.value.lower(), value)) is not value:
                raise self._error(key.line, f"{key.value} is given twice, first on line {earlier.line}; keep one")
        merged = mapping.pop(_MERGE, None)
        for source in [] if merged is None else merged.value if isinstance(merged.value, list) else [merged]:
            if not isinstance(source.value, dict):
                raise self._error(source.line, f"{_MERGE} takes a mapping, as in {_MERGE}: *name")
            mapping |= {key: value for key, value in source.value.items() if key not in mapping}
        return mapping

    def _error(self, line: int, message: str) -> InputError:
        return InputError(f"{self._name}:{line}: {message}")

"""Errors that the readers of several formats share."""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from kernelproof.config.yaml_nodes import Node, Place
from kernelproof.errors import InputError

JOIN_IT = "join the line if it was wrapped"


class Slip(NamedTuple):
    """A mistyped key."""

    key: str
    line: int
    text: str
    fix: str


def refuse_variable(word: str) -> None:
    if "$" in word:
        raise InputError(
            f"{word[:80]} needs a shell to expand it, which kernelproof does not do; write out its value, or give what "
            "`bash -x` prints"
        )


def refuse_mistyped_keys(mappings: Iterable[Node], known: Collection[str], place: Place) -> None:
    """A default would be checked in the place of such a key's value."""
    for slip in mistyped_keys(mappings, known):
        raise InputError(f"{place(slip.line)}: {slip.text}; {slip.fix}")


def mistyped_keys(mappings: Iterable[Node], known: Collection[str]) -> Iterator[Slip]:
    """The keys that are known ones but for their letter case, or a blank."""
    spellings = {name.lower(): name for name in known}
    for mapping in mappings:
        for key, node in mapping.value.items() if isinstance(mapping.value, dict) else ():
            name, colon, value = key.partition(":")
            if colon and name in known:
                yield Slip(
                    key,
                    node.line,
                    f"{key[:80]} has no space after its colon, so YAML reads it as one word",
                    f"write {name}: {value[:80]}",
                )
            elif key not in known and key.lower() in spellings:
                text = f"{key} has the wrong letter case, and would be ignored"
                yield Slip(key, node.line, text, f"write {spellings[key.lower()]}")

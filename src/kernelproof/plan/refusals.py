"""Errors that the readers of several formats share."""

from collections.abc import Collection, Iterable

from kernelproof.config.yaml_nodes import Node, Place
from kernelproof.errors import InputError

JOIN_IT = "join the line if it was wrapped"


def refuse_variable(word: str) -> None:
    if "$" in word:
        raise InputError(
            f"{word[:80]} is left to a shell, and kernelproof expands nothing; write it out, or give what "
            "`bash -x` prints"
        )


def refuse_mistyped_keys(mappings: Iterable[Node], known: Collection[str], place: Place) -> None:
    """Refuse a key that is a known one but for its letter case, or a blank. A default would be checked in its place."""
    spellings = {name.lower(): name for name in known}
    for mapping in mappings:
        for key, node in mapping.value.items() if isinstance(mapping.value, dict) else ():
            name, colon, value = key.partition(":")
            if colon and name in known:
                raise InputError(f"{place(node.line)}: {key[:80]} is one word to YAML; write {name}: {value[:80]}")
            if key not in known and key.lower() in spellings:
                raise InputError(
                    f"{place(node.line)}: {key} has the wrong letter case, and would be ignored; "
                    f"write {spellings[key.lower()]}"
                )

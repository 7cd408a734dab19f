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


def refuse_other_letter_case(mappings: Iterable[Node], known: Collection[str], place: Place) -> None:
    """Refuse a key that is a known one but for its letter case. It would be ignored, and a default checked."""
    spellings = {name.lower(): name for name in known}
    for mapping in mappings:
        for key, node in mapping.value.items() if isinstance(mapping.value, dict) else ():
            if key not in known and key.lower() in spellings:
                raise InputError(
                    f"{place(node.line)}: {key} has the wrong letter case, and would be ignored; "
                    f"write {spellings[key.lower()]}"
                )

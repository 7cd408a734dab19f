"""Find where a command's arguments end, as a shell would."""

import re

from kernelproof.errors import InputError

MOST_CHARACTERS = 10_000
_SUBSTITUTION = re.compile(r"\$\(\([^()]*\)\)|\$\([^()]*\)|`[^`]*`")
_REDIRECTION = re.compile(r"(?:(?<=\s)\d|&)?(?:>>?|<)&?\s*[^\s|;&)]*")
_END = re.compile(r"\s#|[|;&)`]")


def refuse_long(line: str) -> None:
    if len(line) > MOST_CHARACTERS:
        raise InputError(
            f"this command is longer than the limit of {MOST_CHARACTERS:,} characters; put one on each line"
        )


def arguments_at(line: str, start: int) -> str:
    """The arguments from `start` to the end of their command, without redirections, which may stand among them.

    A command substitution becomes a word that starts with $, like a variable.
    """
    text = line[start:]
    if line.count("`", 0, start) % 2:  # The command itself is in backticks.
        text = text.partition("`")[0]
    text = _REDIRECTION.sub(" ", _SUBSTITUTION.sub("$...", text))
    return _END.split(text, maxsplit=1)[0]

"""Read a user's text file, and the words that mean the same in files and flags."""

import re
import shlex
from pathlib import Path

from kernelproof.errors import InputError

MOST_BYTES = 256 << 20
SWITCHES = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600}


def read_text(path: Path) -> str:
    """UTF-8, with or without a BOM, and any line ending. A stray byte, as logs have, becomes U+FFFD."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            text = "" if (too_large := path.stat().st_size > MOST_BYTES) else file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; give a readable file") from error
    if too_large or len(text) > MOST_BYTES:
        raise InputError(
            f"{path} is larger than the limit of {MOST_BYTES >> 20} MiB; split it, or shrink a log with sort -u"
        )
    if "\0" in text[:1024]:
        raise InputError(f"{path} is not UTF-8 text (it may be UTF-16, or compressed); unpack it, or save it as UTF-8")
    return text


def parse_duration(text: str) -> float:
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]*)?) ?([smh]?)", text.lower())
    if not match or not float(match[1]):
        raise InputError(f"{text[:80]!r} is not a time; give seconds, or a number with s, m or h, such as 20m")
    return float(match[1]) * _SECONDS[match[2]]


def split_words(text: str) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(text))
    except ValueError as error:
        raise InputError(f"{str(error).lower()}; quote it as a shell would") from None

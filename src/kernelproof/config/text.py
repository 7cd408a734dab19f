"""Read a user's text file, and the words that mean the same in files and flags."""

import io
import re
import shlex
import unicodedata
from pathlib import Path

from kernelproof.errors import InputError

MOST_BYTES = 256 << 20
SWITCHES = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)
# What word processors, wikis and chat programs put in place of plain characters.
LOOKALIKES = {
    **dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2015\u2212", "-"),
    **dict.fromkeys("\u2018\u2019", "'"),
    **dict.fromkeys("\u201c\u201d", '"'),
    **dict.fromkeys("\u00a0\u2007\u2009\u202f", " "),
    **dict.fromkeys("\u00ad\u200b\u2060\ufeff", ""),
}
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600}


def read_text(path: Path) -> str:
    """Read a file that a person wrote: UTF-8, with or without a BOM, and with any line ending.

    Anything else is refused, since a repaired name or pattern would quietly match nothing.
    """
    return decode_text(read_bytes(path), path)


def read_log(path: Path) -> str:
    """Read what a program printed, in which a stray byte becomes U+FFFD."""
    return decode_log(read_bytes(path))


def read_bytes(path: Path) -> bytes:
    """Read a text file or a pipe of at most `MOST_BYTES`, for a caller that does not yet know who wrote it."""
    try:
        with path.open("rb") as file:
            too_large = path.stat().st_size > MOST_BYTES
            data = b"" if too_large else file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; give a readable file") from error
    if too_large or len(data) > MOST_BYTES:
        raise InputError(
            f"{path} is larger than the limit of {MOST_BYTES >> 20} MiB; split it, or shrink a log with sort -u"
        )
    if b"\0" in data[:1024]:
        raise InputError(f"{path} is not UTF-8 text (it may be UTF-16, or compressed); unpack it, or save it as UTF-8")
    return data


def decode_text(data: bytes, path: Path) -> str:
    """Decode as `read_text` does. The error does not quote the line, which may hold a secret."""
    try:
        return _decode(data, "strict")
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines())
        byte = error.object[error.start]
        raise InputError(f"{path}:{line}: the byte {byte:#04x} is not UTF-8; save the file as UTF-8") from None


def decode_log(data: bytes) -> str:
    """Decode as `read_log` does."""
    return _decode(data, "replace")


def _decode(data: bytes, errors: str) -> str:
    return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig", errors=errors).read()


def lookalike_in(line: str) -> str:
    """Say which character of a line only looks like a plain one, or nothing. It is hard to see in an error."""
    for character in line.partition("#")[0]:
        if character in LOOKALIKES:
            way_out = f"type {LOOKALIKES[character]!r} in its place" if LOOKALIKES[character] else "remove it"
            return (
                f"this line has the character {unicodedata.name(character).lower()} (U+{ord(character):04X}); {way_out}"
            )
    return ""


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

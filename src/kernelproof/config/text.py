"""Read a user's text file."""

from pathlib import Path

from kernelproof.errors import InputError

MOST_BYTES = 256 << 20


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

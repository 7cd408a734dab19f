"""What the filter's steps share: the mark that they leave, and a quick way to tell which of them a text needs."""

import string

MARK = b"<redacted>"

_FOLDED = bytes(ord(chr(code).lower()) if chr(code) in string.ascii_letters + "\r\n" else 32 for code in range(256))


def fold(text: bytes) -> bytes:
    """Lower case, without digits, and with blanks for signs: `simd_count` and `SIMD Count` become one phrase."""
    return text.translate(_FOLDED, string.digits.encode())


def words_of(text: bytes) -> set[bytes]:
    """One pass that costs the same for any number of rules. Without their digits, most lines of a log repeat."""
    return set(b" ".join(set(fold(text).splitlines())).split())

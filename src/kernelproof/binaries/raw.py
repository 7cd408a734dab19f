"""Bytes that may be damaged: every read is checked, and nothing expands past a limit."""

import mmap
import struct
import zlib
from pathlib import Path
from typing import Any, Literal

import lz4.block
import zstandard

from kernelproof.errors import InputError

MOST_EXPANDED_BYTES = 2 << 30


class Damaged(InputError):
    """The message says what is wrong with a file, and not which file."""


def mapped(path: Path) -> memoryview:
    """Only what is looked at gets read, which matters for a library of gigabytes."""
    if not path.is_file():
        raise Damaged("it cannot be read: it is a dead link, or no regular file")
    try:
        with path.open("rb") as file:
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b"")
    except OSError as error:
        raise Damaged(f"it cannot be read: {error.strerror}") from error


def part(data: memoryview, start: int, size: int, what: str) -> memoryview:
    if size < 0 or start + size > len(data):
        raise Damaged(f"it is cut short: {what} ends at byte {start + size:,}, and there are {len(data):,}")
    return data[start : start + size]


def fields(layout: str, data: memoryview, start: int, what: str) -> tuple[Any, ...]:
    return struct.unpack(layout, part(data, start, struct.calcsize(layout), what))


def expand(method: Literal["zlib", "zstd", "lz4"], data: memoryview, size: int | None) -> memoryview:
    """`size` is what a header claims. Only zlib can do without."""
    if size is not None and size > MOST_EXPANDED_BYTES:
        raise Damaged(f"it is too large: it claims to expand to {size:,} bytes, and the limit is 2 GiB")
    most = MOST_EXPANDED_BYTES if size is None else size
    try:
        if method == "zlib":
            stream = zlib.decompressobj()
            expanded = stream.decompress(data, most + 1)
            if len(expanded) <= most and not stream.eof:
                raise Damaged("it is cut short: its compressed data has no end")
        elif method == "lz4":
            expanded = lz4.block.decompress(data, uncompressed_size=most)
        elif zstandard.frame_content_size(data) in (size, -1):
            expanded = zstandard.ZstdDecompressor().decompress(data, max_output_size=most + 1)
        else:
            raise Damaged("its compressed data is damaged: two headers give different sizes")
    except (zlib.error, zstandard.ZstdError, lz4.block.LZ4BlockError, OverflowError) as error:
        raise Damaged(f"its compressed data is damaged: {error}") from error
    if size is None and len(expanded) > most:
        raise Damaged("it is too large: it expands past the limit of 2 GiB")
    if size not in (None, len(expanded)):
        raise Damaged(f"its compressed data is damaged: it does not expand to the {most:,} bytes that it claims")
    return memoryview(expanded)

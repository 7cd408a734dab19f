"""Find the code objects in a file, by its magic bytes: bundles, compressed bundles, fatbins and libraries."""

import hashlib
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from kernelproof.binaries import elf
from kernelproof.binaries.raw import Damaged, expand, fields, part

_BUNDLE, _COMPRESSED, _FATBIN = b"__CLANG_OFFLOAD_BUNDLE__", b"CCOB", b"\x50\xed\x55\xba"
_CODE, _ARCHIVE = (elf.MAGIC, _BUNDLE, _COMPRESSED, _FATBIN), b"!<arch>\n"
_EMBEDDING = (".hip_fatbin", ".nv_fatbin", "__nv_relfatbin")
_COMPRESSED_HEADERS = {1: "<8xI8s", 2: "<8xII8s", 3: "<8xQQ8s"}  # The whole size but in 1, the expanded size, a hash.
_PTX, _CUBIN = 1, 2
_LZ4, _ZSTD = 0x2000, 0x8000
_NOT_PADDING = re.compile(rb"[^\0]")
_INTERMEDIATE = (b"BC\xc0\xde", b"\x03\x02\x23\x07")  # LLVM's bitcode and SPIR-V, which are for no chip yet.


class Piece(NamedTuple):
    """One code object, or one module of PTX."""

    data: memoryview
    label: str | None = None  # The target that its container gives it.
    is_ptx: bool = False
    spoiled: bool = False  # Its container's checksum does not match.


def may_hold_code(head: bytes) -> bool:
    return head.startswith((*_CODE, _ARCHIVE))


def is_host(data: memoryview) -> bool:
    is_elf = data[:6] == elf.MAGIC and int.from_bytes(data[18:20], "little") not in (elf.AMDGPU, elf.CUDA)
    return is_elf or data[:8] == _ARCHIVE


def pieces(data: memoryview, *, checksums: bool = False) -> Iterator[Piece]:
    """One container is expanded at a time."""
    if not may_hold_code(bytes(data[:32])):
        raise Damaged(
            "it is not a code object: " + ("its first bytes are of no known format" if data else "it is empty")
        )
    if data[:8] == _ARCHIVE:
        for member in _members(data):
            yield from pieces(member, checksums=checksums) if bytes(member[:32]).startswith(_CODE) else ()
    elif is_host(data):
        for section in elf.Elf(data).sections:
            yield from _sequence(section.data, checksums) if section.name in _EMBEDDING else ()
    elif data[:6] == elf.MAGIC:
        yield Piece(data)
    else:
        yield from _sequence(data, checksums)


def _members(archive: memoryview) -> Iterator[memoryview]:
    at = len(_ARCHIVE)
    while at < len(archive):
        name, size, end = fields("16s32x10s2s", archive, at, "an archive's header")
        if end != b"`\n" or not size.strip().isdigit():
            raise Damaged("its archive is damaged: something else stands where a member should start")
        long_name = re.match(rb"#1/(\d+)", name)  # BSD puts it before the content.
        yield part(archive, at + 60, int(size), "an archive's member")[int(long_name[1]) if long_name else 0 :]
        at += 60 + int(size) + int(size) % 2


def _sequence(data: memoryview, checksums: bool) -> Iterator[Piece]:
    """Each container's own size leads to the next, since a magic word may occur inside compressed data."""
    while start := _NOT_PADDING.search(data):
        data = data[start.start() :]
        if data[:4] == _FATBIN:
            header, size = fields("<6xHQ", data, 0, "a fatbin's header")
            yield from _fatbin(part(data, header, size, "a fatbin"))
            end = max(header, 16) + size
        elif data[:4] == _COMPRESSED:
            expanded, checksum, end = _expanded(data)
            spoiled = checksums and hashlib.md5(expanded, usedforsecurity=False).digest()[:8] != checksum
            yield from (piece._replace(spoiled=spoiled) for piece in _bundle(expanded)[0])
            del expanded
        else:
            found, end = _bundle(data)
            yield from found
        data = data[end:]


def _expanded(data: memoryview) -> tuple[memoryview, bytes, int]:
    version, method = fields("<4xHH", data, 0, "a compressed bundle's header")
    if version not in _COMPRESSED_HEADERS or method > 1:
        raise Damaged(f"its format is not known: a compressed bundle of version {version}, by method {method}")
    *whole, size, checksum = fields(_COMPRESSED_HEADERS[version], data, 0, "a compressed bundle's header")
    end, start = whole[0] if whole else len(data), struct.calcsize(_COMPRESSED_HEADERS[version])
    return (
        expand("zstd" if method else "zlib", part(data, start, end - start, "a compressed bundle"), size),
        checksum,
        end,
    )


def _bundle(data: memoryview) -> tuple[list[Piece], int]:
    magic, count = fields("<24sQ", data, 0, "a bundle's header")
    if magic != _BUNDLE:
        raise Damaged("its bundles are damaged: something else stands where one should start")
    found, at, end, room = [], 32, 0, len(data)
    for _ in range(count):
        start, size, length = fields("<QQQ", data, at, "a bundle's list of entries")
        name = bytes(part(data, at + 24, length, "a bundle's list of entries")).decode(errors="replace")
        content, at, end = part(data, start, size, "a bundle's entry"), at + 24 + length, max(end, start + size)
        if not name or (room := room - size) < 0:
            raise Damaged("its bundles are damaged: entries have no name, or overlap")
        if not name.startswith("host-") and content[:4] not in _INTERMEDIATE:
            found.append(Piece(content, target_in(name)))
    return found, max(at, end)


def target_in(triple: str) -> str:
    """Compilers spell what comes before it in several ways."""
    return "".join(triple.partition("gfx")[1:])[:80]


def _fatbin(data: memoryview) -> Iterator[Piece]:
    while data:
        kind, header, size, packed, sm, flags, whole = fields("<H2xIQI8xI8xQ8xQ", data, 0, "a fatbin's entry")
        if header < 64:
            raise Damaged("its fatbin is damaged: an entry's header is too short")
        content, data = part(data, header, size, "a fatbin's entry"), data[header + size :]
        if kind in (_PTX, _CUBIN):
            if flags & (_LZ4 | _ZSTD):
                content = expand("lz4" if flags & _LZ4 else "zstd", part(content, 0, packed, "a fatbin's entry"), whole)
            yield Piece(content, f"{'compute' if kind == _PTX else 'sm'}_{sm}", kind == _PTX)

"""As much of a 64-bit, little-endian ELF file as code objects and their host libraries need."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from kernelproof.binaries.raw import Damaged, fields, part

MAGIC = b"\x7fELF\x02\x01"
AMDGPU, CUDA = 224, 190
RELOCATABLE = 1
PROGBITS, SYMTAB, RELA, NOTE, NOBITS, REL, DYNSYM = 1, 2, 4, 7, 8, 9, 11
OBJECT, FUNC = 1, 2
_WRITE, _ALLOC, _MANY_SECTIONS = 1, 2, 0xFFFF
_SECTION, _SYMBOL = struct.Struct("<IIQQQQIIQQ"), struct.Struct("<IBBHQQ")
_LONGEST_NAME = 1 << 16


class Section(NamedTuple):
    name: str
    kind: int
    is_loaded: bool
    is_writable: bool
    address: int
    size: int
    link: int
    info: int
    data: memoryview


class Symbol(NamedTuple):
    number: int
    name: str
    kind: int
    other: int
    section: int
    value: int
    size: int


class Elf:
    def __init__(self, data: memoryview) -> None:
        self.abi_version, self.kind, self.machine, start, self.flags, count, names = fields(
            "<8xB7xHH20xQI8xHH", data, 0, "the ELF header"
        )
        segments, size, number = fields("<32xQ14xHH", data, 0, "the ELF header")
        part(data, segments, size * number, "the table of segments")  # In a cubin it comes last.
        if start and (not count or names == _MANY_SECTIONS):  # The first section then has the real numbers.
            *_, size, link, _, _, _ = fields(_SECTION.format, data, start, "the table of sections")
            count, names = count or size, link if names == _MANY_SECTIONS else names
        rows = list(_SECTION.iter_unpack(part(data, start, count * _SECTION.size, "the table of sections")))
        if rows and names >= count:
            raise Damaged("its ELF header is damaged: it names a section that is not there")
        text = bytes(part(data, rows[names][4], rows[names][5], "the names of the sections")) if rows else b""
        self.sections = [
            Section(
                *(_string(text, name), kind, bool(flags & _ALLOC), bool(flags & _WRITE), address, size, link, info),
                # NVIDIA has further kinds of section that take no room.
                data[:0]
                if kind == NOBITS or not kind or (kind > DYNSYM and self.machine == CUDA and at + size > len(data))
                else part(data, at, size, "a section"),
            )
            for name, kind, flags, address, at, size, link, info, _, _ in rows
        ]

    def section(self, number: int) -> Section:
        if number >= len(self.sections):
            raise Damaged("its ELF tables are damaged: one names a section that is not there")
        return self.sections[number]

    def notes(self, owner: bytes, kind: int) -> Iterator[memoryview]:
        for data in (section.data for section in self.sections if section.kind == NOTE):
            at = 0
            while at < len(data):
                name_size, size, found = fields("<III", data, at, "a note")
                start = at + 12 + _padded(name_size)
                content = part(data, start, size, "a note")
                if found == kind and data[at + 12 : at + 12 + name_size] == owner + b"\0":
                    yield content
                at = start + _padded(size)

    def symbol_table(self) -> Section | None:
        return next((each for kind in (SYMTAB, DYNSYM) for each in self.sections if each.kind == kind), None)

    def symbols(self, table: Section | None, *, every: bool = False) -> Iterator[Symbol]:
        """Functions and data. Tensile's objects have a hundred labels for each of those."""
        if table is None:
            return
        text = bytes(self.section(table.link).data)
        for number, (name, info, *rest) in enumerate(rows(_SYMBOL, table)):
            if every or info & 15 in (OBJECT, FUNC):
                yield Symbol(number, _string(text, name), info & 15, *rest)


def rows(layout: struct.Struct, section: Section) -> Iterator[tuple[int, ...]]:
    if len(section.data) % layout.size:
        raise Damaged(f"its ELF tables are damaged: {section.name[:40]} ends in mid-entry")
    return layout.iter_unpack(section.data)


def _string(text: bytes, start: int) -> str:
    if (end := text.find(b"\0", start, start + _LONGEST_NAME)) < 0:
        raise Damaged("its ELF tables are damaged: a name has no end")
    return text[start:end].decode(errors="replace")


def _padded(size: int) -> int:
    return size + -size % 4

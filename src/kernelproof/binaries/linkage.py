"""An AMD code object as chunks that refer to each other, so that a kernel's digest holds all that it uses.

Code reaches data and other functions by offsets from the program counter. Those move whenever anything else grows,
so each is taken out of the code, and replaced by what it points at.
"""

import bisect
import hashlib
import itertools
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field

from kernelproof.binaries import elf

_RELOCATIONS = {elf.RELA: struct.Struct("<QIIq"), elf.REL: struct.Struct("<QII")}
# s_getpc_b64 of gfx9, gfx10 and later chips; up to three other words; and a scalar addition of a literal.
_PC_RELATIVE = re.compile(rb"\x00[\x1c\x1f\x47][\x80-\xff]\xbe(?:....){0,3}?.(?:(\xff).\x80|\xfe.\xa9)", re.DOTALL)
_CARRY = re.compile(rb"(?:....){0,2}?.\xff.\x82", re.DOTALL)  # Then the upper half is added.
_PADDING = (b"\x00\x00\x80\xbf", b"\x00\x00\x9f\xbf", b"\x00\x00\x00\x00")  # s_nop, s_code_end.
_ENTRY_OFFSET = slice(16, 24)  # Of a kernel's descriptor.
_UNIT_ID = "__hip_cuid_"
# Compilers keep private names apart by a hash of the source's path or command line.
_HASHED = re.compile(
    r"(?<=\.intern\.)[0-9a-f]+|(?<=\.static\.)[0-9a-f]+|\d+_(?:GLOBAL__N_|INTERNAL)_[0-9a-f]{8}_\w*?_[0-9a-f]{8}"
)


def plain_name(name: str) -> str:
    return _HASHED.sub("*", name)


def relocations(file: elf.Elf, section: elf.Section) -> Iterator[tuple[int, int, elf.Symbol | None, int]]:
    """The place, kind, symbol and addend of each."""
    symbols = dict(enumerate(file.symbols(file.section(section.link), every=True)))
    for place, kind, number, *addend in elf.rows(_RELOCATIONS[section.kind], section):
        yield place, kind, symbols.get(number) if number else None, sum(addend)


def digest(*parts: bytes | bytearray | memoryview) -> bytes:
    found = hashlib.sha256()
    for part in parts:
        found.update(b"%d:" % len(part))
        found.update(part)
    return found.digest()


@dataclass(eq=False, slots=True)
class _Chunk:
    start: int
    size: int
    data: memoryview  # Empty where it starts as zeros.
    name: str = ""  # A gap between symbols has none.
    is_code: bool = False
    is_compiled: bool = False  # Hand-written kernels have symbols of no size, and refer only to themselves.
    is_variable: bool = False  # Two that start alike are still two, so its name counts.
    links: list[tuple[int, "_Chunk | None", bytes]] = field(default_factory=list)  # Where, to what, and how.
    own: bytes = b""
    is_reached: bool = False


class Linkage:
    def __init__(self, file: elf.Elf) -> None:
        self._file, self._bases, end = file, [], 0
        for section in file.sections:  # An object that is not linked has no addresses yet.
            self._bases.append(end if file.kind == elf.RELOCATABLE else section.address)
            end += section.size + 16
        self._chunks = sorted(self._cut(), key=lambda chunk: chunk.start)
        self._starts = [chunk.start for chunk in self._chunks]
        self._named = {chunk.name: chunk for chunk in self._chunks}
        self._relocate()

    def kernel(self, descriptor: str) -> dict[str, bytes]:
        parts = {}
        if header := self._named.get(descriptor):
            header.is_reached, settings = True, bytearray(header.data)
            settings[_ENTRY_OFFSET] = b""
            parts["descriptor"] = digest(settings)
            # The descriptor says where the code starts, whatever the symbols say.
            entry = header.start + int.from_bytes(header.data[_ENTRY_OFFSET], "little", signed=True)
            code, offset = (self._named.get(descriptor.removesuffix(".kd")), 0) if header.links else self._at(entry)
            if code:
                own, *used = self._closure(code)
                parts |= {"code": digest(own, b"%d" % offset), "data or functions that it uses": digest(*used)}
        return parts

    def unreached(self) -> list[bytes]:
        """Ask after every kernel."""
        left = [chunk for chunk in self._chunks if not chunk.is_reached and not chunk.name.startswith(_UNIT_ID)]
        return sorted(digest(*self._closure(chunk)) for chunk in left if chunk.name or _trimmed(chunk))

    def _cut(self) -> Iterator[_Chunk]:
        file = self._file
        symbols: dict[int, dict[int, elf.Symbol]] = {}
        for symbol in sorted(file.symbols(file.symbol_table()), key=lambda each: (each.value, each.size)):
            symbols.setdefault(symbol.section, {})[symbol.value] = symbol
        for number, section in enumerate(file.sections):
            if not section.is_loaded or section.kind not in (elf.PROGBITS, elf.NOBITS) or "padding" in section.name:
                continue
            origin = 0 if file.kind == elf.RELOCATABLE else section.address
            inside = {
                at - origin: each for at, each in symbols.get(number, {}).items() if 0 <= at - origin < section.size
            }
            slots = range(0, len(section.data), 8) if section.name == ".got" else [0]
            starts = sorted({*slots, *inside, *(at + each.size for at, each in inside.items()), section.size})
            is_code = section.name.startswith(".text")
            for start, end in itertools.pairwise(starts):
                found = inside.get(start)
                yield _Chunk(
                    *(self._bases[number] + start, end - start, section.data[start:end]),
                    *(found.name if found else "", is_code, is_code and (not found or found.size > 0)),
                    section.is_writable,
                )

    def _at(self, address: int) -> tuple[_Chunk | None, int]:
        chunk = self._chunks[number] if (number := bisect.bisect_right(self._starts, address) - 1) >= 0 else None
        return (chunk, address - chunk.start) if chunk and address <= chunk.start + chunk.size else (None, 0)

    def _relocate(self) -> None:
        file = self._file
        for section in (each for each in file.sections if each.kind == elf.RELA):
            is_linked = file.kind != elf.RELOCATABLE
            if not (section if is_linked else file.section(section.info)).is_loaded:
                continue
            for place, kind, symbol, addend in relocations(file, section):
                source, where = self._at(place + (0 if is_linked else self._bases[section.info]))
                if symbol is None:
                    target, offset = self._at(addend)
                elif 0 < symbol.section < len(self._bases):
                    target, offset = self._at(symbol.value + (0 if is_linked else self._bases[symbol.section]))
                    offset += addend
                else:
                    target, offset = None, int.from_bytes(digest(symbol.name.encode())) + addend
                if source:
                    source.links.append((where, target, b"%d %d" % (kind, offset)))

    def _closure(self, first: _Chunk) -> list[bytes]:
        """Each chunk that it leads to, with the places in this list of those that each refers to."""
        order, digests = {first: 0}, []
        waiting = [first]
        for chunk in waiting:
            own, chunk.is_reached = self._own(chunk), True
            for _, target, _ in chunk.links:
                if target and target not in order:
                    order[target] = len(waiting)
                    waiting.append(target)
            digests.append(
                digest(own, *(b"%d %d %s" % (at, order[to] if to else -1, how) for at, to, how in chunk.links))
            )
        return digests

    def _own(self, chunk: _Chunk) -> bytes:
        if not chunk.own:
            content = bytearray(_trimmed(chunk))
            for found in (
                _PC_RELATIVE.finditer(chunk.data) if chunk.is_compiled and self._file.kind != elf.RELOCATABLE else ()
            ):
                literal = slice(found.end(), found.end() + (4 if found[1] else 8))
                distance = int.from_bytes(chunk.data[literal], "little", signed=True)
                target, offset = self._at(chunk.start + found.start() + 4 + distance)
                if found.start() % 4 or target in (None, chunk) or literal.stop > len(content):
                    continue
                chunk.links.append((found.start(), target, b"%d" % offset))
                content[literal] = bytes(literal.stop - literal.start)
                if found[1] and (carry := _CARRY.match(content, literal.stop)):
                    upper = slice(carry.end(), carry.end() + 4)
                    if content[upper] == b"\xff" * 4 and distance < 0:
                        content[upper] = bytes(4)
            size = b"%d" % chunk.size * bool(chunk.name and not chunk.is_code)
            chunk.own = digest(content, size, plain_name(chunk.name).encode() * chunk.is_variable)
        return chunk.own


def _trimmed(chunk: _Chunk) -> bytes | memoryview:
    """Without the padding after it, which depends on where it lies."""
    if not chunk.is_code:
        return chunk.data if chunk.name else bytes(chunk.data).rstrip(b"\0")
    end = len(chunk.data)
    while end >= 4 and chunk.data[end - 4 : end] in _PADDING:
        end -= 4
    return chunk.data[:end]

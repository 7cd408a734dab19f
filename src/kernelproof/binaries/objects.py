"""What a code object says of itself: its target, and its kernels with their resources."""

import re
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from kernelproof.binaries import elf
from kernelproof.binaries.containers import Piece, pieces, target_in
from kernelproof.binaries.names import processor
from kernelproof.binaries.raw import Damaged, fields, mapped

T = TypeVar("T")
Machines = Mapping[int, str]  # The target that each number in an AMD ELF header stands for.
METADATA = (b"AMDGPU", 32)
PTX_ENTRY = re.compile(rb"^(?:\.\w+ )*\.entry\s+([\w$]+)", re.MULTILINE)
_CUDA_ENTRY = 0x10  # In a symbol's `other`.
_REGISTERS, _STACK, _SIZED = 0x2F, 0x12, 4  # Of the attributes in .nv.info.
_SPECIFIC = 0x09  # Of those in .nv.compat.
_NOTE_NAMES = {
    "name": ".name",
    "registers": ".vgpr_count",
    "scalar_registers": ".sgpr_count",
    "accumulators": ".agpr_count",
    "spills": ".vgpr_spill_count",
    "scalar_spills": ".sgpr_spill_count",
    "lds_bytes": ".group_segment_fixed_size",
    "scratch_bytes": ".private_segment_fixed_size",
}


class Kernel(msgspec.Struct, frozen=True, gc=False, rename=_NOTE_NAMES):
    name: str
    registers: int = 0
    scalar_registers: int = 0
    accumulators: int = 0
    spills: int = 0
    scalar_spills: int = 0
    lds_bytes: int = 0  # Static. On NVIDIA, shared memory.
    scratch_bytes: int = 0


class _Note(msgspec.Struct, rename={"kernels": "amdhsa.kernels", "target": "amdhsa.target"}):
    kernels: list[Kernel] = []
    target: str = ""


@dataclass(frozen=True, slots=True)
class CodeObject:
    target: str  # As its ELF header has it, features included.
    kernels: list[Kernel]
    label: str | None = None  # Its container's word on that.
    noted: str = ""  # Its metadata's.
    spoiled: bool = False


def read_objects(path: Path, machines: Machines, *, checksums: bool = False) -> list[CodeObject]:
    return [describe(piece, machines) for piece in pieces(mapped(path), checksums=checksums)]


def describe(piece: Piece, machines: Machines) -> CodeObject:
    if piece.is_ptx:
        names = (found[1].decode() for found in PTX_ENTRY.finditer(piece.data))
        specific = bool(re.search(rb"\.target\s+sm_\d+a", piece.data[:4096]))
        return CodeObject(f"{piece.label}{'a' * specific}", list(map(Kernel, names)), piece.label)
    file = device_elf(piece)
    if file.machine == elf.CUDA:
        sm = file.flags >> 8 * (file.abi_version >= 8) & 0xFF
        return CodeObject(f"sm_{sm}{'a' * _is_specific(file)}", list(_cuda_kernels(file)), piece.label)
    # Tensile writes a note for each kernel.
    notes = [decode(note, _Note, "metadata") for note in file.notes(*METADATA)]
    if not notes and any(each.name.endswith(".kd") for each in file.symbols(file.symbol_table())):
        raise Damaged("its metadata is damaged: it has kernels, but no ELF note that describes them")
    noted = next((target_in(note.target) for note in notes if note.target), "")
    kernels = [kernel for note in notes for kernel in note.kernels]
    return CodeObject(_amd_target(file, noted, machines), kernels, piece.label, noted, piece.spoiled)


def device_elf(piece: Piece) -> elf.Elf:
    if piece.data[:6] != elf.MAGIC or (file := elf.Elf(piece.data)).machine not in (elf.AMDGPU, elf.CUDA):
        raise Damaged(f"an entry is not a code object: the one for {piece.label or 'no target'}")
    if not file.sections:
        raise Damaged("its ELF tables are damaged: it has no sections")
    return file


def decode(data: memoryview | msgspec.Raw, kind: type[T], what: str) -> T:
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, TypeError, ValueError, OverflowError) as error:
        raise Damaged(f"its {what} is damaged: {error}") from error


def _amd_target(file: elf.Elf, noted: str, machines: Machines) -> str:
    name, named = machines.get(file.flags & 0xFF), processor(noted)
    if name is None:  # A chip that has no row may name itself.
        name = named if named and named not in machines.values() else f"machine-{file.flags & 0xFF:02x}"
    if file.abi_version < 2:  # Before version 4, the bits cannot say "any".
        return name
    settings = {"sramecc": file.flags >> 10 & 3, "xnack": file.flags >> 8 & 3}
    return name + "".join(f":{feature}{'-+'[bits - 2]}" for feature, bits in settings.items() if bits >= 2)


def cuda_attributes(data: memoryview) -> Iterator[tuple[int, memoryview]]:
    at = 0
    while at < len(data):
        form, attribute, size = fields("<BBH", data, at, "a kernel's attribute")
        end = at + 4 + size * (form == _SIZED)
        yield attribute, data[at + 2 + 2 * (form == _SIZED) : end]
        at = end


def _is_specific(file: elf.Elf) -> bool:
    """Built for one chip alone, as sm_90a is."""
    tables = (section.data for section in file.sections if section.name == ".nv.compat")
    return any(key == _SPECIFIC and any(value) for data in tables for key, value in cuda_attributes(data))


def _cuda_kernels(file: elf.Elf) -> Iterator[Kernel]:
    sections = {section.name: section for section in file.sections}
    found: dict[Any, int] = {}
    for attribute, value in cuda_attributes(sections[".nv.info"].data) if ".nv.info" in sections else ():
        if len(value) == 8:
            symbol, found[attribute, symbol] = struct.unpack("<II", value)
    for each in file.symbols(file.symbol_table()):
        if each.kind == elf.FUNC and each.other & _CUDA_ENTRY and each.section:
            shared = sections.get(f".nv.shared.{each.name}")
            yield Kernel(
                each.name,
                found.get((_REGISTERS, each.number), 0),
                lds_bytes=shared.size if shared else 0,
                scratch_bytes=found.get((_STACK, each.number), 0),
            )

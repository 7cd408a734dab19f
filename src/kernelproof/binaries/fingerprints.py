"""A digest of what each kernel of an object does, which leaves out labels, build ids, debug data and addresses."""

import collections
import hashlib
import re
from collections.abc import Iterator
from typing import Any

from kernelproof.binaries import elf
from kernelproof.binaries.containers import Piece
from kernelproof.binaries.linkage import Linkage, digest, plain_name, relocations
from kernelproof.binaries.objects import METADATA, PTX_ENTRY, CodeObject, cuda_attributes, decode, device_elf

REST = "(code and data outside the kernels)"
Parts = dict[str, bytes]  # A digest for each part of a kernel.
_PTX_NOISE = re.compile(
    rb"//.*|^\s*\.(?:loc|file)\b.*|^\s*\$L__(?:tmp|func_begin|func_end)\d+:|\0+|\.section\s+\.debug[^}]*\}",
    re.MULTILINE,
)
_SYMBOL_NUMBERS = (0x0A, 0x0F)  # Attributes of a CUDA kernel that start with one.


def fingerprints(piece: Piece, described: CodeObject) -> dict[str, Parts]:
    """By kernel, and REST."""
    names = [kernel.name for kernel in described.kernels]
    if piece.is_ptx:
        return dict(_ptx(piece.data))
    file = device_elf(piece)
    return dict(_cuda(file, names) if file.machine == elf.CUDA else _amd(file))


def _amd(file: elf.Elf) -> Iterator[tuple[str, Parts]]:
    linkage, shared = Linkage(file), []
    for data in file.notes(*METADATA):
        note = decode(data, dict[Any, Any], "metadata")
        kernels = note.pop("amdhsa.kernels", [])
        note.pop("amdhsa.target", None)  # It is spelled in several ways, and the header has it too.
        if not kernels:
            shared.append(note)
        for kernel in kernels:
            name, descriptor = kernel.pop(".name"), str(kernel.pop(".symbol", ""))
            yield name, {**linkage.kernel(descriptor), "metadata": digest(_canonical([kernel, note]))}
    yield REST, {"content": digest(*linkage.unreached(), _canonical(shared), bytes([file.abi_version]))}


def _canonical(value: object) -> bytes:
    if isinstance(value, dict):
        return b"{%s}" % b",".join(sorted(_canonical(pair) for pair in value.items()))
    if isinstance(value, list | tuple):
        return b"[%s]" % b",".join(map(_canonical, value))
    return repr(value).encode()


def _cuda(file: elf.Elf, names: list[str]) -> Iterator[tuple[str, Parts]]:
    left = {each.name: each for each in file.sections if each.is_loaded or each.name.startswith(".nv.info.")}
    links = collections.defaultdict[str, list[bytes]](list)
    for table in (each for each in file.sections if each.kind in (elf.REL, elf.RELA) and each.size):
        for place, kind, symbol, addend in relocations(file, table) if file.section(table.info).is_loaded else ():
            links[file.section(table.info).name].append(
                plain_name(f"{place} {kind} {symbol and symbol.name} {addend}").encode()
            )
    for name in names:
        parts = {}
        for part, prefix in {
            "code": ".text",
            "constants": ".nv.constant2",
            "parameters": ".nv.constant0",
            "shared": ".nv.shared",
        }.items():
            if section := left.pop(f"{prefix}.{name}", None):
                parts[part] = digest(section.data, b"%d" % section.size, *sorted(links[section.name]))
        if section := left.pop(f".nv.info.{name}", None):
            attributes = cuda_attributes(section.data)
            parts["metadata"] = digest(
                *(bytes([key]) + value[4 * (key in _SYMBOL_NUMBERS) :] for key, value in attributes)
            )
        yield name, parts
    rest = (
        digest(plain_name(name).encode(), each.data, b"%d" % each.size, *sorted(links[name]))
        for name, each in left.items()
        if each.is_loaded
    )
    yield REST, {"content": digest(*sorted(rest))}


def _ptx(data: memoryview) -> Iterator[tuple[str, Parts]]:
    text = plain_name(_PTX_NOISE.sub(b"", data).decode(errors="replace"))
    names = [found[1].decode() for found in PTX_ENTRY.finditer(data)]
    rest, *entries = re.split(r"(?m)^(?=(?:\.\w+ )*\.entry\s)", text)
    for name, entry in zip(names, entries, strict=False):
        body, _, after = entry.partition("\n}")
        # Labels are numbered by the function's place in the module.
        yield name, {"code": hashlib.sha256(" ".join(re.sub(r"(BB|depot)\d+", r"\1", body).split()).encode()).digest()}
        rest += after
    yield REST, {"content": digest(" ".join(rest.split()).encode())}

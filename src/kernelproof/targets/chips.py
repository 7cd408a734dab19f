"""The table of chips, ours and the user's, and the names that select from it."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from kernelproof.config.keys import Misplaced
from kernelproof.config.text import read_text
from kernelproof.config.yaml_nodes import Node, load_yaml, to_text
from kernelproof.errors import InputError, unknown
from kernelproof.targets.chip import SETTINGS, Chip, Target, chip_files_in, features, target_id

_BUILT_IN = Path(__file__).with_name("chips.yaml")
_NOT_INHERITED = ("name", "main", "old_names", "stepping", "pci_ids", "machine")
_FIELDS = {field.name: field for field in msgspec.structs.fields(Chip)}
_IN_ANY_CASE = ("name", "kind", "fp8", "generic", "pci_ids")
_EXAMPLE = "- {name: gfx1260, like: gfx1250}"
_EXAMPLES = {
    "name": "gfx1260",
    "main": "true",
    "old_names": "[gfx1250v0]",
    "stepping": "{of: gfx1260, revision: 0}",
    "pci_ids": "74a0-74bf",
    "machine": "0x4c",
    "kind": "dcgpu (or dgpu, igpu or cpu)",
    "architecture": "CDNA4",
    "features": "[sramecc, xnack]",
    "ignores_features": "true",
    "generic": "gfx12-generic",
    "custom_kernels": "true",
    "wave": "32",
    "unit": "WMMA",
    "shapes": "{f16: [16x16x32], f8: [16x16x64, 16x16x128]}",
    "sparse": "{f16: [16x16x64]}",
    "emulated": "{tf32: bf16}",
    "fp8": "ocp (or fnuz or none)",
    "mx": "[4, 6, 8]",
    "arithmetic": "{f8: {products: 16, fraction_bits: 24, rounding: zero, flushes: false}}",
}
_SETTINGS = re.compile(f"{SETTINGS}$")
_NVIDIA_VARIANT = re.compile(r"(sm_\d+)[af]")
_ADD_IT = "To add a chip, describe it in a file, and name that with --chips or under a job's `chips`"


def split_names(texts: Iterable[str]) -> list[str]:
    """Each text may be a list: `gfx942;gfx950`. An empty one, from an unset variable, must not turn a check off."""
    names = []
    for text in texts:
        if not (found := re.findall(r"[^;,\s]+", text)):
            raise InputError(f"the target {text[:80]!r} names no chip; is a variable unset? Give one, as in gfx942")
        names += found
    return names


class Chips:
    def __init__(self, files: Sequence[Path] | None = None) -> None:
        """Read the built-in table, and then the user's files.

        By default, those are the files that KERNELPROOF_CHIPS names, which is how a worker learns of `--chips`.
        """
        self._chips: dict[str, Chip] = {}
        self._places: dict[str, str] = {}  # The file and line of each of the user's rows.
        self._generic: dict[str, list[str]] = {}
        self.machines: dict[int, str] = {}  # The target that each number in an ELF header stands for.
        for path in (_BUILT_IN, *(chip_files_in(os.environ) if files is None else files)):
            self._read(path)
        self._names = {old: chip for chip in self for old in chip.old_names} | self._chips
        self._generic = {name: [chip.name for chip in self if chip.generic == name] for name in self._generic}

    def __iter__(self) -> Iterator[Chip]:
        return iter(self._chips.values())

    def find(self, text: str) -> Chip | None:
        """By its name or an old one, whatever the features."""
        return self._names.get(_split(text)[0])

    def place_of(self, chip: Chip) -> str | None:
        """The file and line at which the user has described a chip. None for any other chip."""
        return self._places.get(chip.name)

    def members(self, generic: str) -> list[str]:
        """The chips that code for a generic target runs on; none for any other name."""
        return self._generic.get(generic, [])

    def steppings_of(self, chip: Chip) -> list[Chip]:
        return [other for other in self if other.stepping and other.stepping.of == chip.name]

    def stepping_at(self, name: str, revision: int | None) -> Chip | None:
        """The stepping that a chip of this name and ASIC revision really is."""
        wanted = (name, -1 if revision is None else revision)
        return next(
            (chip for chip in self if chip.stepping and (chip.stepping.of, chip.stepping.revision) == wanted), None
        )

    def detected(self, text: str, *, simulator: bool = False) -> Target:
        """A chip that is really there needs no row: nothing is then known of it but its name."""
        name, features = _split(text)
        return Target(self._names.get(name) or Chip(name), features, simulator)

    def target(self, text: str) -> Target:
        """One chip, as a user names it."""
        if self.find(text) is None:
            names = ", ".join(chip.name for chip in self.select(text))
            raise InputError(f"{text} is a family, and one chip is needed here; give one of: {names}")
        return self.detected(text)

    def targets(self, texts: Sequence[str]) -> list[Target]:
        """Each text is chips and families, with `;` or `,` between them. With none, the main chips."""
        names = split_names(texts)
        if not names:
            return [Target(chip) for chip in self if chip.main]
        found = (Target(chip, _split(name)[1]) for name in names for chip in self.select(name))
        return list({str(target): target for target in found}.values())

    def select(self, text: str) -> list[Chip]:
        """A chip's name selects that chip alone. docs/reference/targets.md lists the ways to ask for more."""
        if chip := self.find(text):
            return [chip]
        name = _split(text)[0]
        if chosen := [chip for chip in self if chip.is_in(name) or chip.name in self.members(name)]:
            return chosen
        if "*" in name:
            raise InputError(f"{text[:80]}: a target takes no *; write gfx1250-all for all steppings, or gfx125X")
        hint = str(unknown("chip", text, self._chips, aliases=[*self._names, *self._generic]))
        raise InputError(f"{hint}. {_ADD_IT}")

    def _read(self, path: Path) -> None:
        root = load_yaml(read_text(path), str(path))
        if root is None or not isinstance(root.value, dict) or not root.value.keys() <= {"chips", "generic"}:
            raise InputError(f"{path}:1: expected a list under `chips:`, such as: {_EXAMPLE}")
        generic = root.get("generic").value
        if generic and not isinstance(generic, dict):
            raise InputError(f"{path}:{root.get('generic').line}: expected a mapping, as in {{gfx12-generic: 0x59}}")
        for name, row in generic.items() if isinstance(generic, dict) else ():
            if not (isinstance(row.value, str) and re.fullmatch(r"0x[0-9a-fA-F]{1,2}", row.value)):
                raise InputError(f"{path}:{row.line}: {name} needs its machine number, a byte; write it as in 0x59")
            self._generic[name] = []
            self._take_machine(row.value, name, f"{path}:{row.line}")
        lines: dict[str, int] = {}
        for row in root.get("chips").items:
            try:
                chip = self._chip(row)
            except Misplaced as error:
                raise InputError(f"{path}:{error.line}: {error}") from None
            if chip.name in lines:
                message = f"{chip.name} is described twice, first on line {lines[chip.name]}; keep one"
                raise InputError(f"{path}:{row.line}: {message}")
            self._chips[chip.name], lines[chip.name] = chip, row.line
            if path != _BUILT_IN:
                self._places[chip.name] = f"{path}:{row.line}"
            if chip.machine:
                self._take_machine(chip.machine, chip.name, f"{path}:{row.line}")

    def _take_machine(self, number: str, name: str, place: str) -> None:
        if (owner := self.machines.setdefault(int(number, 16), name)) != name:
            raise InputError(
                f"{place}: the machine number {number} already belongs to {owner}; "
                f"give {name} its own number, or leave it out"
            )

    def _chip(self, row: Node) -> Chip:
        if not isinstance(row.value, dict) or "name" not in row.value:
            raise Misplaced(row.line, f"a chip is a mapping with a name, as in: {_EXAMPLE}")
        facts: dict[str, Any] = {}
        if "like" in row.value:
            model = msgspec.structs.asdict(self._named(row.get("like")))
            facts = {key: value for key, value in model.items() if key not in _NOT_INHERITED}
        for key, node in row.value.items():
            if key != "like":
                facts[key] = _fact(key, node, row.keys[key].line)
        chip = Chip(**facts)
        if chip.stepping:
            self._named(row.get("stepping").get("of"))
        if chip.generic and chip.generic not in ("none", *self._generic):
            raise Misplaced(row.get("generic").line, unknown("generic target", chip.generic, [*self._generic, "none"]))
        return chip

    def _named(self, node: Node) -> Chip:
        """The earlier row that another refers to."""
        name = str(to_text(node)).lower()
        if name not in self._chips:
            raise Misplaced(node.line, unknown("chip", name, self._chips))
        return self._chips[name]


def _fact(key: str, node: Node, line: int) -> Any:
    """Read the value of one of a chip's keys."""
    if key not in _FIELDS:
        raise Misplaced(line, unknown("key of a chip", key, ["like", *_FIELDS]))
    field, value = _FIELDS[key], to_text(node)
    if value == "unknown" and not field.required:
        return field.default_factory() if field.default is msgspec.NODEFAULT else field.default
    if key in _IN_ANY_CASE and isinstance(value, str):
        value = value.lower()
    try:
        return msgspec.convert(value, field.type, strict=False)
    except msgspec.ValidationError as error:
        raise Misplaced(line, f"{key} is not valid ({error}); write it as in {key}: {_EXAMPLES[key]}") from None


def _split(text: str) -> tuple[str, str]:
    """The name, and the features as a target ID has them."""
    text = text.strip().lower()
    if variant := _NVIDIA_VARIANT.fullmatch(text):
        return variant[1], ""
    name = _SETTINGS.sub("", text)
    return name, target_id("", features(text.removeprefix(name)))

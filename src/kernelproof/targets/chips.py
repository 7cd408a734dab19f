"""The table of chips, ours and the user's, and the names that select from it."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from kernelproof.config.text import read_text
from kernelproof.config.yaml_nodes import Node, load_yaml, to_text
from kernelproof.errors import InputError, unknown
from kernelproof.targets.chip import SETTINGS, Chip, Target, features, target_id

_BUILT_IN = Path(__file__).with_name("chips.yaml")
_NOT_INHERITED = ("name", "main", "old_names", "stepping", "pci_ids", "machine")
_SETTINGS = re.compile(f"{SETTINGS}$")
_NVIDIA_VARIANT = re.compile(r"(sm_\d+)[af]")
_ADD_IT = "For a chip that is not released, give --chips FILE"


def split_names(texts: Iterable[str]) -> list[str]:
    """Each text may be a list: `gfx942;gfx950`. An empty one, from an unset variable, must not turn a check off."""
    names = []
    for text in texts:
        if not (found := re.findall(r"[^;,\s]+", text)):
            raise InputError(f"the target {text[:80]!r} names no chip; is a variable unset? Give one, as in gfx942")
        names += found
    return names


class Chips:
    def __init__(self, files: Sequence[Path] = ()) -> None:
        self._chips: dict[str, Chip] = {}
        self._generic: dict[str, list[str]] = {}
        self.machines: dict[int, str] = {}  # The target that each number in an ELF header stands for.
        for path in (_BUILT_IN, *files):
            self._read(path)
        self._names = {old: chip for chip in self for old in chip.old_names} | self._chips
        self._generic = {name: [chip.name for chip in self if chip.generic == name] for name in self._generic}

    def __iter__(self) -> Iterator[Chip]:
        return iter(self._chips.values())

    def find(self, text: str) -> Chip | None:
        """By its name or an old one, whatever the features."""
        return self._names.get(_split(text)[0])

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
            raise InputError(f"{path}:1: expected a list under `chips:`, such as: - {{name: gfx1260, like: gfx1250}}")
        generic = root.get("generic").value
        if generic and not isinstance(generic, dict):
            raise InputError(f"{path}:{root.get('generic').line}: expected a mapping, as in {{gfx12-generic: 0x59}}")
        for name, row in generic.items() if isinstance(generic, dict) else ():
            if not (isinstance(row.value, str) and re.fullmatch(r"0x[0-9a-fA-F]{1,2}", row.value)):
                raise InputError(f"{path}:{row.line}: {name} needs its machine number, a byte; write it as in 0x59")
            self._generic[name] = []
            self._take_machine(row.value, name, f"{path}:{row.line}")
        for row in root.get("chips").items:
            try:
                chip = self._chip(row)
            except (InputError, msgspec.ValidationError) as error:
                raise InputError(f"{path}:{row.line}: {error}; docs/reference/targets.md lists a chip's keys") from None
            self._chips[chip.name] = chip
            if chip.machine:
                self._take_machine(chip.machine, chip.name, f"{path}:{row.line}")

    def _take_machine(self, number: str, name: str, place: str) -> None:
        if (owner := self.machines.setdefault(int(number, 16), name)) != name:
            raise InputError(
                f"{place}: the machine number {number} already belongs to {owner}; "
                f"give {name} its own number, or leave it out"
            )

    def _chip(self, row: Node) -> Chip:
        if not isinstance(row.value, dict):
            raise InputError("a chip is a mapping with a name")
        facts: dict[str, Any] = {key: None if value == "unknown" else value for key, value in to_text(row).items()}
        if "like" in facts:
            model = msgspec.structs.asdict(self._row(facts.pop("like")))
            facts = {key: value for key, value in model.items() if key not in _NOT_INHERITED} | facts
        chip = msgspec.convert(facts, Chip, strict=False)
        if chip.stepping:
            self._row(chip.stepping.of)
        if chip.generic and chip.generic not in ("none", *self._generic):
            raise unknown("generic target", chip.generic, [*self._generic, "none"])
        return chip

    def _row(self, name: object) -> Chip:
        if str(name) not in self._chips:
            raise unknown("chip", str(name), self._chips)
        return self._chips[str(name)]


def _split(text: str) -> tuple[str, str]:
    """The name, and the features as a target ID has them."""
    text = text.strip().lower()
    if variant := _NVIDIA_VARIANT.fullmatch(text):
        return variant[1], ""
    name = _SETTINGS.sub("", text)
    return name, target_id("", features(text.removeprefix(name)))

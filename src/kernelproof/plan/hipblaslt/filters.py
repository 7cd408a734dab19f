"""Where hipBLASLt's own test program would run a case."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kernelproof.config.yaml_nodes import Node, Place, to_python
from kernelproof.errors import InputError
from kernelproof.plan.case import Effect, Fate, Origin
from kernelproof.targets.chip import Target

KNOWN_BUG, PLATFORMS = "known_bug", "known_bug_platforms"


@dataclass(frozen=True, slots=True)
class KnownBug:
    source: str
    conditions: Mapping[str, Any]
    platforms: tuple[str, ...]  # With none, it holds everywhere.


def read_known_bugs(document: Node, place: Place) -> list[KnownBug]:
    bugs = []
    for node in document.get("Known bugs").items:
        if not isinstance(row := to_python(node), dict):
            raise InputError(
                f"{place(node.line)}: a known bug is a mapping, such as {{name: NAME, {PLATFORMS}: gfx950}}"
            )
        conditions = {key: value for key, value in row.items() if key not in (PLATFORMS, "category")}
        platforms = dict.fromkeys(re.findall(r"[^\s:,]+", str(row.get(PLATFORMS) or "").lower()))
        bugs.append(KnownBug(place(node.line), conditions, tuple(platforms)))
    return bugs


def check_pattern(pattern: str) -> None:
    try:
        re.compile(pattern)
    except re.error as error:
        raise InputError(f"{pattern!r} is not a regular expression ({error.msg}); mend it") from None


def matches(pattern: str, target: object) -> bool:
    """Anywhere in the name after `gfx`, features included."""
    return bool(re.search(pattern, str(target)[3:]))


@dataclass(frozen=True, kw_only=True)
class Entry(Origin):
    gpu_arch: str
    gpu_arch_exclude: str
    bug: KnownBug | None

    def fate(self, target: Target) -> Fate | None:
        chip = target.chip
        if chip.vendor == "amd":
            if not matches(self.gpu_arch, target):
                return Fate(Effect.ABSENT, "not-enabled", f"gpu_arch is '{self.gpu_arch}'", self.source)
            if self.gpu_arch_exclude and matches(self.gpu_arch_exclude, target):
                return Fate(Effect.ABSENT, "excluded", f"gpu_arch_exclude is '{self.gpu_arch_exclude}'", self.source)
        if self.category == KNOWN_BUG or (self.bug and {chip.name, *chip.old_names} & set(self.bug.platforms)):
            source = self.bug.source if self.bug else self.source
            return Fate(Effect.SKIP, "known-bug", f"known bug ({source})", source)
        return None

    def facts(self) -> dict[str, str | list[str]]:
        platforms = list(self.bug.platforms) if self.bug else []
        return {"gpu_arch": self.gpu_arch, "gpu_arch_exclude": self.gpu_arch_exclude, PLATFORMS: platforms}

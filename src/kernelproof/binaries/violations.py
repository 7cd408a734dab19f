"""What an audit finds. Violations with one cause become one finding."""

import collections
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, slots=True)
class Violation:
    code: str  # docs/guides/binaries.md lists them.
    place: Path  # A folder, or the one file at fault.
    text: str  # Says nothing of the item, so that it is the same for each.
    fix: str
    item: str = ""  # A file, a kernel or a target.


@dataclass(frozen=True, slots=True)
class Finding:
    code: str
    place: str
    text: str
    fix: str
    items: list[str]


def fold(violations: Iterable[Violation]) -> list[Finding]:
    items = collections.defaultdict[tuple[str, str, str, str], dict[str, None]](dict)
    for each in violations:
        items[each.code, str(each.place), each.text, each.fix][each.item] = None
    return [Finding(*cause, [item for item in found if item]) for cause, found in items.items()]

"""Why a case does not run on a chip."""

import contextlib
import re
from dataclasses import dataclass

from kernelproof.errors import InputError
from kernelproof.plan.case import Effect, Fate, Origin
from kernelproof.targets.chip import Chip
from kernelproof.targets.chips import Chips


@dataclass(frozen=True, slots=True)
class Gap:
    why: str  # One word. docs/guides/coverage.md lists them.
    reason: str
    source: str


def explain_gap(fate: Fate, origin: Origin, chip: Chip, chips: Chips) -> Gap:
    """The chip's own limits come first, then what the entry's comment says, then the filter that made the gap."""
    comment = next((text for names, text in origin.remarks if _names(names, chip, chips)), None)
    if fate.effect is not Effect.ABSENT:
        return Gap(fate.code, comment or fate.reason, fate.source)
    if lacking := dict.fromkeys(_title(need) for need in origin.needs if chip.has(need) is False):
        return Gap("lacks-type", comment or f"the chip has no {' or '.join(lacking)}", fate.source)
    if comment:
        return Gap("explained", comment, fate.source)
    if uncertain := dict.fromkeys(_title(need) for need in origin.needs if chip.has(need) is None):
        return Gap(fate.code, f"{fate.reason}; whether the chip has {' or '.join(uncertain)} is not known", fate.source)
    return Gap(fate.code, f"{fate.reason}, though the chip supports its data types", fate.source)


def _title(need: str) -> str:
    flavour = "FNUZ " if need.endswith("fnuz") else "OCP " if need.startswith("f8e") else ""
    return f"{flavour}FP{need[1]}" if need.startswith("f") else need.upper()


def _names(text: str, chip: Chip, chips: Chips) -> bool:
    """A comment is prose, so a chip's name covers its steppings, and other words are passed over."""
    for word in re.findall(r"(?:gfx|sm_)[\w-]+", text.lower()):
        with contextlib.suppress(InputError):
            if {chip.name, chip.base_name} & {each.name for each in chips.select(re.sub("x+$", "x", word))}:
                return True
    return False

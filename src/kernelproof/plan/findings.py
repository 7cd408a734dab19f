"""What `lint` finds, and the checks that several formats share."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from kernelproof.targets.chip import Chip
from kernelproof.targets.chips import Chips


@dataclass(frozen=True, slots=True)
class Finding:
    place: str  # FILE:LINE.
    code: str
    text: str
    fix: str


def missed_steppings(
    place: str, named: Collection[Chip], covered: Collection[Chip], chips: Chips, spelling: str
) -> Iterator[Finding]:
    """`spelling` is how the file writes a chip, with {} for its name."""
    for chip in named:
        for stepping in chips.steppings_of(chip):
            if stepping not in covered:
                text = f"{spelling.format(chip.name)} does not cover the stepping {stepping.name}"
                yield Finding(place, "missed-stepping", text, f"add {spelling.format(stepping.name)}")

"""What `doctor` found on a machine."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass

from kernelproof.targets.chip import Target
from kernelproof.targets.detect import Sighting
from kernelproof.targets.gpu import Gpu


@dataclass(frozen=True, slots=True)
class Remark:
    code: str
    text: str
    fix: str


@dataclass(frozen=True, slots=True)
class Examination:
    targets: list[Target]  # Of the visible GPUs, each once; or else the CPU.
    gpus: list[Gpu]
    sightings: list[Sighting]
    warnings: list[Remark]
    refusals: list[Remark]  # Why a job must not start.
    export: dict[str, str]  # Variables that the rest of a job must set for these findings to hold.


def tally(gpus: Sequence[Gpu]) -> str:
    counts = collections.Counter(gpu.name or "unnamed GPU" for gpu in gpus)
    return ", ".join(f"{count} × {name}" for name, count in sorted(counts.items())) or "no GPU"

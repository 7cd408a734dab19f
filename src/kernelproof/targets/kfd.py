"""The GPUs in the AMD kernel driver's topology. It shows the silicon, whatever the variables say."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from kernelproof.targets.gpu import Gpu

if TYPE_CHECKING:
    from kernelproof.targets.chips import Chips

TOPOLOGY = Path("sys/class/kfd/kfd/topology")


def read_topology(
    topology: Path, chips: "Chips | None", environment: Mapping[str, str], devices: Path | None
) -> list[Gpu]:
    """List the GPUs, named if there are `chips`. The folder of `devices` keeps those that this process may open."""
    gpus: list[Gpu] = []
    nodes = (node for node in (topology / "nodes").glob("*") if node.name.isdecimal())
    for node in sorted(nodes, key=lambda node: int(node.name)):
        with contextlib.suppress(OSError):  # A container may not read the nodes of GPUs that it was not given.
            lines = map(str.split, (node / "properties").read_text("utf-8-sig", "replace").splitlines())
            facts = {words[0]: int(words[1]) for words in lines if len(words) == 2 and words[1].isdecimal()}
            if not facts.get("simd_count"):
                continue
            if devices and not (devices / f"dri/renderD{facts.get('drm_render_minor')}").exists():
                continue
            unique = facts.get("unique_id")
            identity = f"GPU-{unique:016x}" if unique else f"pci-{facts.get('domain', 0)}-{facts.get('location_id')}"
            if any(gpu.identity == identity for gpu in gpus):  # The partitions of one GPU may share its id.
                identity += f"-node{node.name}"
            revision = facts.get("capability", 0) >> 22 & 15
            units = facts["simd_count"] // (facts.get("simd_per_cu") or 1)
            gpus.append(Gpu(_name(facts, revision, chips, environment) if chips else "", identity, revision, units))
    return gpus


def _name(facts: Mapping[str, int], revision: int, chips: "Chips", environment: Mapping[str, str]) -> str:
    """As the runtime would name it."""
    if not (version := facts.get("gfx_target_version")):
        device = f"{facts.get('device_id', 0):04x}"
        return next((chip.name for chip in chips if chip.pci_ids[:4] <= device <= chip.pci_ids[5:]), "")
    name = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
    if (early := chips.stepping_at(name, revision)) and early.stepping:
        variable, _, value = early.stepping.needs.partition("=")
        if not variable or environment.get(variable) == value:
            return early.name
    return name

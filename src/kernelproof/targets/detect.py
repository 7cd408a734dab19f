"""The GPUs that this process may use, found without loading a driver."""

import contextlib
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

_DRIVER_NODES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA, AMD, and either under WSL.
_ROOT = Path("/")


@dataclass(frozen=True, slots=True)
class Gpu:
    identity: str  # The same in every container on the host.
    variable: str  # Setting it to `selector` leaves this GPU alone visible.
    selector: str


def has_gpu_driver() -> bool:
    return sys.platform != "linux" or any(Path(node).exists() for node in _DRIVER_NODES)


def visible_gpus(environment: Mapping[str, str], root: Path = _ROOT) -> list[Gpu]:
    if amd := _amd_identities(root):
        # ROCR_VISIBLE_DEVICES applies first. HIP's variable then indexes what is left, and CUDA's stands in for it.
        gpus = _select(amd, environment, "ROCR_VISIBLE_DEVICES")
        second = next((name for name in ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES") if name in environment), None)
        return _select([gpu.identity for gpu in gpus], environment, second) if second else gpus
    return _select(_nvidia_identities(environment), environment, "CUDA_VISIBLE_DEVICES")


def _select(identities: list[str], environment: Mapping[str, str], variable: str) -> list[Gpu]:
    """The list ends at its first item that is invalid or repeated."""
    gpus: list[Gpu] = []
    for item in map(str.strip, environment.get(variable, ",".join(map(str, range(len(identities))))).split(",")):
        if item.startswith("MIG-"):  # A slice of a GPU, which nvidia-smi's list of GPUs does not hold.
            found = [item]
        elif item.isdigit():
            found = identities[int(item) : int(item) + 1]
        else:
            found = [name for name in identities if item.startswith("GPU-") and name.lower().startswith(item.lower())]
        if len(found) != 1 or any(gpu.identity == found[0] for gpu in gpus):
            break
        gpus.append(Gpu(found[0], variable, item))
    return gpus


def _amd_identities(root: Path) -> list[str]:
    identities = []
    for node in sorted((root / "sys/class/kfd/kfd/topology/nodes").glob("[0-9]*"), key=lambda path: int(path.name)):
        with contextlib.suppress(OSError):  # A container may not read the nodes of GPUs that it was not given.
            facts = dict(line.partition(" ")[::2] for line in (node / "properties").read_text().splitlines())
            if int(facts.get("simd_count", 0)) and (root / f"dev/dri/renderD{facts.get('drm_render_minor')}").exists():
                unique = int(facts.get("unique_id", 0))
                name = f"GPU-{unique:016x}" if unique else f"pci-{facts.get('domain', 0)}-{facts.get('location_id')}"
                # The partitions of one GPU may share its id.
                identities.append(f"{name}-node{node.name}" if name in identities else name)
    return identities


def _nvidia_identities(environment: Mapping[str, str]) -> list[str]:
    command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    try:
        return subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=60, check=True
        ).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []

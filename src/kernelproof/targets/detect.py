"""Which GPUs this process may use, according to each source. No driver is loaded here."""

import enum
import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kernelproof.config.text import read_log
from kernelproof.errors import InputError, SetupError
from kernelproof.targets import programs
from kernelproof.targets.chip import Target
from kernelproof.targets.gpu import CUDA, ROCR, Gpu, hip_variable, select
from kernelproof.targets.kfd import TOPOLOGY, read_topology
from kernelproof.targets.simulators import simulator_sign

if TYPE_CHECKING:
    from kernelproof.targets.chips import Chips

_DRIVER_NODES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA, AMD, and either under WSL.
_ROOT = Path("/")


class Source(enum.StrEnum):
    """What names a chip, in the order of trust. The runtime is first, since it decides which kernels load."""

    ROCMINFO = "rocminfo"
    KFD = "KFD"
    NVIDIA = "nvidia-smi"
    TORCH = "torch"
    AMDGPU_ARCH = "amdgpu-arch"
    ENUMERATOR = "rocm_agent_enumerator"


RUNTIME_SOURCES = (Source.ROCMINFO, Source.TORCH)  # A simulator is seen through these alone.


@dataclass(frozen=True, slots=True)
class Sighting:
    source: Source
    reported: list[Gpu]  # Before the visibility variables that the source itself ignores.
    visible: list[Gpu]
    silence: str = ""  # Why it gave no answer.
    absent: bool = False  # It is not on the machine.


def has_gpu_driver() -> bool:
    """A simulator counts, since it stands in for the driver."""
    if sys.platform != "linux" or simulator_sign(os.environ):
        return True
    return any(Path(node).exists() for node in _DRIVER_NODES)


def sight(source: Source, environment: Mapping[str, str], chips: "Chips | None", root: Path = _ROOT) -> Sighting:
    def kfd(environment: Mapping[str, str]) -> list[Gpu]:
        if not (root / TOPOLOGY).is_dir():
            raise programs.Absent("the amdgpu driver is not loaded")
        return read_topology(root / TOPOLOGY, chips, environment, root / "dev")

    ask: dict[Source, Callable[[Mapping[str, str]], list[Gpu]]] = {
        Source.ROCMINFO: programs.ask_rocminfo,
        Source.KFD: kfd,
        Source.NVIDIA: programs.ask_nvidia,
        Source.TORCH: programs.ask_torch,
        Source.AMDGPU_ARCH: programs.ask_amdgpu_arch,
        Source.ENUMERATOR: programs.ask_enumerator,
    }
    try:
        return _filtered(source, ask[source](environment), environment)
    except SetupError as error:
        return Sighting(source, [], [], str(error), isinstance(error, programs.Absent))


def sight_capture(path: Path, environment: Mapping[str, str], chips: "Chips") -> Sighting:
    """Read another machine's chips from what its rocminfo printed, or from a copy of its KFD topology."""
    if path.is_dir():
        if not (path / "nodes").is_dir():
            raise InputError(f"{path} holds no folder `nodes`; give a copy of /{TOPOLOGY}")
        return _filtered(Source.KFD, read_topology(path, chips, environment, None), environment)
    text = read_log(path)
    try:
        return _filtered(Source.ROCMINFO, programs.parse_rocminfo(text), environment)
    except SetupError as error:
        if not re.search(r"^\W*(\d+m)?(ROCk module|Unable to open|hsa api call)", text, re.MULTILINE):
            raise InputError(f"{path} is not what rocminfo prints; give its output, or a copy of /{TOPOLOGY}") from None
        return Sighting(Source.ROCMINFO, [], [], str(error))


def _filtered(source: Source, gpus: list[Gpu], environment: Mapping[str, str]) -> Sighting:
    hip = hip_variable(environment)
    ignored: dict[Source, list[str | None]] = {Source.ROCMINFO: [hip], Source.NVIDIA: [CUDA], Source.TORCH: []}
    if source is Source.ROCMINFO and len(gpus) > len(environment.get(ROCR, "," * len(gpus)).split(",")):
        del ignored[source]  # This output was not made under the variable.
    return Sighting(source, gpus, select(gpus, environment, *ignored.get(source, [ROCR, hip])))


def visible_gpus(environment: Mapping[str, str], root: Path = _ROOT) -> list[Gpu]:
    """The GPUs, with the identities and selectors that pin a worker to each.

    On a simulator, the host's GPUs are not for us.
    """
    if simulator_sign(environment):
        return []
    sightings = (sight(source, environment, None, root) for source in (Source.KFD, Source.NVIDIA))
    return next((each.visible for each in sightings if each.reported), [])


def detect_target(environment: Mapping[str, str], chips: "Chips") -> tuple[Target, list[str]]:
    """The first visible GPU, or else the CPU; and any reason to doubt that."""
    gpus, doubts = list[Gpu](), list[str]()
    is_simulated = bool(simulator_sign(environment))
    for source in RUNTIME_SOURCES if is_simulated else Source:
        if source is not Source.TORCH or is_simulated or has_gpu_driver():  # torch is slow to start.
            sighting = sight(source, environment, chips)
            if "denied" in sighting.silence:
                doubts.append(f"{source}: {sighting.silence}")
            if sighting.reported:
                gpus = sighting.visible
                break
    name = (gpus[0].target or "unnamed") if gpus else "unnamed" if doubts else "cpu"
    if gpus and (early := chips.stepping_at(gpus[0].name, gpus[0].revision)):
        doubts.append(f"this {gpus[0].name} is really {early.name}, and loads the wrong kernels")
    return chips.detected(name, simulator=is_simulated), doubts

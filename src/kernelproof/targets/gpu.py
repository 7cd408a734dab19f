"""A GPU as one source reports it, and the variables that hide it."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

ROCR, HIP, CUDA = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True, slots=True)
class Gpu:
    target: str  # With its features, if the source gives them. Empty if it gives no target.
    identity: str = ""  # The same in every container on the host.
    revision: int | None = None
    compute_units: int | None = None
    product: str = ""  # Only ever shown: one chip has many such names, and one name many chips.
    variable: str = ""  # Setting it to `selector` leaves this GPU alone visible.
    selector: str = ""

    @property
    def name(self) -> str:
        return self.target.partition(":")[0]


def hip_variable(environment: Mapping[str, str]) -> str | None:
    """It indexes what ROCR_VISIBLE_DEVICES has left. CUDA's stands in for HIP's."""
    return next((name for name in (HIP, CUDA) if name in environment), None)


def select(gpus: Sequence[Gpu], environment: Mapping[str, str], *variables: str | None) -> list[Gpu]:
    """Apply each variable in turn. Its list ends at the first item that is invalid or repeated."""
    for variable in filter(None, variables):
        chosen: dict[int | str, Gpu] = {}
        for item in map(str.strip, environment.get(variable, ",".join(map(str, range(len(gpus))))).split(",")):
            if item.startswith("MIG-") and gpus and item not in chosen:  # A slice, which no list of GPUs holds.
                chosen[item] = Gpu(gpus[0].target, item, variable=variable, selector=item)
                continue
            found = [number for number, gpu in enumerate(gpus) if _selects(item, number, gpu)]
            if len(found) != 1 or found[0] in chosen:
                break
            chosen[found[0]] = dataclasses.replace(gpus[found[0]], variable=variable, selector=item)
        gpus = list(chosen.values())
    return list(gpus)


def _selects(item: str, number: int, gpu: Gpu) -> bool:
    if item.startswith("GPU-"):
        return gpu.identity.lower().startswith(item.lower()) and "-node" not in gpu.identity
    return item.isdecimal() and int(item) == number

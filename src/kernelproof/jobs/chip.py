"""Check the chip again where a step's variables may have changed which one its tests get."""

import re
from collections.abc import Mapping, Sequence

from kernelproof.errors import SetupError
from kernelproof.targets.chips import Chips

_CHOOSES_THE_CHIP = re.compile(
    r"(ROCR|HIP|CUDA)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|CUDA_DEVICE_ORDER|LD_PRELOAD|RJ_CONFIG"
    r"|HSA_(OVERRIDE_GFX_VERSION(_\d+)?|MODEL_\w+|DISABLE_GFX\w+|XNACK)"
)


def check_chip_again(
    environment: Mapping[str, str], checked: Mapping[str, str], wanted: Sequence[str], chips: Chips
) -> list[str]:
    """Raise unless the chip is a wanted one in `environment` too, as it was in `checked`. Returns warnings."""
    names = sorted(filter(_CHOOSES_THE_CHIP.fullmatch, {*environment, *checked}))
    changed = [name for name in names if environment.get(name) != checked.get(name)]
    if not (changed and wanted):
        return []
    from kernelproof.targets.doctor import examine  # Few steps need it, and it is slow to import.

    found = examine(environment, chips, wanted=wanted)
    if found.refusals:
        why = "; also, ".join(each.text for each in found.refusals)
        raise SetupError(f"with its own {' and '.join(changed)}, {why}; correct that, or move the step to another job")
    return [f"{each.text}; {each.fix}" for each in found.warnings]

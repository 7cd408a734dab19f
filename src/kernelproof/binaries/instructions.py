"""Matrix instructions: whether compiled code has one, and why a chip has none of a shape."""

import fnmatch
import re
from collections.abc import Collection

from kernelproof.targets.chip import Chip, InputType
from kernelproof.targets.chips import Chips

_MNEMONIC = re.compile(r"^[\s{]*(?:@!?%\w+\s+)?([a-z][\w.:]*[\w])(?=[\s;]|$)", re.MULTILINE)
_MATRIX = re.compile(
    r"v_(mfma|smfmac|wmma|swmmac)_|(w?g?mma|wgmma\.mma_async|tcgen05\.mma)\b(?!\.(load|store|fence|commit|wait))"
)
KINDS = {  # What a requirement may say in place of an instruction.
    "matrix": "",
    "fp8": "fp8|bf8|f8f6f4|e4m3|e5m2",
    "mx": "_scale|block_scale",
    "tf32": "xf32|tf32",
}
_SHAPED = re.compile(r"(s?mfma|smfmac|s?wmma|swmmac)c?[._](?:scale\d*[._])?\w+?[._](\d+x\d+x\d+)[._]?(\w*)")
_INPUTS: dict[str, InputType] = {
    **{"xf32": "tf32", "bf16": "bf16", "f8": "f8", "fp8": "f8", "f16": "f16", "f32": "f32", "f64": "f64"},
    **{"i8": "i8", "iu8": "i8", "iu4": "i4", "f4": "f4"},
}


def mnemonics(assembly: str) -> list[str]:
    """List the instructions' names in AMD's assembly or in PTX."""
    code = re.sub(r"(?s)\.amdgpu_metadata.*?\.end_amdgpu_metadata", "", assembly)
    return sorted(set(_MNEMONIC.findall(code)))


def unmet(requirement: str, found: Collection[str], chip: Chip, chips: Chips) -> str | None:
    """Why compiled code does not meet it."""
    matrix = [name for name in found if _MATRIX.match(name)]
    if requirement in KINDS:
        # Where a chip has a later unit, its driver builds mma's FP8 from f16 instructions.
        native = [name for name in matrix if requirement != "fp8" or not name.startswith("mma") or chip.unit == "mma"]
        if any(re.search(KINDS[requirement], name) for name in native):
            return None
        lacking = f"no native {requirement.upper()} instruction" if KINDS[requirement] else "no matrix instruction"
        flavour = {"none": "no FP8", "ocp": "only OCP's FP8", "fnuz": "only FNUZ FP8"}.get(chip.fp8 or "")
        why = f"{chip.name} has {flavour}" if requirement == "fp8" and flavour else None
    elif any(fnmatch.fnmatchcase(name, f"{requirement}{end}") for name in found for end in ("", "[._]*")):
        return None
    else:
        lacking, why = f"no {requirement}", explain_shape(requirement, chip, chips)
    used = f"it uses {', '.join(matrix[:4])}" if matrix else "it uses no matrix unit"
    return "; ".join(filter(None, (f"the code has {lacking}", used, why)))


def explain_shape(text: str, chip: Chip, chips: Chips) -> str | None:
    """If the text names an AMD matrix instruction that the chip lacks."""
    for name, shape, types in _SHAPED.findall(text):
        kind = next((kind for spelled, kind in _INPUTS.items() if spelled in types), None)
        unit, sparse = "MFMA" if "mfma" in name else "WMMA", name.startswith("s")
        if kind is None or chip.unit is None:
            continue
        having = [
            each.name for each in chips if each.unit == unit and shape in (each.shapes_of(kind, sparse=sparse) or ())
        ]
        own = chip.shapes_of(kind, sparse=sparse)
        if chip.name in having or (chip.unit == unit and own is None):
            continue
        instead = "it has no matrix unit" if chip.unit == "none" else f"its unit is {chip.unit}"
        if own is not None and chip.unit != "none":
            instead += f", with {', '.join(own) or 'no shape'} for {kind}"
        others = f". It is on {', '.join(having)}" if having else ""
        return f"{chip.name} has no {unit} {shape} for {kind}: {instead}{others}"
    return None

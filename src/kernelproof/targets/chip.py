"""What is known of one chip. None stands for a fact that is not known."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, get_args

import msgspec
from msgspec import Meta

CHIPS_VARIABLE = "KERNELPROOF_CHIPS"
Name = Annotated[str, Meta(pattern=r"^[a-z][a-z0-9_]*(-[a-z0-9]+)*$")]
Machine = Annotated[str, Meta(pattern=r"^(0x[0-9a-fA-F]{1,2})?$")]
Count = Annotated[int, Meta(ge=1)]
Feature = Literal["sramecc", "xnack"]
FEATURE = f"(?:{'|'.join(get_args(Feature))})"
# A stepping's suffix has no sign, and a feature's has. File names put a dash before features, and target IDs a colon.
SETTINGS = f"(?:[:-]{FEATURE}[+-])*"
InputType = Literal["f64", "f32", "tf32", "f16", "bf16", "f8", "f6", "f4", "i8", "i4"]
Shapes = dict[InputType, tuple[Annotated[str, Meta(pattern=r"^\d+x(\d+|N)x\d+$")], ...]]
NEEDS = "f64 f32 tf32 f16 bf16 f8 f8e4m3 f8e5m2 f8e4m3fnuz f8e5m2fnuz f6e2m3 f6e3m2 f4e2m1 i8 mx".split()  # noqa: SIM905
_FAMILY = re.compile(r"(?:(?P<stem>.+?)(?P<any>x)?-)??(?:(?P<kind>dcgpu|dgpu|igpu)(?:-all)?|all)|(?P<prefix>.+)x")


class Stepping(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    of: Name
    revision: int | None = None  # The ASIC revision that the driver reports.
    needs: Annotated[str, Meta(pattern=r"^(\w+=\w+)?$")] = ""  # Without it, the runtime uses the base chip's name.


class UnitArithmetic(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How a matrix unit adds the products of one type."""

    products: Count  # In one fused step.
    rounding: Literal["nearest", "zero", "down"]
    fraction_bits: Count | None = None  # Kept when terms are aligned; None if each addition is an ordinary one.
    flushes: bool = False  # Subnormals become zero.


class Chip(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: Name
    main: bool = False  # `coverage` and `lint` look at it unless told otherwise.
    old_names: tuple[Name, ...] = ()
    stepping: Stepping | None = None
    pci_ids: Annotated[str, Meta(pattern=r"^([0-9a-f]{4}-[0-9a-f]{4})?$")] = ""  # For kernels that name no target.
    machine: Machine = ""  # Its number in the header of an AMD code object.
    kind: Literal["dcgpu", "dgpu", "igpu", "cpu"] | None = None
    architecture: str | None = None
    features: tuple[Feature, ...] = ()
    ignores_features: bool = False  # The runtime ignores an object's feature bits, and compilers set them differently.
    generic: Name | None = None  # The generic target whose code it runs, or `none`.
    custom_kernels: bool = False  # hipBLASLt ships `rr_custom_kernels` for it.
    wave: int | None = None
    unit: str | None = None
    shapes: Shapes | None = None
    sparse: Shapes | None = None
    emulated: dict[InputType, InputType] = {}  # Libraries build this type from that one's instructions.
    fp8: Literal["ocp", "fnuz", "none"] | None = None
    mx: tuple[int, ...] | None = None  # The widths of the elements that take block scales.
    arithmetic: dict[InputType, UnitArithmetic] | None = None

    @property
    def vendor(self) -> str:
        return "amd" if self.name.startswith("gfx") else "nvidia" if self.name.startswith("sm_") else "other"

    @property
    def base_name(self) -> str:
        return self.stepping.of if self.stepping else self.name

    def is_in(self, name: str) -> bool:
        """A family, or a vendor."""
        if (name := name.lower()) == self.vendor:
            return True
        family = _FAMILY.fullmatch(name)
        if not family or family["kind"] not in (None, self.kind):
            return False
        stem = family["prefix"] or family["stem"]
        if not stem:  # `all`, or `dcgpu-all`, which is AMD's term.
            return self.vendor == "amd" or not family["kind"]
        if not (family["prefix"] or family["any"]):
            return self.base_name == stem
        # An X is the last digit of an SM, and the last one or two of an AMD chip.
        rest = len(self.base_name) - len(stem)
        return self.base_name.startswith(stem) and (rest == 1 or (rest == 2 and self.vendor == "amd"))

    def has(self, need: str) -> bool | None:
        """Whether it can multiply a type, `f8` of either flavour, or `mx` blocks. Any chip has the plain types."""
        if self.kind == "cpu":
            return True  # In software.
        if need.startswith("f8"):
            flavours = ("ocp", "fnuz") if need == "f8" else ("fnuz",) if need.endswith("fnuz") else ("ocp",)
            return None if self.fp8 is None else self.fp8 in flavours
        if need == "mx" or need.startswith(("f6e", "f4e")):
            return None if self.mx is None else bool(self.mx) if need == "mx" else int(need[1]) in self.mx
        if need == "tf32":
            return True if need in self.emulated else None if self.shapes is None else need in self.shapes
        return True

    def shapes_of(self, kind: InputType, *, sparse: bool = False) -> tuple[str, ...] | None:
        shapes = self.sparse if sparse else self.shapes
        return None if shapes is None else shapes.get(self.emulated.get(kind, kind), ())


@dataclass(frozen=True, slots=True)
class Target:
    """A chip as one machine has it."""

    chip: Chip
    features: str = ""  # As in `:sramecc+:xnack-`.
    simulator: bool = False

    def __str__(self) -> str:
        return self.chip.name + self.features


def features(target: str) -> dict[str, str]:
    """The sign of each that it states."""
    return dict(re.findall(f"({FEATURE})([+-])", target))


def target_id(name: str, signs: Mapping[str, str]) -> str:
    return name + "".join(f":{feature}{sign}" for feature, sign in sorted(signs.items()))


def chip_files_in(environment: Mapping[str, str]) -> list[Path]:
    return [*map(Path, filter(None, environment.get(CHIPS_VARIABLE, "").split(os.pathsep)))]

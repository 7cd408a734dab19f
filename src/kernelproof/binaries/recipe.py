"""One source, to be built for one target."""

from pathlib import Path

import msgspec

LANGUAGES = {".hip": "HIP", ".cl": "OpenCL", ".cu": "CUDA", ".py": "Triton"}
VENDORS = {"HIP": ("gfx",), "OpenCL": ("gfx",), "CUDA": ("sm_",), "Triton": ("gfx", "sm_")}


class Recipe(msgspec.Struct, frozen=True):
    source: str
    target: str  # With its features, or as in sm_90a.
    flags: tuple[str, ...] = ()
    requires: tuple[str, ...] = ()
    kernel: str = ""  # Of Triton: a name, and its arguments in brackets.
    place: str = ""  # The file and line that asked for it.

    @property
    def language(self) -> str:
        return LANGUAGES[Path(self.source).suffix.lower()]

    @property
    def id(self) -> str:
        return " ".join([f"{self.source}{f':{self.kernel}' * bool(self.kernel)}@{self.target}", *self.flags])

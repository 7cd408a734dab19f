"""What follows a backend's name, as in cublaslt:workspace=1MiB."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from kernelproof.errors import InputError

_UNITS = {"": 1, "kib": 1 << 10, "mib": 1 << 20, "gib": 1 << 30}
_MOST_THREADS = 64


@dataclass(frozen=True, slots=True)
class Settings:
    workspace_bytes: int
    threads: int = 1
    library: Path | None = None  # Its file, or a folder above that.

    def changed_by(self, text: str, *, takes_library: bool) -> Self:
        """Change these settings by a text such as `workspace=0,threads=3`."""
        settings = self
        for part in filter(None, text.split(",")):
            key, _, value = part.strip().partition("=")
            key = key.lower()
            if key == "workspace" and (size := re.fullmatch(r"(\d{1,12})(|[kmg]ib)", value.lower())):
                settings = replace(settings, workspace_bytes=int(size[1]) * _UNITS[size[2]])
            elif key == "threads" and re.fullmatch(r"\d{1,2}", value) and 1 <= int(value) <= _MOST_THREADS:
                settings = replace(settings, threads=int(value))
            elif key == "library" and value and takes_library:
                settings = replace(settings, library=Path(value).expanduser())
            else:
                known = "library=PATH, workspace=32MiB" if takes_library else "workspace=32MiB"
                raise InputError(f"{part[:80]!r} is not a setting; give {known}, or threads=1 to {_MOST_THREADS}")
        return settings

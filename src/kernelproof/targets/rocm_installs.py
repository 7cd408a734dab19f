"""The ROCm installs that an environment reaches into."""

import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

_ROOTS = ("ROCM_PATH", "ROCM_HOME", "HIP_PATH", "HIP_CLANG_PATH", "HIP_DEVICE_LIB_PATH")
_PROGRAMS = ("hipcc", "hipconfig", "amdclang++", "rocminfo")
_LIBRARIES = ("libamdhip64.so*", "libhsa-runtime64.so*")


def rocm_installs(environment: Mapping[str, str]) -> dict[Path, list[str]]:
    """The root of each, and what leads there."""
    installs: dict[Path, list[str]] = {}
    for how, path in _paths(environment):
        installs.setdefault(_root(path.resolve()), []).append(how)
    return installs


def rocm_version(environment: Mapping[str, str]) -> str | None:
    for root in [*rocm_installs(environment), Path("/opt/rocm")]:
        if (file := root / ".info/version").is_file():
            return file.read_text(errors="replace").strip().partition("-")[0]
    return None


def _paths(environment: Mapping[str, str]) -> Iterator[tuple[str, Path]]:
    yield from ((name, Path(environment[name])) for name in _ROOTS if environment.get(name))
    for program in _PROGRAMS:
        if found := shutil.which(program, path=environment.get("PATH", "")):
            yield f"{program} on PATH", Path(found).resolve().parent
    for folder in filter(None, environment.get("LD_LIBRARY_PATH", "").split(os.pathsep)):
        if any(any(Path(folder).glob(pattern)) for pattern in _LIBRARIES):
            yield "LD_LIBRARY_PATH", Path(folder)


def _root(folder: Path) -> Path:
    """The folder with the install's version file, or else the one above `bin` or `lib`."""
    for candidate in (folder, *folder.parents):
        if os.path.isfile(candidate / ".info/version"):  # noqa: PTH113  Path.is_file raises where we may not look.
            return candidate
    inside = [number for number, part in enumerate(folder.parts) if part in ("bin", "lib", "lib64", "llvm")]
    while inside[-1:] and inside[-1] - 1 in inside:  # As in lib/llvm/bin.
        inside.pop()
    return Path(*folder.parts[: inside[-1]]) if inside else folder

"""Find hipBLASLt's file, and load it."""

import ctypes
import os
import re
from pathlib import Path

from kernelproof.backends.blaslt.hip import HIPBLASLT
from kernelproof.errors import InputError, SetupError

KERNELS_VARIABLE = "HIPBLASLT_TENSILE_LIBPATH"  # It names a folder in place of the one beside the library.
# Where it lies below a library folder, a ROCm prefix, a build folder, or an unpacked Debian package.
_FOLDERS = (".", "lib", "lib64", "library", "lib/*-linux-gnu", "usr/lib64", "usr/lib/*-linux-gnu")


def library_below(path: Path) -> Path | None:
    """hipBLASLt's shared library: `path` itself if that is a file, or the one in that folder or prefix."""
    if path.is_file():
        return path.resolve()
    for folder in _FOLDERS:
        for file in sorted(path.glob(f"{folder}/libhipblaslt.so*")):
            if file.is_file():
                return file.resolve()
    return None


def mapped_files(name: str) -> list[Path]:
    """The files of a shared library, such as libamdhip64, that this process has loaded."""
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    files = re.findall(rf"^[^/\n]*(/(?:.*/)?{name}(?:-\w+)?\.so[.\w-]*)$", maps, re.MULTILINE)
    return list(map(Path, dict.fromkeys(files)))


def load_library(named: Path | None) -> tuple[ctypes.CDLL, Path]:
    """Load the library that the user names, or else torch's copy, or else the one that the loader finds."""
    loaded = mapped_files("libhipblaslt")
    if named is None and not loaded:
        return _load_by_name(), mapped_files("libhipblaslt")[0]
    file = loaded[0] if named is None else library_below(named)
    if file is None:
        raise InputError(f"library={named} holds no libhipblaslt.so; give that file, its folder, or the prefix")
    # Beside torch's copy, the library's calls of its own functions would otherwise go to that copy.
    mode = os.RTLD_DEEPBIND if loaded and file not in loaded else os.RTLD_LOCAL
    try:
        library = ctypes.CDLL(str(file), mode)
    except OSError as error:
        raise SetupError(f"{file} cannot be loaded ({error}); check what it needs with ldd") from None
    if not hasattr(library, "hipblasLtCreate"):
        raise InputError(f"library={named} is not hipBLASLt; give libhipblaslt.so, its folder, or the prefix")
    return library, file


def _load_by_name() -> ctypes.CDLL:
    errors = []
    for name in HIPBLASLT.files:
        try:
            return ctypes.CDLL(name)
        except OSError as error:
            errors.append(error)
    raise SetupError(f"hipBLASLt cannot be loaded ({errors[0]}); name it with --backend hipblaslt:library=PATH")

"""Load the stand-in into this process, say which chip it is, and pass its launches to an executor."""

import ctypes
import mmap
import os
import re
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from kernelproof.errors import SetupError
from kernelproof.standin.build import build_runtime

# Those of MI100, MI210 and MI250, MI300X, and MI350X and MI355X. hipBLASLt has kernels for particular counts.
_COMPUTE_UNITS = {"gfx908": 120, "gfx90a": 104, "gfx942": 304, "gfx950": 256}
_HAS_KERNEL = ctypes.CFUNCTYPE(c_int, c_char_p, c_char_p)
_LAUNCH = ctypes.CFUNCTYPE(c_int, c_char_p, c_char_p, POINTER(c_uint), POINTER(c_uint), c_size_t, c_void_p, c_size_t)


@dataclass(frozen=True, slots=True)
class Launch:
    file: Path  # The code object that holds the kernel.
    kernel: str
    grid: tuple[int, ...]  # In work-items, along x, y and z.
    workgroup: tuple[int, ...]
    dynamic_lds_bytes: int
    arguments: bytes


class Executor(Protocol):
    """What runs kernels in place of a GPU."""

    def has_kernel(self, file: Path, kernel: str) -> bool: ...

    def execute(self, launch: Launch) -> None: ...


class StandIn:
    """The loaded stand-in. Any address of the host is a device pointer to it, and the only stream is 0.

    A library reads the chip once, when it makes its first handle, so one process serves one chip."""

    def __init__(self, soname: str) -> None:
        self.target = ""
        self.executor: Executor | None = None  # Without one, a library can choose kernels but not launch them.
        self._error: BaseException | None = None
        # A library that is loaded later and needs this soname gets the copy that is already in the process.
        self._file = ctypes.CDLL(str(build_runtime(soname)))
        self._callbacks = (_HAS_KERNEL(self._has_kernel), _LAUNCH(self._launch))
        self._file.kernelproofSetCallbacks(*self._callbacks)

    def pose_as(self, target: str, *, compute_units: int, wave_size: int) -> None:
        """Name the chip, with its features if it has any, as in gfx90a:sramecc+:xnack-."""
        self.target = target
        self._file.kernelproofPoseAs(target.encode(), compute_units, wave_size)

    def raise_launch_error(self) -> None:
        """Raise what the executor raised since the last call, if anything.

        An exception cannot cross the library, which sees only a failed launch."""
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _executor(self) -> Executor:
        if self.executor is None:
            raise SetupError("the stand-in for the HIP runtime cannot execute kernels; run them on an AMD GPU")
        return self.executor

    def _has_kernel(self, file: bytes, kernel: bytes) -> bool:
        try:
            return self._executor().has_kernel(Path(os.fsdecode(file)), kernel.decode())
        except BaseException as error:
            self._error = self._error or error
            return False

    def _launch(
        self, file: bytes, kernel: bytes, grid: Any, workgroup: Any, lds_bytes: int, arguments: int, size_bytes: int
    ) -> bool:
        try:
            path, data = Path(os.fsdecode(file)), ctypes.string_at(arguments, size_bytes)
            launch = Launch(path, kernel.decode(), tuple(grid[:3]), tuple(workgroup[:3]), lds_bytes, data)
            self._executor().execute(launch)
        except BaseException as error:
            self._error = self._error or error
            return False
        return True


_loaded: dict[str, StandIn] = {}


def usual_compute_units(chip: str) -> int:
    return _COMPUTE_UNITS.get(chip, 64)


def runtime_needed_by(library: Path) -> str:
    """The soname under which a library asks for the HIP runtime, such as libamdhip64.so.7."""
    try:
        with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
            found = re.search(rb"\0(libamdhip64\.so[.0-9]*)\0", content)
            soname = found and found[1].decode()
    except (OSError, ValueError) as error:  # An empty file cannot be mapped.
        raise SetupError(f"{library} cannot be read: {error}") from None
    if not soname:
        raise SetupError(
            f"{library} does not link against libamdhip64, so the stand-in for the HIP runtime cannot replace it"
        )
    return soname


def load_stand_in(soname: str) -> StandIn:
    """Put the stand-in in the place of the HIP runtime. Call it before a library that needs `soname` is loaded."""
    if soname not in _loaded:
        _loaded[soname] = StandIn(soname)
    return _loaded[soname]


def loaded_stand_in() -> StandIn | None:
    """The stand-in, if this process has loaded it."""
    return next(iter(_loaded.values()), None)

"""cuSPARSELt through ctypes: its opaque structures, its statuses, and the reasons that it logs for them."""

import ctypes
import os
import weakref
from ctypes import byref, c_int, c_size_t
from typing import Any

from kernelproof.backends.blaslt.api import LibraryError
from kernelproof.errors import SetupError, Unsupported

FILE = "libcusparseLt.so.0"

_PREFIX = "cusparseLt"
_OLDEST_VERSION = (0, 7)
_OPAQUE_BYTES, _OPAQUE_ALIGNMENT_BYTES = 1024, 16  # Version 0.7 has structures of this size, and later ones of half.
_STATUSES = {
    **{1: "NOT_INITIALIZED", 2: "ALLOC_FAILED", 3: "INVALID_VALUE", 4: "ARCH_MISMATCH", 6: "EXECUTION_FAILED"},
    **{7: "INTERNAL_ERROR", 8: "MATRIX_TYPE_NOT_SUPPORTED", 10: "NOT_SUPPORTED", 11: "INSUFFICIENT_RESOURCES"},
}
_REFUSALS = frozenset({3, 4, 8, 10})  # The statuses that mean "no kernel for this".
_LOG_VARIABLES = "CUSPARSELT_LOG_"


class Structure:
    """Zeroed memory for a handle, a descriptor or a plan, aligned as the header declares. ctypes passes its address.

    The library's structures point to those that they were made from, so it keeps its `sources` alive.
    """

    def __init__(self, sources: object = None) -> None:
        memory = ctypes.create_string_buffer(_OPAQUE_BYTES + _OPAQUE_ALIGNMENT_BYTES)
        start = -ctypes.addressof(memory) % _OPAQUE_ALIGNMENT_BYTES
        self._as_parameter_ = (ctypes.c_char * _OPAQUE_BYTES).from_buffer(memory, start)
        self._sources = sources


class Library:
    """The loaded library, with its log of errors. A process needs only one."""

    def __init__(self, file: ctypes.CDLL) -> None:
        self.file, self._log = file, os.memfd_create("cusparselt-log")
        weakref.finalize(self, os.close, self._log)
        # The library has no function to set its log. It reads these variables at its first call.
        variables = {f"{_LOG_VARIABLES}LEVEL": "1", f"{_LOG_VARIABLES}FILE": f"/proc/self/fd/{self._log}"}
        if any(name.startswith(_LOG_VARIABLES) for name in os.environ):  # The user wants the log elsewhere.
            variables = {}
        os.environ.update(variables)
        parts = [c_int(), c_int(), c_int()]
        for number, part in enumerate(parts):
            file.cusparseLtGetProperty(number, byref(part))
        for name in variables:
            del os.environ[name]
        self.version = ".".join(str(part.value) for part in parts)
        if tuple(part.value for part in parts) < _OLDEST_VERSION:
            raise SetupError(f"{FILE} has version {self.version}; install a build of torch that has 0.7 or later")

    def call(self, name: str, *arguments: object) -> None:
        """Call a function. If it fails, the error has the library's status and what it has logged."""
        if status := getattr(self.file, _PREFIX + name)(*arguments):
            logged = os.read(self._log, 1 << 16).decode(errors="replace")
            reason = " ".join(logged.rpartition(f"[{_PREFIX}")[2].partition("]")[2].split())
            text = f"{_PREFIX}{name} gives {_STATUSES.get(status, status)}" + (f": {reason}" if reason else "")
            raise Unsupported(f"no kernel: {text}") if status in _REFUSALS else LibraryError(text)


class Handle:
    """The library's context for one thread, on the GPU that is current when it is made."""

    def __init__(self, library: Library) -> None:
        self._library, self._handle = library, Structure()
        try:
            self.call("Init")
        except (LibraryError, Unsupported) as error:
            raise SetupError(f"{FILE} does not start ({error}); it needs sm_80 or later, and free memory") from None

    def call(self, name: str, *arguments: object) -> None:
        self._library.call(name, self._handle, *arguments)

    def create(self, init: str, destroy: str | None, *arguments: object) -> Structure:
        structure = Structure(arguments)
        self.call(init, structure, *arguments)
        # Version 0.7 has nothing to free in the selection of an algorithm, and no function for that.
        if destroy and (free := getattr(self._library.file, _PREFIX + destroy, None)):
            weakref.finalize(structure, free, structure._as_parameter_).atexit = False
        return structure

    def set(self, kind: str, target: Structure, attribute: int, value: Any) -> None:
        self.call(f"{kind}SetAttribute", target, attribute, byref(value), c_size_t(ctypes.sizeof(value)))

    def get(self, kind: str, target: Structure, attribute: int) -> int:
        value = c_int()
        self.call(f"{kind}GetAttribute", target, attribute, byref(value), c_size_t(ctypes.sizeof(value)))
        return value.value

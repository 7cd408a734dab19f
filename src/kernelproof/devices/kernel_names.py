"""The names of the kernels that a call launches on an NVIDIA GPU, from a callback of CUPTI, which comes with torch.

That costs microseconds for each launch, where a profiler's trace takes milliseconds to start and to read.
"""

import contextlib
import ctypes
from collections.abc import Iterator

import torch

from kernelproof.devices.gpu_driver import Library

_DRIVER_API, _ON_ENTRY = 1, 0
_LAUNCHES = {"cuLaunchKernel": 307, "cuLaunchCooperativeKernel": 477, "cuLaunchKernelEx": 652}  # Their callbacks' ids.


class _CallbackData(ctypes.Structure):
    """The start of CUpti_CallbackData."""

    _fields_ = (
        ("site", ctypes.c_int),
        ("function_name", ctypes.c_char_p),
        ("parameters", ctypes.c_void_p),
        ("return_value", ctypes.c_void_p),
        ("symbol_name", ctypes.c_char_p),
    )


_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint32, ctypes.POINTER(_CallbackData))


class KernelNames:
    """Listens to the launches of all threads. A process can have only one, and no profiler beside it.

    Raises:
        SetupError: CUPTI is missing, as on ROCm, or has another subscriber.
    """

    def __init__(self) -> None:
        major = str(torch.version.cuda).partition(".")[0]
        self._library, self._subscriber = Library(f"libcupti.so.{major}", "cupti"), ctypes.c_void_p()
        self._enable = self._library.function("EnableCallback")
        self._names: set[bytes] = set()
        self._callback = _Callback(self._on_launch)  # CUPTI has only its address.
        self._library.call("Subscribe", ctypes.byref(self._subscriber), self._callback, None)

    @contextlib.contextmanager
    def listening(self, names: set[bytes]) -> Iterator[None]:
        """Add to a set the mangled name of each kernel that is launched in this context."""
        self._names = names
        self._switch(on=True)
        try:
            yield
        finally:
            self._switch(on=False)

    def _switch(self, *, on: bool) -> None:
        for callback_id in _LAUNCHES.values():
            self._enable(int(on), self._subscriber, _DRIVER_API, callback_id)

    def _on_launch(self, user_data: int, domain: int, callback_id: int, data: "ctypes._Pointer[_CallbackData]") -> None:
        if data.contents.site == _ON_ENTRY:
            self._names.add(data.contents.symbol_name or b"")

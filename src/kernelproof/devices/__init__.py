"""Allocate, fill and search arrays where the kernel runs."""

import functools
import re

from kernelproof.devices.base import Device
from kernelproof.devices.numpy_device import NumpyDevice
from kernelproof.errors import InputError, SetupError, unknown

_ARRAYS = ("numpy", "torch")


def open_device(name: str = "cpu", arrays: str | None = None) -> Device:
    """The device `cpu`, `cuda` or `cuda:N`. Unless told, a CPU holds NumPy arrays and a GPU torch tensors."""
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", name):
        raise InputError(f"unknown device {name[:80]!r}; give cpu, or cuda or cuda:N for an NVIDIA or AMD GPU")
    if arrays not in (None, *_ARRAYS):
        raise unknown("kind of arrays", str(arrays), _ARRAYS)
    if name != "cpu" and arrays == "numpy":
        raise InputError(f"NumPy arrays cannot live on {name!r}; use the device 'cpu', or torch arrays")
    if name == "cpu" and arrays != "torch":
        return _host()
    try:
        from kernelproof.devices.torch_device import open_torch_device
    except ImportError as error:
        raise SetupError(f"tensors on {name!r} need torch ({error}); install it with: pip install torch") from error
    return open_torch_device(name)


def device_of(array: object) -> Device | None:
    """The device that holds a NumPy array or a torch tensor; None for anything else."""
    if any(kind.__module__ == "torch" for kind in type(array).__mro__):
        return open_device(str(getattr(array, "device", "cpu")), "torch")
    host = open_device()
    return host if host.describe(array) else None


@functools.cache
def _host() -> Device:
    return NumpyDevice()

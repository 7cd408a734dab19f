"""Choose where a check's samples are solved, and what fills and searches its operands."""

import functools
from dataclasses import dataclass

from kernelproof.devices import open_device
from kernelproof.devices.base import Device
from kernelproof.devices.eager import EagerExecutor
from kernelproof.devices.numpy_arrays import HOST
from kernelproof.devices.tasks import Executor
from kernelproof.errors import SetupError
from kernelproof.numerics.arrays import Arrays


@dataclass(frozen=True, eq=False)
class Engine:
    """The means by which checks run on one device."""

    device: Device
    xp: Arrays  # Draws and solves the samples.
    executor: Executor  # Fills and searches in every call.
    eager: EagerExecutor  # Looks into a call in which the executor has found something.
    slow_path: str = ""  # Why a GPU does without fused kernels.


@functools.cache
def engine_for(device: Device, *, on_host: bool = False) -> Engine:
    """The fastest engine that works. With `on_host`, the host solves, and compares copies of the operands."""
    if not device.is_gpu or on_host:
        eager = EagerExecutor(device, open_device() if on_host else None)
        return Engine(device, HOST, eager, eager)
    from kernelproof.devices.fused.gpu import fused_for

    eager = EagerExecutor(device)
    try:
        xp, executor = fused_for(device)
    except SetupError as error:
        return Engine(device, device.xp, eager, eager, f"it uses plain torch operations, since {error}")
    return Engine(device, xp, executor, eager)

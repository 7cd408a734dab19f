"""Set up the fused namespace and executor of a GPU."""

from kernelproof.devices.base import Device
from kernelproof.devices.fused.elementwise import FusedArrays
from kernelproof.devices.fused.executor import FusedExecutor
from kernelproof.devices.fused.runtime import GpuRuntime
from kernelproof.devices.torch_device import TorchDevice
from kernelproof.numerics.index_maps import draw_map


def fused_for(device: Device) -> tuple[FusedArrays, FusedExecutor]:
    """Raises SetupError if the run-time compiler is missing, or does not know the chip."""
    assert isinstance(device, TorchDevice)
    device.synchronize()  # This makes torch's context the current one, into which kernels are loaded.
    runtime = GpuRuntime(device.torch_device, device.target)
    xp = FusedArrays(device.torch_device, runtime)
    draw_map(xp, 0, 2, 1)
    return xp, FusedExecutor(device, runtime)

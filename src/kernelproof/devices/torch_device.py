"""torch tensors on the CPU, CUDA or ROCm. torch calls both kinds of GPU `cuda`."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray

from kernelproof.devices import gpu_graphs
from kernelproof.devices.base import ALIGNMENT_BYTES, Device, T
from kernelproof.devices.fenced import Edge, fenced_host_bytes
from kernelproof.devices.gpu_driver import driver
from kernelproof.devices.gpu_fences import GpuFences
from kernelproof.devices.kernel_names import KernelNames
from kernelproof.devices.torch_arrays import INTEGERS, TorchArrays
from kernelproof.errors import SetupError, Unsupported
from kernelproof.numerics.arrays import Array
from kernelproof.numerics.formats import PACKED_F4, Format
from kernelproof.targets.host import free_memory_bytes

_WORKER_BYTES = 8 << 30  # For a process's context, its libraries and its share of the cases.
_COMPUTE_MODE = 20  # CU_DEVICE_ATTRIBUTE_COMPUTE_MODE.


@functools.cache
def torch_dtype(fmt: Format) -> torch.dtype:
    """The type in which a kernel gets a format. torch has none for FP6 or unpacked FP4, so those come as bytes."""
    dtype: torch.dtype = getattr(torch, "float4_e2m1fn_x2" if fmt is PACKED_F4 else fmt.array_name, torch.uint8)
    return dtype


def open_torch_device(name: str) -> "TorchDevice":
    """A plain `cuda` is the GPU that is current now."""
    if name == "cpu":
        return _open(name, None)
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    index = name.partition(":")[2]
    if int(index or 0) >= count:
        raise SetupError(
            f"device {name!r} is not available: torch {torch.__version__} sees {count} GPUs; "
            "use the device 'cpu', or a CUDA or ROCm build of torch on a machine with a GPU"
        )
    return _open(name, int(index) if index else torch.cuda.current_device())


@functools.cache
def _open(name: str, index: int | None) -> "TorchDevice":
    return TorchDevice(name, index)


class TorchDevice(Device):
    """torch's tensors on the CPU or on one GPU."""

    arrays = "torch"
    memory_errors = (MemoryError, torch.OutOfMemoryError)

    def __init__(self, name: str, index: int | None) -> None:
        self.name = name
        self.target = "cpu"
        self.block_bytes = 1 << 20
        self.torch_device = torch.device("cpu") if index is None else torch.device("cuda", index)
        self.xp = TorchArrays(self.torch_device)
        if self.is_gpu:
            chip = torch.cuda.get_device_properties(self.torch_device)
            self.target = chip.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{chip.major}{chip.minor}"
            self.features = chip.gcnArchName.removeprefix(self.target) if torch.version.hip else ""
            self.block_bytes = 64 << 20  # Long enough to hide a launch.
            self.usual_bytes = chip.total_memory // 8

    def most_workers(self) -> int:
        if not self.is_gpu or self._is_exclusive():
            return 1
        try:
            return max(self.free_bytes(0) // _WORKER_BYTES, 1)
        except RuntimeError as error:  # This is the first call that needs a context on the GPU.
            reason = str(error).partition("\n")[0]
            raise SetupError(
                f"device {self.name!r} takes no further process ({reason}); "
                "wait for the programs that are using it, or name another device"
            ) from error

    def _is_exclusive(self) -> bool:
        """Whether the GPU is set to take only one process, as on many clusters. Only NVIDIA's have that mode."""
        if torch.version.hip:
            return False
        mode = ctypes.c_int(-1)
        driver().function("DeviceGetAttribute")(ctypes.byref(mode), _COMPUTE_MODE, self.torch_device.index)
        return mode.value != 0

    def total_bytes(self) -> int:
        if not self.is_gpu:
            return super().total_bytes()
        return int(torch.cuda.get_device_properties(self.torch_device).total_memory)

    def kernel_listener(self) -> Callable[[set[bytes]], contextlib.AbstractContextManager[None]] | None:
        with contextlib.suppress(SetupError):
            return KernelNames().listening if self.is_gpu else None
        return None

    def made_current(self) -> contextlib.AbstractContextManager[object]:
        return torch.cuda.device(self.torch_device.index) if self.is_gpu else super().made_current()

    def free_bytes(self, wanted: int) -> int:
        if not self.is_gpu:
            return free_memory_bytes()
        free = torch.cuda.mem_get_info(self.torch_device)[0]
        if free < wanted:
            free += torch.cuda.memory_reserved(self.torch_device) - torch.cuda.memory_allocated(self.torch_device)
        return free

    def allocate(self, count: int, fmt: Format) -> Array:
        if self.is_gpu:  # Its allocator aligns every block so.
            return torch.empty(count, dtype=INTEGERS[fmt.itemsize], device=self.torch_device)
        raw = torch.empty(count + ALIGNMENT_BYTES, dtype=INTEGERS[fmt.itemsize], device=self.torch_device)
        skip = -raw.data_ptr() % ALIGNMENT_BYTES // fmt.itemsize
        return raw[skip : skip + count]

    def allocate_fenced(self, count: int, fmt: Format, edge: Edge) -> Array:
        size = count * fmt.itemsize
        raw = self._fences.allocate(size, edge) if self.is_gpu else torch.from_numpy(fenced_host_bytes(size, edge))
        return raw.view(INTEGERS[fmt.itemsize])

    @functools.cached_property
    def _fences(self) -> GpuFences:
        return GpuFences(self.torch_device)

    def capture(self, work: Callable[[], T]) -> tuple[Callable[[], None], T]:
        return gpu_graphs.capture(self.torch_device, work) if self.is_gpu else super().capture(work)

    def mark_changed(self, arrays: Sequence[Array]) -> None:
        torch.autograd.graph.increment_version(arrays)

    def layout(self, array: Array) -> Hashable:
        return array.data_ptr(), array.shape, array.stride(), array.dtype, array.grad_fn

    def strided(self, flat: Array, shape: Sequence[int], strides: Sequence[int], start: int) -> Array:
        if min(strides, default=0) < 0:
            raise Unsupported("torch tensors have no reversed views")
        return flat.as_strided(shape, strides, flat.storage_offset() + start)

    def typed(self, bits: Array, fmt: Format) -> Array:
        return bits.view(torch_dtype(fmt))

    def describe(self, value: object) -> tuple[str, str] | None:
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            return None
        place = self.name if value.device == self.torch_device else str(value.device)
        return str(value.dtype).removeprefix("torch."), place

    def untyped(self, array: Array, fmt: Format) -> Array:
        array = array if array.data_ptr() else array.clone()  # Autograd's zeros have no memory until then.
        if array.requires_grad or array.is_neg():
            array = array.detach().resolve_neg()
        return array.view(INTEGERS[fmt.itemsize])

    def gradients(self, forward: Callable[[], object], inputs: Sequence[Array], grad: Array) -> tuple[Array, ...]:
        for tensor in inputs:
            tensor.requires_grad_()
        with torch.enable_grad():
            result: Any = forward()
            return torch.autograd.grad(result, inputs, grad)

    def element_strides(self, array: Array) -> tuple[int, ...]:
        return tuple(array.stride())

    def upload(self, array: Array) -> Array:
        if isinstance(array, torch.Tensor):
            return array
        return torch.from_numpy(array).to(self.torch_device, non_blocking=True)

    def indices(self, codes: Array) -> Array:
        return self.upload(codes).contiguous()

    def download(self, array: Array) -> NDArray[Any]:
        host: NDArray[Any] = array.cpu().numpy()
        return host

    def take(self, table: Array, index: Array, axis: int, out: Array | None = None) -> Array:
        if out is not None and not out.is_contiguous():
            return out.copy_(self.take(table, index, axis))
        if index.ndim > 1:
            flat = self.take(table, index.reshape(-1), axis, None if out is None else out.view(-1))
            return flat.view(index.shape)
        return torch.index_select(table, axis, index, out=out)

    def scratch(self, slot: int, like: Array) -> Array:
        return like.new_empty(like.shape)

    def dirty_allocator(self, count: int, fmt: Format, bits: int) -> None:
        torch.full((count,), bits, dtype=INTEGERS[fmt.itemsize], device=self.torch_device)

    def seconds(self, work: Callable[[], object]) -> float:
        if not self.is_gpu:
            return super().seconds(work)
        started, ended = (torch.Event(self.torch_device, enable_timing=True) for _ in range(2))
        started.record()
        work()
        ended.record()
        self.synchronize()
        return started.elapsed_time(ended) / 1e3

    def release_memory(self, *, keep_bytes: int) -> None:
        # `memory_reserved` flattens and sorts all the statistics, which shows in a suite of small cases.
        counts = torch.cuda.memory_stats_as_nested_dict(self.torch_device) if self.is_gpu else {}
        if counts and counts["reserved_bytes"]["all"]["current"] > keep_bytes:
            with contextlib.suppress(RuntimeError):  # After a fault on the GPU, this process is about to be replaced.
                torch.cuda.empty_cache()

    def synchronize(self) -> None:
        if self.is_gpu:
            torch.cuda.synchronize(self.torch_device.index)

    def raise_launch_error(self) -> None:
        if self.is_gpu:
            torch.ones(1, device=self.torch_device)  # torch asks for that error only after a launch of its own.

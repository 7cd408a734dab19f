"""torch tensors on the CPU, CUDA or ROCm. torch calls both kinds of GPU `cuda`."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray

from kernelproof.devices.base import ALIGNMENT_BYTES, Array, Device
from kernelproof.errors import SetupError, Unsupported
from kernelproof.numerics.expansion import Codes
from kernelproof.numerics.formats import PACKED_F4, Format
from kernelproof.targets.host import free_memory_bytes


def torch_dtype(fmt: Format) -> torch.dtype:
    """torch has no type for FP6, nor for FP4 unless it is packed. Those come as bytes."""
    dtype: torch.dtype = getattr(torch, "float4_e2m1fn_x2" if fmt is PACKED_F4 else fmt.array_name, torch.uint8)
    return dtype


def _bits_dtype(fmt: Format) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, fmt.bits_dtype.name)
    return dtype


class TorchDevice(Device):
    arrays = "torch"
    memory_errors = (MemoryError, torch.OutOfMemoryError)

    def __init__(self, name: str) -> None:
        self.name = name
        self.target = "cpu"
        self.block_bytes = 1 << 20
        self._device = torch.device(name)
        if self.is_gpu:
            count = torch.cuda.device_count() if torch.cuda.is_available() else 0
            if (self._device.index or 0) >= count:
                raise SetupError(
                    f"device {name!r} is not available: torch {torch.__version__} sees {count} GPUs; "
                    "use the device 'cpu', or a CUDA or ROCm build of torch on a machine with a GPU"
                )
            chip = torch.cuda.get_device_properties(self._device)
            self.target = chip.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{chip.major}{chip.minor}"
            self.features = chip.gcnArchName.removeprefix(self.target) if torch.version.hip else ""
            self.block_bytes = 64 << 20  # Long enough to hide a launch.
            self.usual_bytes = chip.total_memory // 8

    def free_bytes(self, wanted: int) -> int:
        if not self.is_gpu:
            return free_memory_bytes()
        free = torch.cuda.mem_get_info(self._device)[0]
        if free < wanted:
            free += torch.cuda.memory_reserved(self._device) - torch.cuda.memory_allocated(self._device)
        return free

    def allocate(self, count: int, fmt: Format) -> Array:
        raw = torch.empty(count + ALIGNMENT_BYTES, dtype=_bits_dtype(fmt), device=self._device)
        skip = -raw.data_ptr() % ALIGNMENT_BYTES // fmt.itemsize
        return raw[skip : skip + count]

    def strided(self, flat: Array, shape: Sequence[int], strides: Sequence[int], start: int) -> Array:
        if min(strides, default=0) < 0:
            raise Unsupported("torch tensors have no reversed views")
        return flat.as_strided(shape, strides, flat.storage_offset() + start)

    def typed(self, bits: Array, fmt: Format) -> Array:
        return bits.view(torch_dtype(fmt))

    def describe(self, value: object) -> tuple[str, str] | None:
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            return None
        here = value.device.type == self._device.type and self._device.index in (None, value.device.index)
        return str(value.dtype).removeprefix("torch."), self.name if here else str(value.device)

    def untyped(self, array: Array, fmt: Format) -> Array:
        array = array if array.data_ptr() else array.clone()  # Autograd's zeros have no memory until then.
        return array.detach().resolve_neg().view(_bits_dtype(fmt))

    def permuted(self, array: Array, order: Sequence[int]) -> Array:
        return array.permute(order)

    def gradients(self, forward: Callable[[], object], inputs: Sequence[Array], grad: Array) -> tuple[Array, ...]:
        for tensor in inputs:
            tensor.requires_grad_()
        with torch.enable_grad():
            result: Any = forward()
            return torch.autograd.grad(result, inputs, grad)

    def element_strides(self, array: Array) -> tuple[int, ...]:
        return tuple(array.stride())

    def upload(self, array: NDArray[Any]) -> Array:
        return torch.from_numpy(array).to(self._device, non_blocking=True)

    def _upload_by_rows(self, matrix: NDArray[Any]) -> Array:
        """A GPU transposes far faster."""
        return self.upload(matrix.T).T.contiguous() if matrix.T.flags.c_contiguous else super()._upload_by_rows(matrix)

    def indices(self, codes: Codes) -> Array:
        return self.upload(codes.copy(order="C"))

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

    def sign_fill(self, bits: Array, out: Array) -> None:
        torch.bitwise_right_shift(bits, 8 * bits.element_size() - 1, out=out)

    def scratch(self, slot: int, like: Array) -> Array:
        return like.new_empty(like.shape)

    def any(self, flags: Sequence[Array]) -> bool:
        return bool(flags) and bool(torch.stack(list(flags)).cpu().any())

    def dirty_allocator(self, count: int, fmt: Format, bits: int) -> None:
        torch.full((count,), bits, dtype=_bits_dtype(fmt), device=self._device)

    def seconds(self, work: Callable[[], object]) -> float:
        if not self.is_gpu:
            return super().seconds(work)
        started, ended = (torch.Event(self._device, enable_timing=True) for _ in range(2))
        started.record()
        work()
        ended.record()
        self.synchronize()
        return started.elapsed_time(ended) / 1e3

    def release_memory(self, *, keep_bytes: int) -> None:
        # `memory_reserved` flattens and sorts all the statistics, which shows in a suite of small cases.
        counts = torch.cuda.memory_stats_as_nested_dict(self._device) if self.is_gpu else {}
        if counts and counts["reserved_bytes"]["all"]["current"] > keep_bytes:
            with contextlib.suppress(RuntimeError):  # After a fault on the GPU, this process is about to be replaced.
                torch.cuda.empty_cache()

    def synchronize(self) -> None:
        if self.is_gpu:
            torch.cuda.synchronize(self._device.index)

"""The array namespace in torch, with one eager operation for each step."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from kernelproof.numerics.arrays import MIX_STEPS, Array, Arrays, Axis, Lookup
from kernelproof.numerics.rounding import PortableMath

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # By their size in bytes.
_LOW_32_BITS = 0xFFFFFFFF


class TorchArrays(PortableMath, Arrays):
    """Tensors on one device. Every product is in fp64, so the user's TF32 switches have no effect on them."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.is_gpu = device.type != "cpu"
        self.block_elements = 1 << (20 if self.is_gpu else 16)
        self.working_bytes = (32 if self.is_gpu else 2) << 20

    def solving(self) -> contextlib.AbstractContextManager[object]:
        return _any_algorithm() if torch.are_deterministic_algorithms_enabled() else contextlib.nullcontext()

    def where(self, condition: Array, if_true: Array, if_false: Array) -> Array:
        if not isinstance(if_true, Tensor) and not isinstance(if_false, Tensor):
            if_true = self.scalar(if_true)
        return torch.where(condition, if_true, if_false)

    def minimum(self, x: Array, y: Array) -> Array:
        return torch.minimum(x, y) if isinstance(y, Tensor) else x.clamp_max(y)

    def maximum(self, x: Array, y: Array) -> Array:
        return torch.maximum(x, y) if isinstance(y, Tensor) else x.clamp_min(y)

    def sqrt(self, x: Array) -> Array:
        return x.sqrt()

    def exp(self, x: Array) -> Array:
        return x.exp()

    def log(self, x: Array) -> Array:
        return x.log()

    def erfc(self, x: Array) -> Array:
        return x.erfc()

    def rint(self, x: Array) -> Array:
        return x.round()

    def to_float(self, x: Array) -> Array:
        return x.to(torch.float64)

    def to_int(self, x: Array) -> Array:
        return x.to(torch.int64)

    def narrow(self, x: Array, itemsize: int) -> Array:
        return x.to(INTEGERS[itemsize])

    def float_bits(self, x: Array) -> Array:
        return x.view(torch.int64)

    def from_bits(self, bits: Array) -> Array:
        return bits.view(torch.float64)

    def mix(self, x: Array) -> Array:
        x = x.to(torch.int64) & _LOW_32_BITS
        for shift, factor in MIX_STEPS:
            x = ((x ^ (x >> shift)) * factor) & _LOW_32_BITS
        return x

    def look_up(self, source: Lookup, index: Array) -> Array:
        return source.table.take(index.to(torch.int64))

    def asarray(self, array: NDArray[Any]) -> Array:
        return torch.from_numpy(array.copy()).to(self.device, non_blocking=True)

    def to_numpy(self, array: Array) -> NDArray[Any]:
        host: NDArray[Any] = array.cpu().numpy()
        return host

    def arange(self, start: int, stop: int) -> Array:
        return torch.arange(start, stop, device=self.device)

    def zeros(self, shape: Sequence[int]) -> Array:
        return torch.zeros(shape, dtype=torch.float64, device=self.device)

    def empty(self, shape: Sequence[int], like: Array) -> Array:
        return like.new_empty(shape)

    def scalar(self, value: float) -> Array:
        return torch.full((), value, dtype=torch.float64 if isinstance(value, float) else None, device=self.device)

    def contiguous(self, array: Array) -> Array:
        return array.contiguous()

    def broadcast_to(self, array: Array, shape: Sequence[int]) -> Array:
        return array.expand(shape)

    def permute(self, array: Array, order: Sequence[int]) -> Array:
        return array.permute(order)

    def concat(self, arrays: Sequence[Array], axis: int) -> Array:
        return torch.cat(list(arrays), axis)

    def take(self, array: Array, index: Array, axis: int) -> Array:
        return array.index_select(axis, index)

    def sum(self, array: Array, axis: Axis) -> Array:
        return array.sum(axis, keepdim=True)

    def max(self, array: Array, axis: Axis) -> Array:
        return array.amax(axis, keepdim=True)

    def flip(self, array: Array, axis: int) -> Array:
        return array.flip(axis)

    def tril(self, array: Array) -> Array:
        return array.tril()

    def bincount(self, index: Array, weights: Array | None, length: int) -> Array:
        # torch's own bincount waits for the device, to learn the largest index.
        weights = self.scalar(1.0).expand(len(index)) if weights is None else weights
        return self.zeros((length,)).index_add_(0, index, weights)

    def first_places(self, index: Array, length: int) -> Array:
        places = torch.full((length,), -1, device=self.device)
        return places.scatter_reduce_(0, self.to_int(index), self.arange(0, len(index)), "amin", include_self=False)

    def matmul(self, x: Array, y: Array) -> Array:
        # `@` takes twice as long on the host to find out the same.
        return torch.bmm(x, y) if x.ndim == y.ndim == 3 and x.shape[0] == y.shape[0] else x @ y


@contextlib.contextmanager
def _any_algorithm() -> Iterator[None]:
    """torch refuses cuBLAS and running sums where the user has asked for deterministic algorithms."""
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(False)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(True, warn_only=warn_only)

"""The array namespace on the host."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelproof.devices.threads import in_threads
from kernelproof.numerics.arrays import MIX_STEPS, Array, Arrays, Axis, Lookup
from kernelproof.numerics.formats import Format
from kernelproof.targets.blas import reference_threads

_FEWEST_SHARED_TERMS = 1 << 27  # Waking threads for a smaller product costs more than it saves, most on a busy host.
_FEWEST_SKIPPED = 2048
_erfc = np.frompyfunc(math.erfc, 1, 1)


class NumpyArrays(Arrays):
    """NumPy rounds with the casts of ml_dtypes, so the host is an independent witness of a GPU's rounding."""

    block_elements = 1 << 17  # Fewer spend their time in Python, and more outgrow the CPU's cache.
    working_bytes = 4 << 20

    def apply(self, function: Callable[..., Any], arguments: tuple[Any, ...], options: Mapping[str, Any]) -> Any:
        with self.solving():
            return super().apply(function, arguments, options)

    def for_each(self, work: Callable[[slice], None], parts: Sequence[slice]) -> None:
        in_threads(np.errstate(all="ignore")(work), parts)

    def solving(self) -> contextlib.AbstractContextManager[object]:
        return np.errstate(all="ignore")

    def where(self, condition: Array, if_true: Array, if_false: Array) -> Array:
        # Most conditions pick out rare values, and seeing that there are none costs far less than choosing.
        if _can_stand_for(if_false, condition, if_true) and not condition.any():
            return if_false
        if _can_stand_for(if_true, condition, if_false) and condition.all():
            return if_true
        return np.where(condition, if_true, if_false)

    def minimum(self, x: Array, y: Array) -> Array:
        return np.minimum(x, y)

    def maximum(self, x: Array, y: Array) -> Array:
        return np.maximum(x, y)

    def isfinite(self, x: Array) -> Array:
        return np.isfinite(x)

    def sqrt(self, x: Array) -> Array:
        return np.sqrt(x)

    def exp(self, x: Array) -> Array:
        return np.exp(x)

    def log(self, x: Array) -> Array:
        return np.log(x)

    def erfc(self, x: Array) -> Array:
        return np.asarray(_erfc(x), x.dtype)

    def rint(self, x: Array) -> Array:
        return np.rint(x)

    def ldexp(self, x: Array, exponent: Array) -> Array:
        if np.ndim(exponent) == 0 and abs(exponent) < 1000:
            return x * 2.0 ** int(exponent)
        return np.ldexp(x, np.asarray(exponent, np.int32))  # Several times faster than with 64 bits.

    def to_float(self, x: Array) -> Array:
        return np.asarray(x, np.float64)

    def to_int(self, x: Array) -> Array:
        return np.asarray(x).astype(np.int64, copy=False)

    def narrow(self, x: Array, itemsize: int) -> Array:
        return np.asarray(x).astype(f"i{itemsize}", copy=False)

    def float_bits(self, x: Array) -> Array:
        return np.asarray(x).view(np.int64)

    def from_bits(self, bits: Array) -> Array:
        return np.asarray(bits).view(np.float64)

    def mix(self, x: Array) -> Array:
        x = np.asarray(x).astype(np.uint32)
        for shift, factor in MIX_STEPS:
            x ^= x >> shift
            if factor != 1:
                x *= factor
        return x.astype(np.int64)

    def look_up(self, source: Lookup, index: Array) -> Array:
        return source.table.take(index)

    def encode(self, x: Array, fmt: Format) -> Array:
        is_nan = np.isnan(x)
        if is_nan.any():
            x = np.where(is_nan, 0.0 if fmt.is_integer else np.nan, x)
        return fmt.encode(x)

    def decode(self, bits: Array, fmt: Format) -> Array:
        return fmt.decode(np.asarray(bits))

    def asarray(self, array: NDArray[Any]) -> Array:
        return array

    def to_numpy(self, array: Array) -> NDArray[Any]:
        return np.asarray(array)

    def arange(self, start: int, stop: int) -> Array:
        return np.arange(start, stop, dtype=np.int64)

    def zeros(self, shape: Sequence[int]) -> Array:
        return np.zeros(shape)

    def empty(self, shape: Sequence[int], like: Array) -> Array:
        return np.empty(shape, like.dtype)

    def scalar(self, value: float) -> Array:
        return np.asarray(value)[()]

    def contiguous(self, array: Array) -> Array:
        return np.asarray(array, order="C")

    def broadcast_to(self, array: Array, shape: Sequence[int]) -> Array:
        return np.broadcast_to(array, shape)

    def permute(self, array: Array, order: Sequence[int]) -> Array:
        return array.transpose(order)

    def concat(self, arrays: Sequence[Array], axis: int) -> Array:
        return np.concatenate(arrays, axis)

    def take(self, array: Array, index: Array, axis: int) -> Array:
        return array.take(index, axis)

    def sum(self, array: Array, axis: Axis) -> Array:
        return array.sum(axis, keepdims=True)

    def max(self, array: Array, axis: Axis) -> Array:
        return array.max(axis, keepdims=True)

    def flip(self, array: Array, axis: int) -> Array:
        return np.flip(array, axis)

    def tril(self, array: Array) -> Array:
        return np.tril(array)

    def bincount(self, index: Array, weights: Array | None, length: int) -> Array:
        return np.bincount(index, weights, length).astype(np.float64, copy=False)

    def first_places(self, index: Array, length: int) -> Array:
        places = np.full(length, -1)
        occurring, firsts = np.unique(index, return_index=True)
        places[occurring] = firsts
        return places

    def matmul(self, x: Array, y: Array) -> Array:
        with reference_threads(most=1 if x.size * y.shape[-1] < _FEWEST_SHARED_TERMS else None):
            return x @ y


def _can_stand_for(chosen: Array, condition: Array, other: Array) -> bool:
    """Whether a large array has the shape and type that choosing between it and another would give."""
    if type(chosen) is not np.ndarray or chosen.size < _FEWEST_SKIPPED or isinstance(condition, bool):
        return False
    shape, dtype = np.broadcast(chosen, condition, other).shape, np.result_type(chosen, other)
    return bool(shape == chosen.shape and dtype == chosen.dtype)


HOST = NumpyArrays()

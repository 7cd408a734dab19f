"""Between the arrays of a namespace, which are NumPy's on the host, and the tensors that a reference needs."""

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from kernelproof.devices.numpy_arrays import HOST
from kernelproof.errors import InputError
from kernelproof.numerics.arrays import Array, Arrays
from kernelproof.numerics.formats import Format
from kernelproof.ops.defined.spec.inputs import TYPES, WHOLE_NUMBERS


def as_tensor(array: Array) -> Tensor:
    """A tensor on the same memory."""
    return array if isinstance(array, Tensor) else torch.from_numpy(array)


def imported(value: object) -> object:
    """A tensor for an array of NumPy, JAX or CuPy, on the same memory if it can be. Anything else stays as it is."""
    if isinstance(value, np.ndarray):
        if value.dtype.name not in TYPES:
            raise InputError(f"an array is of {value.dtype.name}; give one of {', '.join(TYPES)}")
        # torch takes no negative strides or other byte order, warns of memory that is read-only, and lacks ml_dtypes.
        is_plain = value.flags.writeable and value.dtype.isnative and min(value.strides, default=0) >= 0
        array = value if is_plain else np.array(value, value.dtype.newbyteorder("="))
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, value.dtype.name))
    return from_dlpack(value) if hasattr(value, "__dlpack__") and not isinstance(value, Tensor) else value


def as_array(xp: Arrays, tensor: Tensor) -> Array:
    """An array on the same memory."""
    if tensor.is_neg() or not tensor.data_ptr():  # Autograd's zeros have no memory yet.
        tensor = tensor.clone()
    return tensor.numpy() if xp is HOST else tensor


def device_of(xp: Arrays) -> torch.device:
    return getattr(xp, "device", torch.device("cpu"))


def typed_tensor(values: Array, fmt: Format) -> Tensor:
    """A new, contiguous tensor of fp64 values that the format holds exactly."""
    tensor = as_tensor(values if isinstance(values, Tensor) else np.array(values))
    return tensor.to(getattr(torch, fmt.array_name), memory_format=torch.contiguous_format, copy=True)


def as_floats(xp: Arrays, tensor: Tensor) -> Array:
    if tensor.dtype is torch.int64 and ((tensor > WHOLE_NUMBERS) | (tensor < -WHOLE_NUMBERS)).any():
        raise InputError("it gives integers beyond 2^53; return their two halves")
    is_ready = tensor.dtype is torch.float64 and not tensor.requires_grad
    return as_array(xp, tensor if is_ready else tensor.detach().double())

"""Put guard bands around the tensors that a kernel allocates itself, such as the gradients of a backward pass."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from kernelproof.ops.defined.tape.operators import FACTORIES
from kernelproof.ops.defined.tape.steps import name_of

_BAND_BYTES = 64 << 10  # A multiple of every alignment.
_MOST_BYTES = 1 << 30  # A tensor is there twice for a moment, for which a case past 2^31 elements has no room.
_BAND_BYTE = 0xB7  # As any floating type it is finite and small, so that adding to it shows.


class GuardedAllocations(TorchDispatchMode):
    """While it is entered, `empty`, `zeros` and their like give tensors between guard bands."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._made: list[tuple[Tensor, tuple[int, ...], int]] = []  # The bands, the shape and the itemsize.

    def __enter__(self) -> Any:
        self._made = []
        return super().__enter__()  # type: ignore[no-untyped-call]

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise torch.compile would leave a kernel uncompiled.

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = operator(*arguments, **(keywords or {}))
        if name_of(operator) not in FACTORIES or operator._schema.is_mutable or type(result) is not Tensor:
            return result
        if result.numel() < 2 or result.layout != torch.strided or result.is_meta or result.is_quantized:
            return result
        if (size := result.untyped_storage().nbytes()) > _MOST_BYTES:
            return result
        memory = torch.empty(size + 2 * _BAND_BYTES, dtype=torch.uint8, device=result.device)
        bands = memory.as_strided((2, _BAND_BYTES), (_BAND_BYTES + size, 1)).fill_(_BAND_BYTE)
        inner = memory.untyped_storage()[_BAND_BYTES : _BAND_BYTES + size]
        inner.copy_(result.untyped_storage())  # Even an empty tensor has the bits that the check left in the allocator.
        self._made.append((bands, tuple(result.shape), result.itemsize))
        return result.new_empty(0).set_(inner, 0, result.shape, result.stride())

    def damage(self) -> str | None:
        """What was written out of bounds, if anything was. It waits for the device."""
        made, self._made = self._made, []
        for bands, shape, itemsize in made:
            if (changed := bands != _BAND_BYTE).any():
                before, after = (-(-int(count) // itemsize) for count in changed.sum(1))
                place = "past the end" if after else "before the start"
                count = after or before
                return f"about {count:,} element{'s' * (count > 1)} {place} of a tensor of the shape {shape}"
        return None

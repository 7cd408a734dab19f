"""The fp64 twins of a reference's tensors. They are known by their memory, so views and writes need no care."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Slot(NamedTuple):
    """Where a recorded tensor lay, and the type that it had."""

    storage: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    is_conjugate: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "Slot":
        place = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        return cls(tensor.untyped_storage()._cdata, *place, tensor.dtype, tensor.is_conj())

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex

    @property
    def span(self) -> int:
        """The number of elements from its first in memory to its last."""
        if 0 in self.shape:
            return 0
        return 1 + sum((length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True))


class Memory:
    """The fp64 twin of each recorded storage, held as a tensor that starts at its beginning.

    With `runs`, so many replays lie side by side, and the first axis of each tensor steps from one to the next.
    """

    def __init__(self, device: torch.device, runs: int | None = None) -> None:
        self.storages: dict[int, Tensor] = {}
        self._stored_as: dict[int, Slot] = {}  # The slot that a storage's tensor already has the layout of.
        self._device, self._lead = device, () if runs is None else (runs,)

    @classmethod
    def starting_from(
        cls, device: torch.device, given: Mapping[int, Tensor], written: Collection[int], runs: int | None
    ) -> "Memory":
        """Runs share what is given, but for the storages that a step writes to."""
        memory = cls(device, runs)
        for storage, values in given.items():
            values = values if runs is None else values.expand(runs, *values.shape)
            memory.storages[storage] = (
                values.clone(memory_format=torch.contiguous_format) if storage in written else values
            )
        return memory

    def __contains__(self, slot: Slot) -> bool:
        return slot.storage in self.storages

    def shape_of(self, slot: Slot) -> tuple[int, ...]:
        return self._lead + slot.shape

    def load(self, slot: Slot) -> Tensor:
        whole = self.storages[slot.storage]
        if self._stored_as.get(slot.storage) == slot:
            return whole
        if self._lead:
            return whole.as_strided(self._lead + slot.shape, (whole.stride(0), *slot.strides), slot.offset)
        if not slot.dtype.is_complex:
            return whole.as_strided(slot.shape, slot.strides, slot.offset)
        strides = (*(2 * stride for stride in slot.strides), 1)
        pairs = torch.view_as_complex(whole.as_strided((*slot.shape, 2), strides, 2 * slot.offset))
        return pairs.conj() if slot.is_conjugate else pairs

    def fetch(self, argument: Any) -> Any:
        """An operator's argument, with tensors in place of its slots."""
        if isinstance(argument, Slot):
            return self.load(argument)
        return [self.fetch(each) for each in argument] if isinstance(argument, list | tuple) else argument

    def store(self, slot: Slot, value: Tensor) -> None:
        if slot not in self:
            if self._lies_as(slot, value):
                self.storages[slot.storage] = as_real(value)
                if not slot.dtype.is_complex and value.stride()[len(self._lead) :] == slot.strides:
                    self._stored_as[slot.storage] = slot
                return
            room = torch.empty((*self._lead, slot.offset + slot.span), dtype=widened(slot.dtype), device=self._device)
            self.storages[slot.storage] = as_real(room)
        self.load(slot).copy_(value)

    def _lies_as(self, slot: Slot, value: Tensor) -> bool:
        """Whether a new result can itself serve as the slot's twin."""
        strides = value.stride()
        if value.storage_offset() or slot.offset or value.dtype is not widened(slot.dtype) or 0 in strides[:1]:
            return False
        own = strides[len(self._lead) :]
        return own == slot.strides or all(
            n == 1 or x == y for n, x, y in zip(slot.shape, own, slot.strides, strict=True)
        )


def widened(value: Any) -> Any:
    """fp64 for a floating type, and anything else as it is."""
    if not isinstance(value, torch.dtype):
        return value
    if value.is_complex:
        return torch.complex128
    return torch.float64 if value.is_floating_point else value


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor

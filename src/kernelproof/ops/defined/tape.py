"""The steps that a reference takes, with the type of each, to be taken again in fp64.

A reference may cast as it likes, so running it on fp64 inputs would neither give fp64 nor show where it rounds.
Tensors are known by their memory, which makes views and writes in place need no care.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from kernelproof.errors import InputError

Memory = dict[int, Tensor]  # For each storage, some tensor on its fp64 twin.


@dataclass(frozen=True, slots=True)
class Slot:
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

    def within(self, memory: Memory) -> Tensor:
        if not self.dtype.is_complex:
            return memory[self.storage].as_strided(self.shape, self.strides, self.offset)
        strides = (*(2 * stride for stride in self.strides), 1)
        pairs = torch.view_as_complex(memory[self.storage].as_strided((*self.shape, 2), strides, 2 * self.offset))
        return pairs.conj() if self.is_conjugate else pairs

    def store(self, memory: Memory, value: Tensor) -> None:
        if self.storage not in memory:
            if (value.stride(), value.storage_offset(), value.dtype) == (self.strides, self.offset, _wide(self.dtype)):
                memory[self.storage] = _real(value)
                return
            span = 1 + sum((length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True))
            memory[self.storage] = _real(torch.empty(self.offset + max(span, 0), dtype=_wide(self.dtype)))
        self.within(memory).copy_(value)


@dataclass(frozen=True, eq=False, slots=True)
class Step:
    operator: Any
    arguments: tuple[Any, ...]  # With slots for tensors, as are the next two.
    keywords: dict[str, Any]
    results: list[Slot | None]

    @property
    def operands(self) -> list[Slot]:
        return [each for each in tree_leaves((self.arguments, self.keywords)) if isinstance(each, Slot)]


Take = Callable[[Step, list[Any], dict[str, Any]], list[Any]]  # Gives a step's results from its arguments.


class SizeChanged(InputError):
    """A step such as `nonzero` gave another number of values in fp64 than it did when it was recorded."""


def name_of(operator: Any) -> str:
    """One for all overloads, in place or not."""
    return str(operator.overloadpacket.__name__).strip("_")


def take_exactly(step: Step, arguments: list[Any], keywords: dict[str, Any]) -> list[Any]:
    result = step.operator(*arguments, **keywords)
    return list(result) if isinstance(result, tuple | list) else [result]


class Tape(TorchDispatchMode):
    """Records while it is entered. An operator for which `is_elementary` is false is taken apart, if torch can.

    With `steered_by`, each step is taken in fp64 at once, and the reference goes on with the masks and indexes that
    this gives. `steered` then has the fp64 results, and the tape cannot be replayed.
    """

    def __init__(self, is_elementary: Callable[[str], bool], steered_by: Take | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[Step] = []
        self._is_elementary = is_elementary
        self._steered_by = steered_by
        self._opened: set[Any] = set()
        self._seen: dict[int, Tensor] = {}  # They are kept alive, so that no address comes twice.
        self._given: Memory = {}  # What no step made.

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if (result := self._take_apart(operator, arguments, keywords)) is not NotImplemented:
            return result
        recorded = tree_map(
            lambda each: self.slot(each) if isinstance(each, Tensor) else _wide(each), (arguments, keywords)
        )
        result = operator(*arguments, **keywords)
        results = list(result) if isinstance(result, tuple | list) else [result]
        tensors = {Slot.of(each).storage: each for each in results if isinstance(each, Tensor)}
        writes = operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags
        if writes or tensors.keys() - self._seen.keys():
            self._seen |= tensors
            slots = [self.slot(each) if isinstance(each, Tensor) else None for each in results]
            self.steps.append(Step(operator, recorded[0], recorded[1], slots))
            if self._steered_by:
                with _default_type(torch.float64):
                    _take_step(self.steps[-1], self._steered_by, self._given)
                for slot, tensor in zip(slots, results, strict=True):
                    if slot and not slot.is_float:
                        tensor.copy_(slot.within(self._given))
        return result

    def steered(self, tensor: Tensor) -> Tensor:
        """The fp64 twin of a tensor that a steered run made."""
        return self.slot(tensor).within(self._given)

    def slot(self, tensor: Tensor) -> Slot:
        if tensor.device.type != "cpu":
            raise InputError(f"it uses a tensor on {tensor.device}; make that an input, or use an input's device")
        slot = Slot.of(tensor)
        if slot.storage not in self._seen:
            self._seen[slot.storage] = tensor
            whole = tensor.detach().as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1], 0)
            self._given[slot.storage] = _real(whole.to(_wide(tensor.dtype), copy=True))
        if _real_type(self._seen[slot.storage].dtype) != _real_type(slot.dtype):
            raise InputError("it views the bits of one type as another, which fp64 cannot follow; use arithmetic")
        return slot

    def replay(self, wanted: Sequence[Slot], take: Take, instead: Mapping[Slot, Tensor] | None = None) -> list[Tensor]:
        """`instead` has other values for some of the inputs."""
        memory = {key: each.clone() if key in self._written else each for key, each in self._given.items()}
        for slot, value in (instead or {}).items():
            del memory[slot.storage]
            slot.store(memory, value.clone())
        kept = {slot.storage for slot in wanted}
        with _default_type(torch.float64):
            for step in self.steps:
                _take_step(step, take, memory)
                for storage in self._last_used[step] - kept:
                    del memory[storage]
        return [slot.within(memory) for slot in wanted]

    def _take_apart(self, operator: Any, arguments: Any, keywords: Any) -> Any:
        parts = decomposition_table.get(operator)
        if not parts or operator.is_view or operator in self._opened or self._is_elementary(name_of(operator)):
            return NotImplemented
        self._opened.add(operator)
        try:
            with self:
                return parts(*arguments, **keywords)
        finally:
            self._opened.remove(operator)

    @functools.cached_property
    def _written(self) -> set[int]:
        return {slot.storage for step in self.steps if step.operator._schema.is_mutable for slot in step.operands}

    @functools.cached_property
    def _last_used(self) -> dict[Step, set[int]]:
        last = {slot.storage: step for step in self.steps for slot in (*step.operands, *step.results) if slot}
        ending: dict[Step, set[int]] = {step: set() for step in self.steps}
        for storage, step in last.items():
            ending[step].add(storage)
        return ending


def _take_step(step: Step, take: Take, memory: Memory) -> None:
    keywords = {key: _fetch(each, memory) for key, each in step.keywords.items()}
    results = take(step, _fetch(step.arguments, memory), keywords)
    for place, result in zip(step.results, results, strict=True):
        if place and result.shape != place.shape:
            raise SizeChanged(f"the size of what {name_of(step.operator)} gives depends on rounding")
        if place:
            place.store(memory, result)


def _fetch(argument: Any, memory: Memory) -> Any:
    if isinstance(argument, list | tuple):
        return [_fetch(each, memory) for each in argument]
    return argument.within(memory) if isinstance(argument, Slot) else argument


def _wide(value: Any) -> Any:
    if not isinstance(value, torch.dtype):
        return value
    return torch.complex128 if value.is_complex else torch.float64 if value.is_floating_point else value


def _real_type(dtype: torch.dtype) -> torch.dtype:
    return dtype.to_real() if dtype.is_complex else dtype


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


@contextlib.contextmanager
def _default_type(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)

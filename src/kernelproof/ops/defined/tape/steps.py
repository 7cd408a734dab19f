"""The steps that a reference takes, with the type of each, to be taken again in fp64.

A reference may cast as it likes, so running it on fp64 inputs would neither give fp64 nor show where it rounds.
Tensors are known by their memory, which makes views and writes in place need no care.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from kernelproof.errors import InputError
from kernelproof.ops.defined.tape.memory import Memory, Slot, as_real, widened

VIEW_OF_BITS = torch.ops.aten.view_copy.dtype  # It stands for a view as another type, whose fp64 twin must be a copy.


@dataclass(frozen=True, eq=False)
class Step:
    """One call of an ATen operator, with slots in place of its tensors."""

    number: int  # Its place on the tape.
    operator: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    results: list[Slot | None]
    part_of: str  # The name of the composite operator that the reference called, if the step comes from one.

    @functools.cached_property
    def name(self) -> str:
        return name_of(self.operator)

    @functools.cached_property
    def operands(self) -> list[Slot]:
        return list(_slots_in([*self.arguments, *self.keywords.values()]))


Take = Callable[[Step, list[Any], dict[str, Any]], list[Any]]  # Gives a step's results from its arguments.


class SizeChanged(InputError):
    """A step such as `nonzero` gave another number of values in fp64 than it did when it was recorded."""


@functools.cache
def name_of(operator: Any) -> str:
    """The name that all overloads of an operator share, in place or not."""
    return str(operator.overloadpacket.__name__).strip("_")


def take_exactly(step: Step, arguments: list[Any], keywords: dict[str, Any]) -> list[Any]:
    if step.operator is VIEW_OF_BITS:  # The bits are those of the type that the operand had.
        return [
            arguments[0].to(step.operands[0].dtype).contiguous().view(arguments[1]).to(widened(arguments[1]), copy=True)
        ]
    result = step.operator(*arguments, **keywords)
    return list(result) if isinstance(result, tuple | list) else [result]


class Tape(TorchDispatchMode):
    """Records while it is entered. An operator for which `is_elementary` is false is taken apart, if torch can.

    With `steered_by`, each step is taken in fp64 at once, and the reference goes on with the masks and indexes that
    this gives. `steered` then has the fp64 results, and the tape cannot be replayed.
    """

    def __init__(
        self, device: torch.device, is_elementary: Callable[[str], bool], steered_by: Take | None = None
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[Step] = []
        self.depends_on_values = False  # Other inputs of the same shapes might lead to other steps or sizes.
        self.device, self._is_elementary, self._steered_by = device, is_elementary, steered_by
        self._opened: list[Any] = []  # The operators that are being taken apart, the outermost first.
        # The type of each storage. A weak reference frees its data but keeps its address, so that none comes twice.
        self._seen: dict[int, tuple[torch.dtype, StorageWeakRef]] = {}
        self._views_of_bits: set[int] = set()
        self._given = Memory(device)  # What no step made.

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if (result := self._take_apart(operator, arguments, keywords)) is not NotImplemented:
            return result
        self.depends_on_values |= _depends_on_values(operator, arguments)
        recorded: tuple[tuple[Any, ...], dict[str, Any]]
        if operator is torch.ops.aten.view.dtype and _real_type(arguments[0].dtype) != _real_type(arguments[1]):
            operator, recorded = VIEW_OF_BITS, ((self.slot(arguments[0]), arguments[1]), {})
        else:
            recorded = tuple(map(self._recorded, arguments)), tree_map(self._recorded, keywords) if keywords else {}
        result = operator(*arguments, **keywords)
        results = list(result) if isinstance(result, tuple | list) else [result]
        tensors = {each.untyped_storage()._cdata: each for each in results if isinstance(each, Tensor)}
        writes = operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags
        if operator is VIEW_OF_BITS:
            self._views_of_bits.update(tensors)
        elif writes and not self._views_of_bits.isdisjoint(tensors):
            raise InputError(
                "it writes to a tensor that view(dtype) has reinterpreted, so it cannot be rerun in fp64; "
                "clone that tensor first"
            )
        if writes or any(storage not in self._seen for storage in tensors):
            for storage, tensor in tensors.items():
                self._see(storage, tensor)
            slots = [self.slot(each) if isinstance(each, Tensor) else None for each in results]
            part_of = name_of(self._opened[0]) if self._opened else ""
            self.steps.append(Step(len(self.steps), operator, recorded[0], recorded[1], slots, part_of))
            if self._steered_by:
                with _default_type(torch.float64):
                    _take_step(self.steps[-1], self._steered_by, self._given)
                for slot, tensor in zip(slots, results, strict=True):
                    if slot and not slot.is_float:
                        tensor.copy_(self._given.load(slot))
        return result

    def steered(self, tensor: Tensor) -> Tensor:
        """The fp64 twin of a tensor that a steered run made."""
        return self._given.load(self.slot(tensor))

    def input(self, tensor: Tensor) -> Slot:
        """The slot of a tensor that each replay is given values for."""
        slot = Slot.of(tensor)
        self._see(slot.storage, tensor)
        return slot

    def slot(self, tensor: Tensor) -> Slot:
        slot = Slot.of(tensor)
        is_new = slot.storage not in self._seen
        # torch lets a CPU's scalar meet a GPU's tensors.
        if tensor.device != self.device and not (tensor.is_cpu and not tensor.ndim and (is_new or slot in self._given)):
            raise InputError(f"it uses a tensor on {tensor.device}; make that an input, or use an input's device")
        if is_new:
            self._see(slot.storage, tensor)
            whole = tensor.detach().as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1], 0)
            self._given.storages[slot.storage] = as_real(whole.to(self.device, widened(tensor.dtype), copy=True))
        if _real_type(self._seen[slot.storage][0]) != _real_type(slot.dtype):
            raise InputError(
                "it uses one storage with two types, so it cannot be rerun in fp64; reinterpret the tensor with `view`"
            )
        return slot

    def finish(self) -> None:
        """End the recording, and let go of its tensors."""
        self._seen.clear()

    def replay(
        self, wanted: Sequence[Slot], take: Take, inputs: Mapping[Slot, Tensor], runs: int | None = None
    ) -> list[Tensor]:
        """Take the steps again, with other values for some inputs. With `runs`, every tensor has such a first axis."""
        given = self._given.storages | {slot.storage: values.reshape(-1) for slot, values in inputs.items()}
        memory = Memory.starting_from(self.device, given, self._written, runs)
        kept = {slot.storage for slot in wanted}
        with _default_type(torch.float64):
            for step in self.steps:
                _take_step(step, take, memory)
                for storage in self._last_used[step] - kept:
                    del memory.storages[storage]
        return [memory.load(slot) for slot in wanted]

    @property
    def slots(self) -> Iterator[Slot]:
        return (slot for step in self.steps for slot in (*step.operands, *step.results) if slot)

    @functools.cached_property
    def largest_size(self) -> int:
        """The most elements that a step has in one tensor."""
        return max((math.prod(slot.shape) for slot in self.slots), default=1)

    @functools.cached_property
    def can_batch_runs(self) -> bool:
        return not self.depends_on_values and not any(slot.dtype.is_complex for slot in self.slots)

    @functools.cached_property
    def work(self) -> int:
        """How many elements the steps read and write."""
        return sum(math.prod(slot.shape) for slot in self.slots)

    def _see(self, storage: int, tensor: Tensor) -> None:
        if storage not in self._seen:
            self._seen[storage] = tensor.dtype, StorageWeakRef(tensor.untyped_storage())  # type: ignore[no-untyped-call]

    def _recorded(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [self._recorded(each) for each in argument]
        return self.slot(argument) if isinstance(argument, Tensor) else widened(argument)

    def _take_apart(self, operator: Any, arguments: Any, keywords: Any) -> Any:
        if name_of(operator) == "to":  # It comes from within a decomposition, and may or may not copy.
            with self:
                return operator.decompose(*arguments, **keywords)
        parts = decomposition_table.get(operator)
        if not parts or operator.is_view or operator in self._opened or self._is_elementary(name_of(operator)):
            return NotImplemented
        self._opened.append(operator)
        try:
            with self:
                return parts(*arguments, **keywords)
        finally:
            self._opened.pop()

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


def _slots_in(arguments: Sequence[Any]) -> Iterator[Slot]:
    for each in arguments:
        if isinstance(each, Slot):
            yield each
        elif isinstance(each, list):
            yield from _slots_in(each)


def _depends_on_values(operator: Any, arguments: Any) -> bool:
    if operator is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in arguments[1])
    return torch.Tag.data_dependent_output in operator.tags or torch.Tag.dynamic_output_shape in operator.tags


def _take_step(step: Step, take: Take, memory: Memory) -> None:
    keywords = {key: memory.fetch(each) for key, each in step.keywords.items()}
    for slot, result in zip(step.results, take(step, memory.fetch(step.arguments), keywords), strict=True):
        if slot is None:
            continue
        if result.shape != memory.shape_of(slot) and 0 in slot.shape and step.name.startswith("embedding_bag"):
            result = result.new_empty(memory.shape_of(slot))  # Its fast path for f32 leaves some tables out.
        if result.shape != memory.shape_of(slot):
            raise SizeChanged(f"the size of what {step.name} gives depends on rounding")
        memory.store(slot, result)


def _real_type(dtype: torch.dtype) -> torch.dtype:
    return dtype.to_real() if dtype.is_complex else dtype


@contextlib.contextmanager
def _default_type(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)

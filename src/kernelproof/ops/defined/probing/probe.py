"""Try a reference on the CPU, at sizes that cost little whatever its real ones are."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kernelproof.devices.numpy_arrays import HOST
from kernelproof.errors import InputError
from kernelproof.numerics import random
from kernelproof.numerics.formats import Floats
from kernelproof.ops.defined.draws import values
from kernelproof.ops.defined.spec import reference
from kernelproof.ops.defined.spec.definition import Definition
from kernelproof.ops.defined.spec.inputs import Input
from kernelproof.ops.defined.spec.tensors import typed_tensor

_LEAST_CAP = 8
_MOST_SPARED, _MOST_TRIALS = 3, 300


class TooManyCalls(BaseException):
    """A run has made more calls of torch than it was allowed. It is no Exception, which a reference might catch."""


class OnlyTorch(TorchFunctionMode):
    """Watches for values that leave torch, where a tape does not see what becomes of them."""

    has_listed_values = False
    calls_left: int | None = None

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function in (torch.Tensor.numpy, torch.Tensor.__array__):
            raise InputError("it converts a tensor to NumPy, so it cannot be rerun in fp64; use torch's own functions")
        self.has_listed_values |= function is torch.Tensor.tolist
        if self.calls_left is not None:
            self.calls_left -= 1
            if self.calls_left < 0:
                raise TooManyCalls
        return function(*arguments, **(keywords or {}))


class Probe:
    """Runs one reference at its working precision."""

    def __init__(self, definition: Definition, inputs: tuple[Input, ...], differentiated: tuple[str, ...] = ()) -> None:
        self.definition, self.inputs, self.differentiated = definition, inputs, differentiated
        self._watcher = OnlyTorch()

    @property
    def has_listed_values(self) -> bool:
        return self._watcher.has_listed_values

    def draw(self, sizes: Mapping[str, int], number: int = 0, distribution: str = "") -> dict[str, Floats]:
        key = random.random_key(number, "signature")
        return values.draw_inputs(HOST, key, self.inputs, sizes, self.definition.free, distribution, draw=number)

    def run(self, drawn: Mapping[str, Floats], *, most_calls: int | None = None) -> reference.Ran:
        tensors = {each.name: typed_tensor(drawn[each.name], each.format) for each in self.inputs}
        self._watcher.calls_left = most_calls
        with self._watcher:
            return reference.run(self.definition, tensors, self.differentiated)

    def accepts(self, sizes: Mapping[str, int]) -> bool:
        try:
            with reference.blamed():
                for each in self.inputs:
                    each.limits(sizes)
                return all(output.numel() for output in self.run(self.draw(sizes)).outputs.values())
        except InputError:
            return False

    def blamed(self, sizes: Mapping[str, int]) -> Any:
        """A context in which any error is the reference's, at these sizes."""
        tried = ", ".join(f"{name}={sizes[name]}" for name in self.definition.free)
        return reference.blamed(f", tried with {tried}," if tried else "")


def smaller_sizes(
    sizes: Mapping[str, int], names: Collection[str], cost: Callable[[Mapping[str, int]], float]
) -> Iterator[dict[str, int]]:
    """Smaller values for some sizes, the cheapest first.

    Each has one power of two as a cap for all, as groups and chunks like, and spares a few that the reference may need.
    """
    longest = max((sizes[name] for name in names), default=0)
    found: dict[tuple[int, ...], dict[str, int]] = {}
    for cap in caps_below(longest):
        long = [name for name in names if sizes[name] > cap]
        for spared in _subsets(long, min(_MOST_SPARED, len(long) - 1)):
            capped = {name: cap if name in long and name not in spared else size for name, size in sizes.items()}
            found[tuple(capped.values())] = capped
    return itertools.islice(sorted(found.values(), key=cost), _MOST_TRIALS)


def caps_below(length: int) -> list[int]:
    return [1 << bits for bits in range(_LEAST_CAP.bit_length() - 1, (length - 1).bit_length())]


def _subsets(names: Sequence[str], most: int) -> Iterator[tuple[str, ...]]:
    return itertools.chain.from_iterable(itertools.combinations(names, count) for count in range(most + 1))

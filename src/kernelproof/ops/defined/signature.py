"""What a reference gives, found by trying it, and whether its free axes are free."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from kernelproof.errors import InputError
from kernelproof.numerics.expansion import generator
from kernelproof.numerics.formats import Floats, Format
from kernelproof.ops.defined import reference
from kernelproof.ops.defined.definition import Definition
from kernelproof.ops.defined.inputs import Input
from kernelproof.ops.defined.small import Recording, Small, refuse_if_large
from kernelproof.ops.defined.values import draw_inputs, normal

_TRIED, _EXPANDED = 3, 8  # Lengths of a free axis.
_EXPANSIONS = (  # Codes, and the signs of their gradients.
    ((2, 0, 1, 0, 2, 2, 0, 1, 1, 2, 2), (1, 1, -1, -1, -1, 1, 1, 1, 1, -1, 1)),  # A code's copies cancel but for one.
    ((0, 0), ()),  # A maximum over the axis changes only if a code is left out.
    ((1, 1), ()),
)
_LONGEST, _PROBED = 256, 1 << 18  # Indexes and values of a further one, for what shows only at later indexes.
_SHAPE_DRAWS = 4  # Further sets of values, on which the outputs must keep their shapes.
_AGREEMENT = 1e-9  # Of two fp64 results, relative to the largest value.


@dataclass(frozen=True, slots=True)
class Output:
    name: str
    format: Format
    dims: tuple[str | int, ...]  # A free size, or a length.
    has_grad: bool

    def shape(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(sizes[dim] if isinstance(dim, str) else dim for dim in self.dims)


@dataclass(frozen=True, slots=True)
class Signature:
    outputs: tuple[Output, ...]
    keys: tuple[object, ...]  # Of the dict that the reference returns, if it does.


class _OnlyTorch(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function in (torch.Tensor.numpy, torch.Tensor.__array__):
            raise InputError("it computes outside torch, where fp64 cannot follow; use torch's own functions")
        return function(*arguments, **(keywords or {}))


@functools.lru_cache(256)
def signature_of(
    definition: Definition,
    inputs: tuple[Input, ...],
    fixed: tuple[tuple[str, int], ...],
    differentiated: tuple[str, ...],
) -> Signature:
    """`fixed` has the sizes that are not free."""
    sizes = dict(fixed) | dict.fromkeys(definition.free, _TRIED)
    refuse_if_large("input", [each.shape(sizes) for each in inputs])

    def attempt(sizes: Mapping[str, int], draw: int = 0) -> reference.Ran:
        values = draw_inputs(generator(draw, "signature"), inputs, sizes, definition.free, "", draw)
        tensors = {each.name: reference.as_tensor(values[each.name], each.format) for each in inputs}
        with _OnlyTorch():
            return reference.run(definition, tensors, differentiated)

    with reference.blamed(_at(sizes, definition)):
        first = (ran := attempt(sizes)).outputs
        formats = {name: reference.format_of(tensor) for name, tensor in first.items()}
    refuse_if_large("output", [tensor.shape for tensor in first.values()])
    with reference.blamed(_at(sizes, definition)):
        for draw in range(1, 1 + _SHAPE_DRAWS):
            for (name, tensor), again in zip(first.items(), attempt(sizes, draw).outputs.values(), strict=False):
                reference.require_shape(name, again.shape, tensor.shape)
    dims: dict[str, list[str | int]] = {name: list(tensor.shape) for name, tensor in first.items()}
    for free in definition.free:
        with reference.blamed(_at(longer := sizes | {free: _EXPANDED}, definition)):
            second = attempt(longer).outputs
        for name, tensor in first.items():
            other = tuple(second[name].shape) if name in second else ()
            changed = [axis for axis, pair in enumerate(zip(tensor.shape, other, strict=False)) if len(set(pair)) > 1]
            if len(other) != tensor.ndim or any((tensor.shape[at], other[at]) != (_TRIED, _EXPANDED) for at in changed):
                shapes = f"{name} has the shape {tuple(tensor.shape)} for {free}={_TRIED}, and {other} for {_EXPANDED}"
                raise _not_free(free, f"{shapes}, so no axis of it is {free} alone")
            for axis in changed:
                dims[name][axis] = free
    outputs = tuple(
        Output(name, formats[name], tuple(dims[name]), tensor.requires_grad and tensor.itemsize > 1)
        for name, tensor in first.items()
    )
    if differentiated and not any(output.has_grad for output in outputs):
        raise InputError(f"the reference has no gradient for {differentiated[0]}; leave backward out")
    for output in outputs:
        if not math.prod(output.shape(sizes)):
            raise InputError(f"the reference's {output.name} is empty, so there is nothing to check; raise the sizes")
    _verify(definition, inputs, sizes, outputs, differentiated)
    return Signature(outputs, ran.call.keys)


def _verify(
    definition: Definition,
    inputs: tuple[Input, ...],
    sizes: Mapping[str, int],
    outputs: Sequence[Output],
    differentiated: tuple[str, ...],
) -> None:
    """Expand each free axis a little, and hold the fp64 result against what expansion would expect."""
    rng = generator(0, "free")
    values = draw_inputs(rng, inputs, sizes, definition.free, "")
    grads = {each.name: normal(rng, each.shape(sizes), each.format) for each in outputs if each.has_grad}
    formats, dims = {each.name: each.format for each in outputs}, {each.name: each.dims for each in inputs}
    results = [
        *((each.name, each.dims) for each in outputs),
        *((f"the gradient of {n}", dims[n]) for n in differentiated),
    ]

    def solve(values: Mapping[str, Floats], grads: Mapping[str, Floats]) -> list[Floats]:
        typed = {name: (each, formats[name]) for name, each in grads.items()}
        small = Small(definition, inputs, values, typed, differentiated if grads else ())
        with reference.blamed(_at(sizes, definition)):
            return Recording(small).exact()

    small = solve(values, grads)
    if not all(map(_agree, small, solve(values, grads))):
        raise InputError("the reference gives two results for the same inputs; make its random numbers an input")
    largest = max(each.size for each in (*values.values(), *small))
    long = tuple(rng.integers(_TRIED, size=min(_LONGEST, _PROBED // largest * _TRIED)))
    for free, (codes, signs) in itertools.product(definition.free, (*_EXPANSIONS, *[(long, ())] * (len(long) > 11))):

        def expand(table: Floats, dims: Sequence[str | int], *, signed: bool = False) -> Floats:
            return _expand(table, [dim == free for dim in dims], codes, signs if signed else ())  # noqa: B023

        large = solve(
            {name: expand(each, dims[name]) for name, each in values.items()},
            {
                each.name: expand(grads[each.name], each.dims, signed=True)
                for each in outputs
                if each.has_grad and signs
            },
        )
        for number, ((name, axes), table, found) in enumerate(zip(results, small, large, strict=False)):
            if not _agree(expand(table, axes, signed=number >= len(outputs)), found):
                if free in axes:
                    raise _not_free(free, f"at one index of it, {name} depends on the others, or on the index itself")
                raise _not_free(free, f"{name} is reduced over it", ", or let kernel and reference stop short of that")


def _expand(table: Floats, along: Sequence[bool], codes: Sequence[int], signs: Sequence[int]) -> Floats:
    for axis in np.flatnonzero(along):
        table = table.take(codes, axis) * np.reshape(signs or [1], (-1, *[1] * (len(along) - axis - 1)))
    return table


def _agree(one: Floats, other: Floats) -> bool:
    largest = np.max(abs(one), initial=1e-3, where=np.isfinite(one))
    return one.shape == other.shape and np.allclose(one, other, rtol=0, atol=_AGREEMENT * largest, equal_nan=True)


def _not_free(free: str, why: str, way_out: str = "") -> InputError:
    return InputError(f"{free} is not a free axis: {why}. Take it out of free={way_out}")


def _at(sizes: Mapping[str, int], definition: Definition) -> str:
    tried = ", ".join(f"{name}={sizes[name]}" for name in definition.free)
    return f", tried with {tried}," if tried else ""

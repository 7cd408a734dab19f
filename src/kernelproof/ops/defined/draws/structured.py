"""Inputs whose values depend on each other: unique or sorted ones, powers of two, and those that a function makes."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from kernelproof.devices.numpy_arrays import HOST
from kernelproof.numerics import random
from kernelproof.numerics.arrays import Array, Arrays, Indexes, Math, elementwise
from kernelproof.numerics.formats import E8M0, Floats
from kernelproof.numerics.index_maps import Shuffle, shuffled
from kernelproof.ops.defined.spec.inputs import Input, MakerFailed, evaluate
from kernelproof.ops.defined.spec.tensors import as_floats, device_of

SORTED_DRAWS = 4  # It takes so many for the kinds of sorted values: with and without repeats, and the range's ends.
EXAMPLES_DRAW = 1  # Of the ordinary ones. It has the example's own values even in an input that is varied.
_MOST_SHUFFLED = 2**31
_FURTHER_SHARE = 1 / 4  # Of a range's `or` value.
_USUAL_EXPONENTS = (-4, 4)  # Of scales in E8M0.

Variation = Callable[[Tensor, torch.Generator], Tensor]  # It gets and gives int64 on the CPU.


@dataclass(frozen=True, eq=False)
class Kept:
    """Makes an input from an example's values. Along a free axis each call takes another stretch of them."""

    example: Tensor
    dims: tuple[str, ...]
    free: Collection[str] = ()
    variation: Variation | None = None
    can_be_ignored: bool = False  # Its values are all alike or count up, and no variation is known to be valid.

    def __call__(self, sizes: Mapping[str, int], generator: torch.Generator) -> Tensor:
        values = self.example
        for axis, (dim, length) in enumerate(zip(self.dims, values.shape, strict=True)):
            if (wanted := int(evaluate(dim, sizes))) != length:
                start = generator.initial_seed() % length if dim in self.free else 0
                values = values.index_select(axis, (start + torch.arange(wanted, device=values.device)) % length)
        return self.variation(values.cpu().long(), generator) if self.variation else values


def is_varied(spec: Input) -> bool:
    return isinstance(spec.make, Kept) and spec.make.variation is not None


def unvaried(spec: Input) -> Input:
    return replace(spec, make=replace(spec.make, variation=None)) if isinstance(spec.make, Kept) else spec


def made(xp: Arrays, key: int, spec: Input, sizes: Mapping[str, int]) -> Array:
    """Call an input's function. All functions of one call get generators in the same state, so that they can agree."""
    assert spec.make is not None
    try:
        values = torch.as_tensor(spec.make(dict(sizes), torch.Generator().manual_seed(key))).detach()
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise MakerFailed(
            f"the function for {spec.name} raised {type(error).__name__} for the sizes {dict(sizes)}: {error}; "
            "it gets a dict of the sizes and a torch.Generator"
        ) from error
    if tuple(values.shape) != (shape := spec.shape(sizes)):
        raise MakerFailed(
            f"the function for {spec.name} gave the shape {tuple(values.shape)} for the sizes {dict(sizes)}, and not "
            f"{shape}; let it take its lengths from the sizes that it gets"
        )
    if spec.format.is_integer and values.is_floating_point() and len(broken := values[values != values.round()]):
        raise MakerFailed(f"the function for {spec.name} gave {broken[0].item():g}; let it give whole numbers")
    if spec.range:
        low, high, *further = spec.limits(sizes)
        outside = values[(values < low) | (values > high)]
        if len(outside := outside[outside != further[0]] if further else outside):
            raise MakerFailed(
                f"the function for {spec.name} gave {outside[0].item()} for the sizes {dict(sizes)}, which is outside "
                f"{low:g}..{high:g}; let it take its range from the sizes that it gets"
            )
    typed = values.to(device_of(xp), getattr(torch, spec.format.array_name))
    return as_floats(xp, typed.contiguous())


def draw(xp: Arrays, key: int, spec: Input, shape: tuple[int, ...], sizes: Mapping[str, int], turn: int) -> Array:
    """Draw on the host, since such inputs are small. `turn` chooses the kind of sorted values."""
    lines, columns = math.prod(shape[:-1]), shape[-1] if shape else 1
    shares = _shares(HOST, key, Indexes(lines, -2), Indexes(columns))
    if spec.format is E8M0:
        least, most = map(math.log2, spec.limits(sizes)[:2]) if spec.range else _USUAL_EXPONENTS
        values = 2.0 ** np.floor(math.ceil(least) + shares * (math.floor(most) - math.ceil(least) + 1))
        return xp.asarray(values.reshape(shape))
    low, high, *further = spec.held_limits(sizes)
    if spec.is_unique:
        values = low + _unique(key, lines, columns, int(high - low + 1))
        if further:  # The first of each line stays, so that no line is all padding.
            values[:, 1:] = np.where(shares[:, 1:] < _FURTHER_SHARE, further[0], values[:, 1:])
        values = np.sort(values) if spec.is_sorted else values
    else:
        values = _sorted(shares, low, high, turn % SORTED_DRAWS, is_integer=spec.format.is_integer)
    return xp.asarray(spec.format.round(values).reshape(shape))


def _unique(key: int, lines: int, columns: int, count: int) -> Floats:
    """Whole numbers below `count`, with both ends. They differ within each line, and in all if there are enough."""
    if lines * columns <= count:
        values = _permuted(HOST, key, 0, Indexes(lines * columns), Shuffle.of(min(count, _MOST_SHUFFLED)))[None]
    else:
        values = _permuted(HOST, key, Indexes(lines, -2), Indexes(columns), Shuffle.of(min(count, _MOST_SHUFFLED)))
    values = values * max(count // _MOST_SHUFFLED, 1)
    first = values[0]
    for shift, end in enumerate((count - 1, 0)[: len(first) - 1]):
        place = (key + shift) % len(first)
        first[first == end] = first[place]
        first[place] = end
    return np.asarray(values, np.float64).reshape(lines, columns)


def _sorted(shares: Floats, low: float, high: float, kind: int, *, is_integer: bool) -> Floats:
    """The first two kinds reach both ends of the range and the others do not. Every second kind repeats values."""
    has_repeats, stops_short = kind % 2 == 1, kind >= 2
    if stops_short:
        margin = (high - low) / 8
        margin = min(math.ceil(margin), (high - low) // 2) if is_integer else margin
        low, high = low + margin * (not has_repeats), high - margin
    values = np.sort(low + np.floor(shares * (high - low + 1)) if is_integer else low + shares * (high - low))
    if values.shape[1] > 1 and not stops_short:
        values[:, 0], values[:, -1] = low, high
    if has_repeats and values.shape[1] > 2:
        values[:, 1:-1] = np.where(shares[:, 1:-1] < 1 / 4, values[:, :-2], values[:, 1:-1])
        at = -2 if stops_short else 1
        values[:, at] = values[:, -1 if stops_short else 0]
    return values


@elementwise
def _shares(xp: Math, key: Array, line: Array, column: Array) -> Array:
    return random.uniform(xp, random.random_grid(xp, key, line, column))


@elementwise
def _permuted(xp: Math, key: Array, line: Array, column: Array, shuffle: Shuffle) -> Array:
    return shuffled(xp, random.random_bits(xp, key, line), column, shuffle)

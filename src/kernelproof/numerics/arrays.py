"""The array namespace, `xp`, over which all data, references and bounds are written once.

`Math` has the operations on single elements, and `Arrays` adds those on whole arrays. NumPy and torch each implement
both. A function that is marked `@elementwise` uses only `Math` and operators, so a GPU can run it as one kernel.

Floats are always fp64. Integers and floats never meet in an operator, since torch would give f32 for that: convert
with `to_float` or `to_int`. The operands of `//` and `%` are never negative, since C and Python differ there.
"""

import abc
import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np
from numpy.typing import NDArray

from kernelproof.numerics.formats import Format

Array = Any  # A NumPy array or a torch tensor. While a function is being compiled, the expression for one element.
Axis = int | tuple[int, ...]
P = ParamSpec("P")
R = TypeVar("R")


@dataclass(slots=True)
class Indexes:
    """An argument of an elementwise function that counts along one axis. On a GPU it takes no memory."""

    length: int
    axis: int = -1  # Counted from the last, as broadcasting aligns axes.
    start: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.length,) + (1,) * (-self.axis - 1)


@dataclass(slots=True)
class Lookup:
    """An argument of an elementwise function that is not broadcast: `xp.look_up` reads it at any flat index."""

    table: Array  # Contiguous.


class Math(abc.ABC):
    """The operations that an elementwise function may use, beside Python's operators and `abs`."""

    @abc.abstractmethod
    def where(self, condition: Array, if_true: Array, if_false: Array) -> Array: ...

    @abc.abstractmethod
    def minimum(self, x: Array, y: Array) -> Array:
        """The smaller value, or NaN if either is NaN."""

    @abc.abstractmethod
    def maximum(self, x: Array, y: Array) -> Array:
        """The larger value, or NaN if either is NaN."""

    @abc.abstractmethod
    def sqrt(self, x: Array) -> Array: ...

    @abc.abstractmethod
    def exp(self, x: Array) -> Array: ...

    @abc.abstractmethod
    def log(self, x: Array) -> Array: ...

    @abc.abstractmethod
    def erfc(self, x: Array) -> Array: ...

    @abc.abstractmethod
    def rint(self, x: Array) -> Array:
        """Round to the nearest whole number, ties to even."""

    @abc.abstractmethod
    def ldexp(self, x: Array, exponent: Array) -> Array:
        """Multiply by 2^exponent, which may itself lie outside the range of fp64."""

    @abc.abstractmethod
    def to_float(self, x: Array) -> Array: ...

    @abc.abstractmethod
    def to_int(self, x: Array) -> Array:
        """Convert to 64-bit integers, dropping any fraction."""

    @abc.abstractmethod
    def narrow(self, x: Array, itemsize: int) -> Array:
        """Keep the low bytes of integers, as a signed type of that size."""

    @abc.abstractmethod
    def float_bits(self, x: Array) -> Array:
        """The bits of fp64 values, as 64-bit integers."""

    @abc.abstractmethod
    def from_bits(self, bits: Array) -> Array:
        """The inverse of `float_bits`."""

    @abc.abstractmethod
    def mix(self, x: Array) -> Array:
        """Hash the low 32 bits of integers to 32 others, by the steps of `MIX_STEPS`."""

    @abc.abstractmethod
    def look_up(self, source: Lookup, index: Array) -> Array: ...

    @abc.abstractmethod
    def encode(self, x: Array, fmt: Format) -> Array:
        """Round to a format as `Format.encode` does, and give the bits. Every NaN gets the same bits."""

    @abc.abstractmethod
    def decode(self, bits: Array, fmt: Format) -> Array: ...

    def round(self, x: Array, fmt: Format) -> Array:
        return self.decode(self.encode(x, fmt), fmt)

    def clip(self, x: Array, low: Array, high: Array) -> Array:
        return self.minimum(self.maximum(x, low), high)

    def isnan(self, x: Array) -> Array:
        return x != x

    def isfinite(self, x: Array) -> Array:
        return abs(x) < math.inf

    def finite_or_zero(self, x: Array) -> Array:
        return self.where(self.isfinite(x), x, 0.0)


# Each step is `x ^= x >> shift; x *= factor`, on 32 bits. The constants are those of Chris Wellons's lowbias32.
MIX_STEPS = ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1))


class Arrays(Math):
    """The arrays of one library on one device. Use their own operators, `reshape`, `swapaxes` and slices too."""

    is_gpu = False
    block_elements: int  # An elementwise function works on so many at a time, which bounds its temporaries.
    working_bytes: int  # A reference splits its work so that no temporary is much larger.

    @abc.abstractmethod
    def solving(self) -> contextlib.AbstractContextManager[object]:
        """A context in which the user's settings of the library do not get in the way of a reference."""

    @abc.abstractmethod
    def asarray(self, array: NDArray[Any]) -> Array: ...

    @abc.abstractmethod
    def to_numpy(self, array: Array) -> NDArray[Any]: ...

    @abc.abstractmethod
    def arange(self, start: int, stop: int) -> Array: ...

    @abc.abstractmethod
    def zeros(self, shape: Sequence[int]) -> Array: ...

    @abc.abstractmethod
    def empty(self, shape: Sequence[int], like: Array) -> Array: ...

    @abc.abstractmethod
    def scalar(self, value: float) -> Array:
        """A number as an elementwise function gets it."""

    @abc.abstractmethod
    def contiguous(self, array: Array) -> Array: ...

    @abc.abstractmethod
    def broadcast_to(self, array: Array, shape: Sequence[int]) -> Array: ...

    @abc.abstractmethod
    def permute(self, array: Array, order: Sequence[int]) -> Array: ...

    @abc.abstractmethod
    def concat(self, arrays: Sequence[Array], axis: int) -> Array: ...

    @abc.abstractmethod
    def take(self, array: Array, index: Array, axis: int) -> Array:
        """Gather along one axis, by a one-dimensional index."""

    @abc.abstractmethod
    def sum(self, array: Array, axis: Axis) -> Array:
        """Sum over some axes, which stay with a length of one."""

    @abc.abstractmethod
    def max(self, array: Array, axis: Axis) -> Array:
        """The largest value along some axes, which stay with a length of one. For booleans, whether any is true."""

    @abc.abstractmethod
    def flip(self, array: Array, axis: int) -> Array: ...

    @abc.abstractmethod
    def tril(self, array: Array) -> Array: ...

    @abc.abstractmethod
    def bincount(self, index: Array, weights: Array | None, length: int) -> Array:
        """Add up the weights of each index below `length`, or count how often it occurs."""

    @abc.abstractmethod
    def first_places(self, index: Array, length: int) -> Array:
        """Where each index below `length` first occurs, or -1 if it never does."""

    @abc.abstractmethod
    def matmul(self, x: Array, y: Array) -> Array: ...

    def stack(self, arrays: Sequence[Array]) -> Array:
        return self.concat([array[None] for array in arrays], 0)

    def apply(self, function: Callable[..., Any], arguments: tuple[Any, ...], options: Mapping[str, Any]) -> Any:
        """Run an elementwise function with one array operation for each of its steps, a block at a time."""
        shape = np.broadcast_shapes(*_shapes(arguments))
        arguments = self._materialise(arguments, shape)
        axis, parts = _blocks(shape, self.block_elements)
        found = function(self, *(_sliced(arguments, axis, parts[0]) if parts else arguments), **options)
        results = [(self._room_for if parts else self._filled)(value, shape) for value in _listed(found)]

        def store(values: Any, part: slice) -> None:
            for result, value in zip(results, _listed(values), strict=True):
                if value is not None:
                    _store(result[_along(axis, part)], value)

        if parts:
            store(found, parts[0])
            self.for_each(
                lambda part: store(function(self, *_sliced(arguments, axis, part), **options), part), parts[1:]
            )
        return rebuilt(found, results) if isinstance(found, tuple) else results[0]

    def for_each(self, work: Callable[[slice], None], parts: Sequence[slice]) -> None:
        """Work on the parts of an array, in any order."""
        for part in parts:
            work(part)

    def _materialise(self, argument: Any, result_shape: tuple[int, ...]) -> Any:
        if isinstance(argument, tuple):
            return rebuilt(argument, [self._materialise(part, result_shape) for part in argument])
        if isinstance(argument, int | float):
            return self.scalar(argument)
        if not isinstance(argument, Indexes):
            return argument
        if 0 in result_shape:  # An empty result may have an axis too long to count along.
            return self.arange(0, 0).reshape(result_shape)
        return self.arange(argument.start, argument.start + argument.length).reshape(argument.shape)

    def _room_for(self, value: Array, shape: tuple[int, ...]) -> Array:
        if value is None:
            return None
        if isinstance(value, list):
            return self.empty((len(value), *shape), value[0])
        return self.empty(shape, value)

    def _filled(self, value: Array, shape: tuple[int, ...]) -> Array:
        if value is None:
            return None
        if shape and not isinstance(value, list) and value.shape == shape:
            return self.contiguous(value)
        result = self._room_for(value, shape)
        _store(result, value)
        return result


def elementwise(function: Callable[Concatenate[Math, P], R]) -> Callable[Concatenate[Arrays, P], R]:
    """Mark a function of single elements, which the namespace that it is called with then runs in its own way.

    Positional arguments are arrays, numbers, `Indexes`, `Lookup`, None, or tuples of these. They are broadcast
    against each other, and the function cannot branch on their values. Keyword arguments are constants that it may
    branch on: a GPU compiles one kernel for each set of them, so they should take few values.

    Each result is None or a contiguous array of the broadcast shape. A list of values gives one array with a new
    first axis.
    """

    @functools.wraps(function)
    def apply(xp: Arrays, /, *arguments: P.args, **options: P.kwargs) -> R:
        result: R = xp.apply(function, arguments, options)
        return result

    return apply


def rebuilt(like: tuple[Any, ...], parts: Sequence[Any]) -> tuple[Any, ...]:
    """A tuple of the same class, named or not, with other contents."""
    return tuple.__new__(type(like), parts)


def _shapes(arguments: tuple[Any, ...]) -> list[tuple[int, ...]]:
    """The shapes of those arguments of an elementwise function that are broadcast."""
    shapes = []
    for argument in arguments:
        if isinstance(argument, tuple):
            shapes += _shapes(argument)
        elif not isinstance(argument, int | float | Lookup | None):
            shapes.append(argument.shape)
    return shapes


def _listed(found: Any) -> tuple[Any, ...]:
    return found if isinstance(found, tuple) else (found,)


def _blocks(shape: tuple[int, ...], most_elements: int) -> tuple[int, list[slice]]:
    """The longest axis, counted from the last, and slices of it. An array that is small enough gets none."""
    size = math.prod(shape)
    if size <= most_elements:
        return -1, []
    longest = max(shape)
    step = max(most_elements * longest // size, 1)
    return shape.index(longest) - len(shape), [slice(start, start + step) for start in range(0, longest, step)]


def _along(axis: int, part: slice) -> tuple[Any, ...]:
    return (..., part) + (slice(None),) * (-axis - 1)


def _sliced(argument: Any, axis: int, part: slice) -> Any:
    if isinstance(argument, tuple):
        return rebuilt(argument, [_sliced(inner, axis, part) for inner in argument])
    shape = getattr(argument, "shape", ())
    if len(shape) < -axis or shape[axis] == 1:
        return argument
    return argument[_along(axis, part)]


def _store(target: Array, value: Array) -> None:
    if isinstance(value, list):
        for number, layer in enumerate(value):
            target[number] = layer
    else:
        target[...] = value

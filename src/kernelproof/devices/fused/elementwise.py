"""The array namespace that runs each elementwise function as one compiled kernel."""

import functools
import math
import struct
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernelproof.devices.fused.runtime import KERNEL_NAME, THREADS, Launch, Runtime
from kernelproof.devices.fused.tracing import BOOL, FLOAT, INT, INTEGER_TYPES, PRELUDE, Symbol, Tracer
from kernelproof.devices.torch_arrays import INTEGERS, TorchArrays
from kernelproof.numerics.arrays import Indexes, Lookup, rebuilt

_DTYPES = {FLOAT: torch.float64, BOOL: torch.bool} | {INTEGER_TYPES[size]: dtype for size, dtype in INTEGERS.items()}
_CTYPES = {dtype: ctype for ctype, dtype in _DTYPES.items()}
_MOST_BLOCKS = 1 << 16
_NUMBERS = frozenset((int, float, bool))


@dataclass(frozen=True, slots=True)
class _Kernel:
    launch: Launch
    pack: Callable[..., bytes]
    results: list[tuple[Callable[..., Tensor], tuple[int, ...]]]  # What allocates each, and its axis if it is a list.
    traced: tuple[Any, ...] | None  # What the function returned when it was traced, if that was a tuple.


class FusedArrays(TorchArrays):
    """A kernel depends on the types and ranks of its arguments and on its options, and never on sizes or values."""

    def __init__(self, device: torch.device, runtime: Runtime) -> None:
        super().__init__(device)
        self._runtime = runtime
        self._kernels: dict[Hashable, _Kernel] = {}

    def apply(self, function: Callable[..., Any], arguments: tuple[Any, ...], options: Mapping[str, Any]) -> Any:
        signature: list[object] = [function, *options.items()]
        words: list[float] = []
        shapes: list[tuple[int, ...]] = []
        _describe(arguments, signature, words, shapes)
        (shape, count), key = _broadcast(*shapes), tuple(signature)
        kernel = self._kernels.get(key)
        if kernel is None:
            kernel = self._kernels[key] = self._compile(function, arguments, options, len(shape))
        results = [allocate(layers + shape) for allocate, layers in kernel.results]
        if count:
            parameter = kernel.pack(*words, count, *shape, *map(Tensor.data_ptr, results))
            kernel.launch(min(-(-count // THREADS), _MOST_BLOCKS), parameter)
        if kernel.traced is None:
            return results[0]
        return rebuilt(kernel.traced, [None if part is None else results.pop(0) for part in kernel.traced])

    def _compile(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], options: Mapping[str, Any], rank: int
    ) -> _Kernel:
        source = _Source(rank)
        found = function(source.tracer, *source.load(arguments), **options)
        stored = source.store(found if isinstance(found, tuple) else (found,))
        results = [(torch.empty(0, dtype=dtype, device=self.device).new_empty, layers) for dtype, layers in stored]
        traced = found if isinstance(found, tuple) else None
        return _Kernel(self._runtime.load(source.text()), struct.Struct(source.layout).pack, results, traced)


def _describe(
    arguments: tuple[Any, ...], signature: list[object], words: list[float], shapes: list[tuple[int, ...]]
) -> None:
    """Sort the arguments into what selects a kernel and what it is launched with, in the order of `_Source.load`."""
    for argument in arguments:
        kind = type(argument)
        if kind in _NUMBERS:
            signature.append(kind)
            words.append(argument)
        elif kind is Tensor:
            shape = argument.shape
            signature += (argument.dtype, len(shape))
            words += (argument.data_ptr(), *shape, *argument.stride())
            shapes.append(shape)
        elif argument is None:
            signature.append(None)
        elif kind is Indexes:
            signature.append(argument.axis)
            words += (argument.start, argument.length)
            shapes.append(argument.shape)
        elif kind is Lookup:
            signature += (Lookup, argument.table.dtype)
            words.append(argument.table.data_ptr())
        else:
            kinds = tuple(map(type, argument))
            signature.append(kinds)
            if _NUMBERS.issuperset(kinds):
                words += argument
            else:
                _describe(argument, signature, words, shapes)


@functools.lru_cache(1024)
def _broadcast(*shapes: tuple[int, ...]) -> tuple[tuple[int, ...], int]:
    """The shape of the results, and its number of elements."""
    lengths = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, length in enumerate(shape, len(lengths) - len(shape)):
            if length != 1 and length != lengths[axis]:
                if lengths[axis] != 1:
                    raise ValueError(f"the shapes {shapes} cannot be broadcast")
                lengths[axis] = length
    return tuple(lengths), math.prod(lengths)


class _Source:
    """The text of one kernel. Its parameter is a struct of 8-byte fields, which `layout` describes for `struct`."""

    def __init__(self, rank: int) -> None:
        self.tracer = Tracer()
        self.layout = ""
        self._rank = rank
        self._fields: list[str] = []

    def load(self, argument: Any) -> Any:
        """An argument with a symbol in place of each array and number."""
        if argument is None:
            return None
        if isinstance(argument, tuple):
            return rebuilt(argument, [self.load(part) for part in argument])
        if isinstance(argument, int | float):
            ctype = FLOAT if isinstance(argument, float) else INT
            return self.tracer.define(BOOL if isinstance(argument, bool) else ctype, self._field(ctype))
        if isinstance(argument, Indexes):
            start, length = self._field(INT), self._field(INT)
            return self.tracer.define(INT, f"{start} + ({length} == 1 ? 0 : index{self._rank + argument.axis})")
        if isinstance(argument, Lookup):
            ctype = _CTYPES[argument.table.dtype]
            return Lookup(Symbol(self.tracer, ctype, self._field(f"const {ctype}*")))
        ctype, axes = _CTYPES[argument.dtype], range(self._rank - argument.ndim, self._rank)
        data = self._field(f"const {ctype}*")
        lengths, strides = [self._field(INT) for _ in axes], [self._field(INT) for _ in axes]
        steps = [f"index{axis} * ({n} == 1 ? 0 : {step})" for axis, n, step in zip(axes, lengths, strides, strict=True)]
        return self.tracer.define(ctype, f"{data}[{' + '.join(steps) or 0}]")

    def store(self, values: tuple[Any, ...]) -> list[tuple[torch.dtype, tuple[int, ...]]]:
        self._field(INT, "count")
        for axis in range(self._rank):
            self._field(INT, f"length{axis}")
        results: list[tuple[torch.dtype, tuple[int, ...]]] = []
        for value in values:
            if value is None:
                continue
            layers = value if isinstance(value, list) else [value]
            data = self._field(f"{layers[0].ctype}*")
            for number, layer in enumerate(layers):
                self.tracer.statements.append(f"{data}[{number} * given.count + element] = {layer.name};")
            results.append((_DTYPES[layers[0].ctype], (len(layers),) if isinstance(value, list) else ()))
        return results

    def text(self) -> str:
        indexes = ["long long rest = element;"]
        for axis in reversed(range(1, self._rank)):
            indexes.append(f"const long long index{axis} = rest % given.length{axis}; rest /= given.length{axis};")
        indexes.append("const long long index0 = rest;")
        body = "\n    ".join([*indexes, *self.tracer.statements])
        return f"""{PRELUDE}
struct Parameter {{ {" ".join(self._fields)} }};

extern "C" __global__ void {KERNEL_NAME}(const Parameter given) {{
  const long long step = (long long)gridDim.x * {THREADS};
  for (long long element = (long long)blockIdx.x * {THREADS} + threadIdx.x; element < given.count; element += step) {{
    {body}
  }}
}}
"""

    def _field(self, ctype: str, name: str = "") -> str:
        name = name or f"field{len(self._fields)}"
        self._fields.append(f"{ctype} {name};")
        self.layout += "d" if ctype == FLOAT else "q"
        return f"given.{name}"

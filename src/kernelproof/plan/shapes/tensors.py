"""The arguments of an ATen call as the profiler records them, and the problem keys for their strides."""

import ast
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kernelproof.errors import InputError, Unsupported
from kernelproof.numerics.formats import (
    BF16,
    BOOL,
    E4M3,
    E4M3_FNUZ,
    E5M2,
    E5M2_FNUZ,
    F16,
    F32,
    F64,
    I8,
    I32,
    Format,
    find_format,
)

_C_TYPES = {"signed char": I8, "int": I32, "bool": BOOL}
_TYPE_CODES = {1: I8, 3: I32, 5: F16, 6: F32, 7: F64, 15: BF16, 23: E5M2, 24: E4M3, 25: E5M2_FNUZ, 26: E4M3_FNUZ}
_NOT_TENSORS = ("", "Scalar", "ScalarList")


@dataclass(frozen=True, slots=True)
class Tensor:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    type_name: str

    @property
    def format(self) -> Format:
        if fmt := _C_TYPES.get(self.type_name) or find_format(self.type_name.removeprefix("c10::")):
            return fmt
        raise Unsupported(f"kernelproof cannot check the type {self.type_name}")

    def as_rank(self, rank: int) -> "Tensor":
        missing = max(rank - len(self.shape), 0)
        return Tensor((1,) * missing + self.shape, (0,) * missing + self.strides, self.type_name)

    def merged(self, split: int) -> "Tensor | None":
        """As a matrix of the axes before and from `split`, if its strides allow that."""
        strides = []
        for part in (slice(split), slice(split, None)):
            axes = [pair for pair in zip(self.shape[part], self.strides[part], strict=True) if pair[0] > 1]
            if any(outer[1] != inner[0] * inner[1] for outer, inner in itertools.pairwise(axes)):
                return None
            strides.append(axes[-1][1] if axes else 1)
        return Tensor((math.prod(self.shape[:split]), math.prod(self.shape[split:])), tuple(strides), self.type_name)

    def order(self, letters: str) -> str:
        """Its axes as they lie in memory, outermost first. One that has no say keeps its place."""
        free = [axis for axis, length in enumerate(self.shape) if length > 1 and self.strides[axis]]
        placed = dict(zip(free, sorted(free, key=lambda axis: -self.strides[axis]), strict=True))
        return "".join(letters[placed.get(axis, axis)] for axis in range(len(letters)))

    @property
    def image_layout(self) -> str:
        return "nhwc" if self.order("ncdhw"[: len(self.shape)]).endswith("c") and len(self.shape) > 2 else "nchw"

    def lies_as(self, shape: Sequence[int], strides: Sequence[int]) -> bool:
        ours = self.as_rank(len(shape))
        return not math.prod(shape) or all(
            length < 2 or due == (stride if own > 1 else 0)
            for length, due, own, stride in zip(shape, strides, ours.shape, ours.strides, strict=False)
        )


def parse_argument(dims: Any, type_name: Any, strides: Any, value: Any) -> Any:
    """A Tensor, a constant, or None."""
    if type_name in _NOT_TENSORS:
        try:
            return ast.literal_eval(value) if value else None
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise InputError(
                f"{str(value)[:80]!r} is not a constant; give a number, a list, True, False or None"
            ) from None
    lists = (dims, strides)
    if not all(isinstance(each, list) and all(type(n) is int and n >= 0 for n in each) for each in lists) or len(
        dims
    ) != len(strides):
        raise InputError(f"the dimensions {str(dims)[:80]} and the strides {str(strides)[:80]} describe no tensor")
    return Tensor(tuple(dims), tuple(strides), str(type_name))


def type_of_code(code: int) -> Format:
    if code not in _TYPE_CODES:
        raise Unsupported(f"kernelproof cannot check the output type number {code}")
    return _TYPE_CODES[code]


def placement(letter: str, matrix: Tensor, shape: Sequence[int]) -> tuple[str, dict[str, object]]:
    """n or t, and the keys of a matmul's operand that is broadcast to `shape`: batches, rows and columns."""
    own = matrix.as_rank(3)
    batch, row, col = (stride if length > 1 else 0 for length, stride in zip(own.shape, own.strides, strict=True))
    views = [
        f"broadcast_{axis}"
        for axis, length, stride in zip(("batch", "rows", "cols"), shape, (batch, row, col), strict=True)
        if length > 1 and not stride
    ]
    transposed = 0 < row < col or (row == 1 and not col) or (col > 2 and not row)
    ld, unit = (col, row) if transposed else (row, col)
    if unit == 2:
        views.append("step")
    keys: dict[str, object] = {f"view_{letter}": "+".join(views) or "plain"}
    keys |= {f"ld{letter}": ld} if ld else {}
    return "nt"[transposed], keys | ({f"stride_{letter}": batch} if batch else {})

"""The calls that cuBLASLt and hipBLASLt have in common, through ctypes."""

import ctypes
import weakref
from collections.abc import Callable, Iterator, Mapping
from ctypes import byref, c_int, c_int8, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

from kernelproof.backends.blaslt.gemm import Gemm, Matrix
from kernelproof.errors import Unsupported
from kernelproof.numerics.formats import F16, Format
from kernelproof.ops.base import Problem

MOST_FROM_THE_HEURISTIC = 256  # At one call. `Vendor.further_solutions` gives the rest.
_ALIGNED = 256  # Stands for a pointer that is not known yet.
_SCALARS: dict[str, Any] = {"f64": ctypes.c_double, "f32": ctypes.c_float, "i32": c_int32}


@dataclass(frozen=True, slots=True)
class Solution:
    name: str
    algo: Any  # The library's own structure.
    workspace_bytes: int
    rounds_parts: bool  # It keeps the sums of parts of K in the output's type.


@dataclass(frozen=True, slots=True, eq=False)
class Vendor:
    """What differs between the libraries. Each table is by our own names."""

    name: str
    prefix: str
    files: tuple[str, ...]
    gemm_of: Callable[[Problem], Gemm]  # It raises Unsupported for a problem that the library cannot be told.
    types: Mapping[str, int]
    computes: Mapping[str, int]
    epilogues: Mapping[str, int]  # They are joined as bits.
    scale_modes: Mapping[tuple[str, str], int]  # By the mode and the swizzle.
    attributes: Mapping[str, int]  # Of matrices, of the operation and of preferences.
    constants: Mapping[str, int]
    statuses: Mapping[int, str]
    refusals: frozenset[int]  # The statuses that mean "no kernel for this".
    # What else the heuristic is told, by attribute. With True, it may add parts of K in the output's type.
    preferences: Callable[[Gemm, bool], Mapping[str, Any]]
    result: type[ctypes.Structure]  # With algo, workspace and state.
    solution: Callable[["Plan", Any], Solution]  # From such a result.
    further_solutions: Callable[["Plan"], Iterator[Solution]]  # Beyond those of the heuristic.


class LibraryError(RuntimeError):
    pass


class Library:
    def __init__(self, vendor: Vendor, file: ctypes.CDLL) -> None:
        self.vendor, self.file = vendor, file
        self.handle = c_void_p()

    def function(self, name: str) -> Any:
        return getattr(self.file, self.vendor.prefix + name)

    def call(self, name: str, *arguments: object) -> None:
        if status := self.function(name)(*arguments):
            text = f"{self.vendor.prefix}{name} gives {self.vendor.statuses.get(status, status)}"
            raise Unsupported(f"no kernel: {text}") if status in self.vendor.refusals else LibraryError(text)

    def create(self, owner: object, kind: str, *arguments: object) -> c_void_p:
        """A descriptor, which lives as long as its owner."""
        self.call(f"{kind}Create", byref(created := c_void_p()), *arguments)
        weakref.finalize(owner, self.function(f"{kind}Destroy"), created).atexit = False
        return created

    def set(self, kind: str, target: c_void_p, attribute: str, value: Any) -> None:
        size = c_size_t(ctypes.sizeof(value))
        self.call(f"{kind}SetAttribute", target, self.vendor.attributes[attribute], byref(value), size)

    def type_of(self, fmt: Format) -> int:
        if fmt.name not in self.vendor.types:
            raise Unsupported(f"{self.vendor.name} has no {fmt}")
        return self.vendor.types[fmt.name]


class Plan:
    """The descriptors of one GEMM. A call changes them, so each thread needs its own."""

    def __init__(self, library: Library, gemm: Gemm, workspace_bytes: int) -> None:
        self.library, self.gemm, self.workspace_bytes = library, gemm, workspace_bytes
        self.types = [library.vendor.computes[gemm.compute], library.type_of(gemm.scalar_format)]
        self.operation = library.create(self, "MatmulDesc", *self.types)
        self.layouts = [self._layout(matrix) for matrix in (gemm.a, gemm.b, gemm.c, gemm.d)]
        self.scalars = [_scalar(value, gemm.scalar_format) for value in (gemm.alpha, gemm.beta)]
        self._pointers = {
            {gemm.a.scale: "scale_first", gemm.b.scale: "scale_second", "dbias": "bias"}.get(name, name): name
            for name in gemm.extras - {"alpha_vector"}
        }
        self._describe()

    def heuristic(self, count: int, *, any_reduction: bool) -> list[Solution]:
        """The library's own choices, the best first."""
        library, vendor = self.library, self.library.vendor
        preference = library.create(self, "MatmulPreference")
        wishes = {"workspace": c_uint64(self.workspace_bytes), **vendor.preferences(self.gemm, any_reduction)}
        for attribute, value in wishes.items():
            library.set("MatmulPreference", preference, attribute, value)
        results, found = (vendor.result * count)(), c_int()
        arguments = (library.handle, self.operation, *self.layouts, preference, count, results, byref(found))
        library.call("MatmulAlgoGetHeuristic", *arguments)
        return [vendor.solution(self, each) for each in results[: found.value] if not each.state]

    def first_choice(self) -> Solution:
        """The solution that the library uses unless it is told otherwise."""
        if not (best := self.heuristic(1, any_reduction=False)):
            raise Unsupported("no kernel: the heuristic offers none")
        return best[0]

    def solutions(self, most: int) -> Iterator[Solution]:
        """Give the heuristic's best choices, and then all others. Some come twice."""
        yield from self.heuristic(min(most, MOST_FROM_THE_HEURISTIC), any_reduction=True)
        yield from self.library.vendor.further_solutions(self)

    def run(self, solution: Solution, addresses: Mapping[str, int], workspace: int, stream: int) -> None:
        """Queue one call of a solution. `addresses` has the operands by our names for them."""
        gemm, (alpha, beta) = self.gemm, map(byref, self.scalars)
        for attribute, name in self._pointers.items():
            self._set(attribute, c_void_p(addresses[name]))
        a, b, c, d = (
            (c_void_p(addresses[matrix.name]), layout)
            for matrix, layout in zip((gemm.a, gemm.b, gemm.c, gemm.d), self.layouts, strict=True)
        )
        self.library.call(
            "Matmul",
            *(self.library.handle, self.operation),
            c_void_p(addresses["alpha_vector"]) if "alpha_vector" in gemm.extras else alpha,
            *(*a, *b, beta),
            *(c if gemm.c.format is gemm.d.format else (None, c[1])),
            *(*d, byref(solution.algo), c_void_p(workspace), c_size_t(self.workspace_bytes), c_void_p(stream)),
        )

    def _layout(self, matrix: Matrix) -> c_void_p:
        library, by_rows = self.library, matrix is self.gemm.c and matrix.transposed
        shape = (matrix.cols, matrix.rows) if by_rows else (matrix.rows, matrix.cols)
        layout = library.create(
            self, "MatrixLayout", library.type_of(matrix.format), *map(c_uint64, shape), c_int64(matrix.ld)
        )
        if by_rows:
            library.set("MatrixLayout", layout, "order", c_int32(library.vendor.constants["row_major"]))
        if self.gemm.batch != 1:
            if self.gemm.batch >= 2**31:
                raise Unsupported("the library counts batches in 32 bits")
            library.set("MatrixLayout", layout, "batch", c_int32(self.gemm.batch))
            library.set("MatrixLayout", layout, "batch_stride", c_int64(matrix.batch_stride))
        return layout

    def _describe(self) -> None:
        gemm, vendor = self.gemm, self.library.vendor
        for which, matrix in (("first", gemm.a), ("second", gemm.b)):
            self._set(f"transpose_{which}", c_int32(vendor.constants["transposed" if matrix.transposed else "plain"]))
            if matrix.scale_mode not in ("none", "tensor"):
                self._set(f"scale_mode_{which}", c_int32(vendor.scale_modes[matrix.scale_mode, matrix.scale_swizzle]))
        if gemm.epilogue:
            self._set("epilogue", c_uint32(sum(vendor.epilogues[step] for step in gemm.epilogue)))
        if "clamp" in gemm.epilogue:
            self._set("clamp_low", ctypes.c_float(gemm.clamp[0]))
            self._set("clamp_high", ctypes.c_float(gemm.clamp[1]))
        if gemm.bias:
            self._set("bias_type", c_int32(self.library.type_of(gemm.bias)))
        if gemm.aux:
            self._set("aux_type", c_int32(self.library.type_of(gemm.aux)))
            self._set("aux_ld", c_int64(gemm.d.rows))
            self._set("aux_stride", c_int64(gemm.d.rows * gemm.d.cols))
        if gemm.fast_acc:
            self._set("fast_acc", c_int8(1))
        if "alpha_vector" in gemm.extras:
            self._set("pointer_mode", c_int32(vendor.constants["alpha_vector"]))
        for attribute in self._pointers:
            self._set(attribute, c_void_p(_ALIGNED))

    def _set(self, attribute: str, value: object) -> None:
        self.library.set("MatmulDesc", self.operation, attribute, value)


def _scalar(value: float, fmt: Format) -> Any:
    if fmt is F16:
        return ctypes.c_int16(int(F16.encode([value])[0]))
    return _SCALARS[fmt.name](int(value) if fmt.is_integer else value)

"""A matmul problem in the library's terms: column-major matrices, and vectors that run down the output's rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from kernelproof.errors import Unsupported
from kernelproof.numerics.formats import BF16, F32, F64, I32, Format
from kernelproof.ops.base import Problem
from kernelproof.ops.matmul.problem import Matmul
from kernelproof.ops.matmul.scaling import UNSCALED, Scaling

_MOST_ALIGNMENT_BYTES = 256
_MATRICES = {"a", "b", "c", "out"}
_VIEWS = {"broadcast_batch", "batch_middle"}

# One library's limits. Each key goes on from "the library", and its value says whether the problem runs into that.
Limits = Callable[[Matmul], Mapping[str, bool]]


@dataclass(frozen=True, slots=True)
class Matrix:
    name: str  # Our operand's.
    format: Format
    rows: int  # As it is stored.
    cols: int
    ld: int
    batch_stride: int
    transposed: bool  # For C: it is row-major.
    alignment_bytes: int
    scale_mode: str = "none"
    scale_swizzle: str = "none"

    @property
    def scale(self) -> str:
        return f"scale_{self.name}"


@dataclass(frozen=True, slots=True)
class Gemm:
    a: Matrix
    b: Matrix
    c: Matrix
    d: Matrix
    batch: int
    compute: str  # f64, f32, tf32, f16 or i32.
    scalar_format: Format
    alpha: float
    beta: float
    fast_acc: bool
    epilogue: frozenset[str]  # Of bias, relu, gelu, swish, clamp, aux, drelu, dgelu, bgrad, bgrada and bgradb.
    clamp: tuple[float, float]
    bias: Format | None
    aux: Format | None
    extras: frozenset[str]  # The problem's further operands.
    rounds_parts: bool  # The problem allows sums of parts of K in the output's type.

    @property
    def has_block_scales(self) -> bool:
        return any(matrix.scale_mode not in ("none", "tensor", "row") for matrix in (self.a, self.b))


def gemm_of(problem: Problem, limits: Limits) -> Gemm:
    """Put a problem in the terms of cuBLASLt and hipBLASLt, or raise Unsupported for one beyond their limits."""
    return column_major(problem, lambda matmul: _blas_limits(matmul, limits))


def column_major(problem: Problem, limits: Limits) -> Gemm:
    """Describe a problem by column-major matrices, or raise Unsupported for one beyond a library's limits.

    A row-major output is computed as its transpose, from the operands in the other order.
    """
    if not isinstance(problem, Matmul):
        raise Unsupported("the library has only matmuls without groups or integer weights")
    arithmetic, epilogue, operands = problem.arithmetic, problem.epilogue, problem.operands
    swapped, out = not problem.is_column_major("out"), arithmetic.out
    _refuse(problem, limits)
    sizes = {"a": (problem.m, problem.k), "b": (problem.k, problem.n), "c": (problem.m, problem.n)}

    def matrix(name: str, fmt: Format, scaling: Scaling = UNSCALED) -> Matrix:
        return _matrix(problem, name, sizes.get(name, sizes["c"]), fmt, scaling, swapped)

    first, second = map(matrix, "ab", arithmetic.dtypes, problem.scalings)
    c = matrix("c" if problem.c == "separate" else "out", out)
    summed = {"d": "bgrad", "a": "bgrada", "b": "bgradb"} | ({"a": "bgradb", "b": "bgrada"} if swapped else {})
    steps = {
        "bias": epilogue.adds_bias,
        "drelu" if epilogue.backward else "relu": epilogue.act == "relu",
        "dgelu" if epilogue.backward else "gelu": epilogue.act == "gelu_tanh",
        "swish": epilogue.act == "swish",
        "clamp": epilogue.act == "clamp",
        "aux": bool(epilogue.aux),
        summed.get(epilogue.dbias, ""): epilogue.dbias != "none",
    }
    compute = "tf32" if arithmetic.tf32 else "f32" if arithmetic.is_integer and out is F32 else arithmetic.acc.name
    return Gemm(
        *((second, first) if swapped else (first, second)),
        c,
        matrix("out", out),
        batch=problem.batch,
        compute=compute,
        scalar_format=I32 if out is I32 else F32 if arithmetic.is_integer else arithmetic.acc,
        alpha=arithmetic.alpha,
        beta=arithmetic.beta,
        fast_acc=arithmetic.fast_acc,
        epilogue=frozenset(name for name, used in steps.items() if used),
        clamp=epilogue.clamp,
        bias=epilogue.bias,
        aux=epilogue.aux,
        extras=frozenset(operands.keys() - _MATRICES),
        rounds_parts=arithmetic.narrowest.precision <= out.precision,
    )


def _matrix(problem: Matmul, name: str, size: tuple[int, int], fmt: Format, scaling: Scaling, swapped: bool) -> Matrix:
    operand, is_column_major, ld = problem.operands[name], problem.is_column_major(name), problem.steps(name).line
    rows, cols = size if is_column_major else size[::-1]
    batch_stride = operand.folded_strides[0]
    if scaling.packed:  # We count its bytes, and the library its values.
        ld, batch_stride = (size_bytes * 8 // fmt.bits for size_bytes in (ld, batch_stride))
    start_bytes = operand.offset * operand.format.itemsize | _MOST_ALIGNMENT_BYTES
    return Matrix(
        *(operand.name, fmt, rows, cols, ld, batch_stride),
        transposed=is_column_major == swapped,
        alignment_bytes=start_bytes & -start_bytes,
        scale_mode=scaling.mode,
        scale_swizzle=scaling.swizzle,
    )


def _refuse(problem: Matmul, limits: Limits) -> None:
    refusals = {
        "takes only matrices with a leading dimension": any(set(problem.views(name)) - _VIEWS for name in _MATRICES),
        f"does not accumulate in {problem.acc}": problem.acc is BF16 or (problem.acc is F64) != (problem.dtype is F64),
        **limits(problem),
    }
    for what in (text for text, holds in refusals.items() if holds):
        raise Unsupported(f"the library {what}")


def _blas_limits(problem: Matmul, limits: Limits) -> dict[str, bool]:
    """One library's limits, and those that cuBLASLt and hipBLASLt have in common."""
    epilogue, down = problem.epilogue, "m" if problem.is_column_major("out") else "n"
    has_vector = epilogue.adds_bias or epilogue.dbias == "d"
    return {
        "has no 2:4 sparsity": problem.sparse != "none",
        **limits(problem),
        "has dbias=d only with backward=1": epilogue.dbias == "d" and not epilogue.backward,
        "has a bias only along the output's contiguous axis": has_vector and epilogue.bias_axis != down,
        "has a vector of alphas only for a column-major output": problem.alpha_vector and down == "n",
    }

"""A matmul with 2:4 sparsity in the library's terms: matrices of one order, and vectors with a value for each row."""

import math
from dataclasses import dataclass, replace

from kernelproof.backends.blaslt.gemm import Gemm, Matrix, column_major
from kernelproof.numerics.formats import BF16, F16, F32, Format
from kernelproof.ops.base import Problem
from kernelproof.ops.matmul.problem import Matmul

_TYPES = ("f32", "f16", "bf16", "i32", "i8", "f8e4m3", "f8e5m2")


@dataclass(frozen=True, slots=True)
class Spmm:
    gemm: Gemm
    by_rows: bool  # All four matrices are row-major, and otherwise column-major.
    sparse: Matrix  # The GEMM's A or B.

    @property
    def has_beta_vector(self) -> bool:
        """Beside a vector of alphas, the library takes a scalar beta for zero."""
        return "alpha_vector" in self.gemm.extras and bool(self.gemm.beta)


def spmm_of(problem: Problem) -> Spmm:
    """Put a problem in the library's terms, or raise Unsupported for one that it cannot be told.

    The matrices are described in the output's order. Only for a bias along N is the transpose computed instead.
    """
    gemm = column_major(problem, _limits)
    assert isinstance(problem, Matmul)
    by_rows = gemm.a.name != ("b" if _has_bias_along_n(problem) else "a")
    a, b, c, d = (_aligned_in_each_batch(each, gemm.batch) for each in (gemm.a, gemm.b, gemm.c, gemm.d))
    if by_rows:  # The same memory, read as row-major, holds the transposes.
        a, b, c, d = (replace(each, rows=each.cols, cols=each.rows) for each in (b, a, c, d))
    c = replace(c, format=_format_of_c(problem))
    gemm = replace(gemm, a=a, b=b, c=c, d=d, compute=problem.acc.name, scalar_format=F32)
    return Spmm(gemm, by_rows, a if a.name == problem.sparse else b)


def _aligned_in_each_batch(matrix: Matrix, batch: int) -> Matrix:
    """The library holds the alignment that it is told against its needs, but not the batch stride."""
    stride_bytes = matrix.batch_stride * matrix.format.itemsize if batch > 1 else 0
    return replace(matrix, alignment_bytes=math.gcd(matrix.alignment_bytes, stride_bytes))


def _has_bias_along_n(problem: Matmul) -> bool:
    return problem.epilogue.adds_bias and problem.bias_axis == "n"


def _format_of_c(problem: Matmul) -> Format:
    """Beside an FP8 output, even a C that is not there has a wider type."""
    if problem.out.kind != "f8":
        return problem.out
    return F16 if problem.bias is F16 else BF16


def _limits(problem: Matmul) -> dict[str, bool]:
    """What the library has no argument for, or would misread. It refuses sizes and mixes of types by itself."""
    epilogue, out = problem.epilogue, problem.out
    bias = F32 if out.is_integer else _format_of_c(problem)
    has_scales = any(each.mode != "none" for each in problem.scalings) or epilogue.scale_c or epilogue.scale_d
    return {
        "has only matmuls with sparse=a or sparse=b": problem.sparse == "none",
        **{f"has no {fmt}": fmt.name not in _TYPES for fmt in (*problem.arithmetic.dtypes, out)},
        "prunes f32 to 1:2, and not to 2:4": problem.dtype is F32,
        "counts batches in 32 bits": problem.batch >= 2**31,
        "has scales only with blocks of 64 terms, or of 32 in FP4": has_scales,
        "always saturates FP8 outputs, and never other types": problem.saturate != (out.kind == "f8"),
        "has no C in FP8": problem.c != "none" and out.kind == "f8",
        "takes C only in the output's memory order": problem.is_column_major("c") != problem.is_column_major("out"),
        "has no aux, amax or dbias": bool(epilogue.aux) or epilogue.amax or epilogue.dbias != "none",
        f"has no {epilogue.act}": epilogue.act not in ("none", "relu", "clamp", "gelu_tanh"),
        "clamps only with a lower limit of 0": epilogue.act == "clamp" and epilogue.clamp[0] != 0,
        f"reads the bias of this output as {bias}": epilogue.bias not in (None, bias),
        "has a bias and a vector of alphas only along one axis": problem.alpha_vector and _has_bias_along_n(problem),
    }

"""A matmul in Triton, with any strides, scales for tensors or rows, a bias and ReLU. It serves as an example too."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.compiler import make_backend

from kernelproof.errors import Unsupported
from kernelproof.numerics.formats import BF16, E4M3, E5M2, F16, F32, I8, I32
from kernelproof.ops.base import Problem
from kernelproof.ops.matmul.problem import Matmul
from kernelproof.ops.variant import Variant

_TILES = [(64, 64, 32, 4), (16, 64, 64, 4), (128, 128, 32, 8)]  # M, N, K and warps.
_OPERANDS = {"a", "b", "c", "out", "scale_a", "scale_b", "bias"}


@triton.jit
def _tile(pointer, batch, rows, cols, strides):  # type: ignore[no-untyped-def]  # Triton evaluates annotations.
    """Offsets have 64 bits, since an operand may have more than 2^31 elements."""
    return pointer + batch * strides[0] + rows[:, None] * strides[1] + cols[None, :] * strides[2]


@triton.autotune(  # type: ignore[untyped-decorator]
    [triton.Config({"TILE_M": m, "TILE_N": n, "TILE_K": k}, num_warps=warps) for m, n, k, warps in _TILES],
    key=["m", "n", "k"],
)
@triton.jit  # type: ignore[untyped-decorator]
def matmul_kernel(  # type: ignore[no-untyped-def]
    a, b, c, out, scale_a, scale_b, bias,
    a_strides, b_strides, c_strides, out_strides, scale_a_strides, scale_b_strides, bias_strides,
    m, n, k, alpha, beta,
    ACC: tl.constexpr, PRECISION: tl.constexpr, RELU: tl.constexpr,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    # One axis of the grid holds all tiles, as the others end at 65535.
    tile, down, across = tl.program_id(0).to(tl.int64), tl.cdiv(m, TILE_M), tl.cdiv(n, TILE_N)
    batch = tile // across // down
    rows = tile // across % down * TILE_M + tl.arange(0, TILE_M)
    cols = tile % across * TILE_N + tl.arange(0, TILE_N)
    inner = tl.arange(0, TILE_K).to(tl.int64)
    total = tl.zeros((TILE_M, TILE_N), ACC)
    for start in range(0, k, TILE_K):
        terms = start + inner
        x = tl.load(_tile(a, batch, rows, terms, a_strides), (rows[:, None] < m) & (terms[None, :] < k), other=0.0)
        y = tl.load(_tile(b, batch, terms, cols, b_strides), (terms[:, None] < k) & (cols[None, :] < n), other=0.0)
        # Hopper's FP8 units keep 14 bits, so their sums move to f32 after each tile.
        total = tl.dot(x, y, total, input_precision=PRECISION, max_num_imprecise_acc=TILE_K, out_dtype=ACC)
    inside = (rows[:, None] < m) & (cols[None, :] < n)
    if scale_a is not None:
        total *= tl.load(_tile(scale_a, batch, rows, cols, scale_a_strides), inside)
    if scale_b is not None:
        total *= tl.load(_tile(scale_b, batch, rows, cols, scale_b_strides), inside)
    total *= alpha
    if c is not None:
        total += beta * tl.load(_tile(c, batch, rows, cols, c_strides), inside).to(ACC)
    if bias is not None:
        total += tl.load(_tile(bias, batch, rows, cols, bias_strides), inside).to(ACC)
    if RELU:
        total = tl.maximum(total, 0)
    tl.store(_tile(out, batch, rows, cols, out_strides), total.to(out.dtype.element_ty), inside)


# Tuning launches a kernel many times, and each launch would add to C again.
_in_place_kernel = triton.autotune(matmul_kernel.configs, matmul_kernel.keys, restore_value=["out"])(matmul_kernel.fn)


def variant_for(problem: Problem, on_gpu: bool) -> Variant:
    if not isinstance(problem, Matmul) or problem.sparse != "none":
        raise Unsupported("the triton backend has only a plain matmul")
    _refuse(problem, on_gpu)
    arithmetic, along_m = problem.arithmetic, problem.epilogue.bias_axis == "m"
    batch, m, n = shape = problem.output.folded_shape
    whole = problem.dtype is I8
    number = int if whole else float
    kernel = _in_place_kernel if problem.in_place else matmul_kernel

    def matmul(a: Tensor, b: Tensor, *, out: Tensor, **given: Any) -> None:
        if along_m:
            given["bias"] = given["bias"][:, None]
        if not arithmetic.beta:  # C must not be read.
            given.pop("c", None)
        addends = {name: given[name].expand(shape) for name in _OPERANDS & set(given)}
        tensors = {"a": a.expand(batch, m, -1), "b": b.expand(batch, -1, n), "out": out.expand(shape), **addends}
        if out.numel():
            kernel[lambda tiles: (batch * triton.cdiv(m, tiles["TILE_M"]) * triton.cdiv(n, tiles["TILE_N"]),)](
                **{name: tensors.get(name) for name in _OPERANDS},
                **{f"{name}_strides": tensors[name].stride() if name in tensors else None for name in _OPERANDS},
                **{"m": m, "n": n, "k": problem.k, "alpha": number(arithmetic.alpha), "beta": number(arithmetic.beta)},
                ACC=tl.int32 if whole else tl.float32,
                PRECISION="tf32" if arithmetic.tf32 else "ieee",
                RELU=problem.epilogue.act == "relu",
            )

    return Variant(matmul)


def _has_tf32() -> bool:
    """Triton's compiler takes TF32 for no AMD chip but gfx942."""
    compiler = make_backend(triton.runtime.driver.active.get_current_target())
    # Triton warns unless it is told about fusion, which has no bearing here.
    return "tf32" in compiler.parse_options({"enable_fp_fusion": True}).allowed_dot_input_precisions


def _refuse(problem: Matmul, on_gpu: bool) -> None:
    arithmetic, epilogue = problem.arithmetic, problem.epilogue
    types = {*arithmetic.dtypes, arithmetic.out, epilogue.bias}
    if not on_gpu and not triton.knobs.runtime.interpret:
        raise Unsupported("on the CPU, Triton needs TRITON_INTERPRET=1")
    if on_gpu and arithmetic.tf32 and not _has_tf32():
        raise Unsupported("Triton has no TF32 for this chip")
    if not on_gpu and BF16 in types:
        raise Unsupported("Triton's interpreter gets bf16 wrong")
    floating = set(arithmetic.dtypes) <= {E4M3, E5M2} or (
        problem.dtype in (F32, F16, BF16) and problem.dtype_b is problem.dtype
    )
    if not (
        (floating and arithmetic.out in (F32, F16, BF16) and arithmetic.acc.precision <= 24) or arithmetic.out is I32
    ):
        raise Unsupported("the triton backend multiplies f32, f16, bf16 or OCP FP8 to f32, f16 or bf16, and i8 to i32")
    if (
        not {operand.name for operand in (*problem.inputs, *problem.outputs)} <= _OPERANDS
        or any(scaling.block for scaling in problem.scalings)
        or epilogue.act not in ("none", "relu")
        or problem.saturate
    ):
        raise Unsupported("the triton backend has scales for tensors and rows, a bias and ReLU, and no other epilogue")
    if not arithmetic.alpha:
        raise Unsupported("the triton backend does not skip the product when alpha=0")

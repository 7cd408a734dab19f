"""The library call that does the most of a matmul. Where a call is given `out`, it writes there."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from kernelproof.devices.torch_device import torch_dtype
from kernelproof.errors import Unsupported
from kernelproof.numerics.formats import BF16, E4M3, F16, F32, F64, I8, I32, Format, Specials
from kernelproof.ops.matmul import torch_epilogue
from kernelproof.ops.matmul.problem import Matmul
from kernelproof.ops.matmul.scaling import TILE
from kernelproof.ops.matmul.torch_block_scales import block_scales_for_torch
from kernelproof.ops.matmul.torch_epilogue import finisher, steps_of
from kernelproof.ops.torch_call import Allowed, Forward, Quoted, Tensors, TorchCall

_SPARSE_OUTPUTS = {F16: (F16,), BF16: (BF16,), I8: (I8, I32, F16, BF16), E4M3: (F16, BF16, F32)}


@dataclass(frozen=True, slots=True)
class _LibraryCall:
    """One call of a torch function, which may do only a part of the problem."""

    run: Callable[..., Tensor]  # Takes the tensors, and keywords for torch.
    format: Format  # Of its result.
    left: set[str]  # The steps that it does not do.


def torch_call(problem: Matmul, on_gpu: bool) -> TorchCall:
    if problem.sparse != "none":
        return _sparse(problem, on_gpu)
    arithmetic = problem.arithmetic
    choose = _integer if problem.dtype.is_integer else _scaled if problem.dtype.itemsize == 1 else _plain
    call = choose(problem, steps_of(problem), on_gpu)
    run, in_place = call.run, bool(problem.in_place)
    whole = not call.left and call.format is arithmetic.out
    if not whole and (arithmetic.out.is_integer or (arithmetic.out is E4M3 and not problem.saturate)):
        raise Unsupported(f"torch cannot round to {arithmetic.out} as this problem asks")
    if any(
        scaling.block and f"scale_{side}" in call.left for side, scaling in zip("ab", problem.scalings, strict=True)
    ):
        raise Unsupported("torch has block scales only for FP8 and packed FP4")
    finish = None if whole else finisher(problem, call.left, torch_dtype(arithmetic.working))

    def forward(t: Tensors) -> dict[str, Tensor]:
        if "out" in t:
            return {"out": run(t, out=t["out"])}
        found = finish(run(t), t) if finish else {"out": run(t)}
        return {**found, "out": t["c"].copy_(found["out"])} if in_place else found

    # Only a matmul's data has subnormals for the CPU's bf16 instructions to flush.
    allowed = replace(Allowed.by(arithmetic), flushing_bf16=problem.dtype is not BF16 or arithmetic.may_flush)
    is_narrow = problem.dtype.kind in ("f8", "f4")
    return TorchCall(forward, allowed, whole, checks_arguments=is_narrow, epilogue_file=torch_epilogue.__file__)


def _sparse(problem: Matmul, on_gpu: bool) -> TorchCall:
    if not on_gpu:
        raise Unsupported("torch has semi-structured sparse tensors only on a GPU")
    dtype, out = problem.dtype, problem.out
    if problem.dtype_b is not dtype or out not in _SPARSE_OUTPUTS.get(dtype, ()) or problem.acc is F64:
        raise Unsupported(
            f"torch has no 2:4 product of {dtype} and {problem.dtype_b} with out={out} and acc={problem.acc}"
        )
    if problem.batch != 1 or steps_of(problem) or problem.in_place or problem.saturate:
        raise Unsupported("torch's sparse tensors are called only for a plain product, with no batch")
    sparse_size, dense_size = (problem.m, problem.n) if problem.sparse == "a" else (problem.n, problem.m)
    step = 32 // dtype.itemsize
    if sparse_size % step or problem.k % step or not (problem.output.size and problem.k):
        raise Unsupported(f"torch needs both sizes of a sparse matrix to be multiples of {step}, and no empty operand")
    forward = Quoted(sparse_mm, {"side": problem.sparse})
    if dtype.itemsize == 1:
        if dense_size % 16:
            raise Unsupported("torch needs both sizes of a dense 8-bit matrix to be multiples of 16")
        forward = Quoted(narrow_sparse_mm, {"side": problem.sparse, "out": None if out is I8 else torch_dtype(out)})
    refusal = "a sparse tensor is made outside of a compiled graph"
    return TorchCall(forward, Allowed.by(problem.arithmetic), checks_arguments=True, inductor_refusal=refusal)


def sparse_mm(t: dict[str, torch.Tensor], side: str) -> dict[str, torch.Tensor]:
    compress = torch.sparse.to_sparse_semi_structured
    if side == "a":
        return {"out": torch.mm(compress(t["a"].contiguous()), t["b"])}
    return {"out": torch.nn.functional.linear(t["a"], compress(t["b"].t().contiguous()))}


def narrow_sparse_mm(t: dict[str, torch.Tensor], side: str, out: torch.dtype | None) -> dict[str, torch.Tensor]:
    """Only this function takes an output's type. With 8-bit inputs, K must be the contiguous axis of both."""
    sparse, dense = (t["a"], t["b"].t()) if side == "a" else (t["b"].t(), t["a"])
    compressed = torch._cslt_compress(sparse.contiguous())
    found = torch._cslt_sparse_mm(compressed, dense.contiguous().t(), out_dtype=out, transpose_result=side == "b")
    return {"out": found}


def _plain(problem: Matmul, steps: set[str], on_gpu: bool) -> _LibraryCall:
    arithmetic, epilogue = problem.arithmetic, problem.epilogue
    dtype, alpha, beta = problem.dtype, arithmetic.alpha, arithmetic.beta
    if problem.dtype_b is not dtype:
        raise Unsupported(f"torch does not multiply {dtype} by {problem.dtype_b}")
    if arithmetic.acc is F64 and dtype is not F64:
        raise Unsupported(f"torch does not add {dtype} values in f64")
    product, add = (torch.bmm, torch.baddbmm) if problem.batch != 1 else (torch.mm, torch.addmm)
    narrow, same = dtype in (F16, BF16), arithmetic.out is dtype
    if same and epilogue.bias is dtype and epilogue.bias_axis == "n" and "bias" in steps:
        if steps <= {"alpha", "bias"}:
            return _LibraryCall(lambda t, **to: add(t["bias"], t["a"], t["b"], alpha=alpha, **to), dtype, set())
        # Where it cannot fuse, it rounds before GELU.
        gelu = epilogue.act == ("gelu_tanh" if on_gpu else "gelu") and (not narrow or arithmetic.partials is dtype)
        if steps == {"bias", "act"} and problem.batch == 1 and (gelu or epilogue.act == "relu"):
            fused = torch._addmm_activation
            return _LibraryCall(lambda t, **to: fused(t["bias"], t["a"], t["b"], use_gelu=gelu, **to), dtype, set())
    simple = steps <= {"alpha", "c"}
    if simple and not same and not (narrow and arithmetic.out is F32):
        raise Unsupported(f"torch has no matmul from {dtype} to {arithmetic.out}")
    widens = narrow and not (same and (simple or arithmetic.partials is dtype))
    if widens and not on_gpu:
        raise Unsupported(f"torch multiplies {dtype} to f32 only on a GPU")
    keywords: dict[str, Any] = {"out_dtype": torch.float32} if widens else {}
    result = F32 if widens else dtype
    if not (simple and steps):
        return _LibraryCall(lambda t, **to: product(t["a"], t["b"], **keywords, **to), result, steps)
    unread = torch_dtype(result)

    def with_scalars(t: Tensors, **to: Any) -> Tensor:
        c = t["c"] if "c" in t else t["out"] if "out" in t else t["a"].new_zeros((), dtype=unread)
        return add(c, t["a"], t["b"], alpha=alpha, beta=beta, **keywords, **to)

    return _LibraryCall(with_scalars, result, set())


def _integer(problem: Matmul, steps: set[str], on_gpu: bool) -> _LibraryCall:
    if problem.batch != 1 or (problem.arithmetic.out is I32 and steps):
        raise Unsupported("torch multiplies i8 to i32 only with no batch, alpha or C")
    _, rows, cols = problem.output.folded_strides
    if problem.arithmetic.out is I32 and ((problem.m > 1 and rows != problem.n) or (problem.n > 1 and cols != 1)):
        raise Unsupported("torch multiplies i8 only into a contiguous output")
    if on_gpu and (problem.m <= 16 or not problem.k or not problem.n or problem.k % 8 or problem.n % 8):
        raise Unsupported("on a GPU, torch multiplies i8 only for m > 16, with k and n multiples of 8")
    return _LibraryCall(lambda t, **to: torch._int_mm(t["a"], t["b"], **to), I32, steps)


def _scaled(problem: Matmul, steps: set[str], on_gpu: bool) -> _LibraryCall:
    arithmetic, epilogue = problem.arithmetic, problem.epilogue
    out, fast = arithmetic.out, arithmetic.fast_acc
    packed = all(
        fmt.kind == "f4" and each.packed for fmt, each in zip(arithmetic.dtypes, problem.scalings, strict=True)
    )
    if not (arithmetic.is_fp8 or packed) or problem.batch != 1 or arithmetic.acc is F64 or out is F64:
        raise Unsupported("torch's _scaled_mm takes two FP8 or two packed FP4 matrices, with no batch and no f64")
    if on_gpu and not torch.version.hip and any(fmt.specials is Specials.FNUZ for fmt in (*arithmetic.dtypes, out)):
        raise Unsupported("cuBLAS has no FNUZ types")
    if on_gpu and (problem.k % 16 or problem.n % 16):
        raise Unsupported("on a GPU, torch's _scaled_mm needs k and n to be multiples of 16")
    done = {"scale_a", "scale_b"}
    if epilogue.bias_axis == "n" and epilogue.bias in (F16, BF16) and (epilogue.bias is out or out.kind == "f8"):
        done.add("bias")
    if out.kind == "f8" and problem.saturate and (on_gpu or out is E4M3):  # The CPU saturates only E4M3.
        done |= {"saturate", "scale_d"}
    if not steps <= done or (out.kind == "f8" and "saturate" not in done):
        done, out = {"scale_a", "scale_b"}, out if arithmetic.partials is out and out.itemsize > 1 else F32
    bias, scale_d, result = "bias" in done & steps, "scale_d" in done & steps, torch_dtype(out)
    resized = block_scales_for_torch(problem) if on_gpu else None
    by_block = [each.mode == "1x128" for each in problem.scalings]

    def scaled(t: Tensors, **to: Any) -> Tensor:
        first, second = (
            t[name] if name in t else t["a"].new_ones((), dtype=torch.float32) for name in ("scale_a", "scale_b")
        )
        # torch wants these with their free axis contiguous.
        first = first.t().contiguous().t() if by_block[0] else first
        second = second.contiguous() if by_block[1] else second
        if resized:
            first, second = resized(first, second)
        # The CPU divides by scale_result, and a GPU multiplies.
        last = (t["scale_d"] if on_gpu else t["scale_d"].reciprocal()) if scale_d else None
        return torch._scaled_mm(t["a"], t["b"], first, second, t["bias"] if bias else None, last, result, fast, **to)

    return _LibraryCall(scaled, out, steps - done)


def reference(problem: Matmul) -> Forward:
    """The whole matmul on fp64 tensors, for a script."""
    scalings = dict(zip("ab", problem.scalings, strict=True))
    if any(each.packed or each.swizzle != "none" for each in scalings.values()) or not problem.alpha:
        raise Unsupported
    if any(fmt.kind in ("f6", "f4") for fmt in problem.arithmetic.dtypes):  # torch has them as bytes.
        raise Unsupported
    blocked = {side: each for side, each in scalings.items() if each.block}
    finish = finisher(problem, steps_of(problem) - {f"scale_{side}" for side in blocked}, torch.float64, rounds=False)

    def forward(t: Tensors) -> dict[str, Tensor]:
        factors = {side: t[side] for side in "ab"}
        for side, scaling in blocked.items():
            free, along = (-2, -1) if side == "a" else (-1, -2)
            scales = t[f"scale_{side}"].repeat_interleave(scaling.block, along).narrow(along, 0, problem.k)
            if scaling.mode == "128x128":
                scales = scales.repeat_interleave(TILE, free).narrow(free, 0, problem.m if side == "a" else problem.n)
            factors[side] = factors[side] * scales
        return finish(factors["a"] @ factors["b"], t)

    return forward

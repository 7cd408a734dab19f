"""The library call that does the most of a matmul. Where a call is given `out`, it writes there."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernelproof.backends.pytorch.epilogue import finisher, steps_of
from kernelproof.backends.pytorch.layers import Forward, Tensors
from kernelproof.devices.torch_device import torch_dtype
from kernelproof.errors import Unsupported
from kernelproof.numerics.formats import BF16, E4M3, F16, F32, F64, I32, Format, Specials
from kernelproof.ops.matmul.grouped import GroupedMatmul
from kernelproof.ops.matmul.problem import Matmul


@dataclass(frozen=True, slots=True)
class _Call:
    run: Callable[..., Tensor]  # Takes the tensors, and keywords for torch.
    format: Format  # Of its result.
    left: set[str]  # The steps that it does not do.


def matmul(problem: Matmul, *, on_gpu: bool) -> tuple[Forward, bool]:
    """And whether it can write into `out`."""
    arithmetic = problem.arithmetic
    choose = _integer if arithmetic.dtype.is_integer else _scaled if arithmetic.dtype.itemsize == 1 else _plain
    call = choose(problem, steps_of(problem), on_gpu)
    run, in_place = call.run, bool(problem.in_place)
    whole = not call.left and call.format is arithmetic.out
    if not whole and (arithmetic.out.is_integer or (arithmetic.out is E4M3 and not arithmetic.saturate)):
        raise Unsupported(f"torch has no such way to round to {arithmetic.out}")
    if any(
        scaling.block and f"scale_{side}" in call.left for side, scaling in zip("ab", arithmetic.scalings, strict=True)
    ):
        raise Unsupported("torch has block scales only for FP8 and packed FP4")
    finish = None if whole else finisher(problem, call.left, torch_dtype(arithmetic.working))

    def forward(t: Tensors) -> dict[str, Tensor]:
        if "out" in t:
            return {"out": run(t, out=t["out"])}
        found = finish(run(t), t) if finish else {"out": run(t)}
        return {**found, "out": t["c"].copy_(found["out"])} if in_place else found

    return forward, whole


def _plain(problem: Matmul, steps: set[str], on_gpu: bool) -> _Call:
    arithmetic, epilogue = problem.arithmetic, problem.epilogue
    dtype, alpha, beta = arithmetic.dtype, arithmetic.alpha, arithmetic.beta
    if arithmetic.dtype_b:
        raise Unsupported(f"torch does not multiply {dtype} by {arithmetic.dtype_b}")
    if arithmetic.acc is F64 and dtype is not F64:
        raise Unsupported(f"torch does not add {dtype} values in f64")
    product, add = (torch.bmm, torch.baddbmm) if problem.batched else (torch.mm, torch.addmm)
    narrow, same = dtype in (F16, BF16), arithmetic.out is dtype
    if same and epilogue.bias is dtype and epilogue.bias_axis == "n" and "bias" in steps:
        if steps <= {"alpha", "bias"}:
            return _Call(lambda t, **to: add(t["bias"], t["a"], t["b"], alpha=alpha, **to), dtype, set())
        # Where it cannot fuse, it rounds before GELU.
        gelu = epilogue.act == ("gelu_tanh" if on_gpu else "gelu") and (not narrow or arithmetic.partials is dtype)
        if steps == {"bias", "act"} and not problem.batched and (gelu or epilogue.act == "relu"):
            fused = torch._addmm_activation
            return _Call(lambda t, **to: fused(t["bias"], t["a"], t["b"], use_gelu=gelu, **to), dtype, set())
    simple = steps <= {"alpha", "c"}
    if simple and not same and not (narrow and arithmetic.out is F32):
        raise Unsupported(f"torch has no matmul from {dtype} to {arithmetic.out}")
    widens = narrow and not (same and (simple or arithmetic.partials is dtype))
    if widens and not on_gpu:
        raise Unsupported(f"torch multiplies {dtype} to f32 only on a GPU")
    keywords: dict[str, Any] = {"out_dtype": torch.float32} if widens else {}
    result = F32 if widens else dtype
    if not (simple and steps):
        return _Call(lambda t, **to: product(t["a"], t["b"], **keywords, **to), result, steps)
    unread = torch_dtype(result)

    def with_scalars(t: Tensors, **to: Any) -> Tensor:
        c = t["c"] if "c" in t else t["out"] if "out" in t else t["a"].new_zeros((), dtype=unread)
        return add(c, t["a"], t["b"], alpha=alpha, beta=beta, **keywords, **to)

    return _Call(with_scalars, result, set())


def _integer(problem: Matmul, steps: set[str], on_gpu: bool) -> _Call:
    if problem.batched or (problem.arithmetic.out is I32 and steps):
        raise Unsupported("torch multiplies i8 to i32 only with no batch, alpha or C")
    _, rows, cols = problem.output.strides
    if problem.arithmetic.out is I32 and ((problem.m > 1 and rows != problem.n) or (problem.n > 1 and cols != 1)):
        raise Unsupported("torch multiplies i8 only into a contiguous output")
    if on_gpu and (problem.m <= 16 or not problem.k or not problem.n or problem.k % 8 or problem.n % 8):
        raise Unsupported("on a GPU, torch multiplies i8 only for m > 16, with k and n multiples of 8")
    return _Call(lambda t, **to: torch._int_mm(t["a"], t["b"], **to), I32, steps)


def _scaled(problem: Matmul, steps: set[str], on_gpu: bool) -> _Call:
    arithmetic, epilogue = problem.arithmetic, problem.epilogue
    out, fast = arithmetic.out, arithmetic.fast_acc
    packed = all(
        fmt.kind == "f4" and each.packed for fmt, each in zip(arithmetic.dtypes, arithmetic.scalings, strict=True)
    )
    if not (arithmetic.is_fp8 or packed) or problem.batched or arithmetic.acc is F64 or out is F64:
        raise Unsupported("torch's _scaled_mm takes two FP8 or two packed FP4 matrices, with no batch and no f64")
    if on_gpu and not torch.version.hip and any(fmt.specials is Specials.FNUZ for fmt in (*arithmetic.dtypes, out)):
        raise Unsupported("cuBLAS has no FNUZ types")
    if on_gpu and (problem.k % 16 or problem.n % 16):
        raise Unsupported("on a GPU, torch's _scaled_mm needs k and n to be multiples of 16")
    done = {"scale_a", "scale_b"}
    if epilogue.bias_axis == "n" and epilogue.bias in (F16, BF16) and (epilogue.bias is out or out.kind == "f8"):
        done.add("bias")
    if out.kind == "f8" and arithmetic.saturate and (on_gpu or out is E4M3):  # The CPU saturates only E4M3.
        done |= {"saturate", "scale_d"}
    if not steps <= done or (out.kind == "f8" and "saturate" not in done):
        done, out = {"scale_a", "scale_b"}, out if arithmetic.partials is out and out.itemsize > 1 else F32
    bias, scale_d, result = "bias" in done & steps, "scale_d" in done & steps, torch_dtype(out)
    by_block = [each.mode == "1x128" for each in arithmetic.scalings]

    def scaled(t: Tensors, **to: Any) -> Tensor:
        first, second = (
            t[name] if name in t else t["a"].new_ones((), dtype=torch.float32) for name in ("scale_a", "scale_b")
        )
        # torch wants these with their free axis contiguous.
        first = first.t().contiguous().t() if by_block[0] else first
        second = second.contiguous() if by_block[1] else second
        # The CPU divides by scale_result, and a GPU multiplies.
        last = (t["scale_d"] if on_gpu else t["scale_d"].reciprocal()) if scale_d else None
        return torch._scaled_mm(t["a"], t["b"], first, second, t["bias"] if bias else None, last, result, fast, **to)

    return _Call(scaled, out, steps - done)


def grouped(problem: GroupedMatmul, *, on_gpu: bool) -> Forward:
    if problem.out is not problem.dtype:
        raise Unsupported("torch's _grouped_mm keeps the type of its inputs")
    along_memory = problem.layout[0] == "t" if problem.group_axis == "m" else problem.layout != "tn"
    if on_gpu and problem.dtype is BF16 and along_memory and any(size % 8 for size in problem.groups[:-1]):
        # It asserts this in the kernel, which costs the process its GPU.
        raise Unsupported("on a GPU, torch's _grouped_mm needs each group to start at a multiple of 16 bytes")
    return lambda t: {"out": torch._grouped_mm(t["a"], t["b"], t["offsets"])}

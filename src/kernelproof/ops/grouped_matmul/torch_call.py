"""A grouped matmul in torch."""

import torch
from torch import Tensor

from kernelproof.errors import Unsupported
from kernelproof.numerics.formats import BF16, E4M3, E4M3_FNUZ
from kernelproof.ops.grouped_matmul.problem import BLOCK, BLOCK_MODES, GroupedMatmul
from kernelproof.ops.torch_call import Allowed, Forward, Tensors, TorchCall


def torch_call(problem: GroupedMatmul, on_gpu: bool) -> TorchCall:
    if problem.arithmetic.is_fp8:
        return _scaled(problem, on_gpu)
    if problem.out is not problem.dtype:
        raise Unsupported("torch's _grouped_mm keeps the type of its inputs")
    along_memory = problem.layout[0] == "t" if problem.group_axis == "m" else problem.layout != "tn"
    if on_gpu and problem.dtype is BF16 and along_memory and any(size % 8 for size in problem.groups[:-1]):
        # It asserts this in the kernel, which costs the process its GPU.
        raise Unsupported("on a GPU, torch's _grouped_mm needs each group to start at a multiple of 16 bytes")

    def forward(t: Tensors) -> dict[str, Tensor]:
        return {"out": torch._grouped_mm(t["a"], t["b"], t["offsets"])}

    return TorchCall(forward, Allowed.by(problem.arithmetic), checks_arguments=True)


def _scaled(problem: GroupedMatmul, on_gpu: bool) -> TorchCall:
    if not on_gpu:
        raise Unsupported("torch has _scaled_grouped_mm only on a GPU")
    types = (E4M3, E4M3_FNUZ) if torch.version.hip else (E4M3,)
    if problem.dtype not in types or problem.dtype_b is not problem.dtype or problem.out is not BF16:
        raise Unsupported("torch's _scaled_grouped_mm multiplies E4M3 to bf16")
    if (problem.scale, problem.scale_b, problem.layout) != ("row", "row", "nt"):
        raise Unsupported("torch's _scaled_grouped_mm needs scale=row and layout=nt")
    lengths = problem.groups if problem.group_axis == "k" else (problem.k,)
    if problem.n % 16 or any(length % 16 for length in lengths):  # Its kernel asserts this of the groups.
        raise Unsupported("torch's _scaled_grouped_mm needs n, and k of each group, to be multiples of 16")

    def forward(t: Tensors) -> dict[str, Tensor]:
        first, second = t["scale_a"].flatten().contiguous(), t["scale_b"].flatten(int(problem.group_axis == "m"))
        operands = t["a"], t["b"], first, second.contiguous(), t["offsets"]
        return {"out": torch._scaled_grouped_mm(*operands, out_dtype=torch.bfloat16, use_fast_accum=problem.fast_acc)}

    return TorchCall(forward, Allowed.by(problem.arithmetic), checks_arguments=True)


def reference(problem: GroupedMatmul) -> Forward:
    def expanded(t: Tensors, name: str, k_axis: int) -> Tensor:
        scales, mode = t[name], problem.scale_modes[name]
        if mode in BLOCK_MODES:
            scales = scales.repeat_interleave(BLOCK, k_axis).narrow(k_axis, 0, problem.k)
        return scales.repeat_interleave(BLOCK, 2).narrow(2, 0, problem.n) if mode == "128x128" else scales

    def forward(t: Tensors) -> dict[str, Tensor]:
        a, b, parts, start = t["a"], t["b"], [], 0
        if problem.group_axis == "m":
            a = a * expanded(t, "scale_a", 1) if "scale_a" in t else a
            b = b * expanded(t, "scale_b", 1) if "scale_b" in t else b
        for group, size in enumerate(problem.groups):
            if problem.group_axis == "m":
                parts.append(a.narrow(0, start, size) @ b[group])
            else:
                parts.append(a.narrow(1, start, size) @ b.narrow(0, start, size))
            start += size
        if problem.group_axis == "m":
            return {"out": torch.cat(parts)}
        out = torch.stack(parts)
        for name in problem.scale_modes:
            out = out * t[name]
        return {"out": out}

    return forward

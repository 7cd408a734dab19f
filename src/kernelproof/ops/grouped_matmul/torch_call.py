"""A grouped matmul in torch."""

import torch
from torch import Tensor

from kernelproof.errors import Unsupported
from kernelproof.numerics.formats import BF16
from kernelproof.ops.grouped_matmul.problem import GroupedMatmul
from kernelproof.ops.torch_call import Allowed, Forward, Tensors, TorchCall


def torch_call(problem: GroupedMatmul, on_gpu: bool) -> TorchCall:
    if problem.out is not problem.dtype:
        raise Unsupported("torch's _grouped_mm keeps the type of its inputs")
    along_memory = problem.layout[0] == "t" if problem.group_axis == "m" else problem.layout != "tn"
    if on_gpu and problem.dtype is BF16 and along_memory and any(size % 8 for size in problem.groups[:-1]):
        # It asserts this in the kernel, which costs the process its GPU.
        raise Unsupported("on a GPU, torch's _grouped_mm needs each group to start at a multiple of 16 bytes")

    def forward(t: Tensors) -> dict[str, Tensor]:
        return {"out": torch._grouped_mm(t["a"], t["b"], t["offsets"])}

    return TorchCall(forward, Allowed.by(problem.arithmetic), checks_arguments=True)


def reference(problem: GroupedMatmul) -> Forward:
    def forward(t: Tensors) -> dict[str, Tensor]:
        parts, start = [], 0
        for group, size in enumerate(problem.groups):
            if problem.group_axis == "m":
                parts.append(t["a"].narrow(0, start, size) @ t["b"][group])
            else:
                parts.append(t["a"].narrow(1, start, size) @ t["b"].narrow(0, start, size))
            start += size
        return {"out": torch.cat(parts) if problem.group_axis == "m" else torch.stack(parts)}

    return forward

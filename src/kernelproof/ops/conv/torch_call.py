"""A convolution in torch, as a model calls it."""

import torch

from kernelproof.errors import Unsupported
from kernelproof.ops.conv.problem import Conv
from kernelproof.ops.torch_call import Allowed, TorchCall


def torch_call(problem: Conv, on_gpu: bool) -> TorchCall:
    if problem.tf32 and on_gpu and torch.version.hip:
        raise Unsupported("on ROCm, torch does not ask MIOpen for TF32, so this would check the plain f32 kernel")
    kind = "conv_transpose" if problem.transposed else "conv"
    function = getattr(torch, f"{kind}{len(problem.size)}d")
    settings = {name: value for name, value in problem.scalars.items() if name != "transposed"}
    return TorchCall(
        lambda t: {"out": function(t["x"], t["w"], t.get("bias"), **settings)}, Allowed.by(problem.arithmetic)
    )

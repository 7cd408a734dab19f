"""Attention, convolution and the norms, as a model calls them."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right

from kernelproof.errors import Unsupported
from kernelproof.numerics.formats import F32, F64
from kernelproof.ops.attention.problem import Attention
from kernelproof.ops.conv.problem import Conv
from kernelproof.ops.norm.problem import BatchNorm, GroupNorm, LayerNorm, Norm

Tensors = Mapping[str, Tensor]
Forward = Callable[[Tensors], dict[str, Tensor]]


def attention(problem: Attention) -> Forward:
    if problem.causal != "0" and problem.mask != "none":
        raise Unsupported("torch's attention takes a mask or is causal, and not both")
    causal = problem.reach == 0
    lower_right = causal_lower_right(problem.len, problem.kv_len) if problem.reach else None
    grouped = problem.kv_heads != problem.heads and not problem.broadcast
    scale = problem.scale

    def forward(t: Tensors) -> dict[str, Tensor]:
        out = functional.scaled_dot_product_attention(
            t["q"], t["k"], t["v"], t.get("mask", lower_right), is_causal=causal, scale=scale, enable_gqa=grouped
        )
        return {"out": out}

    return forward


def conv(problem: Conv, *, on_gpu: bool) -> Forward:
    if problem.tf32 and on_gpu and torch.version.hip:
        raise Unsupported("on ROCm, torch does not ask MIOpen for TF32, so this would check the plain f32 kernel")
    function = getattr(torch, f"conv{'_transpose' * problem.transposed}{len(problem.size)}d")
    settings = {name: value for name, value in problem.scalars.items() if name != "transposed"}
    return lambda t: {"out": function(t["x"], t["w"], t.get("bias"), **settings)}


def norm(problem: Norm, *, on_gpu: bool) -> Forward:
    if problem.params is not problem.dtype and (problem.weight or problem.bias or isinstance(problem, BatchNorm)):
        mixes = isinstance(problem, BatchNorm) or (not on_gpu and problem.centred)
        if not mixes or problem.params is not F32 or problem.dtype is F64:
            raise Unsupported(f"torch has no {problem.op} of {problem.dtype} with {problem.params} parameters here")
    if problem.bias and not problem.centred:
        raise Unsupported("torch's rms_norm has no bias")
    eps = problem.eps
    if isinstance(problem, GroupNorm):
        groups = problem.groups
        return lambda t: {"out": torch.group_norm(t["x"], groups, t.get("weight"), t.get("bias"), eps)}
    if isinstance(problem, BatchNorm):
        names, training, momentum = (
            ("running_mean", "running_var", "weight", "bias"),
            problem.training,
            problem.momentum,
        )

        def batch_norm(t: Tensors) -> dict[str, Tensor]:
            mean, variance, weight, bias = (t.get(name) for name in names)
            return {"out": functional.batch_norm(t["x"], mean, variance, weight, bias, training, momentum, eps)}

        return batch_norm
    assert isinstance(problem, LayerNorm)
    shape = [problem.cols]
    if problem.centred:
        return lambda t: {"out": functional.layer_norm(t["x"], shape, t.get("weight"), t.get("bias"), eps)}
    return lambda t: {"out": functional.rms_norm(t["x"], shape, t.get("weight"), eps)}

"""The norms in torch, as a model calls them."""

import torch
from torch import Tensor
from torch.nn import functional

from kernelproof.errors import Unsupported
from kernelproof.numerics.formats import F32, F64
from kernelproof.ops.norm.problem import RUNNING, BatchNorm, GroupNorm, LayerNorm, Norm, RmsNorm
from kernelproof.ops.torch_call import Tensors, TorchCall


def layer_norm(problem: LayerNorm, on_gpu: bool) -> TorchCall:
    if problem.weight or problem.bias:
        _refuse_mixed_types(problem, takes_f32=not on_gpu)
    shape, eps = [problem.cols], problem.eps
    return TorchCall(lambda t: {"out": functional.layer_norm(t["x"], shape, t.get("weight"), t.get("bias"), eps)})


def rms_norm(problem: RmsNorm, on_gpu: bool) -> TorchCall:
    if problem.weight or problem.bias:
        _refuse_mixed_types(problem, takes_f32=False)
    if problem.bias:
        raise Unsupported("torch's rms_norm has no bias")
    shape, eps = [problem.cols], problem.eps
    return TorchCall(lambda t: {"out": functional.rms_norm(t["x"], shape, t.get("weight"), eps)})


def group_norm(problem: GroupNorm, on_gpu: bool) -> TorchCall:
    if problem.weight or problem.bias:
        _refuse_mixed_types(problem, takes_f32=not on_gpu)
    groups, eps = problem.groups, problem.eps
    return TorchCall(lambda t: {"out": torch.group_norm(t["x"], groups, t.get("weight"), t.get("bias"), eps)})


def batch_norm(problem: BatchNorm, on_gpu: bool) -> TorchCall:
    _refuse_mixed_types(problem, takes_f32=True)
    training, momentum, eps = problem.training, problem.momentum, problem.eps

    def forward(t: Tensors) -> dict[str, Tensor]:
        mean, variance, weight, bias = (t.get(name) for name in (*RUNNING, "weight", "bias"))
        return {"out": functional.batch_norm(t["x"], mean, variance, weight, bias, training, momentum, eps)}

    return TorchCall(forward)


def _refuse_mixed_types(problem: Norm, *, takes_f32: bool) -> None:
    """At best, torch takes f32 parameters beside a 16-bit input."""
    if problem.params is not problem.dtype and not (takes_f32 and problem.params is F32 and problem.dtype is not F64):
        raise Unsupported(f"torch has no {problem.name} of {problem.dtype} with {problem.params} parameters here")

"""Attention in torch, as a model calls it."""

from torch import Tensor
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right

from kernelproof.errors import Unsupported
from kernelproof.ops.attention.problem import Attention
from kernelproof.ops.torch_call import Allowed, Tensors, TorchCall

_MOST_LOGITS = 2**29  # The math implementation holds them all, several times over.


def torch_call(problem: Attention, on_gpu: bool) -> TorchCall:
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

    refusals = {}
    if problem.batch * problem.heads * problem.len * problem.kv_len > _MOST_LOGITS:
        refusals["math"] = "the math implementation would hold over 2^29 logits"
    return TorchCall(forward, Allowed(tf32=problem.tf32), chooses_attention=True, refusals=refusals)

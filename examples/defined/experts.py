"""A mixture of 128 experts for decoding, fused into one Triton kernel: both projections, SwiGLU and the weighted sum.

kernelproof run experts.py:experts --backend experts.py:triton_experts
"""

import torch
import triton
import triton.language as tl

import kernelproof


def reference(x, w_in, w_out, chosen, shares):
    gate, up = torch.einsum("th,eih->tei", x.float(), w_in.float()).chunk(2, -1)
    by_expert = torch.einsum("tei,ehi->teh", torch.nn.functional.silu(gate) * up, w_out.float())
    return (by_expert.take_along_dim(chosen[..., None], 1) * shares[..., None]).sum(1).to(x.dtype)


inputs = {"x": "bf16[tokens,hidden] finite", "w_in": "bf16[count,2*inner,hidden] -0.04..0.04"}
inputs |= {"w_out": "bf16[count,hidden,inner] -0.06..0.06", "chosen": "i64[tokens,top] 0..count-1 unique"}
inputs["shares"] = "f32[tokens,top] 0..1"
sizes = {"tokens": 256, "hidden": 2048, "inner": 768, "count": 128, "top": 8}
experts = kernelproof.define(reference, inputs=inputs, sizes=sizes, free="tokens")

BLOCK = 64


@triton.jit
def experts_kernel(x, w_in, w_out, chosen, shares, out, hidden, inner, top, BLOCK: tl.constexpr):
    pair, unit = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    token, expert = pair // top, tl.load(chosen + pair)
    gate, up = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, hidden, BLOCK):
        col = start + tl.arange(0, BLOCK)
        inside = (unit < inner)[:, None] & (col < hidden)[None, :]
        row = tl.load(x + token * hidden + col, col < hidden, 0.0).to(tl.float32)[None, :]
        weights = w_in + (expert * 2 * inner + unit[:, None]) * hidden + col[None, :]
        gate += tl.sum(tl.load(weights, inside, 0.0).to(tl.float32) * row, 1)
        up += tl.sum(tl.load(weights + inner * hidden, inside, 0.0).to(tl.float32) * row, 1)
    active = gate * tl.sigmoid(gate) * up * tl.load(shares + pair)
    for start in range(0, hidden, BLOCK):
        col = start + tl.arange(0, BLOCK)
        inside = (col < hidden)[:, None] & (unit < inner)[None, :]
        down = tl.load(w_out + (expert * hidden + col[:, None]) * inner + unit[None, :], inside, 0.0).to(tl.float32)
        tl.atomic_add(out + token * hidden + col, tl.sum(down * active[None, :], 1), col < hidden)


def triton_experts(x, w_in, w_out, chosen, shares):
    (_, hidden, inner), out = w_out.shape, torch.zeros_like(x, dtype=torch.float32)
    grid = (chosen.numel(), triton.cdiv(inner, BLOCK))
    experts_kernel[grid](x, w_in, w_out, chosen, shares, out, hidden, inner, chosen.shape[1], BLOCK)
    return out.to(x.dtype)

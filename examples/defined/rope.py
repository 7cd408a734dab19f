"""Rotary position embedding in Triton, in place, forward and backward.

kernelproof run rope.py:rope --backend rope.py:triton_rope
"""

import torch
import triton
import triton.language as tl

import kernelproof


def reference(q, cos, sin):
    (a, b), cos, sin = q.float().chunk(2, dim=-1), cos[:, None], sin[:, None]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(q.dtype)


inputs = {"q": "bf16[tokens,heads,2*half]", "cos": "f32[tokens,half] -1..1", "sin": "f32[tokens,half] -1..1"}
sizes = {"tokens": 8191, "heads": 28, "half": 48}
rope = kernelproof.define(reference, inputs=inputs, sizes=sizes, free=["tokens", "heads"], mutates="q", backward="q")

HEADS = 8  # For each program.


@triton.jit
def rope_kernel(
    q, cos, sin, q_steps, cos_steps, sin_steps, heads, half,
    SIGN: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    block, across = tl.program_id(0).to(tl.int64), tl.cdiv(heads, HEADS)
    token, head = block // across, block % across * HEADS + tl.arange(0, HEADS)[:, None]
    col = tl.arange(0, BLOCK)[None, :].to(tl.int64)
    inside = (head < heads) & (col < half)
    c = tl.load(cos + token * cos_steps[0] + col * cos_steps[1], col < half)
    s = tl.load(sin + token * sin_steps[0] + col * sin_steps[1], col < half) * SIGN
    first = q + token * q_steps[0] + head * q_steps[1] + col * q_steps[2]
    second = q + token * q_steps[0] + head * q_steps[1] + (col + half) * q_steps[2]
    a, b = tl.load(first, inside).to(tl.float32), tl.load(second, inside).to(tl.float32)
    tl.store(first, a * c - b * s, inside)
    tl.store(second, b * c + a * s, inside)


def rotate(q, cos, sin, sign):
    (tokens, heads, _), half = q.shape, cos.shape[1]
    grid, steps = (tokens * triton.cdiv(heads, HEADS),), (q.stride(), cos.stride(), sin.stride())
    rope_kernel[grid](q, cos, sin, *steps, heads, half, sign, HEADS, triton.next_power_of_2(half))
    return q


class Rope(torch.autograd.Function):
    @staticmethod
    def forward(context, q, cos, sin):
        context.mark_dirty(q)
        context.save_for_backward(cos, sin)
        return rotate(q, cos, sin, 1)

    @staticmethod
    def backward(context, grad):
        return rotate(grad.clone(), *context.saved_tensors, -1), None, None


def triton_rope(q, cos, sin):
    return Rope.apply(q, cos, sin)

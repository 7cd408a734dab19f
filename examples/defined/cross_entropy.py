"""Cross-entropy in Triton, with a loss for each row, forward and backward.

kernelproof run cross_entropy.py:cross_entropy --backend cross_entropy.py:triton_cross_entropy
"""

import torch
import triton
import triton.language as tl

import kernelproof

cross_entropy = kernelproof.define(
    lambda logits, target: torch.nn.functional.cross_entropy(logits.float(), target, reduction="none"),
    inputs={"logits": "bf16[rows,vocab]", "target": "i64[rows] 0..vocab-1 or -100"},
    sizes={"rows": 4099, "vocab": 50257},
    free=["rows"],
    backward=True,
)

BLOCK = 1024


@triton.jit
def load(logits, steps, row, col, vocab):
    return tl.load(logits + row * steps[0] + col * steps[1], col < vocab, other=float("-inf")).to(tl.float32)


@triton.jit
def forward_kernel(logits, target, loss, lse, steps, target_step, vocab, BLOCK: tl.constexpr):
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK).to(tl.int64)
    largest = tl.full([BLOCK], float("-inf"), tl.float32)
    for start in range(0, vocab, BLOCK):
        largest = tl.maximum(largest, load(logits, steps, row, start + lanes, vocab))
    peak = tl.max(largest)
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, vocab, BLOCK):
        sums += tl.exp(load(logits, steps, row, start + lanes, vocab) - peak)
    log_sum = peak + tl.log(tl.sum(sums))
    label = tl.load(target + row * target_step)
    tl.store(lse + row, log_sum)
    tl.store(loss + row, tl.where(label < 0, 0.0, log_sum - load(logits, steps, row, tl.maximum(label, 0), vocab)))


@triton.jit
def backward_kernel(logits, target, lse, grad, dlogits, steps, target_step, grad_step, vocab, BLOCK: tl.constexpr):
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK).to(tl.int64)
    label, log_sum = tl.load(target + row * target_step), tl.load(lse + row)
    scale = tl.where(label < 0, 0.0, tl.load(grad + row * grad_step))
    for start in range(0, vocab, BLOCK):
        col = start + lanes
        share = tl.exp(load(logits, steps, row, col, vocab) - log_sum)
        tl.store(dlogits + row * vocab + col, scale * tl.where(col == label, share - 1, share), col < vocab)


class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(context, logits, target):
        rows, vocab = logits.shape
        loss, lse = (logits.new_empty(rows, dtype=torch.float32) for _ in range(2))
        forward_kernel[(rows,)](logits, target, loss, lse, logits.stride(), target.stride(0), vocab, BLOCK)
        context.save_for_backward(logits, target, lse)
        return loss

    @staticmethod
    def backward(context, grad):
        logits, target, lse = context.saved_tensors
        (rows, vocab), dlogits = logits.shape, logits.new_empty(logits.shape)
        steps = logits.stride(), target.stride(0), grad.stride(0)
        backward_kernel[(rows,)](logits, target, lse, grad, dlogits, *steps, vocab, BLOCK)
        return dlogits, None


def triton_cross_entropy(logits, target):
    return CrossEntropy.apply(logits, target)

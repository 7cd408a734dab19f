"""Softmax over rows of any length in Triton, forward and backward.

kernelproof run softmax.py:softmax --backend softmax.py:triton_softmax
"""

import torch
import triton
import triton.language as tl

import kernelproof

softmax = kernelproof.define(
    lambda x: torch.softmax(x, dim=-1),
    inputs={"x": "bf16[rows,cols]"},
    sizes={"rows": 8191, "cols": 5000},
    free=["rows"],
    backward=True,
)

BLOCK = 1024


@triton.jit
def load(matrix, steps, row, col, cols, other):
    return tl.load(matrix + row * steps[0] + col * steps[1], col < cols, other=other).to(tl.float32)


@triton.jit
def forward_kernel(x, out, x_steps, cols, BLOCK: tl.constexpr):
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK).to(tl.int64)
    largest = tl.full([BLOCK], float("-inf"), tl.float32)
    for start in range(0, cols, BLOCK):
        largest = tl.maximum(largest, load(x, x_steps, row, start + lanes, cols, float("-inf")))
    peak = tl.max(largest)
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, cols, BLOCK):
        sums += tl.exp(load(x, x_steps, row, start + lanes, cols, float("-inf")) - peak)
    total = tl.sum(sums)
    for start in range(0, cols, BLOCK):
        col = start + lanes
        tl.store(out + row * cols + col, tl.exp(load(x, x_steps, row, col, cols, 0.0) - peak) / total, col < cols)


@triton.jit
def backward_kernel(y, grad, dx, y_steps, grad_steps, cols, BLOCK: tl.constexpr):
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK).to(tl.int64)
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, cols, BLOCK):
        sums += load(y, y_steps, row, start + lanes, cols, 0.0) * load(grad, grad_steps, row, start + lanes, cols, 0.0)
    mean = tl.sum(sums)
    for start in range(0, cols, BLOCK):
        col = start + lanes
        slope = load(y, y_steps, row, col, cols, 0.0) * (load(grad, grad_steps, row, col, cols, 0.0) - mean)
        tl.store(dx + row * cols + col, slope, col < cols)


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        (rows, cols), out = x.shape, x.new_empty(x.shape)
        forward_kernel[(rows,)](x, out, x.stride(), cols, BLOCK)
        context.save_for_backward(out)
        return out

    @staticmethod
    def backward(context, grad):
        (y,), (rows, cols), dx = context.saved_tensors, grad.shape, grad.new_empty(grad.shape)
        backward_kernel[(rows,)](y, grad, dx, y.stride(), grad.stride(), cols, BLOCK)
        return dx


def triton_softmax(x):
    return Softmax.apply(x)

"""SwiGLU in Triton, forward and backward.

kernelproof run swiglu.py:swiglu --backend swiglu.py:triton_swiglu
"""

import torch
import triton
import triton.language as tl

import kernelproof

swiglu = kernelproof.define(
    lambda x, gate: (x.float() * torch.nn.functional.silu(gate.float())).to(x.dtype),
    inputs={"x": "bf16[rows,cols]", "gate": "bf16[rows,cols]"},
    sizes={"rows": 8191, "cols": 11008},
    free=["rows", "cols"],
    backward=True,
)

BLOCK = 1024


@triton.jit
def load(matrix, steps, row, col, inside):
    return tl.load(matrix + row * steps[0] + col * steps[1], inside).to(tl.float32)


@triton.jit
def swiglu_kernel(x, gate, grad, out, dgate, x_steps, gate_steps, grad_steps, cols, BLOCK: tl.constexpr):
    """With `grad`, `out` is the gradient of x."""
    block, across = tl.program_id(0).to(tl.int64), tl.cdiv(cols, BLOCK)
    row, col = block // across, block % across * BLOCK + tl.arange(0, BLOCK)
    inside = col < cols
    a = load(x, x_steps, row, col, inside)
    g = load(gate, gate_steps, row, col, inside)
    sigmoid = 1 / (1 + tl.exp(-g))
    if grad is None:
        tl.store(out + row * cols + col, a * (g * sigmoid), inside)
    else:
        d = load(grad, grad_steps, row, col, inside)
        tl.store(out + row * cols + col, d * g * sigmoid, inside)
        tl.store(dgate + row * cols + col, d * a * sigmoid * (1 + g * (1 - sigmoid)), inside)


def launch(x, gate, grad=None):
    (rows, cols), out = x.shape, x.new_empty(x.shape)
    dgate, steps = (None, None) if grad is None else (x.new_empty(x.shape), grad.stride())
    grid = (rows * triton.cdiv(cols, BLOCK),)  # A grid's other axes end at 65,535.
    swiglu_kernel[grid](x, gate, grad, out, dgate, x.stride(), gate.stride(), steps, cols, BLOCK)
    return out, dgate


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(context, x, gate):
        context.save_for_backward(x, gate)
        return launch(x, gate)[0]

    @staticmethod
    def backward(context, grad):
        return launch(*context.saved_tensors, grad)


def triton_swiglu(x, gate):
    return SwiGLU.apply(x, gate)

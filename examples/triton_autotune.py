"""An autotuned Triton matmul with one config that is wrong, and only when m is below 16.

kernelproof run matmul:m=3,n=64,k=64,dtype=f16 matmul:m=16,n=64,k=64,dtype=f16 \\
    --backend examples/triton_autotune.py:matmul --arrays torch

Without a GPU, add --env TRITON_INTERPRET=1.
"""

import triton
import triton.language as tl


@triton.autotune([triton.Config({"TILE": tile}) for tile in (64, 32, 16)], key=["m", "n", "k"])
@triton.jit
def matmul_kernel(a, b, out, m, n, k, TILE: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    cols = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    read = rows % m  # Rows past the end read rows that exist, which saves a mask.
    if TILE == 16:
        read = tl.where(m < TILE, rows & (m - 1), read)  # The fault: this takes m for a power of two.
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, k, TILE):
        terms = start + tl.arange(0, TILE)
        x = tl.load(a + read * k + terms[None, :], terms[None, :] < k, other=0.0)
        y = tl.load(b + terms[:, None] * n + cols, (terms[:, None] < k) & (cols < n), other=0.0)
        total = tl.dot(x, y, total, input_precision="ieee")
    tl.store(out + rows * n + cols, total.to(out.dtype.element_ty), (rows < m) & (cols < n))


def matmul(a, b, out):
    """For contiguous, row-major matrices."""
    (m, k), n = a.shape, b.shape[1]
    matmul_kernel[lambda config: (triton.cdiv(m, config["TILE"]), triton.cdiv(n, config["TILE"]))](a, b, out, m, n, k)

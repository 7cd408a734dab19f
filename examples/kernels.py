"""Two NumPy kernels to try kernelproof on.

kernelproof run matmul:m=4095,n=4095,k=1000 --backend examples/kernels.py:tiled
kernelproof run matmul:m=4095,n=4095,k=1000 --backend examples/kernels.py:tiled_with_bug
"""

TILE_M, TILE_K = 128, 64


def tiled(a, b, out):
    for row in range(0, len(a), TILE_M):
        out[row : row + TILE_M] = a[row : row + TILE_M] @ b


def tiled_with_bug(a, b, out):
    """The path for the last, partial tile of rows forgets the last, partial tile of K."""
    edge, whole_k = len(a) // TILE_M * TILE_M, len(b) // TILE_K * TILE_K
    tiled(a[:edge], b, out[:edge])
    out[edge:] = a[edge:, :whole_k] @ b[:whole_k]

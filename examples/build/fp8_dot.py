"""One tile of an OCP FP8 product. It builds for any chip, and is native only on some."""

import triton
import triton.language as tl

# kernelproof: kernel dot(*fp8e4nv, *fp8e4nv, *fp32, 64)


@triton.jit
def dot(a, b, out, SIZE: tl.constexpr):
    tile = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    tl.store(out + tile, tl.dot(tl.load(a + tile), tl.load(b + tile)))

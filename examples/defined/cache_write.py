"""Write new tokens into the slots of a cache of 5 GB, in Triton. A slot of -1 is padding.

kernelproof run cache_write.py:cache_write --backend cache_write.py:triton_cache_write
"""

import triton
import triton.language as tl

import kernelproof


def reference(cache, new, slot):
    cache[slot[slot >= 0]] = new[slot >= 0]


inputs = {"cache": "bf16[slots,heads,dim]", "new": "bf16[tokens,heads,dim]"}
inputs["slot"] = "i32[tokens] 0..slots-1 or -1 unique"
sizes = {"slots": 2_400_000, "tokens": 4096, "heads": 8, "dim": 128}
cache_write = kernelproof.define(reference, inputs=inputs, sizes=sizes, free=["heads", "dim"], mutates="cache")

BLOCK = 1024


@triton.jit
def write_kernel(cache, new, slots, width, BLOCK: tl.constexpr):
    token, col = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(slots + token)
    start, inside = slot.to(tl.int64) * width, col < tl.where(slot >= 0, width, 0)
    tl.store(cache + start + col, tl.load(new + token * width + col, inside), inside)


def triton_cache_write(cache, new, slot):
    width = new[0].numel()
    write_kernel[(len(new), triton.cdiv(width, BLOCK))](cache, new, slot, width, BLOCK)

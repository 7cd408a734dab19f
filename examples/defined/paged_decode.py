"""Decode attention over a paged KV cache of 9 GB, in Triton. Its offsets do not fit 32 bits.

kernelproof run paged_decode.py:paged_decode --backend paged_decode.py:triton_paged_decode
"""

import torch
import triton
import triton.language as tl

import kernelproof


def reference(q, keys, values, table, lengths):
    k, v = (cache[table].flatten(1, 2).float() for cache in (keys, values))
    live = torch.arange(k.shape[1]) < lengths[:, None]
    scores = torch.einsum("shgd,sthd->shgt", q.float(), k) * q.shape[-1] ** -0.5
    weights = scores.masked_fill(~live[:, None, None], -torch.inf).softmax(-1)
    return torch.einsum("shgt,sthd->shgd", weights, v.where(live[..., None, None], 0)).to(q.dtype)


inputs = {"q": "bf16[seqs,heads,group,dim] finite"}
inputs |= dict.fromkeys(("keys", "values"), "bf16[pages,page,heads,dim] no inf")
inputs |= {"table": "i32[seqs,blocks] 0..pages-1", "lengths": "i32[seqs] 1..blocks*page"}
sizes = {"seqs": 64, "heads": 8, "group": 4, "dim": 128, "pages": 150_000, "page": 16, "blocks": 256}
paged_decode = kernelproof.define(reference, inputs=inputs, sizes=sizes, free=["seqs", "heads", "group"])


@triton.jit
def decode_kernel(
    q, keys, values, table, lengths, out, heads, group, dim, page, blocks, scale, PAGE: tl.constexpr, DIM: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    seq, head = row // (heads * group), row // group % heads
    slot, feature, length = tl.arange(0, PAGE), tl.arange(0, DIM), tl.load(lengths + seq)
    query = tl.load(q + row * dim + feature, feature < dim, 0.0).to(tl.float32)
    peak, total, result = float("-inf"), 0.0, tl.zeros([DIM], tl.float32)
    for block in range(tl.cdiv(length, page)):
        start = tl.load(table + seq * blocks + block).to(tl.int64) * (page * heads * dim)
        places = start + (slot[:, None] * heads + head) * dim + feature[None, :]
        live, stored = (slot < page) & (block * page + slot < length), (feature < dim)[None, :]
        k = tl.load(keys + places, live[:, None] & stored, 0.0).to(tl.float32)
        v = tl.load(values + places, live[:, None] & stored, 0.0).to(tl.float32)
        scores = tl.where(live, tl.sum(k * query[None, :], 1) * scale, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores))
        weights, shrink = tl.exp(scores - higher), tl.exp(peak - higher)
        peak, total = higher, total * shrink + tl.sum(weights)
        result = result * shrink + tl.sum(weights[:, None] * v, 0)
    tl.store(out + row * dim + feature, result / total, feature < dim)


def triton_paged_decode(q, keys, values, table, lengths, out):
    (seqs, heads, group, dim), page = q.shape, keys.shape[1]
    sizes, tiles = (heads, group, dim, page, table.shape[1]), map(triton.next_power_of_2, (page, dim))
    decode_kernel[(seqs * heads * group,)](q, keys, values, table, lengths, out, *sizes, dim**-0.5, *tiles)

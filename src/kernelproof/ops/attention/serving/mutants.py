"""Faults planted in the NumPy serving attention, and that kernel itself. `selftest` runs them."""

import functools
from collections.abc import Iterator

import numpy as np

from kernelproof.numerics.formats import E4M3
from kernelproof.ops.attention.online_kernel import DESIGNS
from kernelproof.ops.attention.serving.numpy_kernel import kernel
from kernelproof.ops.mutation import Array, Mutant, Planter, misreading, mutant


def with_next_key(starts: Array) -> Array:
    """The first sequence that is followed by a key takes that key too."""
    moved = starts.copy()
    moved[(starts == starts[starts > 0].min()) & (starts < starts[-1])] += 1
    return moved


def tanh_from_exp(x: Array) -> Array:
    return np.asarray((np.exp(2 * x) - 1) / (np.exp(2 * x) + 1))


def filling_with_10000(logits: Array, is_seen: Array) -> Array:
    return np.where(is_seen, logits, -1e4)


def without_subnormals(cache: Array) -> Array:
    values = cache.astype(np.float32)
    return np.where(abs(values) < E4M3.smallest_normal, 0, values)


def mutants() -> Iterator[Mutant]:
    shape = "attention:batch=4,heads=4,kv_heads=2,dim=32,dtype=bf16"
    decode, prefill = f"{shape},len=1,kv_len=600", f"{shape},len=20,kv_len=150,causal=end"
    rows: list[tuple[str, str, str, Planter]] = [
        ("F11", "the window is one key too long", f"{decode},causal=end,window=512",
         misreading(kernel, window=lambda window: window + 1)),
        ("F14", "the sink is left out of the sum", f"{decode},sinks=1",
         misreading(kernel, sinks=lambda sinks: sinks - np.inf)),
        ("F10", "a read past the length in the last page", f"{decode},page=16",
         misreading(kernel, seqused_k=lambda used: used + (used % 16 > 0))),
        ("F20", "a neighbouring sequence's key", f"{shape},len=70,varlen=1",
         misreading(kernel, cu_seqlens_k=with_next_key)),
        ("F9", "pages are taken in the order of memory", f"{prefill},page=16", misreading(kernel, block_table=np.sort)),
        ("F14", "the cap is left out", f"{prefill},softcap=50", misreading(kernel, softcap=lambda _: 0.0)),
        ("F15", "V's scale is 3% off", f"{decode},kv_dtype=f8e4m3",
         misreading(kernel, v_scale=lambda scale: scale * np.float32(1.03))),
        ("F15", "the cache's subnormals are flushed", f"{decode},kv_dtype=f8e4m3",
         misreading(kernel, k=without_subnormals, v=without_subnormals)),
        ("F11", "the cap's tanh overflows", f"{decode},softcap=50", functools.partial(kernel, tanh=tanh_from_exp)),
        ("F11", "hidden keys get -10,000", f"{prefill},window=100", functools.partial(kernel, hide=filling_with_10000)),
        ("", "every key of serving", f"{prefill},window=100,softcap=30,sinks=1,lse=1,varlen=1,page=16,kv_dtype=f8e4m3",
         kernel),
        ("", "paged, and split over keys", f"{decode},page=16,lse=1",
         functools.partial(kernel, design=DESIGNS["split over keys, online"])),
    ]  # fmt: skip
    return (mutant(kind, f"attention: {what}", problem, plant) for kind, what, problem, plant in rows)

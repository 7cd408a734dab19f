"""The built-in cases of serving attention. Most have one new key, so that a kernel with only that one gets them."""

from collections.abc import Iterator

from kernelproof.ops.suite_parts import GRID_LIMIT, TYPES, every, in_turn

_HALVES = TYPES[1:]
_HEADS = "heads=4,kv_heads=2,dim=64"
_DECODE, _EXTEND = f"{_HEADS},len=1,kv_len=1031", f"{_HEADS},len=40,kv_len=200,causal=end"
_PREFILL = f"{_HEADS},len=150,causal=1"


def edges() -> Iterator[str]:
    yield from in_turn(_cases(), _HALVES)
    yield from every([f"batch=3,{_EXTEND},dtype=f32"], ("window=17,softcap=30", "sinks=1,lse=1,varlen=1,page=16"))


def _cases() -> Iterator[str]:
    # F11: a window's edge within a tile, at its border, and at the query's own key.
    yield from every([_PREFILL], ("window=0", "window=17", "window=63", "window=64"))
    yield from (f"batch=2,{_DECODE},causal=end,window=512", f"{_EXTEND},window=100")
    # F14 and F15.
    yield from every((f"batch=2,{_DECODE}", _PREFILL), ("softcap=30", "sinks=1", "lse=1", "kv_dtype=f8e4m3"))
    yield from (f"{_PREFILL},softcap=2", f"{_EXTEND},kv_dtype=f8e5m2", f"{_EXTEND},kv_dtype=f8e4m3fnuz")
    # F20: seven sequences have every kind of length.
    yield from every(["batch=7,varlen=1"], (f"{_HEADS},len=150", _PREFILL, _EXTEND, _DECODE))
    yield f"batch=7,{_EXTEND},varlen=1,masked_rows=1"
    # F10 and F9: pages that are smaller than a tile, and larger.
    yield from every([f"batch=7,{_DECODE}"], ("page=1", "page=16", "page=256", "page=16,layout_k=bhld,layout_v=bhld"))
    yield from (f"batch=4,{_EXTEND},page=64", f"batch=4,{_DECODE},page=16,masked_rows=1")
    # What servers combine.
    packed = f"batch=7,{_EXTEND},varlen=1"
    yield from every([packed], ("page=16", "page=256", "window=33", "lse=1", "page=16,window=33,sinks=1"))
    yield f"batch=7,{_DECODE},page=16,kv_dtype=f8e4m3"
    yield f"{packed},window=100,softcap=50,sinks=1,lse=1,page=32,kv_dtype=f8e4m3"


def huge() -> Iterator[str]:
    # F4: K and V reach past 2^31 elements, and then past 2^32.
    decode = "heads=16,kv_heads=8,len=1,kv_len=4096,dim=128,dtype=bf16"
    yield from every([f"batch=1201,{decode}"], ("page=16", "varlen=1", "varlen=1,page=256"))
    yield f"batch=2401,{decode},page=16,kv_dtype=f8e4m3"
    yield "heads=2,len=32769,dim=128,dtype=bf16,causal=1,window=4096"
    yield f"batch={GRID_LIMIT + 2},len=3,kv_len=40,dim=32,dtype=f16,causal=end,varlen=1"

"""The built-in cases of serving attention. Most have one new key, so that a kernel with only that one gets them."""

from kernelproof.ops.domains import BEYOND_A_GRID, PAST_A_TILE, RAGGED, WHOLE_TILES
from kernelproof.ops.suite_parts import Family, Suite, every

_HEADS = "heads=4,kv_heads=2,dim=64"
_HALVES = "dtype=f16|bf16"
_PREFILL = f"{_HEADS},causal=1,len=130|150"
_DECODE = f"{_HEADS},len=1,kv_len=520|1031"
_EXTEND = f"{_HEADS},causal=end,len=24|40,kv_len=136|200"
_ONE_KEY = ("softcap=30", "sinks=1", "lse=1", "kv_dtype=f8e4m3")
_PACKED = "batch=7,varlen=1"  # F20: seven sequences have every kind of length.
_COMBINED = ("page=16", "page=256", "window=33", "lse=1", "page=16,window=33,sinks=1", "masked_rows=1")
_ALL = "window=100,softcap=50,sinks=1,lse=1,page=32,kv_dtype=f8e4m3"
_RARER_KEYS = "v_dim=32,scale=0.3,layout=blhd,pad=8,offset=8"
_IN_F32 = ("window=17,softcap=30", "sinks=1,lse=1,varlen=1,page=16")


def _family(name: str, claims: list[str], sizes: str, count: int = 1, covers: str = "") -> Family:
    return Family(name, claims, count, f"{_HALVES},{covers}", sizes)


_EDGES = [
    # F11: a window's edge within a tile, at its border, and at the query's own key.
    _family("windows", [""], _PREFILL, 4, "window=0|17|63|64"),
    _family("a decoder's window", ["batch=2,causal=end,window=512"], _DECODE),
    # F14 and F15.
    _family("prefill", [*_ONE_KEY, "softcap=2", _PACKED], _PREFILL),
    _family("decoding", [*every(["batch=2"], _ONE_KEY), _PACKED], _DECODE),
    _family("extending", ["window=100", "kv_dtype=f8e5m2", "kv_dtype=f8e4m3fnuz", "batch=4,page=64", _PACKED], _EXTEND),
    _family("no mask", [_PACKED], _HEADS, 1, f"len={WHOLE_TILES}|{PAST_A_TILE}|{RAGGED}"),
    # F10 and F9: pages that are smaller than a tile, and larger.
    _family("pages", ["batch=7"], _DECODE, 3, "page=1|16|256"),
    _family("pages' options", every(["batch=7,page=16"], ("masked_rows=1", "kv_dtype=f8e4m3")), _DECODE),
    _family("what servers combine", every([_PACKED], (*_COMBINED, _ALL)), _EXTEND),
    Family("pages by head", ["batch=7,page=16,layout_k=bhld,layout_v=bhld"], 1, _HALVES, _DECODE, is_rare=True),
    Family("rarer keys", ["batch=3,page=16"], 5, _RARER_KEYS, f"{_DECODE},{_HALVES}", at_once=1, is_rare=True),
    Family("f32", every(["batch=3"], _IN_F32), beside=_EXTEND),
]

# F4: K and V reach past 2^31 elements, and past 2^32.
_CACHE = "heads=16,kv_heads=8,len=1,kv_len=4096,dim=128,dtype=bf16"
# Used pages lie here and there, so a good part of the cache must be beyond a limit.
_PAGED = every([_CACHE], ("batch=1201,page=16", "batch=1201,varlen=1,page=256", "batch=2401,page=16,kv_dtype=f8e4m3"))
_MANY_LOGITS = "heads=2,len=32769,dim=128,dtype=bf16,causal=1,window=4096"
_HUGE = [
    Family("packed keys", [f"{_CACHE},batch=64,varlen=1"], 2, grows="batch"),
    Family("beyond a grid", ["len=3,kv_len=40,dim=32,dtype=f16,causal=end,varlen=1"], 1, f"batch={BEYOND_A_GRID}"),
]

SUITES = {"edges": Suite(_EDGES), "huge": Suite(_HUGE, [*_PAGED, _MANY_LOGITS])}

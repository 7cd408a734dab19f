"""The built-in attention cases. Each family is for the kinds of fault that its comment names.

Every case's special pass has extreme logits, and large finite numbers in an additive mask (F11).
"""

from kernelproof.ops.domains import BEYOND_A_GRID, EMPTY, LONG_AND_ALIGNED, LONG_AND_RAGGED, ONE, SHORT_KINDS, TINY
from kernelproof.ops.suite_parts import DIRECTIONS, TYPES, Family, Suite, each_of, every

_MASKS = ("causal=0", "causal=1", "mask=bool", "mask=add")
_CLAIMS = every(TYPES, DIRECTIONS)
# cuDNN takes seconds to compile each backward problem in 16 bits.
_QUICK_CLAIMS = [*every(TYPES, DIRECTIONS[:1]), *every(TYPES[:1], DIRECTIONS[1:])]
_TILES = "len=63|64|65|129|192|256"
_USUAL = "heads=2,dim=64"
_SHORT = "len=40|72,kv_len=56|88"
_HEADS = f"batch=2,heads=4,dim=64,{_SHORT}"
_ANY_CLAIM = "dtype=f32|f16|bf16,backward=0|1"
_ANY_LENGTHS = each_of("len,kv_len", *SHORT_KINDS)
_LONG_KEYS = f"len=1|3|17,kv_len={LONG_AND_ALIGNED}|{LONG_AND_RAGGED}"
_MEMORY = "kv_heads=1|2,layout=blhd|lbhd,pad=8,offset=8"

_SMOKE = [
    "heads=2,len=65,dim=64,dtype=f32",
    "heads=2,len=65,dim=64,dtype=f16,causal=1",
    "heads=2,len=65,dim=64,dtype=f32,mask=bool",
    "heads=2,len=65,dim=64,dtype=bf16,mask=add",
    "batch=2,heads=4,kv_heads=2,len=33,kv_len=70,dim=32,backward=1",
]

_EDGES = [
    # F1: whole and partial tiles, and whole small tiles that are half of a large one.
    Family("tiles", every(_QUICK_CLAIMS, _MASKS), 2, _TILES, _USUAL),
    Family("tiles, 16-bit gradients", every(TYPES[1:], DIRECTIONS[1:], _MASKS), 1, _TILES, _USUAL),
    # F1 and F11: the mask's edge, with unequal lengths.
    Family("any lengths", _CLAIMS, 4, f"{_ANY_LENGTHS},causal=0|1|end", _USUAL),
    # F2 and F3: decoding takes other kernels, which split the keys.
    Family("many keys", _CLAIMS, 1, _LONG_KEYS, "heads=2,dim=64|128"),
    Family("keys beyond 2^13", ["heads=2,dim=64,len=8,kv_len=8200"], 2, "dtype=f16|bf16,backward=0|1"),
    Family("few keys", _CLAIMS, 1, f"kv_len={ONE}|{TINY}", _USUAL),
    # F1 and F21 along the features.
    Family("features", _CLAIMS, 2, "dim=8|32|33|40|72|96|128|160|256", f"heads=2,{_SHORT}"),
    Family("other values", [f"heads=2,dim=192,v_dim=128,{each}" for each in DIRECTIONS], 1, "dtype=f16|bf16", _SHORT),
    # F14: a scale of one, zero and below zero meets each way to hide keys.
    Family("scales", every(("scale=1", "scale=0", "scale=-0.25"), _MASKS[:3]), 2, _ANY_CLAIM, f"{_USUAL},len=40"),
    # F9 and F10.
    Family("heads and memory", _CLAIMS, 3, _MEMORY, _HEADS, at_once=2),
    Family("masks' axes", _MASKS[2:], 3, f"mask_axes=bk|hqk|bhqk,{_ANY_CLAIM}", _HEADS),
    Family("hidden rows", ["mask=bool,masked_rows=1"], 2, _ANY_CLAIM, _HEADS),
    Family("shared keys", ("kv_heads=1,causal=1", "kv_heads=1,broadcast=1"), 2, _ANY_CLAIM, _HEADS),
    Family("gradients' layouts", ["backward=1"], 2, "layout_grad=blhd|bhdl,dtype=f16|bf16", _HEADS),
    Family("rows that misalign", ["dtype=f32,pad=1"], beside=_HEADS),  # F21
    Family("an empty size", every(DIRECTIONS, ["kv_len=32"]), 2, each_of("batch,len", EMPTY), _USUAL, at_once=1),  # F20
    Family("f64", every(["dtype=f64,heads=3,dim=24"], _MASKS[1:3], DIRECTIONS), 1, beside=_SHORT),
]
_FOUND = (
    "heads=2,len=40,dim=64,causal=1,scale=-0.25",
    "heads=2,len=40,dim=64,dtype=f16,scale=0",
    "heads=2,len=130,kv_len=3,dim=64",
    "heads=2,len=64,dim=64,dtype=bf16,backward=1",
    "batch=0,heads=2,len=16,dim=64,dtype=bf16",
    "batch=2,heads=6,len=72,kv_len=88,dim=64,dtype=bf16,mask=bool,masked_rows=1",
    "batch=2,heads=6,len=72,kv_len=88,dim=64,dtype=f16,pad=1",
    "batch=2,heads=6,kv_heads=1,len=72,kv_len=88,dim=64,dtype=f16,causal=1,backward=1",
)

# F4
_HALVES = "dtype=f16|bf16"
_MANY = each_of("batch,heads", BEYOND_A_GRID)
_HUGE = [
    Family("batches", ["heads=16,dim=128,len=129"], 3, f"{_HALVES},layout=bhld|blhd", f"batch={TINY}", grows="batch"),
    Family("queries", ["heads=2,dim=128,kv_len=72"], 3, _HALVES, grows="len"),
    Family("a mask", ["kv_len=32776,dim=64,mask=add"], 1, _HALVES, grows="len"),
    Family("beyond a grid", every(["len=17,dim=32,dtype=f16"], DIRECTIONS), 2, _MANY, at_once=1),
]
_LISTED_HUGE = (
    "batch=8195,heads=16,len=129,dim=128,dtype=bf16,backward=1,layout=blhd",
    "heads=2,len=32769,dim=128,dtype=bf16,causal=1",  # Its logits are over 2^31.
)

SUITES = {"smoke": Suite(listed=_SMOKE), "edges": Suite(_EDGES, _FOUND), "huge": Suite(_HUGE, _LISTED_HUGE)}

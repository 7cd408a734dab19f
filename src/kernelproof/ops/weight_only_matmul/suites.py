"""The built-in cases with integer weights. Each family is for the kinds of fault that its comment names."""

from kernelproof.ops.domains import ONE, PAST_A_TILE, RAGGED, TINY, WHOLE_TILES
from kernelproof.ops.suite_parts import Family, Suite, every

_FOUR_BITS = ("dtype_b=i4,pack=1", "dtype_b=u4,pack=1", "dtype_b=u4,zeros_b=1,pack=1")
_EIGHT_BITS = ("dtype_b=i8,scale_b=row", "dtype_b=i8,scale_b=1x64,zeros_b=1")
_WEIGHTS = (*every(_FOUR_BITS, ["scale_b=1x128"]), *_EIGHT_BITS)
_OTHERS = ("dtype_b=i4,scale_b=1x32,zeros_b=1", "dtype_b=u4,scale_b=row,pack=1", "dtype_b=i8,scale_b=row,out=f32")
_TYPES = ("dtype=bf16,layout=nt", "dtype=f16,layout=nt")
_ROWS = f"m={ONE}|{TINY}|{PAST_A_TILE}|{WHOLE_TILES}"

_EDGES = [
    # F15 and F16: each type meets each length of a group.
    Family("groups", every(_FOUR_BITS, _TYPES), 4, "scale_b=1x32|1x64|1x128|1x256", "m=8|17,n=48|80,k=512|768"),
    # F1 to F3: one row, partial tiles and a long K.
    Family("sizes", _WEIGHTS, 4, f"{_ROWS},k=128|384|1024|8320,dtype,layout=nn|nt", f"n={WHOLE_TILES}"),
    Family("ragged sizes", every(_WEIGHTS, ["k=202,dtype=f16"]), 1, f"m={RAGGED},n={RAGGED},layout=nn|nt"),
    Family("other scales", every(_OTHERS, _TYPES[:1], ["k=256"]), 1, _ROWS, f"n={WHOLE_TILES}"),
    Family("no rows", every(_WEIGHTS[1:2], _TYPES[:1], ["m=0,n=16,k=128"])),  # F20
]
# F4: B's bytes pass 2^31, and so its packed weights pass 2^32.
_HUGE = [Family("weights", every(_EIGHT_BITS[:1], _TYPES[:1], ["m=3,k=4096"]), 2, grows="n")]
_PACKED_HUGE = "m=3,n=525360,k=8192,dtype=bf16,dtype_b=u4,layout=nt,scale_b=1x128,pack=1"  # Libraries need whole tiles.

SUITES = {
    "edges": Suite(_EDGES, ["m=33,n=47,k=202,dtype=bf16,dtype_b=i8,scale_b=row"]),
    "huge": Suite(_HUGE, [_PACKED_HUGE]),
}

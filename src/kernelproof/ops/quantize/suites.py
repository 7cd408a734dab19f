"""The built-in quantisation cases. Each family is for the kinds of fault that its comment names.

Every case's special pass has ties, zero blocks, outliers, NaN and Inf, and exponents at their edges (F23).
"""

from kernelproof.ops.domains import BEYOND_A_GRID, LONG_AND_ALIGNED, ONE, PAST_A_TILE, RAGGED, WHOLE_TILES
from kernelproof.ops.suite_parts import Family, Suite, every

_SCALES = ("scale=tensor", "scale=row", "scale=1x128", "scale=128x128")
_EXPONENTS = ("scale=mx", "scale=mx,exponent=up")
_USUAL = [*every(_SCALES, ("out=f8e4m3", "out=i8")), *every(_EXPONENTS, ("out=f8e4m3", "out=f8e5m2"))]
_BLOCKS = "rows=40,cols=384,dtype=bf16,scale=1x128"

_SMOKE = ["rows=33,cols=256,dtype=bf16,out=f8e4m3,scale=1x128", "rows=33,cols=100,dtype=f16,out=i8,scale=row"]
_EDGES = [
    # F1 and F3: whole blocks, partial ones, and a single row.
    Family("sizes", _USUAL, 3, f"rows={ONE}|{WHOLE_TILES}|{RAGGED},cols=256|385|4096,dtype"),
    # F16: each type has a largest value of its own.
    Family("FP8 types", _SCALES[1:3], 3, "out=f8e5m2|f8e4m3fnuz|f8e5m2fnuz,dtype", f"cols={WHOLE_TILES}|{PAST_A_TILE}"),
    Family("FP4 and FP6", _EXPONENTS, 3, "out=f4e2m1|f6e2m3|f6e3m2,dtype", "rows=40,cols=96"),
    Family("exponents", [f"{_BLOCKS},exponent=up"]),
    # F2: a largest value that takes several steps.
    Family("long rows", _SCALES[:2], 1, f"cols={LONG_AND_ALIGNED},dtype", "rows=3"),
    Family("memory", [_BLOCKS], 4, "layout=t,pad=1|8,offset=1", at_once=1),  # F9, F10 and F21.
    Family("no rows", ["rows=0,dtype=bf16,scale=row"]),  # F20
]
_HUGE = [  # F4
    Family("rows", every(["cols=8192,dtype=bf16"], (*_SCALES[:3], _EXPONENTS[0])), 3, grows="rows"),
    Family("beyond a grid", ["cols=128,dtype=bf16,scale=1x128"], 1, f"rows={BEYOND_A_GRID}"),
]

SUITES = {"smoke": Suite(listed=_SMOKE), "edges": Suite(_EDGES), "huge": Suite(_HUGE)}

"""The built-in norms. Each family is for the kinds of fault that its comment names.

Every case's special pass has a large mean, and constant, tiny and large values (F19), and dominant elements (F2).
"""

from collections.abc import Sequence

from kernelproof.ops.domains import BEYOND_A_GRID, LONG_AND_ALIGNED, LONG_AND_RAGGED, ONE, PAST_A_TILE, TINY
from kernelproof.ops.suite_parts import DIRECTIONS, TYPES, Family, Suite, every

_LAYOUTS = ("layout=nchw", "layout=nhwc")
_CLAIMS = every(TYPES, DIRECTIONS)
_IMAGE_CLAIMS = every(_CLAIMS, _LAYOUTS)
_ANY_TYPE, _HALVES = "dtype=f32|f16|bf16", "dtype=f16|bf16"
_OTHER_TYPES = ("dtype=f64", "dtype=bf16,params=f32")
_OPTIONS = "weight=0,eps=0.01,pad=1,offset=1"  # F14, F10 and F21.
_MANY_ROWS = f"rows={ONE}|{PAST_A_TILE}|{LONG_AND_ALIGNED}|{LONG_AND_RAGGED}"

_ROW_EDGES = [
    # F1, F2 and F3: a row in one warp, in one block and in many, aligned or not.
    Family("columns", _CLAIMS, 9, "cols", "rows=9"),
    Family("wide rows", DIRECTIONS, 2, f"cols={BEYOND_A_GRID},{_ANY_TYPE}", "rows=3"),
    # F2 in the weight's gradient.
    Family("rows", _CLAIMS, 2, _MANY_ROWS, "cols=136|264"),
    Family("options", _CLAIMS, 3, f"{_OPTIONS},bias=0,layout=t", "rows=33,cols=264|520", at_once=2),
    Family("no rows", every(["rows=0"], DIRECTIONS), 1, _ANY_TYPE),  # F20
    Family("other types", every(_OTHER_TYPES, DIRECTIONS), beside="rows=33"),
]
_ROW_HUGE = [  # F4
    Family("rows", ("cols=4096", "cols=255"), 2, _HALVES, grows="rows"),
    Family("gradients", ["cols=1024,backward=1"], 2, _HALVES, grows="rows"),
]


def _image_edges(own: str) -> list[Family]:
    """`own` has the choices of the keys that only one of the two norms has."""
    return [
        Family("sizes", _IMAGE_CLAIMS, 5, f"n=1|2|3,c=24|48,size,{own}"),
        Family("many channels", every(DIRECTIONS, _LAYOUTS), 1, f"{_ANY_TYPE},{own}", "n=9,c=264,size=8x8"),
        Family(
            "options", _IMAGE_CLAIMS, 2, f"{_OPTIONS},layout_grad=nchw", f"n=3,c=48,size=7x8|15x16,{own}", at_once=2
        ),
    ]


def _image_huge(claim: str, grows: str, beside: str) -> list[Family]:
    claim = f"size=65x63,{claim}"
    return [
        Family("images", every([claim], _LAYOUTS), 3, beside=beside, grows=grows),
        Family("gradients", [f"{claim},backward=1"], 1, beside=beside, grows=grows),
    ]


def _beyond_a_grid(claim: str) -> Family:
    return Family("beyond a grid", every([claim], DIRECTIONS), 1, f"n={BEYOND_A_GRID}")


_GROUP_EDGES = [
    *_image_edges("groups=1|4|24"),
    Family("other types", every(_OTHER_TYPES, _LAYOUTS), beside="n=2,c=24,size=7x9,groups=3"),
    Family("no images", every(["n=0,c=8,size=4x4,groups=2"], DIRECTIONS)),
]
_GROUP_HUGE = [*_image_huge("c=64,groups=8,dtype=f16", "n", f"n={TINY}"), _beyond_a_grid("c=8,size=3x3,groups=2")]

_RUNNING = every(["running=1"], ("dtype=f32", *_OTHER_TYPES), _LAYOUTS)
_BATCH_EDGES = [
    *_image_edges("training=0|1"),
    Family("running statistics", _RUNNING, 2, "size=1x1|7x9,momentum=0.1|0.7", "n=2|4,c=24|40"),
    Family("wide parameters", every(["params=f32"], TYPES[1:], _LAYOUTS, DIRECTIONS), beside="n=5,c=40"),
]
# A statistic is solved at its full length, so the channels make these large.
_BATCH_HUGE = [*_image_huge("n=8,dtype=f16,params=f32", "c", "c"), _beyond_a_grid("c=8,size=2x2")]


def _suites(smoke: str, edges: Suite, huge: Suite) -> dict[str, Suite]:
    return {"smoke": Suite(listed=every([smoke], ("dtype=f16", "backward=1"))), "edges": edges, "huge": huge}


def _row_suites(found: Sequence[str]) -> dict[str, Suite]:
    found_huge = ("rows=1048643,cols=4096,dtype=f16", "rows=4194371,cols=1024,dtype=bf16,backward=1")
    return _suites("rows=33,cols=520", Suite(_ROW_EDGES, found), Suite(_ROW_HUGE, found_huge))


LAYERS = _row_suites(["rows=8193,cols=264,dtype=f16,backward=1"])
RMS = _row_suites([])
GROUPS = _suites(
    "n=2,c=24,size=7x9,groups=4", Suite(_GROUP_EDGES, ["n=2,c=24,size=64x65,groups=1,layout=nhwc"]), Suite(_GROUP_HUGE)
)
_BATCH_FOUND = ("n=3,c=48,size=15x16,offset=1,layout=nhwc", "n=1,c=288,size=2048,dtype=f16,backward=1,layout=nhwc")
BATCHES = _suites("n=4,c=24,size=7x9,params=f32", Suite(_BATCH_EDGES, _BATCH_FOUND), Suite(_BATCH_HUGE))

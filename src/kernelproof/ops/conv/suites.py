"""The built-in convolutions. Each family is for the kinds of fault that its comment names."""

from kernelproof.ops.domains import ALIGNED, BEYOND_A_GRID, SHORT_KINDS, TINY, WHOLE_TILES
from kernelproof.ops.suite_parts import DIRECTIONS, TYPES, Family, Suite, each_of, every

_LAYOUTS = ("layout=nchw", "layout=nhwc")
_WAYS = every(DIRECTIONS, _LAYOUTS)
_CLAIMS = every(TYPES, _WAYS)
_THREE = "filter=3,padding=1"
_CHANNELS = "n=2|3,c=16|32,k=24|48"
_IMAGE = "size=14x17|15x16|9x20"
_PICTURES = f"n=2,{_IMAGE},{_THREE}"
_WINDOW = "filter,stride,padding,dilation=1|2,bias=0|1"
_TRANSPOSED = "size=1d|2d|3d,filter=2|3|4,stride=1|2|3,padding=0|1,output_padding=0|1,dilation=1|2,groups=1|4,bias=0|1"
_DEPTHWISE = "k=40|80,filter=3|5,stride=1|2,padding=0|1|2,dilation=1|2"
_MEMORY = "layout_w=nchw,layout_out=nchw,pad=3,offset=1"

_SMOKE = [
    *every(["n=2,c=16,k=24,size=17x19,filter=3,padding=1"], ["dtype=f32,bias=1", "dtype=bf16,layout=nhwc"]),
    "n=2,c=8,k=12,size=33,filter=4,stride=2,groups=2,backward=1",
    "n=1,c=8,k=4,size=5x6x7,filter=2,stride=2,transposed=1",
]

_EDGES = [
    # F1 and F3, in the channels and in the positions.
    Family("aligned channels", _CLAIMS, 2, each_of("c,k", WHOLE_TILES, ALIGNED), _PICTURES, most_work=4e6),
    Family("other channels", _CLAIMS, 5, each_of("c,k", *SHORT_KINDS), _PICTURES),
    Family("positions", _CLAIMS, 3, "n=1|2|5,size,filter=1|3", "c=8|16,k=8|24"),
    # F2: long sums, forward and in the weight's gradient.
    Family("many channels", every(_WAYS, ["c=1032,size=5x5"]), 1, "dtype=f32|f16|bf16", f"n=2,k=24,{_THREE}"),
    Family("many positions", every(_WAYS, ["n=17,size=65x63"]), 1, "dtype=f32|f16|bf16", f"c=8,k=8,{_THREE}"),
    # F1 and F10 at the image's edge, and F14.
    Family("windows", _CLAIMS, 6, _WINDOW, f"{_CHANNELS},{_IMAGE}"),
    Family("transposed", every(_CLAIMS, ["transposed=1"]), 3, _TRANSPOSED, _CHANNELS),
    Family("groups", _CLAIMS, 2, "groups=2|16,size=1d|2d|3d,bias=0|1", f"{_CHANNELS},{_THREE}"),
    Family("depthwise", every(_CLAIMS, ["n=4,c=40,groups=40"]), 1, _DEPTHWISE, "size=17x15"),
    # F9, F10 and F21.
    Family("memory", _CLAIMS, 2, _MEMORY, f"{_CHANNELS},{_IMAGE},{_THREE}", at_once=2),
    Family("no images", every(_WAYS, ["n=0,bias=1"]), 1, "dtype=f32|f16|bf16", f"{_IMAGE},{_THREE}"),  # F20
    Family("other types", every(("dtype=f64", "tf32=1"), _WAYS), beside=f"{_CHANNELS},{_IMAGE},{_THREE}"),
]
_FOUND = (
    "n=2,c=17,k=1,size=15x17,filter=3,dtype=bf16,padding=1",
    "n=33,c=16,k=16,size=3x3,filter=3,dtype=f16",
    "n=3,c=32,k=48,size=14x2,filter=2,dtype=bf16,stride=3,padding=1,backward=1",
    "n=2,c=16,k=24,size=2x4x6,filter=4,dtype=bf16,padding=1,transposed=1,backward=1,layout=nhwc",
    "n=3,c=32,k=48,size=14x17,filter=3,padding=1,backward=1,layout=nhwc,offset=1",
)

# F4
_HALVES = "dtype=f16|bf16,layout=nchw|nhwc"
_IMAGES = f"n={TINY},size=129x127,{_THREE}"
_HUGE = [
    Family("batches", ["c=32,k=32"], 3, _HALVES, _IMAGES, grows="n"),
    Family("gradients", ["c=32,k=32,backward=x"], 1, _HALVES, _IMAGES, grows="n"),
    Family("depthwise", ["c=64,k=64,groups=64"], 1, _HALVES, _IMAGES, grows="n"),
    # One image that is too large cannot be split along the batch.
    Family("one image", ["n=1,c=16,k=16,filter=1x3x3"], 2, _HALVES, "size=3d", grows="size"),
    Family(
        "beyond a grid",
        every(("groups=1", "groups=8"), DIRECTIONS),
        1,
        f"n={BEYOND_A_GRID}",
        "c=8,k=8,size=5x5,filter=3,dtype=f16",
    ),
]
_FOUND_HUGE = (
    "n=1,c=16,k=16,size=571x1031x517,filter=1x3x3,dtype=bf16",
    "n=4163,c=32,k=32,size=129x127,filter=3,dtype=bf16,backward=w,layout=nhwc",
)

SUITES = {"smoke": Suite(listed=_SMOKE), "edges": Suite(_EDGES, _FOUND), "huge": Suite(_HUGE, _FOUND_HUGE)}

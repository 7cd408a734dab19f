"""The built-in convolutions. They are built from the kinds of fault, which the comments name."""

from collections.abc import Iterator

from kernelproof.ops.suite_parts import DIRECTIONS, GRID_LIMIT, LIMITS, TYPES, every, in_turn, past

_LAYOUTS = ("layout=nchw", "layout=nhwc")


def smoke() -> Iterator[str]:
    yield from every(["n=2,c=16,k=24,size=17x19,filter=3,padding=1"], ["dtype=f32,bias=1", "dtype=bf16,layout=nhwc"])
    yield "n=2,c=8,k=12,size=33,filter=4,stride=2,groups=2,backward=1"
    yield "n=1,c=8,k=4,size=5x6x7,filter=2,stride=2,transposed=1"


def edges() -> Iterator[str]:
    yield from every(_shapes(), DIRECTIONS, _LAYOUTS, TYPES[:1])
    yield from in_turn(every(_shapes(), DIRECTIONS, _LAYOUTS), TYPES[1:])
    plain = "n=3,c=32,k=48,size=14x15,filter=3,padding=1"
    yield from every([plain], ("dtype=f64", "tf32=1"), DIRECTIONS, _LAYOUTS)


def _shapes() -> Iterator[str]:
    for c, k in ((64, 64), (63, 65), (136, 120), (3, 32), (17, 1), (1, 8)):  # F1 and F3 in the channels.
        yield f"n=2,c={c},k={k},size=15x17,filter=3,padding=1"
    yield from ("n=1,c=64,k=72,size=1x1,filter=1", "n=33,c=16,k=16,size=3x3,filter=3")  # F3 in the positions.
    yield "n=2,c=1032,k=24,size=7x7,filter=3,padding=1"  # F2: long sums, forward and in the weight's gradient.
    yield "n=17,c=8,k=8,size=65x63,filter=3,padding=1"
    shape = "n=3,c=32,k=48,size=14x17"
    for window in (  # F1 and F10 at the image's edge.
        "filter=1",
        "filter=1,stride=2",
        "filter=1,padding=1",
        "filter=2,stride=3",
        "filter=3,stride=2,padding=1",
        "filter=7,stride=2,padding=3",
        "filter=1x5,stride=2x1,padding=0x2",
        "filter=3,dilation=2,padding=2",
        "filter=3,dilation=3x1,stride=2,padding=4",
        "filter=3,groups=2",
        "filter=3,groups=16,padding=1,bias=1",  # F14
        "filter=3,bias=1",
        "filter=4,stride=2,padding=1,transposed=1,bias=1",
        "filter=3,stride=2,output_padding=1,groups=4,transposed=1",
        "filter=2,stride=3,dilation=2,transposed=1",
    ):
        yield f"{shape},{window}"
    for depthwise in ("k=40,filter=3,padding=1", "k=40,filter=5,stride=2,padding=2", "k=80,filter=3,dilation=2"):
        yield f"n=8,c=40,size=33x31,groups=40,{depthwise}"
    yield from ("n=2,c=24,k=40,size=1031,filter=5,stride=2,padding=2", "n=2,c=24,k=40,size=65,filter=3,transposed=1")
    yield "n=2,c=16,k=24,size=5x9x11,filter=3,padding=1"
    yield "n=1,c=16,k=8,size=4x7x9,filter=1x3x2,stride=2x1x2,transposed=1"
    for memory in ("layout_w=nchw", "layout_out=nchw", "pad=3", "offset=1"):  # F9, F10 and F21.
        yield f"{shape},filter=3,padding=1,{memory}"
    yield "n=0,c=8,k=8,size=9x9,filter=3,bias=1"  # F20, and below it taps that meet only padding.
    yield "n=3,c=32,k=48,size=14x2,filter=2,stride=3,padding=1"


def huge() -> Iterator[str]:
    for limit, layout in zip(LIMITS, (*_LAYOUTS, _LAYOUTS[0]), strict=True):
        yield f"n={past(limit, 32 * 129 * 127)},c=32,k=32,size=129x127,filter=3,padding=1,dtype=f16,{layout}"
        # One image that is too large cannot be split along the batch.
        yield f"n=1,c=16,k=16,size={past(limit, 16 * 1031 * 517)}x1031x517,filter=1x3x3,dtype=bf16,{layout}"
    large = f"n={past(2**31, 32 * 129 * 127)},c=32,k=32,size=129x127,filter=3,dtype=bf16,layout=nhwc"
    yield from every([large], ("backward=x", "backward=w"))
    yield f"n={past(2**31, 64 * 129 * 127)},c=64,k=64,size=129x127,filter=3,padding=1,groups=64,dtype=f16"
    yield from every([f"n={GRID_LIMIT + 2},c=8,k=8,size=5x5,filter=3,dtype=f16"], ("groups=1", "groups=8"), DIRECTIONS)


SUITES = {"smoke": smoke, "edges": edges, "huge": huge}

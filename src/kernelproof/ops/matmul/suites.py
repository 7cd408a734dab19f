"""The built-in matmul cases. Each family is for the kinds of fault that its comment names."""

from kernelproof.ops.domains import (
    ALIGNED,
    BEYOND_A_GRID,
    EMPTY,
    LONG_AND_ALIGNED,
    LONG_AND_RAGGED,
    ONE,
    PAST_A_TILE,
    RAGGED,
    TINY,
    WHOLE_TILES,
)
from kernelproof.ops.suite_parts import Family, Suite, each_of, every

_TYPES = ("dtype=f64", "dtype=f32", "dtype=f32,tf32=1", "dtype=f16", "dtype=bf16", "dtype=i8")
_TYPES_AND_WIDE_OUTPUTS = (*_TYPES, "dtype=f16,out=f32", "dtype=bf16,out=f32")
_LAYOUTS = ("layout=nn", "layout=nt", "layout=tn", "layout=tt")
_TILES = (8, 16, 32, 64, 128, 256)
_ALIGNED_SIZES = each_of("m,n,k", WHOLE_TILES, ALIGNED)  # A library's fastest kernels need them.


def _smoke() -> list[str]:
    """Every type and every feature once, in a few seconds."""
    scaled = ("f8e4m3,scale=row", "f8e4m3fnuz,scale=tensor", "f6e2m3,scale=mx", "f4e2m1,scale=nvfp4,pack=1")
    return [
        *every(_TYPES_AND_WIDE_OUTPUTS, ("m=128,n=128,k=128,layout=nt", "m=67,n=131,k=259")),
        *every(["m=65,n=33,k=129"], (*_LAYOUTS[1:], "layout=nnt")),
        "m=1,n=257,k=64",
        "m=257,n=1,k=64",
        "m=0,n=8,k=8",
        "m=8,n=8,k=0,beta=2",
        "m=16,n=24,k=4099,dtype=f16",
        "m=40,n=56,k=72,alpha=-2,beta=0.5",
        "m=40,n=56,k=72,alpha=0.7,beta=1.3,c=inplace",
        "m=40,n=56,k=72,c=separate",
        "m=33,n=47,k=65,batch=5",
        "m=33,n=47,k=65,batch=5,view_a=batch_middle,view_b=broadcast_batch",
        "m=33,n=47,k=65,lda=+7,ldb=+1,ldd=+3,offset_a=1,offset_d=1",
        "m=33,n=47,k=65,dtype=f64,view_a=step,view_b=flip_rows",
        *(f"m=48,n=64,k=128,dtype={each},out=bf16,layout=nt" for each in scaled),
        "m=40,n=56,k=72,bias=f32,act=gelu,aux=f32",
    ]


def _plain() -> list[Family]:
    """Many faults need two or three conditions at once, so each kind meets every type and layout."""
    claims = every(_TYPES_AND_WIDE_OUTPUTS, _LAYOUTS)
    beside_tiles = [tile + step for tile in _TILES for step in (-1, 1)]
    gaps = "lda,ldb,ldd,offset_a,offset_b,offset_d"
    views = f"{each_of('view_a,view_b', 'step', 'broadcast_rows', 'broadcast_cols')},view_d=step"
    batches = each_of("view_a,view_b", "batch_middle", "batch_inner", "broadcast_batch")
    batches += f",view_d=batch_middle|batch_inner,{each_of('stride_a,stride_b,stride_d', '+8')}"
    flips = each_of("view_a,view_b,view_d", "flip_rows", "flip_cols")
    long_sums = ["dtype=f16,out=f32", *every(("dtype=bf16", *_TYPES_AND_WIDE_OUTPUTS[-2:]), ["layout=nt"])]
    return [
        # F1
        Family("whole tiles", claims, 6, each_of("m,n,k", *_TILES)),
        Family("large whole tiles", claims, 1, each_of("m,n,k", *_TILES[-2:])),
        Family("beside a tile", claims, 12, each_of("m,n,k", *beside_tiles)),
        Family("any sizes", claims, 2, "m,n,k"),
        # F3 and F20: tiny dimensions take other kernels.
        Family("a tiny size", claims, 6, each_of("m,n,k", ONE, TINY), at_once=1),
        Family("an empty size", claims, 3, each_of("m,n,k", EMPTY), at_once=1),
        Family("C alone", every(claims, ["k=0,beta=2"])),
        # F2: a long K is split. How depends on K itself, so there are many lengths.
        Family("a long K", claims, 2, f"k={LONG_AND_ALIGNED}|{LONG_AND_RAGGED}", "m=24|40,n=24|40", most_work=5e6),
        Family("a K beyond 2^15", claims, 1, "k=32769|32776", "m=8|12,n=8|24"),
        Family("many long sums", every(long_sums, ["m=64,n=64"]), 12, f"k={LONG_AND_ALIGNED}", most_work=3e7),
        # F14 and F13.
        Family("alpha", claims, 1, "alpha=negative|whole|fraction"),
        Family("alpha and beta", claims, 3, "alpha=0|1|3,beta=1|-2|3,c=separate|inplace"),
        Family("C is ignored", every(claims, ["c=separate"])),
        # F9, F10 and F21.
        Family("aligned gaps", claims, 2, each_of(gaps, "aligned"), _ALIGNED_SIZES, at_once=3),
        Family("gaps that misalign", claims, 3, each_of(gaps, "odd"), _ALIGNED_SIZES, at_once=2),
        Family("views", claims, 4, views, at_once=2),
        Family("C's place", every(claims, ["beta=1"]), 1, "view_c=step|broadcast_rows|broadcast_cols", "ldc,offset_c"),
        Family("a batch", claims, 1, "batch=2|3|5"),
        Family("views of a batch", claims, 3, batches, "batch=2|3|5", at_once=3),
        # Only NumPy has negative strides.
        Family("flips", every(["dtype=f64"], _LAYOUTS), 2, flips),
        Family("a flipped batch", every(["dtype=f64,batch=3,view_a=flip_batch+flip_cols"], _LAYOUTS)),
    ]


def _narrow() -> list[Family]:
    """F15 and F16: every format meets every way to scale. F3 and F2: each such way meets tiny and long sizes."""
    formats = [f"dtype={name}" for name in ("f8e4m3", "f8e4m3fnuz", "f8e5m2", "f8e5m2fnuz")]
    formats += ["dtype=f8e4m3,dtype_b=f8e5m2", "dtype=f8e5m2,dtype_b=f8e4m3"]
    formats = every(formats, ["layout=nt"])
    scales = ("scale=tensor", "scale=row", "scale=1x128,scale_b=128x128", "scale=1x128", "scale=mx")
    scaled, simply_scaled = every(formats[:2], scales, ["out=bf16"]), every(formats[:2], scales[:2])
    sizes = "m=1|3|17|129|260,n=16|128|144|384|2048,k=32|384|512|1024|1040"
    options = ("out=bf16,fast_acc=1", "out=f32", "out=f16,bias=f16", "out=bf16,bias=bf16,fast_acc=1")
    outputs = ("scale_d=0", "scale_d=1", "amax=1", "saturate=0")
    tiny = ("dtype=f4e2m1,scale=mx", "dtype=f4e2m1,scale=nvfp4", "dtype=f6e2m3,scale=mx", "dtype=f6e3m2,scale=mx")
    packed = every(tiny, ("pack=0", "pack=1", "pack=1,swizzle=128x4", "pack=1,swizzle=32x8"))
    packed += ["dtype=f8e4m3,dtype_b=f4e2m1,out=bf16,scale=mx,pack=1"]
    swizzled = every(formats[:1], ["out=bf16,scale=mx"], ("swizzle=128x4", "swizzle=8x4"))
    whole = each_of("m,n,k", WHOLE_TILES)
    return [
        Family("FP8 formats", every(formats, scales, ["out=bf16,k=512"]), 1, "m=64|132,n=128|256"),
        Family("FP8 sizes", scaled, 5, sizes),
        Family("FP8 and a long K", every(scaled, ["k=16400"]), 1, "m=3|17,n=16|48"),
        Family("ragged FP8", scaled, 1, each_of("m,n,k", RAGGED, PAST_A_TILE)),
        Family("FP8 options", every(simply_scaled, options), 2, sizes),
        # F14 and F23: an FP8 output is scaled, and saturates or does not.
        Family("FP8 outputs", every(formats[:3], scales[:1], outputs), 1, whole),
        Family("scaled i8", every(["dtype=i8,out=f32,layout=nt"], scales[:2]), 1, whole),
        # F10: sizes that are no multiples of 128 leave padding among swizzled scales.
        Family("FP4 and FP6", every(packed, ["layout=nt"]), 2, "m=3|128,n=128|144,k=96|256"),
        Family("swizzled FP8", swizzled, 4, sizes),
    ]


def _epilogues() -> list[Family]:
    """F14 and F5: each step and each further output, on whole tiles, partial ones, one row and a K that is split."""
    claims = every(("act=gelu", "act=gelu_tanh"), ("bias=f32", "dtype=bf16,bias=bf16,partials=bf16"))
    for dtype, other in (("f32", "bf16"), ("bf16", "f32"), ("f16", "f32")):
        steps = [f"bias={dtype}", f"bias={other},bias_axis=m", "act=clamp", f"act=relu,bias={dtype}"]
        steps += [f"act={act},bias={dtype},aux={dtype}" for act in ("gelu", "gelu_tanh", "swish")]
        steps += [f"act={act},aux={dtype},backward=1,bias=f32,dbias=d" for act in ("relu", "gelu_tanh")]
        steps += [f"bias=f32,dbias={side}" for side in "ab"]
        steps += ["alpha=-2,beta=0.5,alpha_vector=1,scale_c=1,scale_d=1,amax=1"]
        claims += every([f"dtype={dtype}"], steps)
    sizes = f"m={ONE}|{WHOLE_TILES}|{PAST_A_TILE}|{ALIGNED},n={WHOLE_TILES}|{ALIGNED}|{RAGGED}"
    sizes += f",k={WHOLE_TILES}|{ALIGNED}|{RAGGED}|{LONG_AND_ALIGNED}"
    return [Family("epilogues", claims, 4, f"{sizes},layout=nn|nt|tnt")]


def _sparse() -> list[Family]:
    """F16: every pattern of a group of four, on whole and partial tiles, beside one column, and in a long K."""
    claims = every(("dtype=f16", "dtype=bf16", "dtype=i8", "dtype=f8e4m3,out=bf16"), ("sparse=a", "sparse=b"))
    whole = f"{each_of('m,n', WHOLE_TILES)},k={WHOLE_TILES}|{LONG_AND_ALIGNED},layout=nn|nt"
    partial = f"{each_of('m,n', ONE, RAGGED, PAST_A_TILE)},k=68|144|512,layout=nn|nt"
    epilogue = "dtype=f16,batch=3,alpha=-2,beta=0.5,bias=f16,bias_axis=m,act=relu,sparse=a"
    return [
        Family("sparse, whole tiles", claims, 2, whole),
        Family("sparse, partial tiles", claims, 3, partial),
        Family("sparse, an epilogue", [epilogue], 1, each_of("m,n,k", WHOLE_TILES)),
    ]


def _huge() -> list[Family]:
    """F4: each operand in turn is the large one, and so is the batch."""
    halves = ("dtype=f16", "dtype=bf16")
    others = ["dtype=f32", *every(("dtype=f8e4m3,out=bf16,scale=row", "dtype=i8"), ["layout=nt"])]
    grid = ("dtype=f32", "dtype=f16", "dtype=f64,beta=1")
    return [
        Family("matrices", halves, 5, "layout=nn|nt|tn|ttt", _ALIGNED_SIZES, grows="m,n"),
        # With beta=1, cuBLAS rounds the product before it adds C, and that known fault would hide a wrong index.
        Family("in place", ["n=32776,k=24,dtype=f16,layout=ttt,beta=2,c=inplace"], 3, grows="m"),
        Family("batches", ["dtype=f16"], 3, beside=f"batch={TINY}", grows="batch"),
        Family("other types", others, 1, beside=each_of("m,n,k", WHOLE_TILES), grows="m"),
        Family("beyond a grid", grid, 1, f"batch={BEYOND_A_GRID}", "m=5|8,n=5|8,k=24"),
    ]


_FOUND = (
    "m=64,n=64,k=12808,dtype=f16,out=f32",
    "m=64,n=64,k=12808,dtype=f16",
    "m=24,n=40,k=5121,dtype=bf16,out=f32,layout=tn",
    "m=32,n=16,k=768,dtype=f8e4m3,layout=nt,scale=tensor,scale_d=1",
    "m=260,n=144,k=384,dtype=f8e4m3,out=bf16,layout=nt,scale=1x128,scale_b=128x128",
    "m=1,n=264,k=520,layout=tnt,bias=f32",
    "m=136,n=136,k=1,dtype=i8,layout=nt",
)
_SPARSE_HUGE = "m=525360,n=32,k=4096,dtype=f16,layout=nt,sparse=a"  # Libraries need whole tiles.

SUITES = {
    "smoke": Suite(listed=_smoke()),
    "edges": Suite([*_plain(), *_narrow(), *_epilogues(), *_sparse()], _FOUND),
    "huge": Suite(_huge(), [_SPARSE_HUGE]),
}

"""The built-in matmul cases. They are built from the kinds of fault, which the comments name."""

import itertools
from collections.abc import Iterator

from kernelproof.ops.suite_parts import GRID_LIMIT, LIMITS, every, in_turn, past
from kernelproof.ops.weight_only_matmul import suites as weight_only

_TYPES = ("dtype=f64", "dtype=f32", "dtype=tf32", "dtype=f16", "dtype=bf16", "dtype=i8")
_WIDE_OUTPUTS = ("dtype=f16,out=f32", "dtype=bf16,out=f32")
_LAYOUTS = ("nn", "nt", "tn", "tt")


def smoke() -> Iterator[str]:
    """Every type and every feature once, in a few seconds."""
    for types in _TYPES + _WIDE_OUTPUTS:
        yield f"m=128,n=128,k=128,{types},layout=nt"
        yield f"m=67,n=131,k=259,{types}"
    for layout in ("nt", "tn", "tt", "nnt"):
        yield f"m=65,n=33,k=129,layout={layout}"
    yield "m=1,n=257,k=64"
    yield "m=257,n=1,k=64"
    yield "m=0,n=8,k=8"
    yield "m=8,n=8,k=0,beta=2"
    yield "m=16,n=24,k=4099,dtype=f16"
    yield "m=40,n=56,k=72,alpha=-2,beta=0.5"
    yield "m=40,n=56,k=72,alpha=0.7,beta=1.3,c=inplace"
    yield "m=40,n=56,k=72,c=separate"
    yield "m=33,n=47,k=65,batch=5"
    yield "m=33,n=47,k=65,batch=5,view_a=batch_middle,view_b=broadcast_batch"
    yield "m=33,n=47,k=65,lda=+7,ldb=+1,ldd=+3,offset_a=1,offset_d=1"
    yield "m=33,n=47,k=65,dtype=f64,view_a=step,view_b=flip_rows"
    for scaled in ("f8e4m3,scale=row", "f8e4m3fnuz,scale=tensor", "f6e2m3,scale=mx", "f4e2m1,scale=nvfp4,pack=1"):
        yield f"m=48,n=64,k=128,dtype={scaled},out=bf16,layout=nt"
    yield "m=40,n=56,k=72,bias=f32,act=gelu,aux=f32"
    yield "n=32,k=64,dtype=bf16,groups=5+0+19,layout=nt"


def edges() -> Iterator[str]:
    """Many faults need two or three conditions at once, so each kind meets every type and layout."""
    for types, layout in itertools.product(_TYPES + _WIDE_OUTPUTS, _LAYOUTS):
        for case in _edge_cases():
            yield f"{case},{types},layout={layout}"
    for layout in _LAYOUTS:
        yield f"m=33,n=47,k=65,dtype=f64,layout={layout},view_a=flip_rows,view_b=flip_rows,view_d=flip_cols"
        yield f"m=33,n=47,k=65,dtype=f64,layout={layout},batch=3,view_a=flip_batch+flip_cols,view_b=flip_cols"
    yield from _long_sums()
    yield from _narrow()
    yield from _epilogues()
    # F20: empty groups first, last and between others.
    groups = [f"groups={sizes}" for sizes in ("32+64+16", "0+24+0+0+136+8+0", "1+3+17+129")]
    yield from every(["n=48,k=80"], groups, ("dtype=bf16", "dtype=f32"), ("layout=nn", "layout=nt"))
    yield from every(["m=48,n=80,group_axis=k,layout=tn"], groups, ("dtype=bf16", "dtype=f32"))
    yield from _scaled_groups(groups)
    yield from _sparse()
    yield from weight_only.edges()


def _edge_cases() -> Iterator[str]:
    for tile in (8, 16, 32, 64, 128, 256):  # F1
        yield f"m={tile},n={tile},k={tile}"
        yield f"m={tile - 1},n={tile + 1},k={tile + 1}"
        yield f"m={tile + 1},n={tile - 1},k={tile - 1}"
    yield "m=521,n=389,k=127"
    for tiny in (1, 2, 3, 7, 17):  # F3: tiny dimensions take other kernels.
        yield f"m={tiny},n=264,k=520"
        yield f"m=264,n={tiny},k=520"
    yield "m=1,n=1,k=1"
    yield "m=136,n=136,k=1"
    for k in (4097, 8200, 32769):  # F2: a long K is split, and leaves a remainder.
        yield f"m=24,n=40,k={k}"
    yield from ("m=0,n=16,k=16", "m=16,n=0,k=16", "m=24,n=16,k=0", "m=24,n=16,k=0,beta=2")  # F20
    shape = "m=72,n=88,k=104"
    for scalars in ("alpha=-2", "alpha=3,beta=-2", "alpha=0,beta=3", "beta=1,c=inplace", "c=separate"):
        yield f"{shape},{scalars}"
    for memory in (
        "lda=+8,ldb=+16,ldd=+24",
        "lda=+1,ldb=+3,ldd=+1",
        "offset_a=1,offset_b=1,offset_d=1",
        "view_a=step,view_b=step,view_d=step",
        "view_a=broadcast_rows,beta=1,view_c=broadcast_cols",
        "batch=3",
        "batch=3,view_b=broadcast_batch",
        "batch=3,view_a=batch_middle,view_b=batch_inner,view_d=batch_middle",
    ):
        yield f"{shape},{memory}"


def _long_sums() -> Iterator[str]:
    """F2: how one tile's K is split depends on K itself, so many lengths each leave the least aligned remainder."""
    lengths = [f"m=64,n=64,k={64 * tiles + 8}" for tiles in range(67, 512, 7)]
    yield from every(lengths, _WIDE_OUTPUTS[:1])
    yield from in_turn(lengths[::2], [f"{types},layout=nt" for types in ("dtype=bf16", *_WIDE_OUTPUTS)])


def _narrow() -> Iterator[str]:
    """F15 and F16: every format meets every way to scale. F3 and F2: each such way meets tiny and long sizes."""
    formats = [f"dtype={name}" for name in ("f8e4m3", "f8e4m3fnuz", "f8e5m2", "f8e5m2fnuz")]
    formats += ["dtype=f8e4m3,dtype_b=f8e5m2", "dtype=f8e5m2,dtype_b=f8e4m3"]
    scales = ("scale=tensor", "scale=row", "scale=1x128,scale_b=128x128", "scale=1x128", "scale=mx")
    sizes = [f"m={m},n={n},k={k}" for m, n, k in ((1, 128, 512), (3, 2048, 32), (17, 16, 1040), (260, 384, 1024))]
    sizes += ["m=129,n=144,k=16400", "m=33,n=47,k=65"]
    for case in (
        *every(formats, scales, ["m=132,n=256,k=512,out=bf16"]),
        *every(formats[:2], scales, sizes, ["out=bf16"]),
        *every(formats[:2], scales[:2], sizes[3:5], ("out=bf16,fast_acc=1", "out=f32", "out=f16,bias=f16")),
        *every(formats[:2], scales[:2], sizes[:3], ["out=bf16,bias=bf16,fast_acc=1"]),
        # F14 and F23: an FP8 output is scaled, and saturates or does not.
        *every(formats[:3], ["m=32,n=48,k=64,scale=tensor"], ("scale_d=0", "scale_d=1", "amax=1", "saturate=0")),
        *every(["m=33,n=48,k=64,dtype=i8,out=f32"], scales[:2]),
        *every(
            ("dtype=f4e2m1,scale=mx", "dtype=f4e2m1,scale=nvfp4", "dtype=f6e2m3,scale=mx", "dtype=f6e3m2,scale=mx"),
            ("m=128,n=128,k=256", "m=3,n=144,k=96"),  # F10: the second has padding among its scales.
            ("pack=0", "pack=1", "pack=1,swizzle=128x4", "pack=1,swizzle=32x8"),
        ),
        *every(["dtype=f8e4m3,out=bf16,scale=mx"], sizes[:4], ("swizzle=128x4", "swizzle=8x4")),
        "m=64,n=64,k=256,dtype=f8e4m3,dtype_b=f4e2m1,out=bf16,scale=mx,pack=1",
    ):
        yield f"{case},layout=nt"


def _scaled_groups(groups: list[str]) -> Iterator[str]:
    """F15: a scale of the wrong group, beside empty groups and on partial tiles."""
    scales = ("scale=tensor", "scale=row", "scale=row,fast_acc=1", "scale=1x128,scale_b=128x128")
    yield from every(["n=144,k=272,dtype=f8e4m3,layout=nt"], groups, scales)
    yield from every(
        ["n=48,k=80,layout=nt,scale=row"], groups[1:2], ("dtype=f8e4m3fnuz", "dtype=f8e5m2,dtype_b=f8e4m3")
    )
    yield "n=32,k=4112,dtype=f8e4m3,groups=1+0+18,layout=nt,scale=row"
    along_k = ("groups=32+64+16", "groups=0+48+0+0+272+16+0")
    yield from every(["m=48,n=80,dtype=f8e4m3,group_axis=k,layout=nt"], along_k, scales[:2])


def _sparse() -> Iterator[str]:
    """F16: every pattern of a group of four, on whole and partial tiles, beside one column, and in a long K."""
    sizes = ("m=128,n=128,k=128", "m=48,n=80,k=144", "m=33,n=47,k=68", "m=16,n=32,k=8256")
    types = ("dtype=f16", "dtype=bf16", "dtype=i8", "dtype=f8e4m3,out=bf16")
    yield from in_turn(every(sizes, types, ("sparse=a", "sparse=b")), ("layout=nt", "layout=nn"))
    yield from every(("m=272,n=1,k=512,sparse=a", "m=1,n=272,k=512,sparse=b"), types[:2], ["layout=nt"])
    yield "m=48,n=80,k=144,dtype=f16,batch=3,alpha=-2,beta=0.5,bias=f16,bias_axis=m,act=relu,sparse=a"


def _epilogues() -> Iterator[str]:
    """F14 and F5: each step and each further output, on whole tiles, partial ones, one row and a K that is split."""
    sizes = ("m=128,n=128,k=64", "m=65,n=136,k=72", "m=1,n=264,k=520", "m=24,n=40,k=8200")
    for dtype, other in (("f32", "bf16"), ("bf16", "f32"), ("f16", "f32")):
        steps = [f"bias={dtype}", f"bias={other},bias_axis=m", "act=clamp", f"act=relu,bias={dtype}"]
        steps += [f"act={act},bias={dtype},aux={dtype}" for act in ("gelu", "gelu_tanh", "swish")]
        steps += [f"act={act},aux={dtype},backward=1,bias=f32,dbias=d" for act in ("relu", "gelu_tanh")]
        steps += [f"bias=f32,dbias={side}" for side in "ab"]
        steps += ["alpha=-2,beta=0.5,alpha_vector=1,scale_c=1,scale_d=1,amax=1"]
        yield from in_turn(every(sizes, steps, [f"dtype={dtype}"]), ("layout=nt", "layout=nn", "layout=tnt"))
    yield from every(sizes, ("act=gelu", "act=gelu_tanh"), ("bias=f32", "dtype=bf16,bias=bf16,partials=bf16"))


def huge() -> Iterator[str]:
    """F4: each operand in turn is the large one, and so is the batch."""
    for limit in LIMITS:
        yield f"m={past(limit, 256)},n=256,k=48,dtype=bf16"
        yield f"m={past(limit, 32776)},n=32776,k=24,dtype=f16,layout=ttt,beta=1,c=inplace"
        yield f"m={past(limit, 4104)},n=24,k=4104,dtype=f16"
        yield f"m=24,n={past(limit, 4104)},k=4104,dtype=bf16,layout=nt"
        yield f"m=257,n=264,k=16,dtype=f16,batch={past(limit, 257 * 264)}"
    yield f"m={past(2**29, 520)},n=520,k=16"
    yield f"m={past(2**32, 4112)},n=32,k=4112,dtype=f8e4m3,out=bf16,layout=nt,scale=row"
    yield f"m={past(2**32, 4104)},n=32,k=4104,dtype=i8,layout=nt"
    yield from every([f"m=5,n=8,k=24,batch={GRID_LIMIT + 2}"], ("dtype=f32", "dtype=f16", "dtype=f64,beta=1"))
    yield f"m={16 * past(2**31, 16 * 4096)},n=32,k=4096,dtype=f16,layout=nt,sparse=a"
    yield f"n=32,k=4096,dtype=f8e4m3,groups={past(2**31, 4096)}+0+48,layout=nt,scale=row"
    yield from weight_only.huge()


SUITES = {"smoke": smoke, "edges": edges, "huge": huge}

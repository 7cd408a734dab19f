"""The built-in matmul cases. They are built from the kinds of fault, which the comments name."""

import itertools
from collections.abc import Iterator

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


def edges() -> Iterator[str]:
    """Many faults need two or three conditions at once, so each kind meets every type and layout."""
    for types, layout in itertools.product(_TYPES + _WIDE_OUTPUTS, _LAYOUTS):
        for case in _edge_cases():
            yield f"{case},{types},layout={layout}"
    for layout in _LAYOUTS:
        yield f"m=33,n=47,k=65,dtype=f64,layout={layout},view_a=flip_rows,view_b=flip_rows,view_d=flip_cols"
        yield f"m=33,n=47,k=65,dtype=f64,layout={layout},batch=3,view_a=flip_batch+flip_cols,view_b=flip_cols"


def _edge_cases() -> Iterator[str]:
    for tile in (8, 16, 32, 64, 128, 256):  # Partial tiles.
        yield f"m={tile},n={tile},k={tile}"
        yield f"m={tile - 1},n={tile + 1},k={tile + 1}"
        yield f"m={tile + 1},n={tile - 1},k={tile - 1}"
    yield "m=521,n=389,k=127"
    for tiny in (1, 2, 3, 7, 17):  # Tiny dimensions take other kernels.
        yield f"m={tiny},n=264,k=520"
        yield f"m=264,n={tiny},k=520"
    yield "m=1,n=1,k=1"
    yield "m=136,n=136,k=1"
    for k in (4097, 8200, 32769):  # A long K is split, and leaves a remainder.
        yield f"m=24,n=40,k={k}"
    yield from ("m=0,n=16,k=16", "m=16,n=0,k=16", "m=24,n=16,k=0", "m=24,n=16,k=0,beta=2")  # Empty.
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

"""The built-in cases with integer weights."""

from collections.abc import Iterator

from kernelproof.ops.suite_parts import every, in_turn, past

_FOUR_BITS = ("dtype_b=i4,pack=1", "dtype_b=u4,pack=1", "dtype_b=u4,zeros_b=1,pack=1")
_TYPES = ("dtype=bf16,layout=nt", "dtype=f16,layout=nt", "dtype=bf16,layout=nn")


def edges() -> Iterator[str]:
    """F15 and F16: each type meets each length of a group. F1 to F3: and one row, partial tiles and a long K."""
    groups = [f"scale_b=1x{length}" for length in (32, 64, 128, 256)]
    yield from every(["m=17,n=80,k=768"], _FOUR_BITS, groups, _TYPES[:2])
    sizes = ("m=1,n=272,k=1024", "m=3,n=16,k=128", "m=129,n=144,k=384", "m=8,n=48,k=8320", "m=33,n=47,k=202")
    yield from in_turn(every(sizes, _FOUR_BITS, ["scale_b=1x128"]), _TYPES)
    yield from in_turn(every(sizes, ["dtype_b=i8"], ("scale_b=row", "scale_b=1x64,zeros_b=1")), _TYPES)
    yield from every(
        ["m=17,n=80,k=256,dtype=bf16,layout=nt"],
        ("dtype_b=i4,scale_b=1x32,zeros_b=1", "dtype_b=u4,scale_b=row,pack=1", "dtype_b=i8,scale_b=row,out=f32"),
    )
    yield "m=0,n=16,k=128,dtype=bf16,dtype_b=u4,layout=nt,scale_b=1x128,pack=1"  # F20
    yield "m=17,n=80,k=256,dtype=bf16,dtype_b=u4,layout=nt,scale_b=1x64,pack=1,pad_a=8,pad_b=16,pad_scale_b=8"  # F9


def huge() -> Iterator[str]:
    """F4: B's bytes pass 2^31, and so its packed weights pass 2^32."""
    yield f"m=3,n={16 * past(2**31, 16 * 4096)},k=8192,dtype=bf16,dtype_b=u4,layout=nt,scale_b=1x128,pack=1"
    yield f"m=3,n={16 * past(2**31, 16 * 4096)},k=4096,dtype=bf16,dtype_b=i8,layout=nt,scale_b=row"

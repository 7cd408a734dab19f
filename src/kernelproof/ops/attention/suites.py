"""The built-in attention cases. They are built from the kinds of fault, which the comments name."""

from collections.abc import Iterator

from kernelproof.ops.attention.serving import suites as serving
from kernelproof.ops.suite_parts import DIRECTIONS, GRID_LIMIT, LIMITS, TYPES, every, in_turn, past

_HALVES = TYPES[1:]
_MASKS = ("causal=0", "causal=1", "mask=bool", "mask=add")


def smoke() -> Iterator[str]:
    yield from in_turn(every(["heads=2,len=65,dim=64"], _MASKS), TYPES)
    yield "batch=2,heads=4,kv_heads=2,len=33,kv_len=70,dim=32,backward=1"


def edges() -> Iterator[str]:
    """Every case's special pass has extreme logits, and large finite numbers in an additive mask (F11)."""
    # F1: whole and partial tiles, and whole small tiles that are half of a large one.
    lengths = [f"heads=2,len={length},dim=64" for length in (63, 64, 129, 192, 256)]
    yield from in_turn(every(lengths, _MASKS, DIRECTIONS), _HALVES)
    yield from every(lengths[::2], _MASKS[:3], DIRECTIONS, TYPES[:1])
    yield from in_turn(every(_shapes(), DIRECTIONS), TYPES)
    # F14: a scale of one, zero and below zero meets each way to hide keys.
    scales = [f"heads=2,len=40,dim=64,scale={scale}" for scale in (1, 0, -0.25)]
    yield from every(scales, _MASKS[:3], ("dtype=f32", "dtype=bf16"))
    yield from in_turn(every(scales, _MASKS[:2], DIRECTIONS[1:]), _HALVES)
    yield from every(["heads=3,len=33,kv_len=47,dim=24,dtype=f64"], _MASKS[1:3], DIRECTIONS)
    yield from serving.edges()


def _shapes() -> Iterator[str]:
    for tiny in (1, 3, 17):  # F3: decoding takes other kernels, which split the keys.
        yield f"batch=2,heads=4,len={tiny},kv_len=1031,dim=128"
    yield from ("heads=2,len=257,kv_len=1,dim=64", "heads=2,len=130,kv_len=3,dim=64")
    yield "heads=2,len=8,kv_len=8200,dim=64"  # F2
    for dim in (8, 40, 72, 160, 256, 33):  # F1 and F21 along the features.
        yield f"heads=2,len=70,kv_len=90,dim={dim}"
    yield "heads=2,len=70,dim=192,v_dim=128"
    for causal in ("1", "end"):  # F11: the mask's edge, with unequal lengths.
        yield f"heads=2,len=50,kv_len=150,dim=64,causal={causal}"
    yield "heads=2,len=150,kv_len=50,dim=64,causal=1"
    shape = "batch=2,heads=6,len=72,kv_len=88,dim=64"
    yield f"{shape},mask=bool,masked_rows=1"
    for keys in (
        *(f"mask={kind},mask_axes={axes}" for kind, axes in (("bool", "bk"), ("add", "hqk"), ("bool", "bhqk"))),  # F9
        "kv_heads=2",
        "kv_heads=1,causal=1",
        "kv_heads=1,broadcast=1",
        "layout=blhd",
        "layout=lbhd,layout_grad=bhld",
        "layout_grad=bhdl",
        "pad=8",  # F10
        "pad=1",  # F21
        "offset=8",
    ):
        yield f"{shape},{keys}"
    yield from ("batch=0,heads=2,len=16,dim=64", "heads=2,len=0,kv_len=32,dim=64")  # F20


def huge() -> Iterator[str]:
    for limit in LIMITS:
        yield f"batch={past(limit, 16 * 129 * 128)},heads=16,len=129,dim=128,dtype=bf16"
        yield f"heads=2,len={past(limit, 2 * 128)},kv_len=72,dim=128,dtype=f16"
    yield f"batch={past(2**31, 16 * 129 * 128)},heads=16,len=129,dim=128,dtype=bf16,layout=blhd,backward=1"
    yield f"len={past(2**31, 32776)},kv_len=32776,dim=64,dtype=bf16,mask=add"
    yield "heads=2,len=32769,dim=128,dtype=bf16,causal=1"
    many = [f"{axis}={GRID_LIMIT + 2},len=17,dim=32,dtype=f16" for axis in ("batch", "heads")]
    yield from every(many, DIRECTIONS)
    yield from serving.huge()


SUITES = {"smoke": smoke, "edges": edges, "huge": huge}

"""The built-in quantisation cases. They are built from the kinds of fault, which the comments name."""

from collections.abc import Iterator

from kernelproof.ops.suite_parts import GRID_LIMIT, LIMITS, TYPES, every, in_turn, past

_SCALES = ("scale=tensor", "scale=row", "scale=1x128", "scale=128x128")
_EXPONENTS = ("scale=mx", "scale=mx,exponent=up")


def smoke() -> Iterator[str]:
    yield "rows=33,cols=256,dtype=bf16,out=f8e4m3,scale=1x128"
    yield "rows=33,cols=100,dtype=f16,out=i8,scale=row"


def edges() -> Iterator[str]:
    """Every case's special pass has ties, zero blocks, outliers, NaN and Inf, and exponents at their edges (F23)."""
    # F1 and F3: whole blocks, partial ones, and a single row.
    shapes = ("rows=256,cols=256", "rows=131,cols=385", "rows=1,cols=4096")
    yield from in_turn(every(shapes, _SCALES, ("out=f8e4m3", "out=i8")), TYPES)
    yield from in_turn(every(shapes, _EXPONENTS, ("out=f8e4m3", "out=f8e5m2")), TYPES)
    # F16: each type has a largest value of its own.
    others = ("out=f8e5m2", "out=f8e4m3fnuz", "out=f8e5m2fnuz")
    yield from in_turn(every(["rows=40,cols=384"], _SCALES[1:3], others), TYPES)
    yield from every(["rows=40,cols=96,dtype=bf16"], _EXPONENTS, ("out=f4e2m1", "out=f6e2m3", "out=f6e3m2"))
    yield "rows=40,cols=384,dtype=bf16,scale=1x128,exponent=up"
    yield from every(["rows=3,cols=32776,dtype=bf16"], _SCALES[:2])  # F2: a largest value that takes several steps.
    for keys in ("layout=t", "pad=8", "pad=1", "offset=1", "view_scale=transposed"):  # F9, F10, F21 and F15.
        yield f"rows=40,cols=384,dtype=bf16,scale=1x128,{keys}"
    yield "rows=0,cols=128,dtype=bf16,scale=row"  # F20


def huge() -> Iterator[str]:
    for limit in LIMITS:
        yield from every([f"rows={past(limit, 8192)},cols=8192,dtype=bf16"], (*_SCALES[:3], _EXPONENTS[0]))
    yield f"rows={GRID_LIMIT + 2},cols=128,dtype=bf16,scale=1x128"


SUITES = {"smoke": smoke, "edges": edges, "huge": huge}

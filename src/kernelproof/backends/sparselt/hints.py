"""How matmuls are searched for cuSPARSELt, which refuses nearly all that are drawn in the usual way."""

from kernelproof.ops.domains import (
    ALIGNED,
    BEYOND_A_GRID,
    LONG_AND_ALIGNED,
    NEVER,
    WHOLE_TILES,
    Count,
    Drawing,
    Hint,
    Listed,
)
from kernelproof.ops.matmul.strides import MEMORY_KEYS

_LACKING = "dtype_b scale scale_b scale_c scale_d swizzle pack aux backward dbias amax saturate tf32"
_BETWEEN = ("8", "16", "32", "64")  # The library takes only multiples of 16 bytes, or of 32 for the sparse operand.


class _Aligned(Count):
    """A length that is a multiple of 8, 16 or 32. The library needs one of these, by the type and the operand."""

    @property
    def kinds(self) -> tuple[str, ...]:
        return (WHOLE_TILES, ALIGNED, LONG_AND_ALIGNED, BEYOND_A_GRID)

    def draw(self, drawing: Drawing, kind: str | None) -> str:
        step = 8 if kind == ALIGNED else drawing.rng.choice([16, 32, 32])
        return _rounded_up(super().draw(drawing, kind), step)

    def lengthened(self, text: str, factor: float, drawing: Drawing) -> str:
        return _rounded_up(super().lengthened(text, factor, drawing), 32)


def _rounded_up(text: str, step: int) -> str:
    return str(max(-(-int(text) // step), 1) * step)


def hints() -> dict[str, dict[str, Hint]]:
    keys = dict.fromkeys(_LACKING.split(), NEVER) | {
        "sparse": Hint(share=1.0),
        "m": Hint(_Aligned(600)),
        "n": Hint(_Aligned(600)),
        "k": Hint(_Aligned(1500)),
        "dtype": Hint(Listed.of("f16", "bf16", "i8", "f8e4m3", "f8e5m2"), share=1.0),
        "out": Hint(Listed.of("f32", "f16", "bf16", "i8"), share=0.25),
        "acc": Hint(Listed.of("f16"), needs={"dtype": "f16"}),
        "bias": Hint(Listed.of("f32", "f16", "bf16"), share=0.15),
        "act": Hint(Listed.of("relu", "clamp", "gelu_tanh"), share=0.15),
        "clamp": Hint(Listed.of("0..6", "0..1"), needs={"act": "clamp"}),
        "alpha_vector": Hint(needs={"dtype": "i8", "layout": "nt"}),
    }
    more = Listed({"aligned": tuple(f"+{count}" for count in _BETWEEN)})
    for letter, names in MEMORY_KEYS.items():
        needs: dict[str, str | None] = {"c": "separate"} if letter == "c" else {}
        keys[names.ld] = Hint(more, needs=needs)
        keys[names.stride] = Hint(more, needs={**needs, "batch": None})
        keys[names.offset] = Hint(Listed({"aligned": _BETWEEN}), needs=needs)
        keys[names.view] = Hint(Listed.of("broadcast_batch"), needs={**needs, "batch": None})
    return {"matmul": keys}

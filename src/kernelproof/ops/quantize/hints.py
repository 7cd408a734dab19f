"""How quantisers are searched."""

from kernelproof.numerics.formats import FORMATS
from kernelproof.ops.domains import Count, Effort, Hint, Hints, Listed
from kernelproof.ops.quantize.problem import Quantize

_SCALES = {
    **{name: (name,) for name in ("tensor", "row", "mx", "1x128", "128x128")},
    "another block": ("1x16", "1x32", "1x64", "32x32", "128x1"),
}


def hints() -> Hints:
    keys = {
        "rows": Hint(Count(300)),
        "cols": Hint(Count(1000)),
        "dtype": Hint(Listed.of("f32", "f16", "bf16"), share=0.9),
        "out": Hint(Listed.of(*(name for name, fmt in FORMATS.items() if fmt.itemsize == 1)), share=0.7),
        "scale": Hint(Listed(_SCALES), share=0.95),
        "exponent": Hint(Listed.of("down", "up"), share=0.25),
        "nan": Hint(share=0.05, is_unspoken=True),
    }
    return Hints(keys, _effort)


def _effort(problem: Quantize) -> Effort:
    height = 1 if problem.scale == "tensor" else problem.block[0]
    size = problem.rows * problem.cols
    return Effort(64 * size, 32 * min(size, max(4 * height * problem.cols, 2**18)))

"""How matmuls with integer weights are searched."""

from kernelproof.ops.domains import Count, Effort, Hint, Hints, Listed
from kernelproof.ops.weight_only_matmul.problem import WeightOnlyMatmul

_SCALES = Listed({"row": ("row",), "usual": ("1x32", "1x64", "1x128", "1x256"), "rare": ("1x8", "1x16", "1x48")})


def hints() -> Hints:
    keys = {
        "m": Hint(Count(200)),
        "n": Hint(Count(400)),
        "k": Hint(Count(1500)),
        "dtype": Hint(Listed.of("f16", "bf16")),
        "dtype_b": Hint(Listed.of("i4", "u4", "i8")),
        "out": Hint(Listed.of("f32")),
        "layout": Hint(share=0.75),
        "scale_b": Hint(_SCALES, share=1.0),  # Without scales, no argument sets it apart from a plain matmul.
        "zeros_b": Hint(share=0.4),
        "pack": Hint(share=0.5, is_unspoken=True),
    }
    return Hints(keys, _effort)


def _effort(problem: WeightOnlyMatmul) -> Effort:
    m, n, k = problem.m, problem.n, problem.k
    return Effort((m + 16) * n * k, 6 * k * (min(m, 64) + min(n, 64)))

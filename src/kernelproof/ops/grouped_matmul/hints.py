"""How grouped matmuls are searched."""

from kernelproof.ops.domains import Count, Effort, Hint, Hints, Listed
from kernelproof.ops.grouped_matmul.problem import GroupedMatmul

_FP8 = Listed.of("f8e4m3", "f8e5m2", "f8e4m3fnuz")
_PLACING = ("pad", "offset", "view")


def hints() -> Hints:
    keys = {
        "m": Hint(Count(200), share=0.4, needs={"group_axis": "k"}),
        "n": Hint(Count(200)),
        "k": Hint(Count(400), share=0.6),
        "dtype": Hint(Listed.of("f64", "f32", "f16", "bf16", *_FP8.kinds), share=0.9),
        "dtype_b": Hint(_FP8, needs={"dtype": "f8e4m3"}),
        "scale": Hint(share=0.3, needs={"dtype": "f8e4m3"}),
        "scale_b": Hint(needs={"dtype": "f8e4m3"}),
        "fast_acc": Hint(needs={"dtype": "f8e4m3"}),
        "layout": Hint(share=0.75),
        **{f"{key}_scale_{side}": Hint(needs={"dtype": "f8e4m3", "scale": None}) for key in _PLACING for side in "ab"},
        "group_axis": Hint(needs={"m": None}),
    }
    return Hints(keys, _effort)


def _effort(problem: GroupedMatmul) -> Effort:
    per_term = 64 * (1 + min(len(problem.groups), 8))
    return Effort(problem.m * problem.n * problem.k, 4 * per_term * problem.k)

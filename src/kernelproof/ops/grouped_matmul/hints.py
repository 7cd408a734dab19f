"""How grouped matmuls are searched."""

from kernelproof.ops.domains import Count, Effort, Hint, Hints, Listed
from kernelproof.ops.grouped_matmul.problem import GroupedMatmul


def hints() -> Hints:
    keys = {
        "m": Hint(Count(200), share=0.4, needs={"group_axis": "k"}),
        "n": Hint(Count(200)),
        "k": Hint(Count(400), share=0.6),
        "dtype": Hint(Listed.of("f64", "f32", "f16", "bf16"), share=0.9),
        "layout": Hint(share=0.75),
        "group_axis": Hint(needs={"m": None}),
    }
    return Hints(keys, _effort)


def _effort(problem: GroupedMatmul) -> Effort:
    per_term = 64 * (1 + min(len(problem.groups), 8))
    return Effort(problem.m * problem.n * problem.k, 4 * per_term * problem.k)

"""How norms are searched."""

from kernelproof.ops.domains import Count, Effort, Hint, Hints, Listed
from kernelproof.ops.norm.problem import Norm


def hints() -> Hints:
    keys = {
        "rows": Hint(Count(500)),
        "cols": Hint(Count(4000)),
        "n": Hint(Count(12)),
        "c": Hint(Count(200)),
        "groups": Hint(Count(32), divides=("c",)),
        "dtype": Hint(share=0.9),
        "params": Hint(share=0.15),
        "eps": Hint(Listed({"large": ("0.001", "0.01"), "small": ("1e-06", "1e-12")})),
        "backward": Hint(Listed.of("1", "x", "weight", "bias"), share=0.5),
        "layout": Hint(share=0.4),
        "layout_grad": Hint(needs={"backward": None}),
        "training": Hint(share=0.25),
        "running": Hint(share=0.15),
        "momentum": Hint(Listed.of("0", "0.7", "1"), needs={"running": None}),
    }
    return Hints(keys, _effort)


def _effort(problem: Norm) -> Effort:
    shape, calls = problem.shape, 16 if problem.backward else 8
    statistics = min(shape.rows * shape.groups, 64 if shape.per_statistic < 2048 else 9)
    return Effort(8 * problem.operands["x"].size, calls * statistics * shape.per_statistic)

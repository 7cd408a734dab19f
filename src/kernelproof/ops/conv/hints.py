"""How convolutions are searched."""

import math

from kernelproof.ops.conv.problem import Conv
from kernelproof.ops.domains import Count, Effort, Hint, Hints, Listed, PerAxis

_GROUP_COST = 1 << 20  # In multiply-adds, for a kernel that takes one group at a time.


def hints() -> Hints:
    keys = {
        "n": Hint(Count(12), share=0.85),
        "c": Hint(Count(140)),
        "k": Hint(Count(140)),
        "filter": Hint(PerAxis(("1", "1", "2", "3", "3", "3", "4", "5", "7"))),
        "dtype": Hint(share=0.9),
        "stride": Hint(PerAxis(("1", "2", "2", "3")), share=0.4),
        "padding": Hint(PerAxis(("0", "1", "1", "2", "3")), share=0.55),
        "dilation": Hint(PerAxis(("1", "2", "3")), share=0.15),
        "groups": Hint(Count(64), share=0.25, divides=("c", "k")),
        "transposed": Hint(share=0.2),
        "output_padding": Hint(PerAxis(("0", "1")), needs={"transposed": None, "stride": "2"}),
        "bias": Hint(share=0.25),
        "backward": Hint(Listed.of("1", "x", "w"), share=0.5),
        "layout": Hint(share=0.45),
        "tf32": Hint(needs={"dtype": "f32"}),
        # Nothing tells a library to leave its transforms out, so this claim would be a false one.
        "algo": Hint(share=0.0),
    }
    return Hints(keys, _effort)


def _effort(problem: Conv) -> Effort:
    taps, ways = math.prod(problem.per_axis("filter")), 2 if problem.backward else 1
    positions = max(math.prod(problem.size), math.prod(problem.output_size))
    products = problem.n * positions * taps * problem.k * problem.c // problem.groups + problem.groups * _GROUP_COST
    channels = max(problem.c, problem.k) // problem.groups * min(problem.groups, 8)
    windows = min(positions, 4 * taps * math.prod(problem.per_axis("stride")) + 64)
    return Effort(ways * products, 4 * ways * (min(problem.n, 4) * windows + 16) * taps * channels)

"""The data of a norm's calls. Whole statistics are the codes, at their full length."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from kernelproof.numerics.formats import F64, Floats, Format
from kernelproof.ops.base import GRAD, Sampling
from kernelproof.ops.norm.reference import Normalised
from kernelproof.ops.solved import Solved, calls, joined, twice, with_negation

if TYPE_CHECKING:
    from kernelproof.ops.norm.problem import Norm

_BUDGET = 1 << 17  # Elements of the small problem, unless the fewest codes have more.
_CODES = (3, 64)
LARGE_MEAN, ODD_SCALES, NAN = "a large mean", "constant, tiny and large values", "NaN"
FOLLOWING = "a gradient that follows the output"


@dataclass(frozen=True, slots=True)
class Shape:
    r: int
    g: int
    c: int
    s: tuple[int, ...]
    batch_in_s: bool = False  # x is [s0, g, s1, ...].
    given_statistics: bool = False
    momentum: float | None = None

    @property
    def per_statistic(self) -> int:
        return self.c * math.prod(self.s)


def trials(problem: "Norm", sampling: Sampling) -> Iterator[Solved]:
    shape = problem.shape
    # With few statistics, the three odd scales take turns.
    themes = [LARGE_MEAN, *[ODD_SCALES] * (1 if shape.r * shape.g >= 3 else 3), *[NAN] * (not problem.backward)]
    themes += [FOLLOWING] * ("x" in problem.differentiated and not shape.given_statistics)
    for number, trial in enumerate(calls(problem, problem.operands, sampling, themes)):
        with np.errstate(all="ignore"):
            _fill(problem, shape, trial, number)
        yield trial


def _fill(problem: "Norm", shape: Shape, trial: Solved, number: int) -> None:
    most = min(max(_BUDGET // shape.per_statistic, _CODES[0]), _CODES[1])
    groups, g = trial.coded(shape.g, most if shape.r == 1 else max(_CODES[0], math.isqrt(most)))
    rows, r = trial.coded(shape.r, max(_CODES[0], most // g))
    channels = joined(groups, np.arange(shape.c, dtype=np.int32), shape.c)

    def as_x(table: NDArray[Any]) -> NDArray[Any]:
        table = table.reshape(len(table), g * shape.c, *shape.s)
        return table[0].swapaxes(0, 1) if shape.batch_in_s else table

    def maps(first: Any) -> list[Any]:
        return (
            [None, channels, *[None] * (len(shape.s) - 1)]
            if shape.batch_in_s
            else [first, channels, *[None] * len(shape.s)]
        )

    def parameter(name: str, values: Floats) -> Floats:
        trial.put(name, [channels], values.ravel())
        return values

    x = _draw_x(trial, (r, g, shape.c, math.prod(shape.s)), problem.dtype, number)
    trial.put("x", maps(rows), as_x(x))
    weight, bias, mean, spread = (trial.draw((1, g, shape.c, 1), problem.params) for _ in range(4))
    weight = parameter("weight", weight) if problem.weight else np.ones_like(weight)
    bias = parameter("bias", bias) if problem.bias else np.zeros_like(bias)
    running = parameter("running_mean", mean), parameter("running_var", abs(spread))
    solved = Normalised.of(
        x, problem.eps, problem.partials, centred=problem.centred, given=running if shape.given_statistics else None
    )
    if not problem.backward:
        value, bound = solved.output(weight, bias)
        trial.expect("out", maps(rows), as_x(value), as_x(bound))
        for name, (value, bound) in solved.running(running, shape.momentum).items():
            trial.expect(name, [channels], value.ravel(), bound.ravel())
        return
    signed, signs = trial.signed(rows, r) if not shape.batch_in_s else (rows, np.ones(1))
    grad = trial.draw(x.shape, problem.dtype)
    if trial.theme == FOLLOWING:
        # With a random gradient, the terms for the mean and the variance shrink with the root of the count.
        strength = min(
            1.0, min(problem.dtype.largest, problem.params.largest) / 8 / max(shape.r * math.prod(shape.s), 1)
        )
        grad = problem.dtype.round(strength * (grad + np.sign(weight) * (solved.value + 1)))
    trial.put(GRAD, maps(signed), as_x(with_negation(grad, 0)))
    if "x" in problem.differentiated:
        value, bound = solved.input_gradient(grad, weight)
        trial.expect("dx", maps(signed), as_x(with_negation(value, 0)), as_x(twice(bound, 0)))
    net, count = np.bincount(rows, signs, r), np.bincount(rows, minlength=r)
    for name in set(problem.differentiated) - {"x"}:
        value, bound = solved.parameter_gradient(
            grad, net, count, of_weight=name == "weight", whole=trial.kind == "exact"
        )
        trial.expect(f"d{name}", [channels], value.ravel(), bound.ravel())


def _draw_x(trial: Solved, shape: tuple[int, int, int, int], fmt: Format, number: int) -> Floats:
    x = trial.draw(shape, fmt, 4)
    sets = (*shape[:2], 1, 1)
    if trial.theme == LARGE_MEAN:
        # The spread must stay at several units in the last place, or the data would be nearly constant.
        x += trial.rng.choice([-1, 1], sets) * (2.0**20 if fmt is F64 else min(1000.0, 2.0 ** (fmt.precision - 3)))
    elif trial.theme == ODD_SCALES:
        # eps matters to the tiny ones, and the large ones' squares overflow f16.
        kinds = (number + np.arange(math.prod(sets)).reshape(sets)) % 3
        x = np.where(kinds == 0, 3.0, x * np.where(kinds == 1, 2.0**-8, 1000.0))
    elif trial.theme == NAN:
        x[:1, :1].flat[trial.rng.integers(x[:1, :1].size, size=min(x.size, 1))] = np.nan
    else:  # Each statistic has a mean and a spread of its own, so that one used for another shows.
        x = x * np.exp2(trial.rng.integers(3, size=sets)) + trial.rng.integers(-1, 2, sets)
    return fmt.round(x)

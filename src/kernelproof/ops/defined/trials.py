"""The calls of a defined problem: a small problem for each theme, and new maps for each call."""

import math
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

import cachetools
import numpy as np
from numpy.typing import NDArray

from kernelproof.errors import InputError
from kernelproof.numerics.expansion import Patch, Table, folded_table, generator
from kernelproof.numerics.formats import F32, F64, Floats, Format
from kernelproof.numerics.intervals import Estimate, Intervals, allow, with_any_non_finite
from kernelproof.ops.base import LeftOut, Pass, Sampling
from kernelproof.ops.defined import maps, reference, values
from kernelproof.ops.defined.rounding import Arithmetic
from kernelproof.ops.defined.small import Recording, Small, refuse_if_large

if TYPE_CHECKING:
    from kernelproof.ops.defined.problem import Defined

T = TypeVar("T")

_BUDGET = 1 << 15  # Elements of the small problem's largest operand, unless the fewest codes have more.
_CODES = (4, 256)
_FEWEST_VALUES = 16  # Of an output, over the calls of the accuracy pass. A few can be lucky.
_MOST_REDRAWS = 32  # In search of data that differs from the first call's.
_ANY_NUMBER = 2.0**900  # A bound that stays finite in a sum over all copies.
_SUMMING, _PARTS = 4, 32  # Roundoffs for each root of a term · the parts that `partials` may round.


@dataclass(frozen=True, slots=True)
class Solution:
    """By the operands' names."""

    data: dict[str, Floats]
    estimates: dict[str, Estimate]
    term_sizes: dict[str, Floats]  # Of gradients, if any sums over a free axis.

    @property
    def nbytes(self) -> int:
        parts: list[Any] = [*self.data.values(), *self.estimates.values(), *self.term_sizes.values()]
        return 4096 + sum(each.nbytes for each in parts)


def small_sizes(problem: "Defined", *, full: bool) -> dict[str, int]:
    """A free axis keeps its length's parity where a gradient sums over it, so that the other copies can pair off."""
    sizes, free = problem.sizes, () if full else problem.definition.free
    inner = max(math.prod(dim for dim in dims if isinstance(dim, int)) for dims in problem.dims.values())
    room, small = max(_BUDGET // inner, 1), {}
    for number, name in enumerate(sorted(free, key=sizes.__getitem__)):
        most = min(max(int(room ** (1 / (len(free) - number))), _CODES[0]), _CODES[1])
        small[name] = min(sizes[name], most + (sizes[name] - most) % 2 * (name in problem.summed))
        room = max(room // small[name], 1)
    return sizes | small


def planned(problem: "Defined", sampling: Sampling) -> Iterator["DefinedTrial | LeftOut"]:
    """The calls on ordinary values, and then the special ones. At least two of them differ in their data."""
    sizes = small_sizes(problem, full=sampling.full)
    refuse_if_large("input", [each.shape(sizes) for each in problem.specs])
    refuse_if_large("output", [each.shape(sizes) for each in problem.results])
    ruled_out = values.ruled_out(problem.specs)
    draws = -(-_FEWEST_VALUES // min(output.size for output in problem.outputs))
    if values.LARGE in ruled_out:  # The special pass will bring little or no other data.
        draws = max(draws, 2)
    first, has_varied = _solve(problem, sizes, "", sampling.seed, 0), False

    def calls(theme: str, draw: int, count: int = 1) -> Iterator[DefinedTrial]:
        nonlocal has_varied
        solution = _solve(problem, sizes, theme, sampling.seed, draw) if theme or draw else first
        has_varied = has_varied or not _has_same_data(solution, first)
        for call in range(count):
            rng = generator(sampling.seed, "maps", theme, draw, call, *problem.lengths)
            yield DefinedTrial(problem, sizes, solution, theme, rng)

    for draw in range(draws):
        yield from calls("", draw, len(range(draw, max(sampling.repeat, draws), draws)))
    for theme in values.THEMES:
        if theme in ruled_out:
            yield LeftOut(theme, "the inputs' domains leave no room for them")
            continue
        try:
            yield from calls(theme, 0)
        except InputError as error:
            yield LeftOut(theme, error.summary if isinstance(error, reference.ReferenceRaised) else str(error))
    for draw in range(draws, draws + _MOST_REDRAWS):
        if not has_varied:
            yield from calls("", draw)
    if not has_varied:
        yield LeftOut("a call with other data", "every draw from the inputs' ranges gave the same values")


def _has_same_data(one: Solution, other: Solution) -> bool:
    return all(np.array_equal(one.data[name], other.data[name]) for name in one.data)


def _key(problem: "Defined", sizes: Mapping[str, int], *rest: object) -> object:
    return problem.definition, problem.specs, problem.backward, problem.tf32, problem.partials, *sizes.values(), *rest


@cachetools.cached(cachetools.LRUCache(256 << 20, lambda solution: solution.nbytes), _key, threading.Lock())
def _solve(problem: "Defined", sizes: Mapping[str, int], theme: str, seed: int, draw: int) -> Solution:
    rng, free = generator(seed, "defined", theme, draw), problem.definition.free
    data = values.draw_inputs(rng, problem.specs, sizes, free, theme, draw)
    results = [each for each in problem.results if each.name in problem.grads]
    grads = {each.name: (values.normal(rng, each.shape(sizes), each.format), each.format) for each in results}
    differentiated = () if theme in values.NON_FINITE else problem.differentiated
    small = Small(problem.definition, problem.specs, data, grads if differentiated else {}, differentiated)
    names = [each.name for each in problem.outputs]
    with reference.blamed(), np.errstate(all="ignore"):
        recording = Recording(small)
        estimates = recording.estimates(rng, Arithmetic(problem.tf32, problem.partials))
        for output, found in zip(problem.results, estimates, strict=False):
            reference.require_shape(output.name, found.reference.shape, output.shape(sizes))
        if theme == values.ZEROS:
            estimates = [_at_zeros(each, is_gradient=at >= len(problem.results)) for at, each in enumerate(estimates)]
        axes = {each.name: [axis for axis, dim in enumerate(each.dims) if dim in free] for each in results}
        term_sizes = recording.term_sizes(rng, axes) if differentiated and problem.summed else []
    data |= {problem.grads[name]: grad for name, (grad, _) in grads.items()}
    return Solution(data, dict(zip(names, estimates, strict=False)), dict(zip(names, term_sizes, strict=False)))


def _at_zeros(found: Estimate, *, is_gradient: bool) -> Estimate:
    """A kernel may guard against a 0/0 that the reference runs into. At a kink it may take any slope, but no NaN."""
    bound = np.full_like(found.bound, _ANY_NUMBER) if is_gradient else found.bound
    return Estimate(found.reference, bound, found.undefined | ~np.isfinite(found.reference))


@dataclass
class DefinedTrial:
    problem: "Defined"
    sizes: Mapping[str, int]  # Of the small problem.
    solution: Solution
    theme: str
    rng: np.random.Generator
    _maps: dict[tuple[str, bool], maps.Panels] = field(default_factory=dict)  # By size, and whether with signs.
    _net: dict[str, int] = field(default_factory=dict)  # For the sizes that have signs.
    _tables: dict[tuple[str, object], Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        problem = self.problem
        for name in problem.definition.free:
            length, count = problem.sizes[name], self.sizes[name]
            if name in problem.summed and length > count:
                # An output that lacks the axis adds its part of a gradient only once.
                everywhere = all(name in problem.dims[grad] for grad in problem.grads.values())
                self._net[name] = maps.net_copies(length, count) if everywhere else 1
                self._maps[name, True] = maps.signed_map(self.rng, length, count, self._net[name])
                self._maps[name, False] = maps.unsigned(self._maps[name, True], count)
            else:
                self._maps[name, False] = maps.plain_map(self.rng, length, count)

    @property
    def kind(self) -> Pass:
        return Pass.SPECIAL if self.theme else Pass.ACCURACY

    def data(self, operand: str) -> Iterator[Patch[Table]]:
        fmt = self.problem.operands[operand].format
        return self._expanded(operand, Table, lambda table: Table(fmt.encode(table)), self.solution.data[operand])

    def answers(self, output: str) -> Iterator[Patch[Intervals]]:
        if output not in self.solution.estimates:
            return iter(())

        def intervals(right: Floats, bound: Floats, undefined: NDArray[np.bool_]) -> Intervals:
            allowed = allow(right, bound, self.problem.operands[output].format, undefined=undefined)
            return with_any_non_finite(allowed) if self.theme == values.INF else allowed

        found = self.estimate(output)
        return self._expanded(output, Intervals, intervals, found.reference, found.bound, found.undefined)

    def estimate(self, output: str) -> Estimate:
        """With what the copies add to a gradient that sums over them."""
        problem, found = self.problem, self.solution.estimates[output]
        summed = [name for name in self._net if name not in problem.dims[output]]
        if not summed or output not in problem.gradients:
            return found
        net = math.prod(self._net[name] for name in summed)
        along = [[name for name in summed if name in problem.dims[grad]] for grad in problem.grads.values()]
        terms = sum(math.prod(problem.sizes[name] for name in names) for names in along)
        copies = max(math.prod(problem.sizes[name] / self.sizes[name] for name in names) for names in along)
        steps = (F64 if problem.operands[output].format is F64 else F32).roundoff * math.sqrt(terms)
        steps += problem.partials.roundoff * math.sqrt(_PARTS) if problem.partials else 0
        with np.errstate(all="ignore"):
            bound = net * found.bound + _SUMMING * steps * math.sqrt(copies) * self.solution.term_sizes[output]
            return Estimate(net * found.reference, bound, found.undefined | ~np.isfinite(bound))

    def _expanded(self, name: str, kind: type[T], make: Callable[..., T], *tables: NDArray[Any]) -> Iterator[Patch[T]]:
        """Under a negative sign, only the first table is negated."""
        problem, axes = self.problem, self.problem.operands[name].axes
        assert axes is not None
        has_signs = name in problem.gradients or name in problem.grads.values()
        keys = {
            axis: (dim, has_signs and dim in self._net)
            for axis, dim in enumerate(problem.dims[name])
            if isinstance(dim, str)
        }
        signed = [axis for axis, (_, is_signed) in keys.items() if is_signed]
        shape = [length * (1 + (axis in signed)) for axis, length in enumerate(np.shape(tables[0]))]
        if (name, kind) not in self._tables:
            for axis in signed:
                tables = tuple(
                    np.concatenate([each, each if number else -each], axis) for number, each in enumerate(tables)
                )
            self._tables[name, kind] = make(*(folded_table(axes, np.asarray(each)) for each in tables))
        return maps.patches(
            axes, {axis: self._maps[key] for axis, key in keys.items()}, shape, self._tables[name, kind]
        )


def smallest_caught(found: Estimate, fmt: Format) -> float:
    """The relative error that would show in nine of ten values that are finite and not zero."""
    with np.errstate(all="ignore"):
        # One spacing more, for the rounding of the interval's end and of the wrong value.
        spacing = np.maximum(2 * fmt.roundoff * (abs(found.reference) + found.bound), fmt.smallest)
        shares = np.where(found.undefined, np.inf, (found.bound + spacing) / abs(found.reference))
    shares = shares[np.isfinite(found.reference) & (found.reference != 0)]
    return float(np.quantile(shares, 0.9, method="higher")) if shares.size else math.inf

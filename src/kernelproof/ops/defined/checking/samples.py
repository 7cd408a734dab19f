"""The calls of a defined problem: a small problem for each distribution, and new maps for each call."""

import functools
import math
from collections.abc import Iterator, Mapping

from kernelproof.devices.numpy_arrays import HOST
from kernelproof.errors import InputError
from kernelproof.numerics.arrays import Array, Arrays
from kernelproof.numerics.formats import BOOL, F32, F64
from kernelproof.numerics.intervals import Estimate
from kernelproof.numerics.random import random_key
from kernelproof.numerics.spread import Spread
from kernelproof.ops.base import Pass
from kernelproof.ops.defined.checking.sensitivity import describe_bound
from kernelproof.ops.defined.checking.solving import (
    Solution,
    Solver,
    kept_in_order,
    pool_sizes,
    require_host_memory,
    small_sizes,
)
from kernelproof.ops.defined.checking.ties import follow_picks
from kernelproof.ops.defined.draws import distributions, maps, pools, structured
from kernelproof.ops.defined.draws.distributions import INF, LARGE, UNREAD
from kernelproof.ops.defined.problem import Defined
from kernelproof.ops.defined.spec.reference import ReferenceRaised
from kernelproof.ops.sample import Call, LeftOut, Sample, Sampling, for_both_signs, with_negation

_FEWEST_VALUES = 16  # Of an output, over the calls of the accuracy pass. A few can be lucky.
_FEWEST_INDEX_BITS = 16  # That set two indexes of a free axis apart in each operand, over all calls.
_INTEGER_OUTPUT_BITS = 2  # A guess, since nothing states an output's range.
_MOST_REDRAWS = 32  # In search of data that differs from the first call's.
_SPARSE_CODES = 3  # In a call with unread elements. Many more would between them read all of a shared input.
_SUMMING_ROUNDOFFS = 4  # For each root of a term of a gradient that sums over a free axis.
_MOST_EXPANDED_INDEXES = 1 << 24
_MOST_DRAWN = 1 << 25  # Input values in all the draws for those few outputs, unless two draws have more.
_PARTS = 32  # Of such a sum, that `partials` may round.


def samples(problem: Defined, xp: Arrays, sampling: Sampling) -> Iterator[Sample | LeftOut]:
    """The calls on ordinary values, and then the special ones. At least two of them differ in their data."""
    calls, free = Calls(problem, xp, sampling), problem.definition.free
    special = distributions.special_draws(problem.specs, calls.sizes, free, problem.signature.with_unread)
    affordable = max(_MOST_DRAWN // sum(math.prod(each.shape(calls.sizes)) for each in problem.specs), 2)
    for distribution, reason in problem.signature.disputed.items():
        if special.pop(distribution):
            yield LeftOut(distribution, reason)
    draws = max(
        min(math.ceil(_FEWEST_VALUES / min(output.size for output in problem.outputs)), affordable),
        structured.SORTED_DRAWS * any(each.is_sorted for each in problem.specs),
        structured.EXAMPLES_DRAW + 1 if any(map(structured.is_varied, problem.specs)) else 1,
        math.ceil(_FEWEST_INDEX_BITS / _index_bits(problem)) - sum(special.values()),
        1 if special[LARGE] else 2,  # Without it, the special pass will bring little or no other data.
    )
    made = [("", draw) for draw in range(draws)]
    # Special values may well give two codes the same result, so only ordinary calls count as digits.
    ordinary = max(sampling.repeat, draws, *(axis.digits for axis in calls.axes.values()))
    for number in range(ordinary):
        yield calls.sample("", number % draws, number)
    for distribution, count in special.items():
        if not count:
            yield LeftOut(distribution, "no input's domain allows such values")
        try:
            for draw in range(count):
                yield calls.sample(distribution, draw, draw)
                made.append((distribution, draw))
        except InputError as error:
            yield LeftOut(distribution, error.summary if isinstance(error, ReferenceRaised) else str(error))
    has_other_data = (LARGE, 0) in made or any(calls.differs_from_first(*each) for each in made[1:])
    if not has_other_data:
        yield calls.with_other_data(first_draw=draws, number=ordinary)


def _index_bits(problem: Defined) -> float:
    """About how many random bits one index of a free axis has in one call, in the operand where they are fewest."""
    by_element = {}
    for each in problem.specs:
        low, high, *further = each.limits(problem.sizes) or (0, 1)
        if (low < high or further) and not (each.make or each.is_junk):
            is_integer = each.format.is_integer
            by_element[each.name] = math.log2(high - low + 1 + len(further)) if is_integer else each.format.precision
    for output in problem.results:
        if output.format.is_integer:
            by_element.setdefault(output.name, 1 if output.format is BOOL else _INTEGER_OUTPUT_BITS)
    fewest, free = float(_FEWEST_INDEX_BITS), problem.definition.free
    for name, bits in by_element.items():
        dims = problem.dims[name]
        if any(dim in free and problem.values[dim] > 1 for dim in dims):
            fewest = min(
                fewest,
                bits
                * math.prod(problem.values[dim] if isinstance(dim, str) else dim for dim in dims if dim not in free),
            )
    return fewest


class Calls:
    """Makes the samples of one check: on the kernel's device if the reference runs there, and otherwise on the host."""

    def __init__(self, problem: Defined, xp: Arrays, sampling: Sampling) -> None:
        self._problem, self._xp, self._sampling = problem, xp, sampling
        self.sizes = sizes = small_sizes(problem, full=sampling.full)
        expanded = [name for name in problem.definition.free if name not in kept_in_order(problem)]
        self.axes = {name: _free_axis(problem, name, sizes[name]) for name in expanded}
        sparse_sizes = sizes | {name: min(sizes[name], _SPARSE_CODES) for name in self.axes if not sampling.full}
        self._sparse_axes = {name: maps.FreeAxis(axis.length, sparse_sizes[name]) for name, axis in self.axes.items()}
        if not sampling.full:
            sparse_sizes |= pool_sizes(problem, sparse_sizes, is_sparse=True)
        self._pools, self._sparse_pools = _pool_axes(problem, sizes), _pool_axes(problem, sparse_sizes)
        self._solver_on = functools.cache(
            lambda xp, is_sparse: Solver(problem, sparse_sizes if is_sparse else sizes, xp, sampling)
        )
        self._slow_path, self._is_provisional, self._is_slow_on_host = "", False, False
        # What an example calls ordinary may all give zeros, as a ReLU does after a large bias, or a test of equality.
        # Only special values can prove such an output. They must not hide a bound that is too wide for ordinary ones.
        self._ordinarily_zero: list[str] | None = None
        if xp is not HOST and problem.signature.why_only_on_host:
            self._move_to_host(problem.signature.why_only_on_host)
        if self._xp is HOST:
            require_host_memory(problem, sizes)

    def sample(self, distribution: str, draw: int, number: int, *, is_thorough: bool = False) -> Sample:
        is_sparse, own_xp = distribution == UNREAD, self._xp

        def build(sample: Sample) -> None:
            xp = own_xp if self._is_slow_on_host else sample.xp
            solution = self._solver_on(xp, is_sparse).solution(distribution, draw, is_thorough=is_thorough)
            self._is_provisional = solution.is_provisional
            self._is_slow_on_host |= solution.is_slow_on_host
            if self._ordinarily_zero is None and self._problem.definition.example is not None:
                self._ordinarily_zero = _outputs_of_zeros(solution)
            solution = solution if xp is sample.xp else solution.on_host(xp)
            axes, pooled = (self._sparse_axes, self._sparse_pools) if is_sparse else (self.axes, self._pools)
            _Expansion(self._problem, axes, pooled, solution, sample).build()

        call = Call(Pass.SPECIAL, distribution, number) if distribution else Call(Pass.ACCURACY, "", number, number)
        try:
            sample = Sample(self._problem, self._xp, self._sampling, call, build)
        except InputError as error:
            if self._xp is HOST:
                raise
            why = error.summary if isinstance(error, ReferenceRaised) else str(error).partition(";")[0]
            self._move_to_host(f"on the GPU, {why}")
            return self.sample(distribution, draw, number, is_thorough=is_thorough)
        sample.slow_path = self._slow_path
        sample.ordinarily_zero = self._ordinarily_zero or ()
        if self._is_provisional:
            sample.thorough = functools.cache(lambda: self.sample(distribution, draw, number, is_thorough=True))
        return sample

    def with_other_data(self, first_draw: int, number: int) -> Sample | LeftOut:
        """One more call on ordinary values, for inputs whose narrow ranges have given the same ones so far."""
        for draw in range(first_draw, first_draw + _MOST_REDRAWS):
            if self.differs_from_first("", draw):
                return self.sample("", draw, number)
        return LeftOut("a call with other data", "every draw from the inputs' ranges gave the same values")

    def differs_from_first(self, distribution: str, draw: int) -> bool:
        if distribution == UNREAD:  # Its tables have other shapes.
            return False
        solver = self._solver_on(self._xp, False)
        with self._xp.solving():
            first, other = solver.inputs("", 0), solver.inputs(distribution, draw)
        return any(bool((first[name] != other[name]).any()) for name in first)

    def _move_to_host(self, why: str) -> None:
        self._xp, self._slow_path = HOST, f"{self._problem.name} is solved on the CPU, since {why}"


def _outputs_of_zeros(solution: Solution) -> list[str]:
    return [name for name, each in solution.estimates.items() if not ((each.reference != 0) | each.undefined).any()]


def _pool_axes(problem: Defined, sizes: Mapping[str, int]) -> dict[str, pools.PoolAxis]:
    return {
        name: pools.PoolAxis(problem.values[name], sizes[name], is_written)
        for name, is_written in problem.signature.pools.items()
        if sizes[name] < problem.values[name]
    }


def _free_axis(problem: Defined, name: str, codes: int) -> maps.FreeAxis:
    length = problem.values[name]
    if name not in problem.summed or length == codes:
        return maps.FreeAxis(length, codes)
    # An output that lacks the axis adds its part of a gradient only once.
    is_everywhere = all(name in problem.dims[grad] for grad in problem.grads.values())
    return maps.FreeAxis(length, codes, maps.net_copies(length, codes) if is_everywhere else 1)


class _Expansion:
    """Expands one solution along the free axes and the pools."""

    def __init__(
        self,
        problem: Defined,
        axes: Mapping[str, maps.FreeAxis],
        pooled: Mapping[str, pools.PoolAxis],
        solution: Solution,
        sample: Sample,
    ) -> None:
        self._problem, self._axes, self._solution, self._sample = problem, axes, solution, sample
        self._maps: dict[str, maps.Maps] = {}
        for name, axis in axes.items():
            axis_key = random_key(sample.sampling.seed, problem.data_id, "map", name)
            self._maps[name] = axis.draw(sample.xp, sample.next_key(), axis_key, sample.call.digit)
        self._indexed: dict[str, tuple[pools.PoolAxis, int]] = {}  # By the input that holds the indexes; with a key.
        for name, pool in pooled.items():
            key = sample.next_key() & ~1 | sample.call.number & 1
            self._maps[name] = maps.Maps(pool.panels(sample.xp, key), [])
            self._indexed |= {each.name: (pool, key) for each in pools.indexes_into(name, problem.specs)}

    def build(self) -> None:
        sample, xp, solution = self._sample, self._sample.xp, self._solution
        for name, table in solution.data.items():
            by_axis, signed_axes = self._maps_of(name, is_gradient=name in self._problem.grads.values())
            for axis in signed_axes:
                table = with_negation(xp, table, axis)
            if name in self._indexed:
                table, by_axis = self._into_pool(name, table, by_axis)
            sample.input(name, table, **by_axis)
        estimates = {}
        for name, estimate in solution.estimates.items():
            # Further calls on the same small problem would give the same errors again.
            spread = None if sample.call.number else solution.spreads.get(name)
            estimate, spread = self._with_copies(name, estimate, spread)
            estimates[name] = estimate
            by_axis, signed_axes = self._maps_of(name, is_gradient=name in self._problem.gradients)
            for axis in signed_axes:
                estimate, spread = for_both_signs(xp, estimate, axis), spread and spread.for_both_signs(xp, axis)
            sample.expect(name, estimate, spread, sample.call.distribution == INF, **by_axis)
        if sample.call.kind is Pass.ACCURACY and not sample.call.number:
            sample.describe_bound = functools.partial(describe_bound, xp, self._problem, estimates, solution.picks)
        if solution.picks:
            maps_by_output = {name: self._maps_of(name, is_gradient=False)[0] for name in solution.picks}
            sample.follow_outputs = functools.partial(follow_picks, solution, maps_by_output)

    def _into_pool(
        self, name: str, indexes: Array, by_axis: dict[str, maps.Panels]
    ) -> tuple[Array, dict[str, maps.Panels]]:
        """Indexes are expanded first, if they are few enough, so that copies of a row go to different entries."""
        xp, spec, (pool, key) = self._sample.xp, self._problem.operands[name], self._indexed[name]
        if spec.size <= _MOST_EXPANDED_INDEXES and not pool.is_written:
            for axis, panels in by_axis.items():
                indexes = xp.take(indexes, xp.concat(panels, 0), spec.axes.index(axis))
            by_axis = {}
        return pool.moved(xp, key, indexes), by_axis

    def _maps_of(self, name: str, *, is_gradient: bool) -> tuple[dict[str, maps.Panels], list[int]]:
        """An operand's maps by the names of its axes, and the axes along which they have signs."""
        by_axis, signed_axes = {}, []
        for number, (axis, dim) in enumerate(
            zip(self._problem.operands[name].axes, self._problem.dims[name], strict=True)
        ):
            if isinstance(dim, str) and dim in self._maps:
                has_signs = is_gradient and dim in self._axes and self._axes[dim].net
                by_axis[axis] = self._maps[dim].signed if has_signs else self._maps[dim].plain
                if has_signs:
                    signed_axes.append(number)
        return by_axis, signed_axes

    def _with_copies(self, output: str, estimate: Estimate, spread: Spread | None) -> tuple[Estimate, Spread | None]:
        """Add what the copies of the codes bring to a gradient that sums over them."""
        problem, axes, xp = self._problem, self._axes, self._sample.xp
        summed = [name for name, axis in axes.items() if axis.net and name not in problem.dims[output]]
        if not summed or output not in problem.gradients:
            return estimate, spread
        net = math.prod(axes[name].net for name in summed)
        along = [[axes[name] for name in summed if name in problem.dims[grad]] for grad in problem.grads.values()]
        terms = sum(math.prod(axis.length for axis in each) for each in along)
        copies = max(math.prod(axis.length / axis.codes for axis in each) for each in along)
        error = (F64 if problem.operands[output].format is F64 else F32).roundoff * math.sqrt(terms)
        if problem.partials:
            error += problem.partials.roundoff * math.sqrt(_PARTS)
        summing = _SUMMING_ROUNDOFFS * error * math.sqrt(copies) * self._solution.term_sizes[output]
        bound = net * estimate.bound + summing
        if spread is not None:
            one_sided = net * spread.one_sided + summing
            spread = spread._replace(random=net * spread.random, one_sided=one_sided, shared=net * spread.shared)
        return Estimate(net * estimate.reference, bound, estimate.undefined | ~xp.isfinite(bound)), spread

"""Draw and solve the small problems of a defined problem's calls."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kernelproof.devices.numpy_arrays import HOST
from kernelproof.numerics import random
from kernelproof.numerics.arrays import Array, Arrays, Math, elementwise, rebuilt
from kernelproof.numerics.intervals import Estimate
from kernelproof.numerics.spread import Spread
from kernelproof.ops import table_cache
from kernelproof.ops.defined.bound.ranking import Picks, open_where_picks_tie
from kernelproof.ops.defined.bound.recording import ANY_NUMBER, Recording, SmallProblem
from kernelproof.ops.defined.bound.rounding import Declared, Noise
from kernelproof.ops.defined.draws import distributions, pools, values
from kernelproof.ops.defined.probing.independence import Output
from kernelproof.ops.defined.problem import Defined
from kernelproof.ops.defined.spec import reference
from kernelproof.ops.sample import Sampling
from kernelproof.targets.host import free_memory_bytes

_BUDGET = 1 << 15  # Elements of the small problem's largest operand, unless the fewest codes have more.
_FEWEST_CODES, _MOST_CODES = 4, 256
_HEAVY, _FEWEST_HEAVY_CODES = 1 << 23, 2  # Beyond so many elements, more calls cost less than more codes do.
_LARGE, _LARGE_BUDGET, _ENOUGH_RESULTS = 1 << 24, 1 << 19, 256
_MOST_KEPT_IN_ORDER = 1 << 20
_COPIES, _SURELY_FREE_BYTES = (4, 10), 1 << 28  # Of an input and of an output that are alive at once.


@dataclass(frozen=True, slots=True)
class Solution:
    """One small problem's tables, by the operands' names."""

    data: dict[str, Array]
    estimates: dict[str, Estimate]
    spreads: dict[str, Spread]  # Only the first ordinary draw has any.
    picks: dict[str, Picks]  # Of the outputs that come straight from a top-k or a sort.
    term_sizes: dict[str, Array]  # Of gradients, if any sums over a free axis.
    is_provisional: bool  # Its bounds come from a few noisy runs, and those of a thorough solution may be wider.
    is_slow_on_host: bool

    def on_host(self, xp: Arrays) -> "Solution":
        """A copy of what a GPU has solved."""

        def fetched(parts: Any) -> Any:
            return rebuilt(parts, [xp.to_numpy(each) if hasattr(each, "shape") else each for each in parts])

        return replace(
            self,
            data={name: xp.to_numpy(each) for name, each in self.data.items()},
            estimates={name: fetched(each) for name, each in self.estimates.items()},
            spreads={name: fetched(each) for name, each in self.spreads.items()},
            picks={name: fetched(each) for name, each in self.picks.items()},
            term_sizes={name: xp.to_numpy(each) for name, each in self.term_sizes.items()},
        )

    @property
    def nbytes(self) -> int:
        parts = (self.data.values(), self.term_sizes.values(), *self.estimates.values(), *self.spreads.values())
        parts += tuple(self.picks.values())
        return sum(getattr(table, "nbytes", 0) for part in parts for table in part)


def small_sizes(problem: Defined, *, full: bool) -> dict[str, int]:
    """How many codes each size has. Only free axes and pools get fewer than their length."""
    if full:
        return problem.sizes
    free = [name for name in problem.definition.free if name not in kept_in_order(problem)]
    pooled = {name: min(problem.sizes[name], _FEWEST_CODES) for name in problem.signature.pools}
    sizes = problem.sizes | pooled
    is_heavy = max(_counts(problem, sizes | {n: min(sizes[n], _FEWEST_CODES) for n in free}).values()) > _HEAVY
    fewest = _FEWEST_HEAVY_CODES if is_heavy else _FEWEST_CODES
    inner = _counts(problem, sizes | dict.fromkeys(free, 1))
    expanded = [size for name, size in inner.items() if not set(free).isdisjoint(problem.dims[name])]
    # Beside a large weight further codes cost little, and their results are what shows a small bias.
    beside_weights = min(problem.signature.cheap_codes, _BUDGET // max(expanded, default=1))
    room, small = max(_BUDGET // max(inner.values()), beside_weights, 1), {}
    for number, name in enumerate(sorted(free, key=sizes.__getitem__)):
        small[name] = min(sizes[name], max(int(room ** (1 / (len(free) - number))), fewest), _MOST_CODES)
        room = max(room // small[name], 1)
    small = _with_more_results(problem, sizes | small, free)
    for name in problem.summed:  # It keeps its length's parity, so that the other copies can pair off.
        small[name] += (sizes[name] - small[name]) % 2
    return small | pool_sizes(problem, small)


def pool_sizes(problem: Defined, small: Mapping[str, int], *, is_sparse: bool = False) -> dict[str, int]:
    """The entries of each pool, beside these other sizes. One that is hardly longer than that stays whole."""
    found = {}
    for name, is_written in problem.signature.pools.items():
        codes = pools.codes_for(name, problem.specs, small, is_written=is_written, is_sparse=is_sparse)
        found[name] = codes if 2 * codes <= problem.values[name] else problem.values[name]
    return found


def kept_in_order(problem: Defined) -> list[str]:
    """The free sizes along which the kernel gets an example's values just as they were, since that costs little."""
    example = problem.definition.example
    if example is None or sum(spec.size for spec in problem.operands.values()) > _MOST_KEPT_IN_ORDER:
        return []
    return [name for name in problem.definition.free if example.kept_sizes.get(name) == problem.values[name]]


def require_host_memory(problem: Defined, sizes: Mapping[str, int]) -> None:
    """Raise MemoryError if the small problem cannot fit, before the system would end the process for it."""
    counts, outputs = _counts(problem, sizes), {spec.name for spec in problem.outputs}
    needed = 8 * sum(count * _COPIES[name in outputs] for name, count in counts.items())
    if needed > _SURELY_FREE_BYTES and needed > free_memory_bytes():
        raise MemoryError(
            f"the reference needs {needed / 2**30:,.1f} GiB for {sum(counts.values()):,} values in fp64; "
            "name the axes along which outputs are independent in free=, or make the sizes smaller"
        )


def _counts(problem: Defined, sizes: Mapping[str, int]) -> dict[str, int]:
    """The number of values in each operand."""
    return {
        name: math.prod([sizes[dim] if isinstance(dim, str) else dim for dim in dims])
        for name, dims in problem.dims.items()
    }


def _with_more_results(problem: Defined, small: dict[str, int], free: Sequence[str]) -> dict[str, int]:
    """Give a large problem with long sums more codes. That costs little beside its calls, and saves some of those."""
    if sum(spec.size for spec in problem.operands.values()) < _LARGE:
        return small
    most = max(_LARGE_BUDGET, *_counts(problem, small).values())
    for name in list(free) * _MOST_CODES.bit_length():
        if _counts(problem, small)[problem.results[-1].name] >= _ENOUGH_RESULTS:
            break
        more = small | {name: min(2 * small[name], problem.sizes[name], _MOST_CODES)}
        small = more if max(_counts(problem, more).values()) <= most else small
    return small


class Solver:
    """Solves the small problems of one check in one namespace. They share a recording where they can."""

    def __init__(self, problem: Defined, sizes: Mapping[str, int], xp: Arrays, sampling: Sampling) -> None:
        self._problem, self._sizes, self._xp, self._seed = problem, sizes, xp, sampling.seed
        flushed = [each.format for each in problem.specs if each.format.kind in sampling.units.flushes]
        flushed_factors = max((fmt.smallest_normal for fmt in flushed), default=0.0)
        self._declared = Declared(
            problem.tf32, problem.tf32_conv, problem.partials, problem.rounding == "truncate", flushed_factors
        )
        self._noise = Noise(xp, random.random_key(self._seed, "pool"), self._declared)
        self._recordings: dict[tuple[str, ...], Recording] = {}  # By the inputs that are differentiated.
        self._pools = [name for name in problem.signature.pools if sizes[name] < problem.values[name]]
        self._latest: dict[Hashable, Solution] = {}  # At most one, which may be too large for the cache.

    def solution(self, distribution: str, draw: int, *, is_thorough: bool = False) -> Solution:
        problem = self._problem
        small = (problem.definition.identity, problem.dtype, problem.finite, problem.backward, *self._sizes.values())
        key = (
            *small,
            *self._pools,
            self._declared,
            *problem.broadcast_axes.items(),
            self._xp,
            self._seed,
            distribution,
            draw,
            is_thorough,
        )
        if key not in self._latest:
            self._latest.clear()
            self._latest[key] = table_cache.kept(key, lambda: self._solve(distribution, draw, is_thorough=is_thorough))
        return self._latest[key]

    def inputs(self, distribution: str, draw: int) -> dict[str, Array]:
        problem, sizes = self._problem, self._sizes
        return values.draw_inputs(
            self._xp,
            self._key(distribution, draw),
            problem.specs,
            sizes,
            problem.definition.free,
            distribution,
            draw=draw,
            broadcast=problem.broadcast_axes,
            pools=self._pools,
        )

    def _key(self, distribution: str, draw: int) -> int:
        return random.random_key(self._seed, "defined", distribution, draw)

    def _solve(self, distribution: str, draw: int, *, is_thorough: bool) -> Solution:
        problem, xp, sizes, free = self._problem, self._xp, self._sizes, self._problem.definition.free
        key, broadcast, data = self._key(distribution, draw), problem.broadcast_axes, self.inputs(distribution, draw)
        with_grads = [each for each in problem.results if each.name in problem.grads]
        grads = {each.name: (self._draw_grad(key, each), each.format) for each in with_grads}
        differentiated = () if distribution in distributions.NON_FINITE else problem.differentiated
        small = SmallProblem(problem.definition, problem.specs, data, grads if differentiated else {}, differentiated)
        term_sizes = []
        with reference.blamed():
            if distribution == distributions.UNREAD:
                unread = self._recording(small).unread_elements(small, len(problem.results))
                small = replace(small, values=values.with_poison(xp, problem.specs, data, unread, broadcast))
            recording = self._recording(small)
            may_spread_otherwise = recording.has_products or recording.has_finite_mask
            self._noise.may_meet_non_finite = distribution in distributions.NON_FINITE and may_spread_otherwise
            estimates, spreads, picks = recording.estimates(
                small,
                self._noise,
                key,
                with_spreads=not (distribution or draw),
                is_thorough=is_thorough,
                is_example=distribution == distributions.OWN,
            )
            for output, estimate in zip(problem.results, estimates, strict=False):
                reference.require_shape(output.name, estimate.reference.shape, output.shape(sizes))
            if differentiated and problem.summed:
                axes = {each.name: [axis for axis, dim in enumerate(each.dims) if dim in free] for each in with_grads}
                term_sizes = recording.term_sizes(small, key, axes)
        if distribution in (distributions.ZEROS, distributions.OWN):
            estimates = [
                _at_zeros(xp, each, is_gradient=at >= len(problem.results)) for at, each in enumerate(estimates)
            ]
        names, pairing = [spec.name for spec in problem.outputs], problem.definition.pairing
        if pairing is not None and (ranked := picks[names.index(pairing.indexes)]) is not None:
            for number in map(names.index, pairing.followers):
                estimates[number] = open_where_picks_tie(xp, estimates[number], ranked, pairing.axis)
        return Solution(
            {**small.values, **{problem.grads[name]: grad for name, (grad, _) in grads.items()}},
            dict(zip(names, estimates, strict=False)),
            {name: spread for name, spread in zip(names, spreads, strict=False) if spread is not None},
            {name: each for name, each in zip(names, picks, strict=False) if each is not None},
            dict(zip(names, term_sizes, strict=False)),
            is_provisional=recording.is_heavy and not (is_thorough or any(spreads)),
            is_slow_on_host=recording.is_slow_on_host,
        )

    def _draw_grad(self, key: int, output: Output) -> Array:
        shape, axes = output.shape(self._sizes), self._problem.broadcast_axes.get(self._problem.grads[output.name], ())
        own_key = random.random_key(key, "grad", output.name)
        return values.expanded(
            self._xp, random.draw(self._xp, own_key, values.stored_shape(shape, axes), output.format), shape
        )

    def _recording(self, small: SmallProblem) -> Recording:
        if small.differentiated in self._recordings:
            return self._recordings[small.differentiated]
        recording = Recording(self._xp, small)
        # On the CPU, a reference can read its tensors' values in ways that a tape does not see.
        is_worth_sharing = recording.is_slow_on_host and not self._problem.signature.why_only_on_host
        if (self._xp is not HOST or is_worth_sharing) and not recording.depends_on_values:
            self._recordings[small.differentiated] = recording
        return recording


@elementwise
def _at_zeros(xp: Math, found: Estimate, *, is_gradient: bool) -> Estimate:
    """A kernel may guard against a 0/0 that the reference runs into. At a kink it may take any slope, but no NaN."""
    bound = xp.maximum(xp.finite_or_zero(found.bound), ANY_NUMBER) if is_gradient else found.bound
    return Estimate(found.reference, bound, found.undefined | ~xp.isfinite(found.reference))

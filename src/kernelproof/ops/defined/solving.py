"""Draw and solve the small problems of a defined problem's calls."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from kernelproof.devices.numpy_arrays import HOST
from kernelproof.numerics import random
from kernelproof.numerics.arrays import Array, Arrays, Math, elementwise
from kernelproof.numerics.intervals import Estimate
from kernelproof.numerics.spread import Spread
from kernelproof.ops import table_cache
from kernelproof.ops.defined import distributions, reference, values
from kernelproof.ops.defined.problem import Defined
from kernelproof.ops.defined.recording import Recording, SmallProblem
from kernelproof.ops.defined.rounding import Declared, Noise
from kernelproof.ops.defined.signature import Output
from kernelproof.ops.sample import Sampling

_BUDGET = 1 << 15  # Elements of the small problem's largest operand, unless the fewest codes have more.
_FEWEST_CODES, _MOST_CODES = 4, 256
_ANY_NUMBER = 2.0**900  # A bound that stays finite in a sum over all copies.


@dataclass(frozen=True, slots=True)
class Solution:
    """One small problem's tables, by the operands' names."""

    data: dict[str, Array]
    estimates: dict[str, Estimate]
    spreads: dict[str, Spread]  # Only the first ordinary draw has any.
    term_sizes: dict[str, Array]  # Of gradients, if any sums over a free axis.

    @property
    def nbytes(self) -> int:
        parts = (self.data.values(), self.term_sizes.values(), *self.estimates.values(), *self.spreads.values())
        return sum(getattr(table, "nbytes", 0) for part in parts for table in part)


def small_sizes(problem: Defined, *, full: bool) -> dict[str, int]:
    """How many codes each size has. Only free axes get fewer than their length."""
    sizes, free = problem.sizes, () if full else problem.definition.free
    inner = {dims: math.prod(dim for dim in dims if isinstance(dim, int)) for dims in problem.dims.values()}
    expanded = [size for dims, size in inner.items() if any(isinstance(dim, str) for dim in dims)]
    # Beside a large weight further codes cost little, and their results are what shows a small bias.
    beside_weights = min(problem.signature.cheap_codes, _BUDGET // max(expanded, default=1))
    room, small = max(_BUDGET // max(inner.values()), beside_weights, 1), {}
    for number, name in enumerate(sorted(free, key=sizes.__getitem__)):
        most = min(max(int(room ** (1 / (len(free) - number))), _FEWEST_CODES), _MOST_CODES)
        if name in problem.summed:  # It keeps its length's parity, so that the other copies can pair off.
            most += (sizes[name] - most) % 2
        small[name] = min(sizes[name], most)
        room = max(room // small[name], 1)
    return sizes | small


class Solver:
    """Solves the small problems of one check in one namespace. On a GPU, they share a recording where they can."""

    def __init__(self, problem: Defined, sizes: Mapping[str, int], xp: Arrays, sampling: Sampling) -> None:
        self._problem, self._sizes, self._xp, self._seed = problem, sizes, xp, sampling.seed
        flushed = [each.format for each in problem.specs if each.format.kind in sampling.units.flushes]
        flushed_factors = max((fmt.smallest_normal for fmt in flushed), default=0.0)
        self._declared = Declared(problem.tf32, problem.partials, problem.rounding == "truncate", flushed_factors)
        self._noise = Noise(xp, random.random_key(self._seed, "pool"), self._declared)
        self._recordings: dict[tuple[str, ...], Recording] = {}  # By the inputs that are differentiated.

    def solution(self, distribution: str, draw: int) -> Solution:
        problem = self._problem
        small = (problem.definition, problem.specs, problem.backward, self._declared, *self._sizes.values())
        key = (*small, *problem.broadcast_axes.items(), self._xp, self._seed, distribution, draw)
        return table_cache.kept(key, lambda: self._solve(distribution, draw))

    def _solve(self, distribution: str, draw: int) -> Solution:
        problem, xp, sizes, free = self._problem, self._xp, self._sizes, self._problem.definition.free
        key, broadcast = random.random_key(self._seed, "defined", distribution, draw), problem.broadcast_axes
        data = values.draw_inputs(xp, key, problem.specs, sizes, free, distribution, draw=draw, broadcast=broadcast)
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
            estimates, spreads = recording.estimates(small, self._noise, key, with_spreads=not (distribution or draw))
            for output, estimate in zip(problem.results, estimates, strict=False):
                reference.require_shape(output.name, estimate.reference.shape, output.shape(sizes))
            if differentiated and problem.summed:
                axes = {each.name: [axis for axis, dim in enumerate(each.dims) if dim in free] for each in with_grads}
                term_sizes = recording.term_sizes(small, key, axes)
        if distribution == distributions.ZEROS:
            estimates = [
                _at_zeros(xp, each, is_gradient=at >= len(problem.results)) for at, each in enumerate(estimates)
            ]
        names = [spec.name for spec in problem.outputs]
        return Solution(
            {**small.values, **{problem.grads[name]: grad for name, (grad, _) in grads.items()}},
            dict(zip(names, estimates, strict=False)),
            {name: spread for name, spread in zip(names, spreads, strict=False) if spread is not None},
            dict(zip(names, term_sizes, strict=False)),
        )

    def _draw_grad(self, key: int, output: Output) -> Array:
        shape, axis = output.shape(self._sizes), self._problem.broadcast_axes.get(self._problem.grads[output.name])
        own_key = random.random_key(key, "grad", output.name)
        return values.expanded(
            self._xp, random.draw(self._xp, own_key, values.stored_shape(shape, axis), output.format), shape
        )

    def _recording(self, small: SmallProblem) -> Recording:
        if small.differentiated in self._recordings:
            return self._recordings[small.differentiated]
        recording = Recording(self._xp, small)
        # On the CPU, a reference can read its tensors' values in ways that a tape does not see.
        if self._xp is not HOST and not recording.depends_on_values:
            self._recordings[small.differentiated] = recording
        return recording


@elementwise
def _at_zeros(xp: Math, found: Estimate, *, is_gradient: bool) -> Estimate:
    """A kernel may guard against a 0/0 that the reference runs into. At a kink it may take any slope, but no NaN."""
    bound = xp.maximum(xp.finite_or_zero(found.bound), _ANY_NUMBER) if is_gradient else found.bound
    return Estimate(found.reference, bound, found.undefined | ~xp.isfinite(found.reference))

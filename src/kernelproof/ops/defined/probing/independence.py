"""Whether an axis is free, or only looked up: expand it a little, and hold the fp64 result against what is expected."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kernelproof.devices.numpy_arrays import HOST
from kernelproof.errors import InputError
from kernelproof.numerics import random
from kernelproof.numerics.formats import Floats, Format
from kernelproof.numerics.index_maps import draw_map
from kernelproof.ops.defined.bound.recording import Recording, SmallProblem
from kernelproof.ops.defined.draws import pools, values
from kernelproof.ops.defined.draws.distributions import LARGE
from kernelproof.ops.defined.probing.probe import Probe

TRIED, _LONGER = 3, 8  # Lengths of a free axis.
_EXPANSIONS = (  # Codes, and the signs of their gradients.
    ((2, 0, 1, 0, 2, 2, 0, 1, 1, 2, 2), (1, 1, -1, -1, -1, 1, 1, 1, 1, -1, 1)),  # A code's copies cancel but for one.
    ((0, 0), ()),  # A maximum over the axis changes only if a code is left out.
    ((1, 1), ()),
)
_LONGEST, _PROBED = 256, 1 << 18  # Indexes and values of a further one, for what shows only at later indexes.
_MOST_COST = 1 << 23  # Of a trial on the way to an axis's own length, in values that the steps touch.
_GROWTH = 4  # From one such trial to the next. The cost may grow faster than the length, so it goes in stages.
_FEWEST_IN_ORDER = 8  # Fewer indexes may be in order by chance.
_AGREEMENT = 1e-9  # Of two fp64 results, relative to the largest value.


@dataclass(frozen=True, slots=True)
class Output:
    """One result of the reference."""

    name: str
    format: Format
    dims: tuple[str | int, ...]  # A free size, a pool's, or a length.
    has_grad: bool
    distinct_axis: int | None = None  # It holds the indexes of a top-k or a sort along this axis.
    is_ranked: bool = False  # It comes straight from a top-k or a sort, and is judged by the ranks of its picks.

    def shape(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(sizes[dim] if isinstance(dim, str) else dim for dim in self.dims)


def with_free_axes(probe: Probe, sizes: Mapping[str, int], outputs: Sequence[Output]) -> tuple[Output, ...]:
    """Name the axes of the outputs that grow with a free size. Raises InputError if one grows in another way."""
    for free in probe.definition.free:
        with probe.blamed(longer := {**sizes, free: _LONGER}):
            second = probe.run(probe.draw(longer)).outputs
        named = []
        for output in outputs:
            shape, other = output.shape(sizes), tuple(second[output.name].shape) if output.name in second else ()
            if (dims := _named(output.dims, shape, other, free, (TRIED, _LONGER))) is None:
                shapes = f"{output.name} has the shape {shape} for {free}={TRIED}, and {other} for {_LONGER}"
                raise _not_free(free, f"{shapes}, so no axis of it is {free} alone")
            named.append(replace(output, dims=dims))
        outputs = named
    return tuple(outputs)


class Expansions:
    """One small problem, solved in fp64, to hold its expansions against."""

    def __init__(
        self, probe: Probe, sizes: Mapping[str, int], outputs: Sequence[Output], pool: Collection[str] = ()
    ) -> None:
        self._probe, self._sizes, self._outputs = probe, sizes, outputs
        key, free = random.random_key(0, "free"), probe.definition.free
        self._grads = {
            each.name: random.draw(HOST, random.random_key(0, "free", each.name), each.shape(sizes), each.format)
            for each in outputs
            if each.has_grad
        }
        self._dims = {each.name: each.dims for each in probe.inputs}
        for distribution in ("", LARGE):  # Results that are all cut off to one value would make any axis look free.
            with probe.blamed(sizes):
                self._drawn = values.draw_inputs(HOST, key, probe.inputs, sizes, free, distribution, draw=0, pools=pool)
            self.small = self._problem(self._drawn, self._grads)
            self.recording, self.results = self._solve(self.small)
            if any(each.size == 1 or (each != each.flat[0]).any() for each in self.results):
                break

    def verify_repeatable(self) -> None:
        if not all(map(_agree, self.results, self._solve(self.small)[1])):
            raise InputError("the reference gives two results for the same inputs; make its random numbers an input")

    def verify_free(self, free: str, length: int) -> float:
        """Raise InputError unless the axis is free up to this length. Return the work that one more index brings."""
        works = [self._verify_expansion(free, codes, signs) for codes, signs in _EXPANSIONS]
        longest = min(_LONGEST, _PROBED // max(each.size for each in (*self._drawn.values(), *self.results)) * TRIED)
        if longest > len(_EXPANSIONS[0][0]):
            self._verify_expansion(free, _any_codes(longest), ())
            for longer in self._lengths_towards(longest, length):  # A window may begin at any distance.
                self._verify_expansion(free, _any_codes(longer), ())
        return (works[0] - self.recording.work) / (len(_EXPANSIONS[0][0]) - TRIED)

    def is_free(self, free: str) -> bool:
        """The quickest of the trials of `verify_free`."""
        try:
            self._verify_expansion(free, *_EXPANSIONS[0])
        except InputError:
            return False
        return True

    def looked_up(self, pool: str, length: int, *, is_written: bool) -> tuple[Output, ...] | None:
        """The outputs with the pool's axes named, if the reference does nothing but look its entries up."""
        codes, indexes = self._sizes[pool], pools.indexes_into(pool, self._probe.inputs)
        if any(each.make and _is_list_in_order(self._drawn[each.name]) for each in indexes):
            return None  # A kernel may rely on that order, which moving the indexes would undo.
        axis = pools.PoolAxis(3 * codes + 1, codes, is_written)
        for attempt in itertools.count():  # The first and last entries must move, or a use of them would go unseen.
            entries = np.concatenate(axis.panels(HOST, key := random.random_key(attempt, "pool"))).tolist()
            if entries[0] != 0 and entries[-1] != codes - 1:
                break
        outputs = self._with_moved_entries(pool, axis, key)
        # Large indexes may be treated in another way: those beyond a shard of a vocabulary, or a last one for padding.
        for longer in self._lengths_towards(axis.length, length):
            if outputs is None:
                break
            # With one place for each code and this key, the index 0 goes to the very last entry.
            outputs = self._with_moved_entries(pool, pools.PoolAxis(longer, codes, is_written=True), key=0)
        return outputs

    def _lengths_towards(self, tried: int, length: int) -> Iterator[int]:
        """Longer and longer lengths to try, as long as the latest trial says that the next is cheap."""
        while tried < length:
            longer = min(_GROWTH * tried, length)
            if (self._latest_cost - self.recording.cost) * longer > _MOST_COST * tried:
                return
            yield (tried := longer)

    def _with_moved_entries(self, pool: str, axis: pools.PoolAxis, key: int) -> tuple[Output, ...] | None:
        """The outputs with the pool's axes named, if a longer pool with moved indexes gives the same results."""
        codes, inputs, entries = axis.codes, self._probe.inputs, np.concatenate(axis.panels(HOST, key)).tolist()
        data = {name: _expand(each, self._dims[name], pool, entries) for name, each in self._drawn.items()}
        data |= {each.name: axis.moved(HOST, key, data[each.name]) for each in pools.indexes_into(pool, inputs)}
        with self._probe.blamed(self._sizes):
            shapes = [tuple(each.shape) for each in self._probe.run(data).outputs.values()]
        outputs = []
        for output, shape in zip(self._outputs, shapes, strict=True):
            if (dims := _named(output.dims, output.shape(self._sizes), shape, pool, (codes, axis.length))) is None:
                return None
            outputs.append(replace(output, dims=dims))
        grads = {
            each.name: _expand(self._grads[each.name], each.dims, pool, entries) for each in outputs if each.has_grad
        }
        _, large = self._solve(self._problem(data, grads))
        all_dims = [*(each.dims for each in outputs), *(self._dims[name] for name in self._probe.differentiated)]
        triples = zip(self.results, all_dims, large, strict=False)
        is_same = all(_agree(_expand(table, dims, pool, entries), found) for table, dims, found in triples)
        return tuple(outputs) if is_same else None

    def _verify_expansion(self, free: str, codes: Sequence[int], signs: Sequence[int]) -> int:
        data = {name: _expand(each, self._dims[name], free, codes) for name, each in self._drawn.items()}
        grads = {
            each.name: _expand(self._grads[each.name], each.dims, free, codes, signs)
            for each in self._outputs
            if each.has_grad and signs
        }
        recording, large = self._solve(self._problem(data, grads))
        results = [
            *((each.name, each.dims, ()) for each in self._outputs),
            *((f"the gradient of {name}", self._dims[name], signs) for name in self._probe.differentiated),
        ]
        for (name, dims, own_signs), table, found in zip(results, self.results, large, strict=False):
            if not _agree(_expand(table, dims, free, codes, own_signs), found):
                if free in dims:
                    raise _not_free(
                        free, f"{name} at one index of that axis depends on other indexes, or on the index itself"
                    )
                raise _not_free(
                    free, f"{name} is reduced over it", ", or leave that reduction out of the kernel and the reference"
                )
        return recording.work

    def _problem(self, data: Mapping[str, Floats], grads: Mapping[str, Floats]) -> SmallProblem:
        probe, formats = self._probe, {each.name: each.format for each in self._outputs}
        typed = {name: (each, formats[name]) for name, each in grads.items()}
        return SmallProblem(probe.definition, probe.inputs, data, typed, probe.differentiated if grads else ())

    def _solve(self, small: SmallProblem) -> tuple[Recording, list[Floats]]:
        with self._probe.blamed(self._sizes):
            recording = Recording(HOST, small)
            self._latest_cost = recording.cost + sum(each.size for each in small.arrays)
            return recording, recording.exact(small)


def _any_codes(length: int) -> list[int]:
    return list(draw_map(HOST, random.random_key(0, "long"), length, TRIED).tolist())


def _is_list_in_order(indexes: Floats) -> bool:
    return indexes.ndim == 1 and len(indexes) >= _FEWEST_IN_ORDER and bool((np.diff(indexes) >= 0).all())


def _named(
    dims: Sequence[str | int], shape: Sequence[int], other: Sequence[int], name: str, lengths: tuple[int, int]
) -> tuple[str | int, ...] | None:
    """Name the axes that have gone from one length to the other. The result is None if any has changed otherwise."""
    pairs = list(zip(shape, other, strict=False))
    if len(shape) != len(other) or any(pair[0] != pair[1] and pair != lengths for pair in pairs):
        return None
    return tuple(name if pair == lengths else dim for dim, pair in zip(dims, pairs, strict=True))


def _expand(
    table: Floats, dims: Sequence[str | int], name: str, codes: Sequence[int], signs: Sequence[int] = ()
) -> Floats:
    for axis in (axis for axis, dim in enumerate(dims) if dim == name):
        table = table.take(codes, axis) * np.reshape(signs or [1], (-1, *[1] * (len(dims) - axis - 1)))
    return table


def _agree(one: Floats, other: Floats) -> bool:
    tolerance = _AGREEMENT * np.max(abs(one), initial=1e-3, where=np.isfinite(one))
    with np.errstate(invalid="ignore"):
        is_near = one.shape == other.shape and bool((abs(one - other) <= tolerance).all())
    return is_near or (one.shape == other.shape and np.allclose(one, other, rtol=0, atol=tolerance, equal_nan=True))


def _not_free(free: str, why: str, way_out: str = "") -> InputError:
    return InputError(f"{free} is not a free axis: {why}. Take it out of free={way_out}")

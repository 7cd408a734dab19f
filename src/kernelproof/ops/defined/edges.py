"""The sizes and layouts of a defined problem that find faults."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch

from kernelproof.devices import open_device
from kernelproof.devices.numpy_arrays import HOST
from kernelproof.errors import InputError
from kernelproof.ops.defined.problem import Defined
from kernelproof.ops.defined.spec.placement import AS_IN_EXAMPLE, VIEWS
from kernelproof.ops.domains import GRID_LIMIT
from kernelproof.ops.sample import Sample, Sampling

_PRIMES = (2, 3, 7, 97, 1009)
_TILE_BITS = (4, 10)  # The least, and the most that is tried whatever the defined size.
_OTHERS = (5, 200)  # While one size varies, the free ones and the rest are no larger.
_FEW = 3  # With no more than this, a result may be zero whatever the data: a softmax of one value has no gradient.
_LIMITS = (2**31, 2**32)  # Of 32-bit indexes, in elements.
_ROOM = 2  # For the kernel's own buffers, in times the operands.


def edges_and_huge(
    problem: Defined, views: Sequence[str], grad_views: Sequence[str], memory_bytes: int | None
) -> list[Defined]:
    if memory_bytes is None:  # All of the GPU's memory and not what is free, since pytest's workers must agree.
        memory_bytes = open_device("cuda:0").total_bytes() if torch.cuda.is_available() else 0
    return [*edges(problem, views, grad_views), *huge(problem, memory_bytes)]


def edges(problem: Defined, views: Sequence[str], grad_views: Sequence[str]) -> list[Defined]:
    """Vary one size or the view at a time. Sizes that the definition or the reference refuses are left out."""
    free, varied = problem.definition.free, problem.definition.varied_sizes
    lessened = {name: min(problem.sizes[name], _OTHERS[name not in free]) for name in varied}
    base = _at(problem, lessened) or problem.at(**{name: lessened[name] for name in varied if name in free})
    views, grad_views = ([each] if isinstance(each, str) else list(each) for each in (views, grad_views))
    viewed = [base.at(view=view) for view in ([VIEWS[0], *views] if base.view == AS_IN_EXAMPLE and views else views)]
    if base.backward:
        viewed += [base.at(grad_view=view) for view in grad_views if view != "broadcast_others"]
    cases, layouts = [problem, base], [base.operands]
    for view in viewed:
        if view.operands not in layouts:  # With one axis, some views are contiguous too.
            layouts.append(view.operands)
            # Values that repeat may leave nothing to check, as equal keys leave a query no gradient.
            cases += list(_telling(view)) if view.broadcast_axes else [view]
    for name in varied:
        for size in _sizes(0 if name in (*free, *problem.signature.pools) else problem.sizes[name]):
            if case := _at(base, {name: size}):
                cases += list(_telling(case)) if size <= _FEW else [case]
    return list(dict.fromkeys(cases))


def huge(problem: Defined, memory_bytes: int | None = None) -> list[Defined]:
    """Take each free axis and each pool past a GPU grid's limit, and past 2^31 and 2^32 elements."""
    cases, varied = list[Defined](), problem.definition.varied_sizes
    free = {name: min(problem.sizes[name], _OTHERS[0]) for name in problem.definition.free if name in varied}
    for name in (*free, *(name for name in problem.signature.pools if name in varied)):
        base = problem.at(**free)
        cases += filter(None, [_at(base, {name: GRID_LIMIT + 2})])
        largest = max((key for key in base.dims if name in base.dims[key]), key=lambda key: base.operands[key].size)
        # Many kernels have a program for each row, and hundreds of millions of short rows take those seconds a call.
        if isinstance(last := base.dims[largest][-1], str) and last != name and last in free:
            base = base.at(**{last: min(problem.sizes[last], _OTHERS[1])})
        each = base.operands[largest].size // base.sizes[name]
        # Used entries of a pool lie here and there, so a good part of it must be beyond a limit.
        spare = 0 if name in free else _LIMITS[0] // 8 // each
        cases += filter(None, (_at(base, {name: _past(limit, each) + spare}) for limit in _LIMITS))
    return [case for case in cases if memory_bytes is None or _ROOM * _bytes(case) <= memory_bytes]


def _sizes(defined: int) -> list[int]:
    tiles = [1 << bits for bits in range(_TILE_BITS[0], max(_TILE_BITS[1] + 1, (defined - 1).bit_length()))]
    return sorted({1, *_PRIMES, *(tile + step for tile in tiles for step in (-1, 0, 1)), defined} - {0})


def _at(problem: Defined, keys: Mapping[str, int]) -> Defined | None:
    with contextlib.suppress(InputError):
        return problem.at(**keys)
    return None


def _telling(problem: Defined) -> Iterator[Defined]:
    """The case, or else its forward half, if zeros would not pass it."""
    for case in (problem, problem.at(backward=False)):
        first = next(each for each in case.op.samples(case, HOST, Sampling()) if isinstance(each, Sample))
        if all(next(iter(answers)).content.excludes_zero.any() for answers in first.answers.values()):
            yield case
            return


def _bytes(problem: Defined) -> int:
    return sum(each.span * each.format.itemsize for each in problem.operands.values())


def _past(limit: int, each: int) -> int:
    """How many slices of `each` elements reach past a limit, by some whole tiles and a partial one."""
    return (limit // each + 67) | 1

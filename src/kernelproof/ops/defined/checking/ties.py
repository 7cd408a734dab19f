"""Judge what a kernel has picked where ties, or an unsorted top-k, leave it a choice. No interval can hold that."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from kernelproof.numerics.arrays import Array, Arrays
from kernelproof.numerics.intervals import Estimate
from kernelproof.ops.defined.bound.ranking import Picks
from kernelproof.ops.defined.checking.solving import Solution
from kernelproof.ops.defined.draws.distributions import INF
from kernelproof.ops.defined.draws.maps import Panels
from kernelproof.ops.defined.spec.tensors import as_array, as_tensor
from kernelproof.ops.sample import Sample

_MOST_AT_ONCE = 1 << 22  # Elements of an output.


def follow_picks(
    solution: Solution, maps: Mapping[str, Mapping[str, Panels]], sample: Sample, read: Callable[[str], Array]
) -> None:
    """Set the answers of the ranked outputs anew, after a call. `maps` are by output, and then by axis."""
    specs = {name: sample.problem.operands[name] for name in solution.picks}
    found = {name: as_tensor(read(name)).view(getattr(torch, spec.format.array_name)) for name, spec in specs.items()}
    indexes = {each.step: found[name] for name, each in solution.picks.items() if each.holds_indexes and each.is_whole}
    for name, picks in solution.picks.items():
        own_indexes = indexes.get(picks.step) if picks.is_whole and not picks.holds_indexes else None
        by_number = {specs[name].axes.index(axis): panels for axis, panels in maps[name].items()}
        due = _without_wrong_picks(sample.xp, solution.estimates[name], picks, by_number, found[name], own_indexes)
        sample.expect(name, due, None, sample.call.distribution == INF, **maps[name])


def _without_wrong_picks(
    xp: Arrays, estimate: Estimate, picks: Picks, maps: Mapping[int, Panels], found: Tensor, indexes: Tensor | None
) -> Estimate:
    """The estimate, but with one right answer wherever some copy of an element has a wrong pick.

    `found` is the kernel's output, which `maps` expand the estimate to. If it holds values, they go with the `indexes`.
    """
    reference, bound, undefined = (as_tensor(each) for each in estimate)
    is_open, size = ((bound > 0) | undefined).reshape(-1), reference.numel()
    due = reference.new_zeros(size + 1)  # The last takes what is not wrong, so that nothing waits for the device.
    is_wrong = is_open.new_zeros(size + 1)
    for part, elements in _parts(torch.arange(size, device=due.device).view(reference.shape), maps, found.shape):
        misses, right = _judged(picks, elements, found[part], None if indexes is None else indexes[part])
        places = torch.where(misses & is_open[elements], elements, size).reshape(-1)
        due.scatter_(0, places, right.reshape(-1))
        is_wrong.scatter_(0, places, True)
    due, is_wrong = (each[:size].view(reference.shape) for each in (due, is_wrong))
    tables = torch.where(is_wrong, due, reference), bound.masked_fill(is_wrong, 0), undefined & ~is_wrong
    return Estimate._make(as_array(xp, each) for each in tables)


def _judged(picks: Picks, elements: Tensor, found: Tensor, indexes: Tensor | None) -> tuple[Tensor, Tensor]:
    """Where the picks are wrong, and a right answer for each. `elements` are their places in the small problem."""

    def at(table: Array, places: Tensor) -> Tensor:
        return as_tensor(table).reshape(-1)[places]

    def keys_at(index: Tensor) -> tuple[Tensor, Tensor]:
        places = at(picks.starts, elements) + index.long().clamp(0, picks.length - 1)
        return at(picks.lows, places), at(picks.highs, places)

    if picks.holds_indexes:
        low, high = keys_at(found)
    else:
        low = high = picks.sign * found.double().nan_to_num(math.inf, math.inf, -math.inf)
    if indexes is not None:
        least, most = keys_at(indexes)
        right = picks.sign * (least / 2 + most / 2)
    else:
        if (axis := picks.unsorted_axis) is not None:
            elements = elements.gather(axis, high.argsort(dim=axis, descending=True).argsort(dim=axis))
        least, most, right = (at(table, elements) for table in (picks.least, picks.most, picks.right))
    if found.is_floating_point():
        least, most = least.to(found.dtype), most.to(found.dtype)
    return (high < least.double()) | (low > most.double()), right


def _parts(
    elements: Tensor, maps: Mapping[int, Panels], shape: tuple[int, ...]
) -> Iterator[tuple[tuple[slice, ...], Tensor]]:
    """Cut an output along its expanded axes. Each part comes with the elements of the small problem that it copies."""
    room = max(_MOST_AT_ONCE // math.prod(length for axis, length in enumerate(shape) if axis not in maps), 1)
    cuts = {}
    for axis in sorted(maps, key=shape.__getitem__):
        step = min(shape[axis], room)
        codes = [each for panel in maps[axis] for each in torch.split(as_tensor(panel), step)]
        cuts[axis] = list(zip(itertools.accumulate(map(len, codes), initial=0), codes, strict=False))
        room //= step
    for chosen in itertools.product(*cuts.values()):
        part, copied = [slice(None)] * len(shape), elements
        for axis, (start, own) in zip(cuts, chosen, strict=True):
            part[axis], copied = slice(start, start + len(own)), copied.index_select(axis, own)
        yield tuple(part), copied

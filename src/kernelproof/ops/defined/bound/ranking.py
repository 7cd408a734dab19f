"""The outputs that come straight from a top-k, a sort or a median, and what each of their elements may pick.

An index is right if the value that it points at can have its rank. So ties may come in any order, and nothing else may.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from kernelproof.numerics.arrays import Array, Arrays, Math, elementwise
from kernelproof.numerics.intervals import Estimate
from kernelproof.ops.defined.bound.unspecified import RANKING_STEPS, named_arguments, sorts_integers_unstably
from kernelproof.ops.defined.spec.tensors import as_array, as_tensor
from kernelproof.ops.defined.tape import operators
from kernelproof.ops.defined.tape.memory import Memory, Slot
from kernelproof.ops.defined.tape.steps import Step

_MEDIANS = ("median", "nanmedian")
_SPREAD = 2.0  # Times a key's largest error in the noisy runs.


@dataclass(frozen=True, eq=False)
class Ranking:
    """How an output comes from a step that ranks values, which are called its keys here."""

    step: Step
    holds_indexes: bool  # Otherwise it holds the values of an unsorted top-k.
    copies: tuple[tuple[Slot, Slot], ...]  # On the way from the step: a new tensor, and the view of it that is read.
    axis: int | None  # Of the output, along which the ranks of one line lie.
    has_intact_keys: bool = True  # No later step writes to them, so a replay can give them.

    @property
    def keys(self) -> Slot:
        return self.step.operands[0]

    @property
    def key_axis(self) -> int:
        return _key_axis(self.step)

    @property
    def is_unsorted(self) -> bool:
        return is_unsorted(self.step)


class Picks(NamedTuple):
    """What the elements of one output may pick. Keys are negated where the least comes first, and NaN counts as Inf."""

    lows: Array  # The interval of each key, with one line after another.
    highs: Array
    # These four have the output's shape. If it is unsorted, they go by rank along its axis, from the first.
    starts: Array  # Of an element's line among the keys.
    least: Array  # The interval of the key with its rank.
    most: Array
    right: Array  # One right answer.
    length: int  # Of a line.
    sign: float  # That the keys have been multiplied by.
    unsorted_axis: int | None
    holds_indexes: bool
    is_whole: bool  # It lies as the step's own result does.
    step: int  # Its number, which the indexes and the values of one top-k share.


def is_unsorted(step: Step) -> bool:
    return step.name == "topk" and not named_arguments(step).get("sorted", True)


def open_order(steps: Sequence[Step]) -> str:
    """A note for the verdict, if the steps leave an order open on ordinary values too."""
    if any(map(is_unsorted, steps)):
        return (
            "results that depend on the order of topk(sorted=False) are not checked; to check them, let the "
            "reference and the kernel's wrapper sort the result of topk by index"
        )
    if any(map(sorts_integers_unstably, steps)):
        return (
            "results that depend on the order of equal integers after a sort are not checked; to check them, "
            "sort with stable=True"
        )
    return ""


def ranking_of(steps: Sequence[Step], output: Slot) -> Ranking | None:
    """The ranking whose indexes an output holds, or whose values it holds in no set order."""
    found = _traced(steps, output)
    if found is None or not (found.axis is not None if found.is_unsorted else found.holds_indexes):
        return None
    written = (each.storage for step in steps[found.step.number :] for each in step.results if each)
    if found.keys.storage not in written:
        return found
    return None if found.is_unsorted else replace(found, has_intact_keys=False)


def picks_of(xp: Arrays, ranking: Ranking, keys: Array, farthest: Array) -> Picks:
    """`farthest` has each key's largest error in the noisy runs."""
    given, step = named_arguments(ranking.step), ranking.step
    sign = 1.0 if given.get("largest", step.name == "topk") or given.get("descending") else -1.0
    exact, bound = (as_tensor(each).movedim(ranking.key_axis, -1) for each in (keys, farthest))
    length, is_known = exact.shape[-1], bound.isfinite()
    if step.name in (*_MEDIANS, "mode"):  # A NaN in the line changes which rank it has.
        is_known = is_known & ~exact.isnan().any(-1, keepdim=True)
    signed = sign * exact.nan_to_num(math.inf, math.inf, -math.inf)
    lows, highs = (torch.where(is_known, signed + side * _SPREAD * bound, side * math.inf) for side in (-1, 1))
    if ranking.keys.is_float:  # Keys tie if they are equal in the type that they had.
        lows, highs = (each.to(ranking.keys.dtype).double() for each in (lows, highs))
    line, first_rank, last_rank = _lines_and_ranks(ranking, signed.device)
    if step.name == "mode":  # Its rank depends on the data.
        first_rank = last_rank = (exact < exact.mode(keepdim=True).values).sum(-1).reshape(-1)[line]
    starts = line * length

    def by_rank(table: Tensor, rank: Tensor) -> Tensor:
        return table.sort(descending=True).values.reshape(-1)[starts + rank]

    index = signed.argsort(descending=True).reshape(-1)[starts + first_rank]
    right = index.double() if ranking.holds_indexes else exact.reshape(-1)[starts + index]
    tables = (lows.reshape(-1), highs.reshape(-1), starts, by_rank(lows, last_rank), by_rank(highs, first_rank), right)
    unsorted_axis = ranking.axis if ranking.is_unsorted else None
    arrays = (as_array(xp, each) for each in tables)
    is_whole = all(made == view for made, view in ranking.copies)
    return Picks._make((*arrays, length, sign, unsorted_axis, ranking.holds_indexes, is_whole, step.number))


def open_where_picks_tie(xp: Arrays, estimate: Estimate, picks: Picks, axis: int) -> Estimate:
    """Allow any values in the lines of an output that goes with some picks, where other keys could be picked too."""
    starts, least = as_tensor(picks.starts), as_tensor(picks.least)
    highs = as_tensor(picks.highs).view(-1, picks.length)[starts.select(axis, 0) // picks.length]
    candidates = (highs >= least.amin(axis)[..., None]).sum(-1)
    is_open = (candidates > starts.shape[axis]).unsqueeze(axis)
    return estimate._replace(undefined=as_array(xp, as_tensor(estimate.undefined) | is_open))


def with_any_index(xp: Arrays, estimate: Estimate, ranking: Ranking) -> Estimate:
    """Where ties leave an index open, its interval is its whole line. `Picks` has the rest."""
    return _any_index(xp, estimate, ranking.keys.shape[ranking.key_axis] - 1.0, float(ranking.is_unsorted))


@elementwise
def _any_index(xp: Math, found: Estimate, last: Array, is_unsorted: Array) -> Estimate:
    is_free = found.undefined | (found.bound + is_unsorted > 0)
    return Estimate(xp.where(is_free, last / 2, found.reference), xp.where(is_free, last / 2, 0.0), is_free & ~is_free)


def _key_axis(step: Step) -> int:
    return int(named_arguments(step).get("dim", -1)) % len(step.operands[0].shape)


def _traced(steps: Sequence[Step], view: Slot) -> Ranking | None:
    writers = (step for step in reversed(steps) if any(each and each.storage == view.storage for each in step.results))
    if (step := next(writers, None)) is None:
        return None
    made = next(each for each in step.results if each and each.storage == view.storage)
    if step.name in RANKING_STEPS and len(step.results) == 2 and step.operands[0].shape:
        found: Ranking | None = Ranking(step, made is step.results[1], (), None)
        axis = _key_axis(step) if step.name in ("topk", "sort") else None
    elif step.name in ("clone", *operators.CASTS) and step.operands[-1].shape == made.shape:
        found = _traced(steps[: step.number], step.operands[-1])
        axis = found.axis if found else None
    else:
        return None
    is_whole = not made.offset and made.span == math.prod(made.shape) and view.offset + view.span <= made.span
    if found is None or not (is_whole or view == made):
        return None
    if made.is_float != (found.keys.is_float and not found.holds_indexes):  # A cast has made it something else.
        return None
    own_axis = None if axis is None else _axis_in_view(made, axis, view)
    return Ranking(found.step, found.holds_indexes, (*found.copies, (made, view)), own_axis)


def _axis_in_view(whole: Slot, axis: int, view: Slot) -> int | None:
    """The axis of a view that runs along this one of the whole, and never past its end into another line."""
    if view == whole:
        return axis
    step, length = whole.strides[axis], whole.shape[axis]
    long = [(number, stride) for number, stride in enumerate(view.strides) if view.shape[number] > 1]
    if any(stride > step and stride % (step * length) for _, stride in long):
        return None
    room = length - view.offset // step % length
    return next((number for number, stride in long if stride == step and view.shape[number] <= room), None)


def _lines_and_ranks(ranking: Ranking, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The line of keys that each element of an output picks from, and the first and last rank that it may have."""
    step, axis, others = ranking.step, ranking.key_axis, list(ranking.keys.shape)
    length, shape = others.pop(axis), ranking.copies[0][0].shape
    count = math.prod(shape) // math.prod(others)  # Of picks in a line.
    places = torch.arange(math.prod(shape), device=device).view(*others, count).movedim(-1, axis).reshape(shape)
    for made, view in ranking.copies:
        memory = Memory(device)
        memory.store(made._replace(dtype=torch.int64), places)
        places = memory.load(view._replace(dtype=torch.int64))
    rank = places % count
    if step.name in ("kthvalue", *_MEDIANS):
        rank += named_arguments(step)["k"] - 1 if step.name == "kthvalue" else (length - 1) // 2
    elif ranking.is_unsorted and ranking.axis is not None:  # A slice may hold any of the picks.
        taken = places.shape[ranking.axis]
        rank = torch.arange(taken, device=device).view(-1, *[1] * (places.ndim - ranking.axis - 1))
        return places // count, rank, rank + count - taken
    return places // count, rank, rank

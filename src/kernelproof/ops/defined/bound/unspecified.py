"""Where torch promises no result, any will do: the order of ties in a top-k, and NaN as an integer."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernelproof.numerics import random
from kernelproof.numerics.arrays import Arrays
from kernelproof.numerics.formats import F64
from kernelproof.numerics.index_maps import draw_map
from kernelproof.ops.defined.bound.rounding import take_quantising
from kernelproof.ops.defined.spec.tensors import as_tensor
from kernelproof.ops.defined.tape.steps import VIEW_OF_BITS, Step

RANKING_STEPS = ("topk", "sort", "kthvalue", "median", "nanmedian", "mode")
_INDEXING = ("index", "gather", "scatter", "embedding", "take", "put", "nll_loss", "one_hot", "bincount", "max_unpool")


def is_unspecified(step: Step) -> bool:
    return _makes_integers(step) or _ordered_axis(step) is not None


def sorts_integers_unstably(step: Step) -> bool:
    """Whether a step leaves the order of equal integers open. Ties among those are the rule, as among experts."""
    return step.name == "sort" and _ordered_axis(step) is not None and not step.operands[0].is_float


def may_index_out_of_range(steps: list[Step]) -> bool:
    """Whether integers are made from floats and then something is indexed. On a GPU, a bad index ends the process."""
    making = (
        step for step in steps if _makes_integers(step) or (step.operator is VIEW_OF_BITS and step.operands[0].is_float)
    )
    first = next((step.number for step in making), len(steps))
    return any(word in step.name for step in steps[first:] for word in _INDEXING)


def with_whole_ties(is_open: Tensor, ranked: Sequence[tuple[Tensor, int]]) -> Tensor:
    """Open each value of an output that lies as some ranked values do, if one that it ties with is open.

    A few random orders do not bring every member of a large tie to the front, where a mask would keep it.
    """
    for values, axis in (pair for pair in ranked if pair[0].shape == is_open.shape):
        ordered, places = values.nan_to_num(math.inf, math.inf, -math.inf).sort(axis)
        starts = ordered != ordered.roll(1, axis)
        tie = starts.cumsum(axis) - starts.narrow(axis, 0, 1).long()
        counts = torch.zeros_like(tie).scatter_add_(axis, tie, is_open.gather(axis, places).long())
        is_open = torch.zeros_like(is_open).scatter_(axis, places, counts.gather(axis, tie) > 0)
    return is_open


def take_with_other_choices(
    xp: Arrays, key: int, ranked: list[tuple[Tensor, int]], step: Step, arguments: list[Any], keywords: dict[str, Any]
) -> list[Any]:
    """Take a step exactly, and let the key make the choices that torch leaves open.

    Values tie if they are equal in the type that they had. Those that are ranked go into `ranked`, with their axis.
    """
    if _makes_integers(step):
        given: Tensor = arguments[0]
        arguments[0] = torch.where(
            given.isfinite(), given, as_tensor(abs(random.draw(xp, key, given.shape, F64, 100))) - 1
        )
    elif (axis := _ordered_axis(step)) is not None:
        given = arguments[0]
        order = as_tensor(draw_map(xp, key, given.shape[axis], given.shape[axis])).long()
        rounded = given.to(step.operands[0].dtype).to(given.dtype)
        ranked.append((rounded, axis))
        _, indexes = take_quantising(step, [rounded.index_select(axis, order), *arguments[1:]], keywords)
        indexes = order[indexes]
        if not named_arguments(step).get("sorted", True):
            indexes = indexes.index_select(axis, order[order < indexes.shape[axis]])
        # The values stay those of the exact order, so that no rounding shows in them.
        values = take_quantising(step, arguments, keywords)[0]
        return [values if named_arguments(step).get("sorted", True) else given.gather(axis, indexes), indexes]
    return take_quantising(step, arguments, keywords)


def _makes_integers(step: Step) -> bool:
    if step.name != "to_copy" or not (result := step.results[0]):
        return False
    return step.operands[0].is_float and not result.is_float and result.dtype is not torch.bool


def named_arguments(step: Step) -> dict[str, Any]:
    return (
        dict(zip((each.name for each in step.operator._schema.arguments), step.arguments, strict=False)) | step.keywords
    )


def _ordered_axis(step: Step) -> int | None:
    """The axis of an operator that picks values by their rank, and may take any of several equal ones."""
    if step.name not in RANKING_STEPS or len(step.results) != 2:
        return None
    given = named_arguments(step)
    return None if given.get("stable") or not step.operands[0].shape else int(given.get("dim", -1))

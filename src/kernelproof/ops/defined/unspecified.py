"""Where torch promises no result, any will do: the order of ties in a top-k, and NaN as an integer."""

from typing import Any

import torch
from torch import Tensor

from kernelproof.numerics import random
from kernelproof.numerics.arrays import Arrays
from kernelproof.numerics.formats import F64
from kernelproof.numerics.index_maps import draw_map
from kernelproof.ops.defined.rounding import take_quantising
from kernelproof.ops.defined.tape import Step
from kernelproof.ops.defined.tensors import as_tensor

_INDEXING = ("index", "gather", "scatter", "embedding", "take", "put", "nll_loss", "one_hot", "bincount", "max_unpool")


def is_unspecified(step: Step) -> bool:
    return _makes_integers(step) or _ordered_axis(step) is not None


def may_index_out_of_range(steps: list[Step]) -> bool:
    """Whether integers are made from floats and then something is indexed. On a GPU, a bad index ends the process."""
    first = next((number for number, step in enumerate(steps) if _makes_integers(step)), len(steps))
    return any(word in step.name for step in steps[first:] for word in _INDEXING)


def take_with_other_choices(
    xp: Arrays, key: int, step: Step, arguments: list[Any], keywords: dict[str, Any]
) -> list[Any]:
    """Take a step exactly, and let the key make the choices that torch leaves open."""
    if _makes_integers(step):
        given: Tensor = arguments[0]
        arguments[0] = torch.where(
            given.isfinite(), given, as_tensor(abs(random.draw(xp, key, given.shape, F64, 100))) - 1
        )
    elif (axis := _ordered_axis(step)) is not None:
        given = arguments[0]
        order = as_tensor(draw_map(xp, key, given.shape[axis], given.shape[axis])).long()
        values, indexes = take_quantising(step, [given.index_select(axis, order), *arguments[1:]], keywords)
        return [values, order[indexes]]
    return take_quantising(step, arguments, keywords)


def _makes_integers(step: Step) -> bool:
    if step.name != "to_copy" or not (result := step.results[0]):
        return False
    return step.operands[0].is_float and not result.is_float and result.dtype is not torch.bool


def _ordered_axis(step: Step) -> int | None:
    """The axis of an operator that picks values by their rank, and may take any of several equal ones."""
    if step.name not in ("topk", "sort", "kthvalue", "median") or len(step.results) != 2:
        return None
    given = dict(zip((each.name for each in step.operator._schema.arguments), step.arguments, strict=False))
    given |= step.keywords
    return None if given.get("stable") or not step.operands[0].shape else int(given.get("dim", -1))

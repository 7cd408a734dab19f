"""Where torch promises no result, any will do: the order of ties in a top-k, and NaN as an integer."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernelproof.ops.defined.rounding import take_quantising
from kernelproof.ops.defined.tape import Step, name_of


def has_whims(step: Step) -> bool:
    return _makes_integers(step) or _ordered_axis(step) is not None


def take_whimsically(rng: np.random.Generator, step: Step, arguments: list[Any], keywords: dict[str, Any]) -> list[Any]:
    """Exact, but each time with other choices."""
    if _makes_integers(step):
        given: Tensor = arguments[0]
        arguments[0] = torch.where(given.isfinite(), given, torch.from_numpy(rng.uniform(0, 100, given.shape)))
    elif (axis := _ordered_axis(step)) is not None:
        order = torch.from_numpy(rng.permutation(arguments[0].shape[axis]))
        values, indexes = take_quantising(step, [arguments[0].index_select(axis, order), *arguments[1:]], keywords)
        return [values, order[indexes]]
    return take_quantising(step, arguments, keywords)


def _makes_integers(step: Step) -> bool:
    if name_of(step.operator) != "to_copy" or not (result := step.results[0]):
        return False
    return step.operands[0].is_float and not result.is_float and result.dtype is not torch.bool


def _ordered_axis(step: Step) -> int | None:
    """Of an operator that picks values by their rank, and may take any of several equal ones."""
    if name_of(step.operator) not in ("topk", "sort", "kthvalue", "median") or len(step.results) != 2:
        return None
    given = dict(zip((each.name for each in step.operator._schema.arguments), step.arguments, strict=False))
    given |= step.keywords
    return None if given.get("stable") or not step.operands[0].shape else int(given.get("dim", -1))

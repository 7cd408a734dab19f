"""How far NaN and Inf spread depends on a kernel's algorithm. These are the steps as another algorithm takes them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from kernelproof.ops.defined.tape.steps import Step

MASKED_LOGIT = -1e4  # References write this number, or a lower one such as -1e9, where a kernel may have -Inf.
_FILLS = ("masked_fill", "scalar_tensor", "full", "full_like", "new_full")


def fills_with_finite_mask(step: Step) -> bool:
    numbers = (each for each in step.arguments if isinstance(each, int | float))
    return step.name in _FILLS and any(-math.inf < each <= MASKED_LOGIT for each in numbers)


def taken_otherwise(
    step: Step, arguments: Sequence[Any], result: Tensor, run_axes: int, take: Callable[[list[Any]], Tensor]
) -> Tensor | None:
    """Another result that a correct kernel may have, if the step has one. `take` takes it on other arguments."""
    if step.name == "convolution":  # A transform, or zeros between the inputs, takes them all over an image.
        is_spoiled = ~arguments[0].flatten(1 + run_axes).sum(-1).isfinite()
        return result.masked_fill(is_spoiled[(..., *[None] * (result.ndim - is_spoiled.ndim))], math.nan)
    if step.name in ("mm", "bmm") and not result.is_complex():  # A kernel skips the keys that have no weight.
        weights, values = arguments
        is_finite = values.isfinite()
        is_reached = take([(weights != 0).double(), (~is_finite).double()]) > 0
        return result.where(is_reached, take([weights, values.where(is_finite, 0.0)]))
    if step.name == "mul" and len(step.operands) == 2 and not step.part_of and not step.operator._schema.is_mutable:
        is_masked = take([(each != 0).double() for each in arguments]) == 0  # By a mask of zeros and weights.
        return result.masked_fill(is_masked, 0)
    if step.name in ("masked_fill", "where") and result.is_floating_point():
        return result.masked_fill(result <= MASKED_LOGIT, -math.inf)
    if step.name == "add" and len(step.operands) == 2 and step.operands[1].shape and result.is_floating_point():
        logits, mask = arguments[:2]  # It also skips the logits that an added mask hides.
        is_hidden = take([logits.new_zeros(logits.shape), mask]) <= MASKED_LOGIT
        return result.masked_fill(is_hidden & _is_mask(mask), -math.inf)
    return None


def _is_mask(values: Tensor) -> Tensor:
    return ((values == 0) | (values <= MASKED_LOGIT)).all()

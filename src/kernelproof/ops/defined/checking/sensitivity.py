"""Say how small an error an estimated bound would show."""

import math
from collections.abc import Mapping

import torch

from kernelproof.numerics.arrays import Array, Arrays, Math, elementwise
from kernelproof.numerics.formats import Format
from kernelproof.numerics.intervals import Estimate
from kernelproof.ops.defined.bound.ranking import Picks
from kernelproof.ops.defined.problem import Defined
from kernelproof.ops.defined.spec.tensors import as_tensor

_MOST_RANKED = 1 << 19  # Values, about. Of more, an even sample gives the same figure.


def describe_bound(xp: Arrays, problem: Defined, estimates: Mapping[str, Estimate], picks: Mapping[str, Picks]) -> str:
    caught, unchecked = [], []
    ranked = {*picks, *(each.name for each in problem.results if each.distinct_axis is not None)}
    for spec in problem.outputs:
        estimate = estimates[spec.name]
        if spec.name in picks and picks[spec.name].unsorted_axis is not None:
            unchecked.append(f"{spec.name} may come in any order")
            continue
        if not spec.format.is_integer:
            if (smallest := _smallest_caught(xp, estimate, spec.format)) is None:
                unchecked.append(f"for ordinary inputs, every finite value of {spec.name} is zero")
            else:
                caught.append(f"{_rounded_up(smallest)} in {spec.name}")
        assert estimate.undefined is not None
        if spec.name in ranked and (share := int((estimate.bound > 0).sum()) / math.prod(estimate.bound.shape)):
            how = "a choice among the tied values" if spec.name in picks else "free"
            unchecked.append(f"ties leave {_rounded_up(share) if share < 1 else 'all'} of {spec.name} {how}")
        elif share := int(estimate.undefined.sum()) / math.prod(estimate.reference.shape):
            unchecked.append(f"any value will do for {_rounded_up(share) if share < 1 else 'all'} of {spec.name}")
    parts = ["estimated"]
    if caught:
        parts.append(f"9 of 10 values would show a relative error of {', '.join(caught)}")
    parts += unchecked
    if problem.backward:
        parts.append("gradients are not compared at NaN and Inf")
    return "; ".join(parts)


def _smallest_caught(xp: Arrays, estimate: Estimate, fmt: Format) -> float | None:
    """The relative error that would show in nine of ten values that are finite and not zero, if there are any."""
    shares = as_tensor(_shown_share(xp, estimate, fmt=fmt)).reshape(-1)
    shares = shares[:: len(shares) // _MOST_RANKED | 1]
    count = int((~shares.isnan()).sum())
    if not count:
        return None
    rank = math.ceil(0.9 * (count - 1))  # NaN sorts last.
    return float(shares.kthvalue(rank + 1).values if shares.is_cpu else torch.sort(shares).values[rank])


@elementwise
def _shown_share(xp: Math, estimate: Estimate, *, fmt: Format) -> Array:
    """The least relative error that is sure to show in a value; NaN where the value is zero or not finite."""
    size = abs(estimate.reference)
    # One spacing more, for the rounding of the interval's end and of the wrong value.
    spacing = xp.maximum(2 * fmt.roundoff * (size + estimate.bound), fmt.smallest)
    share = xp.where(estimate.undefined, math.inf, (estimate.bound + spacing) / size)
    return xp.where(xp.isfinite(size) & (size != 0), share, math.nan)


def _rounded_up(share: float) -> str:
    if not share < 1:
        return "over 100%"
    unit = 10.0 ** (math.floor(math.log10(share)) - 1)
    share = math.ceil(share / unit) * unit
    return f"{100 * share:.3g}%" if share >= 1e-3 else f"{share:.1e}"

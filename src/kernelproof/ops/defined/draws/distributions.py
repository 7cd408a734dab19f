"""The kinds of data in a defined problem's special pass, and which of them a problem gets."""

import math
from collections.abc import Collection, Mapping, Sequence

from kernelproof.numerics.formats import BF16, BOOL
from kernelproof.ops.defined.spec.inputs import Input

LARGE, SMALL, OFFSET = "large values", "small values", "a large mean"
PEAKS, STRETCHES, BEYOND_F16 = "peaks", "dominant stretches", "values beyond f16's range"
ZEROS, NAN, INF, UNREAD = "zeros", "NaN", "Inf", "NaN in unread elements"
OWN = "the example's own values"
NON_FINITE = (NAN, INF, UNREAD)  # The gradient there depends on the formula, and no formula is the right one.

PEAK_PLACES = 4  # The last element, the middle, the first element, and anywhere.
SHORTEST_STRETCHED = 128  # In a shorter sum, each term counts as it is.
_SHORTEST_TILED = 32  # On a shorter axis, a peak's place hardly matters.
WIDE_RANGE = 32.0  # Of logits. In a narrower range, exp stays far from overflow.


def special_draws(
    inputs: Sequence[Input], sizes: Mapping[str, int], free: Collection[str], unread: Collection[str]
) -> dict[str, int]:
    """How many calls each distribution gets. It is zero where the inputs' domains leave no room for one.

    A distribution that would show nothing on such a problem is not listed. `unread` names the inputs that have elements
    which no output depends on.
    """
    floating = [each for each in inputs if not each.format.is_integer and each.is_drawn_freely]
    unbounded = [each for each in floating if not each.range]
    draws = dict.fromkeys((LARGE, SMALL, OFFSET), int(bool(unbounded)))
    shaped = {each: lines for each in floating if is_shaped(each, free) and (lines := _lines(each, sizes, free))}
    if shaped:
        draws[PEAKS] = _peak_draws(shaped, sizes)
    if any(count > 1 and length >= SHORTEST_STRETCHED for length, count in shaped.values()):
        draws[STRETCHES] = 1
    if any(each.format is BF16 for each in floating):
        draws[BEYOND_F16] = int(any(each.format is BF16 for each in unbounded))
    has_mask = any(each.format is BOOL and each.is_drawn_freely for each in inputs)
    draws[ZEROS] = int(has_mask or any(each.exact_values or not each.is_confined for each in floating))
    if any(each.own_values for each in inputs):
        draws[OWN] = 1
    draws[NAN] = int(any(each.may_be_nan for each in inputs))
    draws[INF] = int(any(each.infinities or (each.may_be_nan and not each.format.has_inf) for each in inputs))
    if unread:  # What one index leaves unread, another may happen to read, so there are two.
        draws[UNREAD] = 2 if any(each.may_be_nan and each.name in unread for each in inputs) else 0
    return draws


def is_shaped(spec: Input, free: Collection[str]) -> bool:
    """Whether a floating input gets peaks and stretches.

    In a range they need the other values to shrink. Weights are spared that, since it would mute another input's peaks.
    """
    if spec.is_parameter or not spec.is_drawn_freely:
        return False
    return not spec.range or not free or any(dim in free for dim in spec.dims)


def _lines(spec: Input, sizes: Mapping[str, int], free: Collection[str]) -> tuple[int, int] | None:
    """The length of an input's longest axis that is not free, and how many lines run along it."""
    shape = spec.shape(sizes)
    longest = max((length for dim, length in zip(spec.dims, shape, strict=True) if dim not in free), default=1)
    return (longest, math.prod(shape) // longest) if longest > 1 else None


def _peak_draws(shaped: Mapping[Input, tuple[int, int]], sizes: Mapping[str, int]) -> int:
    """Enough for the largest input to have a peak in each kind of place, with both floors of a wide range."""
    length, count = max(shaped.values(), key=math.prod)
    for_places = math.ceil(PEAK_PLACES / count) if length >= _SHORTEST_TILED else 1
    ranges = [each.limits(sizes) for each in shaped if each.range]
    return for_places * (2 if any(high - low > WIDE_RANGE for low, high, *_ in ranges) else 1)

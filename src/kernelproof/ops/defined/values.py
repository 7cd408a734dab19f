"""The values of a defined problem's inputs, for each call."""

from collections.abc import Mapping, Sequence

import numpy as np

from kernelproof.numerics.drawing import draw_values
from kernelproof.numerics.formats import BOOL, Floats, Format
from kernelproof.ops.defined.inputs import Input

LARGE, SMALL, OFFSET, PEAKS = "large values", "small values", "a large mean", "peaks at the ends"
ZEROS, NAN, INF = "zeros", "NaN", "Inf"
THEMES = (LARGE, SMALL, OFFSET, PEAKS, ZEROS, NAN, INF)
NON_FINITE = (NAN, INF)  # The gradient there depends on the formula, and no formula is the right one.
# exp overflows f32 from 89, and a square overflows f16 from 256. An eps of 1e-6 matters beside small squares.
_SCALES = {LARGE: 2.0**7, SMALL: 2.0**-10}
_MEAN, _PEAK = 112.0, 16.0
_ZERO_SHARE = 1 / 16
_FURTHER_SHARE = 1 / 4  # Of a range's `or` value.


def ruled_out(inputs: Sequence[Input]) -> list[str]:
    """The themes of the special pass that these inputs leave no room for."""
    domains = {each.domain for each in inputs if not each.format.is_integer and not each.range}
    has_zeros = bool(domains - {"positive"}) or any(each.format is BOOL for each in inputs)
    themes = [] if domains else [LARGE, SMALL, OFFSET, PEAKS]
    if not has_zeros:
        themes.append(ZEROS)
    if "" not in domains:
        themes += NON_FINITE
    return themes


def draw_inputs(
    rng: np.random.Generator,
    inputs: Sequence[Input],
    sizes: Mapping[str, int],
    free: Sequence[str],
    theme: str,
    draw: int = 0,
) -> dict[str, Floats]:
    # One NaN in a weight could leave nothing else to check.
    unbounded = [each for each in inputs if not (each.format.is_integer or each.range or each.domain)]
    spoiled = [each for each in unbounded if set(each.dims) & set(free)] or unbounded[:1]
    drawn = {}
    for each in inputs:
        shape, fmt = each.shape(sizes), each.format
        if each.range or fmt is BOOL:
            values = _within(rng, shape, fmt, each.limits(sizes) or (0, 1), is_first=not theme and not draw)
        else:
            values = _themed(rng, normal(rng, shape, fmt), theme, [dim not in free for dim in each.dims])
            values = np.clip(values, -fmt.largest, fmt.largest)
            if each.domain == "positive":
                values = np.maximum(abs(values), fmt.smallest_normal)
            if theme in NON_FINITE and each in spoiled:
                values = _spoil(rng, values, np.nan if theme == NAN or not fmt.has_inf else np.inf)
        if theme == ZEROS and not each.range and each.domain != "positive":
            values = _with_zeros(rng, values, fmt)
        drawn[each.name] = np.asarray(fmt.round(np.ravel(values))).reshape(shape)
    return drawn


def normal(rng: np.random.Generator, shape: Sequence[int], fmt: Format) -> Floats:
    return draw_values(rng, [int(np.prod(shape))], 0, fmt).reshape(shape)


def _within(
    rng: np.random.Generator, shape: Sequence[int], fmt: Format, limits: Sequence[float], *, is_first: bool
) -> Floats:
    (low, high, *further), count = limits, int(np.prod(shape))
    if fmt.is_integer:
        values = rng.integers(int(low), int(high), count, endpoint=True).astype(np.float64)
    else:
        values = low + (share := rng.random(count)) * high - share * low
    places = rng.permutation(count)
    if further:
        values[places[2 : 2 + round(count * _FURTHER_SHARE)]] = further[0]
    # A float's end is too often a pole, as 0 is for log. One or two integers would never be anything but the ends.
    if fmt.is_integer and (is_first or count > 2):
        values[places[:2]] = [high, low][:count]
    return values.reshape(shape)


def _themed(rng: np.random.Generator, values: Floats, theme: str, is_inner: Sequence[bool]) -> Floats:
    if theme == OFFSET:  # The first line's is negative, which shows a maximum that starts at 0.
        lines = (*values.shape[:-1], 1) if values.ndim else ()
        return np.asarray(values + _MEAN * np.resize([-1.0, 1.0], lines))
    if theme == PEAKS:  # A lost end of a long sum would otherwise hide in the rounding of its result.
        for axis in np.flatnonzero(is_inner):
            ends = np.moveaxis(values, axis, 0)
            is_last = np.resize([True, True, False], ends.shape[1:])
            ends[-1] += _PEAK * is_last
            ends[0] += _PEAK * ~is_last
    return values * _SCALES.get(theme, 1.0)


def _with_zeros(rng: np.random.Generator, values: Floats, fmt: Format) -> Floats:
    """Scattered, and at the first index of every input, as in a row of padding. A mask's second is all true."""
    values = np.where(rng.random(np.shape(values)) < _ZERO_SHARE, 0, values)
    if values.ndim:
        values[0] = 0
        values[1:2] = 1 if fmt is BOOL else values[1:2]
    return values


def _spoil(rng: np.random.Generator, values: Floats, value: float) -> Floats:
    """One in each of a few lines. With Inf, one line also starts with a run of -Inf, as after a mask."""
    lines = np.array(values).reshape(-1, np.shape(values)[-1] if np.ndim(values) else 1)
    chosen, length = rng.permutation(len(lines)), lines.shape[1]
    count = -(-len(lines) // 16)
    lines[chosen[:count], rng.integers(length, size=count)] = value * np.resize([1, -1], count)
    if value == np.inf and len(lines) > 2:
        lines[chosen[-1], : length // 2] = -np.inf
    return lines

"""Choose the values of each input from what its example holds, and from what the reference needs."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kernelproof.numerics.formats import BOOL, E8M0
from kernelproof.ops.defined.draws.structured import Kept
from kernelproof.ops.defined.draws.values import ZERO_SHARE
from kernelproof.ops.defined.spec.definition import Example
from kernelproof.ops.defined.spec.inputs import Input, evaluate

_MOST_LOOKED_AT = 1 << 14
_FEWEST_TELLING = 32  # Fewer values may all be negative, or few different ones, by chance.
_MOST_LEVELS = 3  # Of labels such as ±1, or of a mask in a floating type.
_CORNER = 16
_LARGEST_JUNK = 2**31 - 1
_SEARCHES = frozenset(("searchsorted", "bucketize"))


def _symmetric(matrix: Tensor) -> Tensor:
    return matrix.triu() + matrix.triu(1).mT


_PATTERNS: tuple[Callable[[Tensor], Tensor], ...] = (torch.triu, torch.tril, _symmetric)


@dataclass(frozen=True, eq=False)
class _Patterned:
    """Makes triangular or symmetric matrices."""

    dims: tuple[str, ...]
    pattern: Callable[[Tensor], Tensor]
    scale: float
    has_zeros: bool  # Besides those that the pattern brings.

    def __call__(self, sizes: dict[str, int], generator: torch.Generator) -> Tensor:
        shape = [int(evaluate(dim, sizes)) for dim in self.dims]
        values = self.scale * torch.randn(shape, generator=generator)
        if self.has_zeros:
            values[torch.rand(shape, generator=generator) < ZERO_SHARE] = 0
            values[..., 0, 0] = 0
        return self.pattern(values)


def _pattern_of(example: Tensor) -> Callable[[Tensor], Tensor] | None:
    """The function that makes a matrix triangular or symmetric, if the example is so. A kernel may rely on that."""
    if example.ndim < 2 or example.shape[-1] != example.shape[-2] or example.shape[-1] < 3 or example.itemsize < 2:
        return None
    corner = example[..., :_CORNER, :_CORNER]
    if not example.is_floating_point() or bool(corner.amax() == corner.amin()):
        return None
    return next((each for each in _PATTERNS if each(corner).equal(corner) and each(example).equal(example)), None)


def choices(spec: Input, example: Tensor, functions: Collection[str], *, is_buffer: bool) -> list[Input]:
    """The ways to fill an input, from the freest to the example's own values. The reference calls `functions`."""
    kept = replace(spec, make=Kept(example, spec.dims))
    if spec.format.is_integer:
        return [kept]
    seen = _some_of(example)
    if spec.format is E8M0:  # Scales that are all alike would hide a kernel that ignores them.
        return [spec, kept] if not is_buffer and seen.min() == seen.max() else [kept]
    (least, most), mean, deviation = _extremes(example), float(seen.mean()), float(seen.std(correction=0))
    is_telling = len(seen) >= _FEWEST_TELLING
    if not math.isfinite(deviation) or (is_telling and 1 < len(torch.unique(seen)) <= _MOST_LEVELS):
        return [kept]
    if not _SEARCHES.isdisjoint(functions) and least < most and bool((example.double().diff() >= 0).all()):
        return [kept]  # They may be the boundaries of a binary search, which takes their order on trust.

    def within(low: float, high: float) -> Input:
        return replace(spec, range=(repr(low), repr(high)))

    if is_buffer and not spec.name.endswith(("running_mean", "running_var")):
        return [kept]
    if spec.is_parameter and least == most:  # Ones and zeros would hide a kernel that ignores them.
        half = abs(mean) / 2 or 0.5
        around = within(mean - half, mean + half)
        is_like_a_norms_weight = mean == 1 and example.numel() > 1 and not is_buffer  # Training makes some negative.
        return [replace(around, has_both_signs=True), around, kept] if is_like_a_norms_weight else [around, kept]
    size = math.hypot(mean, deviation)
    scale = 2.0 ** round(math.log2(size)) if size else 1.0
    if pattern := _pattern_of(example):
        has_zeros = pattern is _symmetric and _holds_zero(example)
        return [replace(spec, make=_Patterned(spec.dims, pattern, scale, has_zeros)), kept]
    if spec.is_parameter:  # Activations stay as large as they are meant to be.
        return [with_same_spread(spec, example), kept]
    if not math.isfinite(most - least):  # A few of many values are NaN or Inf, which no narrower domain has.
        return [replace(spec, scale=scale), kept]
    own_range = within(least, most) if least < most else with_same_spread(spec, example)
    if most <= 0 and least < 0 and is_telling:  # Nobody makes those by accident: they are logarithms, as of a decay.
        return [own_range, kept]
    positive = [replace(spec, scale=scale, domain="positive")] if least >= 0 else []
    return [replace(spec, scale=scale), *positive, own_range, kept]


def with_same_spread(spec: Input, example: Tensor, *, for_zeros: float = 0.5) -> Input:
    """A uniform draw with the example's mean and deviation, as far as its range allows.

    A kernel could ignore a constant, so that goes down to its half, and zeros go as far as `for_zeros`.
    """
    seen = _some_of(example)
    least, most, mean = (float(each) for each in (*seen.aminmax(), seen.mean()))
    half = math.sqrt(3) * float(seen.std(correction=0))
    ends = (
        [max(mean - half, least), min(mean + half, most)] if least < most else sorted((least, least / 2 or for_zeros))
    )
    return replace(spec, domain="", range=tuple(map(repr, ends)))


def with_exact_values(inputs: Sequence[Input], examples: Mapping[str, Tensor]) -> list[Input]:
    """Note the zeros of these examples, and a 1 or a -1 at their ends, where no draw would meet them.

    The reference may be finite only where those meet the right values of other inputs, as in p·log(q). So if a confined
    argument has any, one call takes the examples of all the arguments.
    """
    drawn = [each for each in inputs if each.name in examples and each.is_drawn_freely and not each.format.is_integer]
    exact = {each.name: _exact_values(each, examples[each.name]) for each in drawn if each.is_confined or not each.dims}
    arguments, own = [each for each in drawn if not each.is_parameter], {}
    if any(each.is_confined and exact[each.name] for each in arguments):
        finite = [each for each in arguments if all(map(math.isfinite, _extremes(examples[each.name])))]
        own = {each.name: Kept(examples[each.name], each.dims) for each in finite}
    return [replace(each, exact_values=exact.get(each.name, ()), own_values=own.get(each.name)) for each in inputs]


def _exact_values(spec: Input, example: Tensor) -> tuple[float, ...]:
    zeros = [0.0] if _holds_zero(example) else []
    ends = sorted({1.0, -1.0}.intersection(_extremes(example))) if spec.range and not spec.is_parameter else []
    return (*zeros, *ends)


def as_junk(spec: Input) -> Input:
    """Any values, for an input that the reference only writes to. A kernel must not rely on what that held."""
    if not spec.format.is_integer or spec.format is BOOL:
        return replace(spec, is_junk=True)
    most = int(min(spec.format.largest, _LARGEST_JUNK))
    least = -most if getattr(torch, spec.format.array_name).is_signed else 0
    return replace(spec, range=(str(least), str(most)), is_junk=True)


def freest(ways: Sequence[Sequence[Input]], suit: Callable[[Sequence[Input]], bool]) -> list[Input]:
    """One way for each input, as free as suits the reference. The last way of each is known to."""
    chosen = [each[0] for each in ways]
    if suit(chosen):
        return chosen
    chosen = [each[-1] for each in ways]
    for number, own in enumerate(ways):
        fitting = (way for way in own[:-1] if suit([*chosen[:number], way, *chosen[number + 1 :]]))
        chosen[number] = next(fitting, own[-1])
    return chosen


def with_free(spec: Input, free: Collection[str]) -> Input:
    if isinstance(spec.own_values, Kept):
        return replace(spec, own_values=replace(spec.own_values, free=free))
    return replace(spec, make=replace(spec.make, free=free)) if isinstance(spec.make, Kept) else spec


def remarks_on_values(example: Example, inputs: Sequence[Input]) -> list[str]:
    """Say which inputs got no values, or only a few, beyond the example's."""
    kept = {each.name: each.make for each in inputs if isinstance(each.make, Kept) and not each.is_parameter}
    ignorable = [name for name, each in kept.items() if each.can_be_ignored]
    varied = [name for name, each in kept.items() if each.variation]
    named_by_text = {
        "{} went UNCHECKED, since a kernel may ignore values as regular as the example's, and no others are known to "
        "be valid": ignorable,
        "the values of {} were varied, since a kernel may ignore values as regular as the example's": varied,
        "only the example's values were tried in {}": [name for name in kept if name not in (*ignorable, *varied)],
        "only the example's range was tried in {}, since the recurrence explodes for large values": example.gates,
    }
    remarks = [text.format(", ".join(names)) for text, names in named_by_text.items() if names]
    return [f"{'; '.join(remarks)}: to try other values, give a domain in inputs="] if remarks else []


def _extremes(example: Tensor) -> tuple[float, float]:
    """The least and the largest of all values. A sample would miss the few that decide a domain."""
    values = _widened(example)
    return float(values.amin()), float(values.amax())


def _holds_zero(example: Tensor) -> bool:
    return not bool(_widened(example).all())


def _widened(example: Tensor) -> Tensor:
    """torch has no reductions for FP8."""
    return example.bfloat16() if example.itemsize == 1 else example


def _some_of(example: Tensor) -> Tensor:
    """Values from all over a tensor, in fp64 on the CPU."""
    steps = [1] * example.ndim
    while math.prod(lengths := [-(-n // step) for n, step in zip(example.shape, steps, strict=True)]) > _MOST_LOOKED_AT:
        longest = lengths.index(max(lengths))
        steps[longest] = 2 * steps[longest] + 1  # An odd step meets both halves of interleaved pairs.
    return example[tuple(slice(None, None, step) for step in steps)].cpu().double().reshape(-1)

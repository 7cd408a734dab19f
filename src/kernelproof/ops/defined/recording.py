"""Solve a small problem in fp64, and estimate for each value how far a correct kernel may be from it."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from kernelproof.devices.numpy_arrays import HOST
from kernelproof.errors import InputError
from kernelproof.numerics import random
from kernelproof.numerics.arrays import Array, Arrays, Math, elementwise
from kernelproof.numerics.formats import F32, F64, Format
from kernelproof.numerics.intervals import Estimate
from kernelproof.ops.defined import reference, unspecified
from kernelproof.ops.defined.definition import Definition
from kernelproof.ops.defined.inputs import Input
from kernelproof.ops.defined.memory import widened
from kernelproof.ops.defined.rounding import Noise, is_elementary, take_quantising, take_rounding
from kernelproof.ops.defined.tape import SizeChanged, Take, Tape
from kernelproof.ops.defined.tensors import as_floats, as_tensor, typed_tensor

_NOISY_RUNS = 24  # Two errors that cancel in all of them leave a bound too tight, so there must be many.
_SIGNED_RUNS = 6
_MOST_VALUES = 1 << 25
_SPREAD, _RERUN, _FLOOR = 1.5, 2.0, 2.0  # Times the noise's worst, the working precision's error, and the roundoff.
_UNDERFLOW = 2.0**10  # Times the smallest normal f32.


@dataclass(frozen=True, slots=True)
class SmallProblem:
    """The values that a reference is run on, in fp64."""

    definition: Definition
    inputs: tuple[Input, ...]
    values: Mapping[str, Array]
    grads: Mapping[str, tuple[Array, Format]]  # By output.
    differentiated: tuple[str, ...]

    @property
    def arrays(self) -> list[Array]:
        return [*(self.values[each.name] for each in self.inputs), *(grad for grad, _ in self.grads.values())]

    def tensors(self) -> list[Tensor]:
        """New tensors for `arrays`, in the types that the reference takes."""
        formats = [*(each.format for each in self.inputs), *(fmt for _, fmt in self.grads.values())]
        return list(map(typed_tensor, self.arrays, formats))

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The outputs, and then the gradients."""
        inputs = {each.name: tensor for each, tensor in zip(self.inputs, tensors, strict=False)}
        ran = reference.run(self.definition, inputs, self.differentiated)
        grads = dict(zip(self.grads, tensors[len(inputs) :], strict=True))
        gradients = reference.gradients(ran, grads, self.differentiated) if self.differentiated else []
        return [*ran.outputs.values(), *gradients]


class Recording:
    """The steps that a reference took on one small problem. Unless `depends_on_values`, they serve any other values."""

    def __init__(self, xp: Arrays, small: SmallProblem) -> None:
        tensors = small.tensors()
        self._xp, self._device = xp, tensors[0].device
        self._tape = Tape(self._device, is_elementary)
        self._given = list(map(self._tape.slot, tensors))
        with _plain_operators(), self._tape:
            results = small.run(tensors)
        self._wanted = list(map(self._tape.slot, results))
        self._formats = list(map(reference.format_of, results))
        self._tape.finish()

    @property
    def depends_on_values(self) -> bool:
        return self._tape.depends_on_values

    @property
    def may_index_out_of_range(self) -> bool:
        return unspecified.may_index_out_of_range(self._tape.steps)

    def exact(self, small: SmallProblem) -> list[Array]:
        return self._replay(small, take_quantising)

    def estimates(self, small: SmallProblem, noise: Noise, key: int) -> list[Estimate]:
        xp, exact = self._xp, self.exact(small)
        spreads = self._spreads(small, exact, noise, key)
        if xp is HOST:
            working = [as_floats(xp, result) for result in small.run(small.tensors())]
        else:  # A GPU's own kernels are the ones under test, so their errors must not widen the bound.
            working = self._replay(small, take_rounding)
        parts = zip(exact, spreads, working, self._unspecified(small, exact, key), self._formats, strict=True)
        return [_estimate(xp, right, spread, rerun, is_open, fmt=fmt) for right, spread, rerun, is_open, fmt in parts]

    def term_sizes(self, small: SmallProblem, key: int, free_axes: Mapping[str, Sequence[int]]) -> list[Array]:
        """Estimate the root of the sum of the terms' squares, for each gradient that sums over free axes."""
        xp, sizes = self._xp, list(map(abs, self.exact(small)))
        for run in range(_SIGNED_RUNS):
            signed = {}
            for name, (grad, fmt) in small.grads.items():
                shape = [length if axis in free_axes[name] else 1 for axis, length in enumerate(grad.shape)]
                signs = random.draw(xp, random.random_key(key, "signs", run, name), shape, F64, 1)
                signed[name] = xp.contiguous(grad * signs), fmt
            found = self._replay(replace(small, grads=signed), take_quantising)
            sizes = [xp.maximum(size, abs(each)) for size, each in zip(sizes, found, strict=True)]
        return sizes

    def _spreads(self, small: SmallProblem, exact: Sequence[Array], noise: Noise, key: int) -> list[Array]:
        """How far each value strays in the noisy runs. As many are made at once as the working memory holds."""
        xp, spreads = self._xp, [0.0] * len(exact)
        step = min(xp.working_bytes // (8 * self._tape.largest_size), _NOISY_RUNS) if self._tape.can_batch_runs else 0
        for first in range(0, _NOISY_RUNS, max(step, 1)):
            runs = min(step, _NOISY_RUNS - first) if step > 1 else None
            noise.begin(random.random_key(key, "noise", first), first, runs)
            for number, noisy in enumerate(self._replay(small, noise, runs)):
                distance = _larger_distance(xp, noisy, exact[number], spreads[number])
                spreads[number] = distance if runs is None else xp.max(distance, 0).reshape(exact[number].shape)
        return spreads

    def _unspecified(self, small: SmallProblem, exact: Sequence[Array], key: int) -> list[Array | None]:
        """The values that depend on a choice which torch leaves open."""
        masks: list[Array | None] = [None] * len(exact)
        for run in range(_NOISY_RUNS if any(map(unspecified.is_unspecified, self._tape.steps)) else 0):
            take = functools.partial(
                unspecified.take_with_other_choices, self._xp, random.random_key(key, "choices", run)
            )
            found = self._replay(small, take)
            masks = [_has_differed(self._xp, *values) for values in zip(found, exact, masks, strict=True)]
        return masks

    def _replay(self, small: SmallProblem, take: Take, runs: int | None = None) -> list[Array]:
        """Take the steps in fp64. If a mask then picks another number of values, the reference itself runs again."""
        pairs = zip(self._given, small.arrays, strict=True)
        inputs = {slot: as_tensor(values).to(widened(slot.dtype)) for slot, values in pairs}
        try:
            results = self._tape.replay(self._wanted, take, inputs, runs)
        except SizeChanged:
            tensors = small.tensors()
            with _plain_operators(), Tape(self._device, is_elementary, steered_by=take) as tape:
                found = small.run(tensors)
            results = list(map(tape.steered, found))
            for result, recorded in zip(results, self._wanted, strict=True):
                reference.require_shape("a result", result.shape, recorded.shape)
        return [as_floats(self._xp, result) for result in results]


def refuse_if_large(kind: str, shapes: Sequence[tuple[int, ...]]) -> None:
    if (count := sum(map(math.prod, shapes))) > _MOST_VALUES:
        raise InputError(
            f"the reference would have {count:,} {kind} values, and the limit is 2^25; name the axes along which "
            "outputs are independent in free=, or make the sizes smaller"
        )


def _distance(xp: Math, found: Array, right: Array) -> Array:
    """How far apart two values are. It is zero if neither is finite, and not finite if only one is."""
    return xp.where(xp.isfinite(found) | xp.isfinite(right), abs(found - right), 0.0)


@elementwise
def _larger_distance(xp: Math, found: Array, right: Array, so_far: Array) -> Array:
    return xp.maximum(_distance(xp, found, right), so_far)


@elementwise
def _has_differed(xp: Math, found: Array, right: Array, so_far: Array | None) -> Array:
    is_same = (
        (found == right)
        | (abs(found - right) <= 1e-9 * xp.finite_or_zero(abs(right)))
        | (xp.isnan(found) & xp.isnan(right))
    )
    return ~is_same if so_far is None else so_far | ~is_same


@elementwise
def _estimate(xp: Math, right: Array, spread: Array, working: Array, is_open: Array | None, *, fmt: Format) -> Estimate:
    error = _distance(xp, working, right)
    if fmt.is_integer or fmt.itemsize == 1:  # Only a step that lands on the other side of a tie moves these.
        bound = xp.maximum(spread, error)
    else:
        overflows_rightly = ~xp.isfinite(working) & (working == xp.round(right, fmt))
        bound = xp.maximum(_SPREAD * spread, _RERUN * xp.where(overflows_rightly, 0.0, error))
        floor = _FLOOR * fmt.roundoff * xp.finite_or_zero(abs(right))
        bound = xp.maximum(bound, floor + _UNDERFLOW * (F64 if fmt is F64 else F32).smallest_normal)
    return Estimate(right, bound, ~xp.isfinite(bound) if is_open is None else is_open | ~xp.isfinite(bound))


@contextlib.contextmanager
def _plain_operators() -> Iterator[None]:
    """Have torch choose operators that a tape can take apart, and not a library's fused ones.

    Attention then is products and a softmax, which round to the inputs' type as a fused kernel's do.
    """
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    reduces_narrowly, uses_cudnn = cuda.fp16_bf16_reduction_math_sdp_allowed(), cudnn.enabled  # type: ignore[no-untyped-call]
    cuda.allow_fp16_bf16_reduction_math_sdp(True)
    cudnn.enabled = False
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        cuda.allow_fp16_bf16_reduction_math_sdp(reduces_narrowly)
        cudnn.enabled = uses_cudnn

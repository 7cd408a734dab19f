"""Solve a small problem in fp64, and estimate for each value how far a correct kernel may be from it."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from kernelproof.errors import InputError
from kernelproof.numerics.formats import F32, F64, Floats, Format
from kernelproof.numerics.intervals import Estimate
from kernelproof.ops.defined import reference
from kernelproof.ops.defined.definition import Definition
from kernelproof.ops.defined.inputs import Input
from kernelproof.ops.defined.rounding import Arithmetic, Noise, is_elementary, take_quantising
from kernelproof.ops.defined.tape import SizeChanged, Take, Tape
from kernelproof.ops.defined.whims import has_whims, take_whimsically

_NOISY_RUNS = 24  # Two errors that cancel in all of them leave a bound too tight, so there must be many.
_SIGNED_RUNS = 6
_MOST_VALUES = 1 << 25
_SPREAD, _RERUN, _FLOOR = 1.5, 2.0, 2.0  # Times the noise's worst, the working precision's error, and the roundoff.
_UNDERFLOW = 2.0**10  # Times the smallest normal f32.


@dataclass(frozen=True, slots=True)
class Small:
    definition: Definition
    inputs: tuple[Input, ...]
    values: Mapping[str, Floats]
    grads: Mapping[str, tuple[Floats, Format]]  # By output.
    differentiated: tuple[str, ...]

    def tensors(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """New ones, for the inputs and the grads."""
        inputs = {each.name: reference.as_tensor(self.values[each.name], each.format) for each in self.inputs}
        return inputs, {name: reference.as_tensor(*each) for name, each in self.grads.items()}

    def run(self, inputs: Mapping[str, Tensor], grads: Mapping[str, Tensor]) -> list[Tensor]:
        """The outputs, and then the gradients."""
        ran = reference.run(self.definition, inputs, self.differentiated)
        gradients = reference.gradients(ran, grads, self.differentiated) if self.differentiated else []
        return [*ran.outputs.values(), *gradients]


class Recording:
    def __init__(self, small: Small) -> None:
        self._small, self._tape = small, Tape(is_elementary)
        inputs, grads = small.tensors()
        self._grads = {name: self._tape.slot(tensor) for name, tensor in grads.items()}
        with _plain_attention(), self._tape:
            results = small.run(inputs, grads)
        self._wanted = list(map(self._tape.slot, results))
        self._formats = list(map(reference.format_of, results))

    def exact(self) -> list[Floats]:
        return self._replay(take_quantising)

    def _replay(self, take: Take, other_grads: Mapping[str, Floats] | None = None) -> list[Floats]:
        """Take the steps in fp64. If a mask then picks another number of values, the reference itself runs again."""
        other_grads = other_grads or {}
        instead = {self._grads[name]: reference.as_tensor(grad, F64) for name, grad in other_grads.items()}
        try:
            results = self._tape.replay(self._wanted, take, instead)
        except SizeChanged:
            inputs, grads = self._small.tensors()
            grads |= {name: reference.as_tensor(grad, self._small.grads[name][1]) for name, grad in other_grads.items()}
            with _plain_attention(), Tape(is_elementary, steered_by=take) as tape:
                tensors = self._small.run(inputs, grads)
            results = list(map(tape.steered, tensors))
            for result, recorded in zip(results, self._wanted, strict=True):
                reference.require_shape("a result", result.shape, recorded.shape)
        return list(map(reference.as_floats, results))

    def estimates(self, rng: np.random.Generator, arithmetic: Arithmetic) -> list[Estimate]:
        exact, noise = self.exact(), Noise(rng, arithmetic)
        spreads = [np.zeros(each.shape) for each in exact]
        for number in range(_NOISY_RUNS):
            noise.underflows = number < 2
            for spread, right, noisy in zip(spreads, exact, self._replay(noise), strict=True):
                np.maximum(spread, _distance(noisy, right), out=spread)
        estimates = []
        working = map(reference.as_floats, self._small.run(*self._small.tensors()))
        unsettled = self._unsettled(rng, exact)
        for right, spread, rerun, fmt, anything in zip(exact, spreads, working, self._formats, unsettled, strict=True):
            if fmt.is_integer or fmt.itemsize == 1:  # Only a step that lands on the other side of a tie moves these.
                bound = np.maximum(spread, _distance(rerun, right))
            else:
                bound = np.maximum(_SPREAD * spread, _RERUN * _distance(rerun, right, fmt))
                floor = _FLOOR * fmt.roundoff * np.nan_to_num(abs(right), posinf=0)
                bound = np.maximum(bound, floor + _UNDERFLOW * (F64 if fmt is F64 else F32).smallest_normal)
            estimates.append(Estimate(right, np.asarray(bound), np.asarray(anything | ~np.isfinite(bound))))
        return estimates

    def _unsettled(self, rng: np.random.Generator, exact: Sequence[Floats]) -> list[NDArray[np.bool_]]:
        """The values that depend on a choice which torch leaves open."""
        unsettled = [np.zeros(each.shape, np.bool_) for each in exact]
        for _ in range(_NOISY_RUNS if any(map(has_whims, self._tape.steps)) else 0):
            found = self._replay(functools.partial(take_whimsically, rng))
            for mask, right, other in zip(unsettled, exact, found, strict=True):
                mask |= ~np.isclose(other, right, rtol=1e-9, atol=0, equal_nan=True)
        return unsettled

    def term_sizes(self, rng: np.random.Generator, free_axes: Mapping[str, Sequence[int]]) -> list[Floats]:
        """For a gradient that sums over free axes, about the root of the sum of its terms' squares."""
        sizes = list(map(abs, self.exact()))
        for _ in range(_SIGNED_RUNS):
            signed = {}
            for name, (grad, _) in self._small.grads.items():
                shape = [length if axis in free_axes[name] else 1 for axis, length in enumerate(grad.shape)]
                signed[name] = grad * rng.choice([-1.0, 1.0], shape)
            found = self._replay(take_quantising, signed)
            sizes = [np.maximum(size, abs(each)) for size, each in zip(sizes, found, strict=True)]
        return sizes


def refuse_if_large(kind: str, shapes: Sequence[tuple[int, ...]]) -> None:
    if (count := sum(map(math.prod, shapes))) > _MOST_VALUES:
        raise InputError(
            f"the reference would have {count:,} {kind} values, and the limit is 2^25; name the axes along which "
            "outputs are independent in free=, or make the sizes smaller"
        )


def _distance(found: Floats, right: Floats, fmt: Format | None = None) -> Floats:
    """Not finite where only one of them is. With `fmt`, a result may overflow as it is rounded to that."""
    distance = np.asarray(abs(found - right))
    if not np.isfinite(distance).all():
        due = fmt.round(right.ravel()).reshape(right.shape) if fmt else right
        distance[(~np.isfinite(found) & ~np.isfinite(right)) | (found == due)] = 0
    return distance


@contextlib.contextmanager
def _plain_attention() -> Iterator[None]:
    """As products and a softmax, which round to the inputs' type as a fused kernel's do."""
    before = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()  # type: ignore[no-untyped-call]
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(before)

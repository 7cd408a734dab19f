"""What happens to a sum before it is stored, and what that does to its bound."""

import math
from typing import NamedTuple

import numpy as np

from kernelproof.errors import InputError
from kernelproof.numerics.activations import SMOOTH
from kernelproof.numerics.arrays import Array, Arrays, Math, elementwise
from kernelproof.numerics.dot_products import Arithmetic
from kernelproof.numerics.formats import F32, F64, I32, Format
from kernelproof.numerics.intervals import Estimate
from kernelproof.ops.key_values import Bounds

ACTIVATIONS = ("none", "relu", "clamp", *SMOOTH)
DEFAULT_CLAMP = Bounds((-2.0, 6.0))
_FUNCTION_ROUNDOFFS = 16  # Of a library's erf, tanh or exp, as a share of the argument.
_FAST_TANH = 2.0**-11  # The error of a GPU's tanh instruction, halved as GELU halves it.
_STEEPEST = 1.2  # No smooth activation has a larger slope.


class Epilogue(NamedTuple):
    """The steps of D = scale_d·act(alpha·A·B + beta·scale_c·C + bias), and the further outputs."""

    scale_c: bool = False
    scale_d: bool = False
    bias: Format | None = None  # With `dbias`, the type of that output.
    bias_axis: str = "n"
    act: str = "none"
    clamp: tuple[float, float] = DEFAULT_CLAMP
    aux: Format | None = None  # What the activation is given: an output, or with `backward` an input.
    backward: bool = False  # The sum is multiplied by the activation's slope at aux.
    dbias: str = "none"  # The matrix that is summed: d, a or b.
    amax: bool = False

    @property
    def adds_bias(self) -> bool:
        return self.bias is not None and self.dbias == "none"

    def check(self, arithmetic: Arithmetic, batch: int) -> None:
        if self.backward and (self.act in ("none", "clamp") or not self.aux):
            raise InputError(
                "backward=1 needs the type of aux, and an act other than none or clamp, as in act=gelu,aux=bf16"
            )
        if self.dbias != "none" and (not self.bias or batch != 1):
            raise InputError(
                f"dbias={self.dbias} needs a type in bias=, and batch=1; give bias=f32, and leave batch out"
            )
        if self.clamp != DEFAULT_CLAMP and self.act != "clamp":
            raise InputError("clamp= gives the bounds of act=clamp; add that, or leave it out")
        if any(fmt and not fmt.has_nan for fmt in (self.bias, self.aux)):
            raise InputError("bias and aux take a floating type of 8 bits or more")
        if arithmetic.out is I32 and self not in (PLAIN, Epilogue(act="relu")):
            raise InputError("out=i32 has no epilogue but act=relu; give out=f32 or out=i8")

    def activate(
        self, xp: Arrays, value: Estimate, aux: Array | None, arithmetic: Arithmetic, *, on_gpu: bool
    ) -> Estimate:
        """Libraries differ on NaN in a maximum, and on Inf times a gate of zero, so any value will do there."""
        if self.act == "none":
            return value
        largest = arithmetic.working.largest
        if self.act in SMOOTH:
            error = _FUNCTION_ROUNDOFFS * arithmetic.working.roundoff
            if on_gpu and self.act == "gelu_tanh" and arithmetic.acc is not F64:
                error += _FAST_TANH
            return _smooth(xp, value, aux, error, largest, act=self.act)
        if aux is not None:
            return _gated(xp, value, aux, largest)
        limits = self.clamp if self.act == "clamp" else (0.0, math.inf)
        # A kernel holds the limits in f32.
        errors = tuple(0.0 if float(np.float32(limit)) == limit else F32.roundoff * abs(limit) for limit in limits)
        return _clamped(xp, value, tuple(limits), errors)


PLAIN = Epilogue()


@elementwise
def _smooth(xp: Math, value: Estimate, aux: Array | None, error: Array, largest: Array, *, act: str) -> Estimate:
    (x, bound, undefined), (function, slope) = value, SMOOTH[act]
    undefined = undefined | (abs(x) > largest)
    if aux is not None:
        factor = slope(xp, aux)
        return Estimate(x * factor, bound * abs(factor) + error * abs(x) * (1 + 4 * abs(aux)), undefined)
    steepness = xp.minimum(abs(slope(xp, xp.clip(x, -50.0, 50.0))) + bound, _STEEPEST)
    return Estimate(function(xp, x), bound * steepness + error * abs(x), undefined)


@elementwise
def _gated(xp: Math, value: Estimate, aux: Array, largest: Array) -> Estimate:
    """The way back through a ReLU."""
    (x, bound, undefined), gate = value, xp.to_float(aux > 0)
    return Estimate(x * gate, bound * gate, undefined | ~(abs(x) <= largest))


@elementwise
def _clamped(xp: Math, value: Estimate, limits: tuple[Array, ...], limit_errors: tuple[Array, ...]) -> Estimate:
    x, bound, undefined = value
    low, middle, high = (xp.clip(end, *limits) for end in (x - bound, x, x + bound))
    bound = xp.maximum(high - middle, middle - low)
    for limit, error in zip(limits, limit_errors, strict=True):
        bound = bound + xp.where(middle == limit, error, 0.0)
    return Estimate(middle, bound, undefined | xp.isnan(x))

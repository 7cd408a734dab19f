"""What happens to a sum before it is stored, and what that does to its bound."""

from dataclasses import dataclass

import numpy as np

from kernelproof.errors import InputError
from kernelproof.numerics.activations import SMOOTH
from kernelproof.numerics.formats import F64, I32, Floats, Format
from kernelproof.numerics.intervals import Estimate
from kernelproof.ops.matmul.arithmetic import Arithmetic
from kernelproof.ops.values import Bounds

ACTIVATIONS = ("none", "relu", "clamp", *SMOOTH)
DEFAULT_CLAMP = Bounds((-2.0, 6.0))
_FUNCTION_ROUNDOFFS = 16  # Of a library's erf, tanh or exp, as a share of the argument.
_FAST_TANH = 2.0**-11  # The error of a GPU's tanh instruction, halved as GELU halves it.


@dataclass(frozen=True, slots=True)
class Epilogue:
    """D = scale_d·act(alpha·A·B + beta·scale_c·C + bias)."""

    bias: Format | None = None  # With `dbias`, the type of that output.
    bias_axis: str = "n"
    act: str = "none"
    clamp: tuple[float, float] = DEFAULT_CLAMP
    aux: Format | None = None  # What the activation is given: an output, or with `backward` an input.
    backward: bool = False  # The sum is multiplied by the activation's slope at aux.
    dbias: str = "none"  # The matrix that is summed: d, a or b.
    amax: bool = False
    scale_c: bool = False
    scale_d: bool = False

    def check(self, arithmetic: Arithmetic, batch: int) -> None:
        if self.backward and (self.act in ("none", "clamp") or not self.aux):
            raise InputError("backward=1 needs the type of aux, and an act that has a slope, as in act=gelu,aux=bf16")
        if self.dbias != "none" and (not self.bias or batch != 1):
            raise InputError(f"dbias={self.dbias} needs its type and one batch; give bias=f32, and leave batch out")
        if self.clamp != DEFAULT_CLAMP and self.act != "clamp":
            raise InputError("clamp= gives the bounds of act=clamp; add that, or leave it out")
        if any(fmt and (fmt.is_integer or not fmt.has_nan) for fmt in (self.bias, self.aux)):
            raise InputError("bias and aux take a floating type of 8 bits or more")
        if arithmetic.out is I32 and self not in (PLAIN, Epilogue(act="relu")):
            raise InputError("out=i32 has no epilogue but act=relu; give out=f32 or out=i8")

    @property
    def adds_bias(self) -> bool:
        return self.bias is not None and self.dbias == "none"

    def activate(self, value: Estimate, aux: Floats | None, arithmetic: Arithmetic, *, on_gpu: bool) -> Estimate:
        """Libraries differ on NaN in a maximum, and on Inf times a gate of zero, so any value will do there."""
        if self.act == "none":
            return value
        x, bound = value.reference, value.bound
        gated = self.act in SMOOTH or self.backward
        undefined = value.undefined | (abs(x) > arithmetic.working.largest if gated else np.isnan(x))
        if self.act in SMOOTH:
            function, slope = SMOOTH[self.act]
            error = _FUNCTION_ROUNDOFFS * 2.0 ** -(53 if arithmetic.acc is F64 else 24)
            error += _FAST_TANH * (on_gpu and self.act == "gelu_tanh" and arithmetic.acc is not F64)
            if aux is not None:
                return Estimate(
                    x * slope(aux), bound * abs(slope(aux)) + error * abs(x) * (1 + 4 * abs(aux)), undefined
                )
            return Estimate(
                function(x),
                bound * np.minimum(abs(slope(np.clip(x, -50, 50))) + bound, 1.2) + error * abs(x),
                undefined,
            )
        if aux is not None:
            return Estimate(x * (aux > 0), bound * (aux > 0), undefined | np.isnan(x))
        limits = self.clamp if self.act == "clamp" else (0.0, np.inf)
        low, middle, high = (np.clip(each, *limits) for each in (x - bound, x, x + bound))
        inexact = np.isin(middle, [each for each in limits if np.float32(each) != each])  # A kernel holds them in f32.
        return Estimate(middle, np.maximum(high - middle, middle - low) + 2.0**-24 * abs(middle) * inexact, undefined)


PLAIN = Epilogue()
